/* Walks a graph with the reference's primitives, following its control flow.
 *
 * Arrays are large, so they are not kept in the arena, but freed after their last use. Each belongs to an
 * entry of `values` from the moment that it exists, where the clean-up after a failure finds it. */
#include "base/cancel.h"
#include "base/integer.h"
#include "base/tensor.h"
#include "ir/reference.h"

typedef struct node_state {
    tn_array array;
    tn_array *results; /* of an if or a loop */
    int result_count;
    int last_reader; /* INT32_MAX if it must outlive its region's nodes */
} node_state;

typedef struct evaluation {
    tn_arena arena;
    const tn_graph *graph;
    tn_bindings *bindings;
    const void *const *inputs;
    const int *uses;
    node_state *values;
} evaluation;

static void run_region(evaluation *e, const tn_region *region, const tn_array *carried);

static void release(tn_array *array)
{
    tn_free(array->elements);
    array->elements = NULL;
}

/* Allocates `array`, whose type and shape are set. */
static void allocate(evaluation *e, tn_value node, tn_array *array)
{
    release(array);
    array->count = tn_element_count(array->rank, array->shape);
    tenon_error error;
    if (array->count < 0) {
        tn_size_error(&error, node->origin);
        tn_raise_error(&e->arena, &error);
    }
    array->elements = tn_allocate((size_t)array->count * sizeof(tn_scalar));
    if (!array->elements)
        tn_raise(&e->arena, TENON_OUT_OF_MEMORY, "out of memory");
}

static void assign(evaluation *e, tn_value node, tn_array *to, const tn_array *from)
{
    release(to);
    *to = *from;
    to->elements = NULL;
    allocate(e, node, to);
    memcpy(to->elements, from->elements, (size_t)from->count * sizeof(tn_scalar));
}

static const tn_array *value_of(const evaluation *e, tn_value node)
{
    return &e->values[node->id].array;
}

static void run_if(evaluation *e, tn_value node, tn_array *results)
{
    const tn_region *branch =
        node->attributes.regions[value_of(e, node->inputs[0])->elements[0].integer ? 0 : 1];
    run_region(e, branch, NULL);
    for (int i = 0; i < branch->results.count; i++)
        assign(e, node, &results[i], value_of(e, branch->results.items[i]));
}

static void run_loop(evaluation *e, tn_value node, tn_array *results)
{
    const tn_region *body = node->attributes.regions[0];
    int64_t trips = tn_size_value(e->bindings, node->sizes[0]);
    int stacks_end = tn_rebinds(node) ? node->input_count : body->results.count;
    for (int i = 0; i < node->input_count; i++)
        assign(e, node, &results[i], value_of(e, node->inputs[i]));
    for (int i = node->input_count; i < stacks_end; i++) {
        tn_value slice = body->results.items[i];
        release(&results[i]);
        results[i] = (tn_array){.dtype = slice->dtype, .rank = slice->rank + 1, .shape = {trips}};
        tn_size_values(e->bindings, slice->dims, slice->rank, results[i].shape + 1);
        allocate(e, node, &results[i]);
    }
    for (int64_t trip = 0; trip < tn_size_value(e->bindings, node->sizes[0]); trip++) {
        tenon_error error;
        if (tn_check_cancelled(&error) != TENON_OK)
            tn_raise_error(&e->arena, &error);
        tn_bind(e->bindings, node->sizes[1], trip);
        run_region(e, body, results);
        for (int i = 0; i < stacks_end; i++) {
            const tn_array *value = value_of(e, body->results.items[i]);
            if (i < node->input_count)
                assign(e, node, &results[i], value);
            else
                memcpy(results[i].elements + trip * value->count, value->elements,
                       (size_t)value->count * sizeof(tn_scalar));
        }
        tn_rebind(e->bindings, node->sizes + 2, node->size_count / 2 - 1);
    }
}

static void run_control(evaluation *e, tn_value node)
{
    node_state *state = &e->values[node->id];
    if (!state->results) {
        state->results = TN_NEW(&e->arena, tn_array, node->attributes.regions[0]->results.count);
        state->result_count = node->attributes.regions[0]->results.count;
    }
    (node->primitive == TN_IF ? run_if : run_loop)(e, node, state->results);
}

