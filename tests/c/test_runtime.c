/* What tenon.h promises of programs and contexts, on one small model whose answers plain C can give. */
#include <math.h>
#include <pthread.h>

#include "onnx_writer.h"
#include "processes.h"

#define WIDTH 16
#define TABLE_ROWS 5
#define MOST_ROWS 3000 /* enough for a run to be shared among the device's threads */

/* ---- The model ---- */

static float table[TABLE_ROWS][WIDTH], matrix[WIDTH][WIDTH];

static float pattern(int64_t index)
{
    return (float)(index * 37 % 23 - 11) / 16;
}

static message float_matrix(const char *name, int rows, float *elements)
{
    for (int i = 0; i < rows * WIDTH; i++)
        elements[i] = pattern(i + rows);
    message data = {(const uint8_t *)elements, (size_t)rows * WIDTH * sizeof(float)};
    return weight(JOIN(integer(1, rows), vector(name, TENON_FLOAT32, WIDTH, nested(9, data))));
}

static message typed_input(const char *name, tenon_dtype dtype, message dims)
{
    return nested(11, JOIN(text(1, name), nested(2, nested(1, JOIN(integer(1, dtype), nested(2, dims))))));
}

/*     scores = softmax((x + table[ids]) · matrix)
 *     turned = xᵀ,  same = x,  folded = -x in the shape that `shape` holds */
static message layer(void)
{
    message rows = nested(1, text(2, "rows"));
    return model_of(JOIN(
        typed_input("x", TENON_FLOAT32, JOIN(rows, nested(1, integer(1, WIDTH)))),
        typed_input("ids", TENON_INT64, rows), typed_input("shape", TENON_INT64, nested(1, integer(1, 2))),
        float_matrix("table", TABLE_ROWS, (float *)table), float_matrix("matrix", WIDTH, (float *)matrix),
        node("Gather", "table ids", "picked", text(3, "lookup")), node("Add", "x picked", "sum", NOTHING),
        node("MatMul", "sum matrix", "product", NOTHING), node("Softmax", "product", "scores", NOTHING),
        node("Transpose", "x", "turned", NOTHING), node("Identity", "x", "same", NOTHING),
        node("Reshape", "x shape", "reshaped", text(3, "fold")), node("Neg", "reshaped", "folded", NOTHING),
        output("scores"), output("turned"), output("same"), output("folded")));
}

/* The model and the device are freed at once: the program keeps what it needs of them. */
static tenon_program *compile(const char *device_name)
{
    tenon_model *model;
    tenon_device *device;
    tenon_program *program;
    message bytes = layer();
    assert_int_equal(tenon_model_load_bytes(bytes.bytes, bytes.size, NULL, &model, NULL), TENON_OK);
    assert_int_equal(tenon_device_open(device_name, (tenon_option[]){{"threads", "3"}, {0}}, &device, NULL),
                     TENON_OK);
    assert_int_equal(tenon_compile(model, device, NULL, &program, NULL), TENON_OK);
    tenon_model_free(model);
    tenon_device_free(device);
    return program;
}

static tenon_context *new_context(const char *device_name)
{
    tenon_program *program = compile(device_name);
    tenon_context *context;
    assert_int_equal(tenon_context_create(program, &context, NULL), TENON_OK);
    tenon_program_free(program);
    return context;
}

/* ---- Runs ---- */

enum { X, IDS, SHAPE, INPUT_COUNT };
enum { SCORES, TURNED, SAME, FOLDED, OUTPUT_COUNT };

typedef struct request {
    int64_t rows, x_shape[2], turned_shape[2], target[2], two;
    tenon_tensor inputs[INPUT_COUNT], outputs[OUTPUT_COUNT];
    tenon_error error;
    int64_t ids[MOST_ROWS];
    float x[MOST_ROWS * WIDTH];
} request;

