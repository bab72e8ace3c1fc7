/* Polynomials are built by pushing terms onto `pending_terms`, which finish_polynomial() sorts, merges and
 * interns. Terms are in lexicographic order of their atoms, which multiplication preserves: long division
 * relies on that. */
#include "shape/size.h"

#include <stdlib.h>

#include "base/integer.h"
#include "shape/bindings.h"

/* Far above what real models need. They bound time, memory and recursion for the others. */
#define MAX_TERMS 1024
#define MAX_DEPTH 512
#define MAX_PROOF_DEPTH 4

typedef struct tn_size_expression expression;

static _Noreturn void too_complex(tn_sizes *sizes)
{
    tn_raise(sizes->arena, TENON_UNSUPPORTED,
             "a size has grown into too long an expression; export the model with fewer dynamic axes");
}

static _Noreturn void overflow(tn_sizes *sizes)
{
    tn_raise(sizes->arena, TENON_INVALID_MODEL, "a size overflows 64 bits");
}

/* ---- Ranges ---- */

typedef struct range {
    int64_t low, high;
} range;

static range multiply_ranges(range a, range b)
{
    int64_t corners[] = {tn_saturating_multiply(a.low, b.low), tn_saturating_multiply(a.low, b.high),
                         tn_saturating_multiply(a.high, b.low), tn_saturating_multiply(a.high, b.high)};
    range product = {tn_min(tn_min(corners[0], corners[1]), tn_min(corners[2], corners[3])),
                     tn_max(tn_max(corners[0], corners[1]), tn_max(corners[2], corners[3]))};
    if (product.low == -INT64_MAX) /* the negative of "unbounded" */
        product.low = INT64_MIN;
    return product;
}

static range polynomial_range(const tn_sizes *sizes, tn_size size)
{
    range sum = {0, 0};
    for (int t = 0; t < size->term_count; t++) {
        const tn_size_term *term = &size->terms[t];
        range part = {term->coefficient, term->coefficient};
        for (int i = 0; i < term->degree; i++) {
            tn_size atom = sizes->all.items[term->atoms[i]];
            part = multiply_ranges(part, (range){atom->low, atom->high});
        }
        sum.low =
            sum.low == INT64_MIN || part.low == INT64_MIN ? INT64_MIN : tn_saturating_add(sum.low, part.low);
        sum.high = sum.high == INT64_MAX || part.high == INT64_MAX ? INT64_MAX
                                                                   : tn_saturating_add(sum.high, part.high);
    }
    return sum;
}

static range atom_range(tn_size_kind kind, tn_size a, tn_size b, tn_size c)
{
    if (kind == TN_SIZE_MIN)
        return (range){tn_min(a->low, b->low), tn_min(a->high, b->high)};
    if (kind == TN_SIZE_MAX)
        return (range){tn_max(a->low, b->low), tn_max(a->high, b->high)};
    if (kind == TN_SIZE_IF_NEGATIVE)
        return (range){tn_min(b->low, c->low), tn_max(b->high, c->high)};
    if (b->is_constant && b->low > 0)
        return (range){a->low == INT64_MIN ? INT64_MIN : tn_floor_divide(a->low, b->low),
                       a->high == INT64_MAX ? INT64_MAX : tn_floor_divide(a->high, b->low)};
    return a->low >= 0 && b->low >= 0 ? (range){0, a->high} : (range){INT64_MIN, INT64_MAX};
}

/* ---- Interning ---- */

static expression *add_expression(tn_sizes *sizes, tn_size_kind kind)
{
    expression *added = TN_NEW(sizes->arena, expression, 1);
    *added = (expression){.id = sizes->all.count, .kind = kind, .resolved = added};
    added->resolved_at = sizes->unification_count;
    if (kind != TN_SIZE_POLYNOMIAL) {
        tn_size_term itself = {.coefficient = 1, .degree = 1, .atoms = {added->id}};
        added->term_count = 1;
        added->terms = TN_COPY(sizes->arena, &itself, 1);
    }
    TN_PUSH(sizes->arena, &sizes->all, added);
    return added;
}

static void inherit(tn_sizes *sizes, expression *whole, tn_size part)
{
    whole->from_data |= part->from_data;
    whole->newest_symbol = (int)tn_max(whole->newest_symbol, part->newest_symbol);
    whole->depth = (int)tn_max(whole->depth, part->depth + 1);
    if (whole->depth > MAX_DEPTH)
        too_complex(sizes);
}

