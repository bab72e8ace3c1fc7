/* The ONNX reader and the compiler behind it: a file is loaded, explained for a GPU, and run on the CPU. */
#include <stdio.h>

#include "fuzz.h"
#include "tenon/explain.h"

static void explain(tenon_model *model, const char *format)
{
    tenon_report *report;
    tenon_error error;
    char *text;
    if (!fuzz_succeeded(tenon_explain(model, "cuda", NULL, NULL, 0, &report, &error), &error))
        return;
    for (size_t i = 0; i < report->refusal_count; i++) {
        tenon_error refusal = {report->refusals[i]->status};
        snprintf(refusal.message, sizeof refusal.message, "%s", report->refusals[i]->message);
        FUZZ_REQUIRE(!fuzz_succeeded(refusal.status, &refusal));
    }
    if (fuzz_succeeded(tenon_report_text(report, format, &text, &error), &error))
        tenon_text_free(text);
    tenon_report_free(report);
}

static bool run(tenon_context *context, const tenon_model *model, fuzz_feed *feed, int64_t dynamic)
{
    const tenon_value_info *value;
    for (size_t i = 0; (value = tenon_model_value(model, TENON_INPUT, i)); i++)
        fuzz_add_input(feed, value, dynamic);
    fuzz_add_defaults(feed, model);
    tenon_tensor outputs[FUZZ_MOST_VALUES];
    size_t count = 0;
    for (; count < FUZZ_MOST_VALUES && (value = tenon_model_value(model, TENON_OUTPUT, count)); count++)
        outputs[count] = (tenon_tensor){value->name};
    tenon_error error;
    bool ran = fuzz_succeeded(tenon_run(context, feed->inputs, feed->count, outputs, count, &error), &error);
    for (size_t i = 0; ran && i < count; i++) {
        fuzz_read_tensor(&outputs[i]);
        tenon_tensor_free(&outputs[i]);
    }
    fuzz_free_feed(feed);
    return ran;
}

static void compile_and_run(tenon_model *model, int64_t second_size)
{
    tenon_device *device = fuzz_cpu();
    tenon_program *program = NULL;
    tenon_context *context = NULL;
    tenon_error error;
    if (fuzz_succeeded(tenon_compile(model, device, NULL, &program, &error), &error) &&
        fuzz_succeeded(tenon_context_create(program, &context, &error), &error)) {
        fuzz_feed feed = {0};
        fuzz_accepted += run(context, model, &feed, 3);
        if (feed.has_dynamic_axes)
            run(context, model, &feed, second_size);
    }
    tenon_context_free(context);
    tenon_program_free(program);
    tenon_device_free(device);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static const char *const formats[] = {"text", "json", "html"};
    static const int64_t second_sizes[] = {0, 1, 2, 5};
    tenon_model *model;
    tenon_error error;
    fuzz_start_trial();
    if (!fuzz_succeeded(tenon_model_load_bytes(bytes, size, NULL, &model, &error), &error))
        return 0;
    compile_and_run(model, second_sizes[size % 4]);
    fuzz_start_trial();
    explain(model, formats[size % 3]);
    tenon_model_free(model);
    return 0;
}
