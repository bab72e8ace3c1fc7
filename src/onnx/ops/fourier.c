/* Three methods, by what is known of the length n:
 *
 * - A short transform is one product with the matrix of the roots of unity.
 * - If n is a constant with small factors, Cooley and Tukey's method makes it one short transform for each.
 * - Otherwise Bluestein's method makes it a circular convolution, whose length we are free to choose. That is
 *   three factors near the cube root of 2n, which are sizes, so one plan serves every n.
 *
 * The real and the imaginary parts of a row lie apart, so that every kernel's last axis is long. Angles are
 * reduced as integers, so their error does not grow with n. */
#include "onnx/ops/fourier.h"

#define PI 3.14159265358979323846

/* The most numbers in a row that one matrix transforms; and the longest such row if the matrix has to be
 * computed in each run. */
#define LONGEST_KNOWN_ROW 512
#define LONGEST_UNKNOWN_ROW 128

/* Small factors are multiplied together up to here, where a product costs about as much as a pass over
 * memory. */
#define PREFERRED_FACTOR 64

#define MOST_FACTORS 32

typedef struct factors {
    int count;
    tn_size items[MOST_FACTORS];
} factors;

tn_value tn_cosine_of_fraction(tn_builder *b, tn_value steps, tn_size period, tn_dtype dtype)
{
    /* The cosine is the sine of a triangle wave that stays within a quarter turn of 0. */
    tn_size quarter = tn_size_floor_divide(b->sizes, period, tn_size_constant(b->sizes, 4));
    tn_value wave = tn_binary_size(b, TN_SUB, tn_binary_size(b, TN_REM, steps, period),
                                   tn_size_times(b->sizes, quarter, 2));
    wave = tn_cast(b, tn_binary_size(b, TN_SUB, tn_unary(b, TN_ABS, wave), quarter), TN_F64);
    tn_value angle = tn_binary_scalar(b, TN_MUL, tn_binary_size(b, TN_DIV, wave, quarter), PI / 2);
    return tn_unary(b, TN_SIN, tn_cast(b, angle, dtype));
}

/* Multiplying by exp(∓2πi · steps / period) takes part p of a number to part q with the factor that this
 * gives. `steps`, `from` (p) and `to` (q) broadcast together. */
static tn_value rotation(tn_builder *b, tn_value steps, tn_size period, tn_value from, tn_value to,
                         bool is_inverse, tn_dtype dtype)
{
    tn_value quarters = is_inverse ? tn_binary(b, TN_SUB, from, to) : tn_binary(b, TN_SUB, to, from);
    quarters = tn_binary_size(b, TN_MUL, tn_binary_scalar(b, TN_ADD, quarters, 4), period);
    tn_value angle = tn_binary(b, TN_ADD, tn_binary_scalar(b, TN_MUL, steps, 4), quarters);
    return tn_cosine_of_fraction(b, angle, tn_size_times(b->sizes, period, 4), dtype);
}

static tn_value part_numbers(tn_builder *b, int parts, int later_axes)
{
    return tn_count_up(b, tn_size_constant(b->sizes, parts), TN_I64, later_axes);
}

/* exp(∓2πi · steps / period), for `steps` whose axis of parts has size 1. */
static tn_value roots(tn_builder *b, tn_value steps, tn_size period, bool is_inverse, tn_dtype dtype)
{
    tn_value real_part = tn_integer(b, TN_I64, 0);
    return rotation(b, steps, period, real_part, part_numbers(b, 2, 1), is_inverse, dtype);
}

/* Both are [..., parts, count], and `x` may be real. */
static tn_value multiply(tn_builder *b, tn_value x, tn_value y)
{
    tn_size one = b->sizes->one;
    int parts = x->rank - 2;
    tn_value product = tn_binary(b, TN_MUL, tn_slice(b, x, parts, b->sizes->zero, 1, one), y);
    if (tn_size_is(b->sizes, x->dims[parts], 1))
        return product;
    tn_value signs = tn_cast(b, tn_constant(b, TN_I64, 2, (int64_t[]){2, 1}, (int64_t[]){-1, 1}), x->dtype);
    tn_value turned = tn_binary(b, TN_MUL, tn_slice(b, x, parts, one, 1, one), signs);
    return tn_binary(b, TN_ADD, product, tn_binary(b, TN_MUL, turned, tn_reverse(b, y, y->rank - 2)));
}

