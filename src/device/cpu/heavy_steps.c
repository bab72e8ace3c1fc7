/* Heavy steps on the CPU: which it keeps, packing their weights, and handing them to the heavy routines. */
#include "base/integer.h"
#include "device/cpu/cpu.h"
#include "device/weights.h"

struct tn_cpu_heavy_step {
    const tn_cpu_kernel *epilogue, *bias; /* either may be NULL */
    const void *packed;                   /* the second operand, if it is a weight */
};

/* Operands of attention's gradient. The routine has no use for the first. */
enum { ATTENTION_RESULT = 3, ATTENTION_RESULT_GRADIENT };

/* ---- The target ---- */

static bool keeps(tn_sizes *sizes, tn_value heavy)
{
    (void)sizes;
    return heavy->primitive != TN_BLOCK_MATMUL && tn_compute_dtype(heavy->dtype) == TN_F32 &&
           (heavy->primitive != TN_CONVOLUTION || heavy->rank - 2 <= TN_MAX_SPATIAL_RANK);
}

static bool reads(tn_sizes *sizes, tn_value heavy, int input, const tn_operand *operand)
{
    if (tn_is_attention(heavy))
        return input == ATTENTION_RESULT || tn_size_is(sizes, operand->dims[3], 1) ||
               tn_size_is(sizes, operand->access.position.strides[3], 1);
    return heavy->primitive == TN_MATMUL || tn_operand_is_dense(sizes, operand);
}

static bool finishes(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    (void)plan;
    (void)heavy;
    (void)kernel;
    return true;
}

const tn_target tn_cpu_target = {keeps,
                                 reads,
                                 finishes,
                                 .widens_operands = true,
                                 .loss_chunk_rows = 256,
                                 .training_chunk_rows = 256,
                                 .loss_chunk_elements = 1 << 20};

/* ---- Describing a step to its routine ---- */

/* Packing knows only constant sizes, and so has no bindings. */
static int64_t value_of(tn_bindings *bindings, tn_size size)
{
    return bindings ? tn_size_value(bindings, size) : size->example;
}

static const void *first_element(tn_bindings *bindings, const tn_operand *operand, const void *buffer)
{
    for (int axis = 0; axis < operand->rank; axis++) {
        if (bindings && tn_size_value(bindings, operand->dims[axis]) == 0)
            return buffer;
    }
    return (const char *)buffer +
           value_of(bindings, operand->access.position.offset) * (int64_t)tenon_dtype_size(operand->dtype);
}

