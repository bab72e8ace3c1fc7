/* Operators that make a tensor from attributes, sizes or a few scalars. */
#include "onnx/ops/ops.h"

/* Exactly one attribute holds the value, and its kind says how. */
static void lower_constant(tn_builder *b, const tn_operation *op)
{
    if (op->node->attribute_count != 1)
        tn_fail(b, TENON_INVALID_MODEL,
                "it has %d attributes, but must have exactly one, which holds its value",
                op->node->attribute_count);
    const tn_onnx_attribute *value = op->node->attributes;
    int64_t count = value->count;
    switch (value->kind) {
    case TN_ATTRIBUTE_TENSOR: tn_set_output(op, 0, tn_lower_tensor(b, value->tensor)); break;
    case TN_ATTRIBUTE_FLOAT:
    case TN_ATTRIBUTE_FLOATS:
        tn_set_output(op, 0,
                      tn_constant(b, TN_F32, value->kind == TN_ATTRIBUTE_FLOATS, &count, value->floats));
        break;
    case TN_ATTRIBUTE_INT:
    case TN_ATTRIBUTE_INTS:
        tn_set_output(op, 0, tn_constant(b, TN_I64, value->kind == TN_ATTRIBUTE_INTS, &count, value->ints));
        break;
    case TN_ATTRIBUTE_STRING:
    case TN_ATTRIBUTE_STRINGS:
        tn_set_output(op, 0,
                      tn_string_constant(b, value->kind == TN_ATTRIBUTE_STRINGS, &count, value->strings));
        break;
    default:
        tn_fail(b, TENON_INVALID_MODEL, "attribute \"%.200s\" holds no tensor; export the model again",
                value->name);
    }
}

static void lower_constant_of_shape(tn_builder *b, const tn_operation *op)
{
    tn_input(b, op, 0);
    tn_size_operand dims = tn_read_sizes(b, op, "shape", 0, 0);
    tn_shape shape = {0};
    for (int i = 0; i < dims.count; i++)
        tn_append_dim(b, &shape, tn_checked_length(b, dims.items[i], "a size must not be negative"));
    const tn_onnx_attribute *value = tn_attribute(b, op, "value", TN_ATTRIBUTE_TENSOR);
    tn_value fill = value ? tn_lower_tensor(b, value->tensor) : tn_real(b, TN_F32, 0);
    tn_value codes = tn_checked_scalar(b, tn_codes_of(fill), "value");
    tn_set_output(op, 0, tn_coded(b, fill->dtype, tn_broadcast_to(b, codes, &shape)));
}

static int clamped_axis(int64_t axis, int rank)
{
    return (int)tn_min(tn_max(axis < 0 ? axis + rank : axis, 0), rank);
}

static void lower_shape(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_shape shape = tn_shape_of(x);
    int start = clamped_axis(tn_attribute_int(b, op, "start", 0), x->rank);
    int end = clamped_axis(tn_attribute_int(b, op, "end", x->rank), x->rank);
    tn_set_output(op, 0, tn_size_list(b, shape.dims + start, end > start ? end - start : 0));
}

static void lower_size(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_size_scalar(b, tn_element_size_count(b->sizes, tn_input(b, op, 0))));
}

/* ceil(span / delta), as a size that stays symbolic if the operands are sizes. */
static tn_size count_integer_steps(tn_builder *b, tn_value span, tn_value delta)
{
    tn_sizes *sizes = b->sizes;
    tn_size distance = tn_as_size(b, span, "limit"), step = tn_as_size(b, delta, "delta");
    tn_require_equal(b, tn_size_if_equal(sizes, step, sizes->zero, sizes->one, sizes->zero), sizes->zero,
                     "delta must not be 0");
    if (distance->is_constant || distance->from_data) {
        /* Beyond this bound, the distance may have been clamped on its way to being a size. */
        tn_size magnitude = tn_size_max(sizes, distance, tn_size_times(sizes, distance, -1));
        tn_require_at_most(b, magnitude, tn_size_constant(sizes, TN_SIZE_LIMIT - 1),
                           "start and limit must be less than 2^56 apart");
    }
    return tn_size_times(sizes, tn_size_floor_divide(sizes, tn_size_times(sizes, distance, -1), step), -1);
}

/* The division is in double precision, as in ONNX's shape inference. */
static tn_size count_real_steps(tn_builder *b, tn_value span, tn_value delta)
{
    tn_value distance = tn_cast(b, span, TN_F64), step = tn_cast(b, delta, TN_F64);
    tn_value count = tn_unary(b, TN_CEIL, tn_binary(b, TN_DIV, distance, step));
    tn_value never_ends = tn_binary_scalar(b, TN_EQUAL, step, 0);
    count = tn_select(b, never_ends, tn_real(b, TN_F64, 2.0 * TN_MAX_ELEMENTS), count);
    tn_size steps = tn_as_size(b, tn_cast(b, count, TN_I64), "limit");
    tn_require_at_most(b, steps, tn_size_constant(b->sizes, TN_MAX_ELEMENTS),
                       "delta must not be 0, nor so small that the result is too long");
    return steps;
}

