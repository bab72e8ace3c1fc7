/* Builders of the primitives that only move data: views, reshape, concat and gather. */
#include "base/tensor.h"
#include "ir/builder.h"

/* Each broadcast of sizes from data nests a few choices more, and a size can nest only so deep. */
#define DEEPEST_BROADCAST_SIZE 64

tn_view tn_identity_view(tn_builder *b, tn_value x)
{
    tn_view view = {.shape = tn_shape_of(x)};
    for (int axis = 0; axis < x->rank; axis++) {
        view.source_axes[axis] = axis;
        view.steps[axis] = b->sizes->one;
        view.starts[axis] = b->sizes->zero;
    }
    return view;
}

tn_value tn_apply_view(tn_builder *b, tn_value x, const tn_view *view)
{
    int rank = view->shape.rank;
    tn_size sizes[2 * TN_MAX_RANK];
    tn_node sketch = tn_sketch(TN_VIEW, x->dtype, rank, view->shape.dims, &x, 1);
    for (int axis = 0; axis < rank; axis++) {
        /* One spelling for each map: an axis that never moves through the source is a broadcast. */
        bool moves = view->source_axes[axis] != TN_BROADCAST &&
                     !tn_size_is(b->sizes, view->shape.dims[axis], 1) &&
                     !tn_size_is(b->sizes, view->steps[axis], 0);
        sketch.attributes.source_axes[axis] = (int8_t)(moves ? view->source_axes[axis] : TN_BROADCAST);
        sizes[axis] = moves ? view->steps[axis] : b->sizes->zero;
    }
    for (int axis = 0; axis < x->rank; axis++)
        sizes[rank + axis] = view->starts[axis];
    sketch.sizes = sizes;
    sketch.size_count = rank + x->rank;
    return tn_has_shape(b->sizes, x, &view->shape) && tn_keeps_order(b->sizes, &sketch)
               ? x
               : tn_add_node(b, &sketch);
}

/* A view of `x` with no axes yet. */
static tn_view empty_view(tn_builder *b, tn_value x)
{
    tn_view view = tn_identity_view(b, x);
    view.shape.rank = 0;
    return view;
}

static void add_view_axis(tn_builder *b, tn_view *view, tn_size size, int source_axis, tn_size step)
{
    tn_append_dim(b, &view->shape, size);
    view->source_axes[view->shape.rank - 1] = source_axis;
    view->steps[view->shape.rank - 1] = step;
}

/* The reshape as a view, if it only adds and drops axes of size 1. Views compose, where reshapes do not. */
static bool reshape_as_view(tn_builder *b, tn_value x, const tn_shape *shape, tn_view *view)
{
    *view = empty_view(b, x);
    int from = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        bool unit = tn_size_is(b->sizes, shape->dims[axis], 1);
        while (!unit && from < x->rank && tn_size_is(b->sizes, x->dims[from], 1))
            from++;
        if (!unit && (from == x->rank || !tn_size_equal(b->sizes, shape->dims[axis], x->dims[from])))
            return false;
        add_view_axis(b, view, shape->dims[axis], unit ? TN_BROADCAST : from++, b->sizes->one);
    }
    return true;
}

tn_value tn_reshape_unchecked(tn_builder *b, tn_value x, const tn_shape *shape)
{
    tn_view view;
    if (reshape_as_view(b, x, shape, &view))
        return tn_apply_view(b, x, &view);
    tn_node sketch = tn_sketch(TN_RESHAPE, x->dtype, shape->rank, shape->dims, &x, 1);
    return tn_add_node(b, &sketch);
}

tn_value tn_reshape(tn_builder *b, tn_value x, const tn_shape *shape)
{
    for (int axis = 0; axis < shape->rank; axis++)
        tn_require_at_most(b, b->sizes->zero, shape->dims[axis], "a size must not be negative");
    tn_size count = tn_element_size_count(b->sizes, x);
    tn_require_equal(b, count, tn_size_product(b->sizes, shape->dims, shape->rank),
                     "a reshape must keep the number of elements");
    return tn_reshape_unchecked(b, x, shape);
}

tn_value tn_permute(tn_builder *b, tn_value x, const int *order)
{
    tn_view view = empty_view(b, x);
    for (int axis = 0; axis < x->rank; axis++)
        add_view_axis(b, &view, x->dims[order[axis]], order[axis], b->sizes->one);
    return tn_apply_view(b, x, &view);
}

