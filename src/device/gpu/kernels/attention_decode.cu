/* Attention for few queries, where reading the keys and values is nearly all of the work.
 *
 * A *row* is a query of one head. TILE_QUERIES rows that have the same keys are taken by `splits` blocks,
 * which are dealt the keys in turn, so the grid does not depend on how many keys there are. Within a block, a
 * *team* of lanes holds a key, eight features each. Every team keeps a running softmax of its own. A block
 * merges those of its teams, and the last block to finish merges those of the blocks, always in the same
 * order.
 *
 * IS_ALIGNED says that rows of q, k and v are aligned to 16 bytes, and are whole pieces of eight features. */
#include "attention.cuh"

constexpr int ROWS = TILE_QUERIES, PIECE = 8;

/* The keys that a team has in flight: as many as its registers allow. */
constexpr int KEYS = (ROWS <= 2 && IS_ALIGNED ? 16 : 8) / sizeof(element);

DEVICE constexpr u32 team_for(int features)
{
    u32 lanes = KEYS > 4 ? KEYS : 4;
    while (lanes * PIECE < features)
        lanes *= 2;
    return lanes;
}

constexpr u32 LANES = team_for(KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE), TEAMS = THREADS / LANES;
constexpr int BLOCK_KEYS = TEAMS * KEYS, VALUE_PIECES = divide_up(VALUE_SIZE, PIECE);

/* ---- Pieces of rows ---- */

/* Stays packed until it is used. */
struct piece {
    u32 words[PIECE * sizeof(element) / 4];

    DEVICE f32 operator[](int i) const
    {
        if constexpr (is_same<element, f32>)
            return __uint_as_float(words[i]);
        else if constexpr (is_same<element, bf16>)
            return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
        else
            return widen(f16{(u16)(words[i / 2] >> i % 2 * 16)});
    }
};

DEVICE i32 first_feature()
{
    return threadIdx.x % LANES * PIECE;
}

/* This lane's piece of a row of SIZE features, with zeros beyond those and wherever it is not `wanted`. */
template <int SIZE> DEVICE piece load_piece(const element *from, bool wanted)
{
    piece loaded = {};
    if constexpr (IS_ALIGNED) {
        UNROLLED_FOR (int i = 0; i < sizeof loaded / 16; i++) {
            uint4 four = wanted && first_feature() < SIZE ? read_only((const uint4 *)from + i) : uint4{};
            u32 *words = loaded.words + 4 * i;
            words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
        }
    } else {
        UNROLLED_FOR (int i = 0; i < PIECE; i++) {
            bool exists = wanted && first_feature() + i < SIZE;
            if constexpr (is_same<element, f32>)
                loaded.words[i] = exists ? read_only((const u32 *)from + i) : 0;
            else
                loaded.words[i / 2] |= (exists ? (u32)read_only((const u16 *)from + i) : 0) << i % 2 * 16;
        }
    }
    return loaded;
}

/* The same for KEYS rows from the `first` on, with a bit of `wanted` for each. */
template <int SIZE>
DEVICE void load_pieces(piece (&to)[KEYS], const element *from, i64 stride, i32 first, u32 wanted)
{
    from += first * stride;
    UNROLLED_FOR (int i = 0; i < KEYS; i++, from += stride) {
        asm("" : "+l"(from)); /* or each address is multiplied out again, behind a branch of its own */
        to[i] = load_piece<SIZE>(from, wanted >> i & 1);
    }
}

/* Sums each of KEYS values over the team, and gives a lane the sum numbered lane % KEYS. At each step a lane
 * hands over half of what it has left, which takes far fewer exchanges than summing each by itself. */
DEVICE f32 sum_and_deal(f32 (&values)[KEYS])
{
    UNROLLED_FOR (int half = KEYS / 2; half > 0; half /= 2) {
        bool is_upper = threadIdx.x & half;
        UNROLLED_FOR (int i = 0; i < KEYS / 2; i++) {
            if (i < half) {
                f32 lower = values[i], upper = values[i + half];
                values[i] = (is_upper ? upper : lower) + exchange(is_upper ? lower : upper, half);
            }
        }
    }
    UNROLLED_FOR (u32 mask = KEYS; mask < LANES; mask *= 2)
        values[0] += exchange(values[0], mask);
    return values[0];
}

