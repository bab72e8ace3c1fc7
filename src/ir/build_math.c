/* Builders of the primitives that compute. */
#include "ir/bundle.h"
#include "ir/random.h"

static void require_same_dtype(tn_builder *b, tn_value x, tn_value y)
{
    if (x->dtype != y->dtype)
        tn_fail(b, TENON_INVALID_MODEL, "its operands must have one type, but are %s and %s; add a Cast",
                tn_describe(b, x), tn_describe(b, y));
}

static void require_float(tn_builder *b, tn_value x)
{
    if (!tn_is_float(x->dtype))
        tn_fail(b, TENON_INVALID_MODEL, "it takes floating-point tensors, not %s; add a Cast",
                tn_describe(b, x));
}

static void require_function_takes(tn_builder *b, tn_function function, tn_value x)
{
    if (!tn_function_takes(function, x->dtype))
        tn_fail(b, TENON_INVALID_MODEL, "%s is not defined for %s; add a Cast", tn_functions[function].name,
                tenon_dtype_name(x->dtype));
}

static tn_value filled(tn_builder *b, tn_dtype dtype, tn_scalar value, const tn_shape *shape)
{
    return tn_broadcast_to(b, tn_scalar_constant(b, dtype, value), shape);
}

/* ---- Elementwise ---- */

static tn_value elementwise(tn_builder *b, tn_function function, tn_ties ties, tn_dtype dtype,
                            tn_value *operands, int count)
{
    require_function_takes(b, function, operands[count - 1]);
    tn_shape shape = tn_shape_of(operands[0]);
    for (int i = 1; i < count; i++) {
        tn_shape other = tn_shape_of(operands[i]);
        shape = tn_broadcast_shapes(b, &shape, &other);
    }
    for (int i = 0; i < count; i++)
        operands[i] = tn_broadcast_to(b, operands[i], &shape);
    if (tn_functions[function].traits & TN_GIVES_BOOL)
        dtype = TN_BOOL;
    tn_node sketch = tn_sketch(TN_ELEMENTWISE, dtype, shape.rank, shape.dims, operands, count);
    sketch.attributes.function = function;
    sketch.attributes.ties = ties;
    return tn_add_node(b, &sketch);
}

tn_value tn_unary(tn_builder *b, tn_function function, tn_value x)
{
    return elementwise(b, function, TN_TIES_ARE_SHARED, x->dtype, &x, 1);
}

tn_value tn_binary(tn_builder *b, tn_function function, tn_value x, tn_value y)
{
    require_same_dtype(b, x, y);
    return elementwise(b, function, TN_TIES_ARE_SHARED, x->dtype, (tn_value[]){x, y}, 2);
}

tn_value tn_select(tn_builder *b, tn_value condition, tn_value then, tn_value otherwise)
{
    if (condition->dtype != TN_BOOL)
        tn_fail(b, TENON_INVALID_MODEL, "the condition must be bool, not %s; add a Cast",
                tn_describe(b, condition));
    require_same_dtype(b, then, otherwise);
    return elementwise(b, TN_SELECT, TN_TIES_ARE_SHARED, then->dtype,
                       (tn_value[]){condition, then, otherwise}, 3);
}

tn_value tn_cast(tn_builder *b, tn_value x, tn_dtype dtype)
{
    return x->dtype == dtype ? x : elementwise(b, TN_CAST, TN_TIES_ARE_SHARED, dtype, &x, 1);
}

tn_value tn_binary_scalar(tn_builder *b, tn_function function, tn_value x, double y)
{
    return tn_binary(b, function, x, tn_real(b, x->dtype, y));
}

tn_value tn_keep_where(tn_builder *b, tn_value condition, tn_value x, double fill)
{
    return tn_select(b, condition, x, tn_real(b, x->dtype, fill));
}

tn_value tn_complement(tn_builder *b, tn_value x)
{
    return tn_binary(b, TN_SUB, tn_real(b, x->dtype, 1), x);
}

