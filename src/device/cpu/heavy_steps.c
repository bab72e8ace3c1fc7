/* Heavy steps on the CPU: their epilogues, and handing attention to its routines. */
#include "device/cpu/cpu.h"

struct tn_cpu_heavy_step {
    const tn_cpu_kernel *epilogue, *bias; /* either may be NULL */
    const tn_cpu_product *product;        /* unless it is attention */
};

const void *tn_cpu_locate_operand(const tn_frame *frame, const tn_operand *operand)
{
    const void *buffer = frame->buffers[operand->access.buffer];
    for (int axis = 0; axis < operand->rank; axis++) {
        if (tn_size_value(frame->bindings, operand->dims[axis]) == 0)
            return buffer;
    }
    return buffer ? tn_cpu_locate(frame, operand) : NULL;
}

static tn_heads describe_heads(const tn_frame *frame, const tn_operand *operand)
{
    int64_t strides[3];
    tn_size_values(frame->bindings, operand->access.position.strides, 3, strides);
    return (tn_heads){tn_cpu_locate_operand(frame, operand), strides[0], strides[1], strides[2]};
}

/* ---- Preparing ---- */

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
    if (step->kernel || tn_is_half(step->node->dtype))
        prepared->epilogue = tn_cpu_prepare_kernel(
            cpu, plan->arena, step->kernel ? step->kernel : rounding_epilogue(plan, step));
    if (step->bias)
        prepared->bias = tn_cpu_prepare_kernel(cpu, plan->arena, step->bias);
    if (!tn_is_attention(step->node))
        prepared->product = tn_cpu_prepare_product(cpu, plan, step, weights);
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
        if (!place->memory ||
            !tn_strides_follow_points(epilogue->loop_count, epilogue->extents, place->strides))
            continue;
        int64_t size = (int64_t)tenon_dtype_size(epilogue->script->places.items[p].instruction->dtype);
        sink.arrays[sink.array_count].data = place->memory + place->offset * size;
        sink.arrays[sink.array_count].is_written =
            epilogue->script->places.items[p].instruction->kind == TN_DO_STORE;
        sink.arrays[sink.array_count++].element_size = size;
    }
    return sink;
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
    tn_heads result_gradient = describe_heads(frame, &step->operands[TN_ATTENTION_RESULT_GRADIENT]);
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
    if (!tn_cpu_bind_kernel(stream, prepared->bias, frame, &stream->bias_scratch, &bias.bound) ||
        !run_attention(stream, step, frame, &attention))
        return false;
    tn_collect_fault(&bias.bound, tn_thread_count(stream->team.pool), &stream->fault);
    return true;
}

static bool run(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame, tn_sink result)
{
    const tn_cpu_product *product = ((const tn_cpu_heavy_step *)step->prepared)->product;
    return product ? tn_cpu_run_product(stream, step, product, frame, result)
                   : attend(stream, step, frame, result);
}

bool tn_cpu_run_heavy(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame)
{
    const tn_cpu_heavy_step *prepared = step->prepared;
    if (!prepared->epilogue) {
        void *result = frame->buffers[step->result];
        return run(stream, step, frame,
                   (tn_sink){result, .array_count = 1, .arrays = {{result, sizeof(float), true}},
                             .plain.out = result});
    }

    tn_bound_chain chain;
    if (tn_cpu_bind_chain(stream->cpu, prepared->epilogue, frame, &chain) && chain.cross_loop < 0)
        return run(stream, step, frame, tn_chain_sink(&chain));

    tn_bound_script epilogue;
    if (!tn_cpu_bind_kernel(stream, prepared->epilogue, frame, &stream->kernel_scratch, &epilogue) ||
        !run(stream, step, frame, sink_of(&epilogue)))
        return false;
    tn_collect_fault(&epilogue, tn_thread_count(stream->team.pool), &stream->fault);
    return true;
}
