/* Telling constants from weights. Exporters store both as initializers, so this goes by how the graph uses
 * them. */
#include <math.h>

#include "base/tensor.h"
#include "train/trainer.h"

static const char is_statistic[] = "it is a batch norm's statistic";
static const char is_frequency[] = "it holds the frequencies or the angles of a position embedding";
static const char is_setting[] = "it is a setting of an operator";

/* The inputs from `first` to `last` of these operators are never learned. */
static const struct {
    const char *op_type;
    int first, last;
    const char *reason;
} settings[] = {
    {"BatchNormalization", 3, 4, is_statistic},
    {"RotaryEmbedding", 1, 2, is_frequency},
    {"SoftmaxCrossEntropyLoss", 2, 2, is_setting},
    {"SoftmaxCrossEntropyLossInternal", 2, 2, is_setting},
    {"NegativeLogLikelihoodLoss", 2, 2, is_setting},
    {"NegativeLogLikelihoodLossInternal", 2, 2, is_setting},
    {"Clip", 1, 2, is_setting},
    {"OneHot", 1, 2, is_setting},
    {"Resize", 1, 2, is_setting},
};

/* PyTorch's and transformers' names for buffers, which show even where the operator was written out. */
static const struct {
    const char *ending, *reason;
} buffer_names[] = {
    {"running_mean", is_statistic}, {"running_var", is_statistic}, {"inv_freq", is_frequency},
    {"cos_cached", is_frequency},   {"sin_cached", is_frequency},
};

static bool is_one_of(const tn_onnx_node *node, const char *const *op_types)
{
    while (*op_types && strcmp(node->op_type, *op_types) != 0)
        op_types++;
    return *op_types != NULL;
}

#define IS_ONE_OF(node, ...) is_one_of(node, (const char *const[]){__VA_ARGS__, NULL})

static bool ends_with(const char *name, const char *ending)
{
    size_t length = strlen(name), ending_length = strlen(ending);
    return length >= ending_length && strcmp(name + length - ending_length, ending) == 0;
}

static bool has(const tn_map *set, const char *name)
{
    return *name && tn_map_get_name(set, name);
}

/* ---- Following the graph ---- */

/* How many of the node's inputs give more than a shape or a type. */
static int count_value_inputs(const tn_onnx_node *node)
{
    return IS_ONE_OF(node, "Shape", "Size", "EyeLike") ? 0
           : IS_ONE_OF(node, "CastLike")               ? 1
                                                       : node->input_count;
}

static void add_inputs(tn_arena *arena, tn_map *set, const tn_onnx_node *node)
{
    for (int i = 0; i < count_value_inputs(node) && i < node->input_count; i++)
        tn_map_put_name(arena, set, node->inputs[i], node);
    for (int a = 0; a < node->attribute_count; a++) {
        const tn_onnx_graph *graph =
            node->attributes[a].kind == TN_ATTRIBUTE_GRAPH ? node->attributes[a].graph : NULL;
        for (int n = 0; graph && n < graph->node_count; n++)
            add_inputs(arena, set, &graph->nodes[n]);
        for (int i = 0; graph && i < graph->output_count; i++)
            tn_map_put_name(arena, set, graph->outputs[i].info.name, node);
    }
}

static void add_sources(tn_arena *arena, const tn_onnx_graph *graph, tn_map *set)
{
    for (int n = graph->node_count - 1; n >= 0; n--) {
        bool leads_there = false;
        for (int i = 0; i < graph->nodes[n].output_count; i++)
            leads_there |= has(set, graph->nodes[n].outputs[i]);
        if (leads_there)
            add_inputs(arena, set, &graph->nodes[n]);
    }
}

tn_map tn_find_sources(tn_arena *arena, const tn_onnx_graph *graph, const char *name)
{
    tn_map sources = {0};
    tn_map_put_name(arena, &sources, name, graph);
    add_sources(arena, graph, &sources);
    return sources;
}

/* What leads to a sine or cosine of positions alone: of nothing that comes from a float input or an
 * embedding. */
static tn_map find_sources_of_angles(tn_arena *arena, const tn_onnx_graph *graph, const tn_map *initializers)
{
    tn_map features = {0}, sources = {0};
    for (int i = 0; i < graph->input_count; i++) {
        if (!graph->inputs[i].initializer && !tn_is_integer(graph->inputs[i].info.dtype) &&
            graph->inputs[i].info.dtype != TN_BOOL)
            tn_map_put_name(arena, &features, graph->inputs[i].info.name, graph);
    }
    for (const tn_onnx_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        const tn_onnx_tensor *table =
            IS_ONE_OF(node, "Gather") ? tn_map_get_name(initializers, node->inputs[0]) : NULL;
        bool has_features = (table && tn_is_float(table->dtype)) || IS_ONE_OF(node, "If", "Loop", "Scan");
        for (int i = 0; i < count_value_inputs(node); i++)
            has_features |= has(&features, node->inputs[i]);
        for (int i = 0; has_features && i < node->output_count; i++)
            tn_map_put_name(arena, &features, node->outputs[i], node);
        if (!has_features && IS_ONE_OF(node, "Sin", "Cos"))
            add_inputs(arena, &sources, node);
    }
    add_sources(arena, graph, &sources);
    return sources;
}

/* ---- Uses ---- */

