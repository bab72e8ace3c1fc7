/* A loss whose log-probabilities are an output too picks from them, so that its scores are read only once.
 *
 * Those that are rounded to a narrower type on their way out would round the loss twice. They are left alone,
 * and the loss makes its own pass over the scores. */
#include "passes/fusion.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

static tn_value stored_log_probabilities(const tn_graph *graph, tn_value loss)
{
    for (int i = 0; loss->primitive == TN_CROSS_ENTROPY && i < graph->body.results.count; i++) {
        tn_value output = tn_result_source(graph->sizes, graph->body.results.items[i]);
        if (output->primitive == TN_LOG_SOFTMAX && output->id < loss->id &&
            output->inputs[0] == loss->inputs[0] && output->attributes.axes == TN_AXIS(loss->attributes.axis))
            return output;
    }
    return NULL;
}

static tn_value translate(tn_builder *b, void *graph, tn_value loss, const tn_value *replacements)
{
    tn_value table = stored_log_probabilities(graph, loss);
    if (!table)
        return NULL;
    tn_value labels = replacements[loss->inputs[1]->id];
    return tn_unary(b, TN_NEG,
                    tn_take_along_axis(b, replacements[table->id], labels, loss->attributes.axis, false));
}

const tn_graph *tn_reuse_log_probabilities(const tn_graph *graph)
{
    for (int id = 0; id < graph->nodes.count; id++) {
        if (stored_log_probabilities(graph, graph->nodes.items[id]))
            return tn_translate(graph, translate, (void *)graph);
    }
    return graph;
}
