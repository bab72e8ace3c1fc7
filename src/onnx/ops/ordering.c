/* Operators that depend on the order of elements: running totals, and choices by value. */
#include "onnx/ops/ordering.h"

#include <math.h>

/* ---- For the host ---- */

void tn_sort_places(int64_t *places, int64_t *spare, int64_t count, tn_place_comparison *compare,
                    const void *items)
{
    if (count < 2)
        return;
    int64_t half = count / 2;
    tn_sort_places(places, spare, half, compare, items);
    tn_sort_places(places + half, spare, count - half, compare, items);
    memcpy(spare, places, (size_t)half * sizeof *places);
    for (int64_t early = 0, late = half, to = 0; early < half; to++) {
        bool takes_late = late < count && compare(items, places[late], spare[early]) < 0;
        places[to] = takes_late ? places[late++] : spare[early++];
    }
}

int tn_compare_reals(double first, double second)
{
    if (isnan(first) || isnan(second))
        return !isnan(second) - !isnan(first);
    return (first > second) - (first < second);
}

tn_size tn_length_found(tn_builder *b, tn_value length, tn_size most)
{
    tn_size size = tn_as_size(b, length, "the length of the result");
    return tn_size_max(b->sizes, tn_size_min(b->sizes, size, most), b->sizes->zero);
}

/* ---- Operators ---- */

/* An exclusive total is an inclusive one that has moved up a place. Taking each element back out instead
 * would round, and cannot undo a factor of 0 or an infinite term. */
static void lower_running_total(tn_builder *b, const tn_operation *op)
{
    tn_function function = (tn_function)op->variant;
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_value given_axis = tn_checked_scalar(b, tn_typed_input(b, op, 1, TN_ON_INTEGERS), "axis");
    int count, axis = tn_checked_axis(b, tn_known_elements(b, given_axis, "axis", &count)->integer, x->rank);
    bool reverses = tn_attribute_int(b, op, "reverse", 0) != 0;
    tn_value totals = tn_scan(b, function, reverses ? tn_reverse(b, x, axis) : x, axis);
    if (tn_attribute_int(b, op, "exclusive", 0)) {
        tn_shape edge = tn_shape_of(x);
        edge.dims[axis] = b->sizes->one;
        tn_value pieces[] = {tn_broadcast_to(b, tn_real(b, x->dtype, function == TN_MUL), &edge), totals};
        totals = tn_slice(b, tn_concat(b, pieces, 2, axis), axis, b->sizes->zero, 1, x->dims[axis]);
    }
    tn_set_output(op, 0, reverses ? tn_reverse(b, totals, axis) : totals);
}

/* The results are in order even where `sorted` is 0. */
static void lower_top_k(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    int axis = tn_attribute_axis(b, op, -1, x->rank);
    tn_value k = op->opset < 10 ? tn_integer(b, TN_I64, tn_required_int(b, op, "k"))
                                : tn_checked_scalar(b, tn_typed_input(b, op, 1, TN_ON_INTEGERS), "k");
    tn_size count = tn_checked_length(b, tn_as_size(b, k, "k"), "k must not be negative");
    tn_require_at_most(b, count, x->dims[axis], "k must be at most the size of the axis");
    tn_value places = tn_sort(b, x, axis, count, tn_attribute_int(b, op, "largest", 1) != 0);
    tn_set_output(op, 0, tn_take_along_axis(b, x, places, axis, false));
    tn_set_output(op, 1, places);
}

const tn_onnx_op tn_ordering_ops[] = {
    {"CumProd", 26, {2, 2}, lower_running_total, TN_MUL},
    {"CumSum", 11, {2, 2}, lower_running_total, TN_ADD},
    {"NonMaxSuppression", 10, {2, 5}, tn_lower_non_max_suppression, .on_host = "always"},
    {"TopK", 1, {1, 1}, lower_top_k},
    {"TopK", 10, {2, 2}, lower_top_k},
    {"Unique", 11, {1, 1}, tn_lower_unique, .takes = TN_TAKES_CODED, .on_host = "always"},
    {0},
};
