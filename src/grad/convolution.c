/* The gradients of a convolution. Its input's is another convolution, and its filter's a matmul. */
#include "grad/tape.h"

/* ---- The input's gradient ----
 *
 * With a stride s, the input's position m·s + r meets only the taps t·s + r of the filter. So each of the s
 * *phases* r is a convolution of stride 1 with its own taps, reversed. They run as one, with more channels,
 * and are interleaved afterwards. */

typedef struct phased_axis {
    int64_t stride, dilation; /* one of them is 1 */
    tn_size phases;           /* that have any tap */
    tn_size taps;             /* of each */
} phased_axis;

static tn_value pad_end(tn_builder *b, tn_value x, int axis, tn_size length)
{
    return tn_piece_in_place(b, (tn_piece){x, axis, b->sizes->zero}, length);
}

/* Reshapes `count` axes from `axis` on into the given ones. */
static tn_value regroup(tn_builder *b, tn_value x, int axis, int count, const tn_size *dims, int dim_count)
{
    tn_shape shape = {0};
    for (int i = 0; i < x->rank - count + dim_count; i++)
        tn_append_dim(b, &shape,
                      i < axis               ? x->dims[i]
                      : i < axis + dim_count ? dims[i - axis]
                                             : x->dims[i - dim_count + count]);
    return tn_reshape_unchecked(b, x, &shape);
}

/* Makes [..., outer, inner, ...] one axis, with zeros to bring `inner` to `step`. */
static tn_value interleave(tn_builder *b, tn_value x, int axis, int64_t step)
{
    tn_size length = tn_size_times(b->sizes, x->dims[axis], step);
    return regroup(b, pad_end(b, x, axis + 1, tn_size_constant(b->sizes, step)), axis, 2, &length, 1);
}

/* Splits an axis of the filter into [taps, phases], with the taps reversed. */
static tn_value split_phases(tn_builder *b, tn_value filter, int axis, phased_axis *own)
{
    tn_sizes *s = b->sizes;
    if (own->stride > 1 && own->dilation > 1) {
        filter = interleave(b, tn_unsqueeze(b, filter, TN_AXIS(axis + 1)), axis, own->dilation);
        own->dilation = 1;
    }
    tn_size stride = tn_size_constant(s, own->stride);
    own->phases = tn_size_min(s, filter->dims[axis], stride);
    own->taps = tn_size_divide_up(s, filter->dims[axis], stride);
    filter = pad_end(b, filter, axis, tn_size_multiply(s, own->taps, own->phases));
    filter = regroup(b, filter, axis, 1, (tn_size[]){own->taps, own->phases}, 2);
    return tn_slice(b, filter, axis, tn_size_plus(s, own->taps, -1), -1, own->taps);
}

/* [out, in / groups, kernel...] as [in · phases..., out / groups, taps...]. */
static tn_value reversed_filter(tn_builder *b, tn_value node, tn_value filter, phased_axis *axes)
{
    tn_sizes *s = b->sizes;
    int spatial = node->rank - 2, order[TN_MAX_RANK] = {0, 2};
    tn_size groups = tn_size_constant(s, node->attributes.convolution.groups);
    filter =
        regroup(b, filter, 0, 1, (tn_size[]){groups, tn_size_floor_divide(s, filter->dims[0], groups)}, 2);
    order[2 + spatial] = 1;
    for (int i = 0; i < spatial; i++) {
        axes[i] =
            (phased_axis){node->attributes.convolution.strides[i], node->attributes.convolution.dilations[i]};
        filter = split_phases(b, filter, 3 + 2 * i, &axes[i]);
        order[2 + i] = 4 + 2 * i;
        order[3 + spatial + i] = 3 + 2 * i;
    }
    filter = tn_permute(b, filter, order);
    tn_size channels = tn_size_product(s, filter->dims, 2 + spatial);
    return regroup(b, filter, 0, 2 + spatial, &channels, 1);
}

