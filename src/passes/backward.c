/* Differentiation as a pass. It follows recognition, or attention's scores would be kept, and comes before
 * decomposition and fusion, which treat the two passes alike. */
#include "passes/passes.h"
#include "passes/rewrite.h"

const tn_graph *tn_add_backward_pass(const tn_graph *graph, const tn_derivative *derivative, bool simplify,
                                     int *gradient_results)
{
    tn_builder *b = tn_rewriting_builder(graph, simplify ? tn_simplify_node : NULL, NULL);
    int count = graph->body.results.count - derivative->seeded_count;
    tn_value *results = TN_NEW(b->arena, tn_value, count + derivative->variable_count);
    tn_value *gradients = TN_NEW(b->arena, tn_value, derivative->variable_count);
    tn_differentiate(b, graph, NULL, derivative, results, gradients);
    for (int i = 0; i < derivative->variable_count; i++) {
        gradient_results[i] = gradients[i] ? count : -1;
        if (gradients[i]) {
            results[count++] = gradients[i];
            b->graph->gradient_count++;
        }
    }
    tn_close_region(b, results, count);
    return b->graph;
}
