/* State: outputs that stay in the context, and are the next run's inputs.
 *
 * A run never changes the elements that a state already has. It computes a new value in a block of its own,
 * or appends to the old one, and the context takes that on only once the run has succeeded. */
#include "base/integer.h"
#include "base/tensor.h"
#include "runtime/context.h"

/* Room grows by half, so that appending costs a constant for each element; and at first by this many steps,
 * if they fit in this many bytes. */
#define FIRST_SPARE_STEPS 256
#define FIRST_SPARE_BYTES ((int64_t)4 << 20)

void tn_offer_states(tenon_context *context)
{
    for (int i = 0; i < context->program->state_count; i++) {
        tn_state *state = &context->states[i];
        if (state->room.block)
            context->request.inputs[context->program->states[i].input] = &state->value;
    }
}

void tn_request_states(tenon_context *context)
{
    const tenon_program *program = context->program;
    tn_request *request = &context->request;
    for (int i = 0; i < program->state_count; i++) {
        tn_state *state = &context->states[i];
        state->wanted = (tenon_tensor){program->model->graph.outputs[program->states[i].output].info.name,
                                       .memory = context->device->memory};
        context->pending.items[request->output_count].wanted = &state->wanted;
        request->outputs[request->output_count++] = program->states[i].output;
    }
}

/* The elements of `shape` from `first` on, and at least 1. */
static int64_t count_from(const tenon_tensor *tensor, int first)
{
    return tn_max(tn_element_count(tensor->rank - first, tensor->shape + first), 1);
}

/* Copies a state's present value to the start of each line of a larger room. */
static tenon_status move_in(tenon_context *context, int input, const tn_room *old, const tn_room *room,
                            tenon_error *error)
{
    const tenon_tensor *value = context->request.inputs[input];
    size_t step_bytes = (size_t)count_from(value, room->axis + 1) * tenon_dtype_size(value->dtype);
    tn_lines lines = {.to = room->block->memory,
                      .count = tn_element_count(room->axis, value->shape),
                      .bytes = (size_t)value->shape[room->axis] * step_bytes,
                      .to_pitch = (size_t)room->capacity * step_bytes};
    if (old && old->axis == room->axis) {
        lines.from = old->block->memory;
        lines.from_pitch = (size_t)old->capacity * step_bytes;
    } else {
        TN_CHECK(tn_stage_input(context, input, error));
        lines.from = context->dense_inputs.items[input];
        lines.from_pitch = lines.bytes;
    }
    if (tn_tensor_bytes(value) == 0)
        return TENON_OK;
    if (context->device->memory != TENON_MEMORY_HOST)
        return context->device->methods->copy_lines(context->stream, &lines, error);
    for (size_t i = 0; i < (size_t)lines.count; i++)
        memcpy((char *)lines.to + i * lines.to_pitch, (const char *)lines.from + i * lines.from_pitch,
               lines.bytes);
    return TENON_OK;
}

static tenon_status make_room(tenon_context *context, tn_state *state, const tn_growth *growth,
                              tenon_error *error)
{
    const tenon_tensor *value = context->request.inputs[growth->input];
    const tn_room *old = value == &state->value ? &state->room : NULL;
    int64_t length = tn_size_value(&context->bindings, growth->length);
    if (old && old->axis == growth->axis && old->capacity >= length)
        return TENON_OK;

    int64_t shape[TN_MAX_RANK], element_bytes = (int64_t)tenon_dtype_size(value->dtype);
    memcpy(shape, value->shape, (size_t)value->rank * sizeof *shape);
    shape[growth->axis] = 1;
    int64_t step_bytes = tn_max(tn_element_count(value->rank, shape), 1) * element_bytes;
    int64_t spare =
        tn_max(tn_divide_up(tn_max(length, 1), 2), tn_min(FIRST_SPARE_STEPS, FIRST_SPARE_BYTES / step_bytes));
    shape[growth->axis] = tn_saturating_add(length, spare);
    int64_t count = tn_element_count(value->rank, shape);
    if (count < 0)
        return tn_size_error(error, NULL);
    state->next = (tn_room){.axis = growth->axis, .capacity = shape[growth->axis]};
    TN_CHECK(tn_take_block(context, &context->device->pool, (size_t)(count * element_bytes),
                           &state->next.block, error));
    return move_in(context, growth->input, old, &state->next, error);
}

tenon_status tn_grow_states(tenon_context *context, tenon_error *error)
{
    for (int i = 0; i < context->program->state_count; i++) {
        const tn_growth *growth = &context->variant->growths[i];
        tn_state *state = &context->states[i];
        if (!growth->capacity)
            continue;
        TN_CHECK(make_room(context, state, growth, error));
        const tn_room *room = state->next.block ? &state->next : &state->room;
        context->dense_inputs.items[growth->input] = room->block->memory;
        state->next_length = tn_size_value(&context->bindings, growth->length);
    }
    /* Binding a symbol has every size computed again, so it waits until the lengths are known. */
    for (int i = 0; i < context->program->state_count; i++) {
        const tn_state *state = &context->states[i];
        if (context->variant->growths[i].capacity)
            tn_bind(&context->bindings, context->variant->growths[i].capacity,
                    (state->next.block ? &state->next : &state->room)->capacity);
    }
    return TENON_OK;
}

static void keep(tenon_context *context, tn_state *state, const tn_growth *growth)
{
    tn_pending_output *pending = &context->pending.items[growth->result];
    const tenon_tensor *like = growth->capacity ? context->request.inputs[growth->input] : &pending->made;
    if (!growth->capacity) {
        state->next = (tn_room){pending->block, -1};
        pending->block = NULL;
    }
    if (state->next.block) {
        tn_pool_give_back(state->room.block);
        state->room = state->next;
        state->next.block = NULL;
    }
    int64_t stride = 1;
    for (int axis = like->rank - 1; axis >= 0; axis--) {
        bool grows = axis == state->room.axis;
        state->shape[axis] = grows ? state->next_length : like->shape[axis];
        state->strides[axis] = stride;
        stride *= grows ? state->room.capacity : state->shape[axis];
    }
    state->value = (tenon_tensor){context->program->model->graph.inputs[growth->input].info.name,
                                  like->dtype,
                                  like->rank,
                                  state->shape,
                                  state->strides,
                                  state->room.block->memory,
                                  context->device->memory,
                                  context->device->index};
}

void tn_settle_states(tenon_context *context, bool succeeded)
{
    for (int i = 0; i < context->program->state_count; i++) {
        tn_state *state = &context->states[i];
        if (succeeded)
            keep(context, state, &context->variant->growths[i]);
        tn_pool_give_back(state->next.block);
        state->next.block = NULL;
    }
}