static request *fill(request *r, int64_t rows)
{
    r->rows = r->x_shape[0] = r->turned_shape[1] = rows;
    r->x_shape[1] = r->turned_shape[0] = WIDTH;
    r->two = r->target[1] = 2;
    r->target[0] = rows * WIDTH / 2;
    for (int64_t i = 0; i < rows * WIDTH; i++)
        r->x[i] = pattern(i + rows);
    for (int64_t i = 0; i < rows; i++)
        r->ids[i] = i % TABLE_ROWS;
    r->inputs[X] = (tenon_tensor){"x", TENON_FLOAT32, 2, r->x_shape, .data = r->x};
    r->inputs[IDS] = (tenon_tensor){"ids", TENON_INT64, 1, &r->rows, .data = r->ids};
    r->inputs[SHAPE] = (tenon_tensor){"shape", TENON_INT64, 1, &r->two, .data = r->target};
    const char *names[] = {"scores", "turned", "same", "folded"};
    for (int i = 0; i < OUTPUT_COUNT; i++)
        r->outputs[i] = (tenon_tensor){names[i]};
    return r;
}

static request *new_request(int64_t rows)
{
    return fill(scratch(sizeof(request)), rows);
}

static void supply(request *r, int output, void *memory)
{
    const int64_t *shape = output == TURNED ? r->turned_shape : output == FOLDED ? r->target : r->x_shape;
    r->outputs[output] = (tenon_tensor){r->outputs[output].name, TENON_FLOAT32, 2, shape, .data = memory};
}

static void supply_all(request *r)
{
    for (int i = 0; i < OUTPUT_COUNT; i++)
        supply(r, i, scratch((size_t)r->rows * WIDTH * sizeof(float)));
}

static tenon_status run(tenon_context *context, request *r)
{
    return tenon_run(context, r->inputs, INPUT_COUNT, r->outputs, OUTPUT_COUNT, &r->error);
}

static float element(const tenon_tensor *tensor, int64_t index)
{
    float value;
    memcpy(&value, (const char *)tensor->data + index * (int64_t)sizeof value, sizeof value);
    return value;
}

static bool row_is_right(const request *r, int64_t row)
{
    double weights[WIDTH], total = 0;
    for (int j = 0; j < WIDTH; j++) {
        double product = 0;
        for (int k = 0; k < WIDTH; k++)
            product += (pattern(row * WIDTH + k + r->rows) + table[row % TABLE_ROWS][k]) * matrix[k][j];
        total += weights[j] = exp(product);
    }
    bool right = true;
    for (int64_t j = 0, at = row * WIDTH; j < WIDTH; j++, at++) {
        float x = pattern(at + r->rows);
        right &= fabs(element(&r->outputs[SCORES], at) - weights[j] / total) < 1e-6 &&
                 element(&r->outputs[TURNED], j * r->rows + row) == x &&
                 element(&r->outputs[SAME], at) == x && element(&r->outputs[FOLDED], at) == -x;
    }
    return right;
}

/* Checks the outputs, and frees those that Tenon allocated. It asserts nothing, so any thread may call it. */
static bool take_answers(request *r)
{
    bool right = r->outputs[SCORES].shape[0] == r->rows && r->outputs[TURNED].shape[1] == r->rows &&
                 r->outputs[FOLDED].shape[0] == r->target[0];
    for (int64_t row = 0; right && row < r->rows; row++)
        right = row_is_right(r, row);
    for (int i = 0; i < OUTPUT_COUNT; i++)
        tenon_tensor_free(&r->outputs[i]);
    return right;
}

static void assert_runs(tenon_context *context, request *r)
{
    if (run(context, r) != TENON_OK)
        fail_msg("%s", r->error.message);
    assert_true(take_answers(r));
}

/* ---- Memory ---- */

static _Atomic size_t allocation_count, allocated_bytes;

static bool count_allocation(size_t bytes)
{
    allocation_count++;
    allocated_bytes += bytes;
    return true;
}

static void count_allocations_of(tenon_context *context, request *r)
{
    allocation_count = allocated_bytes = 0;
    tn_set_allocation_gate(count_allocation);
    assert_runs(context, r);
    tn_set_allocation_gate(NULL);
}

static void a_warm_run_allocates_only_its_outputs(void **state)
{
    tenon_context *context = new_context(*state);
    assert_runs(context, new_request(MOST_ROWS));

    /* The elements come from the pool, which leaves each output's name and shape. */
    count_allocations_of(context, new_request(MOST_ROWS));
    assert_true(allocation_count <= OUTPUT_COUNT && allocated_bytes < 1024);

    for (int64_t rows = MOST_ROWS; rows > 2; rows /= 3) {
        request *r = new_request(rows);
        supply_all(r);
        count_allocations_of(context, r);
        assert_int_equal(allocation_count, 0);
    }
    tenon_context_free(context);
}

