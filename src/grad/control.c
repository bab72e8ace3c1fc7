/* The gradients of if and loop. Nothing inside a region is kept: the backward region computes it again, a
 * loop's from the values that each trip was given. The values that a region reads from outside are its
 * *captures*. */
#include "grad/tape.h"

typedef struct reversal {
    tn_tape *t;
    tn_value control;
    tn_value *results, *gradients; /* by index: the old results and their gradients, or NULL */
    tn_values captures;            /* those that are active */
    tn_adjoint *outer_adjoints;    /* theirs, while the backward region has its own */

    /* A loop's. */
    tn_value *parameters, *histories; /* by index */
    tn_values slices;                 /* see is_slice_by_trip() */
    bool gives_results;               /* in the place of a forward loop that was put off */
} reversal;

static bool is_inside(tn_value x, tn_value control)
{
    for (const tn_region *region = x->region; region; region = region->parent) {
        if (region == control->attributes.regions[0] || region == control->attributes.regions[1])
            return true;
    }
    return false;
}

/* ---- Captures ---- */

static bool is_settled(tn_sizes *sizes, tn_size size, tn_size trip)
{
    return tn_size_resolve(sizes, size)->newest_symbol < trip->id;
}

/* Whether `x` is a view of a capture that moves evenly with the trip, as a step of a sequence does. The
 * gradients of all trips are then stacked, and are the gradient of one view, `*out_all`, whose first axis is
 * the trip. Adding each to the whole capture's would take time that grows with the square of the length. */
static bool is_slice_by_trip(const reversal *r, tn_value x, tn_view *out_all)
{
    tn_sizes *s = r->t->b->sizes;
    tn_value loop = r->control;
    if (loop->primitive != TN_LOOP || x->primitive != TN_VIEW || x->region != loop->attributes.regions[0] ||
        x->rank == TN_MAX_RANK || is_inside(x->inputs[0], loop))
        return false;
    tn_size trip = loop->sizes[1];
    tn_view one = tn_view_of(x), all = {{x->rank + 1, {loop->sizes[0]}}};
    bool settled = true;
    for (int axis = 0; axis < x->rank; axis++) {
        all.shape.dims[axis + 1] = x->dims[axis];
        all.source_axes[axis + 1] = one.source_axes[axis];
        all.steps[axis + 1] = one.steps[axis];
        settled &= is_settled(s, x->dims[axis], trip) && is_settled(s, one.steps[axis], trip);
    }
    int moving_count = 0;
    for (int from = 0; from < x->inputs[0]->rank; from++) {
        tn_size step = tn_size_long_divide(s, one.starts[from], trip, &all.starts[from]);
        settled &= is_settled(s, step, trip) && is_settled(s, all.starts[from], trip);
        if (step == s->zero)
            continue;
        moving_count++;
        all.source_axes[0] = from;
        all.steps[0] = step;
    }
    *out_all = all;
    return settled && moving_count == 1;
}

static void capture(reversal *r, tn_value x, bool needs_adjoint)
{
    if (is_inside(x, r->control))
        return;
    tn_saved(r->t, x);
    for (int i = 0; i < r->captures.count; i++)
        needs_adjoint &= r->captures.items[i] != x;
    if (needs_adjoint && r->t->active[x->id])
        TN_PUSH(r->t->b->arena, &r->captures, x);
}

static void find_captures(reversal *r, const tn_region *region)
{
    tn_tape *t = r->t;
    for (int n = 0; n < region->nodes.count; n++) {
        tn_value node = region->nodes.items[n];
        tn_view all;
        if (!t->forward.uses[node->id])
            continue;
        bool is_slice = t->active[node->id] && is_slice_by_trip(r, node, &all);
        if (is_slice)
            TN_PUSH(t->b->arena, &r->slices, node);
        for (int i = 0; i < node->input_count; i++)
            capture(r, node->inputs[i], !is_slice);
        for (int i = 0; i < tn_region_count(node); i++)
            find_captures(r, node->attributes.regions[i]);
    }
    for (int i = 0; i < region->results.count; i++)
        capture(r, region->results.items[i], true);
}

/* Gives each capture an empty adjoint of its own. Sums over many trips are not made in 16 bits. */
static void clear_captures(reversal *r)
{
    for (int i = 0; i < r->captures.count; i++)
        r->t->adjoints[r->captures.items[i]->id] =
            (tn_adjoint){tn_compute_dtype(r->captures.items[i]->dtype)};
}

static void restore_captures(reversal *r)
{
    for (int i = 0; i < r->captures.count; i++)
        r->t->adjoints[r->captures.items[i]->id] = r->outer_adjoints[i];
}

/* ---- If ---- */

