/* Winograd's method for 3x3 filters. A *tile* of 2x2 or 4x4 results needs a square of input two pixels
 * wider. Transformed, that square and the filter meet position by position, which takes 4/9 or 1/4 of the
 * multiplications, as one matrix product over the channels for each position.
 *
 * The transforms evaluate polynomials at 0, at infinity, and at ±1 for the small tile, or ±A and ±B for the
 * large. These points lose about a third as much to rounding as the usual ±1 and ±2. */
#include "device/cpu/isa/convolution.h"
#include "device/cpu/isa/multiply.h"

#define A 0.625f
#define B 1.5f

#define TAPS 3
#define MOST_SIDE 6

/* A block of tiles uses each weight this often, which hides its way from the last-level cache. Up to the
 * larger count stay in one block, so that the weights come from memory once. */
#define BLOCK_TILES (4 * TILE_ROWS)
#define MOST_BLOCK_TILES 64

/* ---- The transforms, along one axis ---- */

TEMPLATE vector plus_times(vector x, float factor, vector y)
{
    return vector_multiply_add(vector_of(factor), y, x);
}

TEMPLATE void transform_input(int tile, const vector *d, vector *out)
{
    if (tile == 2) {
        out[0] = d[2] - d[0];
        out[1] = d[2] + d[1];
        out[2] = d[2] - d[1];
        out[3] = d[3] - d[1];
        return;
    }
    vector even_a = plus_times(d[4], -B * B, d[2]), odd_a = plus_times(d[3], -B * B, d[1]);
    vector even_b = plus_times(d[4], -A * A, d[2]), odd_b = plus_times(d[3], -A * A, d[1]);
    out[0] = plus_times(plus_times(d[4], -A * A - B * B, d[2]), A * A * B * B, d[0]);
    out[1] = plus_times(even_a, A, odd_a);
    out[2] = plus_times(even_a, -A, odd_a);
    out[3] = plus_times(even_b, B, odd_b);
    out[4] = plus_times(even_b, -B, odd_b);
    out[5] = plus_times(plus_times(d[5], -A * A - B * B, d[3]), A * A * B * B, d[1]);
}

TEMPLATE vector filter_at(const vector *g, float point, float divisor)
{
    return plus_times(g[0], point, plus_times(g[1], point, g[2])) * (1 / divisor);
}

TEMPLATE void transform_filter(int tile, const vector *g, vector *out)
{
    out[0] = g[0] * (tile == 2 ? -1 : 1 / (A * A * B * B));
    out[tile + 1] = g[2];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float sign = side ? -1 : 1;
        out[1 + side] =
            tile == 2 ? filter_at(g, sign, 2) : filter_at(g, sign * A, 2 * A * A * (A * A - B * B));
        if (tile == 4)
            out[3 + side] = filter_at(g, sign * B, 2 * B * B * (B * B - A * A));
    }
}

TEMPLATE void transform_output(int tile, const vector *m, vector *out)
{
    vector even_a = m[1] + m[2], odd_a = m[1] - m[2];
    if (tile == 2) {
        out[0] = m[0] + even_a;
        out[1] = odd_a + m[3];
        return;
    }
    vector even_b = m[3] + m[4], odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = plus_times(odd_a * A, B, odd_b);
    out[2] = plus_times(even_a * (A * A), B * B, even_b);
    out[3] = plus_times(plus_times(m[5], A * A * A, odd_a), B * B * B, odd_b);
}

/* ---- The filter, packed as float32 [panel of out channels, position, in channel, PANEL_WIDTH] ---- */

static int positions_of(const tn_convolution *c)
{
    return (c->winograd_tile + 2) * (c->winograd_tile + 2);
}

static int64_t panel_floats(const tn_convolution *c)
{
    return positions_of(c) * c->in_channels * PANEL_WIDTH;
}

size_t tn_winograd_filter_bytes(const tn_convolution *c)
{
    return (size_t)(tn_divide_up(c->out_channels, PANEL_WIDTH) * panel_floats(c) * FLOAT_BYTES);
}

/* In place: the taps are at the first nine positions. */
TEMPLATE void transform_panel(int tile, float *panel, int64_t position_stride)
{
    const int side = tile + 2;
    for (float *at = panel; at < panel + position_stride; at += LANES) {
        vector taps[TAPS], columns[TAPS][MOST_SIDE], row[MOST_SIDE];
        UNROLLED_FOR (int x = 0; x < TAPS; x++) {
            UNROLLED_FOR (int y = 0; y < TAPS; y++)
                taps[y] = vector_load(at + (y * TAPS + x) * position_stride);
            transform_filter(tile, taps, columns[x]);
        }
        for (int y = 0; y < side; y++) {
            transform_filter(tile, (vector[]){columns[0][y], columns[1][y], columns[2][y]}, row);
            UNROLLED_FOR (int x = 0; x < side; x++)
                vector_store(at + (y * side + x) * position_stride, row[x]);
        }
    }
}

