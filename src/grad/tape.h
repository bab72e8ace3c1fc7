/* What the parts of differentiation share.
 *
 * The rules walk the *old* graph backwards and build in a new one. An old node gives a rule its shape and its
 * attributes, but is never an operand: tn_saved() gives its value in the new graph. */
#ifndef TN_GRAD_TAPE_H
#define TN_GRAD_TAPE_H

#include "grad/differentiate.h"
#include "ir/copy.h"

/* A gradient for a stretch of one axis, and all of the others. */
typedef struct tn_piece {
    tn_value gradient;
    int axis;
    tn_size start;
} tn_piece;

/* The gradient of one old node, as far as its readers have given it. */
typedef struct tn_adjoint {
    tn_dtype dtype;
    tn_value sum; /* or NULL */
    TN_LIST(tn_piece) pieces;
    bool is_stacked; /* a loop takes it as it is, so the node's own rule must not */
} tn_adjoint;

/* The arrays are by old id. */
typedef struct tn_tape {
    tn_builder *b;
    const tn_graph *graph;
    const tn_derivative *derivative;
    const bool *active;     /* a float that a variable leads to */
    const int *result_uses; /* counting only what leads to the results that are not seeded */
    const bool *recomputed; /* or NULL if nothing is */
    bool *wanted;           /* a rule has asked for its value */
    tn_adjoint *adjoints;
    tn_copier forward, backward; /* the values of each pass */
    tn_values put_off;           /* the losses and what follows them, while they are not yet built */
} tn_tape;

/* ---- activity.c ---- */

const bool *tn_find_active_nodes(const tn_graph *graph, const tn_derivative *derivative);

/* For a variable that has no gradient: fails, naming the node, if it has an influence all the same. */
void tn_refuse_flat_path(tn_builder *b, const tn_graph *graph, const tn_derivative *derivative, int variable);

/* ---- recompute.c ---- */

const bool *tn_choose_recomputed(const tn_tape *rehearsal);

/* ---- values.c ---- */

/* Builds the forward pass, but for what is put off. */
void tn_build_forward(tn_tape *t);

tn_value tn_forward_value(tn_tape *t, tn_value old);

/* The value for the backward pass: kept from the forward one, or computed again. One from outside a region
 * must first be asked for before that region is opened. */
tn_value tn_saved(tn_tape *t, tn_value old);

/* Builds what was put off and needs no loss that is still unbuilt. */
void tn_catch_up(tn_tape *t);

/* ---- adjoints.c ---- */

tn_adjoint tn_empty_adjoint(tn_value old);

/* These take gradients of any float type. The first ignores a node that is not active. */
void tn_add_gradient(tn_tape *t, tn_value old, tn_value gradient);
void tn_add_piece(tn_tape *t, tn_value old, tn_piece piece);

/* The sum so far; NULL, or zeros, if there is none. */
tn_value tn_gradient_of(tn_tape *t, tn_value old);
tn_value tn_gradient_or_zeros(tn_tape *t, tn_value old);

/* A piece with zeros around it, to make its axis `length` long. */
tn_value tn_piece_in_place(tn_builder *b, tn_piece piece, tn_size length);

/* ---- The rules. Each adds to the gradients of a node's inputs, given the node's own. ---- */

/* differentiate.c: applies the rules to a region's nodes, the last first. */
void tn_backpropagate(tn_tape *t, const tn_region *region);

/* elementwise.c */
void tn_elementwise_rule(tn_tape *t, tn_value node, tn_value gradient);

/* views.c */
void tn_view_rule(tn_tape *t, tn_value source, const tn_view *view, tn_value gradient);

/* Whether `x` is a view of matrices that lie transposed, so that their gradient had better lie so too. */
bool tn_lies_transposed(tn_value x);

/* reductions.c */
void tn_reduce_rule(tn_tape *t, tn_value node, tn_value gradient);
void tn_gather_rule(tn_tape *t, tn_value node, tn_value gradient);
void tn_scatter_rule(tn_tape *t, tn_value node, tn_value gradient);

/* scan.c */
void tn_scan_rule(tn_tape *t, tn_value node, tn_value gradient);

/* layers.c */
void tn_matmul_rule(tn_tape *t, tn_value node, tn_value gradient);
void tn_block_matmul_rule(tn_tape *t, tn_value node, tn_value gradient);
void tn_attention_rule(tn_tape *t, tn_value node, tn_value gradient);
void tn_composite_rule(tn_tape *t, tn_value node, tn_value gradient);

/* Whether `x` is a softmax with 0 for NaN, as attention has for a row that is wholly masked. The rule then
 * takes `x` as its `result`, or the NaNs would come back in the gradient. */
bool tn_is_guarded_softmax(tn_sizes *sizes, tn_value x);
void tn_softmax_rule(tn_tape *t, tn_value softmax, tn_value result, tn_value gradient);

/* left · right, in the type of the gradient of `old` if the sums have that. */
tn_value tn_product_for(tn_tape *t, tn_value old, tn_value left, tn_value right);

/* convolution.c */
void tn_convolution_rule(tn_tape *t, tn_value node, tn_value gradient);

/* control.c: for an if or a loop, which finds the gradients of its own results. */
void tn_control_rule(tn_tape *t, tn_value node);

#endif
