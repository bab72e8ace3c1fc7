/* Operators that rearrange or repeat all the elements of a tensor. */
#include "onnx/ops/ops.h"

/* In the target, -1 stands for what is left over and, without `allowzero`, 0 for the input's size on that
 * axis. Every choice is an expression of sizes, so the target may come from data. */
static void lower_reshape(tn_builder *b, const tn_operation *op)
{
    tn_sizes *sizes = b->sizes;
    tn_value x = tn_input(b, op, 0);
    tn_input(b, op, 1);
    tn_size_operand target = tn_read_sizes(b, op, "shape", 1, 0);
    bool zero_copies = !tn_attribute_int(b, op, "allowzero", 0);

    tn_shape shape = {0};
    tn_size stated = sizes->one, open_count = sizes->zero;
    for (int i = 0; i < target.count; i++) {
        tn_size size = target.items[i];
        tn_require_at_most(b, tn_size_constant(sizes, -1), size, "a size in the target must be at least -1");
        tn_size is_open = tn_size_if_less(sizes, size, sizes->zero, sizes->one, sizes->zero);
        if (zero_copies && i < x->rank)
            size = tn_size_if_equal(sizes, size, sizes->zero, x->dims[i], size);
        else if (zero_copies)
            tn_require_equal(b, tn_size_if_equal(sizes, size, sizes->zero, sizes->one, sizes->zero),
                             sizes->zero, "a 0 in the target copies an axis, which the input must have");
        tn_append_dim(b, &shape, size);
        stated = tn_size_multiply(sizes, stated, tn_size_if_less(sizes, size, sizes->zero, sizes->one, size));
        open_count = tn_size_add(sizes, open_count, is_open);
    }

    if (!tn_size_is(sizes, open_count, 0)) {
        tn_require_at_most(b, open_count, sizes->one, "the target may hold -1 only once");
        tn_require_at_most(b, open_count, stated, "a target with -1 must have no size of 0");
        tn_size total = tn_element_size_count(sizes, x), rest = tn_size_exact_quotient(sizes, total, stated);
        if (!rest)
            rest = tn_size_floor_divide(sizes, total, stated);
        for (int i = 0; i < shape.rank; i++) {
            tn_size size = tn_size_if_less(sizes, shape.dims[i], sizes->zero, rest, shape.dims[i]);
            shape.dims[i] = size->from_data ? tn_size_max(sizes, size, sizes->zero) : size;
        }
    }
    tn_set_output(op, 0, tn_reshape(b, x, &shape));
}

static void lower_flatten(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    int axis = (int)tn_checked_range(b, tn_attribute_int(b, op, "axis", 1), -x->rank, x->rank, "axis");
    if (axis < 0)
        axis += x->rank;
    tn_size rows = tn_size_of_axes(b->sizes, x, tn_axes_between(0, axis));
    tn_size columns = tn_size_of_axes(b->sizes, x, tn_axes_between(axis, x->rank));
    tn_set_output(op, 0, tn_reshape(b, x, &(tn_shape){2, {rows, columns}}));
}

static tn_axes axes_of_size_one(tn_builder *b, tn_value x)
{
    tn_sizes *sizes = b->sizes;
    tn_axes axes = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        tn_size is_one = tn_size_if_equal(sizes, x->dims[axis], sizes->one, sizes->one, sizes->zero);
        if (tn_size_is(sizes, is_one, 1))
            axes |= TN_AXIS(axis);
        else
            tn_require_equal(b, is_one, sizes->zero,
                             "a rank cannot depend on data, so unless the axes are listed, a size that comes "
                             "from data must not be 1");
    }
    return axes;
}

static void lower_squeeze(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_integer_operand listed = tn_read_integers(b, op, "axes", 1, 13);
    tn_axes axes = listed.given ? tn_axis_set(b, listed, x->rank) : axes_of_size_one(b, x);
    tn_set_output(op, 0, tn_squeeze(b, x, axes));
}

static void lower_unsqueeze(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_integer_operand listed = tn_read_integers(b, op, "axes", 1, 13);
    if (!listed.given)
        tn_fail(b, TENON_INVALID_MODEL, "axes is missing; list the axes to add");
    if (listed.count > TN_MAX_RANK - x->rank)
        tn_fail(b, TENON_UNSUPPORTED, "the result would have more than Tenon's limit of %d axes",
                TN_MAX_RANK);
    int rank = x->rank + listed.count, distinct[TN_MAX_RANK];
    tn_distinct_axes(b, listed, 0, rank, distinct);
    tn_set_output(op, 0, tn_unsqueeze(b, x, tn_axis_set(b, listed, rank)));
}

