/* Gathering a few patches of a convolution's input, just before they are multiplied. With the channels last,
 * a patch is a few *runs* of memory: one for each tap, or for each row of taps where those are adjacent. */
#include "device/cpu/isa/convolution.h"

/* The part of a run that lies in the step. */
typedef struct run {
    int64_t offsets[TN_MAX_SPATIAL_RANK]; /* from an output pixel, scaled by the strides, to its first tap */
    int64_t taps, tap_bytes;
    int64_t begin, end; /* in bytes */
    const char *input, *input_end;
    uint8_t filler;
} run;

/* May write a vector too many, which later runs overwrite, and reads one too many where the input has it. */
TEMPLATE void copy_bytes(char *to, const char *from, int64_t bytes, const char *input_end)
{
    if (input_end - from < bytes + VECTOR_BYTES) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    for (int64_t i = 0; i < bytes; i += VECTOR_BYTES) {
        FORGET_ORIGIN(from); /* or the loop becomes a call to memcpy() */
        vector_store(to + i, vector_load(from + i));
    }
}

/* For a pixel whose run starts at column `x` of the input's row, and is partly in the padding. */
static void copy_clipped(const run *r, const char *row, int64_t x, int64_t width, int64_t pixel_bytes,
                         char *out)
{
    int64_t begin = tn_max(r->begin, tn_min(-x, r->taps) * r->tap_bytes);
    int64_t end = tn_min(r->end, tn_max(tn_min(width - x, r->taps), 0) * r->tap_bytes);
    memset(out, r->filler, (size_t)(r->end - r->begin));
    if (x > -r->taps && begin < end)
        memcpy(out + begin - r->begin, row + (x * pixel_bytes + begin), (size_t)(end - begin));
}

static void gather_run(const tn_convolution *c, const run *r, tn_span pixels, char *out,
                       int64_t out_row_bytes)
{
    int64_t pixel_bytes = c->in_channels * (int64_t)tenon_dtype_size(c->dtype), bytes = r->end - r->begin;
    int64_t line = pixels.first / c->out[WIDTH], x = pixels.first % c->out[WIDTH];
    for (int64_t left = pixels.count; left > 0; line++, x = 0) {
        int64_t plane = line / c->out[HEIGHT], count = tn_min(left, c->out[WIDTH] - x);
        int64_t in_y = line % c->out[HEIGHT] * c->strides[HEIGHT] + r->offsets[HEIGHT];
        int64_t in_z = plane % c->out[DEPTH] * c->strides[DEPTH] + r->offsets[DEPTH];
        bool is_inside = in_z >= 0 && in_z < c->in[DEPTH] && in_y >= 0 && in_y < c->in[HEIGHT];
        int64_t in_line =
            is_inside ? (plane / c->out[DEPTH] * c->in[DEPTH] + in_z) * c->in[HEIGHT] + in_y : 0;
        const char *row = r->input + in_line * c->in[WIDTH] * pixel_bytes, *input_end = r->input_end;
        int64_t width = is_inside ? c->in[WIDTH] : 0, last_whole = width - r->taps, begin = r->begin;
        int64_t stride = c->strides[WIDTH], in_x = x * stride + r->offsets[WIDTH];
        for (left -= count; count > 0; count--, in_x += stride, out += out_row_bytes) {
            if (in_x >= 0 && in_x <= last_whole)
                copy_bytes(out, row + in_x * pixel_bytes + begin, bytes, input_end);
            else
                copy_clipped(r, row, in_x, width, pixel_bytes, out);
        }
    }
}

void tn_gather_patches(const tn_convolution *c, int64_t group, tn_span pixels, tn_span step, char *out,
                       int64_t out_row_bytes, uint8_t filler)
{
    int64_t size = (int64_t)tenon_dtype_size(c->dtype), members = c->in_channels / c->groups;
    run r = {.taps = c->groups == 1 && c->dilations[WIDTH] == 1 ? c->kernel[WIDTH] : 1,
             .tap_bytes = members * size,
             .input = (const char *)c->input + (volume(c->in) ? group * members * size : 0),
             .input_end = (const char *)c->input + c->batch * volume(c->in) * c->in_channels * size,
             .filler = filler};
    int64_t length = r.taps * members;
    for (int64_t at = step.first, end = step.first + step.count, count; at < end; at += count) {
        count = tn_min(length - at % length, end - at);
        r.begin = at % length * size;
        r.end = r.begin + count * size;
        for (int64_t axis = WIDTH, tap = at / length * r.taps; axis >= DEPTH; tap /= c->kernel[axis--])
            r.offsets[axis] = tap % c->kernel[axis] * c->dilations[axis] - c->padding[axis];
        gather_run(c, &r, pixels, out + (at - step.first) * size, out_row_bytes);
    }
}
