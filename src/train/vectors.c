/* The trainer's memory on the device, and moving variables into and out of it. */
#include "base/integer.h"
#include "base/tensor.h"
#include "runtime/context.h"
#include "train/trainer.h"

/* Each variable starts at a multiple of this many elements, as it would in memory of its own. The gaps hold
 * zeros, so they add nothing to the gradient's norm. */
#define PART_ALIGNMENT 64

/* The most elements that pass through the host at once, on their way to the device. */
#define STAGED_ELEMENTS ((int64_t)1 << 22)

static void place(tn_variable *variable, int64_t *length)
{
    variable->offset = *length;
    *length += tn_round_up(variable->count, PART_ALIGNMENT);
}

void tn_lay_out_variables(tenon_trainer *trainer)
{
    tn_variable *variables = trainer->variables.items;
    trainer->dtype = TN_F32;
    for (int i = 0; i < trainer->variables.count; i++) {
        trainer->dtype = variables[i].initializer->dtype == TN_F64 ? TN_F64 : trainer->dtype;
        if (variables[i].next_name)
            place(&variables[i], &trainer->statistics_length);
        else if (variables[i].decays)
            place(&variables[i], &trainer->length);
    }
    trainer->decayed_length = trainer->length;
    for (int i = 0; i < trainer->weight_count; i++) {
        if (!variables[i].decays)
            place(&variables[i], &trainer->length);
    }
}

tenon_tensor tn_stretch_of(const tenon_trainer *trainer, tn_vector vector, const char *name, int64_t offset,
                           const int64_t *length)
{
    char *first =
        (char *)trainer->vectors[vector]->memory + (size_t)offset * tenon_dtype_size(trainer->dtype);
    return (tenon_tensor){
        name, trainer->dtype, 1, length, NULL, first, trainer->device->memory, trainer->device->index};
}

tenon_tensor tn_part_of(const tenon_trainer *trainer, tn_vector vector, const tn_variable *variable)
{
    tenon_tensor part =
        tn_stretch_of(trainer, vector, variable->input_name, variable->offset, variable->initializer->shape);
    part.rank = variable->initializer->rank;
    return part;
}

tenon_status tn_need_vector(tenon_trainer *trainer, tn_vector vector, tenon_error *error)
{
    if (trainer->vectors[vector])
        return TENON_OK;
    int64_t length =
        vector >= TN_STATISTICS ? trainer->statistics_length : trainer->length + TN_SPARE_ELEMENTS;
    TN_CHECK(tn_pool_take_exactly(&trainer->device->pool,
                                  (size_t)tn_max(length, 1) * tenon_dtype_size(trainer->dtype),
                                  &trainer->vectors[vector], error));
    tenon_tensor whole = tn_stretch_of(trainer, vector, "", 0, &length);
    tenon_status status = tn_set_part(trainer, &whole, NULL, error);
    if (status != TENON_OK) {
        tn_pool_give_back(trainer->vectors[vector]);
        trainer->vectors[vector] = NULL;
    }
    return status;
}

/* ---- Moving ---- */

static void convert(tn_dtype from_dtype, const void *from, tn_dtype to_dtype, void *to, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        tn_scalar_store(to_dtype, to, i, tn_scalar_load(from_dtype, from, i));
}

tenon_status tn_set_part(tenon_trainer *trainer, const tenon_tensor *part, const tn_onnx_tensor *value,
                         tenon_error *error)
{
    int64_t total = tn_element_count(part->rank, part->shape), count = tn_min(total, STAGED_ELEMENTS);
    size_t size = tenon_dtype_size(part->dtype), value_size = value ? tenon_dtype_size(value->dtype) : 0;
    bool is_staged = !value || value->dtype != part->dtype;
    void *staging = is_staged ? tn_allocate_zeroed((size_t)count * size) : NULL;
    tenon_status status = is_staged && !staging ? tn_out_of_memory(error) : TENON_OK;
    for (int64_t first = 0; status == TENON_OK && first < total; first += count) {
        count = tn_min(count, total - first);
        const char *from = value ? (const char *)value->data + (size_t)first * value_size : NULL;
        if (value && is_staged)
            convert(value->dtype, from, part->dtype, staging, count);
        tenon_tensor source = {"", part->dtype, 1, &count, NULL, is_staged ? staging : (void *)from};
        status = tn_copy_now(trainer->copying, &source, (char *)part->data + (size_t)first * size,
                             part->memory, error);
    }
    tn_free(staging);
    if (value && value->mapped)
        tn_file_release_pages(value->data, (size_t)total * value_size);
    return status;
}

tenon_status tn_fetch_part(tenon_trainer *trainer, const tenon_tensor *part, tn_dtype dtype,
                           tenon_tensor *out_tensor, tenon_error *error)
{
    void *elements = tn_allocate(tn_tensor_bytes(part));
    tenon_status status = elements ? tn_copy_now(trainer->copying, part, elements, TENON_MEMORY_HOST, error)
                                   : tn_out_of_memory(error);
    if (status != TENON_OK) {
        tn_free(elements);
        return status;
    }
    /* No declared type is wider than the vectors', so this can be done in place. */
    if (dtype != part->dtype)
        convert(part->dtype, elements, dtype, elements, tn_element_count(part->rank, part->shape));
    tenon_tensor copy = {part->name, dtype, part->rank, part->shape, NULL, elements};
    TN_CHECK(tn_tensor_adopt(&copy, tn_free, elements, error));
    *out_tensor = copy;
    return TENON_OK;
}
