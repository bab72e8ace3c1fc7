/* The gradients of the elementwise functions. At a kink they are PyTorch's. */
#include <math.h>

#include "grad/tape.h"

static tn_value times(tn_builder *b, tn_value x, tn_value y)
{
    return tn_binary(b, TN_MUL, x, y);
}

static tn_value one_plus(tn_builder *b, tn_value x)
{
    return tn_binary_scalar(b, TN_ADD, x, 1);
}

/* 1 - x², in a form that keeps its digits near ±1. */
static tn_value one_minus_square(tn_builder *b, tn_value x)
{
    tn_value below = tn_complement(b, x);
    return times(b, below, one_plus(b, x));
}

static tn_value except_where(tn_builder *b, tn_value condition, tn_value x)
{
    return tn_select(b, condition, tn_real(b, x->dtype, 0), x);
}

/* ---- One operand ---- */

/* The functions whose slope is simplest in terms of their result. NULL for the others. */
static tn_value from_result(tn_tape *t, tn_value node, tn_value g)
{
    tn_builder *b = t->b;
    tn_function function = node->attributes.function;
    if (function != TN_EXP && function != TN_SQRT && function != TN_SIGMOID && function != TN_TANH &&
        function != TN_TAN)
        return NULL;
    tn_value y = tn_widen(b, tn_saved(t, node));
    switch (function) {
    case TN_EXP: return times(b, g, y);
    case TN_SQRT: return tn_binary(b, TN_DIV, g, tn_binary(b, TN_ADD, y, y));
    case TN_SIGMOID: return times(b, g, times(b, y, tn_complement(b, y)));
    case TN_TANH: return times(b, g, tn_complement(b, times(b, y, y)));
    default: return times(b, g, one_plus(b, times(b, y, y)));
    }
}

/* The inverse functions' slopes are 1 / this. */
static tn_value slope_divisor(tn_builder *b, tn_function function, tn_value x)
{
    switch (function) {
    case TN_LOG: return x;
    case TN_LOG1P: return one_plus(b, x);
    case TN_ASIN: return tn_unary(b, TN_SQRT, one_minus_square(b, x));
    case TN_ACOS: return tn_unary(b, TN_NEG, tn_unary(b, TN_SQRT, one_minus_square(b, x)));
    case TN_ATAN: return one_plus(b, times(b, x, x));
    case TN_ASINH: return tn_unary(b, TN_SQRT, one_plus(b, times(b, x, x)));
    case TN_ACOSH: { /* negating 1 - x² would give -0 at 1, and so the wrong infinity */
        tn_value below = tn_binary_scalar(b, TN_SUB, x, 1);
        return tn_unary(b, TN_SQRT, times(b, below, one_plus(b, x)));
    }
    default: return one_minus_square(b, x);
    }
}

static tn_value from_operand(tn_builder *b, tn_function function, tn_value x, tn_value g)
{
    switch (function) {
    case TN_ABS: return times(b, g, tn_unary(b, TN_SIGN, x));
    case TN_EXPM1: return times(b, g, tn_unary(b, TN_EXP, x));
    case TN_SIN: return times(b, g, tn_unary(b, TN_COS, x));
    case TN_COS: return tn_unary(b, TN_NEG, times(b, g, tn_unary(b, TN_SIN, x)));
    case TN_SINH: return times(b, g, tn_unary(b, TN_COSH, x));
    case TN_COSH: return times(b, g, tn_unary(b, TN_SINH, x));
    case TN_ERF: {
        tn_value bell = tn_unary(b, TN_EXP, tn_unary(b, TN_NEG, times(b, x, x)));
        return times(b, g, tn_binary_scalar(b, TN_MUL, bell, M_2_SQRTPI));
    }
    default: return tn_binary(b, TN_DIV, g, slope_divisor(b, function, x));
    }
}

static tn_value unary_gradient(tn_tape *t, tn_value node, tn_value g)
{
    tn_builder *b = t->b;
    tn_function function = node->attributes.function;
    if (function == TN_CAST)
        return g;
    if (function == TN_NEG)
        return tn_unary(b, TN_NEG, g);
    if (tn_functions[function].traits & TN_JUMPS) {
        tn_shape shape = tn_shape_of(node);
        return tn_zeros(b, g->dtype, &shape);
    }
    g = tn_widen(b, g);
    tn_value gradient = from_result(t, node, g);
    return gradient ? gradient : from_operand(b, function, tn_widen(b, tn_saved(t, node->inputs[0])), g);
}

