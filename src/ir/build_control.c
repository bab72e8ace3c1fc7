/* Builders of regions, and of the primitives that own them. */
#include "base/tensor.h"
#include "ir/builder.h"
#include "ir/random.h"

tn_region *tn_open_region(tn_builder *b)
{
    tn_region *region = TN_NEW(b->arena, tn_region, 1);
    region->parent = b->region;
    return b->region = region;
}

void tn_close_region(tn_builder *b, const tn_value *results, int result_count)
{
    for (int i = 0; i < result_count; i++)
        TN_PUSH(b->arena, &b->region->results, results[i]);
    b->region->closed = true;
    b->region = b->region->parent;
}

static void reopen_region(tn_builder *b, tn_region *region)
{
    region->closed = false;
    b->region = region;
}

static tn_value result_of(tn_builder *b, tn_value control, int index, tn_dtype dtype, const tn_shape *shape)
{
    tn_node sketch = tn_sketch(TN_RESULT, dtype, shape->rank, shape->dims, &control, 1);
    sketch.attributes.index = index;
    return tn_add_node(b, &sketch);
}

static tn_size new_extent(tn_builder *b, const char *kind)
{
    return tn_size_data_symbol(b->sizes, tn_format(b->arena, "%s#%d", kind, b->sizes->all.count), 0,
                               TN_MAX_ELEMENTS);
}

/* ---- If ---- */

typedef struct branch {
    tn_builder *b;
    tn_branch_builder *build;
    void *closure;
    bool then;
    tn_value *results;
    tn_region *region;
    tenon_error misfit; /* why it cannot take this run's sizes, unless its status is TENON_OK */
} branch;

static void call_branch_builder(void *argument)
{
    branch *self = argument;
    self->build(self->b, self->closure, self->then, self->results);
}

static void build_branch(branch *self)
{
    tn_builder *b = self->b;
    const tn_origin *origin = b->origin;
    tn_size random_key = b->random_key;
    tenon_status mismatch_status = b->mismatch_status;
    b->mismatch_status = TENON_INVALID_ARGUMENT;
    self->region = tn_open_region(b);
    tenon_status status = tn_try(b->arena, call_branch_builder, self, &self->misfit);
    b->mismatch_status = mismatch_status;
    b->origin = origin;
    b->random_key = random_key;
    if (status != TENON_OK && status != TENON_INVALID_ARGUMENT)
        tn_raise_error(b->arena, &self->misfit);
    while (b->region != self->region->parent)
        tn_close_region(b, NULL, 0);
}

/* Makes a branch raise its error when it is taken, and gives it results like the other's. */
static void make_branch_fail(tn_builder *b, branch *failing, const branch *other, int result_count)
{
    reopen_region(b, failing->region);
    tn_size unused[] = {b->sizes->zero, b->sizes->zero};
    tn_node failure = tn_sketch(TN_REQUIRE, TENON_UNDEFINED, 0, NULL, NULL, 0);
    failure.sizes = unused;
    failure.size_count = 2;
    failure.attributes.requirement.message = tn_format(b->arena, "%s", failing->misfit.message);
    failure.attributes.requirement.comparison = TN_ALWAYS_FAILS;
    tn_add_node(b, &failure);
    for (int i = 0; i < result_count; i++) {
        tn_shape shape = tn_shape_of(other->results[i]);
        for (int axis = 0; axis < shape.rank; axis++)
            shape.dims[axis] = shape.dims[axis]->from_data ? b->sizes->zero : shape.dims[axis];
        failing->results[i] = tn_zeros(b, other->results[i]->dtype, &shape);
    }
    tn_close_region(b, NULL, 0);
}

/* Where the branches' sizes differ, a new symbol stands for whichever ran. */
static tn_shape join_shapes(tn_builder *b, const branch *branches, int index)
{
    tn_value then = branches[0].results[index], otherwise = branches[1].results[index];
    if (then->dtype != otherwise->dtype || then->rank != otherwise->rank)
        tn_fail(b, then->dtype != otherwise->dtype ? TENON_INVALID_MODEL : TENON_UNSUPPORTED,
                "its branches give %s and %s; export them with one type and one rank", tn_describe(b, then),
                tn_describe(b, otherwise));
    tn_shape shape = tn_shape_of(then);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (tn_size_equal(b->sizes, then->dims[axis], otherwise->dims[axis]))
            continue;
        shape.dims[axis] = new_extent(b, "branch");
        for (int i = 0; i < 2; i++) {
            reopen_region(b, branches[i].region);
            tn_bind_size(b, shape.dims[axis], branches[i].results[index]->dims[axis]);
            tn_close_region(b, NULL, 0);
        }
    }
    return shape;
}

