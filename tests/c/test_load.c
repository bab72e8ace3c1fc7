/* A program under load: many threads whose runs keep needing other variants, and a long life of runs. `make
 * threads` runs this under ThreadSanitizer. */
#include <malloc.h>
#include <pthread.h>
#include <sched.h>

#include "onnx_writer.h"
#include "runtime/cache.h"

#define WIDTH 8
#define MOST_ROWS 2000 /* enough for a run to be shared among the device's threads */
#define RANK 5

/* Each way to reduce three of five axes, in any order and with either sign, has a variant of its own. */
#define CHOICE_COUNT 120
_Static_assert(CHOICE_COUNT > TN_MOST_VARIANTS, "variants must be dropped");

static float matrix[WIDTH * WIDTH];

static message typed_input(const char *name, tenon_dtype dtype, message dims)
{
    return nested(11, JOIN(text(1, name), nested(2, nested(1, JOIN(integer(1, dtype), nested(2, dims))))));
}

/* y = x · matrix, and total = the sum of a cube of ones over `axes`. Small whole numbers keep both exact. */
static tenon_program *compile(void)
{
    for (int i = 0; i < WIDTH * WIDTH; i++)
        matrix[i] = (float)(i % 5 - 2);
    message two = nested(1, integer(1, 2)), data = {(const uint8_t *)matrix, sizeof matrix};
    message bytes = model_of(
        JOIN(typed_input("x", TENON_FLOAT32, JOIN(nested(1, text(2, "rows")), nested(1, integer(1, WIDTH)))),
             typed_input("cube", TENON_FLOAT32, JOIN(two, two, two, two, two)),
             typed_input("axes", TENON_INT64, nested(1, integer(1, 3))),
             weight(JOIN(integer(1, WIDTH), vector("matrix", TENON_FLOAT32, WIDTH, nested(9, data)))),
             node("MatMul", "x matrix", "y", NOTHING), node("ReduceSum", "cube axes", "total", NOTHING),
             output("y"), output("total")));
    tenon_model *model;
    tenon_device *device;
    tenon_program *program;
    assert_int_equal(tenon_model_load_bytes(bytes.bytes, bytes.size, NULL, &model, NULL), TENON_OK);
    assert_int_equal(tenon_device_open("cpu", (tenon_option[]){{"threads", "2"}, {0}}, &device, NULL),
                     TENON_OK);
    assert_int_equal(tenon_compile(model, device, NULL, &program, NULL), TENON_OK);
    tenon_model_free(model);
    tenon_device_free(device);
    return program;
}

typedef struct client {
    pthread_t thread;
    tenon_program *program;
    tenon_context *context;
    int number, mistakes;
    int checks_left; /* before its run is cancelled */
    float x[MOST_ROWS * WIDTH], cube[1 << RANK];
    int64_t x_shape[2], axes[3];
    tenon_tensor inputs[3], outputs[2];
} client;

static void prepare(client *self, int64_t rows, int choice)
{
    static const int64_t cube_shape[RANK] = {2, 2, 2, 2, 2}, three = 3;
    for (int64_t i = 0; i < rows * WIDTH; i++)
        self->x[i] = (float)((i + rows) % 7);
    for (int i = 0; i < 1 << RANK; i++)
        self->cube[i] = 1;
    int64_t left[RANK] = {0, 1, 2, 3, 4};
    for (int i = 0; i < 3; choice /= RANK - i++) {
        self->axes[i] = left[choice % (RANK - i)];
        left[choice % (RANK - i)] = left[RANK - i - 1];
    }
    self->axes[0] -= choice ? RANK : 0;
    self->x_shape[0] = rows;
    self->x_shape[1] = WIDTH;
    self->inputs[0] = (tenon_tensor){"x", TENON_FLOAT32, 2, self->x_shape, .data = self->x};
    self->inputs[1] = (tenon_tensor){"cube", TENON_FLOAT32, RANK, cube_shape, .data = self->cube};
    self->inputs[2] = (tenon_tensor){"axes", TENON_INT64, 1, &three, .data = self->axes};
    self->outputs[0] = (tenon_tensor){"y"};
    self->outputs[1] = (tenon_tensor){"total"};
}

/* Checks the outputs and frees them. It asserts nothing, so any thread may call it. */
static bool take_answers(client *self)
{
    const float *y = self->outputs[0].data, *total = self->outputs[1].data;
    bool right = self->outputs[0].shape[0] == self->x_shape[0] && total[0] == 8 && total[3] == 8;
    for (int i = 0; i < 3; i++)
        right &= self->outputs[1].shape[(self->axes[i] + RANK) % RANK] == 1;
    for (int64_t at = 0; right && at < self->x_shape[0] * WIDTH; at++) {
        float sum = 0;
        for (int64_t k = 0; k < WIDTH; k++)
            sum += self->x[at - at % WIDTH + k] * matrix[k * WIDTH + at % WIDTH];
        right = y[at] == sum;
    }
    tenon_tensor_free(&self->outputs[0]);
    tenon_tensor_free(&self->outputs[1]);
    return right;
}

static tenon_status run(client *self)
{
    return tenon_run(self->context, self->inputs, 3, self->outputs, 2, NULL);
}

