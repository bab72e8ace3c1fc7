/* Chains: the quick way to run a kernel whose values all fit 32 bits, and that reduces nothing.
 *
 * A script makes a pass through the first-level cache for each function, and needs long rows to repay its
 * interpreter. A chain instead keeps a dozen vectors of one value in registers, and each *link* changes them
 * by an operand in memory. It runs on rectangles, so it suits the short rows of an epilogue's tiles. */
#ifndef TN_DEVICE_CPU_CHAIN_H
#define TN_DEVICE_CPU_CHAIN_H

#include "device/cpu/blocks.h"
#include "device/cpu/heavy.h"
#include "device/device.h"

#define TN_MAX_LINKS 96
#define TN_MAX_CHAIN_TEMPORARIES 16

/* Floats are held as float32, integers as int32, and bools as masks of all bits or none. */
typedef enum tn_link_kind {
    /* The value becomes the operand, which is of 32 bits or else of the type named. */
    TN_LINK_LOAD,
    TN_LINK_LOAD_F16,
    TN_LINK_LOAD_BF16,
    TN_LINK_LOAD_I8,
    TN_LINK_LOAD_U8,

    /* It is combined with the operand. In the second of a pair the operand comes first. */
    TN_LINK_ADD,
    TN_LINK_ADD_INTEGERS,
    TN_LINK_MUL,
    TN_LINK_SUB,
    TN_LINK_SUB_FROM,
    TN_LINK_DIV,
    TN_LINK_DIV_INTO,
    TN_LINK_LESS,
    TN_LINK_GREATER,
    TN_LINK_LESS_EQUAL,
    TN_LINK_GREATER_EQUAL,
    TN_LINK_MIN,
    TN_LINK_MAX,
    TN_LINK_AT_MOST, /* min and max by an operand that is neither NaN nor zero */
    TN_LINK_AT_LEAST,
    TN_LINK_AND,
    TN_LINK_XOR,

    /* It changes by itself. */
    TN_LINK_ROUND,
    TN_LINK_TO_FLOAT,
    TN_LINK_TO_BYTE,  /* the low 8 bits are those of the cast */
    TN_LINK_FUNCTION, /* `function` */

    /* It is written to the operand. */
    TN_LINK_STORE,
    TN_LINK_STORE_F16,
    TN_LINK_STORE_BF16,
    TN_LINK_STORE_BYTE
} tn_link_kind;

typedef enum tn_link_source {
    TN_FROM_NOWHERE,
    TN_FROM_ACCESS,
    TN_FROM_RESULT,
    TN_FROM_CONSTANT,
    TN_FROM_TEMPORARY
} tn_link_source;

typedef struct tn_link {
    tn_link_kind kind;
    tn_link_source source;
    int element_size;
    union {
        int index;     /* of the access or the temporary */
        uint32_t bits; /* of the constant */
    };
    tn_block_function *function;
} tn_link;

typedef struct tn_chain {
    const tn_kernel *kernel;
    TN_LIST(tn_link) links;
} tn_chain;

/* Where a link's operand lies for one rectangle. Its columns are adjacent, or else `column_bytes` is 0. */
typedef struct tn_link_place {
    char *data;
    int64_t row_bytes, column_bytes;
} tn_link_place;

/* NULL if the kernel is not of that kind. */
const tn_chain *tn_write_chain(tn_arena *arena, const tn_block_routines *routines, const tn_kernel *kernel);

/* A chain with all that it needs of a run. */
typedef struct tn_bound_chain {
    const tn_chain *chain;
    const tn_block_routines *routines;
    int loop_count;
    int cross_loop; /* if some loads are transposed, the loop along which their elements are adjacent; or -1
                     */
    int64_t extents[TN_MAX_LOOPS];
    struct {
        char *data;
        int64_t strides[TN_MAX_LOOPS]; /* in elements */
    } accesses[TN_MAX_ACCESSES];
} tn_bound_chain;

/* False if this run's strides do not suit a chain, or it has no points. */
bool tn_bind_chain(tn_bound_chain *bound, const tn_chain *chain, const tn_block_routines *routines,
                   const tn_frame *frame);

/* Runs it at the points of a tile, whose values are NULL unless the kernel is an epilogue; or at a range. */
void tn_run_chain_on_tile(const tn_bound_chain *bound, const tn_tile *tile);
void tn_run_chain_on_points(const tn_bound_chain *bound, int64_t first, int64_t count);

/* A chain with transposed loads runs only on *squares* of its last loop and its cross loop. */
int64_t tn_count_chain_squares(const tn_bound_chain *bound);
void tn_run_chain_on_squares(const tn_bound_chain *bound, int64_t first, int64_t count);

tn_plain_finish tn_match_plain_finish(const tn_bound_chain *bound);

/* A sink whose tiles the chain finishes. */
tn_sink tn_chain_sink(tn_bound_chain *bound);

#endif
