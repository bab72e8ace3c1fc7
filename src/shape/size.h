/* Sizes as integer expressions over symbols.
 *
 * A size is a polynomial over atoms: symbols, and the few operations that do not multiply out. It is kept
 * in one canonical form and interned, so sizes that algebra shows to be equal are the same pointer. Each
 * has a range and, unless it depends on tensor data, an example: its value in the run being compiled. */
#ifndef TN_SHAPE_SIZE_H
#define TN_SHAPE_SIZE_H

#include "base/dtype.h"
#include "base/map.h"
#include "base/text.h"

typedef const struct tn_size_expression *tn_size;

/* Values that become sizes are clamped to ± this, so that "to the end", written as INT64_MAX, can enter
 * arithmetic. No axis is nearly as long. */
#define TN_SIZE_LIMIT ((int64_t)1 << 56)

typedef enum tn_size_kind {
    TN_SIZE_POLYNOMIAL, /* constants included */
    TN_SIZE_SYMBOL,
    TN_SIZE_FLOOR_DIVIDE,
    TN_SIZE_MIN,
    TN_SIZE_MAX,
    TN_SIZE_IF_NEGATIVE /* operands[0] < 0 ? operands[1] : operands[2] */
} tn_size_kind;

/* A coefficient times atoms, which are listed by id, largest first. */
typedef struct tn_size_term {
    int64_t coefficient;
    int degree;
    int atoms[TN_MAX_RANK + 1];
} tn_size_term;

struct tn_size_expression {
    int id;
    tn_size_kind kind;
    int term_count; /* an atom is also a polynomial, of one term */
    const tn_size_term *terms;
    tn_size operands[3];
    const char *name;  /* of a symbol */
    int64_t low, high; /* INT64_MIN and INT64_MAX mean unbounded */
    bool is_constant;
    bool from_data;
    int64_t example; /* a constant's value */
    int depth;
    int newest_symbol; /* the largest id among its symbols */

    /* What the size is once every unified symbol is replaced, as of `resolved_at` unifications. */
    tn_size resolved;
    int resolved_at;
    tn_size replacement; /* of a unified symbol */
    unsigned guarded;    /* a bit for each relation already recorded about it */
};

typedef enum tn_relation { TN_IS_ZERO, TN_IS_NOT_ZERO, TN_IS_NOT_NEGATIVE } tn_relation;

typedef struct tn_guard {
    tn_size size;
    tn_relation relation;
} tn_guard;

/* The sizes of one variant, and the guards under which its compilation holds. */
typedef struct tn_sizes {
    tn_arena *arena;
    TN_LIST(struct tn_size_expression *) all; /* by id */
    TN_LIST(tn_guard) guards;
    TN_LIST(tn_size_term) pending_terms;
    TN_LIST(int64_t) key;
    tn_map interned;
    int unification_count;
    tn_size zero, one;
} tn_sizes;

tn_sizes *tn_sizes_create(tn_arena *arena);

tn_size tn_size_constant(tn_sizes *sizes, int64_t value);

/* A symbol that is bound before a run starts, and one that the run itself binds. */
tn_size tn_size_input_symbol(tn_sizes *sizes, const char *name, int64_t low, int64_t high, int64_t example);
tn_size tn_size_data_symbol(tn_sizes *sizes, const char *name, int64_t low, int64_t high);

/* Gives a symbol another example, and with it every size that is made of it. Guards may then not hold. */
void tn_size_change_example(tn_sizes *sizes, tn_size symbol, int64_t example);

tn_size tn_size_add(tn_sizes *sizes, tn_size a, tn_size b);
tn_size tn_size_subtract(tn_sizes *sizes, tn_size a, tn_size b);
tn_size tn_size_multiply(tn_sizes *sizes, tn_size a, tn_size b);
tn_size tn_size_plus(tn_sizes *sizes, tn_size a, int64_t b);
tn_size tn_size_times(tn_sizes *sizes, tn_size a, int64_t b);
tn_size tn_size_product(tn_sizes *sizes, const tn_size *factors, int count);

/* Dividing by zero gives 0. Rounding up needs a positive divisor. */
tn_size tn_size_floor_divide(tn_sizes *sizes, tn_size a, tn_size b);
tn_size tn_size_divide_up(tn_sizes *sizes, tn_size a, tn_size b);

/* The polynomial that gives `a` when multiplied by `b`, or NULL. */
tn_size tn_size_exact_quotient(tn_sizes *sizes, tn_size a, tn_size b);

/* Splits `a` into quotient·b + remainder, moving into the quotient as much as long division can. */
tn_size tn_size_long_divide(tn_sizes *sizes, tn_size a, tn_size b, tn_size *remainder);

/* The size with every unified symbol replaced. All the functions here do this to their arguments. */
tn_size tn_size_resolve(tn_sizes *sizes, tn_size a);

/* What algebra alone shows. False means "not shown". */
bool tn_size_equal(tn_sizes *sizes, tn_size a, tn_size b);
bool tn_size_is(tn_sizes *sizes, tn_size a, int64_t value);
bool tn_size_is_constant(tn_sizes *sizes, tn_size a, int64_t *out_value);
bool tn_size_at_most(tn_sizes *sizes, tn_size a, tn_size b);

/* The atom of this kind, simplified only by its operands' ranges. Prefer the functions of guards.h. */
tn_size tn_size_atom(tn_sizes *sizes, tn_size_kind kind, tn_size a, tn_size b, tn_size c);

/* As in "seq + 2*past"; and for errors, with the example, as in "seq = 19". */
void tn_size_print(tn_text *text, tn_sizes *sizes, tn_size a);
const char *tn_size_describe(tn_sizes *sizes, tn_size a);

/* Keeps unified symbols, as the guard that unified them must. */
void tn_size_print_unresolved(tn_text *text, const tn_sizes *sizes, tn_size a);

#endif
