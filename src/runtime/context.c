/* Making and freeing contexts, and the settings that they keep. */
#include "runtime/context.h"

#include "runtime/options.h"

tenon_status tn_reserve_items(void *items_pointer, size_t *capacity, size_t count, size_t item_size,
                              tenon_error *error)
{
    if (count <= *capacity)
        return TENON_OK;
    void *old, *grown = count <= INT32_MAX ? tn_allocate_zeroed(count * item_size) : NULL;
    if (!grown)
        return tn_out_of_memory(error);
    memcpy(&old, items_pointer, sizeof old);
    if (old)
        memcpy(grown, old, *capacity * item_size);
    tn_free(old);
    memcpy(items_pointer, &grown, sizeof grown);
    *capacity = count;
    return TENON_OK;
}

tenon_status tenon_context_create(tenon_program *program, tenon_context **out_context, tenon_error *error)
{
    if (out_context)
        *out_context = NULL;
    if (!program || !out_context)
        return tn_null_argument(error, __func__);
    tenon_context *context = tn_allocate_zeroed(sizeof *context);
    if (!context)
        return tn_out_of_memory(error);
    tn_device *device = context->device = program->device;
    context->program = tn_program_retain(program);
    context->seed = (uint64_t)program->context_count++ << 32;
    context->states = tn_allocate_zeroed((size_t)program->state_count * sizeof(tn_state));
    tenon_status status = context->states ? TENON_OK : tn_out_of_memory(error);
    if (status == TENON_OK && device->target)
        status = device->methods->open_stream(device, &context->stream, error);
    if (status == TENON_OK)
        *out_context = context;
    else
        tenon_context_free(context);
    return status;
}

void tenon_context_free(tenon_context *context)
{
    if (!context)
        return;
    tn_end_run(context);
    tn_free_profile(context);
    if (context->stream)
        context->device->methods->close_stream(context->stream);
    for (size_t i = 0; i < context->slots.capacity; i++)
        tn_pool_give_back(context->slots.items[i].block);
    for (int i = 0; context->states && i < context->program->state_count; i++)
        tn_pool_give_back(context->states[i].room.block);
    tn_free(context->states);
    tn_free(context->matched_inputs.items);
    tn_free(context->matched_outputs.items);
    tn_free(context->gradient_indices.items);
    tn_free(context->gradient_places.items);
    tn_free(context->dense_inputs.items);
    tn_free(context->binding_table.items);
    tn_free(context->buffers.items);
    tn_free(context->slots.items);
    tn_free(context->pending.items);
    tenon_program_free(context->program);
    tn_free(context);
}

void tenon_context_set_stream(tenon_context *context, void *stream)
{
    context->foreign_stream = stream;
}

void tenon_context_set_seed(tenon_context *context, uint64_t seed)
{
    context->seed = seed;
}

const char *tenon_context_warning(const tenon_context *context)
{
    return context->warning;
}
