/* Executing a plan: give its buffers memory, then walk its steps. Control flow, read-backs and host work
 * are done here, alike for every device; the device sees only kernels and heavy steps. */
#include "base/tensor.h"
#include "ir/builder.h"
#include "ir/reference.h"
#include "runtime/context.h"

static tenon_status run_steps(tenon_context *context, const tn_steps *steps, tenon_error *error);

/* ---- Memory ---- */

static tenon_status bytes_of(tenon_context *context, const tn_buffer *buffer, size_t *out_bytes,
                             tenon_error *error)
{
    int64_t count = tn_size_value(&context->bindings, buffer->count);
    *out_bytes = (size_t)count * tenon_dtype_size(buffer->value->dtype);
    return count < 0 || count > TN_MAX_ELEMENTS ? tn_size_error(error, buffer->value->origin) : TENON_OK;
}

static tenon_status grow_slot(tenon_context *context, tn_slot *slot, size_t bytes, tenon_error *error)
{
    if (slot->block && slot->block->bytes >= bytes) {
        tn_pool_fence(slot->block, bytes);
        return TENON_OK;
    }
    if (slot->block) {
        TN_CHECK(tn_wait(context, error));
        tn_give_back_block(context, slot->block);
        slot->block = NULL;
    }
    return tn_take_block(context, &context->device->pool, bytes, &slot->block, error);
}

static tenon_status place_buffer(tenon_context *context, int index, tenon_error *error)
{
    const tn_buffer *buffer = &context->variant->plan->buffers.items[index];
    if (buffer->kind == TN_BUFFER_OUTPUT) {
        TN_CHECK(tn_place_output(context, buffer->index, buffer->value, error));
        context->buffers.items[index] = context->pending.items[buffer->index].made.data;
        return TENON_OK;
    }
    tn_slot *slot = &context->slots.items[buffer->index];
    size_t bytes;
    TN_CHECK(bytes_of(context, buffer, &bytes, error));
    TN_CHECK(grow_slot(context, slot, bytes > slot->wanted_bytes ? bytes : slot->wanted_bytes, error));
    context->buffers.items[index] = slot->block->memory;
    return TENON_OK;
}

static tenon_status resize(tenon_context *context, const tn_step *step, tenon_error *error)
{
    const tn_buffer *buffer = &context->variant->plan->buffers.items[step->result];
    int64_t shape[TN_MAX_RANK], kept_count = tn_size_value(&context->bindings, step->kept_count);
    tn_size_values(&context->bindings, step->node->dims, step->node->rank, shape);
    int64_t count = tn_element_count(step->node->rank, shape);
    if (count < 0)
        return tn_size_error(error, step->node->origin);
    size_t bytes = (size_t)count * tenon_dtype_size(buffer->value->dtype);
    tn_slot *slot = &context->slots.items[buffer->index];
    if (kept_count && slot->block->bytes < bytes) {
        /* Doubling keeps the copying in proportion to the final size. */
        tenon_tensor kept = {"",
                             buffer->value->dtype,
                             1,
                             &kept_count,
                             NULL,
                             slot->block->memory,
                             context->device->memory,
                             context->device->index};
        tn_hold(context, slot->block);
        slot->block = NULL;
        TN_CHECK(grow_slot(context, slot, 2 * bytes, error));
        TN_CHECK(tn_copy(context, &kept, slot->block->memory, kept.memory, error));
    }
    TN_CHECK(grow_slot(context, slot, bytes, error));
    context->buffers.items[step->result] = slot->block->memory;
    return TENON_OK;
}

tenon_status tn_place_inputs(tenon_context *context, tenon_error *error)
{
    const tn_plan *plan = context->variant->plan;
    int count = plan ? plan->input_buffers.count
                     : context->program->model->graph.input_count + context->request.gradients.seeded_count;
    /* The caller's descriptions of the inputs are gone by the time that the seeds come. */
    int first = context->has_seeds ? context->program->model->graph.input_count : 0;
    for (int i = 0; i < count; i++) {
        int index = plan ? plan->buffers.items[plan->input_buffers.items[i]].index : i;
        /* A growing state is staged already. */
        if (index >= first && context->request.inputs[index] && !context->dense_inputs.items[index])
            TN_CHECK(tn_stage_input(context, index, error));
        if (plan)
            context->buffers.items[plan->input_buffers.items[i]] = (void *)context->dense_inputs.items[index];
    }
    return TENON_OK;
}

