/* Weights are laid end to end in large blocks, which saves a GPU many slow allocations and lets the host
 * use huge pages. Blocks grow with the total, so a small model takes little.
 *
 * A process may fork while one of its threads compiles. The child then loses only the room of the weight that
 * was being made, since a weight is remembered last, and the lists change with forks held off. */
#include "device/weights.h"

#include "base/file.h"
#include "base/integer.h"
#include "device/formula.h"

#define WEIGHT_ALIGNMENT 256
#define LARGEST_SHARED_BLOCK ((int64_t)64 << 20)

typedef struct new_entry {
    tn_weights *weights;
    const void *key;
    size_t key_size;
    void *memory;
} new_entry;

void tn_weights_free(tn_weights *weights)
{
    tn_hold_off_forks();
    tn_block *blocks = weights->blocks;
    tn_arena_free(&weights->arena);
    *weights = (tn_weights){weights->device};
    tn_allow_forks();
    tn_pool_give_back_all(&blocks);
}

static tenon_status reserve(tn_weights *weights, size_t bytes, void **out_memory, tenon_error *error)
{
    bytes = (size_t)tn_round_up(tn_max((int64_t)bytes, 1), WEIGHT_ALIGNMENT);
    if (!weights->blocks || weights->blocks->bytes - weights->used_bytes < bytes) {
        /* A whole number of weights like this one, since the layers of a model are alike. */
        int64_t wanted = tn_min((int64_t)weights->total_bytes / 4, LARGEST_SHARED_BLOCK);
        tn_block *block;
        TN_CHECK(tn_pool_take_exactly(&weights->device->pool,
                                      (size_t)tn_max(wanted / (int64_t)bytes, 1) * bytes, &block, error));
        tn_hold_off_forks();
        block->next = weights->blocks;
        weights->blocks = block;
        weights->used_bytes = 0;
        tn_allow_forks();
    }
    *out_memory = (char *)weights->blocks->memory + weights->used_bytes;
    weights->used_bytes += bytes;
    weights->total_bytes += bytes;
    return TENON_OK;
}

static void put_entry(void *argument)
{
    const new_entry *entry = argument;
    tn_map_put(&entry->weights->arena, &entry->weights->entries, entry->key, entry->key_size, entry->memory);
}

static tenon_status remember(new_entry *entry, tenon_error *error)
{
    tn_hold_off_forks();
    tenon_status status = tn_try(&entry->weights->arena, put_entry, entry, error);
    tn_allow_forks();
    return status;
}

size_t tn_constant_bytes(const tn_buffer *buffer)
{
    return (size_t)buffer->count->example * tenon_dtype_size(buffer->value->dtype);
}

/* ---- Telling weights apart ---- */

static tn_value source_of(const tn_buffer *buffer)
{
    return buffer->value->primitive == TN_PRECOMPUTED ? buffer->value->attributes.formula : buffer->value;
}

/* The model's own constants are known by their address, folded ones, which are small, by content, and a
 * formula by all its parts. */
static void add_value(const tn_plan *plan, tn_key *name, tn_value x)
{
    bool is_constant = x->primitive == TN_CONSTANT,
         by_address = is_constant && x->attributes.constant.from_model;
    size_t header[] = {x->primitive, x->dtype, (size_t)x->rank, (size_t)x->input_count, by_address};
    tn_add_to_key(plan->arena, name, header, sizeof header);
    for (int i = 0; i < x->rank + x->size_count; i++)
        tn_add_to_key(
            plan->arena, name,
            &tn_size_resolve(plan->sizes, i < x->rank ? x->dims[i] : x->sizes[i - x->rank])->example,
            sizeof(int64_t));
    if (by_address)
        tn_add_to_key(plan->arena, name, &x->attributes.constant.data, sizeof(void *));
    else if (is_constant)
        tn_add_to_key(plan->arena, name, x->attributes.constant.data,
                      (size_t)tn_static_bytes(plan->sizes, x));
    else
        tn_add_to_key(plan->arena, name, &x->attributes, sizeof x->attributes);
    for (int i = 0; i < x->input_count; i++)
        add_value(plan, name, x->inputs[i]);
}

/* ---- Making forms ---- */

static void release_pages(tn_sizes *sizes, tn_value x)
{
    if (x->primitive == TN_CONSTANT && x->attributes.constant.mapped)
        tn_file_release_pages(x->attributes.constant.data, (size_t)tn_static_bytes(sizes, x));
    for (int i = 0; i < x->input_count; i++)
        release_pages(sizes, x->inputs[i]);
}

/* With no `write`, the form is the buffer as it is. */
static tenon_status make_form(tn_device *device, const tn_plan *plan, const tn_buffer *buffer,
                              tn_weight_writer *write, void *closure, void *memory, tenon_error *error)
{
    tn_value source = source_of(buffer);
    size_t bytes = tn_constant_bytes(buffer);
    if (source->primitive == TN_CONSTANT && write)
        return write(closure, source->attributes.constant.data, memory, error);
    if (source->primitive == TN_CONSTANT && device->memory != TENON_MEMORY_HOST)
        return bytes ? device->methods->upload_weight(device, memory, source->attributes.constant.data, bytes,
                                                      error)
                     : TENON_OK;
    if (!write)
        return tn_compute_formula(device, plan, source, memory, error);

    tn_block *elements;
    TN_CHECK(tn_pool_take_exactly(&device->pool, bytes, &elements, error));
    tenon_status status = tn_compute_formula(device, plan, source, elements->memory, error);
    if (status == TENON_OK)
        status = write(closure, elements->memory, memory, error);
    tn_pool_give_back(elements);
    return status;
}

void *tn_weight_form(tn_weights *weights, const tn_plan *plan, int index, const void *form, size_t form_size,
                     size_t bytes, tn_weight_writer *write, void *closure)
{
    tn_buffer *buffer = &plan->buffers.items[index];
    buffer->read_count--;
    tn_key name = {0};
    add_value(plan, &name, source_of(buffer));
    tn_add_to_key(plan->arena, &name, form, form_size);
    new_entry entry = {weights, name.items, (size_t)name.count};
    entry.memory = tn_map_get(&weights->entries, entry.key, entry.key_size);
    if (entry.memory)
        return entry.memory;

    tenon_error error;
    if (reserve(weights, bytes, &entry.memory, &error) != TENON_OK ||
        make_form(weights->device, plan, buffer, write, closure, entry.memory, &error) != TENON_OK ||
        remember(&entry, &error) != TENON_OK)
        tn_raise_error(plan->arena, &error);
    release_pages(plan->sizes, source_of(buffer));
    return entry.memory;
}

void **tn_place_constants(tn_weights *weights, const tn_plan *plan)
{
    void **places = TN_NEW(plan->arena, void *, plan->buffers.count);
    for (int i = 0; i < plan->buffers.count; i++) {
        const tn_buffer *buffer = &plan->buffers.items[i];
        if (buffer->kind != TN_BUFFER_CONSTANT || buffer->read_count == 0)
            continue;
        places[i] = weights->device->memory == TENON_MEMORY_HOST && buffer->value->primitive == TN_CONSTANT
                        ? (void *)buffer->value->attributes.constant.data
                        : tn_weight_form(weights, plan, i, "", 0, tn_constant_bytes(buffer), NULL, NULL);
    }
    return places;
}
