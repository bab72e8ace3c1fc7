/* CUDA graphs: runs that differ only in sizes and addresses replay one, and nothing depends on having it. */
#include <pthread.h>

#include "base/memory.h"
#include "device/gpu/graphs.h"
#include "test_cuda_support.h"

#define LEGACY_STREAM ((void *)1)

/* ---- The driver, watched ---- */

static tn_cuda driver;
static atomic_int instantiated, destroyed, replays, uploads;
static bool refuses_graphs, refuses_launches;

static CUresult instantiate(CUgraphExec *ready, CUgraph graph, unsigned long long flags)
{
    if (refuses_graphs)
        return CUDA_ERROR_OUT_OF_MEMORY;
    instantiated++;
    return driver.cuGraphInstantiateWithFlags(ready, graph, flags);
}

static CUresult destroy(CUgraphExec graph)
{
    destroyed++;
    return driver.cuGraphExecDestroy(graph);
}

static CUresult replay(CUgraphExec graph, CUstream queue)
{
    replays++;
    return refuses_launches ? CUDA_ERROR_OUT_OF_MEMORY : driver.cuGraphLaunch(graph, queue);
}

static CUresult copy_up(CUdeviceptr to, const void *from, size_t bytes, CUstream queue)
{
    uploads++;
    return driver.cuMemcpyHtoDAsync_v2(to, from, bytes, queue);
}

static tn_gpu *open_watched_gpu(void)
{
    tn_gpu *gpu = open_gpu();
    driver = gpu->cuda;
    gpu->cuda.cuGraphInstantiateWithFlags = instantiate;
    gpu->cuda.cuGraphExecDestroy = destroy;
    gpu->cuda.cuGraphLaunch = replay;
    gpu->cuda.cuMemcpyHtoDAsync_v2 = copy_up;
    instantiated = destroyed = replays = uploads = 0;
    refuses_graphs = refuses_launches = false;
    return gpu;
}

static void close_watched_gpu(tn_gpu *gpu)
{
    assert_int_equal(destroyed, instantiated);
    close_gpu(gpu);
}

/* ---- A cache that grows ---- */

enum { WIDTH = 4, TABLE_LENGTH = 8, MOST_ROWS = 2 };

/* present = [past; table[ids] · m], and y = (the sum of its rows) · m, where m reverses a row. So y is the
 * sum of every row of ids so far. The first product is cuBLASLt's if the ids have two rows. */
static message decoder(void)
{
    message reversal = nested(9, ARRAY(float, 0, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0));
    message table = nested(9, ARRAY(float, 0, 1, 2, 3, 4, 5, 6, 7));
    return JOIN(node("Reshape", "flat shape", "m", NOTHING), node("Gather", "table ids", "x", NOTHING),
                node("MatMul", "x m", "key", NOTHING),
                node("Concat", "past key", "present", attribute("axis", 2, integer(3, 0))),
                node("ReduceSum", "present axes", "sum", NOTHING), node("MatMul", "sum m", "y", NOTHING),
                weight(vector("table", TENON_FLOAT32, TABLE_LENGTH, table)),
                weight(vector("flat", TENON_FLOAT32, (int64_t)WIDTH * WIDTH, reversal)),
                weight(vector("shape", TENON_INT64, 2, nested(9, ARRAY(int64_t, WIDTH, WIDTH)))),
                weight(vector("axes", TENON_INT64, 1, nested(9, ARRAY(int64_t, 0)))),
                matrix_input("ids", TENON_INT64), matrix_input("past", TENON_FLOAT32), output("y"),
                output("present"));
}

static tenon_program *compile_decoder_without(tn_gpu *gpu, const char *disabled)
{
    message file = model_of(decoder());
    tenon_model *model;
    tenon_program *program;
    assert_ok(tenon_model_load_bytes(file.bytes, file.size, NULL, &model, &error));
    assert_ok(tenon_compile(model, &gpu->device,
                            (tenon_option[]){{"state:past", "present"}, {"disable", disabled}, {0}}, &program,
                            &error));
    tenon_model_free(model);
    return program;
}

static tenon_program *compile_decoder(tn_gpu *gpu)
{
    return compile_decoder_without(gpu, "");
}

typedef struct decoding {
    tenon_context *context;
    int64_t rows;
    int steps, wrong_steps;
    float sums[WIDTH];
    tenon_error error;
} decoding;

static decoding start_decoding(tenon_program *program, int64_t rows)
{
    decoding d = {.rows = rows};
    assert_ok(tenon_context_create(program, &d.context, &error));
    return d;
}

