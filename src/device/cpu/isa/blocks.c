/* The block routines, as plain loops that the compiler vectorises for each instruction set. */
#include "device/cpu/blocks.h"

#include <math.h>

#include "device/cpu/isa/matrix.h"
#include "device/cpu/isa/routines.h"
#include "device/cpu/vector_math.h"
#include "ir/random.h"

#define MATH TN_FOR_ISA(tn_vector_math)
extern const tn_vector_math MATH;

/* Elements at any byte address, as weights are in a mapped file. */
#define UNALIGNED __attribute__((aligned(1), may_alias))
typedef float f32 UNALIGNED;
typedef double f64 UNALIGNED;
typedef int8_t i8 UNALIGNED;
typedef int16_t i16 UNALIGNED;
typedef int32_t i32 UNALIGNED;
typedef int64_t i64 UNALIGNED;
typedef uint8_t u8 UNALIGNED;
typedef uint16_t u16 UNALIGNED;
typedef uint32_t u32 UNALIGNED;
typedef uint64_t u64 UNALIGNED;

/* A loop in which no element depends on another. Unlike `restrict`, this allows working in place. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed" /* not every formula has vector instructions */
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define FOR_EACH_INDEPENDENT(i, count) INDEPENDENT for (int64_t i = 0; i < (count); i++)

#define UNUSED __attribute__((unused))
#define BLOCK_FUNCTION(name) \
    static void name(void *out, const void *xs, const void *ys UNUSED, const void *zs UNUSED, int64_t count)

#define UNARY(name, result, operand, formula)       \
    BLOCK_FUNCTION(name)                            \
    {                                               \
        FOR_EACH_INDEPENDENT (i, count) {           \
            operand x = ((const operand *)xs)[i];   \
            ((result *)out)[i] = (result)(formula); \
        }                                           \
    }

#define BINARY_AT(name, result, operand, y_index, formula)                            \
    BLOCK_FUNCTION(name)                                                              \
    {                                                                                 \
        FOR_EACH_INDEPENDENT (i, count) {                                             \
            operand x = ((const operand *)xs)[i], y = ((const operand *)ys)[y_index]; \
            ((result *)out)[i] = (result)(formula);                                   \
        }                                                                             \
    }

