/* The plan of attention's kernels for Hopper.
 *
 * One thread of the first warpgroup copies tiles to shared memory, and each other warpgroup consumes them for
 * 64 rows of a task. A block takes task after task, so the copies for the next one overlap the end of the
 * last. */

constexpr int CONSUMERS = THREADS / WARPGROUP_THREADS - 1;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 232;

/* A tile in shared memory is panels of 64 columns, and is copied in boxes of 64 rows of a panel. */
constexpr int BOX = 64, ROW_BYTES = 128;
static_assert(TILE_QUERIES == CONSUMERS * BOX);

typedef fragments<1, TILE_KEYS> score_layout;
template <int SIZE> using layout_of_sums = fragments<1, divide_up(SIZE, BOX) * BOX>;

/* Buffers that the producer fills and the consumers empty in turn. Each side numbers the tiles that pass. */
template <int STAGES, int ROWS, int SIZE> struct ring {
    static constexpr int PANELS = divide_up(SIZE, BOX);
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

    /* The caller may go on to copy `more_bytes` that arrive with the tile. */
    DEVICE void fill(u32 n, const tensor_map &map, i32 batch, i32 head, i32 first_row,
                     u32 more_bytes = 0) const
    {
        empty(n).wait(~(n / STAGES) & 1);
        full(n).arrive_expecting(TILE_BYTES + more_bytes);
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

/* The swizzle repeats every 1024 bytes. */
DEVICE u32 first_tile_in(u32 memory)
{
    return (memory + 1023) & ~1023u;
}

/* Tasks grow shorter, so every other round deals them backwards to even out the blocks' work. */
DEVICE u32 task_in_round(u32 round)
{
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

/* scores = q·kᵀ, for the consumer's rows of q and the tile `n` of k. */
template <int STAGES, int SIZE>
DEVICE void start_scores(f32 (&scores)[score_layout::COUNT], const ring<1, TILE_QUERIES, SIZE> &q,
                         u32 consumer, const ring<STAGES, TILE_KEYS, SIZE> &k, u32 n)
{
    shared_matrix left = matrix_at(q.tiles + consumer * BOX * ROW_BYTES), right = matrix_at(k.tile(n));
    k.wait(n);
    open_products();
    start_product<TILE_KEYS, false>(scores, left, right);
    UNROLLED_FOR (int feature = 16; feature < SIZE; feature += 16) {
        u32 panel = feature / BOX, bytes = feature % BOX * sizeof(element);
        start_product<TILE_KEYS, true>(scores, left + (panel * q.PANEL_BYTES + bytes),
                                       right + (panel * k.PANEL_BYTES + bytes));
    }
    commit_products();
}

/* sums += weights·v, for the tile `n` of v, which has arrived. */
template <int STAGES, int SIZE>
DEVICE void start_sums(f32 (&sums)[layout_of_sums<SIZE>::COUNT], u32 (&weights)[score_layout::COUNT / 2],
                       const ring<STAGES, TILE_KEYS, SIZE> &v, u32 n)
{
    shared_matrix right = matrix_at(v.tile(n), v.PANEL_BYTES);
    pin(sums);
    pin(weights);
    open_products();
    UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16) {
        UNROLLED_FOR (int panel = 0; panel < v.PANELS; panel += 2) {
            shared_matrix values = right + (panel * v.PANEL_BYTES + key * ROW_BYTES);
            if (panel + 1 < v.PANELS)
                start_product<2 * BOX>(sums + panel * BOX / 2, weights + key / 4, values);
            else
                start_product<BOX>(sums + panel * BOX / 2, weights + key / 4, values);
        }
    }
    commit_products();
}

/* The whole block calls this, once thread 0 has started the barriers. */
template <class Produce, class Consume> DEVICE void share_roles(Produce produce, Consume consume)
{
    publish_barriers();
    u32 warpgroup = uniform(threadIdx.x / WARPGROUP_THREADS);
    if (warpgroup == 0) {
        give_up_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == 0)
            produce();
    } else {
        take_registers<CONSUMER_REGISTERS>();
        consume(warpgroup - 1);
    }
}
