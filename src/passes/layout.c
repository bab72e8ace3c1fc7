/* Channels last. ONNX keeps each channel of an image in a plane of its own, but a convolution wants the
 * channels of one pixel side by side: a window is then a few runs of memory, and needs no gathering.
 *
 * So each convolution is *turned*: it reads and gives channels last, between two permutations. That alone
 * would cost two copies. But a node that reads a turned value is turned too, and the permutations between
 * them cancel as views compose. Those that remain are at the model's edges, where they fuse into a
 * neighbouring kernel. */
#include "passes/passes.h"
#include "passes/rewrite.h"

#define NO_AXIS (-1)

/* Where `axis` is once `channels` has been moved to the end. */
static int turned_axis(int axis, int channels, int rank)
{
    return axis == channels ? rank - 1 : axis - (axis > channels);
}

static tn_shape turned_shape(tn_value x, int channels)
{
    tn_shape shape = {x->rank};
    for (int axis = 0; axis < x->rank; axis++)
        shape.dims[turned_axis(axis, channels, x->rank)] = x->dims[axis];
    return shape;
}

static tn_value turn(tn_builder *b, tn_value x, int channels)
{
    int order[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        order[turned_axis(axis, channels, x->rank)] = axis;
    return tn_permute(b, x, order);
}

static tn_value turn_back(tn_builder *b, tn_value x, int channels)
{
    int order[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        order[axis] = turned_axis(axis, channels, x->rank);
    return tn_permute(b, x, order);
}

/* ---- Following the channels ---- */

static int channels_of_view(tn_value view, int source_channels)
{
    int found = NO_AXIS, count = 0;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->attributes.source_axes[axis] == source_channels) {
            found = axis;
            count++;
        }
    }
    return count == 1 ? found : NO_AXIS;
}

/* A reshape keeps the channels if it only regroups the axes before them, and those after them. */
static int channels_of_reshape(tn_sizes *sizes, tn_value reshape, int source_channels)
{
    tn_value source = reshape->inputs[0];
    tn_size before = tn_size_product(sizes, source->dims, source_channels);
    for (int axis = 0; axis < reshape->rank; axis++) {
        if (tn_size_equal(sizes, reshape->dims[axis], source->dims[source_channels]) &&
            tn_size_equal(sizes, tn_size_product(sizes, reshape->dims, axis), before))
            return axis;
    }
    return NO_AXIS;
}

/* The axis of `x` that had better be last in memory, given those of earlier nodes. */
static int find_channels(tn_sizes *sizes, tn_value x, const int *channels)
{
    int first = x->input_count ? channels[x->inputs[0]->id] : NO_AXIS;
    switch (x->primitive) {
    case TN_CONVOLUTION:
    case TN_BYTE_CONVOLUTION: return 1;
    case TN_REDUCE: return first;
    case TN_VIEW: return first == NO_AXIS ? NO_AXIS : channels_of_view(x, first);
    case TN_RESHAPE: return first == NO_AXIS ? NO_AXIS : channels_of_reshape(sizes, x, first);
    case TN_GATHER:
        return first == NO_AXIS || x->attributes.gather.follows[first] == TN_INDEXED
                   ? NO_AXIS
                   : x->attributes.gather.follows[first];
    case TN_ELEMENTWISE:
    case TN_CONCAT:
        for (int i = 1; i < x->input_count && first == NO_AXIS; i++)
            first = channels[x->inputs[i]->id];
        return first;
    default: return NO_AXIS;
    }
}

/* ---- Turning nodes ---- */

/* Whether each pixel of the result comes from the same pixel of the input, and from all its channels. */
static bool is_pointwise(tn_sizes *sizes, tn_value convolution)
{
    bool found = convolution->attributes.convolution.groups == 1;
    for (int i = 0; i < convolution->rank - 2; i++)
        found &= tn_size_is(sizes, convolution->inputs[1]->dims[2 + i], 1) &&
                 convolution->attributes.convolution.strides[i] == 1;
    for (int i = 0; i < convolution->size_count; i++)
        found &= tn_size_is(sizes, convolution->sizes[i], 0);
    return found;
}

