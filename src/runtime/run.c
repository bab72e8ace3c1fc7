/* A run from end to end: match the request, find or compile a variant, execute it, hand over the outputs. */
#include "runtime/context.h"
#include "runtime/options.h"

void tn_end_run(tenon_context *context)
{
    tn_pool_give_back_all(&context->held);
    for (int i = 0; i < context->pending_count; i++) {
        tn_pool_give_back(context->pending.items[i].block);
        context->pending.items[i] = (tn_pending_output){0};
    }
    tn_variant_release(context->variant);
    context->variant = NULL;
    context->pending_count = context->next_step = 0;
    context->is_left_off = context->has_seeds = false;
}

static tenon_status read_input(void *closure, int index, void *elements, tenon_error *error)
{
    tenon_context *context = closure;
    const tenon_tensor *input = context->request.inputs[index];
    TN_CHECK(tn_copy(context, input, elements, TENON_MEMORY_HOST, error));
    return input->memory == TENON_MEMORY_HOST ? TENON_OK : tn_wait(context, error);
}

tenon_status tn_begin_call(tenon_context *context, tenon_error *error)
{
    const tn_device_methods *methods = context->device->methods;
    context->warning = NULL;
    tn_reset_profile(context);
    return methods->begin ? methods->begin(context->stream, context->foreign_stream, error) : TENON_OK;
}

tenon_status tn_begin_run(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                          size_t seed_count, size_t result_count, tenon_error *error)
{
    size_t source_count = (size_t)context->program->model->graph.input_count + seed_count;
    result_count += (size_t)context->program->state_count;
    tn_end_run(context);
    context->warning = NULL;
    tn_count_kept_bytes(context);
    tn_reset_profile(context);
    TN_CHECK(TN_RESERVE(&context->matched_inputs, source_count, error));
    TN_CHECK(TN_RESERVE(&context->dense_inputs, source_count, error));
    TN_CHECK(TN_RESERVE(&context->matched_outputs, result_count, error));
    TN_CHECK(TN_RESERVE(&context->pending, result_count, error));
    context->pending_count = (int)result_count;
    context->request =
        (tn_request){context->matched_inputs.items,   context->matched_outputs.items,
                     .evaluates = context->evaluates, .ignores_cancelling = context->ignores_cancelling,
                     .read_input = read_input,        .closure = context};
    for (size_t i = 0; i < source_count; i++)
        context->dense_inputs.items[i] = context->request.inputs[i] = NULL;
    tn_offer_states(context);
    TN_CHECK(tn_match_inputs(context->program, inputs, input_count, &context->request, error));
    return tn_begin_call(context, error);
}

tenon_status tn_start_variant(tenon_context *context, tenon_tensor *outputs, size_t output_count,
                              tenon_error *error)
{
    TN_CHECK(tn_match_outputs(context->program, outputs, output_count, &context->request, error));
    for (size_t i = 0; i < output_count; i++)
        context->pending.items[i].wanted = &outputs[i];
    tn_request_states(context);
    TN_CHECK(tn_may_go_on(context, error));
    TN_CHECK(tn_choose_variant(context, error));
    context->seed++;
    return tn_place_buffers(context, error);
}

tenon_status tn_finish_outputs(tenon_context *context, tenon_error *error)
{
    TN_CHECK(tn_collect_outputs(context, error));
    TN_CHECK(tn_publish_events(context, error));
    if (context->variant->warning && !atomic_exchange(&context->program->has_warned, true))
        context->warning = memcpy(context->program->warning, context->variant->warning,
                                  strlen(context->variant->warning) + 1);
    return TENON_OK;
}

tenon_status tn_end_call(tenon_context *context, tenon_status status, bool may_go_on)
{
    tn_fault dropped;
    if (context->device->methods->end)
        context->device->methods->end(context->stream);
    else if (context->stream)
        context->device->methods->wait(context->stream, &dropped, NULL);
    tn_settle_states(context, status == TENON_OK && context->variant);
    for (int i = 0; i < context->pending_count; i++) {
        tn_pending_output *pending = &context->pending.items[i];
        if (status != TENON_OK)
            tenon_tensor_free(&pending->result);
        else if (pending->result.owner)
            *pending->wanted = pending->result;
        pending->wanted = NULL;
        pending->result = (tenon_tensor){0};
    }
    context->is_left_off = status == TENON_OK && may_go_on;
    if (!context->is_left_off)
        tn_end_run(context);
    return status;
}

static tenon_status run(tenon_context *context, tenon_tensor *outputs, size_t output_count,
                        tenon_error *error)
{
    TN_CHECK(tn_start_variant(context, outputs, output_count, error));
    TN_CHECK(tn_execute(context, INT32_MAX, error));
    return tn_finish_outputs(context, error);
}

tenon_status tn_run_tensors(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                            tenon_tensor *outputs, size_t output_count, tenon_error *error)
{
    TN_CHECK(tn_begin_run(context, inputs, input_count, 0, output_count, error));
    return tn_end_call(context, run(context, outputs, output_count, error), false);
}

tenon_status tenon_run(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                       tenon_tensor *outputs, size_t output_count, tenon_error *error)
{
    if (!context || (input_count && !inputs) || (output_count && !outputs))
        return tn_null_argument(error, __func__);
    return (context->program->model->has_parts ? tn_run_with_parts : tn_run_tensors)(
        context, inputs, input_count, outputs, output_count, error);
}
