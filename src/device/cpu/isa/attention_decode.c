/* Attention for one or a few queries, as in decoding, where the time goes into reading keys and values.
 *
 * The rows of a task are all queries of all heads in one group, so each key and value is fetched once. Keys
 * lie along the vectors. When there are fewer groups than threads can use, the keys are split too: each
 * task leaves the state of its running softmax, and the states are merged in order afterwards. */
#include "device/cpu/isa/multiply.h"
#include "device/cpu/isa/routines.h"
#include "device/cpu/isa/softmax.h"
#include "device/cpu/isa/work.h"

#define TILE_KEYS 32

/* A split shorter than this does not repay its merging. */
#define LEAST_SPLIT_KEYS 64

/* One row's running softmax and its weighted sum of values. */
typedef struct row_state {
    vector totals;  /* whose lanes add up to the sum of the weights */
    vector maximum; /* in every lane */
    float sums[];
} row_state;

typedef struct decode_job {
    const tn_attention *attention;
    int64_t groups; /* in each batch */
    int64_t rows;   /* of a group: [head, query] */
    int64_t splits;
    int64_t key_stride, value_stride; /* the head sizes, as whole vectors */
    int64_t state_floats;
    int64_t bias_heads, bias_queries; /* that have their own bias */
    tn_rooms rooms;
    int64_t states, shared_bias;            /* in the shared room */
    int64_t bias, queries, scores, widened; /* in a worker's room */
} decode_job;

/* Keys and values that are being fetched. Asking for a whole tile at once would stall until most of it had
 * arrived, so a few are asked for between any two pieces of arithmetic. */
typedef struct fetcher {
    tn_matrix k, v;
    int64_t key_bytes, value_bytes;
    int64_t next, end; /* keys */
    int64_t portion;
} fetcher;

static void fetch_portion(fetcher *f)
{
    int64_t end = tn_min(f->next + f->portion, f->end), bytes = element_bytes(f->k.dtype);
    for (int64_t key = f->next; key < end; key++) {
        for (int64_t i = 0; i < f->key_bytes; i += LINE_BYTES)
            prefetch_to_l2((uintptr_t)(f->k.data + key * f->k.row_stride * bytes + i));
        for (int64_t i = 0; i < f->value_bytes; i += LINE_BYTES)
            prefetch_to_l2((uintptr_t)(f->v.data + key * f->v.row_stride * bytes + i));
    }
    f->next = end;
}

static row_state *state_at(const decode_job *job, int64_t task, int64_t row)
{
    return shared_room(&job->rooms, job->states + (task * job->rows + row) * job->state_floats * FLOAT_BYTES);
}

static void prepare_shared_bias(void *argument, int64_t batch, int worker)
{
    const decode_job *job = argument;
    const tn_attention *a = job->attention;
    float *all = shared_room(&job->rooms, job->shared_bias);
    a->bias.rows(a->bias.closure, batch, 0, 0, job->bias_queries, all + batch * job->bias_queries * a->keys,
                 worker);
}

/* [head of the group, query, key], without the axes along which it is the same. NULL if there is none. */
static const float *bias_of_group(const decode_job *job, int64_t batch, int64_t group, int worker)
{
    const tn_attention *a = job->attention;
    int64_t head_floats = job->bias_queries * a->keys;
    if (!a->bias.rows)
        return NULL;
    if (!a->bias.varies_by_head)
        return (const float *)shared_room(&job->rooms, job->shared_bias) + batch * head_floats;
    float *bias = worker_room(&job->rooms, worker, job->bias);
    for (int64_t head = 0; head < a->group; head++)
        a->bias.rows(a->bias.closure, batch, group * a->group + head, 0, job->bias_queries,
                     bias + head * head_floats, worker);
    return bias;
}

static bool tile_shows(const decode_job *job, const float *bias, tn_span keys)
{
    /* A part of a vector is not worth looking at. */
    if (!bias || keys.count % LANES)
        return true;
    for (int64_t row = 0; row < job->bias_heads * job->bias_queries; row++)
        if (summarise_bias(bias + row * job->attention->keys + keys.first, keys.count / LANES, LANES) &
            BIAS_SHOWS)
            return true;
    return false;
}

static void rescale(const decode_job *job, row_state *state, vector maximum)
{
    vector shrink = softmax_exp(state->maximum - maximum);
    for (int64_t i = 0; i < job->value_stride; i += LANES)
        vector_store(state->sums + i, vector_load(state->sums + i) * shrink);
    state->totals *= shrink;
    state->maximum = maximum;
}

