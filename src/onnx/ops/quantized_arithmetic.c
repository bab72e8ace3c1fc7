/* Products of bytes run on the float32 matmul and convolution. Those are exact for whole numbers while every
 * sum stays within 2^24, so the inner axis is cut into pieces that short, whose results are added as int32.
 */
#include "onnx/ops/quantized_arithmetic.h"

#include "onnx/ops/delegation.h"

/* ---- Operands ---- */

tn_value tn_byte_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_value x = tn_input(b, op, index);
    if (x->dtype != TN_I8 && x->dtype != TN_U8)
        tn_fail(b, TENON_INVALID_MODEL,
                "input \"%.200s\" is %s, but must be int8 or uint8; quantize it first",
                op->node->inputs[index], tn_describe(b, x));
    return x;
}

tn_value tn_zero_point_input(tn_builder *b, const tn_operation *op, int index, tn_dtype dtype)
{
    tn_value zero_point = tn_optional_input(op, index);
    if (zero_point && zero_point->dtype != dtype)
        tn_fail(b, TENON_INVALID_MODEL,
                "the zero point \"%.200s\" is %s, but its values are %s; give them one type",
                op->node->inputs[index], tn_describe(b, zero_point), tenon_dtype_name(dtype));
    return zero_point;
}

tn_value tn_scale_input(tn_builder *b, const tn_operation *op, int index)
{
    return tn_cast(b, tn_typed_input(b, op, index, TN_ON_FLOATS), TN_F32);
}

tn_quantized tn_quantized_input(tn_builder *b, const tn_operation *op, int values, int scale, int zero_point)
{
    tn_value x = tn_byte_input(b, op, values);
    return (tn_quantized){x, tn_scale_input(b, op, scale), tn_zero_point_input(b, op, zero_point, x->dtype)};
}

tn_value tn_per_tensor(tn_builder *b, tn_value parameter)
{
    return parameter ? tn_checked_scalar(b, tn_decode(b, parameter), "a scale or zero point") : NULL;
}

static bool is_per_tensor(tn_builder *b, tn_value parameter)
{
    return !parameter || tn_static_count(b->sizes, parameter) == 1;
}

tn_value tn_per_axis(tn_builder *b, tn_value parameter, tn_value x, int axis)
{
    if (is_per_tensor(b, parameter))
        return tn_per_tensor(b, parameter);
    parameter = tn_checked_shape(b, tn_decode(b, parameter), (tn_shape){1, {x->dims[axis]}},
                                 "a scale or zero point must be a scalar, or a vector as long as its axis");
    return tn_unsqueeze(b, parameter, tn_axes_between(1, x->rank - axis));
}

tn_value tn_per_block(tn_builder *b, tn_value parameter, tn_value x, int axis, tn_size block)
{
    if (!parameter)
        return NULL;
    tn_sizes *sizes = b->sizes;
    tn_shape shape = tn_shape_of(x);
    shape.dims[axis] = tn_size_divide_up(sizes, x->dims[axis], block);
    parameter = tn_checked_shape(b, tn_decode(b, parameter), shape,
                                 "a scale or zero point must have an element for each block of the input");
    /* A block may be far longer than the axis. */
    tn_size copies = tn_size_min(sizes, block, x->dims[axis]);
    return tn_slice(b, tn_repeat(b, parameter, axis, copies, true), axis, sizes->zero, 1, x->dims[axis]);
}

/* ---- Elements ---- */

tn_value tn_centre(tn_builder *b, tn_value x, tn_value zero_point)
{
    tn_dtype exact = x->dtype == TN_I32 ? TN_I64 : TN_F32;
    x = tn_cast(b, tn_decode(b, x), exact);
    return tn_cast(b, zero_point ? tn_binary(b, TN_SUB, x, tn_cast(b, zero_point, exact)) : x, TN_F32);
}

tn_value tn_quantize(tn_builder *b, tn_value steps, tn_value zero_point, tn_dtype dtype, bool saturates)
{
    bool is_whole = !tn_is_narrow_float(dtype);
    steps = tn_widen(b, steps);
    if (is_whole)
        steps = tn_unary(b, TN_ROUND, steps);
    if (zero_point)
        steps = tn_binary(b, TN_ADD, steps, tn_cast(b, zero_point, steps->dtype));
    if (is_whole) {
        steps = tn_clamp(b, steps, (double)tn_least_integer(dtype), (double)tn_greatest_integer(dtype));
        steps = tn_cast(b, steps, tn_code_dtype(dtype));
    }
    return tn_convert(b, steps, dtype, (tn_rounding){saturates});
}

static tn_value extreme_with_zero(tn_builder *b, tn_function extreme, tn_value x)
{
    tn_axes all = tn_axes_between(0, x->rank);
    return tn_binary_scalar(b, extreme, tn_squeeze(b, tn_reduce(b, extreme, x, all), all), 0);
}

