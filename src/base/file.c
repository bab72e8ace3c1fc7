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
#include <time.h>
#include <unistd.h>

#include "base/fence.h"

static tenon_status file_error(tenon_error *error, const char *verb, const char *path, const char *cause)
{
    return tn_error(error, TENON_FILE_ERROR, "cannot %s \"%s\": %s", verb, path, cause);
}

static size_t rest_of_page(uintptr_t address)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (page - address % page) % page;
}

/* Root can change any file anyway, and may have made this one while building an image. */
static bool is_private(const struct stat *facts)
{
    return (facts->st_uid == geteuid() || facts->st_uid == 0) && !(facts->st_mode & (S_IWGRP | S_IWOTH));
}

bool tn_is_private_folder(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode) && is_private(&facts);
}

static const char *map_descriptor(int descriptor, bool must_be_private, tn_file *file)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return strerror(errno);
    if (!S_ISREG(facts.st_mode))
        return S_ISDIR(facts.st_mode) ? "it is a folder; name a file inside it" : "it is not a regular file";
    if (must_be_private && !is_private(&facts))
        return "another user can change it";
    if (facts.st_size == 0)
        return NULL;
    void *bytes = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return strerror(errno);
    *file = (tn_file){bytes, (size_t)facts.st_size};
    TN_FENCE_OFF(file->bytes + file->size, rest_of_page(file->size));
    return NULL;
}

static tenon_status map_path(const char *path, bool must_be_private, tn_file *out_file, tenon_error *error)
{
    *out_file = (tn_file){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | (must_be_private ? O_NOFOLLOW : 0));
    if (descriptor < 0)
        return file_error(error, "read", path, strerror(errno));
    const char *cause = map_descriptor(descriptor, must_be_private, out_file);
    close(descriptor);
    return cause ? file_error(error, "read", path, cause) : TENON_OK;
}

tenon_status tn_file_map(const char *path, tn_file *out_file, tenon_error *error)
{
    return map_path(path, false, out_file, error);
}

bool tn_file_map_private(const char *path, tn_file *out_file)
{
    return map_path(path, true, out_file, NULL) == TENON_OK;
}

tenon_status tn_file_map_zeros(size_t size, tn_file *out_file, tenon_error *error)
{
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED)
        return tn_out_of_memory(error);
    *out_file = (tn_file){bytes, size};
    return TENON_OK;
}

void tn_file_unmap(tn_file *file)
{
    if (file->bytes) {
        TN_LIFT_FENCE(file->bytes + file->size, rest_of_page(file->size));
        munmap((void *)file->bytes, file->size);
    }
    *file = (tn_file){0};
}

void tn_file_release_pages(const void *bytes, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = rest_of_page((uintptr_t)bytes);
    if (size >= skipped + page)
        madvise((char *)bytes + skipped, (size - skipped) / page * page, MADV_DONTNEED);
}

/* ---- Drafts ---- */

static int open_folder_of(const char *path, int flags, int mode)
{
    char folder[PATH_MAX];
    const char *slash = strrchr(path, '/');
    snprintf(folder, sizeof folder, "%.*s", slash ? (int)(slash + 1 - path) : 1, slash ? path : ".");
    return open(folder, flags | O_CLOEXEC, mode);
}

/* The path by which a file with no name can be given one. */
typedef struct descriptor_path {
    char text[32];
} descriptor_path;

static descriptor_path path_of(int descriptor)
{
    descriptor_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", descriptor);
    return path;
}

static int open_unnamed(const char *path, int mode)
{
#ifdef O_TMPFILE
    int descriptor = open_folder_of(path, O_TMPFILE | O_WRONLY, mode);
    if (descriptor < 0 || access(path_of(descriptor).text, F_OK) == 0)
        return descriptor;
    close(descriptor);
#endif
    return -1;
}

tenon_status tn_draft_start(tn_draft *draft, const char *path, int mode, tenon_error *error)
{
    static atomic_uint serial;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    draft->path = path;
    if (snprintf(draft->name, sizeof draft->name, "%s.%ld-%u-%lx.part", path, (long)getpid(), serial++,
                 now.tv_nsec) >= PATH_MAX)
        return file_error(error, "write", path, strerror(ENAMETOOLONG));
    draft->descriptor = open_unnamed(path, mode);
    draft->has_name = draft->descriptor < 0;
    if (draft->has_name)
        draft->descriptor = open(draft->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    return draft->descriptor < 0 ? file_error(error, "write", path, strerror(errno)) : TENON_OK;
}

tenon_status tn_draft_write(tn_draft *draft, const void *bytes, size_t size, tenon_error *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = write(draft->descriptor, (const char *)bytes + done, size - done);
        if (written < 0 && errno != EINTR)
            return file_error(error, "write", draft->path, strerror(errno));
        done += written > 0 ? (size_t)written : 0;
    }
    return TENON_OK;
}

void tn_draft_discard(tn_draft *draft)
{
    if (draft->descriptor >= 0)
        close(draft->descriptor);
    if (draft->has_name)
        unlink(draft->name);
}

static bool put_in_place(tn_draft *draft, bool durably)
{
    if (durably && fsync(draft->descriptor) != 0)
        return false;
    if (!draft->has_name &&
        linkat(AT_FDCWD, path_of(draft->descriptor).text, AT_FDCWD, draft->name, AT_SYMLINK_FOLLOW) != 0)
        return false;
    draft->has_name = true;
    int descriptor = draft->descriptor;
    draft->descriptor = -1;
    return close(descriptor) == 0 && rename(draft->name, draft->path) == 0;
}

tenon_status tn_draft_publish(tn_draft *draft, bool durably, tenon_error *error)
{
    if (!put_in_place(draft, durably)) {
        tenon_status status = file_error(error, "write", draft->path, strerror(errno));
        tn_draft_discard(draft);
        return status;
    }
    /* The file is in place by now, and some file systems cannot do this, so a failure is no error. */
    int folder = durably ? open_folder_of(draft->path, O_RDONLY | O_DIRECTORY, 0) : -1;
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    return TENON_OK;
}

tenon_status tn_file_write(const char *path, int mode, const void *header, size_t header_size,
                           const void *body, size_t body_size, tenon_error *error)
{
    tn_draft draft;
    TN_CHECK(tn_draft_start(&draft, path, mode, error));
    tenon_status status = tn_draft_write(&draft, header, header_size, error);
    if (status == TENON_OK)
        status = tn_draft_write(&draft, body, body_size, error);
    if (status == TENON_OK)
        return tn_draft_publish(&draft, false, error);
    tn_draft_discard(&draft);
    return status;
}
