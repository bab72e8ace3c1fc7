/* Launching attention and its gradient: the sizes and addresses of a run choose the method, its grid and the
 * order of its tasks. */
#include <math.h>

#include "base/integer.h"
#include "device/gpu/attention.h"

enum { BATCH, HEAD, POSITION, FEATURE };
enum { QUERIES, KEYS, VALUES, RESULT, RESULT_GRADIENT, MOST_OPERANDS };

#define LONGEST_MAPPED_STRIDE_BYTES ((int64_t)1 << 40)

/* Kernels count positions and tasks in 32 bits, and step a little past their ends. */
#define LARGEST_COUNT ((int64_t)1 << 30)

/* The streamed operands that tasks running together should read: most of an H100's L2 cache. */
#define CACHED_BYTES ((int64_t)36 << 20)
#define USUAL_PAIRS_TOGETHER 16

/* More would make the last block's merge longer than the work that they save. */
#define MOST_SPLITS 64

typedef struct operand {
    int64_t dims[4];
    tn_gpu_heads heads;
} operand;

/* As `hopper_parameters` in kernels/attention_gradient_wgmma.cu. Attention's own start at `maps`, and the
 * other methods take only `common`. */
typedef struct all_arguments {
    CUtensorMap result_gradient_map, maps[VALUES + 1];
    tn_gpu_attention_arguments common;
} all_arguments;

static bool is_gradient(const tn_step *step)
{
    return step->node->primitive == TN_ATTENTION_GRADIENT;
}

/* ---- Choosing a method ---- */

/* A size that data gives has no example, and is taken to be an ordinary one. */
static int64_t value_of(const tn_frame *frame, tn_size size)
{
    return frame ? tn_size_value(frame->bindings, size) : size->from_data ? 1024 : size->example;
}

static operand describe(const tn_frame *frame, const tn_operand *given)
{
    const tn_position *position = &given->access.position;
    operand o;
    o.heads.data = frame ? tn_gpu_access_address(frame, &given->access, given->dtype)
                         : (CUdeviceptr)value_of(NULL, position->offset) * tenon_dtype_size(given->dtype);
    for (int axis = 0; axis < 4; axis++)
        o.dims[axis] = value_of(frame, given->dims[axis]);
    /* An axis of size 1 may have come with any stride. */
    for (int axis = 0; axis < FEATURE; axis++)
        o.heads.strides[axis] =
            o.dims[axis] == 1 ? o.dims[FEATURE] : value_of(frame, position->strides[axis]);
    return o;
}

static bool is_aligned(const operand *o, int64_t element_bytes)
{
    bool aligned = o->heads.data % TN_GPU_PIECE_BYTES == 0 && o->dims[FEATURE] % 8 == 0;
    for (int axis = 0; axis < FEATURE; axis++)
        aligned &= o->heads.strides[axis] % (TN_GPU_PIECE_BYTES / element_bytes) == 0;
    return aligned;
}

static bool can_be_mapped(const operand *o, int64_t element_bytes)
{
    bool can = true;
    for (int axis = 0; axis < FEATURE; axis++)
        can &= o->heads.strides[axis] > 0 &&
               o->heads.strides[axis] < LONGEST_MAPPED_STRIDE_BYTES / element_bytes;
    return can;
}

tn_attention_method tn_gpu_choose_attention(const tn_gpu *gpu, const tn_step *step, const tn_frame *frame)
{
    int64_t element_bytes = (int64_t)tenon_dtype_size(step->node->dtype);
    bool aligned = true, mappable = true;
    for (int i = 0; i < step->operand_count; i++) {
        operand o = describe(frame, &step->operands[i]);
        aligned &= is_aligned(&o, element_bytes);
        mappable &= can_be_mapped(&o, element_bytes);
    }
    bool may_decode = !is_gradient(step) && step->node->attributes.attention.dropout == 0;
    if (may_decode && value_of(frame, step->operands[QUERIES].dims[POSITION]) <= TN_GPU_FEW_QUERIES)
        return aligned ? TN_ATTEND_DECODE : TN_ATTEND_DECODE_UNALIGNED;

    /* The result may lie in the caller's own memory. */
    aligned &= !frame || tn_cuda_address(frame->buffers[step->result]) % TN_GPU_PIECE_BYTES == 0;
    if (!aligned || !tn_is_half(step->node->dtype) || gpu->architecture < 80)
        return TN_ATTEND_PLAIN;
    if (mappable && gpu->architecture == 90 && gpu->own_architecture == 90)
        return TN_ATTEND_WGMMA;
    return tn_gpu_fits_mma(step) ? TN_ATTEND_MMA : TN_ATTEND_PLAIN;
}

