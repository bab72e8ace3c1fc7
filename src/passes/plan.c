/* Questions about plans: which buffers a step touches, and how. */
#include "passes/plan.h"

static void visit_kernel(const tn_kernel *kernel, void (*visit)(void *, int, bool), void *closure)
{
    for (int i = 0; kernel && i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        if (in->kind == TN_DO_LOAD || in->kind == TN_DO_STORE)
            visit(closure, kernel->accesses[in->access].buffer, in->kind == TN_DO_STORE);
    }
}

void tn_visit_buffers(const tn_step *step, void (*visit)(void *closure, int buffer, bool written),
                      void *closure)
{
    for (int i = 0; step->prologue && i < step->prologue->instruction_count; i++) {
        const tn_instruction *in = &step->prologue->instructions[i];
        if (in->kind == TN_DO_LOAD)
            visit(closure, step->prologue->accesses[in->access].buffer, false);
    }
    for (int i = step->prologue ? 1 : 0; i < step->operand_count; i++)
        visit(closure, step->operands[i].access.buffer, false);
    visit_kernel(step->bias, visit, closure);
    visit_kernel(step->kernel, visit, closure);
    if (step->result >= 0 && step->node->primitive == TN_SCATTER)
        visit(closure, step->result, false);
    if (step->result >= 0)
        visit(closure, step->result, true);
}

void tn_visit_nested_buffers(const tn_step *step, void (*visit)(void *closure, int buffer, bool written),
                             void *closure)
{
    tn_visit_buffers(step, visit, closure);
    for (int block = 0; block < 2; block++) {
        for (int i = 0; i < step->blocks[block].count; i++)
            tn_visit_nested_buffers(step->blocks[block].items[i], visit, closure);
    }
}

typedef struct conflict {
    const tn_kernel *kernel;
    bool found;
} conflict;

static void note_conflict(void *closure, int buffer, bool written)
{
    conflict *search = closure;
    for (int i = 0; i < search->kernel->instruction_count; i++) {
        const tn_instruction *in = &search->kernel->instructions[i];
        if (in->kind == TN_DO_STORE || (in->kind == TN_DO_LOAD && written))
            search->found |= search->kernel->accesses[in->access].buffer == buffer;
    }
}

bool tn_can_change_places(const tn_step *step, const tn_kernel *kernel)
{
    conflict search = {kernel, step->kind != TN_STEP_KERNEL && step->kind != TN_STEP_HEAVY};
    tn_visit_buffers(step, note_conflict, &search);
    return !search.found;
}

bool tn_operand_is_dense(tn_sizes *sizes, const tn_operand *operand)
{
    tn_size stride = sizes->one;
    for (int axis = operand->rank - 1; axis >= 0; axis--) {
        if (operand->dims[axis] != sizes->one && operand->access.position.strides[axis] != stride)
            return false;
        stride = tn_size_multiply(sizes, stride, operand->dims[axis]);
    }
    return true;
}