/* ---- Partial results ---- */

/* One row's softmax over some of the keys. attention_launch.c knows its size. */
struct alignas(16) partial {
    f32 sums[VALUE_PIECES * PIECE];
    f32 maximum, total;
};

/* Four columns of one. */
struct merged {
    float4 sums;
    f32 maximum, total;
};

DEVICE merged merge(const partial *parts, u32 count, i32 column)
{
    merged all = {{}, LEAST_MAXIMUM, 0};
#pragma unroll 8
    for (u32 i = 0; i < count; i++) {
        const partial &part = parts[i * ROWS];
        float4 sums = *(const float4 *)&part.sums[column];
        f32 maximum = fmaxf(all.maximum, part.maximum);
        f32 shrink = weight_of(all.maximum, maximum), weight = weight_of(part.maximum, maximum);
        auto mix = [&](f32 old, f32 added) { return fmaf(old, shrink, added * weight); };
        all = {{mix(all.sums.x, sums.x), mix(all.sums.y, sums.y), mix(all.sums.z, sums.z),
                mix(all.sums.w, sums.w)},
               maximum,
               mix(all.total, part.total)};
    }
    return all;
}

/* The rows of a block. Those beyond the last repeat it. */
struct row_set {
    i32 batch, key_head, first, count;

    DEVICE row_set(const parameters &p, u32 number)
    {
        u32 sets = divide_up(p.group * p.queries, ROWS), key_heads = p.head_count / p.group;
        batch = number / sets / key_heads;
        key_head = number / sets % key_heads;
        first = number % sets * ROWS;
        count = min(p.group * p.queries - first, ROWS);
    }

    DEVICE i32 head(const parameters &p, i32 row) const
    {
        return key_head * p.group + (u32)(first + min(row, count - 1)) % p.group;
    }

    DEVICE i32 query(const parameters &p, i32 row) const
    {
        return (u32)(first + min(row, count - 1)) / p.group;
    }
};

/* Merges parts[count][ROWS] into to[ROWS], or if that is null, into the result. */
DEVICE void merge_rows(const parameters &p, const row_set &rows, const partial *parts, u32 count, partial *to)
{
    constexpr int QUADS = divide_up(VALUE_SIZE, 4);
    for (i32 i = threadIdx.x; i < rows.count * QUADS; i += THREADS) {
        i32 row = i / QUADS, column = i % QUADS * 4;
        merged all = merge(parts + row, count, column);
        if (to) {
            *(float4 *)&to[row].sums[column] = all.sums;
            if (column == 0)
                to[row].maximum = all.maximum, to[row].total = all.total;
            continue;
        }
        const normaliser normalise = normaliser_for(p, all.total);
        const f32 sums[] = {all.sums.x, all.sums.y, all.sums.z, all.sums.w};
        element *result = p.results().row(rows.batch, rows.head(p, row), rows.query(p, row));
        UNROLLED_FOR (int j = 0; j < 4; j++)
            if (column + j < VALUE_SIZE)
                store(result + column + j, normalise(sums[j]));
    }
}

/* ---- Attending ---- */