tn_value tn_extreme(tn_builder *b, tn_function function, tn_value x, tn_value y, tn_ties ties)
{
    require_same_dtype(b, x, y);
    return elementwise(b, function, ties, x->dtype, (tn_value[]){x, y}, 2);
}

tn_value tn_attains(tn_builder *b, tn_value x, tn_value extreme)
{
    tn_value equal = tn_binary(b, TN_EQUAL, x, extreme);
    return tn_is_float(x->dtype) ? tn_binary(b, TN_OR, equal, tn_unary(b, TN_IS_NAN, x)) : equal;
}

tn_value tn_widen(tn_builder *b, tn_value x)
{
    return tn_cast(b, x, tn_compute_dtype(x->dtype));
}

/* ---- Random numbers ---- */

tn_size tn_random_key(tn_builder *b, const char *name)
{
    return tn_size_plus(b->sizes, b->random_key, tn_random_key_part(tn_hash(name, strlen(name))));
}

tn_value tn_random_uniform(tn_builder *b, const tn_shape *shape, tn_size key)
{
    tn_size count = tn_size_product(b->sizes, shape->dims, shape->rank);
    tn_node counting = tn_sketch(TN_IOTA, TN_I64, 1, &count, NULL, 0);
    tn_value operands[2] = {tn_reshape_unchecked(b, tn_add_node(b, &counting), shape)};
    operands[1] = tn_size_scalar(b, key);
    return elementwise(b, TN_RANDOM, TN_TIES_ARE_SHARED, TN_F32, operands, 2);
}

tn_value tn_dropout_mask(tn_builder *b, const tn_shape *shape, double ratio, tn_size key)
{
    tn_value numbers = tn_random_uniform(b, shape, key);
    return tn_binary(b, TN_LESS_EQUAL, tn_real(b, TN_F32, ratio), numbers);
}

tn_value tn_drop_out(tn_builder *b, tn_value x, double ratio, tn_size key)
{
    tn_shape shape = tn_shape_of(x);
    tn_value kept = tn_dropout_mask(b, &shape, ratio, key);
    tn_value scaled = tn_binary_scalar(b, TN_MUL, tn_widen(b, x), ratio < 1 ? 1 / (1 - ratio) : 0);
    return tn_cast(b, tn_select(b, kept, scaled, tn_real(b, scaled->dtype, 0)), x->dtype);
}

/* ---- Along axes ---- */

tn_value tn_reduce(tn_builder *b, tn_function function, tn_value x, tn_axes axes)
{
    require_function_takes(b, function, x);
    tn_shape shape = tn_shape_of(x);
    tn_axes reduced = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        if ((axes & TN_AXIS(axis)) && !tn_size_is(b->sizes, x->dims[axis], 1)) {
            reduced |= TN_AXIS(axis);
            shape.dims[axis] = b->sizes->one;
        }
    }
    if (tn_static_count(b->sizes, x) == 0)
        return filled(b, x->dtype, tn_reduction_identity(function, x->dtype), &shape);
    tn_node sketch = tn_sketch(TN_REDUCE, x->dtype, shape.rank, shape.dims, &x, 1);
    sketch.attributes.reduce.function = function;
    sketch.attributes.reduce.axes = reduced;
    return reduced ? tn_add_node(b, &sketch) : x;
}

tn_value tn_mean(tn_builder *b, tn_value x, tn_axes axes)
{
    /* A narrow type may hold neither the sum nor the count. */
    tn_dtype wide = tn_is_float(x->dtype) || x->dtype == TN_U64 ? tn_compute_dtype(x->dtype) : TN_I64;
    tn_value sum = tn_reduce(b, TN_ADD, tn_cast(b, x, wide), axes);
    tn_value count = tn_cast(b, tn_size_scalar(b, tn_size_of_axes(b->sizes, x, axes)), wide);
    return tn_cast(b, tn_binary(b, TN_DIV, sum, count), x->dtype);
}

