/* Control flow. A graph that is an attribute is lowered into a region, and is never unrolled. */
#include "onnx/ops/ops.h"

static void set_outputs(const tn_operation *op, const tn_value *results)
{
    for (int i = 0; i < op->output_count; i++)
        tn_set_output(op, i, results[i]);
}

/* The last `count` results of a loop whose body cannot be built, for a run that makes no trip. Only here do
 * declared types count. The open sizes come from the run, so that no later node fails in the body's place. */
static void leave_stacks_empty(tn_builder *b, const tenon_error *misfit, const tn_onnx_graph *body, int count,
                               tn_value *stacks)
{
    for (int i = 0; misfit && i < count; i++) {
        const tenon_value_info *slice = &body->outputs[body->output_count - count + i].info;
        if (slice->rank < 0 || slice->container || !tenon_dtype_size(slice->dtype))
            tn_raise_error(b->arena, misfit);
        tn_size none = tn_new_extent(b, "trips");
        tn_bind_size(b, none, b->sizes->zero);
        tn_shape shape = {1, {none}};
        for (int axis = 0; axis < slice->rank; axis++)
            tn_append_dim(b, &shape,
                          slice->shape[axis] < 0 ? none : tn_size_constant(b->sizes, slice->shape[axis]));
        stacks[i] = tn_coded(b, slice->dtype, tn_zeros(b, tn_code_dtype(slice->dtype), &shape));
    }
}

/* ---- If ---- */

typedef struct branches {
    const tn_operation *op;
    const tn_onnx_graph *then, *otherwise;
} branches;

static void build_branch(tn_builder *b, void *closure, bool then, tn_value *results)
{
    const branches *choice = closure;
    tn_lower_subgraph(b, choice->op, then ? choice->then : choice->otherwise, NULL, results);
}

static void lower_if(tn_builder *b, const tn_operation *op)
{
    tn_value condition = tn_checked_scalar(b, tn_typed_input(b, op, 0, TN_ON_BOOLS), "the condition");
    branches choice = {op, tn_attribute_graph(b, op, "then_branch", 0),
                       tn_attribute_graph(b, op, "else_branch", 0)};
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    tn_if(b, condition, build_branch, &choice, op->output_count, results);
    set_outputs(op, results);
}

/* ---- Loop. Its body takes the trip's number and the condition first, and gives the condition first. ---- */

typedef struct repetition {
    const tn_operation *op;
    const tn_onnx_graph *body;
    int carried_count;
} repetition;

static tn_value checked_condition(tn_builder *b, tn_value condition)
{
    if (tn_check_plain(b, condition, "the condition")->dtype != TN_BOOL)
        tn_fail(b, TENON_INVALID_MODEL, "the condition must be bool, not %s", tn_describe(b, condition));
    return tn_checked_scalar(b, condition, "the condition");
}

/* Some exporters declare a scalar as a vector of one, and index it. */
static tn_value as_declared(tn_builder *b, tn_value scalar, const tn_onnx_value *declared)
{
    return declared->info.rank == 1 ? tn_unsqueeze(b, scalar, TN_AXIS(0)) : scalar;
}

static void build_trip(tn_builder *b, void *closure, tn_size trip, const tn_value *carried, tn_value *results)
{
    const repetition *loop = closure;
    tn_value *inputs = TN_NEW(b->arena, tn_value, loop->body->input_count);
    tn_value *outputs = TN_NEW(b->arena, tn_value, loop->body->output_count);
    inputs[0] = as_declared(b, tn_size_scalar(b, trip), &loop->body->inputs[0]);
    inputs[1] = as_declared(b, tn_integer(b, TN_BOOL, 1), &loop->body->inputs[1]);
    for (int i = 0; i < loop->carried_count; i++)
        inputs[2 + i] = carried[i];
    tn_lower_subgraph(b, loop->op, loop->body, inputs, outputs);
    for (int i = 1; i < loop->body->output_count; i++)
        *results++ = outputs[i];
    *results = checked_condition(b, outputs[0]);
}

