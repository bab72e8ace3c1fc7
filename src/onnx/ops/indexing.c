/* Operators that read or write at indices, or find them. The gather primitive checks every index as it runs.
 */
#include "onnx/ops/ordering.h"

static void lower_gather(tn_builder *b, const tn_operation *op)
{
    tn_value data = tn_input(b, op, 0), indices = tn_typed_input(b, op, 1, TN_ON_INTEGERS);
    tn_set_output(op, 0, tn_take(b, data, indices, tn_attribute_axis(b, op, 0, data->rank)));
}

/* Elements of the data, as tn_gather() and tn_scatter() take them. */
typedef struct places {
    tn_shape shape;
    int follows[TN_MAX_RANK];
    tn_value indices[TN_MAX_RANK];
} places;

/* They have the shape of the indices, which may be smaller than the data on the other axes. */
static places element_places(tn_builder *b, const tn_operation *op)
{
    tn_value data = tn_input(b, op, 0), indices = tn_typed_input(b, op, 1, TN_ON_INTEGERS);
    tn_checked_rank(b, indices, data->rank, data->rank, "indices");
    places p = {tn_shape_of(indices), .indices = {indices}};
    int indexed = tn_attribute_axis(b, op, 0, data->rank);
    for (int axis = 0; axis < data->rank; axis++) {
        p.follows[axis] = axis == indexed ? TN_INDEXED : axis;
        if (axis != indexed)
            tn_require_at_most(b, indices->dims[axis], data->dims[axis],
                               "indices must be no larger than the data, except along the axis");
    }
    return p;
}

/* data[batch..., indexed..., rest...] and indices[batch..., outer..., depth] give [batch..., outer...,
 * rest...], where depth is the number of indexed axes. */
static places slice_places(tn_builder *b, const tn_operation *op, int64_t batch_dims)
{
    tn_value data = tn_checked_rank(b, tn_input(b, op, 0), 1, TN_MAX_RANK, "data");
    tn_value indices =
        tn_checked_rank(b, tn_typed_input(b, op, 1, TN_ON_INTEGERS), 1, TN_MAX_RANK, "indices");
    int last = indices->rank - 1;
    int batch_rank = (int)tn_checked_range(b, batch_dims, 0, tn_min(data->rank - 1, last), "batch_dims");
    const char *what = "the size of the last axis of indices";
    int depth = (int)tn_checked_range(b, tn_known_size(b, indices->dims[last], what), 1,
                                      data->rank - batch_rank, what);

    places p = {tn_shape_of(indices)};
    p.shape.rank = last;
    for (int axis = 0; axis < data->rank; axis++) {
        if (axis < batch_rank) {
            tn_require_equal(b, data->dims[axis], indices->dims[axis],
                             "data and indices must have the same batch sizes");
            p.follows[axis] = axis;
        } else if (axis < batch_rank + depth) {
            p.follows[axis] = TN_INDEXED;
        } else {
            p.follows[axis] = p.shape.rank;
            tn_append_dim(b, &p.shape, data->dims[axis]);
        }
    }
    for (int i = 0; i < depth; i++) {
        tn_value picked = tn_pick(b, indices, last, tn_size_constant(b->sizes, i));
        p.indices[i] = tn_unsqueeze(b, picked, tn_axes_between(last, p.shape.rank));
    }
    return p;
}

enum { ELEMENTS, SLICES };

static void lower_gather_at(tn_builder *b, const tn_operation *op)
{
    places p = op->variant == ELEMENTS ? element_places(b, op)
                                       : slice_places(b, op, tn_attribute_int(b, op, "batch_dims", 0));
    tn_set_output(op, 0, tn_gather(b, tn_input(b, op, 0), p.follows, p.indices, &p.shape, true));
}

/* Updates take effect in order, so with no reduction the last one at an index stands. */
static void lower_scatter(tn_builder *b, const tn_operation *op)
{
    static const tn_function reductions[] = {TN_SELECT, TN_ADD, TN_MUL, TN_MAX, TN_MIN};
    int choice =
        tn_attribute_choice(b, op, "reduction", (const char *[]){"none", "add", "mul", "max", "min", NULL});
    if (choice && op->moved_dtype)
        tn_fail(b, TENON_UNSUPPORTED, "it cannot reduce elements of %s; add a Cast before it",
                tenon_dtype_name(op->moved_dtype));
    places p = op->variant == ELEMENTS ? element_places(b, op) : slice_places(b, op, 0);
    tn_value updates = tn_checked_shape(b, tn_input(b, op, 2), p.shape,
                                        "the updates must have the shape of what the indices pick");
    tn_set_output(op, 0,
                  tn_scatter(b, reductions[choice], tn_input(b, op, 0), p.follows, p.indices, updates, true));
}

