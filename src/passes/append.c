/* State that grows in place. Where the next value of a state is its old one with more joined on, as with a
 * KV cache, the state is given spare room along that axis, and the concat writes only what is new. The old
 * elements are never touched, so a run that fails leaves the state as it was. */
#include "base/tensor.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

typedef struct appending {
    tn_growth **growths; /* by the id of an input or a concat */
    tn_growth *first;
    tn_value *rooms, *appends; /* by state */
} appending;

static tn_value append(tn_builder *b, tn_value room, tn_value concat, const tn_value *replacements)
{
    tn_value *inputs = TN_NEW(b->arena, tn_value, concat->input_count);
    for (int i = 0; i < concat->input_count; i++)
        inputs[i] = i ? replacements[concat->inputs[i]->id] : room;
    tn_node sketch = tn_sketch(TN_APPEND, room->dtype, room->rank, room->dims, inputs, concat->input_count);
    sketch.attributes.axis = concat->attributes.axis;
    sketch.sizes = &concat->inputs[0]->dims[concat->attributes.axis];
    sketch.size_count = 1;
    return tn_add_node(b, &sketch);
}

static tn_value translate(tn_builder *b, void *closure, tn_value old, const tn_value *replacements)
{
    const appending *job = closure;
    const tn_growth *growth = job->growths[old->id];
    if (!growth)
        return NULL;
    ptrdiff_t state = growth - job->first;
    tn_value whole;
    if (old->primitive == TN_INPUT) {
        tn_shape shape = tn_shape_of(old);
        shape.dims[growth->axis] = growth->capacity;
        whole = job->rooms[state] = tn_graph_input(b, growth->input, old->dtype, &shape);
    } else {
        whole = job->appends[state] = append(b, job->rooms[state], old, replacements);
    }
    return tn_slice(b, whole, growth->axis, b->sizes->zero, 1, old->dims[growth->axis]);
}

const tn_graph *tn_append_in_place(const tn_graph *graph, tn_growth *growths, int count)
{
    appending job = {TN_NEW(graph->arena, tn_growth *, graph->nodes.count), growths,
                     TN_NEW(graph->arena, tn_value, count), TN_NEW(graph->arena, tn_value, count)};
    bool found = false;
    for (tn_growth *growth = growths; growth < growths + count; growth++) {
        tn_value next = graph->body.results.items[growth->result];
        if (next->primitive != TN_CONCAT || tn_depends_on_data(next) ||
            next->inputs[0]->primitive != TN_INPUT || next->inputs[0]->attributes.index != growth->input)
            continue;
        growth->axis = next->attributes.axis;
        growth->length = tn_size_resolve(graph->sizes, next->dims[growth->axis]);
        growth->capacity =
            tn_size_input_symbol(graph->sizes, tn_format(graph->arena, "room#%d", growth->input), 2,
                                 TN_MAX_ELEMENTS, growth->length->example + 1);
        job.growths[next->id] = job.growths[next->inputs[0]->id] = growth;
        found = true;
    }
    if (!found)
        return graph;
    tn_graph *grown = tn_translate(graph, translate, &job);
    for (int state = 0; state < count; state++) {
        if (job.appends[state])
            grown->body.results.items[growths[state].result] = job.appends[state];
    }
    return grown;
}
