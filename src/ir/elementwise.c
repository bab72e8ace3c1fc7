#include "ir/elementwise.h"

#include <math.h>

#include "ir/random.h"

const tn_function_info tn_functions[TN_FUNCTION_COUNT] = {
#define DESCRIBE(name, text, operand_count, traits) {text, operand_count, traits},
    TN_FUNCTIONS(DESCRIBE)
#undef DESCRIBE
};

bool tn_function_takes(tn_function function, tn_dtype dtype)
{
    unsigned kind = tn_is_float(dtype) ? TN_ON_FLOATS : tn_is_integer(dtype) ? TN_ON_INTEGERS : TN_ON_BOOLS;
    return tn_is_computed(dtype) && (tn_functions[function].traits & kind);
}

static double apply_to_reals(tn_function function, double x, double y)
{
    switch (function) {
    case TN_DETACH: return x;
    case TN_NEG: return -x;
    case TN_ABS: return fabs(x);
    case TN_SIGN: return x > 0 ? 1 : x < 0 ? -1 : x;
    case TN_FLOOR: return floor(x);
    case TN_CEIL: return ceil(x);
    case TN_ROUND: return nearbyint(x);
    case TN_SQRT: return sqrt(x);
    case TN_EXP: return exp(x);
    case TN_EXPM1: return expm1(x);
    case TN_LOG: return log(x);
    case TN_LOG1P: return log1p(x);
    case TN_SIGMOID: return x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x));
    case TN_ERF: return erf(x);
    case TN_SIN: return sin(x);
    case TN_COS: return cos(x);
    case TN_TAN: return tan(x);
    case TN_ASIN: return asin(x);
    case TN_ACOS: return acos(x);
    case TN_ATAN: return atan(x);
    case TN_SINH: return sinh(x);
    case TN_COSH: return cosh(x);
    case TN_TANH: return tanh(x);
    case TN_ASINH: return asinh(x);
    case TN_ACOSH: return acosh(x);
    case TN_ATANH: return atanh(x);
    case TN_IS_NAN: return isnan(x) != 0;
    case TN_ADD: return x + y;
    case TN_SUB: return x - y;
    case TN_MUL: return x * y;
    case TN_DIV: return x / y;
    case TN_REM: return fmod(x, y);
    case TN_POW: return pow(x, y);
    case TN_MIN: return x < y || isnan(x) ? x : y;
    case TN_MAX: return x > y || isnan(x) ? x : y;
    case TN_EQUAL: return x == y;
    case TN_LESS: return x < y;
    case TN_LESS_EQUAL: return x <= y;
    default: return NAN;
    }
}

static uint64_t integer_power(int64_t base, int64_t exponent, bool is_signed)
{
    if (is_signed && exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64_t power = 1, square = (uint64_t)base;
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, square *= square)
        power *= bits & 1 ? square : 1;
    return power;
}

/* Unsigned arithmetic wraps, where signed overflow would be undefined. */
static uint64_t apply_to_integers(tn_function function, tn_dtype dtype, int64_t x, int64_t y)
{
    bool is_signed = tn_is_signed_integer(dtype);
    uint64_t a = (uint64_t)x, b = (uint64_t)y, width = 8 * tenon_dtype_size(dtype);
    bool less = is_signed ? x < y : a < b, negative = is_signed && x < 0;
    switch (function) {
    case TN_NEG: return -a;
    case TN_ABS: return negative ? -a : a;
    case TN_SIGN: return negative ? UINT64_MAX : a != 0;
    case TN_NOT: return dtype == TN_BOOL ? !a : ~a;
    case TN_ADD: return a + b;
    case TN_SUB: return a - b;
    case TN_MUL: return a * b;
    case TN_DIV: return b == 0 ? 0 : !is_signed ? a / b : y == -1 ? -a : (uint64_t)(x / y);
    case TN_REM: return b == 0 ? 0 : !is_signed ? a % b : y == -1 ? 0 : (uint64_t)(x % y);
    case TN_POW: return integer_power(x, y, is_signed);
    case TN_MIN: return less ? a : b;
    case TN_MAX: return less ? b : a;
    case TN_AND: return a & b;
    case TN_OR: return a | b;
    case TN_XOR: return a ^ b;
    case TN_SHIFT_LEFT: return b < width ? a << b : 0;
    case TN_SHIFT_RIGHT: return b < width ? (a & UINT64_MAX >> (64 - width)) >> b : 0;
    case TN_EQUAL: return a == b;
    case TN_LESS: return less;
    case TN_LESS_EQUAL: return less || a == b;
    default: return 0;
    }
}

tn_scalar tn_function_apply(tn_function function, tn_dtype operand_dtype, tn_dtype result_dtype,
                            const tn_scalar *operands)
{
    if (function == TN_SELECT)
        return operands[operands[0].integer ? 1 : 2];
    tn_scalar x = operands[0], y = operands[tn_functions[function].operand_count - 1];
    if (function == TN_RANDOM)
        return (tn_scalar){.real = tn_random((uint64_t)x.integer, (uint64_t)y.integer)};
    if (function == TN_REINTERPRET) {
        uint64_t bits = 0;
        tn_scalar_store(operand_dtype, &bits, 0, x);
        return tn_scalar_load(result_dtype, &bits, 0);
    }
    if (function != TN_CAST && tn_is_float(operand_dtype))
        x.real = apply_to_reals(function, x.real, y.real);
    else if (function != TN_CAST)
        x.integer = (int64_t)apply_to_integers(function, operand_dtype, x.integer, y.integer);
    return tn_scalar_cast(x, operand_dtype, result_dtype);
}

tn_scalar tn_reduction_identity(tn_function function, tn_dtype dtype)
{
    if (function == TN_MIN || function == TN_MAX)
        return function == TN_MIN ? tn_scalar_highest(dtype) : tn_scalar_lowest(dtype);
    return tn_scalar_cast((tn_scalar){.integer = function == TN_MUL}, TN_I64, dtype);
}