tn_value tn_swap_axes(tn_builder *b, tn_value x, int first, int second)
{
    int order[TN_MAX_RANK];
    for (int axis = 0; axis < TN_MAX_RANK; axis++)
        order[axis] = axis == first ? second : axis == second ? first : axis;
    return tn_permute(b, x, order);
}

tn_value tn_unsqueeze(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_view view = empty_view(b, x);
    for (int axis = 0, from = 0; axis < x->rank + __builtin_popcount(axes); axis++) {
        bool added = axes & TN_AXIS(axis);
        add_view_axis(b, &view, added ? b->sizes->one : x->dims[from], added ? TN_BROADCAST : from,
                      b->sizes->one);
        from += !added;
    }
    return tn_apply_view(b, x, &view);
}

tn_value tn_squeeze(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_view view = empty_view(b, x);
    for (int axis = 0; axis < x->rank; axis++) {
        if (axes & TN_AXIS(axis))
            tn_require_equal(b, x->dims[axis], b->sizes->one, "an axis that is squeezed must have size 1");
        else
            add_view_axis(b, &view, x->dims[axis], axis, b->sizes->one);
    }
    return tn_apply_view(b, x, &view);
}

tn_value tn_slice(tn_builder *b, tn_value x, int axis, tn_size start, int64_t step, tn_size count)
{
    tn_view view = tn_identity_view(b, x);
    view.shape.dims[axis] = count;
    view.starts[axis] = start;
    view.steps[axis] = tn_size_constant(b->sizes, step);
    return tn_apply_view(b, x, &view);
}

tn_value tn_pick(tn_builder *b, tn_value x, int axis, tn_size index)
{
    tn_view view = empty_view(b, x);
    view.starts[axis] = index;
    for (int kept = 0; kept < x->rank; kept++) {
        if (kept != axis)
            add_view_axis(b, &view, x->dims[kept], kept, b->sizes->one);
    }
    return tn_apply_view(b, x, &view);
}

static bool is_never_one(tn_sizes *s, tn_size size)
{
    size = tn_size_resolve(s, size);
    return size->low > 1 || size->high < 1;
}

/* Whether the sizes fit each other is left to tn_broadcast_to(). */
static tn_size broadcast_sizes(tn_sizes *s, tn_size first, tn_size second)
{
    if (tn_size_equal(s, first, second) || tn_size_is(s, second, 1) || is_never_one(s, first))
        return first;
    if (tn_size_is(s, first, 1) || is_never_one(s, second))
        return second;
    return tn_size_ask_equal(s, first, second) ? first : tn_size_if_equal(s, first, s->one, second, first);
}

/* A new symbol, which the run binds to `size`. */
static tn_size name_size(tn_builder *b, tn_size size)
{
    tn_size symbol = tn_new_extent(b, "broadcast");
    tn_bind_size(b, symbol, size);
    return symbol;
}

tn_shape tn_broadcast_shapes(tn_builder *b, const tn_shape *first, const tn_shape *second)
{
    tn_shape shape = first->rank >= second->rank ? *first : *second;
    for (int back = 1; back <= first->rank && back <= second->rank; back++) {
        tn_size x = first->dims[first->rank - back], y = second->dims[second->rank - back];
        tn_size size = broadcast_sizes(b->sizes, x, y);
        bool is_new = !tn_size_equal(b->sizes, size, x) && !tn_size_equal(b->sizes, size, y);
        shape.dims[shape.rank - back] =
            is_new && size->depth > DEEPEST_BROADCAST_SIZE ? name_size(b, size) : size;
    }
    return shape;
}

/* 1 if an axis of size `from` is read along one of size `to`, and 0 if its one element is repeated. */
static tn_size broadcast_step(tn_builder *b, tn_size from, tn_size to)
{
    tn_sizes *s = b->sizes;
    if (tn_size_is(s, from, 1))
        return s->zero;
    if (tn_size_ask_equal(s, from, to))
        return s->one;
    tn_require_equal(b, tn_size_if_equal(s, from, s->one, to, from), to,
                     "sizes that are broadcast together must be equal, or 1");
    return tn_size_if_equal(s, from, s->one, s->zero, s->one);
}