typedef struct packing_job {
    const tn_convolution *convolution;
    float *packed;
} packing_job;

static void pack_panel(void *argument, int64_t index, int worker)
{
    (void)worker;
    const packing_job *job = argument;
    const tn_convolution *c = job->convolution;
    float *panel = job->packed + index * panel_floats(c);
    int64_t columns = tn_min(c->out_channels - index * PANEL_WIDTH, PANEL_WIDTH), k = patch_length(c);
    tn_matrix filter = matrix_from((tn_matrix){c->filter, c->dtype, 1, k}, 0, index * PANEL_WIDTH);
    if (columns < PANEL_WIDTH)
        memset(panel, 0, (size_t)(k * PANEL_WIDTH * FLOAT_BYTES));
    tn_copy_matrix(panel, PANEL_WIDTH, &filter, k, columns);
    if (c->winograd_tile == 2)
        transform_panel(2, panel, c->in_channels * PANEL_WIDTH);
    else
        transform_panel(4, panel, c->in_channels * PANEL_WIDTH);
}

void tn_pack_winograd_filter(const tn_convolution *c, void *packed, tn_thread_pool *pool)
{
    tn_parallel_for(pool, tn_divide_up(c->out_channels, PANEL_WIDTH), pack_panel, &(packing_job){c, packed});
}

/* ---- Convolving ---- */

typedef struct winograd_job {
    const tn_convolution *convolution;
    int64_t tile_rows, tile_columns, tiles; /* the last counts those of every image */
    int64_t blocks, most_tiles, panels;

    /* A block's squares are [position, tile, in channel], and its sums [position, tile, PANEL_WIDTH]. */
    int64_t tile_stride, squares_stride, sums_stride;

    /* With too few blocks to go round, all the threads share each one's squares, and take a panel each. */
    bool shares_squares;
    tn_span shared_tiles;

    tn_rooms rooms;
    int64_t zeros;                   /* in the shared room */
    int64_t squares, sums, finished; /* in a worker's */
} winograd_job;

TEMPLATE void transform_square(int tile, const char *const *pixels, int64_t channel, int64_t lanes,
                               float *out, int64_t stride)
{
    const int side = tile + 2;
    vector line[MOST_SIDE], columns[MOST_SIDE][MOST_SIDE], row[MOST_SIDE];
    for (int x = 0; x < side; x++) {
        UNROLLED_FOR (int y = 0; y < side; y++)
            line[y] = vector_load_first_as(TN_F32, pixels[y * side + x] + channel * FLOAT_BYTES, lanes);
        transform_input(tile, line, columns[x]);
    }
    for (int y = 0; y < side; y++) {
        UNROLLED_FOR (int x = 0; x < side; x++)
            line[x] = columns[x][y];
        transform_input(tile, line, row);
        UNROLLED_FOR (int x = 0; x < side; x++) {
            FORGET_ORIGIN(out);
            vector_store(out, row[x]);
            out += y + x < 2 * side - 2 ? stride : 0;
        }
    }
}

TEMPLATE void transform_tile(int tile, const winograd_job *job, int64_t number, float *out)
{
    const tn_convolution *c = job->convolution;
    int64_t line = number / job->tile_columns, image = line / job->tile_rows, channel = 0;
    int64_t top = line % job->tile_rows * tile - c->padding[HEIGHT],
            left = number % job->tile_columns * tile - c->padding[WIDTH];
    const char *pixels[MOST_SIDE * MOST_SIDE];
    for (int row = 0; row < tile + 2; row++) {
        for (int column = 0; column < tile + 2; column++) {
            int64_t y = top + row, x = left + column, pixel = (image * c->in[HEIGHT] + y) * c->in[WIDTH] + x;
            bool is_inside = y >= 0 && y < c->in[HEIGHT] && x >= 0 && x < c->in[WIDTH];
            pixels[row * (tile + 2) + column] =
                is_inside ? (const char *)c->input + pixel * c->in_channels * FLOAT_BYTES
                          : shared_room(&job->rooms, job->zeros);
        }
    }
    for (; channel + LANES <= c->in_channels; channel += LANES)
        transform_square(tile, pixels, channel, LANES, out + channel, job->squares_stride);
    if (channel < c->in_channels)
        transform_square(tile, pixels, channel, c->in_channels - channel, out + channel, job->squares_stride);
}