static void outputs_alias_nothing_and_outlive_everything(void **state)
{
    tenon_context *context = new_context(*state);
    request *first = new_request(7), *second = new_request(9);
    assert_int_equal(run(context, first), TENON_OK);
    memset(first->x, 0, sizeof first->x);
    assert_runs(context, second);
    tenon_context_free(context);
    assert_string_equal(first->outputs[SAME].name, "same");
    assert_true(take_answers(first));
}

static void an_output_can_be_asked_for_twice(void **state)
{
    tenon_context *context = new_context(*state);
    request *r = new_request(7);
    tenon_tensor outputs[] = {{"scores"}, {"scores"}};
    assert_int_equal(tenon_run(context, r->inputs, INPUT_COUNT, outputs, 2, NULL), TENON_OK);
    assert_ptr_not_equal(outputs[0].data, outputs[1].data);
    assert_memory_equal(outputs[0].data, outputs[1].data, 7 * WIDTH * sizeof(float));
    tenon_tensor_free(&outputs[0]);
    tenon_tensor_free(&outputs[1]);
    tenon_context_free(context);
}

static void supplied_outputs_may_be_unaligned_and_are_not_overrun(void **state)
{
    tenon_context *context = new_context(*state);
    size_t bytes = 7 * WIDTH * sizeof(float), margin = 64;
    for (size_t offset = 0; offset < 6; offset++) {
        request *r = new_request(7);
        uint8_t *memory[OUTPUT_COUNT];
        for (int i = 0; i < OUTPUT_COUNT; i++) {
            memory[i] = memset(scratch(bytes + 2 * margin), 0xA5, bytes + 2 * margin);
            supply(r, i, memory[i] + margin - offset);
        }
        assert_runs(context, r);
        for (int i = 0; i < OUTPUT_COUNT; i++) {
            assert_ptr_equal(r->outputs[i].data, memory[i] + margin - offset);
            for (size_t at = 0; at < bytes + 2 * margin; at++)
                assert_true(at - (margin - offset) < bytes || memory[i][at] == 0xA5);
        }
    }
    tenon_context_free(context);
}

static void any_output_may_overlap_an_input(void **state)
{
    tenon_context *context = new_context(*state);
    for (int output = 0; output < OUTPUT_COUNT; output++) {
        for (int shift = -3; shift <= 3; shift += 3) {
            request *r = new_request(200);
            r->inputs[X].data = memmove(r->x + 3, r->x, 200 * WIDTH * sizeof(float));
            supply(r, output, r->x + 3 + shift);
            assert_runs(context, r);
        }
        request *r = new_request(8);
        supply(r, output, r->ids);
        assert_runs(context, r);
    }
    tenon_context_free(context);
}

static void inputs_may_have_any_strides(void **state)
{
    tenon_context *context = new_context(*state);
    enum { ROWS = 9 };
    const int64_t layouts[][2] = {{1, ROWS}, {-WIDTH, 1}, {3 * WIDTH + 1, -2}, {-1, -ROWS}, {WIDTH, 1}};
    for (int i = 0; i < TN_COUNT_OF(layouts); i++) {
        for (int output = -1; output < OUTPUT_COUNT; output++) {
            request *r = new_request(ROWS);
            float *middle = r->x + MOST_ROWS;
            for (int at = 0; at < ROWS * WIDTH; at++)
                middle[at / WIDTH * layouts[i][0] + at % WIDTH * layouts[i][1]] = r->x[at];
            r->inputs[X].data = middle;
            r->inputs[X].strides = layouts[i];
            if (output >= 0)
                supply(r, output, middle - WIDTH);
            assert_runs(context, r);
        }
    }
    tenon_context_free(context);
}

/* ---- Failures ---- */

static void assert_refused(tenon_context *context, request *r, const char *phrase)
{
    assert_failure(run(context, r), &r->error, TENON_INVALID_ARGUMENT, phrase);
    for (int i = 0; i < OUTPUT_COUNT; i++)
        assert_null(r->outputs[i].owner);
    assert_runs(context, fill(r, r->rows));
    fill(r, r->rows);
}