tn_value tn_broadcast_to(tn_builder *b, tn_value x, const tn_shape *shape)
{
    if (tn_has_shape(b->sizes, x, shape))
        return x;
    if (x->rank > shape->rank)
        tn_fail(b, b->mismatch_status, "%s cannot be broadcast to only %d axes", tn_describe(b, x),
                shape->rank);
    tn_view view = empty_view(b, x);
    for (int axis = 0; axis < shape->rank; axis++) {
        int from = axis - (shape->rank - x->rank);
        add_view_axis(b, &view, shape->dims[axis], from < 0 ? TN_BROADCAST : from,
                      from < 0 ? b->sizes->zero : broadcast_step(b, x->dims[from], shape->dims[axis]));
    }
    return tn_apply_view(b, x, &view);
}

tn_value tn_concat(tn_builder *b, const tn_value *pieces, int count, int axis)
{
    tn_shape shape = tn_shape_of(pieces[0]);
    tn_value *kept = TN_NEW(b->arena, tn_value, count);
    tn_size length = b->sizes->zero;
    int kept_count = 0;
    for (int i = 0; i < count; i++) {
        if (pieces[i]->dtype != pieces[0]->dtype || pieces[i]->rank != shape.rank)
            tn_fail(b, TENON_INVALID_MODEL, "%s and %s cannot be joined: they need one type and one rank",
                    tn_describe(b, pieces[0]), tn_describe(b, pieces[i]));
        shape.dims[axis] = pieces[i]->dims[axis];
        kept[kept_count] =
            tn_require_shape(b, pieces[i], &shape, "tensors that are joined must agree on the other axes");
        kept_count += !tn_size_is(b->sizes, shape.dims[axis], 0);
        length = tn_size_add(b->sizes, length, shape.dims[axis]);
    }
    shape.dims[axis] = length;
    tn_node sketch = tn_sketch(TN_CONCAT, pieces[0]->dtype, shape.rank, shape.dims, kept, kept_count);
    sketch.attributes.axis = axis;
    return kept_count == 1 ? kept[0] : tn_add_node(b, &sketch);
}

tn_value tn_pad(tn_builder *b, tn_value x, const tn_size *before, const tn_size *after, tn_value fill)
{
    for (int axis = x->rank - 1; axis >= 0; axis--) {
        tn_value pieces[3] = {NULL, x, NULL};
        for (int side = 0; side < 3; side += 2) {
            tn_shape border = tn_shape_of(x);
            border.dims[axis] = side ? after[axis] : before[axis];
            pieces[side] = tn_broadcast_to(b, fill, &border);
        }
        x = tn_concat(b, pieces, 3, axis);
    }
    return x;
}

tn_value tn_windows(tn_builder *b, tn_value x, int count, const tn_size *out, const tn_size *kernel,
                    const int64_t *strides, const int64_t *dilations)
{
    tn_view view = tn_identity_view(b, x);
    int lead = x->rank - count;
    view.shape.rank = lead;
    for (int i = 0; i < count; i++)
        add_view_axis(b, &view, out[i], lead + i, tn_size_constant(b->sizes, strides[i]));
    for (int i = 0; i < count; i++)
        add_view_axis(b, &view, kernel[i], lead + i, tn_size_constant(b->sizes, dilations[i]));
    return tn_apply_view(b, x, &view);
}

tn_value tn_gather(tn_builder *b, tn_value data, const int *follows, const tn_value *indices,
                   const tn_shape *shape, bool wraps)
{
    tn_sizes *s = b->sizes;
    tn_value inputs[TN_MAX_RANK + 1] = {data};
    tn_node sketch = tn_sketch(TN_GATHER, data->dtype, shape->rank, shape->dims, inputs, 1);
    sketch.attributes.gather.wraps = wraps;
    for (int axis = 0; axis < data->rank; axis++) {
        sketch.attributes.gather.follows[axis] = (int8_t)follows[axis];
        if (follows[axis] != TN_INDEXED) {
            tn_require_at_most(b, shape->dims[follows[axis]], data->dims[axis],
                               "the indices must be no larger than the data on the other axes");
            continue;
        }
        tn_value index = *indices++;
        if (!tn_is_integer(index->dtype))
            tn_fail(b, TENON_INVALID_MODEL, "indices must be integers, not %s", tn_describe(b, index));
        inputs[sketch.input_count++] = tn_broadcast_to(b, tn_cast(b, index, TN_I64), shape);
        /* Kernels replace a bad index by 0, so there must be an element 0. */
        if (!tn_size_ask_at_most(s, s->one, data->dims[axis]))
            tn_require_at_most(b, tn_size_min(s, s->one, tn_size_product(s, shape->dims, shape->rank)),
                               data->dims[axis], "an axis that is indexed needs at least one element");
    }
    return tn_add_node(b, &sketch);
}

