/* Operators that draw random numbers. Each is a formula over the counter-based generator of ir/random.h. */
#include <math.h>

#include "onnx/ops/ops.h"

/* The generator's numbers are multiples of this. */
#define GRAIN 0x1p-24

/* Numbers from 0 up to 1, as float32 or float64. A node's draws are independent if their `purpose` differs.
 * `seed` chooses among sequences of numbers. It does not make one run's the same as the next's. */
static tn_value draw(tn_builder *b, const tn_operation *op, const tn_shape *shape, tn_dtype dtype,
                     const char *purpose)
{
    const char *name = tn_format(b->arena, "%s %a %s", purpose, (double)tn_attribute_float(b, op, "seed", 0),
                                 op->output_count ? op->node->outputs[0] : "");
    tn_value numbers = tn_random_uniform(b, shape, tn_random_key(b, name));
    if (dtype != TN_F64)
        return numbers;
    numbers = tn_cast(b, numbers, TN_F64);
    tn_value finer = tn_random_uniform(b, shape, tn_random_key(b, tn_format(b->arena, "finer %s", name)));
    return tn_binary(b, TN_ADD, numbers, tn_binary_scalar(b, TN_MUL, tn_cast(b, finer, TN_F64), GRAIN));
}

/* ---- Uniform and normal numbers ---- */

enum { OWN_SHAPE, LIKE_INPUT };

static tn_shape result_shape(tn_builder *b, const tn_operation *op)
{
    if (op->variant == LIKE_INPUT)
        return tn_shape_of(tn_input(b, op, 0));
    const tn_onnx_attribute *dims = tn_required_attribute(b, op, "shape", TN_ATTRIBUTE_INTS);
    tn_shape shape = {0};
    int64_t room = TN_MAX_ELEMENTS;
    for (int i = 0; i < dims->count; i++) {
        int64_t size = tn_checked_range(b, dims->ints[i], 0, room, "a size in shape");
        room /= tn_max(size, 1);
        tn_append_dim(b, &shape, tn_size_constant(b->sizes, size));
    }
    return shape;
}

static tn_dtype result_dtype(tn_builder *b, const tn_operation *op)
{
    tn_dtype otherwise = op->variant == LIKE_INPUT ? tn_input(b, op, 0)->dtype : TN_F32;
    tn_dtype dtype = tn_checked_element_dtype(b, tn_attribute_int(b, op, "dtype", otherwise));
    if (!tn_is_float(dtype))
        tn_fail(b, TENON_INVALID_MODEL, "the result would be %s; set dtype to a float type",
                tenon_dtype_name(dtype));
    return dtype;
}

/* A number that rounds up to `high` wraps round to `low`, so that the range stays open at the top. */
static void lower_uniform(tn_builder *b, const tn_operation *op)
{
    tn_shape shape = result_shape(b, op);
    tn_dtype dtype = result_dtype(b, op);
    double low = tn_attribute_float(b, op, "low", 0), high = tn_attribute_float(b, op, "high", 1);
    tn_value y = tn_binary_scalar(b, TN_MUL, draw(b, op, &shape, dtype, "uniform"), high - low);
    y = tn_cast(b, tn_binary_scalar(b, TN_ADD, y, low), dtype);
    tn_value is_inside = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_EQUAL, y, high));
    tn_set_output(op, 0, tn_keep_where(b, is_inside, y, low));
}

/* Box and Muller's sqrt(-2·log(1 - u))·cos(2π·v). */
static void lower_normal(tn_builder *b, const tn_operation *op)
{
    tn_shape shape = result_shape(b, op);
    tn_dtype dtype = result_dtype(b, op);
    tn_value logarithm = tn_unary(b, TN_LOG, tn_complement(b, draw(b, op, &shape, dtype, "radius")));
    tn_value radius = tn_unary(b, TN_SQRT, tn_binary_scalar(b, TN_MUL, logarithm, -2));
    tn_value angle = tn_binary_scalar(b, TN_MUL, draw(b, op, &shape, dtype, "angle"), 2 * M_PI);
    tn_value y = tn_binary(b, TN_MUL, radius, tn_unary(b, TN_COS, angle));
    y = tn_binary_scalar(b, TN_MUL, y, tn_attribute_float(b, op, "scale", 1));
    y = tn_binary_scalar(b, TN_ADD, y, tn_attribute_float(b, op, "mean", 0));
    tn_set_output(op, 0, tn_cast(b, y, dtype));
}

/* ---- Choices ---- */

