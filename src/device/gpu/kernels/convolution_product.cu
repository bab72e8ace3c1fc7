/* A convolution as a matrix product whose left operand is never stored: a row for each pixel of the result,
 * which holds its window. The right operand has a row for each filter, and both rows run over taps, and
 * within those over channels.
 *
 * A block computes one tile. It goes along the rows in *steps* of 128 bytes, which pass through a ring of
 * STAGES in shared memory. If tiles are too few for the GPU and MAY_SPLIT, several blocks share the steps of
 * one, and whichever ends last adds up their sums in a fixed order.
 *
 * Without USES_TENSOR_CORES, each thread computes the same sums by plain float32 arithmetic. */
#include "convolution.cuh"
#include "warp_products.cuh"

constexpr u32 STEP_PIECES = 8, STEP = STEP_PIECES * PIECE, ROW_BYTES = STEP_PIECES * PIECE_BYTES;
constexpr u32 DEPTH = TAPS * CHANNELS, STEPS = divide_up(DEPTH, STEP);
constexpr u32 STAGE_BYTES = (TILE_PIXELS + TILE_FILTERS) * ROW_BYTES;
constexpr u32 FILTER_TILES = divide_up(FILTERS, TILE_FILTERS);

/* A warp's part of the tile is DOWN by ACROSS squares of 16 by 16. */
constexpr u32 WARPS_ACROSS = TILE_FILTERS > 16 ? 2 : 1, WARPS_DOWN = THREADS / WARP_THREADS / WARPS_ACROSS;
constexpr u32 DOWN = TILE_PIXELS / WARPS_DOWN / 16, ACROSS = TILE_FILTERS / WARPS_ACROSS / 16;
constexpr u32 SUM_COUNT = DOWN * ACROSS * 8;

extern __shared__ __align__(128) char ring[];

/* ---- Shares of the work ---- */

struct task {
    u32 tile, split;
    count_t first_pixel;
    u32 group, first_filter;
    u32 first_step, step_count;

    /* Neighbouring blocks read the same pixels. */
    DEVICE task(u32 splits) : tile(blockIdx.x / splits), split(blockIdx.x % splits)
    {
        first_filter = tile % FILTER_TILES * TILE_FILTERS;
        group = tile / FILTER_TILES % GROUPS;
        first_pixel = (count_t)(tile / FILTER_TILES / GROUPS) * TILE_PIXELS;
        first_step = split * STEPS / splits;
        step_count = (split + 1) * STEPS / splits - first_step;
    }

    /* Rows past the last filter repeat it. */
    DEVICE const element *filter_row(const element *filter, u32 row) const
    {
        return filter + (group * FILTERS + min(first_filter + row, FILTERS - 1)) * DEPTH;
    }
};

DEVICE u32 own_lane()
{
    return threadIdx.x % WARP_THREADS;
}

DEVICE u32 first_row_of_warp()
{
    return threadIdx.x / WARP_THREADS / WARPS_ACROSS * DOWN * 16;
}

DEVICE u32 first_column_of_warp()
{
    return threadIdx.x / WARP_THREADS % WARPS_ACROSS * ACROSS * 16;
}

/* Where a thread's sums lie in the tile, which is as the tensor cores leave them. */
DEVICE u32 row_of_sum(u32 i)
{
    return first_row_of_warp() + own_lane() / 4 + (i / 8 / ACROSS * 16 + i / 2 % 2 * 8);
}

DEVICE u32 column_of_sum(u32 i)
{
    return first_column_of_warp() + own_lane() % 4 * 2 + (i / 8 % ACROSS * 16 + i / 4 % 2 * 8 + i % 2);
}

/* ---- Filling a stage: the rows of the pixels, then those of the filters ---- */

typedef pack<element, PIECE> piece;

/* Pieces are permuted so that 8 rows of one piece fill every bank. */
DEVICE char *piece_at(char *rows, u32 row, u32 number)
{
    return rows + row * ROW_BYTES + (number ^ row % 8) * PIECE_BYTES;
}

struct source {
    const element *address;
    bool exists;
};

/* Fills a piece from source_at(i) for each of its elements, or if IS_PACKED, for the first. What does not
 * exist becomes 0, and need not have a valid address unless IS_PACKED. */
template <bool IS_PACKED, class Source> DEVICE void fill_piece(char *to, Source source_at)
{
    piece loaded = {};
    if constexpr (IS_PACKED) {
        source from = source_at(0);
#if __CUDA_ARCH__ >= 800
        return start_copying(shared_address(to), from.address, from.exists);
#endif
        if (from.exists)
            loaded = load_pack<PIECE, WHOLE>(from.address);
    } else {
        UNROLLED_FOR (u32 i = 0; i < PIECE; i++) {
            source from = source_at(i);
            typedef typename bits_of<sizeof(element)>::type bits;
            loaded.set_bits(i, from.exists ? read_only((const bits *)from.address) : 0);
        }
    }
    *(uint4 *)to = {loaded.words[0], loaded.words[1], loaded.words[2], loaded.words[3]};
}

