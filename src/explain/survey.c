/* Lowering every node under a watch, which notes what becomes of it and goes on past a failure. */
#include "base/tensor.h"
#include "explain/explain.h"

/* ---- Listing the nodes, with those that the table of operators refuses ---- */

typedef struct check {
    tn_arena *arena;
    tn_map *checked;
    const tn_onnx_node *node;
} check;

static void run_check(void *argument)
{
    const check *job = argument;
    tn_check_node(job->arena, job->checked, job->node);
}

static void list_graph(tn_explanation *e, tn_map *checked, const tn_onnx_graph *graph, int parent)
{
    for (const tn_onnx_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        tn_node_entry *entry = TN_COPY(e->arena, &((tn_node_entry){node, graph, e->nodes.count, parent}), 1);
        TN_PUSH(e->arena, &e->nodes, entry);
        tn_map_put(e->arena, &e->entries, (const void *)&node, sizeof(void *), entry);
        tenon_error error;
        tenon_status status = tn_try(e->arena, run_check, &(check){e->arena, checked, node}, &error);
        if (status == TENON_OUT_OF_MEMORY)
            tn_raise_error(e->arena, &error);
        entry->refusal = status == TENON_OK ? NULL : TN_COPY(e->arena, &error, 1);
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->attributes[i].graph)
                list_graph(e, checked, node->attributes[i].graph, entry->index);
        }
        entry->end = e->nodes.count;
    }
}

void tn_list_nodes(tn_explanation *e)
{
    list_graph(e, &(tn_map){0}, &e->program->model->graph, -1);
}

/* ---- Stand-ins for the outputs of a node that failed ---- */

static const tn_onnx_value *find_hint(tn_round *round, const tn_onnx_graph *graph, const char *name)
{
    tn_map *hints = tn_map_get(&round->hints, (const void *)&graph, sizeof(void *));
    if (!hints) {
        hints = TN_NEW(&round->arena, tn_map, 1);
        tn_read_hints(&round->arena, graph, hints);
        tn_map_put(&round->arena, &round->hints, (const void *)&graph, sizeof(void *), hints);
    }
    return tn_map_get_name(hints, name);
}

static void name_input_sizes(tn_explanation *e)
{
    const tn_onnx_graph *graph = &e->program->model->graph;
    for (int i = graph->input_count - 1; i >= 0; i--) {
        const tn_size *symbols = e->round.study.variant->inputs[i].symbols;
        for (int axis = 0; symbols && axis < graph->inputs[i].info.rank; axis++) {
            if (symbols[axis] && symbols[axis]->example > 1)
                tn_map_put_name(&e->round.arena, &e->round.named_sizes, graph->inputs[i].info.dim_names[axis],
                                symbols[axis]);
        }
    }
}

/* A size that is not declared is taken to come from data, so that it can clash with nothing. */
static tn_size hinted_size(tn_round *round, const tenon_value_info *info, int axis)
{
    tn_builder *b = round->builder;
    const char *name = info->dim_names[axis];
    if (info->shape[axis] >= 0)
        return tn_size_constant(b->sizes, info->shape[axis]);
    if (!*name)
        return tn_new_extent(b, "unknown");
    if (!tn_map_get_name(&round->named_sizes, name))
        tn_map_put_name(b->arena, &round->named_sizes, name,
                        tn_size_data_symbol(b->sizes, name, 0, TN_MAX_ELEMENTS));
    return tn_map_get_name(&round->named_sizes, name);
}

static tn_value stand_in(tn_explanation *e, const tn_onnx_graph *graph, const char *name)
{
    tn_round *round = &e->round;
    tn_builder *b = round->builder;
    const tn_onnx_value *hint = find_hint(round, graph, name);
    tn_value unknown = tn_bundle(b, TN_UNKNOWN, TENON_UNDEFINED, NULL, 0);
    if (!hint || tn_has_parts(hint) || hint->info.rank < 0 || !tenon_dtype_size(hint->info.dtype))
        return unknown;
    tn_shape shape = {hint->info.rank};
    int64_t examples[TN_MAX_RANK];
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.dims[axis] = hinted_size(round, &hint->info, axis);
        examples[axis] = shape.dims[axis]->example;
    }
    if (tn_element_count(shape.rank, examples) < 0)
        return unknown;
    /* This plan never runs, so the function is not needed. */
    tn_host_work work = {"stand_in", NULL, name};
    round->stand_in_count++;
    b->mismatch_status = TENON_INVALID_ARGUMENT;
    return tn_host(b, work, NULL, 0, hint->info.dtype, &shape);
}

/* ---- The watch ---- */

typedef struct attempt {
    tn_builder *b;
    tn_operation *op;
} attempt;

static void lower_attempt(void *argument)
{
    const attempt *job = argument;
    for (int i = 0; i < job->op->input_count; i++) {
        if (job->op->inputs[i] && tn_is_bundle(job->op->inputs[i], TN_UNKNOWN))
            tn_fail(
                job->b, TN_UNDECIDED,
                "the type or the rank of its input \"%.200s\" is not known; declare it in the model, or give "
                "example inputs",
                job->op->node->inputs[i]);
    }
    tn_lower_operation(job->b, job->op);
}

