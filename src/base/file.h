/* Files: mapped into memory to be read, and written whole or not at all. */
#ifndef TN_BASE_FILE_H
#define TN_BASE_FILE_H

#include <limits.h>
#include <stdbool.h>

#include "base/error.h"

typedef struct tn_file {
    const uint8_t *bytes; /* NULL if the file is empty */
    size_t size;
} tn_file;

/* Maps a regular file, read-only. The error names the path. */
tenon_status tn_file_map(const char *path, tn_file *out_file, tenon_error *error);

/* A file or a folder is private if no user but this one and root can write it. A link to a file is not. */
bool tn_file_map_private(const char *path, tn_file *out_file);
bool tn_is_private_folder(const char *path);

/* Zeros that take no memory. */
tenon_status tn_file_map_zeros(size_t size, tn_file *out_file, tenon_error *error);

void tn_file_unmap(tn_file *file);

/* Says that a stretch of a mapped file has been copied and need not stay in this process's memory. It is
 * read from the file again if it is touched. Never call this on memory that is not a mapped file. */
void tn_file_release_pages(const void *bytes, size_t size);

/* A file that is being written, and takes the place of `path` only once it is whole. So no reader sees half a
 * file, and a failure keeps the old one. Where the system allows, it has no name until then, and a process
 * that is killed leaves nothing behind. */
typedef struct tn_draft {
    const char *path;
    int descriptor;
    bool has_name;
    char name[PATH_MAX];
} tn_draft;

/* `mode` is filtered by the umask. A draft that has started must be published or discarded. */
tenon_status tn_draft_start(tn_draft *draft, const char *path, int mode, tenon_error *error);
tenon_status tn_draft_write(tn_draft *draft, const void *bytes, size_t size, tenon_error *error);
void tn_draft_discard(tn_draft *draft);

/* If `durably`, the file survives a loss of power once this returns. A failure discards the draft. */
tenon_status tn_draft_publish(tn_draft *draft, bool durably, tenon_error *error);

/* Writes `header` and then `body` as one draft. */
tenon_status tn_file_write(const char *path, int mode, const void *header, size_t header_size,
                           const void *body, size_t body_size, tenon_error *error);

#endif
