/* Convolution: the primitive, and its input as the windows that the filter meets. */
#include <inttypes.h>

#include "ir/builder.h"

static int32_t checked_step(tn_builder *b, int64_t step)
{
    if (step < 1 || step > INT32_MAX)
        tn_fail(b, TENON_INVALID_MODEL, "a stride or dilation of %" PRId64 " is out of range", step);
    return (int32_t)step;
}

/* `inputs` are those of either primitive. */
static tn_value convolve(tn_builder *b, tn_value *inputs, int input_count, int64_t groups,
                         const int64_t *strides, const int64_t *dilations, const tn_size *pad_before,
                         const tn_size *pad_after)
{
    tn_sizes *s = b->sizes;
    tn_value x = inputs[0], filter = inputs[1];
    int spatial = x->rank - 2;
    if (spatial < 1 || filter->rank != x->rank || groups < 1 || groups > INT32_MAX)
        tn_fail(b, TENON_INVALID_MODEL, "%s cannot be convolved with %s in %" PRId64 " groups",
                tn_describe(b, x), tn_describe(b, filter), groups);
    /* Decomposed, it needs the batch, groups, two axes of channels, the positions and the taps. */
    if (4 + 2 * spatial > TN_MAX_RANK)
        tn_fail(b, TENON_UNSUPPORTED, "a convolution may have at most %d spatial axes", TN_MAX_RANK / 2 - 2);
    inputs[0] = x = tn_require_dim(b, x, 1, tn_size_times(s, filter->dims[1], groups),
                                   "the input must have the filter's channels times the groups");
    tn_size per_group = tn_size_floor_divide(s, filter->dims[0], tn_size_constant(s, groups));
    tn_require_equal(b, tn_size_times(s, per_group, groups), filter->dims[0],
                     "the groups must divide the filters");

    tn_shape shape = {x->rank, {x->dims[0], filter->dims[0]}};
    tn_size padding[TN_MAX_RANK];
    bool of_bytes = input_count > 2;
    tn_node sketch = tn_sketch(of_bytes ? TN_BYTE_CONVOLUTION : TN_CONVOLUTION, of_bytes ? TN_I32 : x->dtype,
                               shape.rank, shape.dims, inputs, input_count);
    sketch.attributes.convolution.groups = groups;
    sketch.sizes = padding;
    sketch.size_count = 2 * spatial;
    for (int i = 0; i < spatial; i++) {
        sketch.attributes.convolution.strides[i] = checked_step(b, strides[i]);
        sketch.attributes.convolution.dilations[i] = checked_step(b, dilations[i]);
        padding[i] = pad_before[i];
        padding[spatial + i] = pad_after[i];
        tn_require_at_most(b, s->zero, tn_size_min(s, pad_before[i], pad_after[i]),
                           "padding must not be negative");
        tn_require_at_most(b, s->one, filter->dims[2 + i], "the filter must not be empty");
        tn_size padded = tn_size_add(s, x->dims[2 + i], tn_size_add(s, pad_before[i], pad_after[i]));
        tn_size reach =
            tn_size_plus(s, tn_size_times(s, filter->dims[2 + i], dilations[i]), 1 - dilations[i]);
        tn_require_at_most(b, reach, padded, "the filter must fit inside the padded input");
        tn_size slack = tn_size_subtract(s, padded, reach);
        shape.dims[2 + i] =
            tn_size_plus(s, tn_size_floor_divide(s, slack, tn_size_constant(s, strides[i])), 1);
    }
    return tn_size_is(s, x->dims[1], 0) ? tn_zeros(b, sketch.dtype, &shape) : tn_add_node(b, &sketch);
}

tn_value tn_convolve(tn_builder *b, tn_value x, tn_value filter, int64_t groups, const int64_t *strides,
                     const int64_t *dilations, const tn_size *pad_before, const tn_size *pad_after)
{
    if (x->dtype != filter->dtype || !tn_is_float(x->dtype))
        tn_fail(b, TENON_INVALID_MODEL,
                "its operands must have one type, of floats, but are %s and %s; add a Cast",
                tn_describe(b, x), tn_describe(b, filter));
    return convolve(b, (tn_value[]){x, filter}, 2, groups, strides, dilations, pad_before, pad_after);
}

tn_value tn_convolve_bytes(tn_builder *b, tn_bytes x, tn_bytes filter, int64_t groups, const int64_t *strides,
                           const int64_t *dilations, const tn_size *pad_before, const tn_size *pad_after)
{
    tn_value inputs[4] = {x.values, filter.values, tn_spread_zero_point(b, x, ~(tn_axes)0)};
    inputs[3] = tn_spread_zero_point(b, filter, ~TN_AXIS(0));
    return convolve(b, inputs, 4, groups, strides, dilations, pad_before, pad_after);
}

tn_value tn_convolution_windows(tn_builder *b, tn_value node, tn_value x)
{
    tn_value filter = node->inputs[1];
    tn_size groups = tn_size_constant(b->sizes, node->attributes.convolution.groups);
    int spatial = x->rank - 2;
    tn_size before[TN_MAX_RANK] = {b->sizes->zero, b->sizes->zero},
            after[TN_MAX_RANK] = {b->sizes->zero, b->sizes->zero};
    int64_t strides[TN_MAX_RANK], dilations[TN_MAX_RANK];
    for (int i = 0; i < spatial; i++) {
        before[2 + i] = node->sizes[i];
        after[2 + i] = node->sizes[spatial + i];
        strides[i] = node->attributes.convolution.strides[i];
        dilations[i] = node->attributes.convolution.dilations[i];
    }
    x = tn_pad(b, x, before, after, tn_real(b, x->dtype, 0));
    tn_shape grouped = {3, {x->dims[0], groups, filter->dims[1]}};
    for (int i = 0; i < spatial; i++)
        tn_append_dim(b, &grouped, x->dims[2 + i]);
    return tn_windows(b, tn_reshape_unchecked(b, x, &grouped), spatial, node->dims + 2, filter->dims + 2,
                      strides, dilations);
}

tn_value tn_convolution_columns(tn_builder *b, tn_value node, tn_value x)
{
    int spatial = node->rank - 2;
    int order[TN_MAX_RANK] = {0, 1, 2}; /* the kernel's axes before the output's */
    for (int i = 0; i < 2 * spatial; i++)
        order[3 + i] = 3 + (i + spatial) % (2 * spatial);
    tn_value windows = tn_permute(b, tn_convolution_windows(b, node, x), order);
    tn_size depth = tn_size_product(b->sizes, windows->dims + 2, spatial + 1);
    tn_size positions = tn_size_product(b->sizes, node->dims + 2, spatial);
    return tn_reshape_unchecked(b, windows,
                                &(tn_shape){4, {node->dims[0], windows->dims[1], depth, positions}});
}