static tn_value input_gradient(tn_builder *b, tn_value node, tn_value filter, tn_value g)
{
    tn_sizes *s = b->sizes;
    const tn_size *in = node->inputs[0]->dims;
    int spatial = node->rank - 2, order[TN_MAX_RANK] = {0, 1};
    phased_axis axes[TN_MAX_RANK / 2];
    filter = reversed_filter(b, node, filter, axes);

    tn_size before[TN_MAX_RANK], after[TN_MAX_RANK], starts[TN_MAX_RANK], channels[TN_MAX_RANK] = {in[1]};
    int64_t strides[TN_MAX_RANK], dilations[TN_MAX_RANK];
    for (int i = 0; i < spatial; i++) {
        /* The padded input is wanted from its padding on, which is from `first` to `end` in each phase. */
        tn_size stride = tn_size_constant(s, axes[i].stride), padding = node->sizes[i];
        tn_size reach = tn_size_times(s, tn_size_plus(s, axes[i].taps, -1), axes[i].dilation);
        tn_size first = tn_size_min(s, tn_size_floor_divide(s, padding, stride), reach);
        tn_size end = tn_size_divide_up(s, tn_size_add(s, padding, in[2 + i]), stride);
        before[i] = tn_size_subtract(s, reach, first);
        after[i] = tn_size_max(s, tn_size_subtract(s, end, g->dims[2 + i]), s->zero);
        starts[i] = tn_size_subtract(s, padding, tn_size_multiply(s, first, stride));
        strides[i] = 1;
        dilations[i] = axes[i].dilation;
        channels[1 + i] = axes[i].phases;
        order[2 + 2 * i] = 2 + spatial + i;
        order[3 + 2 * i] = 2 + i;
    }
    g = tn_convolve(b, g, filter, node->attributes.convolution.groups, strides, dilations, before, after);
    g = tn_permute(b, regroup(b, g, 1, 1, channels, 1 + spatial), order);
    for (int i = 0; i < spatial; i++)
        g = tn_slice(b, interleave(b, g, 2 + i, axes[i].stride), 2 + i, starts[i], 1, in[2 + i]);
    return g;
}

/* ---- The filter's gradient: each window times its output's gradient, summed over samples and positions ----
 */

/* Gives [groups, out / groups, in / groups · kernel...], or the same elements in another shape. */
static tn_value filter_gradient(tn_tape *t, tn_value node, tn_value x, tn_value g)
{
    tn_builder *b = t->b;
    tn_sizes *s = b->sizes;
    int spatial = node->rank - 2;
    tn_value filter = node->inputs[1], windows = tn_convolution_windows(b, node, x);
    tn_size groups = windows->dims[1], filters = tn_size_floor_divide(s, filter->dims[0], groups);
    g = regroup(b, g, 1, 1, (tn_size[]){groups, filters}, 2);
    if (tn_size_is(s, filter->dims[1], 1) && groups != s->one) {
        /* Depthwise: too few terms for a matmul to pay, so one loop kernel reads the windows in place. */
        tn_axes positions = (TN_AXIS(spatial) - 1) << 3;
        g = tn_widen(b, tn_unsqueeze(b, g, positions << spatial));
        return tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, g, tn_widen(b, windows)), positions | TN_AXIS(0));
    }
    int by_filter[TN_MAX_RANK] = {1, 2, 0}, by_tap[TN_MAX_RANK] = {1, 2};
    for (int i = 0; i < spatial; i++) {
        by_filter[3 + i] = by_tap[3 + spatial + i] = 3 + i;
        by_tap[2 + i] = 3 + spatial + i;
    }
    tn_size terms = tn_size_multiply(s, g->dims[0], tn_size_product(s, node->dims + 2, spatial));
    tn_size depth = tn_size_product(s, filter->dims + 1, 1 + spatial);
    g = tn_reshape_unchecked(b, tn_permute(b, g, by_filter), &(tn_shape){3, {groups, filters, terms}});
    windows = tn_reshape_unchecked(b, tn_permute(b, windows, by_tap), &(tn_shape){3, {groups, depth, terms}});
    return tn_product_for(t, filter, g, tn_swap_axes(b, windows, 1, 2));
}

void tn_convolution_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_value x = node->inputs[0], filter = node->inputs[1];
    tn_shape shape = tn_shape_of(filter);
    if (t->active[x->id])
        tn_add_gradient(t, x, input_gradient(t->b, node, tn_saved(t, filter), gradient));
    if (t->active[filter->id])
        tn_add_gradient(
            t, filter,
            tn_reshape_unchecked(t->b, filter_gradient(t, node, tn_saved(t, x), gradient), &shape));
}