/* ---- Grids ---- */

/* The grid depends on everything but the number of keys, so that it stays as a cache grows. */
static int64_t split_keys(const tn_gpu_stream *stream, const tn_gpu_tiling *tiling, int64_t value_size,
                          tn_gpu_attention_arguments *a)
{
    int64_t row_sets = (int64_t)a->batch_count * (a->head_count / a->group) *
                       tn_divide_up((int64_t)a->group * a->queries, tiling->queries);
    int64_t partial_bytes = (tn_round_up(value_size, 8) + 4) * (int64_t)sizeof(float);
    int64_t blocks = tn_min((int64_t)stream->gpu->processor_count * tiling->blocks_per_processor,
                            (int64_t)TN_GPU_SCRATCH_BYTES / (tiling->queries * partial_bytes));
    a->splits =
        row_sets > TN_GPU_TICKET_COUNT ? 1 : (uint32_t)tn_max(tn_min(blocks / row_sets, MOST_SPLITS), 1);
    a->partials = tn_cuda_address(stream->scratch);
    a->tickets = tn_cuda_address(stream->tickets);
    return row_sets * a->splits;
}

/* Sets how many pairs of a batch and a head are worked on together, and returns the number of blocks. If
 * there are only `resident` of them, each takes its tasks in rounds, and their work is even only if every set
 * of pairs fills an even number of rounds. Otherwise there is a block for each task. */
static int64_t order_tasks(int64_t resident, const tn_gpu_tiling *tiling, bool holds_queries,
                           int64_t bytes_per_position, tn_gpu_attention_arguments *a)
{
    int64_t held_tiles = tn_divide_up(holds_queries ? a->queries : a->keys, tiling->queries);
    int64_t pairs = (int64_t)a->batch_count * a->head_count, tasks = pairs * held_tiles;
    int64_t streamed_bytes = (holds_queries ? a->keys : a->queries) * bytes_per_position;
    int64_t cached_pairs = tn_max(CACHED_BYTES / streamed_bytes, 1) * (holds_queries ? a->group : 1);
    if (cached_pairs >= pairs) {
        a->pairs_together = (uint32_t)pairs;
        return resident ? tn_min(resident, tasks) : tasks;
    }
    for (int64_t together = tn_min(cached_pairs, 2 * resident); together > 0; together--) {
        if (together * held_tiles % (2 * resident) == 0) {
            a->pairs_together = (uint32_t)together;
            return resident;
        }
    }
    a->pairs_together = (uint32_t)tn_min(cached_pairs, USUAL_PAIRS_TOGETHER);
    return tasks;
}

/* ---- Launching ---- */

