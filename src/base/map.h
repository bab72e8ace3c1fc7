/* A hash map from byte strings to pointers, in an arena. */
#ifndef TN_BASE_MAP_H
#define TN_BASE_MAP_H

#include "base/arena.h"

/* A zeroed map is empty. */
typedef struct tn_map {
    struct tn_map_entry *entries;
    size_t count;
    size_t capacity;
} tn_map;

uint64_t tn_hash(const void *bytes, size_t size);

/* The value under `key`, or NULL. */
void *tn_map_get(const tn_map *map, const void *key, size_t key_size);

/* Adds or replaces a value. The map keeps its own copy of the key. */
void tn_map_put(tn_arena *arena, tn_map *map, const void *key, size_t key_size, const void *value);

/* The same, with zero-terminated keys. */
void *tn_map_get_name(const tn_map *map, const char *name);
void tn_map_put_name(tn_arena *arena, tn_map *map, const char *name, const void *value);

/* A key that is put together piece by piece; zeroed, it is empty. */
typedef TN_LIST(char) tn_key;

void tn_add_to_key(tn_arena *arena, tn_key *key, const void *bytes, size_t size);

#endif
