/* Convolutions whose groups have too few outputs to fill a vector, as depthwise ones do. The lanes are
 * neighbouring output channels of one pixel, whatever their groups, and taps in the padding are left out.
 *
 * If each output channel reads its own float32 input channel, the input is read where it lies. Otherwise a
 * task first *spreads* its part of it: as float32 [pixel, member of the group, output channel]. The members
 * then count as more taps. */
#include "device/cpu/isa/convolution.h"
#include "device/cpu/isa/plain_finish.h"

/* The sums in flight that hide their latency, and the pixels that share a vector of weights. */
#define SUMS 8
#define SHARING_PIXELS 4

/* Channels are taken this many at a time, whose taps and weights then stay in the first-level cache. So do
 * their results, which are delivered in pieces of about this many. */
#define CHANNEL_BLOCK 128
#define DELIVERED_ELEMENTS 2048

#define MOST_EDGE_BYTES (L2_BYTES / 4)
#define MOST_SPREAD_FLOATS (L2_BYTES / 2 / FLOAT_BYTES)

static int64_t members_of(const tn_convolution *c)
{
    return c->in_channels / c->groups;
}

/* ---- The filter, packed as float32 [tap, member, out channel], with rows of whole vectors ---- */

static int64_t row_length(const tn_convolution *c)
{
    return tn_round_up(c->out_channels, LANES);
}

size_t tn_depthwise_filter_bytes(const tn_convolution *c)
{
    return (size_t)tn_saturating_multiply(patch_length(c), row_length(c) * FLOAT_BYTES);
}

void tn_pack_depthwise_filter(const tn_convolution *c, void *packed)
{
    int64_t k = patch_length(c);
    if (tn_is_float(c->dtype)) {
        tn_copy_matrix(packed, row_length(c), &(tn_matrix){c->filter, c->dtype, 1, k}, k, c->out_channels);
        return;
    }
    memset(packed, 0, tn_depthwise_filter_bytes(c));
    for (int64_t channel = 0; channel < c->out_channels; channel++) {
        int zero = tn_zero_point_at(&c->filter_zero, channel);
        for (int64_t i = 0; i < k; i++)
            ((float *)packed)[i * row_length(c) + channel] =
                (float)(tn_byte_at(c->filter_dtype, c->filter, channel * k + i) - zero);
    }
}

/* ---- Summing ---- */

/* Neighbouring output pixels that have the same taps. Steps are in bytes, from one tap to the next. */
typedef struct stretch {
    const char *input, *filter; /* at the first tap */
    float *out;
    int64_t taps[TN_MAX_SPATIAL_RANK], input_steps[TN_MAX_SPATIAL_RANK], filter_steps[TN_MAX_SPATIAL_RANK];
    int64_t to_next_pixel, out_stride;
    const tn_plain_finish *finish; /* if set, the sums go through it to the result, and not to `out` */
    int64_t first_result, first_channel, pitch;
} stretch;

