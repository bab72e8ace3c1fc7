/* The life of a model: loaded, compiled, run, explained, trained and saved. A scenario ends at the first
 * call that the model does not suit. */
#include <stdio.h>
#include <string.h>

#include "../fuzz/fuzz.h"
#include "faults.h"
#include "tenon/explain.h"
#include "tenon/train.h"

/* A GPU replays a list of launches as a graph from about the third time. */
#define WARM_RUNS 3

const char *subject_path, *subject_device;

static struct objects {
    tenon_model *model;
    tenon_device *device;
    tenon_program *program;
    tenon_context *context;
    tenon_trainer *trainer;
    tenon_report *report;
    char *text;
    fuzz_feed feed;
    tenon_tensor outputs[FUZZ_MOST_VALUES], tensor;
    size_t output_count;
} held;

static void free_outputs(void)
{
    while (held.output_count)
        tenon_tensor_free(&held.outputs[--held.output_count]);
}

void free_scenario_objects(void)
{
    tenon_model_free(held.model);
    tenon_device_free(held.device);
    tenon_program_free(held.program);
    tenon_context_free(held.context);
    tenon_trainer_free(held.trainer);
    tenon_report_free(held.report);
    tenon_text_free(held.text);
    tenon_tensor_free(&held.tensor);
    fuzz_free_feed(&held.feed);
    free_outputs();
    held = (struct objects){0};
    fault_lacks_unnamed_files = false;
}

static void check_and_free_tensor(void)
{
    check_tensor(&held.tensor);
    tenon_tensor_free(&held.tensor);
}

static tenon_status load_model(const char *path)
{
    tenon_model_free(held.model);
    held.model = NULL;
    return tenon_model_load(path, &held.model, &call_error);
}

static tenon_status open_device(void)
{
    const tenon_option options[] = {{"threads", "2"}, {NULL}};
    return tenon_device_open(subject_device, options, &held.device, &call_error);
}

/* ---- Running ---- */

static void make_inputs(int64_t dynamic)
{
    const tenon_value_info *input;
    fuzz_free_feed(&held.feed);
    for (size_t i = 0; (input = tenon_model_value(held.model, TENON_INPUT, i)); i++)
        fuzz_add_input(&held.feed, input, dynamic);
    fuzz_add_defaults(&held.feed, held.model);
}

/* Feeds all but the first `skipped` inputs. */
static tenon_status run(size_t skipped)
{
    const tenon_value_info *output;
    size_t count = 0;
    free_outputs();
    for (; count < FUZZ_MOST_VALUES && (output = tenon_model_value(held.model, TENON_OUTPUT, count)); count++)
        held.outputs[count] = (tenon_tensor){output->name};
    tenon_context_set_seed(held.context, 1);
    tenon_status status = tenon_run(held.context, held.feed.inputs + skipped, held.feed.count - skipped,
                                    held.outputs, count, &call_error);
    held.output_count = status == TENON_OK ? count : 0;
    return status;
}

static void check_outputs(void)
{
    for (size_t i = 0; i < held.output_count; i++)
        check_tensor(&held.outputs[i]);
}

static void save_and_load(const char *path)
{
    ATTEMPT(tenon_tensor_save(path, &held.outputs[0], &call_error));
    ATTEMPT(tenon_tensor_load(path, &held.tensor, &call_error));
    check_and_free_tensor();
}

static void serve(void)
{
    ATTEMPT(load_model(subject_path));
    ATTEMPT(open_device());
    ATTEMPT(tenon_compile(held.model, held.device, NULL, &held.program, &call_error));
    ATTEMPT(tenon_context_create(held.program, &held.context, &call_error));
    make_inputs(3);
    for (int i = 0; i < WARM_RUNS; i++) {
        ATTEMPT(run(0));
        check_outputs();
    }
    save_and_load("output.npy");
    save_and_load("output.pb");
    /* A size of 1 needs a plan of its own. */
    make_inputs(1);
    tenon_context_set_profiling(held.context, 1);
    ATTEMPT(run(0));
    check_outputs();
}

