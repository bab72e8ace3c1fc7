/* Signal processing: Fourier transforms, windows and the mel scale. See fourier.c for the transform itself.
 */
#include "onnx/ops/fourier.h"

/* `size`, required to be at least 1, in a form whose range shows that. */
static tn_size checked_positive(tn_builder *b, tn_size size, const char *demand)
{
    tn_require_at_most(b, b->sizes->one, size, demand);
    return tn_size_max(b->sizes, size, b->sizes->one);
}

static tn_size checked_transform_length(tn_builder *b, tn_size length)
{
    const char *demand = "the length of a transform must be from 1 to 2^30";
    tn_require_at_most(b, length, tn_size_constant(b->sizes, TN_LONGEST_TRANSFORM), demand);
    return checked_positive(b, length, demand);
}

/* The bins of a real signal's spectrum that are not mirror images of others. */
static tn_size one_side(tn_sizes *s, tn_size length)
{
    return tn_size_plus(s, tn_size_floor_divide(s, length, tn_size_constant(s, 2)), 1);
}

/* Makes the last axis a known 1 for real numbers or 2 for complex ones. If only data tells which, the numbers
 * become complex. */
static tn_value with_known_parts(tn_builder *b, tn_value x)
{
    tn_sizes *s = b->sizes;
    int last = x->rank - 1;
    tn_size parts = x->dims[last], two = tn_size_constant(s, 2);
    const char *demand = "the last axis must have size 1 for real numbers, or 2 for complex ones";
    tn_require_at_most(b, s->one, parts, demand);
    tn_require_at_most(b, parts, two, demand);
    if (tn_size_is(s, parts, 1))
        return x;
    if (parts->from_data)
        x = tn_pad_axis(b, x, last, s->zero, tn_size_subtract(s, two, parts));
    return tn_require_dim(b, x, last, two, demand);
}

/* ---- Transforms ---- */

static int transformed_axis(tn_builder *b, const tn_operation *op, int rank)
{
    int64_t given = op->opset < 20 ? tn_attribute_int(b, op, "axis", 1) : -2;
    if (tn_optional_input(op, 2)) {
        tn_integer_operand listed = tn_read_integers(b, op, "axis", 2, 20);
        tn_check_count(b, listed.count, 1, "axis");
        given = listed.items[0];
    }
    int axis = tn_checked_axis(b, given, rank);
    if (axis == rank - 1)
        tn_fail(b, TENON_INVALID_MODEL,
                "axis is the last, which holds the real and imaginary parts; choose an earlier one");
    return axis;
}

/* Doubles the bins of x[rows, parts, bins] that also stand for their mirror images. */
static tn_value count_mirror_images(tn_builder *b, tn_value x, tn_size length)
{
    tn_value doubled = tn_binary_scalar(b, TN_MUL, tn_iota(b, x->dims[2]), 2);
    tn_value has_image = tn_cast(b, tn_binary_size(b, TN_REM, doubled, length), TN_BOOL);
    return tn_select(b, has_image, tn_binary(b, TN_ADD, x, x), x);
}

static void lower_dft(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 2, TN_MAX_RANK, "the input");
    int axis = transformed_axis(b, op, input->rank), inner = input->rank - 2;
    bool is_inverse = tn_attribute_int(b, op, "inverse", 0),
         is_one_sided = tn_attribute_int(b, op, "onesided", 0);
    bool gives_reals = is_inverse && is_one_sided;
    tn_size count = input->dims[axis];
    tn_size length = tn_optional_input(op, 1) ? tn_size_input(b, op, 1, "dft_length")
                     : gives_reals            ? tn_size_times(s, tn_size_plus(s, count, -1), 2)
                                              : count;
    length = checked_transform_length(b, length);
    tn_transform t = {length, is_one_sided && !is_inverse ? one_side(s, length) : length, gives_reals ? 1 : 2,
                      is_inverse};

    tn_value x = tn_move_axis(b, with_known_parts(b, tn_widen(b, input)), axis, inner + 1);
    x = tn_slice(b, x, inner + 1, s->zero, 1,
                 tn_size_min(s, count, gives_reals ? one_side(s, length) : length));
    tn_shape shape = tn_shape_of(x);
    x = tn_reshape(b, x,
                   &(tn_shape){3, {tn_size_product(s, x->dims, inner), x->dims[inner], x->dims[inner + 1]}});
    tn_value y = tn_fourier_transform(b, gives_reals ? count_mirror_images(b, x, length) : x, t);
    if (is_inverse)
        y = tn_binary_size(b, TN_DIV, y, length);
    shape.dims[inner] = tn_size_constant(s, t.parts);
    shape.dims[inner + 1] = t.bins;
    tn_set_output(op, 0,
                  tn_cast(b, tn_move_axis(b, tn_reshape(b, y, &shape), inner + 1, axis), input->dtype));
}