static void reverse_branch(tn_builder *b, void *closure, bool then, tn_value *results)
{
    (void)b;
    reversal *r = closure;
    const tn_region *branch = r->control->attributes.regions[!then];
    tn_copy_nodes(&r->t->backward, branch);
    clear_captures(r);
    for (int i = 0; i < branch->results.count; i++) {
        if (r->gradients[i])
            tn_add_gradient(r->t, branch->results.items[i], r->gradients[i]);
    }
    tn_backpropagate(r->t, branch);
    for (int i = 0; i < r->captures.count; i++)
        results[i] = tn_gradient_or_zeros(r->t, r->captures.items[i]);
}

static void reverse_if(reversal *r)
{
    tn_tape *t = r->t;
    tn_value *gradients = TN_NEW(t->b->arena, tn_value, r->captures.count);
    tn_if(t->b, tn_saved(t, r->control->inputs[0]), reverse_branch, r, r->captures.count, gradients);
    restore_captures(r);
    for (int i = 0; i < r->captures.count; i++)
        tn_add_gradient(t, r->captures.items[i], gradients[i]);
}

/* ---- Loop ----
 *
 * The backward loop carries the gradients of the active parameters, and then the captures' sums. It stacks
 * the slices' gradients, and then perhaps the forward loop's results. */

static bool is_active_parameter(const reversal *r, int index)
{
    return r->t->active[r->parameters[index]->id];
}

/* A sum is carried in the order in which its capture lies. This turns it either way. */
static tn_value as_it_lies(tn_builder *b, tn_value x, tn_value capture)
{
    return tn_lies_transposed(capture) ? tn_swap_axes(b, x, x->rank - 2, x->rank - 1) : x;
}

/* Computes the body's values again, for the forward trip whose turn it is. */
static void repeat_trip(reversal *r, tn_size trip)
{
    tn_tape *t = r->t;
    tn_builder *b = t->b;
    tn_value loop = r->control;
    /* Trips that carry nothing are independent, and keep their order. */
    tn_size last = tn_size_plus(b->sizes, loop->sizes[0], -1);
    tn_bind_size(b, loop->sizes[1], loop->input_count ? tn_size_subtract(b->sizes, last, trip) : trip);
    const tn_values *nodes = &loop->attributes.regions[0]->nodes;
    for (int n = 0; n < nodes->count; n++) {
        tn_value node = nodes->items[n];
        if (node->primitive == TN_PARAMETER)
            t->backward.replacements[node->id] =
                tn_pick(b, r->histories[node->attributes.index], 0, loop->sizes[1]);
        else if (t->backward.uses[node->id])
            tn_copy_node(&t->backward, node);
    }
}

static void reverse_trip(tn_builder *b, void *closure, tn_size trip, const tn_value *carried,
                         tn_value *results)
{
    reversal *r = closure;
    tn_tape *t = r->t;
    tn_value loop = r->control;
    const tn_region *body = loop->attributes.regions[0];
    repeat_trip(r, trip);
    clear_captures(r);
    const tn_value *sums = carried;
    for (int i = 0; i < loop->input_count; i++)
        sums += is_active_parameter(r, i);
    for (int i = 0; i < r->captures.count; i++)
        tn_add_gradient(t, r->captures.items[i], as_it_lies(b, sums[i], r->captures.items[i]));
    for (int i = 0; i < r->slices.count; i++)
        t->adjoints[r->slices.items[i]->id].is_stacked = true;
    for (int i = 0; i < body->results.count; i++) {
        if (i < loop->input_count && is_active_parameter(r, i))
            tn_add_gradient(t, body->results.items[i], *carried++);
        else if (i >= loop->input_count && r->gradients[i])
            tn_add_gradient(t, body->results.items[i], tn_pick(b, r->gradients[i], 0, loop->sizes[1]));
    }
    tn_backpropagate(t, body);

    for (int i = 0; i < loop->input_count; i++) {
        if (is_active_parameter(r, i))
            *results++ = tn_gradient_or_zeros(t, r->parameters[i]);
    }
    for (int i = 0; i < r->captures.count; i++)
        *results++ = as_it_lies(b, tn_gradient_of(t, r->captures.items[i]), r->captures.items[i]);
    for (int i = 0; i < r->slices.count; i++)
        *results++ = tn_gradient_or_zeros(t, r->slices.items[i]);
    for (int i = 0; r->gives_results && i < body->results.count; i++)
        *results++ = t->backward.replacements[body->results.items[i]->id];
}

