/* Matmuls and convolutions of every type on the CPU: packing their weights, and describing them to their
 * routines. */
#include <math.h>

#include "base/integer.h"
#include "device/cpu/cpu.h"
#include "device/weights.h"

/* Winograd's transforms cost more than they save with fewer input channels, or pixels. */
#define FEWEST_WINOGRAD_CHANNELS 16
#define FEWEST_WINOGRAD_PIXELS 16

/* The large tile makes a filter four times as large. So it is for filters that then still stay in cache, and
 * for images that are known to use each weight often. */
#define MOST_LARGE_TILE_CHANNEL_PAIRS ((int64_t)192 * 192)
#define FEWEST_LARGE_TILE_PIXELS ((int64_t)48 * 48)

/* The inputs of a product of bytes after the first two. */
enum { LEFT_ZERO_POINTS = 2, RIGHT_ZERO_POINTS };

struct tn_cpu_product {
    const void *packed[TN_BLOCK_ZERO_POINTS + 1]; /* by input, for those that are weights */
};

/* A filter's elements have a say in its method, and are seen only once, when it is packed. */
typedef struct packed_filter {
    int winograd_tile;
    _Alignas(TN_ALIGNMENT) char elements[];
} packed_filter;

/* ---- Describing operands ---- */

/* Packing knows only constant sizes, and so has no bindings. */
static int64_t value_of(tn_bindings *bindings, tn_size size)
{
    return bindings ? tn_size_value(bindings, size) : size->example;
}

static tn_matrices describe_matrices(tn_bindings *bindings, const tn_operand *operand, const void *data)
{
    const tn_size *strides = operand->access.position.strides;
    int rank = operand->rank;
    tn_matrices stack = {data, operand->dtype, value_of(bindings, strides[rank - 2]),
                         value_of(bindings, strides[rank - 1])};
    for (int axis = 0; axis < rank - 2; axis++)
        stack.batch_strides[axis] = value_of(bindings, strides[axis]);
    return stack;
}

/* All that packing needs. Those of a block matmul are transposed, and its codes are taken a word at a time.
 */
static tn_gemm describe_weights(tn_bindings *bindings, tn_value node, const tn_operand *b, const void *data)
{
    int64_t rows = value_of(bindings, b->dims[b->rank - 2]),
            columns = value_of(bindings, b->dims[b->rank - 1]);
    tn_matrices matrix = describe_matrices(bindings, b, data);
    if (node->primitive != TN_BLOCK_MATMUL)
        return (tn_gemm){.k = rows, .n = columns, .b = matrix};
    if (b->dtype != TN_U8)
        return (tn_gemm){
            .k = columns, .n = rows, .b = {data, b->dtype, matrix.column_stride, matrix.row_stride}};
    int64_t words = rows * columns / (int64_t)sizeof(uint32_t);
    return (tn_gemm){.k = words, .n = value_of(bindings, b->dims[0]), .b = {data, TN_F32, 1, words}};
}

static tn_convolution describe_filter(tn_bindings *bindings, const tn_step *step, const tn_operand *filter,
                                      const void *data)
{
    int64_t groups = step->node->attributes.convolution.groups;
    tn_convolution convolution = {step->operands[0].dtype,
                                  filter->dtype,
                                  .groups = groups,
                                  .in_channels = value_of(bindings, filter->dims[filter->rank - 1]) * groups,
                                  .out_channels = value_of(bindings, filter->dims[0]),
                                  .filter = data};
    for (int i = 0, axis = filter->rank - 1 - TN_MAX_SPATIAL_RANK; i < TN_MAX_SPATIAL_RANK; i++, axis++) {
        convolution.kernel[i] = axis < 1 ? 1 : value_of(bindings, filter->dims[axis]);
        convolution.dilations[i] = axis < 1 ? 1 : step->node->attributes.convolution.dilations[axis - 1];
        convolution.in[i] = convolution.out[i] = convolution.strides[i] = 1;
    }
    return convolution;
}

/* They differ along `axis`, and along the batch axes. */
static tn_zero_points describe_zero_points(const tn_frame *frame, const tn_operand *operand, int axis)
{
    tn_zero_points points = {tn_cpu_locate_operand(frame, operand), operand->dtype};
    tn_size_values(frame->bindings, operand->access.position.strides, operand->rank, points.batch_strides);
    points.stride = points.batch_strides[axis];
    return points;
}

