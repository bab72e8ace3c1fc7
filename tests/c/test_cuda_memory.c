/* Memory on a GPU: the caller's tensors and streams, the pool, and running out. */
#include "test_cuda_support.h"

enum { ROWS = 5, LENGTH = 7, COUNT = ROWS * LENGTH };
static const int64_t shape[] = {ROWS, LENGTH};

static message negation(void)
{
    return JOIN(node("Neg", "x", "y", NOTHING), matrix_input("x", TENON_FLOAT32), output("y"));
}

static float *counting(size_t count)
{
    float *values = scratch(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)i + 1;
    return values;
}

static void device_inputs_may_have_any_strides(void **state)
{
    (void)state;
    tn_gpu *gpu = open_gpu();
    tenon_context *context = context_for(gpu, negation());
    float *values = counting((size_t)4 * COUNT), *memory = upload(gpu, values, sizeof *values * 4 * COUNT);
    const struct {
        int64_t offset, strides[2];
    } layouts[] = {{0, {LENGTH, 1}}, {1, {LENGTH, 1}}, {3, {1, ROWS}}, {COUNT, {-LENGTH, 2}}, {2, {0, 1}}};
    for (int i = 0; i < TN_COUNT_OF(layouts); i++) {
        const int64_t *strides = layouts[i].strides;
        tenon_tensor x = {
            "x", TENON_FLOAT32, 2, shape, strides, memory + layouts[i].offset, TENON_MEMORY_CUDA};
        tenon_tensor y = {"y", .memory = TENON_MEMORY_CUDA};
        assert_ok(tenon_run(context, &x, 1, &y, 1, &error));
        assert_int_equal(y.memory, TENON_MEMORY_CUDA);
        const float *got = download(gpu, y.data, COUNT * sizeof *got);
        for (int k = 0; k < COUNT; k++)
            assert_true(got[k] ==
                        -values[layouts[i].offset + k / LENGTH * strides[0] + k % LENGTH * strides[1]]);
        tenon_tensor_free(&y);
    }
    release(gpu, memory);
    tenon_context_free(context);
    close_gpu(gpu);
}

static void an_output_may_overlap_an_input_on_the_callers_stream(void **state)
{
    (void)state;
    tn_gpu *gpu = open_gpu();
    tenon_context *context = context_for(gpu, negation());
    CUstream queue;
    assert_int_equal(gpu->cuda.cuStreamCreate(&queue, CU_STREAM_NON_BLOCKING), 0);
    tenon_context_set_stream(context, queue);

    /* Nothing waits for the input, so only the order of the stream makes it arrive in time. */
    size_t bytes = (COUNT + 2) * sizeof(float);
    float *values = counting(COUNT + 2), *memory = upload(gpu, scratch(bytes), bytes);
    assert_int_equal(gpu->cuda.cuMemcpyHtoDAsync_v2(tn_cuda_address(memory), values, bytes, queue), 0);
    tenon_tensor x = {"x", TENON_FLOAT32, 2, shape, NULL, memory, TENON_MEMORY_CUDA};
    tenon_tensor y = {"y", TENON_FLOAT32, 2, shape, NULL, memory + 1, TENON_MEMORY_CUDA};
    assert_ok(tenon_run(context, &x, 1, &y, 1, &error));

    const float *got = download(gpu, memory, bytes);
    for (int k = 0; k < COUNT + 2; k++)
        assert_true(got[k] == (k == 0 || k > COUNT ? values[k] : -values[k - 1]));
    tenon_context_free(context);
    gpu->cuda.cuStreamDestroy_v2(queue);
    release(gpu, memory);
    close_gpu(gpu);
}

static void a_tensor_on_another_gpu_is_refused(void **state)
{
    (void)state;
    tn_gpu *gpu = open_gpu();
    tenon_context *context = context_for(gpu, negation());
    void *memory = upload(gpu, counting(COUNT), COUNT * sizeof(float));
    tenon_tensor x = {"x", TENON_FLOAT32, 2, shape, NULL, memory, TENON_MEMORY_CUDA, .device_index = 1};
    assert_failure(tenon_run(context, &x, 1, &(tenon_tensor){"y"}, 1, &error), &error, TENON_INVALID_ARGUMENT,
                   "\"x\"");
    release(gpu, memory);
    tenon_context_free(context);
    close_gpu(gpu);
}

