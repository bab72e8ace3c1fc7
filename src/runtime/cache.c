#include "runtime/cache.h"

#include "runtime/program.h"

/* Variants of a huge graph are kept up to this many bytes in all, but for the few that decoding or training
 * goes back and forth between. */
#define MOST_KEPT_BYTES ((size_t)1 << 30)
#define FEWEST_VARIANTS 4

void tn_cache_start(tn_variant_cache *cache)
{
    tn_mutex_start(&cache->mutex, TN_MUTEX_BRIEF);
}

void tn_cache_finish(tn_variant_cache *cache)
{
    tn_cache_clear(cache);
    tn_mutex_finish(&cache->mutex);
}

static bool has_room_for(const tn_variant_cache *cache, const tn_variant *variant)
{
    size_t bytes = variant->arena->bytes;
    for (int i = 0; i < cache->count; i++)
        bytes += cache->kept[i]->arena->bytes;
    return cache->count < FEWEST_VARIANTS || (cache->count < TN_MOST_VARIANTS && bytes <= MOST_KEPT_BYTES);
}

static tn_variant *remove_stalest(tn_variant_cache *cache)
{
    int place = 0;
    for (int i = 1; i < cache->count; i++)
        place = cache->kept[i]->last_use < cache->kept[place]->last_use ? i : place;
    tn_variant *stalest = cache->kept[place];
    for (cache->count--; place < cache->count; place++)
        cache->kept[place] = cache->kept[place + 1];
    return stalest;
}

/* Freeing a variant may wait for a device, so it is done without the lock. */
static void unlock_and_release(tn_variant_cache *cache, tn_variant **dropped, int count)
{
    tn_unlock(&cache->mutex);
    for (int i = 0; i < count; i++)
        tn_variant_release(dropped[i]);
}

void tn_cache_add(tn_variant_cache *cache, tn_variant *variant)
{
    tn_variant *dropped[TN_MOST_VARIANTS];
    int dropped_count = 0;
    tn_lock(&cache->mutex);
    while (!has_room_for(cache, variant))
        dropped[dropped_count++] = remove_stalest(cache);
    variant->last_use = variant->serial = ++cache->added_count;
    cache->kept[cache->count++] = tn_variant_retain(variant);
    unlock_and_release(cache, dropped, dropped_count);
}

void tn_cache_clear(tn_variant_cache *cache)
{
    tn_variant *dropped[TN_MOST_VARIANTS];
    int dropped_count = 0;
    tn_lock(&cache->mutex);
    while (cache->count)
        dropped[dropped_count++] = cache->kept[--cache->count];
    unlock_and_release(cache, dropped, dropped_count);
}

tn_variant *tn_cache_find(tn_variant_cache *cache, uint64_t after, uint64_t before)
{
    tn_lock(&cache->mutex);
    int place = cache->count - 1;
    while (place >= 0 && cache->kept[place]->serial >= before)
        place--;
    tn_variant *found =
        place >= 0 && cache->kept[place]->serial > after ? tn_variant_retain(cache->kept[place]) : NULL;
    tn_unlock(&cache->mutex);
    return found;
}

/* Only adding a variant drops another, so time is counted in those, and warm runs write nothing here. */
void tn_cache_note_use(tn_variant_cache *cache, tn_variant *variant)
{
    uint64_t next_serial = cache->added_count + 1;
    if (variant->last_use != next_serial)
        variant->last_use = next_serial;
}
