/* Turning a graph into steps. Regions are walked backwards (see fusion.h), so every list of steps is built
 * last step first, and reversed when it is complete. */
#include "passes/fusion.h"
#include "passes/passes.h"

static void schedule_nodes(tn_fusion *f, const tn_region *region, tn_steps *steps);

static tn_step *add_step(tn_fusion *f, tn_steps *steps, tn_step_kind kind, tn_value node)
{
    tn_step *step = TN_NEW(f->arena, tn_step, 1);
    *step = (tn_step){.kind = kind, .node = node, .result = -1};
    TN_PUSH(f->arena, steps, step);
    return step;
}

/* Turns round the steps from `first` on. */
static void reverse_steps(tn_steps *steps, int first)
{
    for (int last = steps->count - 1; first < last; first++, last--) {
        tn_step *step = steps->items[first];
        steps->items[first] = steps->items[last];
        steps->items[last] = step;
    }
}

/* The node's inputs from `first` on. */
static void add_dense_operands(tn_fusion *f, tn_step *step, int first)
{
    step->operand_count = step->node->input_count - first;
    step->operands = TN_NEW(f->arena, tn_operand, step->operand_count);
    for (int i = 0; i < step->operand_count; i++)
        step->operands[i] = tn_dense_operand(f, step->node->inputs[first + i]);
}

static tn_destination all_of(tn_fusion *f, int buffer, tn_value value)
{
    return (tn_destination){buffer, tn_dense_layout(f->sizes, value->rank, value->dims)};
}

/* A kernel that moves `count` adjacent elements: from the start of a buffer, or, if `from` is -1, the size
 * `element`. */
static tn_kernel *plain_move(tn_fusion *f, tn_dtype dtype, tn_size count, int from, tn_size element, int to,
                             tn_size offset)
{
    tn_sizes *s = f->sizes;
    tn_kernel *kernel = TN_NEW(f->arena, tn_kernel, 1);
    tn_access accesses[] = {{to, {offset, {s->one}}}, {from, {s->zero, {s->one}}}};
    tn_instruction moves[] = {{TN_DO_LOAD, dtype, .access = 1},
                              {TN_DO_FUNCTION, dtype, TN_CAST, 1, {0}},
                              {TN_DO_STORE, dtype, .operand_count = 1, .operands = {1}, .access = 0}};
    if (from < 0)
        moves[0] = (tn_instruction){TN_DO_POSITION, TN_I64,
                                    .position = TN_COPY(f->arena, &((tn_position){element, {s->zero}}), 1)};
    kernel->instruction_count = TN_COUNT_OF(moves);
    kernel->instructions = TN_COPY(f->arena, moves, kernel->instruction_count);
    kernel->access_count = from < 0 ? 1 : 2;
    kernel->accesses = TN_COPY(f->arena, accesses, kernel->access_count);
    tn_finish_kernel(s, &(tn_loops){1, {count}}, kernel);
    return kernel;
}

/* ---- Writing values ---- */

static void write_value(tn_fusion *f, tn_steps *steps, tn_value value, bool recompute,
                        const tn_destination *destination)
{
    if (tn_static_count(f->sizes, value) != 0)
        add_step(f, steps, TN_STEP_KERNEL, value)->kernel = tn_emit_kernel(f, value, recompute, destination);
}

/* Each piece is computed straight into its place. So are the pieces of a concat that only this one reads,
 * which is what padding on several axes is. */
static void write_concat(tn_fusion *f, tn_steps *steps, tn_value concat, int first, tn_destination place,
                         int depth)
{
    int axis = concat->attributes.axis;
    for (int i = first; i < concat->input_count; i++) {
        tn_value piece = concat->inputs[i];
        place.layout.shape = tn_shape_of(piece);
        if (piece->primitive == TN_CONCAT && f->uses[piece->id] == 1 && piece->region == concat->region &&
            depth < TN_MAX_RANK)
            write_concat(f, steps, piece, 0, place, depth + 1);
        else
            write_value(f, steps, piece, false, &place);
        place.layout.offset =
            tn_size_add(f->sizes, place.layout.offset,
                        tn_size_multiply(f->sizes, piece->dims[axis], place.layout.strides[axis]));
    }
}