static tenon_status map_operand(const tn_cuda *cuda, const operand *o, CUtensorMap *out_map,
                                tenon_error *error)
{
    static const uint32_t box[4] = {64, 64, 1, 1}, steps[4] = {1, 1, 1, 1};
    uint64_t dims[4], stride_bytes[3];
    for (int i = 0; i < 4; i++)
        dims[i] = (uint64_t)o->dims[FEATURE - i];
    for (int i = 0; i < 3; i++)
        stride_bytes[i] = (uint64_t)o->heads.strides[POSITION - i] * sizeof(uint16_t);
    CUresult result = cuda->cuTensorMapEncodeTiled(
        out_map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, (void *)(uintptr_t)o->heads.data, dims, stride_bytes, box,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return tn_cuda_check(cuda, result, "describe attention's operands to the GPU", error);
}

/* The gradients follow each other in the result. */
static tenon_status add_gradient_arguments(tn_gpu_stream *stream, const tn_step *step,
                                           const operand *operands, const tn_gpu_tiling *tiling,
                                           tn_gpu_attention_arguments *a, tenon_error *error)
{
    int64_t pairs = (int64_t)a->batch_count * a->head_count;
    int64_t statistics = pairs * tn_round_up(a->queries, tiling->queries) * TN_GPU_STATISTICS_PER_QUERY;
    TN_CHECK(tn_gpu_reserve(stream, &stream->working, (size_t)statistics * sizeof(float), error));
    a->gradient.statistics = tn_cuda_address(stream->working->memory);
    a->gradient.result = operands[RESULT].heads;
    a->gradient.of_result = operands[RESULT_GRADIENT].heads;
    CUdeviceptr next = a->result;
    for (int i = QUERIES; i <= VALUES; i++) {
        a->gradient.of_operands[i] = next;
        next += (size_t)(pairs * operands[i].dims[POSITION] * operands[i].dims[FEATURE]) *
                tenon_dtype_size(step->node->dtype);
    }
    return TENON_OK;
}

/* A random number is the upper 24 of its bits, and its weight is kept if that is at least the ratio. */
static tenon_status add_dropout_arguments(tn_gpu_stream *stream, tn_value node, const tn_frame *frame,
                                          tn_gpu_attention_arguments *a, tenon_error *error)
{
    double ratio = node->attributes.attention.dropout, least_kept = ceil((float)ratio * 0x1p24) * 0x1p8;
    bool keeps_any = least_kept <= UINT32_MAX;
    a->least_kept = keeps_any ? (uint32_t)least_kept : UINT32_MAX;
    a->kept_factor = keeps_any ? (float)(1 / (1 - ratio)) : 0;
    return tn_gpu_place_value(stream, (uint64_t)tn_size_value(frame->bindings, node->sizes[0]),
                              &a->dropout_key, error);
}

static tn_index_width width_for(const tn_step *step, const tn_frame *frame,
                                const tn_gpu_attention_arguments *a)
{
    const tn_gpu_attention *attention = step->prepared;
    int64_t weights = (int64_t)a->batch_count * a->head_count * a->queries * a->keys;
    bool counters_fit = step->node->attributes.attention.dropout == 0 || weights <= UINT32_MAX;
    return counters_fit && tn_gpu_fits_32_bits(attention->bias.kernel, frame->bindings) ? TN_INDEX_32
                                                                                        : TN_INDEX_64;
}

static tenon_status queue_pass(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                               const operand *operands, tn_attention_method method, int pass,
                               all_arguments *all, tenon_error *error)
{
    tn_gpu_attention *attention = step->prepared;
    tn_gpu_attention_arguments *a = &all->common;
    const tn_gpu_tiling *tiling = &attention->methods[method].tiling;
    CUfunction function;
    TN_CHECK(tn_gpu_find_code(stream, &attention->methods[method].passes[pass], width_for(step, frame, a),
                              tiling->shared_bytes, &function, error));
    tn_gpu_grid grid = {0, tiling->threads, tiling->shared_bytes};
    size_t bytes = tn_gpu_attention_argument_bytes(attention);
    int64_t value_size = operands[VALUES].dims[FEATURE];
    if (tn_attention_decodes(method)) {
        grid.blocks = (int)split_keys(stream, tiling, value_size, a);
        return tn_gpu_queue_kernel(stream, function, grid, a, bytes, error);
    }

    int64_t resident =
        method == TN_ATTEND_WGMMA ? stream->gpu->processor_count * tiling->blocks_per_processor : 0;
    int64_t bytes_per_position =
        (operands[KEYS].dims[FEATURE] + value_size) * (int64_t)tenon_dtype_size(step->node->dtype);
    grid.blocks = (int)order_tasks(resident, tiling, pass == 0, bytes_per_position, a);
    if (step->node->attributes.attention.dropout > 0)
        TN_CHECK(add_dropout_arguments(stream, step->node, frame, a, error));

    /* These kernels have no registers to spare for their arguments. */
    size_t end = offsetof(all_arguments, common) + bytes;
    size_t start = method != TN_ATTEND_WGMMA ? offsetof(all_arguments, common)
                   : is_gradient(step)       ? 0
                                             : offsetof(all_arguments, maps);
    return tn_gpu_queue_frozen_kernel(stream, function, grid, (char *)all + start, end - start, error);
}

static tenon_status attend(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                           const operand *operands, all_arguments *all, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    const tn_gpu_attention *attention = step->prepared;
    tn_gpu_attention_arguments *a = &all->common;
    tn_attention_method method = tn_gpu_choose_attention(stream->gpu, step, frame);
    const tn_gpu_attention_kernels *kernels = &attention->methods[method];
    tn_gpu_fill_parameters(stream, &attention->bias, frame, a->bias);
    if (is_gradient(step))
        TN_CHECK(add_gradient_arguments(stream, step, operands, &kernels->tiling, a, error));
    if (kernels->summarise.kernel.source)
        TN_CHECK(tn_gpu_summarise_bias(stream, step, frame, method, width_for(step, frame, a), a, error));
    for (int i = QUERIES; method == TN_ATTEND_WGMMA && i <= VALUES; i++)
        TN_CHECK(map_operand(cuda, &operands[i], &all->maps[i], error));
    if (method == TN_ATTEND_WGMMA && is_gradient(step))
        TN_CHECK(map_operand(cuda, &operands[RESULT_GRADIENT], &all->result_gradient_map, error));
    for (int pass = 0; pass < kernels->pass_count; pass++)
        TN_CHECK(queue_pass(stream, step, frame, operands, method, pass, all, error));
    return TENON_OK;
}

tenon_status tn_gpu_launch_attention(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                     tenon_error *error)
{
    if (step->bias)
        tn_gpu_note_bias(stream, step);
    operand operands[MOST_OPERANDS];
    for (int i = 0; i < (is_gradient(step) ? MOST_OPERANDS : RESULT); i++)
        operands[i] = describe(frame, &step->operands[i]);
    const int64_t *q = operands[QUERIES].dims, *v = operands[VALUES].dims;
    int64_t pairs = tn_saturating_multiply(q[BATCH], q[HEAD]),
            rows = tn_saturating_multiply(pairs, q[POSITION]);
    int64_t keys = is_gradient(step) ? tn_saturating_multiply(pairs, v[POSITION]) : v[POSITION];
    CUdeviceptr result = tn_cuda_address(frame->buffers[step->result]);
    if (rows == 0 || keys == 0) {
        int64_t count = tn_size_value(frame->bindings, frame->plan->buffers.items[step->result].count);
        size_t bytes = (size_t)count * tenon_dtype_size(step->node->dtype);
        return bytes ? tn_gpu_queue_clear(stream, result, bytes, error) : TENON_OK;
    }
    if (rows < 0 || rows > LARGEST_COUNT || keys < 0 || keys > LARGEST_COUNT) {
        tn_error(
            error, TENON_UNSUPPORTED,
            "attention on a GPU takes at most 2^30 keys, and as many queries over all samples and heads; "
            "%srun a smaller batch",
            is_gradient(step) ? "its gradient counts the keys in that way too; " : "");
        tn_error_at(error, step->node->origin);
        return TENON_UNSUPPORTED;
    }

    all_arguments all;
    all.common = (tn_gpu_attention_arguments){
        .operands = {operands[QUERIES].heads, operands[KEYS].heads, operands[VALUES].heads},
        .result = result,
        .batch_count = (int32_t)q[BATCH],
        .head_count = (int32_t)q[HEAD],
        .group = (int32_t)(q[HEAD] / v[HEAD]),
        .queries = (int32_t)q[POSITION],
        .keys = (int32_t)v[POSITION],
        .scale = (float)step->node->attributes.attention.scale,
        .undefined = step->node->attributes.attention.nan_weights_are_zero ? 0 : NAN};
    return attend(stream, step, frame, operands, &all, error);
}
