/* Kernels and plans as text for people. */
#include "passes/plan.h"

/* ---- Kernels ---- */

void tn_print_position(tn_text *text, tn_sizes *sizes, int count, const tn_position *position)
{
    bool started = position->offset != sizes->zero;
    if (started)
        tn_size_print(text, sizes, position->offset);
    for (int loop = 0; loop < count; loop++) {
        tn_size stride = position->strides[loop];
        if (stride == sizes->zero)
            continue;
        tn_print(text, "%si%d%s%s", started ? " + " : "", loop, stride == sizes->one ? "" : "*",
                 stride->term_count > 1 ? "(" : "");
        if (stride != sizes->one)
            tn_size_print(text, sizes, stride);
        tn_print(text, "%s", stride->term_count > 1 ? ")" : "");
        started = true;
    }
    tn_print(text, "%s", started ? "" : "0");
}

static void print_instruction(tn_text *text, tn_sizes *sizes, const tn_kernel *kernel,
                              const tn_instruction *in)
{
    switch (in->kind) {
    case TN_DO_CONSTANT: tn_print_scalar(text, in->dtype, in->constant); break;
    case TN_DO_POSITION: tn_print_position(text, sizes, kernel->loop_count, in->position); break;
    case TN_DO_RESULT: tn_print(text, "result"); break;
    case TN_DO_FUNCTION: tn_print(text, "%s", tn_functions[in->function].name); break;
    case TN_DO_REDUCE: tn_print(text, "reduce by %s", tn_functions[in->function].name); break;
    case TN_DO_INDEX:
        tn_print(text, "index below ");
        tn_size_print(text, sizes, in->check.limit);
        break;
    case TN_DO_LOAD:
    case TN_DO_STORE:
        tn_print(text, "b%d[", kernel->accesses[in->access].buffer);
        tn_print_position(text, sizes, kernel->loop_count, &kernel->accesses[in->access].position);
        tn_print(text, "]%s", in->kind == TN_DO_STORE ? " =" : in->operand_count ? " displaced by" : "");
        break;
    }
    for (int k = 0; k < in->operand_count; k++)
        tn_print(text, " v%d", in->operands[k]);
}

void tn_print_kernel(tn_text *text, tn_sizes *sizes, const tn_kernel *kernel, int indent)
{
    int parallel_count = kernel->loop_count - kernel->reduced_count;
    tn_print(text, "%*sfor ", indent, "");
    tn_print_shape(text, sizes, parallel_count, kernel->extents);
    if (kernel->reduced_count) {
        tn_print(text, " and along each row ");
        tn_print_shape(text, sizes, kernel->reduced_count, kernel->extents + parallel_count);
    }
    tn_print(text, "\n");
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        tn_print(text, "%*s", indent + 4, "");
        if (in->kind != TN_DO_STORE)
            tn_print(text, "v%d: %s = ", i, tenon_dtype_name(in->dtype));
        print_instruction(text, sizes, kernel, in);
        tn_print(text, "\n");
    }
}

/* ---- Steps and plans ---- */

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
