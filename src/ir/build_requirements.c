/* Builders of what operators require of sizes, and of the symbols that a run binds. */
#include "base/tensor.h"
#include "ir/builder.h"

static void require(tn_builder *b, tn_comparison comparison, tn_size left, tn_size right, const char *demand)
{
    bool equality = comparison == TN_MUST_EQUAL;
    if (b->note_requirement && !(equality ? tn_size_equal : tn_size_at_most)(b->sizes, left, right))
        b->note_requirement(b->closure, comparison, left, right, demand);
    if ((equality ? tn_size_ask_equal : tn_size_ask_at_most)(b->sizes, left, right))
        return;
    if (!left->from_data && !right->from_data)
        tn_fail(b, b->mismatch_status, "%s, but %s is %s %s", demand, tn_size_describe(b->sizes, left),
                equality ? "not" : "more than", tn_size_describe(b->sizes, right));
    tn_size sides[] = {left, right};
    tn_node check = tn_sketch(TN_REQUIRE, TENON_UNDEFINED, 0, NULL, NULL, 0);
    check.sizes = sides;
    check.size_count = 2;
    check.attributes.requirement.message = demand;
    check.attributes.requirement.comparison = comparison;
    tn_add_node(b, &check);
}

void tn_require_equal(tn_builder *b, tn_size left, tn_size right, const char *demand)
{
    require(b, TN_MUST_EQUAL, left, right, demand);
}

void tn_require_at_most(tn_builder *b, tn_size left, tn_size right, const char *demand)
{
    require(b, TN_MUST_BE_AT_MOST, left, right, demand);
}

tn_size tn_new_extent(tn_builder *b, const char *kind)
{
    return tn_size_data_symbol(b->sizes, tn_format(b->arena, "%s#%d", kind, b->sizes->all.count), 0,
                               TN_MAX_ELEMENTS);
}

void tn_bind_size(tn_builder *b, tn_size symbol, tn_size size)
{
    tn_size pair[] = {symbol, size};
    tn_node bind = tn_sketch(TN_BIND, TENON_UNDEFINED, 0, NULL, NULL, 0);
    bind.sizes = pair;
    bind.size_count = 2;
    tn_add_node(b, &bind);
}

tn_value tn_require_shape(tn_builder *b, tn_value x, const tn_shape *shape, const char *demand)
{
    if (x->rank != shape->rank)
        tn_fail(b, b->mismatch_status, "%s, but %s has %d axes, not %d", demand, tn_describe(b, x), x->rank,
                shape->rank);
    for (int axis = 0; axis < x->rank; axis++)
        tn_require_equal(b, x->dims[axis], shape->dims[axis], demand);
    if (tn_has_shape(b->sizes, x, shape))
        return x;
    /* The sizes are equal but spelled differently, and primitives want one spelling. */
    tn_view view = tn_identity_view(b, x);
    view.shape = *shape;
    return tn_apply_view(b, x, &view);
}

tn_value tn_require_dim(tn_builder *b, tn_value x, int axis, tn_size size, const char *demand)
{
    tn_shape shape = tn_shape_of(x);
    shape.dims[axis] = size;
    return tn_require_shape(b, x, &shape, demand);
}
