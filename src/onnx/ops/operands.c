/* Reading and checking a node's inputs and attributes. */
#include <inttypes.h>

#include "onnx/ops/ops.h"

/* ---- Inputs ---- */

tn_value tn_typed_input(tn_builder *b, const tn_operation *op, int index, unsigned kinds)
{
    static const char *const wanted[TN_ON_ALL + 1] = {
        [TN_ON_FLOATS] = "a float type",   [TN_ON_INTEGERS] = "an integer type",     [TN_ON_BOOLS] = "bool",
        [TN_ON_NUMBERS] = "a number type", [TN_ON_BITS] = "an integer type or bool",
    };
    tn_value x = tn_input(b, op, index);
    if (x->primitive == TN_BUNDLE)
        tn_check_plain(b, x, tn_format(b->arena, "input \"%.200s\"", op->node->inputs[index]));
    unsigned kind = tn_is_float(x->dtype) ? TN_ON_FLOATS : x->dtype == TN_BOOL ? TN_ON_BOOLS : TN_ON_INTEGERS;
    if (!(kind & kinds))
        tn_fail(b, TENON_INVALID_MODEL, "input \"%s\" is %s, but its type must be %s; add a Cast before it",
                op->node->inputs[index], tn_describe(b, x), wanted[kinds]);
    return x;
}

tn_value tn_checked_rank(tn_builder *b, tn_value x, int least, int most, const char *what)
{
    if (x->rank >= least && x->rank <= most)
        return x;
    const char *bound = least == most ? "" : x->rank < least ? "at least " : "at most ";
    tn_fail(b, TENON_INVALID_MODEL, "%s is %s, but its rank must be %s%d; reshape it first", what,
            tn_describe(b, x), bound, x->rank < least ? least : most);
}

tn_value tn_checked_scalar(tn_builder *b, tn_value x, const char *what)
{
    int64_t count = tn_static_count(b->sizes, x);
    if (count != 1 && count != -1)
        tn_fail(b, b->mismatch_status, "%s is %s, but must have exactly one element", what,
                tn_describe(b, x));
    return tn_reshape(b, x, &(tn_shape){0});
}

tn_value tn_checked_shape(tn_builder *b, tn_value x, tn_shape shape, const char *demand)
{
    if (x->rank != shape.rank)
        tn_fail(b, TENON_INVALID_MODEL, "%s, but it is %s", demand, tn_describe(b, x));
    return tn_require_shape(b, x, &shape, demand);
}

tn_size tn_size_input(tn_builder *b, const tn_operation *op, int index, const char *what)
{
    return tn_as_size(b, tn_checked_scalar(b, tn_typed_input(b, op, index, TN_ON_INTEGERS), what), what);
}

/* ---- Attributes ---- */

int64_t tn_required_int(tn_builder *b, const tn_operation *op, const char *name)
{
    return tn_required_attribute(b, op, name, TN_ATTRIBUTE_INT)->ints[0];
}

int64_t tn_checked_range(tn_builder *b, int64_t value, int64_t least, int64_t most, const char *what)
{
    if (value < least || value > most)
        tn_fail(b, TENON_INVALID_MODEL, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, what,
                value, least, most);
    return value;
}

int tn_attribute_axis(tn_builder *b, const tn_operation *op, int64_t otherwise, int rank)
{
    return tn_checked_axis(b, tn_attribute_int(b, op, "axis", otherwise), rank);
}

int tn_attribute_choice(tn_builder *b, const tn_operation *op, const char *name, const char *const *choices)
{
    const char *given = tn_attribute_string(b, op, name, choices[0]);
    for (int i = 0; choices[i]; i++) {
        if (strcmp(given, choices[i]) == 0)
            return i;
    }
    tn_text listed = {.arena = b->arena};
    for (int i = 0; choices[i]; i++)
        tn_print(&listed, "%s\"%s\"", i == 0 ? "" : choices[i + 1] ? ", " : " or ", choices[i]);
    tn_fail(b, TENON_INVALID_MODEL, "%s is \"%s\", but must be %s", name, given, tn_text_string(&listed));
}

tn_size tn_attribute_count(tn_builder *b, const tn_operation *op, const char *name)
{
    return tn_size_constant(b->sizes, tn_checked_range(b, tn_required_int(b, op, name), 1, INT32_MAX, name));
}

tn_dtype tn_stash_type(tn_builder *b, const tn_operation *op)
{
    tn_dtype dtype = tn_checked_dtype(b, tn_attribute_int(b, op, "stash_type", TN_F32));
    if (!tn_is_float(dtype))
        tn_fail(b, TENON_INVALID_MODEL, "stash_type is %s, but must be a float type",
                tenon_dtype_name(dtype));
    return dtype;
}

const tn_onnx_graph *tn_attribute_graph(tn_builder *b, const tn_operation *op, const char *name,
                                        int input_count)
{
    const tn_onnx_graph *graph = tn_required_attribute(b, op, name, TN_ATTRIBUTE_GRAPH)->graph;
    if (graph->input_count != input_count || graph->output_count != op->output_count)
        tn_fail(b, TENON_INVALID_MODEL, "%s has %d inputs and %d outputs, but the node needs %d and %d", name,
                graph->input_count, graph->output_count, input_count, op->output_count);
    return graph;
}

