/* Convolution and pooling: operators that slide a window over x[batch, channels, spatial...].
 *
 * A pool pads x, views it as [batch, channels, out..., kernel...], and reduces the kernel's axes. */
#include "onnx/ops/windows.h"

tn_value tn_spatial_input(tn_builder *b, const tn_operation *op, unsigned kinds)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, 0, kinds), 3, TN_MAX_RANK, "the input");
    if (x->rank - 2 > TN_MAX_WINDOW_RANK)
        tn_fail(b, TENON_UNSUPPORTED, "the input is %s, and Tenon's limit is %d spatial axes",
                tn_describe(b, x), TN_MAX_WINDOW_RANK);
    return x;
}

void tn_read_spatial_list(tn_builder *b, const tn_operation *op, const char *name, int count, int64_t least,
                          int64_t *values)
{
    tn_integer_operand listed = tn_attribute_integers(b, op, name);
    if (listed.given)
        tn_check_count(b, listed.count, count, name);
    for (int i = 0; i < count; i++)
        values[i] = listed.given ? tn_checked_range(b, listed.items[i], least, INT32_MAX, name) : least;
}

/* How far one window reaches along spatial axis `i`. */
static tn_size kernel_extent(tn_sizes *sizes, const tn_geometry *g, int i)
{
    tn_size gaps = tn_size_plus(sizes, g->kernel[i], -1);
    return tn_size_plus(sizes, tn_size_times(sizes, gaps, g->dilations[i]), 1);
}

tn_size tn_reach_of_windows(tn_sizes *sizes, const tn_geometry *g, int i)
{
    tn_size last_start = tn_size_times(sizes, tn_size_plus(sizes, g->out[i], -1), g->strides[i]);
    return tn_size_add(sizes, last_start, kernel_extent(sizes, g, i));
}

/* Pads so that there is a window for each stride of the input. */
static void fit_padding(tn_sizes *sizes, tn_geometry *g, int i, tn_size length, tn_auto_pad mode)
{
    g->out[i] = tn_size_divide_up(sizes, length, tn_size_constant(sizes, g->strides[i]));
    tn_size total =
        tn_size_max(sizes, tn_size_subtract(sizes, tn_reach_of_windows(sizes, g, i), length), sizes->zero);
    tn_size lesser = tn_size_floor_divide(sizes, total, tn_size_constant(sizes, 2));
    tn_size greater = tn_size_subtract(sizes, total, lesser);
    g->before[i] = mode == TN_SAME_UPPER ? lesser : greater;
    g->after[i] = mode == TN_SAME_UPPER ? greater : lesser;
}

/* Counts the windows in a padded axis. Rounding up adds one that overhangs, if it starts before the
 * input's end. */
static void count_windows(tn_builder *b, tn_geometry *g, int i, tn_size length, bool rounds_up)
{
    tn_sizes *sizes = b->sizes;
    tn_size stride = tn_size_constant(sizes, g->strides[i]), extent = kernel_extent(sizes, g, i);
    tn_size end = tn_size_add(sizes, g->before[i], length), padded = tn_size_add(sizes, end, g->after[i]);
    tn_size room = tn_size_plus(sizes, padded, rounds_up ? g->strides[i] - 1 : 0);
    const char *demand = "the kernel must fit in the padded input";
    tn_require_at_most(b, extent, room, demand);
    tn_size slack = tn_checked_length(b, tn_size_subtract(sizes, room, extent), demand);
    g->out[i] = tn_size_plus(sizes, tn_size_floor_divide(sizes, slack, stride), 1);
    if (!rounds_up)
        return;
    g->out[i] = tn_size_min(sizes, g->out[i], tn_size_divide_up(sizes, end, stride));

    /* For a dynamic size, the most that could be needed serves every length with no guard. */
    int64_t needed;
    if (!tn_size_is_constant(sizes, tn_size_subtract(sizes, tn_reach_of_windows(sizes, g, i), padded),
                             &needed))
        needed = g->strides[i] - 1;
    g->overhang[i] = tn_size_constant(sizes, tn_max(needed, 0));
}

