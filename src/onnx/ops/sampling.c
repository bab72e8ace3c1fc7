/* Operators that read an image at positions which are data: GridSample, with AffineGrid, and DeformConv.
 *
 * A sample is a weighted sum of the *taps* around its position. Their offsets and weights are tables that all
 * channels share, so the image is read by one gather however many axes it has. */
#include "onnx/ops/positions.h"
#include "onnx/ops/regions.h"
#include "onnx/ops/windows.h"

/* PyTorch's, which GridSample's text refers to. */
#define CUBIC_SLOPE (-0.75)

/* What a tap outside the image reads. */
typedef enum edge { ZEROS, BORDER, MIRROR_AT_EDGES, MIRROR_AT_CENTRES } edge;

/* Each is [batch, 1, taps, points], or NULL while it says nothing. */
typedef struct tap_tables {
    tn_value offsets, weights, is_inside;
} tap_tables;

static tn_value reflect(tn_builder *b, tn_value index, tn_size length, edge rule)
{
    /* An axis of one element has a period of 0, and any remainder by that is 0. */
    tn_size period =
        tn_size_plus(b->sizes, tn_size_times(b->sizes, length, 2), rule == MIRROR_AT_CENTRES ? -2 : 0);
    index = tn_binary_size(b, TN_ADD, tn_binary_size(b, TN_REM, index, period), period);
    index = tn_binary_size(b, TN_REM, index, period);
    tn_value end = tn_size_scalar(b, tn_size_plus(b->sizes, period, rule == MIRROR_AT_CENTRES ? 0 : -1));
    return tn_binary(b, TN_MIN, index, tn_binary(b, TN_SUB, end, index));
}

static tn_value join(tn_builder *b, tn_function function, tn_value so_far, tn_value next)
{
    return so_far ? tn_binary(b, function, so_far, next) : next;
}

/* `shifts` says how far each tap lies from the element at or before the position. */
static void add_axis(tn_builder *b, tap_tables *t, tn_value position, tn_value shifts, tn_size length,
                     tn_interpolation mode, edge rule)
{
    if (rule == ZEROS || rule == BORDER) { /* so that an infinite position has finite weights */
        position = tn_bound(b, TN_MAX, position, -3);
        position = tn_binary_size(b, TN_MIN, position, tn_size_plus(b->sizes, length, 2));
    }
    tn_value anchor = tn_unary(b, mode == TN_NEAREST ? TN_ROUND : TN_FLOOR, position),
             index = tn_cast(b, anchor, TN_I64);
    if (mode != TN_NEAREST) {
        /* Not by abs, which would have no slope at a whole position. */
        tn_value ahead = tn_binary(b, TN_SUB, position, anchor);
        ahead = tn_binary(b, TN_SUB, ahead, tn_cast(b, shifts, position->dtype));
        tn_value behind = tn_unary(b, TN_NEG, ahead);
        tn_value distance = tn_select(b, tn_binary_scalar(b, TN_LESS_EQUAL, shifts, 0), ahead, behind);
        t->weights = join(b, TN_MUL, t->weights, tn_interpolation_weight(b, mode, distance, CUBIC_SLOPE));
        index = tn_binary(b, TN_ADD, index, shifts);
    }
    if (rule == ZEROS)
        t->is_inside = join(b, TN_AND, t->is_inside, tn_is_inside(b, index, length));
    index = tn_nearest_inside(b, rule == ZEROS || rule == BORDER ? index : reflect(b, index, length, rule),
                              length);
    t->offsets = join(b, TN_ADD, t->offsets ? tn_binary_size(b, TN_MUL, t->offsets, length) : NULL, index);
}

/* x[batch, channels, spatial...], and positions[batch, points] for each spatial axis, give [batch, channels,
 * points]. Unless the mode is nearest, `x` must be float32 or float64. */
