/* The gradients of the primitives that combine elements: reductions and scatters, and gathers, whose gradient
 * does. Extremes are found again from the very values that they are compared with, which may have been
 * computed again, and then need not have the forward pass's last bit. */
#include "grad/tape.h"

/* ---- Products. Dividing by an element fails if it is 0, so zeros are counted apart. ---- */

typedef struct factors {
    tn_value nonzero; /* with 1 for each 0 */
    tn_value zeros;   /* 1 for each 0, and 0 elsewhere */
} factors;

static factors split_factors(tn_builder *b, tn_value x)
{
    x = tn_widen(b, x);
    tn_value is_zero = tn_binary_scalar(b, TN_EQUAL, x, 0);
    factors split = {tn_select(b, is_zero, tn_real(b, x->dtype, 1), x)};
    split.zeros = tn_cast(b, is_zero, x->dtype);
    return split;
}

/* `all` is the product, and the sum, over the group that each of `own` is in. */
static tn_value product_gradient(tn_builder *b, factors own, factors all, tn_value g)
{
    tn_value others = tn_binary(b, TN_DIV, all.nonzero, own.nonzero);
    others = tn_keep_where(b, tn_binary(b, TN_EQUAL, all.zeros, own.zeros), others, 0);
    return tn_binary(b, TN_MUL, tn_widen(b, g), others);
}

/* ---- Reductions ---- */

/* Each element's place in its row. */
static tn_value places_along(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_shape shape = tn_shape_of(x);
    for (int axis = 0; axis < x->rank; axis++)
        shape.dims[axis] = axes & TN_AXIS(axis) ? x->dims[axis] : b->sizes->one;
    return tn_reshape_unchecked(b, tn_iota(b, tn_size_of_axes(b->sizes, x, axes)), &shape);
}

static tn_value extreme_gradient(tn_builder *b, tn_value node, tn_value x, tn_value g)
{
    tn_axes axes = node->attributes.reduce.axes;
    tn_value found = tn_attains(b, x, tn_reduce(b, node->attributes.reduce.function, x, axes));
    if (node->attributes.reduce.first_wins) {
        tn_value places = places_along(b, x, axes);
        tn_value candidates = tn_select(b, found, places, tn_integer(b, TN_I64, INT64_MAX));
        return tn_keep_where(b, tn_binary(b, TN_EQUAL, places, tn_reduce(b, TN_MIN, candidates, axes)), g, 0);
    }
    g = tn_widen(b, g);
    tn_value count = tn_reduce(b, TN_ADD, tn_cast(b, found, g->dtype), axes);
    return tn_keep_where(b, found, tn_binary(b, TN_DIV, g, count), 0);
}

void tn_reduce_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    tn_value x = node->inputs[0];
    tn_axes axes = node->attributes.reduce.axes;
    if (node->attributes.reduce.function == TN_ADD) {
        tn_shape shape = tn_shape_of(x);
        tn_add_gradient(t, x, tn_broadcast_to(b, gradient, &shape));
    } else if (node->attributes.reduce.function == TN_MUL) {
        factors own = split_factors(b, tn_saved(t, x)), all = {tn_reduce(b, TN_MUL, own.nonzero, axes)};
        all.zeros = tn_reduce(b, TN_ADD, own.zeros, axes);
        tn_add_gradient(t, x, product_gradient(b, own, all, gradient));
    } else {
        tn_add_gradient(t, x, extreme_gradient(b, node, tn_saved(t, x), gradient));
    }
}

/* ---- Gathers ---- */

/* It scatters onto the gradient so far, so that tied embeddings need no second tensor of their size. */
void tn_gather_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_value data = node->inputs[0], indices[TN_MAX_RANK];
    int follows[TN_MAX_RANK];
    for (int axis = 0; axis < data->rank; axis++)
        follows[axis] = (int)node->attributes.gather.follows[axis];
    for (int i = 1; i < node->input_count; i++)
        indices[i - 1] = tn_saved(t, node->inputs[i]);
    tn_value base = tn_gradient_or_zeros(t, data), updates = tn_cast(t->b, gradient, base->dtype);
    t->adjoints[data->id].sum =
        tn_scatter(t->b, TN_ADD, base, follows, indices, updates, node->attributes.gather.wraps);
}

