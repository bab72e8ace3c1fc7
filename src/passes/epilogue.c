/* Epilogues. A kernel that is the only reader of a heavy step's result, and reads it element for element,
 * can be run on each tile while that is still in cache, and the result is then never stored. The heavy
 * step moves down to the kernel's place, where the kernel's other operands are ready. */
#include "passes/fusion.h"

typedef struct buffer_use {
    int read_count;
    const tn_steps *block; /* where its heavy writer is, if it has one */
    int position;
} buffer_use;

static void count_read(void *closure, int buffer, bool written)
{
    ((buffer_use *)closure)[buffer].read_count += !written;
}

static void find_uses(const tn_steps *steps, buffer_use *uses)
{
    for (int i = 0; i < steps->count; i++) {
        const tn_step *step = steps->items[i];
        tn_visit_buffers(step, count_read, uses);
        if (step->kind == TN_STEP_HEAVY && step->node->primitive != TN_ATTENTION_GRADIENT &&
            !tn_is_routine(step->node)) {
            uses[step->result].block = steps;
            uses[step->result].position = i;
        }
        find_uses(&step->blocks[0], uses);
        find_uses(&step->blocks[1], uses);
    }
}

bool tn_covers_buffer(const tn_fusion *f, const tn_kernel *kernel, const tn_instruction *instruction)
{
    const tn_access *access = &kernel->accesses[instruction->access];
    tn_loops loops = {kernel->loop_count};
    memcpy(loops.extents, kernel->extents, sizeof loops.extents);
    tn_index dense = tn_counting_index(f->sizes, &loops, ~0u);
    return tn_same_position(loops.count, &access->position, &dense.position) &&
           tn_size_product(f->sizes, loops.extents, loops.count) ==
               f->plan->buffers.items[access->buffer].count;
}

/* The load of the latest heavy result that this kernel could finish, or -1. */
static int find_result_load(const tn_fusion *f, const tn_steps *steps, const tn_kernel *kernel,
                            const buffer_use *uses)
{
    int found = -1, latest = -1;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        if (in->kind == TN_DO_STORE && !tn_covers_buffer(f, kernel, in))
            return -1;
        if (in->kind != TN_DO_LOAD || in->operand_count)
            continue;
        const tn_buffer *buffer = &f->plan->buffers.items[kernel->accesses[in->access].buffer];
        const buffer_use *use = &uses[kernel->accesses[in->access].buffer];
        if (buffer->kind != TN_BUFFER_TEMPORARY || use->block != steps || use->read_count != 1 ||
            use->position < latest || !tn_covers_buffer(f, kernel, in) ||
            (tn_is_half(in->dtype) && f->nodes[buffer->value->id].exact))
            continue;
        found = i;
        latest = use->position;
    }
    return found;
}

/* The kernel with one load replaced by the heavy step's result. */
static tn_kernel *as_epilogue(tn_arena *arena, const tn_kernel *kernel, int load)
{
    tn_kernel *epilogue = TN_COPY(arena, kernel, 1);
    epilogue->instructions = TN_COPY(arena, kernel->instructions, kernel->instruction_count);
    epilogue->accesses = TN_NEW(arena, tn_access, kernel->access_count);
    epilogue->access_count = 0;
    epilogue->instructions[load].kind = TN_DO_RESULT;
    for (int i = 0; i < epilogue->instruction_count; i++) {
        tn_instruction *in = &epilogue->instructions[i];
        if (in->kind == TN_DO_LOAD || in->kind == TN_DO_STORE) {
            epilogue->accesses[epilogue->access_count] = kernel->accesses[in->access];
            in->access = epilogue->access_count++;
        }
    }
    return epilogue;
}

void tn_close_gaps(tn_steps *steps)
{
    int kept = 0;
    for (int i = 0; i < steps->count; i++) {
        if (steps->items[i])
            steps->items[kept++] = steps->items[i];
    }
    steps->count = kept;
}

static void attach_in_block(tn_fusion *f, tn_steps *steps, const buffer_use *uses)
{
    for (int i = 0; i < steps->count; i++) {
        tn_step *step = steps->items[i];
        attach_in_block(f, &step->blocks[0], uses);
        attach_in_block(f, &step->blocks[1], uses);
        /* A loop's own kernels overwrite the values that it carries, which the heavy step may read. */
        if (step->kind != TN_STEP_KERNEL || step->kernel->reduced_count || step->node->primitive == TN_LOOP)
            continue;
        int load = find_result_load(f, steps, step->kernel, uses);
        if (load < 0)
            continue;
        int buffer = step->kernel->accesses[step->kernel->instructions[load].access].buffer;
        tn_step **heavy = &steps->items[uses[buffer].position];
        tn_kernel *epilogue = as_epilogue(f->arena, step->kernel, load);
        if (!f->target->finishes(f->plan, *heavy, epilogue))
            continue;
        (*heavy)->kernel = epilogue;
        (*heavy)->result = -1;
        steps->items[i] = *heavy;
        *heavy = NULL;
    }
    tn_close_gaps(steps);
}

void tn_attach_epilogues(tn_fusion *f)
{
    buffer_use *uses = TN_NEW(f->arena, buffer_use, f->plan->buffers.count);
    find_uses(&f->plan->body, uses);
    attach_in_block(f, &f->plan->body, uses);
}