static tn_node composite(tn_builder *b, tn_primitive primitive, const tn_value *x)
{
    require_float(b, *x);
    return tn_sketch(primitive, (*x)->dtype, (*x)->rank, (*x)->dims, x, 1);
}

tn_value tn_softmax(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_node sketch = composite(b, TN_SOFTMAX, &x);
    sketch.attributes.axes = axes;
    return tn_add_node(b, &sketch);
}

tn_value tn_softmax_gradient(tn_builder *b, tn_value result, tn_value gradient, tn_axes axes)
{
    tn_value expected = tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, gradient, result), axes);
    return tn_binary(b, TN_MUL, result, tn_binary(b, TN_SUB, gradient, expected));
}

tn_value tn_log_softmax(tn_builder *b, tn_value x, tn_axes axes)
{
    tn_node sketch = composite(b, TN_LOG_SOFTMAX, &x);
    sketch.attributes.axes = axes;
    return tn_add_node(b, &sketch);
}

tn_value tn_log_softmax_gradient(tn_builder *b, tn_value result, tn_value gradient, tn_axes axes)
{
    tn_value total = tn_reduce(b, TN_ADD, gradient, axes);
    return tn_binary(b, TN_SUB, gradient, tn_binary(b, TN_MUL, tn_unary(b, TN_EXP, result), total));
}

tn_value tn_normalize(tn_builder *b, tn_value x, tn_axes axes, double epsilon, bool centered)
{
    tn_node sketch = composite(b, TN_NORMALIZE, &x);
    sketch.attributes.normalize.epsilon = epsilon;
    sketch.attributes.normalize.axes = axes;
    sketch.attributes.normalize.centered = centered;
    return tn_add_node(b, &sketch);
}

tn_value tn_inverse_spread(tn_builder *b, tn_value x, tn_axes axes, double epsilon)
{
    tn_value power = tn_mean(b, tn_binary(b, TN_MUL, x, x), axes);
    tn_value spread = tn_unary(b, TN_SQRT, tn_binary_scalar(b, TN_ADD, power, epsilon));
    return tn_binary(b, TN_DIV, tn_real(b, x->dtype, 1), spread);
}

tn_value tn_cross_entropy(tn_builder *b, tn_value scores, tn_value labels, int axis)
{
    require_float(b, scores);
    tn_shape shape = tn_shape_of(scores);
    shape.dims[axis] = b->sizes->one;
    tn_value inputs[] = {scores, tn_require_shape(b, tn_cast(b, labels, TN_I64), &shape,
                                                  "each row of scores needs one label")};
    tn_node sketch = tn_sketch(TN_CROSS_ENTROPY, scores->dtype, shape.rank, shape.dims, inputs, 2);
    sketch.attributes.axis = axis;
    return tn_add_node(b, &sketch);
}

/* ---- Heavy ---- */

static tn_value broadcast_batch(tn_builder *b, tn_value x, tn_shape batch)
{
    tn_append_dim(b, &batch, x->dims[x->rank - 2]);
    tn_append_dim(b, &batch, x->dims[x->rank - 1]);
    return tn_broadcast_to(b, x, &batch);
}

tn_value tn_as_rows(tn_builder *b, tn_value x)
{
    tn_shape rows = {2, {tn_size_product(b->sizes, x->dims, x->rank - 1), x->dims[x->rank - 1]}};
    return tn_reshape_unchecked(b, x, &rows);
}

