/* Which convolutions the GPU keeps, how their results are cut into tiles, and the lines before the kernels.
 * The filter's shape is a constant of the source, and the sizes of the images are not. */
#include <inttypes.h>
#include <string.h>

#include "base/integer.h"
#include "device/gpu/convolution.h"

/* The kernels count a filter's weights in 32 bits, and multiply its steps by the splits. */
#define MOST_WEIGHTS ((int64_t)1 << 30)
#define MOST_SPLITS 64

/* A depthwise tile keeps its weights as floats, in the 48 KB that a block has on any GPU. */
#define DEPTHWISE_FILTERS 64
#define MOST_DEPTHWISE_TAPS 192

/* An image with no more channels than this is read where it lies, since its pixels make no whole pieces. */
#define FEW_CHANNELS 3

#define STEP_BYTES 128
#define NARROWEST_TILE 16

/* With fewer steps, a tile mostly moves its results, and narrower ones keep more of them in flight. */
#define STEPS_FOR_LARGE_TILES 4

bool tn_gpu_keeps_convolution(tn_sizes *sizes, tn_value convolution)
{
    tn_value filter = convolution->inputs[1];
    int64_t weights = tn_static_count(sizes, filter), groups = convolution->attributes.convolution.groups;
    if (convolution->dtype == TN_F64 || convolution->rank - 2 > TN_GPU_CONVOLUTION_AXES || weights <= 0 ||
        weights > MOST_WEIGHTS)
        return false;
    /* What is left of depthwise ones would fill little of a tile, and becomes a loop kernel. */
    return groups == 1 || !tn_size_is(sizes, filter->dims[1], 1) ||
           (tn_size_is(sizes, filter->dims[0], groups) && weights / groups <= MOST_DEPTHWISE_TAPS);
}

static bool has_adjacent_channels(tn_sizes *sizes, const tn_operand *input)
{
    return tn_size_is(sizes, input->access.position.strides[input->rank - 1], 1);
}

bool tn_gpu_convolution_reads(tn_sizes *sizes, int input, const tn_operand *operand)
{
    if (input == 1)
        return tn_operand_is_dense(sizes, operand);
    return has_adjacent_channels(sizes, operand) || operand->dims[operand->rank - 1]->high <= FEW_CHANNELS;
}

/* ---- Tiles ---- */

static int64_t bytes_of(const tn_gpu_convolution *c, int64_t elements)
{
    return elements * (int64_t)tenon_dtype_size(c->dtype);
}

static int64_t count_steps(const tn_gpu_convolution *c)
{
    return tn_divide_up(bytes_of(c, c->shape.tap_count * c->shape.channels), STEP_BYTES);
}

static int narrowed(int width, int64_t needed, int narrowest)
{
    while (width / 2 >= tn_max(needed, narrowest))
        width /= 2;
    return width;
}

static tn_gpu_tiles lay_depthwise_tiles(const tn_gpu_convolution *c, tn_gpu_tile_size tile_size,
                                        int64_t pixels)
{
    static const int areas[TN_TILE_SIZE_COUNT] = {8192, 4096, 2048};
    int filters = narrowed(DEPTHWISE_FILTERS, c->shape.groups, 1);
    tn_gpu_tiles tiles = {areas[tile_size] / filters, filters, .splits = 1,
                          .shared_bytes = (int)c->shape.tap_count * filters * (int)sizeof(float)};
    tiles.count =
        tn_saturating_multiply(tn_divide_up(pixels, tiles.pixels), tn_divide_up(c->shape.groups, filters));
    return tiles;
}

/* One block adds up all the splits' sums, which costs about a step for each. */
static int choose_splits(const tn_gpu *gpu, const tn_gpu_tiles *tiles, int64_t steps)
{
    int64_t blocks = tn_min(tn_min(gpu->processor_count, TN_GPU_TICKET_COUNT),
                            (int64_t)(TN_GPU_SCRATCH_BYTES / sizeof(float)) / tiles->pixels / tiles->filters);
    int64_t splits = tn_min(blocks / tn_max(tiles->count, 1), MOST_SPLITS);
    while (splits > 1 && splits * tn_max(splits, 4) > steps)
        splits--;
    return (int)tn_max(splits, 1);
}

