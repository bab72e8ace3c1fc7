/* Convolution as a matrix product for each group: patches[pixel, element] times filter[element, out channel].
 * The patches are never stored whole: those of one block and step are gathered while they fit the cache. */
#include "device/cpu/isa/convolution.h"

#include "device/cpu/isa/product.h"
#include "device/cpu/isa/routines.h"

/* One group's filter, as the right operand of a product. */
static tn_gemm filter_of(const tn_convolution *c, int64_t group)
{
    int64_t n = c->out_channels / c->groups, k = patch_length(c);
    const char *data = c->filter ? (const char *)c->filter + group * n * k * element_bytes(c->dtype) : NULL;
    return (tn_gemm){.n = n, .k = k, .b = {data, c->dtype, .row_stride = 1, .column_stride = k}};
}

static int64_t packed_group_bytes(const tn_convolution *c)
{
    tn_gemm gemm = filter_of(c, 0);
    return (int64_t)tn_packed_matrix_bytes(&gemm);
}

size_t tn_packed_filter_bytes(const tn_convolution *c)
{
    return tn_is_depthwise(c) ? tn_depthwise_filter_bytes(c)
           : c->winograd_tile ? tn_winograd_filter_bytes(c)
                              : (size_t)tn_saturating_multiply(c->groups, packed_group_bytes(c));
}

void tn_pack_filter(const tn_convolution *c, void *packed, tn_thread_pool *pool)
{
    if (tn_is_depthwise(c)) {
        tn_pack_depthwise_filter(c, packed);
    } else if (c->winograd_tile) {
        tn_pack_winograd_filter(c, packed, pool);
    } else {
        for (int64_t group = 0; group < c->groups; group++) {
            tn_gemm gemm = filter_of(c, group);
            tn_pack_matrix(&gemm, (char *)packed + group * packed_group_bytes(c), pool);
        }
    }
}

static tn_matrix gather_patches(const void *source, const tn_product_block *block, tn_span step, char *room)
{
    const tn_convolution *c = source;
    int64_t stride = gathered_stride(step.count);
    tn_gather_patches(c, block->item, block->rows, step, room, stride * element_bytes(c->dtype), 0);
    return (tn_matrix){room, c->dtype, stride, 1};
}

static void pack_filter_step(const void *source, const tn_product_block *block, tn_span step, float *panels,
                             int64_t panel_stride)
{
    tn_gemm gemm = filter_of(source, block->item);
    tn_matrix part = matrix_from(first_matrix(&gemm.b), step.first, block->columns.first);
    tn_pack_panels(panels, panel_stride, &part, step.count, block->columns.count);
}

bool tn_convolve(const tn_convolution *c, tn_team *team)
{
    if (c->batch == 0 || c->out_channels == 0 || volume(c->out) == 0)
        return true;
    if (tn_is_depthwise(c))
        return tn_convolve_depthwise(c, team);
    if (c->winograd_tile && c->packed_filter)
        return tn_convolve_winograd(c, team);
    tn_product product = {.items = c->groups,
                          .m = c->batch * volume(c->out),
                          .n = c->out_channels / c->groups,
                          .k = patch_length(c),
                          .source = c,
                          .locate_a = gather_patches,
                          .gathers_a = true,
                          .packed_b = c->packed_filter,
                          .packed_dtype = c->dtype,
                          .packed_item_bytes = packed_group_bytes(c),
                          .pack_b = pack_filter_step,
                          .items_are_side_by_side = true,
                          .result = c->result};
    return tn_run_product(&product, team);
}
