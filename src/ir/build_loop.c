/* Builders of loops.
 *
 * A *counted* loop knows its trips when it starts, and its values keep their shapes. Any other also carries
 * sizes (see tn_rebinds()): one for each axis that changes, and one that says whether to go on. What it
 * stacks is one more value that it carries, and extends on each trip. */
#include "ir/bundle.h"
#include "ir/random.h"

typedef struct loop {
    tn_builder *b;
    tn_size trip, outer_key;
    tn_region *region;
    tn_values initial, parameters, next, slices;
    TN_LIST(tn_size) sizes;        /* the node's own */
    TN_LIST(tn_size) first_values; /* of the symbols among those */
} loop;

/* What each trip adds to the random key: enough to change both its halves, and not the same in nested loops.
 */
static int64_t key_step(const tn_builder *b)
{
    uint32_t depth = 0;
    for (const tn_region *region = b->region; region->parent; region = region->parent)
        depth++;
    return ((int64_t)1 << 32) + tn_mix_bits(depth);
}

static void open_body(loop *l, tn_size trip_count)
{
    tn_builder *b = l->b;
    l->trip = tn_new_extent(b, "trip");
    TN_PUSH(b->arena, &l->sizes, trip_count);
    TN_PUSH(b->arena, &l->sizes, l->trip);
    l->region = tn_open_region(b);
    l->outer_key = b->random_key;
    if (l->outer_key)
        b->random_key = tn_size_add(b->sizes, l->outer_key, tn_size_times(b->sizes, l->trip, key_step(b)));
}

static tn_value add_parameter(loop *l, tn_dtype dtype, const tn_shape *shape)
{
    tn_node sketch = tn_sketch(TN_PARAMETER, dtype, shape->rank, shape->dims, NULL, 0);
    sketch.attributes.index = l->parameters.count;
    TN_PUSH(l->b->arena, &l->parameters, tn_add_node(l->b, &sketch));
    return l->parameters.items[sketch.attributes.index];
}

static void close_body(loop *l)
{
    tn_builder *b = l->b;
    const tn_values *lists[] = {&l->next, &l->slices, &l->parameters};
    for (int i = 0; i < TN_COUNT_OF(lists); i++) {
        for (int k = 0; k < lists[i]->count; k++)
            TN_PUSH(b->arena, &l->region->results, lists[i]->items[k]);
    }
    tn_close_region(b, NULL, 0);
    b->random_key = l->outer_key;
}

static bool changes_between_trips(const loop *l, tn_size size)
{
    return size->newest_symbol >= l->trip->id;
}

/* Adds the node, and gives the last carried values and then the stacks. */
static void add_loop(loop *l, tn_value *results)
{
    tn_builder *b = l->b;
    for (int i = 0; i < l->first_values.count; i++)
        tn_bind_size(b, l->sizes.items[2 + 2 * i], l->first_values.items[i]);
    tn_node sketch = tn_sketch(TN_LOOP, TENON_UNDEFINED, 0, NULL, l->initial.items, l->initial.count);
    sketch.sizes = l->sizes.items;
    sketch.size_count = l->sizes.count;
    sketch.attributes.regions[0] = l->region;
    tn_value control = tn_add_node(b, &sketch);
    for (int i = 0; i < l->initial.count + l->slices.count; i++) {
        bool is_stack = i >= l->initial.count;
        tn_value like = is_stack ? l->slices.items[i - l->initial.count] : l->parameters.items[i];
        tn_shape shape = {is_stack, {l->sizes.items[0]}};
        for (int axis = 0; axis < like->rank; axis++)
            tn_append_dim(b, &shape, like->dims[axis]);
        results[i] = tn_result_of(b, control, i, like->dtype, &shape);
    }
}

static bool has_steady_shape(const loop *l, tn_value x)
{
    bool steady = true;
    for (int axis = 0; axis < x->rank; axis++)
        steady &= !changes_between_trips(l, x->dims[axis]);
    return steady;
}

static _Noreturn void refuse_change(tn_builder *b, tenon_status status, tn_value before, tn_value after)
{
    tn_fail(b, status,
            "a value enters the loop as %s, and comes round as %s; export it with one type and one rank",
            tn_describe(b, before), tn_describe(b, after));
}