static void transform_tiles(const winograd_job *job, tn_span tiles, float *squares)
{
    for (int64_t i = 0; i < tiles.count; i++) {
        if (job->convolution->winograd_tile == 2)
            transform_tile(2, job, tiles.first + i, squares + i * job->tile_stride);
        else
            transform_tile(4, job, tiles.first + i, squares + i * job->tile_stride);
    }
}

/* Writes [row of the tiles, pixel, PANEL_WIDTH]. */
TEMPLATE void finish_tiles(int tile, const winograd_job *job, const float *sums, int64_t count,
                           int64_t columns, float *out)
{
    const int side = tile + 2;
    int64_t stride = job->sums_stride;
    for (int64_t i = 0; i < count; i++) {
        for (int64_t column = 0; column < columns; column += LANES) {
            vector line[MOST_SIDE], rows[MOST_SIDE][MOST_SIDE], pixels[MOST_SIDE];
            const float *at = sums + i * PANEL_WIDTH + column;
            for (int y = 0; y < side; y++) {
                UNROLLED_FOR (int x = 0; x < side; x++)
                    line[x] = vector_load(at + (y * side + x) * stride);
                transform_output(tile, line, rows[y]);
            }
            for (int x = 0; x < tile; x++) {
                UNROLLED_FOR (int y = 0; y < side; y++)
                    line[y] = rows[y][x];
                transform_output(tile, line, pixels);
                UNROLLED_FOR (int y = 0; y < tile; y++)
                    vector_store(out + ((y * count + i) * tile + x) * PANEL_WIDTH + column, pixels[y]);
            }
        }
    }
}

/* A line of tiles at a time, less the pixels that lie beyond the result. */
static void deliver_tiles(const winograd_job *job, tn_span tiles, tn_span columns, const float *sums,
                          int worker)
{
    const tn_convolution *c = job->convolution;
    float *finished = worker_room(&job->rooms, worker, job->finished);
    int tile = c->winograd_tile;
    for (int64_t done = 0, count; done < tiles.count; done += count) {
        int64_t line = (tiles.first + done) / job->tile_columns,
                first = (tiles.first + done) % job->tile_columns;
        int64_t top = line % job->tile_rows * tile;
        count = tn_min(tiles.count - done, job->tile_columns - first);
        if (tile == 2)
            finish_tiles(2, job, sums + done * PANEL_WIDTH, count, columns.count, finished);
        else
            finish_tiles(4, job, sums + done * PANEL_WIDTH, count, columns.count, finished);
        for (int64_t y = 0; y < tn_min(tile, c->out[HEIGHT] - top); y++) {
            int64_t pixel = (line / job->tile_rows * c->out[HEIGHT] + top + y) * c->out[WIDTH] + first * tile;
            deliver(&c->result,
                    (tn_tile){finished + y * count * tile * PANEL_WIDTH, PANEL_WIDTH,
                              pixel * c->out_channels + columns.first, c->out_channels,
                              tn_min(count * tile, c->out[WIDTH] - first * tile), columns.count},
                    worker);
        }
    }
}

static void fetch_tiles_for_delivery(const winograd_job *job, tn_span tiles, tn_span columns)
{
    const tn_convolution *c = job->convolution;
    int tile = c->winograd_tile;
    for (int64_t number = tiles.first; number < tiles.first + tiles.count; number++) {
        int64_t line = number / job->tile_columns, left = number % job->tile_columns * tile;
        int64_t top = line / job->tile_rows * c->out[HEIGHT] + line % job->tile_rows * tile;
        for (int64_t y = top; y < top + tile; y++)
            fetch_for_delivery(&c->result, (y * c->out[WIDTH] + left) * c->out_channels + columns.first,
                               c->out_channels, tn_min(tile, c->out[WIDTH] - left), columns.count);
    }
}

