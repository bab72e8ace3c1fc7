/* Reports and containers through the C API, with every allocation failing in turn. */
#include "onnx/lowering.h"
#include "onnx_writer.h"
#include "tenon/explain.h"

static message vector_type(void)
{
    return nested(1, JOIN(integer(1, TENON_FLOAT32), nested(2, nested(1, text(2, "n")))));
}

static message vector_input(const char *name)
{
    return nested(11, JOIN(text(1, name), nested(2, vector_type())));
}

static message sequence_value(int field, const char *name)
{
    return nested(field, JOIN(text(1, name), nested(2, nested(4, nested(1, vector_type())))));
}

static tenon_model *load(message graph)
{
    message bytes = model_of(graph);
    tenon_model *model;
    assert_int_equal(tenon_model_load_bytes(bytes.bytes, bytes.size, NULL, &model, NULL), TENON_OK);
    return model;
}

/* Fails each allocation of `attempt` in turn, until it needs no more. */
static void exhaust(tenon_status (*attempt)(void *closure), void *closure)
{
    tenon_status status = TENON_OUT_OF_MEMORY;
    int allowed = 0;
    for (; status == TENON_OUT_OF_MEMORY; allowed++) {
        allocations_allowed = allowed;
        tn_set_allocation_gate(limit_allocations);
        status = attempt(closure);
        tn_set_allocation_gate(NULL);
    }
    assert_int_equal(status, TENON_OK);
    assert_true(allowed > 3);
}

static tenon_status explain_and_write(void *model)
{
    tenon_report *report;
    tenon_tensor shape_only = {"x", TENON_FLOAT32, 1, (int64_t[]){3}};
    tenon_status status = tenon_explain(model, "cuda", NULL, &shape_only, 1, &report, NULL);
    if (status != TENON_OK) {
        assert_null(report);
        return status;
    }
    assert_int_equal(report->verdict, TENON_CANNOT_RUN);
    assert_int_equal(report->node_count, 2);
    assert_int_equal(report->nodes[0]->placement, TENON_FUSED);
    assert_string_equal(report->nodes[0]->outputs[0]->type, "float32[n]");
    assert_int_equal(report->refusals[0]->node, 1);
    char *page;
    status = tenon_report_text(report, "html", &page, NULL);
    tenon_text_free(page);
    assert_int_equal(tenon_report_text(report, "pdf", &page, NULL), TENON_INVALID_ARGUMENT);
    tenon_report_free(report);
    return status;
}

static void a_report_is_whole_or_absent(void **state)
{
    (void)state;
    tenon_model *model = load(JOIN(vector_input("x"), node("Exp", "x", "e", NOTHING),
                                   node("Imagine", "e", "y", NOTHING), output("y")));
    exhaust(explain_and_write, model);
    tenon_model_free(model);
}

static tenon_status insert_into_sequence(void *program)
{
    float first[] = {1, 2, 3, 4}, added[] = {5};
    tenon_tensor items[] = {{NULL, TENON_FLOAT32, 1, (int64_t[]){2}, (int64_t[]){2}, first}};
    tenon_tensor inputs[] = {{"s", TENON_SEQUENCE, 1, (int64_t[]){1}, NULL, items},
                             {"x", TENON_FLOAT32, 1, (int64_t[]){1}, NULL, added}};
    tenon_tensor result = {"t"};
    tenon_context *context;
    tenon_status status = tenon_context_create(program, &context, NULL);
    if (status == TENON_OK)
        status = tenon_run(context, inputs, 2, &result, 1, NULL);
    tenon_context_free(context);
    if (status != TENON_OK) {
        assert_null(result.owner);
        return status;
    }
    const tenon_tensor *got = result.data;
    assert_true(result.dtype == TENON_SEQUENCE && result.shape[0] == 2 && got[0].shape[0] == 2);
    assert_memory_equal(got[0].data, ((float[]){1, 3}), 2 * sizeof(float));
    assert_memory_equal(got[1].data, added, sizeof added);
    tenon_tensor_free(&result);
    return TENON_OK;
}

static void a_sequence_is_whole_or_absent(void **state)
{
    (void)state;
    tenon_model *model = load(JOIN(sequence_value(11, "s"), vector_input("x"),
                                   node("SequenceInsert", "s x", "t", NOTHING), sequence_value(12, "t")));
    assert_int_equal(tenon_model_value_count(model, TENON_INPUT), 2);
    assert_int_equal(tenon_model_value(model, TENON_OUTPUT, 0)->container, TENON_SEQUENCE);
    tenon_device *device;
    tenon_program *program;
    assert_int_equal(tenon_device_open("cpu", NULL, &device, NULL), TENON_OK);
    assert_int_equal(tenon_compile(model, device, NULL, &program, NULL), TENON_OK);
    exhaust(insert_into_sequence, program);
    tenon_program_free(program);
    tenon_device_free(device);
    tenon_model_free(model);
}

static void every_row_is_a_listed_operator(void **state)
{
    (void)state;
    for (const tn_onnx_family *family = tn_onnx_families; family->name; family++) {
        for (const tn_onnx_op *row = family->rows; row->name; row++) {
            const tenon_operator *entry;
            size_t index = 0;
            while ((entry = tenon_operator_at(index++)) &&
                   (strcmp(entry->name, row->name) != 0 ||
                    strcmp(entry->domain, row->domain ? row->domain : "") != 0))
                continue;
            assert_true(entry && entry->first_opset <= row->since);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_report_is_whole_or_absent),
        cmocka_unit_test(a_sequence_is_whole_or_absent),
        cmocka_unit_test(every_row_is_a_listed_operator),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
