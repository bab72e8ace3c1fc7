/* Attention for many queries, with a running softmax, so that only a tile of scores exists at a time.
 *
 * A task takes one panel of queries of one head, and works on transposes: scores[key, query] = k · qᵀ and
 * sums[feature, query] += vᵀ · weights. Queries then lie along the vectors, so the softmax needs no sums
 * across lanes, and keys and values are read in place, with no packing.
 *
 * A panel's bias is transposed likewise, and summarised for each segment of keys. If heads share it, it is
 * prepared once, for a wave of as many panels as fit in cache, before their tasks run. */
#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/routines.h"
#include "device/cpu/isa/softmax.h"
#include "device/cpu/isa/work.h"

#define SEGMENT_KEYS 16
#define TILE_KEYS 128

/* Fewer queries than this leave most of a vector empty. */
#define FEW_QUERIES (LANES / 2)

#define WAVE_BYTES_PER_THREAD (L2_BYTES / 2)

/* The bias of a panel. Each vector of queries is apart, because different threads may prepare them. */
typedef struct panel_bias {
    float *values;      /* [vector, key, lane], or [key] if queries share it */
    uint8_t *summaries; /* [vector, segment] */
} panel_bias;

typedef struct attention_job {
    const tn_attention *attention;
    int64_t panels;      /* for each batch */
    int64_t padded_keys; /* whole segments */
    int64_t summary_stride;
    bool bias_is_shared;
    tn_span wave; /* of (batch, panel) */
    tn_rooms rooms;
    int64_t bias_values, bias_summaries;                       /* in the shared room or a worker's */
    int64_t bias_rows, queries, scores, sums, widened, result; /* in a worker's room */
} attention_job;

typedef struct panel {
    int64_t batch, head;
    tn_span queries;
    int64_t vectors;
    panel_bias bias;
} panel;

/* The running maximum and the sum of the weights, for each query. */
typedef struct running_softmax {
    vector maximum[TILE_VECTORS], total[TILE_VECTORS];
} running_softmax;

/* The last panels come first: under a causal mask they take longest. */
static panel panel_at(const attention_job *job, int64_t in_wave, int64_t head, int worker)
{
    int64_t index = job->wave.first + in_wave, first = (job->panels - 1 - index % job->panels) * PANEL_WIDTH;
    panel p = {index / job->panels, head, {first, tn_min(job->attention->queries - first, PANEL_WIDTH)}};
    p.vectors = tn_divide_up(p.queries.count, LANES);
    if (job->bias_is_shared) {
        p.bias.values = shared_room(&job->rooms, job->bias_values +
                                                     in_wave * job->padded_keys * PANEL_WIDTH * FLOAT_BYTES);
        p.bias.summaries =
            shared_room(&job->rooms, job->bias_summaries + in_wave * TILE_VECTORS * job->summary_stride);
    } else {
        p.bias.values = worker_room(&job->rooms, worker, job->bias_values);
        p.bias.summaries = worker_room(&job->rooms, worker, job->bias_summaries);
    }
    return p;
}

/* Lanes and keys beyond the end repeat the last one, so that they do not change a summary. */
static void prepare_bias_vector(const attention_job *job, const panel *p, int64_t v, int worker)
{
    const tn_score_bias *bias = &job->attention->bias;
    int64_t keys = job->attention->keys, count = tn_min(p->queries.count - v * LANES, LANES);
    float *rows = worker_room(&job->rooms, worker, job->bias_rows);
    bias->rows(bias->closure, p->batch, bias->varies_by_head ? p->head : 0, p->queries.first + v * LANES,
               count, rows, worker);
    for (int64_t lane = count; lane < LANES; lane++)
        memcpy(rows + lane * keys, rows + (count - 1) * keys, (size_t)keys * sizeof *rows);

    float *values = p->bias.values + v * job->padded_keys * LANES;
    tn_matrix transposed = matrix_transposed(matrix_of_floats(rows, keys));
    tn_copy_matrix(values, LANES, &transposed, keys, LANES);
    for (int64_t key = 0; key < keys; key += SEGMENT_KEYS)
        p->bias.summaries[v * job->summary_stride + key / SEGMENT_KEYS] =
            (uint8_t)summarise_bias(values + key * LANES, tn_min(keys - key, SEGMENT_KEYS), LANES);
}