static void find_parameters(reversal *r)
{
    tn_builder *b = r->t->b;
    tn_value loop = r->control;
    r->parameters = TN_NEW(b->arena, tn_value, loop->input_count);
    r->histories = TN_NEW(b->arena, tn_value, loop->input_count);
    /* The body's last results are its parameters. */
    const tn_values *results = &loop->attributes.regions[0]->results;
    for (int i = 0; i < loop->input_count; i++) {
        r->parameters[i] = results->items[results->count - loop->input_count + i];
        r->histories[i] = tn_loop_history(b, tn_saved(r->t, loop), i);
    }
}

static tn_values first_carried_values(reversal *r)
{
    tn_builder *b = r->t->b;
    tn_values initial = {0};
    for (int i = 0; i < r->control->input_count; i++) {
        tn_shape shape = tn_shape_of(r->parameters[i]);
        if (is_active_parameter(r, i))
            TN_PUSH(b->arena, &initial,
                    r->gradients[i] ? r->gradients[i] : tn_zeros(b, r->parameters[i]->dtype, &shape));
    }
    for (int i = 0; i < r->captures.count; i++) {
        tn_value x = r->captures.items[i];
        tn_shape shape = tn_shape_of(x);
        TN_PUSH(b->arena, &initial, as_it_lies(b, tn_zeros(b, tn_compute_dtype(x->dtype), &shape), x));
    }
    return initial;
}

static void add_stacked_gradient(reversal *r, tn_value slice, tn_value stack)
{
    tn_builder *b = r->t->b;
    tn_view all;
    is_slice_by_trip(r, slice, &all);
    if (r->control->input_count)
        stack = tn_slice(b, stack, 0, tn_size_plus(b->sizes, stack->dims[0], -1), -1, stack->dims[0]);
    tn_view_rule(r->t, slice->inputs[0], &all, stack);
}

static void reverse_loop(reversal *r)
{
    tn_tape *t = r->t;
    tn_builder *b = t->b;
    tn_value loop = r->control;
    int result_count = loop->attributes.regions[0]->results.count;
    find_parameters(r);
    r->gives_results = loop->region == &t->graph->body && !t->forward.replacements[loop->id];
    tn_values initial = first_carried_values(r);
    int stacked_count = r->slices.count + (r->gives_results ? result_count : 0);
    tn_value *next = TN_NEW(b->arena, tn_value, initial.count + stacked_count);
    tn_loop(b, loop->sizes[0], initial.items, initial.count, stacked_count, reverse_trip, r, next);
    restore_captures(r);

    for (int i = 0; i < loop->input_count; i++) {
        if (is_active_parameter(r, i))
            tn_add_gradient(t, loop->inputs[i], *next++);
    }
    for (int i = 0; i < r->captures.count; i++)
        tn_add_gradient(t, r->captures.items[i], as_it_lies(b, *next++, r->captures.items[i]));
    for (int i = 0; i < r->slices.count; i++)
        add_stacked_gradient(r, r->slices.items[i], *next++);
    for (int i = 0; r->gives_results && i < result_count; i++) {
        if (r->results[i])
            t->forward.replacements[r->results[i]->id] = next[i];
    }
    if (r->gives_results)
        tn_catch_up(t);
}

/* ---- Either ---- */

/* Whether any result has a gradient. */
static bool find_results(reversal *r)
{
    tn_tape *t = r->t;
    int count = r->control->attributes.regions[0]->results.count;
    r->results = TN_NEW(t->b->arena, tn_value, count);
    r->gradients = TN_NEW(t->b->arena, tn_value, count);
    const tn_values *nodes = &r->control->region->nodes;
    bool found = false;
    for (int n = nodes->count - 1; nodes->items[n] != r->control; n--) {
        tn_value node = nodes->items[n];
        if (node->primitive != TN_RESULT || node->inputs[0] != r->control)
            continue;
        r->results[node->attributes.index] = node;
        r->gradients[node->attributes.index] = tn_gradient_of(t, node);
        found |= r->gradients[node->attributes.index] != NULL;
    }
    return found;
}

void tn_control_rule(tn_tape *t, tn_value node)
{
    reversal r = {t, node};
    if (!find_results(&r))
        return;
    if (tn_rebinds(node))
        tn_fail(t->b, TENON_UNSUPPORTED,
                "a loop that ends on a condition, or whose values change their shapes, has no gradient; "
                "freeze the weights that lead to it, or export it with a trip count and fixed shapes");
    for (int i = 0; i < tn_region_count(node); i++)
        find_captures(&r, node->attributes.regions[i]);
    r.outer_adjoints = TN_NEW(t->b->arena, tn_adjoint, r.captures.count);
    for (int i = 0; i < r.captures.count; i++)
        r.outer_adjoints[i] = t->adjoints[r.captures.items[i]->id];
    (node->primitive == TN_IF ? reverse_if : reverse_loop)(&r);
}
