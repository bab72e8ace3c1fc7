/* Convolution in which each channel is filtered by itself, over one or two axes.
 *
 * Image rows are often narrower than a vector, so the channels go along the vectors instead. A band of LANES
 * planes is transposed into a padded copy with one vector per pixel. There each tap is a fixed offset,
 * whatever the strides and dilations. The sums of LANES pixels are transposed back in registers. */
#include "device/cpu/isa/product.h"
#include "device/cpu/isa/routines.h"

enum { DEPTH, HEIGHT, WIDTH };

/* The padded copy of a band. Smaller ones stay in a nearer cache, but copy more rows twice. */
#define BAND_BYTES (96 << 10)

/* Beyond this, a copy with a vector per pixel takes more memory than it is worth. */
#define MAX_BAND_PIXELS (1 << 20)

/* Pixels summed together: enough to hide the latency of an addition. */
#define CHAINS (LANES < 8 ? LANES : 8)

typedef struct depthwise_job {
    const tn_convolution *convolution;
    int64_t taps;
    int64_t pitch; /* pixels in a padded row */
    int64_t bands, band_rows;
    int64_t channel_blocks, tasks;
    int64_t tile_stride;
    tn_rooms rooms;
    /* In the shared room, as byte offsets into the padded copy: of each tap, of each input pixel from the
     * start of a row on, and of each output pixel's first tap. */
    int64_t tap_offsets, input_offsets, output_offsets;
    int64_t padded, weights, tile; /* in a worker's room */
} depthwise_job;

/* The padded pixels that `count` outputs read along an axis. */
static int64_t extent(const tn_convolution *c, int axis, int64_t count)
{
    return tn_saturating_add(tn_saturating_multiply(count - 1, c->strides[axis]),
                             tn_saturating_multiply(c->kernel[axis] - 1, c->dilations[axis]) + 1);
}

static int64_t padded_width(const tn_convolution *c)
{
    return tn_max(extent(c, WIDTH, c->out[WIDTH]), tn_saturating_add(c->padding[WIDTH], c->in[WIDTH]));
}

bool tn_suits_depthwise(const tn_convolution *c)
{
    bool is_flat = c->in[DEPTH] == 1 && c->out[DEPTH] == 1 && c->kernel[DEPTH] == 1 && c->padding[DEPTH] == 0;
    return c->in_channels == c->groups && c->out_channels == c->groups && c->groups >= LANES / 4 && is_flat &&
           c->in[HEIGHT] > 0 && c->in[WIDTH] > 0 && c->kernel[HEIGHT] > 0 && c->kernel[WIDTH] > 0 &&
           c->padding[WIDTH] >= 0 &&
           tn_saturating_multiply(extent(c, HEIGHT, 1), padded_width(c)) <= MAX_BAND_PIXELS;
}

/* Transposes at most LANES pixels of at most LANES planes. */
TEMPLATE void copy_square(tn_dtype dtype, char *padded, const int32_t *offsets, tn_matrix planes,
                          int64_t channels, int64_t pixels)
{
    vector square[LANES];
    load_transposed(dtype, square, matrix_transposed(planes), pixels, channels);
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        if (i < pixels)
            vector_store(padded + offsets[i], square[i]);
}

/* The padding columns stay zero from one band to the next. */
static void copy_band(const depthwise_job *job, char *padded, tn_matrix planes, int64_t channels,
                      tn_span band)
{
    const tn_convolution *c = job->convolution;
    int64_t top = band.first * c->strides[HEIGHT] - c->padding[HEIGHT], rows = extent(c, HEIGHT, band.count);
    int64_t begin = tn_min(tn_max(-top, 0), rows), end = tn_max(tn_min(c->in[HEIGHT] - top, rows), begin);
    size_t row_bytes = (size_t)job->pitch * sizeof(vector);
    if (job->bands > 1) {
        memset(padded, 0, (size_t)begin * row_bytes);
        memset(padded + (size_t)end * row_bytes, 0, (size_t)(rows - end) * row_bytes);
    }
    padded += (size_t)begin * row_bytes;
    const int32_t *offsets = shared_room(&job->rooms, job->input_offsets);
    int64_t first = (top + begin) * c->in[WIDTH], bytes = element_bytes(c->dtype);
    for (int64_t i = 0, count = (end - begin) * c->in[WIDTH]; i < count; i += LANES) {
        tn_matrix square = planes;
        square.data += (first + i) * bytes;
        if (c->dtype == TN_F32 && channels == LANES && i + LANES <= count)
            copy_square(TN_F32, padded, offsets + i, square, LANES, LANES);
        else if (c->dtype == TN_F32)
            copy_square(TN_F32, padded, offsets + i, square, channels, tn_min(count - i, LANES));
        else
            copy_square(c->dtype, padded, offsets + i, square, channels, tn_min(count - i, LANES));
    }
}