static int64_t example_of(void *closure, tn_size size)
{
    (void)closure;
    return size->example;
}

static int compare_atoms(const void *left, const void *right)
{
    const tn_size_term *a = left, *b = right;
    for (int i = 0; i < a->degree && i < b->degree; i++) {
        if (a->atoms[i] != b->atoms[i])
            return b->atoms[i] - a->atoms[i];
    }
    return b->degree - a->degree;
}

static void push_term(tn_sizes *sizes, tn_size_term term)
{
    TN_PUSH(sizes->arena, &sizes->pending_terms, term);
}

static void push_product(tn_sizes *sizes, const tn_size_term *a, const tn_size_term *b)
{
    tn_size_term product = {.degree = a->degree + b->degree};
    if (product.degree > TN_COUNT_OF(product.atoms))
        too_complex(sizes);
    if (__builtin_mul_overflow(a->coefficient, b->coefficient, &product.coefficient))
        overflow(sizes);
    for (int i = 0, j = 0; i + j < product.degree;) {
        int *next = &product.atoms[i + j];
        *next =
            j == b->degree || (i < a->degree && a->atoms[i] > b->atoms[j]) ? a->atoms[i++] : b->atoms[j++];
    }
    push_term(sizes, product);
}

static int merge_terms(tn_sizes *sizes, tn_size_term *terms, int count)
{
    if (count > 1)
        qsort(terms, (size_t)count, sizeof *terms, compare_atoms);
    int kept = 0;
    for (int t = 0; t < count;) {
        tn_size_term sum = terms[t];
        for (t++; t < count && compare_atoms(&sum, &terms[t]) == 0; t++) {
            if (__builtin_add_overflow(sum.coefficient, terms[t].coefficient, &sum.coefficient))
                overflow(sizes);
        }
        if (sum.coefficient != 0)
            terms[kept++] = sum;
    }
    return kept;
}

/* Makes a size of the pending terms from `first` on, and removes them. */
static tn_size finish_polynomial(tn_sizes *sizes, int first)
{
    int count = sizes->pending_terms.count - first;
    tn_size_term *terms = count ? sizes->pending_terms.items + first : NULL;
    sizes->pending_terms.count = first;
    count = merge_terms(sizes, terms, count);
    if (count > MAX_TERMS)
        too_complex(sizes);
    if (count == 1 && terms[0].coefficient == 1 && terms[0].degree == 1)
        return sizes->all.items[terms[0].atoms[0]];

    sizes->key.count = 0;
    TN_PUSH(sizes->arena, &sizes->key, TN_SIZE_POLYNOMIAL);
    for (int t = 0; t < count; t++) {
        TN_PUSH(sizes->arena, &sizes->key, terms[t].coefficient);
        TN_PUSH(sizes->arena, &sizes->key, terms[t].degree);
        for (int i = 0; i < terms[t].degree; i++)
            TN_PUSH(sizes->arena, &sizes->key, terms[t].atoms[i]);
    }
    size_t key_size = (size_t)sizes->key.count * sizeof(int64_t);
    expression *size = tn_map_get(&sizes->interned, sizes->key.items, key_size);
    if (size)
        return size;

    size = add_expression(sizes, TN_SIZE_POLYNOMIAL);
    size->term_count = count;
    size->terms = TN_COPY(sizes->arena, terms, count);
    size->is_constant = count == 0 || terms[0].degree == 0;
    for (int t = 0; t < count; t++) {
        for (int i = 0; i < terms[t].degree; i++)
            inherit(sizes, size, sizes->all.items[terms[t].atoms[i]]);
    }
    size->example = tn_size_combine(sizes, size, example_of, NULL);
    range bounds = size->is_constant ? (range){size->example, size->example} : polynomial_range(sizes, size);
    size->low = bounds.low;
    size->high = bounds.high;
    tn_map_put(sizes->arena, &sizes->interned, sizes->key.items, key_size, size);
    return size;
}

static tn_size from_term(tn_sizes *sizes, tn_size_term term)
{
    int first = sizes->pending_terms.count;
    push_term(sizes, term);
    return finish_polynomial(sizes, first);
}

