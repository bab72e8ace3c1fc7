/* Stands between the library and the C library, by the linker's --wrap. */
#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <locale.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "faults.h"

_Atomic int64_t fault_held[FAULT_KIND_COUNT];
bool fault_lacks_unnamed_files, fault_spares_host;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static fault *current;
static int64_t operation_count;
static bool is_in_call, has_struck_in_call;

int64_t fault_plan(fault *planned)
{
    int64_t count = operation_count;
    operation_count = 0;
    current = planned;
    return count;
}

void fault_enter(void)
{
    is_in_call = true;
    has_struck_in_call = false;
}

bool fault_leave(void)
{
    is_in_call = false;
    return has_struck_in_call;
}

bool fault_strikes(fault_kind kind, const char *operation)
{
    if (!is_in_call || (fault_spares_host && kind != DEVICE_MEMORY))
        return false;
    pthread_mutex_lock(&mutex);
    int64_t position = operation_count++;
    bool is_first = current && position == current->position;
    if (is_first) {
        current->operation = operation;
        current->depth = backtrace(current->stack, TN_COUNT_OF(current->stack));
        current->kind = kind;
        has_struck_in_call = true;
    }
    bool strikes = is_first || (has_struck_in_call && current->lasts && kind == current->kind);
    if (strikes && strstr(operation, "unlink"))
        current->kept_a_file = true;
    pthread_mutex_unlock(&mutex);
    if (strikes)
        errno = kind == FILES ? EIO : ENOMEM;
    return strikes;
}

/* A function that returns `failure` when it fails, and of which a success adds `held` to what is held. */
#define FALLIBLE(kind, held, failure, type, name, parameters, arguments) \
    type __real_##name parameters;                                       \
    type __wrap_##name parameters                                        \
    {                                                                    \
        if (fault_strikes(kind, #name))                                  \
            return failure;                                              \
        type result = __real_##name arguments;                           \
        fault_held[kind] += result == (failure) ? 0 : (held);            \
        return result;                                                   \
    }

#define RELEASING(kind, type, name, parameters, arguments) \
    type __real_##name parameters;                         \
    type __wrap_##name parameters                          \
    {                                                      \
        fault_held[kind]--;                                \
        return __real_##name arguments;                    \
    }

#define FILE_OPERATION(name, parameters, arguments) FALLIBLE(FILES, 0, -1, int, name, parameters, arguments)

/* clang-format off */
FALLIBLE(HOST_MEMORY, 1, ENOMEM, int, posix_memalign, (void **out, size_t alignment, size_t size), (out, alignment, size))
FALLIBLE(HOST_MEMORY, 1, NULL, locale_t, newlocale, (int mask, const char *name, locale_t base), (mask, name, base))
FALLIBLE(THREADS, 1, EAGAIN, int, pthread_create,
         (pthread_t *out, const pthread_attr_t *attributes, void *(*start)(void *), void *argument),
         (out, attributes, start, argument))
FALLIBLE(FILES, 1, NULL, FILE *, fopen, (const char *path, const char *mode), (path, mode))
FALLIBLE(FILES, 1, NULL, DIR *, opendir, (const char *path), (path))
FALLIBLE(FILES, 1, MAP_FAILED, void *, mmap, (void *at, size_t size, int access, int flags, int file, off_t offset),
         (at, size, access, flags, file, offset))
FALLIBLE(FILES, 0, NULL, char *, realpath, (const char *path, char *out), (path, out))
FALLIBLE(FILES, 0, -1, ssize_t, write, (int file, const void *bytes, size_t size), (file, bytes, size))
FILE_OPERATION(fstat, (int file, struct stat *out), (file, out))
FILE_OPERATION(stat, (const char *path, struct stat *out), (path, out))
FILE_OPERATION(access, (const char *path, int mode), (path, mode))
FILE_OPERATION(mkdir, (const char *path, mode_t mode), (path, mode))
FILE_OPERATION(fsync, (int file), (file))
FILE_OPERATION(linkat, (int old, const char *from, int new, const char *to, int flags), (old, from, new, to, flags))
FILE_OPERATION(rename, (const char *from, const char *to), (from, to))
FILE_OPERATION(unlink, (const char *path), (path))
FILE_OPERATION(unlinkat, (int folder, const char *path, int flags), (folder, path, flags))

RELEASING(THREADS, int, pthread_join, (pthread_t thread, void **out), (thread, out))
RELEASING(FILES, int, fclose, (FILE *file), (file))
RELEASING(FILES, int, closedir, (DIR *folder), (folder))
RELEASING(FILES, int, munmap, (void *at, size_t size), (at, size))
/* clang-format on */

void __real_tn_free(void *memory);
void __wrap_tn_free(void *memory)
{
    fault_held[HOST_MEMORY] -= memory != NULL;
    __real_tn_free(memory);
}

void __real_freelocale(locale_t locale);
void __wrap_freelocale(locale_t locale)
{
    fault_held[HOST_MEMORY]--;
    __real_freelocale(locale);
}

int __real_open(const char *path, int flags, ...);
int __wrap_open(const char *path, int flags, ...)
{
    bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE;
    va_list rest;
    va_start(rest, flags);
    int mode = is_unnamed || flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    if (is_unnamed && fault_lacks_unnamed_files) {
        errno = EOPNOTSUPP;
        return -1;
    }
    int file = fault_strikes(FILES, "open") ? -1 : __real_open(path, flags, mode);
    fault_held[FILES] += file >= 0;
    return file;
}

/* As on Linux, the descriptor is gone even if this fails. */
int __real_close(int file);
int __wrap_close(int file)
{
    fault_held[FILES]--;
    int result = __real_close(file);
    return fault_strikes(FILES, "close") ? -1 : result;
}
