/* The machinery of the passes that turn one graph into another. */
#ifndef TN_PASSES_REWRITE_H
#define TN_PASSES_REWRITE_H

#include "ir/copy.h"

/* Returns what to use in place of a node that was just built, or the node itself. */
typedef tn_value tn_rule(tn_builder *b, tn_value node);

/* A builder of a new graph with the sizes of `graph`. `rule` may be NULL. */
tn_builder *tn_rewriting_builder(const tn_graph *graph, tn_rule *rule, void *closure);

/* Builds the live nodes of `graph` again, in order. `rule` sees each of them with its inputs already
 * rewritten, and also sees the nodes that it builds itself. It finds `closure` in the builder. */
const tn_graph *tn_rewrite(const tn_graph *graph, tn_rule *rule, void *closure);

/* For a pass that first studies the whole graph, and so knows nodes by their old ids. It also simplifies. */
tn_graph *tn_translate(const tn_graph *graph, tn_translation *translate, void *closure);

/* The rule of tn_simplify(), which later passes also apply to what they build. */
tn_value tn_simplify_node(tn_builder *b, tn_value node);

/* The axes longer than 1 along which `x` is known not to change. */
tn_axes tn_repeated_axes(tn_builder *b, tn_value x);

/* The attention that a matmul completes, or NULL. */
tn_value tn_recognise_attention(tn_builder *b, tn_value matmul);

/* Whether every element of a float tensor is one known number; and whether it is this one. */
bool tn_is_uniform_real(tn_builder *b, tn_value x, double *out_value);
bool tn_is_all(tn_builder *b, tn_value x, double value);

#endif