/* start + i·delta, for as long as that falls short of limit. */
static void lower_range(tn_builder *b, const tn_operation *op)
{
    tn_dtype dtype = tn_typed_input(b, op, 0, TN_ON_NUMBERS)->dtype;
    tn_dtype wide = tn_is_float(dtype) ? tn_compute_dtype(dtype) : TN_I64;
    tn_value start = tn_cast(b, tn_checked_scalar(b, tn_input(b, op, 0), "start"), wide);
    tn_value limit = tn_cast(b, tn_checked_scalar(b, tn_input(b, op, 1), "limit"), wide);
    tn_value delta = tn_cast(b, tn_checked_scalar(b, tn_input(b, op, 2), "delta"), wide);

    tn_value span = tn_binary(b, TN_SUB, limit, start);
    tn_size count = (wide == TN_I64 ? count_integer_steps : count_real_steps)(b, span, delta);
    tn_value steps = tn_cast(b, tn_iota(b, tn_size_max(b->sizes, count, b->sizes->zero)), wide);
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_ADD, tn_binary(b, TN_MUL, steps, delta), start), dtype));
}

/* For each place in the last two axes of `x`, its column minus its row. */
static tn_value diagonal_numbers(tn_builder *b, tn_value x)
{
    tn_shape matrix = {2, {x->dims[x->rank - 2], x->dims[x->rank - 1]}};
    tn_value columns = tn_coordinates(b, &matrix, 1);
    return tn_binary(b, TN_SUB, columns, tn_coordinates(b, &matrix, 0));
}

static void lower_eye_like(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_input(b, op, 0), 2, 2, "the input");
    tn_dtype dtype = tn_checked_dtype(b, tn_attribute_int(b, op, "dtype", x->dtype));
    tn_value k = tn_integer(b, TN_I64, tn_attribute_int(b, op, "k", 0));
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_EQUAL, diagonal_numbers(b, x), k), dtype));
}

static void lower_trilu(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_input(b, op, 0), 2, TN_MAX_RANK, "the input");
    tn_value k = tn_optional_input(op, 1);
    k = k ? tn_checked_scalar(b, k, "k") : tn_integer(b, TN_I64, 0);
    tn_value diagonal = diagonal_numbers(b, x);
    tn_value kept = tn_attribute_int(b, op, "upper", 1) ? tn_binary(b, TN_LESS_EQUAL, k, diagonal)
                                                        : tn_binary(b, TN_LESS_EQUAL, diagonal, k);
    tn_set_output(op, 0, tn_keep_where(b, kept, x, 0));
}

/* An index out of range gives a row that is all "off". From opset 11, a negative one counts from the end. */
static void lower_one_hot(tn_builder *b, const tn_operation *op)
{
    tn_value indices = tn_cast(b, tn_typed_input(b, op, 0, TN_ON_NUMBERS), TN_I64);
    tn_value depth = tn_cast(b, tn_checked_scalar(b, tn_input(b, op, 1), "depth"), TN_I64);
    tn_value values = tn_checked_shape(b, tn_input(b, op, 2), (tn_shape){1, {tn_size_constant(b->sizes, 2)}},
                                       "values must be [off, on]");
    int axis = tn_attribute_axis(b, op, -1, indices->rank + 1);
    if (op->opset >= 11) {
        tn_value negative = tn_binary_scalar(b, TN_LESS, indices, 0);
        indices = tn_select(b, negative, tn_binary(b, TN_ADD, indices, depth), indices);
    }
    indices = tn_unsqueeze(b, indices, TN_AXIS(axis));
    tn_shape shape = tn_shape_of(indices);
    shape.dims[axis] = tn_checked_length(b, tn_as_size(b, depth, "depth"), "depth must not be negative");
    tn_value hot = tn_binary(b, TN_EQUAL, indices, tn_coordinates(b, &shape, axis));
    tn_value off = tn_pick(b, values, 0, b->sizes->zero), on = tn_pick(b, values, 0, b->sizes->one);
    tn_set_output(op, 0, tn_select(b, hot, on, off));
}

const tn_onnx_op tn_source_ops[] = {
    {"Constant", 1, {0, 0}, lower_constant},
    {"ConstantOfShape", 9, {1, 1}, lower_constant_of_shape},
    {"EyeLike", 9, {1, 1}, lower_eye_like},
    {"OneHot", 9, {3, 3}, lower_one_hot, .moves = TN_INPUT_BIT(2)},
    {"Range", 11, {3, 3}, lower_range},
    {"Shape", 1, {1, 1}, lower_shape, .takes = TN_TAKES_CODED},
    {"Size", 1, {1, 1}, lower_size, .takes = TN_TAKES_CODED},
    {"Trilu", 14, {1, 2}, lower_trilu, .moves = TN_INPUT_BIT(0)},
    {0},
};
