/* What the kernels for attention's gradient share. With w for the weights and g for the result's gradient:
 *
 *     slopes = w · (dropout(g·vᵀ) - delta), where a query's delta is the sum of g · result
 *     dq = scale · slopes·k        dk = scale · slopesᵀ·q        dv = dropout(w)ᵀ·g
 *
 * No sum is shared between tasks, so the weights are computed twice. A task *holds* TILE_QUERIES positions of
 * two operands, and *streams* tiles of TILE_KEYS positions of the other two. The first kernel holds q and g.
 * It finds the weights by the running softmax, gives dq, and leaves statistics for each query. The second
 * holds k and v, so its scores are transposed, and gives dk and dv; or for large heads, one kernel gives
 * each.
 *
 * The printed lines before this file give GIVES_Q, GIVES_K, GIVES_V and NAN_WEIGHTS_ARE_ZERO. */

constexpr bool NEEDS_SLOPES = GIVES_Q || GIVES_K;

/* Of a tile of queries. Those beyond the last have weights of 0. */
struct alignas(16) query_statistics {
    f32 maximum[TILE_KEYS], inverse_total[TILE_KEYS], delta[TILE_KEYS];
};

DEVICE query_statistics &statistics_at(const parameters &p, const task &t, u32 query)
{
    u32 tiles = tasks_per_pair<true>(p) * (TILE_QUERIES / TILE_KEYS);
    return p.gradient.statistics[(i64)(t.batch * p.head_count + t.head) * tiles + query / TILE_KEYS];
}

/* The two operands on one side of the products: q and g, or k and v. */
struct side {
    const heads &of_scores, &of_slopes;
    i32 head, end;
};

template <bool IS_HELD> DEVICE side side_of(const parameters &p, const task &t)
{
    if constexpr (IS_HELD == GIVES_Q)
        return {p.q, p.gradient.of_result, t.head, p.queries};
    else
        return {p.k, p.v, t.head / p.group, p.keys};
}

/* The tiles of queries that a task of keys has to visit. */
struct query_tile_list {
    const listed_tile *column;
    i32 count;
    bool repeats; /* one entry stands for every tile */

    DEVICE listed_tile operator[](i32 i) const
    {
        if constexpr (!HAS_BIAS)
            return {i * TILE_KEYS, 0};
        listed_tile tile = read_tile(column + 1 + (repeats ? 0 : i));
        return {repeats ? i * TILE_KEYS : tile.first, tile.bias};
    }
};

DEVICE auto streamed_tiles(const parameters &p, const task &t)
{
    if constexpr (GIVES_Q) {
        return tiles_of(p, t);
    } else if constexpr (!HAS_BIAS) {
        return query_tile_list{nullptr, divide_up(p.queries, TILE_KEYS)};
    } else {
        const listed_tile *column =
            summary_column(p, summary_pair(p, t) * tasks_per_pair<false>(p) + t.first / TILE_QUERIES);
        i32 count = read_only(&column->first);
        bool repeats = p.summary_dims[2] == 1;
        return query_tile_list{column, repeats ? count * divide_up(p.queries, TILE_KEYS) : count, repeats};
    }
}

/* Where the sums of the slopes go, and those of the weights. */
DEVICE written_heads<KEY_SIZE> gradient_of_scores_operand(const parameters &p)
{
    return {GIVES_Q ? p.gradient.of_q : p.gradient.of_k, GIVES_Q ? p.queries : p.keys, p.head_count};
}

DEVICE written_heads<VALUE_SIZE> gradient_of_values(const parameters &p)
{
    return {p.gradient.of_v, p.keys, p.head_count};
}

DEVICE normaliser for_values(const parameters &p)
{
    return {true, HAS_DROPOUT ? p.kept_factor : 1};
}

DEVICE f32 slope_of(const parameters &p, f32 weight, bool is_kept, f32 product, f32 delta)
{
    return weight * (HAS_DROPOUT ? fmaf(is_kept ? product : 0, p.kept_factor, -delta) : product - delta);
}

/* ---- One thread's part of a task. Rows are loaded LANES elements at a time ---- */

