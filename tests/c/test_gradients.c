/* What tenon.h promises of tenon_forward() and tenon_backward(), on a model whose gradients plain C can give.
 * Supplied memory comes from malloc() at its exact size, so that the sanitizers see any stray access. */
#include <math.h>

#include "onnx_writer.h"

#define WIDTH 6
#define TABLE_ROWS 5

enum { X, TABLE, MATRIX, UNUSED, IDS, INPUT_COUNT, VARIABLE_COUNT = IDS };

static const char *const seeded[] = {"y", NULL};
static const char *const variables[] = {"x", "table", "matrix", "unused", NULL};

/* ---- The model: y = tanh((x + table[ids]) · matrix) ---- */

static message shapeless_input(const char *name, tenon_dtype dtype)
{
    return nested(11, JOIN(text(1, name), nested(2, nested(1, integer(1, dtype)))));
}

static tenon_context *new_context(const char *device_name)
{
    message graph = shapeless_input("ids", TENON_INT64);
    for (int i = 0; i < VARIABLE_COUNT; i++)
        graph = JOIN(graph, shapeless_input(variables[i], TENON_FLOAT32));
    message bytes = model_of(JOIN(graph, node("Gather", "table ids", "picked", text(3, "lookup")),
                                  node("Add", "x picked", "sum", NOTHING),
                                  node("MatMul", "sum matrix", "product", NOTHING),
                                  node("Tanh", "product", "y", NOTHING), output("y")));
    tenon_model *model;
    tenon_device *device;
    tenon_program *program;
    tenon_context *context;
    assert_int_equal(tenon_model_load_bytes(bytes.bytes, bytes.size, NULL, &model, NULL), TENON_OK);
    assert_int_equal(tenon_device_open(device_name, (tenon_option[]){{"threads", "2"}, {0}}, &device, NULL),
                     TENON_OK);
    assert_int_equal(tenon_compile(model, device, NULL, &program, NULL), TENON_OK);
    assert_int_equal(tenon_context_create(program, &context, NULL), TENON_OK);
    tenon_model_free(model);
    tenon_device_free(device);
    tenon_program_free(program);
    return context;
}

/* ---- A run, and its right answers ---- */

typedef struct run {
    int64_t rows, shapes[VARIABLE_COUNT][2];
    tenon_tensor inputs[INPUT_COUNT], seed, y, gradients[VARIABLE_COUNT];
    double *wanted_y, *wanted[VARIABLE_COUNT];
    tenon_error error;
} run;

static size_t count_of(const tenon_tensor *matrix)
{
    return (size_t)(matrix->shape[0] * matrix->shape[1]);
}

static tenon_tensor filled_matrix(const char *name, const int64_t *shape)
{
    tenon_tensor matrix = {name, TENON_FLOAT32, 2, shape};
    float *elements = matrix.data = scratch(count_of(&matrix) * sizeof(float));
    for (size_t i = 0; i < count_of(&matrix); i++)
        elements[i] = (float)((int)((i + (size_t)name[0]) * 37 % 23) - 11) / 16;
    return matrix;
}

static void solve_row(run *r, int64_t row)
{
    int64_t own = row * WIDTH, picked = ((const int64_t *)r->inputs[IDS].data)[row] * WIDTH;
    const float *x = r->inputs[X].data, *table = r->inputs[TABLE].data, *matrix = r->inputs[MATRIX].data;
    for (int column = 0; column < WIDTH; column++) {
        double product = 0;
        for (int k = 0; k < WIDTH; k++)
            product += (x[own + k] + table[picked + k]) * matrix[k * WIDTH + column];
        double y = r->wanted_y[own + column] = tanh(product);
        double slope = ((const float *)r->seed.data)[own + column] * (1 - y * y);
        for (int k = 0; k < WIDTH; k++) {
            r->wanted[X][own + k] += slope * matrix[k * WIDTH + column];
            r->wanted[TABLE][picked + k] += slope * matrix[k * WIDTH + column];
            r->wanted[MATRIX][k * WIDTH + column] += slope * (x[own + k] + table[picked + k]);
        }
    }
}

static run *new_run(int64_t rows)
{
    run *r = scratch(sizeof *r);
    *r = (run){rows, {{rows, WIDTH}, {TABLE_ROWS, WIDTH}, {WIDTH, WIDTH}, {2, 2}}, .y = {"y"}};
    for (int i = 0; i < VARIABLE_COUNT; i++) {
        r->inputs[i] = filled_matrix(variables[i], r->shapes[i]);
        r->gradients[i].name = variables[i];
        r->wanted[i] = scratch(count_of(&r->inputs[i]) * sizeof(double));
    }
    int64_t *ids = scratch((size_t)rows * sizeof *ids);
    r->inputs[IDS] = (tenon_tensor){"ids", TENON_INT64, 1, &r->rows, .data = ids};
    r->seed = filled_matrix("y", r->shapes[X]);
    r->wanted_y = scratch(count_of(&r->seed) * sizeof(double));
    for (int64_t row = 0; row < rows; row++) {
        ids[row] = row * row % TABLE_ROWS;
        solve_row(r, row);
    }
    return r;
}

