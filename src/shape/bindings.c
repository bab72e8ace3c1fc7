#include "shape/bindings.h"

#include "base/integer.h"

static int64_t sum_terms(const tn_sizes *sizes, tn_size size, int64_t (*value_of)(void *, tn_size),
                         void *closure)
{
    int64_t sum = 0;
    for (int t = 0; t < size->term_count; t++) {
        const tn_size_term *term = &size->terms[t];
        int64_t product = term->coefficient;
        for (int i = 0; i < term->degree; i++) {
            int64_t factor = value_of(closure, sizes->all.items[term->atoms[i]]);
            if (factor == TN_SIZE_OVERFLOW || __builtin_mul_overflow(product, factor, &product))
                return TN_SIZE_OVERFLOW;
        }
        if (__builtin_add_overflow(sum, product, &sum))
            return TN_SIZE_OVERFLOW;
    }
    return sum;
}

int64_t tn_size_combine(const tn_sizes *sizes, tn_size size, int64_t (*value_of)(void *closure, tn_size part),
                        void *closure)
{
    if (size->kind == TN_SIZE_POLYNOMIAL)
        return sum_terms(sizes, size, value_of, closure);
    int64_t a = value_of(closure, size->operands[0]);
    if (a == TN_SIZE_OVERFLOW && !size->operands[0]->is_constant)
        return TN_SIZE_OVERFLOW;
    if (size->kind == TN_SIZE_IF_NEGATIVE)
        return value_of(closure, size->operands[a < 0 ? 1 : 2]);
    int64_t b = value_of(closure, size->operands[1]);
    if (b == TN_SIZE_OVERFLOW && !size->operands[1]->is_constant)
        return TN_SIZE_OVERFLOW;
    return size->kind == TN_SIZE_MIN   ? tn_min(a, b)
           : size->kind == TN_SIZE_MAX ? tn_max(a, b)
                                       : tn_floor_divide(a, b);
}

void tn_bind(tn_bindings *bindings, tn_size symbol, int64_t value)
{
    bindings->table[symbol->id].value = tn_min(tn_max(value, -TN_SIZE_LIMIT), TN_SIZE_LIMIT);
    bindings->clock++;
}

void tn_rebind(tn_bindings *bindings, const tn_size *pairs, int pair_count)
{
    /* A symbol has no other use for `computed_at`, so its next value waits there. */
    for (const tn_size *pair = pairs; pair < pairs + (ptrdiff_t)2 * pair_count; pair += 2)
        bindings->table[pair[0]->id].computed_at = (uint64_t)tn_size_value(bindings, pair[1]);
    for (const tn_size *pair = pairs; pair < pairs + (ptrdiff_t)2 * pair_count; pair += 2) {
        tn_binding *binding = &bindings->table[pair[0]->id];
        tn_bind(bindings, pair[0], (int64_t)binding->computed_at);
        binding->computed_at = 0;
    }
}

static int64_t bound_value(void *bindings, tn_size size)
{
    return tn_size_value(bindings, size);
}

int64_t tn_size_compute(tn_bindings *bindings, tn_size size)
{
    tn_binding *binding = &bindings->table[size->id];
    if (size->kind != TN_SIZE_SYMBOL && binding->computed_at != bindings->clock)
        *binding =
            (tn_binding){tn_size_combine(bindings->sizes, size, bound_value, bindings), bindings->clock};
    return binding->value;
}

void tn_size_values(tn_bindings *bindings, const tn_size *sizes, int count, int64_t *out_values)
{
    for (int i = 0; i < count; i++)
        out_values[i] = tn_size_value(bindings, sizes[i]);
}

bool tn_guards_hold(tn_bindings *bindings)
{
    for (int i = 0; i < bindings->sizes->guards.count; i++) {
        const tn_guard *guard = &bindings->sizes->guards.items[i];
        int64_t value = tn_size_value(bindings, guard->size);
        bool holds = guard->relation == TN_IS_ZERO       ? value == 0
                     : guard->relation == TN_IS_NOT_ZERO ? value != 0
                                                         : value >= 0;
        if (!holds || value == TN_SIZE_OVERFLOW)
            return false;
    }
    return true;
}
