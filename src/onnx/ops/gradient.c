/* ONNX's Gradient operator. The part of the graph that leads from `xs` and `zs` to `y` is lowered on its own,
 * as a function of the node's inputs. That function and its backward pass are then built in the node's place.
 */
#include "grad/differentiate.h"
#include "onnx/ops/ops.h"

typedef struct function {
    tn_builder *outer;
    const tn_value *arguments; /* in the outer graph */
} function;

/* An operand that decides an axis or the like must be known where it comes from. */
static const void *guard_argument(void *closure, tn_value input)
{
    const function *f = closure;
    int count;
    const tn_scalar *known = tn_known_elements(f->outer, f->arguments[input->attributes.index],
                                               "an input that decides a rank or an axis", &count);
    void *elements = tn_arena_allocate(f->outer->arena, (size_t)count, tenon_dtype_size(input->dtype));
    for (int i = 0; i < count; i++)
        tn_scalar_store(input->dtype, elements, i, known[i]);
    return elements;
}

static tn_builder *builder_for(const function *f)
{
    tn_builder *inner = tn_builder_create(f->outer->arena, f->outer->sizes);
    inner->origin = f->outer->origin;
    inner->random_key = f->outer->random_key;
    inner->evaluates = f->outer->evaluates;
    inner->mismatch_status = f->outer->mismatch_status;
    inner->guard_input = guard_argument;
    inner->closure = (void *)f;
    return inner;
}

/* Constants and sizes stay what they are, so that shape arithmetic on them still folds. */
static tn_value parameter(tn_builder *inner, tn_value argument, int index, bool is_variable)
{
    if (!is_variable && (argument->primitive == TN_CONSTANT || argument->primitive == TN_SIZES))
        return tn_remake(inner, argument, NULL);
    tn_shape shape = tn_shape_of(argument);
    return tn_graph_input(inner, index, argument->dtype, &shape);
}

/* `xs` and then `zs`: a name for each input. */
static const char *const *input_names(tn_builder *b, const tn_operation *op)
{
    const tn_onnx_attribute *xs = tn_required_attribute(b, op, "xs", TN_ATTRIBUTE_STRINGS);
    const tn_onnx_attribute *zs = tn_attribute(b, op, "zs", TN_ATTRIBUTE_STRINGS);
    int count = xs->count + (zs ? zs->count : 0);
    if (count != op->input_count || op->output_count > xs->count)
        tn_fail(
            b, TENON_INVALID_MODEL,
            "it has %d inputs and %d outputs, but xs and zs name %d values, of which xs names %d; give it "
            "an input for each value, and at most an output for each of xs",
            op->input_count, op->output_count, count, xs->count);
    const char **names = TN_NEW(b->arena, const char *, count);
    for (int i = 0; i < count; i++)
        names[i] = i < xs->count ? xs->strings[i] : zs->strings[i - xs->count];
    return names;
}

/* A `y` of several elements stands for their sum. */
static tn_value ones_like(tn_builder *b, void *closure, int index, tn_value y)
{
    (void)closure;
    (void)index;
    tn_shape shape = tn_shape_of(y);
    return tn_broadcast_to(b, tn_real(b, y->dtype, 1), &shape);
}

static void lower_gradient(tn_builder *b, const tn_operation *op)
{
    const char *const *names = input_names(b, op);
    const char *target = tn_required_attribute(b, op, "y", TN_ATTRIBUTE_STRING)->strings[0];
    function f = {b, op->inputs};
    tn_builder *inner = builder_for(&f);
    tn_value *parameters = TN_NEW(b->arena, tn_value, op->input_count);
    int *variables = TN_NEW(b->arena, int, op->output_count), count = 0;
    for (int i = 0; i < op->input_count; i++) {
        bool is_variable = tn_wants_output(op, i);
        parameters[i] = parameter(inner, tn_typed_input(b, op, i, is_variable ? TN_ON_FLOATS : TN_ON_ALL), i,
                                  is_variable);
        if (is_variable)
            variables[count++] = i;
    }
    tn_value y = tn_lower_part(inner, op, names, parameters, target);
    if (!tn_is_float(y->dtype))
        tn_fail(b, TENON_INVALID_MODEL, "y, \"%.200s\", is %s, but must be of a float type", target,
                tn_describe(b, y));
    tn_close_region(inner, &y, 1);

    tn_derivative derivative = {.seeded_count = 1,
                                .variable_count = count,
                                .variables = variables,
                                .seed = ones_like,
                                .refuses_flat_paths = true};
    tn_value *gradients = TN_NEW(b->arena, tn_value, count);
    tn_differentiate(b, inner->graph, op->inputs, &derivative, NULL, gradients);
    for (int i = 0; i < count; i++) {
        tn_value x = op->inputs[variables[i]];
        tn_shape shape = tn_shape_of(x);
        tn_set_output(op, variables[i], gradients[i] ? gradients[i] : tn_zeros(b, x->dtype, &shape));
    }
}

const tn_onnx_op tn_gradient_ops[] = {
    {"Gradient", 1, {1, TN_ANY_COUNT}, lower_gradient, .domain = TN_TRAINING_DOMAIN},
    {0},
};
