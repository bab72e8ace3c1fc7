/* Moving tensors into and out of a run. Kernels see only dense, aligned tensors on their own device, and
 * outputs that spoil no input; whatever the caller gives in another form is copied here. */
#include "base/tensor.h"
#include "runtime/context.h"

static tn_pool *pool_for(tn_device *device, tenon_memory memory)
{
    return memory == device->memory ? &device->pool : &device->host_pool;
}

void tn_hold(tenon_context *context, tn_block *block)
{
    block->next = context->held;
    context->held = block;
}

tenon_status tn_borrow(tenon_context *context, tenon_memory memory, size_t bytes, void **out_memory,
                       tenon_error *error)
{
    tn_block *block;
    TN_CHECK(tn_take_block(context, pool_for(context->device, memory), bytes, &block, error));
    tn_hold(context, block);
    *out_memory = block->memory;
    return TENON_OK;
}

tenon_status tn_hold_strings(tenon_context *context, const tenon_tensor *strings, tenon_error *error)
{
    void *text;
    TN_CHECK(tn_borrow(context, TENON_MEMORY_HOST, tn_text_bytes(strings), &text, error));
    tn_move_strings(strings, text);
    return TENON_OK;
}

tenon_status tn_wait(tenon_context *context, tenon_error *error)
{
    tn_fault fault = {0};
    if (context->stream)
        TN_CHECK(context->device->methods->wait(context->stream, &fault, error));
    if (!fault.happened)
        return TENON_OK;
    return tn_index_error(error, context->variant->plan->check_sites.items[fault.site], fault.index,
                          fault.limit);
}

tenon_status tn_copy(tenon_context *context, const tenon_tensor *from, void *to, tenon_memory to_memory,
                     tenon_error *error)
{
    size_t bytes = tn_tensor_bytes(from);
    if (bytes == 0)
        return TENON_OK;
    if (from->memory == TENON_MEMORY_HOST && to_memory == TENON_MEMORY_HOST) {
        tn_tensor_pack(from, to);
        return TENON_OK;
    }
    tenon_tensor source = *from;
    if (from->memory == TENON_MEMORY_HOST && !tn_tensor_is_dense(from)) {
        TN_CHECK(tn_borrow(context, TENON_MEMORY_HOST, bytes, &source.data, error));
        tn_tensor_pack(from, source.data);
        source.strides = NULL;
    }
    return context->device->methods->copy(context->stream, &source, to, to_memory, error);
}

tenon_status tn_copy_now(tenon_context *context, const tenon_tensor *from, void *to, tenon_memory to_memory,
                         tenon_error *error)
{
    TN_CHECK(tn_begin_call(context, error));
    tenon_status status = tn_copy(context, from, to, to_memory, error);
    return tn_end_call(context, status == TENON_OK ? tn_wait(context, error) : status, false);
}

static bool is_usable_in_place(const tn_device *device, const tenon_tensor *tensor)
{
    return tensor->memory == device->memory && tn_tensor_is_dense(tensor) &&
           (uintptr_t)tensor->data % tenon_dtype_size(tensor->dtype) == 0;
}

tenon_status tn_stage_input(tenon_context *context, int index, tenon_error *error)
{
    const tenon_tensor *input = context->request.inputs[index];
    void *dense = input->data;
    if (!is_usable_in_place(context->device, input)) {
        TN_CHECK(tn_borrow(context, context->device->memory, tn_tensor_bytes(input), &dense, error));
        TN_CHECK(tn_copy(context, input, dense, context->device->memory, error));
    }
    context->dense_inputs.items[index] = dense;
    return TENON_OK;
}

/* Whether computing an output in this memory would change an input that is still to be read. */
static bool spoils_an_input(tenon_context *context, int index, const tenon_tensor *output)
{
    const tn_plan *plan = context->variant->plan;
    uintptr_t start = (uintptr_t)output->data, end = start + tn_tensor_bytes(output);
    for (int i = 0; plan && i < plan->input_buffers.count; i++) {
        int input = plan->input_buffers.items[i];
        const tn_buffer *buffer = &plan->buffers.items[input];
        uintptr_t first = (uintptr_t)context->buffers.items[input];
        if (!first || first >= end)
            continue;
        size_t bytes =
            (size_t)tn_size_value(&context->bindings, buffer->count) * tenon_dtype_size(buffer->value->dtype);
        if (start < first + bytes && (first != start || !tn_may_overwrite(plan, input, plan->outputs[index])))
            return true;
    }
    return false;
}

