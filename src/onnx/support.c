/* What can be refused without lowering: the operator tables are the only list of what Tenon supports. */
#include "onnx/import.h"

/* The newest row of the node's operator that is no newer than `opset`. */
static const tn_onnx_op *find_row(const tn_onnx_node *node, int opset)
{
    const tn_onnx_op *found = NULL;
    for (const tn_onnx_family *family = tn_onnx_families; family->name; family++) {
        for (const tn_onnx_op *row = family->rows; row->name; row++) {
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
            "it, or with a function that defines it (`tenon ops` lists those that are supported)",
            *node->domain ? node->domain : "ai.onnx");
    if (node->input_count < row->inputs.least || node->input_count > row->inputs.most)
        return tn_error(error, TENON_INVALID_MODEL,
                        "it has %d inputs, but the operator takes at %s %d; export the model again",
                        node->input_count, node->input_count < row->inputs.least ? "least" : "most",
                        node->input_count < row->inputs.least ? row->inputs.least : row->inputs.most);
    return TENON_OK;
}

typedef struct survey {
    tn_arena *arena;
    tn_map *checked; /* from a function to the number of nodes that a call of it stands for */
    int depth;
    int64_t node_count;
} survey;

static void check_node(void *closure, const tn_onnx_node *node);

static tenon_status check_call(survey *job, const tn_onnx_function *function, tenon_error *error)
{
    const int64_t *count = tn_map_get(job->checked, (const void *)&function, sizeof(void *));
    if (!count && job->depth == TN_MAX_CALL_DEPTH)
        return tn_error(error, TENON_UNSUPPORTED,
                        "a function calls itself, or calls are nested more than %d deep; inline them",
                        TN_MAX_CALL_DEPTH);
    if (!count) {
        survey inner = {job->arena, job->checked, job->depth + 1};
        tn_visit_nodes(&function->body, check_node, &inner);
        count = TN_COPY(job->arena, &inner.node_count, 1);
        tn_map_put(job->arena, job->checked, (const void *)&function, sizeof(void *), count);
    }
    job->node_count += *count;
    if (job->node_count > TN_MAX_NODES)
        return tn_error(error, TENON_UNSUPPORTED, "functions expand to more than %d nodes; nest them less",
                        TN_MAX_NODES);
    return TENON_OK;
}

static void check_node(void *closure, const tn_onnx_node *node)
{
    survey *job = closure;
    tenon_error error;
    if (++job->node_count > TN_MAX_NODES)
        tn_raise(job->arena, TENON_UNSUPPORTED,
                 "the model has more than %d nodes, counting a function's at each call; export a loop "
                 "instead of unrolling it",
                 TN_MAX_NODES);
    if ((node->function ? check_call(job, node->function, &error) : check_operator(node, &error)) == TENON_OK)
        return;
    tn_error_at(&error, &(tn_origin){node->name, node->op_type});
    tn_raise_error(job->arena, &error);
}

void tn_check_node(tn_arena *arena, tn_map *checked, const tn_onnx_node *node)
{
    check_node(&(survey){arena, checked}, node);
}

tenon_status tn_check_value(const tn_onnx_value *value, bool is_input, tenon_error *error)
{
    const tenon_value_info *info = &value->info;
    const char *role = is_input ? "input" : "output";
    bool is_map_list = info->container == TENON_SEQUENCE && info->key_dtype;
    if (value->strange_kind || (is_input && is_map_list))
        return tn_error(
            error, TENON_UNSUPPORTED,
            "%s \"%.200s\" is a %s, which Tenon does not take there; export the model with a tensor", role,
            info->name, value->strange_kind ? value->strange_kind : "sequence of maps");
    tn_dtype dtype = info->key_dtype && !tenon_dtype_size(info->key_dtype) ? info->key_dtype : info->dtype;
    if (dtype != TENON_UNDEFINED && !tenon_dtype_size(dtype))
        return tn_error(
            error, TENON_UNSUPPORTED,
            "%s \"%.200s\" has the type %s, which Tenon lacks; export the model with real numbers, "
            "bools or strings",
            role, info->name, tenon_dtype_name(dtype));
    return TENON_OK;
}

typedef struct model_survey {
    const tn_onnx_graph *graph;
    tn_arena arena;
} model_survey;

static void check_nodes(void *argument)
{
    model_survey *job = argument;
    tn_visit_nodes(job->graph, check_node, &(survey){&job->arena, &(tn_map){0}});
}

tenon_status tn_check_support(const tenon_model *model, tenon_error *error)
{
    const tn_onnx_graph *graph = &model->graph;
    if (model->missing_weights)
        return tn_error(error, model->missing_weights->status, "%s", model->missing_weights->message);
    model_survey job = {graph};
    tenon_status status = tn_try(&job.arena, check_nodes, &job, error);
    tn_arena_free(&job.arena);
    TN_CHECK(status);
    for (int i = 0; i < graph->input_count; i++)
        TN_CHECK(tn_check_value(&graph->inputs[i], true, error));
    for (int i = 0; i < graph->output_count; i++)
        TN_CHECK(tn_check_value(&graph->outputs[i], false, error));
    return TENON_OK;
}