static const tn_product_routines *routines_for(const tn_cpu *cpu, tn_value node)
{
    return tn_multiplies_bytes(node) ? &cpu->dots->bytes : &cpu->heavy->floats;
}

/* ---- Preparing ---- */

typedef struct packing {
    const tn_product_routines *routines;
    tn_thread_pool *pool;
    int64_t first_byte;
    bool is_filter;
    tn_gemm gemm;
    tn_convolution convolution;
} packing;

/* Whether a float32 filter has fractions, and both signs, as a trained one does. Any other counts, masks or
 * averages, and its model may rely on sums that are whole, or exactly 0, or never negative. */
static bool looks_trained(const tn_convolution *c)
{
    bool has_fraction = false, has_negative = false, has_positive = false;
    int64_t count = c->out_channels * c->in_channels / c->groups * c->kernel[0] * c->kernel[1] * c->kernel[2];
    for (int64_t i = 0; i < count; i++) {
        double weight = tn_scalar_load(TN_F32, c->filter, i).real;
        has_fraction |= weight != floor(weight);
        has_negative |= weight < 0;
        has_positive |= weight > 0;
        if (has_fraction && has_negative && has_positive)
            return true;
    }
    return false;
}

/* The room for Winograd's form also holds the plain one. */
static void pack_filter(const packing *job, packed_filter *out)
{
    tn_convolution convolution = job->convolution;
    if (convolution.winograd_tile && !looks_trained(&convolution))
        convolution.winograd_tile = 0;
    out->winograd_tile = convolution.winograd_tile;
    job->routines->pack_filter(&convolution, out->elements, job->pool);
}

static tenon_status write_packed(void *closure, const void *elements, void *memory, tenon_error *error)
{
    (void)error;
    packing *job = closure;
    job->gemm.b.data = job->convolution.filter = (const char *)elements + job->first_byte;
    if (job->is_filter)
        pack_filter(job, memory);
    else
        job->routines->pack_matrix(&job->gemm, memory, job->pool);
    return TENON_OK;
}

/* An operand, packed, if it is the same matrix or filter in every run; otherwise NULL. */
static const void *pack_weight(const tn_cpu *cpu, const tn_plan *plan, const tn_step *step, int input,
                               int winograd_tile, tn_weights *weights)
{
    tn_value node = step->node;
    tn_operand weight = step->operands[input];
    tn_position *position = &weight.access.position;
    const tn_buffer *buffer = &plan->buffers.items[weight.access.buffer];
    packing job = {routines_for(cpu, node), cpu->pool, .is_filter = tn_is_convolution(node)};
    int64_t form[6 + 2 * TN_MAX_RANK] = {0, node->primitive, weight.dtype, winograd_tile,
                                         job.is_filter ? node->attributes.convolution.groups : 0};
    int form_count = 5,
        first_axis = job.is_filter || node->primitive == TN_BLOCK_MATMUL ? 0 : weight.rank - 2;
    if (buffer->kind != TN_BUFFER_CONSTANT || !tn_size_is_constant(plan->sizes, position->offset, &form[0]))
        return NULL;
    job.first_byte = form[0] * (int64_t)tenon_dtype_size(weight.dtype);
    for (int axis = 0; axis < weight.rank; axis++) {
        tn_size size = weight.dims[axis] = tn_size_resolve(plan->sizes, weight.dims[axis]);
        tn_size stride = position->strides[axis] = tn_size_resolve(plan->sizes, position->strides[axis]);
        if (axis < first_axis && stride == plan->sizes->zero)
            continue;
        /* A matrix that repeats its rows or columns could be far larger packed than it is in the model. */
        bool repeats =
            stride == plan->sizes->zero && size != plan->sizes->one && node->primitive != TN_BLOCK_MATMUL;
        if (axis < first_axis || !size->is_constant || !stride->is_constant || size->example == 0 || repeats)
            return NULL;
        form[form_count++] = size->example;
        form[form_count++] = stride->example;
    }

    size_t bytes;
    if (job.is_filter) {
        job.convolution = describe_filter(NULL, step, &weight, NULL);
        job.convolution.winograd_tile = winograd_tile;
        form[form_count++] = tn_is_depthwise(&job.convolution);
        if (tn_multiplies_bytes(node) && tn_is_depthwise(&job.convolution))
            return NULL;
        bytes = sizeof(packed_filter) + job.routines->packed_filter_bytes(&job.convolution);
    } else {
        job.gemm = describe_weights(NULL, node, &weight, NULL);
        bytes = job.routines->packed_matrix_bytes(&job.gemm);
    }
    return tn_weight_form(weights, plan, weight.access.buffer, form, (size_t)form_count * sizeof *form, bytes,
                          write_packed, &job);
}

