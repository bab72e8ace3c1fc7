/* What the methods of convolution share. */
#ifndef TN_DEVICE_CPU_ISA_CONVOLUTION_H
#define TN_DEVICE_CPU_ISA_CONVOLUTION_H

#include "device/cpu/isa/matrix.h"
#include "device/cpu/isa/work.h"

#define tn_gather_patches TN_FOR_ISA(tn_gather_patches)
#define tn_depthwise_filter_bytes TN_FOR_ISA(tn_depthwise_filter_bytes)
#define tn_pack_depthwise_filter TN_FOR_ISA(tn_pack_depthwise_filter)
#define tn_convolve_depthwise TN_FOR_ISA(tn_convolve_depthwise)
#define tn_winograd_filter_bytes TN_FOR_ISA(tn_winograd_filter_bytes)
#define tn_pack_winograd_filter TN_FOR_ISA(tn_pack_winograd_filter)
#define tn_convolve_winograd TN_FOR_ISA(tn_convolve_winograd)

enum { DEPTH, HEIGHT, WIDTH };

static inline int64_t volume(const int64_t sizes[TN_MAX_SPATIAL_RANK])
{
    return tn_saturating_multiply(tn_saturating_multiply(sizes[DEPTH], sizes[HEIGHT]), sizes[WIDTH]);
}

/* A *patch* is what one output pixel reads of one group's channels, in the order of a filter's elements. */
static inline int64_t patch_length(const tn_convolution *c)
{
    return c->in_channels / c->groups * volume(c->kernel);
}

/* Copies a step of each of some pixels' patches, which are counted through all the images, with bytes of
 * `filler` for the padding. Each row of `out` needs room for a vector more. */
void tn_gather_patches(const tn_convolution *c, int64_t group, tn_span pixels, tn_span step, char *out,
                       int64_t out_row_bytes, uint8_t filler);

/* The methods that tn_convolve() hands over to. Their results are not empty. */
size_t tn_depthwise_filter_bytes(const tn_convolution *c);
void tn_pack_depthwise_filter(const tn_convolution *c, void *packed);
bool tn_convolve_depthwise(const tn_convolution *c, tn_team *team);

size_t tn_winograd_filter_bytes(const tn_convolution *c);
void tn_pack_winograd_filter(const tn_convolution *c, void *packed, tn_thread_pool *pool);
bool tn_convolve_winograd(const tn_convolution *c, tn_team *team);

#endif
