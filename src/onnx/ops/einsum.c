/* Einsum. Operands are multiplied two at a time, the pair with the smallest result first, and a label is
 * summed over as soon as nothing else has it. A pair that sums over a label is a matmul. */
#include "onnx/ops/algebra.h"

/* A letter's label is its ASCII code. The axes of an ellipsis take the labels below TN_MAX_RANK, so that the
 * last has the highest. */
#define LABEL_COUNT 128

/* Pairs are sought among this many operands, which keeps the search linear in their number. */
#define MOST_COMPARED_TERMS 12

/* What is assumed, when choosing a pair, of a size that only data gives. */
#define LIKELY_SIZE 64

typedef struct labels {
    int count;
    uint8_t items[TN_MAX_RANK];
} labels;

typedef struct term {
    tn_value value;
    labels axes;
} term;

typedef struct einsum {
    tn_builder *b;
    const char *equation;
    tn_size sizes[LABEL_COUNT]; /* NULL for a label that no operand has */
    int users[LABEL_COUNT];     /* among the terms that are left, and the result */
} einsum;

static int find_label(const labels *list, int label)
{
    for (int i = 0; i < list->count; i++) {
        if (list->items[i] == label)
            return i;
    }
    return -1;
}

static void append_label(tn_builder *b, labels *list, int label)
{
    if (list->count == TN_MAX_RANK)
        tn_fail(
            b, TENON_UNSUPPORTED,
            "a step of the equation has more than Tenon's limit of %d axes; merge axes that stay together",
            TN_MAX_RANK);
    list->items[list->count++] = (uint8_t)label;
}

static labels joined(tn_builder *b, labels first, const labels *second)
{
    for (int i = 0; i < second->count; i++)
        append_label(b, &first, second->items[i]);
    return first;
}

static tn_shape shape_of(const einsum *e, const labels *list)
{
    tn_shape shape = {list->count};
    for (int i = 0; i < list->count; i++)
        shape.dims[i] = e->sizes[list->items[i]];
    return shape;
}

/* ---- The equation ---- */

_Noreturn static void refuse_equation(const einsum *e, const char *fault)
{
    tn_fail(e->b, TENON_INVALID_MODEL, "the equation \"%.200s\" %s; write it as in \"...ij,...jk->...ik\"",
            e->equation, fault);
}

static const char *without_spaces(tn_arena *arena, const char *text)
{
    char *kept = TN_NEW(arena, char, strlen(text) + 1);
    for (char *next = kept; *text; text++) {
        if (*text != ' ')
            *next++ = *text;
    }
    return kept;
}

/* The letters before and after an ellipsis, or else all of them and none. */
typedef struct subscripts {
    labels before, after;
    bool has_ellipsis;
} subscripts;

/* Moves `*text` to the first character that is no part of them. */
static subscripts read_subscripts(const einsum *e, const char **text)
{
    subscripts read = {0};
    while (true) {
        char next = **text;
        if ((next >= 'a' && next <= 'z') || (next >= 'A' && next <= 'Z')) {
            append_label(e->b, read.has_ellipsis ? &read.after : &read.before, next);
            *text += 1;
        } else if (!read.has_ellipsis && strncmp(*text, "...", 3) == 0) {
            read.has_ellipsis = true;
            *text += 3;
        } else if (next == '\0' || next == ',' || strncmp(*text, "->", 2) == 0) {
            return read;
        } else {
            refuse_equation(e, "has a term that is more than letters and one ellipsis");
        }
    }
}

static labels spell_out(tn_builder *b, subscripts given, int ellipsis_rank)
{
    for (int label = TN_MAX_RANK - ellipsis_rank; given.has_ellipsis && label < TN_MAX_RANK; label++)
        append_label(b, &given.before, label);
    return joined(b, given.before, &given.after);
}

/* Notes the operand's sizes, and counts each time that it has a label. */
static term read_operand(einsum *e, tn_value x, const char **text)
{
    subscripts given = read_subscripts(e, text);
    int unnamed = x->rank - given.before.count - given.after.count;
    if (unnamed < 0 || (unnamed > 0 && !given.has_ellipsis))
        refuse_equation(e, tn_format(e->b->arena, "has a term of %d letters for %s", x->rank - unnamed,
                                     tn_describe(e->b, x)));
    term read = {x, spell_out(e->b, given, unnamed)};
    for (int axis = 0; axis < x->rank; axis++) {
        int label = read.axes.items[axis];
        tn_shape own = {1, {x->dims[axis]}}, known = {e->sizes[label] != NULL, {e->sizes[label]}};
        e->sizes[label] = tn_broadcast_shapes(e->b, &own, &known).dims[0];
        e->users[label]++;
    }
    return read;
}

