/* Turns a bias's summary round, for the gradients of k and v. A warp takes a task's TILE_QUERIES keys, and
 * lists the tiles of TILE_KEYS queries that visit any of them, in the form of a row of the summary. */
#include "attention.cuh"

constexpr i32 PARTS = TILE_QUERIES / TILE_KEYS;

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ parameters p)
{
    const i32 pair = blockIdx.x / tasks_per_pair<false>(p), rows = p.summary_dims[2];
    const i32 first_key = blockIdx.x % tasks_per_pair<false>(p) * TILE_QUERIES;
    const i32 parts = min(PARTS, divide_up(p.keys - first_key, TILE_KEYS));
    listed_tile *header = summary_column(p, blockIdx.x), *tiles = header + 1;

    /* One row may stand for any number of queries, and gets one entry. */
    const i32 tile_count = rows == 1 ? 1 : divide_up(p.queries, TILE_KEYS);
    i32 listed = 0;
    for (i32 tile = threadIdx.x; tile - (i32)threadIdx.x < tile_count; tile += WARP_THREADS) {
        const listed_tile *row = summary_row(p, pair * rows + min(tile / PARTS, rows - 1));
        const i32 count = tile < tile_count ? row->first : 0;
        i32 found = 0;
        f32 bias = 0;
        bool differs = false;
#pragma unroll 8
        for (i32 i = 1; i <= count; i++) {
            const listed_tile visited = read_tile(row + i);
            bool is_own = (u32)(visited.first - first_key) < TILE_QUERIES;
            differs |= is_own && found > 0 && visited.bias != bias;
            bias = is_own ? visited.bias : bias;
            found += is_own;
        }
        u32 finders = __ballot_sync(0xffffffffu, found > 0);
        if (found > 0)
            tiles[listed + __popc(finders & ((1u << threadIdx.x) - 1))] = {
                tile * TILE_KEYS, differs || found < parts ? __uint_as_float(0x7fffffffu) : bias};
        listed += __popc(finders);
    }
    if (threadIdx.x == 0)
        *header = {listed, 0};
}
