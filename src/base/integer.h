/* Small integer helpers. */
#ifndef TN_BASE_INTEGER_H
#define TN_BASE_INTEGER_H

#include <stdint.h>

static inline int64_t tn_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t tn_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* For a >= 0 and b > 0. */
static inline int64_t tn_divide_up(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}

static inline int64_t tn_round_up(int64_t a, int64_t multiple)
{
    return tn_divide_up(a, multiple) * multiple;
}

static inline int64_t tn_saturating_add(int64_t a, int64_t b)
{
    int64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? INT64_MIN : INT64_MAX) : sum;
}

static inline int64_t tn_saturating_multiply(int64_t a, int64_t b)
{
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? ((a < 0) != (b < 0) ? INT64_MIN : INT64_MAX) : product;
}

/* Rounds towards minus infinity. Dividing by zero gives 0. */
static inline int64_t tn_floor_divide(int64_t a, int64_t b)
{
    if (b == 0 || b == -1)
        return tn_saturating_multiply(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

#endif
