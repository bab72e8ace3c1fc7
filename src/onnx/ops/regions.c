/* RoiAlign and MaxRoiPool. Each region is cut into bins, and each bin reduces some taps of the image.
 *
 * Rows and columns are worked out apart, and then joined into tables that all channels share. If the number
 * of taps depends on a region's size, the largest is read back, and smaller regions repeat or mask the rest.
 */
#include "onnx/ops/regions.h"

#include "onnx/ops/positions.h"

enum { ROWS, COLUMNS };

/* The tables of the rows or of the columns. Each broadcasts to [regions, bins, taps]. */
typedef struct side {
    tn_value indices, weights, is_read;
} side;

/* Lines a table up with [regions, channels, row taps, column taps, row bins, column bins]. */
static tn_value lined_up(tn_builder *b, tn_value table, int which)
{
    return tn_unsqueeze(b, tn_swap_axes(b, table, 1, 2),
                        TN_AXIS(1) | TN_AXIS(3 - which) | TN_AXIS(5 - which));
}

static tn_value joined(tn_builder *b, tn_function function, tn_value of_rows, tn_value of_columns)
{
    of_rows = lined_up(b, of_rows, ROWS);
    return tn_binary(b, function, of_rows, lined_up(b, of_columns, COLUMNS));
}

static tn_value pool_regions(tn_builder *b, tn_function function, tn_value x, tn_value images,
                             const side *sides)
{
    /* Each channel of the whole batch is one line of pixels. Gathering is what checks the images' numbers. */
    tn_shape listed = tn_shape_of(images);
    images = tn_gather(b, tn_iota(b, x->dims[0]), (int[]){TN_INDEXED}, &images, &listed, false);
    tn_value rows = tn_binary_size(b, TN_MUL, tn_unsqueeze(b, images, TN_AXIS(1) | TN_AXIS(2)), x->dims[2]);
    rows = tn_binary(b, TN_ADD, rows, tn_nearest_inside(b, sides[ROWS].indices, x->dims[2]));
    rows = tn_binary_size(b, TN_MUL, rows, x->dims[3]);
    tn_value offsets = joined(b, TN_ADD, rows, tn_nearest_inside(b, sides[COLUMNS].indices, x->dims[3]));
    tn_value lines = tn_merge_axes(b, tn_merge_axes(b, tn_swap_axes(b, x, 0, 1), 2), 1);

    tn_shape shape = tn_shape_of(offsets);
    shape.dims[1] = x->dims[1];
    tn_value terms = tn_gather(b, lines, (int[]){1, TN_INDEXED}, &offsets, &shape, false);
    terms = tn_keep_where(b, joined(b, TN_AND, sides[ROWS].is_read, sides[COLUMNS].is_read), terms, 0);
    if (sides[ROWS].weights)
        terms = tn_binary(b, TN_MUL, terms, joined(b, TN_MUL, sides[ROWS].weights, sides[COLUMNS].weights));
    tn_axes taps = TN_AXIS(2) | TN_AXIS(3);
    return tn_squeeze(b, tn_reduce(b, function, terms, taps), taps);
}

static tn_value image_input(tn_builder *b, const tn_operation *op)
{
    return tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 4, 4, "the input");
}

static tn_value regions_input(tn_builder *b, const tn_operation *op, int width, tn_dtype dtype,
                              const char *demand)
{
    tn_value regions = tn_checked_rank(b, tn_typed_input(b, op, 1, TN_ON_FLOATS), 2, 2, "rois");
    return tn_cast(b, tn_require_dim(b, regions, 1, tn_size_constant(b->sizes, width), demand), dtype);
}

/* [regions, 1, 1]: one coordinate of each region, in the image's pixels. */
static tn_value corner(tn_builder *b, const tn_operation *op, tn_value regions, int column)
{
    tn_value given =
        tn_unsqueeze(b, tn_pick(b, regions, 1, tn_size_constant(b->sizes, column)), TN_AXIS(1) | TN_AXIS(2));
    return tn_binary_scalar(b, TN_MUL, given, tn_attribute_float(b, op, "spatial_scale", 1));
}

/* The largest of the rows' counts and of the columns', each from 1 to its limit. */
static void read_most(tn_builder *b, const tn_value *counts, const tn_size *limits, tn_size *out_most)
{
    tn_value largest[2];
    for (int which = ROWS; which <= COLUMNS; which++)
        largest[which] = tn_reduce(b, TN_MAX, tn_cast(b, counts[which], TN_I64), tn_axes_between(0, 3));
    int count;
    const tn_size *read = tn_as_sizes(b, tn_concat(b, largest, 2, 0), "the size of a bin", &count);
    for (int which = ROWS; which <= COLUMNS; which++)
        out_most[which] =
            tn_size_max(b->sizes, tn_size_min(b->sizes, read[which], limits[which]), b->sizes->one);
}

