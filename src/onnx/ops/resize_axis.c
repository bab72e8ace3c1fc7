/* Each place of the output has a position in the input, and is a weighted sum of the *taps* around it.
 * Indices and weights are small tables over the one axis, and the data is read by gathers. */
#include "onnx/ops/resize.h"

/* From this length on, float32 cannot tell a position from the half way point to the next. */
#define LONG_AXIS ((int64_t)1 << 23)

/* A position this near to a half counts as one, since the scale was rounded. ONNX Runtime has the same
 * margin. */
#define TIE_MARGIN 1e-6

static tn_dtype position_dtype(tn_builder *b, const tn_resize_method *method, const tn_resized_axis *a)
{
    tn_size limit = tn_size_constant(b->sizes, LONG_AXIS);
    bool is_long =
        tn_size_ask_at_most(b->sizes, limit, a->in) || tn_size_ask_at_most(b->sizes, limit, a->out);
    return is_long ? TN_F64 : method->position_dtype;
}

static tn_value scale_of(tn_builder *b, const tn_resized_axis *a, tn_dtype dtype)
{
    return a->scale ? tn_cast(b, a->scale, dtype)
                    : tn_binary_size(b, TN_DIV, tn_size_as(b, a->numerator, dtype), a->denominator);
}

/* `spread` where the output has several places, and otherwise `single`. */
static tn_value unless_single(tn_builder *b, const tn_resized_axis *a, tn_value spread, tn_value single)
{
    tn_value is_single = tn_binary_scalar(b, TN_LESS, tn_size_as(b, a->out, spread->dtype), 2);
    return tn_select(b, is_single, single, spread);
}

static tn_value crop_positions(tn_builder *b, const tn_resized_axis *a, tn_value places)
{
    tn_value start = tn_cast(b, a->crop[0], places->dtype), end = tn_cast(b, a->crop[1], places->dtype);
    tn_value last = tn_size_as(b, tn_size_plus(b->sizes, a->in, -1), places->dtype);
    tn_value spread =
        tn_binary(b, TN_MUL, tn_binary(b, TN_MUL, places, tn_binary(b, TN_SUB, end, start)), last);
    spread = tn_binary_size(b, TN_DIV, spread, tn_size_plus(b->sizes, a->out, -1));
    spread = tn_binary(b, TN_ADD, tn_binary(b, TN_MUL, start, last), spread);
    tn_value middle = tn_binary_scalar(b, TN_MUL, tn_binary(b, TN_ADD, start, end), 0.5);
    return unless_single(b, a, spread, tn_binary(b, TN_MUL, middle, last));
}

/* What centres the output on the input, where its length was rounded. */
static tn_value centring_shift(tn_builder *b, const tn_resized_axis *a, tn_value scale)
{
    tn_value in = tn_size_as(b, a->in, scale->dtype), out = tn_size_as(b, a->out, scale->dtype);
    tn_value lost = tn_complement(b, tn_binary(b, TN_DIV, out, tn_binary(b, TN_MUL, scale, in)));
    return tn_binary(b, TN_MUL, tn_binary_scalar(b, TN_MUL, in, 0.5), lost);
}

/* The steps are those of the standard's formulas, in their order, since rounding decides which element is
 * the nearest at a tie. */
static tn_value positions_of(tn_builder *b, int rank, const tn_resize_method *method,
                             const tn_resized_axis *a)
{
    tn_dtype dtype = position_dtype(b, method, a);
    tn_value places = tn_count_up(b, a->out, dtype, rank - 1 - a->axis), scale = scale_of(b, a, dtype);
    tn_value zero = tn_real(b, dtype, 0);
    tn_value centres = tn_binary(b, TN_DIV, tn_binary_scalar(b, TN_ADD, places, 0.5), scale);
    switch (method->transformation) {
    case TN_ASYMMETRIC: return tn_binary(b, TN_DIV, places, scale);
    case TN_HALF_PIXEL_FOR_NEAREST: return centres;
    case TN_CROP_AND_RESIZE: return crop_positions(b, a, places);
    case TN_PYTORCH_HALF_PIXEL: return unless_single(b, a, tn_binary_scalar(b, TN_SUB, centres, 0.5), zero);
    case TN_HALF_PIXEL_SYMMETRIC:
        return tn_binary_scalar(b, TN_SUB, tn_binary(b, TN_ADD, centring_shift(b, a, scale), centres), 0.5);
    case TN_ALIGN_CORNERS:
        places = tn_binary_size(b, TN_MUL, places, tn_size_plus(b->sizes, a->in, -1));
        return unless_single(b, a, tn_binary_size(b, TN_DIV, places, tn_size_plus(b->sizes, a->out, -1)),
                             zero);
    default: return tn_binary_scalar(b, TN_SUB, centres, 0.5);
    }
}