/* Leaves this team's softmax over its share of the keys in parts[ROWS]. */
DEVICE void attend(const parameters &p, const row_set &rows, u32 split, partial *parts)
{
    const u32 lane = threadIdx.x % LANES, first_lane = threadIdx.x % WARP_THREADS - lane;
    piece queries[ROWS];
    f32 sums[ROWS][PIECE] = {}, maximum[ROWS], total[ROWS] = {};
    UNROLLED_FOR (int row = 0; row < ROWS; row++) {
        const element *q =
            p.q.start(rows.batch, rows.head(p, row)) + rows.query(p, row) * p.q.position_stride;
        queries[row] = load_piece<KEY_SIZE>(q + first_feature(), true);
        maximum[row] = LEAST_MAXIMUM;
    }

    const element *k = p.k.start(rows.batch, rows.key_head) + first_feature();
    const element *v = p.v.start(rows.batch, rows.key_head) + first_feature();
    for (i32 start = split * BLOCK_KEYS; start < p.keys; start += p.splits * BLOCK_KEYS) {
        i32 first_key = start + threadIdx.x / LANES * KEYS, own_key = first_key + lane % KEYS;
        f32 biases[ROWS];
        bool shows = false;
        UNROLLED_FOR (int row = 0; row < ROWS; row++) {
            f32 bias = p.bias_of(rows.batch, rows.head(p, row), rows.query(p, row), min(own_key, p.keys - 1));
            biases[row] = own_key < p.keys ? bias : MINUS_INFINITY;
            shows |= biases[row] != MINUS_INFINITY;
        }
        u32 shown = __ballot_sync(0xffffffffu, shows);

        /* With the branch after them, the compiler cannot hold the values' loads back until the keys arrive.
         */
        piece keys[KEYS], values[KEYS];
        load_pieces<KEY_SIZE>(keys, k, p.k.position_stride, first_key, shown >> first_lane);
        load_pieces<VALUE_SIZE>(values, v, p.v.position_stride, first_key, shown >> first_lane);
        if (!shown)
            continue;

        f32 products[ROWS][KEYS] = {}, weights[ROWS];
        UNROLLED_FOR (int i = 0; i < KEYS; i++)
            UNROLLED_FOR (int j = 0; j < PIECE; j++)
                UNROLLED_FOR (int row = 0; row < ROWS; row++)
                    products[row][i] = fmaf(queries[row][j], keys[i][j], products[row][i]);

        UNROLLED_FOR (int row = 0; row < ROWS; row++) {
            f32 score = biased_score(sum_and_deal(products[row]), p.scale, biases[row]);
            f32 next = fmaxf(maximum[row], score);
            UNROLLED_FOR (u32 mask = 1; mask < KEYS; mask *= 2)
                next = fmaxf(next, exchange(next, mask));
            f32 shrink = weight_of(maximum[row], next);
            maximum[row] = next;
            weights[row] = weight_of(score, next);
            total[row] = fmaf(total[row], shrink, weights[row]);
            UNROLLED_FOR (int j = 0; j < PIECE; j++)
                sums[row][j] *= shrink;
        }

        UNROLLED_FOR (int i = 0; i < KEYS; i++) {
            UNROLLED_FOR (int row = 0; row < ROWS; row++) {
                f32 weight = __shfl_sync(0xffffffffu, weights[row], i, KEYS);
                UNROLLED_FOR (int j = 0; j < PIECE; j++)
                    sums[row][j] = fmaf(weight, values[i][j], sums[row][j]);
            }
        }
    }

    UNROLLED_FOR (int row = 0; row < ROWS; row++) {
        UNROLLED_FOR (u32 mask = 1; mask < KEYS; mask *= 2)
            total[row] += exchange(total[row], mask);
        if (lane == 0)
            parts[row].maximum = maximum[row], parts[row].total = total[row];
        UNROLLED_FOR (int j = 0; j < PIECE; j++)
            if (lane < VALUE_PIECES)
                parts[row].sums[first_feature() + j] = sums[row][j];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR) KERNEL(const parameters *block)
{
    const parameters &p = share_arguments(block);
    __shared__ partial of_teams[TEAMS * ROWS];
    const u32 set_count = gridDim.x / p.splits, set = blockIdx.x % set_count, split = blockIdx.x / set_count;
    const u32 busy_splits = min(p.splits, (u32)divide_up(p.keys, BLOCK_KEYS));
    if (split >= busy_splits)
        return;

    const row_set rows(p, set);
    attend(p, rows, split, of_teams + threadIdx.x / LANES * ROWS);
    __syncthreads();
    partial *of_blocks = (partial *)p.partials + set * p.splits * ROWS;
    merge_rows(p, rows, of_teams, TEAMS, busy_splits > 1 ? of_blocks + split * ROWS : nullptr);
    if (busy_splits == 1)
        return;

    /* The last ticket turns the count back to 0. */
    __threadfence();
    __syncthreads();
    bool is_last = threadIdx.x == 0 && atomicInc(p.tickets + set, busy_splits - 1) == busy_splits - 1;
    __threadfence();
    if (__syncthreads_or(is_last))
        merge_rows(p, rows, of_blocks, busy_splits, nullptr);
}
