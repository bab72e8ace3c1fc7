/* What every attention kernel shares: its parameters, the list of key tiles to visit, and the running
 * softmax.
 *
 * The printed lines before this file (see attention_source.c) give the type `element`, KEY_SIZE, VALUE_SIZE,
 * TILE_QUERIES, TILE_KEYS, THREADS, BLOCKS_PER_PROCESSOR, HAS_DROPOUT, HAS_BIAS, and the bias as bias_at().
 */

#define MINUS_INFINITY __uint_as_float(0xff800000u)

constexpr f32 LOG2_E = 1.44269504089f;

/* A running maximum starts here and not at -inf, so that subtracting it from a score of -inf is not NaN. */
constexpr f32 LEAST_MAXIMUM = -3.40282346639e38f;

/* [batch, head, position, feature], with the features adjacent. */
struct heads {
    const element *data;
    i64 batch_stride, head_stride, position_stride;

    DEVICE const element *start(i32 batch, i32 head) const
    {
        return data + batch * batch_stride + head * head_stride;
    }
};

/* [batch, position, head, feature], dense. */
template <int SIZE> struct written_heads {
    element *data;
    i32 positions, head_count;

    DEVICE element *row(i32 batch, i32 head, i32 position) const
    {
        return data + (((i64)batch * positions + position) * head_count + head) * SIZE;
    }
};

/* A tile that starts at the position `first`. `bias` is that of every score in it, or NaN if they differ. */
struct alignas(8) listed_tile {
    i32 first;
    f32 bias;
};

/* What only the gradient's kernels take: see attention_gradient.cuh. */
struct gradient_parameters {
    heads result, of_result;
    element *of_q, *of_k, *of_v;
    struct query_statistics *statistics;
    listed_tile *summary_by_keys;
};

/* As tn_gpu_attention_arguments. */
struct parameters {
    heads q, k, v;
    element *result;      /* [batch, query, head, feature] */
    listed_tile *summary; /* see attention_summary.cu */
    f32 *partials;        /* see attention_decode.cu */
    u32 *tickets;
    i32 batch_count, head_count, group, queries, keys;
    i32 summary_dims[3]; /* batches, heads and tiles of queries: 1 if the bias is the same for all */
    u32 pairs_together, splits;
    f32 scale, undefined;   /* the latter is the result of a row whose weights are NaN */
    const u64 *dropout_key; /* it changes with each run, and these arguments may be frozen */
    u32 least_kept;         /* of the random bits */
    f32 kept_factor;
    gradient_parameters gradient;
    bias::parameters of_bias;

    DEVICE f32 bias_of(i32 batch, i32 head, i32 query, i32 key) const
    {
        return bias_at(of_bias, head_count, queries, keys, batch, head, query, key);
    }

    DEVICE written_heads<VALUE_SIZE> results() const
    {
        return {result, queries, head_count};
    }
};

/* ---- Arithmetic ---- */

