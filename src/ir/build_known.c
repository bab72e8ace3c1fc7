/* Getting at the elements of small tensors, for operators whose shapes depend on them. */
#include <inttypes.h>

#include "base/integer.h"
#include "ir/fold.h"

/* The most nodes that are recomputed to learn one value. */
#define SPECIALISATION_BUDGET 256

/* The size's example, to which the variant is now tied; NULL if it has none. */
static tn_size pin(tn_builder *b, tn_size size)
{
    tn_size example = tn_size_constant(b->sizes, size->example);
    return !size->from_data && tn_size_ask_equal(b->sizes, size, example) ? example : NULL;
}

static const tn_size *pin_all(tn_builder *b, const tn_size *sizes, int count)
{
    tn_size *pinned = TN_NEW(b->arena, tn_size, count);
    for (int i = 0; i < count; i++) {
        pinned[i] = pin(b, sizes[i]);
        if (!pinned[i])
            return NULL;
    }
    return pinned;
}

/* Builds `x` again from this run's sizes and input values, so that it folds. NULL if it does not. */
static tn_value specialise(tn_builder *b, tn_value x, int *budget)
{
    if (x->primitive == TN_CONSTANT)
        return x;
    tn_node sketch = *x;
    if (--*budget < 0 || x->primitive == TN_PARAMETER || x->primitive >= TN_IF ||
        !(sketch.dims = pin_all(b, x->dims, x->rank)) ||
        tn_static_count(b->sizes, &sketch) > TN_SMALL_COUNT ||
        !(sketch.sizes = pin_all(b, x->sizes, x->size_count)))
        return NULL;
    if (x->primitive == TN_INPUT) {
        sketch = tn_sketch(TN_CONSTANT, x->dtype, x->rank, sketch.dims, NULL, 0);
        sketch.attributes.constant.data = b->guard_input(b->closure, x);
        return tn_add_node(b, &sketch);
    }
    tn_value *inputs = TN_NEW(b->arena, tn_value, x->input_count);
    for (int i = 0; i < x->input_count; i++) {
        inputs[i] = specialise(b, x->inputs[i], budget);
        if (!inputs[i])
            return NULL;
    }
    tn_value known = tn_remake(b, &sketch, inputs);
    return known->primitive == TN_CONSTANT ? known : NULL;
}

static int checked_count(tn_builder *b, int64_t count, int64_t limit, const char *what)
{
    if (count > limit)
        tn_fail(b, TENON_UNSUPPORTED,
                "%s has %" PRId64 " elements, and Tenon takes at most %" PRId64 " there", what, count, limit);
    return (int)count;
}

tn_value tn_specialise(tn_builder *b, tn_value x)
{
    int budget = SPECIALISATION_BUDGET;
    return specialise(b, x, &budget);
}

const tn_scalar *tn_known_elements(tn_builder *b, tn_value x, const char *what, int *out_count)
{
    tn_value known = tn_specialise(b, x);
    if (!known)
        tn_fail(
            b, TENON_UNSUPPORTED,
            "%s is computed from large tensors at run time, but must be known when the model is compiled; "
            "export it as a constant, or feed it as an input",
            what);
    *out_count = checked_count(b, tn_static_count(b->sizes, known), UINT16_MAX, what);
    tn_scalar *elements = TN_NEW(b->arena, tn_scalar, *out_count);
    for (int i = 0; i < *out_count; i++)
        elements[i] = tn_scalar_load(known->dtype, known->attributes.constant.data, i);
    return elements;
}

static const tn_size *read_back(tn_builder *b, tn_value x, int count)
{
    tn_value wide = tn_cast(b, x, TN_I64);
    tn_node sketch = tn_sketch(TN_READ_BACK, TENON_UNDEFINED, 0, NULL, &wide, 1);
    sketch.size_count = count;
    tn_value earlier = tn_find_node(b, &sketch);
    if (earlier)
        return earlier->sizes;
    tn_size *symbols = TN_NEW(b->arena, tn_size, count);
    for (int i = 0; i < count; i++)
        symbols[i] = tn_size_data_symbol(b->sizes, tn_format(b->arena, "read#%d", b->sizes->all.count),
                                         -TN_SIZE_LIMIT, TN_SIZE_LIMIT);
    sketch.sizes = symbols;
    return tn_add_node(b, &sketch)->sizes;
}

const tn_size *tn_as_sizes(tn_builder *b, tn_value x, const char *what, int *out_count)
{
    if (!tn_is_integer(x->dtype))
        tn_fail(b, TENON_INVALID_MODEL, "%s must hold integers, but is %s", what, tn_describe(b, x));
    tn_size length = pin(b, tn_element_size_count(b->sizes, x));
    if (!length)
        tn_fail(b, TENON_UNSUPPORTED, "the length of %s depends on the data; export it with a fixed length",
                what);
    *out_count =
        checked_count(b, length->example, x->primitive == TN_CONSTANT ? UINT16_MAX : TN_SMALL_COUNT, what);
    if (*out_count && x->primitive != TN_CONSTANT && x->primitive != TN_SIZES)
        return read_back(b, x, *out_count);

    tn_size *sizes = TN_NEW(b->arena, tn_size, *out_count);
    for (int i = 0; i < *out_count; i++) {
        sizes[i] = tn_element_as_size(b, x, i);
        if (sizes[i]->is_constant)
            sizes[i] =
                tn_size_constant(b->sizes, tn_min(tn_max(sizes[i]->example, -TN_SIZE_LIMIT), TN_SIZE_LIMIT));
    }
    return sizes;
}

tn_size tn_as_size(tn_builder *b, tn_value scalar, const char *what)
{
    int count;
    return tn_as_sizes(b, scalar->dtype == TN_BOOL ? tn_cast(b, scalar, TN_I64) : scalar, what, &count)[0];
}
