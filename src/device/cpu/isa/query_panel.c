/* Loading a panel of queries, and preparing and adding its bias. */
#include "device/cpu/isa/query_panel.h"

tn_bias_rooms tn_claim_bias_rooms(tn_rooms *rooms, const tn_attention *a, int64_t wave_panels)
{
    tn_bias_rooms layout = {.is_shared = heads_share_bias(a),
                            .padded_keys = tn_round_up(a->keys, SEGMENT_KEYS),
                            .summary_stride = tn_round_up(tn_divide_up(a->keys, SEGMENT_KEYS), LINE_BYTES)};
    if (!a->bias.rows)
        return layout;
    int64_t *room = layout.is_shared ? &rooms->shared_bytes : &rooms->worker_bytes;
    int64_t panels = layout.is_shared ? wave_panels : 1;
    layout.values =
        claim_floats(room, layout.padded_keys, a->bias.varies_by_query ? panels * PANEL_WIDTH : 1);
    layout.summaries = claim_bytes(room, layout.summary_stride, panels * TILE_VECTORS);
    layout.rows = claim_floats(&rooms->worker_bytes, a->keys, a->bias.varies_by_query ? LANES : 0);
    return layout;
}

tn_query_panel tn_query_panel_at(const tn_attention *a, const tn_bias_rooms *layout, const tn_rooms *rooms,
                                 tn_panel_place place, int worker)
{
    tn_span queries = {place.first_query, tn_min(a->queries - place.first_query, PANEL_WIDTH)};
    tn_query_panel p = {a, layout, place.batch, place.head, queries, tn_divide_up(queries.count, LANES)};
    p.bias_rows = worker_room(rooms, worker, layout->rows);
    if (layout->is_shared) {
        p.bias = shared_room(rooms, layout->values +
                                        place.in_wave * layout->padded_keys * PANEL_WIDTH * FLOAT_BYTES);
        p.summaries =
            shared_room(rooms, layout->summaries + place.in_wave * TILE_VECTORS * layout->summary_stride);
    } else {
        p.bias = worker_room(rooms, worker, layout->values);
        p.summaries = worker_room(rooms, worker, layout->summaries);
    }
    return p;
}

/* Lanes and keys beyond the end repeat the last one, so that they do not change a summary. */
void tn_prepare_bias_vector(const tn_query_panel *p, int64_t v, int worker)
{
    const tn_score_bias *bias = &p->attention->bias;
    int64_t keys = p->attention->keys, count = tn_min(p->queries.count - v * LANES, LANES);
    float *rows = p->bias_rows;
    bias->rows(bias->closure, p->batch, bias->varies_by_head ? p->head : 0, p->queries.first + v * LANES,
               count, rows, worker);
    for (int64_t lane = count; lane < LANES; lane++)
        memcpy(rows + lane * keys, rows + (count - 1) * keys, (size_t)keys * sizeof *rows);

    float *values = p->bias + v * p->layout->padded_keys * LANES;
    tn_matrix transposed = matrix_transposed(matrix_of_floats(rows, keys));
    tn_copy_matrix(values, LANES, &transposed, keys, LANES);
    for (int64_t key = 0; key < keys; key += SEGMENT_KEYS)
        p->summaries[v * p->layout->summary_stride + key / SEGMENT_KEYS] =
            (uint8_t)summarise_bias(values + key * LANES, tn_min(keys - key, SEGMENT_KEYS), LANES);
}

static void prepare_bias_row(const tn_query_panel *p, int worker)
{
    const tn_score_bias *bias = &p->attention->bias;
    int64_t keys = p->attention->keys;
    bias->rows(bias->closure, p->batch, bias->varies_by_head ? p->head : 0, 0, 1, p->bias, worker);
    for (int64_t key = keys; key < p->layout->padded_keys; key++)
        p->bias[key] = p->bias[keys - 1];
    for (int64_t key = 0; key < keys; key += SEGMENT_KEYS) {
        int summary = summarise_bias(p->bias + key, SEGMENT_KEYS / LANES, LANES);
        for (int64_t v = 0; v < p->vectors; v++)
            p->summaries[v * p->layout->summary_stride + key / SEGMENT_KEYS] = (uint8_t)summary;
    }
}

void tn_prepare_own_bias(const tn_query_panel *p, int worker)
{
    const tn_score_bias *bias = &p->attention->bias;
    if (bias->rows && !bias->varies_by_query)
        prepare_bias_row(p, worker);
    else if (bias->rows && !p->layout->is_shared)
        for (int64_t v = 0; v < p->vectors; v++)
            tn_prepare_bias_vector(p, v, worker);
}

static void bias_segment(const tn_query_panel *p, int64_t v, tn_span keys, float *scores)
{
    bool by_query = p->attention->bias.varies_by_query;
    const float *bias = p->bias + (by_query ? (v * p->layout->padded_keys + keys.first) * LANES : keys.first);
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

vector tn_bias_scores(const tn_query_panel *p, int64_t v, tn_span keys, float *scores, vector maximum)
{
    for (int64_t i = 0; i < keys.count; i += SEGMENT_KEYS, scores += SEGMENT_KEYS * PANEL_WIDTH) {
        tn_span segment = {keys.first + i, tn_min(keys.count - i, SEGMENT_KEYS)};
        if (summary_at(p, v, segment.first) & BIAS_CHANGES)
            bias_segment(p, v, segment, scores);
        maximum = vector_max(maximum, segment.count == SEGMENT_KEYS ? greatest_score(scores, SEGMENT_KEYS)
                                                                    : greatest_score(scores, segment.count));
    }
    return maximum;
}

void tn_load_query_panel(float *out, const tn_query_panel *p, const tn_heads *from, int64_t features,
                         float scale)
{
    tn_matrix rows = head_matrix(p->attention->dtype, from, p->batch, p->head);
    tn_matrix transposed = matrix_transposed(matrix_from(rows, p->queries.first, 0));
    tn_copy_matrix(out, PANEL_WIDTH, &transposed, features, p->queries.count);
    int64_t vectors = p->vectors;
    for (float *row = out, *end = row + features * PANEL_WIDTH; row < end && scale != 1; row += PANEL_WIDTH)
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            if (v < vectors)
                vector_store(row + v * LANES, vector_load(row + v * LANES) * scale);
}