/* Its variant may be dropped between the two calls. */
static bool differentiates(client *self)
{
    if (tenon_forward(self->context, self->inputs, 3, self->outputs, 2, (const char *[]){"total", NULL},
                      (const char *[]){"cube", NULL}, NULL) != TENON_OK)
        return false;
    sched_yield();
    tenon_tensor seed = self->outputs[1], gradient = {"cube"};
    bool right = tenon_backward(self->context, &seed, 1, &gradient, 1, NULL) == TENON_OK &&
                 ((const float *)gradient.data)[(1 << RANK) - 1] == 8;
    tenon_tensor_free(&gradient);
    return take_answers(self) && right;
}

static int has_no_checks_left(void *closure)
{
    return ((client *)closure)->checks_left-- <= 0;
}

static bool is_cancelled_or_right(client *self, int checks)
{
    self->checks_left = checks;
    tenon_set_cancel_check(has_no_checks_left, self);
    tenon_status status = run(self);
    tenon_set_cancel_check(NULL, NULL);
    return self->checks_left < 0 ? status == TENON_CANCELLED : status == TENON_OK && take_answers(self);
}

static void *serve(void *argument)
{
    static const int64_t sizes[] = {0, 1, 2, 17, 300, 3, MOST_ROWS};
    client *self = argument;
    self->mistakes = tenon_context_create(self->program, &self->context, NULL) != TENON_OK;
    for (int turn = 0; turn < 300 && !self->mistakes; turn++) {
        prepare(self, sizes[(turn + self->number) % TN_COUNT_OF(sizes)],
                (turn / 3 + self->number / 2 * 31) % CHOICE_COUNT);
        tenon_context_set_profiling(self->context, turn % 11 == 0 && self->number == 1);
        if (turn % 5 == 0)
            self->mistakes += !differentiates(self);
        else
            self->mistakes += !is_cancelled_or_right(self, turn % 5 == 1 ? turn % 8 : INT32_MAX);
        if (turn % 100 == 12 * self->number)
            tenon_program_trim(self->program);
    }
    tenon_context_free(self->context);
    return NULL;
}

static void eight_threads_share_variants_that_come_and_go(void **state)
{
    (void)state;
    enum { CLIENT_COUNT = 8 };
    tenon_program *program = compile();
    client *clients = calloc(CLIENT_COUNT, sizeof *clients);
    assert_non_null(clients);
    for (int i = 0; i < CLIENT_COUNT; i++) {
        clients[i].program = program;
        clients[i].number = i;
        assert_int_equal(pthread_create(&clients[i].thread, NULL, serve, &clients[i]), 0);
    }
    for (int i = 0; i < CLIENT_COUNT; i++)
        pthread_join(clients[i].thread, NULL);
    for (int i = 0; i < CLIENT_COUNT; i++)
        assert_int_equal(clients[i].mistakes, 0);
    free(clients);
    tenon_program_free(program);
}

static client *new_client(void)
{
    client *self = calloc(1, sizeof *self);
    assert_non_null(self);
    self->program = compile();
    assert_int_equal(tenon_context_create(self->program, &self->context, NULL), TENON_OK);
    return self;
}

static void free_client(client *self)
{
    tenon_context_free(self->context);
    tenon_program_free(self->program);
    free(self);
}

static void a_run_can_be_cancelled_at_each_check(void **state)
{
    (void)state;
    client *self = new_client();
    int checks = 0;
    do {
        tenon_program_trim(self->program);
        prepare(self, 5, 0);
        assert_true(is_cancelled_or_right(self, checks++));
    } while (self->checks_left < 0);
    assert_true(checks > 4); /* the start, the compiler and two kernels */
    free_client(self);
}

/* 0 under a sanitizer, whose allocator keeps no such count. */
static size_t bytes_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void memory_is_flat_over_100000_runs_and_trimming_frees_it(void **state)
{
    (void)state;
    enum { RUN_COUNT = 100000, RUNS_OF_A_CHOICE = 100, CYCLE = RUNS_OF_A_CHOICE * CHOICE_COUNT };
    client *self = new_client();
    size_t at_first = bytes_in_use(), after_two_cycles = 0;
    for (int turn = 0; turn < RUN_COUNT; turn++) {
        prepare(self, 2 + turn % 25, turn / RUNS_OF_A_CHOICE % CHOICE_COUNT);
        assert_true(run(self) == TENON_OK && take_answers(self));
        if (turn == 2 * CYCLE)
            after_two_cycles = bytes_in_use();
    }
    assert_int_equal(tenon_program_variant_count(self->program), RUN_COUNT / RUNS_OF_A_CHOICE);
    assert_in_range(bytes_in_use(), 0, after_two_cycles + after_two_cycles / 100);
    tenon_program_trim(self->program);
    assert_in_range(bytes_in_use(), 0, at_first + (after_two_cycles - at_first) / 20);
    free_client(self);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eight_threads_share_variants_that_come_and_go),
        cmocka_unit_test(a_run_can_be_cancelled_at_each_check),
        cmocka_unit_test(memory_is_flat_over_100000_runs_and_trimming_frees_it),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
