/* Bringing a kernel into its final form, and printing it. */
#include "base/integer.h"
#include "passes/fusion.h"

static tn_position *position_of(const tn_kernel *kernel, const tn_instruction *instruction)
{
    if (instruction->kind == TN_DO_LOAD || instruction->kind == TN_DO_STORE)
        return &kernel->accesses[instruction->access].position;
    return instruction->kind == TN_DO_POSITION ? (tn_position *)instruction->position : NULL;
}

static bool can_join(tn_sizes *sizes, const tn_kernel *kernel, int outer, int inner, tn_size inner_extent)
{
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_position *position = position_of(kernel, &kernel->instructions[i]);
        if (position &&
            position->strides[outer] != tn_size_multiply(sizes, position->strides[inner], inner_extent))
            return false;
    }
    return true;
}

/* Appends the parallel loops, or the reduced ones. `sources` gets the old loop whose strides each keeps. */
static void append_loops(tn_sizes *sizes, const tn_loops *loops, bool reduced, tn_kernel *kernel,
                         int *sources)
{
    int first = kernel->loop_count;
    for (int loop = 0; loop < loops->count; loop++) {
        if ((loops->reduced >> loop & 1) != reduced)
            continue;
        tn_size extent = loops->extents[loop];
        int last = kernel->loop_count - 1;
        if (last >= first && can_join(sizes, kernel, sources[last], loop, extent))
            extent = tn_size_multiply(sizes, extent, kernel->extents[last]);
        else
            last = kernel->loop_count++;
        kernel->extents[last] = extent;
        sources[last] = loop;
    }
    kernel->reduced_count = kernel->loop_count - first;
}

void tn_finish_kernel(tn_sizes *sizes, const tn_loops *loops, tn_kernel *kernel)
{
    int sources[TN_MAX_LOOPS] = {0};
    append_loops(sizes, loops, false, kernel, sources);
    append_loops(sizes, loops, true, kernel, sources);
    for (int i = 0; i < kernel->instruction_count; i++) {
        tn_instruction *in = &kernel->instructions[i];
        tn_position *position = position_of(kernel, in);
        if (position) {
            tn_position old = *position;
            for (int loop = 0; loop < TN_MAX_LOOPS; loop++) {
                position->strides[loop] =
                    loop < kernel->loop_count ? old.strides[sources[loop]] : sizes->zero;
                in->loops |= (uint32_t)(position->strides[loop] != sizes->zero) << loop;
            }
        }
        for (int k = 0; k < in->operand_count; k++) {
            in->loops |= kernel->instructions[in->operands[k]].loops;
            in->phase = (int)tn_max(in->phase, kernel->instructions[in->operands[k]].phase);
        }
        if (in->kind == TN_DO_REDUCE) {
            in->loops = (1u << (kernel->loop_count - kernel->reduced_count)) - 1;
            in->phase++;
        }
    }
}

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
        tn_print_position(text, sizes, kernel->loop_count, position_of(kernel, in));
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
