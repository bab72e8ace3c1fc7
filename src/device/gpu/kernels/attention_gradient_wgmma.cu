/* Attention's gradient on Hopper's tensor cores: see rings.cuh. A consumer finds a tile's weights while the
 * tensor cores compute the products for its slopes. The printed lines before this file also give STAGES. */
#include "attention.cuh"
#include "attention_fragments.cuh"
#include "attention_gradient.cuh"
#include "hopper.cuh"
#include "rings.cuh"

typedef layout_of_sums<KEY_SIZE> slope_sum_layout;
typedef layout_of_sums<VALUE_SIZE> weight_sum_layout;

struct hopper_parameters {
    tensor_map of_result, q, k, v; /* [feature, position, head, batch] */
    parameters common;
};

extern __shared__ u8 ring_memory[];

struct rings {
    ring<1, TILE_QUERIES, KEY_SIZE> held_for_scores;
    ring<1, TILE_QUERIES, VALUE_SIZE> held_for_slopes;
    ring<STAGES, TILE_KEYS, KEY_SIZE> for_scores;
    ring<STAGES, TILE_KEYS, VALUE_SIZE> for_slopes;
    u32 statistics; /* come and go with the tiles of `for_scores` */

    DEVICE rings()
    {
        held_for_scores.tiles = first_tile_in(shared_address(ring_memory));
        held_for_slopes.tiles = held_for_scores.tiles + held_for_scores.BYTES;
        for_scores.tiles = held_for_slopes.tiles + held_for_slopes.BYTES;
        for_slopes.tiles = for_scores.tiles + for_scores.BYTES;
        statistics = for_slopes.tiles + for_slopes.BYTES;
        held_for_scores.barriers = statistics + STAGES * sizeof(query_statistics);
        held_for_slopes.barriers = held_for_scores.barriers + held_for_scores.BARRIER_BYTES;
        for_scores.barriers = held_for_slopes.barriers + held_for_slopes.BARRIER_BYTES;
        for_slopes.barriers = for_scores.barriers + for_scores.BARRIER_BYTES;
    }

    DEVICE const query_statistics *known(u32 n) const
    {
        return (const query_statistics *)(ring_memory + (statistics - shared_address(ring_memory))) +
               n % STAGES;
    }
};

DEVICE void produce(const hopper_parameters &all, const rings &shared)
{
    const parameters &p = all.common;
    u32 held_tile = 0, n = 0;
    for (u32 round = 0; task_in_round(round) < task_count<GIVES_Q>(p); round++) {
        const task t = task_at<GIVES_Q>(p, task_in_round(round));
        const auto tiles = streamed_tiles(p, t);
        const i32 held_head = side_of<true>(p, t).head, head = side_of<false>(p, t).head;
#pragma unroll 1
        for (i32 i = 0; i < tiles.count; i++, n++) {
            const i32 first = tiles[i].first;
            constexpr u32 KNOWN_BYTES = GIVES_Q ? 0 : sizeof(query_statistics);
            shared.for_scores.fill(n, GIVES_Q ? all.k : all.q, t.batch, head, first, KNOWN_BYTES);
            if constexpr (!GIVES_Q)
                start_bulk_copy(shared_address(shared.known(n)), &statistics_at(p, t, first), KNOWN_BYTES,
                                shared.for_scores.full(n));
            shared.for_slopes.fill(n, GIVES_Q ? all.v : all.of_result, t.batch, head, first);
            if (i > 0)
                continue;
            shared.held_for_scores.fill(held_tile, GIVES_Q ? all.q : all.k, t.batch, held_head, t.first);
            if constexpr (NEEDS_SLOPES)
                shared.held_for_slopes.fill(held_tile, GIVES_Q ? all.of_result : all.v, t.batch, held_head,
                                            t.first);
            held_tile++;
        }
    }
}

/* `held_tile` and `n` number the tiles that have passed through the rings. */
template <class Rows>
DEVICE void do_task(const parameters &p, const task &t, Rows rows, const rings &shared, u32 consumer,
                    u32 &held_tile, u32 &n)
{
    const auto tiles = streamed_tiles(p, t);
    const i32 count = uniform(tiles.count);
    f32 of_slopes[slope_sum_layout::COUNT] = {}, of_weights[weight_sum_layout::COUNT] = {};
    f32 scores[score_layout::COUNT], slopes[score_layout::COUNT];
    if (count > 0) {
        shared.held_for_scores.wait(held_tile);
        if constexpr (NEEDS_SLOPES)
            shared.held_for_slopes.wait(held_tile);
    }
#pragma unroll 1
    for (i32 i = 0; i < count; i++, n++) {
        listed_tile tile = tiles[i];
        start_scores(scores, shared.held_for_scores, consumer, shared.for_scores, n);
        if constexpr (NEEDS_SLOPES)
            start_scores(slopes, shared.held_for_slopes, consumer, shared.for_slopes, n);
        wait_for_products<NEEDS_SLOPES>();
        pin(scores);
        tile = {uniform(tile.first), uniform(tile.bias)};
        rows.weigh(p, t, tile, shared.known(n), scores);
        /* If this wait is long over, it keeps ptxas from waiting before the exponentials. */
        shared.for_slopes.wait(n);
        if constexpr (NEEDS_SLOPES) {
            wait_for_products<0>();
            pin(slopes);
        }
        if (i + 1 == count) {
            shared.held_for_scores.release(held_tile);
            shared.held_for_slopes.release(held_tile++);
        }

        rows.differentiate(p, t, tile, shared.known(n), scores, slopes);
        u32 packed_weights[score_layout::COUNT / 2], packed_slopes[score_layout::COUNT / 2];
        pack_weights(packed_weights, scores);
        pack_weights(packed_slopes, slopes);
        if constexpr (GIVES_Q)
            shrink_sums<slope_sum_layout>(of_slopes, rows.softmax);
        if constexpr (GIVES_V)
            start_sums(of_weights, packed_weights, shared.for_slopes, n);
        if constexpr (NEEDS_SLOPES)
            start_sums(of_slopes, packed_slopes, shared.for_scores, n);
        wait_for_products<0>();
        if constexpr (GIVES_V)
            pin(of_weights);
        if constexpr (NEEDS_SLOPES)
            pin(of_slopes);
        shared.for_scores.release(n);
        shared.for_slopes.release(n);
    }
    if constexpr (NEEDS_SLOPES)
        store_sums<slope_sum_layout>(gradient_of_scores_operand(p), t, of_slopes,
                                     [&](int row) { return rows.finish(p, t, row); });
    if constexpr (GIVES_V)
        store_sums<weight_sum_layout>(gradient_of_values(p), t, of_weights,
                                      [&](int) { return for_values(p); });
}

DEVICE void consume(const parameters &p, const rings &shared, u32 consumer)
{
    u32 held_tile = 0, n = 0;
    for (u32 round = 0; task_in_round(round) < task_count<GIVES_Q>(p); round++) {
        const task t = task_at<GIVES_Q>(p, task_in_round(round));
        do_task(p, t, start_rows<score_layout, 8>(p, t), shared, consumer, held_tile, n);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ hopper_parameters all)
{
    const rings shared;
    if (threadIdx.x == 0) {
        shared.held_for_scores.start();
        shared.held_for_slopes.start();
        shared.for_scores.start();
        shared.for_slopes.start();
    }
    share_roles([&] { produce(all, shared); }, [&](u32 consumer) { consume(all.common, shared, consumer); });
}
