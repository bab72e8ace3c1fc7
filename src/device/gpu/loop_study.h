/* What can be known of a loop kernel before any run: which pass over a row computes each instruction, and
 * how neighbouring points can be taken together.
 *
 * A *pack* is `lanes` neighbouring points of the innermost loop, which one thread loads, computes and stores
 * at once. A *pass* visits every element of a row; there is at most one for each phase. */
#ifndef TN_DEVICE_GPU_LOOP_STUDY_H
#define TN_DEVICE_GPU_LOOP_STUDY_H

#include "passes/kernel.h"

typedef struct tn_gpu_role {
    int phase;        /* as in the kernel, except that a pair is in one phase */
    bool per_element; /* with nothing reduced, every instruction is */
    bool *in_pass;    /* by phase: computed for each element, or for a reduction, added to */
    int pass_count;

    /* m = max(x) and s = sum(exp(x - m)) are a pair, found in one pass. Each names the other, or -1. */
    int partner;

    bool is_packed;    /* a load or store of whole packs */
    bool is_early;     /* a packed load that is issued for all of a thread's packs before any is used */
    bool is_quick_exp; /* exp(x - max(x)) that leads only to stores of 16-bit floats */
} tn_gpu_role;

typedef struct tn_gpu_study {
    const tn_kernel *kernel;
    tn_gpu_role *roles; /* by instruction */
    int phase_count;
    bool *has_pass; /* by phase */

    int lanes;        /* 1 if strides or costs rule packs out */
    int thread_packs; /* of a row, that a thread has in registers at once */
    int reread_bytes; /* for each element, that more than one pass loads */
    bool can_reside;  /* something is read again, and `thread_packs` of it fit the registers */

    /* Packs start where the address of the instruction `lead` is a multiple of their size. Unless
     * `is_peeled`, every line of the innermost loop starts and ends at such a place. The accesses with a bit
     * in `out_of_step` may be aligned differently. All this holds for any sizes, if buffers are aligned. */
    int lead;
    bool is_peeled;
    uint32_t out_of_step;
} tn_gpu_study;

const tn_gpu_study *tn_gpu_study_loops(tn_arena *arena, const tn_kernel *kernel);

#endif