tn_geometry tn_read_kernel(tn_builder *b, const tn_operation *op, int rank, const tn_size *kernel)
{
    tn_geometry g = {.rank = rank};
    int64_t pads[2 * TN_MAX_WINDOW_RANK];
    tn_read_spatial_list(b, op, "strides", g.rank, 1, g.strides);
    tn_read_spatial_list(b, op, "dilations", g.rank, 1, g.dilations);
    tn_read_spatial_list(b, op, "pads", 2 * g.rank, 0, pads);
    tn_auto_pad mode = g.auto_pad = tn_attribute_choice(
        b, op, "auto_pad", (const char *[]){"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", NULL});
    for (int i = 0; i < g.rank; i++) {
        tn_require_at_most(b, b->sizes->one, kernel[i], "the kernel must not be empty");
        g.kernel[i] = kernel[i];
        g.before[i] = tn_size_constant(b->sizes, mode == TN_PADS_AS_LISTED ? pads[i] : 0);
        g.after[i] = tn_size_constant(b->sizes, mode == TN_PADS_AS_LISTED ? pads[g.rank + i] : 0);
        g.overhang[i] = b->sizes->zero;
    }
    return g;
}

tn_geometry tn_read_geometry(tn_builder *b, const tn_operation *op, int rank, const tn_size *lengths,
                             const tn_size *kernel, bool ceil_mode)
{
    tn_geometry g = tn_read_kernel(b, op, rank, kernel);
    for (int i = 0; i < rank; i++) {
        if (g.auto_pad == TN_SAME_UPPER || g.auto_pad == TN_SAME_LOWER)
            fit_padding(b->sizes, &g, i, lengths[i], g.auto_pad);
        else
            count_windows(b, &g, i, lengths[i], ceil_mode && g.auto_pad == TN_PADS_AS_LISTED);
    }
    return g;
}

tn_value tn_checked_filter(tn_builder *b, const tn_operation *op, tn_value filter, int rank)
{
    filter = tn_checked_rank(b, filter, rank, rank, "the filter");
    if (tn_attribute_integers(b, op, "kernel_shape").given) {
        int64_t stated[TN_MAX_WINDOW_RANK];
        tn_read_spatial_list(b, op, "kernel_shape", rank - 2, 1, stated);
        for (int axis = 2; axis < rank; axis++)
            filter = tn_require_dim(b, filter, axis, tn_size_constant(b->sizes, stated[axis - 2]),
                                    "the filter's spatial sizes must be those of kernel_shape");
    }
    return filter;
}

void tn_read_kernel_shape(tn_builder *b, const tn_operation *op, int rank, tn_size *kernel)
{
    int64_t stated[TN_MAX_WINDOW_RANK];
    tn_required_attribute(b, op, "kernel_shape", TN_ATTRIBUTE_INTS);
    tn_read_spatial_list(b, op, "kernel_shape", rank, 1, stated);
    for (int i = 0; i < rank; i++)
        kernel[i] = tn_size_constant(b->sizes, stated[i]);
}

int64_t tn_group_count(tn_builder *b, const tn_operation *op, const char *name)
{
    return tn_checked_range(b, tn_attribute_int(b, op, name, 1), 1, INT32_MAX, name);
}

tn_value tn_add_filter_bias(tn_builder *b, tn_value y, tn_value bias)
{
    const char *demand = "the bias must be a vector with a value for each filter";
    return bias ? tn_binary(b, TN_ADD, y, tn_per_channel(b, bias, y, demand)) : y;
}

static void lower_conv(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_spatial_input(b, op, TN_ON_FLOATS),
             filter = tn_checked_filter(b, op, tn_input(b, op, 1), x->rank);
    int64_t groups = tn_group_count(b, op, "group");
    tn_geometry g = tn_read_geometry(b, op, x->rank - 2, x->dims + 2, filter->dims + 2, false);
    tn_value y = tn_convolve(b, x, filter, groups, g.strides, g.dilations, g.before, g.after);
    tn_set_output(op, 0, tn_add_filter_bias(b, y, tn_optional_input(op, 2)));
}

/* ---- Pools ---- */