static void lower_bernoulli(tn_builder *b, const tn_operation *op)
{
    tn_value chances = tn_typed_input(b, op, 0, TN_ON_FLOATS);
    tn_dtype dtype = tn_checked_dtype(b, tn_attribute_int(b, op, "dtype", chances->dtype));
    tn_shape shape = tn_shape_of(chances);
    tn_value numbers = draw(b, op, &shape, chances->dtype, "bernoulli");
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_LESS, numbers, tn_widen(b, chances)), dtype));
}

/* For so few samples, one kernel that compares each with every class costs less than a search. */
#define MOST_COUNTED_SAMPLES 16

typedef struct class_search {
    tn_value totals, targets; /* [batch, classes], which never falls, and [batch, samples] */
    int bits;
} class_search;

/* Settles one bit of the number of totals that each target has reached, the highest first. */
static void settle_bit(tn_builder *b, void *closure, tn_size trip, const tn_value *carried, tn_value *results)
{
    const class_search *search = closure;
    tn_value highest = tn_integer(b, TN_I64, (int64_t)1 << (search->bits - 1));
    tn_value bit = tn_binary(b, TN_SHIFT_RIGHT, highest, tn_size_scalar(b, trip));
    tn_value more = tn_binary(b, TN_ADD, carried[0], bit);
    tn_value last = tn_binary(b, TN_MIN, more, tn_size_scalar(b, search->totals->dims[1]));
    tn_value total = tn_take_along_axis(b, search->totals, tn_binary_scalar(b, TN_SUB, last, 1), 1, false);
    results[0] = tn_select(b, tn_binary(b, TN_LESS_EQUAL, total, search->targets), more, carried[0]);
}

static tn_value count_totals_reached(tn_builder *b, tn_value totals, tn_value targets, int64_t samples)
{
    if (samples <= MOST_COUNTED_SAMPLES) {
        totals = tn_unsqueeze(b, totals, TN_AXIS(1));
        tn_value reached = tn_binary(b, TN_LESS_EQUAL, totals, tn_unsqueeze(b, targets, TN_AXIS(2)));
        return tn_squeeze(b, tn_reduce(b, TN_ADD, tn_cast(b, reached, TN_I64), TN_AXIS(2)), TN_AXIS(2));
    }
    class_search search = {totals, targets, 1};
    while ((int64_t)1 << search.bits < tn_min(totals->dims[1]->high, TN_MAX_ELEMENTS))
        search.bits++;
    tn_shape shape = tn_shape_of(targets);
    tn_value none = tn_zeros(b, TN_I64, &shape), count;
    tn_loop(b, tn_size_constant(b->sizes, search.bits), &none, 1, 0, settle_bit, &search, &count);
    return count;
}

/* A sample is the first class at which the running total of the weights passes a uniform share of them all.
 */
static void lower_multinomial(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 2, 2, "the input");
    tn_dtype dtype = tn_checked_dtype(b, tn_attribute_int(b, op, "dtype", TN_I32));
    if (dtype != TN_I32 && dtype != TN_I64)
        tn_fail(b, TENON_INVALID_MODEL, "dtype is %s, but must be int32 or int64", tenon_dtype_name(dtype));
    int64_t samples =
        tn_checked_range(b, tn_attribute_int(b, op, "sample_size", 1), 0, INT32_MAX, "sample_size");
    tn_require_at_most(b, b->sizes->one, x->dims[1], "there must be at least one class");

    x = tn_widen(b, x);
    tn_value weights = tn_unary(b, TN_EXP, tn_binary(b, TN_SUB, x, tn_reduce(b, TN_MAX, x, TN_AXIS(1))));
    tn_value totals = tn_scan(b, TN_ADD, tn_cast(b, weights, TN_F64), 1);
    tn_value all = tn_slice(b, totals, 1, tn_size_plus(b->sizes, x->dims[1], -1), 1, b->sizes->one);
    tn_shape shape = {2, {x->dims[0], tn_size_constant(b->sizes, samples)}};
    tn_value targets = tn_binary(b, TN_MUL, draw(b, op, &shape, TN_F64, "multinomial"), all);
    tn_set_output(op, 0, tn_cast(b, count_totals_reached(b, totals, targets, samples), dtype));
}

const tn_onnx_op tn_random_ops[] = {
    {"Bernoulli", 15, {1, 1}, lower_bernoulli},
    {"Multinomial", 7, {1, 1}, lower_multinomial},
    {"RandomNormal", 1, {0, 0}, lower_normal, OWN_SHAPE},
    {"RandomNormalLike", 1, {1, 1}, lower_normal, LIKE_INPUT, .takes = TN_TAKES_CODED},
    {"RandomUniform", 1, {0, 0}, lower_uniform, OWN_SHAPE},
    {"RandomUniformLike", 1, {1, 1}, lower_uniform, LIKE_INPUT, .takes = TN_TAKES_CODED},
    {0},
};