/* ---- RoiAlign: a bin has evenly spaced samples, each with two taps ---- */

typedef struct bins {
    tn_value starts, width, sample_count;
} bins;

static bins aligned_bins(tn_builder *b, const tn_operation *op, tn_value regions, int which, int64_t ratio)
{
    const char *name = which == ROWS ? "output_height" : "output_width";
    int64_t count = tn_checked_range(b, tn_attribute_int(b, op, name, 1), 1, INT32_MAX, name);
    bool is_shifted =
        op->opset >= 16 && !tn_attribute_choice(b, op, "coordinate_transformation_mode",
                                                (const char *[]){"half_pixel", "output_half_pixel", NULL});
    tn_value start = tn_binary_scalar(b, TN_SUB, corner(b, op, regions, 1 - which), is_shifted ? 0.5 : 0);
    tn_value end = tn_binary_scalar(b, TN_SUB, corner(b, op, regions, 3 - which), is_shifted ? 0.5 : 0);
    tn_value extent = tn_binary(b, TN_SUB, end, start);
    bins own = {.width = tn_binary_scalar(b, TN_DIV, is_shifted ? extent : tn_bound(b, TN_MAX, extent, 1),
                                          (double)count)};
    tn_value numbers = tn_count_up(b, tn_size_constant(b->sizes, count), start->dtype, 1);
    own.starts = tn_binary(b, TN_ADD, start, tn_binary(b, TN_MUL, numbers, own.width));
    own.sample_count = ratio ? tn_real(b, start->dtype, (double)ratio) : tn_unary(b, TN_CEIL, own.width);
    return own;
}

/* The number of a sample that lies just before the image, or 0. Those before it add nothing. */
static tn_value first_useful_sample(tn_builder *b, const bins *own, tn_value count)
{
    tn_value gap = tn_binary(b, TN_SUB, tn_real(b, count->dtype, -2), own->starts);
    tn_value number =
        tn_binary(b, TN_DIV, tn_binary(b, TN_MUL, gap, count), tn_bound(b, TN_MAX, own->width, 1));
    return tn_bound(b, TN_MAX, tn_binary_scalar(b, TN_SUB, tn_unary(b, TN_FLOOR, number), 1), 0);
}

static side aligned_side(tn_builder *b, const bins *own, tn_size samples, tn_size length, bool is_adaptive,
                         bool averages)
{
    tn_dtype dtype = own->starts->dtype;
    tn_value count = tn_bound(b, TN_MAX, own->sample_count, 1);
    tn_value halves =
        tn_binary_scalar(b, TN_MUL, tn_count_up(b, tn_size_times(b->sizes, samples, 2), dtype, 0), 0.5);
    tn_value numbers = tn_unary(b, TN_FLOOR, halves), is_upper = tn_binary(b, TN_LESS, numbers, halves);
    if (is_adaptive)
        numbers = tn_binary(b, TN_ADD, numbers, first_useful_sample(b, own, count));
    if (!averages)
        numbers = tn_binary(b, TN_MIN, numbers, tn_binary_scalar(b, TN_SUB, count, 1));
    tn_value position = tn_binary(b, TN_MUL, tn_binary_scalar(b, TN_ADD, numbers, 0.5), own->width);
    position = tn_binary(b, TN_ADD, own->starts, tn_binary(b, TN_DIV, position, count));

    /* A sample up to one pixel outside reads the border, and one further out is 0. */
    side result = {.is_read = tn_binary(b, TN_LESS_EQUAL, tn_real(b, dtype, -1), position)};
    result.is_read = tn_binary(b, TN_AND, result.is_read, tn_binary_size(b, TN_LESS_EQUAL, position, length));
    result.is_read = tn_binary(b, TN_AND, result.is_read, tn_binary(b, TN_LESS, numbers, own->sample_count));
    position =
        tn_binary_size(b, TN_MIN, tn_bound(b, TN_MAX, position, 0), tn_size_plus(b->sizes, length, -1));
    tn_value below = tn_unary(b, TN_FLOOR, position), fraction = tn_binary(b, TN_SUB, position, below);
    result.indices = tn_binary(b, TN_ADD, below, tn_cast(b, is_upper, dtype));
    result.weights = tn_select(b, is_upper, fraction, tn_complement(b, fraction));
    if (averages)
        result.weights = tn_binary(b, TN_DIV, result.weights, count);
    return result;
}

