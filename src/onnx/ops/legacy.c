/* The forms that operators had before opset 7, where they differ from the later ones. Most are rewritten as a
 * node of a later opset. `consumed_inputs` was only a hint about memory, so a form that adds nothing else has
 * no row here. */
#include <math.h>

#include "onnx/ops/ops.h"

#define MOST_INPUTS 3

/* A copy of an operation, to be edited and then lowered as one of a later opset. */
typedef struct newer_form {
    tn_builder *b;
    tn_operation op;
    tn_onnx_node node;
    tn_value inputs[MOST_INPUTS];
    const char *input_names[MOST_INPUTS];
} newer_form;

static newer_form *as_of_opset(tn_builder *b, const tn_operation *op, int opset)
{
    newer_form *form = TN_NEW(b->arena, newer_form, 1);
    *form = (newer_form){b, *op, *op->node};
    form->op.node = &form->node;
    form->op.opset = form->node.opset = opset;
    return form;
}

/* Replaces an input, or adds the next. The operator has at most MOST_INPUTS. */
static void set_input(newer_form *form, int index, const char *name, tn_value value)
{
    for (int i = 0; i < form->op.input_count; i++) {
        form->inputs[i] = form->op.inputs[i];
        form->input_names[i] = form->node.inputs[i];
    }
    form->inputs[index] = value;
    form->input_names[index] = name;
    form->op.inputs = form->inputs;
    form->node.inputs = form->input_names;
    form->op.input_count = form->node.input_count = (int)tn_max(form->op.input_count, index + 1);
}

/* Adds an attribute, in the place of any of the same name. */
static void set_attribute(newer_form *form, tn_onnx_attribute added)
{
    tn_onnx_attribute *attributes = TN_NEW(form->b->arena, tn_onnx_attribute, form->node.attribute_count + 1);
    int count = 0;
    for (int i = 0; i < form->node.attribute_count; i++) {
        if (strcmp(form->node.attributes[i].name, added.name) != 0)
            attributes[count++] = form->node.attributes[i];
    }
    attributes[count++] = added;
    form->node.attributes = attributes;
    form->node.attribute_count = count;
}

static void set_int(newer_form *form, const char *name, int64_t value)
{
    set_attribute(form,
                  (tn_onnx_attribute){name, TN_ATTRIBUTE_INT, 1, .ints = TN_COPY(form->b->arena, &value, 1)});
}

static void set_float(newer_form *form, const char *name, float value)
{
    set_attribute(
        form, (tn_onnx_attribute){name, TN_ATTRIBUTE_FLOAT, 1, .floats = TN_COPY(form->b->arena, &value, 1)});
}

static void lower_form(newer_form *form)
{
    tn_lower_operation(form->b, &form->op);
}

/* ---- Broadcasting ---- */

/* Lines up the first axis of `y` with `axis` of `x`, and gives it x's shape. */
static tn_value broadcast_from_axis(tn_builder *b, tn_value y, tn_value x, int axis)
{
    tn_shape shape = tn_shape_of(x);
    return tn_broadcast_to(b, tn_unsqueeze(b, y, tn_axes_between(y->rank, x->rank - axis)), &shape);
}

/* Only the second operand is broadcast, and only on request. */
static void lower_binary(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), y = tn_input(b, op, 1);
    if (!tn_attribute_int(b, op, "broadcast", 0)) {
        y = tn_checked_shape(b, y, tn_shape_of(x), "unless broadcast is 1, B must have the shape of A");
    } else {
        int room = x->rank - tn_checked_rank(b, y, 0, x->rank, "B")->rank;
        int64_t axis = tn_static_count(b->sizes, y) == 1 ? room : tn_attribute_int(b, op, "axis", room);
        y = broadcast_from_axis(b, y, x,
                                (int)tn_checked_range(b, axis < 0 ? axis + x->rank : axis, 0, room, "axis"));
    }
    newer_form *form = as_of_opset(b, op, 7);
    set_input(form, 1, op->node->inputs[1], y);
    lower_form(form);
}

/* A vector of slopes has one for each channel, where later it would line up with the last axis. */
static void lower_prelu(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), slope = tn_input(b, op, 1);
    newer_form *form = as_of_opset(b, op, 7);
    if (slope->rank == 1 && x->rank > 2)
        set_input(form, 1, op->node->inputs[1], broadcast_from_axis(b, slope, x, 1));
    lower_form(form);
}

/* ---- Attributes that changed ---- */

static void lower_cast(tn_builder *b, const tn_operation *op)
{
    /* In the order of their numbers, which start at 1. */
    static const char *const names[] = {"FLOAT",  "UINT8", "INT8",    "UINT16", "INT16",  "INT32",  "INT64",
                                        "STRING", "BOOL",  "FLOAT16", "DOUBLE", "UINT32", "UINT64", NULL};
    tn_required_attribute(b, op, "to", TN_ATTRIBUTE_STRING);
    newer_form *form = as_of_opset(b, op, 6);
    set_int(form, "to", 1 + tn_attribute_choice(b, op, "to", names));
    lower_form(form);
}

static void lower_concat(tn_builder *b, const tn_operation *op)
{
    newer_form *form = as_of_opset(b, op, 4);
    set_int(form, "axis", tn_attribute_int(b, op, "axis", 1));
    lower_form(form);
}

