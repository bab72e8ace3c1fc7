/* Writing a result over an operand, as an optimizer does with its weights and a loop with its sums.
 *
 * That is safe if one step writes the result and none after it reads the operand; and if that step reads each
 * element of the operand only at the point that overwrites it, and has no use for it afterwards. */
#include "passes/fusion.h"

typedef struct search {
    int source, target;
    int reads, writes, target_reads;
} search;

static void count_use(void *closure, int buffer, bool written)
{
    search *s = closure;
    s->reads += buffer == s->source && !written;
    s->writes += buffer == s->target && written;
    s->target_reads += buffer == s->target && !written;
}

static search uses_in(const tn_step *step, int source, int target)
{
    search s = {source, target};
    tn_visit_nested_buffers(step, count_use, &s);
    return s;
}

static const tn_instruction *find_store(const tn_kernel *kernel, int buffer)
{
    for (int i = 0; kernel && i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        if (in->kind == TN_DO_STORE && kernel->accesses[in->access].buffer == buffer)
            return in;
    }
    return NULL;
}

/* How many of the kernel's loads of `source` are harmless; or -1 if a later store needs their old values.
 */
static int count_harmless_loads(const tn_kernel *kernel, const tn_instruction *store, int source)
{
    bool needs_old[TN_MAX_INSTRUCTIONS] = {false};
    const tn_position *place = &kernel->accesses[store->access].position;
    int count = 0;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        const tn_access *access = in->kind == TN_DO_LOAD ? &kernel->accesses[in->access] : NULL;
        if (access && access->buffer == source) {
            needs_old[i] = true;
            count += !in->operand_count && in->dtype == store->dtype &&
                     tn_same_position(kernel->loop_count, &access->position, place);
        }
        for (int k = 0; k < in->operand_count; k++)
            needs_old[i] |= needs_old[in->operands[k]] && in->operands[k] != store->operands[0];
        if (in->kind == TN_DO_STORE && in > store && needs_old[i])
            return -1;
    }
    return count;
}

/* The one step of the first `count` that writes `target`, if it may write it over `source`; or NULL. */
static const tn_step *find_overwriter(const tn_steps *steps, int count, int source, int target)
{
    const tn_step *writer = NULL;
    for (int i = 0; i < count; i++) {
        const tn_step *step = steps->items[i];
        search found = uses_in(step, source, target);
        if (writer && (found.reads || found.writes))
            return NULL;
        if (!found.writes)
            continue;
        const tn_instruction *store = find_store(step->kernel, target);
        if (found.writes > 1 ||
            (found.reads && (!store || step->kernel->reduced_count ||
                             count_harmless_loads(step->kernel, store, source) != found.reads)))
            return NULL;
        writer = step;
    }
    return writer;
}

bool tn_may_overwrite(const tn_plan *plan, int source, int target)
{
    const tn_step *writer = find_overwriter(&plan->body, plan->body.count, source, target);
    return writer && writer->kind != TN_STEP_LOOP && writer->kind != TN_STEP_IF;
}

/* ---- Loops ---- */

/* A body ends in steps that each move a next value over a carried one. This does away with one, if it can. */
static void drop_move(tn_steps *body, int position)
{
    const tn_kernel *move = body->items[position]->kernel;
    int carried = move->accesses[0].buffer, next = move->accesses[1].buffer;
    const tn_step *writer = find_overwriter(body, position, carried, next);
    const tn_instruction *store = writer ? find_store(writer->kernel, next) : NULL;
    for (int i = 0; store && i < position; i++)
        store = uses_in(body->items[i], carried, next).target_reads ? NULL : store;
    if (!store)
        return;
    writer->kernel->accesses[store->access].buffer = carried;
    memmove(&body->items[position], &body->items[position + 1],
            (size_t)(--body->count - position) * sizeof(tn_step *));
}

void tn_carry_in_place(const tn_steps *steps)
{
    for (int i = 0; i < steps->count; i++) {
        tn_step *step = steps->items[i];
        tn_steps *body = &step->blocks[0];
        tn_carry_in_place(body);
        tn_carry_in_place(&step->blocks[1]);
        int move_count = step->kind == TN_STEP_LOOP && !tn_rebinds(step->node) ? step->node->input_count : 0;
        for (int left = move_count; left > 0; left--)
            drop_move(body, body->count - left);
    }
}
