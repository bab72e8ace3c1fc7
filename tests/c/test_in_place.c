/* Outputs that are given an input's own memory: right always, and with no copy where that is safe. */
#include "onnx_writer.h"

#define COUNT 300000 /* many blocks, on several threads */

static float x[COUNT], y[COUNT];

static float first_x(int i)
{
    return (float)(i % 1021);
}

static float first_y(int i)
{
    return (float)(i % 509) - 100;
}

/* Runs with `a` over x and `b` over y, and returns whether the device needed memory of their size. */
static bool run_over_inputs(message nodes)
{
    for (int i = 0; i < COUNT; i++) {
        x[i] = first_x(i);
        y[i] = first_y(i);
    }
    message bytes = model_of(JOIN(input("x"), input("y"), nodes, output("a"), output("b")));
    tenon_model *model;
    tenon_device *device;
    tenon_program *program;
    tenon_context *context;
    assert_int_equal(tenon_model_load_bytes(bytes.bytes, bytes.size, NULL, &model, NULL), TENON_OK);
    assert_int_equal(tenon_device_open("cpu", (tenon_option[]){{"threads", "3"}, {0}}, &device, NULL),
                     TENON_OK);
    assert_int_equal(tenon_compile(model, device, NULL, &program, NULL), TENON_OK);
    assert_int_equal(tenon_context_create(program, &context, NULL), TENON_OK);
    const int64_t shape[] = {100, 2, COUNT / 200};
    tenon_tensor inputs[] = {{"x", TENON_FLOAT32, 3, shape, NULL, x},
                             {"y", TENON_FLOAT32, 3, shape, NULL, y}};
    tenon_tensor outputs[] = {{"a", TENON_FLOAT32, 3, shape, NULL, x},
                              {"b", TENON_FLOAT32, 3, shape, NULL, y}};
    assert_int_equal(tenon_run(context, inputs, 2, outputs, 2, NULL), TENON_OK);
    bool copied = tenon_device_peak_bytes(device) >= sizeof x;
    tenon_context_free(context);
    tenon_program_free(program);
    tenon_device_free(device);
    tenon_model_free(model);
    return copied;
}

static void a_chain_of_updates_needs_no_memory(void **state)
{
    (void)state;
    assert_false(run_over_inputs(JOIN(node("Add", "x y", "a", NOTHING), node("Sub", "y a", "b", NOTHING))));
    for (int i = 0; i < COUNT; i++)
        assert_true(x[i] == first_x(i) + first_y(i) && y[i] == -first_x(i));
}

static void an_old_value_that_is_still_needed_survives(void **state)
{
    (void)state;
    assert_true(run_over_inputs(JOIN(node("Add", "x y", "a", NOTHING), node("Sub", "x y", "b", NOTHING))));
    for (int i = 0; i < COUNT; i++)
        assert_true(x[i] == first_x(i) + first_y(i) && y[i] == first_x(i) - first_y(i));
}

static void two_inputs_may_be_swapped(void **state)
{
    (void)state;
    assert_true(
        run_over_inputs(JOIN(node("Identity", "y", "a", NOTHING), node("Identity", "x", "b", NOTHING))));
    for (int i = 0; i < COUNT; i++)
        assert_true(x[i] == first_y(i) && y[i] == first_x(i));
}

static void a_reduction_sees_only_old_values(void **state)
{
    (void)state;
    assert_true(run_over_inputs(JOIN(node("ReduceMax", "x", "peak", NOTHING),
                                     node("Sub", "x peak", "a", NOTHING), node("Neg", "y", "b", NOTHING))));
    for (int i = 0; i < COUNT; i++)
        assert_true(x[i] == first_x(i) - 1020 && y[i] == -first_y(i));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chain_of_updates_needs_no_memory),
        cmocka_unit_test(an_old_value_that_is_still_needed_survives),
        cmocka_unit_test(two_inputs_may_be_swapped),
        cmocka_unit_test(a_reduction_sees_only_old_values),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
