/* Bringing a kernel into its final form. */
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
