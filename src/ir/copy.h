/* Building the nodes of one graph again, in another or in the same one. */
#ifndef TN_IR_COPY_H
#define TN_IR_COPY_H

#include "ir/builder.h"

/* Returns what to build for a node of the old graph, or NULL to build it as it was. `replacements` holds what
 * each earlier node became, by its old id. */
typedef tn_value tn_translation(tn_builder *b, void *closure, tn_value old, const tn_value *replacements);

typedef struct tn_copier {
    tn_builder *b;
    const int *uses;           /* of the old graph: nodes that have none are left out */
    tn_value *replacements;    /* by the old node's id */
    tn_translation *translate; /* or NULL */
    void *closure;
    bool as_backward; /* whether every copy belongs to the backward pass, or only those whose nodes do */
    tn_values scratch;
} tn_copier;

/* Builds one node, with its regions, from its inputs' replacements; and all the live nodes of a region. */
void tn_copy_node(tn_copier *copier, tn_value old);
void tn_copy_nodes(tn_copier *copier, const tn_region *region);

/* The replacements of `values`, valid until the copier is next used. */
const tn_value *tn_replacements_of(tn_copier *copier, const tn_value *values, int count);

#endif
