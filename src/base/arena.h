/* Arenas: memory that is freed all at once, and the way out of a failed job.
 *
 * Parsing and compiling allocate at nearly every line, and either may find a fault at any depth. They run
 * inside tn_try() and own nothing but arena memory, so a failure, running out of memory included, can
 * jump straight back without leaking. Code under tn_try() must therefore hold no lock, file or other
 * memory across a call that can raise. */
#ifndef TN_BASE_ARENA_H
#define TN_BASE_ARENA_H

#include "base/error.h"
#include "base/memory.h"

/* A zeroed arena is empty and ready. One thread uses it at a time. */
typedef struct tn_arena {
    struct tn_arena_chunk *chunks;
    char *next;
    size_t room;
    struct tn_landing *landing; /* the innermost tn_try() */
    size_t bytes;               /* in its chunks */

    /* For work whose size a stranger's model decides. Either makes an allocation raise. */
    size_t byte_limit; /* or 0 */
    bool is_cancellable;
} tn_arena;

void tn_arena_free(tn_arena *arena);

/* Calls `job`, and returns TENON_OK or the status that it raised. Calls may nest. */
tenon_status tn_try(tn_arena *arena, void (*job)(void *argument), void *argument, tenon_error *error);

/* Leave the innermost tn_try(), with a new failure or with one that was caught or returned. */
TN_PRINTF(3) _Noreturn void tn_raise(tn_arena *arena, tenon_status status, const char *format, ...);
_Noreturn void tn_raise_error(tn_arena *arena, const tenon_error *error);

/* Zeroed memory for `count` items, aligned to 16 bytes. These raise if there is none. */
void *tn_arena_allocate(tn_arena *arena, size_t count, size_t item_size);
void *tn_arena_copy(tn_arena *arena, const void *items, size_t count, size_t item_size);

#define TN_NEW(arena, type, count) ((type *)tn_arena_allocate(arena, (size_t)(count), sizeof(type)))
#define TN_COPY(arena, items, count) tn_arena_copy(arena, items, (size_t)(count), sizeof *(items))

/* A growing array in an arena; zeroed, it is empty. Pushing may move the items. */
#define TN_LIST(type) \
    struct {          \
        type *items;  \
        int count;    \
        int capacity; \
    }

#define TN_PUSH(arena, list, ...)                                                                   \
    do {                                                                                            \
        __typeof__(*(list)->items) pushed_ = __VA_ARGS__;                                           \
        if ((list)->count == (list)->capacity)                                                      \
            (list)->items = tn_arena_grow(arena, (list)->items, &(list)->capacity, sizeof pushed_); \
        (list)->items[(list)->count++] = pushed_;                                                   \
    } while (0)

void *tn_arena_grow(tn_arena *arena, const void *items, int *capacity, size_t item_size);

#endif