/* [parts · count, parts · bins], for x[rows, parts, count, ...]. */
static tn_value matrix_for(tn_builder *b, tn_value x, const tn_transform *t)
{
    tn_value from = tn_count_up(b, x->dims[1], TN_I64, 3), places = tn_count_up(b, x->dims[2], TN_I64, 2);
    tn_value steps = tn_binary(b, TN_MUL, places, tn_iota(b, t->bins));
    tn_value matrix =
        rotation(b, steps, t->length, from, part_numbers(b, t->parts, 1), t->is_inverse, TN_F64);
    return tn_merge_axes(b, tn_merge_axes(b, tn_cast(b, matrix, x->dtype), 2), 0);
}

static tn_value by_matrix(tn_builder *b, tn_value x, const tn_transform *t)
{
    tn_value matrix = matrix_for(b, x, t), y = tn_matmul(b, tn_merge_axes(b, x, 1), matrix);
    return tn_split_axis(b, y, 1, tn_size_constant(b->sizes, t->parts), t->bins);
}

/* The whole transform of x[rows, parts, n], where n is the product of the radices. With n = radix · rest,
 * place j·rest + r and bin m·radix + k, it is a transform over j, a turn by r·k / n, and a transform over r.
 */
static tn_value by_factors(tn_builder *b, tn_value x, const tn_size *radices, int count, bool is_inverse)
{
    tn_size rows = x->dims[0], radix = radices[0], rest = tn_size_product(b->sizes, radices + 1, count - 1);
    tn_transform first = {radix, radix, 2, is_inverse};
    if (count == 1)
        return by_matrix(b, x, &first);
    tn_value y = tn_split_axis(b, x, 2, radix, rest),
             matrix = tn_swap_axes(b, matrix_for(b, y, &first), 0, 1);
    y = tn_matmul(b, matrix, tn_merge_axes(b, y, 1));
    y = tn_swap_axes(b, tn_split_axis(b, y, 1, tn_size_constant(b->sizes, 2), radix), 1, 2);

    /* Now [rows, k, parts, r]. */
    tn_value bins = tn_count_up(b, radix, TN_I64, 2), steps = tn_binary(b, TN_MUL, bins, tn_iota(b, rest));
    y = multiply(b, y, roots(b, steps, x->dims[2], is_inverse, x->dtype));
    y = by_factors(b, tn_merge_axes(b, y, 0), radices + 1, count - 1, is_inverse);
    return tn_merge_axes(b, tn_move_axis(b, tn_split_axis(b, y, 0, rows, radix), 1, 3), 2);
}

static tn_value extended(tn_builder *b, tn_value x, tn_size length)
{
    return tn_pad_axis(b, x, 2, b->sizes->zero, tn_size_subtract(b->sizes, length, x->dims[2]));
}

static tn_value first_of(tn_builder *b, tn_value x, tn_size count)
{
    return tn_slice(b, x, x->rank - 1, b->sizes->zero, 1, count);
}

static tn_value wanted_part(tn_builder *b, tn_value y, const tn_transform *t)
{
    return tn_slice(b, first_of(b, y, t->bins), 1, b->sizes->zero, 1, tn_size_constant(b->sizes, t->parts));
}

/* False if `length` has a prime factor that is too large for a matrix. The factors that are found first are
 * the largest, and go last, where they are the width of every product before them. */
static bool find_factors(tn_sizes *s, int64_t length, factors *found)
{
    for (found->count = 0; length > 1; found->count++) {
        int64_t factor = PREFERRED_FACTOR;
        while (length % factor)
            factor--;
        for (int64_t prime = PREFERRED_FACTOR + 1; factor == 1 && 2 * prime <= LONGEST_KNOWN_ROW; prime++)
            factor = length % prime ? 1 : prime;
        if (factor == 1)
            return false;
        memmove(found->items + 1, found->items, (size_t)found->count * sizeof(tn_size));
        found->items[0] = tn_size_constant(s, factor);
        length /= factor;
    }
    return true;
}

