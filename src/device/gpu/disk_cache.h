/* Compiled kernels on disk. A module, which holds a batch of kernels, is a file named by the digest of its
 * contents, so its name is its checksum. Each kernel has a small file, named by its key, that holds the
 * digest of a module. Files are renamed into place whole, so processes can share a cache without locks.
 * Nothing here fails: what cannot be read is compiled again, and what cannot be written is not kept. */
#ifndef TN_DEVICE_GPU_DISK_CACHE_H
#define TN_DEVICE_GPU_DISK_CACHE_H

#include <limits.h>
#include <stdbool.h>

#include "base/file.h"
#include "device/gpu/sha256.h"

typedef struct tn_disk_cache {
    char folder[PATH_MAX / 2]; /* empty if there is none that is safe to use */
} tn_disk_cache;

/* Finds the folder from the environment, and creates it. */
void tn_disk_cache_open(tn_disk_cache *cache);

bool tn_disk_cache_find_kernel(const tn_disk_cache *cache, tn_digest key, tn_digest *out_module);
void tn_disk_cache_add_kernel(const tn_disk_cache *cache, tn_digest key, tn_digest module);

/* The method that tuning found fastest, as a number below `count`. */
bool tn_disk_cache_find_choice(const tn_disk_cache *cache, tn_digest key, int count, int *out_method);
void tn_disk_cache_add_choice(const tn_disk_cache *cache, tn_digest key, int method);

/* Maps a module if it is there and intact. The caller unmaps it. */
bool tn_disk_cache_map_module(const tn_disk_cache *cache, tn_digest module, tn_file *out_file);
bool tn_disk_cache_add_module(const tn_disk_cache *cache, tn_digest module, const void *bytes, size_t size);

#endif