/* The operands are left and right; and for bytes, the zero point of each, which has its rank. */
static tn_value multiply_matrices(tn_builder *b, tn_value *operands, int count, tn_dtype dtype)
{
    const char *demand = "the inner sizes of a matrix product must be equal";
    tn_value left = operands[0], right = operands[1];
    tn_size inner = left->dims[left->rank - 1];
    tn_require_equal(b, inner, right->dims[right->rank - 2], demand);
    operands[1] = right = tn_require_dim(b, right, right->rank - 2, inner, demand);

    tn_shape left_batch = tn_shape_of(left), right_batch = tn_shape_of(right);
    left_batch.rank -= 2;
    right_batch.rank -= 2;
    tn_shape batch = tn_broadcast_shapes(b, &left_batch, &right_batch), shape = batch;
    tn_append_dim(b, &shape, left->dims[left->rank - 2]);
    tn_append_dim(b, &shape, right->dims[right->rank - 1]);
    if (tn_size_is(b->sizes, inner, 0))
        return tn_zeros(b, dtype, &shape);

    /* With one matrix on the right, as in a linear layer, the batch is only more rows. */
    if (right->rank == 2 && left->rank > 2) {
        for (int i = 0; i < count; i += 2)
            operands[i] = tn_as_rows(b, operands[i]);
        return tn_reshape_unchecked(b, multiply_matrices(b, operands, count, dtype), &shape);
    }
    for (int i = 0; i < count; i++)
        operands[i] = broadcast_batch(b, operands[i], batch);
    tn_node sketch =
        tn_sketch(count == 2 ? TN_MATMUL : TN_BYTE_MATMUL, dtype, shape.rank, shape.dims, operands, count);
    return tn_add_node(b, &sketch);
}

static tn_value multiply(tn_builder *b, tn_bytes left, tn_bytes right, bool of_bytes, tn_dtype dtype)
{
    bool is_row = left.values->rank == 1, is_column = right.values->rank == 1;
    if (left.values->rank == 0 || right.values->rank == 0)
        tn_fail(b, TENON_INVALID_MODEL, "a matrix product takes no scalars; use Mul");
    left.values = is_row ? tn_unsqueeze(b, left.values, TN_AXIS(0)) : left.values;
    right.values = is_column ? tn_unsqueeze(b, right.values, TN_AXIS(1)) : right.values;
    tn_value operands[4] = {left.values, right.values};
    if (of_bytes) {
        operands[2] = tn_spread_zero_point(b, left, TN_AXIS(left.values->rank - 1));
        operands[3] = tn_spread_zero_point(b, right, TN_AXIS(right.values->rank - 2));
    }
    tn_value product = multiply_matrices(b, operands, of_bytes ? 4 : 2, dtype);
    return tn_squeeze(
        b, product, (is_row ? TN_AXIS(product->rank - 2) : 0) | (is_column ? TN_AXIS(product->rank - 1) : 0));
}

static tn_value matmul(tn_builder *b, tn_value left, tn_value right, tn_dtype dtype)
{
    require_same_dtype(b, left, right);
    require_function_takes(b, TN_MUL, left);
    return multiply(b, (tn_bytes){left}, (tn_bytes){right}, false, dtype);
}

tn_value tn_matmul(tn_builder *b, tn_value left, tn_value right)
{
    return matmul(b, left, right, left->dtype);
}

tn_value tn_matmul_wide(tn_builder *b, tn_value left, tn_value right)
{
    return matmul(b, left, right, tn_compute_dtype(left->dtype));
}

tn_value tn_byte_matmul(tn_builder *b, tn_bytes left, tn_bytes right)
{
    return multiply(b, left, right, true, TN_I32);
}

tn_value tn_host(tn_builder *b, tn_host_work work, const tn_value *operands, int operand_count,
                 tn_dtype dtype, const tn_shape *shape)
{
    tn_value *codes = TN_NEW(b->arena, tn_value, operand_count);
    for (int i = 0; i < operand_count; i++)
        codes[i] = tn_codes_of(operands[i]);
    tn_node sketch = tn_sketch(TN_HOST, tn_code_dtype(dtype), shape->rank, shape->dims, codes, operand_count);
    sketch.attributes.host.name = work.name;
    sketch.attributes.host.function = work.function;
    sketch.attributes.host.settings = work.settings;
    sketch.attributes.host.gives_strings = dtype == TENON_STRING;
    return tn_coded(b, dtype, tn_add_node(b, &sketch));
}
