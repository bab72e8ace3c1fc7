/* The innermost loops of every matrix product. Each runs on one thread, on operands that fit its caches. */
#ifndef TN_DEVICE_CPU_ISA_MULTIPLY_H
#define TN_DEVICE_CPU_ISA_MULTIPLY_H

#include "device/cpu/isa/matrix.h"
#include "device/cpu/isa/work.h"

#define tn_multiply_panel TN_FOR_ISA(tn_multiply_panel)
#define tn_multiply_strip TN_FOR_ISA(tn_multiply_strip)
#define tn_multiply_streamed_panel TN_FOR_ISA(tn_multiply_streamed_panel)
#define tn_dot_rows TN_FOR_ISA(tn_dot_rows)

/* Memory to pull into the second-level cache while computing, a little at each step, so that it arrives
 * without holding the arithmetic up. All zeros is a valid way to ask for nothing. */
typedef struct tn_lookahead {
    uintptr_t address;
    uintptr_t step;
} tn_lookahead;

/* Spreads `bytes` over the multiplication of `tiles` tiles of `depth`, as far as they can hide it. */
static inline tn_lookahead lookahead_over(const void *start, int64_t bytes, int64_t tiles, int64_t depth)
{
    return (tn_lookahead){(uintptr_t)start,
                          (uintptr_t)tn_min(tn_divide_up(bytes, tiles * depth), LINE_BYTES)};
}

/* c[rows, columns] = a[rows, depth] · b[depth, columns], or += with `accumulate`.
 *
 * There are 1 to PANEL_WIDTH columns. Rows of b and c are contiguous and are read and written as whole
 * vectors. `a` is float32 with any strides. */
typedef struct tn_panel_product {
    int64_t rows, columns, depth;
    tn_matrix a, b;
    float *c;
    int64_t c_stride;
    bool accumulate;
    tn_lookahead lookahead;

    /* If set, each tile first asks for what delivering it will touch. These give the place of c in the
     * result. */
    const tn_sink *fetched;
    int64_t first_fetched, fetched_pitch;

    /* If set, the sums go through this to that place, whose column is given, and not to c. They must be whole
     * vectors. */
    const tn_plain_finish *finish;
    int64_t finished_column;
} tn_panel_product;

/* For a float32 b that is in cache. Advances the lookahead. */
void tn_multiply_panel(tn_panel_product *product);

/* For at most TILE_ROWS rows and any number of columns, with b as float32 panels `panel_stride` floats apart.
 * In place of the lookahead it fetches a list of lines, as far as the arithmetic can hide them. */
void tn_multiply_strip(const tn_panel_product *product, int64_t panel_stride, const uintptr_t *lines,
                       int64_t line_count);

/* For at most TILE_ROWS rows and a whole packed panel of any type, which is read once, from memory. The rows
 * of `a` are contiguous. */
void tn_multiply_streamed_panel(const tn_panel_product *product);

/* out[row] = matrix[row, :depth] · x, for a matrix with contiguous rows. `x` is float32, filled up with zeros
 * to whole vectors, and `out` is written as whole vectors. */
void tn_dot_rows(float *out, const tn_matrix *matrix, int64_t rows, int64_t depth, const float *x);

#endif
