#include "passes/rewrite.h"

/* Larger results stay lazy, so that weights are not copied and compiling stays quick. */
#define FOLD_LIMIT 4096

tn_builder *tn_rewriting_builder(const tn_graph *graph, tn_rule *rule, void *closure)
{
    tn_builder *b = tn_builder_create(graph->arena, graph->sizes);
    b->rewrite = rule;
    b->closure = closure;
    b->fold_limit = FOLD_LIMIT;
    return b;
}

static tn_graph *rebuild(const tn_graph *graph, tn_rule *rule, tn_translation *translate, void *closure)
{
    tn_copier copier = {tn_rewriting_builder(graph, rule, closure), tn_count_uses(graph),
                        TN_NEW(graph->arena, tn_value, graph->nodes.count), translate, closure};
    const tn_values *results = &graph->body.results;
    tn_copy_nodes(&copier, &graph->body);
    tn_close_region(copier.b, tn_replacements_of(&copier, results->items, results->count), results->count);
    copier.b->graph->gradient_count = graph->gradient_count;
    return copier.b->graph;
}

const tn_graph *tn_rewrite(const tn_graph *graph, tn_rule *rule, void *closure)
{
    return rebuild(graph, rule, NULL, closure);
}

tn_graph *tn_translate(const tn_graph *graph, tn_translation *translate, void *closure)
{
    return rebuild(graph, tn_simplify_node, translate, closure);
}

bool tn_is_uniform_real(tn_builder *b, tn_value x, double *out_value)
{
    tn_scalar value;
    if (!tn_is_float(x->dtype) || !tn_is_uniform(b->sizes, x, &value))
        return false;
    *out_value = value.real;
    return true;
}

bool tn_is_all(tn_builder *b, tn_value x, double value)
{
    tn_scalar element;
    return tn_is_uniform(b->sizes, x, &element) && tn_scalar_cast(element, x->dtype, TN_F64).real == value;
}