static const void *locate(const tn_frame *frame, const tn_operand *operand)
{
    const void *buffer = frame->buffers[operand->access.buffer];
    return buffer ? first_element(frame->bindings, operand, buffer) : NULL; /* a packed weight has no place */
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

/* All that packing needs. */
static tn_gemm describe_right_operand(tn_bindings *bindings, const tn_operand *b, const void *data)
{
    return (tn_gemm){.k = value_of(bindings, b->dims[b->rank - 2]),
                     .n = value_of(bindings, b->dims[b->rank - 1]),
                     .b = describe_matrices(bindings, b, data)};
}

static tn_convolution describe_filter(tn_bindings *bindings, tn_value node, const tn_operand *filter,
                                      const void *data)
{
    int64_t groups = node->attributes.convolution.groups;
    tn_convolution convolution = {filter->dtype, .groups = groups,
                                  .in_channels = value_of(bindings, filter->dims[1]) * groups,
                                  .out_channels = value_of(bindings, filter->dims[0]), .filter = data};
    for (int i = 0, axis = filter->rank - TN_MAX_SPATIAL_RANK; i < TN_MAX_SPATIAL_RANK; i++, axis++) {
        convolution.kernel[i] = axis < 2 ? 1 : value_of(bindings, filter->dims[axis]);
        convolution.in[i] = convolution.out[i] = convolution.strides[i] = convolution.dilations[i] = 1;
    }
    return convolution;
}

static tn_heads describe_heads(const tn_frame *frame, const tn_operand *operand)
{
    int64_t strides[3];
    tn_size_values(frame->bindings, operand->access.position.strides, 3, strides);
    return (tn_heads){locate(frame, operand), strides[0], strides[1], strides[2]};
}

/* ---- Preparing ---- */

typedef struct packing {
    const tn_cpu *cpu;
    const tn_operand *weight;
    bool is_filter;
    tn_gemm gemm;
    tn_convolution convolution;
} packing;

static tenon_status write_packed(void *closure, const void *elements, void *memory, tenon_error *error)
{
    (void)error;
    packing *job = closure;
    job->gemm.b.data = job->convolution.filter = first_element(NULL, job->weight, elements);
    if (job->is_filter)
        job->cpu->heavy->pack_filter(&job->convolution, memory, job->cpu->pool);
    else
        job->cpu->heavy->pack_matrix(&job->gemm, memory, job->cpu->pool);
    return TENON_OK;
}

/* The second operand, packed, if it is the same matrix or filter in every run; otherwise NULL. */
static const void *pack_weight(const tn_cpu *cpu, const tn_plan *plan, const tn_step *step,
                               tn_weights *weights)
{
    tn_operand weight = step->operands[1];
    tn_position *position = &weight.access.position;
    const tn_buffer *buffer = &plan->buffers.items[weight.access.buffer];
    packing job = {cpu, &weight, step->node->primitive == TN_CONVOLUTION};
    int64_t form[3 + 2 * TN_MAX_RANK] = {job.is_filter ? step->node->attributes.convolution.groups : 0,
                                         weight.dtype};
    int form_count = 3, first_axis = job.is_filter ? 0 : weight.rank - 2;
    if (buffer->kind != TN_BUFFER_CONSTANT || !tn_size_is_constant(plan->sizes, position->offset, &form[2]))
        return NULL;
    position->offset = tn_size_resolve(plan->sizes, position->offset);
    for (int axis = 0; axis < weight.rank; axis++) {
        tn_size size = weight.dims[axis] = tn_size_resolve(plan->sizes, weight.dims[axis]);
        tn_size stride = position->strides[axis] = tn_size_resolve(plan->sizes, position->strides[axis]);
        if (axis < first_axis && stride == plan->sizes->zero)
            continue;
        /* A matrix that repeats its rows or columns could be far larger packed than it is in the model. */
        bool repeats = stride == plan->sizes->zero && size != plan->sizes->one;
        if (axis < first_axis || !size->is_constant || !stride->is_constant || size->example == 0 || repeats)
            return NULL;
        form[form_count++] = size->example;
        form[form_count++] = stride->example;
    }

    size_t bytes;
    if (job.is_filter) {
        job.convolution = describe_filter(NULL, step->node, &weight, NULL);
        bytes = cpu->heavy->packed_filter_bytes(&job.convolution);
    } else {
        job.gemm = describe_right_operand(NULL, &weight, NULL);
        bytes = cpu->heavy->packed_matrix_bytes(&job.gemm);
    }
    return tn_weight_form(weights, plan, weight.access.buffer, form, (size_t)form_count * sizeof *form, bytes,
                          write_packed, &job);
}

/* The routines give float32, so a 16-bit result always has an epilogue, if only to round it. */
static const tn_kernel *rounding_epilogue(const tn_plan *plan, const tn_step *step)
{
    tn_dtype dtype = step->node->dtype;
    tn_instruction instructions[] = {{TN_DO_RESULT, dtype, .loops = 1},
                                     {TN_DO_STORE, dtype, .operand_count = 1, .access = 0, .loops = 1}};
    tn_access result = {step->result, {plan->sizes->zero, {plan->sizes->one}}};
    tn_kernel kernel = {.loop_count = 1,
                        .extents = {plan->buffers.items[step->result].count},
                        .instruction_count = TN_COUNT_OF(instructions),
                        .access_count = 1,
                        .instructions = TN_COPY(plan->arena, instructions, TN_COUNT_OF(instructions)),
                        .accesses = TN_COPY(plan->arena, &result, 1)};
    return TN_COPY(plan->arena, &kernel, 1);
}

tn_cpu_heavy_step *tn_cpu_prepare_heavy(const tn_cpu *cpu, const tn_plan *plan, const tn_step *step,
                                        tn_weights *weights)
{
    tn_cpu_heavy_step *prepared = TN_NEW(plan->arena, tn_cpu_heavy_step, 1);
    if (step->kernel || step->node->dtype != TN_F32)
        prepared->epilogue = tn_cpu_prepare_kernel(
            cpu, plan->arena, step->kernel ? step->kernel : rounding_epilogue(plan, step));
    if (step->bias)
        prepared->bias = tn_cpu_prepare_kernel(cpu, plan->arena, step->bias);
    if (!tn_is_attention(step->node))
        prepared->packed = pack_weight(cpu, plan, step, weights);
    return prepared;
}

/* ---- Running ---- */

static void finish_tile(void *epilogue, const tn_tile *tile, int worker)
{
    bool is_one_range = tile->stride == tile->columns && tile->pitch == tile->columns;
    int64_t rows = is_one_range ? 1 : tile->rows,
            columns = is_one_range ? tile->rows * tile->columns : tile->columns;
    for (int64_t row = 0; row < rows; row++)
        tn_run_points(epilogue, worker, tile->first + row * tile->pitch, columns,
                      tile->values + row * tile->stride, NULL);
}

static tn_sink sink_of(tn_bound_script *epilogue)
{
    tn_sink sink = {NULL, finish_tile, epilogue};
    for (int p = 0;
         p < epilogue->script->places.count && epilogue->rows && sink.array_count < TN_MAX_SINK_ARRAYS; p++) {
        const tn_bound_place *place = &epilogue->places[p];
        if (!place->memory || !tn_follows_points(epilogue, place))
            continue;
        int64_t size = (int64_t)tenon_dtype_size(epilogue->script->places.items[p].instruction->dtype);
        sink.arrays[sink.array_count].data = place->memory + place->offset * size;
        sink.arrays[sink.array_count++].element_size = size;
    }
    return sink;
}

static bool multiply(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame, tn_sink result)
{
    const tn_operand *a = &step->operands[0], *b = &step->operands[1];
    tn_gemm gemm = describe_right_operand(frame->bindings, b, locate(frame, b));
    gemm.batch_rank = a->rank - 2;
    tn_size_values(frame->bindings, a->dims, gemm.batch_rank, gemm.batch);
    gemm.m = tn_size_value(frame->bindings, a->dims[a->rank - 2]);
    gemm.a = describe_matrices(frame->bindings, a, locate(frame, a));
    gemm.packed_b = ((const tn_cpu_heavy_step *)step->prepared)->packed;
    gemm.result = result;
    return stream->cpu->heavy->gemm(&gemm, &stream->team);
}

static bool convolve(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame, tn_sink result)
{
    tn_value node = step->node;
    const tn_operand *input = &step->operands[0], *filter = &step->operands[1];
    tn_convolution convolution = describe_filter(frame->bindings, node, filter, locate(frame, filter));
    convolution.batch = tn_size_value(frame->bindings, input->dims[0]);
    for (int axis = 2, i = TN_MAX_SPATIAL_RANK + 2 - node->rank; axis < node->rank; axis++, i++) {
        convolution.in[i] = tn_size_value(frame->bindings, input->dims[axis]);
        convolution.out[i] = tn_size_value(frame->bindings, node->dims[axis]);
        convolution.padding[i] = tn_size_value(frame->bindings, node->sizes[axis - 2]);
        convolution.strides[i] = node->attributes.convolution.strides[axis - 2];
        convolution.dilations[i] = node->attributes.convolution.dilations[axis - 2];
    }
    convolution.input = locate(frame, input);
    convolution.packed_filter = ((const tn_cpu_heavy_step *)step->prepared)->packed;
    convolution.result = result;
    return stream->cpu->heavy->convolve(&convolution, &stream->team);
}

typedef struct score_bias {
    tn_bound_script bound;
    int64_t dims[4];
} score_bias;

static void bias_rows(void *closure, int64_t batch, int64_t head, int64_t first_query, int64_t query_count,
                      float *out, int worker)
{
    score_bias *bias = closure;
    int64_t row = ((bias->dims[0] == 1 ? 0 : batch) * bias->dims[1] + head) * bias->dims[2] + first_query;
    tn_run_points(&bias->bound, worker, row * bias->dims[3], query_count * bias->dims[3], NULL, out);
}

static bool run_attention(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame,
                          const tn_attention *attention)
{
    if (step->node->primitive == TN_ATTENTION)
        return stream->cpu->heavy->attend(attention, &stream->team);
    tn_heads result_gradient = describe_heads(frame, &step->operands[ATTENTION_RESULT_GRADIENT]);
    return stream->cpu->heavy->differentiate_attention(attention, &result_gradient, &stream->team);
}

static bool attend(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame, tn_sink result)
{
    const tn_cpu_heavy_step *prepared = step->prepared;
    int64_t q[4], v[4];
    tn_size_values(frame->bindings, step->operands[0].dims, 4, q);
    tn_size_values(frame->bindings, step->operands[2].dims, 4, v);
    tn_attention attention = {.dtype = step->operands[0].dtype,
                              .batch = q[0],
                              .heads = q[1],
                              .group = q[1] && v[1] ? q[1] / v[1] : 1,
                              .queries = q[2],
                              .keys = v[2],
                              .key_size = q[3],
                              .value_size = v[3],
                              .q = describe_heads(frame, &step->operands[0]),
                              .k = describe_heads(frame, &step->operands[1]),
                              .v = describe_heads(frame, &step->operands[2]),
                              .scale = (float)step->node->attributes.attention.scale,
                              .nan_weights_are_zero = step->node->attributes.attention.nan_weights_are_zero,
                              .result = result};
    if (step->node->size_count)
        attention.dropout = (tn_dropout){step->node->attributes.attention.dropout,
                                         (uint64_t)tn_size_value(frame->bindings, step->node->sizes[0])};
    if (!prepared->bias)
        return run_attention(stream, step, frame, &attention);

    score_bias bias;
    tn_size_values(frame->bindings, step->bias_dims, 4, bias.dims);
    attention.bias = (tn_score_bias){bias_rows, &bias, bias.dims[1] != 1, bias.dims[2] != 1};
    if (!tn_cpu_bind_kernel(stream->cpu, prepared->bias, frame, &stream->bias_scratch, &bias.bound) ||
        !run_attention(stream, step, frame, &attention))
        return false;
    tn_collect_fault(&bias.bound, tn_thread_count(stream->team.pool), &stream->fault);
    return true;
}

bool tn_cpu_run_heavy(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame)
{
    const tn_cpu_heavy_step *prepared = step->prepared;
    tn_primitive primitive = step->node->primitive;
    bool (*run)(tn_cpu_stream *, const tn_step *, const tn_frame *, tn_sink) =
        primitive == TN_MATMUL        ? multiply
        : primitive == TN_CONVOLUTION ? convolve
                                      : attend;
    if (!prepared->epilogue)
        return run(stream, step, frame, (tn_sink){frame->buffers[step->result]});

    tn_bound_script epilogue;
    if (!tn_cpu_bind_kernel(stream->cpu, prepared->epilogue, frame, &stream->kernel_scratch, &epilogue) ||
        !run(stream, step, frame, sink_of(&epilogue)))
        return false;
    tn_collect_fault(&epilogue, tn_thread_count(stream->team.pool), &stream->fault);
    return true;
}
