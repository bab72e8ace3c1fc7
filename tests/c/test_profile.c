/* When a context has events. What they count is tested through the command, in test_profile.py. */
#include "onnx_writer.h"

static message vector_input(const char *name, tenon_dtype dtype)
{
    message dims = nested(1, text(2, name));
    return nested(11, JOIN(text(1, name), nested(2, nested(1, JOIN(integer(1, dtype), nested(2, dims))))));
}

static tenon_context *open_lookup(void)
{
    message bytes =
        model_of(JOIN(vector_input("table", TENON_FLOAT32), vector_input("ids", TENON_INT64),
                      node("Gather", "table ids", "picked", text(3, "lookup")),
                      node("Neg", "picked", "negated", NOTHING), output("picked"), output("negated")));
    tenon_model *model;
    tenon_device *device;
    tenon_program *program;
    tenon_context *context;
    assert_int_equal(tenon_model_load_bytes(bytes.bytes, bytes.size, NULL, &model, NULL), TENON_OK);
    assert_int_equal(tenon_device_open("cpu", NULL, &device, NULL), TENON_OK);
    assert_int_equal(tenon_compile(model, device, NULL, &program, NULL), TENON_OK);
    assert_int_equal(tenon_context_create(program, &context, NULL), TENON_OK);
    tenon_program_free(program);
    tenon_device_free(device);
    tenon_model_free(model);
    return context;
}

static tenon_status run(tenon_context *context, const char *name, int64_t id)
{
    tenon_tensor inputs[] = {{"table", TENON_FLOAT32, 1, (int64_t[]){3}, .data = (float[]){1, 2, 3}},
                             {"ids", TENON_INT64, 1, (int64_t[]){2}, .data = (int64_t[]){0, id}}};
    tenon_tensor result = {name};
    tenon_status status = tenon_run(context, inputs, 2, &result, 1, NULL);
    tenon_tensor_free(&result);
    return status;
}

static void only_profiled_runs_that_succeed_have_events(void **state)
{
    (void)state;
    tenon_context *context = open_lookup();
    assert_int_equal(run(context, "picked", 1), TENON_OK);
    assert_null(tenon_context_event(context, 0));

    tenon_context_set_profiling(context, 1);
    assert_int_equal(run(context, "picked", 1), TENON_OK);
    assert_non_null(tenon_context_event(context, 0));
    assert_null(tenon_context_event(context, 1));
    assert_int_equal(run(context, "picked", 3), TENON_INVALID_ARGUMENT);
    assert_null(tenon_context_event(context, 0));
    assert_int_equal(run(context, "picked", 1), TENON_OK);

    tenon_context_set_profiling(context, 0);
    assert_non_null(tenon_context_event(context, 0));
    assert_int_equal(run(context, "picked", 1), TENON_OK);
    assert_null(tenon_context_event(context, 0));
    tenon_context_free(context);
}

static void events_follow_the_variant(void **state)
{
    (void)state;
    tenon_context *context = open_lookup();
    tenon_context_set_profiling(context, 1);
    for (int round = 0; round < 4; round++) {
        assert_int_equal(run(context, round % 2 ? "negated" : "picked", 2), TENON_OK);
        const tenon_event *event = tenon_context_event(context, 0);
        assert_int_equal(event->node_count, 1 + round % 2);
        assert_string_equal(event->node_names[0], "lookup");
        assert_string_equal(event->node_types[event->node_count - 1], round % 2 ? "Neg" : "Gather");
        assert_true(event->start == 0 && event->bytes == 2 * (8 + 4 + 4));
    }
    tenon_context_free(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_profiled_runs_that_succeed_have_events),
        cmocka_unit_test(events_follow_the_variant),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