static bool ends_the_report(tenon_status status)
{
    return status == TENON_OUT_OF_MEMORY || status == TENON_CANCELLED;
}

/* A failure that other inputs might not meet is no refusal. */
static bool may_be_the_examples_fault(const tn_explanation *e, tenon_status status)
{
    const tn_round *round = &e->round;
    if (status == TENON_INTERNAL_ERROR)
        return false;
    return tn_has_fixed_made_up_size(e) ||
           ((round->guessed.count || e->has_guessed_rank) && status != TENON_UNSUPPORTED) ||
           (status == TENON_INVALID_ARGUMENT &&
            (round->sizes_misfit || round->stand_in_count || e->has_pinned_axis));
}

static tenon_status try_lowering(tn_explanation *e, tn_operation *op, tenon_error *error)
{
    tn_round *round = &e->round;
    tn_builder *b = round->builder, before = *b;
    round->sizes_misfit = false;
    tenon_status status = tn_try(b->arena, lower_attempt, &(attempt){b, op}, error);
    while (b->region != before.region)
        tn_close_region(b, NULL, 0);
    b->origin = before.origin;
    b->random_key = before.random_key;
    return status;
}

static void put_off(tn_arena *arena, tn_finding *finding, tenon_error error)
{
    error.status = TN_UNDECIDED;
    tn_error_append(&error,
                    "; a run fails only if it reaches this node, so feed inputs that skip it or fit it");
    finding->failure = TN_COPY(arena, &error, 1);
    finding->is_put_off = true;
}

static void watch(tn_builder *b, tn_operation *op, void *closure)
{
    tn_explanation *e = closure;
    tn_round *round = &e->round;
    if (!round->builder) {
        round->builder = b;
        round->first_guard = b->sizes->guards.count;
        name_input_sizes(e);
    }
    const tn_node_entry *entry = tn_entry_of(e, op->node);
    tenon_error error = {TENON_OK};
    if (entry->refusal)
        error = *entry->refusal;
    if (b !=
        round->builder) { /* Gradient lowers nodes again, into a graph of its own, and fails with them. */
        if (entry->refusal)
            tn_raise_error(b->arena, &error);
        tn_lower_operation(b, op);
        return;
    }
    tenon_status status = entry->refusal ? error.status : try_lowering(e, op, &error);
    /* A loop's body may be lowered again with other sizes, but a run's compiler stops at the first failure.
     */
    tn_finding *finding = &round->findings[entry->index];
    *finding = (tn_finding){true, false, finding->is_put_off ? NULL : finding->failure, op->outputs};
    if (status == TENON_OK)
        return;
    if (ends_the_report(status) || round->must_restart)
        tn_raise_error(b->arena, &error);
    /* A branch or a body that does not fit its sizes is an error only in a run that enters it. */
    if (status == TENON_INVALID_ARGUMENT && b->may_be_skipped) {
        if (!finding->failure)
            put_off(b->arena, finding, error);
        tn_raise_error(b->arena, &error);
    }
    if (!entry->refusal && status != TN_UNDECIDED && may_be_the_examples_fault(e, status)) {
        error.status = TN_UNDECIDED;
        tn_error_append(&error, "; that may be due to the inputs that were assumed, so give example inputs");
    }
    round->has_failed |= !entry->refusal;
    finding->failure = finding->failure ? finding->failure : TN_COPY(b->arena, &error, 1);
    for (int i = 0; i < op->input_count; i++) {
        tn_value x = op->inputs[i] ? tn_codes_of(op->inputs[i]) : NULL;
        if (x && x->primitive != TN_BUNDLE && !x->region->parent && !tn_is_weight(x))
            TN_PUSH(b->arena, &round->kept, x);
    }
    for (int i = 0; i < op->output_count; i++)
        op->outputs[i] = tn_wants_output(op, i) ? stand_in(e, entry->graph, op->node->outputs[i]) : NULL;
}

static bool finish_lowering(tn_builder *b, void *closure)
{
    const tn_round *round = &((tn_explanation *)closure)->round;
    for (int i = 0; i < round->kept.count; i++)
        TN_PUSH(b->arena, &b->graph->body.results, round->kept.items[i]);
    return !round->sizes_moved;
}

static void study(void *argument)
{
    tn_explanation *e = argument;
    tn_request request = tn_example_request(e);
    tn_study_variant(&e->round.arena, e->program, &request, &e->round.study);
}

void tn_survey(tn_explanation *e)
{
    tn_round *round = &e->round;
    round->study = (tn_study){watch, tn_meet_requirement, finish_lowering, e};
    round->findings = TN_NEW(&round->arena, tn_finding, e->nodes.count);
    if (ends_the_report(tn_try(&round->arena, study, e, &round->failure)))
        tn_raise_error(&round->arena, &round->failure);
    if (round->sizes_moved)
        tn_keep_moved_sizes(e);
}
