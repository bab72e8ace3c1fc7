/* Formulas: small subgraphs over constants alone, with constant sizes. */
#ifndef TN_PASSES_PRECOMPUTE_H
#define TN_PASSES_PRECOMPUTE_H

#include "ir/builder.h"

typedef struct tn_formula {
    int node_count; /* 0 if the node is no formula */
    int64_t source_bytes;
} tn_formula;

/* For each node, by id. */
const tn_formula *tn_find_formulas(const tn_graph *graph);

/* Builds a formula again, in a graph that need not share its sizes. */
tn_value tn_copy_formula(tn_builder *b, tn_sizes *from, tn_value x);

#endif
