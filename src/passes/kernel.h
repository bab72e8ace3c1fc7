/* The loop kernel: the one description of fused work, which every device runs in its own way.
 *
 * A kernel visits every point of a nest of loops, and evaluates a list of scalar instructions there. Its
 * last loops may be reduced ones. A point of the other, parallel, loops is then a *row*; an instruction
 * is computed once per row, or once per element of the row. A reduction turns the second kind into the
 * first, and later instructions of both kinds may use its result. Softmax is one kernel:
 *
 *     x = load;  m = reduce max(x);  e = exp(x - m);  s = reduce add(e);  store e / s
 *
 * A float16 or bfloat16 value is held in float32, and is rounded only by a cast to its type and by a
 * store. Every other value is exactly of its type, so narrow integers wrap at each instruction. */
#ifndef TN_PASSES_KERNEL_H
#define TN_PASSES_KERNEL_H

#include "ir/graph.h"

#define TN_MAX_LOOPS TN_MAX_RANK

/* Bounds that fusion keeps to, so that devices can use fixed arrays and fit their launch parameters. */
#define TN_MAX_INSTRUCTIONS 192
#define TN_MAX_ACCESSES 24

/* At a point of the loops, the position is offset + Σ strides[loop] · coordinate[loop]. Sizes that are
 * always zero are the very `zero` of the plan's sizes, and constant ones say so in `is_constant`. */
typedef struct tn_position {
    tn_size offset;
    tn_size strides[TN_MAX_LOOPS];
} tn_position;

/* Elements of one of the plan's buffers. */
typedef struct tn_access {
    int buffer;
    tn_position position; /* in elements; strides may be zero or negative */
} tn_access;

typedef enum tn_instruction_kind {
    TN_DO_CONSTANT, /* `constant` */
    TN_DO_POSITION, /* `position` itself, as int64: a coordinate, or with no strides, a size */
    TN_DO_LOAD,     /* from `access`, displaced by the int64 operand if there is one */
    TN_DO_RESULT,   /* in an epilogue, the heavy step's result at this point */
    TN_DO_FUNCTION, /* `function` of the operands: see ir/elementwise.h */
    TN_DO_INDEX,    /* the int64 operand, checked by `check`. One that is out of range gives 0, so that the
                       kernel can go on safely, and is reported as a fault */
    TN_DO_REDUCE,   /* `function` (add, mul, min or max) of the operand, over the row */
    TN_DO_STORE     /* the operand, to `access`. Gives no value */
} tn_instruction_kind;

typedef struct tn_index_check {
    tn_size limit; /* at least 1 whenever the kernel has a point */
    bool wraps;    /* -limit to -1 count from the end */
    int site;      /* identifies the check in a fault */
} tn_index_check;

typedef struct tn_instruction {
    tn_instruction_kind kind;
    tn_dtype dtype; /* of the value, and of the buffer that is loaded or stored */
    tn_function function;
    int operand_count;
    int operands[3]; /* earlier instructions */
    union {
        tn_scalar constant;
        const tn_position *position;
        int access;
        tn_index_check check;
    };
    uint32_t loops; /* a bit for each loop along which the value can change */
    int phase;      /* the longest chain of reductions that it waits for, counting itself */
} tn_instruction;

/* Its stores come last. A buffer that it stores to overlaps none that it loads from, but that an element may
 * be replaced by a value that was computed from it, at the same point (see in_place.c). */
typedef struct tn_kernel {
    int loop_count;    /* may be 0: the kernel then has one point */
    int reduced_count; /* how many of the last loops are reduced. May be 0 only if nothing is reduced */
    tn_size extents[TN_MAX_LOOPS]; /* outermost first; any may be 0 in a run */
    int instruction_count, access_count;
    tn_instruction *instructions;
    tn_access *accesses;
    int origin_count; /* of the nodes that it computes, each once; those that only move data are left out */
    const tn_origin **origins;
} tn_kernel;

static inline uint32_t tn_reduced_loops(const tn_kernel *kernel)
{
    return ((1u << kernel->reduced_count) - 1) << (kernel->loop_count - kernel->reduced_count);
}

void tn_print_position(tn_text *text, tn_sizes *sizes, int count, const tn_position *position);
void tn_print_kernel(tn_text *text, tn_sizes *sizes, const tn_kernel *kernel, int indent);

#endif
