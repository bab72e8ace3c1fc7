/* Operators that cut, join and pad along axes. Bounds and amounts are sizes, so they may come from data. */
#include "onnx/ops/ops.h"

/* Counts a negative bound from the end of the axis, then clamps it. `high` wins if they cross. */
static tn_size clamped_bound(tn_sizes *sizes, tn_size bound, tn_size length, int64_t low, tn_size high)
{
    bound = tn_size_if_less(sizes, bound, sizes->zero, tn_size_add(sizes, bound, length), bound);
    return tn_size_min(sizes, tn_size_max(sizes, bound, tn_size_constant(sizes, low)), high);
}

/* Steps up to this are used as they are. Asking about them would only add guards. */
#define ORDINARY_STEP 4096

static tn_value slice_axis(tn_builder *b, tn_value x, int axis, tn_size start, tn_size end, int64_t step)
{
    tn_sizes *sizes = b->sizes;
    if (step == 0)
        tn_fail(b, TENON_INVALID_MODEL, "the step on axis %d is 0; a step must be positive or negative",
                axis);
    bool forward = step > 0;
    tn_size length = x->dims[axis], high = forward ? length : tn_size_plus(sizes, length, -1);
    start = clamped_bound(sizes, start, length, 0, high);
    end = clamped_bound(sizes, end, length, forward ? 0 : -1, high);
    tn_size span = forward ? tn_size_subtract(sizes, end, start) : tn_size_subtract(sizes, start, end);
    span = tn_size_max(sizes, span, sizes->zero);

    /* A step past the whole axis takes at most one element, and must not overflow an offset. */
    step = tn_min(tn_max(step, -TN_MAX_ELEMENTS), TN_MAX_ELEMENTS);
    tn_size stride = tn_size_constant(sizes, forward ? step : -step);
    if (stride->example > ORDINARY_STEP && tn_size_ask_at_most(sizes, length, stride))
        return tn_slice(b, x, axis, start, 1, tn_size_min(sizes, span, sizes->one));
    return tn_slice(b, x, axis, start, step, tn_size_divide_up(sizes, span, stride));
}

static void lower_slice(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_size_operand starts = tn_read_sizes(b, op, "starts", 1, 10);
    tn_size_operand ends = tn_read_sizes(b, op, "ends", 2, 10);
    if (!starts.given || !ends.given)
        tn_fail(b, TENON_INVALID_MODEL, "%s is missing; give both starts and ends",
                starts.given ? "ends" : "starts");
    tn_integer_operand steps = tn_read_integers(b, op, "steps", 4, 10);
    int axes[TN_MAX_RANK];
    int count = tn_distinct_axes(b, tn_read_integers(b, op, "axes", 3, 10), starts.count, x->rank, axes);
    tn_check_count(b, starts.count, count, "starts");
    tn_check_count(b, ends.count, count, "ends");
    if (steps.given)
        tn_check_count(b, steps.count, count, "steps");
    for (int i = 0; i < count; i++)
        x = slice_axis(b, x, axes[i], starts.items[i], ends.items[i], steps.given ? steps.items[i] : 1);
    tn_set_output(op, 0, x);
}

/* The length of each part of a Split. */
static const tn_size *split_lengths(tn_builder *b, const tn_operation *op, tn_size whole)
{
    tn_sizes *sizes = b->sizes;
    int count = op->output_count;
    tn_size *lengths = TN_NEW(b->arena, tn_size, count);
    tn_size_operand listed = tn_read_sizes(b, op, "split", 1, 13);
    if (listed.count) {
        tn_check_count(b, listed.count, count, "split");
        const char *demand = "the sizes in split must add up to the size of the axis";
        tn_size total = sizes->zero;
        for (int i = 0; i < count; i++) {
            lengths[i] = tn_checked_length(b, listed.items[i], "the sizes in split must not be negative");
            total = tn_size_add(sizes, total, lengths[i]);
            /* A part that is known now may be folded before a run can check the whole sum. */
            tn_require_at_most(b, total, whole, demand);
        }
        tn_require_equal(b, total, whole, demand);
        return lengths;
    }

    /* From opset 18 the last parts may be shorter. */
    tn_checked_range(b, tn_attribute_int(b, op, "num_outputs", count), count, count, "num_outputs");
    tn_size parts = tn_size_constant(sizes, count);
    tn_size share = op->opset >= 18
                        ? tn_size_divide_up(sizes, whole, parts)
                        : tn_exact_share(b, whole, parts, "the axis must divide into equal parts");
    for (int i = 0; i < count; i++) {
        tn_size left = tn_size_subtract(sizes, whole, tn_size_times(sizes, share, i));
        lengths[i] =
            op->opset >= 18 ? tn_size_min(sizes, share, tn_size_max(sizes, left, sizes->zero)) : share;
    }
    return lengths;
}

static void lower_split(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    int axis = tn_attribute_axis(b, op, 0, x->rank);
    const tn_size *lengths = split_lengths(b, op, x->dims[axis]);
    tn_size start = b->sizes->zero;
    for (int i = 0; i < op->output_count; i++) {
        tn_set_output(op, i, tn_slice(b, x, axis, start, 1, lengths[i]));
        start = tn_size_add(b->sizes, start, lengths[i]);
    }
}

static void lower_concat(tn_builder *b, const tn_operation *op)
{
    for (int i = 0; i < op->input_count; i++)
        tn_input(b, op, i);
    int axis = tn_checked_axis(b, tn_required_int(b, op, "axis"), op->inputs[0]->rank);
    tn_set_output(op, 0, tn_concat(b, op->inputs, op->input_count, axis));
}