static void lower_loop(tn_builder *b, const tn_operation *op)
{
    repetition loop = {op, tn_required_attribute(b, op, "body", TN_ATTRIBUTE_GRAPH)->graph,
                       (int)tn_max(op->input_count - 2, 0)};
    int result_count = loop.body->output_count - 1;
    if (loop.body->input_count != loop.carried_count + 2 ||
        result_count < tn_max(loop.carried_count, op->output_count))
        tn_fail(b, TENON_INVALID_MODEL, "body has %d inputs and %d outputs, but the node needs %d and %d",
                loop.body->input_count, loop.body->output_count, loop.carried_count + 2,
                (int)tn_max(loop.carried_count, op->output_count) + 1);
    tn_value *initial = TN_NEW(b->arena, tn_value, loop.carried_count);
    for (int i = 0; i < loop.carried_count; i++)
        initial[i] = tn_input(b, op, 2 + i);
    tn_size most_trips = tn_size_constant(b->sizes, TN_SIZE_LIMIT);
    if (tn_optional_input(op, 0))
        most_trips = tn_size_max(b->sizes, tn_size_input(b, op, 0, "the trip count"), b->sizes->zero);
    tn_value condition =
        tn_optional_input(op, 1) ? checked_condition(b, op->inputs[1]) : tn_integer(b, TN_BOOL, 1);
    tn_value *results = TN_NEW(b->arena, tn_value, result_count);
    int stack_count = result_count - loop.carried_count;
    const tenon_error *misfit = tn_while(b, most_trips, condition, initial, loop.carried_count, stack_count,
                                         build_trip, &loop, results);
    leave_stacks_empty(b, misfit, loop.body, stack_count, results + loop.carried_count);
    set_outputs(op, results);
}

/* ---- Scan ---- */

/* The operands are the states, then the tensors to scan; the results are the states, then the stacks. */
typedef struct scan {
    const tn_operation *op;
    const tn_onnx_graph *body;
    int operand_count, state_count;
    const tn_value *operands;
} scan;

static scan read_scan(tn_builder *b, const tn_operation *op, int first_operand)
{
    int count = op->input_count - first_operand;
    for (int i = first_operand; i < op->input_count; i++)
        tn_input(b, op, i);
    int64_t scanned = tn_checked_range(b, tn_required_int(b, op, "num_scan_inputs"),
                                       tn_max(count - op->output_count, 1), count, "num_scan_inputs");
    return (scan){op, tn_attribute_graph(b, op, "body", count), count, count - (int)scanned,
                  op->inputs + first_operand};
}

/* Item `index` of an attribute that has one for each of `count` tensors, all 0 by default. */
static int64_t option_of(tn_builder *b, const tn_operation *op, const char *name, int index, int count)
{
    tn_integer_operand listed = tn_attribute_integers(b, op, name);
    if (!listed.given)
        return 0;
    tn_check_count(b, listed.count, count, name);
    return listed.items[index];
}

/* `x`, reversed along its first axis if its item of the attribute `name` says so. */
static tn_value directed(tn_builder *b, const tn_operation *op, tn_value x, const char *name, int index,
                         int count)
{
    return tn_checked_range(b, option_of(b, op, name, index, count), 0, 1, name) ? tn_reverse(b, x, 0) : x;
}

static void build_scan_step(tn_builder *b, void *closure, tn_size trip, const tn_value *states,
                            tn_value *results)
{
    const scan *s = closure;
    tn_value *inputs = TN_NEW(b->arena, tn_value, s->operand_count);
    for (int i = 0; i < s->operand_count; i++) {
        tn_value x = s->operands[i];
        inputs[i] =
            i < s->state_count ? states[i] : tn_coded(b, x->dtype, tn_pick(b, tn_codes_of(x), 0, trip));
    }
    tn_lower_subgraph(b, s->op, s->body, inputs, results);
    for (int i = 0; i < s->state_count; i++) {
        tn_value next = tn_check_is_tensor(b, results[i], "a state");
        tn_shape shape = tn_shape_of(states[i]);
        results[i] = tn_coded(b, next->dtype,
                              tn_require_shape(b, tn_codes_of(next), &shape, "a state must keep its shape"));
    }
    results[s->op->output_count] = tn_integer(b, TN_BOOL, 1);
}

static void run_scan(tn_builder *b, scan s, tn_value *results)
{
    const tn_operation *op = s.op;
    int scanned_count = s.operand_count - s.state_count, stack_count = op->output_count - s.state_count;
    tn_value *operands = TN_COPY(b->arena, s.operands, s.operand_count), *scanned = operands + s.state_count;
    for (int i = 0; i < scanned_count; i++) {
        int axis =
            tn_checked_axis(b, option_of(b, op, "scan_input_axes", i, scanned_count), scanned[i]->rank);
        tn_value codes = directed(b, op, tn_move_axis(b, tn_codes_of(scanned[i]), axis, 0),
                                  op->opset < 9 ? "directions" : "scan_input_directions", i, scanned_count);
        scanned[i] = tn_coded(b, scanned[i]->dtype, codes);
        tn_require_equal(b, scanned[i]->dims[0], scanned[0]->dims[0],
                         "the scanned inputs must have the same length");
    }
    s.operands = operands;
    const tenon_error *misfit = tn_while(b, scanned[0]->dims[0], tn_integer(b, TN_BOOL, 1), operands,
                                         s.state_count, stack_count, build_scan_step, &s, results);

    tn_value *stacks = results + s.state_count;
    leave_stacks_empty(b, misfit, s.body, stack_count, stacks);
    for (int i = 0; i < stack_count; i++) {
        int axis = tn_checked_axis(b, option_of(b, op, "scan_output_axes", i, stack_count), stacks[i]->rank);
        tn_value codes = directed(b, op, tn_codes_of(stacks[i]), "scan_output_directions", i, stack_count);
        stacks[i] = tn_coded(b, stacks[i]->dtype, tn_move_axis(b, codes, 0, axis));
    }
}

