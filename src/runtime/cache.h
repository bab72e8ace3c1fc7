/* The variants that a program keeps. Each is counted: the cache has one reference, and so has every run that
 * uses it, so one that is dropped lives on until its last run ends. Any thread may call these. */
#ifndef TN_RUNTIME_CACHE_H
#define TN_RUNTIME_CACHE_H

#include <stdatomic.h>
#include <stdint.h>

#include "base/mutex.h"

#define TN_MOST_VARIANTS 64

struct tn_variant;

typedef struct tn_variant_cache {
    tn_mutex mutex;
    struct tn_variant *kept[TN_MOST_VARIANTS]; /* the oldest first */
    int count;
    _Atomic uint64_t added_count; /* ever, which is also the serial number of the newest */
} tn_variant_cache;

void tn_cache_start(tn_variant_cache *cache);
void tn_cache_finish(tn_variant_cache *cache);

/* Takes a reference to a new variant, and drops those that have gone unused for longest if there is no room.
 */
void tn_cache_add(tn_variant_cache *cache, struct tn_variant *variant);

void tn_cache_clear(tn_variant_cache *cache);

/* A new reference to the newest variant whose serial number lies strictly between these; or NULL. */
struct tn_variant *tn_cache_find(tn_variant_cache *cache, uint64_t after, uint64_t before);

void tn_cache_note_use(tn_variant_cache *cache, struct tn_variant *variant);

#endif