void tn_loop(tn_builder *b, tn_size trip_count, const tn_value *initial, int carried_count, int stacked_count,
             tn_body_builder *body, void *closure, tn_value *results)
{
    loop l = {b, .initial = {(tn_value *)initial, carried_count}};
    tn_value *next = TN_NEW(b->arena, tn_value, carried_count + stacked_count);
    open_body(&l, trip_count);
    for (int i = 0; i < carried_count; i++) {
        tn_shape shape = tn_shape_of(initial[i]);
        add_parameter(&l, initial[i]->dtype, &shape);
    }
    body(b, closure, l.trip, l.parameters.items, next);
    for (int i = 0; i < carried_count; i++) {
        if (next[i]->dtype != initial[i]->dtype)
            refuse_change(b, TENON_INVALID_MODEL, initial[i], next[i]);
        tn_shape shape = tn_shape_of(initial[i]);
        next[i] = tn_require_shape(b, next[i], &shape, "a value that a loop carries must keep its shape");
    }
    l.next = (tn_values){next, carried_count};
    l.slices = (tn_values){next + carried_count, stacked_count};
    for (int i = 0; i < stacked_count; i++) {
        if (!has_steady_shape(&l, l.slices.items[i]))
            tn_fail(b, TENON_UNSUPPORTED, "it stacks %s, whose shape may change from one step to the next",
                    tn_describe(b, l.slices.items[i]));
    }
    close_body(&l);
    add_loop(&l, results);
}

tn_value tn_loop_history(tn_builder *b, tn_value node, int carried)
{
    int index = node->attributes.regions[0]->results.count - node->input_count + carried;
    tn_shape shape = {1, {node->sizes[0]}};
    for (int axis = 0; axis < node->inputs[carried]->rank; axis++)
        tn_append_dim(b, &shape, node->inputs[carried]->dims[axis]);
    return tn_result_of(b, node, index, node->inputs[carried]->dtype, &shape);
}

/* ---- The general loop ----
 *
 * The body is built on the guess that nothing changes. Where a value comes round in another form or with
 * another size, the guess is widened and the body is built again. The loops inside it then start from the
 * guesses that they had come to, or the work would double with each level. */

#define MOST_PARTS 3

typedef struct guess {
    tn_form form;
    tn_axes changing[MOST_PARTS];
    int first_part, part_count;
} guess;

typedef struct tn_loop_notes {
    guess *guesses;
    int guess_count;
    int build_count; /* of its body */
    tn_map inner;    /* from an ONNX node to the first notes for a loop of that node in the body */

    /* A node may give several loops, as a call does. They are matched in order. */
    struct tn_loop_notes *next, *last_used;
    int used_in_build;
} loop_notes;

typedef struct general_loop {
    loop l;
    loop_notes *notes;
    const tn_value *initial;
    int carried_count;
    guess *guesses;
    tn_value *carried, *results; /* of the body */
    tn_size trip_count;          /* if no trip ends the loop early */
    tn_body_builder *body;
    void *closure;
} general_loop;

static void carry_size(loop *l, tn_size symbol, tn_size first, tn_size next)
{
    TN_PUSH(l->b->arena, &l->first_values, first);
    TN_PUSH(l->b->arena, &l->sizes, symbol);
    TN_PUSH(l->b->arena, &l->sizes, next);
}

/* The notes that this loop left when the one around it was last built; or new ones. */
static loop_notes *find_notes(tn_builder *b)
{
    const tn_region *region = b->region;
    while (region && !region->notes)
        region = region->parent;
    if (!region || !b->origin)
        return TN_NEW(b->arena, loop_notes, 1);
    loop_notes *outer = region->notes;
    const void *key = (const void *)&b->origin->source;
    loop_notes *first = tn_map_get(&outer->inner, key, sizeof(void *));
    if (!first)
        tn_map_put(b->arena, &outer->inner, key, sizeof(void *), first = TN_NEW(b->arena, loop_notes, 1));
    if (first->used_in_build != outer->build_count) {
        first->used_in_build = outer->build_count;
        return first->last_used = first;
    }
    if (!first->last_used->next)
        first->last_used->next = TN_NEW(b->arena, loop_notes, 1);
    return first->last_used = first->last_used->next;
}

/* A guess that is too wide is still right. */
static void make_first_guesses(general_loop *g)
{
    loop_notes *notes = g->notes = find_notes(g->l.b);
    for (int i = 0; i < g->carried_count; i++) {
        g->guesses[i].form = tn_form_of(g->l.b, g->initial[i]);
        if (notes->guess_count != g->carried_count)
            continue;
        guess wider = notes->guesses[i];
        if (tn_join_forms(&wider.form, g->guesses[i].form) == TENON_OK)
            g->guesses[i] = wider;
    }
    notes->guesses = g->guesses;
    notes->guess_count = g->carried_count;
}