static void prepare_bias_row(const attention_job *job, const panel *p, int worker)
{
    const tn_score_bias *bias = &job->attention->bias;
    int64_t keys = job->attention->keys;
    bias->rows(bias->closure, p->batch, bias->varies_by_head ? p->head : 0, 0, 1, p->bias.values, worker);
    for (int64_t key = keys; key < job->padded_keys; key++)
        p->bias.values[key] = p->bias.values[keys - 1];
    for (int64_t key = 0; key < keys; key += SEGMENT_KEYS) {
        int summary = summarise_bias(p->bias.values + key, SEGMENT_KEYS / LANES, LANES);
        for (int64_t v = 0; v < p->vectors; v++)
            p->bias.summaries[v * job->summary_stride + key / SEGMENT_KEYS] = (uint8_t)summary;
    }
}

static void prepare_shared_bias(void *argument, int64_t index, int worker)
{
    const attention_job *job = argument;
    panel p = panel_at(job, index / TILE_VECTORS, 0, worker);
    if (index % TILE_VECTORS < p.vectors)
        prepare_bias_vector(job, &p, index % TILE_VECTORS, worker);
}

static int summary_at(const attention_job *job, const panel *p, int64_t v, int64_t key)
{
    return job->attention->bias.rows ? p->bias.summaries[v * job->summary_stride + key / SEGMENT_KEYS]
                                     : BIAS_SHOWS;
}

static bool segment_shows(const attention_job *job, const panel *p, int64_t key)
{
    for (int64_t v = 0; v < p->vectors; v++)
        if (summary_at(job, p, v, key) & BIAS_SHOWS)
            return true;
    return false;
}

/* The next run of keys from `key` on that some query sees; empty if there is none. */
static tn_span next_tile(const attention_job *job, const panel *p, int64_t key)
{
    int64_t keys = job->attention->keys;
    while (key < keys && !segment_shows(job, p, key))
        key += SEGMENT_KEYS;
    int64_t end = key;
    while (end < keys && end - key < TILE_KEYS && segment_shows(job, p, end))
        end += SEGMENT_KEYS;
    return (tn_span){key, tn_max(tn_min(end, keys) - key, 0)};
}

/* Adds the bias of a segment to one vector of queries' scores. */
static void bias_segment(const attention_job *job, const panel *p, int64_t v, tn_span keys, float *scores)
{
    bool by_query = job->attention->bias.varies_by_query;
    const float *bias =
        p->bias.values + (by_query ? (v * job->padded_keys + keys.first) * LANES : keys.first);
    for (int64_t i = 0; i < keys.count; i++, scores += PANEL_WIDTH)
        vector_store(scores, add_bias(vector_load(scores),
                                      by_query ? vector_load(bias + i * LANES) : vector_of(bias[i])));
}

/* Ignores NaN, which the weights carry on by themselves. */
TEMPLATE vector greatest_score(const float *scores, int64_t count)
{
    vector greatest = vector_of(LEAST_MAXIMUM);
    UNROLLED_FOR (int64_t i = 0; i < count; i++)
        greatest = vector_max(vector_load(scores + i * PANEL_WIDTH), greatest);
    return greatest;
}

/* Adds the bias to one vector of queries' scores, and returns the greatest of them and `maximum`. */
static vector bias_scores(const attention_job *job, const panel *p, int64_t v, tn_span keys, float *scores,
                          vector maximum)
{
    for (int64_t i = 0; i < keys.count; i += SEGMENT_KEYS, scores += SEGMENT_KEYS * PANEL_WIDTH) {
        tn_span segment = {keys.first + i, tn_min(keys.count - i, SEGMENT_KEYS)};
        if (summary_at(job, p, v, segment.first) & BIAS_CHANGES)
            bias_segment(job, p, v, segment, scores);
        maximum = vector_max(maximum, segment.count == SEGMENT_KEYS ? greatest_score(scores, SEGMENT_KEYS)
                                                                    : greatest_score(scores, segment.count));
    }
    return maximum;
}

/* Turns a tile of scores into weights, and rescales what was summed under a smaller maximum. */
static void weigh_scores(const attention_job *job, const panel *p, tn_span keys, running_softmax *softmax,
                         float *scores, float *sums, int64_t summed_features)
{
    for (int64_t v = 0; v < p->vectors; v++, scores += LANES, sums += LANES) {
        vector maximum = bias_scores(job, p, v, keys, scores, softmax->maximum[v]);
        vector total = vector_zero(), shrink = softmax_exp(softmax->maximum[v] - maximum);
        _Pragma("GCC unroll 4") for (int64_t key = 0; key < keys.count; key++)
        {
            vector weight = softmax_exp(vector_load(scores + key * PANEL_WIDTH) - maximum);
            vector_store(scores + key * PANEL_WIDTH, weight);
            total += weight;
        }
        if (vector_any(vector_differs(maximum, softmax->maximum[v])))
            for (int64_t feature = 0; feature < summed_features; feature++)
                vector_store(sums + feature * PANEL_WIDTH,
                             vector_load(sums + feature * PANEL_WIDTH) * shrink);
        softmax->maximum[v] = maximum;
        softmax->total[v] = vector_multiply_add(softmax->total[v], shrink, total);
    }
}

