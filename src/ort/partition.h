/* The state that partitioning shares with its survey. */
#ifndef TN_ORT_PARTITION_H
#define TN_ORT_PARTITION_H

#include "ort/graph.h"

typedef struct tn_candidate {
    const char *refusal; /* why it is declined, or NULL */
    const char *doubt;   /* why the compiler could not decide, the first time that it could not */
    bool is_accepted;    /* the compiler has lowered it, in some partition */
    bool is_constant;    /* it reads only constants, and the results of such nodes */

    /* Partitions and declined nodes take turns: first the partition of a level, then its declined nodes. */
    int level;
} tn_candidate;

typedef struct tn_partitioning {
    tn_arena arena;
    const tn_provider *provider;
    tn_ort_graph graph;
    tn_candidate *candidates;   /* by node */
    tn_map producers;           /* from a value's name to its node's candidate */
    TN_LIST(tn_ort_part) parts; /* by level */
    bool has_changed;           /* a node has been declined since they were formed */
} tn_partitioning;

TN_PRINTF(3) void tn_decline(tn_partitioning *p, int node, const char *format, ...);

/* Asks the compiler about a part, and declines the nodes that it would not run. */
void tn_survey_part(tn_partitioning *p, const tn_ort_part *part);

#endif
