/* The algebra of sizes, against plain integers.
 *
 * A trial builds random expressions, and computes each with integers too, for many values of the symbols.
 * The first of those runs is the example. In every run whose guards hold, each size must have its plain
 * value, and each answer that the algebra gave must be true. */
#include <inttypes.h>
#include <stdlib.h>

#include "shape/bindings.h"
#include "shape/guards.h"
#include "testing.h"

#define TRIALS 20000
#define RUNS 48
#define SYMBOLS 4
#define MOST_ITEMS 40
#define LARGEST_VALUE 100000

/* A size; or, if that is NULL, a claim whose values say in which runs it is true. */
typedef struct item {
    tn_size size;
    int64_t values[RUNS];
} item;

typedef struct trial {
    int number;
    uint64_t random;
    tn_sizes *sizes;
    tn_size symbols[SYMBOLS];
    item items[MOST_ITEMS];
    int count;
} trial;

static int64_t draw(trial *t, int64_t low, int64_t high)
{
    t->random = t->random * 6364136223846793005u + 1442695040888963407u;
    return low + (int64_t)(t->random >> 33) % (high - low + 1);
}

static const item *draw_size(trial *t)
{
    for (;;) {
        const item *chosen = &t->items[draw(t, 0, t->count - 1)];
        if (chosen->size)
            return chosen;
    }
}

static void add_leaves(trial *t)
{
    for (int i = 0; i < SYMBOLS; i++) {
        item *leaf = &t->items[t->count++];
        bool from_data = draw(t, 0, 3) == 0;
        int64_t low = from_data && draw(t, 0, 1) ? -9 : 0;
        for (int run = 0; run < RUNS; run++)
            leaf->values[run] = run && draw(t, 0, 2) == 0 ? leaf->values[0] : draw(t, low, 9);
        if (from_data)
            leaf->size = t->symbols[i] = tn_size_data_symbol(t->sizes, "data", low, TN_SIZE_LIMIT);
        else
            leaf->size = tn_size_of_input_axis(t->sizes, "axis", leaf->values[0], &t->symbols[i]);
    }
    for (int i = 0; i < 3; i++) {
        item *leaf = &t->items[t->count++];
        leaf->size = tn_size_constant(t->sizes, draw(t, -4, 8));
        for (int run = 0; run < RUNS; run++)
            leaf->values[run] = leaf->size->example;
    }
}

typedef enum operation {
    ADD,
    SUBTRACT,
    MULTIPLY,
    FLOOR_DIVIDE,
    MIN,
    MAX,
    IF_LESS,
    IF_EQUAL,
    LONG_DIVIDE_AND_RESTORE,
    CLAIM_EQUAL,
    CLAIM_AT_MOST,
    ASK_EQUAL,
    ASK_AT_MOST,
    OPERATION_COUNT
} operation;

static int64_t floor_divide(int64_t a, int64_t b)
{
    int64_t quotient = b ? a / b : 0;
    return b && quotient * b != a && (a < 0) != (b < 0) ? quotient - 1 : quotient;
}

static int64_t on_integers(operation op, int64_t a, int64_t b, int64_t c, int64_t d)
{
    switch (op) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case FLOOR_DIVIDE: return floor_divide(a, b);
    case MIN: return a < b ? a : b;
    case MAX: return a > b ? a : b;
    case IF_LESS: return a < b ? c : d;
    case IF_EQUAL: return a == b ? c : d;
    case LONG_DIVIDE_AND_RESTORE: return a;
    case CLAIM_EQUAL:
    case ASK_EQUAL: return a == b;
    default: return a <= b;
    }
}

