/* Where a plan can be left off: before it first needs a seed, and as soon as each output is complete. */
#include "passes/passes.h"

typedef struct staging {
    tn_plan *plan;
    int first_seed, position;
} staging;

static void note_use(void *closure, int index, bool written)
{
    staging *job = closure;
    const tn_buffer *buffer = &job->plan->buffers.items[index];
    if (written && buffer->kind == TN_BUFFER_OUTPUT)
        job->plan->output_ends[buffer->index] = job->position + 1;
    if (buffer->kind == TN_BUFFER_INPUT && buffer->index < job->first_seed)
        job->plan->input_ends[buffer->index] = job->position + 1;
    if (buffer->kind == TN_BUFFER_INPUT && buffer->index >= job->first_seed &&
        job->position < job->plan->first_seed_reader)
        job->plan->first_seed_reader = job->position;
}

void tn_find_stages(tn_plan *plan, int first_seed)
{
    staging job = {plan, first_seed};
    plan->output_ends = TN_NEW(plan->arena, int, plan->output_count);
    plan->input_ends = TN_NEW(plan->arena, int, first_seed);
    plan->first_seed_reader = plan->body.count;
    for (; job.position < plan->body.count; job.position++)
        tn_visit_nested_buffers(plan->body.items[job.position], note_use, &job);
    for (int i = 0; i < plan->buffers.count; i++) {
        if (plan->buffers.items[i].kind == TN_BUFFER_INPUT)
            TN_PUSH(plan->arena, &plan->input_buffers, i);
    }
}