tn_size tn_size_constant(tn_sizes *sizes, int64_t value)
{
    return from_term(sizes, (tn_size_term){.coefficient = value});
}

tn_sizes *tn_sizes_create(tn_arena *arena)
{
    tn_sizes *sizes = TN_NEW(arena, tn_sizes, 1);
    sizes->arena = arena;
    sizes->zero = tn_size_constant(sizes, 0);
    sizes->one = tn_size_constant(sizes, 1);
    return sizes;
}

tn_size tn_size_input_symbol(tn_sizes *sizes, const char *name, int64_t low, int64_t high, int64_t example)
{
    expression *symbol = add_expression(sizes, TN_SIZE_SYMBOL);
    symbol->name = name;
    symbol->newest_symbol = symbol->id;
    symbol->low = low;
    symbol->high = high;
    symbol->example = example;
    return symbol;
}

void tn_size_change_example(tn_sizes *sizes, tn_size symbol, int64_t example)
{
    sizes->all.items[symbol->id]->example = example;
    for (int id = symbol->id + 1; id < sizes->all.count; id++) {
        expression *size = sizes->all.items[id];
        if (size->kind != TN_SIZE_SYMBOL)
            size->example = tn_size_combine(sizes, size, example_of, NULL);
    }
}

tn_size tn_size_data_symbol(tn_sizes *sizes, const char *name, int64_t low, int64_t high)
{
    tn_size symbol = tn_size_input_symbol(sizes, name, low, high, 0);
    sizes->all.items[symbol->id]->from_data = true;
    return symbol;
}

tn_size tn_size_atom(tn_sizes *sizes, tn_size_kind kind, tn_size a, tn_size b, tn_size c)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    c = c ? tn_size_resolve(sizes, c) : sizes->zero;
    if (kind == TN_SIZE_IF_NEGATIVE && (a->high < 0 || a->low >= 0 || b == c))
        return a->high < 0 ? b : c;
    if (kind == TN_SIZE_MIN || kind == TN_SIZE_MAX) {
        if (a == b || a->high <= b->low || b->high <= a->low)
            return (a->high <= b->low) == (kind == TN_SIZE_MIN) ? a : b;
        if (a->id < b->id)
            return tn_size_atom(sizes, kind, b, a, NULL);
    }
    range bounds = atom_range(kind, a, b, c);
    if (bounds.low == bounds.high)
        return tn_size_constant(sizes, bounds.low);

    int64_t key[] = {kind, a->id, b->id, c->id};
    expression *atom = tn_map_get(&sizes->interned, key, sizeof key);
    if (atom)
        return atom;
    atom = add_expression(sizes, kind);
    for (int i = 0; i < 3; i++) {
        atom->operands[i] = i == 0 ? a : i == 1 ? b : c;
        inherit(sizes, atom, atom->operands[i]);
    }
    atom->low = bounds.low;
    atom->high = bounds.high;
    atom->example = tn_size_combine(sizes, atom, example_of, NULL);
    tn_map_put(sizes->arena, &sizes->interned, key, sizeof key, atom);
    return atom;
}

/* ---- Unified symbols ---- */

static tn_size substitute(tn_sizes *sizes, tn_size a)
{
    if (a->kind == TN_SIZE_SYMBOL)
        return a->replacement ? tn_size_resolve(sizes, a->replacement) : a;
    if (a->kind == TN_SIZE_FLOOR_DIVIDE)
        return tn_size_floor_divide(sizes, a->operands[0], a->operands[1]);
    if (a->kind != TN_SIZE_POLYNOMIAL)
        return tn_size_atom(sizes, a->kind, a->operands[0], a->operands[1], a->operands[2]);

    int first = sizes->pending_terms.count;
    for (int t = 0; t < a->term_count; t++) {
        tn_size product = tn_size_constant(sizes, a->terms[t].coefficient);
        for (int i = 0; i < a->terms[t].degree; i++)
            product = tn_size_multiply(sizes, product, sizes->all.items[a->terms[t].atoms[i]]);
        for (int i = 0; i < product->term_count; i++)
            push_term(sizes, product->terms[i]);
    }
    return finish_polynomial(sizes, first);
}

