/* Local rewrites. Each gives the same bits for every input, NaN and infinities included, and together they
 * bring the exporters' many spellings towards one. */
#include <math.h>

#include "passes/passes.h"
#include "passes/rewrite.h"

/* Splitting a concat again would otherwise cost the square of its pieces. */
#define MOST_SEARCHED_PIECES 256

/* ---- Views ---- */

static tn_value compose_views(tn_builder *b, tn_value outer_node)
{
    tn_sizes *s = b->sizes;
    tn_value middle = outer_node->inputs[0];
    tn_view outer = tn_view_of(outer_node), inner = tn_view_of(middle), both = inner;
    both.shape = outer.shape;
    for (int axis = 0; axis < middle->rank; axis++) {
        int source = inner.source_axes[axis];
        if (source != TN_BROADCAST)
            both.starts[source] = tn_size_add(s, both.starts[source],
                                              tn_size_multiply(s, inner.steps[axis], outer.starts[axis]));
    }
    for (int axis = 0; axis < outer_node->rank; axis++) {
        int through = outer.source_axes[axis];
        both.source_axes[axis] = through == TN_BROADCAST ? TN_BROADCAST : inner.source_axes[through];
        both.steps[axis] =
            through == TN_BROADCAST ? s->zero : tn_size_multiply(s, outer.steps[axis], inner.steps[through]);
    }
    return tn_apply_view(b, middle->inputs[0], &both);
}

/* A view that stays inside one piece of a concat needs only that piece. */
static tn_value view_of_piece(tn_builder *b, tn_value node)
{
    tn_sizes *s = b->sizes;
    tn_value concat = node->inputs[0];
    tn_view view = tn_view_of(node);
    int joined = concat->attributes.axis;
    tn_size span = s->one;
    for (int axis = 0; axis < node->rank; axis++) {
        if (view.source_axes[axis] != joined)
            continue;
        if (!tn_size_at_most(s, s->zero, view.steps[axis]))
            return node;
        span = tn_size_add(s, span,
                           tn_size_multiply(s, view.steps[axis], tn_size_plus(s, node->dims[axis], -1)));
    }
    int count = concat->input_count < MOST_SEARCHED_PIECES ? concat->input_count : MOST_SEARCHED_PIECES;
    for (int i = 0; i < count && tn_size_at_most(s, s->zero, view.starts[joined]); i++) {
        tn_size length = concat->inputs[i]->dims[joined];
        if (tn_size_at_most(s, tn_size_add(s, view.starts[joined], span), length))
            return tn_apply_view(b, concat->inputs[i], &view);
        view.starts[joined] = tn_size_subtract(s, view.starts[joined], length);
    }
    return node;
}

static tn_value spread(tn_builder *b, tn_value x, tn_value like)
{
    tn_shape shape = tn_shape_of(like);
    return tn_broadcast_to(b, x, &shape);
}

static tn_value simplify_movement(tn_builder *b, tn_value node)
{
    tn_value source = node->inputs[0];
    tn_scalar value;
    if (source->rank > 0 && tn_is_uniform(b->sizes, source, &value))
        return spread(b, tn_scalar_constant(b, node->dtype, value), node);
    if (node->primitive == TN_VIEW && source->primitive == TN_VIEW)
        return compose_views(b, node);
    if (tn_keeps_order(b->sizes, node) && tn_keeps_order(b->sizes, source)) {
        tn_shape shape = tn_shape_of(node);
        return tn_reshape_unchecked(b, source->inputs[0], &shape);
    }
    return node->primitive == TN_VIEW && source->primitive == TN_CONCAT ? view_of_piece(b, node) : node;
}

/* ---- Work that is the same along an axis is done once, and then broadcast ---- */

tn_axes tn_repeated_axes(tn_builder *b, tn_value x)
{
    tn_scalar value;
    bool uniform = x->primitive == TN_CONSTANT && tn_is_uniform(b->sizes, x, &value);
    tn_axes axes = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        bool repeats =
            uniform || (x->primitive == TN_VIEW && x->attributes.source_axes[axis] == TN_BROADCAST);
        axes |= repeats && !tn_size_is(b->sizes, x->dims[axis], 1) ? TN_AXIS(axis) : 0;
    }
    return axes;
}

