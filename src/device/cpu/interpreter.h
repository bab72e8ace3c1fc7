/* Running a script on one thread: over a range of a kernel's points, or of its rows. */
#ifndef TN_DEVICE_CPU_INTERPRETER_H
#define TN_DEVICE_CPU_INTERPRETER_H

#include "device/cpu/script.h"
#include "device/cpu/team.h"
#include "device/device.h"

/* A place, with this run's sizes. */
typedef struct tn_bound_place {
    char *memory;
    int64_t offset, strides[TN_MAX_LOOPS];
    bool is_flat; /* a block's elements are evenly spaced, whichever loops it spans */
} tn_bound_place;

/* An array that a sweep goes through only once, and that is therefore fetched ahead of it. */
typedef struct tn_stream_place {
    const tn_bound_place *place;
    int64_t element_size;
} tn_stream_place;

#define TN_MAX_STREAMS 8

/* A script with all that it needs of a run, so that workers evaluate no sizes. */
typedef struct tn_bound_script {
    const tn_script *script;
    const tn_block_routines *routines;
    tn_watch *watch;
    int loop_count, outer_count;
    int64_t extents[TN_MAX_LOOPS];
    int64_t rows, columns;
    int first_block_loop, last_block_loop;
    int64_t block_size, slot_bytes;
    tn_bound_place *places;
    int stream_count;
    tn_stream_place streams[TN_MAX_STREAMS];
    char *workers;
    int64_t worker_bytes;
    bool started[TN_MAX_THREADS];
} tn_bound_script;

/* `scratch` holds the places and every worker's values, until it is next used. False if there is no memory.
 */
bool tn_bind_script(tn_bound_script *bound, const tn_script *script, const tn_block_routines *routines,
                    const tn_frame *frame, tn_team *team, tn_scratch *scratch);

/* Whether the elements of a place are adjacent, in the order of the points. */
bool tn_strides_follow_points(int loop_count, const int64_t *extents, const int64_t *strides);

/* Has the first stage fetch its next block while it computes. That repays itself only when whole arrays are
 * swept, and they are too large for the nearer caches. */
void tn_fetch_ahead(tn_bound_script *bound);

/* For a kernel with no reductions. `results` are the heavy step's at these points, if it is an epilogue, and
 * `out` takes its values, if it stores none. */
void tn_run_points(tn_bound_script *bound, int worker, int64_t first, int64_t count, const float *results,
                   float *out);

void tn_run_rows(tn_bound_script *bound, int worker, int64_t first, int64_t count);

/* One stage of one piece of a row, for a script that sweeps along rows. `totals` has `piece_count` elements
 * for each of the kernel's instructions: the earlier stages' are read, and this piece's are written. */
typedef struct tn_row_piece {
    int64_t row;
    int piece, piece_count, stage;
    tn_scalar *totals;
} tn_row_piece;

void tn_run_row_piece(tn_bound_script *bound, int worker, const tn_row_piece *piece);

/* Once the workers are done: sets `fault` to the first that they met, unless it has happened already. */
void tn_collect_fault(const tn_bound_script *bound, int worker_count, tn_fault *fault);

#endif
