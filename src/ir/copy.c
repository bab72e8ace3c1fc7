#include "ir/copy.h"

const tn_value *tn_replacements_of(tn_copier *c, const tn_value *values, int count)
{
    c->scratch.count = 0;
    for (int i = 0; i < count; i++)
        TN_PUSH(c->b->arena, &c->scratch, c->replacements[values[i]->id]);
    return c->scratch.items;
}

void tn_copy_node(tn_copier *c, tn_value old)
{
    tn_builder *b = c->b;
    const tn_origin *origin = b->origin;
    bool in_backward = b->in_backward;
    tn_node node = *old;
    for (int i = 0; i < tn_region_count(old); i++) {
        const tn_region *inner = old->attributes.regions[i];
        node.attributes.regions[i] = tn_open_region(b);
        tn_copy_nodes(c, inner);
        tn_close_region(b, tn_replacements_of(c, inner->results.items, inner->results.count),
                        inner->results.count);
    }
    b->origin = old->origin;
    b->in_backward = c->as_backward || old->in_backward;
    tn_value translated = c->translate ? c->translate(b, c->closure, old, c->replacements) : NULL;
    c->replacements[old->id] =
        translated ? translated : tn_remake(b, &node, tn_replacements_of(c, old->inputs, old->input_count));
    b->origin = origin;
    b->in_backward = in_backward;
}

void tn_copy_nodes(tn_copier *c, const tn_region *region)
{
    for (int n = 0; n < region->nodes.count; n++) {
        if (c->uses[region->nodes.items[n]->id])
            tn_copy_node(c, region->nodes.items[n]);
    }
}