static void convolve_panel(const winograd_job *job, tn_span tiles, const float *squares, int64_t panel,
                           int worker)
{
    const tn_convolution *c = job->convolution;
    tn_span columns = {panel * PANEL_WIDTH, tn_min(c->out_channels - panel * PANEL_WIDTH, PANEL_WIDTH)};
    int64_t step = c->in_channels * PANEL_WIDTH, share = tn_divide_up(tiles.count, positions_of(c));
    const float *weights = (const float *)c->packed_filter + panel * panel_floats(c);
    float *sums = worker_room(&job->rooms, worker, job->sums);
    tn_panel_product part = {
        .rows = tiles.count, .columns = columns.count, .depth = c->in_channels, .c_stride = PANEL_WIDTH};
    for (int position = 0; position < positions_of(c); position++, weights += step) {
        part.a = matrix_of_floats(squares + position * job->squares_stride, job->tile_stride);
        part.b = matrix_of_floats(weights, PANEL_WIDTH);
        part.c = sums + position * job->sums_stride;
        part.lookahead = lookahead_over(weights + step, step * FLOAT_BYTES,
                                        tn_divide_up(tiles.count, TILE_ROWS), part.depth);
        fetch_tiles_for_delivery(
            job, (tn_span){tiles.first + position * share, tn_min(share, tiles.count - position * share)},
            columns);
        tn_multiply_panel(&part);
    }
    deliver_tiles(job, tiles, columns, sums, worker);
}

static void convolve_block(void *argument, int64_t index, int worker)
{
    const winograd_job *job = argument;
    tn_span tiles = even_part(job->tiles, TILE_ROWS, job->blocks, index);
    float *squares = worker_room(&job->rooms, worker, job->squares);
    transform_tiles(job, tiles, squares);
    for (int64_t panel = 0; panel < job->panels; panel++)
        convolve_panel(job, tiles, squares, panel, worker);
}

static void transform_shared_tiles(void *argument, int64_t index, int worker)
{
    (void)worker;
    const winograd_job *job = argument;
    transform_tiles(job, (tn_span){job->shared_tiles.first + index, 1},
                    (float *)shared_room(&job->rooms, job->squares) + index * job->tile_stride);
}

static void convolve_shared_panel(void *argument, int64_t index, int worker)
{
    const winograd_job *job = argument;
    convolve_panel(job, job->shared_tiles, shared_room(&job->rooms, job->squares), index, worker);
}

/* An odd number of lines, so that positions do not compete for the same sets of the cache. */
static int64_t staggered(int64_t floats)
{
    const int64_t line = LINE_BYTES / FLOAT_BYTES;
    return (tn_divide_up(floats, line) | 1) * line;
}

bool tn_convolve_winograd(const tn_convolution *c, tn_team *team)
{
    int tile = c->winograd_tile, positions = positions_of(c);
    winograd_job job = {c, tn_divide_up(c->out[HEIGHT], tile), tn_divide_up(c->out[WIDTH], tile),
                        .panels = tn_divide_up(c->out_channels, PANEL_WIDTH),
                        .tile_stride = staggered(c->in_channels)};
    job.tiles = c->batch * job.tile_rows * job.tile_columns;
    int threads =
        threads_for(team, (double)job.tiles * positions * (double)c->in_channels * (double)c->out_channels);
    int64_t strips = tn_divide_up(job.tiles, TILE_ROWS), small_blocks = tn_divide_up(job.tiles, BLOCK_TILES);
    job.shares_squares = job.tiles <= MOST_BLOCK_TILES || (small_blocks < threads && job.panels > strips);
    job.blocks = job.shares_squares ? tn_divide_up(job.tiles, MOST_BLOCK_TILES)
                                    : tn_min(tn_round_up(job.tiles / BLOCK_TILES + 1, threads), strips);
    job.most_tiles = even_part(job.tiles, TILE_ROWS, job.blocks, 0).count;
    job.squares_stride = staggered(job.most_tiles * job.tile_stride);
    job.sums_stride = staggered(job.most_tiles * PANEL_WIDTH);

    job.zeros = claim_floats(&job.rooms.shared_bytes, 1, c->in_channels);
    job.squares = claim_floats(job.shares_squares ? &job.rooms.shared_bytes : &job.rooms.worker_bytes,
                               positions, job.squares_stride);
    job.sums = claim_floats(&job.rooms.worker_bytes, positions, job.sums_stride);
    job.finished = claim_floats(&job.rooms.worker_bytes, job.most_tiles * tile * tile, PANEL_WIDTH);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    memset(shared_room(&job.rooms, job.zeros), 0, (size_t)(c->in_channels * FLOAT_BYTES));
    if (!job.shares_squares)
        run_tasks(team, threads, job.blocks, convolve_block, &job);
    for (int64_t block = 0; job.shares_squares && block < job.blocks; block++) {
        job.shared_tiles = even_part(job.tiles, TILE_ROWS, job.blocks, block);
        run_tasks(team, threads, job.shared_tiles.count, transform_shared_tiles, &job);
        run_tasks(team, threads, job.panels, convolve_shared_panel, &job);
    }
    return true;
}