/* Turns one row's scores into weights. */
static void weigh_scores(const decode_job *job, row_state *state, float *scores, const float *bias,
                         int64_t count)
{
    vector greatest = state->maximum;
    for (int64_t key = 0; key < count; key += LANES) {
        int64_t lanes = tn_min(count - key, LANES);
        vector score = vector_load(scores + key);
        if (bias)
            score = add_bias(score, vector_load_first(bias + key, lanes));
        score = vector_fill_from(score, lanes, -INFINITY);
        vector_store(scores + key, score);
        greatest = vector_max(score, greatest);
    }
    if (vector_any(vector_differs(greatest, state->maximum)))
        rescale(job, state, vector_max_lanes(greatest));
    for (int64_t key = 0; key < count; key += LANES) {
        vector weights = softmax_exp(vector_load(scores + key) - state->maximum);
        vector_store(scores + key, weights);
        state->totals += weights;
    }
}

static void add_values(const decode_job *job, row_state *states, const float *weights, tn_matrix values,
                       int64_t count, float *room, fetcher *ahead)
{
    int64_t size = job->attention->value_size;
    if (values.dtype != TN_F32 || size != job->value_stride) {
        tn_copy_matrix(room, job->value_stride, &values, count, size);
        values = matrix_of_floats(room, job->value_stride);
    }
    tn_panel_product sum = {.rows = job->rows,
                            .depth = count,
                            .a = matrix_of_floats(weights, TILE_KEYS),
                            .c_stride = job->state_floats,
                            .accumulate = true};
    for (int64_t feature = 0; feature < size; feature += sum.columns) {
        /* A last panel of one vector would wait on its own additions. */
        int64_t left = job->value_stride - feature;
        sum.columns =
            left == PANEL_WIDTH + LANES && TILE_VECTORS > 2 ? PANEL_WIDTH - LANES : tn_min(left, PANEL_WIDTH);
        sum.b = matrix_from(values, 0, feature);
        sum.c = states->sums + feature;
        fetch_portion(ahead);
        tn_multiply_panel(&sum);
    }
}

static void start_rows(const decode_job *job, int64_t task, int64_t batch, int64_t group, float *queries)
{
    const tn_attention *a = job->attention;
    for (int64_t head = 0; head < a->group; head++) {
        tn_matrix q = head_matrix(a->dtype, &a->q, batch, group * a->group + head);
        tn_copy_matrix(queries + head * a->queries * job->key_stride, job->key_stride, &q, a->queries,
                       a->key_size);
    }
    for (int64_t i = 0; i < job->rows * job->key_stride; i += job->key_stride)
        for (int64_t j = 0; j < a->key_size; j++)
            queries[i + j] *= a->scale;
    memset(state_at(job, task, 0), 0, (size_t)(job->rows * job->state_floats) * sizeof(float));
    for (int64_t row = 0; row < job->rows; row++)
        state_at(job, task, row)->maximum = vector_of(LEAST_MAXIMUM);
}

/* Merges the splits of one group of one batch into the first, and delivers it. */
static void deliver_group(const decode_job *job, int64_t index, int worker)
{
    const tn_attention *a = job->attention;
    for (int64_t row = 0; row < job->rows; row++) {
        row_state *merged = state_at(job, index * job->splits, row);
        for (int64_t split = 1; split < job->splits; split++) {
            row_state *other = state_at(job, index * job->splits + split, row);
            vector maximum = vector_max(merged->maximum, other->maximum);
            vector shrink = softmax_exp(other->maximum - maximum);
            rescale(job, merged, maximum);
            merged->totals += other->totals * shrink;
            for (int64_t i = 0; i < job->value_stride; i += LANES)
                vector_store(merged->sums + i,
                             vector_load(merged->sums + i) + vector_load(other->sums + i) * shrink);
        }
        normaliser by = normaliser_for(a, vector_sum_lanes(merged->totals));
        for (int64_t i = 0; i < job->value_stride; i += LANES)
            vector_store(merged->sums + i, normalise(vector_load(merged->sums + i), by));
    }
    int64_t batch = index / job->groups, first_head = index % job->groups * a->group;
    for (int64_t query = 0; query < a->queries; query++) {
        int64_t first = ((batch * a->queries + query) * a->heads + first_head) * a->value_size;
        deliver(&a->result,
                (tn_tile){state_at(job, index * job->splits, query)->sums, a->queries * job->state_floats,
                          first, a->value_size, a->group, a->value_size},
                worker);
    }
}

