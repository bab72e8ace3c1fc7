/* Resize, Upsample and CenterCropPad: their operands, and the sizes that follow. See resize_axis.c. */
#include "onnx/ops/resize.h"

#include <math.h>

/* The bound on a scale and on its inverse, which keeps their products with a length within 64 bits. */
#define LARGEST_SCALE ((int64_t)1 << 31)

/* Up to here, float32 holds every whole number. */
#define FLOAT_WHOLE_LIMIT 0x1p24

typedef struct resizing {
    tn_resize_method method;
    int count;
    tn_resized_axis axes[TN_MAX_RANK];
} resizing;

/* ---- From scales ---- */

/* One element of a float vector, with no gradient. Exporters join constant scales for the batch and the
 * channels to computed ones, and those stay constant. */
static tn_value element_of(tn_builder *b, tn_value vector, int64_t index)
{
    int64_t start = 0;
    for (int i = 0; vector->primitive == TN_CONCAT && i < vector->input_count; i++) {
        int64_t count = tn_static_count(b->sizes, vector->inputs[i]);
        if (count < 0)
            break;
        if (index < start + count) {
            vector = vector->inputs[i];
            index -= start;
            break;
        }
        start += count;
    }
    return tn_unary(b, TN_DETACH, tn_pick(b, vector, 0, tn_size_constant(b->sizes, index)));
}

/* The first convergent of the scale's continued fraction that rounds to it. A float32 cannot hold 0.7 or 1/3,
 * but 10 times the one must be 7, and 3·n times the other n. */
static void find_fraction(tn_sizes *s, float scale, tn_resized_axis *a)
{
    int64_t numerators[2] = {0, 1}, denominators[2] = {1, 0};
    double dividend = scale, divisor = 1;
    while (divisor > 0 && dividend / divisor <= (double)LARGEST_SCALE) {
        double remainder = fmod(dividend, divisor);
        int64_t whole = llround((dividend - remainder) / divisor);
        int64_t numerator = whole * numerators[1] + numerators[0],
                denominator = whole * denominators[1] + denominators[0];
        numerators[0] = numerators[1], numerators[1] = numerator;
        denominators[0] = denominators[1], denominators[1] = denominator;
        if ((float)((double)numerator / (double)denominator) == scale)
            break;
        dividend = divisor;
        divisor = remainder;
    }
    a->numerator = tn_size_constant(s, numerators[1]);
    a->denominator = tn_size_constant(s, denominators[1]);
}

static void apply_constant_scale(tn_builder *b, tn_resized_axis *a)
{
    float scale = (float)tn_scalar_load(TN_F32, a->scale->attributes.constant.data, 0).real;
    if (!(scale > 0 && scale <= (float)LARGEST_SCALE))
        tn_fail(b, TENON_INVALID_MODEL, "a scale is %g, but must be greater than 0 and at most 2^31", scale);
    find_fraction(b->sizes, scale, a);
    a->out = tn_size_floor_divide(b->sizes, tn_size_multiply(b->sizes, a->in, a->numerator), a->denominator);
}

/* int64[1]: the output's length, or -1 for a scale that is out of range. Rounding the product to float32 does
 * for it what the fraction does for a constant. */
static tn_value scaled_length(tn_builder *b, const tn_resized_axis *a)
{
    tn_value scale = tn_cast(b, a->scale, TN_F64), product = tn_binary_size(b, TN_MUL, scale, a->in);
    tn_value rounded = tn_cast(b, tn_cast(b, product, TN_F32), TN_F64);
    product = tn_select(b, tn_binary_scalar(b, TN_LESS, product, FLOAT_WHOLE_LIMIT), rounded, product);
    product = tn_keep_where(b, tn_binary(b, TN_LESS, tn_real(b, TN_F64, 0), scale), product, -1);
    product = tn_keep_where(b, tn_binary_scalar(b, TN_LESS_EQUAL, scale, (double)LARGEST_SCALE), product, -1);
    return tn_unsqueeze(b, tn_cast(b, product, TN_I64), TN_AXIS(0));
}