/* ---- Lists ---- */

tn_integer_operand tn_attribute_integers(tn_builder *b, const tn_operation *op, const char *name)
{
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, TN_ATTRIBUTE_INTS);
    if (!attribute)
        return (tn_integer_operand){0};
    return (tn_integer_operand){true, attribute->count, attribute->ints};
}

/* The input that holds a list, or NULL. An attribute left over from an older opset would change the
 * answer if it were ignored, and so would an input that comes too early. */
static tn_value list_input(tn_builder *b, const tn_operation *op, const char *name, int index,
                           int input_since)
{
    bool is_input = op->opset >= input_since, present = tn_optional_input(op, index) != NULL;
    if (is_input ? tn_attribute_integers(b, op, name).given : present)
        tn_fail(b, TENON_INVALID_MODEL,
                "%s must be an %s in opset %d; convert the model with onnx.version_converter instead of "
                "changing its opset number",
                name, is_input ? "input" : "attribute", op->opset);
    return present ? tn_checked_rank(b, tn_typed_input(b, op, index, TN_ON_INTEGERS), 0, 1, name) : NULL;
}

tn_integer_operand tn_read_integers(tn_builder *b, const tn_operation *op, const char *name, int index,
                                    int input_since)
{
    tn_value input = list_input(b, op, name, index, input_since);
    if (!input)
        return tn_attribute_integers(b, op, name);
    int count;
    const tn_scalar *elements = tn_known_elements(b, input, name, &count);
    int64_t *items = TN_NEW(b->arena, int64_t, count);
    for (int i = 0; i < count; i++)
        items[i] = elements[i].integer;
    return (tn_integer_operand){true, count, items};
}

tn_size_operand tn_read_sizes(tn_builder *b, const tn_operation *op, const char *name, int index,
                              int input_since)
{
    tn_value list = list_input(b, op, name, index, input_since);
    if (!list) {
        tn_integer_operand listed = tn_attribute_integers(b, op, name);
        if (!listed.given)
            return (tn_size_operand){0};
        list = tn_constant(b, TN_I64, 1, &(int64_t){listed.count}, listed.items);
    }
    tn_size_operand operand = {.given = true};
    operand.items = tn_as_sizes(b, list, name, &operand.count);
    return operand;
}

void tn_check_count(tn_builder *b, int count, int expected, const char *what)
{
    if (count != expected)
        tn_fail(b, TENON_INVALID_MODEL, "%s must have %d item%s, but has %d", what, expected,
                expected == 1 ? "" : "s", count);
}

/* ---- Axes ---- */

int tn_distinct_axes(tn_builder *b, tn_integer_operand listed, int default_count, int rank, int *out_axes)
{
    int count = listed.given ? listed.count : default_count;
    tn_axes seen = 0;
    for (int i = 0; i < count; i++) {
        int axis = tn_checked_axis(b, listed.given ? listed.items[i] : i, rank);
        if (seen & TN_AXIS(axis))
            tn_fail(b, TENON_INVALID_MODEL, "axis %d is listed twice; list each axis once", axis);
        seen |= TN_AXIS(axis);
        out_axes[i] = axis;
    }
    return count;
}

tn_axes tn_axis_set(tn_builder *b, tn_integer_operand listed, int rank)
{
    tn_axes axes = 0;
    for (int i = 0; i < listed.count; i++)
        axes |= TN_AXIS(tn_checked_axis(b, listed.items[i], rank));
    return axes;
}

/* ---- Sizes ---- */

tn_size tn_checked_length(tn_builder *b, tn_size size, const char *demand)
{
    tn_require_at_most(b, b->sizes->zero, size, demand);
    return size->from_data ? tn_size_max(b->sizes, size, b->sizes->zero) : size;
}

tn_size tn_exact_share(tn_builder *b, tn_size size, tn_size parts, const char *demand)
{
    tn_size share = tn_size_floor_divide(b->sizes, size, parts);
    tn_require_equal(b, size, tn_size_multiply(b->sizes, share, parts), demand);
    return share;
}

int64_t tn_known_size(tn_builder *b, tn_size size, const char *what)
{
    int count;
    return tn_known_elements(b, tn_size_scalar(b, size), what, &count)->integer;
}

void tn_require_elements_up_to(tn_builder *b, tn_value x, tn_size most, const char *demand)
{
    int count;
    tn_value flat = tn_flatten(b, tn_cast(b, x, TN_I64));
    tn_value extremes[2];
    extremes[0] = tn_reduce(b, TN_MIN, flat, TN_AXIS(0));
    extremes[1] = tn_reduce(b, TN_MAX, flat, TN_AXIS(0));
    const tn_size *read = tn_as_sizes(b, tn_concat(b, extremes, 2, 0), "the lengths", &count);
    tn_require_at_most(b, b->sizes->zero, read[0], demand);
    tn_require_at_most(b, read[1], most, demand);
}