static tn_value sample(tn_builder *b, tn_value x, const tn_value *positions, tn_interpolation mode, edge rule)
{
    tn_sizes *s = b->sizes;
    int radius = tn_interpolation_radius(mode), side = mode == TN_NEAREST ? 1 : 2 * radius;
    int64_t tap_count = 1;
    for (int axis = 2; axis < x->rank; axis++)
        tap_count *= side;
    tn_shape shape = {4, {x->dims[0], x->dims[1], tn_size_constant(s, tap_count), positions[0]->dims[1]}};
    tn_value digits = tn_count_up(b, shape.dims[2], TN_I64, 1);
    tap_tables t = {0};
    for (int axis = 2; axis < x->rank; axis++) {
        tn_value shifts = tn_binary_scalar(b, TN_SUB, tn_binary_scalar(b, TN_REM, digits, side), radius - 1);
        digits = tn_binary_scalar(b, TN_DIV, digits, side);
        add_axis(b, &t, tn_unsqueeze(b, positions[axis - 2], TN_AXIS(1) | TN_AXIS(2)), shifts, x->dims[axis],
                 mode, rule);
    }
    tn_shape planes = {3, {x->dims[0], x->dims[1], tn_size_product(s, x->dims + 2, x->rank - 2)}};
    tn_value terms =
        tn_gather(b, tn_reshape(b, x, &planes), (int[]){0, 1, TN_INDEXED}, &t.offsets, &shape, false);
    if (t.is_inside)
        terms = tn_keep_where(b, t.is_inside, terms, 0);
    if (t.weights)
        terms =
            tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, terms, tn_cast(b, t.weights, x->dtype)), TN_AXIS(2));
    return tn_squeeze(b, terms, TN_AXIS(2));
}

/* ---- Grids, whose coordinates go from -1 to 1 and are listed from the last axis to the first ---- */

static tn_value to_position(tn_builder *b, tn_value coordinate, tn_size length, bool aligns_corners)
{
    tn_value doubled = tn_binary_scalar(b, TN_ADD, coordinate, 1);
    doubled = tn_binary_size(b, TN_MUL, doubled, tn_size_plus(b->sizes, length, -aligns_corners));
    return tn_binary_scalar(b, TN_MUL, tn_binary_scalar(b, TN_SUB, doubled, !aligns_corners), 0.5);
}

static void lower_grid_sample(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    static const tn_interpolation modes[] = {TN_LINEAR, TN_NEAREST, TN_CUBIC, TN_LINEAR, TN_CUBIC};
    tn_interpolation mode = modes[tn_attribute_choice(
        b, op, "mode", (const char *[]){"linear", "nearest", "cubic", "bilinear", "bicubic", NULL})];
    edge rule =
        tn_attribute_choice(b, op, "padding_mode", (const char *[]){"zeros", "border", "reflection", NULL});
    bool aligns_corners = tn_attribute_int(b, op, "align_corners", 0);
    if (rule == MIRROR_AT_EDGES && aligns_corners)
        rule = MIRROR_AT_CENTRES;

    tn_value input = tn_checked_rank(b, tn_input(b, op, 0), 3, TN_MAX_RANK, "the input"), x = input;
    tn_value grid = tn_checked_rank(b, tn_typed_input(b, op, 1, TN_ON_FLOATS), x->rank, x->rank, "the grid");
    int spatial = x->rank - 2;
    tn_size coordinate_count = tn_size_constant(s, spatial);
    tn_require_equal(b, grid->dims[0], x->dims[0], "the grid must have the input's batch size");
    tn_require_equal(b, grid->dims[spatial + 1], coordinate_count,
                     "the grid must have a coordinate for each spatial axis");
    if (mode != TN_NEAREST) {
        tn_check_interpolated_input(b, op);
        x = tn_cast(b, x, tn_interpolation_dtype(x->dtype));
    }
    tn_shape listed = {3, {x->dims[0], tn_size_product(s, grid->dims + 1, spatial), coordinate_count}};
    tn_shape shape = tn_shape_of(x);
    tn_value points =
        tn_reshape(b, x->dtype == TN_F64 ? tn_cast(b, grid, TN_F64) : tn_widen(b, grid), &listed);
    tn_value positions[TN_MAX_RANK] = {0};
    for (int i = 0; i < spatial; i++) {
        tn_value coordinate = tn_pick(b, points, 2, tn_size_constant(s, spatial - 1 - i));
        positions[i] = to_position(b, coordinate, x->dims[2 + i], aligns_corners);
        shape.dims[2 + i] = grid->dims[1 + i];
    }
    tn_value y = tn_reshape(b, sample(b, x, positions, mode, rule), &shape);
    tn_set_output(op, 0, mode == TN_NEAREST ? y : tn_cast_interpolated(b, y, input->dtype));
}

