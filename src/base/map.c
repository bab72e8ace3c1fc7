/* Open addressing with linear probing, kept at most half full. */
#include "base/map.h"

#include <string.h>

struct tn_map_entry {
    const void *key; /* NULL in a free entry */
    size_t key_size;
    uint64_t hash;
    const void *value;
};

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

uint64_t tn_hash(const void *bytes, size_t size)
{
    const char *next = bytes;
    uint64_t hash = mix(1, size), word;
    for (; size >= sizeof word; size -= sizeof word, next += sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = mix(hash, word);
    }
    word = 0;
    if (size)
        memcpy(&word, next, size);
    return mix(mix(hash, word), 0);
}

/* The entry that holds `key`, or the free one where it belongs. */
static struct tn_map_entry *find(const tn_map *map, const void *key, size_t key_size, uint64_t hash)
{
    for (size_t at = hash;; at++) {
        struct tn_map_entry *entry = &map->entries[at & (map->capacity - 1)];
        if (!entry->key ||
            (entry->hash == hash && entry->key_size == key_size && memcmp(entry->key, key, key_size) == 0))
            return entry;
    }
}

static void grow(tn_arena *arena, tn_map *map)
{
    tn_map grown = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
    grown.entries = TN_NEW(arena, struct tn_map_entry, grown.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        const struct tn_map_entry *entry = &map->entries[i];
        if (entry->key)
            *find(&grown, entry->key, entry->key_size, entry->hash) = *entry;
    }
    *map = grown;
}

void *tn_map_get(const tn_map *map, const void *key, size_t key_size)
{
    return map->count ? (void *)find(map, key, key_size, tn_hash(key, key_size))->value : NULL;
}

void tn_map_put(tn_arena *arena, tn_map *map, const void *key, size_t key_size, const void *value)
{
    if (2 * (map->count + 1) > map->capacity)
        grow(arena, map);
    uint64_t hash = tn_hash(key, key_size);
    struct tn_map_entry *entry = find(map, key, key_size, hash);
    if (!entry->key) {
        *entry = (struct tn_map_entry){tn_arena_copy(arena, key, key_size, 1), key_size, hash, NULL};
        map->count++;
    }
    entry->value = value;
}

void *tn_map_get_name(const tn_map *map, const char *name)
{
    return tn_map_get(map, name, strlen(name));
}

void tn_map_put_name(tn_arena *arena, tn_map *map, const char *name, const void *value)
{
    tn_map_put(arena, map, name, strlen(name), value);
}

void tn_add_to_key(tn_arena *arena, tn_key *key, const void *bytes, size_t size)
{
    while ((size_t)(key->capacity - key->count) < size)
        key->items = tn_arena_grow(arena, key->items, &key->capacity, 1);
    if (size)
        memcpy(key->items + key->count, bytes, size);
    key->count += (int)size;
}
