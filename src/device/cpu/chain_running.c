/* Running a chain: cutting a tile, or a range of points, into rectangles in which every operand is evenly
 * spaced. */
#include "base/integer.h"
#include "device/cpu/chain.h"
#include "device/cpu/interpreter.h"

/* A square, and how many of its loads may be transposed. */
#define SQUARE_ROWS 32
#define SQUARE_COLUMNS 64
#define MOST_TRANSPOSED 3

static bool is_transposed(const tn_bound_chain *bound, const tn_link *link)
{
    int64_t stride =
        link->source == TN_FROM_ACCESS ? bound->accesses[link->index].strides[bound->loop_count - 1] : 0;
    return stride != 0 && stride != 1;
}

/* Whether the link can reach its access, given the cross loop, which it may choose. */
static bool bind_access(tn_bound_chain *bound, const tn_link *link, const tn_frame *frame)
{
    const tn_access *access = &bound->chain->kernel->accesses[link->index];
    int64_t *strides = bound->accesses[link->index].strides;
    int64_t offset = tn_size_value(frame->bindings, access->position.offset);
    tn_size_values(frame->bindings, access->position.strides, bound->loop_count, strides);
    bound->accesses[link->index].data = (char *)frame->buffers[access->buffer] + offset * link->element_size;
    if (link->kind >= TN_LINK_STORE)
        return strides[bound->loop_count - 1] == 1;
    if (!is_transposed(bound, link))
        return true;
    for (int loop = 0; loop < bound->loop_count && bound->cross_loop < 0; loop++)
        bound->cross_loop = strides[loop] == 1 && bound->extents[loop] > 1 ? loop : -1;
    return link->element_size == sizeof(float) && bound->cross_loop >= 0 && strides[bound->cross_loop] == 1;
}

bool tn_bind_chain(tn_bound_chain *bound, const tn_chain *chain, const tn_block_routines *routines,
                   const tn_frame *frame)
{
    const tn_kernel *kernel = chain->kernel;
    bound->chain = chain;
    bound->routines = routines;
    bound->loop_count = kernel->loop_count;
    bound->cross_loop = -1;
    tn_size_values(frame->bindings, kernel->extents, kernel->loop_count, bound->extents);
    for (int loop = 0; loop < kernel->loop_count; loop++) {
        if (bound->extents[loop] == 0)
            return false;
    }
    int transposed_count = 0;
    for (const tn_link *link = chain->links.items; link < chain->links.items + chain->links.count; link++) {
        if (link->source == TN_FROM_ACCESS && !bind_access(bound, link, frame))
            return false;
        transposed_count += is_transposed(bound, link);
    }
    return transposed_count <= MOST_TRANSPOSED;
}

static void find_coordinates(const tn_bound_chain *bound, int64_t point, int64_t *coordinates)
{
    for (int loop = bound->loop_count - 1; loop > 0; loop--) {
        coordinates[loop] = point % bound->extents[loop];
        point /= bound->extents[loop];
    }
    coordinates[0] = point;
}

/* The tile starts at `coordinates`, and each of its rows is `row_step` further along `row_loop`. */
static void run_rectangle(const tn_bound_chain *bound, const tn_tile *tile, const int64_t *coordinates,
                          int row_loop, int64_t row_step)
{
    const tn_chain *chain = bound->chain;
    tn_link_place places[TN_MAX_LINKS];
    for (int i = 0; i < chain->links.count; i++) {
        const tn_link *link = &chain->links.items[i];
        int64_t size = link->element_size;
        if (link->source == TN_FROM_ACCESS) {
            const int64_t *strides = bound->accesses[link->index].strides;
            int64_t offset = 0;
            for (int loop = 0; loop < bound->loop_count; loop++)
                offset += coordinates[loop] * strides[loop];
            places[i] =
                (tn_link_place){bound->accesses[link->index].data + offset * size,
                                row_step * strides[row_loop] * size, strides[bound->loop_count - 1] * size};
        } else if (link->source == TN_FROM_RESULT) {
            places[i] = (tn_link_place){(char *)tile->values, tile->stride * size, size};
        } else {
            places[i] = (tn_link_place){(char *)&link->bits};
        }
    }
    _Alignas(TN_ALIGNMENT) float squares[MOST_TRANSPOSED][SQUARE_ROWS][SQUARE_COLUMNS];
    for (int i = 0, count = 0; bound->cross_loop >= 0 && i < chain->links.count; i++) {
        if (!is_transposed(bound, &chain->links.items[i]))
            continue;
        bound->routines->transpose(squares[count], SQUARE_COLUMNS, places[i].data,
                                   places[i].column_bytes / (int64_t)sizeof(float), tile->rows,
                                   tile->columns);
        places[i] = (tn_link_place){(char *)squares[count++], sizeof **squares, sizeof(float)};
    }
    bound->routines->run_chain(chain, places, tile->rows, tile->columns);
}