DEVICE f32 power_of_two(f32 x)
{
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* The maximum is subtracted before anything is scaled, which could overflow or lose digits. */
DEVICE f32 weight_of(f32 score, f32 maximum)
{
    return power_of_two((score - maximum) * LOG2_E);
}

/* A bias of -inf wins even over a product of NaN or +inf. */
DEVICE f32 biased_score(f32 product, f32 scale, f32 bias)
{
    return fmaf(bias == MINUS_INFINITY ? 0 : product, scale, bias);
}

/* Divides weighted sums by the total of their weights, which is 0 if every key was hidden, and NaN after a
 * score of NaN or +inf. */
struct normaliser {
    bool is_defined;
    f32 factor, undefined;

    DEVICE f32 operator()(f32 sum) const
    {
        return is_defined ? sum * factor : undefined;
    }
};

DEVICE normaliser normaliser_for(const parameters &p, f32 total, f32 factor = 1)
{
    return {total > 0, __fdividef(factor, total), p.undefined};
}

/* ---- Tasks: a tile of one head's queries, or for the gradients of k and v, of its keys ---- */

struct task {
    i32 batch, head, first;
};

template <bool OF_QUERIES> DEVICE u32 tasks_per_pair(const parameters &p)
{
    return divide_up(OF_QUERIES ? p.queries : p.keys, TILE_QUERIES);
}

template <bool OF_QUERIES = true> DEVICE u32 task_count(const parameters &p)
{
    return p.batch_count * p.head_count * tasks_per_pair<OF_QUERIES>(p);
}

/* Pairs of a batch and a head are taken in sets whose operands fit the cache. Within a set the last queries
 * or the first keys come first, since under a causal mask they take longest. */
template <bool OF_QUERIES = true> DEVICE task task_at(const parameters &p, u32 number)
{
    u32 tiles = tasks_per_pair<OF_QUERIES>(p), set_tasks = p.pairs_together * tiles;
    u32 first_pair = number / set_tasks * p.pairs_together, rest = number % set_tasks;
    u32 pairs = min(p.pairs_together, p.batch_count * p.head_count - first_pair);
    u32 pair = first_pair + rest % pairs;
    return {(i32)(pair / p.head_count), (i32)(pair % p.head_count),
            (i32)(OF_QUERIES ? tiles - 1 - rest / pairs : rest / pairs) * TILE_QUERIES};
}

DEVICE u32 summary_pair(const parameters &p, const task &t)
{
    return min(t.batch, p.summary_dims[0] - 1) * p.summary_dims[1] + min(t.head, p.summary_dims[1] - 1);
}

DEVICE listed_tile *summary_row(const parameters &p, u32 row)
{
    return p.summary + (i64)row * (1 + divide_up(p.keys, TILE_KEYS));
}

/* See attention_summary_by_keys.cu. */
DEVICE listed_tile *summary_column(const parameters &p, u32 column)
{
    return p.gradient.summary_by_keys + (i64)column * (1 + p.summary_dims[2] * (TILE_QUERIES / TILE_KEYS));
}

DEVICE listed_tile read_tile(const listed_tile *tile)
{
    int2 words = read_only((const int2 *)tile);
    return {words.x, __int_as_float(words.y)};
}

/* The tiles of keys that a task has to visit. */
struct tile_list {
    const listed_tile *row;
    i32 count;

    DEVICE listed_tile operator[](i32 i) const
    {
        return HAS_BIAS ? read_tile(row + 1 + i) : listed_tile{i * TILE_KEYS, 0};
    }
};

DEVICE tile_list tiles_of(const parameters &p, const task &t)
{
    if constexpr (!HAS_BIAS)
        return {nullptr, divide_up(p.keys, TILE_KEYS)};
    i32 tiles = p.summary_dims[2];
    const listed_tile *row =
        summary_row(p, summary_pair(p, t) * tiles + min(t.first / TILE_QUERIES, tiles - 1));
    return {row, read_only(&row->first)};
}

/* ---- A thread's scores ----
 *
 * A `Layout` says where its COUNT scores of a tile lie: score i is in its row row_of(i), of ROWS, which is
 * the tile's row first_row() + row_offset(row), and in the column first_column() + column_of(i). A row is
 * shared by LANES neighbouring threads. Rows are the task's positions, and columns those of the listed tile.
 */

template <class Layout> DEVICE f32 sum_along_row(f32 value)
{
    UNROLLED_FOR (u32 mask = 1; mask < Layout::LANES; mask *= 2)
        value += exchange(value, mask);
    return value;
}

/* Which weights dropout keeps. Each one's counter is its place in [batch, head, query, key]. */
template <class Layout, bool ROWS_ARE_QUERIES = true> struct dropout_mask {
    u64 key;
    count_t first, row_stride, column_stride;
    u32 least_kept;

    DEVICE dropout_mask(const parameters &p, const task &t, listed_tile tile)
    {
        key = HAS_DROPOUT ? read_only(p.dropout_key) : 0;
        row_stride = ROWS_ARE_QUERIES ? p.keys : 1;
        column_stride = ROWS_ARE_QUERIES ? 1 : p.keys;
        first = (count_t)(t.batch * p.head_count + t.head) * p.queries * p.keys +
                (t.first + Layout::first_row()) * row_stride +
                (tile.first + Layout::first_column()) * column_stride;
        least_kept = p.least_kept;
    }

    DEVICE bool keeps(int i) const
    {
        count_t offset =
            Layout::row_offset(Layout::row_of(i)) * row_stride + Layout::column_of(i) * column_stride;
        return !HAS_DROPOUT || random_bits(first + offset, key) >= least_kept;
    }
};

/* One thread's part of the running softmax. */
template <class Layout> struct running_softmax {
    f32 maximum[Layout::ROWS], total[Layout::ROWS];
    f32 shrink[Layout::ROWS]; /* by which the last tile has reduced all earlier weights */

    DEVICE running_softmax()
    {
        UNROLLED_FOR (int row = 0; row < Layout::ROWS; row++) {
            maximum[row] = LEAST_MAXIMUM;
            total[row] = 0;
        }
    }

    /* Turns products into scores, and hides the keys beyond the last. */
    static DEVICE void add_bias(const parameters &p, const task &t, listed_tile tile,
                                f32 (&scores)[Layout::COUNT])
    {
        i32 first_query = t.first + Layout::first_row(), first_key = tile.first + Layout::first_column();
        i32 keys_left = p.keys - first_key;
        if (!HAS_BIAS || tile.bias == tile.bias) {
            UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++)
                scores[i] =
                    fmaf(Layout::column_of(i) < keys_left ? scores[i] : MINUS_INFINITY, p.scale, tile.bias);
            return;
        }
        UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++) {
            i32 query = min(first_query + Layout::row_offset(Layout::row_of(i)), p.queries - 1);
            f32 bias = p.bias_of(t.batch, t.head, query, min(first_key + Layout::column_of(i), p.keys - 1));
            scores[i] =
                biased_score(scores[i], p.scale, Layout::column_of(i) < keys_left ? bias : MINUS_INFINITY);
        }
    }

    /* Subtracts each row's greatest score, and returns it times `scale`. It ignores NaN, which stays in the
     * scores. */
    static DEVICE void centre(f32 (&scores)[Layout::COUNT], f32 scale, f32 (&out_greatest)[Layout::ROWS])
    {
        UNROLLED_FOR (int row = 0; row < Layout::ROWS; row++) {
            f32 greatest = LEAST_MAXIMUM;
            UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++)
                greatest = Layout::row_of(i) == row ? fmaxf(greatest, scores[i]) : greatest;
            UNROLLED_FOR (u32 mask = 1; mask < Layout::LANES; mask *= 2)
                greatest = fmaxf(greatest, exchange(greatest, mask));
            UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++)
                scores[i] = Layout::row_of(i) == row ? scores[i] - greatest : scores[i];
            out_greatest[row] = greatest * scale;
        }
    }

    /* Turns a tile's products into weights. Most tiles have no bias, and their scale is applied with the
     * exponential's own. Centring on each side of the branch saves copying the products' registers. */
    DEVICE void weigh(const parameters &p, const task &t, listed_tile tile, f32 (&scores)[Layout::COUNT])
    {
        f32 greatest[Layout::ROWS], offsets[Layout::ROWS], factor = LOG2_E;
        if (tile.bias == 0 && tile.first + TILE_KEYS <= p.keys) {
            centre(scores, p.scale, greatest);
            factor *= p.scale;
        } else {
            add_bias(p, t, tile, scores);
            centre(scores, 1, greatest);
        }
        UNROLLED_FOR (int row = 0; row < Layout::ROWS; row++) {
            f32 next = fmaxf(maximum[row], greatest[row]);
            offsets[row] = (greatest[row] - next) * LOG2_E;
            shrink[row] = weight_of(maximum[row], next);
            maximum[row] = next;
            total[row] *= shrink[row];
        }
        UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++) {
            scores[i] = power_of_two(fmaf(scores[i], factor, offsets[Layout::row_of(i)]));
            total[Layout::row_of(i)] += scores[i];
        }
    }

    /* The same, with 0 for the weights that are dropped. The others get their factor in finish(). */
    DEVICE void weigh_and_drop(const parameters &p, const task &t, listed_tile tile,
                               f32 (&scores)[Layout::COUNT])
    {
        weigh(p, t, tile, scores);
        const dropout_mask<Layout> mask(p, t, tile);
        UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++)
            scores[i] = mask.keeps(i) ? scores[i] : 0;
    }

    DEVICE normaliser finish(const parameters &p, int row) const
    {
        return normaliser_for(p, sum_along_row<Layout>(total[row]), HAS_DROPOUT ? p.kept_factor : 1);
    }
};