tn_quantized tn_quantize_by_range(tn_builder *b, tn_value x)
{
    x = tn_cast(b, x, TN_F32);
    tn_value least = extreme_with_zero(b, TN_MIN, x);
    tn_value range = tn_binary(b, TN_SUB, extreme_with_zero(b, TN_MAX, x), least);
    tn_value has_range = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_EQUAL, range, 0));
    tn_quantized y = {.scale = tn_keep_where(b, has_range, tn_binary_scalar(b, TN_DIV, range, UINT8_MAX), 1)};
    y.zero_point =
        tn_quantize(b, tn_binary(b, TN_DIV, tn_unary(b, TN_NEG, least), y.scale), NULL, TN_U8, true);
    y.values = tn_quantize(b, tn_binary(b, TN_DIV, x, y.scale), y.zero_point, TN_U8, true);
    return y;
}

/* ---- Products ---- */

/* `inner` is the axis of x that the product sums over, and `outer` the other axis of its matrices. */
static tn_value per_line(tn_builder *b, tn_value parameter, tn_value x, int outer, int inner)
{
    if (x->rank < 2 || is_per_tensor(b, parameter))
        return tn_per_tensor(b, parameter);
    if (parameter->rank == 1)
        return tn_per_axis(b, parameter, x, outer);
    tn_shape shape = tn_shape_of(x);
    shape.dims[inner] = b->sizes->one;
    return tn_broadcast_to(b, tn_decode(b, parameter), &shape);
}

static tn_quantized by_lines(tn_builder *b, tn_quantized x, int outer, int inner)
{
    tn_checked_rank(b, x.values, 1, TN_MAX_RANK, "an operand");
    x.scale = per_line(b, x.scale, x.values, outer, inner);
    x.zero_point = per_line(b, x.zero_point, x.values, outer, inner);
    return x;
}

tn_quantized tn_by_rows(tn_builder *b, tn_quantized left)
{
    return by_lines(b, left, left.values->rank - 2, left.values->rank - 1);
}

tn_quantized tn_by_columns(tn_builder *b, tn_quantized right)
{
    return by_lines(b, right, right.values->rank - 1, right.values->rank - 2);
}

/* How far a centred byte can be from 0. */
static int64_t reach_of(tn_builder *b, tn_quantized x)
{
    int64_t least = tn_least_integer(x.values->dtype), greatest = least + UINT8_MAX;
    if (!x.zero_point)
        return tn_max(-least, greatest);
    tn_value known = tn_beneath_views(x.zero_point);
    if (known->primitive != TN_CONSTANT)
        return UINT8_MAX;
    int64_t reach = 1, count = tn_static_count(b->sizes, known);
    for (int64_t i = 0; i < count; i++) {
        int64_t zero = tn_scalar_load(known->dtype, known->attributes.constant.data, i).integer;
        reach = tn_max(reach, tn_max(zero - least, greatest - zero));
    }
    return reach;
}

#define MOST_PIECES 64

/* How an inner axis is cut, and the type in which each piece's sums are exact. */
typedef struct cutting {
    tn_size length;
    int count;
    tn_dtype dtype;
} cutting;

/* Each place on the axis adds `terms` products to a sum. */
static cutting choose_cutting(tn_builder *b, tn_quantized left, tn_quantized right, tn_size length,
                              tn_size terms)
{
    tn_sizes *sizes = b->sizes;
    tn_size most_terms = tn_size_constant(sizes, (1 << 24) / (reach_of(b, left) * reach_of(b, right)));
    int64_t known;
    bool is_fixed = tn_size_is_constant(sizes, length, &known);
    /* Each count that a dynamic length needs is a variant, so those double. */
    for (int count = 1; count <= MOST_PIECES; count += is_fixed ? 1 : count) {
        tn_size longest = tn_size_divide_up(sizes, length, tn_size_constant(sizes, count));
        if (tn_size_ask_at_most(sizes, tn_size_multiply(sizes, longest, terms), most_terms))
            return (cutting){length, count, TN_F32};
    }
    return (cutting){length, 1, TN_F64};
}

static tn_value piece_of(tn_builder *b, tn_value x, int axis, cutting cut, int index)
{
    tn_sizes *sizes = b->sizes;
    tn_size count = tn_size_constant(sizes, cut.count);
    tn_size start = tn_size_floor_divide(sizes, tn_size_times(sizes, cut.length, index), count);
    tn_size end = tn_size_floor_divide(sizes, tn_size_times(sizes, cut.length, index + 1), count);
    return tn_slice(b, x, axis, start, 1, tn_size_subtract(sizes, end, start));
}

