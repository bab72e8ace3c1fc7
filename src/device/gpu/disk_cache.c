#include "device/gpu/disk_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static bool name_folder(tn_disk_cache *cache)
{
    static const struct {
        const char *variable, *beneath;
        bool may_be_relative;
    } places[] = {
        {"TENON_CACHE_DIR", "/kernels", true},
        {"XDG_CACHE_HOME", "/tenon/kernels", false},
        {"HOME", "/.cache/tenon/kernels", false},
    };
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        const char *root = secure_getenv(places[i].variable);
        if (root && (*root == '/' || (*root && places[i].may_be_relative))) {
            int length = snprintf(cache->folder, sizeof cache->folder, "%s%s", root, places[i].beneath);
            return (size_t)length < sizeof cache->folder;
        }
    }
    return false;
}

static void create_folders(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
    mkdir(path, 0700);
}

/* The GPU runs what is cached, so nobody else may be able to put it there. Each file is checked too, since
 * whoever owns a folder further up could replace this one. */
void tn_disk_cache_open(tn_disk_cache *cache)
{
    bool named = name_folder(cache);
    if (named)
        create_folders(cache->folder);
    if (!named || !tn_is_private_folder(cache->folder))
        cache->folder[0] = 0;
}

static bool name_file(const tn_disk_cache *cache, tn_digest name, const char *kind, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%s.%s", cache->folder, tn_digest_hex(name).text, kind);
    return cache->folder[0] != 0;
}

static bool map_file(const tn_disk_cache *cache, tn_digest name, const char *kind, tn_file *out_file)
{
    char path[PATH_MAX];
    return name_file(cache, name, kind, path) && tn_file_map_private(path, out_file);
}

static bool write_file(const tn_disk_cache *cache, tn_digest name, const char *kind, const void *bytes,
                       size_t size)
{
    char path[PATH_MAX];
    return name_file(cache, name, kind, path) &&
           tn_file_write(path, 0600, NULL, 0, bytes, size, NULL) == TENON_OK;
}

bool tn_disk_cache_find_kernel(const tn_disk_cache *cache, tn_digest key, tn_digest *out_module)
{
    tn_file file;
    if (!map_file(cache, key, "kernel", &file))
        return false;
    bool whole = file.size == sizeof *out_module;
    if (whole)
        memcpy(out_module, file.bytes, sizeof *out_module);
    tn_file_unmap(&file);
    return whole;
}

void tn_disk_cache_add_kernel(const tn_disk_cache *cache, tn_digest key, tn_digest module)
{
    write_file(cache, key, "kernel", &module, sizeof module);
}

bool tn_disk_cache_find_choice(const tn_disk_cache *cache, tn_digest key, int count, int *out_method)
{
    tn_file file;
    if (!map_file(cache, key, "choice", &file))
        return false;
    bool sound = file.size == 1 && file.bytes[0] < count;
    if (sound)
        *out_method = file.bytes[0];
    tn_file_unmap(&file);
    return sound;
}

void tn_disk_cache_add_choice(const tn_disk_cache *cache, tn_digest key, int method)
{
    write_file(cache, key, "choice", &(uint8_t){(uint8_t)method}, 1);
}

bool tn_disk_cache_map_module(const tn_disk_cache *cache, tn_digest module, tn_file *out_file)
{
    if (!map_file(cache, module, "module", out_file))
        return false;
    tn_digest found = tn_sha256(out_file->bytes, out_file->size);
    if (out_file->size > 0 && memcmp(&found, &module, sizeof module) == 0)
        return true;
    tn_file_unmap(out_file);
    return false;
}

bool tn_disk_cache_add_module(const tn_disk_cache *cache, tn_digest module, const void *bytes, size_t size)
{
    return write_file(cache, module, "module", bytes, size);
}
