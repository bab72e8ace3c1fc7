/* Attention's gradient on the tensor cores of compute capability 8.0 and later, by mma.sync.
 *
 * Shared memory has one tile of each operand. Each streamed one arrives during a product of the other. */
#include "attention.cuh"
#include "attention_fragments.cuh"
#include "attention_gradient.cuh"
#include "mma.cuh"

typedef layout_of_sums<KEY_SIZE> slope_sum_layout;
typedef layout_of_sums<VALUE_SIZE> weight_sum_layout;

extern __shared__ __align__(128) u8 tile_memory[];

struct buffers {
    shared_tile<TILE_QUERIES, KEY_SIZE> held_for_scores = {shared_address(tile_memory)};
    shared_tile<TILE_QUERIES, VALUE_SIZE> held_for_slopes = {held_for_scores.address + held_for_scores.BYTES};
    shared_tile<TILE_KEYS, KEY_SIZE> for_scores = {held_for_slopes.address + held_for_slopes.BYTES};
    shared_tile<TILE_KEYS, VALUE_SIZE> for_slopes = {for_scores.address + for_scores.BYTES};
    query_statistics *known =
        (query_statistics *)(tile_memory + (for_slopes.address + for_slopes.BYTES - held_for_scores.address));
};

DEVICE void start_statistics(query_statistics *to, const query_statistics &from)
{
    if (threadIdx.x < sizeof from / 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to) + threadIdx.x * 16),
                     "l"((const uint4 *)&from + threadIdx.x)
                     : "memory");
}

template <class Rows> DEVICE void do_task(const parameters &p, const task &t, Rows rows)
{
    const buffers shared;
    const auto tiles = streamed_tiles(p, t);
    const side held = side_of<true>(p, t), streamed = side_of<false>(p, t);
    f32 of_slopes[slope_sum_layout::COUNT] = {}, of_weights[weight_sum_layout::COUNT] = {};

    auto start_for_slopes = [&](i32 n) {
        if (n < tiles.count)
            start_tile(shared.for_slopes, streamed.of_slopes, t.batch, streamed.head, tiles[n].first,
                       streamed.end);
    };
    if (tiles.count > 0) {
        start_tile(shared.held_for_scores, held.of_scores, t.batch, held.head, t.first, held.end);
        start_tile(shared.held_for_slopes, held.of_slopes, t.batch, held.head, t.first, held.end);
    }
    start_for_slopes(0);
    for (i32 n = 0; n < tiles.count; n++) {
        const listed_tile tile = tiles[n];
        f32 scores[score_layout::COUNT] = {}, slopes[score_layout::COUNT] = {};
        finish_loading();
        start_tile(shared.for_scores, streamed.of_scores, t.batch, streamed.head, tile.first, streamed.end);
        if constexpr (!GIVES_Q)
            start_statistics(shared.known, statistics_at(p, t, tile.first));
        if constexpr (NEEDS_SLOPES)
            add_products(slopes, shared.held_for_slopes, shared.for_slopes);

        finish_loading();
        if constexpr (!GIVES_V)
            start_for_slopes(n + 1);
        add_products(scores, shared.held_for_scores, shared.for_scores);
        rows.weigh(p, t, tile, shared.known, scores);
        rows.differentiate(p, t, tile, shared.known, scores, slopes);
        u32 packed_weights[score_layout::COUNT / 2], packed_slopes[score_layout::COUNT / 2];
        pack_weights(packed_weights, scores);
        pack_weights(packed_slopes, slopes);
        if constexpr (GIVES_V) {
            add_weighted(of_weights, packed_weights, shared.for_slopes);
            __syncthreads();
            start_for_slopes(n + 1);
        }
        if constexpr (GIVES_Q)
            shrink_sums<slope_sum_layout>(of_slopes, rows.softmax);
        if constexpr (NEEDS_SLOPES)
            add_weighted(of_slopes, packed_slopes, shared.for_scores);
    }
    if constexpr (NEEDS_SLOPES)
        store_sums<slope_sum_layout>(gradient_of_scores_operand(p), t, of_slopes,
                                     [&](int row) { return rows.finish(p, t, row); });
    if constexpr (GIVES_V)
        store_sums<weight_sum_layout>(gradient_of_values(p), t, of_weights,
                                      [&](int) { return for_values(p); });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ parameters p)
{
    const task t = task_at<GIVES_Q>(p, blockIdx.x);
    do_task(p, t, start_rows<score_layout, 8>(p, t));
}
