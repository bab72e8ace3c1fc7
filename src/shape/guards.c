#include "shape/guards.h"

#include "base/tensor.h"
#include "shape/bindings.h"

static void record(tn_sizes *sizes, tn_size size, tn_relation relation)
{
    if (size->guarded >> relation & 1)
        return;
    sizes->all.items[size->id]->guarded |= 1u << relation;
    TN_PUSH(sizes->arena, &sizes->guards, (tn_guard){size, relation});
}

static int64_t example_of(tn_sizes *sizes, tn_size size)
{
    if (size->example == TN_SIZE_OVERFLOW)
        tn_raise(sizes->arena, TENON_INVALID_ARGUMENT, "a size overflows 64 bits");
    return size->example;
}

static bool is_sum_of_symbols(const tn_sizes *sizes, tn_size size, tn_size except)
{
    for (int t = 0; t < size->term_count; t++) {
        for (int i = 0; i < size->terms[t].degree; i++) {
            tn_size atom = sizes->all.items[size->terms[t].atoms[i]];
            if (atom == except || atom->kind != TN_SIZE_SYMBOL)
                return false;
        }
    }
    return true;
}

/* Solves `difference = 0` for the newest symbol that stands alone in it. The solution must be known to be
 * as large as the symbol was: replacing `past` by `total - seq` would forget that it is positive. */
static void unify(tn_sizes *sizes, tn_size difference)
{
    for (int t = 0; t < difference->term_count; t++) {
        const tn_size_term *term = &difference->terms[t];
        if (term->degree != 1 || (term->coefficient != 1 && term->coefficient != -1))
            continue;
        struct tn_size_expression *symbol = sizes->all.items[term->atoms[0]];
        if (symbol->kind != TN_SIZE_SYMBOL)
            continue;
        tn_size solution =
            tn_size_subtract(sizes, symbol, tn_size_times(sizes, difference, term->coefficient));
        if (solution->low >= symbol->low - 1 && is_sum_of_symbols(sizes, solution, symbol)) {
            symbol->replacement = solution;
            sizes->unification_count++;
            return;
        }
    }
}

static bool never_equal(tn_sizes *sizes, tn_size a, tn_size b)
{
    if (a->high < b->low || b->high < a->low)
        return true;
    tn_size difference = tn_size_subtract(sizes, a, b);
    return difference->low > 0 || difference->high < 0;
}

bool tn_size_ask_equal(tn_sizes *sizes, tn_size a, tn_size b)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    if (a == b || never_equal(sizes, a, b))
        return a == b;
    tn_size difference = tn_size_subtract(sizes, a, b);
    if (difference->from_data)
        return false;
    bool equal = example_of(sizes, difference) == 0;
    record(sizes, difference, equal ? TN_IS_ZERO : TN_IS_NOT_ZERO);
    if (equal)
        unify(sizes, difference);
    return equal;
}

typedef enum answer { NO, YES, DEPENDS_ON_DATA } answer;

static answer ask_at_most(tn_sizes *sizes, tn_size a, tn_size b)
{
    if (tn_size_at_most(sizes, a, b))
        return YES;
    if (tn_size_resolve(sizes, a)->low > tn_size_resolve(sizes, b)->high)
        return NO;
    tn_size slack = tn_size_subtract(sizes, b, a);
    tn_size excess = tn_size_plus(sizes, tn_size_times(sizes, slack, -1), -1);
    if (tn_size_at_most(sizes, sizes->zero, excess))
        return NO;
    if (slack->from_data)
        return DEPENDS_ON_DATA;
    bool holds = example_of(sizes, slack) >= 0;
    record(sizes, holds ? slack : excess, TN_IS_NOT_NEGATIVE);
    return holds ? YES : NO;
}

bool tn_size_ask_at_most(tn_sizes *sizes, tn_size a, tn_size b)
{
    return ask_at_most(sizes, a, b) == YES;
}

static tn_size choose_extreme(tn_sizes *sizes, tn_size_kind kind, tn_size a, tn_size b)
{
    /* At a tie either would do, and the symbolic one serves more runs: min(512, seq) at 512 is seq. */
    if (tn_size_resolve(sizes, a)->is_constant == (kind == TN_SIZE_MIN)) {
        tn_size first = a;
        a = b;
        b = first;
    }
    answer ordered = tn_size_at_most(sizes, b, a) ? NO : ask_at_most(sizes, a, b);
    if (ordered == DEPENDS_ON_DATA)
        return tn_size_atom(sizes, kind, a, b, NULL);
    return tn_size_resolve(sizes, (ordered == YES) == (kind == TN_SIZE_MIN) ? a : b);
}

tn_size tn_size_min(tn_sizes *sizes, tn_size a, tn_size b)
{
    return choose_extreme(sizes, TN_SIZE_MIN, a, b);
}

tn_size tn_size_max(tn_sizes *sizes, tn_size a, tn_size b)
{
    return choose_extreme(sizes, TN_SIZE_MAX, a, b);
}

tn_size tn_size_if_less(tn_sizes *sizes, tn_size a, tn_size b, tn_size then, tn_size otherwise)
{
    answer not_less = tn_size_equal(sizes, then, otherwise) ? YES : ask_at_most(sizes, b, a);
    if (not_less == DEPENDS_ON_DATA)
        return tn_size_atom(sizes, TN_SIZE_IF_NEGATIVE, tn_size_subtract(sizes, a, b), then, otherwise);
    return tn_size_resolve(sizes, not_less == YES ? otherwise : then);
}

tn_size tn_size_if_equal(tn_sizes *sizes, tn_size a, tn_size b, tn_size then, tn_size otherwise)
{
    if (!a->from_data && !b->from_data)
        return tn_size_resolve(sizes, tn_size_ask_equal(sizes, a, b) ? then : otherwise);
    return tn_size_if_less(sizes, a, b, otherwise, tn_size_if_less(sizes, b, a, otherwise, then));
}

tn_size tn_size_of_input_axis(tn_sizes *sizes, const char *name, int64_t example, tn_size *out_symbol)
{
    bool special = example < 2;
    tn_size symbol = tn_size_input_symbol(sizes, name, special ? 0 : 2, TN_MAX_ELEMENTS, example);
    record(sizes, tn_size_plus(sizes, symbol, special ? -example : -2),
           special ? TN_IS_ZERO : TN_IS_NOT_NEGATIVE);
    *out_symbol = symbol;
    return special ? tn_size_constant(sizes, example) : symbol;
}