tenon_status tn_place_buffers(tenon_context *context, tenon_error *error)
{
    const tn_plan *plan = context->variant->plan;
    if (!plan)
        return tn_place_inputs(context, error);
    TN_CHECK(TN_RESERVE(&context->buffers, plan->buffers.count, error));
    TN_CHECK(TN_RESERVE(&context->slots, plan->slot_count, error));
    for (int i = 0; i < plan->slot_count; i++)
        context->slots.items[i].wanted_bytes = 0;
    for (int i = 0; i < plan->buffers.count; i++) {
        const tn_buffer *buffer = &plan->buffers.items[i];
        context->buffers.items[i] = context->variant->constants[i];
        if (buffer->kind == TN_BUFFER_TEMPORARY && !buffer->sized_by_data) {
            size_t bytes, *wanted = &context->slots.items[buffer->index].wanted_bytes;
            TN_CHECK(bytes_of(context, buffer, &bytes, error));
            *wanted = bytes > *wanted ? bytes : *wanted;
        }
    }
    tn_fit_slots(context);
    TN_CHECK(tn_grow_states(context, error));
    TN_CHECK(tn_place_inputs(context, error));
    for (int i = 0; i < plan->buffers.count; i++) {
        const tn_buffer *buffer = &plan->buffers.items[i];
        if ((buffer->kind == TN_BUFFER_TEMPORARY || buffer->kind == TN_BUFFER_OUTPUT) &&
            !buffer->sized_by_data && !buffer->is_gradient)
            TN_CHECK(place_buffer(context, i, error));
    }
    return TENON_OK;
}

/* ---- Steps ---- */

typedef struct host_tensor {
    tenon_tensor tensor;
    int64_t shape[TN_MAX_RANK];
} host_tensor;

/* A dense operand, where it lies on the device. */
static void locate(tenon_context *context, const tn_operand *operand, host_tensor *out)
{
    tn_size_values(&context->bindings, operand->dims, operand->rank, out->shape);
    out->tensor = (tenon_tensor){"",
                                 operand->dtype,
                                 operand->rank,
                                 out->shape,
                                 .memory = context->device->memory,
                                 .device_index = context->device->index};
    if (tn_tensor_bytes(&out->tensor))
        out->tensor.data = (char *)context->buffers.items[operand->access.buffer] +
                           tn_size_value(&context->bindings, operand->access.position.offset) *
                               (int64_t)tenon_dtype_size(operand->dtype);
}

/* Reads a step's one small operand, waiting for the work that computes it. */
static tenon_status read_operand(tenon_context *context, const tn_step *step, void *elements,
                                 tenon_error *error)
{
    host_tensor operand;
    locate(context, &step->operands[0], &operand);
    TN_CHECK(tn_copy(context, &operand.tensor, elements, TENON_MEMORY_HOST, error));
    return tn_wait(context, error);
}

static tenon_status run_effect(tenon_context *context, const tn_step *step, tenon_error *error)
{
    tn_value node = step->node;
    int64_t values[TN_SMALL_COUNT];
    if (node->primitive == TN_READ_BACK) {
        TN_CHECK(read_operand(context, step, values, error));
        for (int i = 0; i < node->size_count; i++)
            tn_bind(&context->bindings, node->sizes[i], values[i]);
        return TENON_OK;
    }
    tn_size_values(&context->bindings, node->sizes, 2, values);
    if (node->primitive == TN_REQUIRE)
        return tn_check_requirement(node, values[0], values[1], error);
    tn_bind(&context->bindings, node->sizes[0], values[1]);
    return TENON_OK;
}

/* Gives back what has been borrowed after `kept`, up to and with `newest`. A loop would otherwise hold
 * that for each of its trips. */
static void give_back_between(tenon_context *context, const tn_block *newest, const tn_block *kept)
{
    tn_block **link = &context->held;
    while (*link != newest)
        link = &(*link)->next;
    while (*link != kept) {
        tn_block *block = *link;
        *link = block->next;
        tn_give_back_block(context, block);
    }
}

static tenon_status run_on_host(tenon_context *context, const tn_step *step, tenon_error *error)
{
    bool remote = context->device->memory != TENON_MEMORY_HOST;
    size_t count = (size_t)step->operand_count;
    const tn_block *held_before = context->held;
    void *memory;
    TN_CHECK(tn_borrow(context, TENON_MEMORY_HOST, count * (sizeof(host_tensor) + sizeof(tenon_tensor)),
                       &memory, error));
    host_tensor *located = memory;
    tenon_tensor *operands = (tenon_tensor *)(located + count);
    for (size_t i = 0; i < count; i++) {
        locate(context, &step->operands[i], &located[i]);
        operands[i] = located[i].tensor;
        operands[i].memory = TENON_MEMORY_HOST;
        if (!remote && (uintptr_t)operands[i].data % tenon_dtype_size(operands[i].dtype) == 0)
            continue;
        TN_CHECK(
            tn_borrow(context, TENON_MEMORY_HOST, tn_tensor_bytes(&operands[i]), &operands[i].data, error));
        TN_CHECK(tn_copy(context, &located[i].tensor, operands[i].data, TENON_MEMORY_HOST, error));
    }
    TN_CHECK(tn_wait(context, error));

    int64_t shape[TN_MAX_RANK];
    tn_size_values(&context->bindings, step->node->dims, step->node->rank, shape);
    void *destination = context->buffers.items[step->result];
    tenon_tensor result = {"", step->node->dtype, step->node->rank, shape, NULL, destination};
    if (remote)
        TN_CHECK(tn_borrow(context, TENON_MEMORY_HOST, tn_tensor_bytes(&result), &result.data, error));
    const tn_block *held_for_step = context->held;
    tn_arena arena = tn_arena_within_limit(context);
    tenon_status status = tn_call_host(
        step->node, &(tn_host_call){&arena, NULL, operands, step->operand_count, &result}, error);
    if (status == TENON_OK && step->node->attributes.host.gives_strings)
        status = tn_hold_strings(context, &result, error);
    tn_arena_free(&arena);
    TN_CHECK(status);
    if (remote) {
        TN_CHECK(tn_copy(context, &result, destination, context->device->memory, error));
        TN_CHECK(tn_wait(context, error));
    }
    give_back_between(context, held_for_step, held_before);
    return TENON_OK;
}

