/* What the heavy routines share: dividing work among threads, scratch memory, and delivering results. */
#ifndef TN_DEVICE_CPU_ISA_WORK_H
#define TN_DEVICE_CPU_ISA_WORK_H

#include "device/cpu/heavy.h"
#include "device/cpu/isa/vector.h"

/* About three microseconds of multiply-adds: less than this does not repay waking another thread. */
#define WORK_PER_THREAD (8192.0 * LANES)

/* An element that is read for a single use takes as long as this many multiply-adds. */
enum { WORK_PER_READ = LANES / 2 };

static inline int threads_for(const tn_team *team, double multiply_adds)
{
    double useful = multiply_adds / WORK_PER_THREAD;
    int available = tn_thread_count(team->pool);
    return useful >= available ? available : useful >= 2 ? (int)useful : 1;
}

static inline void run_tasks(tn_team *team, int threads, int64_t count, tn_task *task, void *job)
{
    tn_watched_parallel_for(threads > 1 ? team->pool : NULL, &team->watch, count, task, job);
}

typedef struct tn_span {
    int64_t first, count;
} tn_span;

/* Part `index` of `total` cut into `parts`, as evenly as whole multiples of `unit` allow. */
static inline tn_span even_part(int64_t total, int64_t unit, int64_t parts, int64_t index)
{
    if (parts <= 1)
        return (tn_span){0, total};
    int64_t units = tn_divide_up(total, unit), each = units / parts, longer = units % parts;
    int64_t first = (index * each + tn_min(index, longer)) * unit;
    return (tn_span){first, tn_min((each + (index < longer)) * unit, total - first)};
}

/* The team's scratch memory, as one part that all workers share and one part for each. A routine first
 * claims its arrays, which gives their offsets, and then reserves the whole. */
typedef struct tn_rooms {
    int64_t shared_bytes, worker_bytes;
    char *memory;
    tn_watch *watch;
} tn_rooms;

static inline int64_t claim_bytes(int64_t *total, int64_t count, int64_t bytes_each)
{
    int64_t offset = *total, bytes = tn_saturating_multiply(count, bytes_each);
    *total = tn_saturating_add(offset, tn_saturating_add(bytes, TN_ALIGNMENT - 1)) & -(int64_t)TN_ALIGNMENT;
    return offset;
}

static inline int64_t claim_floats(int64_t *total, int64_t rows, int64_t columns)
{
    return claim_bytes(total, tn_saturating_multiply(rows, columns), FLOAT_BYTES);
}

static inline bool reserve_rooms(tn_rooms *rooms, tn_team *team, int threads)
{
    int64_t bytes = rooms->shared_bytes;
    claim_bytes(&bytes, threads > 1 ? tn_thread_count(team->pool) : 1, rooms->worker_bytes);
    if (!tn_scratch_reserve(&team->scratch, (size_t)bytes))
        return false;
    rooms->memory = team->scratch.memory;
    rooms->watch = &team->watch;
    return true;
}

/* For a task whose length its scratch memory does not bound, as when it sums along a broadcast axis. */
static inline bool is_cancelled(const tn_rooms *rooms, int worker)
{
    return tn_is_cancelled(rooms->watch, worker);
}

static inline void *shared_room(const tn_rooms *rooms, int64_t offset)
{
    return rooms->memory + offset;
}

static inline void *worker_room(const tn_rooms *rooms, int worker, int64_t offset)
{
    return rooms->memory + rooms->shared_bytes + worker * rooms->worker_bytes + offset;
}

/* Asks for what delivering a tile, of which only the place is given, will read and write. */
static inline void fetch_for_delivery(const tn_sink *sink, int64_t first, int64_t pitch, int64_t rows,
                                      int64_t columns)
{
    for (int i = 0; i < sink->array_count; i++) {
        int64_t size = sink->arrays[i].element_size;
        uintptr_t address = (uintptr_t)sink->arrays[i].data + (uintptr_t)(first * size);
        uintptr_t step = (uintptr_t)(pitch * size), end = address + (uintptr_t)(columns * size);
        for (; address < end; address += LINE_BYTES) {
            if (sink->arrays[i].is_written) {
                for (int64_t row = 0; row < rows; row++)
                    prefetch_to_write(address + (uintptr_t)row * step);
            } else {
                for (int64_t row = 0; row < rows; row++)
                    prefetch_to_l2(address + (uintptr_t)row * step);
            }
        }
    }
}

static inline void deliver(const tn_sink *sink, tn_tile tile, int worker)
{
    /* Whole rows that follow one another are cheaper to take as one. */
    if (tile.stride == tile.columns && tile.pitch == tile.columns && !sink->finish) {
        tile.columns *= tile.rows;
        tile.rows = 1;
    }
    if (sink->finish) {
        sink->finish(sink->closure, &tile, worker);
        return;
    }
    for (int64_t row = 0; row < tile.rows; row++)
        memcpy(sink->data + tile.first + row * tile.pitch, tile.values + row * tile.stride,
               (size_t)tile.columns * sizeof(float));
}

#endif