static tn_value multiply_pixels(tn_builder *b, tn_value convolution, const tn_value *inputs,
                                const tn_shape *shape)
{
    tn_value matrices[4] = {0};
    for (int i = 0; i < convolution->input_count; i++)
        matrices[i] = i % 2 ? tn_swap_axes(b, tn_as_rows(b, inputs[i]), 0, 1) : tn_as_rows(b, inputs[i]);
    tn_value product =
        tn_multiplies_bytes(convolution)
            ? tn_byte_matmul(b, (tn_bytes){matrices[0], matrices[2]}, (tn_bytes){matrices[1], matrices[3]})
            : tn_matmul(b, matrices[0], matrices[1]);
    return tn_reshape_unchecked(b, product, shape);
}

static void turn_attributes(tn_node *node, int channels, int source_channels)
{
    tn_attributes before = node->attributes, *after = &node->attributes;
    if (tn_is_convolution(node)) {
        after->convolution.channels_last = true;
    } else if (node->primitive == TN_CONCAT) {
        after->axis = turned_axis(before.axis, channels, node->rank);
    } else if (node->primitive == TN_REDUCE) {
        after->reduce.axes = 0;
        for (int axis = 0; axis < node->rank; axis++)
            after->reduce.axes |= (before.reduce.axes >> axis & 1) << turned_axis(axis, channels, node->rank);
    } else if (node->primitive == TN_GATHER) {
        /* The data's channels are not indexed, so its indexed axes keep their order. */
        for (int axis = 0, rank = node->inputs[0]->rank; axis < rank; axis++) {
            int follows = (int)before.gather.follows[axis];
            after->gather.follows[turned_axis(axis, source_channels, rank)] =
                (int8_t)(follows == TN_INDEXED ? TN_INDEXED : turned_axis(follows, channels, node->rank));
        }
    }
}

typedef struct turning {
    const tn_target *target;
    const int *channels; /* by id */
} turning;

static tn_value translate(tn_builder *b, void *closure, tn_value old, const tn_value *replacements)
{
    const turning *job = closure;
    const int *all_channels = job->channels;
    int channels = all_channels[old->id];
    if (channels == NO_AXIS || old->primitive == TN_VIEW)
        return NULL;
    bool changes_axes = old->primitive == TN_RESHAPE || old->primitive == TN_GATHER;
    int source_channels = changes_axes ? all_channels[old->inputs[0]->id] : channels;
    tn_value *inputs = TN_NEW(b->arena, tn_value, old->input_count);
    for (int i = 0; i < old->input_count; i++)
        inputs[i] = turn(b, replacements[old->inputs[i]->id], i == 0 ? source_channels : channels);

    tn_shape shape = turned_shape(old, channels);
    if (tn_is_convolution(old) && !job->target->keeps_pointwise_convolutions && is_pointwise(b->sizes, old))
        return turn_back(b, multiply_pixels(b, old, inputs, &shape), channels);
    if (old->primitive == TN_RESHAPE)
        return turn_back(b, tn_reshape_unchecked(b, inputs[0], &shape), channels);
    tn_node node = *old;
    node.dims = shape.dims;
    turn_attributes(&node, channels, source_channels);
    return turn_back(b, tn_remake(b, &node, inputs), channels);
}

const tn_graph *tn_put_channels_last(const tn_graph *graph, const tn_target *target)
{
    int *channels = TN_NEW(graph->arena, int, graph->nodes.count);
    const int *uses = tn_count_uses(graph);
    bool found = false;
    for (int id = 0; id < graph->nodes.count; id++) {
        channels[id] = uses[id] ? find_channels(graph->sizes, graph->nodes.items[id], channels) : NO_AXIS;
        found |= channels[id] != NO_AXIS;
    }
    return found ? tn_translate(graph, translate, &(turning){target, channels}) : graph;
}
