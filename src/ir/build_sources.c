/* Builders of the primitives that have no operands: inputs, constants, sizes and coordinates. */
#include "base/tensor.h"
#include "ir/builder.h"

tn_value tn_graph_input(tn_builder *b, int index, tn_dtype dtype, const tn_shape *shape)
{
    tn_node input = tn_sketch(TN_INPUT, dtype, shape->rank, shape->dims, NULL, 0);
    input.attributes.index = index;
    return tn_add_node(b, &input);
}

static tn_value add_constant(tn_builder *b, tn_dtype dtype, int rank, const int64_t *shape, const void *data,
                             bool from_model, bool mapped)
{
    tn_shape dims = {0};
    for (int axis = 0; axis < rank; axis++)
        tn_append_dim(b, &dims, tn_size_constant(b->sizes, shape[axis]));
    tn_node constant = tn_sketch(TN_CONSTANT, dtype, rank, dims.dims, NULL, 0);
    constant.attributes.constant.data = data ? data : "";
    constant.attributes.constant.from_model = from_model;
    constant.attributes.constant.mapped = mapped;
    return tn_add_node(b, &constant);
}

tn_value tn_constant(tn_builder *b, tn_dtype dtype, int rank, const int64_t *shape, const void *data)
{
    size_t count = (size_t)tn_element_count(rank, shape);
    return add_constant(b, dtype, rank, shape, tn_arena_copy(b->arena, data, count, tenon_dtype_size(dtype)),
                        false, false);
}

tn_value tn_weight(tn_builder *b, tn_dtype dtype, int rank, const int64_t *shape, const void *data,
                   bool mapped)
{
    return add_constant(b, dtype, rank, shape, data, true, mapped);
}

tn_value tn_scalar_constant(tn_builder *b, tn_dtype dtype, tn_scalar value)
{
    int64_t element;
    tn_scalar_store(dtype, &element, 0, value);
    return tn_constant(b, dtype, 0, NULL, &element);
}

tn_value tn_real(tn_builder *b, tn_dtype dtype, double value)
{
    return tn_scalar_constant(b, dtype, tn_scalar_cast((tn_scalar){.real = value}, TN_F64, dtype));
}

tn_value tn_integer(tn_builder *b, tn_dtype dtype, int64_t value)
{
    return tn_scalar_constant(b, dtype, tn_scalar_cast((tn_scalar){.integer = value}, TN_I64, dtype));
}

tn_value tn_zeros(tn_builder *b, tn_dtype dtype, const tn_shape *shape)
{
    return tn_broadcast_to(b, tn_integer(b, dtype, 0), shape);
}

static tn_value add_sizes(tn_builder *b, int rank, const tn_size *sizes, int count)
{
    if (count > TN_SMALL_COUNT)
        tn_fail(b, TENON_UNSUPPORTED, "it needs a list of more than %d sizes", TN_SMALL_COUNT);
    tn_size length = tn_size_constant(b->sizes, count);
    tn_node list = tn_sketch(TN_SIZES, TN_I64, rank, &length, NULL, 0);
    list.sizes = sizes;
    list.size_count = count;
    return tn_add_node(b, &list);
}

tn_value tn_size_scalar(tn_builder *b, tn_size size)
{
    return add_sizes(b, 0, &size, 1);
}

tn_value tn_size_list(tn_builder *b, const tn_size *sizes, int count)
{
    return add_sizes(b, 1, sizes, count);
}

tn_value tn_iota(tn_builder *b, tn_size count)
{
    tn_require_at_most(b, b->sizes->zero, count, "a length must not be negative");
    tn_node iota = tn_sketch(TN_IOTA, TN_I64, 1, &count, NULL, 0);
    return tn_add_node(b, &iota);
}

tn_value tn_coordinates(tn_builder *b, const tn_shape *shape, int axis)
{
    tn_view view = {.shape = *shape, .starts = {b->sizes->zero}};
    for (int i = 0; i < shape->rank; i++) {
        view.source_axes[i] = i == axis ? 0 : TN_BROADCAST;
        view.steps[i] = b->sizes->one;
    }
    return tn_apply_view(b, tn_iota(b, shape->dims[axis]), &view);
}
