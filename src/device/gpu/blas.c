/* cuBLASLt is column-major, and takes a bias only in that order. A row-major matrix is its transpose there,
 * so we ask for dᵀ = bᵀ·aᵀ: the library's A is our b, and its B our a. */
#include "device/gpu/blas.h"

#include <inttypes.h>

#include "base/integer.h"
#include "device/gpu/choices.h"
#include "device/gpu/commands.h"

#define BUCKET_COUNT 1024
#define TUNED_SUGGESTIONS 8

/* A server that sees ever more lengths must not grow for ever, so a full cache starts again. */
#define MAX_RECIPES 8192

#define BLAS_CHECK(call)                      \
    do {                                      \
        cublasStatus_t result_ = (call);      \
        if (result_ != CUBLAS_STATUS_SUCCESS) \
            return result_;                   \
    } while (0)

/* The library's description of a problem, and one of the algorithms that it suggests. */
typedef struct recipe {
    struct recipe *next;
    tn_blas_problem problem;
    int rank, suggestion_count; /* a rank past the last suggestion takes that one */
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[TN_BLAS_MATRIX_COUNT];
    cublasLtMatmulHeuristicResult_t choice;
} recipe;

struct tn_blas_cache {
    int count;
    recipe *buckets[BUCKET_COUNT];
};

static cudaDataType library_type(int64_t dtype)
{
    return dtype == TN_F16    ? CUDA_R_16F
           : dtype == TN_BF16 ? CUDA_R_16BF
           : dtype == TN_F32  ? CUDA_R_32F
                              : CUDA_R_64F;
}

static cublasStatus_t set_bias(const tn_cuda *cuda, const recipe *r, CUdeviceptr bias)
{
    if (!r->problem.has_bias)
        return CUBLAS_STATUS_SUCCESS;
    return cuda->cublasLtMatmulDescSetAttribute(r->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias,
                                                sizeof bias);
}

static cublasStatus_t describe_operation(const tn_cuda *cuda, recipe *r)
{
    const tn_blas_problem *problem = &r->problem;
    bool is_double = problem->operand_dtype == TN_F64;
    BLAS_CHECK(cuda->cublasLtMatmulDescCreate(&r->operation,
                                              is_double            ? CUBLAS_COMPUTE_64F
                                              : problem->uses_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                   : CUBLAS_COMPUTE_32F,
                                              is_double ? CUDA_R_64F : CUDA_R_32F));
    const int32_t settings[][2] = {
        {CUBLASLT_MATMUL_DESC_TRANSA, problem->matrices[TN_BLAS_B].transposed ? CUBLAS_OP_T : CUBLAS_OP_N},
        {CUBLASLT_MATMUL_DESC_TRANSB, problem->matrices[TN_BLAS_A].transposed ? CUBLAS_OP_T : CUBLAS_OP_N},
        {CUBLASLT_MATMUL_DESC_EPILOGUE,
         problem->has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT},
    };
    for (int i = 0; i < TN_COUNT_OF(settings); i++)
        BLAS_CHECK(cuda->cublasLtMatmulDescSetAttribute(r->operation, settings[i][0], &settings[i][1],
                                                        sizeof(int32_t)));
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t describe_matrix(const tn_cuda *cuda, recipe *r, int which)
{
    const tn_blas_problem *problem = &r->problem;
    const tn_blas_matrix *matrix = &problem->matrices[which];
    uint64_t rows = (uint64_t)(which == TN_BLAS_B ? problem->k : problem->m);
    uint64_t columns = (uint64_t)(which == TN_BLAS_A ? problem->k : problem->n);
    bool is_operand = which == TN_BLAS_A || which == TN_BLAS_B;
    cublasLtMatrixLayout_t *layout = &r->layouts[which];
    BLAS_CHECK(cuda->cublasLtMatrixLayoutCreate(
        layout, library_type(is_operand ? problem->operand_dtype : problem->result_dtype),
        matrix->transposed ? rows : columns, matrix->transposed ? columns : rows, matrix->leading));
    int32_t batch = (int32_t)problem->batch;
    BLAS_CHECK(cuda->cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                                      sizeof batch));
    return cuda->cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                  &matrix->batch_stride, sizeof matrix->batch_stride);
}

