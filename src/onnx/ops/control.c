/* Operators whose attributes are graphs. Each graph is lowered once, into a region. */
#include "onnx/ops/ops.h"

static const tn_onnx_graph *subgraph(tn_builder *b, const tn_operation *op, const char *name, int input_count)
{
    const tn_onnx_graph *graph = tn_required_attribute(b, op, name, TN_ATTRIBUTE_GRAPH)->graph;
    if (graph->input_count != input_count || graph->output_count != op->output_count)
        tn_fail(b, TENON_INVALID_MODEL, "%s has %d inputs and %d outputs, but the node needs %d and %d", name,
                graph->input_count, graph->output_count, input_count, op->output_count);
    return graph;
}

static void set_outputs(const tn_operation *op, const tn_value *results)
{
    for (int i = 0; i < op->output_count; i++)
        tn_set_output(op, i, results[i]);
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
    branches choice = {op, subgraph(b, op, "then_branch", 0), subgraph(b, op, "else_branch", 0)};
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    tn_if(b, condition, build_branch, &choice, op->output_count, results);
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
    return (scan){op, subgraph(b, op, "body", count), count, count - (int)scanned,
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
    for (int i = 0; i < s->operand_count; i++)
        inputs[i] = i < s->state_count ? states[i] : tn_pick(b, s->operands[i], 0, trip);
    tn_lower_subgraph(b, s->op, s->body, inputs, results);
}

static void run_scan(tn_builder *b, scan s, tn_value *results)
{
    const tn_operation *op = s.op;
    int scanned_count = s.operand_count - s.state_count, stack_count = op->output_count - s.state_count;
    tn_value *operands = TN_COPY(b->arena, s.operands, s.operand_count), *scanned = operands + s.state_count;
    for (int i = 0; i < scanned_count; i++) {
        int axis =
            tn_checked_axis(b, option_of(b, op, "scan_input_axes", i, scanned_count), scanned[i]->rank);
        scanned[i] = directed(b, op, tn_move_axis(b, scanned[i], axis, 0),
                              op->opset < 9 ? "directions" : "scan_input_directions", i, scanned_count);
        tn_require_equal(b, scanned[i]->dims[0], scanned[0]->dims[0],
                         "the scanned inputs must have the same length");
    }
    s.operands = operands;
    tn_loop(b, scanned[0]->dims[0], operands, s.state_count, stack_count, build_scan_step, &s, results);

    tn_value *stacks = results + s.state_count;
    for (int i = 0; i < stack_count; i++) {
        int axis = tn_checked_axis(b, option_of(b, op, "scan_output_axes", i, stack_count), stacks[i]->rank);
        stacks[i] =
            tn_move_axis(b, directed(b, op, stacks[i], "scan_output_directions", i, stack_count), 0, axis);
    }
}

static void lower_scan(tn_builder *b, const tn_operation *op)
{
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    run_scan(b, read_scan(b, op, 0), results);
    set_outputs(op, results);
}

static void build_sample_scan(tn_builder *b, void *closure, tn_size sample, const tn_value *carried,
                              tn_value *results)
{
    (void)carried;
    scan s = *(const scan *)closure;
    tn_value *operands = TN_NEW(b->arena, tn_value, s.operand_count);
    for (int i = 0; i < s.operand_count; i++)
        operands[i] = tn_pick(b, s.operands[i], 0, sample);
    s.operands = operands;
    run_scan(b, s, results);
}

/* In opset 8 every operand has a batch axis first, and each sample is scanned alone. */
static void lower_batched_scan(tn_builder *b, const tn_operation *op)
{
    if (tn_optional_input(op, 0))
        tn_fail(b, TENON_UNSUPPORTED,
                "Tenon does not take sequence_lens here; export the model with opset 9 or later");
    scan s = read_scan(b, op, 1);
    for (int i = 0; i < s.operand_count; i++) {
        tn_value x = tn_checked_rank(b, s.operands[i], 1, TN_MAX_RANK, "an input");
        tn_require_equal(b, x->dims[0], s.operands[0]->dims[0], "the inputs must have the same batch size");
    }
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    tn_loop(b, s.operands[0]->dims[0], NULL, 0, op->output_count, build_sample_scan, &s, results);
    set_outputs(op, results);
}

const tn_onnx_op tn_control_ops[] = {
    {"If", 1, {1, 1}, lower_if},
    {"Scan", 8, {2, TN_ANY_COUNT}, lower_batched_scan},
    {"Scan", 9, {1, TN_ANY_COUNT}, lower_scan},
    {0},
};
