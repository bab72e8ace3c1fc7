/* Builders of the primitives that devices run by routines of their own: scatter, scan and sort. Each takes
 * one layout and four types, so that there are few routines. */
#include "ir/builder.h"

static tn_dtype routine_dtype(tn_dtype dtype)
{
    return tn_is_float(dtype) ? tn_compute_dtype(dtype) : dtype == TN_U64 ? TN_U64 : TN_I64;
}

tn_value tn_scan(tn_builder *b, tn_function function, tn_value x, int axis)
{
    tn_shape shape = tn_shape_of(x), lines = {3, {tn_size_product(b->sizes, x->dims, axis), x->dims[axis]}};
    lines.dims[2] = tn_size_product(b->sizes, x->dims + axis + 1, x->rank - axis - 1);
    tn_value held = tn_reshape_unchecked(b, tn_cast(b, x, routine_dtype(x->dtype)), &lines);
    tn_node sketch = tn_sketch(TN_SCAN, held->dtype, 3, lines.dims, &held, 1);
    sketch.attributes.function = function;
    return tn_cast(b, tn_reshape_unchecked(b, tn_add_node(b, &sketch), &shape), x->dtype);
}

tn_value tn_sort(tn_builder *b, tn_value x, int axis, tn_size count, bool descending)
{
    int last = x->rank - 1;
    tn_value keys = tn_swap_axes(b, tn_cast(b, x, routine_dtype(x->dtype)), axis, last);
    tn_shape shape = tn_shape_of(keys),
             rows = {2, {tn_size_product(b->sizes, keys->dims, last), x->dims[axis]}};
    keys = tn_reshape_unchecked(b, keys, &rows);
    shape.dims[last] = rows.dims[1] = count;
    tn_node sketch = tn_sketch(TN_SORT, TN_I64, 2, rows.dims, &keys, 1);
    sketch.attributes.descending = descending;
    return tn_swap_axes(b, tn_reshape_unchecked(b, tn_add_node(b, &sketch), &shape), axis, last);
}

/* ---- Scatter. Finding and checking the rows is ordinary elementwise work. ---- */

static tn_value scatter_rows(tn_builder *b, tn_function function, tn_value base, tn_value updates,
                             tn_value rows)
{
    tn_dtype held = routine_dtype(base->dtype);
    tn_value inputs[3] = {tn_cast(b, base, held), NULL, rows};
    inputs[1] = tn_cast(b, updates, held);
    tn_node sketch = tn_sketch(TN_SCATTER, held, 2, base->dims, inputs, 3);
    sketch.attributes.function = function;
    return tn_cast(b, tn_add_node(b, &sketch), base->dtype);
}

/* Whether an index is the same all along an axis of the updates. */
static bool repeats_along(tn_builder *b, tn_value index, int axis)
{
    return tn_size_is(b->sizes, index->dims[axis], 1) ||
           (index->primitive == TN_VIEW && index->attributes.source_axes[axis] == TN_BROADCAST);
}

/* How many of the last axes the updates take whole, at one index. */
static int count_column_axes(tn_builder *b, tn_value base, const int *follows, const tn_value *indices,
                             int index_count, tn_value updates)
{
    int count = 0;
    for (; count < base->rank && count < updates->rank; count++) {
        int axis = base->rank - 1 - count, own = updates->rank - 1 - count;
        bool whole = follows[axis] == own && tn_size_equal(b->sizes, base->dims[axis], updates->dims[own]);
        for (int i = 0; i < index_count; i++)
            whole &= repeats_along(b, indices[i], own);
        for (int earlier = 0; earlier < axis; earlier++)
            whole &= follows[earlier] != own;
        if (!whole)
            break;
    }
    return count;
}

/* An index as a coordinate of `shape`, which is its first axes. Gathering is what checks it. */
static tn_value checked_coordinate(tn_builder *b, tn_value index, const tn_shape *shape, tn_size limit,
                                   bool wraps)
{
    /* An axis that is dropped may be empty, so a broadcast is cut short rather than read. */
    bool is_view = index->primitive == TN_VIEW;
    tn_view first = is_view ? tn_view_of(index) : tn_identity_view(b, index);
    first.shape = *shape;
    index = tn_apply_view(b, is_view ? index->inputs[0] : index, &first);
    return tn_gather(b, tn_iota(b, limit), (int[]){TN_INDEXED}, &index, shape, wraps);
}

tn_value tn_scatter(tn_builder *b, tn_function function, tn_value base, const int *follows,
                    const tn_value *given_indices, tn_value updates, bool wraps)
{
    tn_sizes *s = b->sizes;
    if (updates->dtype != base->dtype)
        tn_fail(b, TENON_INVALID_MODEL, "the updates, %s, must have the type of the data, %s; add a Cast",
                tn_describe(b, updates), tn_describe(b, base));
    if (tn_static_count(s, updates) == 0)
        return base;
    tn_shape places = tn_shape_of(updates), whole = tn_shape_of(base);
    tn_value indices[TN_MAX_RANK];
    int index_count = 0;
    for (int axis = 0; axis < base->rank; axis++) {
        if (follows[axis] == TN_INDEXED) {
            indices[index_count] = tn_broadcast_to(b, given_indices[index_count], &places);
            index_count++;
        } else {
            tn_require_at_most(b, places.dims[follows[axis]], base->dims[axis],
                               "the updates must be no larger than the data on the other axes");
        }
    }
    int column_axes = count_column_axes(b, base, follows, indices, index_count, updates);
    int row_axes = base->rank - column_axes;
    places.rank -= column_axes;

    tn_value rows = tn_zeros(b, TN_I64, &places);
    for (int axis = 0, i = 0; axis < row_axes; axis++) {
        tn_value coordinate = follows[axis] == TN_INDEXED
                                  ? checked_coordinate(b, indices[i++], &places, base->dims[axis], wraps)
                                  : tn_coordinates(b, &places, follows[axis]);
        if (axis > 0)
            rows = tn_binary(b, TN_MUL, rows, tn_size_scalar(b, base->dims[axis]));
        rows = axis > 0 ? tn_binary(b, TN_ADD, rows, coordinate) : coordinate;
    }
    tn_size columns = tn_size_product(s, base->dims + row_axes, column_axes);
    tn_size count = tn_size_product(s, places.dims, places.rank);
    rows = tn_reshape_unchecked(b, rows, &(tn_shape){1, {count}});
    updates = tn_reshape_unchecked(b, updates, &(tn_shape){2, {count, columns}});
    base = tn_reshape_unchecked(b, base, &(tn_shape){2, {tn_size_product(s, base->dims, row_axes), columns}});
    return tn_reshape_unchecked(b, scatter_rows(b, function, base, updates, rows), &whole);
}