static cublasStatus_t choose_algorithm(const tn_gpu *gpu, recipe *r, cublasLtMatmulPreference_t preference)
{
    const tn_cuda *cuda = &gpu->cuda;
    const tn_blas_matrix *matrices = r->problem.matrices;
    const int32_t settings[][2] = {
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (int32_t)matrices[TN_BLAS_B].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (int32_t)matrices[TN_BLAS_A].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, (int32_t)matrices[TN_BLAS_RESIDUAL].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, (int32_t)matrices[TN_BLAS_D].alignment},
        /* The other ways to split k keep partial sums in the result's type, which may have 16 bits. */
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
    };
    for (int i = 0; i < TN_COUNT_OF(settings); i++)
        BLAS_CHECK(cuda->cublasLtMatmulPreferenceSetAttribute(preference, settings[i][0], &settings[i][1],
                                                              sizeof(int32_t)));
    uint64_t scratch_bytes = TN_GPU_SCRATCH_BYTES;
    BLAS_CHECK(cuda->cublasLtMatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &scratch_bytes, sizeof scratch_bytes));
    cublasLtMatmulHeuristicResult_t suggestions[TUNED_SUGGESTIONS];
    BLAS_CHECK(cuda->cublasLtMatmulAlgoGetHeuristic(
        gpu->blas, r->operation, r->layouts[TN_BLAS_B], r->layouts[TN_BLAS_A], r->layouts[TN_BLAS_RESIDUAL],
        r->layouts[TN_BLAS_D], preference, r->rank ? TUNED_SUGGESTIONS : 1, suggestions,
        &r->suggestion_count));
    if (r->suggestion_count == 0)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    r->choice = suggestions[tn_min(r->rank, r->suggestion_count - 1)];
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t complete_recipe(const tn_gpu *gpu, recipe *r, CUdeviceptr bias)
{
    const tn_cuda *cuda = &gpu->cuda;
    BLAS_CHECK(describe_operation(cuda, r));
    BLAS_CHECK(set_bias(cuda, r, bias));
    for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++)
        BLAS_CHECK(describe_matrix(cuda, r, which));
    cublasLtMatmulPreference_t preference;
    BLAS_CHECK(cuda->cublasLtMatmulPreferenceCreate(&preference));
    cublasStatus_t result = choose_algorithm(gpu, r, preference);
    cuda->cublasLtMatmulPreferenceDestroy(preference);
    return result;
}

static void free_recipe(const tn_cuda *cuda, recipe *r)
{
    for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++)
        if (r->layouts[which])
            cuda->cublasLtMatrixLayoutDestroy(r->layouts[which]);
    if (r->operation)
        cuda->cublasLtMatmulDescDestroy(r->operation);
    tn_free(r);
}

void tn_blas_free_cache(tn_gpu_stream *stream)
{
    struct tn_blas_cache *cache = stream->blas_cache;
    for (int i = 0; cache && i < BUCKET_COUNT; i++) {
        while (cache->buckets[i]) {
            recipe *r = cache->buckets[i];
            cache->buckets[i] = r->next;
            free_recipe(&stream->gpu->cuda, r);
        }
    }
    tn_free(cache);
    stream->blas_cache = NULL;
}

static cublasStatus_t find_recipe(tn_gpu_stream *stream, const tn_blas_problem *problem, int rank,
                                  CUdeviceptr bias, recipe **out_recipe)
{
    size_t bucket = tn_hash(problem, sizeof *problem) % BUCKET_COUNT;
    for (recipe *r = stream->blas_cache ? stream->blas_cache->buckets[bucket] : NULL; r; r = r->next) {
        if (r->rank == rank && memcmp(&r->problem, problem, sizeof *problem) == 0) {
            *out_recipe = r;
            return set_bias(&stream->gpu->cuda, r, bias);
        }
    }

    if (stream->blas_cache && stream->blas_cache->count == MAX_RECIPES)
        tn_blas_free_cache(stream);
    if (!stream->blas_cache)
        stream->blas_cache = tn_allocate_zeroed(sizeof *stream->blas_cache);
    struct tn_blas_cache *cache = stream->blas_cache;
    recipe *r = cache ? tn_allocate_zeroed(sizeof *r) : NULL;
    if (!r)
        return CUBLAS_STATUS_ALLOC_FAILED;
    r->problem = *problem;
    r->rank = rank;
    cublasStatus_t result = complete_recipe(stream->gpu, r, bias);
    if (result != CUBLAS_STATUS_SUCCESS) {
        free_recipe(&stream->gpu->cuda, r);
        return result;
    }
    r->next = cache->buckets[bucket];
    *out_recipe = cache->buckets[bucket] = r;
    cache->count++;
    return CUBLAS_STATUS_SUCCESS;
}

typedef struct library_call {
    tn_blas_problem problem;
    int64_t rank;
    CUdeviceptr bias, addresses[TN_BLAS_MATRIX_COUNT];
} library_call;

