/* Convolutions in which each output channel reads one input channel. The lanes of a vector are neighbouring
 * channels of one pixel, so the input is read where it lies, and taps in the padding are simply left out.
 *
 * An input that is not float32, or whose channels each feed several outputs, is first copied into that form,
 * a task's rows at a time. */
#include "device/cpu/isa/convolution.h"

/* The most vectors of channels that are summed together, and the sums in flight that hide their latency. */
#define MOST_VECTORS 4
#define SUMS 8

/* A task's results are delivered from the first-level cache, in pieces of about this many. */
#define DELIVERED_ELEMENTS 2048

/* Channels are taken this many at a time, whose taps and weights then stay in the first-level cache. */
#define CHANNEL_BLOCK 128

/* Pixels whose place in the result is asked for at once. */
#define FETCHED_PIXELS 4

#define MOST_COPIED_BYTES (L2_BYTES / 2)

/* A packed filter is float32 [tap, out channel], with rows of whole vectors. */
static int64_t row_length(const tn_convolution *c)
{
    return tn_round_up(c->out_channels, LANES);
}

size_t tn_depthwise_filter_bytes(const tn_convolution *c)
{
    return (size_t)tn_saturating_multiply(volume(c->kernel), row_length(c) * FLOAT_BYTES);
}

void tn_pack_depthwise_filter(const tn_convolution *c, void *packed)
{
    int64_t taps = volume(c->kernel);
    if (tn_is_float(c->dtype)) {
        tn_copy_matrix(packed, row_length(c), &(tn_matrix){c->filter, c->dtype, 1, taps}, taps,
                       c->out_channels);
        return;
    }
    memset(packed, 0, tn_depthwise_filter_bytes(c));
    for (int64_t channel = 0; channel < c->out_channels; channel++) {
        int zero = tn_zero_point_at(&c->filter_zero, channel);
        for (int64_t tap = 0; tap < taps; tap++)
            ((float *)packed)[tap * row_length(c) + channel] =
                (float)(tn_byte_at(c->filter_dtype, c->filter, channel * taps + tap) - zero);
    }
}

typedef struct depthwise_job {
    const tn_convolution *convolution;
    const float *filter;
    int64_t bands, channel_parts; /* of output rows, in each image; and of the channels */
    bool copies_input;
    tn_rooms rooms;
    int64_t sums, input_copy; /* in a worker's room */
} depthwise_job;

/* The taps along an axis that meet the input, for the output pixel `at`. */
static tn_span taps_inside(const tn_convolution *c, int axis, int64_t at)
{
    int64_t start = at * c->strides[axis] - c->padding[axis], dilation = c->dilations[axis];
    int64_t first = start >= 0 ? 0 : dilation == 1 ? -start : tn_divide_up(-start, dilation);
    int64_t room = tn_max(c->in[axis] - start, 0), end = dilation == 1 ? room : tn_divide_up(room, dilation);
    return (tn_span){first, tn_max(tn_min(end, c->kernel[axis]) - first, 0)};
}

/* Neighbouring output pixels that have the same taps. Distances are in bytes. */
typedef struct stretch {
    const char *input, *filter; /* at the first tap */
    float *out;
    int64_t tap_rows, tap_columns;
    int64_t to_next_pixel, to_next_tap, to_next_tap_row;
    int64_t filter_tap_bytes, filter_row_bytes, out_stride;
} stretch;

