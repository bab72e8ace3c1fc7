/* ONNX Runtime's weights of a few bits, with a scale for each block. */
#include "onnx/ops/fused.h"
#include "onnx/ops/quantized_arithmetic.h"

static int bits_attribute(tn_builder *b, const tn_operation *op)
{
    int bits = (int)tn_checked_range(b, tn_attribute_int(b, op, "bits", 4), 2, 8, "bits");
    if (8 % bits)
        tn_fail(b, TENON_UNSUPPORTED, "its weights have %d bits; quantize them to 2, 4 or 8", bits);
    return bits;
}

static tn_value packed_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_value x = tn_input(b, op, index);
    if (x->dtype != TN_U8)
        tn_fail(b, TENON_INVALID_MODEL, "input \"%.200s\" is %s, but must be packed into uint8",
                op->node->inputs[index], tn_describe(b, x));
    return x;
}

/* `x` as a matrix, whatever its own shape. */
static tn_value as_matrix(tn_builder *b, tn_value x, tn_size rows, tn_size columns, const char *demand)
{
    tn_require_equal(b, tn_element_size_count(b->sizes, x), tn_size_multiply(b->sizes, rows, columns),
                     demand);
    return tn_reshape(b, x, &(tn_shape){2, {rows, columns}});
}

static tn_size bytes_for(tn_builder *b, tn_size count, int bits)
{
    return tn_size_divide_up(b->sizes, count, tn_size_constant(b->sizes, 8 / bits));
}

/* The first `count` elements of each row, which is padded to a whole byte. */
static tn_value unpack_rows(tn_builder *b, tn_value bytes, int bits, tn_size count)
{
    int last = bytes->rank - 1;
    bytes = tn_require_dim(b, bytes, last, bytes_for(b, count, bits),
                           "there must be a zero point for each scale");
    return tn_slice(b, tn_unpack_bits(b, bytes, bits), last, b->sizes->zero, 1, count);
}

static tn_value middle_code(tn_builder *b, int bits)
{
    return tn_integer(b, TN_U8, 1 << (bits - 1));
}

/* ---- MatMulNBits: A·Wᵀ + bias, where each row of W is padded to whole blocks ---- */

enum { LEFT, CODES, SCALES, ZERO_POINTS, GROUPS, BIAS };

static tn_value at_most_float32(tn_builder *b, tn_value x)
{
    return x->dtype == TN_F64 ? tn_cast(b, x, TN_F32) : x;
}

/* The accuracy level at which the input may be rounded to int8. */
#define INT8_ACCURACY 4

static tn_value block_zero_points(tn_builder *b, const tn_operation *op, tn_value scales, int bits)
{
    const char *demand = "there must be a zero point for each scale";
    tn_value given = tn_input(b, op, ZERO_POINTS);
    tn_size rows = scales->dims[0], blocks = scales->dims[1];
    if (tn_is_float(given->dtype))
        return at_most_float32(b, as_matrix(b, given, rows, blocks, demand));
    tn_value bytes = as_matrix(b, packed_input(b, op, ZERO_POINTS), rows, bytes_for(b, blocks, bits), demand);
    return tn_cast(b, unpack_rows(b, bytes, bits, blocks), TN_F16);
}

