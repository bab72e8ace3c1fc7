/* Moving made-up sizes, one at a time, until they meet what the model requires. */
#include "explain/explain.h"

/* The longest axis that is tried, and how far from the present size each one is. */
#define LARGEST_TRIED ((int64_t)1 << 24)
#define NEIGHBOURHOOD 1024

typedef struct search {
    tn_bindings bindings;
    const tn_size_relation *relations; /* the last is the one that is broken */
    int count;
    tn_size symbol;
} search;

static int64_t value_at(search *s, tn_size size, int64_t value)
{
    tn_bind(&s->bindings, s->symbol, value);
    return tn_size_value(&s->bindings, size);
}

static bool is_met(const tn_size_relation *relation, int64_t difference)
{
    return difference == 0 ||
           (relation->comparison == TN_MUST_BE_AT_MOST && difference < 0 && difference != TN_SIZE_OVERFLOW);
}

static bool meets_all(search *s, int64_t value)
{
    if (value < 1 || value > LARGEST_TRIED)
        return false;
    for (int i = s->count - 1; i >= 0; i--) {
        if (!is_met(&s->relations[i], value_at(s, s->relations[i].difference, value)))
            return false;
    }
    return true;
}

/* Where the broken relation changes its sign, supposing that it does so once. */
static int64_t find_crossing(search *s)
{
    tn_size difference = s->relations[s->count - 1].difference;
    int64_t low = 1, high = LARGEST_TRIED, at_low = value_at(s, difference, low);
    while (high - low > 1 && at_low != 0) {
        int64_t middle = low + (high - low) / 2, found = value_at(s, difference, middle);
        bool is_like_low = found != TN_SIZE_OVERFLOW && found != 0 && (found < 0) == (at_low < 0);
        *(is_like_low ? &low : &high) = middle;
    }
    return low;
}

/* A size for the symbol that meets every relation so far, or 0. One of 1 changes what operators mean, so it
 * is the last resort. */
static int64_t solve(search *s)
{
    int64_t centres[] = {s->symbol->example, find_crossing(s)};
    for (int i = 0; i < TN_COUNT_OF(centres); i++) {
        for (int64_t distance = 0; distance <= NEIGHBOURHOOD; distance++) {
            if (centres[i] + distance > 1 && meets_all(s, centres[i] + distance))
                return centres[i] + distance;
            if (centres[i] - distance > 1 && meets_all(s, centres[i] - distance))
                return centres[i] - distance;
        }
    }
    return meets_all(s, 1) ? 1 : 0;
}

static bool mentions(const tn_sizes *sizes, tn_size size, tn_size symbol, bool *seen)
{
    if (size == symbol || size->newest_symbol < symbol->id || seen[size->id])
        return size == symbol;
    seen[size->id] = true;
    bool found = false;
    for (int i = 0; i < 3 && size->operands[i]; i++)
        found |= mentions(sizes, size->operands[i], symbol, seen);
    for (int t = 0; t < size->term_count; t++) {
        for (int i = 0; i < size->terms[t].degree; i++)
            found |= mentions(sizes, sizes->all.items[size->terms[t].atoms[i]], symbol, seen);
    }
    return found;
}

static tn_size symbol_of(const tn_explanation *e, const tn_free_axis *axis)
{
    const tn_expected_input *input = &e->round.study.variant->inputs[axis->input];
    return input->symbols ? input->symbols[axis->axis] : NULL;
}

bool tn_is_fixed_by_chance(const tn_explanation *e, const tn_free_axis *axis)
{
    return !axis->is_given && symbol_of(e, axis) &&
           tn_size_is(e->round.study.variant->sizes, symbol_of(e, axis), axis->first_size);
}

bool tn_has_fixed_made_up_size(const tn_explanation *e)
{
    bool found = false;
    for (int i = 0; i < e->free_axes.count; i++)
        found |= tn_is_fixed_by_chance(e, e->free_axes.items[i]);
    return found;
}

void tn_keep_moved_sizes(tn_explanation *e)
{
    for (int i = 0; i < e->free_axes.count; i++) {
        tn_free_axis *axis = e->free_axes.items[i];
        if (!axis->is_given && symbol_of(e, axis))
            axis->size = tn_size_resolve(e->round.study.variant->sizes, symbol_of(e, axis))->example;
    }
}

/* Changing an example may break guards that were recorded before, so the round is then only a rehearsal. It
 * goes on, to find the other requirements. */
static void move_a_size(tn_explanation *e, tn_sizes *sizes)
{
    tn_round *round = &e->round;
    for (int i = 0; i < round->relations.count; i++)
        round->relations.items[i].difference = tn_size_resolve(sizes, round->relations.items[i].difference);
    search s = {{sizes, TN_NEW(&round->arena, tn_binding, sizes->all.count)},
                round->relations.items,
                round->relations.count};
    for (int id = 0; id < sizes->all.count; id++) {
        if (sizes->all.items[id]->kind == TN_SIZE_SYMBOL)
            tn_bind(&s.bindings, sizes->all.items[id], sizes->all.items[id]->example);
    }
    bool *seen = TN_NEW(&round->arena, bool, sizes->all.count);
    for (int i = e->free_axes.count - 1; i >= 0; i--) {
        s.symbol = e->free_axes.items[i]->is_given ? NULL : symbol_of(e, e->free_axes.items[i]);
        memset(seen, 0, (size_t)sizes->all.count);
        if (!s.symbol || !mentions(sizes, s.relations[s.count - 1].difference, s.symbol, seen))
            continue;
        round->sizes_misfit = true;
        int64_t size = solve(&s);
        tn_bind(&s.bindings, s.symbol, s.symbol->example);
        if (!size)
            continue;
        tn_size_change_example(sizes, s.symbol, size);
        round->sizes_moved = true;
        e->has_pinned_axis |= size == 1;
        round->sizes_misfit = false;
        round->must_restart = size == 1;
        if (round->must_restart)
            tn_raise(&round->arena, TN_UNDECIDED, "an axis must have the size 1");
        return;
    }
    round->relations.count--;
}

void tn_meet_requirement(void *explanation, tn_comparison comparison, tn_size left, tn_size right,
                         const char *demand)
{
    tn_explanation *e = explanation;
    tn_round *round = &e->round;
    tn_sizes *sizes = round->study.variant->sizes;
    tn_size_relation relation = {comparison, tn_size_subtract(sizes, left, right)};
    /* A branch may well be meant for other sizes. */
    if (relation.difference->from_data || relation.difference->is_constant || !round->builder ||
        round->builder->in_branch)
        return;
    tn_text text = {.arena = e->arena};
    tn_size_print(&text, sizes, left);
    tn_print(&text, comparison == TN_MUST_EQUAL ? " = " : " <= ");
    tn_size_print(&text, sizes, right);
    tenon_report_requirement requirement = {tn_node_index(e, round->builder->origin), tn_text_string(&text)};
    if (!tn_map_get_name(&e->required, requirement.relation)) {
        requirement.demand = tn_format(e->arena, "%s", demand);
        TN_PUSH(e->arena, &e->requirements, TN_COPY(e->arena, &requirement, 1));
        tn_map_put_name(e->arena, &e->required, requirement.relation, e);
    }
    TN_PUSH(&round->arena, &round->relations, relation);
    if (!is_met(&relation, relation.difference->example))
        move_a_size(e, sizes);
}