/* For a node whose inputs from `first` on have its shape, and are all that varies along `axes`. */
static tn_value hoist_broadcast(tn_builder *b, tn_value node, int first, tn_axes axes)
{
    for (int i = first; i < node->input_count; i++)
        axes &= tn_repeated_axes(b, node->inputs[i]);
    if (!axes)
        return node;
    tn_view narrow = tn_identity_view(b, node);
    for (int axis = 0; axis < node->rank; axis++) {
        if (axes & TN_AXIS(axis))
            narrow.shape.dims[axis] = b->sizes->one;
    }
    tn_value inputs[TN_MAX_RANK + 1];
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = i < first ? node->inputs[i] : tn_apply_view(b, node->inputs[i], &narrow);
    tn_node sketch = *node;
    sketch.dims = narrow.shape.dims;
    return spread(b, tn_remake(b, &sketch, inputs), node);
}

/* ---- Elementwise ---- */

/* Whether combining with `x` changes nothing. Adding 0.0 does: it turns -0.0 into 0.0. */
static bool is_neutral(tn_builder *b, tn_function function, tn_value x)
{
    double zero;
    switch (function) {
    case TN_ADD:
    case TN_SUB:
        if (tn_is_uniform_real(b, x, &zero))
            return zero == 0 && (signbit(zero) != 0) == (function == TN_ADD);
        return tn_is_all(b, x, 0);
    case TN_MUL:
    case TN_DIV:
    case TN_POW: return tn_is_all(b, x, 1);
    case TN_AND: return x->dtype == TN_BOOL && tn_is_all(b, x, 1);
    case TN_OR:
    case TN_XOR: return tn_is_all(b, x, 0);
    default: return false;
    }
}

static bool holds_coordinates(tn_value x)
{
    return tn_beneath_views(x)->primitive == TN_IOTA;
}

static tn_value simplify_function(tn_builder *b, tn_value node)
{
    tn_function function = node->attributes.function;
    tn_value x = node->inputs[0], y = node->inputs[node->input_count > 1];
    bool commutes = function != TN_SUB && function != TN_DIV && function != TN_POW;
    tn_scalar condition;
    if (node->input_count == 2 && is_neutral(b, function, y))
        return x;
    if (node->input_count == 2 && commutes && is_neutral(b, function, x))
        return y;
    if ((function == TN_NEG || function == TN_NOT) && tn_is_function(x, function))
        return x->inputs[0];
    if (function == TN_POW && tn_is_all(b, y, 2))
        return tn_binary(b, TN_MUL, x, x);
    if (function == TN_CAST && tn_is_function(x, TN_CAST) && tn_cast_is_exact(x->inputs[0]->dtype, x->dtype))
        return tn_cast(b, x->inputs[0], node->dtype);
    if (function == TN_SELECT && tn_is_uniform(b->sizes, x, &condition))
        return node->inputs[condition.integer ? 1 : 2];
    if (function == TN_SELECT && y == node->inputs[2])
        return y;
    if (function == TN_LESS_EQUAL && holds_coordinates(y) && tn_is_all(b, x, 0))
        return spread(b, tn_integer(b, TN_BOOL, 1), node);
    return hoist_broadcast(b, node, 0, ~(tn_axes)0);
}

/* ---- Gather ---- */

static tn_value simplify_gather(tn_builder *b, tn_value node)
{
    /* Convert the few elements that are picked, not all of the data. */
    tn_value data = node->inputs[0];
    bool moved = tn_only_moves(data);
    tn_value cast = moved ? data->inputs[0] : data;
    if (tn_is_function(cast, TN_CAST)) {
        tn_value inputs[TN_MAX_RANK + 1];
        memcpy(inputs, node->inputs, (size_t)node->input_count * sizeof(tn_value));
        tn_node movement = *data, gather = *node;
        movement.dtype = gather.dtype = cast->inputs[0]->dtype;
        inputs[0] = moved ? tn_remake(b, &movement, cast->inputs) : cast->inputs[0];
        return tn_cast(b, tn_remake(b, &gather, inputs), node->dtype);
    }
    tn_axes unfollowed = ~(tn_axes)0;
    for (int axis = 0; axis < data->rank; axis++) {
        if (node->attributes.gather.follows[axis] != TN_INDEXED)
            unfollowed &= ~TN_AXIS(node->attributes.gather.follows[axis]);
    }
    return hoist_broadcast(b, node, 1, unfollowed);
}

tn_value tn_simplify_node(tn_builder *b, tn_value node)
{
    switch (node->primitive) {
    case TN_VIEW:
    case TN_RESHAPE: return simplify_movement(b, node);
    case TN_ELEMENTWISE: return simplify_function(b, node);
    case TN_GATHER: return simplify_gather(b, node);
    default: return node;
    }
}

const tn_graph *tn_simplify(const tn_graph *graph)
{
    return tn_rewrite(graph, tn_simplify_node, NULL);
}
