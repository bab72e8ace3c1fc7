/* Questions about plans, and plans as text. */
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

static void print_read(void *text, int buffer, bool written)
{
    if (!written)
        tn_print(text, " b%d", buffer);
}

static void print_written(void *text, int buffer, bool written)
{
    if (written)
        tn_print(text, " -> b%d", buffer);
}

/* The functions that a kernel applies, each once, as a reminder of what it is. */
static void print_summary(tn_text *text, const tn_kernel *kernel)
{
    bool seen[2][TN_FUNCTION_COUNT] = {{false}}, gathers = false;
    const char *separator = "(";
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        bool reduces = in->kind == TN_DO_REDUCE;
        bool *mentioned = in->kind == TN_DO_INDEX ? &gathers : &seen[reduces][in->function];
        if ((in->kind != TN_DO_FUNCTION && in->kind != TN_DO_INDEX && !reduces) || *mentioned)
            continue;
        tn_print(text, "%s%s%s", separator, reduces ? "reduce_" : "",
                 in->kind == TN_DO_INDEX ? "gather" : tn_functions[in->function].name);
        *mentioned = true;
        separator = " ";
    }
    tn_print(text, "%s)", *separator == '(' ? "(copy" : "");
}

const char *tn_step_name(const tn_step *step)
{
    return step->kind == TN_STEP_KERNEL   ? "kernel"
           : step->kind == TN_STEP_RESIZE ? "resize"
                                          : tn_primitive_name(step->node);
}

void tn_print_step(tn_text *text, const tn_step *step)
{
    tn_print(text, "%s", tn_step_name(step));
    if (step->kind == TN_STEP_HOST)
        tn_print(text, "(%s)", step->node->attributes.host.name);
    if (step->prologue) {
        tn_print(text, " + prologue");
        print_summary(text, step->prologue);
    }
    if (step->kernel) {
        tn_print(text, "%s", step->kind == TN_STEP_HEAVY ? " + epilogue" : "");
        print_summary(text, step->kernel);
    }
}

static void print_details(tn_text *text, tn_sizes *sizes, const tn_step *step, int indent)
{
    for (int i = 0; i < step->operand_count; i++) {
        const tn_operand *operand = &step->operands[i];
        tn_print(text, "%*soperand %s", indent, "", tenon_dtype_name(operand->dtype));
        tn_print_shape(text, sizes, operand->rank, operand->dims);
        tn_print(text, " = b%d[", operand->access.buffer);
        tn_print_position(text, sizes, operand->rank, &operand->access.position);
        tn_print(text, "]\n");
    }
    if (step->prologue)
        tn_print_kernel(text, sizes, step->prologue, indent);
    if (step->bias)
        tn_print_kernel(text, sizes, step->bias, indent);
    if (step->kernel)
        tn_print_kernel(text, sizes, step->kernel, indent);
}

static void print_steps(tn_text *text, tn_sizes *sizes, const tn_steps *steps, bool details, int indent)
{
    for (int i = 0; i < steps->count; i++) {
        const tn_step *step = steps->items[i];
        tn_print(text, "%*sstep %d: ", indent, "", step->id);
        tn_print_step(text, step);
        tn_visit_buffers(step, print_read, text);
        tn_visit_buffers(step, print_written, text);
        tn_print_origin(text, step->node->origin);
        if (details)
            print_details(text, sizes, step, indent + 4);
        print_steps(text, sizes, &step->blocks[0], details, indent + 4);
        if (step->kind == TN_STEP_IF)
            tn_print(text, "%*selse\n", indent, "");
        print_steps(text, sizes, &step->blocks[1], details, indent + 4);
    }
}

void tn_print_plan(tn_text *text, const tn_plan *plan)
{
    static const char *const kinds[] = {"input", "constant", "output", "slot"};
    for (int i = 0; i < plan->buffers.count; i++) {
        const tn_buffer *buffer = &plan->buffers.items[i];
        if (buffer->kind == TN_BUFFER_UNUSED)
            continue;
        tn_print(text, "b%d: %s", i, tenon_dtype_name(buffer->value->dtype));
        tn_print_shape(text, plan->sizes, buffer->value->rank, buffer->value->dims);
        tn_print(text, buffer->kind == TN_BUFFER_CONSTANT ? " %s\n" : " %s %d\n", kinds[buffer->kind],
                 buffer->index);
    }
    print_steps(text, plan->sizes, &plan->body, false, 0);
}

void tn_print_plan_kernels(tn_text *text, const tn_plan *plan)
{
    print_steps(text, plan->sizes, &plan->body, true, 0);
}
