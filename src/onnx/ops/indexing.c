/* Operators that read or write at indices, or find them. The gather primitive checks every index as it runs.
 */
#include "onnx/ops/ops.h"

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

/* Writes the coordinates of a bool tensor's true elements into the columns of int64[rank, count]. */
static void find_true_elements(const tn_host_call *call)
{
    const tenon_tensor *mask = &call->operands[0], *result = call->result;
    const uint8_t *flags = mask->data;
    int64_t *coordinates = result->data;
    int64_t total = tn_element_count(mask->rank, mask->shape), count = result->shape[1];
    for (int64_t i = 0, found = 0; i < total && found < count; i++) {
        if (!flags[i])
            continue;
        int64_t rest = i;
        for (int axis = mask->rank - 1; axis >= 0; axis--) {
            coordinates[axis * count + found] = rest % mask->shape[axis];
            rest /= mask->shape[axis];
        }
        found++;
    }
}

/* The count is an ordinary reduction. Only listing the coordinates is host work. */
static void lower_non_zero(tn_builder *b, const tn_operation *op)
{
    tn_sizes *sizes = b->sizes;
    tn_value mask = tn_cast(b, tn_input(b, op, 0), TN_BOOL);
    tn_value total = tn_reduce(b, TN_ADD, tn_cast(b, mask, TN_I64), tn_axes_between(0, mask->rank));
    int size_count;
    tn_size count = tn_as_sizes(b, total, "the number of elements that are not zero", &size_count)[0];
    tn_shape shape = {2, {tn_size_constant(sizes, mask->rank), tn_size_max(sizes, count, sizes->zero)}};
    tn_set_output(op, 0,
                  tn_host(b, (tn_host_work){"non_zero", find_true_elements}, &mask, 1, TN_I64, &shape));
}

const tn_onnx_op tn_indexing_ops[] = {
    {"Gather", 1, {2, 2}, lower_gather, .moves = TN_INPUT_BIT(0)},
    {"GatherElements", 11, {2, 2}, lower_gather_at, ELEMENTS, .moves = TN_INPUT_BIT(0)},
    {"GatherND", 11, {2, 2}, lower_gather_at, SLICES, .moves = TN_INPUT_BIT(0)},
    {"NonZero", 9, {1, 1}, lower_non_zero},
    {"Scatter", 9, {3, 3}, lower_scatter, ELEMENTS, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {"ScatterElements", 11, {3, 3}, lower_scatter, ELEMENTS, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {"ScatterND", 11, {3, 3}, lower_scatter, SLICES, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {0},
};