static tn_value centred_as(tn_builder *b, tn_value values, tn_value zero_point, cutting cut)
{
    return tn_cast(b, tn_centre(b, values, zero_point), cut.dtype);
}

static tn_value add_piece(tn_builder *b, tn_value total, tn_value sums)
{
    sums = tn_cast(b, sums, TN_I32);
    return total ? tn_binary(b, TN_ADD, total, sums) : sums;
}

tn_value tn_centred_matmul(tn_builder *b, tn_quantized left, tn_quantized right)
{
    if (tn_is_coded(left.values->dtype) || tn_is_coded(right.values->dtype)) {
        tn_value rows = tn_centre(b, left.values, left.zero_point);
        return tn_matmul(b, rows, tn_centre(b, right.values, right.zero_point));
    }
    int left_axis = left.values->rank - 1, right_axis = (int)tn_max(right.values->rank - 2, 0);
    tn_size inner = right.values->dims[right_axis];
    left.values =
        tn_require_dim(b, left.values, left_axis, inner, "the inner sizes of a matrix product must be equal");
    cutting cut = choose_cutting(b, left, right, inner, b->sizes->one);
    tn_value total = NULL;
    for (int i = 0; i < cut.count; i++) {
        tn_value rows = centred_as(b, piece_of(b, left.values, left_axis, cut, i), left.zero_point, cut);
        tn_value columns =
            centred_as(b, piece_of(b, right.values, right_axis, cut, i), right.zero_point, cut);
        total = add_piece(b, total, tn_matmul(b, rows, columns));
    }
    return total;
}

tn_value tn_product_scale(tn_builder *b, tn_quantized left, tn_quantized right)
{
    /* A vector's product lacks the axis along which the other operand's scale is broadcast. */
    if (right.values->rank == 1 && left.scale->rank > 1)
        left.scale = tn_squeeze(b, left.scale, TN_AXIS(left.scale->rank - 1));
    if (left.values->rank == 1 && right.scale->rank > 1)
        right.scale = tn_squeeze(b, right.scale, TN_AXIS(right.scale->rank - 2));
    return tn_binary(b, TN_MUL, left.scale, right.scale);
}

tn_value tn_scaled_matmul(tn_builder *b, tn_quantized left, tn_quantized right)
{
    left = tn_by_rows(b, left);
    right = tn_by_columns(b, right);
    tn_value sums = tn_cast(b, tn_centred_matmul(b, left, right), TN_F32);
    return tn_binary(b, TN_MUL, sums, tn_product_scale(b, left, right));
}

tn_value tn_centred_convolution(tn_builder *b, const tn_operation *op, tn_quantized x, tn_quantized filter)
{
    tn_sizes *sizes = b->sizes;
    int rank = tn_checked_rank(b, x.values, 3, TN_MAX_RANK, "the input")->rank;
    tn_size members = tn_checked_rank(b, filter.values, rank, rank, "the filter")->dims[1];
    x.zero_point = tn_per_tensor(b, x.zero_point);
    filter.zero_point = tn_per_axis(b, filter.zero_point, filter.values, 0);
    int64_t groups = tn_checked_range(b, tn_attribute_int(b, op, "group", 1), 1, INT32_MAX, "group");
    tn_value grouped = tn_require_dim(b, x.values, 1, tn_size_times(sizes, members, groups),
                                      "the input must have the filter's channels times the groups");
    grouped = tn_split_axis(b, grouped, 1, tn_size_constant(sizes, groups), members);

    cutting cut =
        choose_cutting(b, x, filter, members, tn_size_product(sizes, filter.values->dims + 2, rank - 2));
    tn_value total = NULL;
    for (int i = 0; i < cut.count; i++) {
        tn_value operands[2];
        operands[0] = centred_as(b, tn_merge_axes(b, piece_of(b, grouped, 2, cut, i), 1), x.zero_point, cut);
        operands[1] = centred_as(b, piece_of(b, filter.values, 1, cut, i), filter.zero_point, cut);
        total = add_piece(b, total, tn_delegate(b, op, "Conv", 22, operands, 2));
    }
    return total;
}

tn_value tn_requantize(tn_builder *b, const tn_operation *op, tn_value sums, tn_value scale, int scale_index)
{
    tn_value factor = tn_binary(b, TN_DIV, scale, tn_per_tensor(b, tn_scale_input(b, op, scale_index)));
    tn_value zero_point = tn_input(b, op, scale_index + 1);
    if (!tn_is_narrow_float(zero_point->dtype))
        tn_byte_input(b, op, scale_index + 1);
    tn_value steps = tn_binary(b, TN_MUL, tn_cast(b, sums, TN_F32), factor);
    return tn_quantize(b, steps, tn_per_tensor(b, zero_point), zero_point->dtype, true);
}
