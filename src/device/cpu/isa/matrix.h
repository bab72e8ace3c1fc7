/* Strided matrices of any float type, and copying them into the float32 layouts that kernels read. */
#ifndef TN_DEVICE_CPU_ISA_MATRIX_H
#define TN_DEVICE_CPU_ISA_MATRIX_H

#include "device/cpu/isa/vector.h"

#define tn_copy_matrix TN_FOR_ISA(tn_copy_matrix)
#define tn_pack_panels TN_FOR_ISA(tn_pack_panels)

/* A panel is this many adjacent columns of a matrix, stored row after row. */
#define PANEL_WIDTH (TILE_VECTORS * LANES)

/* Strides count elements. */
typedef struct tn_matrix {
    const char *data;
    tn_dtype dtype;
    int64_t row_stride, column_stride;
} tn_matrix;

static inline tn_matrix matrix_of_floats(const float *data, int64_t row_stride)
{
    return (tn_matrix){(const char *)data, TN_F32, row_stride, 1};
}

/* The part that starts at (row, column). */
static inline tn_matrix matrix_from(tn_matrix matrix, int64_t row, int64_t column)
{
    matrix.data += (row * matrix.row_stride + column * matrix.column_stride) * element_bytes(matrix.dtype);
    return matrix;
}

static inline tn_matrix matrix_transposed(tn_matrix matrix)
{
    return (tn_matrix){matrix.data, matrix.dtype, matrix.column_stride, matrix.row_stride};
}

/* Loads the rows of at most LANES by LANES elements whose columns are contiguous. The rest is zeros. */
TEMPLATE void load_transposed(tn_dtype dtype, vector square[LANES], tn_matrix from, int64_t rows,
                              int64_t columns)
{
    const char *column = from.data;
    UNROLLED_FOR (int i = 0; i < LANES; i++) {
        square[i] = vector_zero();
        if (i < columns) {
            column += i ? from.column_stride * element_bytes(dtype) : 0;
            FORGET_ORIGIN(column);
            square[i] = vector_load_first_as(dtype, column, rows);
        }
    }
    vector_transpose(square);
}

/* Each row of `out` is filled up with zeros to a whole number of vectors. */
void tn_copy_matrix(float *out, int64_t out_stride, const tn_matrix *from, int64_t rows, int64_t columns);

/* Copies into panels that lie `panel_stride` floats apart. The last is filled up to whole vectors only. */
void tn_pack_panels(float *panels, int64_t panel_stride, const tn_matrix *from, int64_t rows,
                    int64_t columns);

/* `from` itself if it has float32 rows of adjacent elements, or else a copy that does, made in `room`. That
 * holds `rows` rows of whole vectors. */
static inline tn_matrix matrix_with_float_rows(tn_matrix from, int64_t rows, int64_t columns, float *room)
{
    if (from.dtype == TN_F32 && from.column_stride == 1)
        return from;
    int64_t stride = tn_round_up(columns, LANES);
    tn_copy_matrix(room, stride, &from, rows, columns);
    return matrix_of_floats(room, stride);
}

#endif