static void attend_split(void *argument, int64_t task, int worker)
{
    const decode_job *job = argument;
    const tn_attention *a = job->attention;
    int64_t batch = task / job->splits / job->groups, group = task / job->splits % job->groups;
    float *queries = worker_room(&job->rooms, worker, job->queries),
          *scores = worker_room(&job->rooms, worker, job->scores);
    tn_matrix k = head_matrix(a->dtype, &a->k, batch, group), v = head_matrix(a->dtype, &a->v, batch, group);
    const float *bias = bias_of_group(job, batch, group, worker);
    int64_t bias_head_stride = job->bias_heads > 1 ? job->bias_queries * a->keys : 0;
    int64_t bias_query_stride = job->bias_queries > 1 ? a->keys : 0;
    start_rows(job, task, batch, group, queries);

    tn_span split = even_part(a->keys, LANES, job->splits, task % job->splits);
    int64_t portions = job->rows * (TILE_KEYS / LANES + 1) + tn_divide_up(a->value_size, PANEL_WIDTH);
    fetcher ahead = {k, v, a->key_size * element_bytes(a->dtype), a->value_size * element_bytes(a->dtype),
                     .portion = tn_divide_up(TILE_KEYS, portions)};
    for (int64_t key = split.first, end = key + split.count; key < end; key += TILE_KEYS) {
        tn_span keys = {key, tn_min(end - key, TILE_KEYS)};
        if (is_cancelled(&job->rooms, worker))
            return;
        if (!tile_shows(job, bias, keys))
            continue;
        ahead.next = key + keys.count;
        ahead.end = tn_min(ahead.next + TILE_KEYS, end);
        for (int64_t head = 0, row = 0; head < a->group; head++) {
            for (int64_t query = 0; query < a->queries; query++, row++) {
                const float *row_bias =
                    bias ? bias + head * bias_head_stride + query * bias_query_stride + key : NULL;
                for (int64_t i = 0; i < keys.count; i += LANES) {
                    tn_matrix some = matrix_from(k, key + i, 0);
                    fetch_portion(&ahead);
                    tn_dot_rows(scores + row * TILE_KEYS + i, &some, tn_min(keys.count - i, LANES),
                                a->key_size, queries + row * job->key_stride);
                }
                fetch_portion(&ahead);
                weigh_scores(job, state_at(job, task, row), scores + row * TILE_KEYS, row_bias, keys.count);
            }
        }

        add_values(job, state_at(job, task, 0), scores, matrix_from(v, key, 0), keys.count,
                   worker_room(&job->rooms, worker, job->widened), &ahead);
    }
    if (job->splits == 1)
        deliver_group(job, task, worker);
}

bool tn_attend_few_queries(const tn_attention *a, tn_team *team)
{
    decode_job job = {
        .attention = a,
        .groups = tn_divide_up(a->heads, a->group),
        .rows = a->group * a->queries,
        .key_stride = tn_round_up(a->key_size, LANES),
        .value_stride = tn_round_up(a->value_size, LANES),
        .bias_heads = a->bias.varies_by_head ? a->group : 1,
        .bias_queries = a->bias.varies_by_query ? a->queries : 1,
    };
    job.state_floats = (int64_t)sizeof(row_state) / FLOAT_BYTES + job.value_stride;
    int64_t groups = a->batch * job.groups;
    int threads = threads_for(team, (double)groups * (double)a->keys * (double)(a->key_size + a->value_size) *
                                        (double)(job.rows + 2 * WORK_PER_READ));
    /* The fewest splits that leave the threads idle for at most an eighth of the time. */
    job.splits = 1;
    while (8 * groups * job.splits < 7 * tn_round_up(groups * job.splits, threads) &&
           (job.splits + 1) * LEAST_SPLIT_KEYS <= a->keys)
        job.splits++;

    bool shares_bias = a->bias.rows && !a->bias.varies_by_head;
    int64_t *room = &job.rooms.worker_bytes;
    job.states = claim_floats(&job.rooms.shared_bytes, groups * job.splits * job.rows, job.state_floats);
    job.shared_bias =
        claim_floats(&job.rooms.shared_bytes, shares_bias ? a->batch * job.bias_queries : 0, a->keys);
    job.bias =
        claim_floats(room, a->bias.rows && !shares_bias ? job.bias_heads * job.bias_queries : 0, a->keys);
    job.queries = claim_floats(room, job.rows, job.key_stride);
    job.scores = claim_floats(room, job.rows, TILE_KEYS);
    job.widened = claim_floats(room, TILE_KEYS, job.value_stride);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    if (shares_bias)
        run_tasks(team, threads, a->batch, prepare_shared_bias, &job);
    run_tasks(team, threads, groups * job.splits, attend_split, &job);
    if (job.splits > 1)
        for (int64_t index = 0; index < groups && !is_cancelled(&job.rooms, 0); index++)
            deliver_group(&job, index, 0);
    return true;
}
