/* Attention in float32 arithmetic, for any type, head size, alignment and GPU. */
#include "attention.cuh"
#include "squares.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ parameters p)
{
    __shared__ square left, right; /* queries and keys, then weights and values */
    const task t = task_at(p, blockIdx.x);
    const tile_list tiles = tiles_of(p, t);
    const global_tile q(p.q, t.batch, t.head, t.first, p.queries);
    running_softmax<layout> softmax;
    weighted_sums<VALUE_SIZE> sums;

    for (i32 n = 0; n < tiles.count; n++) {
        const listed_tile tile = tiles[n];
        f32 scores[layout::COUNT] = {};
        multiply_tiles<KEY_SIZE>(scores, q, {p.k, t.batch, t.head / p.group, tile.first, p.keys}, left,
                                 right);
        softmax.weigh_and_drop(p, t, tile, scores);
        sums.shrink(softmax.shrink);
        sums.add(scores, {p.v, t.batch, t.head / p.group, tile.first, p.keys}, left, right);
    }
    sums.write(p.results(), t, [&](int row) { return softmax.finish(p, row); });
}