static void apply_scales(tn_builder *b, resizing *r, tn_value scales)
{
    scales = tn_checked_shape(b, scales, (tn_shape){1, {tn_size_constant(b->sizes, r->count)}},
                              "scales must be a vector with a value for each axis");
    tn_resized_axis *computed[TN_MAX_RANK];
    tn_value lengths[TN_MAX_RANK];
    int count = 0;
    for (int i = 0; i < r->count; i++) {
        tn_resized_axis *a = &r->axes[i];
        a->scale = tn_cast(b, element_of(b, scales, i), TN_F32);
        if (a->scale->primitive == TN_CONSTANT) {
            apply_constant_scale(b, a);
        } else {
            computed[count] = a;
            lengths[count++] = scaled_length(b, a);
        }
    }
    if (!count)
        return;
    int read_count;
    const tn_size *read = tn_as_sizes(b, tn_concat(b, lengths, count, 0), "the output's sizes", &read_count);
    for (int i = 0; i < count; i++) {
        computed[i]->numerator = computed[i]->out =
            tn_checked_length(b, read[i], "a scale must be greater than 0 and at most 2^31");
        computed[i]->denominator = computed[i]->in;
    }
}

/* ---- From sizes ---- */

enum { STRETCH, NOT_LARGER, NOT_SMALLER };

/* Gives every axis the least or the greatest of their scales, and a length that is rounded half up. */
static void keep_aspect_ratio(tn_builder *b, resizing *r, bool takes_least)
{
    tn_sizes *s = b->sizes;
    tn_size numerator = r->axes[0].numerator, denominator = r->axes[0].denominator;
    for (const tn_resized_axis *a = r->axes + 1; a < r->axes + r->count; a++) {
        tn_size own = tn_size_multiply(s, a->numerator, denominator),
                best = tn_size_multiply(s, numerator, a->denominator);
        tn_size left = takes_least ? own : best, right = takes_least ? best : own;
        numerator = tn_size_if_less(s, left, right, a->numerator, numerator);
        denominator = tn_size_if_less(s, left, right, a->denominator, denominator);
    }
    for (tn_resized_axis *a = r->axes; a < r->axes + r->count; a++) {
        a->numerator = numerator;
        a->denominator = denominator;
        tn_size doubled = tn_size_times(s, tn_size_multiply(s, a->in, numerator), 2);
        a->out =
            tn_size_floor_divide(s, tn_size_add(s, doubled, denominator), tn_size_times(s, denominator, 2));
        a->out = tn_checked_length(b, a->out, "sizes must not be negative");
    }
}

static void apply_sizes(tn_builder *b, const tn_operation *op, resizing *r)
{
    tn_size_operand sizes = tn_read_sizes(b, op, "sizes", 3, 0);
    tn_check_count(b, sizes.count, r->count, "sizes");
    for (int i = 0; i < r->count; i++) {
        r->axes[i].numerator = r->axes[i].out =
            tn_checked_length(b, sizes.items[i], "sizes must not be negative");
        r->axes[i].denominator = r->axes[i].in;
    }
    int policy = tn_attribute_choice(b, op, "keep_aspect_ratio_policy",
                                     (const char *[]){"stretch", "not_larger", "not_smaller", NULL});
    if (policy != STRETCH && r->count)
        keep_aspect_ratio(b, r, policy == NOT_LARGER);
}

/* ---- The operators ---- */

static resizing begin_resizing(tn_builder *b, tn_value x, tn_integer_operand listed)
{
    int axes[TN_MAX_RANK];
    resizing r = {.method = {.position_dtype = x->dtype == TN_F64 ? TN_F64 : TN_F32}};
    r.count = tn_distinct_axes(b, listed, x->rank, x->rank, axes);
    for (int i = 0; i < r.count; i++)
        r.axes[i] = (tn_resized_axis){axes[i], x->dims[axes[i]]};
    return r;
}

static bool is_constant(tn_builder *b, tn_value scalar, double value)
{
    tn_scalar known;
    return tn_is_uniform(b->sizes, scalar, &known) && known.real == value;
}

