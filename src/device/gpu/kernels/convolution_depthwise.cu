/* A convolution in which each channel has one filter of its own, so that a tile's filters are groups.
 *
 * A thread takes neighbouring channels of RUN pixels at a time, and reads their windows through the cache.
 * The block first turns its weights in shared memory, so that those of neighbouring channels are adjacent. */
#include "convolution.cuh"

constexpr u32 LANES = PACKS_INPUT ? PIECE : 1, RUN = 2;
constexpr u32 ROW_THREADS = TILE_FILTERS / LANES, ROWS_AT_ONCE = THREADS / ROW_THREADS;
constexpr u32 FILTER_TILES = divide_up(GROUPS, TILE_FILTERS);
constexpr int TAPS_AT_ONCE = TAPS <= 9 ? TAPS : axis_at(AXES - 1).taps <= 7 ? axis_at(AXES - 1).taps : 4;

extern __shared__ __align__(128) char memory[];

struct alignas(LANES * sizeof(f32)) tap_weights {
    f32 of[LANES];
};

DEVICE void turn_weights(f32 *weights, const element *filter, u32 first_group)
{
#pragma unroll 4
    for (u32 i = threadIdx.x; i < TAPS * TILE_FILTERS; i += THREADS)
        weights[i] = load(filter + min(first_group + i % TILE_FILTERS, GROUPS - 1) * TAPS + i / TILE_FILTERS);
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const arguments *block)
{
    const arguments &given = take_arguments(block);
    const element *input = given.input;
    const sizes run = given.of_run;
    const epilogue::parameters p = given.of_epilogue;
    const u32 first_group = blockIdx.x % FILTER_TILES * TILE_FILTERS, column = threadIdx.x % ROW_THREADS;
    turn_weights((f32 *)memory, given.filter, first_group);

    const u32 channel = first_group + column * LANES;
    const count_t start = (count_t)(blockIdx.x / FILTER_TILES) * TILE_PIXELS;
    const count_t end = channel < GROUPS ? min(start + TILE_PIXELS, (count_t)run.pixels) : 0;
#pragma unroll 1
    for (count_t pixel = start + threadIdx.x / ROW_THREADS * RUN; pixel < end; pixel += ROWS_AT_ONCE * RUN) {
        place windows[RUN];
        UNROLLED_FOR (u32 i = 0; i < RUN; i++)
            windows[i] = window_of(run, pixel + i);
        f32 sums[RUN][LANES] = {};
#pragma unroll TAPS_AT_ONCE
        for (u32 tap = 0; tap < TAPS; tap++) {
            tap_weights weights = ((const tap_weights *)memory)[tap * ROW_THREADS + column];
            place way = way_to(run, tap, channel);
            UNROLLED_FOR (u32 i = 0; i < RUN; i++) {
                pack<element, LANES> x = {};
                if (is_inside(run, windows[i], way))
                    x = load_pack<LANES, WHOLE>(address_of(input, windows[i], way));
                UNROLLED_FOR (u32 lane = 0; lane < LANES; lane++)
                    sums[i][lane] = fmaf(x[lane], weights.of[lane], sums[i][lane]);
            }
        }
        UNROLLED_FOR (u32 i = 0; i < RUN; i++)
            if (pixel + i < end)
                finish_results<LANES>(p, (pixel + i) * GROUPS + channel, sums[i]);
    }
}