/* Taps are taken `run` at a time, which must then be neighbours: their addresses need no arithmetic. */
TEMPLATE void sum_pixels(int run, vector sums[CHAINS], const char *padded, const int32_t *pixel_offsets,
                         const int32_t *tap_offsets, const vector *weights, int64_t taps)
{
    UNROLLED_FOR (int i = 0; i < CHAINS; i++)
        sums[i] = vector_zero();
    for (int64_t tap = 0; tap < taps; tap += run) {
        const char *under_tap = padded + tap_offsets[tap];
        UNROLLED_FOR (int i = 0; i < CHAINS; i++) {
            const char *pixel = under_tap + pixel_offsets[i];
            if (run > 1)
                FORGET_ORIGIN(pixel);
            UNROLLED_FOR (int j = 0; j < run; j++)
                sums[i] =
                    vector_multiply_add(weights[tap + j], vector_load(pixel + j * sizeof(vector)), sums[i]);
        }
    }
}

TEMPLATE void sum_band_by_runs(int run, const depthwise_job *job, float *tile, const char *padded,
                               const vector *weights, int64_t pixels)
{
    const int32_t *tap_offsets = shared_room(&job->rooms, job->tap_offsets);
    const int32_t *pixel_offsets = shared_room(&job->rooms, job->output_offsets);
    int64_t stride = job->tile_stride, taps = job->taps;
    for (int64_t first = 0; first < pixels; first += LANES) {
        vector square[LANES];
        UNROLLED_FOR (int i = 0; i < LANES; i += CHAINS)
            sum_pixels(run, square + i, padded, pixel_offsets + first + i, tap_offsets, weights,
                       first + i < pixels ? taps : 0);
        vector_transpose(square);
        vector_store_rows(tile + first, stride, square, LANES);
    }
}

static void sum_band(const depthwise_job *job, float *tile, const char *padded, const vector *weights,
                     int64_t pixels)
{
    const tn_convolution *c = job->convolution;
    switch (c->dilations[WIDTH] == 1 ? c->kernel[WIDTH] : 1) {
    case 3: sum_band_by_runs(3, job, tile, padded, weights, pixels); break;
    case 5: sum_band_by_runs(5, job, tile, padded, weights, pixels); break;
    case 7: sum_band_by_runs(7, job, tile, padded, weights, pixels); break;
    default: sum_band_by_runs(1, job, tile, padded, weights, pixels); break;
    }
}

static void load_weights(const depthwise_job *job, float *weights, tn_span channels)
{
    const tn_convolution *c = job->convolution;
    /* With one row to each group, a packed filter is dense. */
    tn_matrix filter = c->packed_filter ? matrix_of_floats(c->packed_filter, job->taps)
                                        : (tn_matrix){c->filter, c->dtype, job->taps, 1};
    filter = matrix_transposed(matrix_from(filter, channels.first, 0));
    tn_copy_matrix(weights, LANES, &filter, job->taps, channels.count);
}

