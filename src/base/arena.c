#include "base/arena.h"

#include <assert.h>
#include <limits.h>
#include <setjmp.h>
#include <string.h>

#include "base/cancel.h"
#include "base/fence.h"

#define SMALLEST_CHUNK ((size_t)16 << 10)
#define LARGEST_CHUNK ((size_t)256 << 10)
#define ITEM_ALIGNMENT 16

struct tn_arena_chunk {
    struct tn_arena_chunk *next;
    size_t bytes;
    _Alignas(ITEM_ALIGNMENT) char memory[];
};

struct tn_landing {
    jmp_buf jump;
    tenon_error *error;
    volatile tenon_status status;
};

void tn_arena_free(tn_arena *arena)
{
    /* The arena may itself lie in one of its chunks. */
    struct tn_arena_chunk *chunk = arena->chunks;
    *arena = (tn_arena){0};
    while (chunk) {
        struct tn_arena_chunk *next = chunk->next;
        tn_free(chunk);
        chunk = next;
    }
}

tenon_status tn_try(tn_arena *arena, void (*job)(void *argument), void *argument, tenon_error *error)
{
    struct tn_landing *outer = arena->landing;
    struct tn_landing landing = {.error = error, .status = TENON_OK};
    arena->landing = &landing;
    if (setjmp(landing.jump) == 0)
        job(argument);
    arena->landing = outer;
    return landing.status;
}

void tn_raise(tn_arena *arena, tenon_status status, const char *format, ...)
{
    tenon_error error;
    va_list arguments;
    va_start(arguments, format);
    tn_error_list(&error, status, format, arguments);
    va_end(arguments);
    tn_raise_error(arena, &error);
}

void tn_raise_error(tn_arena *arena, const tenon_error *error)
{
    struct tn_landing *landing = arena->landing;
    assert(landing && "an arena is used only under tn_try()");
    if (landing->error)
        *landing->error = *error;
    landing->status = error->status;
    longjmp(landing->jump, 1);
}

static char *add_chunk(tn_arena *arena, size_t bytes)
{
    tenon_error error;
    if (arena->is_cancellable && tn_check_cancelled(&error) != TENON_OK)
        tn_raise_error(arena, &error);
    if (arena->byte_limit && arena->bytes + bytes > arena->byte_limit)
        tn_raise(arena, TENON_OUT_OF_MEMORY, "it needs more than its limit of %.1f MB of memory",
                 (double)arena->byte_limit / 1e6);
    struct tn_arena_chunk *chunk = tn_allocate(sizeof *chunk + bytes);
    if (!chunk)
        tn_raise(arena, TENON_OUT_OF_MEMORY, "out of memory");
    chunk->next = arena->chunks;
    chunk->bytes = bytes;
    arena->chunks = chunk;
    arena->bytes += bytes;
    TN_FENCE_OFF(chunk->memory, bytes);
    return chunk->memory;
}

static void *hand_out(char *memory, size_t bytes)
{
    TN_LIFT_FENCE(memory, bytes);
    return memset(memory, 0, bytes);
}

void *tn_arena_allocate(tn_arena *arena, size_t count, size_t item_size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, item_size, &bytes) || bytes > SIZE_MAX / 2)
        tn_raise(arena, TENON_OUT_OF_MEMORY, "out of memory");
    bytes = (bytes / ITEM_ALIGNMENT + (bytes % ITEM_ALIGNMENT || !bytes)) * ITEM_ALIGNMENT + TN_FENCE_BYTES;
    if (bytes > arena->room) {
        if (bytes > SMALLEST_CHUNK / 2)
            return hand_out(add_chunk(arena, bytes), count * item_size);
        size_t chunk_bytes = arena->chunks ? 2 * arena->chunks->bytes : SMALLEST_CHUNK;
        if (chunk_bytes > LARGEST_CHUNK)
            chunk_bytes = LARGEST_CHUNK;
        arena->next = add_chunk(arena, chunk_bytes);
        arena->room = chunk_bytes;
    }
    char *memory = arena->next;
    arena->next += bytes;
    arena->room -= bytes;
    return hand_out(memory, count * item_size);
}

void *tn_arena_copy(tn_arena *arena, const void *items, size_t count, size_t item_size)
{
    void *copy = tn_arena_allocate(arena, count, item_size);
    return count ? memcpy(copy, items, count * item_size) : copy;
}

void *tn_arena_grow(tn_arena *arena, const void *items, int *capacity, size_t item_size)
{
    if (*capacity > INT_MAX / 2)
        tn_raise(arena, TENON_OUT_OF_MEMORY, "out of memory");
    int grown = *capacity ? 2 * *capacity : 4;
    void *moved = tn_arena_allocate(arena, (size_t)grown, item_size);
    if (*capacity)
        memcpy(moved, items, (size_t)*capacity * item_size);
    *capacity = grown;
    return moved;
}