/* Each element of the result is the past's or the update's, so no type is converted and nothing is sorted. */
static void lower_tensor_scatter(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value past = tn_checked_rank(b, tn_input(b, op, 0), 2, TN_MAX_RANK, "past_cache");
    tn_value update = tn_checked_rank(b, tn_input(b, op, 1), past->rank, past->rank, "update");
    int axis = (int)tn_checked_range(b, tn_attribute_axis(b, op, -2, past->rank), 1, past->rank - 1, "axis");
    tn_size room = past->dims[axis], length = update->dims[axis];
    tn_shape shape = tn_shape_of(past), batch = {1, {past->dims[0]}};
    shape.dims[axis] = length;
    update = tn_checked_shape(b, update, shape, "update must have the cache's shape, except along the axis");
    tn_require_at_most(b, length, room, "update must be no longer than the cache");
    tn_value starts = tn_optional_input(op, 2) ? tn_cast(b, tn_typed_input(b, op, 2, TN_ON_INTEGERS), TN_I64)
                                               : tn_zeros(b, TN_I64, &batch);
    starts = tn_checked_shape(b, starts, batch, "write_indices must have an index for each sample");

    bool is_circular = tn_attribute_choice(b, op, "mode", (const char *[]){"linear", "circular", NULL});
    tn_value period = tn_size_scalar(b, room);
    if (is_circular) {
        starts = tn_binary(b, TN_SUB, tn_binary(b, TN_REM, starts, period), period);
    } else { /* gathering checks them, with no read-back */
        tn_value allowed =
            tn_iota(b, tn_size_max(s, tn_size_plus(s, tn_size_subtract(s, room, length), 1), s->one));
        starts = tn_gather(b, allowed, (int[]){TN_INDEXED}, &starts, &batch, false);
    }
    starts = tn_unsqueeze(b, starts, tn_axes_between(1, past->rank));
    tn_value steps = tn_unsqueeze(b, tn_iota(b, room), tn_axes_between(1, past->rank - axis));
    steps = tn_binary(b, TN_SUB, steps, starts);
    if (is_circular)
        steps = tn_binary(b, TN_REM, steps, period);
    tn_value has_begun = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_LESS, steps, 0));
    tn_value is_new =
        tn_binary(b, TN_AND, has_begun, tn_binary(b, TN_LESS, steps, tn_size_scalar(b, length)));

    if (!tn_size_ask_at_most(s, s->one, length)) { /* the places that are not new still read an element */
        shape.dims[axis] = s->one;
        update = tn_concat(b, (tn_value[]){update, tn_zeros(b, update->dtype, &shape)}, 2, axis);
    }
    shape.dims[axis] = room;
    steps = tn_broadcast_to(b, tn_keep_where(b, is_new, steps, 0), &shape);
    tn_set_output(op, 0, tn_select(b, is_new, tn_take_along_axis(b, update, steps, axis, false), past));
}

static void lower_reverse_sequence(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_input(b, op, 0), 2, TN_MAX_RANK, "the input");
    int time = (int)tn_checked_range(b, tn_attribute_int(b, op, "time_axis", 0), 0, 1, "time_axis");
    int batch = (int)tn_checked_range(b, tn_attribute_int(b, op, "batch_axis", 1), 0, 1, "batch_axis");
    if (time == batch)
        tn_fail(b, TENON_INVALID_MODEL, "time_axis and batch_axis are both %d; make one 0 and the other 1",
                time);
    tn_value lengths =
        tn_checked_shape(b, tn_cast(b, tn_typed_input(b, op, 1, TN_ON_INTEGERS), TN_I64),
                         (tn_shape){1, {x->dims[batch]}}, "sequence_lens must have a length for each sample");
    tn_require_elements_up_to(b, lengths, x->dims[time],
                              "each length must be from 0 to the size of time_axis");
    lengths = tn_unsqueeze(b, lengths, tn_axes_between(1, x->rank - batch));
    tn_value steps = tn_unsqueeze(b, tn_iota(b, x->dims[time]), tn_axes_between(1, x->rank - time));
    tn_value mirrored = tn_binary(b, TN_SUB, tn_binary_scalar(b, TN_SUB, lengths, 1), steps);
    tn_value sources = tn_select(b, tn_binary(b, TN_LESS, steps, lengths), mirrored, steps);
    tn_shape shape = tn_shape_of(x);
    tn_set_output(op, 0, tn_take_along_axis(b, x, tn_broadcast_to(b, sources, &shape), time, false));
}

