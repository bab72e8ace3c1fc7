/* Decision trees in the form in which they are walked. trees.c reads them from a node's attributes. */
#ifndef TN_ONNX_OPS_FOREST_H
#define TN_ONNX_OPS_FOREST_H

#include "onnx/ops/ops.h"

/* Every comparison by size is turned into "x > threshold", and every other test into "x is in a set". A leaf
 * is its own two children, so a walk may overstay. */
typedef struct tn_tree_node {
    union {
        float threshold; /* for float32 samples */
        int32_t set;
        int32_t first_vote; /* of a leaf, or -1 */
    };
    uint32_t nan_passes : 1, tests_set : 1, feature : 30;
    int32_t children[2]; /* where the test fails, and where it passes */
} tn_tree_node;

#define TN_LAST_FEATURE ((1 << 30) - 1)

typedef struct tn_vote {
    double weight;
    int32_t target;
    int32_t next; /* of the same leaf, or -1 */
} tn_vote;

typedef struct tn_number_set {
    const double *members; /* in order */
    int count;
} tn_number_set;

/* Its indices are in range, and no path from a node leads back to it, but a leaf's. Paths may join. */
typedef struct tn_forest {
    tn_tree_node *nodes;
    int node_count;
    double *wide_thresholds; /* for each node if the samples are float64, otherwise NULL */
    TN_LIST(int32_t) roots;
    TN_LIST(tn_number_set) sets;
    tn_vote *votes;
    int feature_count; /* at least 1, since a leaf reads the first */
    int target_count;
    tn_function aggregate; /* add, min or max */
} tn_forest;

/* float64[samples, targets]: the votes of the leaves that each sample reaches, aggregated; or 0 for none. */
tn_value tn_walk_forest(tn_builder *b, const tn_forest *forest, tn_value samples);

#endif