tn_value tn_crop_is_inside(tn_builder *b, int rank, const tn_resize_method *method, const tn_resized_axis *a)
{
    tn_value positions = positions_of(b, rank, method, a);
    tn_value from_start = tn_binary(b, TN_LESS_EQUAL, tn_real(b, positions->dtype, 0), positions);
    return tn_binary(b, TN_AND, from_start,
                     tn_binary_size(b, TN_LESS_EQUAL, positions, tn_size_plus(b->sizes, a->in, -1)));
}

/* The elements at `indices`, which line up with the output. With `taps`, that has one more axis, before the
 * resized one. */
static tn_value read_at(tn_builder *b, tn_value x, const tn_resized_axis *a, tn_value indices, tn_size taps)
{
    tn_shape shape = {0};
    int follows[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        if (axis == a->axis && taps)
            tn_append_dim(b, &shape, taps);
        follows[axis] = axis == a->axis ? TN_INDEXED : shape.rank;
        tn_append_dim(b, &shape, axis == a->axis ? a->out : x->dims[axis]);
    }
    indices = tn_nearest_inside(b, indices, a->in);
    return tn_gather(b, x, follows, &indices, &shape, false);
}

/* ---- Nearest ---- */

/* Whether a whole scale just repeats each element. */
static bool repeats_evenly(const tn_resize_method *method)
{
    switch (method->transformation) {
    case TN_HALF_PIXEL:
    case TN_HALF_PIXEL_SYMMETRIC:
    case TN_PYTORCH_HALF_PIXEL:
        return method->nearest_mode == TN_HALVES_GO_DOWN || method->nearest_mode == TN_HALVES_GO_UP;
    case TN_ASYMMETRIC:
    case TN_HALF_PIXEL_FOR_NEAREST:
        return method->nearest_mode == TN_ALL_GO_DOWN || method->nearest_mode == TN_UP_IF_SHRINKING;
    default: return false;
    }
}

static tn_value round_positions(tn_builder *b, tn_value positions, tn_nearest_mode mode,
                                const tn_resized_axis *a)
{
    tn_value below = tn_unary(b, TN_FLOOR, positions), above = tn_unary(b, TN_CEIL, positions);
    tn_value fraction = tn_binary(b, TN_SUB, positions, below);
    switch (mode) {
    case TN_ALL_GO_DOWN: return below;
    case TN_ALL_GO_UP: return above;
    case TN_HALVES_GO_DOWN:
        return tn_select(b, tn_binary_scalar(b, TN_LESS_EQUAL, fraction, 0.5 + TIE_MARGIN), below, above);
    case TN_HALVES_GO_UP:
        return tn_select(b, tn_binary_scalar(b, TN_LESS, fraction, 0.5 - TIE_MARGIN), below, above);
    default:
        return tn_select(b, tn_binary_scalar(b, TN_LESS, scale_of(b, a, positions->dtype), 1), above, below);
    }
}

static tn_value take_nearest(tn_builder *b, tn_value x, const tn_resize_method *method,
                             const tn_resized_axis *a)
{
    bool is_exact = !a->scale || a->scale->primitive == TN_CONSTANT;
    tn_size times = tn_size_exact_quotient(b->sizes, a->numerator, a->denominator);
    if (is_exact && times && times->is_constant && repeats_evenly(method) && x->rank < TN_MAX_RANK)
        return tn_repeat(b, x, a->axis, times, true);
    return read_at(b, x, a, round_positions(b, positions_of(b, x->rank, method, a), method->nearest_mode, a),
                   NULL);
}

/* ---- Linear and cubic ---- */

/* An axis whose scale only the run knows may well be the batch, and a NaN must not cross that by way of a
 * weight of 0. */
static tn_value weigh(tn_builder *b, tn_value values, tn_value weights, const tn_resized_axis *a)
{
    weights = tn_cast(b, weights, values->dtype);
    if (a->out->from_data && !a->numerator->is_constant)
        values = tn_keep_where(b, tn_cast(b, weights, TN_BOOL), values, 0);
    return tn_binary(b, TN_MUL, values, weights);
}

