/* Transcendental functions, conversions and reductions over arrays. polynomial.h says where the coefficients
 * come from. An array's last few elements go through the same vector code as the others. */
#include "device/cpu/vector_math.h"

#include <float.h>
#include <math.h>

#include "device/cpu/isa/polynomial.h"
#include "device/cpu/isa/random.h"

/* ln 2 in two parts. The first is short enough that its product with any exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

/* Likewise π/2, for quotients below 2^20. */
#define HALF_PI_HIGH 0x1.921fb544p+0
#define HALF_PI_LOW 0x1.0b4611a626331p-34
#define LARGEST_REDUCIBLE_ANGLE 0x1p20f

#define TAME_EXPONENT 64

/* Writes e^x as 2^n · (1 + result). `*rounded` is n + EXPONENT_ROUNDER. */
TEMPLATE vector split_exponential(vector x, vector *rounded)
{
    /* (e^r - 1 - r) / r² for |r| <= ln 2 / 2 */
    static const float tail[] = {0.49999997f, 0.166665465f, 0.0416674353f, 0.00836627278f, 0.00138707075f};
    *rounded = vector_multiply_add(x, vector_of(LOG2_E), vector_of(EXPONENT_ROUNDER));
    vector n = *rounded - EXPONENT_ROUNDER;
    vector r = vector_multiply_add(n, vector_of(-LN2_LOW), vector_multiply_add(n, vector_of(-LN2_HIGH), x));
    return vector_multiply_add(r * r, POLYNOMIAL(r, tail), r);
}

TEMPLATE vector exp_of_any(vector x)
{
    /* Results that vanish are chosen rather than computed: underflow is slow, and masks cause much of it. */
    vector_mask vanishes = vector_less(x, vector_of(-104));
    vector rounded, in_range = vector_select(vanishes, vector_zero(), vector_min(vector_of(89), x));
    vector mantissa = vector_select(vanishes, vector_zero(), split_exponential(in_range, &rounded) + 1);
    return vector_scale(mantissa, rounded - EXPONENT_ROUNDER);
}

/* Far from overflow and underflow, the same bits come at half the cost. A NaN is right either way. */
TEMPLATE vector exp_of(vector x)
{
    if (__builtin_expect(vector_any(vector_less(vector_of(TAME_EXPONENT), vector_abs(x))), 0))
        return exp_of_any(x);
    vector rounded, fraction = split_exponential(x, &rounded), scale = power_of_two(rounded);
    return vector_multiply_add(fraction, scale, scale);
}

/* With e = e^-|x|, which cannot overflow, it is 1 / (1 + e) or e / (1 + e). */
TEMPLATE vector sigmoid_of(vector x)
{
    vector e = exp_of(-vector_abs(x));
    return vector_select(vector_less(x, vector_zero()), e, vector_of(1)) / (e + 1);
}

/* With e = e^2|x| - 1, which keeps its digits near 0, it is e / (e + 2). */
TEMPLATE vector tanh_of(vector x)
{
    vector rounded, magnitude = vector_min(vector_of(10), vector_abs(x));
    vector fraction = split_exponential(magnitude + magnitude, &rounded), scale = power_of_two(rounded);
    vector e = vector_multiply_add(fraction, scale, scale - 1);
    return vector_flip_sign(e / (e + 2), x);
}

/* One polynomial in |x| - centre for each of eight intervals, whose centres are multiples of ERF_SPACING.
 * A row holds one power's coefficients. From ERF_LIMIT on, erf rounds to 1. The last two pieces,
 * which are nearly flat, were fitted without the rounding of their constants, so that they rise to 1 exactly.
 */
#define ERF_SPACING 0.53125f
#define ERF_LIMIT 3.9375f
static const float erf_pieces[][8] = {
    {0.0f, 0.547528446f, 0.867058277f, 0.975797713f, 0.997345984f, 0.999827683f, 0.999993443f, 0.999999881f},
    {1.12837923f, 0.85091418f, 0.364903331f, 0.0889876038f, 0.0123408204f, 0.000973238086f, 4.36550763e-05f,
     1.11387271e-06f},
    {-1.15862613e-05f, -0.452047914f, -0.387710959f, -0.141823664f, -0.0262269527f, -0.00258176704f,
     -0.000139135635f, -4.14097394e-06f},
    {-0.37575686f, -0.123569906f, 0.152940944f, 0.121046394f, 0.0330400504f, 0.00425278349f, 0.000280160923f,
     9.80612822e-06f},
    {-0.0042158151f, 0.183467895f, 0.048032064f, -0.0491749272f, -0.0262789167f, -0.00490961317f,
     -0.000400891964f, -1.6912225e-05f},
    {0.133586407f, -0.000998080592f, -0.0647643805f, -0.00564016262f, 0.0123347575f, 0.00386083894f,
     0.000454338326f, 2.47743174e-05f},
    {-0.0428778306f, -0.0475526378f, 0.00955743808f, 0.0156989079f, -0.00237905444f, -0.000995688373f,
     -0.000362304359f, -2.52061254e-05f},
};