static bool stays_as_it_is(tn_builder *b, const tn_resized_axis *a)
{
    if (a->crop[0] && !(is_constant(b, a->crop[0], 0) && is_constant(b, a->crop[1], 1)))
        return false;
    return a->scale ? is_constant(b, a->scale, 1) : tn_size_ask_equal(b->sizes, a->numerator, a->denominator);
}

/* Axes that shrink go first, so that less is left to do. Resizing the last axis reads single elements, which
 * costs most, so it comes when the tensor is smallest. */
static int order_axes(tn_builder *b, const resizing *r, const tn_resized_axis **ordered)
{
    const tn_resized_axis *by_turn[2 * TN_MAX_RANK] = {0};
    for (const tn_resized_axis *a = r->axes; a < r->axes + r->count; a++) {
        bool shrinks = !a->numerator->from_data && !a->denominator->from_data &&
                       a->numerator->example < a->denominator->example;
        if (!stays_as_it_is(b, a))
            by_turn[shrinks ? a->axis : 2 * TN_MAX_RANK - 1 - a->axis] = a;
    }
    int count = 0;
    for (int turn = 0; turn < 2 * TN_MAX_RANK; turn++) {
        if (by_turn[turn])
            ordered[count++] = by_turn[turn];
    }
    return count;
}

static void finish_resizing(tn_builder *b, const tn_operation *op, const resizing *r)
{
    const tn_resized_axis *ordered[TN_MAX_RANK];
    int count = order_axes(b, r, ordered);
    tn_value x = tn_input(b, op, 0), y = x;
    bool interpolates = r->method.mode != TN_NEAREST && count,
         crops = r->method.transformation == TN_CROP_AND_RESIZE;
    if (interpolates || (crops && op->moved_dtype))
        tn_check_interpolated_input(b, op);
    if (interpolates)
        y = tn_cast(b, x, tn_interpolation_dtype(x->dtype));
    for (int i = 0; i < count; i++)
        y = tn_resize_axis(b, y, &r->method, ordered[i]);
    for (int i = 0; crops && i < count; i++)
        y = tn_keep_where(b, tn_crop_is_inside(b, x->rank, &r->method, ordered[i]), y,
                          r->method.extrapolation);
    if (interpolates)
        y = tn_cast_interpolated(b, tn_is_float(x->dtype) ? y : tn_unary(b, TN_ROUND, y), x->dtype);
    tn_set_output(op, 0, y);
}

/* Opset 11 spells an input that is left out as an empty tensor. */
static bool has_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_value input = tn_optional_input(op, index);
    return input && tn_static_count(b->sizes, input) != 0;
}