/* Whether nothing but one reader needs `value`, nor anything between it and its source. */
static bool has_one_reader(const tn_fusion *f, tn_value value, tn_value source)
{
    while (value != source && f->uses[value->id] == 1)
        value = value->inputs[0];
    return f->uses[value->id] == 1;
}

/* Has `value` computed straight into `buffer` if it can be. If `alone`, nothing else may read it there. */
static bool compute_into(tn_fusion *f, const tn_region *region, tn_value value, int buffer, bool alone)
{
    tn_value source = tn_result_source(f->sizes, value);
    const tn_buffer *target = &f->plan->buffers.items[buffer];
    bool is_computed =
        source->primitive != TN_INPUT && !tn_is_weight(source) && source->primitive != TN_PARAMETER;
    bool may_move = source->primitive == TN_RESULT && tn_rebinds(source->inputs[0]);
    if (!is_computed || may_move || source->region != region || f->nodes[source->id].buffer >= 0 ||
        (target->sized_by_data && target->value != source) || (alone && !has_one_reader(f, value, source)))
        return false;
    f->nodes[source->id].buffer = buffer;
    return true;
}

static void copy_into(tn_fusion *f, tn_steps *steps, tn_value value, int buffer)
{
    tn_value source = tn_result_source(f->sizes, value);
    tn_destination destination = all_of(f, buffer, source);
    write_value(f, steps, source, false, &destination);
}

/* Has a region's result end up in `buffer`. */
static void deliver(tn_fusion *f, tn_steps *steps, const tn_region *region, tn_value result, int buffer)
{
    if (!compute_into(f, region, result, buffer, false))
        copy_into(f, steps, result, buffer);
}

/* The base goes into the result's buffer first, and the step updates it there. */
static void schedule_scatter(tn_fusion *f, tn_steps *steps, tn_value node, int buffer)
{
    tn_step *step = add_step(f, steps, TN_STEP_HEAVY, node);
    step->result = buffer;
    add_dense_operands(f, step, 1);
    tn_value base = node->inputs[0];
    if (!f->nodes[tn_result_source(f->sizes, base)->id].stored ||
        !compute_into(f, node->region, base, buffer, true))
        copy_into(f, steps, base, buffer);
}

/* ---- Control ---- */

/* The buffer from which something reads a result of an if or a loop, or -1. */
static int buffer_of_result(const tn_fusion *f, tn_value control, int index)
{
    const tn_value *results = f->nodes[control->id].results;
    return results && results[index] ? f->nodes[results[index]->id].buffer : -1;
}

static void schedule_if(tn_fusion *f, tn_steps *steps, tn_value node)
{
    tn_step *step = add_step(f, steps, TN_STEP_IF, node);
    for (int side = 0; side < 2; side++) {
        const tn_region *branch = node->attributes.regions[side];
        for (int i = 0; i < branch->results.count; i++) {
            if (buffer_of_result(f, node, i) >= 0)
                deliver(f, &step->blocks[side], branch, branch->results.items[i],
                        buffer_of_result(f, node, i));
        }
        schedule_nodes(f, branch, &step->blocks[side]);
    }
    add_dense_operands(f, step, 0);
}

/* The value that a loop carries, as a trip finds it. */
static tn_value parameter_of(tn_value loop, int index)
{
    const tn_values *results = &loop->attributes.regions[0]->results;
    return results->items[results->count - loop->input_count + index];
}

static void resize(tn_fusion *f, tn_steps *steps, int buffer, tn_value like, tn_size kept_count)
{
    if (!f->plan->buffers.items[buffer].is_resized)
        return;
    tn_step *step = add_step(f, steps, TN_STEP_RESIZE, like);
    step->result = buffer;
    step->kept_count = kept_count;
}

/* Whether a carried value only gains elements at its end, so that the old ones can stay where they are. */
static bool is_extended(tn_value loop, int index)
{
    tn_value next = loop->attributes.regions[0]->results.items[index];
    return tn_rebinds(loop) && next->primitive == TN_CONCAT && next->attributes.axis == 0 &&
           next->inputs[0] == parameter_of(loop, index) && tn_depends_on_data(next->inputs[0]);
}

