/* What the parts of the CPU device share. Its steps run as they are launched. */
#ifndef TN_DEVICE_CPU_CPU_H
#define TN_DEVICE_CPU_CPU_H

#include "device/cpu/chain.h"
#include "device/cpu/heavy.h"
#include "device/cpu/interpreter.h"

typedef struct tn_cpu {
    tn_device device;
    const tn_block_routines *blocks;
    const tn_heavy_routines *heavy;
    const tn_dot_routines *dots;
    tn_thread_pool *pool;
} tn_cpu;

typedef struct tn_cpu_stream {
    const tn_cpu *cpu;
    tn_team team;
    tn_scratch kernel_scratch, bias_scratch; /* a heavy step may run an epilogue and a bias at once */
    tn_scratch weight_scratch[3];            /* for a block matmul's weights, if they are not constant */
    tn_fault fault;
} tn_cpu_stream;

/* ---- sweeps.c and loops.c. Functions that return false have run out of memory. ---- */

/* A script for each way in which a kernel may be swept; the sizes of a run choose one. */
typedef struct tn_cpu_kernel tn_cpu_kernel;

tn_cpu_kernel *tn_cpu_prepare_kernel(const tn_cpu *cpu, tn_arena *arena, const tn_kernel *kernel);
bool tn_cpu_bind_kernel(tn_cpu_stream *stream, const tn_cpu_kernel *kernel, const tn_frame *frame,
                        tn_scratch *scratch, tn_bound_script *out_bound);
/* False if the kernel has no chain, or this run has no use for it. */
bool tn_cpu_bind_chain(const tn_cpu *cpu, const tn_cpu_kernel *kernel, const tn_frame *frame,
                       tn_bound_chain *out_bound);

bool tn_cpu_run_kernel(tn_cpu_stream *stream, const tn_cpu_kernel *kernel, const tn_frame *frame);

/* ---- heavy_steps.c ---- */

/* Operands of attention's gradient. The routine has no use for the first. */
enum { TN_ATTENTION_RESULT = 3, TN_ATTENTION_RESULT_GRADIENT };

typedef struct tn_cpu_heavy_step tn_cpu_heavy_step;

/* The first element of an operand that may be empty. NULL for a weight that is only kept packed. */
const void *tn_cpu_locate_operand(const tn_frame *frame, const tn_operand *operand);

tn_cpu_heavy_step *tn_cpu_prepare_heavy(const tn_cpu *cpu, const tn_plan *plan, const tn_step *step,
                                        tn_weights *weights);
bool tn_cpu_run_heavy(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame);

/* ---- products.c ---- */

typedef struct tn_cpu_product tn_cpu_product;

tn_cpu_product *tn_cpu_prepare_product(const tn_cpu *cpu, const tn_plan *plan, const tn_step *step,
                                       tn_weights *weights);
bool tn_cpu_run_product(tn_cpu_stream *stream, const tn_step *step, const tn_cpu_product *prepared,
                        const tn_frame *frame, tn_sink result);

/* ---- scatter.c, scan.c and sort.c ---- */

/* The first element of a dense operand, which may lie at any byte address. */
static inline const char *tn_cpu_locate(const tn_frame *frame, const tn_operand *operand)
{
    return (const char *)frame->buffers[operand->access.buffer] +
           tn_size_value(frame->bindings, operand->access.position.offset) *
               (int64_t)tenon_dtype_size(operand->dtype);
}

void tn_cpu_scatter(const tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame);
void tn_cpu_scan(const tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame);
bool tn_cpu_sort(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame);

#endif
