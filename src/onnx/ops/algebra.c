/* Linear algebra.
 *
 * A determinant is Gaussian elimination, as a loop over all the matrices at once. Each pivot is the largest
 * element that is left. A pivot of 0 then means that all the rest is 0, so the loop's own gradient is right
 * for singular matrices too. */
#include "onnx/ops/algebra.h"

enum { MATRICES, PRODUCTS, CARRIED_COUNT };

/* matrices[batch, rows, columns], whose rows and columns broadcast together. */
static tn_value elements_at(tn_builder *b, tn_value matrices, tn_value rows, tn_value columns)
{
    tn_shape shape = {3, {matrices->dims[0], rows->dims[1], columns->dims[2]}};
    return tn_gather(b, matrices, (int[]){0, TN_INDEXED, TN_INDEXED}, (tn_value[]){rows, columns}, &shape,
                     false);
}

/* The place in row-major order of each matrix's first element of the greatest magnitude. */
static tn_value find_pivots(tn_builder *b, tn_value matrices)
{
    tn_size order = matrices->dims[1], area = tn_size_multiply(b->sizes, order, order);
    tn_axes axes = TN_AXIS(1) | TN_AXIS(2);
    tn_value magnitudes = tn_unary(b, TN_ABS, matrices);
    tn_value found = tn_attains(b, magnitudes, tn_reduce(b, TN_MAX, magnitudes, axes));
    tn_value places = tn_reshape(b, tn_iota(b, area), &(tn_shape){2, {order, order}});
    return tn_reduce(b, TN_MIN, tn_select(b, found, places, tn_size_scalar(b, area)), axes);
}

/* What is left lies in the top left corner of each matrix, with zeros around it. A trip takes out the pivot's
 * row and column, and closes the gaps. */
static void eliminate(tn_builder *b, void *closure, tn_size trip, const tn_value *carried, tn_value *results)
{
    (void)closure;
    tn_sizes *s = b->sizes;
    tn_value matrices = carried[MATRICES], place = find_pivots(b, matrices);
    tn_size order = matrices->dims[1], last = tn_size_plus(s, order, -1);
    tn_value chosen[2], others[2], is_left[2];
    for (int i = 0; i < 2; i++) {
        chosen[i] = tn_binary(b, i ? TN_REM : TN_DIV, place, tn_size_scalar(b, order));
        tn_value places = tn_unsqueeze(b, tn_iota(b, order), TN_AXIS(0) | TN_AXIS(2 - i));
        is_left[i] = tn_binary(b, TN_LESS, places, tn_size_scalar(b, tn_size_subtract(s, last, trip)));
        tn_value moves = tn_cast(b, tn_binary(b, TN_LESS_EQUAL, chosen[i], places), TN_I64);
        others[i] = tn_binary(b, TN_ADD, places, moves);
        others[i] = tn_binary(b, TN_MIN, others[i], tn_size_scalar(b, last));
    }
    tn_value pivot = elements_at(b, matrices, chosen[0], chosen[1]);
    tn_value divisor = tn_keep_where(b, tn_cast(b, pivot, TN_BOOL), pivot, 1);
    tn_value multiples = tn_binary(b, TN_DIV, elements_at(b, matrices, others[0], chosen[1]), divisor);
    tn_value taken = tn_binary(b, TN_MUL, multiples, elements_at(b, matrices, chosen[0], others[1]));
    tn_value rest = tn_binary(b, TN_SUB, elements_at(b, matrices, others[0], others[1]), taken);
    results[MATRICES] = tn_keep_where(b, tn_binary(b, TN_AND, is_left[0], is_left[1]), rest, 0);

    tn_value parity = tn_binary_scalar(b, TN_AND, tn_binary(b, TN_ADD, chosen[0], chosen[1]), 1);
    tn_value is_odd = tn_cast(b, parity, TN_BOOL);
    tn_value factor = tn_select(b, is_odd, tn_unary(b, TN_NEG, pivot), pivot);
    results[PRODUCTS] = tn_binary(b, TN_MUL, carried[PRODUCTS], tn_cast(b, factor, TN_F64));
}

static void lower_determinant(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 2, TN_MAX_RANK, "the input");
    tn_shape batch = tn_shape_of(x);
    batch.rank -= 2;
    tn_size order = x->dims[batch.rank], count = tn_size_product(s, batch.dims, batch.rank);
    x = tn_require_dim(b, x, batch.rank + 1, order, "the matrices must be square");

    /* The large pivots come first, and their product could overflow float32 although the whole does not. */
    tn_value initial[CARRIED_COUNT], results[CARRIED_COUNT];
    initial[MATRICES] = tn_reshape(b, tn_widen(b, x), &(tn_shape){3, {count, order, order}});
    initial[PRODUCTS] = tn_broadcast_to(b, tn_real(b, TN_F64, 1), &(tn_shape){3, {count, s->one, s->one}});
    results[PRODUCTS] = initial[PRODUCTS];
    if (!tn_size_is(s, order, 0))
        tn_loop(b, order, initial, CARRIED_COUNT, 0, eliminate, NULL, results);
    tn_set_output(op, 0, tn_cast(b, tn_reshape(b, results[PRODUCTS], &batch), x->dtype));
}

const tn_onnx_op tn_algebra_ops[] = {
    {"Det", 11, {1, 1}, lower_determinant},
    {"Einsum", 12, {1, TN_ANY_COUNT}, tn_lower_einsum},
    {0},
};