static tn_size frame_length_of(tn_builder *b, const tn_operation *op, tn_value window)
{
    tn_size stated = tn_optional_input(op, 3) ? tn_size_input(b, op, 3, "frame_length") : NULL;
    if (!window && !stated)
        tn_fail(b, TENON_INVALID_MODEL, "it has neither window nor frame_length; give it one of them");
    if (window && stated)
        tn_require_equal(b, window->dims[0], stated, "the window must be as long as frame_length");
    return checked_transform_length(b, stated && (!window || stated->is_constant) ? stated : window->dims[0]);
}

static void lower_stft(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 2, 3, "the signal"),
             x = tn_widen(b, input);
    x = x->rank == 2 ? tn_unsqueeze(b, x, TN_AXIS(2))
                     : with_known_parts(b, x); /* PyTorch leaves that axis out */
    tn_value window = tn_optional_input(op, 2);
    if (window)
        window = tn_cast(b, tn_checked_rank(b, tn_typed_input(b, op, 2, TN_ON_FLOATS), 1, 1, "the window"),
                         x->dtype);
    tn_size step =
        checked_positive(b, tn_size_input(b, op, 1, "frame_step"), "frame_step must be at least 1");
    tn_size length = frame_length_of(b, op, window);
    tn_size slack = tn_checked_length(b, tn_size_subtract(s, x->dims[1], length),
                                      "the signal must be as long as a frame");
    tn_size frame_count = tn_size_plus(s, tn_size_floor_divide(s, slack, step), 1);

    tn_view framing = {{4, {x->dims[0], frame_count, x->dims[2], length}},
                       {0, 1, 2, 1},
                       {s->one, step, s->one, s->one},
                       {s->zero, s->zero, s->zero}};
    tn_value frames = tn_apply_view(b, x, &framing);
    if (window)
        frames = tn_binary(b, TN_MUL, frames, tn_reshape(b, window, &(tn_shape){1, {length}}));
    tn_transform t = {length, tn_attribute_int(b, op, "onesided", 1) ? one_side(s, length) : length, 2};
    tn_value y = tn_swap_axes(b, tn_fourier_transform(b, tn_merge_axes(b, frames, 0), t), 1, 2);
    tn_set_output(op, 0, tn_cast(b, tn_split_axis(b, y, 0, x->dims[0], frame_count), input->dtype));
}

/* ---- Tables, which are computed in float64 ---- */

static void set_table(tn_builder *b, const tn_operation *op, tn_value table)
{
    tn_set_output(op, 0,
                  tn_cast(b, table, tn_checked_dtype(b, tn_attribute_int(b, op, "output_datatype", TN_F32))));
}

enum { HANN, HAMMING, BLACKMAN };

/* a - b·cos(θ) + c·cos(2θ), as θ goes once round. A symmetric window of one point is 1. */
static void lower_window(tn_builder *b, const tn_operation *op)
{
    static const double terms[][3] = {
        [HANN] = {0.5, 0.5}, [HAMMING] = {25.0 / 46, 21.0 / 46}, [BLACKMAN] = {0.42, 0.5, 0.08}};
    tn_sizes *s = b->sizes;
    tn_size size = tn_checked_length(b, tn_size_input(b, op, 0, "size"), "size must not be negative");
    tn_size period = tn_size_plus(s, size, tn_attribute_int(b, op, "periodic", 1) ? 0 : -1);
    tn_value y = tn_real(b, TN_F64, terms[op->variant][0]);
    for (int harmonic = 1; harmonic <= (op->variant == BLACKMAN ? 2 : 1); harmonic++) {
        tn_value steps = tn_binary_scalar(b, TN_MUL, tn_iota(b, size), 4 * harmonic);
        tn_value wave = tn_cosine_of_fraction(b, steps, tn_size_times(s, period, 4), TN_F64);
        y = tn_binary(b, harmonic == 1 ? TN_SUB : TN_ADD, y,
                      tn_binary_scalar(b, TN_MUL, wave, terms[op->variant][harmonic]));
    }
    set_table(b, op, tn_keep_where(b, tn_cast(b, tn_size_as(b, period, TN_F64), TN_BOOL), y, 1));
}