/* Other threads call this too, so it counts what is wrong and asserts nothing. */
static tenon_status step(decoding *d, int64_t first_id)
{
    int64_t ids[MOST_ROWS * WIDTH];
    for (int i = 0; i < MOST_ROWS * WIDTH; i++)
        ids[i] = i ? (d->steps * 3 + i) % TABLE_LENGTH : first_id;
    float zeros[3 * WIDTH] = {0}, y[WIDTH];
    tenon_tensor inputs[] = {{"ids", TENON_INT64, 2, (int64_t[]){d->rows, WIDTH}, NULL, ids},
                             {"past", TENON_FLOAT32, 2, (int64_t[]){3, WIDTH}, NULL, zeros}};
    tenon_tensor result = {"y", TENON_FLOAT32, 2, (int64_t[]){1, WIDTH}, NULL, y};
    TN_CHECK(tenon_run(d->context, inputs, d->steps ? 1 : 2, &result, 1, &d->error));
    for (int i = 0; i < d->rows * WIDTH; i++)
        d->sums[i % WIDTH] += (float)ids[i];
    bool is_right = true;
    for (int i = 0; i < WIDTH; i++)
        is_right &= y[i] == d->sums[i];
    d->wrong_steps += !is_right;
    d->steps++;
    return TENON_OK;
}

static void decode(decoding *d, int steps)
{
    for (int i = 0; i < steps; i++)
        d->wrong_steps += step(d, i % TABLE_LENGTH) != TENON_OK;
}

static void finish_decoding(decoding *d)
{
    if (d->wrong_steps)
        fail_msg("%d wrong steps; the last error was \"%s\"", d->wrong_steps, d->error.message);
    tenon_context_free(d->context);
}

static void a_growing_cache_takes_few_graphs(void **state)
{
    (void)state;
    for (int rows = 1; rows <= MOST_ROWS; rows++) {
        tn_gpu *gpu = open_watched_gpu();
        tenon_program *program = compile_decoder(gpu);
        decoding d = start_decoding(program, rows);
        decode(&d, 300);
        assert_in_range(instantiated, 1, 8);
        assert_in_range(replays, 285, 300);
        finish_decoding(&d);
        tenon_program_free(program);
        close_watched_gpu(gpu);
    }
}

static int allocation_count;

static bool count_allocation(size_t bytes)
{
    (void)bytes;
    allocation_count++;
    return true;
}

static void a_replay_is_one_upload_on_any_stream_and_allocates_nothing(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu();
    tenon_program *program = compile_decoder(gpu);
    CUstream callers;
    assert_int_equal(gpu->cuda.cuStreamCreate(&callers, CU_STREAM_NON_BLOCKING), 0);
    void *queues[] = {LEGACY_STREAM, callers, NULL};
    decoding d = start_decoding(program, 2);
    tenon_context_set_stream(d.context, LEGACY_STREAM);
    decode(&d, 70);

    replays = uploads = allocation_count = 0;
    tn_set_allocation_gate(count_allocation);
    for (int i = 0; i < 6; i++) {
        tenon_context_set_stream(d.context, queues[i % TN_COUNT_OF(queues)]);
        decode(&d, 1);
    }
    tn_set_allocation_gate(NULL);
    assert_int_equal(replays, 6);
    assert_int_equal(uploads, 2 * 6); /* the other is that of the ids */
    assert_int_equal(allocation_count, 0);
    finish_decoding(&d);
    gpu->cuda.cuStreamDestroy_v2(callers);
    tenon_program_free(program);
    close_watched_gpu(gpu);
}

static void a_replay_that_fails_leaves_the_state_as_it_was(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu();
    tenon_program *program = compile_decoder(gpu);
    decoding d = start_decoding(program, 1);
    decode(&d, 20);
    replays = 0;
    assert_failure(step(&d, 77), &d.error, TENON_INVALID_ARGUMENT, "index 77");
    refuses_launches = true;
    assert_failure(step(&d, 1), &d.error, TENON_OUT_OF_MEMORY, "replay a graph");
    refuses_launches = false;
    decode(&d, 3);
    assert_int_equal(replays, 5);
    finish_decoding(&d);
    tenon_program_free(program);
    close_watched_gpu(gpu);
}

static void kernels_are_launched_singly_if_there_is_no_graph_to_be_had(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu();
    tenon_program *program = compile_decoder(gpu);
    refuses_graphs = true;
    decoding d = start_decoding(program, 2);
    decode(&d, 20);
    assert_int_equal(replays, 0);
    finish_decoding(&d);
    tenon_program_free(program);
    close_watched_gpu(gpu);
}

static void *decode_on_thread(void *d)
{
    decode(d, 40);
    return NULL;
}

static void threads_capture_while_others_use_the_legacy_stream(void **state)
{
    (void)state;
    enum { THREADS = 4 };
    tn_gpu *gpu = open_watched_gpu();
    tenon_program *program = compile_decoder(gpu);
    decoding all[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        all[i] = start_decoding(program, 1 + i / 2);
        tenon_context_set_stream(all[i].context, i % 2 ? LEGACY_STREAM : NULL);
    }
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, decode_on_thread, &all[i]), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_in_range(replays, THREADS * 30, THREADS * 40);
    for (int i = 0; i < THREADS; i++)
        finish_decoding(&all[i]);
    tenon_program_free(program);
    close_watched_gpu(gpu);
}

/* ---- Sizes that are frozen ---- */