/* The index as a size from 0, if it is one known number inside the axis; otherwise NULL. */
static tn_size known_index(tn_builder *b, tn_value indices, tn_size axis_size)
{
    tn_scalar index;
    if (indices->rank != 0 || !tn_is_signed_integer(indices->dtype) ||
        !tn_is_uniform(b->sizes, indices, &index) || index.integer < -TN_SIZE_LIMIT ||
        index.integer > TN_SIZE_LIMIT)
        return NULL;
    tn_size reach = tn_size_constant(b->sizes, index.integer < 0 ? -index.integer : index.integer + 1);
    if (!tn_size_ask_at_most(b->sizes, reach, axis_size))
        return NULL;
    return tn_size_plus(b->sizes, index.integer < 0 ? axis_size : b->sizes->zero, index.integer);
}

tn_value tn_take(tn_builder *b, tn_value data, tn_value indices, int axis)
{
    tn_size known = known_index(b, indices, data->dims[axis]);
    if (known)
        return tn_pick(b, data, axis, known);

    tn_shape shape = {0};
    int follows[TN_MAX_RANK] = {0};
    tn_axes later = 0;
    for (int i = 0; i < data->rank; i++) {
        follows[i] = i == axis ? TN_INDEXED : shape.rank;
        later |= i > axis ? TN_AXIS(indices->rank + i - axis - 1) : 0;
        for (int k = 0; k < (i == axis ? indices->rank : 1); k++)
            tn_append_dim(b, &shape, i == axis ? indices->dims[k] : data->dims[i]);
    }
    tn_value spread = tn_unsqueeze(b, indices, later);
    return tn_gather(b, data, follows, &spread, &shape, true);
}

tn_value tn_take_along_axis(tn_builder *b, tn_value data, tn_value indices, int axis, bool wraps)
{
    if (indices->rank != data->rank)
        tn_fail(b, TENON_INVALID_MODEL, "the indices, %s, need as many axes as the data, %s",
                tn_describe(b, indices), tn_describe(b, data));
    int follows[TN_MAX_RANK] = {0};
    for (int i = 0; i < data->rank; i++)
        follows[i] = i == axis ? TN_INDEXED : i;
    tn_shape shape = tn_shape_of(indices);
    return tn_gather(b, data, follows, &indices, &shape, wraps);
}

tn_value tn_split_axis(tn_builder *b, tn_value x, int axis, tn_size outer, tn_size inner)
{
    tn_shape shape = {0};
    for (int i = 0; i < x->rank; i++) {
        if (i == axis)
            tn_append_dim(b, &shape, outer);
        tn_append_dim(b, &shape, i == axis ? inner : x->dims[i]);
    }
    return tn_reshape(b, x, &shape);
}

tn_value tn_merge_axes(tn_builder *b, tn_value x, int axis)
{
    tn_shape shape = {.rank = x->rank - 1};
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = x->dims[i + (i > axis)];
    shape.dims[axis] = tn_size_multiply(b->sizes, x->dims[axis], x->dims[axis + 1]);
    return tn_reshape(b, x, &shape);
}

tn_value tn_unpack_bits(tn_builder *b, tn_value bytes, int bits)
{
    if (bits == 8)
        return bytes;
    tn_shape shape = tn_shape_of(bytes);
    tn_size each = tn_size_constant(b->sizes, 8 / bits);
    tn_value shifts = tn_binary_scalar(b, TN_MUL, tn_cast(b, tn_iota(b, each), TN_U8), bits);
    tn_value shifted = tn_binary(b, TN_SHIFT_RIGHT, tn_unsqueeze(b, bytes, TN_AXIS(bytes->rank)), shifts);
    shape.dims[shape.rank - 1] = tn_size_multiply(b->sizes, shape.dims[shape.rank - 1], each);
    return tn_reshape_unchecked(b, tn_binary_scalar(b, TN_AND, shifted, (1 << bits) - 1), &shape);
}