void tn_lower_matmul_n_bits(tn_builder *b, const tn_operation *op)
{
    tn_sizes *sizes = b->sizes;
    tn_refuse_attribute(b, op, "weight_prepacked");
    tn_refuse_input(b, op, GROUPS, "g_idx");
    int bits = bits_attribute(b, op);
    tn_size rows = tn_attribute_count(b, op, "N"), inner = tn_attribute_count(b, op, "K");
    tn_size block = tn_attribute_count(b, op, "block_size"), blocks = tn_size_divide_up(sizes, inner, block);
    tn_size block_bytes =
        tn_exact_share(b, block, tn_size_constant(sizes, 8 / bits), "block_size must fill whole bytes");
    tn_value codes =
        as_matrix(b, packed_input(b, op, CODES), rows, tn_size_multiply(sizes, blocks, block_bytes),
                  "B must have the bytes that N, K, bits and block_size imply");
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, LEFT, TN_ON_FLOATS), 1, TN_MAX_RANK, "A");
    x = tn_require_dim(b, x, x->rank - 1, inner, "the inner sizes of a matrix product must be equal");
    tn_shape shape = tn_shape_of(x);
    tn_size count = tn_size_product(sizes, x->dims, x->rank - 1);
    shape.dims[x->rank - 1] = rows;

    tn_value inputs[TN_BLOCK_ZERO_POINTS + 1];
    int input_count = TN_BLOCK_ZERO_POINTS;
    inputs[0] = tn_reshape_unchecked(b, x, &(tn_shape){2, {count, inner}});
    inputs[TN_BLOCK_CODES] = tn_split_axis(b, codes, 1, blocks, block_bytes);
    inputs[TN_BLOCK_SCALES] = as_matrix(b, at_most_float32(b, tn_typed_input(b, op, SCALES, TN_ON_FLOATS)),
                                        rows, blocks, "there must be a scale for each block");
    if (tn_optional_input(op, ZERO_POINTS))
        inputs[input_count++] = block_zero_points(b, op, inputs[TN_BLOCK_SCALES], bits);
    tn_node product = tn_sketch(TN_BLOCK_MATMUL, tn_compute_dtype(x->dtype), 2, (tn_size[]){count, rows},
                                inputs, input_count);
    product.attributes.blocks.bits = bits;
    product.attributes.blocks.may_round_input = tn_attribute_int(b, op, "accuracy_level", 0) == INT8_ACCURACY;
    tn_value y = tn_reshape_unchecked(b, tn_add_node(b, &product), &shape);
    tn_set_output(op, 0, tn_cast(b, tn_add_bias(b, op, BIAS, y), x->dtype));
}

/* ---- MatMulBnb4, whose blocks run on across rows, and whose codes name the levels of bitsandbytes. A matrix
 * is dequantized by a formula over constants, which the device computes once. ---- */

#define LEVEL_COUNT 16

/* Its 4-bit floats, and the quantiles of a normal distribution. */
static const float levels[2][LEVEL_COUNT] = {
    {0, 1 / 192.0f, 2 / 3.0f, 1, 1 / 3.0f, 1 / 2.0f, 1 / 6.0f, 1 / 4.0f, -0.0f, -1 / 192.0f, -2 / 3.0f, -1,
     -1 / 3.0f, -1 / 2.0f, -1 / 6.0f, -1 / 4.0f},
    {-1, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0, 0.0795803f,
     0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f, 1},
};

/* A sum over all the levels, since a gather would be repeated in every run. */
static tn_value levels_of(tn_builder *b, tn_value codes, const float *table)
{
    tn_value names = tn_cast(b, tn_iota(b, tn_size_constant(b->sizes, LEVEL_COUNT)), TN_U8);
    tn_value is_named = tn_binary(b, TN_EQUAL, codes, tn_unsqueeze(b, names, TN_AXIS(1)));
    tn_value terms =
        tn_keep_where(b, is_named, tn_constant(b, TN_F32, 2, (int64_t[]){LEVEL_COUNT, 1}, table), 0);
    return tn_squeeze(b, tn_reduce(b, TN_ADD, terms, TN_AXIS(0)), TN_AXIS(0));
}

void tn_lower_matmul_bnb4(tn_builder *b, const tn_operation *op)
{
    tn_sizes *sizes = b->sizes;
    tn_shape shape = {2, {tn_attribute_count(b, op, "N")}};
    shape.dims[1] = tn_attribute_count(b, op, "K");
    tn_size count = tn_size_product(sizes, shape.dims, 2);
    tn_value codes = as_matrix(b, packed_input(b, op, CODES), bytes_for(b, count, 4), sizes->one,
                               "B must have a byte for every two weights");
    /* Here the high half of a byte comes first. */
    codes = tn_merge_axes(b, tn_reverse(b, tn_unpack_bits(b, codes, 4), 1), 0);
    int64_t kind = tn_checked_range(b, tn_required_int(b, op, "quant_type"), 0, 1, "quant_type");
    tn_value weights = levels_of(b, tn_slice(b, codes, 0, sizes->zero, 1, count), levels[kind]);
    tn_size block = tn_attribute_count(b, op, "block_size");
    weights =
        tn_binary(b, TN_MUL, weights, tn_per_block(b, tn_scale_input(b, op, SCALES), weights, 0, block));

    tn_value x = tn_typed_input(b, op, LEFT, TN_ON_FLOATS);
    weights = tn_reshape(b, tn_cast(b, weights, x->dtype), &shape);
    tn_set_output(
        op, 0,
        tn_matmul(b, x, tn_attribute_int(b, op, "transB", 1) ? tn_swap_axes(b, weights, 0, 1) : weights));
}

/* ---- GatherBlockQuantized, which dequantizes only what it picks ---- */

