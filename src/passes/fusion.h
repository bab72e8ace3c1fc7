/* The state that the parts of scheduling share.
 *
 * Fusion is one decision for each node: is it *stored* in a buffer, or computed inside each kernel that
 * needs it? fusion.c makes a first choice. schedule.c then walks the graph backwards, and has emit.c write a
 * kernel for each stored node that something reads. Where the emitter cannot compute a node in place, it
 * marks that node as stored too, and the walk, being backwards, comes to it later. So the first choice
 * affects only speed. */
#ifndef TN_PASSES_FUSION_H
#define TN_PASSES_FUSION_H

#include "passes/indexing.h"
#include "passes/plan.h"

/* A longer list of sizes is stored, element by element, instead of becoming a chain of selects. */
#define TN_LONGEST_INLINE_SIZES 8

typedef struct tn_node_plan {
    bool stored;
    bool exact; /* its last bit matters: it leads to a comparison, a rounding or a cast to an integer */
    int buffer; /* -1 until something reads it from memory */
    tn_value *results;   /* of an if or a loop: its live TN_RESULT nodes, or NULL if it has none */
    TN_LIST(int) copies; /* the outputs that get a copy of it, as soon as it exists */
} tn_node_plan;

typedef struct tn_fusion {
    tn_arena *arena;
    tn_sizes *sizes;
    const tn_graph *graph;
    const tn_target *target;
    const int *uses;
    tn_node_plan *nodes; /* by id */
    tn_plan *plan;
    struct tn_emitter *emitter;
} tn_fusion;

/* Where a kernel puts the elements of its value. */
typedef struct tn_destination {
    int buffer;
    tn_layout layout;
} tn_destination;

/* ---- rounding.c ---- */

void tn_find_exact_nodes(tn_fusion *fusion);

/* ---- fusion.c ---- */

void tn_choose_stored_nodes(tn_fusion *fusion, bool fuse);

/* The node whose elements a region's result has, in the same order. */
tn_value tn_result_source(tn_sizes *sizes, tn_value result);

int tn_add_buffer(tn_fusion *fusion, tn_buffer_kind kind, int index, tn_value value);

/* The buffer of a stored node. Asking for it is what gets the node computed. */
int tn_buffer_of(tn_fusion *fusion, tn_value node);

/* ---- operand.c ---- */

/* A node as strides over a stored one. */
typedef struct tn_window {
    tn_value base;
    tn_layout layout;
} tn_window;

/* These mark nodes as stored until the value can be reached by strides alone. */
tn_window tn_window_on(tn_fusion *fusion, tn_value value);
tn_operand tn_dense_operand(tn_fusion *fusion, tn_value value);
void tn_heavy_operands(tn_fusion *fusion, tn_step *step);

/* Marks in advance the views that this would, so that what they read can be computed straight into them. */
void tn_store_unreadable_views(tn_fusion *fusion, tn_value heavy);

/* ---- emit.c ---- */

/* A kernel that writes `value`. If `recompute` is false and the value is stored, it is copied. */
tn_kernel *tn_emit_kernel(tn_fusion *fusion, tn_value value, bool recompute,
                          const tn_destination *destination);

/* See tn_step.bias. */
void tn_emit_bias(tn_fusion *fusion, tn_step *attention);

/* ---- kernel.c ---- */

/* Puts the reduced loops last, joins loops that every position treats as one, and works out each
 * instruction's loops and phase. Positions are edited in place. */
void tn_finish_kernel(tn_sizes *sizes, const tn_loops *loops, tn_kernel *kernel);

/* ---- epilogue.c ---- */

/* Merges each kernel that only finishes a heavy step's result into that step. */
void tn_attach_epilogues(tn_fusion *fusion);

/* Whether a load or a store visits every element of its buffer, in order. */
bool tn_covers_buffer(const tn_fusion *fusion, const tn_kernel *kernel, const tn_instruction *instruction);

/* Removes the steps that have been set to NULL. */
void tn_close_gaps(tn_steps *steps);

/* ---- prologue.c ---- */

/* Merges each kernel that only makes a heavy step's first operand into that step. */
void tn_attach_prologues(tn_fusion *fusion);

/* ---- merge.c ---- */

/* Makes one kernel of neighbours that go over the same elements. */
void tn_merge_kernels(tn_fusion *fusion);

/* ---- in_place.c ---- */

/* Has the loops among `steps` write each next value straight over the carried one, where they may. */
void tn_carry_in_place(const tn_steps *steps);

#endif