/* With no arrow, the result has the ellipsis, and then in order the letters that occur once. */
static labels read_result(const einsum *e, const char *text)
{
    subscripts given = {.has_ellipsis = true};
    if (*text) {
        text += strlen("->");
        given = read_subscripts(e, &text);
        if (*text)
            refuse_equation(e, "has more than one result");
    } else {
        for (int label = TN_MAX_RANK; label < LABEL_COUNT; label++) {
            if (e->users[label] == 1)
                append_label(e->b, &given.after, label);
        }
    }
    int ellipsis_rank = 0;
    for (int label = 0; label < TN_MAX_RANK; label++)
        ellipsis_rank += e->sizes[label] != NULL;
    labels result = spell_out(e->b, given, ellipsis_rank);
    for (int i = 0; i < result.count; i++) {
        if (!e->sizes[result.items[i]] || find_label(&result, result.items[i]) != i)
            refuse_equation(e, "has a letter in its result twice, or in none of its operands");
    }
    return result;
}

/* ---- One term ---- */

/* The diagonal on which the axes that share a label have one coordinate. */
static term take_diagonal(tn_builder *b, term t)
{
    term diagonal = {0};
    tn_shape shape = {0};
    int follows[TN_MAX_RANK], index_count = 0;
    for (int axis = 0; axis < t.axes.count; axis++) {
        int first = find_label(&t.axes, t.axes.items[axis]);
        follows[axis] = first == axis ? shape.rank : TN_INDEXED;
        if (first == axis) {
            append_label(b, &diagonal.axes, t.axes.items[axis]);
            tn_append_dim(b, &shape, t.value->dims[axis]);
        } else {
            tn_require_equal(b, t.value->dims[axis], t.value->dims[first],
                             "an operand's axes that share a letter must have one size");
        }
    }
    tn_value indices[TN_MAX_RANK];
    for (int axis = 0; axis < t.axes.count; axis++) {
        if (follows[axis] == TN_INDEXED)
            indices[index_count++] =
                tn_coordinates(b, &shape, find_label(&diagonal.axes, t.axes.items[axis]));
    }
    diagonal.value = index_count ? tn_gather(b, t.value, follows, indices, &shape, false) : t.value;
    return diagonal;
}

static term without_axes(tn_builder *b, term t, tn_axes dropped)
{
    term rest = {tn_squeeze(b, t.value, dropped)};
    for (int axis = 0; axis < t.axes.count; axis++) {
        if (!(dropped & TN_AXIS(axis)))
            append_label(b, &rest.axes, t.axes.items[axis]);
    }
    return rest;
}

/* Gives every axis its label's size. One that is known to be broadcast is dropped instead. */
static term settle_sizes(const einsum *e, term t)
{
    tn_sizes *s = e->b->sizes;
    tn_axes repeated = 0;
    for (int axis = 0; axis < t.axes.count; axis++) {
        if (tn_size_is(s, t.value->dims[axis], 1) && !tn_size_is(s, e->sizes[t.axes.items[axis]], 1))
            repeated |= TN_AXIS(axis);
    }
    t = without_axes(e->b, t, repeated);
    tn_shape shape = shape_of(e, &t.axes);
    t.value = tn_broadcast_to(e->b, t.value, &shape);
    return t;
}

static void count_users(einsum *e, const labels *list, int change)
{
    for (int i = 0; i < list->count; i++)
        e->users[list->items[i]] += change;
}

/* Sums over the labels that nothing else has. */
static term sum_own_labels(const einsum *e, term t)
{
    tn_axes summed = 0;
    for (int axis = 0; axis < t.axes.count; axis++)
        summed |= e->users[t.axes.items[axis]] == 1 ? TN_AXIS(axis) : 0;
    t.value = tn_reduce(e->b, TN_ADD, t.value, summed);
    return without_axes(e->b, t, summed);
}

/* The term with its axes in this order, and one of size 1 for each label that it lacks. */
static tn_value arranged(tn_builder *b, term t, const labels *order)
{
    int axes[TN_MAX_RANK], count = 0;
    tn_axes lacking = 0;
    for (int i = 0; i < order->count; i++) {
        int axis = find_label(&t.axes, order->items[i]);
        if (axis < 0)
            lacking |= TN_AXIS(i);
        else
            axes[count++] = axis;
    }
    return tn_unsqueeze(b, tn_permute(b, t.value, axes), lacking);
}

/* ---- Two terms ---- */

/* The term as [batch..., rows, columns]. */
static tn_value as_matrices(const einsum *e, term t, const labels *batch, const labels *rows,
                            const labels *columns)
{
    tn_builder *b = e->b;
    labels order = joined(b, joined(b, *batch, rows), columns);
    tn_shape shape = shape_of(e, batch), all = shape_of(e, &order);
    tn_append_dim(b, &shape, tn_size_product(b->sizes, all.dims + batch->count, rows->count));
    tn_append_dim(b, &shape,
                  tn_size_product(b->sizes, all.dims + batch->count + rows->count, columns->count));
    return tn_reshape_unchecked(b, arranged(b, t, &order), &shape);
}

