/* Decoding image files. Both functions raise in the arena. */
#ifndef TN_ONNX_OPS_PICTURES_H
#define TN_ONNX_OPS_PICTURES_H

#include "base/arena.h"

/* Red, green and blue bytes for each pixel, row by row. A file that cannot be decoded gives no pixels. */
typedef struct tn_picture {
    int64_t height, width;
    uint8_t *pixels;
} tn_picture;

/* PBM, PGM and PPM, as text or as bytes. */
tn_picture tn_decode_portable_map(tn_arena *arena, const uint8_t *bytes, size_t size);

/* BMP, JPEG, PNG, TIFF and WebP, by libgd, which is opened when it is first needed. */
tn_picture tn_decode_with_gd(tn_arena *arena, const uint8_t *bytes, size_t size);

#endif
