/* Operators that undo a sliding window: ConvTranspose, Col2Im and MaxUnpool. */
#include "ir/transposed_convolution.h"
#include "onnx/ops/positions.h"
#include "onnx/ops/windows.h"

/* ---- Adding up windows that overlap ---- */

/* Euclid's algorithm, which also finds the `multiple` of `dilation` that leaves the divisor as its remainder
 * by `stride`. */
static int64_t common_divisor(int64_t dilation, int64_t stride, int64_t *out_multiple)
{
    int64_t remainders[2] = {dilation, stride}, multiples[2] = {1, 0};
    int turn = 0;
    for (; remainders[!turn]; turn = !turn) {
        multiples[turn] -= remainders[turn] / remainders[!turn] * multiples[!turn];
        remainders[turn] %= remainders[!turn];
    }
    *out_multiple = multiples[turn] < 0 ? multiples[turn] + stride : multiples[turn];
    return remainders[turn];
}

/* Makes [..., taps, windows, ...] at `axis` one axis of `length`, as spatial axis `i` of `g` lays them out.
 * Each place p gathers what falls on it. Those are the taps t for which stride divides p - t·dilation, and
 * they lie a period apart. */
static tn_value overlap_and_add(tn_builder *b, tn_value x, int axis, const tn_geometry *g, int i,
                                tn_size length)
{
    tn_sizes *s = b->sizes;
    int64_t multiple, divisor = common_divisor(g->dilations[i], g->strides[i], &multiple);
    tn_size stride = tn_size_constant(s, g->strides[i]),
            period = tn_size_constant(s, g->strides[i] / divisor);
    tn_shape shape = tn_shape_of(x);
    shape.dims[axis] = tn_size_divide_up(s, x->dims[axis], period);
    shape.dims[axis + 1] = length;
    int later_axes = x->rank - axis - 2, follows[TN_MAX_RANK];

    /* By way of floats, the tables are stored. A kernel would divide integers again for every element. */
    tn_value place = tn_cast(b, tn_count_up(b, length, TN_F64, later_axes), TN_I64);
    place = tn_binary_size(b, TN_ADD, place, g->before[i]);
    tn_value tap = tn_binary_scalar(b, TN_DIV, tn_binary_size(b, TN_REM, place, stride), (double)divisor);
    tap = tn_binary_size(b, TN_REM, tn_binary_scalar(b, TN_MUL, tap, (double)multiple), period);
    tn_value turns = tn_count_up(b, shape.dims[axis], TN_I64, later_axes + 1);
    tap = tn_binary(b, TN_ADD, tap, tn_binary_size(b, TN_MUL, turns, period));
    tn_value start = tn_binary(b, TN_SUB, place, tn_binary_scalar(b, TN_MUL, tap, (double)g->dilations[i]));
    tn_value indices[2] = {tn_nearest_inside(b, tap, x->dims[axis])};
    indices[1] = tn_nearest_inside(b, tn_binary_size(b, TN_DIV, start, stride), x->dims[axis + 1]);

    tn_value exists = tn_binary(b, TN_EQUAL, tn_binary_size(b, TN_MUL, indices[1], stride), start);
    exists = tn_binary(b, TN_AND, exists, tn_binary(b, TN_EQUAL, indices[0], tap));
    for (int k = 0; k < x->rank; k++)
        follows[k] = k == axis || k == axis + 1 ? TN_INDEXED : k;
    tn_value terms = tn_keep_where(b, exists, tn_gather(b, x, follows, indices, &shape, false), 0);
    return tn_squeeze(b, tn_reduce(b, TN_ADD, terms, TN_AXIS(axis)), TN_AXIS(axis));
}

/* The elements of [batch, channels, kernel..., out...], in any shape, give [batch, channels, lengths...]. */
static tn_value fold_columns(tn_builder *b, tn_value columns, tn_size channels, const tn_geometry *g,
                             const tn_size *lengths)
{
    tn_shape shape = {2 + 2 * g->rank, {columns->dims[0], channels}};
    int order[TN_MAX_RANK] = {0, 1};
    for (int i = 0; i < g->rank; i++) {
        shape.dims[order[2 + 2 * i] = 2 + i] = g->kernel[i];
        shape.dims[order[3 + 2 * i] = 2 + g->rank + i] = g->out[i];
    }
    tn_value image = tn_permute(b, tn_reshape(b, columns, &shape), order);
    for (int i = 0; i < g->rank; i++)
        image = overlap_and_add(b, image, 2 + i, g, i, lengths[i]);
    return image;
}