static void run_effect(evaluation *e, tn_value node, const int64_t *sizes)
{
    tenon_error error;
    if (node->primitive == TN_BIND)
        tn_bind(e->bindings, node->sizes[0], sizes[1]);
    for (int i = 0; node->primitive == TN_READ_BACK && i < node->size_count; i++)
        tn_bind(e->bindings, node->sizes[i], value_of(e, node->inputs[0])->elements[i].integer);
    if (node->primitive == TN_REQUIRE && tn_check_requirement(node, sizes[0], sizes[1], &error) != TENON_OK)
        tn_raise_error(&e->arena, &error);
}

static void run_node(evaluation *e, tn_value node, const tn_array *carried)
{
    tn_array *result = &e->values[node->id].array;
    if (tn_region_count(node)) {
        run_control(e, node);
        return;
    }
    if (node->primitive == TN_PARAMETER || node->primitive == TN_RESULT) {
        const tn_array *from =
            node->primitive == TN_RESULT ? e->values[node->inputs[0]->id].results : carried;
        assign(e, node, result, from + node->attributes.index);
        return;
    }
    int64_t *sizes = TN_NEW(&e->arena, int64_t, node->size_count);
    tn_size_values(e->bindings, node->sizes, node->size_count, sizes);
    if (tn_is_effect(node)) {
        run_effect(e, node, sizes);
        return;
    }
    result->dtype = node->dtype;
    result->rank = node->rank;
    tn_size_values(e->bindings, node->dims, node->rank, result->shape);
    allocate(e, node, result);
    if (node->primitive == TN_INPUT) {
        tn_array_read(result, e->inputs[node->attributes.index]);
        return;
    }
    tn_array *inputs = TN_NEW(&e->arena, tn_array, node->input_count);
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = *value_of(e, node->inputs[i]);
    tn_evaluate_primitive(&e->arena, node, inputs, sizes, result);
}

static void run_region(evaluation *e, const tn_region *region, const tn_array *carried)
{
    for (int n = 0; n < region->nodes.count; n++) {
        tn_value node = region->nodes.items[n];
        if (!e->uses[node->id])
            continue;
        run_node(e, node, carried);
        for (int i = 0; i < node->input_count; i++) {
            node_state *input = &e->values[node->inputs[i]->id];
            if (input->last_reader == node->id)
                release(&input->array);
        }
    }
}

static void find_last_readers(evaluation *e, const tn_region *region)
{
    for (int n = 0; n < region->nodes.count; n++) {
        tn_value node = region->nodes.items[n];
        for (int i = 0; e->uses[node->id] && i < node->input_count; i++) {
            int *last = &e->values[node->inputs[i]->id].last_reader;
            *last = node->inputs[i]->region == region ? (int)tn_max(*last, node->id) : INT32_MAX;
        }
        for (int i = 0; i < tn_region_count(node); i++)
            find_last_readers(e, node->attributes.regions[i]);
    }
    for (int i = 0; i < region->results.count; i++)
        e->values[region->results.items[i]->id].last_reader = INT32_MAX;
}

static void run_graph(void *argument)
{
    evaluation *e = argument;
    tn_graph graph = *e->graph; /* other threads share it, and its arena */
    graph.arena = &e->arena;
    e->uses = tn_count_uses(&graph);
    e->values = TN_NEW(&e->arena, node_state, graph.nodes.count);
    find_last_readers(e, &e->graph->body);
    run_region(e, &e->graph->body, NULL);
}

tenon_status tn_evaluate_graph(const tn_graph *graph, tn_bindings *bindings, const void *const *inputs,
                               tn_result_receiver *deliver, void *closure, tenon_error *error)
{
    evaluation e = {.graph = graph, .bindings = bindings, .inputs = inputs};
    tenon_status status = tn_try(&e.arena, run_graph, &e, error);
    for (int i = 0; status == TENON_OK && i < graph->body.results.count; i++)
        status = deliver(closure, i, value_of(&e, graph->body.results.items[i]), error);
    for (int n = 0; e.values && n < graph->nodes.count; n++) {
        release(&e.values[n].array);
        for (int i = 0; i < e.values[n].result_count; i++)
            release(&e.values[n].results[i]);
    }
    tn_arena_free(&e.arena);
    return status;
}
