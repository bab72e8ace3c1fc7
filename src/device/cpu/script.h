/* Scripts: a loop kernel as a list of calls to block routines.
 *
 * Each call works on a *block* of neighbouring points, small enough to stay in the first-level cache, so
 * that the cost of interpreting is spread over hundreds of elements and no compiler is needed. A script has
 * one stage for each phase of the kernel. A stage does the work of the row, and then sweeps the row's
 * elements block by block. */
#ifndef TN_DEVICE_CPU_SCRIPT_H
#define TN_DEVICE_CPU_SCRIPT_H

#include "device/cpu/blocks.h"
#include "passes/kernel.h"

/* What a block is. */
typedef enum tn_sweep {
    TN_SWEEP_WHOLE_ROWS, /* a whole row, so that a value is computed once and serves every stage */
    TN_SWEEP_ALONG_ROWS, /* part of a row. A stage computes again what an earlier one did, but for one costly
                            value, which waits in the result's memory */
    TN_SWEEP_ACROSS_ROWS /* one element of each of many rows, for rows that are short or strided */
} tn_sweep;

typedef enum tn_call_kind {
    TN_CALL_CONSTANT, /* of the instruction */
    TN_CALL_FUNCTION, /* `function` */
    TN_CALL_SCALARS,  /* the instruction's function, one element at a time */
    TN_CALL_SPREAD,   /* one element, repeated for a block */
    TN_CALL_OFFSETS,  /* of `place` */
    TN_CALL_READ,     /* `place`, displaced by the operand, which is one element, if there is one */
    TN_CALL_PICK,     /* the elements of `place` at the operand's offsets */
    TN_CALL_WRITE,    /* the operand, to `place` */
    TN_CALL_CHECK,    /* the operand's indices, against the offset of `place` */
    TN_CALL_RESULT,   /* the heavy step's */
    TN_CALL_SUM_EXP, /* exp(first operand - second, which is its maximum), also added to the third, a total */
    TN_CALL_START,   /* totals, as the identity of the instruction's reduction */
    TN_CALL_REDUCE   /* the first operand into the second, its totals, by `reduction` */
} tn_call_kind;

#define TN_NO_VALUE 0

typedef struct tn_call {
    tn_call_kind kind;
    bool is_block; /* whether it works on a block, or on one element */
    int element_size;
    int out, operands[3]; /* values */
    int slot;             /* where a block `out` is kept */
    int place;            /* for a function or exponentials: where `out` is going to be written, or -1 */
    union {
        tn_block_function *function;
        tn_block_reduction *reduction;
        tn_dtype operand_dtype;
    };
    const tn_instruction *instruction;
} tn_call;

static inline bool tn_computes(const tn_call *call)
{
    return call->kind == TN_CALL_FUNCTION || call->kind == TN_CALL_REDUCE;
}

typedef TN_LIST(tn_call) tn_calls;

typedef struct tn_stage {
    tn_calls row, elements;
    int computing_calls; /* among the elements' */
} tn_stage;

/* A position that is worked out for each run: of a load, a store or a position, or an index's limit. */
typedef struct tn_place {
    const tn_instruction *instruction; /* NULL for the value of a kernel that stores nothing */
    const tn_position *position;
} tn_place;

typedef struct tn_script {
    const tn_kernel *kernel;
    tn_sweep sweep;
    int row_loop_count; /* how many of the last loops make a row */
    tn_calls uniform;   /* the same at every point, so done once by each thread */
    int stage_count;
    tn_stage *stages;
    TN_LIST(tn_place) places;
    int streamed_place; /* of the first load that sweeps whole rows, or -1 */
    int value_count, slot_count;
    int cost; /* calls per element */
} tn_script;

/* A kernel with reductions must be given its reduced loops as the row. */
tn_script *tn_write_script(tn_arena *arena, const tn_block_routines *routines, const tn_kernel *kernel,
                           tn_sweep sweep, int row_loop_count);

#endif
