/* Reverse-mode differentiation of a graph of primitives. */
#ifndef TN_GRAD_DIFFERENTIATE_H
#define TN_GRAD_DIFFERENTIATE_H

#include "ir/builder.h"

/* The derivative of Σ seed · result, over the graph's last `seeded_count` results, by some of its inputs. */
typedef struct tn_derivative {
    int seeded_count;
    int variable_count;
    const int *variables; /* indices of float inputs */

    /* Builds the seed for one of those results, with its type and shape. */
    tn_value (*seed)(tn_builder *b, void *closure, int index, tn_value result);
    void *closure;

    /* If so, everything that the other results need comes before the first node that reads a seed. Otherwise
     * a loss is computed beside its gradient, so that the two can share a pass over the scores. */
    bool seeds_come_late;

    /* Rounding and its kin have a derivative of 0 wherever they have one. If this is set, it is an error for
     * a variable to reach the results through those, comparisons and integers alone. */
    bool refuses_flat_paths;

    /* Keeps only what passes between blocks of the graph, and computes each block again when its turn comes.
     */
    bool recomputes_blocks;
} tn_derivative;

/* Builds `graph` again with `b`, and then its backward pass. Unless `inputs` is NULL, it has a value to stand
 * for each of the graph's inputs. `results` gets those that are not seeded, and `gradients` one value for
 * each variable: NULL if the seeded results do not depend on it. */
void tn_differentiate(tn_builder *b, const tn_graph *graph, const tn_value *inputs,
                      const tn_derivative *derivative, tn_value *results, tn_value *gradients);

#endif