static void the_context_survives_bad_requests(void **state)
{
    tenon_context *context = new_context(*state);
    request *r = new_request(6);
    r->inputs[X].name = "y";
    assert_refused(context, r, "no input \"y\"");
    r->inputs[IDS] = r->inputs[X];
    assert_refused(context, r, "given twice");
    r->inputs[X].dtype = TENON_FLOAT64;
    assert_refused(context, r, "is float64, but the model takes float32");
    r->inputs[X].rank = 1;
    assert_refused(context, r, "reshape it to rank 2");
    r->x_shape[1] = WIDTH / 2;
    assert_refused(context, r, "give axis 1 the size 16");
    r->x_shape[0] = 4;
    assert_refused(context, r, "sizes that are broadcast together");
    r->inputs[X].data = NULL;
    assert_refused(context, r, "has no data");
    r->inputs[X].memory = TENON_MEMORY_CUDA;
    assert_refused(context, r, "is on cuda:0");
    r->outputs[SAME].name = "other";
    assert_refused(context, r, "no output \"other\"");

    supply_all(r);
    r->outputs[TURNED].shape = r->x_shape;
    assert_refused(context, r, "but the result is float32[16, 6]");
    supply_all(r);
    r->outputs[FOLDED].shape = r->x_shape;
    assert_refused(context, r, "but the result is float32[48, 2]");
    supply_all(r);
    r->outputs[SCORES].dtype = TENON_INT32;
    assert_refused(context, r, "is int32[6, 16]");
    supply_all(r);
    r->outputs[SCORES].strides = (int64_t[]){1, 6};
    assert_refused(context, r, "supply dense memory");
    tenon_context_free(context);
}

static void the_context_survives_bad_data(void **state)
{
    tenon_context *context = new_context(*state);
    request *r = new_request(MOST_ROWS);
    r->target[1] = 3;
    assert_refused(context, r, "node \"fold\" (Reshape)");
    r->ids[MOST_ROWS - 1] = INT64_MIN;
    assert_refused(context, r, "node \"lookup\" (Gather)");

    /* The first bad index is the one reported, whichever thread met it. */
    r->ids[700] = -TABLE_ROWS - 72;
    r->ids[2900] = TABLE_ROWS;
    assert_refused(context, r, "-77");

    /* When two things are wrong, the one that is not reported must not be left for the next run. */
    r->ids[0] = TABLE_ROWS;
    r->target[1] = 3;
    assert_refused(context, r, "node");

    /* An output that nobody names is not computed, so its bad index goes unread. */
    r->ids[0] = TABLE_ROWS;
    assert_int_equal(tenon_run(context, r->inputs, INPUT_COUNT, &r->outputs[SAME], 1, NULL), TENON_OK);
    tenon_tensor_free(&r->outputs[SAME]);
    tenon_context_free(context);
}

static void the_context_survives_each_failed_allocation(void **state)
{
    request *r = new_request(0);
    for (int allowed = 0;; allowed++) {
        tenon_context *context = new_context(*state);
        allocations_allowed = allowed;
        tn_set_allocation_gate(limit_allocations);
        tenon_status status = run(context, fill(r, 5));
        tn_set_allocation_gate(NULL);
        if (status == TENON_OK)
            assert_true(take_answers(r) && allowed > 10);
        else
            assert_failure(status, &r->error, TENON_OUT_OF_MEMORY, "memory");
        assert_runs(context, fill(r, 5));
        tenon_context_free(context);
        if (status == TENON_OK)
            return;
    }
}

/* ---- Threads ---- */

typedef struct client {
    pthread_t thread;
    tenon_program *program;
    pthread_barrier_t *start;
    int number, mistakes;
    request request;
} client;

static void *serve(void *argument)
{
    static const int64_t sizes[] = {0, 1, 2, 17, 1, 300, MOST_ROWS, 64, 5};
    client *self = argument;
    tenon_context *context;
    self->mistakes = tenon_context_create(self->program, &context, NULL) != TENON_OK;
    pthread_barrier_wait(self->start); /* so that they race to compile each variant */
    for (int i = 0; i < 30 && !self->mistakes; i++) {
        request *r = fill(&self->request, sizes[(i + self->number / 2) % TN_COUNT_OF(sizes)]);
        if (r->rows && i % 4 == self->number % 4) {
            r->ids[r->rows - 1] = TABLE_ROWS;
            self->mistakes += run(context, r) != TENON_INVALID_ARGUMENT;
        } else {
            self->mistakes += run(context, r) != TENON_OK || !take_answers(r);
        }
    }
    tenon_context_free(context);
    return NULL;
}

