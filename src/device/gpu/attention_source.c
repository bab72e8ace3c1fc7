/* The source of an attention step's kernels: a few constants and its bias, printed before a template.
 *
 * It holds only the type, the head sizes and the structure of the bias, so a model's layers share one kernel.
 */
#include "base/integer.h"
#include "device/gpu/attention.h"
#include "device/gpu/point_function.h"

enum { BATCH, HEAD, POSITION, FEATURE };

/* Tiles in shared memory are whole panels of 64 16-bit columns. */
#define PANEL_COLUMNS 64
#define PANEL_ROW_BYTES 128

/* For wgmma: room to align the tiles, and the barriers. */
#define RING_OVERHEAD_BYTES (1024 + 128)
#define MOST_STAGES 3

/* The shared memory that a block may have: on Hopper, and on every GPU from compute capability 8.0. */
#define HOPPER_SHARED_BYTES (227 << 10)
#define AMPERE_SHARED_BYTES (99 << 10)

/* The gradient streams tiles of this many positions. */
#define STREAMED_ROWS 64

/* A thread has registers for the sums of this many panels. */
#define MOST_SUMMED_PANELS 4

#define MOST_DECODED_ROWS 8

static const struct {
    const char *name, *file, *gradient_file;
} templates[TN_ATTEND_METHOD_COUNT] = {
    [TN_ATTEND_WGMMA] = {"wgmma", "attention_wgmma.cu", "attention_gradient_wgmma.cu"},
    [TN_ATTEND_MMA] = {"mma.sync", "attention_mma.cu", "attention_gradient_mma.cu"},
    [TN_ATTEND_PLAIN] = {"plain", "attention_plain.cu", "attention_gradient_plain.cu"},
    [TN_ATTEND_DECODE] = {"decoding", "attention_decode.cu"},
    [TN_ATTEND_DECODE_UNALIGNED] = {"unaligned decoding", "attention_decode.cu"},
};

const char *tn_attention_method_name(tn_attention_method method)
{
    return templates[method].name;
}

/* 0 if it is not one that a kernel can be compiled for. */
static int head_size(tn_sizes *sizes, tn_value heads)
{
    int64_t size;
    return tn_size_is_constant(sizes, heads->dims[FEATURE], &size) && size <= TN_GPU_LARGEST_HEAD ? (int)size
                                                                                                  : 0;
}

bool tn_gpu_keeps_attention(tn_sizes *sizes, tn_value attention)
{
    /* The kernels take a row's maximum before they scale it. */
    return tn_compute_dtype(attention->dtype) == TN_F32 && attention->attributes.attention.scale > 0 &&
           head_size(sizes, attention->inputs[1]) > 0 && head_size(sizes, attention->inputs[2]) > 0;
}

/* ---- Tiles ---- */

/* A power of two that holds the queries of a group in every run, if few enough do. */
static int decoded_rows(tn_sizes *sizes, const tn_step *step)
{
    const tn_size *q = step->operands[0].dims, *k = step->operands[1].dims;
    tn_size group = tn_size_exact_quotient(sizes, q[HEAD], k[HEAD]);
    int64_t most = group ? tn_size_multiply(sizes, group, q[POSITION])->high : INT64_MAX;
    int rows = 1;
    while (rows < tn_min(most, MOST_DECODED_ROWS))
        rows *= 2;
    return rows;
}

static int panels_for(int64_t size)
{
    return (int)tn_divide_up(size, PANEL_COLUMNS);
}

/* Tiles are as large as a thread's registers allow. */
static tn_gpu_tiling tiling_for(tn_attention_method method, int key_size, int value_size, int decoded_rows)
{
    int key_bytes = panels_for(key_size) * PANEL_ROW_BYTES;
    int value_bytes = panels_for(value_size) * PANEL_ROW_BYTES;
    int size = (int)tn_max(key_size, value_size);
    tn_gpu_tiling t;
    switch (method) {
    case TN_ATTEND_WGMMA:
        t = size <= 64 ? (tn_gpu_tiling){64, 128, 256, 2}
                       : (tn_gpu_tiling){128, size <= 128 ? 128 : 64, 384, 1};
        t.shared_bytes = t.queries * key_bytes + 2 * t.keys * (key_bytes + value_bytes) + RING_OVERHEAD_BYTES;
        return t;
    case TN_ATTEND_MMA:
        t = (tn_gpu_tiling){size <= 128 ? 128 : 64, 64, 128, 2};
        t.shared_bytes = t.queries * key_bytes + t.keys * (key_bytes + value_bytes);
        return t;
    case TN_ATTEND_PLAIN: return (tn_gpu_tiling){64, 64, 256, value_size <= 128 ? 2 : 1};
    default: return (tn_gpu_tiling){decoded_rows, 1, 128, decoded_rows <= 2 ? 4 : 2};
    }
}