void tn_run_chain_on_tile(const tn_bound_chain *bound, const tn_tile *tile)
{
    int last = bound->loop_count - 1;
    int64_t length = bound->extents[last], at[TN_MAX_LOOPS];
    for (int64_t row = 0, column = 0; row < tile->rows && tile->columns > 0;) {
        tn_tile part = {tile->values ? tile->values + row * tile->stride + column : NULL, tile->stride,
                        .rows = tile->rows - row, .columns = tile->columns - column};
        find_coordinates(bound, tile->first + row * tile->pitch + column, at);
        int64_t room = length - at[last];
        if (column > 0 || part.columns > room) {
            /* The row crosses the end of the last loop. */
            part.rows = 1;
            part.columns = tn_min(part.columns, room);
            run_rectangle(bound, &part, at, last, 0);
        } else if (tile->pitch == length && last > 0) {
            part.rows = tn_min(part.rows, bound->extents[last - 1] - at[last - 1]);
            run_rectangle(bound, &part, at, last - 1, 1);
        } else {
            part.rows = part.rows > 1 ? tn_min(part.rows, (room - part.columns) / tile->pitch + 1) : 1;
            if (part.rows > 1 && tile->pitch == part.columns && tile->stride == part.columns) {
                run_rectangle(bound, &(tn_tile){part.values, .rows = 1, .columns = part.rows * part.columns},
                              at, last, 0);
            } else {
                run_rectangle(bound, &part, at, last, tile->pitch);
            }
        }
        column += part.columns;
        if (column == tile->columns) {
            row += part.rows;
            column = 0;
        }
    }
}

void tn_run_chain_on_points(const tn_bound_chain *bound, int64_t first, int64_t count)
{
    int64_t length = bound->extents[bound->loop_count - 1];
    int64_t head = tn_min(tn_round_up(first, length) - first, count), rows = (count - head) / length;
    int64_t done = head + rows * length;
    tn_run_chain_on_tile(bound, &(tn_tile){NULL, 0, first, length, 1, head});
    tn_run_chain_on_tile(bound, &(tn_tile){NULL, 0, first + head, length, rows, length});
    tn_run_chain_on_tile(bound, &(tn_tile){NULL, 0, first + done, length, 1, count - done});
}

static int64_t squares_along(const tn_bound_chain *bound, int loop)
{
    int64_t side = loop == bound->cross_loop       ? SQUARE_ROWS
                   : loop == bound->loop_count - 1 ? SQUARE_COLUMNS
                                                   : 1;
    return tn_divide_up(bound->extents[loop], side);
}

int64_t tn_count_chain_squares(const tn_bound_chain *bound)
{
    int64_t count = 1;
    for (int loop = 0; loop < bound->loop_count; loop++)
        count *= squares_along(bound, loop);
    return count;
}

void tn_run_chain_on_squares(const tn_bound_chain *bound, int64_t first, int64_t count)
{
    int last = bound->loop_count - 1, cross = bound->cross_loop;
    for (int64_t square = first; square < first + count; square++) {
        int64_t at[TN_MAX_LOOPS] = {0};
        for (int64_t loop = last, rest = square; loop >= 0; rest /= squares_along(bound, (int)loop--))
            at[loop] = rest % squares_along(bound, (int)loop);
        at[cross] *= SQUARE_ROWS;
        at[last] *= SQUARE_COLUMNS;
        tn_tile tile = {.rows = tn_min(bound->extents[cross] - at[cross], SQUARE_ROWS),
                        .columns = tn_min(bound->extents[last] - at[last], SQUARE_COLUMNS)};
        run_rectangle(bound, &tile, at, cross, 1);
    }
}

static void finish_tile(void *bound, const tn_tile *tile, int worker)
{
    (void)worker;
    tn_run_chain_on_tile(bound, tile);
}

tn_sink tn_chain_sink(tn_bound_chain *bound)
{
    tn_sink sink = {NULL, finish_tile, bound, .plain = tn_match_plain_finish(bound)};
    for (int i = 0; i < bound->chain->links.count && sink.array_count < TN_MAX_SINK_ARRAYS; i++) {
        const tn_link *link = &bound->chain->links.items[i];
        if (link->source != TN_FROM_ACCESS || !tn_strides_follow_points(bound->loop_count, bound->extents,
                                                                        bound->accesses[link->index].strides))
            continue;
        sink.arrays[sink.array_count].data = bound->accesses[link->index].data;
        sink.arrays[sink.array_count].is_written = link->kind >= TN_LINK_STORE;
        sink.arrays[sink.array_count++].element_size = link->element_size;
    }
    return sink;
}
