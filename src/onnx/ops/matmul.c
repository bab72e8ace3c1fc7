/* Matrix products. */
#include <math.h>

#include "onnx/ops/ops.h"

static void lower_matmul(tn_builder *b, const tn_operation *op)
{
    tn_value left = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_set_output(op, 0, tn_matmul(b, left, tn_input(b, op, 1)));
}

static tn_value matrix_input(tn_builder *b, const tn_operation *op, int index, const char *name,
                             const char *transposed)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, index, TN_ON_NUMBERS), 2, 2, name);
    return tn_attribute_int(b, op, transposed, 0) ? tn_swap_axes(b, x, 0, 1) : x;
}

static tn_value scaled(tn_builder *b, tn_value x, tn_dtype dtype, double factor)
{
    x = tn_cast(b, x, dtype);
    return factor == 1 ? x : tn_binary_scalar(b, TN_MUL, x, factor);
}

/* alpha·A·B + beta·C, rounded once. As in BLAS, a beta of 0 leaves C unread. */
static void lower_gemm(tn_builder *b, const tn_operation *op)
{
    tn_value left = matrix_input(b, op, 0, "A", "transA"), right = matrix_input(b, op, 1, "B", "transB");
    double alpha = tn_attribute_float(b, op, "alpha", 1), beta = tn_attribute_float(b, op, "beta", 1);
    tn_value product = tn_matmul_wide(b, left, right);
    bool needs_fractions = tn_is_integer(left->dtype) && (alpha != floor(alpha) || beta != floor(beta));
    tn_dtype dtype = needs_fractions ? TN_F64 : product->dtype;
    tn_value y = scaled(b, product, dtype, alpha);

    tn_value addend = tn_optional_input(op, 2);
    if (addend && addend->dtype != left->dtype)
        tn_fail(b, TENON_INVALID_MODEL, "C is %s, but A is %s; cast them to one type",
                tenon_dtype_name(addend->dtype), tenon_dtype_name(left->dtype));
    if (addend && beta != 0) {
        tn_shape shape = tn_shape_of(y);
        y = tn_binary(b, TN_ADD, y, tn_broadcast_to(b, scaled(b, addend, dtype, beta), &shape));
    }
    tn_set_output(op, 0, tn_cast(b, y, left->dtype));
}

const tn_onnx_op tn_matmul_ops[] = {
    {"Gemm", 1, {2, 3}, lower_gemm},
    {"MatMul", 1, {2, 2}, lower_matmul},
    {0},
};