/* A layer with one output has a bias of one element, which must not be taken for a scalar. */
static tn_map find_layer_operands(tn_arena *arena, const tn_onnx_graph *graph)
{
    tn_map products = {0}, operands = {0};
    for (const tn_onnx_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        bool is_layer =
            IS_ONE_OF(node, "MatMul", "Gemm", "Conv", "PRelu") || ends_with(node->op_type, "Normalization");
        if (is_layer ||
            (IS_ONE_OF(node, "Add") && (has(&products, node->inputs[0]) || has(&products, node->inputs[1]))))
            add_inputs(arena, &operands, node);
        if (IS_ONE_OF(node, "MatMul") && node->output_count)
            tn_map_put_name(arena, &products, node->outputs[0], node);
    }
    return operands;
}

/* Through Identity, by which an exporter shares one of several equal tensors. */
static void find_settings(tn_arena *arena, const tn_onnx_graph *graph, tn_map *reasons)
{
    for (const tn_onnx_node *node = graph->nodes + graph->node_count; node-- > graph->nodes;) {
        for (int s = 0; s < TN_COUNT_OF(settings); s++) {
            bool matches = strcmp(node->op_type, settings[s].op_type) == 0;
            for (int i = settings[s].first; matches && i <= settings[s].last && i < node->input_count; i++)
                tn_map_put_name(arena, reasons, node->inputs[i], settings[s].reason);
        }
        if (IS_ONE_OF(node, "Identity") && node->output_count && has(reasons, node->outputs[0]))
            tn_map_put_name(arena, reasons, node->inputs[0], tn_map_get_name(reasons, node->outputs[0]));
    }
}

/* Whether it holds only zeros and values that hide a key, and some of those. */
static bool is_mask(const tn_onnx_tensor *tensor)
{
    bool hides = false;
    for (int64_t i = 0, count = tn_element_count(tensor->rank, tensor->shape); i < count; i++) {
        double value = tn_scalar_load(tensor->dtype, tensor->data, i).real;
        if (value != 0 && !(value <= -1e4))
            return false;
        hides |= value != 0;
    }
    return hides;
}

/* Whether its rows hold the sines and cosines of their positions, in any order, as the tables of Whisper's
 * encoder and of the first transformer do. The first row then has as many ones as zeros, and in every row the
 * squares add up to half its width. */
static bool is_table_of_sinusoids(const tn_onnx_tensor *tensor)
{
    int64_t width = tensor->shape[tensor->rank - 1], count = tn_element_count(tensor->rank, tensor->shape);
    bool has_fractions = false;
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = tn_scalar_load(tensor->dtype, tensor->data, i).real;
        bool is_whole = value == 0 || value == 1;
        if (!(fabs(value) <= 1) || (i < width && !is_whole))
            return false;
        has_fractions |= !is_whole;
        squares = (i % width ? squares : 0) + value * value;
        /* The table may have been rounded to 16 bits. */
        if (i % width == width - 1 && fabs(2 * squares / (double)width - 1) > 0.01)
            return false;
    }
    return has_fractions;
}

/* Training can give a weight any values, so a checkpoint lists the tensors that this has found before. */
static const char *judge_values(tenon_trainer *trainer, const tn_onnx_tensor *tensor)
{
    const char *reason = is_table_of_sinusoids(tensor) ? "it holds the sines and cosines of positions"
                         : is_mask(tensor)             ? "it is a mask"
                                                       : NULL;
    if (!reason)
        return NULL;
    const char *saved = tn_saved_tables(trainer), *item = tn_format(&trainer->arena, "\"%s\"", tensor->name);
    if (saved && !strstr(saved, item))
        return NULL;
    tn_print(&trainer->tables, "%s", item);
    return reason;
}

static const char *judge(tenon_trainer *trainer, const tn_onnx_tensor *tensor, const tn_map *angles,
                         const tn_map *layer_operands)
{
    const char *name = tensor->name;
    for (int i = 0; i < TN_COUNT_OF(buffer_names); i++) {
        if (ends_with(name, buffer_names[i].ending))
            return buffer_names[i].reason;
    }
    bool is_of_a_layer = has(layer_operands, name) || ends_with(name, "weight") || ends_with(name, "bias");
    if (tensor->rank == 0 || (tn_element_count(tensor->rank, tensor->shape) == 1 && !is_of_a_layer))
        return "it is a scalar";
    const char *by_values = judge_values(trainer, tensor);
    return by_values ? by_values : has(angles, name) ? is_frequency : NULL;
}

tn_map tn_find_constants(tenon_trainer *trainer)
{
    tn_arena *arena = trainer->tables.arena = &trainer->arena;
    const tn_onnx_graph *graph = &trainer->model->graph;
    tn_map initializers = {0}, reasons = {0};
    for (int i = 0; i < graph->initializer_count; i++)
        tn_map_put_name(arena, &initializers, graph->initializers[i].name, &graph->initializers[i]);
    tn_map angles = find_sources_of_angles(arena, graph, &initializers);
    tn_map layer_operands = find_layer_operands(arena, graph);
    find_settings(arena, graph, &reasons);
    for (int i = 0; i < graph->initializer_count; i++) {
        const tn_onnx_tensor *tensor = &graph->initializers[i];
        const char *reason = tn_is_float(tensor->dtype) && !tn_is_checkpoint_name(tensor->name)
                                 ? judge(trainer, tensor, &angles, &layer_operands)
                                 : NULL;
        if (reason && !has(&reasons, tensor->name))
            tn_map_put_name(arena, &reasons, tensor->name, reason);
    }
    return reasons;
}
