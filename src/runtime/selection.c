/* Choosing the variant for a run: the newest that serves it, or else a new one. */
#include <errno.h>

#include "base/tensor.h"
#include "ir/builder.h"
#include "ir/random.h"
#include "runtime/context.h"

/* How often a thread that waits for another's compilation asks whether it is cancelled. */
#define WAITING_NANOSECONDS 20000000

static bool same_indices(const int *these, const int *those, int count)
{
    return count == 0 || memcmp(these, those, (size_t)count * sizeof(int)) == 0;
}

static bool gives_what_is_asked(const tn_variant *variant, const tn_request *request)
{
    const tn_gradient_request *own = &variant->gradients, *asked = &request->gradients;
    return variant->evaluates == request->evaluates && variant->output_count == request->output_count &&
           same_indices(variant->outputs, request->outputs, request->output_count) &&
           own->is_made == asked->is_made && own->seeds_come_late == asked->seeds_come_late &&
           own->seeded_count == asked->seeded_count && own->variable_count == asked->variable_count &&
           same_indices(own->indices, asked->indices, own->seeded_count + own->variable_count);
}

/* Binds the variant's symbols to this run's sizes. False if the request is not of its form. */
static bool bind_inputs(tenon_context *context, const tn_variant *variant)
{
    const tn_request *request = &context->request;
    if (!gives_what_is_asked(variant, request))
        return false;
    context->bindings.sizes = variant->sizes;
    context->bindings.table = context->binding_table.items;
    tn_bind(&context->bindings, variant->random_key, tn_random_key_part(context->seed));
    for (int i = 0; i < context->program->model->graph.input_count; i++) {
        const tn_expected_input *expected = &variant->inputs[i];
        const tenon_tensor *given = request->inputs[i];
        if (expected->fed != (given != NULL) ||
            (given && (given->dtype != expected->dtype || given->rank != expected->rank)))
            return false;
        for (int axis = 0; given && axis < given->rank; axis++) {
            if (expected->symbols[axis])
                tn_bind(&context->bindings, expected->symbols[axis], given->shape[axis]);
        }
    }
    return true;
}

static tenon_status serves(tenon_context *context, const tn_variant *variant, bool *out_serves,
                           tenon_error *error)
{
    const tn_request *request = &context->request;
    TN_CHECK(TN_RESERVE(&context->binding_table, variant->sizes->all.count, error));
    *out_serves = bind_inputs(context, variant) && tn_guards_hold(&context->bindings);
    for (int i = 0; *out_serves && i < context->program->model->graph.input_count; i++) {
        if (!variant->inputs[i].elements)
            continue;
        int64_t elements[TN_SMALL_COUNT]; /* the guards have pinned its shape */
        TN_CHECK(request->read_input(request->closure, i, elements, error));
        *out_serves = memcmp(elements, variant->inputs[i].elements, tn_tensor_bytes(request->inputs[i])) == 0;
    }
    return TENON_OK;
}

/* Takes over a reference, which becomes the context's if the variant serves the request. */
static tenon_status try_variant(tenon_context *context, tn_variant *variant, tenon_error *error)
{
    bool is_chosen = false;
    tenon_status status = serves(context, variant, &is_chosen, error);
    if (status == TENON_OK && is_chosen) {
        tn_cache_note_use(&context->program->variants, variant);
        context->variant = variant;
    } else {
        tn_variant_release(variant);
    }
    return status;
}

/* Tries those whose serial numbers come after `seen`. */
static tenon_status search_variants(tenon_context *context, uint64_t seen, tenon_error *error)
{
    tn_variant *variant;
    for (uint64_t before = UINT64_MAX;
         !context->variant && (variant = tn_cache_find(&context->program->variants, seen, before));) {
        before = variant->serial;
        TN_CHECK(try_variant(context, variant, error));
    }
    return TENON_OK;
}

/* Another thread may have added some since `seen`. */
static tenon_status add_variant(tenon_context *context, uint64_t seen, tenon_error *error)
{
    TN_CHECK(search_variants(context, seen, error));
    if (context->variant)
        return TENON_OK;
    tn_variant *variant;
    TN_CHECK(tn_compile_variant(context->program, &context->request, &variant, error));
    tn_cache_add(&context->program->variants, variant);
    TN_CHECK(try_variant(context, variant, error));
    return context->variant
               ? TENON_OK
               : tn_error(error, TENON_INVALID_ARGUMENT, "an input changed while the model was running");
}

/* A cancel check runs under the lock and may call Tenon, so this very thread may be its holder. */
static tenon_status wait_to_compile(tenon_context *context, tenon_error *error)
{
    for (;;) {
        int result = tn_lock_within(&context->program->compiling, WAITING_NANOSECONDS);
        if (result == 0)
            return TENON_OK;
        if (result != ETIMEDOUT)
            return tn_error(error, TENON_INVALID_ARGUMENT,
                            "this call has interrupted a compilation of the same model; make it afterwards");
        TN_CHECK(tn_may_go_on(context, error));
    }
}

tenon_status tn_choose_variant(tenon_context *context, tenon_error *error)
{
    tenon_program *program = context->program;
    uint64_t seen = program->variants.added_count;
    TN_CHECK(search_variants(context, 0, error));
    if (context->variant)
        return TENON_OK;
    TN_CHECK(wait_to_compile(context, error));
    tenon_status status = add_variant(context, seen, error);
    tn_unlock(&program->compiling);
    return status;
}
