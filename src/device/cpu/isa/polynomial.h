/* What the vector approximations of transcendental functions are built from.
 *
 * Every polynomial here and in vector_math.c is a minimax fit for relative error over the interval named with
 * it, found by Lawson's reweighted least squares on 2000 Chebyshev points. Coefficients were rounded to
 * float32 one at a time from the lowest, fitting the others again after each. */
#ifndef TN_DEVICE_CPU_ISA_POLYNOMIAL_H
#define TN_DEVICE_CPU_ISA_POLYNOMIAL_H

#include "base/memory.h"
#include "device/cpu/isa/vector.h"

#define LOG2_E 1.44269504f

/* Adding this to a small float rounds it to an integer, which is then the sum's low bits. */
#define ROUNDER 0x1.8p23f

/* The same, and the low bits are the exponent field of 2 to that integer. */
#define EXPONENT_ROUNDER (ROUNDER + 127)

TEMPLATE vector power_of_two(vector rounded_exponent)
{
    return (vector)((vector_bits)rounded_exponent << 23);
}

#ifndef HAS_VECTOR_SCALE
/* x · 2^exponent, for a whole exponent of at most 250 either way: too much for one float, so in two steps. */
TEMPLATE vector vector_scale(vector x, vector exponent)
{
    vector half = vector_multiply_add(exponent, vector_of(0.5f), vector_of(EXPONENT_ROUNDER));
    return x * power_of_two(half) * power_of_two(exponent + EXPONENT_ROUNDER - (half - EXPONENT_ROUNDER));
}
#endif

/* Coefficients come lowest first. */
#define POLYNOMIAL(x, coefficients) polynomial(x, coefficients, TN_COUNT_OF(coefficients))

TEMPLATE vector polynomial(vector x, const float *coefficients, int count)
{
    vector sum = vector_of(coefficients[count - 1]);
    UNROLLED_FOR (int i = count - 2; i >= 0; i--)
        sum = vector_multiply_add(sum, x, vector_of(coefficients[i]));
    return sum;
}

/* e^x for x <= 0 or NaN, as a softmax needs it: the absolute error is below 2^-22, and results too small for
 * a normal float may be 0. */
TEMPLATE vector softmax_exp(vector x)
{
    static const float exp2[] = {
        1, 0.693147004f, 0.240222469f, 0.0555071123f, 0.00967129413f, 0.00132694072f}; /* on [-1/2, 1/2] */
    vector exponent = vector_max(vector_of(-127), x * LOG2_E), rounded = exponent + EXPONENT_ROUNDER;
    return POLYNOMIAL(exponent - (rounded - EXPONENT_ROUNDER), exp2) * power_of_two(rounded);
}

#endif