static void many_threads_share_a_program_and_its_variants(void **state)
{
    enum { CLIENT_COUNT = 8 };
    tenon_program *program = compile(*state);
    client *clients = malloc(CLIENT_COUNT * sizeof(client));
    pthread_barrier_t start;
    assert_non_null(clients);
    pthread_barrier_init(&start, NULL, CLIENT_COUNT);
    for (int i = 0; i < CLIENT_COUNT; i++) {
        clients[i].program = program;
        clients[i].start = &start;
        clients[i].number = i;
        assert_int_equal(pthread_create(&clients[i].thread, NULL, serve, &clients[i]), 0);
    }
    for (int i = 0; i < CLIENT_COUNT; i++)
        pthread_join(clients[i].thread, NULL);
    for (int i = 0; i < CLIENT_COUNT; i++)
        assert_int_equal(clients[i].mistakes, 0);
    assert_int_equal(tenon_program_variant_count(program), 3); /* for no rows, one, and more */
    pthread_barrier_destroy(&start);
    free(clients);
    tenon_program_free(program);
}

/* ---- Forks ---- */

/* A thread's first run, which pauses at one of its allocations while the process forks. */
static struct {
    tenon_program *program;
    request *request;
    int allocations_left;
    sem_t has_stopped, may_go_on;
    bool is_right;
} first_run;

static _Thread_local bool is_first_run;

/* The pause is limited, since a fork waits for some allocations. */
static bool pause_at_allocation(size_t bytes)
{
    (void)bytes;
    if (is_first_run && first_run.allocations_left-- == 0) {
        sem_post(&first_run.has_stopped);
        wait_at_most(&first_run.may_go_on, 50);
    }
    return true;
}

static bool runs_in_a_new_context(tenon_program *program, request *r)
{
    tenon_context *context;
    bool right = tenon_context_create(program, &context, NULL) == TENON_OK && run(context, r) == TENON_OK &&
                 take_answers(r);
    tenon_context_free(context);
    return right;
}

static void *make_first_run(void *unused)
{
    is_first_run = true;
    first_run.is_right = runs_in_a_new_context(first_run.program, first_run.request);
    sem_post(&first_run.has_stopped);
    return unused;
}

static bool runs_and_frees(void *r)
{
    bool right = runs_in_a_new_context(first_run.program, r);
    tenon_program_free(first_run.program);
    return right;
}

static void a_child_can_run_whatever_another_thread_was_doing(void **state)
{
    SKIP_IF_EMULATED();
    request *childs = new_request(MOST_ROWS);
    first_run.request = new_request(MOST_ROWS);
    tn_set_allocation_gate(pause_at_allocation);
    int forks = 0;
    do {
        pthread_t thread;
        first_run.program = compile(*state);
        first_run.allocations_left = forks++;
        fill(first_run.request, MOST_ROWS);
        sem_init(&first_run.has_stopped, 0, 0);
        sem_init(&first_run.may_go_on, 0, 0);
        assert_int_equal(pthread_create(&thread, NULL, make_first_run, NULL), 0);
        sem_wait(&first_run.has_stopped);
        assert_true(holds_in_a_child(runs_and_frees, childs));
        sem_post(&first_run.may_go_on);
        pthread_join(thread, NULL);
        assert_true(first_run.is_right);
        tenon_program_free(first_run.program);
    } while (first_run.allocations_left < 0);
    tn_set_allocation_gate(NULL);
    assert_true(forks > 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON("cpu", a_warm_run_allocates_only_its_outputs),
        ON_BOTH(outputs_alias_nothing_and_outlive_everything),
        ON_BOTH(an_output_can_be_asked_for_twice),
        ON_BOTH(supplied_outputs_may_be_unaligned_and_are_not_overrun),
        ON_BOTH(any_output_may_overlap_an_input),
        ON_BOTH(inputs_may_have_any_strides),
        ON_BOTH(the_context_survives_bad_requests),
        ON_BOTH(the_context_survives_bad_data),
        ON_BOTH(the_context_survives_each_failed_allocation),
        ON_BOTH(many_threads_share_a_program_and_its_variants),
        ON("cpu", a_child_can_run_whatever_another_thread_was_doing),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