/* The coordinates of an axis's elements. A single one lies at 0. */
static tn_value even_coordinates(tn_builder *b, tn_size length, tn_dtype dtype, int later_axes,
                                 bool aligns_corners)
{
    tn_value doubled = tn_binary_scalar(b, TN_MUL, tn_count_up(b, length, dtype, later_axes), 2);
    tn_value centred = tn_binary_size(b, TN_SUB, doubled, tn_size_plus(b->sizes, length, -1));
    tn_value span = tn_size_as(b, tn_size_plus(b->sizes, length, -aligns_corners), dtype);
    return tn_binary(b, TN_DIV, centred, tn_bound(b, TN_MAX, span, 1));
}

static void lower_affine_grid(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = tn_typed_input(b, op, 0, TN_ON_FLOATS);
    tn_input(b, op, 1);
    tn_size_operand size = tn_read_sizes(b, op, "size", 1, 0);
    int spatial = (int)tn_checked_range(b, size.count, 4, 5, "the length of size") - 2;
    input = tn_checked_rank(b, input, 3, 3, "theta");
    tn_require_equal(b, input->dims[0], size.items[0], "theta must have a matrix for each sample of size");
    tn_shape matrices = {3, {input->dims[0], tn_size_constant(s, spatial), tn_size_constant(s, spatial + 1)}};
    tn_value theta = tn_checked_shape(b, input, matrices,
                                      "theta's matrices must be 2 by 3 for images, or 3 by 4 for volumes");
    theta = tn_unsqueeze(b, tn_widen(b, theta), tn_axes_between(1, 1 + spatial));

    bool aligns_corners = tn_attribute_int(b, op, "align_corners", 0);
    tn_value grid = tn_pick(b, theta, spatial + 2, tn_size_constant(s, spatial));
    for (int column = spatial - 1; column >= 0; column--) {
        tn_size length =
            tn_checked_length(b, size.items[size.count - 1 - column], "size must not be negative");
        tn_value coordinates = even_coordinates(b, length, theta->dtype, column + 1, aligns_corners);
        tn_value factors = tn_pick(b, theta, spatial + 2, tn_size_constant(s, column));
        grid = tn_binary(b, TN_ADD, grid, tn_binary(b, TN_MUL, factors, coordinates));
    }
    tn_set_output(op, 0, tn_cast(b, grid, input->dtype));
}

/* ---- DeformConv: each tap of each window is a sample, and the filter multiplies them as a matrix ---- */

/* [taps, windows]: where an ordinary convolution would read, along spatial axis `i`. */
static tn_value regular_positions(tn_builder *b, const tn_geometry *g, int i, tn_dtype dtype)
{
    tn_shape kernel = {g->rank}, out = {g->rank};
    memcpy(kernel.dims, g->kernel, sizeof g->kernel);
    memcpy(out.dims, g->out, sizeof g->out);
    tn_value taps = tn_binary_scalar(b, TN_MUL, tn_coordinates(b, &kernel, i), (double)g->dilations[i]);
    taps = tn_reshape(b, taps, &(tn_shape){2, {tn_element_size_count(b->sizes, taps), b->sizes->one}});
    tn_value starts = tn_binary_scalar(b, TN_MUL, tn_coordinates(b, &out, i), (double)g->strides[i]);
    starts = tn_flatten(b, starts);
    return tn_cast(b, tn_binary(b, TN_ADD, taps, tn_binary_size(b, TN_SUB, starts, g->before[i])), dtype);
}