static cublasStatus_t multiply(tn_gpu_stream *stream, CUstream queue, const library_call *call)
{
    const tn_blas_problem *problem = &call->problem;
    static const float single_factors[] = {0, 1};
    static const double double_factors[] = {0, 1};
    bool is_double = problem->operand_dtype == TN_F64;
    const void *zero = is_double ? (const void *)&double_factors[0] : &single_factors[0];
    const void *one = is_double ? (const void *)&double_factors[1] : &single_factors[1];
    void *at[TN_BLAS_MATRIX_COUNT];
    for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++)
        at[which] = (void *)(uintptr_t)call->addresses[which];

    recipe *r = NULL;
    BLAS_CHECK(find_recipe(stream, problem, (int)call->rank, call->bias, &r));
    const tn_gpu *gpu = stream->gpu;
    return gpu->cuda.cublasLtMatmul(gpu->blas, r->operation, one, at[TN_BLAS_B], r->layouts[TN_BLAS_B],
                                    at[TN_BLAS_A], r->layouts[TN_BLAS_A], problem->has_residual ? one : zero,
                                    at[TN_BLAS_RESIDUAL], r->layouts[TN_BLAS_RESIDUAL], at[TN_BLAS_D],
                                    r->layouts[TN_BLAS_D], &r->choice.algo, stream->scratch,
                                    TN_GPU_SCRATCH_BYTES, queue);
}

static tenon_status call_library(tn_gpu_stream *stream, CUstream queue, const void *arguments,
                                 tenon_error *error)
{
    const library_call *call = arguments;
    const tn_blas_problem *problem = &call->problem;
    cublasStatus_t result = multiply(stream, queue, call);
    tenon_status status = tn_blas_check(&stream->gpu->cuda, result, "multiply matrices on the GPU", error);
    if (status != TENON_OK)
        tn_error_append(error, " for %s [%" PRId64 ", %" PRId64 "] by [%" PRId64 ", %" PRId64 "]",
                        tenon_dtype_name((tenon_dtype)problem->operand_dtype), problem->m, problem->k,
                        problem->k, problem->n);
    return status;
}

static tenon_status queue_suggestion(tn_gpu_stream *stream, const void *closure, int rank, CUdeviceptr result,
                                     tenon_error *error)
{
    library_call call = *(const library_call *)closure;
    call.rank = rank;
    call.addresses[TN_BLAS_D] = result;
    recipe *r = NULL;
    if (rank > 0 && (find_recipe(stream, &call.problem, rank, call.bias, &r) != CUBLAS_STATUS_SUCCESS ||
                     rank >= r->suggestion_count))
        return tn_error(error, TENON_UNSUPPORTED, "cuBLASLt has no further algorithm");
    return tn_gpu_queue_call(stream, call_library, &call, sizeof call, error);
}

static tenon_status find_fastest(tn_gpu_stream *stream, const library_call *call, int *out_rank,
                                 tenon_error *error)
{
    const tn_blas_problem *problem = &call->problem;
    const tn_blas_matrix *result = &problem->matrices[TN_BLAS_D];
    int64_t reach = (problem->batch - 1) * result->batch_stride + problem->m * result->leading;
    tn_gpu_contest contest = {{TN_BLAS_ALGORITHM, problem, sizeof *problem},
                              TUNED_SUGGESTIONS,
                              queue_suggestion,
                              call,
                              reach * (int64_t)tenon_dtype_size((tenon_dtype)problem->result_dtype)};
    return tn_gpu_find_fastest(stream, &contest, out_rank, error);
}

tenon_status tn_blas_multiply(tn_gpu_stream *stream, const tn_blas_problem *problem,
                              const CUdeviceptr addresses[TN_BLAS_MATRIX_COUNT], CUdeviceptr bias, bool tunes,
                              tenon_error *error)
{
    library_call call = {*problem, .bias = bias};
    memcpy(call.addresses, addresses, sizeof call.addresses);
    int rank = 0;
    if (tunes)
        TN_CHECK(find_fastest(stream, &call, &rank, error));
    call.rank = rank;
    return tn_gpu_queue_call(stream, call_library, &call, sizeof call, error);
}

tenon_status tn_blas_apply_linear(tn_gpu_stream *stream, const tn_plan *plan, const tn_blas_linear *layer,
                                  const tn_gpu_library_epilogue *epilogue, const tn_gpu_library_addresses *at,
                                  tenon_error *error)
{
    const CUdeviceptr addresses[TN_BLAS_MATRIX_COUNT] = {layer->x, layer->weights, at->residual, at->result};
    const int64_t strides[TN_BLAS_MATRIX_COUNT] = {layer->x_stride, layer->weight_stride,
                                                   layer->result_stride, layer->result_stride};
    tn_blas_problem problem = {.operand_dtype = layer->dtype,
                               .result_dtype = epilogue->result_dtype,
                               .m = layer->m,
                               .n = layer->n,
                               .k = layer->k,
                               .batch = 1,
                               .has_bias = epilogue->bias != NULL,
                               .has_residual = epilogue->residual != NULL,
                               .uses_tf32 = plan->allows_tf32 && layer->dtype == TN_F32};
    for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++)
        problem.matrices[which] = (tn_blas_matrix){
            .transposed = which == TN_BLAS_B,
            .leading = strides[which],
            .alignment = tn_blas_alignment(addresses[which] | (which == TN_BLAS_D ? at->bias : 0))};
    return tn_blas_multiply(stream, &problem, addresses, at->bias, plan->tunes, error);
}
