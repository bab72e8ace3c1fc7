/* The elementwise functions: one table, and what each means for one element. */
#ifndef TN_IR_ELEMENTWISE_H
#define TN_IR_ELEMENTWISE_H

#include "base/dtype.h"

/* The operand types that a function takes, and how it behaves. */
enum {
    TN_ON_FLOATS = 1,
    TN_ON_INTEGERS = 2,
    TN_ON_BOOLS = 4,
    TN_ON_NUMBERS = TN_ON_FLOATS | TN_ON_INTEGERS,
    TN_ON_BITS = TN_ON_INTEGERS | TN_ON_BOOLS,
    TN_ON_ALL = TN_ON_NUMBERS | TN_ON_BOOLS,
    TN_GIVES_BOOL = 8,
    TN_JUMPS = 16 /* one unit in the last place of an operand can change the result entirely */
};

/* NAME, text, operand count, traits.
 *
 * Operands have one type, except select's condition, which is bool. Integers wrap. Their div truncates
 * and gives 0 for a divisor of 0, as does rem, which has the dividend's sign (C's fmod for floats). An
 * integer to a negative power is 0 unless it is 1 or -1. Shifts are of the type's own bits, with no sign,
 * and give 0 for a count outside its width. round goes to even; min and max pass NaN on; sign(NaN) is NaN.
 * not, and, or and xor are logical on bools and bitwise on integers. cast is tn_scalar_cast().
 * reinterpret keeps the bits, between a float and an integer of its width, but a NaN may become another NaN.
 * random takes an int64 counter and key, and gives tn_random() as float32. detach changes nothing but has no
 * gradient, and is gone before kernels are written. */
#define TN_FUNCTIONS(X)                                                      \
    X(CAST, "cast", 1, TN_ON_ALL)                                            \
    X(REINTERPRET, "reinterpret", 1, TN_ON_NUMBERS | TN_JUMPS)               \
    X(DETACH, "detach", 1, TN_ON_FLOATS)                                     \
    X(NEG, "neg", 1, TN_ON_NUMBERS)                                          \
    X(ABS, "abs", 1, TN_ON_NUMBERS)                                          \
    X(SIGN, "sign", 1, TN_ON_NUMBERS | TN_JUMPS)                             \
    X(NOT, "not", 1, TN_ON_BITS)                                             \
    X(FLOOR, "floor", 1, TN_ON_FLOATS | TN_JUMPS)                            \
    X(CEIL, "ceil", 1, TN_ON_FLOATS | TN_JUMPS)                              \
    X(ROUND, "round", 1, TN_ON_FLOATS | TN_JUMPS)                            \
    X(SQRT, "sqrt", 1, TN_ON_FLOATS)                                         \
    X(EXP, "exp", 1, TN_ON_FLOATS)                                           \
    X(EXPM1, "expm1", 1, TN_ON_FLOATS)                                       \
    X(LOG, "log", 1, TN_ON_FLOATS)                                           \
    X(LOG1P, "log1p", 1, TN_ON_FLOATS)                                       \
    X(SIGMOID, "sigmoid", 1, TN_ON_FLOATS)                                   \
    X(ERF, "erf", 1, TN_ON_FLOATS)                                           \
    X(SIN, "sin", 1, TN_ON_FLOATS)                                           \
    X(COS, "cos", 1, TN_ON_FLOATS)                                           \
    X(TAN, "tan", 1, TN_ON_FLOATS)                                           \
    X(ASIN, "asin", 1, TN_ON_FLOATS)                                         \
    X(ACOS, "acos", 1, TN_ON_FLOATS)                                         \
    X(ATAN, "atan", 1, TN_ON_FLOATS)                                         \
    X(SINH, "sinh", 1, TN_ON_FLOATS)                                         \
    X(COSH, "cosh", 1, TN_ON_FLOATS)                                         \
    X(TANH, "tanh", 1, TN_ON_FLOATS)                                         \
    X(ASINH, "asinh", 1, TN_ON_FLOATS)                                       \
    X(ACOSH, "acosh", 1, TN_ON_FLOATS)                                       \
    X(ATANH, "atanh", 1, TN_ON_FLOATS)                                       \
    X(IS_NAN, "is_nan", 1, TN_ON_FLOATS | TN_GIVES_BOOL | TN_JUMPS)          \
    X(ADD, "add", 2, TN_ON_NUMBERS)                                          \
    X(SUB, "sub", 2, TN_ON_NUMBERS)                                          \
    X(MUL, "mul", 2, TN_ON_NUMBERS)                                          \
    X(DIV, "div", 2, TN_ON_NUMBERS)                                          \
    X(REM, "rem", 2, TN_ON_NUMBERS | TN_JUMPS)                               \
    X(POW, "pow", 2, TN_ON_NUMBERS)                                          \
    X(MIN, "min", 2, TN_ON_ALL)                                              \
    X(MAX, "max", 2, TN_ON_ALL)                                              \
    X(AND, "and", 2, TN_ON_BITS)                                             \
    X(OR, "or", 2, TN_ON_BITS)                                               \
    X(XOR, "xor", 2, TN_ON_BITS)                                             \
    X(SHIFT_LEFT, "shift_left", 2, TN_ON_INTEGERS)                           \
    X(SHIFT_RIGHT, "shift_right", 2, TN_ON_INTEGERS)                         \
    X(RANDOM, "random", 2, TN_ON_INTEGERS)                                   \
    X(EQUAL, "equal", 2, TN_ON_ALL | TN_GIVES_BOOL | TN_JUMPS)               \
    X(LESS, "less", 2, TN_ON_NUMBERS | TN_GIVES_BOOL | TN_JUMPS)             \
    X(LESS_EQUAL, "less_equal", 2, TN_ON_NUMBERS | TN_GIVES_BOOL | TN_JUMPS) \
    X(SELECT, "select", 3, TN_ON_ALL)

typedef enum tn_function {
#define TN_ENUMERATE(name, text, operand_count, traits) TN_##name,
    TN_FUNCTIONS(TN_ENUMERATE)
#undef TN_ENUMERATE
        TN_FUNCTION_COUNT
} tn_function;

typedef struct tn_function_info {
    const char *name;
    int operand_count;
    unsigned traits;
} tn_function_info;

extern const tn_function_info tn_functions[TN_FUNCTION_COUNT];

bool tn_function_takes(tn_function function, tn_dtype dtype);

/* Computes in double precision or 64-bit integers, and rounds or wraps to `result_dtype`.
 * `operand_dtype` is the type of the last operand. */
tn_scalar tn_function_apply(tn_function function, tn_dtype operand_dtype, tn_dtype result_dtype,
                            const tn_scalar *operands);

/* What a reduction by add, mul, min or max gives for no elements. */
tn_scalar tn_reduction_identity(tn_function function, tn_dtype dtype);

#endif
