/* Pooled memory. Freed blocks are kept for reuse, because a GPU allocation takes far longer than a kernel,
 * and fresh host memory costs a fault per page. Any thread may use a pool. */
#ifndef TN_DEVICE_POOL_H
#define TN_DEVICE_POOL_H

#include <stdbool.h>

#include "base/error.h"
#include "base/mutex.h"

#define TN_POOL_CLASSES 256

typedef struct tn_block {
    void *memory;
    size_t bytes; /* at least what was asked for */
    struct tn_pool *pool;
    struct tn_block *next;
    int size_class; /* -1 if it is not kept for reuse */
} tn_block;

typedef struct tn_pool {
    struct tenon_device *device;
    bool on_host;
    tn_mutex mutex;
    tn_block *spare[TN_POOL_CLASSES];
    size_t spare_bytes, used_bytes, peak_bytes;
} tn_pool;

void tn_pool_start(tn_pool *pool, struct tenon_device *device, bool on_host);

void tn_pool_drop_spares(tn_pool *pool);

/* Frees the spare blocks; all others must have come back. */
void tn_pool_finish(tn_pool *pool);

/* The size of the block that tn_pool_take() gives for `bytes`. */
size_t tn_pool_round_up(size_t bytes);

/* A block that is rounded up to a size class and reused; and one of just this size, for weights. */
tenon_status tn_pool_take(tn_pool *pool, size_t bytes, tn_block **out_block, tenon_error *error);
tenon_status tn_pool_take_exactly(tn_pool *pool, size_t bytes, tn_block **out_block, tenon_error *error);

/* Says how much of a block its holder will touch, so that AddressSanitizer can see an overrun of that. */
void tn_pool_fence(tn_block *block, size_t used_bytes);

/* No queued work may still use the block. NULL is allowed. */
void tn_pool_give_back(tn_block *block);

/* Empties a list of blocks that are linked by `next`. */
void tn_pool_give_back_all(tn_block **list);

size_t tn_pool_peak_bytes(tn_pool *pool);

#endif
