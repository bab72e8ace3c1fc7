/* Prologues, the mirror of epilogues. A kernel that alone writes a heavy step's first operand, which nothing
 * else reads, can be run by that step, and the operand is then never stored. The kernel moves down to the
 * heavy step's place. It still rounds as its store did, so no result changes. */
#include "passes/fusion.h"

typedef struct buffer_use {
    int read_count, write_count;
    const tn_steps *block; /* where its writer is, if that is a kernel */
    int position;
} buffer_use;

static void count_use(void *closure, int buffer, bool written)
{
    buffer_use *use = &((buffer_use *)closure)[buffer];
    use->read_count += !written;
    use->write_count += written;
}

/* The kernel's store, or NULL if it has several. */
static const tn_instruction *only_store(const tn_kernel *kernel)
{
    const tn_instruction *store = NULL;
    for (int i = 0; i < kernel->instruction_count; i++) {
        if (kernel->instructions[i].kind != TN_DO_STORE)
            continue;
        if (store)
            return NULL;
        store = &kernel->instructions[i];
    }
    return store;
}

static void find_uses(const tn_fusion *f, const tn_steps *steps, buffer_use *uses)
{
    for (int i = 0; i < steps->count; i++) {
        const tn_step *step = steps->items[i];
        const tn_instruction *store = step->kind == TN_STEP_KERNEL ? only_store(step->kernel) : NULL;
        tn_visit_buffers(step, count_use, uses);
        if (store && tn_covers_buffer(f, step->kernel, store)) {
            buffer_use *use = &uses[step->kernel->accesses[store->access].buffer];
            use->block = steps;
            use->position = i;
        }
        find_uses(f, &step->blocks[0], uses);
        find_uses(f, &step->blocks[1], uses);
    }
}

/* Whether the kernel at `from` would do the same at `to`. */
static bool can_move(const tn_steps *steps, int from, int to)
{
    bool can = true;
    for (int i = from + 1; i < to && can; i++)
        can = !steps->items[i] || tn_can_change_places(steps->items[i], steps->items[from]->kernel);
    return can;
}

static bool is_whole_temporary(const tn_fusion *f, const tn_operand *operand)
{
    const tn_buffer *buffer = &f->plan->buffers.items[operand->access.buffer];
    return buffer->kind == TN_BUFFER_TEMPORARY && tn_operand_is_dense(f->sizes, operand) &&
           tn_size_product(f->sizes, operand->dims, operand->rank) == buffer->count;
}

static bool is_product(tn_value node)
{
    return node->primitive == TN_MATMUL || node->primitive == TN_BLOCK_MATMUL;
}

static void attach_in_block(tn_fusion *f, tn_steps *steps, const buffer_use *uses)
{
    for (int i = 0; i < steps->count; i++) {
        tn_step *step = steps->items[i];
        attach_in_block(f, &step->blocks[0], uses);
        attach_in_block(f, &step->blocks[1], uses);
        if (step->kind != TN_STEP_HEAVY || !is_product(step->node) ||
            !is_whole_temporary(f, &step->operands[0]))
            continue;
        const buffer_use *use = &uses[step->operands[0].access.buffer];
        if (use->block != steps || use->read_count != 1 || use->write_count != 1)
            continue;
        tn_step **writer = &steps->items[use->position];
        if (f->target->starts(f->plan, step, (*writer)->kernel) && can_move(steps, use->position, i)) {
            step->prologue = (*writer)->kernel;
            *writer = NULL;
        }
    }
    tn_close_gaps(steps);
}

void tn_attach_prologues(tn_fusion *f)
{
    buffer_use *uses = TN_NEW(f->arena, buffer_use, f->plan->buffers.count);
    find_uses(f, &f->plan->body, uses);
    attach_in_block(f, &f->plan->body, uses);
}
