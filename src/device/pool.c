/* There are four size classes to each power of two, so a block wastes at most a fifth of itself, and a
 * tensor that grows by one token a run rarely changes class. */
#include "device/pool.h"

#include "device/device.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) ((void)(memory), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes) ((void)(memory), (void)(bytes))
#endif

#define SMALLEST_BLOCK_LOG2 8

/* Spare blocks are dropped once they exceed this and also the most that was ever in use. */
#define SPARE_ALLOWANCE ((size_t)64 << 20)

void tn_pool_start(tn_pool *pool, tn_device *device, bool on_host)
{
    *pool = (tn_pool){.device = device, .on_host = on_host};
    tn_mutex_start(&pool->mutex, TN_MUTEX_BRIEF);
}

static void destroy(tn_block *block)
{
    tn_pool *pool = block->pool;
    if (pool->on_host)
        tn_free(block->memory);
    else
        pool->device->methods->free(pool->device, block->memory);
    tn_free(block);
}

void tn_pool_drop_spares(tn_pool *pool)
{
    tn_lock(&pool->mutex);
    for (int size_class = 0; size_class < TN_POOL_CLASSES; size_class++) {
        for (tn_block *block; (block = pool->spare[size_class]);) {
            pool->spare[size_class] = block->next;
            destroy(block);
        }
    }
    pool->spare_bytes = 0;
    tn_unlock(&pool->mutex);
}

void tn_pool_finish(tn_pool *pool)
{
    tn_pool_drop_spares(pool);
    tn_mutex_finish(&pool->mutex);
}

static void *allocate(tn_pool *pool, size_t bytes)
{
    return pool->on_host ? tn_allocate(bytes) : pool->device->methods->allocate(pool->device, bytes);
}

static tenon_status create(tn_pool *pool, size_t bytes, int size_class, tn_block **out_block,
                           tenon_error *error)
{
    tn_block *block = tn_allocate(sizeof *block);
    if (!block)
        return tn_out_of_memory(error);
    *block = (tn_block){allocate(pool, bytes), bytes, pool, NULL, size_class};
    if (!block->memory) {
        tn_pool_drop_spares(pool);
        block->memory = allocate(pool, bytes);
    }
    if (!block->memory) {
        tn_free(block);
        return tn_error(error, TENON_OUT_OF_MEMORY,
                        "out of memory on %s: cannot allocate %.1f MB more; try smaller inputs",
                        pool->on_host ? "the host" : pool->device->name, (double)bytes / 1e6);
    }
    *out_block = block;
    return TENON_OK;
}

static void count_as_used(tn_pool *pool, size_t bytes)
{
    pool->used_bytes += bytes;
    if (pool->peak_bytes < pool->used_bytes)
        pool->peak_bytes = pool->used_bytes;
}

static tenon_status take(tn_pool *pool, size_t bytes, int size_class, tn_block **out_block,
                         tenon_error *error)
{
    tn_lock(&pool->mutex);
    tn_block *block = size_class < 0 ? NULL : pool->spare[size_class];
    if (block) {
        pool->spare[size_class] = block->next;
        pool->spare_bytes -= bytes;
        count_as_used(pool, bytes);
        block->next = NULL;
    }
    tn_unlock(&pool->mutex);
    *out_block = block;
    if (block)
        return TENON_OK;

    TN_CHECK(create(pool, bytes, size_class, out_block, error));
    tn_lock(&pool->mutex);
    count_as_used(pool, bytes);
    tn_unlock(&pool->mutex);
    return TENON_OK;
}

void tn_pool_fence(tn_block *block, size_t used_bytes)
{
    if (!block->pool->on_host)
        return;
    ASAN_UNPOISON_MEMORY_REGION(block->memory, used_bytes);
    ASAN_POISON_MEMORY_REGION((char *)block->memory + used_bytes, block->bytes - used_bytes);
}

/* The class is the position of the highest bit of bytes - 1, and the two bits after it. */
static int size_class_of(size_t bytes)
{
    unsigned long long last =
        bytes <= 1u << SMALLEST_BLOCK_LOG2 ? (1u << SMALLEST_BLOCK_LOG2) - 1 : bytes - 1;
    int shift = 61 - __builtin_clzll(last);
    return 4 * shift + (int)(last >> shift & 3);
}

size_t tn_pool_round_up(size_t bytes)
{
    int size_class = size_class_of(bytes);
    return (size_t)(5 + size_class % 4) << size_class / 4;
}

tenon_status tn_pool_take(tn_pool *pool, size_t bytes, tn_block **out_block, tenon_error *error)
{
    TN_CHECK(take(pool, tn_pool_round_up(bytes), size_class_of(bytes), out_block, error));
    tn_pool_fence(*out_block, bytes);
    return TENON_OK;
}

tenon_status tn_pool_take_exactly(tn_pool *pool, size_t bytes, tn_block **out_block, tenon_error *error)
{
    return take(pool, bytes, -1, out_block, error);
}

void tn_pool_give_back(tn_block *block)
{
    if (!block)
        return;
    tn_pool *pool = block->pool;
    bool kept = block->size_class >= 0;
    tn_pool_fence(block, 0);
    tn_lock(&pool->mutex);
    pool->used_bytes -= block->bytes;
    if (kept) {
        block->next = pool->spare[block->size_class];
        pool->spare[block->size_class] = block;
        pool->spare_bytes += block->bytes;
    }
    bool too_many = pool->spare_bytes > SPARE_ALLOWANCE && pool->spare_bytes > pool->peak_bytes;
    tn_unlock(&pool->mutex);
    if (!kept)
        destroy(block);
    if (too_many)
        tn_pool_drop_spares(pool);
}

void tn_pool_give_back_all(tn_block **list)
{
    for (tn_block *block; (block = *list);) {
        *list = block->next;
        tn_pool_give_back(block);
    }
}

size_t tn_pool_peak_bytes(tn_pool *pool)
{
    tn_lock(&pool->mutex);
    size_t peak = pool->peak_bytes;
    tn_unlock(&pool->mutex);
    return peak;
}
