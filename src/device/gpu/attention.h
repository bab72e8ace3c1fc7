/* Fused attention and its gradient on the GPU. docs/attention.md describes the methods, and
 * kernels/attention*.cu are their templates.
 *
 *     attention_source.c    each method's tiles and source, when a plan is prepared
 *     attention_launch.c    the method and the grid for a run's sizes and addresses
 *     attention_summary.c   which steps share a bias, and its summary in a run */
#ifndef TN_DEVICE_GPU_ATTENTION_H
#define TN_DEVICE_GPU_ATTENTION_H

#include "device/gpu/commands.h"
#include "device/gpu/late_kernels.h"
#include "device/gpu/parameters.h"

#define TN_GPU_LARGEST_HEAD 256

/* Up to this many queries are decoded, which splits the keys among blocks. */
#define TN_GPU_FEW_QUERIES 8

#define TN_GPU_SUMMARY_THREADS 512
#define TN_GPU_TURNING_THREADS 32

/* Attention is one kernel. Its gradient has one for q, and then one or two for k and v. */
#define TN_GPU_MOST_ATTENTION_PASSES 3

/* As `query_statistics` in kernels/attention_gradient.cuh. */
#define TN_GPU_STATISTICS_PER_QUERY 3

typedef enum tn_attention_method {
    TN_ATTEND_WGMMA,
    TN_ATTEND_MMA,
    TN_ATTEND_PLAIN,
    TN_ATTEND_DECODE,
    TN_ATTEND_DECODE_UNALIGNED,
    TN_ATTEND_METHOD_COUNT
} tn_attention_method;

static inline bool tn_attention_decodes(tn_attention_method method)
{
    return method == TN_ATTEND_DECODE || method == TN_ATTEND_DECODE_UNALIGNED;
}

typedef struct tn_gpu_tiling {
    int queries,
        keys; /* of a tile. Decoding counts the queries of all heads of a group, and has no tiles of keys */
    int threads, blocks_per_processor, shared_bytes;
    int stages; /* of the tiles that the gradient streams by wgmma */
} tn_gpu_tiling;

typedef struct tn_gpu_attention_kernels {
    tn_gpu_tiling tiling;
    int pass_count;
    tn_gpu_code passes[TN_GPU_MOST_ATTENTION_PASSES];
    tn_gpu_code summarise, summarise_by_keys; /* these have no source if they are not needed */
} tn_gpu_attention_kernels;

typedef struct tn_gpu_attention {
    tn_gpu_parameters bias;
    int bias_leader; /* see tn_gpu_find_bias_leaders() */
    tn_gpu_attention_kernels methods[TN_ATTEND_METHOD_COUNT];
} tn_gpu_attention;

/* As `heads` and `parameters` in kernels/attention.cuh. */
typedef struct tn_gpu_heads {
    CUdeviceptr data;
    int64_t strides[3];
} tn_gpu_heads;

typedef struct tn_gpu_attention_arguments {
    tn_gpu_heads operands[3];
    CUdeviceptr result, summary, partials, tickets;
    int32_t batch_count, head_count, group, queries, keys;
    int32_t summary_dims[3];
    uint32_t pairs_together, splits;
    float scale, undefined;
    CUdeviceptr dropout_key;
    uint32_t least_kept;
    float kept_factor;
    struct {
        tn_gpu_heads result, of_result;
        CUdeviceptr of_operands[3], statistics, summary_by_keys;
    } gradient;
    uint64_t bias[TN_GPU_MAX_PARAMETERS];
} tn_gpu_attention_arguments;

/* ---- attention_source.c ---- */

bool tn_gpu_keeps_attention(tn_sizes *sizes, tn_value attention);

/* Prints the source of every method, and compiles nothing. */
tn_gpu_attention *tn_gpu_prepare_attention(tn_arena *arena, const tn_plan *plan, const tn_step *step,
                                           int bias_leader);

/* Whether every GPU that has mma.sync also has the shared memory that the step would need for it. */
bool tn_gpu_fits_mma(const tn_step *step);

const char *tn_attention_method_name(tn_attention_method method);

/* ---- attention_launch.c ---- */

/* The method for a run, or with no frame, the likely one for the plan's examples. */
tn_attention_method tn_gpu_choose_attention(const tn_gpu *gpu, const tn_step *step, const tn_frame *frame);

/* The bytes of its arguments that the step's kernels read. */
static inline size_t tn_gpu_attention_argument_bytes(const tn_gpu_attention *attention)
{
    int words = attention->bias.fields.count;
    return offsetof(tn_gpu_attention_arguments, bias) + (size_t)(words ? words : 1) * sizeof(uint64_t);
}

tenon_status tn_gpu_launch_attention(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                     tenon_error *error);

/* ---- attention_summary.c ---- */

/* For each step that has a bias, by id: the id of the first step that is sure to run before it with the very
 * same bias, or else its own. */
const int *tn_gpu_find_bias_leaders(tn_arena *arena, const tn_plan *plan);

/* Every launch of a step with a bias starts with this. If it is a leader, the bias may have changed. */
void tn_gpu_note_bias(tn_gpu_stream *stream, const tn_step *step);

/* Sets the summaries and `summary_dims` of arguments that are otherwise complete, and queues the work of
 * summarising unless an earlier step has done it. */
tenon_status tn_gpu_summarise_bias(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                   tn_attention_method method, tn_index_width width,
                                   tn_gpu_attention_arguments *arguments, tenon_error *error);

#endif
