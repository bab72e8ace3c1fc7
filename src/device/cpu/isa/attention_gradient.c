/* The gradients of attention's q, k and v, in five products and with no score matrix.
 *
 * A panel of queries meets all its keys at once, so its softmax is exact with nothing kept from the forward
 * pass. With w the weights, and g the gradient of the result, all as [key, query]:
 *
 *     by_weights = dropout(v · gᵀ)       by_scores = scale · w ∘ (by_weights - Σ_keys w ∘ by_weights)
 *     dqᵀ = kᵀ · by_scores               dk += by_scores · q               dv += dropout(w) · g
 *
 * The last two sum over queries, and one panel is too shallow a product, so they wait for a block of panels.
 * Segments of keys whose weights are all 0 are left out of every product that follows.
 *
 * A task sums dk and dv over the blocks of one head. Heads that would leave threads idle are split, and
 * their sums are then added in order. A bias that heads share is prepared for a wave of blocks at a time. */
#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/query_panel.h"
#include "device/cpu/isa/routines.h"

#define BLOCK_PANELS ((64 + PANEL_WIDTH - 1) / PANEL_WIDTH)
#define BLOCK_QUERIES (BLOCK_PANELS * PANEL_WIDTH)

#define SPLITS_PER_THREAD 2
#define MERGED_KEYS 64

/* What is alike for k and v, each of which has a partner with a row for every query: q and g. */
enum { KEYS, VALUES, SIDES };

typedef struct side {
    const tn_heads *by_key, *by_query;
    int64_t size, stride; /* of a head; and that as whole vectors */
    int64_t first_result;
    int64_t first_sum; /* within a task's sums */

    /* In a worker's room. */
    int64_t rows;    /* [key, stride] */
    int64_t panel;   /* [feature, query of the panel] */
    int64_t block;   /* panels of [query of the block, feature] */
    int64_t factors; /* [key, query of the block]: by_scores, or the weights after dropout */
} side;

typedef struct gradient_job {
    const tn_attention *attention;
    side sides[SIDES];
    int64_t segments, blocks, wave_blocks, sum_floats;
    tn_span samples, wave; /* of the batch, and of each one's blocks */
    int64_t whole_heads, splits;
    tn_rooms rooms;
    tn_bias_rooms bias;
    int64_t kept_sums;                                                       /* in the shared room */
    int64_t own_sums, weights, by_weights, by_queries, result, shown_by_any; /* in a worker's room */
    int64_t shown;
} gradient_job;

/* A panel on its way through the steps below. */
typedef struct panel_work {
    const gradient_job *job;
    int worker;
    tn_query_panel panel;
    int64_t column;              /* within the block */
    float *weights, *by_weights; /* [key, query] */
    bool *shown;                 /* by segment */
    vector totals[TILE_VECTORS];
} panel_work;

static void *room_of(const gradient_job *job, int worker, int64_t offset)
{
    return worker_room(&job->rooms, worker, offset);
}

/* The next run of shown keys from `key` on; empty if there is none. */
static tn_span next_tile(const gradient_job *job, const bool *shown, int64_t key)
{
    int64_t keys = job->attention->keys;
    while (key < keys && !shown[key / SEGMENT_KEYS])
        key += SEGMENT_KEYS;
    int64_t end = key;
    while (end < keys && end - key < TILE_KEYS && shown[end / SEGMENT_KEYS])
        end += SEGMENT_KEYS;
    return (tn_span){key, tn_max(tn_min(end, keys) - key, 0)};
}

#define FOR_EACH_TILE(tile, job, shown)                             \
    for (tn_span tile = next_tile(job, shown, 0); (tile).count > 0; \
         (tile) = next_tile(job, shown, (tile).first + (tile).count))

static tn_matrix rows_from(const gradient_job *job, const side *s, int64_t key, int worker)
{
    return matrix_of_floats((const float *)room_of(job, worker, s->rows) + key * s->stride, s->stride);
}

