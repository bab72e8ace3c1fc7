/* The gradients of a convolution. Its input's is another convolution, and its filter's a matmul. */
#include "grad/tape.h"
#include "ir/transposed_convolution.h"

static tn_value input_gradient(tn_builder *b, tn_value node, tn_value filter, tn_value g)
{
    int64_t strides[TN_MAX_RANK], dilations[TN_MAX_RANK];
    for (int i = 0; i < node->rank - 2; i++) {
        strides[i] = node->attributes.convolution.strides[i];
        dilations[i] = node->attributes.convolution.dilations[i];
    }
    return tn_convolve_transposed(b, g, filter, node->attributes.convolution.groups, strides, dilations,
                                  node->sizes, node->inputs[0]->dims + 2);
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
    g = tn_regroup(b, g, 1, 1, (tn_size[]){groups, filters}, 2);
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