static tenon_status run_if(tenon_context *context, const tn_step *step, tenon_error *error)
{
    uint8_t condition = 0;
    TN_CHECK(read_operand(context, step, &condition, error));
    return run_steps(context, &step->blocks[condition ? 0 : 1], error);
}

static tenon_status run_loop(tenon_context *context, const tn_step *step, tenon_error *error)
{
    const tn_size *sizes = step->node->sizes;
    for (int64_t trip = 0; trip < tn_size_value(&context->bindings, sizes[0]); trip++) {
        TN_CHECK(tn_may_go_on(context, error));
        tn_bind(&context->bindings, sizes[1], trip);
        TN_CHECK(run_steps(context, &step->blocks[0], error));
        tn_rebind(&context->bindings, sizes + 2, step->node->size_count / 2 - 1);
    }
    return TENON_OK;
}

static tenon_status launch(tenon_context *context, const tn_step *step, tenon_error *error)
{
    /* A kernel may range over far more points than any buffer has, as when it sums a broadcast. */
    if (step->kernel) {
        int64_t extents[TN_MAX_LOOPS];
        tn_size_values(&context->bindings, step->kernel->extents, step->kernel->loop_count, extents);
        if (tn_element_count(step->kernel->loop_count, extents) < 0)
            return tn_size_error(error, step->node->origin);
    }
    tn_frame frame = {context->variant->plan, &context->bindings, context->buffers.items,
                      !context->ignores_cancelling};
    return context->device->methods->launch(context->stream, step, &frame, error);
}

static tenon_status compute(tenon_context *context, const tn_step *step, tenon_error *error)
{
    TN_CHECK(tn_may_go_on(context, error));
    if (context->profiles)
        TN_CHECK(tn_begin_event(context, step, error));
    TN_CHECK((step->kind == TN_STEP_HOST ? run_on_host : launch)(context, step, error));
    return context->profiles ? tn_end_event(context, error) : TENON_OK;
}

static tenon_status run_step(tenon_context *context, const tn_step *step, tenon_error *error)
{
    for (int i = 0; i < step->placed.count; i++)
        TN_CHECK(place_buffer(context, step->placed.items[i], error));
    switch (step->kind) {
    case TN_STEP_EFFECT: return run_effect(context, step, error);
    case TN_STEP_RESIZE: return resize(context, step, error);
    case TN_STEP_IF: return run_if(context, step, error);
    case TN_STEP_LOOP: return run_loop(context, step, error);
    default: return compute(context, step, error);
    }
}

static tenon_status run_steps(tenon_context *context, const tn_steps *steps, tenon_error *error)
{
    for (int i = 0; i < steps->count; i++)
        TN_CHECK(run_step(context, steps->items[i], error));
    return TENON_OK;
}

/* ---- The reference device, which has no plan ---- */

static tenon_status receive_result(void *closure, int index, const tn_array *result, tenon_error *error)
{
    tenon_context *context = closure;
    if (index >= context->pending_count || !context->pending.items[index].wanted)
        return TENON_OK;
    TN_CHECK(tn_place_output(context, index, context->variant->graph->body.results.items[index], error));
    const tenon_tensor *made = &context->pending.items[index].made;
    tn_array_write(result, made->data);
    return made->dtype == TENON_STRING ? tn_hold_strings(context, made, error) : TENON_OK;
}

/* It cannot leave off, so each backward call evaluates the whole graph. */
static tenon_status evaluate(tenon_context *context, tenon_error *error)
{
    const tn_variant *variant = context->variant;
    return tn_evaluate_graph(context->has_seeds ? variant->graph : variant->lowered, &context->bindings,
                             context->dense_inputs.items, receive_result, context, error);
}

tenon_status tn_execute(tenon_context *context, int end, tenon_error *error)
{
    const tn_plan *plan = context->variant->plan;
    if (!plan)
        return evaluate(context, error);
    for (; context->next_step < end && context->next_step < plan->body.count; context->next_step++)
        TN_CHECK(run_step(context, plan->body.items[context->next_step], error));
    for (int i = 0; i < plan->output_count; i++) {
        /* No step writes an empty one. */
        if (context->pending.items[i].wanted &&
            plan->buffers.items[plan->outputs[i]].kind == TN_BUFFER_OUTPUT)
            TN_CHECK(place_buffer(context, plan->outputs[i], error));
    }
    return TENON_OK;
}