static tenon_status forward(tenon_context *context, run *r)
{
    return tenon_forward(context, r->inputs, INPUT_COUNT, &r->y, 1, seeded, variables, &r->error);
}

static tenon_status backward(tenon_context *context, run *r, bool is_first, int first, int count)
{
    return tenon_backward(context, &r->seed, is_first, &r->gradients[first], (size_t)count, &r->error);
}

/* Memory that holds NaNs, so that an element that is not written shows. */
static void supply(tenon_tensor *tensor, const int64_t *shape)
{
    *tensor = (tenon_tensor){tensor->name, TENON_FLOAT32, 2, shape};
    tensor->data = malloc(count_of(tensor) * sizeof(float));
    assert_non_null(tensor->data);
    memset(tensor->data, 0xff, count_of(tensor) * sizeof(float));
}

static void release(tenon_tensor *tensor)
{
    if (!tensor->owner)
        free(tensor->data);
    tenon_tensor_free(tensor);
}

static void take(tenon_tensor *got, const int64_t *shape, const double *wanted)
{
    assert_int_equal(got->dtype, TENON_FLOAT32);
    assert_int_equal(got->rank, 2);
    assert_memory_equal(got->shape, shape, 2 * sizeof *shape);
    for (size_t i = 0; i < count_of(got); i++)
        assert_true(fabs(((const float *)got->data)[i] - wanted[i]) <= 1e-4 * (1 + fabs(wanted[i])));
    release(got);
}

static void take_gradient(run *r, int variable)
{
    if (variable == UNUSED) {
        assert_int_equal(r->gradients[UNUSED].dtype, TENON_UNDEFINED);
        release(&r->gradients[UNUSED]);
    } else {
        take(&r->gradients[variable], r->shapes[variable], r->wanted[variable]);
    }
}

static void take_all(run *r)
{
    for (int i = 0; i < VARIABLE_COUNT; i++)
        take_gradient(r, i);
    take(&r->y, r->shapes[X], r->wanted_y);
}

static void assert_gives_gradients(tenon_context *context, int64_t rows)
{
    run *r = new_run(rows);
    assert_int_equal(forward(context, r), TENON_OK);
    assert_int_equal(backward(context, r, true, 0, VARIABLE_COUNT), TENON_OK);
    take_all(r);
}

/* ---- Tests ---- */

static void one_context_serves_every_size(void **state)
{
    tenon_context *context = new_context(*state);
    for (const int64_t *rows = (int64_t[]){7, 1, 300, 2, -1}; *rows >= 0; rows++)
        assert_gives_gradients(context, *rows);
    tenon_context_free(context);
}

/* Each gradient is freed before the next call, which therefore must not read it. */
static void gradients_come_in_any_order_into_any_memory(void **state)
{
    tenon_context *context = new_context(*state);
    for (int supplied = 0; supplied < 1 << VARIABLE_COUNT; supplied++) {
        for (int order = 0; order < 2 * VARIABLE_COUNT; order++) {
            run *r = new_run(9);
            if (order % 2)
                supply(&r->y, r->shapes[X]);
            assert_int_equal(forward(context, r), TENON_OK);
            for (int call = 0; call < VARIABLE_COUNT; call++) {
                int variable = (order + (order < VARIABLE_COUNT ? call : -call)) % VARIABLE_COUNT;
                if (supplied >> variable & 1)
                    supply(&r->gradients[variable], r->shapes[variable]);
                assert_int_equal(backward(context, r, call == 0, variable, 1), TENON_OK);
                take_gradient(r, variable);
            }
            take(&r->y, r->shapes[X], r->wanted_y);
        }
    }
    tenon_context_free(context);
}

static void the_descriptions_need_not_outlive_their_call(void **state)
{
    tenon_context *context = new_context(*state);
    run *r = new_run(4);
    tenon_tensor *inputs = malloc(sizeof r->inputs), *seed = malloc(sizeof r->seed);
    assert_true(inputs && seed);
    memcpy(inputs, r->inputs, sizeof r->inputs);
    *seed = r->seed;
    assert_int_equal(tenon_forward(context, inputs, INPUT_COUNT, &r->y, 1, seeded, variables, NULL),
                     TENON_OK);
    free(inputs);
    assert_int_equal(tenon_backward(context, seed, 1, NULL, 0, NULL), TENON_OK);
    free(seed);
    assert_int_equal(backward(context, r, false, 0, VARIABLE_COUNT), TENON_OK);
    take_all(r);
    tenon_context_free(context);
}

