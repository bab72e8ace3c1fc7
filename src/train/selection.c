/* Choosing the variables: the weights to train, and the statistics that batch norms keep. */
#include <fnmatch.h>

#include "base/tensor.h"
#include "base/text.h"
#include "train/trainer.h"

typedef enum match { NO_PATTERNS, NO_MATCH, MATCH, EXACT_MATCH } match;

/* A name may itself hold the characters that are special in a pattern. */
static match match_one(const char *pattern, const char *name)
{
    return strcmp(pattern, name) == 0                  ? EXACT_MATCH
           : fnmatch(pattern, name, FNM_NOESCAPE) == 0 ? MATCH
                                                       : NO_MATCH;
}

static match best_match(const tenon_option *options, const char *key, const char *name)
{
    match best = NO_PATTERNS;
    for (; options->key; options++) {
        match own = strcmp(options->key, key) == 0 ? match_one(options->value, name) : NO_PATTERNS;
        best = own > best ? own : best;
    }
    return best;
}

/* A pattern that matches nothing is probably misspelt, and would quietly train the wrong weights. */
static void check_patterns(tenon_trainer *trainer)
{
    for (const tenon_option *option = trainer->settings.options; option->key; option++) {
        bool found = strcmp(option->key, "train") != 0 && strcmp(option->key, "freeze") != 0 &&
                     strcmp(option->key, "no_decay") != 0;
        const char *example = "";
        for (int i = trainer->infos.count - 1; i >= 0 && !found; i--) {
            const tenon_value_info *weight = &trainer->infos.items[i].value;
            found = match_one(option->value, weight->name) >= MATCH;
            example = tn_is_float(weight->dtype) && weight->rank > 0 ? weight->name : example;
        }
        if (!found)
            tn_raise(&trainer->arena, TENON_INVALID_ARGUMENT,
                     "no weight matches the \"%s\" pattern \"%.200s\"; it must match a whole name, such as "
                     "\"%.200s\"",
                     option->key, option->value, example);
    }
}

static const char *why_frozen(const tenon_trainer *trainer, const tenon_value_info *weight,
                              const tn_map *sources, const tn_map *constants)
{
    const tenon_option *options = trainer->settings.options;
    match chosen = best_match(options, "train", weight->name);
    const char *constant = tn_map_get_name(constants, weight->name);
    if (!tn_is_float(weight->dtype))
        return "it does not hold floats";
    if (!tn_map_get_name(sources, weight->name) || tn_element_count(weight->rank, weight->shape) == 0)
        return "the loss does not depend on it";
    if (constant && chosen != EXACT_MATCH)
        return constant;
    if (best_match(options, "freeze", weight->name) >= MATCH)
        return "it matches a pattern to freeze";
    return chosen == NO_MATCH ? "it matches no pattern to train" : NULL;
}

static void add_variable(tenon_trainer *trainer, tn_variable variable)
{
    const tn_onnx_tensor *initializer = variable.initializer;
    variable.input_name = tn_format(&trainer->arena, TN_ADDED "%s", initializer->name);
    variable.count = tn_element_count(initializer->rank, initializer->shape);
    TN_PUSH(&trainer->arena, &trainer->variables, variable);
}

static bool is_norm_in_training_mode(const tn_onnx_node *node)
{
    bool found = false;
    for (int a = 0; a < node->attribute_count; a++) {
        const tn_onnx_attribute *attribute = &node->attributes[a];
        found |= strcmp(attribute->name, "training_mode") == 0 && attribute->kind == TN_ATTRIBUTE_INT &&
                 attribute->ints[0];
    }
    return found && strcmp(node->op_type, "BatchNormalization") == 0 && node->output_count > 0;
}

/* `unclaimed` has the initializers that are not yet variables. */
static void add_statistics(tenon_trainer *trainer, const tn_map *sources, tn_map *unclaimed)
{
    const tn_onnx_graph *graph = &trainer->model->graph;
    for (int n = 0; n < graph->node_count; n++) {
        const tn_onnx_node *node = &graph->nodes[n];
        if (!is_norm_in_training_mode(node) || !tn_map_get_name(sources, node->outputs[0]))
            continue;
        for (int input = 3; input <= 4; input++) {
            const tn_onnx_tensor *statistic = tn_map_get_name(unclaimed, node->inputs[input]);
            if (!statistic)
                tn_raise(&trainer->arena, TENON_UNSUPPORTED,
                         "node \"%.200s\" (BatchNormalization): its statistic \"%.200s\" is not an "
                         "initializer of its own, so it cannot be kept up to date; export the model with "
                         "distinct statistics for each batch norm, or in evaluation mode",
                         node->name, node->inputs[input]);
            const char *next_name = tn_format(&trainer->arena, TN_ADDED "next/%s", statistic->name);
            add_variable(trainer,
                         (tn_variable){statistic, .next_name = next_name, .node = n, .input = input});
            tn_map_put_name(&trainer->arena, unclaimed, statistic->name, NULL);
        }
    }
}

void tn_choose_variables(tenon_trainer *trainer)
{
    tn_arena *arena = &trainer->arena;
    const tn_onnx_graph *graph = &trainer->model->graph;
    tn_map sources = tn_find_sources(arena, graph, trainer->loss_output);
    tn_map constants = tn_find_constants(trainer), frozen = {0};
    for (int i = 0; i < graph->initializer_count; i++) {
        const tenon_value_info *weight = tenon_model_value(trainer->model, TENON_WEIGHT, (size_t)i);
        if (tn_is_checkpoint_name(weight->name))
            continue;
        const char *reason = why_frozen(trainer, weight, &sources, &constants);
        bool decays = best_match(trainer->settings.options, "no_decay", weight->name) < MATCH;
        TN_PUSH(arena, &trainer->infos, (tenon_weight_info){*weight, reason});
        if (!reason)
            add_variable(trainer, (tn_variable){&graph->initializers[i], .decays = decays});
        else if (tn_is_float(weight->dtype))
            tn_map_put_name(arena, &frozen, weight->name, &graph->initializers[i]);
    }
    check_patterns(trainer);
    trainer->weight_count = trainer->variables.count;
    if (trainer->weight_count == 0)
        tn_raise(arena, TENON_INVALID_ARGUMENT,
                 "there is nothing to train: every initializer that leads to \"%.200s\" is frozen or looks "
                 "like a constant; name the weights with the option \"train\"",
                 trainer->loss_output);
    add_statistics(trainer, &sources, &frozen);
    for (int i = 0; i < trainer->variables.count; i++)
        tn_map_put_name(arena, &trainer->variables_by_name, trainer->variables.items[i].initializer->name,
                        &trainer->variables.items[i]);
}
