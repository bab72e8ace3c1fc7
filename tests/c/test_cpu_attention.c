/* Attention and its gradient in every instruction set, against a plain softmax in double precision. */
#include <float.h>

#include "ir/random.h"
#include "test_cpu_support.h"

typedef enum {
    NO_MASK,
    CAUSAL,
    WINDOW,
    PADDING,
    LOWEST_FLOAT,
    HIDDEN_ROWS,
    SLOPES,
    SCATTERED,
    MASK_COUNT
} mask;

typedef struct problem {
    tn_attention attention;
    mask mask;
    operand q, k, v;
    atomic_bool asked_wrongly;
} problem;

static float bias_at(const problem *p, int64_t batch, int64_t head, int64_t query, int64_t key)
{
    const tn_attention *a = &p->attention;
    head = a->bias.varies_by_head ? head : 0;
    query = a->bias.varies_by_query ? query : 0;
    int64_t distance = query + a->keys - a->queries - key;
    switch (p->mask) {
    case CAUSAL: return distance >= 0 ? 0 : -INFINITY;
    case WINDOW: return distance >= 0 && distance < 20 + head ? 0 : -INFINITY;
    case PADDING: return key < a->keys / (batch + 2) ? -INFINITY : 0;
    case LOWEST_FLOAT: return (query + batch) % 3 == 0 || distance < 0 ? -FLT_MAX : 0;
    case HIDDEN_ROWS: return (query + batch + head) % 3 == 0 ? -INFINITY : 0;
    case SLOPES: return (float)-llabs(distance) / (float)(4 + head + batch);
    case SCATTERED: return (key * 7 + query * 3 + head) % 5 == 0 ? -INFINITY : (float)(key % 3);
    default: return 0;
    }
}

static void write_bias(void *closure, int64_t batch, int64_t head, int64_t first, int64_t count, float *out,
                       int worker)
{
    (void)worker;
    problem *p = closure;
    const tn_attention *a = &p->attention;
    if (head >= (a->bias.varies_by_head ? a->heads : 1) ||
        first + count > (a->bias.varies_by_query ? a->queries : 1))
        p->asked_wrongly = true;
    for (int64_t query = first; query < first + count; query++)
        for (int64_t key = 0; key < a->keys; key++)
            *out++ = bias_at(p, batch, head, query, key);
}

static const double *features(const operand *x, const tn_heads *heads, int64_t batch, int64_t head,
                              int64_t position)
{
    int64_t origin = ((const char *)heads->data - x->data) / (int64_t)bytes_of(x->dtype);
    return x->values + origin + batch * heads->batch_stride + head * heads->head_stride +
           position * heads->position_stride;
}

static double dot(const double *x, const double *y, int64_t size)
{
    double sum = 0;
    for (int64_t i = 0; i < size; i++)
        sum += x[i] * y[i];
    return sum;
}

typedef struct query_place {
    int64_t batch, head, query;
} query_place;

/* In the order of the result. */
static query_place place_of_row(const tn_attention *a, int64_t row)
{
    return (query_place){row / a->heads / a->queries, row % a->heads, row / a->heads % a->queries};
}

static void weigh_plainly(const problem *p, query_place at, double *weights)
{
    const tn_attention *a = &p->attention;
    const double *query = features(&p->q, &a->q, at.batch, at.head, at.query);
    double maximum = -INFINITY, total = 0;
    for (int64_t key = 0; key < a->keys; key++) {
        double bias = bias_at(p, at.batch, at.head, at.query, key);
        double score = dot(query, features(&p->k, &a->k, at.batch, at.head / a->group, key), a->key_size);
        weights[key] = bias == -INFINITY ? bias : score * a->scale + bias;
        maximum = fmax(maximum, weights[key]);
    }
    for (int64_t key = 0; key < a->keys; key++)
        total += weights[key] = exp(weights[key] - maximum);
    for (int64_t key = 0; key < a->keys; key++)
        weights[key] = isnan(total) && a->nan_weights_are_zero ? 0 : weights[key] / total;
}

static double after_dropout(const tn_attention *a, query_place at, int64_t key, double x)
{
    int64_t index = ((at.batch * a->heads + at.head) * a->queries + at.query) * a->keys + key;
    bool kept = tn_random((uint64_t)index, a->dropout.key) >= (float)a->dropout.ratio;
    return kept ? x / (1 - a->dropout.ratio) : 0;
}

/* Of a weight. Scores, whose rounding the weights inherit, grow with the scale. */
static double relative_error(const tn_attention *a)
{
    return 4e-6 * fmax(1, a->scale);
}