static void enter_body(general_loop *g)
{
    loop *l = &g->l;
    tn_builder *b = l->b;
    *l = (loop){b};
    for (int i = 0; i < g->carried_count; i++) {
        g->guesses[i].first_part = l->initial.count;
        tn_take_apart(b, g->initial[i], g->guesses[i].form, &l->initial);
        g->guesses[i].part_count = l->initial.count - g->guesses[i].first_part;
    }
    open_body(l, g->trip_count);
    l->region->notes = g->notes;
    g->notes->build_count++;
    for (int i = 0; i < g->carried_count; i++) {
        const guess *own = &g->guesses[i];
        tn_value parts[MOST_PARTS];
        for (int part = 0; part < own->part_count; part++) {
            tn_value first = l->initial.items[own->first_part + part];
            tn_shape shape = tn_shape_of(first);
            for (int axis = 0; axis < shape.rank; axis++) {
                /* A body that sees a sequence as empty could not even take an item from it. */
                if ((own->changing[part] & TN_AXIS(axis)) || (own->form.kind == TN_SEQUENCE && axis == 0))
                    shape.dims[axis] = tn_new_extent(b, "carried");
            }
            parts[part] = add_parameter(l, first->dtype, &shape);
        }
        g->carried[i] = tn_put_together(b, own->form, &(const tn_value *){parts});
    }
}

static void build_body(void *argument)
{
    general_loop *g = argument;
    enter_body(g);
    g->body(g->l.b, g->closure, g->l.trip, g->carried, g->results);
}

static bool same_form(tn_form one, tn_form other)
{
    return one.kind == other.kind && one.is_optional == other.is_optional && one.dtype == other.dtype &&
           one.least_rank == other.least_rank && one.most_rank == other.most_rank;
}

/* Whether the guesses held. */
static bool check_forms(general_loop *g)
{
    tn_builder *b = g->l.b;
    bool held = true;
    for (int i = 0; i < g->carried_count; i++) {
        tn_form joined = g->guesses[i].form;
        tenon_status status = tn_join_forms(&joined, tn_form_of(b, g->results[i]));
        if (status != TENON_OK)
            refuse_change(b, status, g->carried[i], g->results[i]);
        held &= same_form(joined, g->guesses[i].form);
        g->guesses[i].form = joined;
    }
    return held;
}

static bool check_sizes(general_loop *g)
{
    loop *l = &g->l;
    tn_builder *b = l->b;
    bool held = true;
    for (int i = 0; i < g->carried_count; i++) {
        guess *own = &g->guesses[i];
        tn_take_apart(b, g->results[i], own->form, &l->next);
        for (int at = own->first_part; at < l->next.count; at++) {
            tn_shape shape = tn_shape_of(l->next.items[at]);
            for (int axis = 0; axis < shape.rank; axis++) {
                tn_size size = l->parameters.items[at]->dims[axis];
                if (changes_between_trips(l, size)) {
                    carry_size(l, size, l->initial.items[at]->dims[axis], shape.dims[axis]);
                } else if (tn_size_ask_equal(b->sizes, size, shape.dims[axis])) {
                    shape.dims[axis] = size;
                } else {
                    own->changing[at - own->first_part] |= TN_AXIS(axis);
                    held = false;
                }
            }
            l->next.items[at] =
                tn_require_shape(b, l->next.items[at], &shape, "a size must be as was assumed");
        }
    }
    return held;
}

/* Has the loop carry a stack, as a vector. Gives the shape that it has in the end. */
static tn_shape carry_stack(loop *l, tn_value slice, tn_size trips_made)
{
    tn_builder *b = l->b;
    tn_sizes *s = b->sizes;
    tn_shape shape = {1, {trips_made}};
    for (int axis = 0; axis < slice->rank; axis++) {
        tn_size size = slice->dims[axis];
        if (changes_between_trips(l, size)) {
            tn_size before = tn_new_extent(b, "stacked");
            tn_require_equal(b, size, tn_size_if_less(s, s->zero, l->trip, before, size),
                             "every trip must give a scan output of one shape");
            carry_size(l, before, s->zero, size);
            size = before;
        }
        tn_append_dim(b, &shape, size);
    }
    tn_value pieces[2] = {add_parameter(l, slice->dtype, &(tn_shape){1, {tn_new_extent(b, "stacked")}})};
    pieces[1] = tn_reshape_unchecked(b, slice, &(tn_shape){1, {tn_element_size_count(s, slice)}});
    tn_value extended = tn_concat(b, pieces, 2, 0);
    carry_size(l, pieces[0]->dims[0], s->zero, extended->dims[0]);
    TN_PUSH(b->arena, &l->next, extended);
    return shape;
}