static void lower_scan(tn_builder *b, const tn_operation *op)
{
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    run_scan(b, read_scan(b, op, 0), results);
    set_outputs(op, results);
}

/* A stack of a sample that is shorter than the others, with zeros after it. */
static tn_value pad_to_length(tn_builder *b, tn_value stack, tn_size length)
{
    tn_shape rest = tn_shape_of(stack);
    rest.dims[0] = tn_size_max(b->sizes, tn_size_subtract(b->sizes, length, stack->dims[0]), b->sizes->zero);
    tn_value whole = tn_concat(b, (tn_value[]){stack, tn_zeros(b, stack->dtype, &rest)}, 2, 0);
    return tn_require_dim(b, whole, 0, length, "a padded output must have the full length");
}

static void build_sample_scan(tn_builder *b, void *closure, tn_size sample, const tn_value *carried,
                              tn_value *results)
{
    (void)carried;
    scan s = *(const scan *)closure;
    tn_value lengths = tn_optional_input(s.op, 0), *operands = TN_NEW(b->arena, tn_value, s.operand_count);
    tn_size longest = s.operands[s.state_count]->dims[1], length = NULL;
    if (lengths)
        length = tn_checked_length(b, tn_as_size(b, tn_pick(b, lengths, 0, sample), "sequence_lens"),
                                   "sequence_lens must not be negative");
    for (int i = 0; i < s.operand_count; i++) {
        operands[i] = tn_pick(b, s.operands[i], 0, sample);
        if (!length || i < s.state_count)
            continue;
        tn_require_at_most(b, length, operands[i]->dims[0],
                           "sequence_lens must not exceed the inputs' length");
        operands[i] = tn_slice(b, operands[i], 0, b->sizes->zero, 1, length);
    }
    s.operands = operands;
    run_scan(b, s, results);
    for (int i = 0; i < s.op->output_count; i++) {
        tn_check_plain(b, results[i], "an output of the body");
        results[i] = length && i >= s.state_count ? pad_to_length(b, results[i], longest) : results[i];
    }
}

/* In opset 8 every operand has a batch axis first, and each sample is scanned alone. */
static void lower_batched_scan(tn_builder *b, const tn_operation *op)
{
    scan s = read_scan(b, op, 1);
    for (int i = 0; i < s.operand_count; i++) {
        tn_value x = tn_checked_rank(b, s.operands[i], i < s.state_count ? 1 : 2, TN_MAX_RANK, "an input");
        tn_require_equal(b, x->dims[0], s.operands[0]->dims[0], "the inputs must have the same batch size");
    }
    if (tn_optional_input(op, 0))
        tn_checked_shape(b, op->inputs[0], (tn_shape){1, {s.operands[0]->dims[0]}},
                         "sequence_lens must have a length for each sample");
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    tn_loop(b, s.operands[0]->dims[0], NULL, 0, op->output_count, build_sample_scan, &s, results);
    set_outputs(op, results);
}

/* ---- Optionals ---- */

static void lower_optional(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_optional_input(op, 0);
    tn_set_output(op, 0, x ? x : tn_bundle(b, TN_MAYBE, TENON_UNDEFINED, NULL, 0));
}

static void lower_has_element(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_optional_input(op, 0);
    tn_set_output(op, 0, x ? tn_is_present(b, x) : tn_integer(b, TN_BOOL, 0));
}

static void lower_get_element(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_present_value(b, tn_input(b, op, 0)));
}

const tn_onnx_op tn_control_ops[] = {
    {"If", 1, {1, 1}, lower_if},
    {"Loop", 1, {0, TN_ANY_COUNT}, lower_loop, .takes = TN_TAKES_ANYTHING},
    {"Optional", 15, {0, 1}, lower_optional, .takes = TN_TAKES_ANYTHING},
    {"OptionalGetElement", 15, {1, 1}, lower_get_element, .takes = TN_TAKES_ANYTHING},
    {"OptionalHasElement", 15, {0, 1}, lower_has_element, .takes = TN_TAKES_ANYTHING},
    {"Scan", 8, {2, TN_ANY_COUNT}, lower_batched_scan},
    {"Scan", 9, {1, TN_ANY_COUNT}, lower_scan, .takes = TN_TAKES_CODED},
    {0},
};