/* ---- Two operands ---- */

static tn_value extreme_gradient(tn_tape *t, tn_value node, int side, tn_value g)
{
    tn_builder *b = t->b;
    tn_value own = tn_saved(t, node->inputs[side]), other = tn_saved(t, node->inputs[1 - side]);
    tn_ties ties = node->attributes.ties;
    if (ties == TN_TIES_ARE_SHARED) {
        tn_value tied = tn_binary(b, TN_EQUAL, own, other);
        g = tn_select(b, tied, tn_binary_scalar(b, TN_MUL, g, 0.5), g);
    }
    tn_function loses = ties == (side ? TN_TIES_GO_TO_FIRST : TN_TIES_GO_TO_SECOND) ? TN_LESS_EQUAL : TN_LESS;
    bool is_max = tn_is_function(node, TN_MAX);
    return except_where(b, tn_binary(b, loses, is_max ? own : other, is_max ? other : own), g);
}

static tn_value power_gradient(tn_tape *t, tn_value node, int side, tn_value g)
{
    tn_builder *b = t->b;
    tn_value base = tn_widen(b, tn_saved(t, node->inputs[0]));
    tn_value exponent = tn_widen(b, tn_saved(t, node->inputs[1]));
    tn_value slope, is_flat;
    if (side == 0) {
        slope = times(b, exponent, tn_binary(b, TN_POW, base, tn_binary_scalar(b, TN_SUB, exponent, 1)));
        is_flat = tn_binary_scalar(b, TN_EQUAL, exponent, 0);
    } else {
        tn_value power = tn_binary(b, TN_POW, base, exponent);
        slope = times(b, power, tn_unary(b, TN_LOG, base));
        is_flat = tn_binary(b, TN_LESS_EQUAL, tn_real(b, base->dtype, 0), exponent);
        is_flat = tn_binary(b, TN_AND, is_flat, tn_binary_scalar(b, TN_EQUAL, base, 0));
    }
    slope = except_where(b, is_flat, slope);
    return times(b, tn_widen(b, g), slope);
}

/* For a quotient, and for a remainder, which is x - trunc(x / y) · y. */
static tn_value divisor_gradient(tn_tape *t, tn_value node, tn_value g)
{
    tn_builder *b = t->b;
    tn_value x = tn_saved(t, node->inputs[0]), y = tn_saved(t, node->inputs[1]);
    if (tn_is_function(node, TN_REM))
        x = tn_binary(b, TN_SUB, x, tn_binary(b, TN_REM, x, y));
    tn_value slope = tn_binary(b, TN_DIV, x, y);
    slope = tn_is_function(node, TN_REM) ? slope : tn_binary(b, TN_DIV, slope, y);
    return tn_unary(b, TN_NEG, times(b, g, slope));
}

static tn_value binary_gradient(tn_tape *t, tn_value node, int side, tn_value g)
{
    tn_builder *b = t->b;
    switch (node->attributes.function) {
    case TN_ADD: return g;
    case TN_SUB: return side ? tn_unary(b, TN_NEG, g) : g;
    case TN_MUL: return times(b, g, tn_saved(t, node->inputs[1 - side]));
    case TN_DIV:
        return side ? divisor_gradient(t, node, g) : tn_binary(b, TN_DIV, g, tn_saved(t, node->inputs[1]));
    case TN_REM: return side ? divisor_gradient(t, node, g) : g;
    case TN_POW: return power_gradient(t, node, side, g);
    default: return extreme_gradient(t, node, side, g);
    }
}

static tn_value operand_gradient(tn_tape *t, tn_value node, int index, tn_value g)
{
    if (node->input_count == 1)
        return unary_gradient(t, node, g);
    if (node->input_count == 2)
        return binary_gradient(t, node, index, g);
    tn_value condition = tn_saved(t, node->inputs[0]);
    return index == 1 ? tn_keep_where(t->b, condition, g, 0) : except_where(t->b, condition, g);
}

void tn_elementwise_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    for (int i = 0; i < node->input_count; i++) {
        if (t->active[node->inputs[i]->id])
            tn_add_gradient(t, node->inputs[i], operand_gradient(t, node, i, gradient));
    }
}