/* The mel scale is a multiple of log(1 + hertz / MEL_CORNER), and the multiple cancels out. */
#define MEL_CORNER 700

static tn_value mel_input(tn_builder *b, const tn_operation *op, int index, const char *what)
{
    tn_value hertz =
        tn_cast(b, tn_checked_scalar(b, tn_typed_input(b, op, index, TN_ON_FLOATS), what), TN_F64);
    return tn_unary(b, TN_LOG1P, tn_binary_scalar(b, TN_DIV, hertz, MEL_CORNER));
}

/* Each band is a triangle over three neighbouring edges, which are whole bins. The standard's text does not
 * say where they lie, so they are those of its cases: the range is cut into bands + 2 steps, of which the
 * last is unused. */
static void lower_mel_weight_matrix(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_size bands =
        tn_checked_length(b, tn_size_input(b, op, 0, "num_mel_bins"), "num_mel_bins must not be negative");
    tn_size length =
        tn_checked_length(b, tn_size_input(b, op, 1, "dft_length"), "dft_length must not be negative");
    tn_size rate =
        checked_positive(b, tn_size_input(b, op, 2, "sample_rate"), "sample_rate must be at least 1");
    tn_value low = mel_input(b, op, 3, "lower_edge_hertz"), high = mel_input(b, op, 4, "upper_edge_hertz");
    tn_size edge_count = tn_size_plus(s, bands, 2);
    tn_value step = tn_binary_size(b, TN_DIV, tn_binary(b, TN_SUB, high, low), edge_count);
    tn_value mels =
        tn_binary(b, TN_ADD, tn_binary(b, TN_MUL, tn_count_up(b, edge_count, TN_F64, 0), step), low);
    tn_value edges = tn_binary_scalar(b, TN_MUL, tn_unary(b, TN_EXPM1, mels), MEL_CORNER);
    edges = tn_binary_size(b, TN_DIV, tn_binary_size(b, TN_MUL, edges, tn_size_plus(s, length, 1)), rate);
    edges = tn_unary(b, TN_FLOOR, edges);

    tn_value bins = tn_count_up(b, one_side(s, length), TN_F64, 1),
             peaks = tn_slice(b, edges, 0, s->one, 1, bands);
    tn_value starts = tn_slice(b, edges, 0, s->zero, 1, bands),
             ends = tn_slice(b, edges, 0, tn_size_constant(s, 2), 1, bands);
    tn_value feet = tn_select(b, tn_binary(b, TN_LESS, bins, peaks), starts, ends);
    tn_value width = tn_bound(b, TN_MAX, tn_unary(b, TN_ABS, tn_binary(b, TN_SUB, peaks, feet)), 1);
    tn_value fall = tn_binary(b, TN_DIV, tn_unary(b, TN_ABS, tn_binary(b, TN_SUB, bins, peaks)), width);
    set_table(b, op, tn_bound(b, TN_MAX, tn_complement(b, fall), 0));
}

const tn_onnx_op tn_signal_ops[] = {
    {"BlackmanWindow", 17, {1, 1}, lower_window, BLACKMAN},
    {"DFT", 17, {1, 2}, lower_dft},
    {"DFT", 20, {1, 3}, lower_dft},
    {"HammingWindow", 17, {1, 1}, lower_window, HAMMING},
    {"HannWindow", 17, {1, 1}, lower_window, HANN},
    {"MelWeightMatrix", 17, {5, 5}, lower_mel_weight_matrix},
    {"STFT", 17, {2, 4}, lower_stft},
    {0},
};