typedef enum pad_mode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } pad_mode;

/* What an amount of padding adds to one end of an axis, and what it removes if it is negative. */
static tn_size added(tn_sizes *sizes, tn_size amount)
{
    return tn_size_max(sizes, amount, sizes->zero);
}

static tn_size removed(tn_sizes *sizes, tn_size amount)
{
    return added(sizes, tn_size_times(sizes, amount, -1));
}

/* Removes from an axis what negative amounts ask for. */
static tn_value crop_axis(tn_builder *b, tn_value x, int axis, tn_size before, tn_size after)
{
    tn_sizes *sizes = b->sizes;
    tn_size start = removed(sizes, before), lost = tn_size_add(sizes, start, removed(sizes, after));
    const char *demand = "negative pads must not remove more than the axis holds";
    tn_require_at_most(b, lost, x->dims[axis], demand);
    return tn_slice(b, x, axis, start, 1,
                    tn_checked_length(b, tn_size_subtract(sizes, x->dims[axis], lost), demand));
}

static tn_value pad_with_constant(tn_builder *b, tn_value x, const tn_size *before, const tn_size *after,
                                  tn_value fill)
{
    tn_size added_before[TN_MAX_RANK], added_after[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        added_before[axis] = added(b->sizes, before[axis]);
        added_after[axis] = added(b->sizes, after[axis]);
    }
    x = tn_pad(b, x, added_before, added_after, fill);
    for (int axis = 0; axis < x->rank; axis++)
        x = crop_axis(b, x, axis, before[axis], after[axis]);
    return x;
}

/* Maps any position to the one inside an axis of `length` whose element it repeats. */
static tn_value fold_positions(tn_builder *b, tn_value positions, tn_size length, pad_mode mode)
{
    if (mode == PAD_WRAP) {
        tn_value period = tn_size_scalar(b, length);
        return tn_binary(b, TN_REM, positions, period); /* a negative index counts from the end */
    }
    tn_value last = tn_size_scalar(b, tn_size_plus(b->sizes, length, -1));
    if (mode == PAD_EDGE)
        return tn_binary(b, TN_MIN, tn_binary_scalar(b, TN_MAX, positions, 0), last);
    tn_value period = tn_binary(b, TN_ADD, last, last);
    tn_value phase = tn_binary(b, TN_REM, tn_unary(b, TN_ABS, positions), period);
    return tn_binary(b, TN_SUB, last, tn_unary(b, TN_ABS, tn_binary(b, TN_SUB, phase, last)));
}

/* Crops first, so that only what is left of the axis is repeated. */
static tn_value pad_with_elements(tn_builder *b, tn_value x, int axis, tn_size before, tn_size after,
                                  pad_mode mode)
{
    tn_sizes *sizes = b->sizes;
    x = crop_axis(b, x, axis, before, after);
    tn_size length = x->dims[axis], shift = added(sizes, before);
    tn_size growth = tn_size_add(sizes, shift, added(sizes, after));
    if (tn_size_is(sizes, growth, 0))
        return x;
    tn_require_at_most(b, tn_size_min(sizes, growth, sizes->one), length,
                       "an empty axis can be padded only in mode \"constant\"");
    tn_value positions = tn_iota(b, tn_size_add(sizes, length, growth));
    positions = tn_binary(b, TN_SUB, positions, tn_size_scalar(b, shift));
    return tn_take(b, x, fold_positions(b, positions, length, mode), axis);
}

static void lower_pad(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    pad_mode mode =
        tn_attribute_choice(b, op, "mode", (const char *[]){"constant", "reflect", "edge", "wrap", NULL});
    tn_size_operand pads = tn_read_sizes(b, op, "pads", 1, 11);
    int axes[TN_MAX_RANK];
    int count = tn_distinct_axes(b, tn_read_integers(b, op, "axes", 3, 18), x->rank, x->rank, axes);
    tn_check_count(b, pads.count, 2 * count, "pads");

    tn_size before[TN_MAX_RANK] = {0}, after[TN_MAX_RANK] = {0};
    for (int axis = 0; axis < x->rank; axis++)
        before[axis] = after[axis] = b->sizes->zero;
    for (int i = 0; i < count; i++) {
        before[axes[i]] = pads.items[i];
        after[axes[i]] = pads.items[count + i];
    }

    if (mode == PAD_CONSTANT) {
        tn_value fill = tn_optional_input(op, 2);
        fill = fill ? tn_checked_scalar(b, fill, "constant_value")
                    : tn_real(b, x->dtype, op->moved_dtype ? 0 : tn_attribute_float(b, op, "value", 0));
        x = pad_with_constant(b, x, before, after, fill);
    } else {
        for (int axis = 0; axis < x->rank; axis++)
            x = pad_with_elements(b, x, axis, before[axis], after[axis], mode);
    }
    tn_set_output(op, 0, x);
}

const tn_onnx_op tn_slicing_ops[] = {
    {"Concat", 4, {1, TN_ANY_COUNT}, lower_concat, .moves = TN_EVERY_INPUT},
    {"Pad", 2, {1, 4}, lower_pad, .moves = TN_INPUT_BIT(0) | TN_INPUT_BIT(2)},
    {"Slice", 1, {1, 5}, lower_slice, .moves = TN_INPUT_BIT(0)},
    {"Split", 2, {1, 2}, lower_split, .moves = TN_INPUT_BIT(0)},
    {0},
};