/* Neighbouring threads take the pieces of one row if those are adjacent in memory. Otherwise they take
 * neighbouring pixels, which are adjacent in an image that has its channels first. */
struct input_loader {
    static constexpr u32 ROWS_AT_ONCE = PACKS_INPUT ? THREADS / STEP_PIECES : TILE_PIXELS;
    static constexpr u32 ROWS = TILE_PIXELS / ROWS_AT_ONCE, PIECES_AT_ONCE = THREADS / ROWS_AT_ONCE;
    place windows[ROWS];

    static DEVICE u32 own_row(u32 i)
    {
        return (PACKS_INPUT ? threadIdx.x / STEP_PIECES : threadIdx.x % TILE_PIXELS) + i * ROWS_AT_ONCE;
    }

    DEVICE input_loader(const sizes &run, const task &own)
    {
        UNROLLED_FOR (u32 i = 0; i < ROWS; i++)
            windows[i] = window_of(run, own.first_pixel + own_row(i));
    }

    DEVICE void fill(char *rows, const element *input, const element *any_address, const sizes &run,
                     u32 group, u32 step) const
    {
        u32 first = PACKS_INPUT ? threadIdx.x % STEP_PIECES : threadIdx.x / TILE_PIXELS % PIECES_AT_ONCE;
#pragma unroll 2
        for (u32 taken = 0; taken < STEP_PIECES; taken += PIECES_AT_ONCE) {
            UNROLLED_FOR (u32 i = 0; i < ROWS; i++) {
                fill_piece<PACKS_INPUT>(piece_at(rows, own_row(i), first + taken), [&](u32 within) {
                    u32 k = step * STEP + (first + taken) * PIECE + within;
                    place way = way_to(run, k / CHANNELS, group * CHANNELS + k % CHANNELS);
                    bool exists = (DEPTH % STEP == 0 || k < DEPTH) && is_inside(run, windows[i], way);
                    return source{exists || !PACKS_INPUT ? address_of(input, windows[i], way) : any_address,
                                  exists};
                });
            }
        }
    }
};

DEVICE void fill_filters(char *rows, const element *filter, const task &own, u32 step)
{
    u32 number = threadIdx.x % STEP_PIECES;
#pragma unroll(PACKS_FILTER ? 8 : 2)
    for (u32 taken = 0; taken < TILE_FILTERS; taken += THREADS / STEP_PIECES) {
        u32 row = taken + threadIdx.x / STEP_PIECES;
        fill_piece<PACKS_FILTER>(piece_at(rows, row, number), [&](u32 within) {
            u32 k = step * STEP + number * PIECE + within;
            bool exists = DEPTH % STEP == 0 || k < DEPTH;
            return source{own.filter_row(filter, row) + (exists || !PACKS_FILTER ? k : 0), exists};
        });
    }
}

DEVICE void end_stage()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/* Waits for all but the latest stages, and until every warp has finished with the one that it was reading. */
template <int LATEST> DEVICE void await_stages()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
#endif
    __syncthreads();
}

/* ---- Multiplying a stage ---- */

DEVICE void read_operand(u32 (&words)[4], char *rows, u32 row, u32 number)
{
    read_matrices<false>(words, shared_address(piece_at(rows, row, number)));
    if constexpr (is_same<element, f32>) {
        UNROLLED_FOR (u32 i = 0; i < 4; i++)
            asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(__uint_as_float(words[i])));
    }
}

DEVICE void multiply_on_tensor_cores(f32 (&sums)[SUM_COUNT], char *pixels, char *filters)
{
    u32 lane = own_lane(), row = first_row_of_warp() + lane % 16;
    u32 column = first_column_of_warp() + lane % 8 + lane / 16 * 8;
    UNROLLED_FOR (u32 number = 0; number < STEP_PIECES; number += 2) {
        u32 left[DOWN][4], right[4];
        UNROLLED_FOR (u32 down = 0; down < DOWN; down++)
            read_operand(left[down], pixels + down * 16 * ROW_BYTES, row, number + lane / 16);
        UNROLLED_FOR (u32 across = 0; across < ACROSS; across++) {
            read_operand(right, filters + across * 16 * ROW_BYTES, column, number + lane / 8 % 2);
            UNROLLED_FOR (u32 down = 0; down < DOWN; down++)
                multiply_add(sums + (down * ACROSS + across) * 8, left[down], right);
        }
    }
}

DEVICE piece read_piece(char *rows, u32 row, u32 number)
{
    uint4 bits = *(const uint4 *)piece_at(rows, row, number);
    return {{bits.x, bits.y, bits.z, bits.w}};
}

/* Sums that share a row or a column share its piece, which the compiler then reads once. */
DEVICE void multiply_plainly(f32 (&sums)[SUM_COUNT], char *pixels, char *filters)
{
#pragma unroll 1
    for (u32 number = 0; number < STEP_PIECES; number++) {
        UNROLLED_FOR (u32 i = 0; i < SUM_COUNT; i++) {
            piece left = read_piece(pixels, row_of_sum(i), number);
            piece right = read_piece(filters, column_of_sum(i), number);
            UNROLLED_FOR (u32 k = 0; k < PIECE; k++)
                sums[i] = fmaf(left[k], right[k], sums[i]);
        }
    }
}

