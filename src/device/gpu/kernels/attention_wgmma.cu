/* Attention on Hopper's tensor cores: see rings.cuh. A consumer computes one tile's softmax while the tensor
 * cores sum the values of the tile before. */
#include "attention.cuh"
#include "attention_fragments.cuh"
#include "hopper.cuh"
#include "rings.cuh"

typedef layout_of_sums<VALUE_SIZE> sum_layout;

struct hopper_parameters {
    tensor_map q, k, v; /* [feature, position, head, batch] */
    parameters common;
};

struct rings {
    ring<1, TILE_QUERIES, KEY_SIZE> q;
    ring<2, TILE_KEYS, KEY_SIZE> k;
    ring<2, TILE_KEYS, VALUE_SIZE> v;

    DEVICE explicit rings(u32 memory)
    {
        q.tiles = first_tile_in(memory);
        k.tiles = q.tiles + q.BYTES;
        v.tiles = k.tiles + k.BYTES;
        q.barriers = v.tiles + v.BYTES;
        k.barriers = q.barriers + q.BARRIER_BYTES;
        v.barriers = k.barriers + k.BARRIER_BYTES;
    }
};

DEVICE void produce(const hopper_parameters &all, const rings &shared)
{
    const parameters &p = all.common;
    u32 query_tile = 0, n = 0;
    for (u32 round = 0; task_in_round(round) < task_count(p); round++) {
        const task t = task_at(p, task_in_round(round));
        const tile_list tiles = tiles_of(p, t);
        const i32 key_head = t.head / p.group;
#pragma unroll 1
        for (i32 i = 0; i < tiles.count; i++, n++) {
            i32 first_key = tiles[i].first;
            shared.k.fill(n, all.k, t.batch, key_head, first_key);
            if (i == 0)
                shared.q.fill(query_tile++, all.q, t.batch, t.head, t.first);
            shared.v.fill(n, all.v, t.batch, key_head, first_key);
        }
    }
}

DEVICE void finish_sums(f32 (&sums)[sum_layout::COUNT], const rings &shared, u32 n)
{
    wait_for_products<0>();
    pin(sums);
    shared.v.release(n);
}

DEVICE void consume(const parameters &p, const rings &shared, u32 consumer)
{
    u32 query_tile = 0, n = 0;
    for (u32 round = 0; task_in_round(round) < task_count(p); round++) {
        const task t = task_at(p, task_in_round(round));
        const tile_list tiles = tiles_of(p, t);
        const i32 count = uniform(tiles.count);
        running_softmax<score_layout> softmax;
        f32 scores[score_layout::COUNT], sums[sum_layout::COUNT] = {};
        u32 weights[score_layout::COUNT / 2];

        auto weigh_scores = [&](listed_tile tile, bool is_last) {
            pin(scores);
            shared.k.release(n);
            if (is_last)
                shared.q.release(query_tile);
            softmax.weigh_and_drop(p, t, {uniform(tile.first), uniform(tile.bias)}, scores);
        };
        if (count > 0) {
            listed_tile tile = tiles[0];
            shared.q.wait(query_tile);
            start_scores(scores, shared.q, consumer, shared.k, n);
            wait_for_products<0>();
            weigh_scores(tile, count == 1);
            pack_weights(weights, scores);
#pragma unroll 1
            for (i32 i = 1; i < count; i++) {
                tile = tiles[i];
                start_scores(scores, shared.q, consumer, shared.k, ++n);
                shared.v.wait(n - 1);
                start_sums(sums, weights, shared.v, n - 1);
                wait_for_products<1>();
                weigh_scores(tile, i + 1 == count);
                shared.v.wait(n - 1); /* long over, but it keeps ptxas from waiting before the exponentials */
                finish_sums(sums, shared, n - 1);
                pack_weights(weights, scores);
                shrink_sums<sum_layout>(sums, softmax);
            }
            shared.v.wait(n);
            start_sums(sums, weights, shared.v, n);
            finish_sums(sums, shared, n++);
            query_tile++;
        }
        store_sums<sum_layout>(p.results(), t, sums, [&](int row) { return softmax.finish(p, row); });
    }
}

extern __shared__ u8 ring_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    KERNEL(const __grid_constant__ hopper_parameters all)
{
    const rings shared(shared_address(ring_memory));
    if (threadIdx.x == 0) {
        shared.q.start();
        shared.k.start();
        shared.v.start();
    }
    share_roles([&] { produce(all, shared); }, [&](u32 consumer) { consume(all.common, shared, consumer); });
}