tn_size tn_size_resolve(tn_sizes *sizes, tn_size a)
{
    if (!a->is_constant && a->resolved_at != sizes->unification_count) {
        /* Until it is worked out, a size stands for itself: substituting may rebuild this very one. */
        expression *stale = sizes->all.items[a->id];
        stale->resolved_at = sizes->unification_count;
        stale->resolved = a;
        stale->resolved = substitute(sizes, a);
    }
    return a->resolved;
}

/* ---- Arithmetic ---- */

/* a + factor·b */
static tn_size add_multiple(tn_sizes *sizes, tn_size a, int64_t factor, tn_size b)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    if (b == sizes->zero)
        return a;
    int first = sizes->pending_terms.count;
    for (int t = 0; t < a->term_count; t++)
        push_term(sizes, a->terms[t]);
    for (int t = 0; t < b->term_count; t++)
        push_product(sizes, &b->terms[t], &(tn_size_term){.coefficient = factor});
    return finish_polynomial(sizes, first);
}

tn_size tn_size_add(tn_sizes *sizes, tn_size a, tn_size b)
{
    return add_multiple(sizes, a, 1, b);
}

tn_size tn_size_subtract(tn_sizes *sizes, tn_size a, tn_size b)
{
    return add_multiple(sizes, a, -1, b);
}

tn_size tn_size_plus(tn_sizes *sizes, tn_size a, int64_t b)
{
    return add_multiple(sizes, a, b, sizes->one);
}

tn_size tn_size_times(tn_sizes *sizes, tn_size a, int64_t b)
{
    return add_multiple(sizes, sizes->zero, b, a);
}

tn_size tn_size_multiply(tn_sizes *sizes, tn_size a, tn_size b)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    if (a == sizes->one || b == sizes->one)
        return a == sizes->one ? b : a;
    if (a->term_count * b->term_count > 4 * MAX_TERMS)
        too_complex(sizes);
    int first = sizes->pending_terms.count;
    for (int i = 0; i < a->term_count; i++) {
        for (int j = 0; j < b->term_count; j++)
            push_product(sizes, &a->terms[i], &b->terms[j]);
    }
    return finish_polynomial(sizes, first);
}

tn_size tn_size_product(tn_sizes *sizes, const tn_size *factors, int count)
{
    tn_size product = sizes->one;
    for (int i = 0; i < count; i++)
        product = tn_size_multiply(sizes, product, factors[i]);
    return product;
}

/* Divides the atoms and truncates the coefficient. False if that leaves nothing. */
static bool divide_term(const tn_size_term *a, const tn_size_term *b, tn_size_term *quotient)
{
    if (a->coefficient == INT64_MIN)
        return false;
    *quotient = (tn_size_term){.coefficient = a->coefficient / b->coefficient};
    int matched = 0;
    for (int i = 0; i < a->degree; i++) {
        if (matched < b->degree && a->atoms[i] == b->atoms[matched])
            matched++;
        else
            quotient->atoms[quotient->degree++] = a->atoms[i];
    }
    return matched == b->degree && quotient->coefficient != 0;
}

tn_size tn_size_long_divide(tn_sizes *sizes, tn_size a, tn_size b, tn_size *remainder)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    if (b == sizes->one) {
        *remainder = sizes->zero;
        return a;
    }
    /* A step changes only terms after the one that it reduces, so the scan never goes back. */
    tn_size quotient = sizes->zero;
    for (int t = 0; t < a->term_count && b != sizes->zero;) {
        tn_size_term term;
        if (!divide_term(&a->terms[t], &b->terms[0], &term)) {
            t++;
            continue;
        }
        tn_size part = from_term(sizes, term);
        quotient = tn_size_add(sizes, quotient, part);
        a = tn_size_subtract(sizes, a, tn_size_multiply(sizes, part, b));
    }
    *remainder = a;
    return quotient;
}

tn_size tn_size_exact_quotient(tn_sizes *sizes, tn_size a, tn_size b)
{
    tn_size remainder, quotient = tn_size_long_divide(sizes, a, b, &remainder);
    return remainder == sizes->zero && !tn_size_is(sizes, b, 0) ? quotient : NULL;
}

/* Whether `a` is floor(x / constant) + offset. */
static tn_size as_shifted_quotient(const tn_sizes *sizes, tn_size a, int64_t *offset)
{
    bool has_offset = a->term_count == 2 && a->terms[1].degree == 0;
    if (a->term_count != 1 + has_offset || a->terms[0].degree != 1 || a->terms[0].coefficient != 1)
        return NULL;
    tn_size atom = sizes->all.items[a->terms[0].atoms[0]];
    *offset = has_offset ? a->terms[1].coefficient : 0;
    return atom->kind == TN_SIZE_FLOOR_DIVIDE && atom->operands[1]->is_constant && atom->operands[1]->low > 0
               ? atom
               : NULL;
}