/* By what every run has in common, so that a result does not depend on which sizes came first. */
static int choose_winograd_tile(const tn_plan *plan, tn_value node)
{
    tn_value filter = node->inputs[1];
    const tn_attributes *a = &node->attributes;
    int64_t in_channels, out_channels, pixels;
    bool suits = node->primitive == TN_CONVOLUTION && node->dtype == TN_F32 && node->rank == 4 &&
                 a->convolution.groups == 1 && !plan->forgoes_winograd &&
                 tn_size_is_constant(plan->sizes, filter->dims[3], &in_channels) &&
                 tn_size_is_constant(plan->sizes, filter->dims[0], &out_channels) &&
                 in_channels >= FEWEST_WINOGRAD_CHANNELS;
    for (int i = 0; suits && i < 2; i++)
        suits = tn_size_is(plan->sizes, filter->dims[1 + i], 3) && a->convolution.strides[i] == 1 &&
                a->convolution.dilations[i] == 1;
    if (!suits)
        return 0;
    bool is_known =
        tn_size_is_constant(plan->sizes, tn_size_product(plan->sizes, node->dims + 1, 2), &pixels);
    if (is_known && pixels < FEWEST_WINOGRAD_PIXELS)
        return 0;
    return in_channels * out_channels <= MOST_LARGE_TILE_CHANNEL_PAIRS ||
                   (is_known && pixels >= FEWEST_LARGE_TILE_PIXELS)
               ? 4
               : 2;
}

tn_cpu_product *tn_cpu_prepare_product(const tn_cpu *cpu, const tn_plan *plan, const tn_step *step,
                                       tn_weights *weights)
{
    tn_cpu_product *prepared = TN_NEW(plan->arena, tn_cpu_product, 1);
    int winograd_tile = choose_winograd_tile(plan, step->node);
    int last = step->node->primitive == TN_BLOCK_MATMUL ? step->operand_count - 1 : 1;
    for (int input = 1; input <= last; input++)
        prepared->packed[input] = pack_weight(cpu, plan, step, input, winograd_tile, weights);
    return prepared;
}

/* ---- Running ---- */

static bool multiply(tn_cpu_stream *stream, const tn_step *step, const tn_cpu_product *prepared,
                     const tn_frame *frame, tn_sink result)
{
    const tn_cpu *cpu = stream->cpu;
    const tn_operand *a = &step->operands[0], *b = &step->operands[1];
    tn_gemm gemm = describe_weights(frame->bindings, step->node, b, tn_cpu_locate_operand(frame, b));
    gemm.batch_rank = a->rank - 2;
    tn_size_values(frame->bindings, a->dims, gemm.batch_rank, gemm.batch);
    gemm.m = tn_size_value(frame->bindings, a->dims[a->rank - 2]);
    gemm.a = describe_matrices(frame->bindings, a, tn_cpu_locate_operand(frame, a));
    gemm.packed_b = prepared->packed[1];
    gemm.result = result;
    if (tn_multiplies_bytes(step->node)) {
        gemm.a_zero = describe_zero_points(frame, &step->operands[LEFT_ZERO_POINTS], a->rank - 2);
        gemm.b_zero = describe_zero_points(frame, &step->operands[RIGHT_ZERO_POINTS], a->rank - 1);
    } else if (cpu->dots->multiply_bf16 && tn_suits_bf16_pairs(&gemm)) {
        return cpu->dots->multiply_bf16(&gemm, &stream->team);
    }
    return routines_for(cpu, step->node)->gemm(&gemm, &stream->team);
}

