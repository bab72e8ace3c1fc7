/* Copies strided matrices a vector at a time, along whichever axis is contiguous. */
#include "device/cpu/isa/matrix.h"

/* Rows that are copied across all panels before the next ones, so that the source is read as a few long
 * streams. */
#define ROWS_PER_SWEEP 8

TEMPLATE void copy_by_rows(tn_dtype dtype, float *out, int64_t out_stride, tn_matrix from, int64_t rows,
                           int64_t columns)
{
    from.dtype = dtype;
    for (int64_t row = 0; row < rows; row++, out += out_stride) {
        int64_t column = 0;
        if (from.column_stride == 1)
            _Pragma("GCC unroll 4") for (; column + LANES <= columns; column += LANES)
            {
                const char *at = matrix_from(from, row, 0).data + column * element_bytes(dtype);
                /* Or the loop becomes a call to memcpy(), which is slow for rows this short. */
                FORGET_ORIGIN(at);
                vector_store(out + column, vector_load_as(dtype, at));
            }
        for (; column < columns; column += LANES)
            vector_store(out + column,
                         vector_load_every(dtype, matrix_from(from, row, column).data, from.column_stride,
                                           tn_min(columns - column, LANES)));
    }
}

/* At most LANES rows and columns, of a matrix whose columns are contiguous. */
TEMPLATE void transpose_square(tn_dtype dtype, float *out, int64_t out_stride, tn_matrix from, int64_t rows,
                               int64_t columns)
{
    vector square[LANES];
    load_transposed(dtype, square, from, rows, columns);
    vector_store_rows(out, out_stride, square, rows);
}

TEMPLATE void copy_by_columns(tn_dtype dtype, float *out, int64_t out_stride, tn_matrix from, int64_t rows,
                              int64_t columns)
{
    from.dtype = dtype;
    for (int64_t column = 0; column < columns; column += LANES) {
        for (int64_t row = 0; row < rows; row += LANES) {
            float *to = out + row * out_stride + column;
            tn_matrix square = matrix_from(from, row, column);
            if (row + LANES <= rows && column + LANES <= columns)
                transpose_square(dtype, to, out_stride, square, LANES, LANES);
            else
                transpose_square(dtype, to, out_stride, square, tn_min(rows - row, LANES),
                                 tn_min(columns - column, LANES));
        }
    }
}

TEMPLATE void copy_as(tn_dtype dtype, float *out, int64_t out_stride, tn_matrix from, int64_t rows,
                      int64_t columns)
{
    if (from.row_stride == 1 && from.column_stride != 1)
        copy_by_columns(dtype, out, out_stride, from, rows, columns);
    else
        copy_by_rows(dtype, out, out_stride, from, rows, columns);
}

void tn_copy_matrix(float *out, int64_t out_stride, const tn_matrix *from, int64_t rows, int64_t columns)
{
    switch (from->dtype) {
    case TN_F16: copy_as(TN_F16, out, out_stride, *from, rows, columns); break;
    case TN_BF16: copy_as(TN_BF16, out, out_stride, *from, rows, columns); break;
    default: copy_as(TN_F32, out, out_stride, *from, rows, columns); break;
    }
}

/* The common case, as in a pointwise convolution: whole panels of float32 rows. */
static void pack_float_rows(float *panels, int64_t panel_stride, tn_matrix from, int64_t rows, int64_t count)
{
    for (int64_t row = 0; row < rows; row++) {
        const char *in = from.data + row * from.row_stride * FLOAT_BYTES;
        for (int64_t panel = 0; panel < count; panel++)
            UNROLLED_FOR (int i = 0; i < PANEL_WIDTH; i += LANES)
                vector_store(panels + panel * panel_stride + row * PANEL_WIDTH + i,
                             vector_load(in + (panel * PANEL_WIDTH + i) * FLOAT_BYTES));
    }
}

void tn_pack_panels(float *panels, int64_t panel_stride, const tn_matrix *from, int64_t rows, int64_t columns)
{
    int64_t whole = from->dtype == TN_F32 && from->column_stride == 1 ? columns / PANEL_WIDTH : 0;
    pack_float_rows(panels, panel_stride, *from, rows, whole);
    int64_t sweep = from->column_stride == 1 && !whole ? ROWS_PER_SWEEP : rows;
    for (int64_t row = 0; row < rows; row += sweep) {
        float *out = panels + row * PANEL_WIDTH;
        for (int64_t column = whole * PANEL_WIDTH; column < columns; column += PANEL_WIDTH) {
            tn_matrix part = matrix_from(*from, row, column);
            tn_copy_matrix(out + column / PANEL_WIDTH * panel_stride, PANEL_WIDTH, &part,
                           tn_min(rows - row, sweep), tn_min(columns - column, PANEL_WIDTH));
        }
    }
}