void tn_if(tn_builder *b, tn_value condition, tn_branch_builder *build, void *closure, int result_count,
           tn_value *results)
{
    if (condition->dtype != TN_BOOL)
        tn_fail(b, TENON_INVALID_MODEL, "the condition must be bool, not %s", tn_describe(b, condition));
    condition = tn_squeeze(b, condition, TN_AXIS(condition->rank) - 1);
    tn_scalar known;
    if (tn_is_uniform(b->sizes, condition, &known)) {
        build(b, closure, known.integer, results);
        return;
    }

    branch *branches = TN_NEW(b->arena, branch, 2);
    for (int i = 0; i < 2; i++) {
        branches[i] = (branch){b, build, closure, i == 0, TN_NEW(b->arena, tn_value, result_count)};
        build_branch(&branches[i]);
    }
    if (branches[0].misfit.status && branches[1].misfit.status)
        tn_raise_error(b->arena, &branches[0].misfit);
    for (int i = 0; i < 2; i++) {
        if (branches[i].misfit.status)
            make_branch_fail(b, &branches[i], &branches[1 - i], result_count);
    }
    tn_shape *shapes = TN_NEW(b->arena, tn_shape, result_count);
    for (int i = 0; i < result_count; i++)
        shapes[i] = join_shapes(b, branches, i);

    tn_node sketch = tn_sketch(TN_IF, TENON_UNDEFINED, 0, NULL, &condition, 1);
    for (int i = 0; i < 2; i++) {
        reopen_region(b, branches[i].region);
        tn_close_region(b, branches[i].results, result_count);
        sketch.attributes.regions[i] = branches[i].region;
    }
    tn_value control = tn_add_node(b, &sketch);
    for (int i = 0; i < result_count; i++)
        results[i] = result_of(b, control, i, branches[0].results[i]->dtype, &shapes[i]);
}

/* ---- Loop ---- */

/* What each trip adds to the random key: enough to change both its halves, and not the same in nested loops.
 */
static int64_t key_step(const tn_builder *b)
{
    uint32_t depth = 0;
    for (const tn_region *region = b->region; region->parent; region = region->parent)
        depth++;
    return ((int64_t)1 << 32) + tn_mix_bits(depth);
}

static tn_shape stack_shape(tn_builder *b, tn_value slice, tn_size trip_count, tn_size trip)
{
    tn_shape shape = {1, {trip_count}};
    for (int axis = 0; axis < slice->rank; axis++) {
        if (slice->dims[axis]->newest_symbol >= trip->id)
            tn_fail(b, TENON_UNSUPPORTED, "it stacks %s, whose shape may change from one step to the next",
                    tn_describe(b, slice));
        tn_append_dim(b, &shape, slice->dims[axis]);
    }
    return shape;
}

void tn_loop(tn_builder *b, tn_size trip_count, const tn_value *initial, int carried_count, int stacked_count,
             tn_body_builder *body, void *closure, tn_value *results)
{
    int result_count = carried_count + stacked_count;
    tn_value *carried = TN_NEW(b->arena, tn_value, carried_count),
             *next = TN_NEW(b->arena, tn_value, result_count + carried_count);
    tn_size sizes[] = {trip_count, new_extent(b, "trip")};
    tn_node sketch = tn_sketch(TN_LOOP, TENON_UNDEFINED, 0, NULL, initial, carried_count);
    sketch.sizes = sizes;
    sketch.size_count = 2;
    sketch.attributes.regions[0] = tn_open_region(b);
    for (int i = 0; i < carried_count; i++) {
        tn_node parameter =
            tn_sketch(TN_PARAMETER, initial[i]->dtype, initial[i]->rank, initial[i]->dims, NULL, 0);
        parameter.attributes.index = i;
        next[result_count + i] = carried[i] = tn_add_node(b, &parameter);
    }
    tn_size outer_key = b->random_key;
    if (outer_key)
        b->random_key = tn_size_add(b->sizes, outer_key, tn_size_times(b->sizes, sizes[1], key_step(b)));
    body(b, closure, sizes[1], carried, next);
    b->random_key = outer_key;
    for (int i = 0; i < carried_count; i++) {
        if (next[i]->dtype != initial[i]->dtype)
            tn_fail(b, TENON_INVALID_MODEL, "a value enters the loop as %s, and comes round as %s",
                    tn_describe(b, initial[i]), tn_describe(b, next[i]));
        tn_shape shape = tn_shape_of(initial[i]);
        next[i] = tn_require_shape(b, next[i], &shape, "a value that a loop carries must keep its shape");
    }
    tn_close_region(b, next, result_count + carried_count);

    tn_value control = tn_add_node(b, &sketch);
    for (int i = 0; i < result_count; i++) {
        tn_shape shape =
            i < carried_count ? tn_shape_of(initial[i]) : stack_shape(b, next[i], trip_count, sizes[1]);
        results[i] = result_of(b, control, i, next[i]->dtype, &shape);
    }
}

tn_value tn_loop_history(tn_builder *b, tn_value loop, int carried)
{
    int index = loop->attributes.regions[0]->results.count - loop->input_count + carried;
    tn_shape shape = {1, {loop->sizes[0]}};
    for (int axis = 0; axis < loop->inputs[carried]->rank; axis++)
        tn_append_dim(b, &shape, loop->inputs[carried]->dims[axis]);
    return result_of(b, loop, index, loop->inputs[carried]->dtype, &shape);
}
