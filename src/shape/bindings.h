/* The values of sizes during one run. Each is computed when first asked for, then remembered. */
#ifndef TN_SHAPE_BINDINGS_H
#define TN_SHAPE_BINDINGS_H

#include "shape/size.h"

/* The value of a size whose arithmetic overflowed. Being negative, it is never a valid extent. */
#define TN_SIZE_OVERFLOW INT64_MIN

typedef struct tn_binding {
    int64_t value;
    uint64_t computed_at;
} tn_binding;

/* `table` has an entry for each of `sizes`, zeroed at first. It may be reused with other sizes, provided
 * that `clock` is kept and their symbols are bound anew. One thread uses it at a time. */
typedef struct tn_bindings {
    const tn_sizes *sizes;
    tn_binding *table;
    uint64_t clock;
} tn_bindings;

void tn_bind(tn_bindings *bindings, tn_size symbol, int64_t value);

/* Binds the first of each pair of sizes, a symbol, to what the second was before any of them changed. */
void tn_rebind(tn_bindings *bindings, const tn_size *pairs, int pair_count);

int64_t tn_size_compute(tn_bindings *bindings, tn_size size);

static inline int64_t tn_size_value(tn_bindings *bindings, tn_size size)
{
    return size->is_constant ? size->example : tn_size_compute(bindings, size);
}

void tn_size_values(tn_bindings *bindings, const tn_size *sizes, int count, int64_t *out_values);

bool tn_guards_hold(tn_bindings *bindings);

/* The value of `size`, given a way to find the value of each of its parts. */
int64_t tn_size_combine(const tn_sizes *sizes, tn_size size, int64_t (*value_of)(void *closure, tn_size part),
                        void *closure);

#endif
