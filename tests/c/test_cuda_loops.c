/* Loop kernels on a GPU, in the ways that only C can reach: tensors at any address, with fences around them,
 * and launches that are watched or given another grid. */
#include <math.h>

#include "test_cuda_support.h"

#define FENCE 16
#define FENCE_VALUE 12345.0f

static tn_cuda driver;
static unsigned block_limit, launch_count, last_blocks, last_threads;

/* These runs have too few kernels to be replayed as graphs, so every launch comes here. */
static CUresult launch_watched(const CUlaunchConfig *asked, CUfunction function, void **parameters,
                               void **extra)
{
    CUlaunchConfig config = *asked;
    launch_count++;
    last_blocks = config.gridDimX;
    last_threads = config.blockDimX;
    if (config.gridDimX > block_limit)
        config.gridDimX = block_limit;
    return driver.cuLaunchKernelEx(&config, function, parameters, extra);
}

static tn_gpu *open_watched_gpu(unsigned most_blocks)
{
    tn_gpu *gpu = open_gpu();
    driver = gpu->cuda;
    gpu->cuda.cuLaunchKernelEx = launch_watched;
    block_limit = most_blocks;
    return gpu;
}

static tenon_context *context_of(tn_gpu *gpu, const char *op_type)
{
    return context_for(gpu,
                       JOIN(node(op_type, "x", "y", NOTHING), matrix_input("x", TENON_FLOAT32), output("y")));
}

/* ---- Answers ---- */

typedef void formula(const float *x, int64_t length, double *y);

static void negation(const float *x, int64_t length, double *y)
{
    for (int64_t i = 0; i < length; i++)
        y[i] = -x[i];
}

static void softmax(const float *x, int64_t length, double *y)
{
    double sum = 0;
    for (int64_t i = 0; i < length; i++)
        sum += y[i] = exp(x[i]);
    for (int64_t i = 0; i < length; i++)
        y[i] /= sum;
}

typedef struct layout {
    int64_t rows, length;
    int input_offset, output_offset; /* in elements, from an aligned address */
} layout;

/* Reading the input's fence would show in the answer, and writing the output's in the fence. */
static void check(tn_gpu *gpu, tenon_context *context, formula *answer, layout place)
{
    int64_t count = place.rows * place.length, total = count + 2 * FENCE,
            shape[] = {place.rows, place.length};
    size_t bytes = (size_t)total * sizeof(float);
    float *values = scratch(bytes);
    for (int64_t i = 0; i < total; i++)
        values[i] = FENCE_VALUE;
    float *to = upload(gpu, values, bytes), *x = values + FENCE + place.input_offset;
    for (int64_t i = 0; i < count; i++)
        x[i] = (float)sin((double)i);
    float *from = upload(gpu, values, bytes);

    int start = FENCE + place.output_offset;
    tenon_tensor in = {"x", TENON_FLOAT32, 2, shape, NULL, from + (x - values), TENON_MEMORY_CUDA};
    tenon_tensor out = {"y", TENON_FLOAT32, 2, shape, NULL, to + start, TENON_MEMORY_CUDA};
    launch_count = 0;
    assert_ok(tenon_run(context, &in, 1, &out, 1, &error));

    double *want = calloc((size_t)total, sizeof *want);
    assert_non_null(want);
    for (int64_t i = 0; i < total; i++)
        want[i] = FENCE_VALUE;
    for (int64_t row = 0; row < place.rows; row++)
        answer(x + row * place.length, place.length, want + start + row * place.length);
    const float *got = download(gpu, to, bytes);
    for (int64_t i = 0; i < total; i++)
        if (!(fabs(got[i] - want[i]) <= 2e-6 * fabs(want[i])))
            fail_msg("element %lld is %g, not %g", (long long)(i - start), got[i], want[i]);
    free(want);
    release(gpu, from);
    release(gpu, to);
}

/* ---- Tests ---- */

static void tensors_may_start_anywhere(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu(UINT32_MAX);
    tenon_context *rows = context_of(gpu, "Softmax"), *points = context_of(gpu, "Neg");
    const int64_t lengths[] = {2, 5, 64, 1001, 33001};
    for (int i = 0; i < TN_COUNT_OF(lengths); i++) {
        for (int offsets = 0; offsets<16; offsets += lengths[i]> 2000 ? 7 : 1) {
            layout place = {3, lengths[i], offsets % 4, offsets / 4};
            check(gpu, rows, softmax, place);
            check(gpu, points, negation, place);
        }
    }
    tenon_context_free(rows);
    tenon_context_free(points);
    close_gpu(gpu);
}

static void any_grid_gives_the_answer(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu(1);
    tenon_context *rows = context_of(gpu, "Softmax"), *points = context_of(gpu, "Neg");
    for (; block_limit <= 3; block_limit += 2) {
        check(gpu, points, negation, (layout){7, 1001});
        check(gpu, rows, softmax, (layout){37, 65});
        check(gpu, rows, softmax, (layout){4, 33001});
        check(gpu, rows, softmax, (layout){2, 270001});
    }
    block_limit = 8; /* one cluster */
    check(gpu, rows, softmax, (layout){3, 90001});
    tenon_context_free(rows);
    tenon_context_free(points);
    close_gpu(gpu);
}

static void a_long_row_is_split_among_blocks(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu(UINT32_MAX);
    tenon_context *context = context_of(gpu, "Softmax");
    check(gpu, context, softmax, (layout){1, 1 << 20});
    assert_int_equal(launch_count, 2);
    assert_true(last_blocks >= 64 || (int)last_blocks >= gpu->processor_count);
    tenon_context_free(context);
    close_gpu(gpu);
}

static void launches_seldom_change_as_a_size_grows(void **state)
{
    (void)state;
    tn_gpu *gpu = open_watched_gpu(UINT32_MAX);
    tenon_context *context = context_of(gpu, "Softmax");
    int changes = 0;
    for (int64_t length = 128; length <= 400; length++) {
        unsigned blocks = last_blocks, threads = last_threads;
        check(gpu, context, softmax, (layout){4, length});
        changes += length > 128 && (blocks != last_blocks || threads != last_threads);
    }
    assert_in_range(changes, 0, 2);
    tenon_context_free(context);
    close_gpu(gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_may_start_anywhere),
        cmocka_unit_test(any_grid_gives_the_answer),
        cmocka_unit_test(a_long_row_is_split_among_blocks),
        cmocka_unit_test(launches_seldom_change_as_a_size_grows),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