/* ---- Scatters. Each function writes the gradient of the base, and then that of the updates. ---- */

static tn_value scatter_rows(tn_builder *b, tn_function function, tn_value base, tn_value updates,
                             tn_value rows)
{
    tn_value index = tn_unsqueeze(b, rows, TN_AXIS(1));
    return tn_scatter(b, function, base, (int[]){TN_INDEXED, 1}, &index, updates, false);
}

/* A row's gradient goes to the last update that replaced it. */
static void replacement_gradients(tn_builder *b, tn_value rows, tn_value *gradients)
{
    tn_value numbers = tn_unsqueeze(b, tn_iota(b, rows->dims[0]), TN_AXIS(1)),
             none = tn_integer(b, TN_I64, -1);
    tn_value untouched = tn_broadcast_to(b, none, &(tn_shape){2, {gradients[0]->dims[0], b->sizes->one}});
    tn_value last = scatter_rows(b, TN_MAX, untouched, numbers, rows);
    gradients[0] = tn_keep_where(b, tn_binary(b, TN_EQUAL, last, none), gradients[0], 0);
    gradients[1] =
        tn_keep_where(b, tn_binary(b, TN_EQUAL, tn_take(b, last, rows, 0), numbers), gradients[1], 0);
}

static void product_gradients(tn_builder *b, const tn_value *operands, tn_value rows, tn_value *gradients)
{
    factors base = split_factors(b, operands[0]), updates = split_factors(b, operands[1]);
    factors all = {scatter_rows(b, TN_MUL, base.nonzero, updates.nonzero, rows)};
    all.zeros = scatter_rows(b, TN_ADD, base.zeros, updates.zeros, rows);
    gradients[0] = product_gradient(b, base, all, gradients[0]);
    all.nonzero = tn_take(b, all.nonzero, rows, 0);
    all.zeros = tn_take(b, all.zeros, rows, 0);
    gradients[1] = product_gradient(b, updates, all, gradients[1]);
}

static void extreme_gradients(tn_builder *b, tn_function function, const tn_value *operands, tn_value rows,
                              tn_value *gradients)
{
    tn_value extremes = scatter_rows(b, function, operands[0], operands[1], rows), found[2], ones[2];
    for (int i = 0; i < 2; i++) {
        found[i] = tn_attains(b, operands[i], i ? tn_take(b, extremes, rows, 0) : extremes);
        ones[i] = tn_cast(b, found[i], extremes->dtype);
    }
    tn_value counts = scatter_rows(b, TN_ADD, ones[0], ones[1], rows);
    for (int i = 0; i < 2; i++)
        gradients[i] = tn_keep_where(
            b, found[i], tn_binary(b, TN_DIV, gradients[i], i ? tn_take(b, counts, rows, 0) : counts), 0);
}

void tn_scatter_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_builder *b = t->b;
    tn_function function = node->attributes.function;
    tn_value rows = tn_saved(t, node->inputs[2]), gradients[] = {gradient, tn_take(b, gradient, rows, 0)};
    if (function == TN_SELECT) {
        replacement_gradients(b, rows, gradients);
    } else if (function != TN_ADD) {
        tn_value operands[2] = {tn_saved(t, node->inputs[0])};
        operands[1] = tn_saved(t, node->inputs[1]);
        if (function == TN_MUL)
            product_gradients(b, operands, rows, gradients);
        else
            extreme_gradients(b, function, operands, rows, gradients);
    }
    for (int i = 0; i < 2; i++)
        tn_add_gradient(t, node->inputs[i], gradients[i]);
}
