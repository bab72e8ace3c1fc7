/* Attention in every instruction set, against a plain softmax in double precision. */
#include <float.h>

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

static outcome attend_plainly(const problem *p, const operand *q, const operand *k, const operand *v)
{
    const tn_attention *a = &p->attention;
    outcome o = new_outcome(a->batch * a->queries * a->heads * a->value_size);
    double *scores = calloc((size_t)a->keys + 1, sizeof *scores);
    for (int64_t row = 0; row < a->batch * a->queries * a->heads; row++) {
        int64_t head = row % a->heads, query = row / a->heads % a->queries,
                batch = row / a->heads / a->queries;
        double maximum = -INFINITY, total = 0, *out = o.expected + row * a->value_size;
        for (int64_t key = 0; key < a->keys; key++) {
            const double *x = features(q, &a->q, batch, head, query),
                         *y = features(k, &a->k, batch, head / a->group, key);
            double dot = 0, bias = bias_at(p, batch, head, query, key);
            for (int64_t i = 0; i < a->key_size; i++)
                dot += x[i] * y[i];
            scores[key] = bias == -INFINITY ? bias : dot * a->scale + bias;
            maximum = fmax(maximum, scores[key]);
        }
        for (int64_t key = 0; key < a->keys; key++) {
            double weight = exp(scores[key] - maximum);
            const double *value = features(v, &a->v, batch, head / a->group, key);
            total += weight;
            for (int64_t i = 0; i < a->value_size; i++)
                out[i] += weight * value[i];
        }
        for (int64_t i = 0; i < a->value_size; i++) {
            out[i] = a->keys == 0 || (isnan(total) && a->nan_weights_are_zero) ? 0 : out[i] / total;
            /* Values are at most 1, and scores, whose rounding the weights inherit, grow with the scale. */
            o.tolerance[row * a->value_size + i] = 4e-6 * fmax(1, a->scale);
        }
    }
    free(scores);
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

static void check_attention(void **state, tn_attention shape, mask kind)
{
    problem p = {shape, kind};
    tn_attention *a = &p.attention;
    a->dtype = random_dtype();
    a->scale = one_in(5) ? 8 : 0.25f;
    a->nan_weights_are_zero = one_in(2);
    if (kind != NO_MASK) {
        a->bias = (tn_score_bias){write_bias, &p, .varies_by_head = one_in(3)};
        a->bias.varies_by_query = !one_in(4);
    }
    int64_t groups = a->heads / a->group, key_count = a->batch * groups * a->keys * a->key_size;
    operand q = random_heads(a, &a->q, a->heads, a->queries, a->key_size);
    operand k = random_heads(a, &a->k, groups, a->keys, a->key_size);
    operand v = random_heads(a, &a->v, groups, a->keys, a->value_size);
    if (key_count > 0 && one_in(5))
        set_element(&k, random_between(0, key_count - 1), one_in(2) ? NAN : INFINITY);
    outcome o = attend_plainly(&p, &q, &k, &v);
    for (const instruction_set *set = instruction_sets(); set->name; set++) {
        tn_team team = random_team(state);
        for (int round = 0; round < 2; round++) {
            spoil_scratch(&team);
            a->result = sink_into(&o);
            assert_true(set->heavy->attend(a, &team));
            check_outcome(&o, set);
        }
        tn_scratch_free(&team.scratch);
    }
    assert_false(p.asked_wrongly);
    free_outcome(&o);
    free_operand(&q);
    free_operand(&k);
    free_operand(&v);
}

static void check_random_shapes(void **state, int count, int64_t most_queries, int64_t most_keys)
{
    for (int i = 0; i < count; i++) {
        tn_attention a = {.batch = random_between(1, 2)};
        a.group = random_between(1, 3);
        a.heads = a.group * random_between(1, 2);
        a.queries = random_between(1, most_queries);
        a.keys = random_between(1, most_keys);
        a.key_size = one_in(3) ? 32 : random_between(1, 40);
        a.value_size = one_in(3) ? 64 : random_between(1, 40);
        check_attention(state, a, (mask)(i % MASK_COUNT));
    }
}

static void many_queries(void **state)
{
    check_random_shapes(state, 96, 70, 160);
}

static void few_queries(void **state)
{
    check_random_shapes(state, 64, 1, 600);
    check_random_shapes(state, 64, 7, 300);
}

static void bias_in_several_waves(void **state)
{
    tn_attention a = {
        .batch = 2, .heads = 2, .group = 1, .queries = 100, .keys = 1500, .key_size = 3, .value_size = 2};
    check_attention(state, a, CAUSAL);
    check_attention(state, a, WINDOW);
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
        check_attention(state, a, SLOPES);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_queries),
        cmocka_unit_test(few_queries),
        cmocka_unit_test(bias_in_several_waves),
        cmocka_unit_test(empty_sizes),
    };
    return cmocka_run_group_tests(tests, create_pools, free_pools);
}