TEMPLATE void add_row_of_taps(int pixels, int vectors, int64_t lanes, vector *sums, const stretch *s,
                              const char *tap, const char *weights)
{
    const int64_t to_next_pixel = s->to_next_pixel;
    for (int64_t x = s->taps[WIDTH]; x > 0;
         x--, tap += s->input_steps[WIDTH], weights += s->filter_steps[WIDTH]) {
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

/* A lone vector may be partial, of `lanes` channels. */
TEMPLATE void sum_pixels(int pixels, int vectors, int64_t lanes, const stretch *s, int64_t channel)
{
    vector sums[SUMS] = {{0}};
    for (int64_t z = 0; z < s->taps[DEPTH]; z++) {
        const char *row = s->input + z * s->input_steps[DEPTH] + channel * FLOAT_BYTES;
        const char *weights = s->filter + z * s->filter_steps[DEPTH] + channel * FLOAT_BYTES;
        for (int64_t y = s->taps[HEIGHT]; y > 0;
             y--, row += s->input_steps[HEIGHT], weights += s->filter_steps[HEIGHT])
            add_row_of_taps(pixels, vectors, lanes, sums, s, row, weights);
    }
    if (s->finish) {
        finish_plainly(pixels, vectors, sums, s->finish, s->first_result + channel,
                       s->first_channel + channel, s->pitch);
        return;
    }
    float *out = s->out + channel;
    const int64_t out_stride = s->out_stride;
    UNROLLED_FOR (int p = 0; p < pixels; p++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            vector_store(out + p * out_stride + v * LANES, sums[p * vectors + v]);
}

TEMPLATE void sum_channels(int pixels, const stretch *s, int64_t channels)
{
    const int vectors = SUMS / pixels;
    int64_t channel = 0;
    for (; channel + vectors * LANES <= channels; channel += vectors * LANES)
        sum_pixels(pixels, vectors, LANES, s, channel);
    if (vectors > 2 && channel + vectors / 2 * LANES <= channels) {
        sum_pixels(pixels, vectors / 2, LANES, s, channel);
        channel += vectors / 2 * LANES;
    }
    for (; channel < channels; channel += LANES)
        sum_pixels(pixels, 1, tn_min(channels - channel, LANES), s, channel);
}

/* Inlined, it would lose its registers to the caller's loops. */
static __attribute__((noinline)) void sum_stretch(const stretch *s, int64_t pixels, int64_t channels)
{
    if (pixels == SHARING_PIXELS)
        sum_channels(SHARING_PIXELS, s, channels);
    else if (pixels == 2)
        sum_channels(2, s, channels);
    else
        sum_channels(1, s, channels);
}

/* Sums of bytes are whole numbers that float32 holds exactly. */
static void turn_into_integers(float *sums, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        vector_store(sums + i, (vector) __builtin_convertvector(vector_load(sums + i), vector_integers));
}

/* ---- Rows ---- */

typedef struct depthwise_job {
    const tn_convolution *convolution;
    const char *filter;
    bool spreads;
    int outer; /* the axis along which an image is cut into bands. A *slab* is what lies at one place on it */
    int64_t bands, channel_parts;
    int64_t pixel_steps[TN_MAX_SPATIAL_RANK]; /* in bytes, of the input as it is read */
    stretch steps;
    tn_rooms rooms;
    int64_t sums, spread, widened; /* in a worker's room */
} depthwise_job;

/* The taps along an axis that meet the input, for the output pixel `at`. */
static tn_span taps_inside(const tn_convolution *c, int axis, int64_t at)
{
    int64_t start = at * c->strides[axis] - c->padding[axis], dilation = c->dilations[axis];
    int64_t first = start >= 0 ? 0 : dilation == 1 ? -start : tn_divide_up(-start, dilation);
    int64_t room = tn_max(c->in[axis] - start, 0), end = dilation == 1 ? room : tn_divide_up(room, dilation);
    return (tn_span){first, tn_max(tn_min(end, c->kernel[axis]) - first, 0)};
}

/* Where the first of these taps is, in bytes along their axis. */
static int64_t input_offset(const depthwise_job *job, int axis, int64_t at, tn_span taps)
{
    const tn_convolution *c = job->convolution;
    return taps.count ? (at * c->strides[axis] - c->padding[axis] + taps.first * c->dilations[axis]) *
                            job->pixel_steps[axis]
                      : 0;
}

/* What a task has of the input: one image, less `skipped_bytes` at its start. */
typedef struct band {
    const char *input;
    int64_t image, skipped_bytes;
    int worker;
} band;

static void convolve_row(const depthwise_job *job, const band *b, int64_t line, tn_span channels)
{
    const tn_convolution *c = job->convolution;
    int64_t width = c->out[WIDTH], members = members_of(c),
            at[] = {line / c->out[HEIGHT], line % c->out[HEIGHT]};
    int64_t input = channels.first * FLOAT_BYTES - b->skipped_bytes, filter = channels.first * FLOAT_BYTES;
    stretch s = job->steps;
    for (int axis = DEPTH; axis < WIDTH; axis++) {
        tn_span taps = taps_inside(c, axis, at[axis]);
        s.taps[axis] = taps.count;
        input += input_offset(job, axis, at[axis], taps);
        filter += taps.count ? taps.first * s.filter_steps[axis] : 0;
    }
    s.out_stride = tn_round_up(channels.count, LANES);
    s.first_channel = channels.first;
    s.pitch = c->out_channels;
    bool is_plain =
        tn_is_float(c->dtype) && channels.count % LANES == 0 && finishes_plainly(&c->result, s.pitch);
    s.finish = is_plain ? &c->result.plain : NULL;
    float *sums = worker_room(&job->rooms, b->worker, job->sums);
    int64_t most_pixels = tn_round_up(tn_divide_up(DELIVERED_ELEMENTS, s.out_stride), 2 * TILE_ROWS);
    int64_t slack = c->in[WIDTH] + c->padding[WIDTH] - (c->kernel[WIDTH] - 1) * c->dilations[WIDTH];
    int64_t inner_end = tn_divide_up(tn_max(slack, 0), c->strides[WIDTH]);
    for (int64_t first = 0; first < width; first += most_pixels) {
        int64_t end = tn_min(first + most_pixels, width);
        int64_t result =
            (b->image * volume(c->out) + line * width + first) * c->out_channels + channels.first;
        for (int64_t x = first, count; x < end; x += count) {
            tn_span taps = taps_inside(c, WIDTH, x);
            int64_t alike = taps.count == c->kernel[WIDTH] ? tn_min(inner_end, end) - x : 1;
            bool has_taps = taps.count && s.taps[HEIGHT] && s.taps[DEPTH];
            count = alike >= SHARING_PIXELS ? SHARING_PIXELS : tn_min(alike, 2);
            s.taps[WIDTH] = taps.count * members;
            s.input = b->input + (has_taps ? input + input_offset(job, WIDTH, x, taps) : 0);
            s.filter = job->filter + (has_taps ? filter + taps.first * members * s.filter_steps[WIDTH] : 0);
            s.out = sums + (x - first) * s.out_stride;
            s.first_result = result + (x - first) * s.pitch;
            fetch_for_delivery(&c->result, s.first_result + (is_plain ? 2 * SHARING_PIXELS * s.pitch : 0),
                               s.pitch, count, channels.count);
            sum_stretch(&s, count, channels.count);
        }
        if (is_plain)
            continue;
        if (!tn_is_float(c->dtype))
            turn_into_integers(sums, (end - first) * s.out_stride);
        deliver(&c->result,
                (tn_tile){sums, s.out_stride, result, c->out_channels, end - first, channels.count},
                b->worker);
    }
}

/* ---- Spreading ---- */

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
    if (i < count) {
        char rest[sizeof(vector)] = {0};
        memcpy(rest, from + i * size, (size_t)((count - i) * size));
        vector_store(out + i, load_centred(dtype, rest, zero));
    }
}

/* Writes whole vectors. */
static void widen(const tn_convolution *c, float *out, const char *from, int64_t count)
{
    float zero = tn_is_float(c->dtype) ? 0 : (float)tn_zero_point_at(&c->input_zero, 0);
    switch (c->dtype) {
    case TN_F16: widen_as(TN_F16, out, from, count, zero); break;
    case TN_BF16: widen_as(TN_BF16, out, from, count, zero); break;
    case TN_I8: widen_as(TN_I8, out, from, count, zero); break;
    case TN_U8: widen_as(TN_U8, out, from, count, zero); break;
    default: widen_as(TN_F32, out, from, count, zero); break;
    }
}

static void spread(const tn_convolution *c, float *out, const char *from, int64_t pixels, float *widened)
{
    int64_t members = members_of(c), copies = c->out_channels / c->groups, groups = c->groups;
    if (members == 1 && copies == 1) {
        widen(c, out, from, pixels * groups);
        return;
    }
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        widen(c, widened, from + pixel * c->in_channels * (int64_t)tenon_dtype_size(c->dtype),
              c->in_channels);
        /* Each store has more copies than are wanted, which the next overwrites. */
        for (int64_t member = 0; member < members; member++) {
            for (int64_t group = 0; group < groups; group++, out += copies) {
                for (int64_t copy = 0; copy < TN_MOST_DEPTHWISE_OUTPUTS; copy += LANES)
                    vector_store(out + copy, vector_of(widened[group * members + member]));
            }
        }
    }
}

/* ---- Tasks ---- */

/* How many slabs of input lie under this many of output. */
static int64_t reach_of(const tn_convolution *c, int axis, int64_t count)
{
    return (count - 1) * c->strides[axis] + (c->kernel[axis] - 1) * c->dilations[axis] + 1;
}

/* The slabs at a band's edges were written by other threads. Read a few channels at a time, each line of them
 * would wait out the way from another core by itself. */
static void fetch_edges(const depthwise_job *job, const char *input, int64_t slabs)
{
    int64_t bytes = slabs * job->pixel_steps[job->outer];
    int64_t edge = tn_min((job->convolution->kernel[job->outer] + 1) / 2 * job->pixel_steps[job->outer],
                          tn_min(bytes / 2, MOST_EDGE_BYTES));
    for (int64_t i = 0; i < edge; i += LINE_BYTES) {
        prefetch_to_l2((uintptr_t)input + (uintptr_t)i);
        prefetch_to_l2((uintptr_t)input + (uintptr_t)(bytes - edge + i));
    }
}

static void convolve_band(void *argument, int64_t index, int worker)
{
    const depthwise_job *job = argument;
    const tn_convolution *c = job->convolution;
    int outer = job->outer;
    tn_span channels =
        even_part(c->out_channels, CHANNEL_BLOCK / 2, job->channel_parts, index % job->channel_parts);
    tn_span slabs = even_part(c->out[outer], 1, job->bands, index / job->channel_parts % job->bands);
    int64_t start = slabs.first * c->strides[outer] - c->padding[outer];
    int64_t first = tn_min(tn_max(start, 0), c->in[outer]);
    int64_t end = tn_max(tn_min(start + reach_of(c, outer, slabs.count), c->in[outer]), first);
    int64_t slab_pixels = c->in[WIDTH] * (outer == DEPTH ? c->in[HEIGHT] : 1),
            slab_lines = outer == DEPTH ? c->out[HEIGHT] : 1;

    band b = {c->input, index / job->channel_parts / job->bands, first * job->pixel_steps[outer], worker};
    b.input +=
        (b.image * c->in[outer] + first) * slab_pixels * c->in_channels * (int64_t)tenon_dtype_size(c->dtype);
    if (job->spreads) {
        float *copy = worker_room(&job->rooms, worker, job->spread);
        spread(c, copy, b.input, (end - first) * slab_pixels, worker_room(&job->rooms, worker, job->widened));
        b.input = (const char *)copy;
    }
    if (!job->spreads && job->bands > 1)
        fetch_edges(job, b.input, end - first);
    for (int64_t done = 0; done < channels.count; done += CHANNEL_BLOCK) {
        for (int64_t line = slabs.first * slab_lines; line < (slabs.first + slabs.count) * slab_lines; line++)
            convolve_row(job, &b, line,
                         (tn_span){channels.first + done, tn_min(channels.count - done, CHANNEL_BLOCK)});
    }
}

static void find_steps(depthwise_job *job)
{
    const tn_convolution *c = job->convolution;
    int64_t input_step = members_of(c) * c->out_channels * FLOAT_BYTES,
            filter_step = members_of(c) * row_length(c) * FLOAT_BYTES;
    for (int axis = WIDTH; axis >= DEPTH; axis--) {
        job->pixel_steps[axis] = input_step;
        job->steps.input_steps[axis] =
            tn_saturating_multiply(input_step, c->kernel[axis] > 1 ? c->dilations[axis] : 1);
        job->steps.filter_steps[axis] = filter_step;
        input_step = tn_saturating_multiply(input_step, c->in[axis]);
        filter_step *= c->kernel[axis];
    }
    job->steps.input_steps[WIDTH] /= members_of(c);
    job->steps.filter_steps[WIDTH] /= members_of(c);
    job->steps.to_next_pixel = tn_saturating_multiply(job->pixel_steps[WIDTH], c->strides[WIDTH]);
}

bool tn_convolve_depthwise(const tn_convolution *c, tn_team *team)
{
    double results = (double)c->batch * (double)volume(c->out) * (double)c->out_channels;
    int threads = threads_for(team, results * (double)(2 * patch_length(c) + WORK_PER_READ));
    int outer = c->in[DEPTH] == 1 && c->out[DEPTH] == 1 ? HEIGHT : DEPTH;
    depthwise_job job = {c, c->packed_filter,
                         c->dtype != TN_F32 || c->out_channels != c->groups || c->in_channels != c->groups,
                         outer};
    find_steps(&job);

    /* Threads divide a small image by its channels, as the product before it did. */
    bool is_small = !job.spreads && c->batch * volume(c->out) * 8 < c->out_channels;
    int64_t slab_floats = job.spreads ? job.pixel_steps[outer] / FLOAT_BYTES : 0;
    int64_t fitting = tn_saturating_multiply(c->in[outer], slab_floats) / MOST_SPREAD_FLOATS;
    job.channel_parts = is_small ? tn_min(threads, tn_divide_up(c->out_channels, CHANNEL_BLOCK / 2)) : 1;
    job.bands = tn_divide_up(threads, c->batch * job.channel_parts);
    /* Neighbouring bands both spread the slabs that they share, so a band is no thinner than a few filters.
     */
    job.bands = tn_min(tn_round_up(tn_min(fitting, c->out[outer] / (2 * c->kernel[outer])) + 1, job.bands),
                       c->out[outer]);

    int64_t slabs = tn_min(reach_of(c, outer, tn_divide_up(c->out[outer], job.bands)), c->in[outer]);
    int64_t filter =
        claim_bytes(&job.rooms.shared_bytes, !c->packed_filter, (int64_t)tn_depthwise_filter_bytes(c));
    job.sums =
        claim_floats(&job.rooms.worker_bytes, 1, DELIVERED_ELEMENTS + (2 * TILE_ROWS + 1) * CHANNEL_BLOCK);
    job.spread = claim_floats(&job.rooms.worker_bytes, 1,
                              tn_saturating_add(tn_saturating_multiply(slabs, slab_floats), LANES));
    job.widened = claim_floats(&job.rooms.worker_bytes, job.spreads, c->in_channels + LANES);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    if (!c->packed_filter) {
        job.filter = shared_room(&job.rooms, filter);
        tn_pack_depthwise_filter(c, shared_room(&job.rooms, filter));
    }
    run_tasks(team, threads, c->batch * job.bands * job.channel_parts, convolve_band, &job);
    return true;
}