static void extend(tn_fusion *f, tn_steps *steps, tn_value concat, int buffer)
{
    tn_destination end = all_of(f, buffer, concat);
    end.layout.offset = tn_element_size_count(f->sizes, concat->inputs[0]);
    write_concat(f, steps, concat, 1, end, 0);
    resize(f, steps, buffer, concat, end.layout.offset);
}

/* A carried value lives in one buffer, which ends up holding the loop's result. Its next value goes to
 * another, and is moved over once the whole body has run, since any step may still read the old one. */
static void schedule_loop(tn_fusion *f, tn_steps *steps, tn_value node)
{
    tn_sizes *s = f->sizes;
    const tn_region *body = node->attributes.regions[0];
    tn_steps *inside = &add_step(f, steps, TN_STEP_LOOP, node)->blocks[0];
    int *carried = TN_NEW(f->arena, int, node->input_count), *next = TN_NEW(f->arena, int, node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        tn_value value = body->results.items[i];
        carried[i] = buffer_of_result(f, node, i);
        if (carried[i] < 0)
            carried[i] = tn_add_buffer(f, TN_BUFFER_TEMPORARY, -1, parameter_of(node, i));
        tn_buffer *buffer = &f->plan->buffers.items[carried[i]];
        buffer->is_resized = tn_rebinds(node) && buffer->sized_by_data;
        if (is_extended(node, i))
            continue;
        next[i] = tn_add_buffer(f, TN_BUFFER_TEMPORARY, -1, value);
        if (!tn_rebinds(node) || tn_static_count(s, value) != 0)
            add_step(f, inside, TN_STEP_KERNEL, node)->kernel = plain_move(
                f, value->dtype, tn_element_size_count(s, value), next[i], NULL, carried[i], s->zero);
        resize(f, inside, carried[i], value, s->zero);
    }
    for (int n = 0; n < body->nodes.count; n++) {
        tn_value parameter = body->nodes.items[n];
        if (parameter->primitive == TN_PARAMETER)
            f->nodes[parameter->id].buffer = carried[parameter->attributes.index];
    }
    for (int i = 0; i < body->results.count; i++) {
        tn_value result = body->results.items[i];
        if (i < node->input_count && is_extended(node, i)) {
            extend(f, inside, result, carried[i]);
        } else if (i < node->input_count) {
            deliver(f, inside, body, result, next[i]);
        } else if (buffer_of_result(f, node, i) >= 0) {
            tn_destination slice = all_of(f, buffer_of_result(f, node, i), result);
            slice.layout.offset = tn_size_multiply(s, node->sizes[1], tn_element_size_count(s, result));
            write_value(f, inside, result, false, &slice);
        }
    }
    schedule_nodes(f, body, inside);
    for (int i = 0; i < node->input_count; i++) {
        tn_destination destination = all_of(f, carried[i], node->inputs[i]);
        write_value(f, steps, node->inputs[i], false, &destination);
        resize(f, steps, carried[i], node->inputs[i], s->zero);
    }
}

static void note_result(tn_fusion *f, tn_value result)
{
    tn_value control = result->inputs[0];
    tn_node_plan *own = &f->nodes[control->id];
    if (!own->results)
        own->results = TN_NEW(f->arena, tn_value, control->attributes.regions[0]->results.count);
    own->results[result->attributes.index] = result;
}

/* ---- The walk ---- */

