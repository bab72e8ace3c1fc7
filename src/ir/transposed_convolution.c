/* With a stride s, the result's position m·s + r meets only the taps t·s + r of the filter. So each of the s
 * *phases* r is a convolution of stride 1 with its own taps, reversed. They run as one, with more channels,
 * and are interleaved afterwards. */
#include "ir/transposed_convolution.h"

typedef struct phased_axis {
    int64_t stride, dilation; /* one of them is 1 */
    tn_size phases;           /* that have any tap */
    tn_size taps;             /* of each */
} phased_axis;

static tn_value pad_end(tn_builder *b, tn_value x, int axis, tn_size length)
{
    tn_shape gap = tn_shape_of(x);
    gap.dims[axis] = tn_size_subtract(b->sizes, length, x->dims[axis]);
    return tn_concat(b, (tn_value[]){x, tn_zeros(b, x->dtype, &gap)}, 2, axis);
}

tn_value tn_regroup(tn_builder *b, tn_value x, int axis, int count, const tn_size *dims, int dim_count)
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
    return tn_regroup(b, pad_end(b, x, axis + 1, tn_size_constant(b->sizes, step)), axis, 2, &length, 1);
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
    filter = tn_regroup(b, filter, axis, 1, (tn_size[]){own->taps, own->phases}, 2);
    return tn_slice(b, filter, axis, tn_size_plus(s, own->taps, -1), -1, own->taps);
}

/* [in, out / groups, kernel...] as [out · phases..., in / groups, taps...]. */
static tn_value reversed_filter(tn_builder *b, tn_value filter, int64_t group_count, phased_axis *axes)
{
    tn_sizes *s = b->sizes;
    int spatial = filter->rank - 2, order[TN_MAX_RANK] = {0, 2};
    tn_size groups = tn_size_constant(s, group_count);
    filter =
        tn_regroup(b, filter, 0, 1, (tn_size[]){groups, tn_size_floor_divide(s, filter->dims[0], groups)}, 2);
    order[2 + spatial] = 1;
    for (int i = 0; i < spatial; i++) {
        filter = split_phases(b, filter, 3 + 2 * i, &axes[i]);
        order[2 + i] = 4 + 2 * i;
        order[3 + spatial + i] = 3 + 2 * i;
    }
    filter = tn_permute(b, filter, order);
    tn_size channels = tn_size_product(s, filter->dims, 2 + spatial);
    return tn_regroup(b, filter, 0, 2 + spatial, &channels, 1);
}

tn_value tn_convolve_transposed(tn_builder *b, tn_value x, tn_value filter, int64_t groups,
                                const int64_t *strides, const int64_t *dilations, const tn_size *skipped,
                                const tn_size *lengths)
{
    tn_sizes *s = b->sizes;
    int spatial = x->rank - 2, order[TN_MAX_RANK] = {0, 1};
    tn_size channels[TN_MAX_RANK] = {tn_size_times(s, filter->dims[1], groups)};
    phased_axis axes[TN_MAX_RANK / 2] = {0};
    for (int i = 0; i < spatial; i++)
        axes[i] = (phased_axis){strides[i], dilations[i]};
    filter = reversed_filter(b, filter, groups, axes);

    tn_size before[TN_MAX_RANK], after[TN_MAX_RANK], starts[TN_MAX_RANK];
    int64_t unit_strides[TN_MAX_RANK], tap_dilations[TN_MAX_RANK];
    for (int i = 0; i < spatial; i++) {
        /* What is wanted lies from `first` to `end` in each phase. */
        tn_size stride = tn_size_constant(s, axes[i].stride);
        tn_size reach = tn_size_times(s, tn_size_plus(s, axes[i].taps, -1), axes[i].dilation);
        tn_size first = tn_size_min(s, tn_size_floor_divide(s, skipped[i], stride), reach);
        tn_size end = tn_size_divide_up(s, tn_size_add(s, skipped[i], lengths[i]), stride);
        before[i] = tn_size_subtract(s, reach, first);
        after[i] = tn_size_max(s, tn_size_subtract(s, end, x->dims[2 + i]), s->zero);
        starts[i] = tn_size_subtract(s, skipped[i], tn_size_multiply(s, first, stride));
        unit_strides[i] = 1;
        tap_dilations[i] = axes[i].dilation;
        channels[1 + i] = axes[i].phases;
        order[2 + 2 * i] = 2 + spatial + i;
        order[3 + 2 * i] = 2 + i;
    }
    tn_value y = tn_convolve(b, x, filter, groups, unit_strides, tap_dilations, before, after);
    y = tn_permute(b, tn_regroup(b, y, 1, 1, channels, 1 + spatial), order);
    for (int i = 0; i < spatial; i++)
        y = tn_slice(b, interleave(b, y, 2 + i, axes[i].stride), 2 + i, starts[i], 1, lengths[i]);
    return y;
}
