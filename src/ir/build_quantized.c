/* Quantized products as formulas over floats, for a device that has no kernel for one. */
#include "base/integer.h"
#include "ir/builder.h"

tn_value tn_spread_zero_point(tn_builder *b, tn_bytes x, tn_axes shared)
{
    tn_shape shape = tn_shape_of(x.values);
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = shared & TN_AXIS(axis) ? b->sizes->one : shape.dims[axis];
    return tn_broadcast_to(b, x.zero_point ? x.zero_point : tn_integer(b, x.values->dtype, 0), &shape);
}

/* ---- Bytes. Float32 products are exact for whole numbers while every sum stays within 2^24, so the inner
 * axis is cut into pieces that short, whose results are added as int32. ---- */

#define MOST_PIECES 64

/* How far a centred byte can be from 0. */
static int64_t reach_of(tn_builder *b, tn_value zero_point)
{
    int64_t least = zero_point->dtype == TN_I8 ? INT8_MIN : 0, greatest = least + UINT8_MAX;
    tn_value known = tn_beneath_views(zero_point);
    if (known->primitive != TN_CONSTANT)
        return UINT8_MAX;
    int64_t reach = 1, count = tn_static_count(b->sizes, known);
    for (int64_t i = 0; i < count; i++) {
        int64_t zero = tn_scalar_load(known->dtype, known->attributes.constant.data, i).integer;
        reach = tn_max(reach, tn_max(zero - least, greatest - zero));
    }
    return reach;
}

/* How an inner axis is cut, and the type in which each piece's sums are exact. */
typedef struct cutting {
    tn_size length;
    int count;
    tn_dtype dtype;
} cutting;

/* Each place on the axis adds `terms` products to a sum. */
static cutting choose_cutting(tn_builder *b, tn_value product, tn_size length, tn_size terms)
{
    tn_sizes *sizes = b->sizes;
    int64_t greatest_term = reach_of(b, product->inputs[2]) * reach_of(b, product->inputs[3]), known;
    tn_size most_terms = tn_size_constant(sizes, (1 << 24) / greatest_term);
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

static tn_value centred(tn_builder *b, tn_value x, tn_value zero_point, tn_dtype dtype)
{
    x = tn_cast(b, x, dtype);
    return tn_binary(b, TN_SUB, x, tn_cast(b, zero_point, dtype));
}

static tn_value add_piece(tn_builder *b, tn_value total, tn_value sums)
{
    sums = tn_cast(b, sums, TN_I32);
    return total ? tn_binary(b, TN_ADD, total, sums) : sums;
}

tn_value tn_byte_matmul_by_parts(tn_builder *b, tn_value node)
{
    const tn_value *in = node->inputs;
    int last = node->rank - 1;
    cutting cut = choose_cutting(b, node, in[0]->dims[last], b->sizes->one);
    tn_value total = NULL;
    for (int i = 0; i < cut.count; i++) {
        tn_value rows = centred(b, piece_of(b, in[0], last, cut, i), in[2], cut.dtype);
        tn_value columns = centred(b, piece_of(b, in[1], last - 1, cut, i), in[3], cut.dtype);
        total = add_piece(b, total, tn_matmul(b, rows, columns));
    }
    return total;
}

tn_value tn_byte_convolution_by_parts(tn_builder *b, tn_value node)
{
    tn_sizes *sizes = b->sizes;
    const tn_value *in = node->inputs;
    tn_size members = in[1]->dims[1];
    tn_size groups = tn_size_constant(sizes, node->attributes.convolution.groups);
    tn_value grouped = tn_split_axis(b, in[0], 1, groups, members);
    cutting cut = choose_cutting(b, node, members, tn_size_product(sizes, in[1]->dims + 2, node->rank - 2));
    tn_node piece = *node;
    piece.primitive = TN_CONVOLUTION;
    piece.dtype = cut.dtype;
    piece.input_count = 2;
    tn_value total = NULL;
    for (int i = 0; i < cut.count; i++) {
        tn_value operands[2];
        operands[0] = centred(b, tn_merge_axes(b, piece_of(b, grouped, 2, cut, i), 1), in[2], cut.dtype);
        operands[1] = centred(b, piece_of(b, in[1], 1, cut, i), in[3], cut.dtype);
        if (!tn_size_is(sizes, operands[0]->dims[1], 0))
            total = add_piece(b, total, tn_remake(b, &piece, operands));
    }
    return total;
}

/* ---- Blocks ---- */

tn_value tn_centred_codes(tn_builder *b, tn_value node, const tn_value *inputs)
{
    int bits = node->attributes.blocks.bits;
    tn_value codes = tn_unpack_bits(b, inputs[TN_BLOCK_CODES], bits);
    tn_value zero_points = node->input_count > TN_BLOCK_ZERO_POINTS
                               ? tn_unsqueeze(b, inputs[TN_BLOCK_ZERO_POINTS], TN_AXIS(2))
                               : tn_real(b, TN_F32, 1 << (bits - 1));
    return centred(b, codes, zero_points, TN_F32);
}

tn_value tn_block_weights(tn_builder *b, tn_value node, const tn_value *inputs)
{
    tn_value x = node->inputs[0], weights = tn_centred_codes(b, node, inputs);
    tn_value scales = tn_cast(b, inputs[TN_BLOCK_SCALES], TN_F32);
    weights = tn_binary(b, TN_MUL, weights, tn_unsqueeze(b, scales, TN_AXIS(2)));
    return tn_slice(b, tn_merge_axes(b, tn_cast(b, weights, x->dtype), 1), 1, b->sizes->zero, 1, x->dims[1]);
}

tn_value tn_block_matmul_by_parts(tn_builder *b, tn_value node)
{
    return tn_matmul_wide(b, node->inputs[0], tn_swap_axes(b, tn_block_weights(b, node, node->inputs), 0, 1));
}