/* out[key, query] = k · qᵀ or v · gᵀ */
static void multiply_by_panel(const panel_work *w, const side *s, tn_span keys, float *out)
{
    tn_multiply_panel(
        &(tn_panel_product){.rows = keys.count,
                            .columns = w->panel.queries.count,
                            .depth = s->size,
                            .a = rows_from(w->job, s, keys.first, w->worker),
                            .b = matrix_of_floats(room_of(w->job, w->worker, s->panel), PANEL_WIDTH),
                            .c = out + keys.first * PANEL_WIDTH,
                            .c_stride = PANEL_WIDTH});
}

/* Turns a segment's scores into weights, which are not yet divided by their total. False if all are 0. */
static bool exponentiate(panel_work *w, int64_t first_key, const vector *maxima)
{
    int64_t count = tn_min(w->job->attention->keys - first_key, SEGMENT_KEYS);
    bool has_weight = false;
    for (int64_t v = 0; v < w->panel.vectors; v++) {
        float *scores = w->weights + first_key * PANEL_WIDTH + v * LANES;
        vector total = vector_zero(), maximum = maxima[v];
        _Pragma("GCC unroll 4") for (int64_t key = 0; key < count; key++)
        {
            vector weight = softmax_exp(vector_load(scores + key * PANEL_WIDTH) - maximum);
            vector_store(scores + key * PANEL_WIDTH, weight);
            total += weight;
        }
        w->totals[v] += total;
        has_weight |= vector_any(vector_differs(total, vector_zero()));
    }
    return has_weight;
}

static void find_weights(panel_work *w, bool skips)
{
    const gradient_job *job = w->job;
    vector maxima[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) {
        maxima[v] = vector_of(LEAST_MAXIMUM);
        w->totals[v] = vector_zero();
    }
    for (int64_t segment = 0; segment < job->segments; segment++)
        w->shown[segment] = !skips || segment_shows(&w->panel, segment * SEGMENT_KEYS);
    FOR_EACH_TILE (keys, job, w->shown) {
        multiply_by_panel(w, &job->sides[KEYS], keys, w->weights);
        for (int64_t v = 0; v < w->panel.vectors; v++)
            maxima[v] = tn_bias_scores(&w->panel, v, keys, w->weights + keys.first * PANEL_WIDTH + v * LANES,
                                       maxima[v]);
    }
    for (int64_t segment = 0; segment < job->segments; segment++)
        if (w->shown[segment])
            w->shown[segment] = exponentiate(w, segment * SEGMENT_KEYS, maxima) || !skips;
}

/* Whether some query's weights are NaN, which then reaches even the keys that are hidden from it. */
static bool has_nan_weights(const panel_work *w)
{
    for (int64_t v = 0; v < w->panel.vectors; v++)
        if (vector_any(
                vector_is_nan(normalise(vector_zero(), normaliser_for(w->job->attention, w->totals[v])))))
            return true;
    return false;
}

/* Normalises one vector of queries' weights and applies the dropout, both to them, on their way to the block,
 * and to their gradient. Returns Σ w ∘ by_weights. */
TEMPLATE vector settle_weights(bool drops, const panel_work *w, int64_t v, tn_span keys)
{
    const tn_attention *a = w->job->attention;
    int64_t first = keys.first * PANEL_WIDTH + v * LANES;
    float *weights = w->weights + first, *by_weights = w->by_weights + first;
    float *kept = (float *)room_of(w->job, w->worker, w->job->sides[VALUES].factors) +
                  keys.first * BLOCK_QUERIES + w->column + v * LANES;
    normaliser by = normaliser_for(a, w->totals[v]);
    random_lanes lanes = drops ? start_dropout(&w->panel, v, keys.first) : (random_lanes){0};
    vector ratio = vector_of((float)a->dropout.ratio), factor = vector_of(dropout_factor(a));
    vector expected = vector_zero();
    for (int64_t key = 0; key < keys.count; key++, weights += PANEL_WIDTH, by_weights += PANEL_WIDTH) {
        vector weight = normalise(vector_load(weights), by), gradient = vector_load(by_weights),
               left = weight;
        if (drops) {
            vector_mask dropped = next_dropped(&lanes, ratio);
            left = vector_select(dropped, vector_zero(), weight * factor);
            gradient = vector_select(dropped, vector_zero(), gradient * factor);
            vector_store(by_weights, gradient);
        }
        vector_store(weights, weight);
        vector_store(kept + key * BLOCK_QUERIES, left);
        expected += weight * gradient;
    }
    return expected;
}