TEMPLATE vector erf_of(vector x)
{
    vector magnitude = vector_min(vector_of(ERF_LIMIT), vector_abs(x));
    vector rounded = vector_multiply_add(magnitude, vector_of(1 / ERF_SPACING), vector_of(ROUNDER));
    vector offset = vector_multiply_add(rounded - ROUNDER, vector_of(-ERF_SPACING), magnitude);
    vector_bits piece = (vector_bits)rounded;
    vector sum = vector_look_up(erf_pieces[TN_COUNT_OF(erf_pieces) - 1], piece);
    UNROLLED_FOR (int power = TN_COUNT_OF(erf_pieces) - 2; power >= 0; power--)
        sum = vector_multiply_add(sum, offset, vector_look_up(erf_pieces[power], piece));
    return vector_flip_sign(sum, x);
}

/* With x = 2^n · (1 + f), and 1 + f in [√½, √2), it is n · ln 2 + log(1 + f). */
TEMPLATE vector log_of(vector x)
{
    /* (log(1 + f) - f) / f² */
    static const float tail[] = {-0.499999911f, 0.333339483f, -0.250017822f, 0.199621513f,
                                 -0.165701091f, 0.149169251f, -0.143093601f, 0.0873943046f};
    const uint32_t one = 0x3f800000, root_of_half = 0x3f3504f3;
    vector_mask subnormal = vector_less(x, vector_of(FLT_MIN));
    vector_bits bits = (vector_bits)vector_select(subnormal, x * 0x1p23f, x) + (one - root_of_half);
    vector n = (vector)(bits >> 23 | (vector_bits)vector_of(ROUNDER)) -
               vector_select(subnormal, vector_of(EXPONENT_ROUNDER + 23), vector_of(EXPONENT_ROUNDER));
    vector f = (vector)((bits & 0x7fffff) + root_of_half) - 1;
    vector small = vector_multiply_add(f * f, POLYNOMIAL(f, tail), n * LN2_LOW) + f;
    vector result = vector_multiply_add(n, vector_of(LN2_HIGH), small);
    vector outside = vector_select(vector_less(x, vector_zero()), vector_of(NAN), vector_of(-INFINITY));
    result = vector_select(vector_less(vector_zero(), x), result, outside);
    return vector_select(vector_less(x, vector_of(INFINITY)), result, x);
}

/* sin(|x| + quarter_turns · π/2). The angle is reduced in double precision, where the digits that cancel
 * near a multiple of π/2 are still there. */
TEMPLATE vector shifted_sine(vector x, uint32_t quarter_turns)
{
    typedef double wide __attribute__((vector_size(2 * sizeof(vector))));
    /* (sin r - r) / r³ and cos r, as polynomials in r², for |r| <= π/4 */
    static const float sine_tail[] = {-0.166666552f, 0.00833218731f, -0.000195179062f};
    static const float cosine[] = {1, -0.5f, 0.0416666456f, -0.00138873095f, 2.44323273e-05f};
    wide angle = __builtin_convertvector(vector_abs(x), wide);
    wide quotient = angle * M_2_PI + 0x1.8p52 - 0x1.8p52;
    vector r = __builtin_convertvector(angle - quotient * HALF_PI_HIGH - quotient * HALF_PI_LOW, vector);
    vector_bits quadrant = (vector_bits)(__builtin_convertvector(quotient, vector) + ROUNDER) + quarter_turns;
    vector square = r * r, sine = vector_multiply_add(r * square, POLYNOMIAL(square, sine_tail), r);
    vector_mask odd = vector_differs((vector)((quadrant & 1) << 30), vector_zero());
    return vector_flip_sign(vector_select(odd, POLYNOMIAL(square, cosine), sine), (vector)(quadrant << 30));
}

/* Angles too large for our reduction are rare, and go to the C library one by one. */
TEMPLATE vector with_huge_angles(vector result, vector x, float (*function)(float))
{
    if (vector_any(vector_less(vector_of(LARGEST_REDUCIBLE_ANGLE), vector_abs(x))))
        for (int lane = 0; lane < LANES; lane++)
            if (fabsf(x[lane]) > LARGEST_REDUCIBLE_ANGLE)
                result[lane] = function(x[lane]);
    return result;
}