/* Three factors, within a few times of each other, whose product is just above `least`. The first two are a
 * power of two, which the run chooses with no guard. */
static factors choose_factors(tn_sizes *s, tn_size least)
{
    tn_size side = tn_size_constant(s, 4);
    for (int64_t power = 8; power * power * power <= 4 * TN_LONGEST_TRANSFORM; power *= 2) {
        tn_size excess = tn_size_plus(s, least, -power * power * power / 2);
        side = tn_size_atom(s, TN_SIZE_IF_NEGATIVE, excess, side, tn_size_constant(s, power));
    }
    return (factors){3, {side, side, tn_size_divide_up(s, least, tn_size_multiply(s, side, side))}};
}

/* As 2·j·k = j² + k² - (k - j)², the transform is a convolution with a chirp, between two products with the
 * opposite chirp. */
static tn_value by_convolution(tn_builder *b, tn_value x, const tn_transform *t)
{
    tn_sizes *s = b->sizes;
    tn_size rows = x->dims[0], period = tn_size_times(s, t->length, 2);
    factors chosen = choose_factors(s, period);
    tn_size ring = tn_size_product(s, chosen.items, chosen.count);
    tn_value places = tn_iota(b, ring);
    tn_value distances = tn_binary(b, TN_MIN, places, tn_binary(b, TN_SUB, tn_size_scalar(b, ring), places));
    tn_value steps = tn_binary_size(b, TN_REM, tn_binary(b, TN_MUL, distances, distances), period);
    tn_value chirp = roots(b, steps, period, t->is_inverse, x->dtype);

    /* The filter goes through the first transform as one more row. */
    tn_value both[2] = {extended(b, multiply(b, x, first_of(b, chirp, x->dims[2])), ring)};
    both[1] = tn_unsqueeze(b, roots(b, steps, period, !t->is_inverse, x->dtype), TN_AXIS(0));
    tn_value spectra = by_factors(b, tn_concat(b, both, 2, 0), chosen.items, chosen.count, false);
    tn_value filter = tn_binary_size(b, TN_DIV, tn_slice(b, spectra, 0, rows, 1, s->one), ring);
    tn_value y = multiply(b, tn_slice(b, spectra, 0, s->zero, 1, rows), filter);
    y = first_of(b, by_factors(b, y, chosen.items, chosen.count, true), t->bins);
    return wanted_part(b, multiply(b, y, first_of(b, chirp, t->bins)), t);
}

typedef struct pending {
    tn_value x;
    const tn_transform *transform;
} pending;

static void transform_if_short(tn_builder *b, void *closure, bool is_short, tn_value *results)
{
    const pending *job = closure;
    results[0] = (is_short ? by_matrix : by_convolution)(b, job->x, job->transform);
}

tn_value tn_fourier_transform(tn_builder *b, tn_value x, tn_transform t)
{
    int64_t length;
    factors found = {0};
    if (!tn_size_is_constant(b->sizes, t.length, &length)) {
        tn_value y,
            is_short = tn_binary_scalar(b, TN_LESS_EQUAL, tn_size_scalar(b, t.length), LONGEST_UNKNOWN_ROW);
        tn_if(b, is_short, transform_if_short, &(pending){x, &t}, 1, &y);
        return y;
    }
    bool is_half = tn_size_is(b->sizes, x->dims[1], 1) || t.parts == 1;
    if (length * (is_half ? 1 : 2) <= LONGEST_KNOWN_ROW)
        return by_matrix(b, x, &t);
    if (!find_factors(b->sizes, length, &found))
        return by_convolution(b, x, &t);
    return wanted_part(b, by_factors(b, extended(b, x, t.length), found.items, found.count, t.is_inverse),
                       &t);
}