static void read_method(tn_builder *b, const tn_operation *op, tn_resize_method *method)
{
    method->mode = tn_attribute_choice(b, op, "mode", (const char *[]){"nearest", "linear", "cubic", NULL});
    method->transformation = tn_attribute_choice(
        b, op, "coordinate_transformation_mode",
        (const char *[]){"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                         "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize", NULL});
    method->nearest_mode = tn_attribute_choice(
        b, op, "nearest_mode",
        (const char *[]){"round_prefer_floor", "round_prefer_ceil", "floor", "ceil", NULL});
    method->antialiases = tn_attribute_int(b, op, "antialias", 0);
    method->excludes_outside = tn_attribute_int(b, op, "exclude_outside", 0);
    method->cubic_slope = tn_attribute_float(b, op, "cubic_coeff_a", -0.75f);
    method->extrapolation = tn_attribute_float(b, op, "extrapolation_value", 0);
}

static void read_crop(tn_builder *b, const tn_operation *op, resizing *r)
{
    tn_value roi = tn_checked_shape(b, tn_typed_input(b, op, 1, TN_ON_FLOATS),
                                    (tn_shape){1, {tn_size_constant(b->sizes, 2 * (int64_t)r->count)}},
                                    "roi must be a vector with a start and an end for each axis");
    for (int i = 0; i < r->count; i++) {
        r->axes[i].crop[0] = element_of(b, roi, i);
        r->axes[i].crop[1] = element_of(b, roi, r->count + i);
    }
}

static void lower_resize(tn_builder *b, const tn_operation *op)
{
    resizing r = begin_resizing(b, tn_input(b, op, 0), tn_attribute_integers(b, op, "axes"));
    read_method(b, op, &r.method);
    if (has_input(b, op, 2) == has_input(b, op, 3))
        tn_fail(b, TENON_INVALID_MODEL, "it must have exactly one of scales and sizes; leave the other out");
    if (has_input(b, op, 2))
        apply_scales(b, &r, tn_typed_input(b, op, 2, TN_ON_FLOATS));
    else
        apply_sizes(b, op, &r);
    if (r.method.transformation == TN_CROP_AND_RESIZE)
        read_crop(b, op, &r);
    finish_resizing(b, op, &r);
}

static tn_value upsampling_scales(tn_builder *b, const tn_operation *op)
{
    if (op->opset >= 9)
        return tn_typed_input(b, op, 1, TN_ON_FLOATS);
    if (op->opset >= 7) {
        const tn_onnx_attribute *scales = tn_required_attribute(b, op, "scales", TN_ATTRIBUTE_FLOATS);
        return tn_constant(b, TN_F32, 1, &(int64_t){scales->count}, scales->floats);
    }
    tn_checked_rank(b, tn_input(b, op, 0), 4, 4, "the input");
    float scales[] = {1, 1, tn_required_attribute(b, op, "height_scale", TN_ATTRIBUTE_FLOAT)->floats[0], 0};
    scales[3] = tn_required_attribute(b, op, "width_scale", TN_ATTRIBUTE_FLOAT)->floats[0];
    return tn_constant(b, TN_F32, 1, &(int64_t){4}, scales);
}

/* Also the Resize of opset 10, which is Upsample with scales below 1 allowed. */
static void lower_upsample(tn_builder *b, const tn_operation *op)
{
    resizing r = begin_resizing(b, tn_input(b, op, 0), (tn_integer_operand){0});
    bool is_linear =
        tn_attribute_choice(b, op, "mode", (const char *[]){"nearest", "linear", "bilinear", NULL});
    r.method.mode = is_linear ? TN_LINEAR : TN_NEAREST;
    r.method.transformation = TN_ASYMMETRIC;
    r.method.nearest_mode = TN_UP_IF_SHRINKING;
    apply_scales(b, &r, upsampling_scales(b, op));
    finish_resizing(b, op, &r);
}

static void lower_center_crop_pad(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value x = tn_input(b, op, 0);
    tn_input(b, op, 1);
    tn_size_operand shape = tn_read_sizes(b, op, "shape", 1, 0);
    int axes[TN_MAX_RANK],
        count = tn_distinct_axes(b, tn_attribute_integers(b, op, "axes"), x->rank, x->rank, axes);
    tn_check_count(b, shape.count, count, "shape");
    tn_size two = tn_size_constant(s, 2), before[TN_MAX_RANK], after[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        before[axis] = after[axis] = s->zero;
    for (int i = 0; i < count; i++) {
        tn_size in = x->dims[axes[i]],
                out = tn_checked_length(b, shape.items[i], "shape must not be negative");
        tn_size kept = tn_size_min(s, in, out), added = tn_size_subtract(s, out, kept);
        x = tn_slice(b, x, axes[i], tn_size_floor_divide(s, tn_size_subtract(s, in, kept), two), 1, kept);
        before[axes[i]] = tn_size_floor_divide(s, added, two);
        after[axes[i]] = tn_size_subtract(s, added, before[axes[i]]);
    }
    tn_set_output(op, 0, tn_pad(b, x, before, after, tn_integer(b, x->dtype, 0)));
}

const tn_onnx_op tn_resize_ops[] = {
    {"CenterCropPad", 18, {2, 2}, lower_center_crop_pad, .moves = TN_INPUT_BIT(0)},
    {"Resize", 10, {2, 2}, lower_upsample, .moves = TN_INPUT_BIT(0)},
    {"Resize", 11, {1, 4}, lower_resize, .moves = TN_INPUT_BIT(0)},
    {"Upsample", 1, {1, 1}, lower_upsample, .moves = TN_INPUT_BIT(0)},
    {"Upsample", 9, {2, 2}, lower_upsample, .moves = TN_INPUT_BIT(0)},
    {0},
};