static void lower_col2im(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_NUMBERS), 3, 3, "the input");
    tn_input(b, op, 1);
    tn_input(b, op, 2);
    tn_size_operand image = tn_read_sizes(b, op, "image_shape", 1, 0),
                    block = tn_read_sizes(b, op, "block_shape", 2, 0);
    int rank = (int)tn_checked_range(b, image.count, 1, TN_MAX_WINDOW_RANK, "the length of image_shape");
    tn_check_count(b, block.count, rank, "block_shape");
    tn_size lengths[TN_MAX_WINDOW_RANK], kernel[TN_MAX_WINDOW_RANK];
    for (int i = 0; i < rank; i++) {
        lengths[i] = tn_checked_length(b, image.items[i], "image_shape must not be negative");
        kernel[i] = tn_checked_length(b, block.items[i], "block_shape must not be negative");
    }
    tn_geometry g = tn_read_geometry(b, op, rank, lengths, kernel, false);
    tn_size channels = tn_exact_share(b, x->dims[1], tn_size_product(b->sizes, kernel, rank),
                                      "the input's second size must be a multiple of a block's elements");
    tn_require_equal(b, x->dims[2], tn_size_product(b->sizes, g.out, rank),
                     "the input's last size must be the number of blocks in the image");
    tn_set_output(op, 0, tn_cast(b, fold_columns(b, tn_widen(b, x), channels, &g, lengths), x->dtype));
}

/* ---- ConvTranspose ---- */

/* How far `g->out[i]` windows reach, less the padding. */
static tn_size covered_length(tn_sizes *s, const tn_geometry *g, int i)
{
    tn_size reach = tn_reach_of_windows(s, g, i);
    return tn_size_subtract(s, reach, tn_size_add(s, g->before[i], g->after[i]));
}

/* Finds the output's spatial sizes, and the padding before them if attributes leave that to be worked out. */
static void fit_output(tn_builder *b, const tn_operation *op, tn_geometry *g, tn_size *lengths)
{
    tn_sizes *s = b->sizes;
    int64_t extra[TN_MAX_WINDOW_RANK];
    tn_read_spatial_list(b, op, "output_padding", g->rank, 0, extra);
    tn_integer_operand stated = tn_attribute_integers(b, op, "output_shape");
    if (stated.given && stated.count == g->rank + 2) /* older exporters list the batch and channels too */
        stated = (tn_integer_operand){true, g->rank, stated.items + 2};
    if (stated.given)
        tn_check_count(b, stated.count, g->rank, "output_shape");
    bool is_fitted = stated.given || g->auto_pad == TN_SAME_UPPER || g->auto_pad == TN_SAME_LOWER;
    for (int i = 0; i < g->rank; i++) {
        if (is_fitted)
            g->before[i] = g->after[i] = s->zero;
        tn_size natural = tn_size_plus(s, covered_length(s, g, i), extra[i]);
        lengths[i] = stated.given ? tn_size_constant(s, tn_checked_range(b, stated.items[i], 1,
                                                                         TN_MAX_ELEMENTS, "output_shape"))
                     : is_fitted  ? tn_size_times(s, g->out[i], g->strides[i])
                                  : natural;
        const char *demand = "the input's and the output's spatial sizes must be at least 1";
        tn_require_at_most(b, s->one, g->out[i], demand);
        tn_require_at_most(b, s->one, lengths[i], demand);
        lengths[i] = tn_checked_length(b, lengths[i], demand);
        if (is_fitted) {
            tn_size total = tn_size_max(s, tn_size_subtract(s, natural, lengths[i]), s->zero);
            g->before[i] = tn_size_floor_divide(s, tn_size_plus(s, total, g->auto_pad != TN_SAME_UPPER),
                                                tn_size_constant(s, 2));
        }
    }
}