/* It trains unless it is told not to, and its mask has the type of its input. */
static void lower_dropout(tn_builder *b, const tn_operation *op)
{
    newer_form *form = as_of_opset(b, op, 12);
    set_input(form, 1, "ratio", tn_real(b, TN_F32, tn_attribute_float(b, op, "ratio", 0.5f)));
    set_input(form, 2, "is_test", tn_integer(b, TN_BOOL, !tn_attribute_int(b, op, "is_test", 0)));
    lower_form(form);
    if (tn_wants_output(op, 1))
        tn_set_output(op, 1, tn_cast(b, op->outputs[1], op->inputs[0]->dtype));
}

/* Here p is a float. If it is not whole, the pool only sums the powers. */
static void lower_lp_pool(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS);
    double p = tn_attribute_float(b, op, "p", 2);
    if (!(p > 0 && p <= INT32_MAX))
        tn_fail(b, TENON_INVALID_MODEL, "p is %g, but must be positive and less than 2^31", p);
    bool is_whole = p == floor(p);
    newer_form *form = as_of_opset(b, op, 2);
    set_int(form, "p", is_whole ? (int64_t)p : 1);
    if (!is_whole)
        set_input(form, 0, op->node->inputs[0],
                  tn_binary_scalar(b, TN_POW, tn_unary(b, TN_ABS, tn_widen(b, x)), p));
    lower_form(form);
    if (!is_whole && tn_wants_output(op, 0)) {
        /* As in tn_norm(), the bound only stops the root's infinite slope at 0. */
        tn_value total = tn_bound(b, TN_MAX, op->outputs[0], 0);
        tn_set_output(op, 0, tn_cast(b, tn_binary_scalar(b, TN_POW, total, 1 / p), x->dtype));
    }
}

static void lower_pad(tn_builder *b, const tn_operation *op)
{
    tn_onnx_attribute pads = *tn_required_attribute(b, op, "paddings", TN_ATTRIBUTE_INTS);
    pads.name = "pads";
    newer_form *form = as_of_opset(b, op, 2);
    set_attribute(form, pads);
    lower_form(form);
}

/* The defaults had fewer digits. */
static void lower_selu(tn_builder *b, const tn_operation *op)
{
    newer_form *form = as_of_opset(b, op, 6);
    set_float(form, "alpha", tn_attribute_float(b, op, "alpha", 1.6732f));
    set_float(form, "gamma", tn_attribute_float(b, op, "gamma", 1.0507f));
    lower_form(form);
}

/* ---- Sizes, which as inputs have the float type of the data ---- */

static tn_value integer_input(tn_builder *b, const tn_operation *op, int index)
{
    return tn_cast(b, tn_typed_input(b, op, index, TN_ON_NUMBERS), TN_I64);
}

static void lower_reshape(tn_builder *b, const tn_operation *op)
{
    const tn_onnx_attribute *shape = tn_required_attribute(b, op, "shape", TN_ATTRIBUTE_INTS);
    newer_form *form = as_of_opset(b, op, 5);
    form->node.attribute_count = 0;
    set_input(form, 1, "shape", tn_constant(b, TN_I64, 1, &(int64_t){shape->count}, shape->ints));
    lower_form(form);
}

static void lower_split(tn_builder *b, const tn_operation *op)
{
    bool has_lengths = tn_optional_input(op, 1) != NULL;
    if (has_lengths && tn_attribute_integers(b, op, "split").given)
        tn_fail(b, TENON_INVALID_MODEL, "split is both an attribute and an input; give only one");
    newer_form *form = as_of_opset(b, op, has_lengths ? 13 : 2);
    if (has_lengths)
        set_input(form, 1, op->node->inputs[1], integer_input(b, op, 1));
    lower_form(form);
}

static void lower_tile(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), given_axis = tn_checked_scalar(b, integer_input(b, op, 2), "axis");
    int count, axis = tn_checked_axis(b, tn_known_elements(b, given_axis, "axis", &count)->integer, x->rank);
    tn_size times = tn_as_size(b, tn_checked_scalar(b, integer_input(b, op, 1), "tiles"), "tiles");
    tn_set_output(op, 0,
                  tn_repeat(b, x, axis, tn_checked_length(b, times, "tiles must not be negative"), false));
}

const tn_onnx_op tn_legacy_ops[] = {
    {"Add", 1, {2, 2}, lower_binary},
    {"And", 1, {2, 2}, lower_binary},
    {"Cast", 1, {1, 1}, lower_cast},
    {"Concat", 1, {1, TN_ANY_COUNT}, lower_concat},
    {"Div", 1, {2, 2}, lower_binary},
    {"Dropout", 1, {1, 1}, lower_dropout},
    {"Equal", 1, {2, 2}, lower_binary},
    {"GlobalLpPool", 1, {1, 1}, lower_lp_pool},
    {"Greater", 1, {2, 2}, lower_binary},
    {"Less", 1, {2, 2}, lower_binary},
    {"LpPool", 1, {1, 1}, lower_lp_pool},
    {"Mul", 1, {2, 2}, lower_binary},
    {"Or", 1, {2, 2}, lower_binary},
    {"PRelu", 1, {2, 2}, lower_prelu},
    {"Pad", 1, {1, 1}, lower_pad},
    {"Pow", 1, {2, 2}, lower_binary},
    {"Reshape", 1, {1, 1}, lower_reshape},
    {"Selu", 1, {1, 1}, lower_selu},
    {"Split", 1, {1, 2}, lower_split},
    {"Sub", 1, {2, 2}, lower_binary},
    {"Tile", 1, {3, 3}, lower_tile},
    {"Xor", 1, {2, 2}, lower_binary},
    {0},
};
