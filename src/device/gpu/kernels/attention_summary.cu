/* Summarises a bias by tile. A block takes a tile of queries, and writes a row of the summary: an entry whose
 * `first` is a count, then that many tiles of keys, which are all that these queries have to visit.
 *
 * A tile of -inf is left out. Many models hide keys with the lowest finite value instead, and a row that has
 * nothing else then gives them all equal weights. So a tile of such *faint* biases is left out only if each
 * query has some key whose bias is *ordinary*. No two scores below 2^124 in size can make up that gap. */
#include "attention.cuh"

constexpr f32 GREATEST_FAINT = -0x1p127f, LEAST_ORDINARY = -0x1p125f;
constexpr int WARPS = THREADS / WARP_THREADS, ROWS_PER_WARP = TILE_QUERIES / WARPS;

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ parameters p)
{
    const i32 *dims = p.summary_dims;
    i32 batch = blockIdx.x / dims[2] / dims[1], head = blockIdx.x / dims[2] % dims[1];
    i32 first_query = blockIdx.x % dims[2] * TILE_QUERIES;
    i32 warp = threadIdx.x / WARP_THREADS, lane = threadIdx.x % WARP_THREADS;
    listed_tile *header = summary_row(p, blockIdx.x), *tiles = header + 1;

    /* Faint tiles wait at the end of the row, until it is known whether they count. */
    i32 tile_count = divide_up(p.keys, TILE_KEYS), listed = 0, first_faint = tile_count;
    bool has_ordinary[ROWS_PER_WARP] = {};
    for (i32 first_key = 0; first_key < p.keys; first_key += TILE_KEYS) {
        f32 corner = p.bias_of(batch, head, first_query, first_key);
        bool differs = false, shows = false, is_faint = true;
        UNROLLED_FOR (int row = 0; row < ROWS_PER_WARP; row++) {
            i32 query = min(first_query + row * WARPS + warp, p.queries - 1);
            UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += WARP_THREADS) {
                f32 bias = p.bias_of(batch, head, query, min(first_key + key + lane, p.keys - 1));
                differs |= bias != corner;
                shows |= bias != MINUS_INFINITY;
                is_faint &= bias <= GREATEST_FAINT;
                has_ordinary[row] |= bias >= LEAST_ORDINARY;
            }
        }
        if (!__syncthreads_or(shows))
            continue;
        listed_tile tile = {first_key, __syncthreads_or(differs) ? __uint_as_float(0x7fffffffu) : corner};
        i32 place = __syncthreads_and(is_faint) ? --first_faint : listed++;
        if (threadIdx.x == 0)
            tiles[place] = tile;
    }

    bool all_have_ordinary = true;
    UNROLLED_FOR (int row = 0; row < ROWS_PER_WARP; row++)
        all_have_ordinary &= __any_sync(0xffffffffu, has_ordinary[row]) != 0;
    all_have_ordinary = __syncthreads_and(all_have_ordinary);
    if (threadIdx.x == 0) {
        for (i32 faint = first_faint; !all_have_ordinary && faint < tile_count; faint++)
            tiles[listed++] = tiles[faint];
        *header = {listed, 0};
    }
}
