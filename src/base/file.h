/* Files mapped into memory. */
#ifndef TN_BASE_FILE_H
#define TN_BASE_FILE_H

#include "base/error.h"

typedef struct tn_file {
    const uint8_t *bytes; /* NULL if the file is empty */
    size_t size;
} tn_file;

/* Maps a regular file, read-only. The error names the path. */
tenon_status tn_file_map(const char *path, tn_file *out_file, tenon_error *error);
void tn_file_unmap(tn_file *file);

/* Says that a stretch of a mapped file has been copied and need not stay in this process's memory. It is
 * read from the file again if it is touched. Never call this on memory that is not a mapped file. */
void tn_file_release_pages(const void *bytes, size_t size);

/* Writes `header` and then `body` to a private file beside `path` and renames it into place, so that no
 * reader sees half a file and a failure keeps the old one. `mode` is filtered by the umask. */
tenon_status tn_file_write(const char *path, int mode, const void *header, size_t header_size,
                           const void *body, size_t body_size, tenon_error *error);

#endif
