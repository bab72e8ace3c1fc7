/* Checks that a pass kept the rules on which later ones rely. */
#include "ir/graph.h"

static bool can_see(const tn_region *inner, const tn_region *outer)
{
    while (inner && inner != outer)
        inner = inner->parent;
    return inner != NULL;
}

static bool same_shape(tn_sizes *sizes, tn_value a, tn_value b)
{
    tn_shape shape = tn_shape_of(b);
    return tn_has_shape(sizes, a, &shape);
}

static bool same_except(tn_sizes *sizes, tn_value a, tn_value b, tn_axes free_axes)
{
    bool same = a->rank == b->rank;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = (free_axes & TN_AXIS(axis)) || tn_size_equal(sizes, a->dims[axis], b->dims[axis]);
    return same;
}

static bool operand_fits(tn_sizes *sizes, tn_value node, int index)
{
    tn_value input = node->inputs[index];
    bool same_type = input->dtype == node->dtype;
    switch (node->primitive) {
    case TN_ELEMENTWISE: {
        bool is_condition = node->attributes.function == TN_SELECT && index == 0;
        return same_shape(sizes, input, node) &&
               input->dtype == (is_condition ? TN_BOOL : node->inputs[node->input_count - 1]->dtype);
    }
    case TN_RESHAPE: return same_type;
    case TN_VIEW: return same_type && node->size_count == node->rank + input->rank;
    case TN_APPEND:
    case TN_CONCAT: return same_type && same_except(sizes, input, node, TN_AXIS(node->attributes.axis));
    case TN_GATHER: return index == 0 ? same_type : input->dtype == TN_I64 && same_shape(sizes, input, node);
    case TN_REDUCE: return same_type && same_except(sizes, input, node, node->attributes.reduce.axes);
    case TN_MATMUL: return same_except(sizes, input, node, TN_AXIS(node->rank - 1 - index));
    case TN_BYTE_MATMUL:
        return input->dtype == node->inputs[index % 2]->dtype &&
               same_except(sizes, input, node, TN_AXIS(node->rank - 1 - index % 2));
    case TN_SCATTER: return index == 2 ? input->dtype == TN_I64 : same_type && input->rank == 2;
    case TN_SCAN: return same_type && input->rank == 3 && same_shape(sizes, input, node);
    case TN_SORT: return input->rank == 2 && same_except(sizes, input, node, TN_AXIS(1));
    case TN_ATTENTION:
    case TN_ATTENTION_GRADIENT: return input->rank == 4 && (index == tn_bias_input(node) || same_type);
    case TN_SOFTMAX:
    case TN_LOG_SOFTMAX:
    case TN_NORMALIZE: return same_type && same_shape(sizes, input, node);
    case TN_CROSS_ENTROPY: return same_except(sizes, input, node, index ? 0 : TN_AXIS(node->attributes.axis));
    default: return true;
    }
}

void tn_verify_graph(const tn_graph *graph, const char *pass)
{
    for (int n = 0; n < graph->nodes.count; n++) {
        tn_value node = graph->nodes.items[n];
        for (int i = 0; i < node->input_count; i++) {
            tn_value input = node->inputs[i];
            if (input->id < node->id && graph->nodes.items[input->id] == input &&
                can_see(node->region, input->region) && operand_fits(graph->sizes, node, i))
                continue;
            tenon_error error;
            tn_error(&error, TENON_INTERNAL_ERROR,
                     "after the pass \"%s\", operand %d does not fit its %s; this is a fault in Tenon", pass,
                     i, tn_primitive_name(node));
            tn_error_at(&error, node->origin);
            tn_raise_error(graph->arena, &error);
        }
    }
}
