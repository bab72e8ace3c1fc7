/* Attention for many queries, with a running softmax, so that only a tile of scores exists at a time.
 *
 * A task takes one panel of queries of one head, and works on transposes: scores[key, query] = k · qᵀ and
 * sums[feature, query] += vᵀ · weights. Queries then lie along the vectors, so the softmax needs no sums
 * across lanes, and keys and values are read in place, with no packing.
 *
 * A bias that heads share is prepared once, for a wave of panels, before their tasks run. */
#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/query_panel.h"
#include "device/cpu/isa/routines.h"

/* Fewer queries than this leave most of a vector empty. */
#define FEW_QUERIES (LANES / 2)

typedef struct attention_job {
    const tn_attention *attention;
    int64_t panels; /* for each batch */
    tn_span wave;   /* of (batch, panel) */
    tn_rooms rooms;
    tn_bias_rooms bias;
    int64_t queries, scores, sums, widened, result; /* in a worker's room */
} attention_job;

/* The running maximum and the sum of the weights, for each query. */
typedef struct running_softmax {
    vector maximum[TILE_VECTORS], total[TILE_VECTORS];
} running_softmax;

/* The last panels come first: under a causal mask they take longest. */
static tn_query_panel panel_at(const attention_job *job, int64_t in_wave, int64_t head, int worker)
{
    int64_t index = job->wave.first + in_wave, first = (job->panels - 1 - index % job->panels) * PANEL_WIDTH;
    return tn_query_panel_at(job->attention, &job->bias, &job->rooms,
                             (tn_panel_place){index / job->panels, head, first, in_wave}, worker);
}

static void prepare_shared_bias(void *argument, int64_t index, int worker)
{
    tn_query_panel p = panel_at(argument, index / TILE_VECTORS, 0, worker);
    if (index % TILE_VECTORS < p.vectors)
        tn_prepare_bias_vector(&p, index % TILE_VECTORS, worker);
}

/* The next run of keys from `key` on that some query sees; empty if there is none. */
static tn_span next_tile(const tn_query_panel *p, int64_t key)
{
    int64_t keys = p->attention->keys;
    while (key < keys && !segment_shows(p, key))
        key += SEGMENT_KEYS;
    int64_t end = key;
    while (end < keys && end - key < TILE_KEYS && segment_shows(p, end))
        end += SEGMENT_KEYS;
    return (tn_span){key, tn_max(tn_min(end, keys) - key, 0)};
}

static void drop_weights(const tn_query_panel *p, int64_t v, tn_span keys, float *weights)
{
    random_lanes lanes = start_dropout(p, v, keys.first);
    vector ratio = vector_of((float)p->attention->dropout.ratio),
           factor = vector_of(dropout_factor(p->attention));
    for (int64_t key = 0; key < keys.count; key++, weights += PANEL_WIDTH)
        vector_store(weights, vector_select(next_dropped(&lanes, ratio), vector_zero(),
                                            vector_load(weights) * factor));
}

/* Turns a tile of scores into weights, and rescales what was summed under a smaller maximum. */
static void weigh_scores(const tn_query_panel *p, tn_span keys, running_softmax *softmax, float *scores,
                         float *sums, int64_t summed_features)
{
    for (int64_t v = 0; v < p->vectors; v++, scores += LANES, sums += LANES) {
        vector maximum = tn_bias_scores(p, v, keys, scores, softmax->maximum[v]);
        vector total = vector_zero(), shrink = softmax_exp(softmax->maximum[v] - maximum);
        _Pragma("GCC unroll 4") for (int64_t key = 0; key < keys.count; key++)
        {
            vector weight = softmax_exp(vector_load(scores + key * PANEL_WIDTH) - maximum);
            vector_store(scores + key * PANEL_WIDTH, weight);
            total += weight;
        }
        if (p->attention->dropout.ratio > 0)
            drop_weights(p, v, keys, scores);
        if (vector_any(vector_differs(maximum, softmax->maximum[v])))
            for (int64_t feature = 0; feature < summed_features; feature++)
                vector_store(sums + feature * PANEL_WIDTH,
                             vector_load(sums + feature * PANEL_WIDTH) * shrink);
        softmax->maximum[v] = maximum;
        softmax->total[v] = vector_multiply_add(softmax->total[v], shrink, total);
    }
}

/* Values are read down their columns. At a stride of whole kilobytes these fall into so few sets of the cache
 * that a copy is faster. */
static tn_matrix tile_of_values(tn_matrix values, int64_t keys, int64_t size, float *room)
{
    if (values.dtype == TN_F32 && values.row_stride * FLOAT_BYTES % 1024 != 0)
        return values;
    tn_copy_matrix(room, tn_round_up(size, LANES), &values, keys, size);
    return matrix_of_floats(room, tn_round_up(size, LANES));
}