static tn_size divide_by_constant(tn_sizes *sizes, tn_size a, tn_size divisor)
{
    tn_size rest, whole = tn_size_long_divide(sizes, a, divisor, &rest);
    /* One spelling for each size: the constant that stays under the division is never negative. */
    if (rest->term_count && rest->terms[rest->term_count - 1].degree == 0 &&
        rest->terms[rest->term_count - 1].coefficient < 0) {
        rest = tn_size_add(sizes, rest, divisor);
        whole = tn_size_plus(sizes, whole, -1);
    }
    /* floor((floor(x / p) + k) / q) = floor((x + k·p) / (p·q)): strided layers stay one division deep. */
    int64_t offset;
    tn_size inner = as_shifted_quotient(sizes, rest, &offset);
    if (inner && tn_saturating_multiply(inner->operands[1]->low, divisor->low) < INT32_MAX) {
        rest = add_multiple(sizes, inner->operands[0], offset, inner->operands[1]);
        divisor = tn_size_multiply(sizes, inner->operands[1], divisor);
    }
    return tn_size_add(sizes, whole, tn_size_atom(sizes, TN_SIZE_FLOOR_DIVIDE, rest, divisor, NULL));
}

tn_size tn_size_floor_divide(tn_sizes *sizes, tn_size a, tn_size b)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    if (b->is_constant && (a->is_constant || b->low == 0))
        return tn_size_constant(sizes, tn_floor_divide(a->example, b->example));
    if (b->high < 0)
        return tn_size_floor_divide(sizes, tn_size_times(sizes, a, -1), tn_size_times(sizes, b, -1));
    if (b->is_constant)
        return divide_by_constant(sizes, a, b);
    tn_size quotient = b->low > 0 ? tn_size_exact_quotient(sizes, a, b) : NULL;
    return quotient ? quotient : tn_size_atom(sizes, TN_SIZE_FLOOR_DIVIDE, a, b, NULL);
}

tn_size tn_size_divide_up(tn_sizes *sizes, tn_size a, tn_size b)
{
    return tn_size_floor_divide(sizes, tn_size_plus(sizes, tn_size_add(sizes, a, b), -1), b);
}

/* ---- Proofs ---- */

bool tn_size_equal(tn_sizes *sizes, tn_size a, tn_size b)
{
    return a == b || tn_size_resolve(sizes, a) == tn_size_resolve(sizes, b);
}

bool tn_size_is_constant(tn_sizes *sizes, tn_size a, int64_t *out_value)
{
    a = tn_size_resolve(sizes, a);
    *out_value = a->example;
    return a->is_constant;
}

bool tn_size_is(tn_sizes *sizes, tn_size a, int64_t value)
{
    int64_t actual;
    return tn_size_is_constant(sizes, a, &actual) && actual == value;
}

/* Ranges alone miss that batch·seq - seq >= 0. Writing a = slope·x + rest for its first atom x, a slope
 * that is never negative means that `a` is smallest where x is. */
static bool never_negative(tn_sizes *sizes, tn_size a, int depth)
{
    if (a->low >= 0 || a->is_constant || depth == MAX_PROOF_DEPTH || (!a->from_data && a->example < 0))
        return a->low >= 0;
    tn_size atom = sizes->all.items[a->terms[0].atoms[0]];
    if (atom->low < 0 || atom->low > INT16_MAX)
        return false;
    tn_size rest, slope = tn_size_long_divide(sizes, a, atom, &rest);
    return never_negative(sizes, slope, depth + 1) &&
           never_negative(sizes, add_multiple(sizes, rest, atom->low, slope), depth + 1);
}

bool tn_size_at_most(tn_sizes *sizes, tn_size a, tn_size b)
{
    a = tn_size_resolve(sizes, a);
    b = tn_size_resolve(sizes, b);
    if (a == b || a->high <= b->low)
        return true;
    return a->low <= b->high && never_negative(sizes, tn_size_subtract(sizes, b, a), 0);
}
