/* Loop kernels on the CPU: the ways in which each may be swept, and choosing one for a run. */
#include "base/integer.h"
#include "device/cpu/cpu.h"

/* Below this many elements, a block costs more to interpret than to compute. */
#define SHORT_BLOCK 48

/* Shorter rows leave most of a chain's lanes empty. */
#define SHORTEST_CHAINED_ROW 8

/* The longest row whose values stay near at hand while every stage uses them. */
#define LONGEST_WHOLE_ROW 8192

struct tn_cpu_kernel {
    const tn_kernel *kernel;
    const tn_chain *chain; /* or NULL */
    const tn_script *along_rows;
    const tn_script *whole_rows, *across_rows; /* with reductions */
    const tn_script *flat;                     /* without: all the loops as one row */
};

/* The parallel loop along which the most loads of a row's elements are adjacent. Later loops win ties. */
static int find_adjacent_loop(const tn_kernel *kernel)
{
    int best = kernel->loop_count - kernel->reduced_count - 1, counts[TN_MAX_LOOPS] = {0};
    for (int loop = best; loop >= 0; loop--) {
        for (int i = 0; i < kernel->instruction_count; i++) {
            const tn_instruction *in = &kernel->instructions[i];
            if (in->kind == TN_DO_INDEX) /* the first bad index is the first in the kernel's own order */
                return best;
            if (in->kind == TN_DO_LOAD && (in->loops & tn_reduced_loops(kernel))) {
                tn_size stride = kernel->accesses[in->access].position.strides[loop];
                counts[loop] += stride->is_constant && stride->example == 1;
            }
        }
        best = counts[loop] > counts[best] ? loop : best;
    }
    return best;
}

static void swap_sizes(tn_size *sizes, int first, int second)
{
    tn_size size = sizes[first];
    sizes[first] = sizes[second];
    sizes[second] = size;
}

/* A sweep across rows goes along the last parallel loop, so that had better be the adjacent one. */
static const tn_kernel *with_adjacent_rows(tn_arena *arena, const tn_kernel *given)
{
    int from = find_adjacent_loop(given), to = given->loop_count - given->reduced_count - 1;
    if (from == to)
        return given;
    tn_kernel *kernel = TN_COPY(arena, given, 1);
    kernel->accesses = TN_COPY(arena, given->accesses, given->access_count);
    kernel->instructions = TN_COPY(arena, given->instructions, given->instruction_count);
    swap_sizes(kernel->extents, from, to);
    for (int i = 0; i < kernel->access_count; i++)
        swap_sizes(kernel->accesses[i].position.strides, from, to);
    for (tn_instruction *in = kernel->instructions; in < kernel->instructions + kernel->instruction_count;
         in++) {
        if ((in->loops >> from ^ in->loops >> to) & 1)
            in->loops ^= TN_AXIS(from) | TN_AXIS(to);
        if (in->kind == TN_DO_POSITION) {
            tn_position *position = TN_COPY(arena, in->position, 1);
            swap_sizes(position->strides, from, to);
            in->position = position;
        }
    }
    return kernel;
}

tn_cpu_kernel *tn_cpu_prepare_kernel(const tn_cpu *cpu, tn_arena *arena, const tn_kernel *kernel)
{
    tn_cpu_kernel *prepared = TN_NEW(arena, tn_cpu_kernel, 1);
    int row_loops = kernel->reduced_count ? kernel->reduced_count : kernel->loop_count > 0;
    prepared->kernel = kernel;
    prepared->chain = tn_write_chain(arena, cpu->blocks, kernel);
    prepared->along_rows = tn_write_script(arena, cpu->blocks, kernel, TN_SWEEP_ALONG_ROWS, row_loops);
    if (kernel->reduced_count)
        prepared->whole_rows = tn_write_script(arena, cpu->blocks, kernel, TN_SWEEP_WHOLE_ROWS, row_loops);
    if (kernel->loop_count > row_loops && kernel->reduced_count)
        prepared->across_rows = tn_write_script(arena, cpu->blocks, with_adjacent_rows(arena, kernel),
                                                TN_SWEEP_ACROSS_ROWS, row_loops);
    else if (kernel->loop_count > row_loops)
        prepared->flat = tn_write_script(arena, cpu->blocks, kernel, TN_SWEEP_ALONG_ROWS, kernel->loop_count);
    return prepared;
}

/* How many of the accesses that sweep whole rows jump about along `loop`. */
static int count_strided(const tn_kernel *kernel, tn_bindings *bindings, int loop)
{
    int count = 0;
    for (int i = 0; i < kernel->instruction_count; i++) {
        const tn_instruction *in = &kernel->instructions[i];
        if ((in->kind == TN_DO_LOAD || in->kind == TN_DO_STORE) && (in->loops & tn_reduced_loops(kernel))) {
            int64_t stride = tn_size_value(bindings, kernel->accesses[in->access].position.strides[loop]);
            count += stride != 0 && stride != 1;
        }
    }
    return count;
}

static const tn_script *choose_script(const tn_cpu_kernel *prepared, tn_bindings *bindings)
{
    const tn_kernel *kernel = prepared->kernel;
    int last = kernel->loop_count - 1, last_parallel = last - kernel->reduced_count;
    if (!kernel->reduced_count)
        return prepared->flat && tn_size_value(bindings, kernel->extents[last]) < SHORT_BLOCK
                   ? prepared->flat
                   : prepared->along_rows;
    int64_t rows = 1, columns = 1;
    for (int loop = 0; loop <= last; loop++) {
        int64_t *product = loop <= last_parallel ? &rows : &columns;
        *product = tn_saturating_multiply(*product, tn_size_value(bindings, kernel->extents[loop]));
    }
    if (prepared->across_rows) {
        const tn_kernel *turned = prepared->across_rows->kernel;
        bool rows_are_adjacent =
            tn_size_value(bindings, turned->extents[last_parallel]) >= SHORT_BLOCK / 4 &&
            count_strided(turned, bindings, last_parallel) < count_strided(kernel, bindings, last);
        if (rows_are_adjacent || (columns < SHORT_BLOCK / 2 && rows > columns))
            return prepared->across_rows;
    }
    return columns <= LONGEST_WHOLE_ROW ? prepared->whole_rows : prepared->along_rows;
}

bool tn_cpu_bind_kernel(tn_cpu_stream *stream, const tn_cpu_kernel *kernel, const tn_frame *frame,
                        tn_scratch *scratch, tn_bound_script *out_bound)
{
    return tn_bind_script(out_bound, choose_script(kernel, frame->bindings), stream->cpu->blocks, frame,
                          &stream->team, scratch);
}

bool tn_cpu_bind_chain(const tn_cpu *cpu, const tn_cpu_kernel *kernel, const tn_frame *frame,
                       tn_bound_chain *out_bound)
{
    return kernel->chain && tn_bind_chain(out_bound, kernel->chain, cpu->blocks, frame) &&
           out_bound->extents[out_bound->loop_count - 1] >= SHORTEST_CHAINED_ROW;
}