/* Turns by_weights into by_scores, and copies that to the block. */
static void differentiate_softmax(const panel_work *w, int64_t v, tn_span keys, vector expected)
{
    int64_t first = keys.first * PANEL_WIDTH + v * LANES;
    const float *weights = w->weights + first;
    float *gradients = w->by_weights + first, scale = w->job->attention->scale;
    float *copy = (float *)room_of(w->job, w->worker, w->job->sides[KEYS].factors) +
                  keys.first * BLOCK_QUERIES + w->column + v * LANES;
    for (int64_t key = 0; key < keys.count; key++, weights += PANEL_WIDTH, gradients += PANEL_WIDTH) {
        vector gradient = vector_load(weights) * (vector_load(gradients) - expected) * scale;
        vector_store(gradients, gradient);
        vector_store(copy + key * BLOCK_QUERIES, gradient);
    }
}

static void deliver_query_gradient(const panel_work *w, const float *transposed)
{
    const tn_query_panel *p = &w->panel;
    const tn_attention *a = p->attention;
    float *result = room_of(w->job, w->worker, w->job->result);
    int64_t stride = w->job->sides[KEYS].stride, pitch = a->heads * a->key_size;
    tn_matrix rows = matrix_transposed(matrix_of_floats(transposed, PANEL_WIDTH));
    tn_copy_matrix(result, stride, &rows, p->queries.count, a->key_size);
    int64_t first = (p->batch * a->queries + p->queries.first) * pitch + p->head * a->key_size;
    deliver(&a->result, (tn_tile){result, stride, first, pitch, p->queries.count, a->key_size}, w->worker);
}

/* Delivers dq, and leaves the panel's part of the block's factors. */
static void differentiate_panel(panel_work *w)
{
    const gradient_job *job = w->job;
    const tn_attention *a = job->attention;
    tn_prepare_own_bias(&w->panel, w->worker);
    for (const side *s = job->sides; s < job->sides + SIDES; s++)
        tn_load_query_panel(room_of(job, w->worker, s->panel), &w->panel, s->by_query, s->size,
                            s == &job->sides[KEYS] ? a->scale : 1);
    find_weights(w, true);
    if (has_nan_weights(w))
        find_weights(w, false);

    vector expected[TILE_VECTORS] = {0};
    FOR_EACH_TILE (keys, job, w->shown) {
        multiply_by_panel(w, &job->sides[VALUES], keys, w->by_weights);
        for (int64_t v = 0; v < w->panel.vectors; v++)
            expected[v] +=
                a->dropout.ratio > 0 ? settle_weights(true, w, v, keys) : settle_weights(false, w, v, keys);
    }

    tn_panel_product sum = {.rows = a->key_size,
                            .columns = w->panel.queries.count,
                            .c = room_of(job, w->worker, job->by_queries),
                            .c_stride = PANEL_WIDTH};
    FOR_EACH_TILE (keys, job, w->shown) {
        for (int64_t v = 0; v < w->panel.vectors; v++)
            differentiate_softmax(w, v, keys, expected[v]);
        sum.depth = keys.count;
        sum.a = matrix_transposed(rows_from(job, &job->sides[KEYS], keys.first, w->worker));
        sum.b = matrix_of_floats(w->by_weights + keys.first * PANEL_WIDTH, PANEL_WIDTH);
        tn_multiply_panel(&sum);
        sum.accumulate = true;
    }
    if (!sum.accumulate)
        memset(sum.c, 0, (size_t)a->key_size * PANEL_WIDTH * sizeof(float));
    deliver_query_gradient(w, sum.c);
}

