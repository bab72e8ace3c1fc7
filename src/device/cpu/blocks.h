/* Block routines: one scalar operation over an array. Loop kernels are run as sequences of these.
 *
 * A value is *held* in float32, float64, int64, uint64 or bool, which may be wider than the type that it
 * has in memory. Arrays may lie at any byte address, and a function's `out` either is an operand of its own
 * element size or overlaps none. A table has NULL where a case is too rare to deserve a routine. */
#ifndef TN_DEVICE_CPU_BLOCKS_H
#define TN_DEVICE_CPU_BLOCKS_H

#include "device/cpu/vector_math.h"
#include "ir/elementwise.h"

/* The element sizes are 1, 2, 4 and 8 bytes; tables of them are indexed by the size itself. */
#define TN_ELEMENT_SIZE_LIMIT 9

static inline tn_dtype tn_held_dtype(tn_dtype dtype)
{
    return tn_is_integer(dtype) && dtype != TN_U64 ? TN_I64 : tn_compute_dtype(dtype);
}

/* The type in which a reduction keeps its total. */
static inline tn_dtype tn_total_dtype(tn_dtype dtype)
{
    return tn_is_float(dtype) ? TN_F64 : dtype == TN_U64 ? TN_U64 : TN_I64;
}

typedef void tn_block_function(void *out, const void *x, const void *y, const void *z, int64_t count);

typedef void tn_block_reduction(tn_scalar *totals, const void *x, int64_t count);

/* A rectangle of elements in memory. Strides count elements. */
typedef struct tn_patch {
    int64_t rows, columns;
    int64_t row_stride, stride;
} tn_patch;

/* See chain.h. There is a place for each link, of which temporaries need none. */
struct tn_chain;
struct tn_link_place;
typedef void tn_chain_runner(const struct tn_chain *chain, const struct tn_link_place *places, int64_t rows,
                             int64_t columns);

typedef struct tn_block_routines {
    /* By the held type of the last operand; but `with_scalar`, whose `y` is one element, by that of the
     * result. */
    tn_block_function *functions[TN_DTYPE_LIMIT][TN_FUNCTION_COUNT];
    tn_block_function *with_scalar[TN_DTYPE_LIMIT][TN_FUNCTION_COUNT];

    /* [from][to]: between held types, between each type and the one that holds it, and between float32 and
     * the types of quantized values. From bool to bool turns any byte into 0 or 1. */
    tn_block_function *casts[TN_DTYPE_LIMIT][TN_DTYPE_LIMIT];

    /* By held type: all the elements into one total, or each into its own. Neither has gaps. */
    tn_block_reduction *folds[TN_DTYPE_LIMIT][TN_FUNCTION_COUNT];
    tn_block_reduction *accumulations[TN_DTYPE_LIMIT][TN_FUNCTION_COUNT];

    /* By element size. `picks` reads x[y[i]], for an int64 `y`. */
    void (*reads[TN_ELEMENT_SIZE_LIMIT])(void *out, const void *memory, const tn_patch *patch);
    void (*writes[TN_ELEMENT_SIZE_LIMIT])(void *memory, const void *x, const tn_patch *patch);
    tn_block_function *picks[TN_ELEMENT_SIZE_LIMIT];

    /* The offsets of a patch's elements, when the first one's is `first`. */
    void (*offsets)(int64_t *out, int64_t first, const tn_patch *patch);

    /* Gives 0 for each index that is out of range, and returns the place of the first such, or -1. */
    int64_t (*check_indices)(int64_t *out, const void *indices, int64_t count, int64_t limit, bool wraps);

    tn_chain_runner *run_chain;

    /* out[row, column] = x[row + column · x_stride], of 4 bytes each. Rows of `out` are whole vectors. */
    void (*transpose)(void *out, int64_t out_stride, const void *x, int64_t x_stride, int64_t rows,
                      int64_t columns);

    const tn_vector_math *math;
} tn_block_routines;

#endif
