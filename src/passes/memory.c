/* Memory planning: gives each temporary buffer a slot of the workspace, so a warm run allocates nothing.
 *
 * A buffer lives from the first step that touches it to the last, and buffers whose lives do not overlap
 * may share a slot. Sizes are symbolic, so slots have no fixed offsets: a context makes each as large as
 * its largest tenant in the run at hand. The examples only guide which buffers are put together. */
#include "base/integer.h"
#include "passes/passes.h"

/* A buffer that lives for more steps than this, as those that a backward pass needs do, takes no slot that is
 * much too large for it. The brief tenants that the slot was made for would need another. */
#define LONG_LIFE 32

typedef struct life {
    int first, last; /* step ids; -1 if no step touches the buffer */
    int next_born, next_dead;
} life;

typedef struct slot {
    int64_t example_bytes;
    bool sized_by_data; /* such a slot may move in mid-run, so other buffers keep out of it */
    int next_free;      /* of the same size, or -1 */
} slot;

typedef struct planner {
    tn_plan *plan;
    tn_step *step;
    life *lives;
    TN_LIST(slot) slots;
    TN_LIST(int) free_slots; /* the first of each size, so a deep model has no more to search */
} planner;

static void note_use(void *closure, int buffer, bool written)
{
    planner *p = closure;
    if (p->lives[buffer].first < 0)
        p->lives[buffer].first = p->step->id;
    p->lives[buffer].last = p->step->id;
    tn_buffer *own = &p->plan->buffers.items[buffer];
    own->read_count += !written;
    if (written && !own->is_resized && (own->sized_by_data || own->is_gradient))
        TN_PUSH(p->plan->arena, &p->step->placed, buffer);
}

static int last_step_inside(const tn_step *step)
{
    const tn_steps *block = &step->blocks[step->blocks[1].count > 0];
    return block->count ? last_step_inside(block->items[block->count - 1]) : step->id;
}

/* For each step by id, the innermost loop that it is in. */
static void find_loops_around(const tn_steps *steps, const tn_step *loop, const tn_step **around)
{
    for (int i = 0; i < steps->count; i++) {
        const tn_step *step = steps->items[i];
        around[step->id] = loop;
        for (int side = 0; side < 2; side++)
            find_loops_around(&step->blocks[side], step->kind == TN_STEP_LOOP ? step : loop, around);
    }
}

/* What enters or leaves a loop must survive all of its trips. */
static void extend_over_loops(planner *p)
{
    const tn_step **around = TN_NEW(p->plan->arena, const tn_step *, p->plan->all_steps.count);
    find_loops_around(&p->plan->body, NULL, around);
    for (life *l = p->lives; l < p->lives + p->plan->buffers.count; l++) {
        if (l->first < 0)
            continue;
        while (around[l->first] && last_step_inside(around[l->first]) < l->last)
            l->first = around[l->first]->id;
        for (const tn_step *loop = around[l->last]; loop && loop->id >= l->first; loop = around[loop->id])
            l->last = last_step_inside(loop);
    }
}

/* The smallest slot that is large enough, or else the largest. */
static bool fits_better(int64_t candidate, int64_t best, int64_t needed)
{
    return best >= needed ? candidate >= needed && candidate < best : candidate > best;
}

static int take_slot(planner *p, const tn_buffer *buffer, const life *l)
{
    int64_t bytes =
        buffer->sized_by_data ? 0 : buffer->count->example * (int64_t)tenon_dtype_size(buffer->value->dtype);
    int64_t largest = l->last - l->first > LONG_LIFE ? bytes + bytes / 4 : INT64_MAX;
    int best = -1;
    for (int i = 0; i < p->free_slots.count; i++) {
        const slot *candidate = &p->slots.items[p->free_slots.items[i]];
        if (candidate->sized_by_data == buffer->sized_by_data && candidate->example_bytes <= largest &&
            (best < 0 || fits_better(candidate->example_bytes,
                                     p->slots.items[p->free_slots.items[best]].example_bytes, bytes)))
            best = i;
    }
    if (best < 0) {
        TN_PUSH(p->plan->arena, &p->slots, (slot){bytes, buffer->sized_by_data});
        return p->slots.count - 1;
    }
    int taken = p->free_slots.items[best];
    int next = p->slots.items[taken].next_free;
    p->free_slots.items[best] = next >= 0 ? next : p->free_slots.items[--p->free_slots.count];
    p->slots.items[taken].example_bytes = tn_max(p->slots.items[taken].example_bytes, bytes);
    return taken;
}

static void free_slot(planner *p, int index)
{
    slot *freed = &p->slots.items[index];
    for (int i = 0; i < p->free_slots.count; i++) {
        const slot *first = &p->slots.items[p->free_slots.items[i]];
        if (first->example_bytes == freed->example_bytes && first->sized_by_data == freed->sized_by_data) {
            freed->next_free = p->free_slots.items[i];
            p->free_slots.items[i] = index;
            return;
        }
    }
    freed->next_free = -1;
    TN_PUSH(p->plan->arena, &p->free_slots, index);
}

static void assign_slots(planner *p)
{
    tn_plan *plan = p->plan;
    int step_count = plan->all_steps.count;
    int *born = TN_NEW(plan->arena, int, step_count), *dead = TN_NEW(plan->arena, int, step_count);
    for (int id = 0; id < step_count; id++)
        born[id] = dead[id] = -1;
    for (int i = 0; i < plan->buffers.count; i++) {
        tn_buffer *buffer = &plan->buffers.items[i];
        life *l = &p->lives[i];
        if (l->first < 0 && buffer->kind != TN_BUFFER_OUTPUT)
            buffer->kind = TN_BUFFER_UNUSED;
        if (buffer->kind != TN_BUFFER_TEMPORARY)
            continue;
        l->next_born = born[l->first];
        l->next_dead = dead[l->last];
        born[l->first] = dead[l->last] = i;
    }
    for (int id = 0; id < step_count; id++) {
        for (int i = born[id]; i >= 0; i = p->lives[i].next_born)
            plan->buffers.items[i].index = take_slot(p, &plan->buffers.items[i], &p->lives[i]);
        for (int i = dead[id]; i >= 0; i = p->lives[i].next_dead)
            free_slot(p, plan->buffers.items[i].index);
    }
    plan->slot_count = p->slots.count;
}

void tn_plan_memory(tn_plan *plan)
{
    planner p = {plan, .lives = TN_NEW(plan->arena, life, plan->buffers.count)};
    for (int i = 0; i < plan->buffers.count; i++)
        p.lives[i].first = p.lives[i].last = -1;
    for (int id = 0; id < plan->all_steps.count; id++) {
        p.step = plan->all_steps.items[id];
        tn_visit_buffers(p.step, note_use, &p);
    }
    extend_over_loops(&p);
    assign_slots(&p);
}
