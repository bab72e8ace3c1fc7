/* What the convolution kernels share: their arguments, the windows on the input, and the epilogue.
 *
 * The printed lines before this file (see convolution_source.c) give the namespace `epilogue`, the type
 * `element`, THREADS, GROUPS and:
 *
 *     CHANNELS, FILTERS           of one group
 *     AXES, axis_at()             the spatial axes. With none, each pixel counts as an image
 *     TAPS                        the pixels under the filter
 *     TILE_PIXELS, TILE_FILTERS   the results of one block
 *     PACKS_INPUT, PACKS_FILTER   whether these can be read by aligned pieces of 16 bytes
 *     PACKS_RESULTS               whether the epilogue can work on its packs */

constexpr u32 MOST_AXES = 3, PIECE_BYTES = 16, PIECE = PIECE_BYTES / sizeof(element);

/* As tn_gpu_convolution_sizes. */
struct sizes {
    i64 pixels; /* of the result, in all images */
    i64 image_stride, channel_stride;
    struct {
        i64 input, result, padding, stride;
    } axes[MOST_AXES];
};

struct arguments {
    const element *input, *filter;
    sizes of_run;
    i64 splits;
    float4 *partials;
    u32 *tickets;
    epilogue::parameters of_epilogue;
};

/* A place in the input, or the way from one to another. Sums wrap, so a place in the padding needs no care.
 */
struct place {
    count_t offset, coordinates[MOST_AXES];
};

/* Where the window of a pixel of the result starts. Those past the last pixel repeat it. */
DEVICE place window_of(const sizes &run, count_t pixel)
{
    place window = {};
    pixel = min(pixel, (count_t)run.pixels - 1);
    UNROLLED_FOR (int i = AXES - 1; i >= 0; i--) {
        count_t position = take_coordinate(pixel, run.axes[i].result);
        window.coordinates[i] = position * axis_at(i).stride - (count_t)run.axes[i].padding;
        window.offset += window.coordinates[i] * (count_t)run.axes[i].stride;
    }
    window.offset += pixel * (count_t)run.image_stride;
    return window;
}

/* The way from the start of a window to one channel of one tap. */
DEVICE place way_to(const sizes &run, u32 tap, u32 channel)
{
    place way = {PACKS_INPUT ? channel : channel * (count_t)run.channel_stride};
    UNROLLED_FOR (int i = AXES - 1; i >= 0; i--) {
        way.coordinates[i] = (count_t)(i > 0 ? tap % axis_at(i).taps : tap) * axis_at(i).dilation;
        way.offset += way.coordinates[i] * (count_t)run.axes[i].stride;
        tap /= axis_at(i).taps;
    }
    return way;
}

DEVICE bool is_inside(const sizes &run, const place &window, const place &way)
{
    bool inside = true;
    UNROLLED_FOR (int i = 0; i < AXES; i++)
        inside &= window.coordinates[i] + way.coordinates[i] < (count_t)run.axes[i].input;
    return inside;
}

DEVICE const element *address_of(const element *input, const place &window, const place &way)
{
    return input + (index_t)(window.offset + way.offset);
}

/* Runs the epilogue on N neighbouring results. */
template <int N> DEVICE void finish_results(const epilogue::parameters &p, count_t point, const f32 *sums)
{
    constexpr bool BY_PACKS = PACKS_RESULTS && N % epilogue::LANES == 0;
    UNROLLED_FOR (int i = 0; i < N; i += BY_PACKS ? epilogue::LANES : 1) {
        if constexpr (BY_PACKS)
            epilogue::at_pack(p, point + i, sums + i);
        else
            epilogue::at(p, point + i, sums[i]);
    }
}