/* An input of [batch, channels, out...], in the type of `x`. */
static tn_value per_window_input(tn_builder *b, const tn_operation *op, int index, tn_value x, tn_shape shape,
                                 tn_size channels, const char *demand)
{
    shape.dims[1] = channels;
    return tn_cast(b, tn_checked_shape(b, tn_typed_input(b, op, index, TN_ON_FLOATS), shape, demand),
                   x->dtype);
}

static void lower_deform_conv(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = tn_spatial_input(b, op, TN_ON_FLOATS), x = tn_widen(b, input),
             filter = tn_checked_filter(b, op, tn_input(b, op, 1), x->rank);
    tn_size groups = tn_size_constant(s, tn_group_count(b, op, "group"));
    tn_size offset_groups = tn_size_constant(s, tn_group_count(b, op, "offset_group"));
    tn_require_equal(b, x->dims[1], tn_size_multiply(s, filter->dims[1], groups),
                     "the input must have the filter's channels times the groups");
    tn_size filters = tn_exact_share(b, filter->dims[0], groups, "the groups must divide the filters");
    tn_geometry g = tn_read_geometry(b, op, x->rank - 2, x->dims + 2, filter->dims + 2, false);
    tn_size taps = tn_size_product(s, g.kernel, g.rank), windows = tn_size_product(s, g.out, g.rank);
    tn_size points = tn_size_multiply(s, taps, windows), all_taps = tn_size_multiply(s, offset_groups, taps);
    tn_shape shape = {x->rank, {x->dims[0], filter->dims[0]}}, images = tn_shape_of(x);
    memcpy(shape.dims + 2, g.out, sizeof g.out);

    /* Each group of offsets samples its channels as an image of its own. */
    images.dims[0] = tn_size_multiply(s, x->dims[0], offset_groups);
    images.dims[1] = tn_exact_share(b, x->dims[1], offset_groups, "offset_group must divide the channels");
    tn_value offsets = per_window_input(b, op, 2, x, shape, tn_size_times(s, all_taps, g.rank),
                                        "offset must have a value for each group, tap, axis and window");
    offsets =
        tn_reshape(b, offsets, &(tn_shape){4, {images.dims[0], taps, tn_size_constant(s, g.rank), windows}});
    tn_value positions[TN_MAX_WINDOW_RANK] = {0};
    for (int i = 0; i < g.rank; i++) {
        tn_value moves = tn_pick(b, offsets, 2, tn_size_constant(s, i));
        positions[i] =
            tn_merge_axes(b, tn_binary(b, TN_ADD, regular_positions(b, &g, i, x->dtype), moves), 1);
    }
    tn_value columns = sample(b, tn_reshape(b, x, &images), positions, TN_LINEAR, ZEROS);
    if (tn_optional_input(op, 4)) {
        tn_value mask = per_window_input(b, op, 4, x, shape, all_taps,
                                         "mask must have a value for each group, tap and window");
        columns = tn_binary(b, TN_MUL, columns,
                            tn_reshape(b, mask, &(tn_shape){3, {images.dims[0], s->one, points}}));
    }

    tn_size depth = tn_size_multiply(s, filter->dims[1], taps);
    columns = tn_reshape(b, tn_cast(b, columns, input->dtype),
                         &(tn_shape){4, {x->dims[0], groups, depth, windows}});
    tn_value y = tn_matmul(b, tn_reshape(b, filter, &(tn_shape){3, {groups, filters, depth}}), columns);
    tn_set_output(op, 0, tn_add_filter_bias(b, tn_reshape(b, y, &shape), tn_optional_input(op, 3)));
}

const tn_onnx_op tn_sampling_ops[] = {
    {"AffineGrid", 20, {2, 2}, lower_affine_grid},
    {"DeformConv", 19, {3, 5}, lower_deform_conv},
    {"GridSample", 16, {2, 2}, lower_grid_sample, .moves = TN_INPUT_BIT(0)},
    {"MaxRoiPool", 1, {2, 2}, tn_lower_max_roi_pool},
    {"RoiAlign", 10, {3, 3}, tn_lower_roi_align},
    {0},
};
