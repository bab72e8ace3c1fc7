/* A stack of matrix products, cut into cache-sized blocks and spread over threads. Matrix multiplication and
 * convolution are both this, and differ in where the operands come from. */
#ifndef TN_DEVICE_CPU_ISA_PRODUCT_H
#define TN_DEVICE_CPU_ISA_PRODUCT_H

#include "device/cpu/isa/matrix.h"
#include "device/cpu/isa/work.h"

#define tn_run_product TN_FOR_ISA(tn_run_product)

/* The inner axis is summed in steps of at most this. */
#define MAX_STEP_DEPTH 256

/* Panels are delivered this many columns at a time, while they and what was fetched for them are in cache. */
#define DELIVERED_COLUMNS ((63 / PANEL_WIDTH + 1) * PANEL_WIDTH)

/* The depth of every step but the last, which is at most that. */
static inline int64_t step_depth(int64_t k)
{
    return k <= MAX_STEP_DEPTH ? k : tn_round_up(tn_divide_up(k, tn_divide_up(k, MAX_STEP_DEPTH)), LANES);
}

/* Between gathered rows, in elements. The slack also keeps them out of each other's sets in the cache. */
static inline int64_t gathered_stride(int64_t depth)
{
    return tn_round_up(depth, LANES) + tn_max(LINE_BYTES / FLOAT_BYTES, VECTOR_BYTES / 2);
}

static inline tn_matrix first_matrix(const tn_matrices *stack)
{
    return (tn_matrix){stack->data, stack->dtype, stack->row_stride, stack->column_stride};
}

static inline tn_matrix matrix_of_item(const tn_gemm *gemm, const tn_matrices *stack, int64_t item)
{
    tn_matrix matrix = first_matrix(stack);
    for (int axis = gemm->batch_rank - 1; item > 0; item /= gemm->batch[axis--])
        matrix.data += item % gemm->batch[axis] * stack->batch_strides[axis] * element_bytes(stack->dtype);
    return matrix;
}

/* The part of one product that a task computes. */
typedef struct tn_product_block {
    int64_t item;
    tn_span rows, columns;
} tn_product_block;

/* result[item, m, n] = a[item, m, k] · b[item, k, n] */
typedef struct tn_product {
    int64_t items, m, n, k;
    const void *source;

    /* Where the block's rows of `a` lie, for one step. If it gathers them, it has `room` for that. */
    tn_matrix (*locate_a)(const void *source, const tn_product_block *block, tn_span step, char *room);
    bool gathers_a;

    /* Either b is packed already, as whole panels of all k rows... */
    const char *packed_b;
    tn_dtype packed_dtype;
    int64_t packed_item_bytes;

    /* ...or this packs the block's columns for one step. It may write a vector beyond each panel. */
    void (*pack_b)(const void *source, const tn_product_block *block, tn_span step, float *panels,
                   int64_t panel_stride);

    bool items_are_side_by_side; /* so that the result is [m, item, n] */
    tn_sink result;
} tn_product;

bool tn_run_product(const tn_product *product, tn_team *team);

#endif
