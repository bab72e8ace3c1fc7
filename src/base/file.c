#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static tenon_status file_error(tenon_error *error, const char *verb, const char *path, const char *cause)
{
    return tn_error(error, TENON_FILE_ERROR, "cannot %s \"%s\": %s", verb, path, cause);
}

static const char *map_descriptor(int descriptor, tn_file *file)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return strerror(errno);
    if (!S_ISREG(facts.st_mode))
        return S_ISDIR(facts.st_mode) ? "it is a folder; name a file inside it" : "it is not a regular file";
    if (facts.st_size == 0)
        return NULL;
    void *bytes = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return strerror(errno);
    *file = (tn_file){bytes, (size_t)facts.st_size};
    return NULL;
}

tenon_status tn_file_map(const char *path, tn_file *out_file, tenon_error *error)
{
    *out_file = (tn_file){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return file_error(error, "read", path, strerror(errno));
    const char *cause = map_descriptor(descriptor, out_file);
    close(descriptor);
    return cause ? file_error(error, "read", path, cause) : TENON_OK;
}

void tn_file_unmap(tn_file *file)
{
    if (file->bytes)
        munmap((void *)file->bytes, file->size);
    *file = (tn_file){0};
}

void tn_file_release_pages(const void *bytes, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = (page - (uintptr_t)bytes % page) % page;
    if (size >= skipped + page)
        madvise((char *)bytes + skipped, (size - skipped) / page * page, MADV_DONTNEED);
}

static bool write_all(int descriptor, const char *bytes, size_t size)
{
    while (size) {
        ssize_t written = write(descriptor, bytes, size);
        if (written < 0 && errno != EINTR)
            return false;
        if (written > 0) {
            bytes += written;
            size -= (size_t)written;
        }
    }
    return true;
}

tenon_status tn_file_write(const char *path, int mode, const void *header, size_t header_size,
                           const void *body, size_t body_size, tenon_error *error)
{
    static atomic_uint serial;
    char draft[PATH_MAX];
    if (snprintf(draft, sizeof draft, "%s.%ld-%u.part", path, (long)getpid(), serial++) >= PATH_MAX)
        return file_error(error, "write", path, strerror(ENAMETOOLONG));
    int descriptor = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0)
        return file_error(error, "write", path, strerror(errno));
    bool written = write_all(descriptor, header, header_size) && write_all(descriptor, body, body_size);
    int cause = written ? 0 : errno;
    if (close(descriptor) != 0 && !cause)
        cause = errno;
    if (!cause && rename(draft, path) != 0)
        cause = errno;
    if (!cause)
        return TENON_OK;
    unlink(draft);
    return file_error(error, "write", path, strerror(cause));
}
