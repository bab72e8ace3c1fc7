#include "passes/rewrite.h"

/* Larger results stay lazy, so that weights are not copied and compiling stays quick. */
#define FOLD_LIMIT 4096

typedef struct rewriting {
    tn_builder *b;
    const int *uses;
    tn_value *replacements; /* by the old node's id */
    tn_values inputs;
    tn_translation *translate; /* or NULL */
    void *closure;
} rewriting;

static const tn_value *replace_all(rewriting *r, const tn_value *values, int count)
{
    r->inputs.count = 0;
    for (int i = 0; i < count; i++)
        TN_PUSH(r->b->arena, &r->inputs, r->replacements[values[i]->id]);
    return r->inputs.items;
}

static void rewrite_nodes(rewriting *r, const tn_region *region)
{
    for (int n = 0; n < region->nodes.count; n++) {
        tn_node node = *region->nodes.items[n];
        if (!r->uses[node.id])
            continue;
        for (int i = 0; i < tn_region_count(&node); i++) {
            const tn_region *inner = node.attributes.regions[i];
            node.attributes.regions[i] = tn_open_region(r->b);
            rewrite_nodes(r, inner);
            tn_close_region(r->b, replace_all(r, inner->results.items, inner->results.count),
                            inner->results.count);
        }
        r->b->origin = node.origin;
        tn_value translated =
            r->translate ? r->translate(r->b, r->closure, region->nodes.items[n], r->replacements) : NULL;
        r->replacements[node.id] =
            translated ? translated : tn_remake(r->b, &node, replace_all(r, node.inputs, node.input_count));
    }
}

static tn_graph *rebuild(const tn_graph *graph, tn_rule *rule, tn_translation *translate, void *closure)
{
    rewriting r = {tn_builder_create(graph->arena, graph->sizes), tn_count_uses(graph),
                   .translate = translate, .closure = closure};
    r.replacements = TN_NEW(graph->arena, tn_value, graph->nodes.count);
    r.b->rewrite = rule;
    r.b->closure = closure;
    r.b->fold_limit = FOLD_LIMIT;
    rewrite_nodes(&r, &graph->body);
    tn_close_region(r.b, replace_all(&r, graph->body.results.items, graph->body.results.count),
                    graph->body.results.count);
    return r.b->graph;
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