/* y = -((-x) · xᵀ), whose product is another call of cuBLASLt for each size. */
static void run_gram_matrix(tenon_context *context, int64_t length)
{
    float *ones = scratch(2 * (size_t)length * sizeof *ones), y[4];
    for (int i = 0; i < 2 * length; i++)
        ones[i] = 1;
    tenon_tensor x = {"x", TENON_FLOAT32, 2, (int64_t[]){2, length}, NULL, ones};
    tenon_tensor result = {"y", TENON_FLOAT32, 2, (int64_t[]){2, 2}, NULL, y};
    assert_ok(tenon_run(context, &x, 1, &result, 1, &error));
    assert_true(y[0] == (float)length && y[3] == (float)length);
}

static void only_repeated_lists_are_captured_and_few_are_kept(void **state)
{
    (void)state;
    enum { LENGTHS = TN_GPU_GRAPH_COUNT + 8 };
    tn_gpu *gpu = open_watched_gpu();
    tenon_context *context = context_for(
        gpu, JOIN(node("Neg", "x", "negated", NOTHING), node("Transpose", "x", "turned", NOTHING),
                  node("MatMul", "negated turned", "product", NOTHING), node("Neg", "product", "y", NOTHING),
                  matrix_input("x", TENON_FLOAT32), output("y")));
    for (int run = 0; run < 2 * LENGTHS; run++)
        run_gram_matrix(context, 3 + run % LENGTHS);
    assert_int_equal(instantiated, 0);
    for (int run = 0; run < 5 * LENGTHS; run++)
        run_gram_matrix(context, 100 + run / 5);
    assert_true(instantiated >= LENGTHS);
    assert_int_equal(instantiated - destroyed, TN_GPU_GRAPH_COUNT);
    tenon_context_free(context);
    close_watched_gpu(gpu);
}

static void graphs_can_be_disabled(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu();
    tenon_program *program = compile_decoder_without(gpu, "graphs");
    decoding d = start_decoding(program, 1);
    decode(&d, 8);
    finish_decoding(&d);
    assert_int_equal(instantiated, 0);
    tenon_program_free(program);
    close_watched_gpu(gpu);
}

/* ---- Random numbers ---- */

/* y = dropout(softmax(x·xᵀ))·x, between two other kernels so that there are enough for a graph. */
static message attention_with_dropout(void)
{
    message shape = JOIN(nested(1, text(2, "rows")), nested(1, integer(1, WIDTH)));
    message type = nested(2, nested(1, JOIN(integer(1, TENON_FLOAT32), nested(2, shape))));
    return JOIN(node("Neg", "given", "x", NOTHING), node("Transpose", "x", "xt", NOTHING),
                node("MatMul", "x xt", "scores", NOTHING), node("Softmax", "scores", "weights", NOTHING),
                node("Dropout", "weights ratio trains", "kept", NOTHING),
                node("MatMul", "kept x", "y", NOTHING), node("Add", "y y", "twice", NOTHING),
                weight(vector("ratio", TENON_FLOAT32, 1, nested(9, ARRAY(float, 0.5f)))),
                weight(vector("trains", TENON_BOOL, 1, nested(9, ARRAY(uint8_t, 1)))),
                nested(11, JOIN(text(1, "given"), type)), output("twice"));
}

static void a_new_seed_replays_the_same_graph(void **state)
{
    (void)state;
    enum { ROWS = 12, SEEDS = 3 };
    tn_gpu *gpu = open_watched_gpu();
    tenon_context *context = context_for(gpu, attention_with_dropout());
    float x[ROWS * WIDTH], results[2 * SEEDS][ROWS * WIDTH];
    for (int i = 0; i < ROWS * WIDTH; i++)
        x[i] = (float)i / 64;
    for (int run = 0; run < 2 * SEEDS; run++) {
        int64_t shape[] = {ROWS, WIDTH};
        tenon_tensor given = {"given", TENON_FLOAT32, 2, shape, NULL, x};
        tenon_tensor result = {"twice", TENON_FLOAT32, 2, shape, NULL, results[run]};
        tenon_context_set_seed(context, (uint64_t)(run % SEEDS));
        assert_ok(tenon_run(context, &given, 1, &result, 1, &error));
        for (int earlier = 0; earlier < run; earlier++) {
            bool is_same = true;
            for (int i = 0; i < ROWS * WIDTH; i++)
                is_same &= results[run][i] == results[earlier][i];
            assert_int_equal(is_same, run - earlier == SEEDS);
        }
    }
    assert_int_equal(instantiated, 1);
    assert_int_equal(replays, 2 * SEEDS - 1);
    tenon_context_free(context);
    close_watched_gpu(gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_growing_cache_takes_few_graphs),
        cmocka_unit_test(a_replay_is_one_upload_on_any_stream_and_allocates_nothing),
        cmocka_unit_test(a_replay_that_fails_leaves_the_state_as_it_was),
        cmocka_unit_test(kernels_are_launched_singly_if_there_is_no_graph_to_be_had),
        cmocka_unit_test(threads_capture_while_others_use_the_legacy_stream),
        cmocka_unit_test(only_repeated_lists_are_captured_and_few_are_kept),
        cmocka_unit_test(graphs_can_be_disabled),
        cmocka_unit_test(a_new_seed_replays_the_same_graph),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