tn_gpu_tiles tn_gpu_lay_tiles(const tn_gpu *gpu, const tn_gpu_convolution *c, tn_gpu_tile_size tile_size,
                              int64_t pixels)
{
    static const tn_gpu_tiles shapes[TN_TILE_SIZE_COUNT] = {
        {128, 128, .stages = 3, .blocks_per_processor = 2},
        {128, 64, .stages = 3, .blocks_per_processor = 3},
        {64, 32, .stages = 4, .blocks_per_processor = 4},
    };
    if (c->is_depthwise)
        return lay_depthwise_tiles(c, tile_size, pixels);

    /* Before Ampere, a block has less shared memory, and no copies that a longer ring would overlap. */
    bool is_old = gpu->architecture < 80;
    tn_gpu_tiles tiles = shapes[is_old && tile_size == TN_LARGE_TILES ? TN_MIDDLE_TILES : tile_size];
    tiles.stages = is_old ? 2 : tiles.stages;
    tiles.filters = narrowed(tiles.filters, c->shape.filters, NARROWEST_TILE);

    /* See finish_tile() in kernels/convolution_product.cu. */
    int64_t ring_bytes = tn_min(tiles.stages, count_steps(c)) * (tiles.pixels + tiles.filters) * STEP_BYTES;
    tiles.shared_bytes = (int)tn_max(ring_bytes, (int64_t)sizeof(float) * tiles.pixels * (tiles.filters + 8));
    tiles.count = tn_saturating_multiply(tn_divide_up(pixels, tiles.pixels),
                                         c->shape.groups * tn_divide_up(c->shape.filters, tiles.filters));
    tiles.splits = tile_size == TN_SMALL_TILES ? choose_splits(gpu, &tiles, count_steps(c)) : 1;
    return tiles;
}

/* The largest tiles that give every multiprocessor one. Depthwise ones wait for memory, and need several. */
tn_gpu_tile_size tn_gpu_choose_tile_size(const tn_gpu *gpu, const tn_gpu_convolution *c, int64_t pixels)
{
    bool may_be_large = c->is_depthwise || (count_steps(c) >= STEPS_FOR_LARGE_TILES && c->shape.filters > 64);
    int64_t wanted = (int64_t)gpu->processor_count * (c->is_depthwise ? 8 : 1);
    tn_gpu_tile_size tile_size = may_be_large ? TN_LARGE_TILES : TN_MIDDLE_TILES;
    while (tile_size < TN_SMALL_TILES && tn_gpu_lay_tiles(gpu, c, tile_size, pixels).count < wanted)
        tile_size++;
    return tile_size;
}

/* ---- Source ---- */

static const char *print_common_source(tn_arena *arena, const tn_gpu_convolution *c, bool uses_tensor_cores)
{
    const tn_gpu_filter_shape *shape = &c->shape;
    tn_text source = {.arena = arena};
    tn_print(&source, "typedef %s element;\nconstexpr bool USES_TENSOR_CORES = %d;\n",
             tn_gpu_type_name(c->dtype), uses_tensor_cores);
    tn_print(&source,
             "constexpr u32 THREADS = %d, GROUPS = %" PRId64 ", CHANNELS = %" PRId64 ", FILTERS = %" PRId64
             ", TAPS = %" PRId64 ";\nconstexpr int AXES = %d;\n",
             TN_GPU_CONVOLUTION_THREADS, shape->groups, shape->channels, shape->filters, shape->tap_count,
             c->is_flat ? 0 : shape->axis_count);
    tn_print(&source,
             "struct axis { u32 taps, stride, dilation; };\nDEVICE constexpr axis axis_at(int i) { return ");
    for (int i = 0; i < shape->axis_count; i++)
        tn_print(&source, "i == %d ? axis{%" PRId64 ", %" PRId64 ", %" PRId64 "} : ", i, shape->taps[i],
                 shape->strides[i], shape->dilations[i]);
    tn_print(&source, "axis{1, 1, 1}; }\n%s#include \"convolution_%s.cu\"\n", c->epilogue.source,
             c->is_depthwise ? "depthwise" : "product");
    return tn_text_string(&source);
}