static outcome attend_plainly(const problem *p)
{
    const tn_attention *a = &p->attention;
    outcome o = new_outcome(a->batch * a->queries * a->heads * a->value_size);
    double *weights = calloc((size_t)a->keys + 1, sizeof *weights);
    for (int64_t row = 0; row < a->batch * a->queries * a->heads; row++) {
        query_place at = place_of_row(a, row);
        double *out = o.expected + row * a->value_size;
        weigh_plainly(p, at, weights);
        for (int64_t key = 0; key < a->keys; key++) {
            const double *value = features(&p->v, &a->v, at.batch, at.head / a->group, key);
            double weight = isnan(weights[key]) ? NAN : after_dropout(a, at, key, weights[key]);
            for (int64_t i = 0; i < a->value_size; i++)
                out[i] += weight * value[i];
        }
        /* Values are at most 1. */
        for (int64_t i = 0; i < a->value_size; i++)
            o.tolerance[row * a->value_size + i] = relative_error(a) / (1 - fmod(a->dropout.ratio, 1));
    }
    free(weights);
    return o;
}

/* Adds factor · x to a row of the outcome. Elements of x are at most 1. */
static void add_row(outcome *o, int64_t first, double factor, double error, const double *x, int64_t size)
{
    for (int64_t i = 0; i < size; i++) {
        o->expected[first + i] += factor * x[i];
        o->tolerance[first + i] += error + 1e-30; /* weights too small for a float32 may be 0 */
    }
}

static outcome differentiate_plainly(const problem *p, const operand *g, const tn_heads *g_heads)
{
    const tn_attention *a = &p->attention;
    int64_t rows = a->batch * a->queries * a->heads, key_rows = a->batch * a->keys * a->heads;
    int64_t first_dk = rows * a->key_size, first_dv = first_dk + key_rows * a->key_size;
    outcome o = new_outcome(first_dv + key_rows * a->value_size);
    double *weights = calloc(2 * (size_t)a->keys + 1, sizeof *weights), *by_weights = weights + a->keys;
    for (int64_t row = 0; row < rows; row++) {
        query_place at = place_of_row(a, row);
        const double *gradient = features(g, g_heads, at.batch, at.head, at.query);
        double largest = 1;
        weigh_plainly(p, at, weights);
        for (int64_t key = 0; key < a->keys; key++) {
            const double *value = features(&p->v, &a->v, at.batch, at.head / a->group, key);
            by_weights[key] = after_dropout(a, at, key, dot(gradient, value, a->value_size));
            largest = fmax(largest, fabs(by_weights[key]));
        }
        double expected = dot(weights, by_weights, a->keys);
        for (int64_t key = 0; key < a->keys; key++) {
            int64_t key_row = (at.batch * a->keys + key) * a->heads + at.head;
            double by_score = a->scale * weights[key] * (by_weights[key] - expected);
            double error = a->scale * weights[key] * largest * relative_error(a);
            double kept = after_dropout(a, at, key, weights[key]);
            add_row(&o, row * a->key_size, by_score, error,
                    features(&p->k, &a->k, at.batch, at.head / a->group, key), a->key_size);
            add_row(&o, first_dk + key_row * a->key_size, by_score, error,
                    features(&p->q, &a->q, at.batch, at.head, at.query), a->key_size);
            add_row(&o, first_dv + key_row * a->value_size, kept, kept * relative_error(a), gradient,
                    a->value_size);
        }
    }
    free(weights);
    return o;
}

/* Heads outside or inside the positions, which may run backwards. */
static operand random_heads(const tn_attention *a, tn_heads *heads, int64_t count, int64_t positions,
                            int64_t size)
{
    operand x = random_operand(a->dtype, a->batch * count * positions * size);
    *heads = one_in(2) ? (tn_heads){x.data, count * positions * size, positions * size, size}
                       : (tn_heads){x.data, count * positions * size, size, count * size};
    if (a->batch * count * positions > 0 && one_in(6)) {
        heads->data = x.data + (size_t)((positions - 1) * heads->position_stride) * bytes_of(a->dtype);
        heads->position_stride *= -1;
    }
    return x;
}

/* Runs the gradient if `result_gradient` is given. A second run must give the same bits. */
static void check_every_set(void **state, problem *p, const tn_heads *result_gradient, outcome o)
{
    tn_attention *a = &p->attention;
    size_t bytes = (size_t)o.count * sizeof(float);
    float *first_result = malloc(bytes + 1);
    for (const tn_instruction_set *set = base_sets(); set->name; set++) {
        tn_team team = random_team(state);
        for (int round = 0; round < 2; round++) {
            memcpy(first_result, o.actual, bytes);
            spoil_scratch(&team);
            a->result = sink_into(&o);
            assert_true(result_gradient ? set->heavy->differentiate_attention(a, result_gradient, &team)
                                        : set->heavy->attend(a, &team));
            check_outcome(&o, set);
        }
        assert_memory_equal(first_result, o.actual, bytes);
        tn_scratch_free(&team.scratch);
    }
    assert_false(p->asked_wrongly);
    free(first_result);
    free_outcome(&o);
}