static tn_size on_sizes(tn_sizes *s, operation op, tn_size a, tn_size b, tn_size c, tn_size d)
{
    switch (op) {
    case ADD: return tn_size_add(s, a, b);
    case SUBTRACT: return tn_size_subtract(s, a, b);
    case MULTIPLY: return tn_size_multiply(s, a, b);
    case FLOOR_DIVIDE: return tn_size_floor_divide(s, a, b);
    case MIN: return tn_size_min(s, a, b);
    case MAX: return tn_size_max(s, a, b);
    case IF_LESS: return tn_size_if_less(s, a, b, c, d);
    case IF_EQUAL: return tn_size_if_equal(s, a, b, c, d);
    default: {
        tn_size remainder, quotient = tn_size_long_divide(s, a, b, &remainder);
        return tn_size_add(s, tn_size_multiply(s, quotient, b), remainder);
    }
    }
}

/* Turns the comparison in `claim` into what the algebra says of it. False if it says nothing. */
static bool answer(tn_sizes *s, operation op, tn_size a, tn_size b, item *claim)
{
    bool yes = op == CLAIM_EQUAL     ? tn_size_equal(s, a, b)
               : op == CLAIM_AT_MOST ? tn_size_at_most(s, a, b)
               : op == ASK_EQUAL     ? tn_size_ask_equal(s, a, b)
                                     : tn_size_ask_at_most(s, a, b);
    for (int run = 0; run < RUNS; run++)
        claim->values[run] = claim->values[run] == yes;
    return yes || (op >= ASK_EQUAL && !a->from_data && !b->from_data);
}

static void add_item(trial *t)
{
    const item *x[4];
    for (int i = 0; i < 4; i++)
        x[i] = draw_size(t);
    /* Mostly arithmetic, since each question rules out many of the runs. */
    operation op = (operation)draw(t, 0, draw(t, 0, 2) ? FLOOR_DIVIDE : OPERATION_COUNT - 1);
    item *added = &t->items[t->count];
    for (int run = 0; run < RUNS; run++) {
        added->values[run] =
            on_integers(op, x[0]->values[run], x[1]->values[run], x[2]->values[run], x[3]->values[run]);
        if (llabs(added->values[run]) > LARGEST_VALUE)
            return;
    }
    added->size =
        op < CLAIM_EQUAL ? on_sizes(t->sizes, op, x[0]->size, x[1]->size, x[2]->size, x[3]->size) : NULL;
    t->count += added->size || answer(t->sizes, op, x[0]->size, x[1]->size, added);
}

static void check_size(const trial *t, tn_bindings *bindings, tn_size size, int64_t wanted)
{
    int64_t value = tn_size_value(bindings, size);
    if (value == wanted && size->low <= value && value <= size->high)
        return;
    tn_text text = {.arena = t->sizes->arena};
    tn_size_print_unresolved(&text, t->sizes, size);
    fail_msg("trial %d: %s is %" PRId64 " in [%" PRId64 ", %" PRId64 "], but should be %" PRId64, t->number,
             tn_text_string(&text), value, size->low, size->high, wanted);
}

static int64_t runs_served;

static void run_trial(void *argument)
{
    trial *t = argument;
    add_leaves(t);
    for (int64_t left = draw(t, 1, MOST_ITEMS - t->count); left > 0; left--)
        add_item(t);
    tn_size resolved[MOST_ITEMS];
    for (int i = 0; i < t->count; i++)
        resolved[i] = t->items[i].size ? tn_size_resolve(t->sizes, t->items[i].size) : NULL;

    tn_bindings bindings = {t->sizes, TN_NEW(t->sizes->arena, tn_binding, t->sizes->all.count)};
    for (int run = 0; run < RUNS; run++) {
        for (int i = 0; i < SYMBOLS; i++)
            tn_bind(&bindings, t->symbols[i], t->items[i].values[run]);
        if (!tn_guards_hold(&bindings)) {
            if (run == 0)
                fail_msg("trial %d: the guards refuse their own example", t->number);
            continue;
        }
        runs_served++;
        for (int i = 0; i < t->count; i++) {
            const item *checked = &t->items[i];
            if (checked->size) {
                check_size(t, &bindings, checked->size, checked->values[run]);
                check_size(t, &bindings, resolved[i], checked->values[run]);
            } else if (!checked->values[run]) {
                fail_msg("trial %d: claim %d is false in run %d", t->number, i, run);
            }
        }
    }
}