static void lower_transpose(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_integer_operand listed = tn_attribute_integers(b, op, "perm");
    int order[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        order[axis] = x->rank - 1 - axis;
    if (listed.given) {
        tn_check_count(b, listed.count, x->rank, "perm");
        tn_distinct_axes(b, listed, 0, x->rank, order);
    }
    tn_set_output(op, 0, tn_permute(b, x, order));
}

/* The target is broadcast too: a 1 in it keeps the input's size. */
static void lower_expand(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_input(b, op, 1);
    tn_size_operand dims = tn_read_sizes(b, op, "shape", 1, 0);
    tn_shape own = tn_shape_of(x), target = {0};
    for (int i = 0; i < dims.count; i++)
        tn_append_dim(b, &target, tn_checked_length(b, dims.items[i], "a size must not be negative"));
    tn_shape shape = tn_broadcast_shapes(b, &own, &target);
    for (int i = 0; i < target.rank; i++) {
        tn_size asked = target.dims[i], size = shape.dims[shape.rank - target.rank + i];
        if (!tn_size_equal(b->sizes, asked, size))
            tn_require_equal(b, tn_size_if_equal(b->sizes, asked, b->sizes->one, size, asked), size,
                             "sizes that are broadcast together must be equal, or 1");
    }
    tn_set_output(op, 0, tn_broadcast_to(b, x, &shape));
}

static void lower_tile(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_size_operand repeats = tn_read_sizes(b, op, "repeats", 1, 0);
    tn_check_count(b, repeats.count, x->rank, "repeats");
    for (int axis = 0; axis < repeats.count; axis++) {
        tn_size times = tn_checked_length(b, repeats.items[axis], "repeats must not be negative");
        x = tn_repeat(b, x, axis, times, false);
    }
    tn_set_output(op, 0, x);
}

/* The channels hold [block row, block column, channel], or in mode CRD [channel, block row, block column]. */
static void lower_depth_to_space(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_input(b, op, 0), 4, 4, "the input");
    tn_size block = tn_attribute_count(b, op, "blocksize"), area = tn_size_multiply(b->sizes, block, block);
    tn_size channels = tn_exact_share(b, x->dims[1], area, "the channels must be a multiple of blocksize²");
    if (tn_attribute_choice(b, op, "mode", (const char *[]){"DCR", "CRD", NULL}))
        x = tn_split_axis(b, x, 1, channels, area);
    else
        x = tn_swap_axes(b, tn_split_axis(b, x, 1, area, channels), 1, 2);
    x = tn_permute(b, tn_split_axis(b, x, 2, block, block), (int[]){0, 1, 4, 2, 5, 3});
    tn_set_output(op, 0, tn_merge_axes(b, tn_merge_axes(b, x, 4), 2));
}

static void lower_space_to_depth(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_input(b, op, 0), 4, 4, "the input");
    tn_size block = tn_attribute_count(b, op, "blocksize");
    for (int axis = 3; axis >= 2; axis--) {
        tn_size blocks =
            tn_exact_share(b, x->dims[axis], block, "height and width must be multiples of blocksize");
        x = tn_split_axis(b, x, axis, blocks, block);
    }
    x = tn_permute(b, x, (int[]){0, 3, 5, 1, 2, 4});
    tn_set_output(op, 0, tn_merge_axes(b, tn_merge_axes(b, x, 1), 1));
}

const tn_onnx_op tn_reshaping_ops[] = {
    {"DepthToSpace", 1, {1, 1}, lower_depth_to_space, .moves = TN_INPUT_BIT(0)},
    {"Expand", 8, {2, 2}, lower_expand, .moves = TN_INPUT_BIT(0)},
    {"Flatten", 1, {1, 1}, lower_flatten, .moves = TN_INPUT_BIT(0)},
    {"Reshape", 5, {2, 2}, lower_reshape, .moves = TN_INPUT_BIT(0)},
    {"SpaceToDepth", 1, {1, 1}, lower_space_to_depth, .moves = TN_INPUT_BIT(0)},
    {"Squeeze", 1, {1, 2}, lower_squeeze, .moves = TN_INPUT_BIT(0)},
    {"Tile", 6, {2, 2}, lower_tile, .moves = TN_INPUT_BIT(0)},
    {"Transpose", 1, {1, 1}, lower_transpose, .moves = TN_INPUT_BIT(0)},
    {"Unsqueeze", 1, {1, 2}, lower_unsqueeze, .moves = TN_INPUT_BIT(0)},
    {0},
};