static term multiply_terms(einsum *e, term left, term right)
{
    tn_builder *b = e->b;
    labels batch = {0}, rows = {0}, summed = {0}, columns = {0};
    for (int i = 0; i < left.axes.count; i++) {
        int label = left.axes.items[i];
        append_label(b,
                     find_label(&right.axes, label) < 0 ? &rows
                     : e->users[label] > 2              ? &batch
                                                        : &summed,
                     label);
    }
    for (int i = 0; i < right.axes.count; i++) {
        if (find_label(&left.axes, right.axes.items[i]) < 0)
            append_label(b, &columns, right.axes.items[i]);
    }
    count_users(e, &batch, -1);
    count_users(e, &summed, -1);

    term product = {.axes = joined(b, joined(b, batch, &rows), &columns)};
    if (summed.count > 0 && rows.count + columns.count > 0) {
        tn_value first = as_matrices(e, left, &batch, &rows, &summed);
        tn_value matrices = tn_matmul(b, first, as_matrices(e, right, &batch, &summed, &columns));
        tn_shape shape = shape_of(e, &product.axes);
        product.value = tn_reshape_unchecked(b, matrices, &shape);
        return product;
    }
    product.axes = joined(b, product.axes, &summed);
    tn_value first = tn_widen(b, arranged(b, left, &product.axes));
    product.value = tn_binary(b, TN_MUL, first, tn_widen(b, arranged(b, right, &product.axes)));
    product = sum_own_labels(e, product);
    product.value = tn_cast(b, product.value, left.value->dtype);
    return product;
}

static double likely_size(const einsum *e, int label)
{
    return e->sizes[label]->from_data ? LIKELY_SIZE : (double)e->sizes[label]->example;
}

/* The elements of two terms' product. Only speed depends on it, so the examples are asked with no guard. */
static double likely_product_size(const einsum *e, const labels *left, const labels *right)
{
    double count = 1;
    for (int i = 0; i < left->count; i++) {
        if (find_label(right, left->items[i]) < 0 || e->users[left->items[i]] > 2)
            count *= likely_size(e, left->items[i]);
    }
    for (int i = 0; i < right->count; i++) {
        if (find_label(left, right->items[i]) < 0)
            count *= likely_size(e, right->items[i]);
    }
    return count;
}

/* Replaces a pair of the terms by its product, which leaves all but the first place filled. */
static void multiply_best_pair(einsum *e, term *terms, int count)
{
    int left = 0, right = 1;
    double least = likely_product_size(e, &terms[0].axes, &terms[1].axes);
    for (int second = 2; second < count && second < MOST_COMPARED_TERMS; second++) {
        for (int first = 0; first < second; first++) {
            double size = likely_product_size(e, &terms[first].axes, &terms[second].axes);
            if (size < least) {
                least = size;
                left = first;
                right = second;
            }
        }
    }
    terms[right] = multiply_terms(e, terms[left], terms[right]);
    memmove(terms + 1, terms, (size_t)left * sizeof *terms);
}

void tn_lower_einsum(tn_builder *b, const tn_operation *op)
{
    einsum e = {b, tn_required_attribute(b, op, "equation", TN_ATTRIBUTE_STRING)->strings[0]};
    const char *text = without_spaces(b->arena, e.equation);
    int count = op->input_count;
    term *terms = TN_NEW(b->arena, term, count);
    for (int i = 0; i < count; i++) {
        tn_value x = tn_typed_input(b, op, i, TN_ON_NUMBERS);
        if (x->dtype != op->inputs[0]->dtype)
            tn_fail(b, TENON_INVALID_MODEL, "its operands must have one type, but are %s and %s; add a Cast",
                    tenon_dtype_name(op->inputs[0]->dtype), tenon_dtype_name(x->dtype));
        terms[i] = read_operand(&e, x, &text);
        if ((*text == ',') != (i + 1 < count))
            refuse_equation(&e, "does not have one term for each input");
        text += *text == ',';
    }
    labels result = read_result(&e, text);

    memset(e.users, 0, sizeof e.users);
    count_users(&e, &result, 1);
    for (int i = 0; i < count; i++) {
        terms[i] = settle_sizes(&e, take_diagonal(b, terms[i]));
        count_users(&e, &terms[i].axes, 1);
    }
    for (int i = 0; i < count; i++)
        terms[i] = sum_own_labels(&e, terms[i]);
    for (int done = 0; done + 1 < count; done++)
        multiply_best_pair(&e, terms + done, count - done);
    tn_set_output(op, 0, arranged(b, terms[count - 1], &result));
}
