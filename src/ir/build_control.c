/* Builders of regions, and of the if. */
#include "ir/bundle.h"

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

tn_value tn_result_of(tn_builder *b, tn_value control, int index, tn_dtype dtype, const tn_shape *shape)
{
    tn_node sketch = tn_sketch(TN_RESULT, dtype, shape->rank, shape->dims, &control, 1);
    sketch.attributes.index = index;
    return tn_add_node(b, &sketch);
}

const tenon_error *tn_build_skippable(tn_builder *b, void (*build)(void *), void *argument)
{
    tn_builder before = *b;
    b->mismatch_status = TENON_INVALID_ARGUMENT;
    b->may_be_skipped = true;
    tenon_error error;
    tenon_status status = tn_try(b->arena, build, argument, &error);
    b->mismatch_status = before.mismatch_status;
    b->may_be_skipped = before.may_be_skipped;
    b->in_branch = before.in_branch;
    if (status == TENON_OK)
        return NULL;
    if (status != TENON_INVALID_ARGUMENT)
        tn_raise_error(b->arena, &error);
    b->origin = before.origin;
    b->random_key = before.random_key;
    while (b->region != before.region)
        tn_close_region(b, NULL, 0);
    return TN_COPY(b->arena, &error, 1);
}

void tn_put_off_misfit(tn_builder *b, const tenon_error *misfit, tn_size times)
{
    tn_size sides[] = {times, b->sizes->zero};
    if (tn_size_ask_equal(b->sizes, times, b->sizes->zero))
        return;
    tn_node failure = tn_sketch(TN_REQUIRE, TENON_UNDEFINED, 0, NULL, NULL, 0);
    failure.sizes = sides;
    failure.size_count = 2;
    failure.attributes.requirement.message = misfit->message;
    failure.attributes.requirement.comparison = TN_MUST_NOT_RUN;
    tn_add_node(b, &failure);
}

/* ---- If ---- */

typedef struct branch {
    tn_builder *b;
    tn_branch_builder *build;
    void *closure;
    bool then;
    tn_value *results;
    tn_values parts; /* of all the results */
    tn_region *region;
    const tenon_error *misfit; /* why it cannot take this run's sizes, or NULL */
} branch;

static void call_branch_builder(void *argument)
{
    branch *self = argument;
    self->b->in_branch = true;
    self->build(self->b, self->closure, self->then, self->results);
}

static void build_branch(branch *self)
{
    self->region = tn_open_region(self->b);
    self->misfit = tn_build_skippable(self->b, call_branch_builder, self);
    tn_close_region(self->b, NULL, 0);
}

/* A branch that fails gives parts like the other's, which must have them already. */
static void find_parts(branch *self, const branch *other, const tn_form *forms, int result_count)
{
    tn_builder *b = self->b;
    reopen_region(b, self->region);
    if (self->misfit)
        tn_put_off_misfit(b, self->misfit, b->sizes->one);
    for (int i = 0; !self->misfit && i < result_count; i++)
        tn_take_apart(b, self->results[i], forms[i], &self->parts);
    for (int i = 0; self->misfit && i < other->parts.count; i++) {
        tn_shape shape = tn_shape_of(other->parts.items[i]);
        for (int axis = 0; axis < shape.rank; axis++)
            shape.dims[axis] = shape.dims[axis]->from_data ? b->sizes->zero : shape.dims[axis];
        TN_PUSH(b->arena, &self->parts, tn_zeros(b, other->parts.items[i]->dtype, &shape));
    }
    tn_close_region(b, NULL, 0);
}

/* Where the branches' sizes differ, a new symbol stands for whichever ran. */
static tn_shape join_shapes(tn_builder *b, const branch *branches, int index)
{
    tn_shape shape = tn_shape_of(branches[0].parts.items[index]);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (tn_size_equal(b->sizes, shape.dims[axis], branches[1].parts.items[index]->dims[axis]))
            continue;
        shape.dims[axis] = tn_new_extent(b, "branch");
        for (int i = 0; i < 2; i++) {
            reopen_region(b, branches[i].region);
            tn_bind_size(b, shape.dims[axis], branches[i].parts.items[index]->dims[axis]);
            tn_close_region(b, NULL, 0);
        }
    }
    return shape;
}

/* Finds a form for each result. Returns the first that differs in its rank, or -1. */
static int join_results(tn_builder *b, const branch *first, const branch *second, int count, tn_form *forms)
{
    for (int i = 0; i < count; i++) {
        tn_value one = first->results[i], other = second->misfit ? one : second->results[i];
        forms[i] = tn_form_of(b, one);
        tenon_status status = tn_join_forms(&forms[i], tn_form_of(b, other));
        if (status == TENON_UNSUPPORTED)
            return i;
        if (status != TENON_OK)
            tn_fail(b, status, "its branches give %s and %s; export them with one type", tn_describe(b, one),
                    tn_describe(b, other));
    }
    return -1;
}

static void add_if(tn_builder *b, tn_value condition, const branch *branches, const tn_form *forms,
                   int result_count, tn_value *results)
{
    int count = branches[0].parts.count;
    tn_shape *shapes = TN_NEW(b->arena, tn_shape, count);
    for (int i = 0; i < count; i++)
        shapes[i] = join_shapes(b, branches, i);
    tn_node sketch = tn_sketch(TN_IF, TENON_UNDEFINED, 0, NULL, &condition, 1);
    for (int i = 0; i < 2; i++) {
        reopen_region(b, branches[i].region);
        tn_close_region(b, branches[i].parts.items, count);
        sketch.attributes.regions[i] = branches[i].region;
    }
    tn_value control = tn_add_node(b, &sketch), *parts = TN_NEW(b->arena, tn_value, count);
    for (int i = 0; i < count; i++)
        parts[i] = tn_result_of(b, control, i, branches[0].parts.items[i]->dtype, &shapes[i]);
    const tn_value *next = parts;
    for (int i = 0; i < result_count; i++)
        results[i] = tn_put_together(b, forms[i], &next);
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
    if (branches[0].misfit && branches[1].misfit)
        tn_raise_error(b->arena, branches[0].misfit);
    branch *fitting = &branches[branches[0].misfit != NULL], *other = &branches[fitting == branches];
    tn_form *forms = TN_NEW(b->arena, tn_form, result_count);
    int misranked = join_results(b, fitting, other, result_count, forms);
    if (misranked < 0) {
        find_parts(fitting, other, forms, result_count);
        find_parts(other, fitting, forms, result_count);
        add_if(b, condition, branches, forms, result_count, results);
        return;
    }
    condition = tn_specialise(b, condition);
    if (!condition)
        tn_fail(b, TENON_UNSUPPORTED,
                "its branches give %s and %s, and its condition is computed from large tensors at run time; "
                "export them with one rank",
                tn_describe(b, branches[0].results[misranked]),
                tn_describe(b, branches[1].results[misranked]));
    tn_if(b, condition, build, closure, result_count, results);
}