/* The two or four taps are separate gathers, so that the sum is elementwise and fuses with what follows. */
static tn_value interpolate(tn_builder *b, tn_value x, const tn_resize_method *method,
                            const tn_resized_axis *a)
{
    tn_value positions = positions_of(b, x->rank, method, a), below = tn_unary(b, TN_FLOOR, positions);
    tn_value fraction = tn_binary(b, TN_SUB, positions, below), indices[4], weights[4], total = NULL,
             y = NULL;
    int radius = tn_interpolation_radius(method->mode);
    for (int tap = 0; tap < 2 * radius; tap++) {
        indices[tap] = tn_binary_scalar(b, TN_ADD, below, tap + 1 - radius);
        tn_value distance = tn_unary(b, TN_ABS, tn_binary_scalar(b, TN_SUB, fraction, tap + 1 - radius));
        weights[tap] = tn_interpolation_weight(b, method->mode, distance, method->cubic_slope);
        if (method->excludes_outside) {
            weights[tap] = tn_keep_where(b, tn_is_inside(b, indices[tap], a->in), weights[tap], 0);
            total = total ? tn_binary(b, TN_ADD, total, weights[tap]) : weights[tap];
        }
    }
    if (total) /* which is 0 only where a crop leaves the input */
        total = tn_keep_where(b, tn_cast(b, total, TN_BOOL), total, 1);
    for (int tap = 0; tap < 2 * radius; tap++) {
        tn_value weight = total ? tn_binary(b, TN_DIV, weights[tap], total) : weights[tap];
        tn_value term = weigh(b, read_at(b, x, a, indices[tap], NULL), weight, a);
        y = y ? tn_binary(b, TN_ADD, y, term) : term;
    }
    return y;
}

/* The weights are stretched by the inverse of the scale, so the number of taps is a size. */
static tn_value interpolate_smoothly(tn_builder *b, tn_value x, const tn_resize_method *method,
                                     const tn_resized_axis *a)
{
    tn_sizes *s = b->sizes;
    int radius = tn_interpolation_radius(method->mode);
    tn_size reach =
        tn_size_divide_up(s, tn_size_times(s, a->denominator, radius), tn_size_max(s, a->numerator, s->one));
    reach = tn_size_max(s, reach, tn_size_constant(s, radius));
    tn_size taps = tn_size_times(s, reach, 2);

    tn_value positions = positions_of(b, x->rank, method, a), below = tn_unary(b, TN_FLOOR, positions);
    tn_value offsets = tn_count_up(b, taps, positions->dtype, positions->rank);
    offsets = tn_binary_size(b, TN_SUB, offsets, tn_size_plus(s, reach, -1));
    tn_value indices = tn_binary(b, TN_ADD, below, offsets);
    tn_value distance = tn_unary(b, TN_ABS, tn_binary(b, TN_SUB, indices, positions));
    distance = tn_binary(b, TN_MUL, distance, tn_bound(b, TN_MIN, scale_of(b, a, positions->dtype), 1));
    tn_value weights =
        tn_interpolation_weight(b, method->mode, tn_bound(b, TN_MIN, distance, radius), method->cubic_slope);
    if (method->excludes_outside)
        weights = tn_keep_where(b, tn_is_inside(b, indices, a->in), weights, 0);
    tn_value total = tn_reduce(b, TN_ADD, weights, TN_AXIS(0));
    weights = tn_binary(b, TN_DIV, weights, tn_keep_where(b, tn_cast(b, total, TN_BOOL), total, 1));

    tn_value terms = weigh(b, read_at(b, x, a, indices, taps), weights, a);
    return tn_squeeze(b, tn_reduce(b, TN_ADD, terms, TN_AXIS(a->axis)), TN_AXIS(a->axis));
}

tn_value tn_resize_axis(tn_builder *b, tn_value x, const tn_resize_method *method, const tn_resized_axis *a)
{
    if (method->mode == TN_NEAREST)
        return take_nearest(b, x, method, a);
    if (method->antialiases && !tn_size_ask_at_most(b->sizes, a->denominator, a->numerator))
        return interpolate_smoothly(b, x, method, a);
    return interpolate(b, x, method, a);
}