static tn_geometry pool_geometry(tn_builder *b, const tn_operation *op, tn_value x)
{
    tn_size kernel[TN_MAX_WINDOW_RANK] = {0};
    tn_read_kernel_shape(b, op, x->rank - 2, kernel);
    return tn_read_geometry(b, op, x->rank - 2, x->dims + 2, kernel, tn_attribute_int(b, op, "ceil_mode", 0));
}

/* The windows over the last axes of `x`, with `fill` wherever they leave it. */
static tn_value windows_of(tn_builder *b, const tn_geometry *g, tn_value x, tn_value fill)
{
    tn_size before[TN_MAX_RANK], after[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        int i = axis - (x->rank - g->rank);
        before[axis] = i < 0 ? b->sizes->zero : g->before[i];
        after[axis] = i < 0 ? b->sizes->zero : tn_size_add(b->sizes, g->after[i], g->overhang[i]);
    }
    return tn_windows(b, tn_pad(b, x, before, after, fill), g->rank, g->out, g->kernel, g->strides,
                      g->dilations);
}

static tn_axes kernel_axes(const tn_geometry *g, tn_value windows)
{
    return tn_axes_between(windows->rank - g->rank, windows->rank);
}

static tn_value reduce_windows(tn_builder *b, const tn_geometry *g, tn_function function, tn_value windows)
{
    tn_axes axes = kernel_axes(g, windows);
    return tn_squeeze(b, tn_reduce(b, function, windows, axes), axes);
}

static tn_shape spatial_shape(tn_value x)
{
    tn_shape shape = {.rank = x->rank - 2};
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = x->dims[2 + i];
    return shape;
}

/* A tensor of `shape` that counts its own elements in row-major order. */
static tn_value numbered(tn_builder *b, const tn_shape *shape)
{
    return tn_reshape(b, tn_iota(b, tn_size_product(b->sizes, shape->dims, shape->rank)), shape);
}

/* Turns row-major offsets into `shape` into column-major ones. */
static tn_value to_column_major(tn_builder *b, tn_value offsets, const tn_shape *shape)
{
    tn_value turned = tn_integer(b, TN_I64, 0);
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        tn_value length = tn_size_scalar(b, shape->dims[axis]);
        tn_value coordinate = tn_binary(b, TN_REM, offsets, length);
        turned = tn_binary(b, TN_ADD, tn_binary(b, TN_MUL, turned, length), coordinate);
        offsets = tn_binary(b, TN_DIV, offsets, length);
    }
    return turned;
}

/* The offset in x of each window's first maximum, or -1 for a window that holds only padding. */
static tn_value offsets_of_maxima(tn_builder *b, const tn_geometry *g, tn_value x, tn_value windows,
                                  bool column_major)
{
    tn_shape plane = spatial_shape(x), planes = tn_shape_of(x);
    tn_value area = tn_size_scalar(b, tn_size_product(b->sizes, plane.dims, plane.rank));
    tn_value candidates = windows_of(b, g, numbered(b, &plane), area);
    tn_value found = tn_attains(b, windows, tn_reduce(b, TN_MAX, windows, kernel_axes(g, windows)));
    tn_value offsets = reduce_windows(b, g, TN_MIN, tn_select(b, found, candidates, area));
    tn_value inside = tn_binary(b, TN_LESS, offsets, area);
    if (column_major)
        offsets = to_column_major(b, offsets, &plane);

    for (int axis = 2; axis < x->rank; axis++)
        planes.dims[axis] = b->sizes->one;
    tn_value plane_starts = tn_binary(b, TN_MUL, numbered(b, &planes), area);
    return tn_keep_where(b, inside, tn_binary(b, TN_ADD, plane_starts, offsets), -1);
}

/* A window's gradient goes to its first maximum, the one that MaxPool's second output names. */
static tn_value first_maxima(tn_builder *b, tn_value windows, tn_axes axes)
{
    tn_value maxima = tn_reduce(b, TN_MAX, windows, axes);
    if (maxima->primitive != TN_REDUCE || maxima == windows)
        return maxima;
    tn_node sketch = *maxima;
    sketch.attributes.reduce.first_wins = true;
    return tn_remake(b, &sketch, maxima->inputs);
}