/* `queries` are the positions that a task holds, and `keys` those that it streams. `panels` counts a key's
 * and a value's. */
static tn_gpu_tiling gradient_tiling_for(tn_attention_method method, int panels)
{
    int row_bytes = panels * PANEL_ROW_BYTES;
    int stage_bytes = STREAMED_ROWS * (row_bytes + TN_GPU_STATISTICS_PER_QUERY * (int)sizeof(float));
    if (method == TN_ATTEND_PLAIN)
        return (tn_gpu_tiling){64, STREAMED_ROWS, 256, panels <= 2 ? 2 : 1};
    if (method == TN_ATTEND_MMA)
        return (tn_gpu_tiling){64, STREAMED_ROWS, 128, 2, 64 * row_bytes + stage_bytes};
    tn_gpu_tiling t = panels <= 2 ? (tn_gpu_tiling){64, STREAMED_ROWS, 256, 2}
                                  : (tn_gpu_tiling){128, STREAMED_ROWS, 384, 1};
    int held_bytes = t.queries * row_bytes + RING_OVERHEAD_BYTES;
    t.stages = (int)tn_min((HOPPER_SHARED_BYTES - held_bytes) / stage_bytes, MOST_STAGES);
    t.shared_bytes = held_bytes + t.stages * stage_bytes;
    return t;
}

static int panels_of(const tn_step *step)
{
    return panels_for(step->operands[1].dims[FEATURE]->example) +
           panels_for(step->operands[2].dims[FEATURE]->example);
}

bool tn_gpu_fits_mma(const tn_step *step)
{
    return step->node->primitive == TN_ATTENTION ||
           gradient_tiling_for(TN_ATTEND_MMA, panels_of(step)).shared_bytes <= AMPERE_SHARED_BYTES;
}

/* ---- The bias ---- */

static const char *truth(bool value)
{
    return value ? "true" : "false";
}

static const tn_kernel *zero_kernel(tn_arena *arena)
{
    tn_instruction zero = {TN_DO_CONSTANT, TN_F32};
    return TN_COPY(arena, &((tn_kernel){.instruction_count = 1, .instructions = TN_COPY(arena, &zero, 1)}),
                   1);
}

/* Prints how the axes from `first_axis` up to `end_axis` give the coordinates of loops with as many points.
 */
static void print_coordinates(tn_text *text, tn_sizes *sizes, const tn_size *dims, int first_axis,
                              int end_axis, int first_loop, int end_loop)
{
    static const char *const names[] = {"batch", "head", "query", "key"};
    static const char *const extents[] = {"1", "head_count", "queries", "keys"};
    tn_print(text, "    point = 0;\n");
    for (int axis = first_axis; axis < end_axis; axis++)
        if (!tn_size_is(sizes, dims[axis], 1))
            tn_print(text, "    point = point * %s + %s;\n", extents[axis], names[axis]);
    for (int loop = end_loop - 1; loop > first_loop; loop--)
        tn_print(text, "    where.of[%d] = take_coordinate(point, bias::extent(p, %d));\n", loop, loop);
    tn_print(text, "    where.of[%d] = point;\n", first_loop);
}

/* The kernel's loops are the axes, but some may be joined and some split. Matching them in the shortest runs
 * leaves divisions only where one was split. */
static void print_all_coordinates(tn_text *text, tn_sizes *sizes, const tn_kernel *bias, const tn_size *dims)
{
    int end_axis = 4, end_loop = bias->loop_count;
    for (int axis = end_axis - 1; axis > 0; axis--) {
        tn_size points = tn_size_product(sizes, dims + axis, end_axis - axis);
        for (int loop = end_loop - 1; loop > 0; loop--) {
            if (tn_size_equal(sizes, points, tn_size_product(sizes, bias->extents + loop, end_loop - loop))) {
                print_coordinates(text, sizes, dims, axis, end_axis, loop, end_loop);
                end_axis = axis;
                end_loop = loop;
                break;
            }
        }
    }
    if (end_loop > 0)
        print_coordinates(text, sizes, dims, 0, end_axis, 0, end_loop);
}

static const char *print_bias(tn_arena *arena, tn_sizes *sizes, const tn_step *step,
                              tn_gpu_parameters *out_parameters)
{
    const tn_kernel *bias = step->bias ? step->bias : zero_kernel(arena);
    tn_gpu_point_function function = tn_gpu_print_point_function(arena, bias, "bias");
    *out_parameters = function.parameters;
    tn_text text = {.arena = arena};
    tn_print(&text,
             "constexpr bool HAS_BIAS = %s;\n%s"
             "DEVICE f32 bias_at(const bias::parameters &p, u32 head_count, u32 queries, u32 keys,\n"
             "                   u32 batch, u32 head, u32 query, u32 key) {\n"
             "    bias::coordinates where = {};\n"
             "    count_t point;\n",
             truth(step->bias), function.source);
    if (step->bias)
        print_all_coordinates(&text, sizes, bias, step->bias_dims);
    tn_print(&text, "    return bias::at(p, where);\n}\n");
    return tn_text_string(&text);
}

