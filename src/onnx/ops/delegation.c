#include "onnx/ops/delegation.h"

tn_value tn_delegate(tn_builder *b, const tn_operation *op, const char *name, int opset,
                     const tn_value *inputs, int input_count)
{
    tn_onnx_node node = *op->node;
    node.op_type = name;
    node.domain = "";
    node.opset = opset;
    node.row = NULL;
    node.outputs = (const char *[]){"result"};
    tn_value result = NULL;
    tn_operation standard = {.node = &node,
                             .opset = opset,
                             .input_count = input_count,
                             .output_count = 1,
                             .inputs = inputs,
                             .outputs = &result,
                             .scope = op->scope};
    tn_lower_operation(b, &standard);
    return result;
}

void tn_refuse_attribute(tn_builder *b, const tn_operation *op, const char *name)
{
    if (tn_attribute_int(b, op, name, 0))
        tn_fail(b, TENON_UNSUPPORTED, "Tenon does not support its option %s; export the model without it",
                name);
}

void tn_refuse_input(tn_builder *b, const tn_operation *op, int index, const char *name)
{
    if (tn_optional_input(op, index))
        tn_fail(b, TENON_UNSUPPORTED, "Tenon does not support its input %s; export the model without it",
                name);
}
