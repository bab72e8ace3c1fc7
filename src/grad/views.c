/* The gradient of a view: each element of the source gets the sum over the places that read it.
 *
 * Broadcast axes are summed and the others put back in the source's order. Then each axis of the source is
 * undone by the cheapest method that fits it. */
#include "grad/tape.h"

/* How a view moves along one axis of its source. Its `count` axes that do lie together in the gradient. */
typedef struct movement {
    int axis;
    tn_size length, start;
    int count;
    tn_size steps[TN_MAX_RANK];
} movement;

bool tn_lies_transposed(tn_value x)
{
    return x->primitive == TN_VIEW && x->rank >= 2 &&
           x->attributes.source_axes[x->rank - 1] != TN_BROADCAST &&
           x->attributes.source_axes[x->rank - 1] < x->attributes.source_axes[x->rank - 2];
}

/* Sums the broadcast axes, and orders the others by their source. An axis of the source that the view does
 * not move along gets one of size 1. */
static tn_value group_axes(tn_builder *b, tn_value source, const tn_view *view, tn_value g, movement *moves)
{
    tn_axes repeated = 0;
    for (int axis = 0; axis < g->rank; axis++)
        repeated |= view->source_axes[axis] == TN_BROADCAST ? TN_AXIS(axis) : 0;
    g = tn_reduce(b, TN_ADD, g, repeated);
    tn_view grouped = tn_identity_view(b, g);
    grouped.shape.rank = 0;
    for (int from = 0; from < source->rank; from++) {
        movement *move = &moves[from];
        *move = (movement){from, source->dims[from], view->starts[from]};
        for (int axis = 0; axis <= g->rank; axis++) {
            bool is_own = axis < g->rank && view->source_axes[axis] == from;
            if (!is_own && (axis < g->rank || move->count > 0))
                continue;
            tn_append_dim(b, &grouped.shape, is_own ? g->dims[axis] : b->sizes->one);
            grouped.source_axes[grouped.shape.rank - 1] = is_own ? axis : TN_BROADCAST;
            grouped.steps[grouped.shape.rank - 1] = b->sizes->one;
            move->steps[move->count++] = is_own ? view->steps[axis] : b->sizes->one;
        }
    }
    return tn_apply_view(b, g, &grouped);
}

/* The gradient's shape once `move` is undone. */
static tn_shape undone_shape(tn_builder *b, tn_value g, const movement *move)
{
    tn_shape shape = {0};
    for (int axis = 0; axis < g->rank; axis++) {
        if (axis <= move->axis || axis >= move->axis + move->count)
            tn_append_dim(b, &shape, axis == move->axis ? move->length : g->dims[axis]);
    }
    return shape;
}

/* start + Σ step · coordinate, over a shape that has an axis for each of the movement's. */
static tn_value positions(tn_builder *b, const movement *move, const tn_shape *shape, int left_out)
{
    tn_value sum = tn_broadcast_to(b, tn_size_scalar(b, move->start), shape);
    for (int i = 0; i < move->count; i++) {
        if (i == left_out)
            continue;
        tn_value coordinates = tn_coordinates(b, shape, i);
        sum = tn_binary(b, TN_ADD, sum, tn_binary(b, TN_MUL, coordinates, tn_size_scalar(b, move->steps[i])));
    }
    return sum;
}

static tn_shape moving_shape(tn_value g, const movement *move)
{
    tn_shape shape = {.rank = move->count};
    memcpy(shape.dims, g->dims + move->axis, (size_t)move->count * sizeof(tn_size));
    return shape;
}

/* Lines up a tensor over the movement's axes with the gradient. */
static tn_value lined_up(tn_builder *b, tn_value x, tn_value g, const movement *move)
{
    return tn_unsqueeze(b, x, TN_AXIS(g->rank - move->axis) - TN_AXIS(move->count));
}

/* For strides and windows. The longest of the view's axes gives way to the source's, and each element looks
 * up the place on it, if there is one, that reads it at each coordinate of the others. */
