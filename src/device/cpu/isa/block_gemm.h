/* Reading the packed operands of a tn_block_gemm, a vector of columns at a time. */
#ifndef TN_DEVICE_CPU_ISA_BLOCK_GEMM_H
#define TN_DEVICE_CPU_ISA_BLOCK_GEMM_H

#include "device/cpu/isa/matrix.h"
#include "device/cpu/isa/work.h"

#define WORD_BITS 32

/* Weights that come from memory are asked for this far ahead. */
#define CODES_AHEAD_BYTES 2048
#define SCALES_AHEAD_BYTES 512

/* With few rows, a task's sums are delivered this many columns at a time. */
#define STREAMED_COLUMNS (16 * PANEL_WIDTH)

/* Where some columns' elements are, of one of the packed matrices. */
static inline const char *packed_columns(const tn_packed_matrix *matrix, int64_t rows, int64_t column)
{
    int64_t first = column / PANEL_WIDTH * rows * PANEL_WIDTH + column % PANEL_WIDTH;
    return matrix->data ? (const char *)matrix->data + first * element_bytes(matrix->dtype) : NULL;
}

typedef struct block_columns {
    const char *words, *scales, *zeros;
    tn_dtype scale_dtype, zero_dtype;
    float middle;
} block_columns;

static inline block_columns block_columns_at(const tn_block_gemm *gemm, int64_t column)
{
    int64_t words = gemm->blocks * gemm->block_size * gemm->bits / WORD_BITS;
    return (block_columns){packed_columns(&gemm->words, words, column),
                           packed_columns(&gemm->scales, gemm->blocks, column),
                           packed_columns(&gemm->zero_points, gemm->blocks, column),
                           gemm->scales.dtype,
                           gemm->zero_points.dtype,
                           (float)(1 << (gemm->bits - 1))};
}

/* These take vector `v` of the columns, which must lie in one panel. */
TEMPLATE vector_bits load_words(const block_columns *c, int64_t word, int v)
{
    return (vector_bits)vector_load(c->words + (word * PANEL_WIDTH + v * LANES) * FLOAT_BYTES);
}

TEMPLATE vector load_scales(const block_columns *c, int64_t block, int v)
{
    return vector_load_as(c->scale_dtype,
                          c->scales + (block * PANEL_WIDTH + v * LANES) * element_bytes(c->scale_dtype));
}

TEMPLATE vector load_zero_points(const block_columns *c, int64_t block, int v)
{
    return c->zeros ? vector_load_as(c->zero_dtype, c->zeros + (block * PANEL_WIDTH + v * LANES) *
                                                                   element_bytes(c->zero_dtype))
                    : vector_of(c->middle);
}

TEMPLATE void fetch_words_ahead(const block_columns *c, int64_t word)
{
    UNROLLED_FOR (int line = 0; line < PANEL_WIDTH * FLOAT_BYTES; line += LINE_BYTES)
        prefetch_to_l1((uintptr_t)c->words +
                       (uintptr_t)(word * PANEL_WIDTH * FLOAT_BYTES + CODES_AHEAD_BYTES + line));
}

TEMPLATE void fetch_scales_ahead(const block_columns *c, int64_t block)
{
    UNROLLED_FOR (int line = 0; line < PANEL_WIDTH * FLOAT_BYTES; line += LINE_BYTES)
        prefetch_to_l1(
            (uintptr_t)c->scales +
            (uintptr_t)(block * PANEL_WIDTH * element_bytes(c->scale_dtype) + SCALES_AHEAD_BYTES + line));
}

#endif
