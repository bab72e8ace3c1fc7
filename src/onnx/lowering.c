/* Reading a node's operands and attributes, for the lowerings. */
#include "onnx/lowering.h"

#include <inttypes.h>

#include "base/integer.h"
#include "base/tensor.h"

tn_value tn_optional_input(const tn_operation *op, int index)
{
    return index < op->input_count ? op->inputs[index] : NULL;
}

tn_value tn_input(tn_builder *b, const tn_operation *op, int index)
{
    tn_value input = tn_optional_input(op, index);
    if (!input)
        tn_fail(b, TENON_INVALID_MODEL, "its input %d is missing; export the model again", index);
    return input;
}

bool tn_wants_output(const tn_operation *op, int index)
{
    return index < op->output_count && *op->node->outputs[index];
}

void tn_set_output(const tn_operation *op, int index, tn_value value)
{
    if (tn_wants_output(op, index))
        op->outputs[index] = value;
}

const tn_onnx_attribute *tn_find_attribute(const tn_onnx_attribute *attributes, int count, const char *name)
{
    for (int i = 0; i < count; i++) {
        if (strcmp(attributes[i].name, name) == 0)
            return &attributes[i];
    }
    return NULL;
}

const tn_onnx_attribute *tn_attribute(tn_builder *b, const tn_operation *op, const char *name,
                                      tn_onnx_attribute_kind kind)
{
    const tn_onnx_attribute *attribute =
        tn_find_attribute(op->node->attributes, op->node->attribute_count, name);
    if (attribute && attribute->kind != kind)
        tn_fail(b, TENON_INVALID_MODEL, "its attribute \"%s\" has the wrong type; export the model again",
                name);
    return attribute;
}

const tn_onnx_attribute *tn_required_attribute(tn_builder *b, const tn_operation *op, const char *name,
                                               tn_onnx_attribute_kind kind)
{
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, kind);
    if (!attribute)
        tn_fail(b, TENON_INVALID_MODEL, "its attribute \"%s\" is missing; export the model again", name);
    return attribute;
}

int64_t tn_attribute_int(tn_builder *b, const tn_operation *op, const char *name, int64_t otherwise)
{
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, TN_ATTRIBUTE_INT);
    return attribute ? attribute->ints[0] : otherwise;
}

float tn_attribute_float(tn_builder *b, const tn_operation *op, const char *name, float otherwise)
{
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, TN_ATTRIBUTE_FLOAT);
    return attribute ? attribute->floats[0] : otherwise;
}

const char *tn_attribute_string(tn_builder *b, const tn_operation *op, const char *name,
                                const char *otherwise)
{
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, TN_ATTRIBUTE_STRING);
    return attribute ? attribute->strings[0] : otherwise;
}

int tn_checked_axis(tn_builder *b, int64_t axis, int rank)
{
    if (axis < -rank || axis >= rank)
        tn_fail(b, TENON_INVALID_MODEL, "axis %" PRId64 " does not exist in a tensor of %d axes", axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

tn_dtype tn_checked_element_dtype(tn_builder *b, int64_t number)
{
    tn_dtype dtype = number >= 0 && number <= UINT8_MAX ? (tn_dtype)number : TENON_UNDEFINED;
    if (!tenon_dtype_size(dtype))
        tn_fail(
            b, TENON_UNSUPPORTED,
            "it uses the type %s, which Tenon lacks; export the model with real numbers, bools or strings",
            tenon_dtype_name(dtype));
    return dtype;
}

tn_dtype tn_checked_dtype(tn_builder *b, int64_t number)
{
    tn_dtype dtype = tn_checked_element_dtype(b, number);
    if (tn_is_coded(dtype))
        tn_fail(b, TENON_UNSUPPORTED,
                "it cannot compute in the type %s; choose another, and add a Cast after it",
                tenon_dtype_name(dtype));
    return dtype;
}

tn_value tn_string_constant(tn_builder *b, int rank, const int64_t *shape, const char *const *strings)
{
    return tn_coded(b, TENON_STRING, tn_constant(b, TN_U64, rank, shape, (const void *)strings));
}

/* A packed tensor stays as it lies in the file, under a formula that unpacks it. */
tn_value tn_lower_tensor(tn_builder *b, const tn_onnx_tensor *tensor)
{
    tn_dtype dtype = tn_checked_element_dtype(b, tensor->dtype);
    int per_byte = tn_elements_per_byte(dtype);
    if (per_byte == 1)
        return tn_coded(
            b, dtype,
            tn_weight(b, tn_code_dtype(dtype), tensor->rank, tensor->shape, tensor->data, tensor->mapped));
    int64_t count = tn_element_count(tensor->rank, tensor->shape), bytes = tn_divide_up(count, per_byte);
    if (count && !tensor->data)
        tn_fail(b, TENON_UNSUPPORTED, "\"%.200s\" is a sparse tensor of %s; store it densely", tensor->name,
                tenon_dtype_name(dtype));
    tn_shape shape = {tensor->rank};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = tn_size_constant(b->sizes, tensor->shape[axis]);
    tn_value codes =
        tn_unpack_bits(b, tn_weight(b, TN_U8, 1, &bytes, tensor->data, tensor->mapped), 8 / per_byte);
    codes = tn_slice(b, codes, 0, b->sizes->zero, 1, tn_size_constant(b->sizes, count));
    return tn_coded(b, dtype, tn_reshape_unchecked(b, codes, &shape));
}