/* The first output comes back as the first input. */
static void keep_state(void)
{
    ATTEMPT(load_model(subject_path));
    const tenon_value_info *input = tenon_model_value(held.model, TENON_INPUT, 0),
                           *output = tenon_model_value(held.model, TENON_OUTPUT, 0);
    make_inputs(3);
    if (!input || !output || !held.feed.count)
        return;
    char key[256];
    snprintf(key, sizeof key, "state:%s", input->name);
    const tenon_option options[] = {{key, output->name}, {NULL}};
    ATTEMPT(open_device());
    ATTEMPT(tenon_compile(held.model, held.device, options, &held.program, &call_error));
    ATTEMPT(tenon_context_create(held.program, &held.context, &call_error));
    for (int i = 0; i < WARM_RUNS; i++) {
        ATTEMPT(run(i > 0));
        check_outputs();
    }
}

static void explain(void)
{
    ATTEMPT(tenon_model_load_graph(subject_path, &held.model, &call_error));
    ATTEMPT(tenon_explain(held.model, "cuda", NULL, NULL, 0, &held.report, &call_error));
    ATTEMPT(tenon_report_text(held.report, "json", &held.text, &call_error));
    check_bytes(held.text, strlen(held.text));
}

/* ---- Training ---- */

static tenon_status create_trainer(void)
{
    /* With a weight that does not decay, the update has two parts. */
    const tenon_value_info *input, *first = tenon_model_value(held.model, TENON_WEIGHT, 0);
    const tenon_option options[] = {{"accumulate", "2"}, {"no_decay", first ? first->name : "*"}, {NULL}};
    tenon_trainer_free(held.trainer);
    held.trainer = NULL;
    fuzz_free_feed(&held.feed);
    tenon_status status = tenon_trainer_create(held.model, held.device, options, &held.trainer, &call_error);
    for (size_t i = 0; status == TENON_OK && (input = tenon_trainer_input(held.trainer, i)); i++)
        fuzz_add_input(&held.feed, input, 3);
    return status;
}

static void check_trainer(void)
{
    const tenon_progress *progress = tenon_trainer_progress(held.trainer);
    double numbers[] = {(double)progress->batches, (double)progress->steps, progress->loss, 0};
    ATTEMPT(tenon_trainer_evaluate(held.trainer, held.feed.inputs, held.feed.count, NULL, 0, &numbers[3],
                                   &call_error));
    check_bytes(numbers, sizeof numbers);
    const tenon_weight_info *weight;
    for (size_t i = 0; (weight = tenon_trainer_weight(held.trainer, i)); i++) {
        ATTEMPT(tenon_trainer_read_weight(held.trainer, weight->value.name, &held.tensor, &call_error));
        check_and_free_tensor();
    }
}

static tenon_status step(void)
{
    return tenon_trainer_step(held.trainer, held.feed.inputs, held.feed.count, &call_error);
}

/* Each checkpoint replaces the one before, and the last is within a step. */
static void train(void)
{
    const tenon_option two_files[] = {{"external_data", "true"}, {NULL}};
    ATTEMPT(load_model(subject_path));
    ATTEMPT(open_device());
    ATTEMPT(create_trainer());
    for (int batch = 0; batch < 3; batch++) {
        ATTEMPT(step());
        fault_lacks_unnamed_files = batch == 2;
        ATTEMPT(tenon_trainer_save(held.trainer, "checkpoint", batch ? two_files : NULL, &call_error));
    }
    ATTEMPT(load_model("checkpoint"));
    ATTEMPT(create_trainer());
    ATTEMPT(step());
    ATTEMPT(tenon_trainer_export(held.trainer, "trained", NULL, &call_error));
    check_trainer();
}

static void read_tensor(void)
{
    ATTEMPT(tenon_tensor_load(subject_path, &held.tensor, &call_error));
    check_and_free_tensor();
}

const scenario model_scenarios[] = {
    {"serve", serve}, {"keep state", keep_state}, {"explain", explain}, {"train", train}, {NULL}};
const scenario tensor_scenarios[] = {{"read", read_tensor}, {NULL}};