static void lower_max_pool(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_spatial_input(b, op, TN_ON_NUMBERS);
    tn_geometry g = pool_geometry(b, op, x);
    tn_value windows = windows_of(b, &g, x, tn_scalar_constant(b, x->dtype, tn_scalar_lowest(x->dtype)));
    tn_axes axes = kernel_axes(&g, windows);
    tn_set_output(op, 0, tn_squeeze(b, first_maxima(b, windows, axes), axes));
    bool column_major =
        tn_checked_range(b, tn_attribute_int(b, op, "storage_order", 0), 0, 1, "storage_order");
    if (tn_wants_output(op, 1))
        tn_set_output(op, 1, offsets_of_maxima(b, &g, x, windows, column_major));
}

/* How many elements each window averages. The overhang never counts. */
static tn_value window_counts(tn_builder *b, tn_geometry g, tn_value x, bool counts_padding)
{
    tn_sizes *sizes = b->sizes;
    tn_shape counted = spatial_shape(x);
    bool all_whole = true;
    for (int i = 0; i < g.rank; i++) {
        if (counts_padding) {
            counted.dims[i] =
                tn_size_add(sizes, tn_size_add(sizes, counted.dims[i], g.before[i]), g.after[i]);
            g.before[i] = g.after[i] = sizes->zero;
        }
        all_whole &= tn_size_is(sizes, g.before[i], 0) && tn_size_is(sizes, g.after[i], 0) &&
                     tn_size_is(sizes, g.overhang[i], 0);
    }
    if (all_whole)
        return tn_cast(b, tn_size_scalar(b, tn_size_product(sizes, g.kernel, g.rank)), x->dtype);
    tn_value ones = tn_broadcast_to(b, tn_real(b, x->dtype, 1), &counted);
    return reduce_windows(b, &g, TN_ADD, windows_of(b, &g, ones, tn_real(b, x->dtype, 0)));
}

static void lower_average_pool(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_spatial_input(b, op, TN_ON_FLOATS), x = tn_widen(b, input);
    tn_geometry g = pool_geometry(b, op, x);
    tn_value sums = reduce_windows(b, &g, TN_ADD, windows_of(b, &g, x, tn_real(b, x->dtype, 0)));
    tn_value counts = window_counts(b, g, x, tn_attribute_int(b, op, "count_include_pad", 0));
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_DIV, sums, counts), input->dtype));
}

static int64_t norm_order(tn_builder *b, const tn_operation *op)
{
    return tn_checked_range(b, tn_attribute_int(b, op, "p", 2), 1, INT32_MAX, "p");
}

static void lower_lp_pool(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_spatial_input(b, op, TN_ON_FLOATS), x = tn_widen(b, input);
    tn_geometry g = pool_geometry(b, op, x);
    tn_value windows = windows_of(b, &g, x, tn_real(b, x->dtype, 0));
    tn_axes axes = kernel_axes(&g, windows);
    tn_value y = tn_squeeze(b, tn_norm(b, windows, axes, norm_order(b, op)), axes);
    tn_set_output(op, 0, tn_cast(b, y, input->dtype));
}

enum { AVERAGE, MAXIMUM, NORM };

static void lower_global_pool(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 2, TN_MAX_RANK, "the input");
    tn_axes axes = tn_axes_between(2, x->rank);
    tn_value y = op->variant == AVERAGE   ? tn_mean(b, x, axes)
                 : op->variant == MAXIMUM ? first_maxima(b, x, axes)
                                          : tn_norm(b, tn_widen(b, x), axes, norm_order(b, op));
    tn_set_output(op, 0, tn_cast(b, y, x->dtype));
}

const tn_onnx_op tn_window_ops[] = {
    {"AveragePool", 1, {1, 1}, lower_average_pool},
    {"Conv", 1, {2, 3}, lower_conv},
    {"GlobalAveragePool", 1, {1, 1}, lower_global_pool, AVERAGE},
    {"GlobalLpPool", 2, {1, 1}, lower_global_pool, NORM},
    {"GlobalMaxPool", 1, {1, 1}, lower_global_pool, MAXIMUM},
    {"LpPool", 2, {1, 1}, lower_lp_pool},
    {"MaxPool", 1, {1, 1}, lower_max_pool},
    {0},
};
