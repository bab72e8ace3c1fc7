/* Profiling: a timestamp on each side of every step, read once the run is over so that the device never
 * waits for the host. */
#include "runtime/profile.h"

#include "runtime/context.h"

typedef struct tn_profile {
    /* The steps of the variant that was profiled last. */
    tn_variant *variant; /* a reference, as the events hold its names */
    tn_arena arena;
    const tenon_event *steps;

    TN_KEPT_ARRAY(tenon_event) events;
    TN_KEPT_ARRAY(tn_timestamp) stamps; /* two for each event */
    size_t recorded_count, public_count;
} tn_profile;

void tenon_context_set_profiling(tenon_context *context, int enabled)
{
    context->profiles = enabled != 0;
}

const tenon_event *tenon_context_event(const tenon_context *context, size_t index)
{
    const tn_profile *profile = context->profile;
    return profile && index < profile->public_count ? &profile->events.items[index] : NULL;
}

void tn_reset_profile(tenon_context *context)
{
    if (context->profile)
        context->profile->recorded_count = context->profile->public_count = 0;
}

static void describe_steps(void *argument)
{
    const tenon_context *context = argument;
    context->profile->steps = tn_describe_steps(&context->profile->arena, context->variant);
    context->profile->variant = tn_variant_retain(context->variant);
}

static tenon_status prepare_for_event(tenon_context *context, tenon_error *error)
{
    if (!context->profile && !(context->profile = tn_allocate_zeroed(sizeof(tn_profile))))
        return tn_out_of_memory(error);
    tn_profile *profile = context->profile;
    if (profile->variant != context->variant) {
        tn_arena_free(&profile->arena);
        tn_variant_release(profile->variant);
        profile->variant = NULL;
        TN_CHECK(tn_try(&profile->arena, describe_steps, context, error));
    }
    if (profile->recorded_count < profile->events.capacity)
        return TENON_OK;
    size_t capacity = 2 * profile->recorded_count + 1;
    TN_CHECK(TN_RESERVE(&profile->stamps, 2 * capacity, error));
    return TN_RESERVE(&profile->events, capacity, error);
}

tenon_status tn_begin_event(tenon_context *context, const tn_step *step, tenon_error *error)
{
    TN_CHECK(prepare_for_event(context, error));
    tn_profile *profile = context->profile;
    tenon_event *event = &profile->events.items[profile->recorded_count];
    *event = profile->steps[step->id];
    event->bytes = tn_step_bytes(context->variant->plan, step, &context->bindings);
    event->operations = tn_step_operations(step, &context->bindings);
    tn_timestamp *stamp = &profile->stamps.items[2 * profile->recorded_count];
    return context->device->methods->clock->set(context->stream, stamp, error);
}

tenon_status tn_end_event(tenon_context *context, tenon_error *error)
{
    tn_timestamp *stamp = &context->profile->stamps.items[2 * context->profile->recorded_count++ + 1];
    return context->device->methods->clock->set(context->stream, stamp, error);
}

tenon_status tn_publish_events(tenon_context *context, tenon_error *error)
{
    tn_profile *profile = context->profile;
    if (!profile)
        return TENON_OK;
    const tn_clock *clock = context->device->methods->clock;
    const tn_timestamp *stamps = profile->stamps.items;
    for (size_t i = 0; i < profile->recorded_count; i++) {
        tenon_event *event = &profile->events.items[i];
        TN_CHECK(clock->measure(context->stream, stamps[0], stamps[2 * i], &event->start, error));
        TN_CHECK(clock->measure(context->stream, stamps[2 * i], stamps[2 * i + 1], &event->duration, error));
    }
    profile->public_count = profile->recorded_count;
    return TENON_OK;
}

void tn_free_profile(tenon_context *context)
{
    tn_profile *profile = context->profile;
    if (!profile)
        return;
    const tn_clock *clock = context->device->methods->clock;
    if (clock->release)
        clock->release(context->stream, profile->stamps.items, profile->stamps.capacity);
    tn_arena_free(&profile->arena);
    tn_variant_release(profile->variant);
    tn_free(profile->events.items);
    tn_free(profile->stamps.items);
    tn_free(profile);
}