/* ---- Finishing a tile ---- */

/* Returns whether this block is the tile's last to end. If so, `sums` are now those of all. */
DEVICE bool join_splits(f32 (&sums)[SUM_COUNT], const arguments &given, const task &own, u32 splits)
{
    constexpr u32 FOURS = SUM_COUNT / 4;
    float4 *partials = given.partials + own.tile * splits * FOURS * THREADS + threadIdx.x;
    UNROLLED_FOR (u32 i = 0; i < FOURS; i++)
        write_global(partials + (own.split * FOURS + i) * THREADS,
                     float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});

    /* The last ticket turns the count back to 0. */
    __threadfence();
    __syncthreads();
    bool is_last = threadIdx.x == 0 && atomicInc(given.tickets + own.tile, splits - 1) == splits - 1;
    __threadfence();
    if (!__syncthreads_or(is_last))
        return false;

    UNROLLED_FOR (u32 i = 0; i < SUM_COUNT; i++)
        sums[i] = 0;
#pragma unroll 4
    for (u32 split = 0; split < splits; split++) {
        UNROLLED_FOR (u32 i = 0; i < FOURS; i++) {
            float4 part = __ldcg(partials + (split * FOURS + i) * THREADS);
            sums[4 * i] += part.x, sums[4 * i + 1] += part.y, sums[4 * i + 2] += part.z,
                sums[4 * i + 3] += part.w;
        }
    }
    return true;
}

/* The sums pass through shared memory, so that neighbouring threads get neighbouring packs of results. */
DEVICE void finish_tile(const f32 (&sums)[SUM_COUNT], f32 *tile, const epilogue::parameters p,
                        const task &own, count_t pixels)
{
    constexpr u32 PITCH = TILE_FILTERS + 8;
    UNROLLED_FOR (u32 i = 0; i < SUM_COUNT; i += 2)
        *(float2 *)(tile + row_of_sum(i) * PITCH + column_of_sum(i)) = {sums[i], sums[i + 1]};
    __syncthreads();

    constexpr u32 LANES = PACKS_RESULTS && FILTERS % epilogue::LANES == 0 ? epilogue::LANES : 1;
    constexpr u32 ROW_THREADS = TILE_FILTERS / LANES;
    struct alignas(LANES * sizeof(f32)) results {
        f32 sums[LANES];
    };
    u32 column = threadIdx.x % ROW_THREADS * LANES,
        rows = min(pixels - own.first_pixel, (count_t)TILE_PIXELS);
    if (own.first_filter + column >= FILTERS)
        return;
#pragma unroll 4
    for (u32 row = threadIdx.x / ROW_THREADS; row < rows; row += THREADS / ROW_THREADS) {
        results held = *(const results *)(tile + row * PITCH + column);
        count_t first = ((own.first_pixel + row) * GROUPS + own.group) * FILTERS;
        finish_results<LANES>(p, first + own.first_filter + column, held.sums);
    }
}

/* Where blocks are few, nothing else hides the wait for the filter. */
DEVICE void prefetch_filters(const element *filter, const task &own)
{
    constexpr u32 MOST_STEPS = 16;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < min(own.step_count, MOST_STEPS) * TILE_FILTERS; i += THREADS)
        prefetch(own.filter_row(filter, i % TILE_FILTERS) + (own.first_step + i / TILE_FILTERS) * STEP);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR) KERNEL(const arguments *block)
{
    admit_next_kernel();
    const u32 splits = MAY_SPLIT ? block->splits : 1;
    const task own(splits);
    const sizes run = block->of_run;
    if constexpr (MAY_SPLIT)
        prefetch_filters(block->filter, own);
    const input_loader loader(run, own);
    const arguments &given = await_earlier_kernels(block);
    const element *input = given.input, *filter = given.filter;

    f32 sums[SUM_COUNT] = {};
#pragma unroll 1
    for (u32 next = 0; next < own.step_count + STAGES - 1; next++) {
        bool is_primed = next >= STAGES - 1;
        if (is_primed)
            await_stages<STAGES - 2>();
        if (next < own.step_count) {
            char *stage = ring + next % STAGES * STAGE_BYTES;
            loader.fill(stage, input, filter, run, own.group, own.first_step + next);
            fill_filters(stage + TILE_PIXELS * ROW_BYTES, filter, own, own.first_step + next);
        }
        end_stage();
        if (!is_primed)
            continue;
        char *stage = ring + (next + 1) % STAGES * STAGE_BYTES;
        if constexpr (USES_TENSOR_CORES)
            multiply_on_tensor_cores(sums, stage, stage + TILE_PIXELS * ROW_BYTES);
        else
            multiply_plainly(sums, stage, stage + TILE_PIXELS * ROW_BYTES);
    }
    await_stages<0>();
    if (splits == 1 || join_splits(sums, given, own, splits))
        finish_tile(sums, (f32 *)ring, given.of_epilogue, own, run.pixels);
}