/* The mode "max" takes the largest weighted tap, and not the largest sample, as ONNX's own cases do. */
void tn_lower_roi_align(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = image_input(b, op), x = tn_widen(b, input);
    tn_value regions = regions_input(b, op, 4, x->dtype, "each region must have 4 coordinates");
    tn_value images =
        tn_checked_shape(b, tn_typed_input(b, op, 2, TN_ON_INTEGERS), (tn_shape){1, {regions->dims[0]}},
                         "batch_indices must be a vector with a value for each region");
    bool averages = !tn_attribute_choice(b, op, "mode", (const char *[]){"avg", "max", NULL});
    int64_t ratio =
        tn_checked_range(b, tn_attribute_int(b, op, "sampling_ratio", 0), 0, INT16_MAX, "sampling_ratio");
    bins all[2];
    tn_size samples[2], limits[2];
    for (int which = ROWS; which <= COLUMNS; which++) {
        all[which] = aligned_bins(b, op, regions, which, ratio);
        samples[which] = tn_size_constant(s, ratio);
        /* Adaptive samples are over half a pixel apart, so this many cross the image and its margins. */
        limits[which] = tn_size_plus(s, tn_size_times(s, x->dims[2 + which], 2), 8);
    }
    if (!ratio)
        read_most(b, (tn_value[]){all[ROWS].sample_count, all[COLUMNS].sample_count}, limits, samples);
    side sides[2];
    for (int which = ROWS; which <= COLUMNS; which++)
        sides[which] = aligned_side(b, &all[which], samples[which], x->dims[2 + which], !ratio, averages);
    tn_set_output(op, 0,
                  tn_cast(b, pool_regions(b, averages ? TN_ADD : TN_MAX, x, images, sides), input->dtype));
}

/* ---- MaxRoiPool: a bin is whole pixels, and gives 0 if it has none ---- */

static tn_value round_away_from_zero(tn_builder *b, tn_value x)
{
    tn_value whole = tn_unary(b, TN_FLOOR, tn_binary_scalar(b, TN_ADD, tn_unary(b, TN_ABS, x), 0.5));
    return tn_binary(b, TN_MUL, tn_unary(b, TN_SIGN, x), whole);
}

/* The edge before each bin, rounded down; or the edge after it, rounded up. */
static tn_value bin_edges(tn_builder *b, tn_value start, tn_value width, int64_t count, tn_size length,
                          bool after)
{
    tn_value numbers = tn_count_up(b, tn_size_constant(b->sizes, count), start->dtype, 1);
    tn_value edges = tn_binary(b, TN_MUL, tn_binary_scalar(b, TN_ADD, numbers, after), width);
    edges = tn_binary(b, TN_ADD, tn_unary(b, after ? TN_CEIL : TN_FLOOR, edges), start);
    return tn_nearest_inside(b, edges, tn_size_plus(b->sizes, length, 1));
}

void tn_lower_max_roi_pool(tn_builder *b, const tn_operation *op)
{
    tn_value x = image_input(b, op), starts[2], spans[2];
    tn_value regions = regions_input(b, op, 5, tn_compute_dtype(x->dtype),
                                     "each region must have a batch index and 4 coordinates");
    const tn_onnx_attribute *pooled = tn_required_attribute(b, op, "pooled_shape", TN_ATTRIBUTE_INTS);
    tn_check_count(b, pooled->count, 2, "pooled_shape");
    for (int which = ROWS; which <= COLUMNS; which++) {
        int64_t count = tn_checked_range(b, pooled->ints[which], 1, INT32_MAX, "pooled_shape");
        tn_value first = round_away_from_zero(b, corner(b, op, regions, 2 - which));
        tn_value last = round_away_from_zero(b, corner(b, op, regions, 4 - which));
        tn_value extent = tn_binary_scalar(b, TN_ADD, tn_binary(b, TN_SUB, last, first), 1);
        tn_value width = tn_binary_scalar(b, TN_DIV, tn_bound(b, TN_MAX, extent, 1), (double)count);
        starts[which] = bin_edges(b, first, width, count, x->dims[2 + which], false);
        spans[which] =
            tn_binary(b, TN_SUB, bin_edges(b, first, width, count, x->dims[2 + which], true), starts[which]);
    }
    tn_size taps[2];
    read_most(b, spans, x->dims + 2, taps);
    side sides[2] = {0};
    for (int which = ROWS; which <= COLUMNS; which++) {
        tn_value last = tn_binary_scalar(b, TN_SUB, spans[which], 1);
        sides[which].indices =
            tn_binary(b, TN_ADD, starts[which], tn_binary(b, TN_MIN, tn_iota(b, taps[which]), last));
        sides[which].is_read = tn_binary(b, TN_LESS_EQUAL, tn_integer(b, TN_I64, 0), last);
    }
    tn_value images = tn_cast(b, tn_pick(b, regions, 1, b->sizes->zero), TN_I64);
    tn_set_output(op, 0, pool_regions(b, TN_MAX, x, images, sides));
}