static tn_value undo_by_gather(tn_builder *b, tn_value g, const movement *move)
{
    tn_shape own = moving_shape(g, move), shape = tn_shape_of(g), undone = undone_shape(b, g, move);
    int longest = 0, follows[TN_MAX_RANK];
    for (int i = 1; i < move->count; i++)
        longest = own.dims[i]->example > own.dims[longest]->example ? i : longest;
    tn_size limit = own.dims[longest];
    if (!tn_size_ask_at_most(b->sizes, b->sizes->one, limit))
        return tn_zeros(b, g->dtype, &undone);
    own.dims[longest] = shape.dims[move->axis + longest] = move->length;

    tn_value others = positions(b, move, &own, longest), step = tn_size_scalar(b, move->steps[longest]);
    tn_value distance = tn_binary(b, TN_SUB, tn_coordinates(b, &own, longest), others);
    tn_value index = tn_binary(b, TN_MAX, tn_binary(b, TN_DIV, distance, step), tn_integer(b, TN_I64, 0));
    index = tn_binary(b, TN_MIN, index, tn_size_scalar(b, tn_size_plus(b->sizes, limit, -1)));
    tn_value is_read =
        lined_up(b, tn_binary(b, TN_EQUAL, tn_binary(b, TN_MUL, index, step), distance), g, move);
    index = lined_up(b, index, g, move);
    for (int axis = 0; axis < g->rank; axis++)
        follows[axis] = axis == move->axis + longest ? TN_INDEXED : axis;
    tn_value terms = tn_gather(b, g, follows, &index, &shape, false);
    terms = tn_keep_where(b, is_read, terms, 0);
    tn_axes summed = (TN_AXIS(move->count) - 1 - TN_AXIS(longest)) << move->axis;
    return tn_reshape_unchecked(b, tn_reduce(b, TN_ADD, terms, summed), &undone);
}

/* For whatever only the run can tell. */
static tn_value undo_by_scatter(tn_builder *b, tn_value g, const movement *move)
{
    tn_shape own = moving_shape(g, move), undone = undone_shape(b, g, move);
    tn_value index = lined_up(b, positions(b, move, &own, -1), g, move);
    int follows[TN_MAX_RANK];
    for (int axis = 0; axis < undone.rank; axis++)
        follows[axis] = axis < move->axis ? axis : axis == move->axis ? TN_INDEXED : axis + move->count - 1;
    return tn_scatter(b, TN_ADD, tn_zeros(b, g->dtype, &undone), follows, &index, g, false);
}

static bool is_regular(tn_builder *b, tn_value g, const movement *move)
{
    bool regular = !move->start->from_data && !move->length->from_data;
    for (int i = 0; i < move->count; i++) {
        int64_t step;
        regular &= !g->dims[move->axis + i]->from_data &&
                   tn_size_is_constant(b->sizes, move->steps[i], &step) && step != 0;
    }
    return regular;
}

/* Whether the view reads one stretch of the axis. If it does so backwards, the gradient is turned round. */
static bool is_stretch(tn_builder *b, tn_value *g, movement *move)
{
    tn_sizes *s = b->sizes;
    tn_size count = (*g)->dims[move->axis];
    if (move->count != 1)
        return false;
    if (tn_size_is(s, move->steps[0], -1)) {
        tn_size last = tn_size_plus(s, count, -1);
        *g = tn_slice(b, *g, move->axis, last, -1, count);
        move->start = tn_size_subtract(s, move->start, last);
        move->steps[0] = s->one;
    }
    /* A stretch of no elements may start anywhere. */
    return tn_size_is(s, move->steps[0], 1) && tn_size_ask_at_most(s, s->zero, move->start) &&
           tn_size_ask_at_most(s, tn_size_add(s, move->start, count), move->length);
}

void tn_view_rule(tn_tape *t, tn_value source, const tn_view *view, tn_value gradient)
{
    tn_builder *b = t->b;
    movement moves[TN_MAX_RANK];
    tn_piece piece = {group_axes(b, source, view, gradient, moves), .axis = -1};
    for (movement *move = moves; move < moves + source->rank; move++) {
        if (!is_stretch(b, &piece.gradient, move)) {
            bool regular = is_regular(b, piece.gradient, move);
            piece.gradient = (regular ? undo_by_gather : undo_by_scatter)(b, piece.gradient, move);
        } else if (!tn_size_equal(b->sizes, piece.gradient->dims[move->axis], move->length)) {
            if (piece.axis >= 0)
                piece.gradient = tn_piece_in_place(b, piece, source->dims[piece.axis]);
            piece.axis = move->axis;
            piece.start = move->start;
        }
    }
    if (piece.axis >= 0)
        tn_add_piece(t, source, piece);
    else
        tn_add_gradient(t, source, piece.gradient);
}
