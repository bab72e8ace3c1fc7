/* The passes, in the order in which they run. Each raises its errors in the graph's arena. */
#ifndef TN_PASSES_PASSES_H
#define TN_PASSES_PASSES_H

#include "grad/differentiate.h"
#include "passes/plan.h"

/* Local rewrites that are never worse, and constant folding. */
const tn_graph *tn_simplify(const tn_graph *graph);

/* Finds norms, softmax, the loss and attention in a simplified graph, however they were spelled. */
const tn_graph *tn_recognise(const tn_graph *graph);

/* How a state gets its next value. */
typedef struct tn_growth {
    int input, result;

    /* If it grows in place: its input then has `capacity` on this axis, of which a run fills `length`, and
     * its result is that same memory. Otherwise `capacity` is NULL. */
    int axis;
    tn_size capacity, length;
} tn_growth;

/* Makes each state grow in place that can, and fills in how. */
const tn_graph *tn_append_in_place(const tn_graph *graph, tn_growth *growths, int count);

/* Has a loss pick from the log-probabilities of its scores, if those are an output anyway. */
const tn_graph *tn_reuse_log_probabilities(const tn_graph *graph);

/* Runs a linear layer and its loss together, a chunk of rows at a time. */
const tn_graph *tn_chunk_losses(const tn_graph *graph, const tn_target *target, bool for_training);

/* Has products of dequantized bytes multiply the bytes themselves. */
const tn_graph *tn_multiply_dequantized_as_bytes(const tn_graph *graph);

/* Makes one matmul of those that multiply one input by weights. */
const tn_graph *tn_merge_siblings(const tn_graph *graph);

/* Rounds the float32 operands of heavy primitives to a 16-bit type. Training rounds their results too, which
 * halves the memory of those that it keeps. */
const tn_graph *tn_lower_precision(const tn_graph *graph, tn_dtype dtype, bool rounds_results);

/* Replaces the seeded results by the gradients that exist. `gradient_results` gets each variable's place
 * among the new results, or -1. */
const tn_graph *tn_add_backward_pass(const tn_graph *graph, const tn_derivative *derivative, bool simplify,
                                     int *gradient_results);

/* Replaces composites, and the heavy primitives that the target does not keep, by simpler ones. */
const tn_graph *tn_decompose(const tn_graph *graph, const tn_target *target, bool simplify);

/* Has convolutions, and the work around them, keep their channels last in memory. */
const tn_graph *tn_put_channels_last(const tn_graph *graph, const tn_target *target);

/* Marks the work on weights alone that is to be done once, and not in every run. */
const tn_graph *tn_precompute_weights(const tn_graph *graph, const tn_target *target);

/* Turns a decomposed graph into steps. Without `fuse`, each primitive that computes has its own. */
tn_plan *tn_schedule(const tn_graph *graph, const tn_target *target, bool fuse);

/* Gives each temporary buffer a slot of the workspace. */
void tn_plan_memory(tn_plan *plan);

/* Fills in where the plan can be left off, and its input buffers. The inputs from `first_seed` on are seeds.
 */
void tn_find_stages(tn_plan *plan, int first_seed);

#endif
