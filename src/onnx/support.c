/* What can be refused without lowering: the operator tables are the only list of what Tenon supports. */
#include "onnx/import.h"
#include "onnx/lowering.h"

/* The newest row of the node's operator that is no newer than `opset`. */
static const tn_onnx_op *find_row(const tn_onnx_node *node, int opset)
{
    const tn_onnx_op *found = NULL;
    for (const tn_onnx_op *const *table = tn_onnx_op_tables; *table; table++) {
        for (const tn_onnx_op *row = *table; row->name; row++) {
            if (row->name[0] == node->op_type[0] && strcmp(row->name, node->op_type) == 0 &&
                strcmp(row->domain ? row->domain : "", node->domain) == 0 && row->since <= opset &&
                (!found || row->since > found->since))
                found = row;
        }
    }
    return found;
}

const tn_onnx_op *tn_find_onnx_op(const tn_onnx_node *node)
{
    return node->row ? node->row : find_row(node, node->opset);
}

static tenon_status check_operator(const tn_onnx_node *node, tenon_error *error)
{
    const tn_onnx_op *row = tn_find_onnx_op(node);
    if (!row && find_row(node, INT32_MAX))
        return tn_error(
            error, TENON_UNSUPPORTED,
            "Tenon does not have this operator as of opset %d; convert the model to a newer opset "
            "with onnx.version_converter",
            node->opset);
    if (!row)
        return tn_error(
            error, TENON_UNSUPPORTED,
            "Tenon does not support this operator of the domain \"%.100s\"; export the model without "
            "it (docs/operators.md lists those that are supported)",
            *node->domain ? node->domain : "ai.onnx");
    if (node->input_count < row->inputs.least || node->input_count > row->inputs.most)
        return tn_error(error, TENON_INVALID_MODEL,
                        "it has %d inputs, but the operator takes at %s %d; export the model again",
                        node->input_count, node->input_count < row->inputs.least ? "least" : "most",
                        node->input_count < row->inputs.least ? row->inputs.least : row->inputs.most);
    return TENON_OK;
}

static tenon_status check_nodes(const tn_onnx_graph *graph, tenon_error *error)
{
    for (int n = 0; n < graph->node_count; n++) {
        const tn_onnx_node *node = &graph->nodes[n];
        tenon_status status = check_operator(node, error);
        if (status != TENON_OK) {
            tn_error_at(error, &(tn_origin){node->name, node->op_type});
            return status;
        }
        for (int a = 0; a < node->attribute_count; a++) {
            if (node->attributes[a].kind == TN_ATTRIBUTE_GRAPH)
                TN_CHECK(check_nodes(node->attributes[a].graph, error));
        }
    }
    return TENON_OK;
}

static tenon_status check_values(const char *role, const tn_onnx_value *values, int count, tenon_error *error)
{
    for (int i = 0; i < count; i++) {
        const tenon_value_info *info = &values[i].info;
        if (strcmp(values[i].kind, "tensor") != 0)
            return tn_error(
                error, TENON_UNSUPPORTED,
                "%s \"%.200s\" is a %s, and Tenon takes only tensors; export the model with tensors there",
                role, info->name, values[i].kind);
        if (info->dtype != TENON_UNDEFINED && !tenon_dtype_size(info->dtype))
            return tn_error(
                error, TENON_UNSUPPORTED,
                "%s \"%.200s\" has the type %s, which Tenon does not compute with; export the model "
                "with floats of 16 to 64 bits, integers of 8 to 64 bits, or bools",
                role, info->name, tenon_dtype_name(info->dtype));
    }
    return TENON_OK;
}

tenon_status tn_check_support(const tenon_model *model, tenon_error *error)
{
    const tn_onnx_graph *graph = &model->graph;
    TN_CHECK(check_nodes(graph, error));
    TN_CHECK(check_values("input", graph->inputs, graph->input_count, error));
    return check_values("output", graph->outputs, graph->output_count, error);
}
