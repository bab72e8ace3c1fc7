/* Attention on Hopper's tensor cores.
 *
 * One thread of the first warpgroup copies tiles to shared memory. Each other warpgroup consumes them for 64
 * queries, and computes one tile's softmax while the tensor cores sum the values of the tile before. A block
 * takes task after task, so the copies for the next one overlap the end of the last. */
#include "attention.cuh"
#include "attention_fragments.cuh"
#include "hopper.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP_THREADS - 1;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 232;

/* A tile in shared memory is panels of 64 columns, and is copied in boxes of 64 rows of a panel. */
constexpr int BOX = 64, ROW_BYTES = 128;
constexpr int KEY_PANELS = divide_up(KEY_SIZE, BOX), VALUE_PANELS = divide_up(VALUE_SIZE, BOX);
static_assert(TILE_QUERIES == CONSUMERS * BOX);

typedef fragments<1, TILE_KEYS> score_layout;
typedef fragments<1, VALUE_PANELS * BOX> sum_layout;

struct hopper_parameters {
    tensor_map q, k, v; /* [feature, position, head, batch] */
    parameters common;
};

/* Buffers that the producer fills and the consumers empty in turn. Each side numbers the tiles that pass. */
template <int STAGES, int ROWS, int PANELS> struct ring {
    static constexpr u32 PANEL_BYTES = ROWS * ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;
    static constexpr u32 BYTES = STAGES * TILE_BYTES, BARRIER_BYTES = STAGES * 16;
    u32 tiles, barriers;

    DEVICE u32 tile(u32 n) const
    {
        return tiles + n % STAGES * TILE_BYTES;
    }

    DEVICE barrier full(u32 n) const
    {
        return {barriers + n % STAGES * 16};
    }

    DEVICE barrier empty(u32 n) const
    {
        return {full(n).address + 8};
    }

    DEVICE void start() const
    {
        UNROLLED_FOR (u32 n = 0; n < STAGES; n++) {
            full(n).start(1);
            empty(n).start(CONSUMERS * WARPGROUP_THREADS / WARP_THREADS);
        }
    }

    DEVICE void fill(u32 n, const tensor_map &map, i32 batch, i32 head, i32 first_row) const
    {
        empty(n).wait(~(n / STAGES) & 1);
        full(n).arrive_expecting(TILE_BYTES);
        UNROLLED_FOR (int panel = 0; panel < PANELS; panel++)
            UNROLLED_FOR (int row = 0; row < ROWS; row += BOX)
                start_box_copy(tile(n) + panel * PANEL_BYTES + row * ROW_BYTES, map, full(n), panel * BOX,
                               first_row + row, head, batch);
    }

    DEVICE void wait(u32 n) const
    {
        full(n).wait(n / STAGES & 1);
    }

    DEVICE void release(u32 n) const
    {
        if (threadIdx.x % WARP_THREADS == 0)
            empty(n).arrive();
    }
};

struct rings {
    ring<1, TILE_QUERIES, KEY_PANELS> q;
    ring<2, TILE_KEYS, KEY_PANELS> k;
    ring<2, TILE_KEYS, VALUE_PANELS> v;

    /* The swizzle repeats every 1024 bytes. */
    DEVICE explicit rings(u32 memory)
    {
        q.tiles = (memory + 1023) & ~1023u;
        k.tiles = q.tiles + q.BYTES;
        v.tiles = k.tiles + k.BYTES;
        q.barriers = v.tiles + v.BYTES;
        k.barriers = q.barriers + q.BARRIER_BYTES;
        v.barriers = k.barriers + k.BARRIER_BYTES;
    }
};

/* Tasks grow shorter, so every other round deals them backwards to even out the blocks' work. */
DEVICE u32 task_in_round(u32 round)
{
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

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
            i32 first_key = tiles[i].first_key;
            shared.k.fill(n, all.k, t.batch, key_head, first_key);
            if (i == 0)
                shared.q.fill(query_tile++, all.q, t.batch, t.head, t.first_query);
            shared.v.fill(n, all.v, t.batch, key_head, first_key);
        }
    }
}

DEVICE void start_scores(f32 (&scores)[score_layout::COUNT], const rings &shared, u32 consumer, u32 n)
{
    shared_matrix q = matrix_at(shared.q.tiles + consumer * BOX * ROW_BYTES), k = matrix_at(shared.k.tile(n));
    shared.k.wait(n);
    open_products();
    start_product<TILE_KEYS, false>(scores, q, k);
    UNROLLED_FOR (int feature = 16; feature < KEY_SIZE; feature += 16) {
        u32 panel = feature / BOX, bytes = feature % BOX * sizeof(element);
        start_product<TILE_KEYS, true>(scores, q + (panel * shared.q.PANEL_BYTES + bytes),
                                       k + (panel * shared.k.PANEL_BYTES + bytes));
    }
    commit_products();
}

DEVICE void start_sums(f32 (&sums)[sum_layout::COUNT], u32 (&weights)[score_layout::COUNT / 2],
                       const rings &shared, u32 n)
{
    shared_matrix v = matrix_at(shared.v.tile(n), shared.v.PANEL_BYTES);
    shared.v.wait(n);
    pin(sums);
    pin(weights);
    open_products();
    UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16) {
        UNROLLED_FOR (int panel = 0; panel < VALUE_PANELS; panel += 2) {
            shared_matrix values = v + (panel * shared.v.PANEL_BYTES + key * ROW_BYTES);
            if (panel + 1 < VALUE_PANELS)
                start_product<2 * BOX>(sums + panel * BOX / 2, weights + key / 4, values);
            else
                start_product<BOX>(sums + panel * BOX / 2, weights + key / 4, values);
        }
    }
    commit_products();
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

        auto weigh_scores = [&](key_tile tile, bool is_last) {
            pin(scores);
            shared.k.release(n);
            if (is_last)
                shared.q.release(query_tile);
            softmax.weigh(p, t, {uniform(tile.first_key), uniform(tile.bias)}, scores);
        };
        if (count > 0) {
            key_tile tile = tiles[0];
            shared.q.wait(query_tile);
            start_scores(scores, shared, consumer, n);
            wait_for_products<0>();
            weigh_scores(tile, count == 1);
            pack_weights(weights, scores);
#pragma unroll 1
            for (i32 i = 1; i < count; i++) {
                tile = tiles[i];
                start_scores(scores, shared, consumer, ++n);
                start_sums(sums, weights, shared, n - 1);
                wait_for_products<1>();
                weigh_scores(tile, i + 1 == count);
                shared.v.wait(n - 1); /* long over, but it keeps ptxas from waiting before the exponentials */
                finish_sums(sums, shared, n - 1);
                pack_weights(weights, scores);
                shrink_sums<sum_layout>(sums, softmax);
            }
            start_sums(sums, weights, shared, n);
            finish_sums(sums, shared, n++);
            query_tile++;
        }
        store_results<sum_layout>(p, t, sums, softmax);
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
    publish_barriers();

    u32 warpgroup = uniform(threadIdx.x / WARPGROUP_THREADS);
    if (warpgroup == 0) {
        give_up_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == 0)
            produce(all, shared);
    } else {
        take_registers<CONSUMER_REGISTERS>();
        consume(all.common, shared, warpgroup - 1);
    }
}