static void schedule_stored_node(tn_fusion *f, tn_steps *steps, tn_value node, int buffer)
{
    tn_destination destination = all_of(f, buffer, node);
    if (node->primitive == TN_CONCAT) {
        /* Pieces run in their order, so the first can merge with an earlier kernel. */
        int first = steps->count;
        write_concat(f, steps, node, 0, destination, 0);
        reverse_steps(steps, first);
    } else if (node->primitive == TN_APPEND) {
        destination.layout.offset =
            tn_size_multiply(f->sizes, node->sizes[0], destination.layout.strides[node->attributes.axis]);
        write_concat(f, steps, node, 1, destination, 0);
    } else if (node->primitive == TN_SCATTER) {
        schedule_scatter(f, steps, node, buffer);
    } else if (node->primitive == TN_HOST || tn_is_routine(node)) {
        tn_step *step = add_step(f, steps, tn_is_routine(node) ? TN_STEP_HEAVY : TN_STEP_HOST, node);
        step->result = buffer;
        add_dense_operands(f, step, 0);
    } else if (tn_is_heavy(node)) {
        tn_step *step = add_step(f, steps, TN_STEP_HEAVY, node);
        step->result = buffer;
        tn_heavy_operands(f, step);
        if (node->input_count > step->operand_count)
            tn_emit_bias(f, step);
    } else if (node->primitive == TN_SIZES && node->size_count > TN_LONGEST_INLINE_SIZES) {
        for (int k = 0; k < node->size_count; k++)
            add_step(f, steps, TN_STEP_KERNEL, node)->kernel =
                plain_move(f, node->dtype, f->sizes->one, -1, tn_size_resolve(f->sizes, node->sizes[k]),
                           buffer, tn_size_constant(f->sizes, k));
    } else {
        write_value(f, steps, node, true, &destination);
    }
}

static void schedule_nodes(tn_fusion *f, const tn_region *region, tn_steps *steps)
{
    for (int n = region->nodes.count - 1; n >= 0; n--) {
        tn_value node = region->nodes.items[n];
        for (int i = 0; i < f->nodes[node->id].copies.count; i++)
            copy_into(f, steps, node, f->nodes[node->id].copies.items[i]);
        if (!f->uses[node->id] || node->primitive == TN_INPUT || tn_is_weight(node) ||
            node->primitive == TN_PARAMETER)
            continue;
        if (node->primitive == TN_RESULT)
            note_result(f, node);
        else if (tn_region_count(node))
            (node->primitive == TN_IF ? schedule_if : schedule_loop)(f, steps, node);
        else if (tn_is_effect(node))
            add_dense_operands(f, add_step(f, steps, TN_STEP_EFFECT, node), 0);
        else if (f->nodes[node->id].buffer >= 0)
            schedule_stored_node(f, steps, node, f->nodes[node->id].buffer);
    }
    reverse_steps(steps, 0);
}

static void number_steps(tn_plan *plan, const tn_steps *steps)
{
    for (int i = 0; i < steps->count; i++) {
        tn_step *step = steps->items[i];
        step->id = plan->all_steps.count;
        TN_PUSH(plan->arena, &plan->all_steps, step);
        number_steps(plan, &step->blocks[0]);
        number_steps(plan, &step->blocks[1]);
    }
}

tn_plan *tn_schedule(const tn_graph *graph, const tn_target *target, bool fuse)
{
    tn_plan *plan = TN_NEW(graph->arena, tn_plan, 1);
    *plan =
        (tn_plan){.arena = graph->arena, .sizes = graph->sizes, .output_count = graph->body.results.count};
    tn_fusion f = {graph->arena, graph->sizes, graph, target, tn_count_uses(graph), .plan = plan};
    f.nodes = TN_NEW(f.arena, tn_node_plan, graph->nodes.count);
    tn_find_exact_nodes(&f);
    tn_choose_stored_nodes(&f, fuse);

    plan->outputs = TN_NEW(f.arena, int, plan->output_count);
    for (int i = 0; i < plan->output_count; i++) {
        tn_value result = graph->body.results.items[i];
        if (result->primitive == TN_APPEND) {
            plan->outputs[i] = tn_buffer_of(&f, result);
            continue;
        }
        plan->outputs[i] = tn_add_buffer(&f, TN_BUFFER_OUTPUT, i, result);
        bool is_gradient = i >= plan->output_count - graph->gradient_count;
        plan->buffers.items[plan->outputs[i]].is_gradient = is_gradient;
        if (!compute_into(&f, &graph->body, result, plan->outputs[i], is_gradient))
            TN_PUSH(f.arena, &f.nodes[result->id].copies, plan->outputs[i]);
    }
    schedule_nodes(&f, &graph->body, &plan->body);
    if (fuse) {
        tn_attach_epilogues(&f);
        if (target->starts)
            tn_attach_prologues(&f);
        tn_merge_kernels(&f);
        tn_carry_in_place(&plan->body);
    }
    number_steps(plan, &plan->body);
    return plan;
}