/* Finds the segments that some panel of the block shows, and clears their factors for the others. */
static const bool *join_panels(const gradient_job *job, int64_t panels, int worker)
{
    const bool *shown = room_of(job, worker, job->shown);
    bool *any = room_of(job, worker, job->shown_by_any);
    for (int64_t segment = 0; segment < job->segments; segment++) {
        any[segment] = false;
        for (int64_t panel = 0; panel < panels; panel++)
            any[segment] |= shown[panel * job->segments + segment];
        for (int64_t panel = 0; panel < panels && any[segment]; panel++) {
            for (int s = 0; s < SIDES && !shown[panel * job->segments + segment]; s++) {
                float *factors = (float *)room_of(job, worker, job->sides[s].factors) +
                                 segment * SEGMENT_KEYS * BLOCK_QUERIES + panel * PANEL_WIDTH;
                for (int64_t key = 0; key < SEGMENT_KEYS; key++)
                    memset(factors + key * BLOCK_QUERIES, 0, PANEL_WIDTH * sizeof(float));
            }
        }
    }
    return any;
}

/* Adds a block's part to dk or dv. */
static void sum_over_queries(const gradient_job *job, const side *s, tn_matrix by_query, int64_t count,
                             const bool *shown, float *sums, int worker)
{
    float *panels = room_of(job, worker, s->block);
    const float *factors = room_of(job, worker, s->factors);
    tn_pack_panels(panels, BLOCK_QUERIES * PANEL_WIDTH, &by_query, count, s->size);
    FOR_EACH_TILE (keys, job, shown) {
        for (int64_t feature = 0; feature < s->size; feature += PANEL_WIDTH)
            tn_multiply_panel(&(tn_panel_product){
                .rows = keys.count,
                .columns = tn_min(s->size - feature, PANEL_WIDTH),
                .depth = count,
                .a = matrix_of_floats(factors + keys.first * BLOCK_QUERIES, BLOCK_QUERIES),
                .b = matrix_of_floats(panels + feature * BLOCK_QUERIES, PANEL_WIDTH),
                .c = sums + s->first_sum + keys.first * s->stride + feature,
                .c_stride = s->stride,
                .accumulate = true});
    }
}

/* `head` counts through the wave's samples, and `panel` through its blocks. */
static tn_query_panel panel_at(const gradient_job *job, int64_t head, int64_t panel, int worker)
{
    const tn_attention *a = job->attention;
    int64_t sample = head / a->heads;
    tn_panel_place place = {job->samples.first + sample, head % a->heads,
                            job->wave.first * BLOCK_QUERIES + panel * PANEL_WIDTH,
                            sample * job->wave_blocks * BLOCK_PANELS + panel};
    return tn_query_panel_at(a, &job->bias, &job->rooms, place, worker);
}

static void differentiate_block(const gradient_job *job, int64_t head, int64_t block, float *sums, int worker)
{
    const tn_attention *a = job->attention;
    int64_t first = (job->wave.first + block) * BLOCK_QUERIES,
            count = tn_min(a->queries - first, BLOCK_QUERIES);
    int64_t panels = tn_divide_up(count, PANEL_WIDTH);
    panel_work w = {job, worker, .weights = room_of(job, worker, job->weights),
                    .by_weights = room_of(job, worker, job->by_weights)};
    for (int64_t panel = 0; panel < panels; panel++) {
        w.panel = panel_at(job, head, block * BLOCK_PANELS + panel, worker);
        w.column = panel * PANEL_WIDTH;
        w.shown = (bool *)room_of(job, worker, job->shown) + panel * job->segments;
        differentiate_panel(&w);
    }
    const bool *shown = join_panels(job, panels, worker);
    for (const side *s = job->sides; s < job->sides + SIDES; s++) {
        tn_matrix rows = head_matrix(a->dtype, s->by_query, w.panel.batch, w.panel.head);
        sum_over_queries(job, s, matrix_from(rows, first, 0), count, shown, sums, worker);
    }
}

/* Sums that outlast their task are in the shared room. */
static float *sums_of_task(const gradient_job *job, int64_t task, int worker)
{
    int64_t slot = job->wave_blocks < job->blocks ? task : task - job->whole_heads;
    return slot < 0 ? room_of(job, worker, job->own_sums)
                    : shared_room(&job->rooms, job->kept_sums + slot * job->sum_floats * FLOAT_BYTES);
}

