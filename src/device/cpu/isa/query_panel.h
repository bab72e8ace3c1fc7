/* A panel of queries of one head, as attention and its gradient take it: along the vectors, so that scores
 * are [key, query] and a softmax needs no sums across lanes. Its bias is transposed likewise, and summarised
 * for each segment of keys. */
#ifndef TN_DEVICE_CPU_ISA_QUERY_PANEL_H
#define TN_DEVICE_CPU_ISA_QUERY_PANEL_H

#include "device/cpu/isa/random.h"
#include "device/cpu/isa/softmax.h"
#include "device/cpu/isa/work.h"

#define tn_claim_bias_rooms TN_FOR_ISA(tn_claim_bias_rooms)
#define tn_query_panel_at TN_FOR_ISA(tn_query_panel_at)
#define tn_prepare_bias_vector TN_FOR_ISA(tn_prepare_bias_vector)
#define tn_prepare_own_bias TN_FOR_ISA(tn_prepare_own_bias)
#define tn_bias_scores TN_FOR_ISA(tn_bias_scores)
#define tn_load_query_panel TN_FOR_ISA(tn_load_query_panel)

#define SEGMENT_KEYS 16
#define TILE_KEYS 128

/* A bias that heads share is prepared once, for a wave of as many panels as fit in this. */
#define WAVE_BYTES_PER_THREAD (L2_BYTES / 2)

/* Where the biases of panels are kept. */
typedef struct tn_bias_rooms {
    bool is_shared;
    int64_t padded_keys; /* whole segments */
    int64_t summary_stride;
    int64_t values, summaries; /* in the shared room, or else a worker's */
    int64_t rows;              /* in a worker's room */
} tn_bias_rooms;

typedef struct tn_query_panel {
    const tn_attention *attention;
    const tn_bias_rooms *layout;
    int64_t batch, head;
    tn_span queries;
    int64_t vectors;

    /* Each vector of queries is apart, because different threads may prepare them. */
    float *bias;        /* [vector, key, lane], or [key] if queries share it */
    uint8_t *summaries; /* [vector, segment] */
    float *bias_rows;
} tn_query_panel;

static inline bool heads_share_bias(const tn_attention *a)
{
    return a->bias.rows && a->bias.varies_by_query && !a->bias.varies_by_head && a->heads > 1;
}

static inline int64_t panels_in_cache(const tn_attention *a, int threads)
{
    return (int64_t)threads * WAVE_BYTES_PER_THREAD / (PANEL_WIDTH * FLOAT_BYTES) /
           tn_round_up(a->keys, SEGMENT_KEYS);
}

tn_bias_rooms tn_claim_bias_rooms(tn_rooms *rooms, const tn_attention *attention, int64_t wave_panels);

/* Which panel a worker wants. A shared bias is at the place `in_wave`. */
typedef struct tn_panel_place {
    int64_t batch, head, first_query, in_wave;
} tn_panel_place;

tn_query_panel tn_query_panel_at(const tn_attention *attention, const tn_bias_rooms *layout,
                                 const tn_rooms *rooms, tn_panel_place place, int worker);

/* One vector of a bias that varies by query; and all of any bias that is not shared. */
void tn_prepare_bias_vector(const tn_query_panel *panel, int64_t v, int worker);
void tn_prepare_own_bias(const tn_query_panel *panel, int worker);

/* Adds the bias to one vector of queries' scores, and returns the greatest of them and `maximum`. `keys`
 * starts where a segment does. */
vector tn_bias_scores(const tn_query_panel *panel, int64_t v, tn_span keys, float *scores, vector maximum);

/* out[feature, query] = scale · the panel's rows of `from` */
void tn_load_query_panel(float *out, const tn_query_panel *panel, const tn_heads *from, int64_t features,
                         float scale);

static inline int summary_at(const tn_query_panel *p, int64_t v, int64_t key)
{
    return p->attention->bias.rows ? p->summaries[v * p->layout->summary_stride + key / SEGMENT_KEYS]
                                   : BIAS_SHOWS;
}

static inline bool segment_shows(const tn_query_panel *p, int64_t key)
{
    for (int64_t v = 0; v < p->vectors; v++)
        if (summary_at(p, v, key) & BIAS_SHOWS)
            return true;
    return false;
}

/* The dropout's numbers for one vector of queries, from `key` on. */
TEMPLATE random_lanes start_dropout(const tn_query_panel *p, int64_t v, int64_t key)
{
    const tn_attention *a = p->attention;
    uint64_t row = (uint64_t)((p->batch * a->heads + p->head) * a->queries + p->queries.first + v * LANES);
    return start_random(row * (uint64_t)a->keys + (uint64_t)key, (uint64_t)a->keys, a->dropout.key);
}

/* Which queries drop the next key. */
TEMPLATE vector_mask next_dropped(random_lanes *lanes, vector ratio)
{
    return vector_less(next_random(lanes), ratio);
}

/* What multiplies the weights that are kept. */
static inline float dropout_factor(const tn_attention *a)
{
    return a->dropout.ratio < 1 ? (float)(1 / (1 - a->dropout.ratio)) : 0;
}

#endif