typedef enum { FORWARD, GRADIENT } direction;

static void check_attention(void **state, tn_attention shape, mask kind, direction way)
{
    problem p = {shape, kind};
    tn_attention *a = &p.attention;
    a->dtype = random_dtype();
    a->scale = one_in(5) ? 8 : 0.25f;
    a->nan_weights_are_zero = one_in(2);
    if (one_in(3))
        a->dropout = (tn_dropout){one_in(8) ? 1 : one_in(2) ? 0.1 : 0.5, random_bits() << 20 ^ random_bits()};
    if (kind != NO_MASK && !a->bias.varies_by_query) {
        a->bias.varies_by_head = one_in(3);
        a->bias.varies_by_query = !one_in(4);
    }
    a->bias.rows = kind == NO_MASK ? NULL : write_bias;
    a->bias.closure = &p;
    int64_t groups = a->heads / a->group, key_count = a->batch * groups * a->keys * a->key_size;
    p.q = random_heads(a, &a->q, a->heads, a->queries, a->key_size);
    p.k = random_heads(a, &a->k, groups, a->keys, a->key_size);
    p.v = random_heads(a, &a->v, groups, a->keys, a->value_size);

    /* A hidden key that is NaN reaches the gradient of a query only if it is read, which it need not be. */
    if (key_count > 0 && one_in(5) && (way == FORWARD || kind == NO_MASK))
        set_element(&p.k, random_between(0, key_count - 1), way == GRADIENT || one_in(2) ? NAN : INFINITY);
    if (way == FORWARD) {
        check_every_set(state, &p, NULL, attend_plainly(&p));
    } else {
        tn_heads heads;
        operand gradient = random_heads(a, &heads, a->heads, a->queries, a->value_size);
        check_every_set(state, &p, &heads, differentiate_plainly(&p, &gradient, &heads));
        free_operand(&gradient);
    }
    free_operand(&p.q);
    free_operand(&p.k);
    free_operand(&p.v);
}

static void check_random_shapes(void **state, direction way, int count, int64_t most_queries,
                                int64_t most_keys)
{
    for (int i = 0; i < count; i++) {
        tn_attention a = {.batch = random_between(1, 2)};
        a.group = random_between(1, 3);
        a.heads = a.group * random_between(1, 2);
        a.queries = random_between(1, most_queries);
        a.keys = random_between(1, most_keys);
        a.key_size = one_in(3) ? 32 : random_between(1, 40);
        a.value_size = one_in(3) ? 64 : random_between(1, 40);
        check_attention(state, a, (mask)(i % MASK_COUNT), way);
    }
}

static void many_queries(void **state)
{
    check_random_shapes(state, FORWARD, 96, 70, 160);
}

static void few_queries(void **state)
{
    check_random_shapes(state, FORWARD, 80, 1, 600);
    check_random_shapes(state, FORWARD, 80, 7, 300);
}

static void gradients(void **state)
{
    check_random_shapes(state, GRADIENT, 64, 20, 50);
    check_random_shapes(state, GRADIENT, 48, 200, 160);
}

static void bias_in_several_waves(void **state)
{
    tn_attention a = {.batch = 2,
                      .heads = 2,
                      .group = 1,
                      .queries = 100,
                      .keys = 1500,
                      .key_size = 3,
                      .value_size = 2,
                      .bias.varies_by_query = true};
    check_attention(state, a, CAUSAL, FORWARD);
    check_attention(state, a, WINDOW, FORWARD);
    a.heads = 4;
    a.queries = 330;
    a.keys = 900;
    check_attention(state, a, CAUSAL, GRADIENT);
    check_attention(state, a, WINDOW, GRADIENT);
    a.batch = 7;
    a.queries = 70;
    a.keys = 300;
    check_attention(state, a, PADDING, GRADIENT);
}

static void empty_sizes(void **state)
{
    for (int zero = 0; zero < 12; zero++) {
        int64_t sizes[] = {2, 2, zero < 6 ? 1 : 20, 5, 4, 3};
        sizes[zero % 6] = 0;
        tn_attention a = {.batch = sizes[0],
                          .heads = sizes[1],
                          .group = 1,
                          .queries = sizes[2],
                          .keys = sizes[3],
                          .key_size = sizes[4],
                          .value_size = sizes[5]};
        check_attention(state, a, SLOPES, FORWARD);
        check_attention(state, a, SLOPES, GRADIENT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_queries),          cmocka_unit_test(few_queries), cmocka_unit_test(gradients),
        cmocka_unit_test(bias_in_several_waves), cmocka_unit_test(empty_sizes),
    };
    return cmocka_run_group_tests(tests, create_pools, free_pools);
}