const char *tn_gpu_print_convolution(tn_arena *arena, const tn_gpu *gpu, const tn_gpu_convolution *c,
                                     tn_gpu_convolution_form form)
{
    tn_gpu_tiles tiles = tn_gpu_lay_tiles(gpu, c, form.tile_size, 0);
    bool packs_filter = bytes_of(c, c->shape.tap_count * c->shape.channels) % TN_GPU_PIECE_BYTES == 0;
    return tn_format(
        arena,
        "/* a %sconvolution, in tiles of %d pixels by %d filters */\n"
        "constexpr u32 TILE_PIXELS = %d, TILE_FILTERS = %d, STAGES = %d, BLOCKS_PER_PROCESSOR = %d;\n"
        "constexpr bool MAY_SPLIT = %d, PACKS_INPUT = %d, PACKS_FILTER = %d, PACKS_RESULTS = %d;\n%s",
        c->is_depthwise ? "depthwise " : "", tiles.pixels, tiles.filters, tiles.pixels, tiles.filters,
        tiles.stages, tiles.blocks_per_processor, form.tile_size == TN_SMALL_TILES,
        form.is_aligned && c->packs_input, form.is_aligned && packs_filter, form.is_aligned,
        c->common_source);
}

/* ---- Steps ---- */

static tn_gpu_filter_shape read_shape(tn_sizes *sizes, tn_value node)
{
    const tn_size *dims = node->inputs[1]->dims;
    tn_gpu_filter_shape shape = {node->attributes.convolution.groups, .tap_count = 1,
                                 .axis_count = node->rank - 2};
    shape.filters = tn_size_resolve(sizes, dims[0])->example / shape.groups;
    shape.channels = tn_size_resolve(sizes, dims[node->rank - 1])->example;
    for (int i = 0; i < shape.axis_count; i++) {
        shape.taps[i] = tn_size_resolve(sizes, dims[1 + i])->example;
        shape.strides[i] = node->attributes.convolution.strides[i];
        shape.dilations[i] = node->attributes.convolution.dilations[i];
        shape.tap_count *= shape.taps[i];
    }
    return shape;
}

static bool is_pointwise(tn_sizes *sizes, tn_value node, const tn_gpu_filter_shape *shape)
{
    bool found = shape->tap_count == 1;
    for (int i = 0; i < shape->axis_count; i++)
        found &= shape->strides[i] == 1 && tn_size_is(sizes, node->sizes[i], 0) &&
                 tn_size_is(sizes, node->sizes[shape->axis_count + i], 0);
    return found;
}

static int64_t example_pixels(tn_value node)
{
    int64_t pixels = 1;
    for (int axis = 0; axis < node->rank - 1; axis++)
        pixels = tn_saturating_multiply(pixels, tn_max(node->dims[axis]->example, 1));
    return pixels;
}

tn_gpu_convolution *tn_gpu_prepare_convolution(tn_arena *arena, const tn_gpu *gpu, const tn_plan *plan,
                                               const tn_step *step)
{
    tn_value node = step->node;
    tn_gpu_convolution *c = TN_NEW(arena, tn_gpu_convolution, 1);
    c->dtype = node->dtype;
    c->shape = read_shape(plan->sizes, node);
    c->is_depthwise = c->shape.groups > 1 && c->shape.channels == 1;
    c->is_input_dense = tn_operand_is_dense(plan->sizes, &step->operands[0]);
    c->is_flat = c->is_input_dense && is_pointwise(plan->sizes, node, &c->shape);
    c->packs_input =
        has_adjacent_channels(plan->sizes, &step->operands[0]) &&
        bytes_of(c, c->is_depthwise ? c->shape.groups : c->shape.channels) % TN_GPU_PIECE_BYTES == 0;

    c->epilogue = tn_gpu_print_pack_function(arena, tn_gpu_epilogue_of(arena, plan, step), "epilogue");
    c->suits_libraries = c->is_input_dense && !c->is_depthwise &&
                         tn_gpu_match_library_epilogue(plan, step, step->kernel, &c->for_libraries);

    bool uses_tensor_cores = gpu->architecture >= 80 && (c->dtype != TN_F32 || plan->allows_tf32);
    c->common_source = print_common_source(arena, c, uses_tensor_cores);
    c->source_hash = tn_hash(c->common_source, strlen(c->common_source));
    c->likely_form = (tn_gpu_convolution_form){tn_gpu_choose_tile_size(gpu, c, example_pixels(node)), true};
    c->likely.source = tn_gpu_print_convolution(arena, gpu, c, c->likely_form);
    return c;
}
