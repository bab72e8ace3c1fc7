/* Attention on the tensor cores of compute capability 8.0 and later, by mma.sync.
 *
 * Shared memory has one tile each of queries, keys and values. The values arrive while the scores are
 * computed, and the next keys while the values are summed. Rows of q, k and v are aligned to 16 bytes. */
#include "attention.cuh"
#include "attention_fragments.cuh"
#include "mma.cuh"

typedef layout_of_sums<VALUE_SIZE> sum_layout;

extern __shared__ __align__(128) u8 tile_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ parameters p)
{
    const shared_tile<TILE_QUERIES, KEY_SIZE> q = {shared_address(tile_memory)};
    const shared_tile<TILE_KEYS, KEY_SIZE> k = {q.address + q.BYTES};
    const shared_tile<TILE_KEYS, VALUE_SIZE> v = {k.address + k.BYTES};
    const task t = task_at(p, blockIdx.x);
    const tile_list tiles = tiles_of(p, t);
    const i32 key_head = t.head / p.group;
    running_softmax<score_layout> softmax;
    f32 sums[sum_layout::COUNT] = {};

    if (tiles.count > 0) {
        start_tile(q, p.q, t.batch, t.head, t.first, p.queries);
        start_tile(k, p.k, t.batch, key_head, tiles[0].first, p.keys);
    }
    for (i32 n = 0; n < tiles.count; n++) {
        const listed_tile tile = tiles[n];
        finish_loading();
        start_tile(v, p.v, t.batch, key_head, tile.first, p.keys);
        f32 scores[score_layout::COUNT] = {};
        add_products(scores, q, k);

        finish_loading();
        if (n + 1 < tiles.count)
            start_tile(k, p.k, t.batch, key_head, tiles[n + 1].first, p.keys);
        softmax.weigh_and_drop(p, t, tile, scores);
        u32 weights[score_layout::COUNT / 2];
        pack_weights(weights, scores);
        shrink_sums<sum_layout>(sums, softmax);
        add_weighted(sums, weights, v);
    }
    store_sums<sum_layout>(p.results(), t, sums, [&](int row) { return softmax.finish(p, row); });
}