#define BINARY(name, result, operand, formula) BINARY_AT(name, result, operand, i, formula)
#define BINARY_AND_SCALAR(name, type, formula) \
    BINARY(name, type, type, formula)          \
    BINARY_AT(name##_scalar, type, type, 0, formula)

#define SELECT(name, type)                                             \
    BLOCK_FUNCTION(name)                                               \
    {                                                                  \
        FOR_EACH_INDEPENDENT (i, count) {                              \
            type y = ((const type *)ys)[i], z = ((const type *)zs)[i]; \
            ((type *)out)[i] = ((const u8 *)xs)[i] ? y : z;            \
        }                                                              \
    }

BINARY(random_i64, f32, u64, tn_random(x, y))

BLOCK_FUNCTION(random_with_one_key)
{
    MATH.random(out, xs, *(const u64 *)ys, count);
}

#define FROM_VECTOR_MATH(name, function) \
    BLOCK_FUNCTION(name)                 \
    {                                    \
        MATH.function(out, xs, count);   \
    }

/* ---- Functions ---- */

#define FLOAT_MIN(x, y) ((((x) < (y)) | ((x) != (x))) ? (x) : (y))
#define FLOAT_MAX(x, y) ((((x) > (y)) | ((x) != (x))) ? (x) : (y))
#define INTEGER_MIN(x, y) ((x) < (y) ? (x) : (y))
#define INTEGER_MAX(x, y) ((x) > (y) ? (x) : (y))
#define SUM(x, y) ((x) + (y))
#define PRODUCT(x, y) ((x) * (y))

#define COMPARISONS(type)                  \
    BINARY(equal_##type, u8, type, x == y) \
    BINARY(less_##type, u8, type, x < y)   \
    BINARY(less_equal_##type, u8, type, x <= y)

#define COMPARISON_ROW(type) \
    [TN_EQUAL] = equal_##type, [TN_LESS] = less_##type, [TN_LESS_EQUAL] = less_equal_##type

/* `f` is the suffix of libm's names for the type. */
#define FLOAT_FUNCTIONS(type, f)                               \
    UNARY(neg_##type, type, type, -x)                          \
    UNARY(abs_##type, type, type, fabs##f(x))                  \
    UNARY(sign_##type, type, type, x > 0 ? 1 : x < 0 ? -1 : x) \
    UNARY(floor_##type, type, type, floor##f(x))               \
    UNARY(ceil_##type, type, type, ceil##f(x))                 \
    UNARY(round_##type, type, type, rint##f(x))                \
    UNARY(sqrt_##type, type, type, sqrt##f(x))                 \
    UNARY(expm1_##type, type, type, expm1##f(x))               \
    UNARY(log1p_##type, type, type, log1p##f(x))               \
    UNARY(is_nan_##type, u8, type, x != x)                     \
    BINARY(pow_##type, type, type, pow##f(x, y))               \
    BINARY_AND_SCALAR(add_##type, type, x + y)                 \
    BINARY_AND_SCALAR(sub_##type, type, x - y)                 \
    BINARY_AND_SCALAR(mul_##type, type, PRODUCT(x, y))         \
    BINARY_AND_SCALAR(div_##type, type, x / y)                 \
    BINARY_AND_SCALAR(min_##type, type, FLOAT_MIN(x, y))       \
    BINARY_AND_SCALAR(max_##type, type, FLOAT_MAX(x, y))       \
    COMPARISONS(type)

#define ARITHMETIC_ROW(type)                                                                    \
    [TN_ADD] = add_##type, [TN_SUB] = sub_##type, [TN_MUL] = mul_##type, [TN_DIV] = div_##type, \
    [TN_MIN] = min_##type, [TN_MAX] = max_##type

#define FLOAT_ROW(type)                                                                                     \
    [TN_NEG] = neg_##type, [TN_ABS] = abs_##type, [TN_SIGN] = sign_##type, [TN_FLOOR] = floor_##type,       \
    [TN_CEIL] = ceil_##type, [TN_ROUND] = round_##type, [TN_SQRT] = sqrt_##type, [TN_EXPM1] = expm1_##type, \
    [TN_LOG1P] = log1p_##type, [TN_IS_NAN] = is_nan_##type, [TN_POW] = pow_##type, ARITHMETIC_ROW(type),    \
    COMPARISON_ROW(type)

/* clang-format off */
FLOAT_FUNCTIONS(f32, f)
FROM_VECTOR_MATH(exp_f32, exp)
FROM_VECTOR_MATH(log_f32, log)
FROM_VECTOR_MATH(tanh_f32, tanh)
FROM_VECTOR_MATH(erf_f32, erf)
FROM_VECTOR_MATH(sigmoid_f32, sigmoid)
FROM_VECTOR_MATH(sin_f32, sin)
FROM_VECTOR_MATH(cos_f32, cos)

FLOAT_FUNCTIONS(f64, )
UNARY(exp_f64, f64, f64, exp(x))
UNARY(log_f64, f64, f64, log(x))

/* Unsigned arithmetic wraps, where signed overflow would be undefined. */
UNARY(neg_i64, u64, u64, -x)
UNARY(abs_i64, u64, u64, x >> 63 ? -x : x)
BINARY_AND_SCALAR(add_i64, u64, x + y)
BINARY_AND_SCALAR(sub_i64, u64, x - y)
BINARY_AND_SCALAR(mul_i64, u64, x * y)
BINARY_AND_SCALAR(div_i64, i64, y == 0 ? 0 : y == -1 ? (int64_t)-(uint64_t)x : x / y)
BINARY_AND_SCALAR(min_i64, i64, INTEGER_MIN(x, y))
BINARY_AND_SCALAR(max_i64, i64, INTEGER_MAX(x, y))
BINARY(rem_i64, i64, i64, y == 0 || y == -1 ? 0 : x % y)
BINARY(and_i64, u64, u64, x & y)
BINARY(or_i64, u64, u64, x | y)
BINARY(xor_i64, u64, u64, x ^ y)
BINARY(shift_left_i64, u64, u64, y < 64 ? x << y : 0)
BINARY(shift_right_i64, u64, u64, y < 64 ? x >> y : 0)
COMPARISONS(i64)

UNARY(not_bool, u8, u8, x ^ 1)
BINARY(and_bool, u8, u8, x & y)
BINARY(or_bool, u8, u8, x | y)
BINARY(xor_bool, u8, u8, x ^ y)
BINARY(equal_bool, u8, u8, x == y)

SELECT(select_u8, u8)
SELECT(select_u32, u32)
SELECT(select_u64, u64)

/* ---- Casts ---- */

#define TRUNCATED(x) ((x) != (x) ? 0 : (x) >= 0x1p63 ? INT64_MAX : (x) <= -0x1p63 ? INT64_MIN : (int64_t)(x))
#define CAST(from, to) UNARY(from##_to_##to, to, from, x)

CAST(f32, f64) CAST(f64, f32) CAST(i64, f32) CAST(i64, f64) CAST(u8, f32) CAST(u8, f64)
CAST(i8, i64) CAST(i16, i64) CAST(i32, i64) CAST(u8, i64) CAST(u16, i64) CAST(u32, i64)
CAST(i8, f32) CAST(i32, f32)
CAST(i64, u8) CAST(i64, u16) CAST(i64, u32)
UNARY(f32_to_i64, i64, f32, TRUNCATED(x))
UNARY(f64_to_i64, i64, f64, TRUNCATED(x))
UNARY(f32_to_byte, u8, f32, (int32_t)(fabsf(x) < 0x1p31f ? x : 0) | -(x >= 0x1p63f))
UNARY(f32_to_bool, u8, f32, x != 0)
UNARY(f64_to_bool, u8, f64, x != 0)
UNARY(i64_to_bool, u8, i64, x != 0)
UNARY(u8_to_bool, u8, u8, x != 0)
FROM_VECTOR_MATH(f16_to_f32, widen_f16)
FROM_VECTOR_MATH(bf16_to_f32, widen_bf16)
FROM_VECTOR_MATH(f32_to_f16, narrow_f16)
FROM_VECTOR_MATH(f32_to_bf16, narrow_bf16);
/* clang-format on */

/* ---- Reductions ---- */

#define ACCUMULATION(name, type, total_type, combine)                                        \
    static void accumulate_##name(tn_scalar *restrict totals, const void *xs, int64_t count) \
    {                                                                                        \
        for (int64_t i = 0; i < count; i++) {                                                \
            total_type total = ((total_type *)totals)[i], x = ((const type *)xs)[i];         \
            ((total_type *)totals)[i] = combine(total, x);                                   \
        }                                                                                    \
    }

#define REDUCTION(name, type, total_type, combine)                            \
    ACCUMULATION(name, type, total_type, combine)                             \
    static void fold_##name(tn_scalar *totals, const void *xs, int64_t count) \
    {                                                                         \
        total_type total = *(total_type *)totals;                             \
        for (int64_t i = 0; i < count; i++) {                                 \
            total_type x = ((const type *)xs)[i];                             \
            total = combine(total, x);                                        \
        }                                                                     \
        *(total_type *)totals = total;                                        \
    }

#define FLOAT32_REDUCTION(name, function, combine)                            \
    ACCUMULATION(name, f32, f64, combine)                                     \
    static void fold_##name(tn_scalar *totals, const void *xs, int64_t count) \
    {                                                                         \
        double part = MATH.function(xs, count);                               \
        totals->real = combine(totals->real, part);                           \
    }

#define REDUCTION_ROW(kind, add, mul, min, max)                                                            \
    {                                                                                                      \
        [TN_ADD] = kind##_##add, [TN_MUL] = kind##_##mul, [TN_MIN] = kind##_##min, [TN_MAX] = kind##_##max \
    }

#define REDUCTION_TABLE(kind)                                               \
    {                                                                       \
        [TN_F32] = REDUCTION_ROW(kind, add_f32, mul_f32, min_f32, max_f32), \
        [TN_F64] = REDUCTION_ROW(kind, add_f64, mul_f64, min_f64, max_f64), \
        [TN_I64] = REDUCTION_ROW(kind, add_u64, mul_u64, min_i64, max_i64), \
        [TN_U64] = REDUCTION_ROW(kind, add_u64, mul_u64, min_u64, max_u64), \
        [TN_BOOL] = REDUCTION_ROW(kind, max_u8, min_u8, min_u8, max_u8)     \
    }

/* clang-format off */
FLOAT32_REDUCTION(add_f32, sum, SUM)
FLOAT32_REDUCTION(min_f32, min, FLOAT_MIN)
FLOAT32_REDUCTION(max_f32, max, FLOAT_MAX)
REDUCTION(mul_f32, f32, f64, PRODUCT)
REDUCTION(add_f64, f64, f64, SUM)
REDUCTION(mul_f64, f64, f64, PRODUCT)
REDUCTION(min_f64, f64, f64, FLOAT_MIN)
REDUCTION(max_f64, f64, f64, FLOAT_MAX)
REDUCTION(add_u64, u64, u64, SUM)
REDUCTION(mul_u64, u64, u64, PRODUCT)
REDUCTION(min_u64, u64, u64, INTEGER_MIN)
REDUCTION(max_u64, u64, u64, INTEGER_MAX)
REDUCTION(min_i64, i64, i64, INTEGER_MIN)
REDUCTION(max_i64, i64, i64, INTEGER_MAX)
REDUCTION(min_u8, u8, u64, INTEGER_MIN)
REDUCTION(max_u8, u8, u64, INTEGER_MAX);
/* clang-format on */

/* ---- Moving elements ---- */

/* The common strides are spelled out, so that each gets its own vectorised loop. */
#define FOR_EACH_ELEMENT(patch, stride, statement)                            \
    for (int64_t row = 0; row < (patch).rows; row++) {                        \
        for (int64_t column = 0; column < (patch).columns; column++) {        \
            int64_t in_block = row * (patch).columns + column;                \
            int64_t in_memory = row * (patch).row_stride + column * (stride); \
            statement;                                                        \
        }                                                                     \
    }

#define MOVES(type)                                                                        \
    static void read_##type(void *restrict out, const void *memory, const tn_patch *given) \
    {                                                                                      \
        tn_patch patch = *given;                                                           \
        type *block = out;                                                                 \
        const type *from = memory;                                                         \
        switch (patch.stride) {                                                            \
        case 0: FOR_EACH_ELEMENT(patch, 0, block[in_block] = from[in_memory]) break;       \
        case 1: FOR_EACH_ELEMENT(patch, 1, block[in_block] = from[in_memory]) break;       \
        case 2: FOR_EACH_ELEMENT(patch, 2, block[in_block] = from[in_memory]) break;       \
        default: FOR_EACH_ELEMENT(patch, patch.stride, block[in_block] = from[in_memory])  \
        }                                                                                  \
    }                                                                                      \
    static void write_##type(void *restrict memory, const void *xs, const tn_patch *given) \
    {                                                                                      \
        tn_patch patch = *given;                                                           \
        const type *block = xs;                                                            \
        type *to = memory;                                                                 \
        switch (patch.stride) {                                                            \
        case 1: FOR_EACH_ELEMENT(patch, 1, to[in_memory] = block[in_block]) break;         \
        default: FOR_EACH_ELEMENT(patch, patch.stride, to[in_memory] = block[in_block])    \
        }                                                                                  \
    }                                                                                      \
    BLOCK_FUNCTION(pick_##type)                                                            \
    {                                                                                      \
        for (int64_t i = 0; i < count; i++)                                                \
            ((type *)out)[i] = ((const type *)xs)[((const i64 *)ys)[i]];                   \
    }

#define BY_SIZE(kind)                                                         \
    {                                                                         \
        [1] = kind##_u8, [2] = kind##_u16, [4] = kind##_u32, [8] = kind##_u64 \
    }

MOVES(u8);
MOVES(u16);
MOVES(u32);
MOVES(u64);

static void offsets(int64_t *restrict out, int64_t first, const tn_patch *given)
{
    tn_patch patch = *given;
    FOR_EACH_ELEMENT(patch, patch.stride, out[in_block] = first + in_memory)
}

static void transpose(void *out, int64_t out_stride, const void *x, int64_t x_stride, int64_t rows,
                      int64_t columns)
{
    tn_copy_matrix(out, out_stride, &(tn_matrix){x, TN_F32, 1, x_stride}, rows, columns);
}

static int64_t check_indices(int64_t *restrict out, const void *indices, int64_t count, int64_t limit,
                             bool wraps)
{
    int64_t first_bad = -1;
    for (int64_t i = count - 1; i >= 0; i--) {
        int64_t index = ((const i64 *)indices)[i];
        index += wraps && index < 0 ? limit : 0;
        bool inside = index >= 0 && index < limit;
        out[i] = inside ? index : 0;
        first_bad = inside ? first_bad : i;
    }
    return first_bad;
}

const tn_block_routines
    TN_FOR_ISA(tn_block_routines) =
        {
            .functions =
                {
                    [TN_F32] = {FLOAT_ROW(f32), [TN_EXP] = exp_f32, [TN_LOG] = log_f32, [TN_TANH] = tanh_f32,
                                [TN_ERF] = erf_f32, [TN_SIGMOID] = sigmoid_f32, [TN_SIN] = sin_f32,
                                [TN_COS] = cos_f32, [TN_SELECT] = select_u32},
                    [TN_F64] =
                        {FLOAT_ROW(f64), [TN_EXP] = exp_f64, [TN_LOG] = log_f64, [TN_SELECT] = select_u64},
                    [TN_I64] = {ARITHMETIC_ROW(i64),
                                COMPARISON_ROW(i64), [TN_NEG] = neg_i64, [TN_ABS] = abs_i64,
                                [TN_REM] = rem_i64, [TN_AND] = and_i64, [TN_OR] = or_i64, [TN_XOR] = xor_i64,
                                [TN_SHIFT_LEFT] = shift_left_i64, [TN_SHIFT_RIGHT] = shift_right_i64,
                                [TN_RANDOM] = random_i64, [TN_SELECT] = select_u64},
                    [TN_U64] = {[TN_ADD] = add_i64,
                                [TN_SUB] = sub_i64,
                                [TN_MUL] = mul_i64,
                                [TN_AND] = and_i64,
                                [TN_OR] = or_i64,
                                [TN_XOR] = xor_i64,
                                [TN_SHIFT_LEFT] = shift_left_i64,
                                [TN_SHIFT_RIGHT] = shift_right_i64,
                                [TN_SELECT] = select_u64},
                    [TN_BOOL] =
                        {
                            [TN_NOT] = not_bool,
                            [TN_AND] = and_bool,
                            [TN_MIN] = and_bool,
                            [TN_OR] = or_bool,
                            [TN_MAX] = or_bool,
                            [TN_XOR] = xor_bool,
                            [TN_EQUAL] = equal_bool,
                            [TN_SELECT] = select_u8},
                },
            .with_scalar = {[TN_F32] = {ARITHMETIC_ROW(f32_scalar), [TN_RANDOM] = random_with_one_key},
                            [TN_F64] = {ARITHMETIC_ROW(f64_scalar)},
                            [TN_I64] = {ARITHMETIC_ROW(i64_scalar)}},
            .casts =
                {
                    [TN_F32] = {[TN_F64] = f32_to_f64,
                                [TN_I64] = f32_to_i64,
                                [TN_BOOL] = f32_to_bool,
                                [TN_I8] = f32_to_byte,
                                [TN_U8] = f32_to_byte,
                                [TN_F16] = f32_to_f16,
                                [TN_BF16] = f32_to_bf16},
                    [TN_F64] = {[TN_F32] = f64_to_f32, [TN_I64] = f64_to_i64, [TN_BOOL] = f64_to_bool},
                    [TN_I64] = {[TN_F32] = i64_to_f32,
                                [TN_F64] = i64_to_f64,
                                [TN_BOOL] = i64_to_bool,
                                [TN_I8] = i64_to_u8,
                                [TN_U8] = i64_to_u8,
                                [TN_I16] = i64_to_u16,
                                [TN_U16] = i64_to_u16,
                                [TN_I32] = i64_to_u32,
                                [TN_U32] = i64_to_u32},
                    [TN_BOOL] = {[TN_F32] = u8_to_f32,
                                 [TN_F64] = u8_to_f64,
                                 [TN_I64] = u8_to_i64,
                                 [TN_BOOL] = u8_to_bool},
                    [TN_F16][TN_F32] = f16_to_f32,
                    [TN_BF16][TN_F32] = bf16_to_f32,
                    [TN_I8] = {[TN_I64] = i8_to_i64, [TN_F32] = i8_to_f32},
                    [TN_I16][TN_I64] = i16_to_i64,
                    [TN_I32] = {[TN_I64] = i32_to_i64, [TN_F32] = i32_to_f32},
                    [TN_U8] = {[TN_I64] = u8_to_i64, [TN_F32] = u8_to_f32},
                    [TN_U16][TN_I64] = u16_to_i64,
                    [TN_U32][TN_I64] = u32_to_i64,
                },
            .folds = REDUCTION_TABLE(fold),
            .accumulations = REDUCTION_TABLE(accumulate),
            .reads = BY_SIZE(read),
            .writes = BY_SIZE(write),
            .picks = BY_SIZE(pick),
            .offsets = offsets,
            .check_indices = check_indices,
            .run_chain = tn_run_chain,
            .transpose = transpose,
            .math = &MATH,
};