static void deliver_panel(const attention_job *job, const tn_query_panel *p, const running_softmax *softmax,
                          float *sums, int worker)
{
    const tn_attention *a = job->attention;
    for (int64_t v = 0; v < p->vectors; v++) {
        normaliser by = normaliser_for(a, softmax->total[v]);
        for (int64_t i = v * LANES, end = a->value_size * PANEL_WIDTH; i < end; i += PANEL_WIDTH)
            vector_store(sums + i, normalise(vector_load(sums + i), by));
    }
    float *result = worker_room(&job->rooms, worker, job->result);
    int64_t stride = tn_round_up(a->value_size, LANES), pitch = a->heads * a->value_size;
    tn_matrix transposed = matrix_transposed(matrix_of_floats(sums, PANEL_WIDTH));
    tn_copy_matrix(result, stride, &transposed, p->queries.count, a->value_size);
    int64_t first = (p->batch * a->queries + p->queries.first) * pitch + p->head * a->value_size;
    deliver(&a->result, (tn_tile){result, stride, first, pitch, p->queries.count, a->value_size}, worker);
}

static void attend_panel(void *argument, int64_t index, int worker)
{
    const attention_job *job = argument;
    const tn_attention *a = job->attention;
    /* A head's panels follow one another, while its keys and values are in cache. */
    tn_query_panel p = panel_at(job, index % job->wave.count, index / job->wave.count, worker);
    tn_prepare_own_bias(&p, worker);

    float *queries = worker_room(&job->rooms, worker, job->queries),
          *scores = worker_room(&job->rooms, worker, job->scores);
    float *sums = worker_room(&job->rooms, worker, job->sums),
          *widened = worker_room(&job->rooms, worker, job->widened);
    tn_load_query_panel(queries, &p, &a->q, a->key_size, a->scale);
    tn_matrix k = head_matrix(a->dtype, &a->k, p.batch, p.head / a->group);
    tn_matrix v = head_matrix(a->dtype, &a->v, p.batch, p.head / a->group);
    running_softmax softmax;
    for (int i = 0; i < TILE_VECTORS; i++) {
        softmax.maximum[i] = vector_of(LEAST_MAXIMUM);
        softmax.total[i] = vector_zero();
    }

    tn_panel_product score = {.columns = p.queries.count,
                              .depth = a->key_size,
                              .b = matrix_of_floats(queries, PANEL_WIDTH),
                              .c = scores,
                              .c_stride = PANEL_WIDTH};
    tn_panel_product sum = {.rows = a->value_size,
                            .columns = p.queries.count,
                            .b = matrix_of_floats(scores, PANEL_WIDTH),
                            .c = sums,
                            .c_stride = PANEL_WIDTH};
    for (tn_span keys = next_tile(&p, 0); keys.count > 0; keys = next_tile(&p, keys.first + keys.count)) {
        if (is_cancelled(&job->rooms, worker))
            return;
        score.rows = sum.depth = keys.count;
        score.a = matrix_with_float_rows(matrix_from(k, keys.first, 0), keys.count, a->key_size, widened);
        tn_multiply_panel(&score);
        weigh_scores(&p, keys, &softmax, scores, sums, sum.accumulate ? a->value_size : 0);
        sum.a = matrix_transposed(
            tile_of_values(matrix_from(v, keys.first, 0), keys.count, a->value_size, widened));
        tn_multiply_panel(&sum);
        sum.accumulate = true;
    }
    if (!sum.accumulate)
        memset(sums, 0, (size_t)a->value_size * PANEL_WIDTH * sizeof *sums);
    deliver_panel(job, &p, &softmax, sums, worker);
}

static void claim_rooms(attention_job *job, int64_t wave_panels)
{
    const tn_attention *a = job->attention;
    int64_t *room = &job->rooms.worker_bytes;
    job->bias = tn_claim_bias_rooms(&job->rooms, a, wave_panels);
    job->queries = claim_floats(room, a->key_size, PANEL_WIDTH);
    job->scores = claim_floats(room, TILE_KEYS, PANEL_WIDTH);
    job->sums = claim_floats(room, a->value_size, PANEL_WIDTH);
    job->widened = claim_floats(room, TILE_KEYS, tn_round_up(tn_max(a->key_size, a->value_size), LANES));
    job->result = claim_floats(room, PANEL_WIDTH, tn_round_up(a->value_size, LANES));
}

bool tn_attend(const tn_attention *given, tn_team *team)
{
    tn_attention a = *given;
    if (a.batch == 0 || a.heads == 0 || a.queries == 0 || a.value_size == 0)
        return true;
    if (a.keys == 0)
        a.bias.rows = NULL;
    if (a.queries < FEW_QUERIES && a.keys > 0 && a.dropout.ratio == 0)
        return tn_attend_few_queries(&a, team);

    attention_job job = {.attention = &a, .panels = tn_divide_up(a.queries, PANEL_WIDTH)};
    int threads = threads_for(team, (double)(a.batch * a.heads * a.queries) * (double)(a.keys + LANES) *
                                        (double)(a.key_size + a.value_size + 2 * LANES));
    int64_t panels = a.batch * job.panels, wave_panels = panels;
    if (heads_share_bias(&a))
        wave_panels = tn_min(
            panels, tn_max(panels_in_cache(&a, threads), tn_divide_up(4 * (threads - 1) + 1, a.heads)));
    claim_rooms(&job, wave_panels);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    for (int64_t first = 0; first < panels; first += wave_panels) {
        job.wave = (tn_span){first, tn_min(panels - first, wave_panels)};
        if (job.bias.is_shared)
            run_tasks(team, threads, job.wave.count * TILE_VECTORS, prepare_shared_bias, &job);
        run_tasks(team, threads, job.wave.count * a.heads, attend_panel, &job);
    }
    return true;
}