/* The one vector may be partial, of `lanes` channels. */
TEMPLATE void sum_pixels(int pixels, int vectors, int64_t lanes, const stretch *s, int64_t pixel,
                         int64_t channel)
{
    vector sums[SUMS] = {{0}};
    const int64_t to_next_pixel = s->to_next_pixel, out_stride = s->out_stride;
    const char *row = s->input + pixel * to_next_pixel + channel * FLOAT_BYTES;
    const char *filter_row = s->filter + channel * FLOAT_BYTES;
    for (int64_t y = s->tap_rows; y > 0; y--, row += s->to_next_tap_row, filter_row += s->filter_row_bytes) {
        const char *tap = row, *weights = filter_row;
        for (int64_t x = s->tap_columns; x > 0; x--, tap += s->to_next_tap, weights += s->filter_tap_bytes) {
            const char *at = tap;
            UNROLLED_FOR (int p = 0; p < pixels; p++) {
                FORGET_ORIGIN(at);
                UNROLLED_FOR (int v = 0; v < vectors; v++)
                    sums[p * vectors + v] =
                        vector_multiply_add(vector_load_first_as(TN_F32, at + v * VECTOR_BYTES, lanes),
                                            vector_load(weights + v * VECTOR_BYTES), sums[p * vectors + v]);
                at += p + 1 < pixels ? to_next_pixel : 0;
            }
        }
    }
    float *out = s->out + pixel * out_stride + channel;
    UNROLLED_FOR (int p = 0; p < pixels; p++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            vector_store(out + p * out_stride + v * LANES, sums[p * vectors + v]);
}

TEMPLATE void sum_channels(int pixels, const stretch *s, int64_t pixel, int64_t channels)
{
    const int vectors = SUMS / pixels;
    int64_t channel = 0;
    for (; channel + vectors * LANES <= channels; channel += vectors * LANES)
        sum_pixels(pixels, vectors, LANES, s, pixel, channel);
    if (vectors > MOST_VECTORS && channel + MOST_VECTORS * LANES <= channels) {
        sum_pixels(pixels, MOST_VECTORS, LANES, s, pixel, channel);
        channel += MOST_VECTORS * LANES;
    }
    for (; channel < channels; channel += LANES)
        sum_pixels(pixels, 1, tn_min(channels - channel, LANES), s, pixel, channel);
}

static __attribute__((noinline)) void sum_stretch(const stretch *s, int64_t pixels, int64_t channels)
{
    int64_t pixel = 0;
    for (; pixel + 4 <= pixels; pixel += 4)
        sum_channels(4, s, pixel, channels);
    for (; pixel < pixels; pixel++)
        sum_channels(1, s, pixel, channels);
}

/* Sums of bytes are whole numbers that float32 holds exactly. */
static void turn_into_integers(float *sums, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        vector_store(sums + i, (vector) __builtin_convertvector(vector_load(sums + i), vector_integers));
}

/* What a task has of the input: float32 rows of one image from `first_row` on, with a channel for each
 * output.
 */
typedef struct band {
    const char *input;
    int64_t image, first_row;
    int worker;
} band;

static void convolve_row(const depthwise_job *job, const band *b, int64_t y, tn_span channels)
{
    const tn_convolution *c = job->convolution;
    int64_t pixel_bytes = c->out_channels * FLOAT_BYTES, stride = tn_round_up(channels.count, LANES),
            width = c->out[WIDTH];
    int64_t most_pixels = tn_round_up(tn_divide_up(DELIVERED_ELEMENTS, stride), TILE_ROWS * 2);
    float *sums = worker_room(&job->rooms, b->worker, job->sums);
    tn_span tap_rows = taps_inside(c, HEIGHT, y);
    int64_t in_y = y * c->strides[HEIGHT] - c->padding[HEIGHT] + tap_rows.first * c->dilations[HEIGHT];
    int64_t reach = (c->kernel[WIDTH] - 1) * c->dilations[WIDTH],
            slack = c->in[WIDTH] + c->padding[WIDTH] - reach;
    int64_t inner_end = tn_divide_up(tn_max(slack, 0), c->strides[WIDTH]);
    stretch s = {.to_next_pixel = c->strides[WIDTH] * pixel_bytes,
                 .to_next_tap = c->dilations[WIDTH] * pixel_bytes,
                 .to_next_tap_row = c->dilations[HEIGHT] * c->in[WIDTH] * pixel_bytes,
                 .filter_tap_bytes = row_length(c) * FLOAT_BYTES,
                 .filter_row_bytes = c->kernel[WIDTH] * row_length(c) * FLOAT_BYTES,
                 .out_stride = stride};
    for (int64_t first = 0; first < width; first += most_pixels) {
        int64_t end = tn_min(first + most_pixels, width);
        int64_t result = ((b->image * c->out[HEIGHT] + y) * width + first) * c->out_channels + channels.first;
        for (int64_t x = first, count; x < end; x += count) {
            tn_span taps = taps_inside(c, WIDTH, x);
            int64_t in_x = x * c->strides[WIDTH] - c->padding[WIDTH] + taps.first * c->dilations[WIDTH];
            count = taps.count == c->kernel[WIDTH] ? tn_min(tn_min(inner_end, end) - x, FETCHED_PIXELS) : 1;
            s.tap_columns = taps.count;
            s.tap_rows = taps.count ? tap_rows.count : 0;
            int64_t pixel = s.tap_rows ? (in_y - b->first_row) * c->in[WIDTH] + in_x : 0;
            int64_t tap = s.tap_rows ? tap_rows.first * c->kernel[WIDTH] + taps.first : 0;
            s.input = b->input + pixel * pixel_bytes + channels.first * FLOAT_BYTES;
            s.filter = (const char *)(job->filter + tap * row_length(c) + channels.first);
            s.out = sums + (x - first) * stride;
            fetch_for_delivery(&c->result, result + (x - first) * c->out_channels, c->out_channels, count,
                               channels.count);
            sum_stretch(&s, count, channels.count);
        }
        if (!tn_is_float(c->dtype))
            turn_into_integers(sums, (end - first) * stride);
        deliver(&c->result, (tn_tile){sums, stride, result, c->out_channels, end - first, channels.count},
                b->worker);
    }
}

TEMPLATE vector load_centred(tn_dtype dtype, const char *from, float zero)
{
    return tn_is_float(dtype) ? vector_load_as(dtype, from)
                              : __builtin_convertvector(vector_load_bytes(dtype, from), vector) - zero;
}

TEMPLATE void widen_as(tn_dtype dtype, float *out, const char *from, int64_t count, float zero)
{
    int64_t size = tn_is_float(dtype) ? element_bytes(dtype) : 1, i = 0;
    for (; i + LANES <= count; i += LANES)
        vector_store(out + i, load_centred(dtype, from + i * size, zero));
    char rest[sizeof(vector)] = {0};
    memcpy(rest, from + i * size, (size_t)((count - i) * size));
    vector_store(out + i, load_centred(dtype, rest, zero));
}

static void copy_input(const tn_convolution *c, float *out, const char *from, int64_t pixels)
{
    int64_t count = pixels * c->in_channels, copies = c->out_channels / c->in_channels;
    float zero = tn_is_float(c->dtype) ? 0 : (float)tn_zero_point_at(&c->input_zero, 0);
    switch (c->dtype) {
    case TN_F16: widen_as(TN_F16, out, from, count, zero); break;
    case TN_BF16: widen_as(TN_BF16, out, from, count, zero); break;
    case TN_I8: widen_as(TN_I8, out, from, count, zero); break;
    case TN_U8: widen_as(TN_U8, out, from, count, zero); break;
    default: widen_as(TN_F32, out, from, count, zero); break;
    }
    for (int64_t i = count - 1; copies > 1 && i >= 0; i--) {
        for (int64_t copy = copies - 1; copy >= 0; copy--)
            out[i * copies + copy] = out[i];
    }
}

static tn_span input_rows_of(const tn_convolution *c, tn_span rows)
{
    int64_t first = rows.first * c->strides[HEIGHT] - c->padding[HEIGHT];
    int64_t end =
        first + (rows.count - 1) * c->strides[HEIGHT] + (c->kernel[HEIGHT] - 1) * c->dilations[HEIGHT] + 1;
    first = tn_min(tn_max(first, 0), c->in[HEIGHT]);
    return (tn_span){first, tn_max(tn_min(end, c->in[HEIGHT]) - first, 0)};
}

static void convolve_band(void *argument, int64_t index, int worker)
{
    const depthwise_job *job = argument;
    const tn_convolution *c = job->convolution;
    tn_span channels =
        even_part(c->out_channels, CHANNEL_BLOCK / 2, job->channel_parts, index % job->channel_parts);
    index /= job->channel_parts;
    int64_t image = index / job->bands;
    tn_span rows = even_part(c->out[HEIGHT], 1, job->bands, index % job->bands),
            read = input_rows_of(c, rows);
    const char *input = (const char *)c->input + (image * c->in[HEIGHT] + read.first) * c->in[WIDTH] *
                                                     c->in_channels * (int64_t)tenon_dtype_size(c->dtype);
    if (job->copies_input) {
        float *copy = worker_room(&job->rooms, worker, job->input_copy);
        copy_input(c, copy, input, read.count * c->in[WIDTH]);
        input = (const char *)copy;
    }
    band b = {input, image, read.first, worker};
    for (int64_t first = channels.first, end = first + channels.count; first < end; first += CHANNEL_BLOCK) {
        for (int64_t y = rows.first; y < rows.first + rows.count; y++)
            convolve_row(job, &b, y, (tn_span){first, tn_min(end - first, CHANNEL_BLOCK)});
    }
}

bool tn_convolve_depthwise(const tn_convolution *c, tn_team *team)
{
    double results = (double)c->batch * (double)volume(c->out) * (double)c->out_channels;
    int threads = threads_for(team, results * (double)(2 * volume(c->kernel) + WORK_PER_READ));
    int64_t row_elements = tn_saturating_multiply(c->in[WIDTH], c->out_channels);
    depthwise_job job = {c, c->packed_filter,
                         .copies_input = c->dtype != TN_F32 || c->out_channels != c->in_channels};
    /* Threads divide a small image by its channels, as the product before it did. */
    bool is_small = !job.copies_input && c->batch * volume(c->out) * 8 < c->out_channels;
    job.channel_parts = is_small ? tn_min(threads, tn_divide_up(c->out_channels, CHANNEL_BLOCK / 2)) : 1;
    job.bands = tn_divide_up(threads, c->batch * job.channel_parts);
    if (job.copies_input)
        job.bands = tn_max(job.bands, tn_saturating_multiply(c->in[HEIGHT], row_elements) /
                                          (MOST_COPIED_BYTES / FLOAT_BYTES));
    job.bands = tn_min(job.bands, c->out[HEIGHT]);

    int64_t band_reach = (tn_divide_up(c->out[HEIGHT], job.bands) - 1) * c->strides[HEIGHT] +
                         (c->kernel[HEIGHT] - 1) * c->dilations[HEIGHT] + 1;
    int64_t copied =
        job.copies_input ? tn_saturating_multiply(tn_min(band_reach, c->in[HEIGHT]), row_elements) : 0;
    int64_t filter =
        claim_bytes(&job.rooms.shared_bytes, !c->packed_filter, (int64_t)tn_depthwise_filter_bytes(c));
    job.sums =
        claim_floats(&job.rooms.worker_bytes, 1, DELIVERED_ELEMENTS + (2 * TILE_ROWS + 1) * CHANNEL_BLOCK);
    job.input_copy = claim_floats(&job.rooms.worker_bytes, 1, tn_saturating_add(copied, LANES));
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    if (!c->packed_filter) {
        job.filter = shared_room(&job.rooms, filter);
        tn_pack_depthwise_filter(c, shared_room(&job.rooms, filter));
    }
    run_tasks(team, threads, c->batch * job.bands * job.channel_parts, convolve_band, &job);
    return true;
}