static void deliver_sums(const gradient_job *job, int64_t head, tn_span keys, const float *sums, int worker)
{
    const tn_attention *a = job->attention;
    int64_t row =
        ((job->samples.first + head / a->heads) * a->keys + keys.first) * a->heads + head % a->heads;
    for (const side *s = job->sides; s < job->sides + SIDES; s++)
        deliver(&a->result,
                (tn_tile){sums + s->first_sum + keys.first * s->stride, s->stride,
                          s->first_result + row * s->size, a->heads * s->size, keys.count, s->size},
                worker);
}

static void differentiate_head(void *argument, int64_t task, int worker)
{
    const gradient_job *job = argument;
    const tn_attention *a = job->attention;
    int64_t splits = task < job->whole_heads ? 1 : job->splits, later = task - job->whole_heads;
    int64_t head = job->whole_heads + later / splits, split = later % splits;
    float *sums = sums_of_task(job, task, worker);
    if (job->wave.first == 0)
        memset(sums, 0, (size_t)job->sum_floats * sizeof *sums);

    /* Keys and values are read many times, and in both directions, so a dense float32 copy repays itself. */
    for (const side *s = job->sides; s < job->sides + SIDES; s++) {
        tn_matrix rows = head_matrix(a->dtype, s->by_key, job->samples.first + head / a->heads,
                                     head % a->heads / a->group);
        tn_copy_matrix(room_of(job, worker, s->rows), s->stride, &rows, a->keys, s->size);
    }

    /* Blocks are dealt back and forth, which evens out a causal mask. */
    for (int64_t block = 0; block < job->wave.count && !is_cancelled(&job->rooms, worker); block++)
        if (split == (block / splits % 2 ? splits - 1 - block % splits : block % splits))
            differentiate_block(job, head, block, sums, worker);
    if (splits == 1 && job->wave.first + job->wave.count == job->blocks)
        deliver_sums(job, head, (tn_span){0, a->keys}, sums, worker);
}

static void merge_splits(void *argument, int64_t index, int worker)
{
    const gradient_job *job = argument;
    int64_t pieces = tn_divide_up(job->attention->keys, MERGED_KEYS), first = index % pieces * MERGED_KEYS;
    int64_t first_task = job->whole_heads + index / pieces * job->splits;
    tn_span keys = {first, tn_min(job->attention->keys - first, MERGED_KEYS)};
    float *merged = sums_of_task(job, first_task, worker);
    for (int64_t split = 1; split < job->splits; split++) {
        const float *other = sums_of_task(job, first_task + split, worker);
        for (const side *s = job->sides; s < job->sides + SIDES; s++)
            for (int64_t i = s->first_sum + first * s->stride, end = i + keys.count * s->stride; i < end;
                 i += LANES)
                vector_store(merged + i, vector_load(merged + i) + vector_load(other + i));
    }
    deliver_sums(job, job->whole_heads + index / pieces, keys, merged, worker);
}

static void prepare_shared_bias(void *argument, int64_t index, int worker)
{
    const gradient_job *job = argument;
    int64_t panels = job->wave.count * BLOCK_PANELS, panel = index / TILE_VECTORS;
    tn_query_panel p = panel_at(job, panel / panels * job->attention->heads, panel % panels, worker);
    if (index % TILE_VECTORS * LANES < p.queries.count)
        tn_prepare_bias_vector(&p, index % TILE_VECTORS, worker);
}

static void run_samples(gradient_job *job, tn_team *team, int threads)
{
    int64_t heads = job->samples.count * job->attention->heads, left_over = heads % threads;
    job->whole_heads = heads - left_over;
    job->splits = left_over ? tn_min(SPLITS_PER_THREAD * threads / left_over, job->wave_blocks) : 1;
    for (int64_t first = 0; first < job->blocks; first += job->wave_blocks) {
        job->wave = (tn_span){first, tn_min(job->blocks - first, job->wave_blocks)};
        if (job->bias.is_shared)
            run_tasks(team, threads, job->samples.count * job->wave.count * BLOCK_PANELS * TILE_VECTORS,
                      prepare_shared_bias, job);
        run_tasks(team, threads, job->whole_heads + left_over * job->splits, differentiate_head, job);
    }
    if (job->splits > 1)
        run_tasks(team, threads, left_over * tn_divide_up(job->attention->keys, MERGED_KEYS), merge_splits,
                  job);
}

