/* Counting a run's memory against the option "memory_limit". */
#include "runtime/context.h"

void tn_count_kept_bytes(tenon_context *context)
{
    context->counted_bytes = 0;
    for (size_t i = 0; i < context->slots.capacity; i++)
        context->counted_bytes += context->slots.items[i].block ? context->slots.items[i].block->bytes : 0;
    for (int i = 0; i < context->program->state_count; i++)
        context->counted_bytes += context->states[i].room.block ? context->states[i].room.block->bytes : 0;
}

static size_t room_left(const tenon_context *context)
{
    return context->program->memory_limit - context->counted_bytes;
}

tenon_status tn_take_block(tenon_context *context, tn_pool *pool, size_t bytes, tn_block **out_block,
                           tenon_error *error)
{
    size_t rounded = tn_pool_round_up(bytes);
    if (rounded > room_left(context))
        return tn_error(error, TENON_OUT_OF_MEMORY,
                        "the run needs at least %.1f MB, and \"memory_limit\" is %.1f MB; raise that, or try "
                        "smaller inputs",
                        (double)(context->counted_bytes + rounded) / 1e6,
                        (double)context->program->memory_limit / 1e6);
    TN_CHECK(tn_pool_take(pool, bytes, out_block, error));
    context->counted_bytes += rounded;
    return TENON_OK;
}

void tn_give_back_block(tenon_context *context, tn_block *block)
{
    context->counted_bytes -= block->bytes;
    tn_pool_give_back(block);
}

void tn_fit_slots(tenon_context *context)
{
    for (size_t i = 0; context->program->memory_limit != SIZE_MAX && i < context->slots.capacity; i++) {
        tn_slot *slot = &context->slots.items[i];
        if (slot->block && (i >= (size_t)context->variant->plan->slot_count ||
                            slot->block->bytes != tn_pool_round_up(slot->wanted_bytes))) {
            tn_give_back_block(context, slot->block);
            slot->block = NULL;
        }
    }
}

tn_arena tn_arena_within_limit(const tenon_context *context)
{
    size_t room = room_left(context);
    return (tn_arena){.byte_limit = room ? room : 1, .is_cancellable = !context->ignores_cancelling};
}