TEMPLATE vector sin_of(vector x)
{
    return with_huge_angles(vector_flip_sign(shifted_sine(x, 0), x), x, sinf);
}

TEMPLATE vector cos_of(vector x)
{
    return with_huge_angles(shifted_sine(x, 1), x, cosf);
}

#define ARRAY_FUNCTION(name)                                                                         \
    static void name##_array(float *out, const float *in, int64_t count)                             \
    {                                                                                                \
        int64_t i = 0;                                                                               \
        for (; i + LANES <= count; i += LANES)                                                       \
            vector_store(out + i, name##_of(vector_load(in + i)));                                   \
        if (i < count)                                                                               \
            vector_store_first(out + i, name##_of(vector_load_first(in + i, count - i)), count - i); \
    }

ARRAY_FUNCTION(exp)
ARRAY_FUNCTION(log)
ARRAY_FUNCTION(tanh)
ARRAY_FUNCTION(erf)
ARRAY_FUNCTION(sigmoid)
ARRAY_FUNCTION(sin)
ARRAY_FUNCTION(cos)

TEMPLATE void convert(tn_dtype to, char *out, tn_dtype from, const char *in, int64_t count)
{
    int64_t out_bytes = element_bytes(to), in_bytes = element_bytes(from), i = 0;
    for (; i + LANES <= count; i += LANES)
        vector_store_as(to, out + i * out_bytes, vector_load_as(from, in + i * in_bytes));
    if (i < count) {
        char last[sizeof(vector)];
        vector_store_as(to, last, vector_load_first_as(from, in + i * in_bytes, count - i));
        memcpy(out + i * out_bytes, last, (size_t)((count - i) * out_bytes));
    }
}

static void widen_f16(float *out, const void *in, int64_t count)
{
    convert(TN_F32, (char *)out, TN_F16, in, count);
}

static void widen_bf16(float *out, const void *in, int64_t count)
{
    convert(TN_F32, (char *)out, TN_BF16, in, count);
}

static void narrow_f16(void *out, const float *in, int64_t count)
{
    convert(TN_F16, out, TN_F32, (const char *)in, count);
}

static void narrow_bf16(void *out, const float *in, int64_t count)
{
    convert(TN_BF16, out, TN_F32, (const char *)in, count);
}

typedef enum { SUM, MAX, MIN } reduction;

TEMPLATE vector combine(reduction kind, vector total, vector x)
{
    if (kind == SUM)
        return total + x;
    /* These keep a NaN that is in `total` already. */
    return vector_select(vector_is_nan(x), x, kind == MAX ? vector_max(x, total) : vector_min(x, total));
}

TEMPLATE float reduce(reduction kind, float identity, const float *in, int64_t count)
{
    enum { CHAINS = 4 };
    vector totals[CHAINS];
    UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++)
        totals[chain] = vector_of(identity);
    int64_t i = 0;
    for (; i + CHAINS * LANES <= count; i += CHAINS * LANES) {
        UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++)
            totals[chain] = combine(kind, totals[chain], vector_load(in + i + chain * LANES));
    }
    vector total = combine(kind, combine(kind, totals[0], totals[1]), combine(kind, totals[2], totals[3]));
    for (; i + LANES <= count; i += LANES)
        total = combine(kind, total, vector_load(in + i));
    if (i < count)
        total =
            combine(kind, total, vector_fill_from(vector_load_first(in + i, count - i), count - i, identity));
    UNROLLED_FOR (int round = 0; round < FOLDS; round++)
        total = combine(kind, fold_evens(round, total, total), fold_odds(round, total, total));
    return total[0];
}

static float sum_array(const float *in, int64_t count)
{
    /* Halving long arrays keeps the rounding error from growing with their length. */
    if (count > 256 * LANES) {
        int64_t half = tn_round_up(count / 2, LANES);
        return sum_array(in, half) + sum_array(in + half, count - half);
    }
    return reduce(SUM, 0, in, count);
}

static float max_array(const float *in, int64_t count)
{
    return reduce(MAX, -INFINITY, in, count);
}

static float min_array(const float *in, int64_t count)
{
    return reduce(MIN, INFINITY, in, count);
}

/* An exponential is one long chain of steps, and the processor looks too little ahead to overlap several. So
 * where speed matters most, each step is written for a group of vectors. */