/* [batch, groups, out / groups · kernel..., in...]: what each input position adds to its window. */
static tn_value window_terms(tn_builder *b, tn_value x, tn_value filter, tn_size groups, tn_size members)
{
    tn_size positions = tn_size_product(b->sizes, x->dims + 2, x->rank - 2);
    tn_size taps = tn_size_product(b->sizes, filter->dims + 1, x->rank - 1);
    filter = tn_swap_axes(b, tn_reshape(b, filter, &(tn_shape){3, {groups, members, taps}}), 1, 2);
    return tn_matmul_wide(b, filter,
                          tn_reshape(b, x, &(tn_shape){4, {x->dims[0], groups, members, positions}}));
}

static void lower_conv_transpose(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value x = tn_spatial_input(b, op, TN_ON_FLOATS),
             filter = tn_checked_filter(b, op, tn_input(b, op, 1), x->rank), y;
    int64_t groups = tn_group_count(b, op, "group");
    x = tn_require_dim(b, x, 1, filter->dims[0], "the input's channels must be the filter's first size");
    tn_size members =
        tn_exact_share(b, x->dims[1], tn_size_constant(s, groups), "the groups must divide the channels");
    tn_geometry g = tn_read_kernel(b, op, x->rank - 2, filter->dims + 2);
    bool has_sparse_phases = false;
    for (int i = 0; i < g.rank; i++) {
        g.out[i] = x->dims[2 + i];
        has_sparse_phases |= g.strides[i] > 1 && g.dilations[i] > 1;
    }
    tn_size lengths[TN_MAX_WINDOW_RANK];
    fit_output(b, op, &g, lengths);
    if (has_sparse_phases) {
        tn_value terms = window_terms(b, x, filter, tn_size_constant(s, groups), members);
        y = tn_cast(b, fold_columns(b, terms, tn_size_times(s, filter->dims[1], groups), &g, lengths),
                    x->dtype);
    } else {
        y = tn_convolve_transposed(b, x, filter, groups, g.strides, g.dilations, g.before, lengths);
    }
    tn_set_output(op, 0, tn_add_filter_bias(b, y, tn_optional_input(op, 2)));
}

/* ---- MaxUnpool ---- */

static tn_shape unpooled_shape(tn_builder *b, const tn_operation *op, tn_value x)
{
    tn_size kernel[TN_MAX_WINDOW_RANK] = {0};
    tn_read_kernel_shape(b, op, x->rank - 2, kernel);
    tn_geometry g = tn_read_kernel(b, op, x->rank - 2, kernel);
    tn_size_operand given = tn_read_sizes(b, op, "output_shape", 2, 0);
    if (given.given)
        tn_check_count(b, given.count, x->rank, "output_shape");

    tn_shape shape = tn_shape_of(x);
    for (int axis = 0; given.given && axis < 2; axis++)
        tn_require_equal(b, given.items[axis], x->dims[axis],
                         "output_shape must keep the batch and the channels");
    for (int i = 0; i < g.rank; i++) {
        g.out[i] = x->dims[2 + i];
        shape.dims[2 + i] =
            tn_checked_length(b, given.given ? given.items[2 + i] : covered_length(b->sizes, &g, i),
                              "the output's sizes must not be negative");
    }
    return shape;
}

/* The indices count the elements of the whole output, as those of the MaxPool that is undone do. */
static void lower_max_unpool(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_spatial_input(b, op, TN_ON_NUMBERS);
    tn_value indices = tn_checked_shape(b, tn_typed_input(b, op, 1, TN_ON_INTEGERS), tn_shape_of(x),
                                        "the indices must have the input's shape");
    tn_shape shape = unpooled_shape(b, op, x);
    tn_value zeros =
        tn_zeros(b, x->dtype, &(tn_shape){1, {tn_size_product(b->sizes, shape.dims, shape.rank)}});
    tn_value y = tn_scatter(b, TN_SELECT, zeros, (int[]){TN_INDEXED}, &indices, x, false);
    tn_set_output(op, 0, tn_reshape(b, y, &shape));
}

const tn_onnx_op tn_unwindow_ops[] = {
    {"Col2Im", 18, {3, 3}, lower_col2im},
    {"ConvTranspose", 1, {2, 3}, lower_conv_transpose},
    {"MaxUnpool", 9, {2, 3}, lower_max_unpool},
    {0},
};