static void a_run_may_be_abandoned_at_any_point(void **state)
{
    for (int taken = -1; taken < VARIABLE_COUNT; taken++) {
        for (int runs_again = 0; runs_again < 2; runs_again++) {
            tenon_context *context = new_context(*state);
            run *r = new_run(5);
            assert_int_equal(forward(context, r), TENON_OK);
            if (taken >= 0)
                assert_int_equal(backward(context, r, true, 0, taken), TENON_OK);
            if (runs_again)
                assert_gives_gradients(context, 8);
            tenon_context_free(context);
            for (int i = 0; i < taken; i++)
                take_gradient(r, i);
            take(&r->y, r->shapes[X], r->wanted_y);
        }
    }
}

static void assert_backward_refused(tenon_context *context, run *r, const char *phrase)
{
    assert_failure(backward(context, r, true, 0, VARIABLE_COUNT), &r->error, TENON_INVALID_ARGUMENT, phrase);
    for (int i = 0; i < VARIABLE_COUNT; i++) {
        assert_null(r->gradients[i].owner);
        release(&r->gradients[i]);
    }
    tenon_tensor_free(&r->y);
    assert_gives_gradients(context, r->rows);
}

static void a_backward_call_needs_its_own_forward_call(void **state)
{
    tenon_context *context = new_context(*state);
    assert_backward_refused(context, new_run(3), "holds no forward run");

    run *r = new_run(3);
    tenon_tensor other = {"y"};
    assert_int_equal(forward(context, r), TENON_OK);
    assert_int_equal(tenon_run(context, r->inputs, INPUT_COUNT, &other, 1, NULL), TENON_OK);
    tenon_tensor_free(&other);
    assert_backward_refused(context, r, "holds no forward run");

    r = new_run(3);
    ((int64_t *)r->inputs[IDS].data)[1] = TABLE_ROWS;
    assert_failure(forward(context, r), &r->error, TENON_INVALID_ARGUMENT, "node \"lookup\" (Gather)");
    assert_null(r->y.owner);
    assert_backward_refused(context, r, "holds no forward run");
    tenon_context_free(context);
}

static void bad_tensors_are_refused(void **state)
{
    static const char *const phrases[] = {"but the result is float32[5, 6]", "supply dense memory",
                                          "has no data", "but that output is float32[3, 6]", "no input \"\""};
    tenon_context *context = new_context(*state);
    for (int fault = 0; fault < TN_COUNT_OF(phrases); fault++) {
        run *r = new_run(3);
        assert_int_equal(forward(context, r), TENON_OK);
        supply(&r->gradients[TABLE], r->shapes[fault == 0 ? X : TABLE]);
        r->gradients[TABLE].strides = fault == 1 ? (int64_t[]){1, TABLE_ROWS} : NULL;
        r->seed.data = fault == 2 ? NULL : r->seed.data;
        r->seed.shape = r->shapes[fault == 3 ? UNUSED : X];
        r->gradients[MATRIX].name = fault == 4 ? NULL : "matrix";
        assert_backward_refused(context, r, phrases[fault]);
    }
    run *r = new_run(3);
    assert_failure(tenon_forward(context, r->inputs, INPUT_COUNT, &r->y, 1, NULL, variables, &r->error),
                   &r->error, TENON_INVALID_ARGUMENT, "NULL");
    assert_failure(tenon_backward(context, NULL, 1, NULL, 0, &r->error), &r->error, TENON_INVALID_ARGUMENT,
                   "NULL");
    tenon_context_free(context);
}

static void the_context_survives_each_failed_allocation(void **state)
{
    tenon_status status = TENON_OUT_OF_MEMORY;
    for (int allowed = 0; status != TENON_OK; allowed++) {
        tenon_context *context = new_context(*state);
        run *r = new_run(3);
        allocations_allowed = allowed;
        tn_set_allocation_gate(limit_allocations);
        status = forward(context, r);
        if (status == TENON_OK)
            status = backward(context, r, true, 0, VARIABLE_COUNT);
        tn_set_allocation_gate(NULL);
        if (status == TENON_OK) {
            assert_true(allowed > 10);
            take_all(r);
        } else {
            assert_failure(status, &r->error, TENON_OUT_OF_MEMORY, "memory");
            tenon_tensor_free(&r->y);
        }
        assert_gives_gradients(context, 3);
        tenon_context_free(context);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(one_context_serves_every_size),
        ON_BOTH(gradients_come_in_any_order_into_any_memory),
        ON_BOTH(the_descriptions_need_not_outlive_their_call),
        ON_BOTH(a_run_may_be_abandoned_at_any_point),
        ON_BOTH(a_backward_call_needs_its_own_forward_call),
        ON_BOTH(bad_tensors_are_refused),
        ON_BOTH(the_context_survives_each_failed_allocation),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