static void load_queries(const tn_attention *a, const panel *p, float *queries)
{
    tn_matrix q =
        matrix_transposed(matrix_from(head_matrix(a->dtype, &a->q, p->batch, p->head), p->queries.first, 0));
    tn_copy_matrix(queries, PANEL_WIDTH, &q, a->key_size, p->queries.count);
    int64_t vectors = p->vectors;
    float scale = a->scale;
    for (float *row = queries, *end = row + a->key_size * PANEL_WIDTH; row < end; row += PANEL_WIDTH)
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            if (v < vectors)
                vector_store(row + v * LANES, vector_load(row + v * LANES) * scale);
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

static void deliver_panel(const attention_job *job, const panel *p, const running_softmax *softmax,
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
    panel p = panel_at(job, index % job->wave.count, index / job->wave.count, worker);
    if (a->bias.rows && !a->bias.varies_by_query)
        prepare_bias_row(job, &p, worker);
    else if (a->bias.rows && !job->bias_is_shared)
        for (int64_t v = 0; v < p.vectors; v++)
            prepare_bias_vector(job, &p, v, worker);

    float *queries = worker_room(&job->rooms, worker, job->queries),
          *scores = worker_room(&job->rooms, worker, job->scores);
    float *sums = worker_room(&job->rooms, worker, job->sums),
          *widened = worker_room(&job->rooms, worker, job->widened);
    load_queries(a, &p, queries);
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
    for (tn_span keys = next_tile(job, &p, 0); keys.count > 0;
         keys = next_tile(job, &p, keys.first + keys.count)) {
        score.rows = sum.depth = keys.count;
        score.a = matrix_with_float_rows(matrix_from(k, keys.first, 0), keys.count, a->key_size, widened);
        tn_multiply_panel(&score);
        weigh_scores(job, &p, keys, &softmax, scores, sums, sum.accumulate ? a->value_size : 0);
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
    if (a->bias.rows) {
        int64_t *bias_room = job->bias_is_shared ? &job->rooms.shared_bytes : room;
        int64_t panels = job->bias_is_shared ? wave_panels : 1;
        job->bias_values =
            claim_floats(bias_room, job->padded_keys, a->bias.varies_by_query ? panels * PANEL_WIDTH : 1);
        job->bias_summaries = claim_bytes(bias_room, job->summary_stride, panels * TILE_VECTORS);
        job->bias_rows = claim_floats(room, a->keys, a->bias.varies_by_query ? LANES : 0);
    }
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
    if (a.queries < FEW_QUERIES && a.keys > 0)
        return tn_attend_few_queries(&a, team);

    attention_job job = {
        .attention = &a,
        .panels = tn_divide_up(a.queries, PANEL_WIDTH),
        .padded_keys = tn_round_up(a.keys, SEGMENT_KEYS),
        .summary_stride = tn_round_up(tn_divide_up(a.keys, SEGMENT_KEYS), LINE_BYTES),
        .bias_is_shared = a.bias.rows && a.bias.varies_by_query && !a.bias.varies_by_head && a.heads > 1,
    };
    int threads = threads_for(team, (double)(a.batch * a.heads * a.queries) * (double)(a.keys + LANES) *
                                        (double)(a.key_size + a.value_size + 2 * LANES));
    int64_t panels = a.batch * job.panels, wave_panels = panels;
    if (job.bias_is_shared) {
        int64_t fitting =
            (int64_t)threads * WAVE_BYTES_PER_THREAD / (PANEL_WIDTH * FLOAT_BYTES) / job.padded_keys;
        wave_panels = tn_min(panels, tn_max(fitting, tn_divide_up(4 * (threads - 1) + 1, a.heads)));
    }
    claim_rooms(&job, wave_panels);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    for (int64_t first = 0; first < panels; first += wave_panels) {
        job.wave = (tn_span){first, tn_min(panels - first, wave_panels)};
        if (job.bias_is_shared)
            run_tasks(team, threads, job.wave.count * TILE_VECTORS, prepare_shared_bias, &job);
        run_tasks(team, threads, job.wave.count * a.heads, attend_panel, &job);
    }
    return true;
}