/* `starts` and `goes_on` are 0 or 1. */
static void carry_condition(loop *l, tn_size most_trips, tn_size starts, tn_size goes_on)
{
    tn_sizes *s = l->b->sizes;
    if (tn_size_is(s, goes_on, 1) && tn_size_is(s, starts, 1) && tn_size_is(s, most_trips, TN_SIZE_LIMIT))
        tn_fail(l->b, TENON_INVALID_MODEL,
                "it never ends; give it a trip count, or a condition that can be false");
    if (tn_size_is(s, goes_on, 1))
        return;
    tn_size going = tn_new_extent(l->b, "going");
    carry_size(l, going, starts, goes_on);
    l->sizes.items[0] = tn_size_if_less(s, s->zero, going, most_trips, s->zero);
}

const tenon_error *tn_while(tn_builder *b, tn_size most_trips, tn_value condition, const tn_value *initial,
                            int carried_count, int stacked_count, tn_body_builder *body, void *closure,
                            tn_value *results)
{
    tn_sizes *s = b->sizes;
    general_loop g = {{b}, NULL, initial, carried_count, TN_NEW(b->arena, guess, carried_count)};
    g.carried = TN_NEW(b->arena, tn_value, carried_count);
    g.results = TN_NEW(b->arena, tn_value, carried_count + stacked_count + 1);
    make_first_guesses(&g);
    tn_size starts = tn_as_size(b, condition, "the condition");
    g.trip_count = tn_size_if_less(s, s->zero, starts, most_trips, s->zero);
    g.body = body;
    g.closure = closure;
    loop *l = &g.l;
    bool may_be_skipped = g.trip_count->low < 1 && (g.trip_count->from_data || g.trip_count->example == 0);
    for (;;) {
        const tenon_error *misfit = may_be_skipped ? tn_build_skippable(b, build_body, &g) : NULL;
        if (misfit) {
            tn_put_off_misfit(b, misfit, g.trip_count);
            for (int i = 0; i < carried_count; i++)
                results[i] = initial[i];
            return misfit;
        }
        if (!may_be_skipped)
            build_body(&g);
        if (check_forms(&g) && check_sizes(&g))
            break;
        close_body(l);
    }
    const tn_value *slices = g.results + carried_count;
    carry_condition(l, most_trips, starts, tn_as_size(b, slices[stacked_count], "the condition"));

    bool is_counted = l->first_values.count == 0;
    for (int i = 0; i < stacked_count; i++)
        is_counted &= has_steady_shape(l, tn_check_is_tensor(b, slices[i], "a scan output"));
    tn_size trips_made = is_counted ? NULL : tn_new_extent(b, "trips");
    if (!is_counted)
        carry_size(l, trips_made, s->zero, tn_size_plus(s, l->trip, 1));
    tn_shape *shapes = TN_NEW(b->arena, tn_shape, stacked_count);
    for (int i = 0; i < stacked_count; i++) {
        if (is_counted)
            TN_PUSH(b->arena, &l->slices, tn_codes_of(slices[i]));
        else
            shapes[i] = carry_stack(l, tn_codes_of(slices[i]), trips_made);
    }
    close_body(l);
    while (l->initial.count < l->parameters.count)
        TN_PUSH(b->arena, &l->initial,
                tn_zeros(b, l->parameters.items[l->initial.count]->dtype, &(tn_shape){1, {s->zero}}));

    tn_value *parts = TN_NEW(b->arena, tn_value, l->initial.count + l->slices.count);
    add_loop(l, parts);
    const tn_value *next = parts;
    for (int i = 0; i < carried_count; i++)
        results[i] = tn_put_together(b, g.guesses[i].form, &next);
    for (int i = 0; i < stacked_count; i++) {
        tn_value stack = is_counted ? next[i] : tn_reshape_unchecked(b, next[i], &shapes[i]);
        results[carried_count + i] = tn_coded(b, slices[i]->dtype, stack);
    }
    return NULL;
}