/* ---- Tests ---- */

static void call_in_arena(void (*job)(void *arena))
{
    tn_arena arena = {0};
    assert_int_equal(tn_try(&arena, job, &arena, NULL), TENON_OK);
    tn_arena_free(&arena);
}

static void start_trial(void *arena)
{
    static int number;
    number++;
    trial t = {number, (uint64_t)number * 0x9e3779b97f4a7c15u, tn_sizes_create(arena)};
    tenon_error error;
    tenon_status status = tn_try(arena, run_trial, &t, &error);
    if (status != TENON_OK && !strstr(error.message, "too long an expression"))
        fail_msg("trial %d: %s", number, error.message);
}

static void random_expressions_agree_with_integers(void **state)
{
    (void)state;
    for (int i = 0; i < TRIALS; i++)
        call_in_arena(start_trial);
    assert_true(runs_served > (int64_t)TRIALS * RUNS / 5);
}

static tn_size axis(tn_sizes *s, const char *name, int64_t example)
{
    tn_size symbol;
    return tn_size_of_input_axis(s, name, example, &symbol);
}

static void simplify_exported_forms(void *arena)
{
    tn_sizes *s = tn_sizes_create(arena);
    tn_size batch = axis(s, "batch", 3), seq = axis(s, "seq", 19), past = axis(s, "past", 7);
    tn_size two = tn_size_constant(s, 2), tokens = tn_size_multiply(s, batch, seq);
    int guard_count = s->guards.count;

    assert_ptr_equal(tokens, tn_size_multiply(s, seq, batch));
    assert_ptr_equal(tn_size_floor_divide(s, tn_size_times(s, tokens, 96), tn_size_times(s, tokens, 16)),
                     tn_size_constant(s, 6));
    assert_ptr_equal(tn_size_subtract(s, tn_size_add(s, seq, past), seq), past);
    assert_ptr_equal(tn_size_divide_up(s, tn_size_divide_up(s, seq, two), two),
                     tn_size_divide_up(s, seq, tn_size_constant(s, 4)));
    assert_ptr_equal(tn_size_min(s, seq, tn_size_constant(s, TN_SIZE_LIMIT)), seq);
    assert_true(tn_size_at_most(s, seq, tokens));
    assert_false(tn_size_ask_equal(s, seq, tn_size_constant(s, -1)));
    assert_int_equal(s->guards.count, guard_count);

    /* The mask's length is replaced by the sum, so that both spellings are one size from here on. */
    tn_size total = axis(s, "total", 26);
    assert_true(tn_size_ask_equal(s, tn_size_add(s, seq, past), total));
    assert_ptr_equal(tn_size_subtract(s, total, past), seq);
}

static void what_exporters_write_needs_no_guards(void **state)
{
    (void)state;
    call_in_arena(simplify_exported_forms);
}

static void overflow_a_product(void *arena)
{
    tn_sizes *s = tn_sizes_create(arena);
    tn_size side = axis(s, "side", 2), volume = tn_size_product(s, (tn_size[]){side, side, side}, 3);
    assert_true(tn_size_ask_at_most(s, volume, tn_size_constant(s, 1000)));
    tn_bindings bindings = {s, TN_NEW(arena, tn_binding, s->all.count)};
    tn_bind(&bindings, side, (int64_t)1 << 22); /* whose cube would wrap round to 0 */
    assert_true(tn_size_value(&bindings, volume) == TN_SIZE_OVERFLOW);
    assert_false(tn_guards_hold(&bindings));
}

static void an_overflow_satisfies_no_guard(void **state)
{
    (void)state;
    call_in_arena(overflow_a_product);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_expressions_agree_with_integers),
        cmocka_unit_test(what_exporters_write_needs_no_guards),
        cmocka_unit_test(an_overflow_satisfies_no_guard),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