typedef struct picking {
    int axis, block_axis;
    tn_size block;
    tn_value indices; /* all in range, and none negative */
} picking;

/* A scale or zero point for each of the `picked` elements. */
static tn_value picked_parameter(tn_builder *b, const picking *p, tn_value parameter, tn_value picked)
{
    if (p->axis == p->block_axis)
        return tn_take(b, parameter, tn_binary(b, TN_DIV, p->indices, tn_size_scalar(b, p->block)), p->axis);
    int axis = p->block_axis + (p->block_axis > p->axis ? p->indices->rank - 1 : 0);
    return tn_per_block(b, tn_take(b, parameter, p->indices, p->axis), picked, axis, p->block);
}

void tn_lower_gather_block_quantized(tn_builder *b, const tn_operation *op)
{
    enum { DATA, INDICES };
    tn_sizes *sizes = b->sizes;
    tn_value data = tn_input(b, op, DATA);
    bool is_packed = !tn_is_narrow_integer(data->dtype) && !tn_is_narrow_float(data->dtype);
    tn_value codes = is_packed ? packed_input(b, op, DATA) : tn_codes_of(data);
    int bits = is_packed ? bits_attribute(b, op) : 8, last = data->rank - 1;
    picking p = {tn_checked_axis(b, tn_attribute_int(b, op, "gather_axis", 0), data->rank)};
    p.block_axis = tn_checked_axis(b, tn_attribute_int(b, op, "quantize_axis", 1), data->rank);
    if (bits < 8 && p.axis == last)
        tn_fail(b, TENON_INVALID_MODEL,
                "it gathers along the last axis, which is packed; use int4 or uint4 data");

    tn_shape blocks = tn_shape_of(data);
    blocks.dims[last] = tn_size_times(sizes, blocks.dims[last], 8 / bits);
    int64_t block =
        tn_checked_range(b, tn_attribute_int(b, op, "block_size", 128), 0, INT32_MAX, "block_size");
    p.block =
        block ? tn_size_constant(sizes, block) : tn_size_max(sizes, blocks.dims[p.block_axis], sizes->one);
    blocks.dims[p.block_axis] = tn_size_divide_up(sizes, blocks.dims[p.block_axis], p.block);
    tn_value scales =
        tn_checked_rank(b, tn_typed_input(b, op, SCALES, TN_ON_FLOATS), data->rank, data->rank, "scales");
    scales = tn_require_dim(b, scales, p.block_axis, blocks.dims[p.block_axis],
                            "there must be a scale for each block");
    scales = tn_broadcast_to(b, scales, &blocks);

    /* An index that is out of range gives zeros. */
    tn_value indices = tn_cast(b, tn_typed_input(b, op, INDICES, TN_ON_INTEGERS), TN_I64);
    tn_value length = tn_size_scalar(b, data->dims[p.axis]), wrapped = tn_binary(b, TN_ADD, indices, length);
    indices = tn_select(b, tn_binary_scalar(b, TN_LESS, indices, 0), wrapped, indices);
    p.indices = tn_binary(b, TN_MIN, indices, tn_size_scalar(b, tn_size_plus(sizes, data->dims[p.axis], -1)));
    p.indices = tn_binary_scalar(b, TN_MAX, p.indices, 0);
    tn_value is_inside = tn_binary(b, TN_EQUAL, indices, p.indices);
    is_inside = tn_unsqueeze(b, is_inside, tn_axes_between(indices->rank, indices->rank + last - p.axis));

    tn_value picked = tn_coded(b, data->dtype, tn_unpack_bits(b, tn_take(b, codes, p.indices, p.axis), bits));
    tn_value zero_points = tn_zero_point_input(b, op, ZERO_POINTS, data->dtype);
    if (zero_points) {
        zero_points = tn_decode(b, tn_checked_rank(b, zero_points, data->rank, data->rank, "zero_points"));
        zero_points = tn_require_shape(b, unpack_rows(b, zero_points, bits, blocks.dims[last]), &blocks,
                                       "there must be a zero point for each scale");
        zero_points = picked_parameter(b, &p, zero_points, picked);
    } else if (is_packed) {
        zero_points = middle_code(b, bits);
    }
    tn_value y = tn_centre(b, picked, zero_points);
    y = tn_binary(b, TN_MUL, y, tn_cast(b, picked_parameter(b, &p, scales, picked), TN_F32));
    tn_set_output(op, 0, tn_cast(b, tn_keep_where(b, is_inside, y, 0), scales->dtype));
}