/* ---- Sources ---- */

static const char *print_source(tn_arena *arena, const char *common, tn_gpu_tiling tiling, const char *more,
                                const char *file)
{
    return tn_format(
        arena,
        "%sconstexpr int TILE_QUERIES = %d, TILE_KEYS = %d, THREADS = %d, BLOCKS_PER_PROCESSOR = %d;\n"
        "%s#include \"%s\"\n",
        common, tiling.queries, tiling.keys, tiling.threads, tiling.blocks_per_processor, more, file);
}

static void print_forward(tn_arena *arena, const char *common, tn_attention_method method,
                          tn_gpu_attention_kernels *kernels)
{
    const char *more = tn_attention_decodes(method) ? tn_format(arena, "constexpr bool IS_ALIGNED = %s;\n",
                                                                truth(method == TN_ATTEND_DECODE))
                                                    : "";
    kernels->pass_count = 1;
    kernels->passes[0].kernel.source =
        print_source(arena, common, kernels->tiling, more, templates[method].file);
}

static void print_gradient(tn_arena *arena, const char *common, const tn_step *step,
                           tn_attention_method method, tn_gpu_attention_kernels *kernels)
{
    kernels->pass_count = panels_of(step) <= MOST_SUMMED_PANELS ? 2 : 3;
    for (int pass = 0; pass < kernels->pass_count; pass++) {
        const char *more =
            tn_format(arena,
                      "constexpr bool GIVES_Q = %s, GIVES_K = %s, GIVES_V = %s, NAN_WEIGHTS_ARE_ZERO = %s;\n"
                      "constexpr int STAGES = %d;\n",
                      truth(pass == 0), truth(pass == 1), truth(pass + 1 == kernels->pass_count),
                      truth(step->node->attributes.attention.nan_weights_are_zero), kernels->tiling.stages);
        kernels->passes[pass].kernel.source =
            print_source(arena, common, kernels->tiling, more, templates[method].gradient_file);
    }
}

static void print_summaries(tn_arena *arena, const char *common, bool for_gradient,
                            tn_gpu_attention_kernels *kernels)
{
    tn_gpu_tiling tiling = {kernels->tiling.queries, kernels->tiling.keys, TN_GPU_SUMMARY_THREADS, 1};
    kernels->summarise.kernel.source = print_source(arena, common, tiling, "", "attention_summary.cu");
    tiling.threads = TN_GPU_TURNING_THREADS;
    if (for_gradient)
        kernels->summarise_by_keys.kernel.source =
            print_source(arena, common, tiling, "", "attention_summary_by_keys.cu");
}

tn_gpu_attention *tn_gpu_prepare_attention(tn_arena *arena, const tn_plan *plan, const tn_step *step,
                                           int bias_leader)
{
    tn_gpu_attention *attention = TN_NEW(arena, tn_gpu_attention, 1);
    attention->bias_leader = bias_leader;
    tn_value node = step->node;
    bool is_gradient = node->primitive == TN_ATTENTION_GRADIENT;
    int key_size = head_size(plan->sizes, node->inputs[1]),
        value_size = head_size(plan->sizes, node->inputs[2]);
    const char *common = tn_format(arena,
                                   "typedef %s element;\nconstexpr int KEY_SIZE = %d, VALUE_SIZE = %d;\n"
                                   "constexpr bool HAS_DROPOUT = %s;\n%s",
                                   tn_gpu_type_name(node->dtype), key_size, value_size,
                                   truth(node->attributes.attention.dropout > 0),
                                   print_bias(arena, plan->sizes, step, &attention->bias));
    int rows = decoded_rows(plan->sizes, step);
    for (tn_attention_method method = 0; method < TN_ATTEND_METHOD_COUNT; method++) {
        tn_gpu_attention_kernels *kernels = &attention->methods[method];
        if (!is_gradient) {
            kernels->tiling = tiling_for(method, key_size, value_size, rows);
            print_forward(arena, common, method, kernels);
        } else if (!tn_attention_decodes(method)) {
            kernels->tiling = gradient_tiling_for(method, panels_of(step));
            print_gradient(arena, common, step, method, kernels);
        }
        if (step->bias && !tn_attention_decodes(method))
            print_summaries(arena, common, is_gradient, kernels);
    }
    return attention;
}
