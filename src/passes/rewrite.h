/* The machinery of the passes that turn one graph into another. */
#ifndef TN_PASSES_REWRITE_H
#define TN_PASSES_REWRITE_H

#include "ir/builder.h"

/* Returns what to use in place of a node that was just built, or the node itself. */
typedef tn_value tn_rule(tn_builder *b, tn_value node);

/* Builds the live nodes of `graph` again, in order. `rule` sees each of them with its inputs already
 * rewritten, and also sees the nodes that it builds itself. It finds `closure` in the builder. */
const tn_graph *tn_rewrite(const tn_graph *graph, tn_rule *rule, void *closure);

/* Returns what to build for a node of the old graph, or NULL to build it as it was. `replacements` holds what
 * each earlier node became, by its old id. */
typedef tn_value tn_translation(tn_builder *b, void *closure, tn_value old, const tn_value *replacements);

/* For a pass that first studies the whole graph, and so knows nodes by their old ids. It also simplifies. */
tn_graph *tn_translate(const tn_graph *graph, tn_translation *translate, void *closure);

/* The rule of tn_simplify(), which later passes also apply to what they build. */
tn_value tn_simplify_node(tn_builder *b, tn_value node);

/* The attention that a matmul completes, or NULL. */
tn_value tn_recognise_attention(tn_builder *b, tn_value matmul);

/* Whether every element of a float tensor is one known number; and whether it is this one. */
bool tn_is_uniform_real(tn_builder *b, tn_value x, double *out_value);
bool tn_is_all(tn_builder *b, tn_value x, double value);

#endif