template <class Layout, int LANES> struct rows_of_queries {
    running_softmax<Layout> softmax;
    f32 delta[Layout::ROWS];

    static DEVICE i32 query_of(const task &t, int row)
    {
        return t.first + Layout::first_row() + Layout::row_offset(row);
    }

    DEVICE rows_of_queries(const parameters &p, const task &t)
    {
        const heads &results = p.gradient.result, &gradients = p.gradient.of_result;
        UNROLLED_FOR (int row = 0; row < Layout::ROWS; row++) {
            i32 query = min(query_of(t, row), p.queries - 1);
            const element *result = results.start(t.batch, t.head) + query * results.position_stride;
            const element *gradient = gradients.start(t.batch, t.head) + query * gradients.position_stride;
            f32 sum = 0;
            UNROLLED_FOR (int first = 0; first < VALUE_SIZE; first += Layout::LANES * LANES) {
                i32 feature = first + threadIdx.x % Layout::LANES * LANES;
                if (feature >= VALUE_SIZE)
                    continue;
                auto a = load_pack<LANES, WHOLE>(result + feature),
                     b = load_pack<LANES, WHOLE>(gradient + feature);
                UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                    sum = fmaf(a[lane], b[lane], sum);
            }
            delta[row] = sum_along_row<Layout>(sum);
        }
    }

    /* Turns products of q and k into weights, which are not yet divided by their total. */
    DEVICE void weigh(const parameters &p, const task &t, listed_tile tile, const query_statistics *,
                      f32 (&scores)[Layout::COUNT])
    {
        softmax.weigh(p, t, tile, scores);
    }

    /* Turns products of g and v into slopes. */
    DEVICE void differentiate(const parameters &p, const task &t, listed_tile tile, const query_statistics *,
                              f32 (&weights)[Layout::COUNT], f32 (&slopes)[Layout::COUNT]) const
    {
        const dropout_mask<Layout> mask(p, t, tile);
        UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++)
            slopes[i] = slope_of(p, weights[i], mask.keeps(i), slopes[i], delta[Layout::row_of(i)]);
    }

    /* Writes a row's statistics, and says what to do with its sums of slopes. */
    DEVICE normaliser finish(const parameters &p, const task &t, int row) const
    {
        const normaliser normalise = normaliser_for(p, sum_along_row<Layout>(softmax.total[row]));
        const u32 query = query_of(t, row);
        const bool exists = query < p.queries;
        if (threadIdx.x % Layout::LANES == 0) {
            query_statistics &own = statistics_at(p, t, query);
            own.maximum[query % TILE_KEYS] = exists ? softmax.maximum[row] : -MINUS_INFINITY;
            own.inverse_total[query % TILE_KEYS] = exists ? normalise(1) : 0;
            own.delta[query % TILE_KEYS] = exists ? delta[row] : 0;
        }
        return {normalise.is_defined, normalise.factor * p.scale, normalise.undefined};
    }
};

/* The same methods, with `known` for the tile's queries. A key beyond the last spoils only its own row. */
template <class Layout> struct rows_of_keys {
    DEVICE rows_of_keys(const parameters &, const task &)
    {
    }

    DEVICE void weigh(const parameters &p, const task &t, listed_tile tile, const query_statistics *known,
                      f32 (&scores)[Layout::COUNT]) const
    {
        if (!HAS_BIAS || tile.bias == tile.bias) {
            UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++)
                scores[i] = fmaf(scores[i], p.scale, tile.bias);
        } else {
            i32 first_key = t.first + Layout::first_row(), first_query = tile.first + Layout::first_column();
            UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++) {
                i32 key = min(first_key + Layout::row_offset(Layout::row_of(i)), p.keys - 1);
                i32 query = min(first_query + Layout::column_of(i), p.queries - 1);
                scores[i] = biased_score(scores[i], p.scale, p.bias_of(t.batch, t.head, query, key));
            }
        }
        UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++) {
            i32 query = Layout::first_column() + Layout::column_of(i);
            f32 weight = weight_of(scores[i], known->maximum[query]) * known->inverse_total[query];
            /* Clamping to [0, 1] makes NaN 0, and is part of the multiplication. */
            scores[i] = NAN_WEIGHTS_ARE_ZERO ? __saturatef(weight) : weight;
        }
    }

    /* Also drops weights. */
    DEVICE void differentiate(const parameters &p, const task &t, listed_tile tile,
                              const query_statistics *known, f32 (&weights)[Layout::COUNT],
                              f32 (&slopes)[Layout::COUNT]) const
    {
        const dropout_mask<Layout, false> mask(p, t, tile);
        UNROLLED_FOR (int i = 0; i < Layout::COUNT; i++) {
            bool is_kept = mask.keeps(i);
            if constexpr (NEEDS_SLOPES)
                slopes[i] = slope_of(p, weights[i], is_kept, slopes[i],
                                     known->delta[Layout::first_column() + Layout::column_of(i)]);
            weights[i] = is_kept ? weights[i] : 0;
        }
    }

    DEVICE normaliser finish(const parameters &p, const task &, int) const
    {
        return {true, p.scale};
    }
};

template <class Layout, int LANES> DEVICE auto start_rows(const parameters &p, const task &t)
{
    if constexpr (GIVES_Q)
        return rows_of_queries<Layout, LANES>(p, t);
    else
        return rows_of_keys<Layout>(p, t);
}