static bool convolve(tn_cpu_stream *stream, const tn_step *step, const tn_cpu_product *prepared,
                     const tn_frame *frame, tn_sink result)
{
    tn_value node = step->node;
    const tn_operand *input = &step->operands[0], *filter = &step->operands[1];
    tn_convolution convolution =
        describe_filter(frame->bindings, step, filter, tn_cpu_locate_operand(frame, filter));
    convolution.batch = tn_size_value(frame->bindings, input->dims[0]);
    for (int axis = 1, i = TN_MAX_SPATIAL_RANK + 2 - node->rank; axis < node->rank - 1; axis++, i++) {
        convolution.in[i] = tn_size_value(frame->bindings, input->dims[axis]);
        convolution.out[i] = tn_size_value(frame->bindings, node->dims[axis]);
        convolution.padding[i] = tn_size_value(frame->bindings, node->sizes[axis - 1]);
        convolution.strides[i] = node->attributes.convolution.strides[axis - 1];
    }
    convolution.input = tn_cpu_locate_operand(frame, input);
    const packed_filter *packed = prepared->packed[1];
    if (packed) {
        convolution.packed_filter = packed->elements;
        convolution.winograd_tile = packed->winograd_tile;
    }
    convolution.result = result;
    if (tn_multiplies_bytes(node)) {
        convolution.input_zero = describe_zero_points(frame, &step->operands[LEFT_ZERO_POINTS], 0);
        convolution.filter_zero = describe_zero_points(frame, &step->operands[RIGHT_ZERO_POINTS], 0);
    }
    return routines_for(stream->cpu, node)->convolve(&convolution, &stream->team);
}

/* Weights that change from run to run are packed now. */
static bool multiply_blocks(tn_cpu_stream *stream, const tn_step *step, const tn_cpu_product *prepared,
                            const tn_frame *frame, tn_sink result)
{
    const tn_cpu *cpu = stream->cpu;
    const tn_operand *a = &step->operands[0], *codes = &step->operands[TN_BLOCK_CODES];
    int bits = step->node->attributes.blocks.bits;
    tn_block_gemm gemm = {.m = tn_size_value(frame->bindings, a->dims[0]),
                          .n = tn_size_value(frame->bindings, codes->dims[0]),
                          .k = tn_size_value(frame->bindings, a->dims[1]),
                          .blocks = tn_size_value(frame->bindings, codes->dims[1]),
                          .block_size = tn_size_value(frame->bindings, codes->dims[2]) * 8 / bits,
                          .bits = bits,
                          .a = describe_matrices(frame->bindings, a, tn_cpu_locate_operand(frame, a)),
                          .result = result};
    tn_packed_matrix *packed[] = {NULL, &gemm.words, &gemm.scales, &gemm.zero_points};
    for (int input = TN_BLOCK_CODES; input < step->operand_count && input < TN_COUNT_OF(packed); input++) {
        const tn_operand *operand = &step->operands[input];
        *packed[input] =
            (tn_packed_matrix){prepared->packed[input], input == TN_BLOCK_CODES ? TN_F32 : operand->dtype};
        if (prepared->packed[input])
            continue;
        tn_scratch *scratch = &stream->weight_scratch[input - TN_BLOCK_CODES];
        tn_gemm matrix =
            describe_weights(frame->bindings, step->node, operand, tn_cpu_locate_operand(frame, operand));
        if (!tn_scratch_reserve(scratch, cpu->heavy->floats.packed_matrix_bytes(&matrix)))
            return false;
        cpu->heavy->floats.pack_matrix(&matrix, scratch->memory, stream->team.pool);
        packed[input]->data = scratch->memory;
    }
    bool rounds = bits == 4 && step->node->attributes.blocks.may_round_input;
    return (rounds ? cpu->dots->multiply_rounded : cpu->heavy->block_gemm)(&gemm, &stream->team);
}

bool tn_cpu_run_product(tn_cpu_stream *stream, const tn_step *step, const tn_cpu_product *prepared,
                        const tn_frame *frame, tn_sink result)
{
    if (step->node->primitive == TN_BLOCK_MATMUL)
        return multiply_blocks(stream, step, prepared, frame, result);
    return (tn_is_convolution(step->node) ? convolve : multiply)(stream, step, prepared, frame, result);
}