static void claim_rooms(gradient_job *job, int64_t wave_samples, int threads)
{
    const tn_attention *a = job->attention;
    int64_t *room = &job->rooms.worker_bytes, sum_bytes = 0;
    job->bias = tn_claim_bias_rooms(&job->rooms, a, wave_samples * job->wave_blocks * BLOCK_PANELS);
    for (side *s = job->sides; s < job->sides + SIDES; s++) {
        s->stride = tn_round_up(s->size, LANES);
        s->first_sum = claim_floats(&sum_bytes, a->keys, s->stride) / FLOAT_BYTES;
        s->rows = claim_floats(room, a->keys, s->stride);
        s->panel = claim_floats(room, s->size, PANEL_WIDTH);
        s->block = claim_floats(room, BLOCK_QUERIES, tn_round_up(s->size, PANEL_WIDTH));
        s->factors = claim_floats(room, job->bias.padded_keys, BLOCK_QUERIES);
    }
    job->sum_floats = sum_bytes / FLOAT_BYTES;
    int64_t slots =
        (threads > 1 ? SPLITS_PER_THREAD * threads : 0) + (job->wave_blocks < job->blocks ? a->heads : 0);
    job->kept_sums = claim_bytes(&job->rooms.shared_bytes, slots, sum_bytes);
    job->own_sums = claim_bytes(room, 1, sum_bytes);
    job->weights = claim_floats(room, a->keys, PANEL_WIDTH);
    job->by_weights = claim_floats(room, a->keys, PANEL_WIDTH);
    job->by_queries = claim_floats(room, a->key_size, PANEL_WIDTH);
    job->result = claim_floats(room, PANEL_WIDTH, job->sides[KEYS].stride);
    job->shown = claim_bytes(room, BLOCK_PANELS, job->segments);
    job->shown_by_any = claim_bytes(room, 1, job->segments);
}

static void deliver_zeros(const tn_sink *sink, int64_t count)
{
    static const float zeros[256];
    for (int64_t first = 0; first < count; first += TN_COUNT_OF(zeros))
        deliver(sink, (tn_tile){zeros, 0, first, 0, 1, tn_min(count - first, TN_COUNT_OF(zeros))}, 0);
}

bool tn_differentiate_attention(const tn_attention *a, const tn_heads *result_gradient, tn_team *team)
{
    int64_t heads = a->batch * a->heads;
    gradient_job job = {
        .attention = a,
        .sides = {[KEYS] = {&a->k, &a->q, a->key_size, .first_result = heads * a->queries * a->key_size},
                  [VALUES] = {&a->v, result_gradient, a->value_size,
                              .first_result = heads * (a->queries + a->keys) * a->key_size}},
        .segments = tn_divide_up(a->keys, SEGMENT_KEYS),
        .blocks = tn_divide_up(a->queries, BLOCK_QUERIES)};
    if (heads == 0 || a->queries == 0 || a->keys == 0) {
        deliver_zeros(&a->result, job.sides[VALUES].first_result + heads * a->keys * a->value_size);
        return true;
    }

    int threads = threads_for(team, (double)(heads * a->queries) * (double)(a->keys + LANES) *
                                        (double)(3 * a->key_size + 2 * a->value_size + 4 * LANES));
    int64_t wave_samples = a->batch;
    job.wave_blocks = job.blocks;
    if (heads_share_bias(a)) {
        int64_t blocks = tn_max(panels_in_cache(a, threads) / BLOCK_PANELS,
                                tn_divide_up(SPLITS_PER_THREAD * threads, a->heads));
        job.wave_blocks = tn_min(blocks, job.blocks);
        wave_samples = tn_min(blocks / job.wave_blocks, a->batch);
    }
    claim_rooms(&job, wave_samples, threads);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    for (int64_t first = 0; first < a->batch; first += wave_samples) {
        job.samples = (tn_span){first, tn_min(a->batch - first, wave_samples)};
        run_samples(&job, team, threads);
    }
    return true;
}
