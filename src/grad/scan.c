/* The gradients of running totals. */
#include "grad/tape.h"

/* A scan's operand is [outer, length, inner]. */
#define LENGTH_AXIS 1

static tn_value reversed(tn_builder *b, tn_value x)
{
    tn_size length = x->dims[LENGTH_AXIS];
    return tn_slice(b, x, LENGTH_AXIS, tn_size_plus(b->sizes, length, -1), -1, length);
}

/* The sum of each element and all after it. */
static tn_value sum_onwards(tn_builder *b, tn_value x)
{
    return reversed(b, tn_scan(b, TN_ADD, reversed(b, x), LENGTH_AXIS));
}

/* Before a line's first 0, a factor can be divided out of the products. That 0 gets what the products would
 * be if it were 1, and nothing after it has any effect. */
static tn_value running_product_gradient(tn_builder *b, tn_value x, tn_value g)
{
    tn_value is_zero = tn_binary_scalar(b, TN_EQUAL, x, 0);
    tn_value zeros = tn_scan(b, TN_ADD, tn_cast(b, is_zero, TN_I64), LENGTH_AXIS);
    tn_value is_early = tn_binary_scalar(b, TN_EQUAL, zeros, 0);
    tn_value is_first_zero = tn_binary(b, TN_AND, is_zero, tn_binary_scalar(b, TN_EQUAL, zeros, 1));
    tn_value factors = tn_keep_where(b, tn_unary(b, TN_NOT, is_first_zero), x, 1);
    tn_value terms = tn_binary(b, TN_MUL, g, tn_scan(b, TN_MUL, factors, LENGTH_AXIS));

    tn_value early = sum_onwards(b, tn_keep_where(b, is_early, terms, 0));
    early = tn_binary(b, TN_DIV, early, tn_keep_where(b, is_early, x, 1));
    tn_value late = tn_keep_where(b, tn_unary(b, TN_NOT, is_early), terms, 0);
    return tn_select(b, is_first_zero, tn_reduce(b, TN_ADD, late, TN_AXIS(LENGTH_AXIS)), early);
}

void tn_scan_rule(tn_tape *t, tn_value node, tn_value gradient)
{
    tn_value x = node->inputs[0];
    tn_add_gradient(t, x,
                    node->attributes.function == TN_ADD
                        ? sum_onwards(t->b, gradient)
                        : running_product_gradient(t->b, tn_saved(t, x), gradient));
}