static void convolve_bands(void *argument, int64_t index, int worker)
{
    const depthwise_job *job = argument;
    const tn_convolution *c = job->convolution;
    char *padded = worker_room(&job->rooms, worker, job->padded);
    float *weights = worker_room(&job->rooms, worker, job->weights),
          *tile = worker_room(&job->rooms, worker, job->tile);
    memset(padded, 0, (size_t)(extent(c, HEIGHT, job->band_rows) * job->pitch) * sizeof(vector));

    int64_t width = c->out[WIDTH], plane_pixels = c->out[HEIGHT] * width;
    tn_matrix input = {c->input, c->dtype, c->in[HEIGHT] * c->in[WIDTH], 1};
    tn_span share = even_part(c->batch * job->channel_blocks * job->bands, 1, job->tasks, index);
    for (int64_t i = share.first; i < share.first + share.count; i++) {
        int64_t block = i / job->bands, row = i % job->bands * job->band_rows;
        int64_t channel = block % job->channel_blocks * LANES,
                plane = block / job->channel_blocks * c->groups + channel;
        tn_span channels = {channel, tn_min(c->groups - channel, LANES)};
        tn_span band = {row, tn_min(c->out[HEIGHT] - row, job->band_rows)};
        if (row == 0 || i == share.first)
            load_weights(job, weights, channels);
        copy_band(job, padded, matrix_from(input, plane, 0), channels.count, band);
        sum_band(job, tile, padded, (const vector *)weights, band.count * width);
        deliver(&c->result,
                (tn_tile){tile, job->tile_stride, plane * plane_pixels + row * width, plane_pixels,
                          channels.count, band.count * width},
                worker);
    }
}

/* Lists a grid of pixels of the padded copy, and fills the list up to whole vectors with the first pixel. */
static void list_offsets(const depthwise_job *job, int64_t list, int64_t first, int64_t rows, int64_t columns,
                         const int64_t steps[])
{
    int32_t *offsets = shared_room(&job->rooms, list);
    int64_t pitch = job->pitch, row_step = steps[HEIGHT], column_step = steps[WIDTH];
    for (int64_t y = 0; y < rows; y++)
        for (int64_t x = 0; x < columns; x++)
            *offsets++ =
                (int32_t)((first + y * row_step * pitch + x * column_step) * (int64_t)sizeof(vector));
    memset(offsets, 0, LANES * sizeof *offsets);
}

bool tn_convolve_depthwise(const tn_convolution *c, tn_team *team)
{
    int64_t height = c->out[HEIGHT], width = c->out[WIDTH];
    depthwise_job job = {.convolution = c,
                         .taps = c->kernel[HEIGHT] * c->kernel[WIDTH],
                         .pitch = padded_width(c),
                         .channel_blocks = tn_divide_up(c->groups, LANES)};
    int64_t blocks = c->batch * job.channel_blocks;
    int threads =
        threads_for(team, (double)blocks * LANES * (double)(height * width) * 2 * (double)(job.taps + LANES));
    int64_t spare_rows = BAND_BYTES / (int64_t)sizeof(vector) / job.pitch - extent(c, HEIGHT, 1);
    int64_t most_rows = tn_max(spare_rows, extent(c, HEIGHT, 1) - 1) / c->strides[HEIGHT] + 1;
    job.band_rows =
        tn_divide_up(height, tn_max(tn_divide_up(height, most_rows), tn_divide_up(threads, blocks)));
    job.bands = tn_divide_up(height, job.band_rows);
    job.tasks = tn_min(threads, blocks * job.bands);
    /* An odd number of vectors keeps the tile's rows in different cache sets. */
    job.tile_stride = (tn_divide_up(job.band_rows * width, LANES) | 1) * LANES;

    int64_t padded_rows = extent(c, HEIGHT, job.band_rows), *shared = &job.rooms.shared_bytes;
    job.tap_offsets = claim_bytes(shared, job.taps + LANES, sizeof(int32_t));
    job.input_offsets = claim_bytes(shared, padded_rows * c->in[WIDTH] + LANES, sizeof(int32_t));
    job.output_offsets = claim_bytes(shared, job.band_rows * width + LANES, sizeof(int32_t));
    job.padded = claim_floats(&job.rooms.worker_bytes, padded_rows * job.pitch, LANES);
    job.weights = claim_floats(&job.rooms.worker_bytes, job.taps, LANES);
    job.tile = claim_floats(&job.rooms.worker_bytes, LANES, job.tile_stride);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    list_offsets(&job, job.tap_offsets, 0, c->kernel[HEIGHT], c->kernel[WIDTH], c->dilations);
    list_offsets(&job, job.input_offsets, c->padding[WIDTH], padded_rows, c->in[WIDTH], (int64_t[]){1, 1, 1});
    list_offsets(&job, job.output_offsets, 0, job.band_rows, width, c->strides);
    run_tasks(team, threads, job.tasks, convolve_bands, &job);
    return true;
}