/* ---- The driver's allocator, watched ---- */

static CUresult (*driver_allocate)(CUdeviceptr *, size_t);
static int allocation_count, allocation_limit;

static CUresult allocate_within_limit(CUdeviceptr *address, size_t bytes)
{
    if (allocation_count == allocation_limit)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocation_count++;
    return driver_allocate(address, bytes);
}

static void watch_allocations(tn_gpu *gpu, int limit)
{
    driver_allocate = gpu->cuda.cuMemAlloc_v2;
    gpu->cuda.cuMemAlloc_v2 = allocate_within_limit;
    allocation_count = 0;
    allocation_limit = limit;
}

/* y = (-x · xᵀ) · 2, which has a weight, a temporary and a product. */
static message gram_matrix(void)
{
    return JOIN(node("Neg", "x", "negated", NOTHING), node("Transpose", "x", "turned", NOTHING),
                node("MatMul", "negated turned", "product", NOTHING),
                node("Mul", "product gain", "y", NOTHING),
                weight(vector("gain", TENON_FLOAT32, ROWS, nested(9, ARRAY(float, 2, 2, 2, 2, 2)))),
                matrix_input("x", TENON_FLOAT32), output("y"));
}

static tenon_status run_gram_matrix(tenon_context *context, tenon_memory memory)
{
    tenon_tensor x = {"x", TENON_FLOAT32, 2, shape, NULL, counting(COUNT)}, y = {"y", .memory = memory};
    TN_CHECK(tenon_run(context, &x, 1, &y, 1, &error));
    if (memory == TENON_MEMORY_HOST)
        assert_true(*(float *)y.data == -2 * (1 + 4 + 9 + 16 + 25 + 36 + 49));
    tenon_tensor_free(&y);
    return TENON_OK;
}

static void warm_runs_allocate_nothing(void **state)
{
    (void)state;
    tn_gpu *gpu = open_gpu();
    tenon_context *context = context_for(gpu, gram_matrix());
    watch_allocations(gpu, -1);
    assert_ok(run_gram_matrix(context, TENON_MEMORY_HOST));
    assert_ok(run_gram_matrix(context, TENON_MEMORY_CUDA));
    assert_true(allocation_count > 0);
    allocation_count = 0;
    for (int run = 0; run < 6; run++)
        assert_ok(run_gram_matrix(context, run % 2 ? TENON_MEMORY_CUDA : TENON_MEMORY_HOST));
    assert_int_equal(allocation_count, 0);
    tenon_context_free(context);
    close_gpu(gpu);
}

static void running_out_at_any_allocation_leaves_the_context_usable(void **state)
{
    (void)state;
    tenon_status status = TENON_OUT_OF_MEMORY;
    for (int limit = 0; status != TENON_OK; limit++) {
        tn_gpu *gpu = open_gpu();
        tenon_context *context = context_for(gpu, gram_matrix());
        watch_allocations(gpu, limit);
        status = run_gram_matrix(context, TENON_MEMORY_HOST);
        if (status != TENON_OK || limit == 0)
            assert_failure(status, &error, TENON_OUT_OF_MEMORY, "out of memory");
        allocation_limit = -1;
        assert_ok(run_gram_matrix(context, TENON_MEMORY_HOST));
        tenon_context_free(context);
        close_gpu(gpu);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(device_inputs_may_have_any_strides),
        cmocka_unit_test(an_output_may_overlap_an_input_on_the_callers_stream),
        cmocka_unit_test(a_tensor_on_another_gpu_is_refused),
        cmocka_unit_test(warm_runs_allocate_nothing),
        cmocka_unit_test(running_out_at_any_allocation_leaves_the_context_usable),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