#define GROUP 4
#define EACH_IN_GROUP(v) UNROLLED_FOR (int v = 0; (v) < GROUP; (v)++)

/* For x <= 0 or NaN. A term fewer, and ln 2 in one part, cost little beside the rounding of x itself. */
TEMPLATE void exponentiate_shifted(vector x[GROUP])
{
    /* e^r for |r| <= ln 2 / 2 */
    static const float series[] = {
        1, 0.999999702f, 0.499991506f, 0.166676477f, 0.0418978408f, 0.00828971807f};
    vector least = vector_zero(), rounded[GROUP], sums[GROUP];
    EACH_IN_GROUP (v)
        least = vector_min(x[v], least);
    if (__builtin_expect(vector_any(vector_less(least, vector_of(-TAME_EXPONENT))), 0)) {
        EACH_IN_GROUP (v)
            x[v] = exp_of_any(x[v]);
        return;
    }
    EACH_IN_GROUP (v)
        rounded[v] = vector_multiply_add(x[v], vector_of(LOG2_E), vector_of(EXPONENT_ROUNDER));
    EACH_IN_GROUP (v) {
        vector n = rounded[v] - EXPONENT_ROUNDER;
#ifdef TN_ISA_PORTABLE /* whose multiply-add rounds the product */
        x[v] = x[v] - n * LN2_HIGH - n * LN2_LOW;
#else
        x[v] = vector_multiply_add(n, vector_of(-LN2_HIGH - LN2_LOW), x[v]);
#endif
        sums[v] = vector_of(series[TN_COUNT_OF(series) - 1]);
    }
    UNROLLED_FOR (int power = TN_COUNT_OF(series) - 2; power >= 0; power--)
        EACH_IN_GROUP (v)
            sums[v] = vector_multiply_add(sums[v], x[v], vector_of(series[power]));
    EACH_IN_GROUP (v)
        x[v] = sums[v] * power_of_two(rounded[v]);
}

static float sum_exponentials(float *out, const float *in, float shift, uintptr_t ahead, int64_t count)
{
    vector sum = vector_zero();
    int64_t i = 0;
    for (; i + GROUP * LANES <= count; i += GROUP * LANES) {
        UNROLLED_FOR (int byte = 0; byte < GROUP * (int)sizeof(vector); byte += LINE_BYTES)
            prefetch_to_l2(ahead + (uintptr_t)(i * FLOAT_BYTES + byte));
        vector powers[GROUP];
        EACH_IN_GROUP (v)
            powers[v] = vector_load(in + i + v * LANES) - shift;
        exponentiate_shifted(powers);
        EACH_IN_GROUP (v)
            vector_store(out + i + v * LANES, powers[v]);
        UNROLLED_FOR (int v = 0; v < GROUP; v += 2)
            sum += powers[v] + powers[v + 1];
    }
    for (; i < count; i += LANES) {
        int64_t left = tn_min(count - i, LANES);
        vector power = exp_of(vector_load_first(in + i, left) - shift);
        vector_store_first(out + i, power, left);
        sum += vector_fill_from(power, left, 0);
    }
    return vector_sum_lanes(sum)[0];
}

static void random_array(float *out, const void *counters, uint64_t key, int64_t count)
{
    const char *in = counters;
    int64_t i = 0;
    /* The high halves are read four bytes on, so the last counter is left to the second loop. */
    for (; i + LANES < count; i += LANES, in += 2 * sizeof(vector)) {
        vector_bits low = (vector_bits)vector_evens(vector_load(in), vector_load(in + sizeof(vector)));
        vector_bits high =
            (vector_bits)vector_evens(vector_load(in + 4), vector_load(in + 4 + sizeof(vector)));
        vector_store(out + i, random_of(low + (uint32_t)key, high * TN_GOLDEN_RATIO + (uint32_t)(key >> 32)));
    }
    for (uint64_t counter; i < count; i++, in += sizeof counter) {
        memcpy(&counter, in, sizeof counter);
        out[i] = tn_random(counter, key);
    }
}

const tn_vector_math TN_FOR_ISA(tn_vector_math) = {
    .exp = exp_array,
    .log = log_array,
    .tanh = tanh_array,
    .erf = erf_array,
    .sigmoid = sigmoid_array,
    .sin = sin_array,
    .cos = cos_array,
    .widen_f16 = widen_f16,
    .widen_bf16 = widen_bf16,
    .narrow_f16 = narrow_f16,
    .narrow_bf16 = narrow_bf16,
    .sum = sum_array,
    .max = max_array,
    .min = min_array,
    .sum_exponentials = sum_exponentials,
    .random = random_array,
};