/* The places of a bool vector's true elements. Every place is scattered, the others from the far end, since
 * updates that shared a spare row would have to wait for each other. */
static tn_value true_places(tn_builder *b, tn_value mask)
{
    tn_sizes *s = b->sizes;
    tn_shape shape = tn_shape_of(mask);
    tn_value ones = tn_cast(b, mask, TN_I64), numbers = tn_iota(b, mask->dims[0]);
    tn_value rank = tn_binary_scalar(b, TN_SUB, tn_scan(b, TN_ADD, ones, 0), 1);
    tn_value from_end = tn_binary(b, TN_SUB, tn_size_scalar(b, mask->dims[0]), numbers);
    tn_value rows = tn_select(b, mask, rank, tn_binary(b, TN_ADD, from_end, rank));
    tn_value listed =
        tn_scatter(b, TN_SELECT, tn_zeros(b, TN_I64, &shape), (int[]){TN_INDEXED}, &rows, numbers, false);
    tn_value count = tn_squeeze(b, tn_reduce(b, TN_ADD, ones, TN_AXIS(0)), TN_AXIS(0));
    return tn_slice(b, listed, 0, s->zero, 1, tn_length_found(b, count, mask->dims[0]));
}

static void lower_non_zero(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), rows[TN_MAX_RANK];
    tn_value mask = tn_cast(b, x, TN_BOOL);
    tn_value rest = tn_unsqueeze(b, true_places(b, tn_flatten(b, mask)), TN_AXIS(0));
    for (int axis = x->rank - 1; axis > 0; axis--) {
        tn_value size = tn_size_scalar(b, x->dims[axis]);
        rows[axis] = tn_binary(b, TN_REM, rest, size);
        rest = tn_binary(b, TN_DIV, rest, size);
    }
    rows[0] = x->rank ? rest : tn_slice(b, rest, 0, b->sizes->zero, 1, b->sizes->zero);
    tn_set_output(op, 0, tn_concat(b, rows, (int)tn_max(x->rank, 1), 0));
}

/* Whatever the condition or the axis has beyond the other's end is left out. */
static void lower_compress(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_value condition = tn_checked_rank(b, tn_typed_input(b, op, 1, TN_ON_BOOLS), 1, 1, "the condition");
    if (!tn_attribute(b, op, "axis", TN_ATTRIBUTE_INT))
        x = tn_flatten(b, x);
    int axis = tn_attribute_axis(b, op, 0, x->rank);
    tn_size length = tn_size_min(b->sizes, condition->dims[0], x->dims[axis]);
    tn_value kept = true_places(b, tn_slice(b, condition, 0, b->sizes->zero, 1, length));
    tn_set_output(op, 0, tn_take(b, x, kept, axis));
}

const tn_onnx_op tn_indexing_ops[] = {
    {"Compress", 9, {2, 2}, lower_compress, .moves = TN_INPUT_BIT(0)},
    {"Gather", 1, {2, 2}, lower_gather, .moves = TN_INPUT_BIT(0)},
    {"GatherElements", 11, {2, 2}, lower_gather_at, ELEMENTS, .moves = TN_INPUT_BIT(0)},
    {"GatherND", 11, {2, 2}, lower_gather_at, SLICES, .moves = TN_INPUT_BIT(0)},
    {"NonZero", 9, {1, 1}, lower_non_zero},
    {"ReverseSequence", 10, {2, 2}, lower_reverse_sequence, .moves = TN_INPUT_BIT(0)},
    {"Scatter", 9, {3, 3}, lower_scatter, ELEMENTS, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {"ScatterElements", 11, {3, 3}, lower_scatter, ELEMENTS, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {"ScatterND", 11, {3, 3}, lower_scatter, SLICES, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {"TensorScatter", 24, {2, 3}, lower_tensor_scatter, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(1)},
    {0},
};