static tenon_status check_supplied_output(const tenon_tensor *supplied, const tenon_tensor *made,
                                          tenon_error *error)
{
    if (tn_has_type_and_shape(supplied, made))
        return TENON_OK;
    tn_shape_text given, needed;
    return tn_error(
        error, TENON_INVALID_ARGUMENT,
        "the memory for output \"%.200s\" is %s%s, but the result is %s%s; supply that, or let Tenon "
        "allocate it",
        supplied->name, tenon_dtype_name(supplied->dtype),
        tn_format_shape(&given, supplied->rank, supplied->shape), tenon_dtype_name(made->dtype),
        tn_format_shape(&needed, made->rank, made->shape));
}

tenon_status tn_place_output(tenon_context *context, int index, tn_value value, tenon_error *error)
{
    tn_pending_output *pending = &context->pending.items[index];
    static const tenon_tensor unclaimed = {""};
    const tenon_tensor *wanted = pending->wanted ? pending->wanted : &unclaimed;
    tn_device *device = context->device;
    if (pending->placed)
        return TENON_OK;
    tn_size_values(&context->bindings, value->dims, value->rank, pending->shape);
    if (tn_element_count(value->rank, pending->shape) < 0)
        return tn_size_error(error, value->origin);
    tn_dtype dtype =
        index < context->variant->output_count ? context->variant->output_dtypes[index] : value->dtype;
    pending->made = (tenon_tensor){wanted->name, dtype,        value->rank,    pending->shape,
                                   NULL,         wanted->data, device->memory, device->index};
    if (dtype == TENON_STRING && wanted->data)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "output \"%.200s\" holds strings; let Tenon allocate it", wanted->name);
    const tn_output_supplier *supplier = &context->output_supplier;
    if (supplier->supply && pending->wanted && !wanted->data && dtype != TENON_STRING) {
        TN_CHECK(supplier->supply(supplier->closure, index, &pending->made, &pending->made.data, error));
        *pending->wanted = pending->made;
    }
    if (wanted->data)
        TN_CHECK(check_supplied_output(wanted, &pending->made, error));
    if (!wanted->data || !is_usable_in_place(device, wanted) || spoils_an_input(context, index, wanted)) {
        TN_CHECK(
            tn_take_block(context, &device->pool, tn_tensor_bytes(&pending->made), &pending->block, error));
        pending->made.data = pending->block->memory;
    }
    pending->placed = true;
    return TENON_OK;
}

static void release_block(void *holder)
{
    tn_block *block = holder;
    tn_device *device = block->pool->device;
    tn_pool_give_back(block);
    tenon_device_free(device);
}

static tenon_status collect_output(tenon_context *context, int index, tenon_error *error)
{
    tn_pending_output *pending = &context->pending.items[index];
    const tenon_tensor *wanted = pending->wanted;
    if (wanted->data && !pending->block)
        return TENON_OK;
    if (wanted->data) {
        TN_CHECK(check_supplied_output(wanted, &pending->made, error));
        return tn_copy(context, &pending->made, wanted->data, wanted->memory, error);
    }
    pending->result = pending->made;
    pending->result.name = wanted->name;
    if ((pending->made.dtype == TENON_STRING ? TENON_MEMORY_HOST : wanted->memory) != pending->made.memory) {
        tn_hold(context, pending->block);
        pending->block = NULL;
        TN_CHECK(tn_take_block(context, &context->device->host_pool, tn_tensor_bytes(&pending->made),
                               &pending->block, error));
        TN_CHECK(tn_copy(context, &pending->made, pending->block->memory, TENON_MEMORY_HOST, error));
        pending->result.data = pending->block->memory;
        pending->result.memory = TENON_MEMORY_HOST;
        pending->result.device_index = 0;
    }
    return TENON_OK;
}

/* Strings point into the inputs, the model and the run, so an output gets its own. */
static tenon_status adopt_strings(tenon_tensor *result, tenon_error *error)
{
    result->data = tn_copy_elements(result);
    return result->data ? tn_tensor_adopt(result, tn_free, result->data, error) : tn_out_of_memory(error);
}

tenon_status tn_collect_outputs(tenon_context *context, tenon_error *error)
{
    int count = context->pending_count - context->program->state_count;
    for (int i = 0; i < count; i++) {
        if (context->pending.items[i].wanted)
            TN_CHECK(collect_output(context, i, error));
    }
    TN_CHECK(tn_wait(context, error));
    for (int i = 0; i < count; i++) {
        tn_pending_output *pending = &context->pending.items[i];
        if (!pending->wanted || pending->wanted->data)
            continue;
        if (pending->result.dtype == TENON_STRING) {
            TN_CHECK(adopt_strings(&pending->result, error));
            continue;
        }
        tn_block *block = pending->block;
        pending->block = NULL;
        tn_device_retain(context->device);
        TN_CHECK(tn_tensor_adopt(&pending->result, release_block, block, error));
    }
    return TENON_OK;
}
