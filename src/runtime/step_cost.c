/* The least work that a step must do: each element that it needs is read once, however often its kernel
 * comes back to it, and each that it gives is written once. */
#include <math.h>

#include "runtime/profile.h"

/* A kernel, a bias or a prologue, and three operands; a host step with more counts each on its own. */
#define MOST_BUFFERS (2 * TN_MAX_ACCESSES + 4)

typedef struct traffic {
    const tn_plan *plan;
    tn_bindings *bindings;
    double bytes;
    int buffer_count;
    struct {
        int buffer;
        bool written;
        double elements_left;
    } buffers[MOST_BUFFERS];
} traffic;

/* The product of those sizes whose bits are set; but 0 if any size is. */
static double product(tn_bindings *bindings, const tn_size *sizes, int count, uint32_t chosen)
{
    double total = 1;
    for (int i = 0; i < count; i++) {
        double size = (double)tn_size_value(bindings, sizes[i]);
        total *= chosen >> i & 1 || size == 0 ? size : 1;
    }
    return total;
}

/* Accesses of one buffer are taken to reach different elements, until they have reached them all. */
static void count_elements(traffic *t, int buffer, bool written, double elements)
{
    const tn_buffer *storage = &t->plan->buffers.items[buffer];
    int i = 0;
    while (i < t->buffer_count && (t->buffers[i].buffer != buffer || t->buffers[i].written != written))
        i++;
    if (i == t->buffer_count) {
        i = i < MOST_BUFFERS ? t->buffer_count++ : i - 1;
        t->buffers[i].buffer = buffer;
        t->buffers[i].written = written;
        t->buffers[i].elements_left = (double)tn_size_value(t->bindings, storage->count);
    }
    elements = fmin(elements, t->buffers[i].elements_left);
    t->buffers[i].elements_left -= elements;
    t->bytes += elements * (double)tenon_dtype_size(storage->value->dtype);
}

static void count_kernel(traffic *t, const tn_kernel *kernel, bool counts_stores)
{
    for (int i = 0; kernel && i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        if (in->kind == TN_DO_LOAD || (in->kind == TN_DO_STORE && counts_stores))
            count_elements(t, kernel->accesses[in->access].buffer, in->kind == TN_DO_STORE,
                           product(t->bindings, kernel->extents, kernel->loop_count, in->loops));
    }
}

double tn_step_bytes(const tn_plan *plan, const tn_step *step, tn_bindings *bindings)
{
    traffic t = {plan, bindings};
    for (int i = step->prologue ? 1 : 0; i < step->operand_count; i++) {
        const tn_operand *operand = &step->operands[i];
        uint32_t moving = 0;
        for (int axis = 0; axis < operand->rank; axis++)
            moving |= (uint32_t)(operand->access.position.strides[axis] != plan->sizes->zero) << axis;
        count_elements(&t, operand->access.buffer, false,
                       product(bindings, operand->dims, operand->rank, moving));
    }
    count_kernel(&t, step->prologue, false);
    count_kernel(&t, step->bias, false);
    count_kernel(&t, step->kernel, true);
    tn_value written = step->node->primitive == TN_SCATTER ? step->node->inputs[1] : step->node;
    if (step->result >= 0)
        count_elements(&t, step->result, true, product(bindings, written->dims, written->rank, ~0u));
    return t.bytes;
}

double tn_step_operations(const tn_step *step, tn_bindings *bindings)
{
    tn_value node = step->node;
    if (step->kind != TN_STEP_HEAVY || !tn_is_heavy(node))
        return 0;
    tn_value first = node->inputs[0], second = node->inputs[1];
    double results = product(bindings, node->dims, node->rank, ~0u);
    if (tn_is_convolution(node))
        return 2 * results * product(bindings, second->dims + 1, second->rank - 1, ~0u);
    if (!tn_is_attention(node))
        return 2 * results * (double)tn_size_value(bindings, first->dims[first->rank - 1]);
    /* Attention's two products, or its gradient's five, over hidden keys too. */
    double depth = (double)tn_size_value(bindings, first->dims[3]),
           width = (double)tn_size_value(bindings, node->inputs[2]->dims[3]);
    return 2 * product(bindings, first->dims, 3, ~0u) * (double)tn_size_value(bindings, second->dims[2]) *
           (node->primitive == TN_ATTENTION ? depth + width : 3 * depth + 2 * width);
}
