/* Sequences, maps and optionals at the edge of a run: the caller's are taken apart into the tensors that
 * onnx/interface.c lists, and those that a run gives are put together. */
#include "base/integer.h"
#include "base/tensor.h"
#include "runtime/context.h"

/* ---- Inputs ---- */

typedef struct container_input {
    tn_arena *arena;
    const tn_device *device;
    const tn_onnx_value *declared;
    const tenon_tensor *items;
    int64_t count;
    tenon_tensor *parts;
} container_input;

static _Noreturn void refuse(const container_input *c, const char *fault)
{
    tn_raise(c->arena, TENON_INVALID_ARGUMENT, "input \"%.200s\" %s", c->declared->info.name, fault);
}

static void check_item(const container_input *c, tenon_tensor item, tn_dtype dtype)
{
    tenon_error error;
    item.name = c->declared->info.name;
    if (item.memory != TENON_MEMORY_HOST)
        refuse(c, "holds a tensor that is not on the host; copy it there");
    if (item.dtype != dtype)
        refuse(c, tn_format(c->arena, "holds %s, but the model takes %s there; convert it",
                            tenon_dtype_name(item.dtype), tenon_dtype_name(dtype)));
    if (tn_check_tensor(c->device, "an item of input", &item, &error) != TENON_OK)
        tn_raise_error(c->arena, &error);
}

static tenon_tensor new_tensor(tn_arena *arena, tn_dtype dtype, int rank, const int64_t *shape)
{
    int64_t count = tn_element_count(rank, shape);
    void *data = tn_arena_allocate(arena, count < 0 ? SIZE_MAX : (size_t)count, tenon_dtype_size(dtype));
    return (tenon_tensor){"", dtype, rank, TN_COPY(arena, shape, rank), NULL, data};
}

static void pack_sequence(const container_input *c)
{
    tn_dtype dtype = c->declared->info.dtype ? c->declared->info.dtype
                     : c->count              ? c->items[0].dtype
                                             : TN_F32;
    bool goes_by_declaration = c->count == 0 && c->declared->item_rank >= 0;
    int64_t total = 0, least = goes_by_declaration ? c->declared->item_rank : TN_NO_RANK;
    int64_t most = goes_by_declaration ? least : 0;
    for (const tenon_tensor *item = c->items; item < c->items + c->count; item++) {
        check_item(c, *item, dtype);
        total = tn_saturating_add(total, tn_element_count(item->rank, item->shape));
        least = tn_min(least, item->rank);
        most = tn_max(most, item->rank);
    }
    int64_t columns = TN_FIRST_SIZE_COLUMN + most, start = 0;
    c->parts[TN_ELEMENTS_PART] = new_tensor(c->arena, dtype, 1, &total);
    c->parts[TN_INDEX_PART] = new_tensor(c->arena, TN_I64, 2, (int64_t[]){c->count, columns});
    c->parts[TN_NOTE_PART] = new_tensor(c->arena, TN_I64, 1, &(int64_t){2});
    memcpy(c->parts[TN_NOTE_PART].data, (int64_t[]){least, most}, 2 * sizeof(int64_t));
    int64_t *row = c->parts[TN_INDEX_PART].data;
    for (const tenon_tensor *item = c->items; item < c->items + c->count; item++, row += columns) {
        tn_tensor_pack(item,
                       (char *)c->parts[TN_ELEMENTS_PART].data + (size_t)start * tenon_dtype_size(dtype));
        row[TN_START_COLUMN] = start;
        row[TN_RANK_COLUMN] = item->rank;
        for (int axis = 0; axis < item->rank; axis++)
            row[TN_FIRST_SIZE_COLUMN + axis] = item->shape[axis];
        start += tn_element_count(item->rank, item->shape);
    }
}

static void split_map(const container_input *c)
{
    if (c->count != 2)
        refuse(c, "is a map, which must hold two tensors: its keys and its values");
    check_item(c, c->items[0], c->declared->info.key_dtype);
    check_item(c, c->items[1], c->declared->info.dtype ? c->declared->info.dtype : c->items[1].dtype);
    if (c->items[0].rank != 1 || c->items[1].rank != 1 || c->items[0].shape[0] != c->items[1].shape[0])
        refuse(c, "is a map, whose keys and values must be vectors of one length");
    c->parts[TN_ELEMENTS_PART] = c->items[1];
    c->parts[TN_INDEX_PART] = c->items[0];
}

static void add_container(tn_arena *arena, const tenon_program *program, const tn_onnx_value *declared,
                          const tenon_tensor *input, tn_tensors *all)
{
    tenon_tensor parts[TN_PART_COUNT] = {{0}};
    container_input c = {arena, program->device, declared, input->data, 0, parts};
    if (input->dtype != declared->info.container)
        refuse(&c, tn_format(arena, "is %s, but the model takes a %s; put it in one",
                             tenon_dtype_name(input->dtype), tenon_dtype_name(declared->info.container)));
    if (input->rank != 1 || !input->shape || input->shape[0] < 0 || (input->shape[0] && !input->data) ||
        input->strides || input->memory != TENON_MEMORY_HOST)
        refuse(&c, "is a container, which must be a dense vector of tensors on the host");
    c.count = input->shape[0];
    (input->dtype == TENON_SEQUENCE ? pack_sequence : split_map)(&c);
    for (int part = 0; part < TN_PART_COUNT && parts[part].dtype; part++) {
        parts[part].name =
            (part ? &program->model->graph.inputs[declared->partner + part - 1] : declared)->info.name;
        TN_PUSH(arena, all, parts[part]);
    }
}

static const tn_onnx_value *find_visible(tn_arena *arena, const tenon_program *program, bool is_input,
                                         const char *name)
{
    int index;
    tenon_error error;
    if (tn_find_value(program, is_input, name, &index, &error) != TENON_OK)
        tn_raise_error(arena, &error);
    return &(is_input ? program->model->graph.inputs : program->model->graph.outputs)[index];
}

tn_tensors tn_take_inputs_apart(tn_arena *arena, const tenon_program *program, const tenon_tensor *inputs,
                                size_t count)
{
    tn_tensors all = {0};
    for (size_t i = 0; i < count; i++) {
        const tn_onnx_value *declared = find_visible(arena, program, true, inputs[i].name);
        if (declared->info.may_be_absent && inputs[i].dtype == TENON_UNDEFINED)
            continue;
        if (declared->info.container)
            add_container(arena, program, declared, &inputs[i], &all);
        else
            TN_PUSH(arena, &all, inputs[i]);
    }
    return all;
}

/* ---- Outputs ---- */

/* All that a container owns. Its items point into its parts. */
typedef struct holder {
    tenon_tensor parts[TN_NOTE_PART];
    tenon_tensor items[];
} holder;

static void release_holder(void *opaque)
{
    holder *own = opaque;
    for (int part = 0; part < TN_NOTE_PART; part++)
        tenon_tensor_free(&own->parts[part]);
    tn_free(own);
}

static tenon_tensor item_of(const tenon_tensor *elements, int64_t start, int rank, const int64_t *shape)
{
    void *data = (char *)elements->data + (size_t)start * tenon_dtype_size(elements->dtype);
    return (tenon_tensor){"", elements->dtype, rank, shape, NULL, data};
}

/* A map's two vectors. */
static void list_pairs(const holder *own, int64_t map, tenon_tensor *pair)
{
    const tenon_tensor *keys = &own->parts[TN_INDEX_PART];
    pair[0] = item_of(keys, 0, 1, keys->shape);
    pair[1] = item_of(&own->parts[TN_ELEMENTS_PART], map * keys->shape[0], 1, keys->shape);
}

/* Takes over the first two parts. */
static tenon_status make_container(const tenon_value_info *declared, tenon_tensor *parts, tenon_tensor *out,
                                   tenon_error *error)
{
    static const int64_t two = 2;
    bool is_map = declared->container == TENON_MAP, holds_maps = !is_map && declared->key_dtype;
    int64_t count = is_map ? 2 : parts[holds_maps ? TN_ELEMENTS_PART : TN_INDEX_PART].shape[0];
    holder *own = tn_allocate(sizeof *own + (size_t)count * (holds_maps ? 3 : 1) * sizeof(tenon_tensor));
    if (!own)
        return tn_out_of_memory(error);
    memcpy(own->parts, parts, sizeof own->parts);
    memset(parts, 0, sizeof own->parts);
    const tenon_tensor *table = &own->parts[TN_INDEX_PART];
    if (is_map)
        list_pairs(own, 0, own->items);
    for (int64_t i = 0; holds_maps && i < count; i++) {
        own->items[i] = (tenon_tensor){"", TENON_MAP, 1, &two, NULL, &own->items[count + 2 * i]};
        list_pairs(own, i, own->items[i].data);
    }
    for (int64_t i = 0; !declared->key_dtype && i < count; i++) {
        const int64_t *row = (const int64_t *)table->data + i * table->shape[1];
        own->items[i] = item_of(&own->parts[TN_ELEMENTS_PART], row[TN_START_COLUMN], (int)row[TN_RANK_COLUMN],
                                row + TN_FIRST_SIZE_COLUMN);
    }
    tenon_tensor container = {declared->name, declared->container, 1, &count, NULL, own->items};
    TN_CHECK(tn_tensor_adopt(&container, release_holder, own, error));
    *out = container;
    return TENON_OK;
}

typedef struct run {
    tn_arena arena;
    tenon_context *context;
    const tenon_tensor *inputs;
    size_t input_count, output_count;
    const tenon_tensor *wanted;
    tn_tensors parts;
    tenon_tensor *results;
} run;

static void ask_for_parts(run *job, const tenon_tensor *wanted)
{
    const tenon_program *program = job->context->program;
    const tn_onnx_value *declared = find_visible(&job->arena, program, false, wanted->name);
    if (tn_has_parts(declared) && wanted->data)
        tn_raise(&job->arena, TENON_INVALID_ARGUMENT,
                 "output \"%.200s\" is not just a tensor; let Tenon allocate it", wanted->name);
    TN_PUSH(&job->arena, &job->parts, *wanted);
    job->parts.items[job->parts.count - 1].owner = NULL;
    if (declared->info.container)
        job->parts.items[job->parts.count - 1].memory = TENON_MEMORY_HOST;
    for (int part = TN_INDEX_PART; tn_has_parts(declared) && part < TN_PART_COUNT; part++)
        TN_PUSH(&job->arena, &job->parts,
                (tenon_tensor){program->model->graph.outputs[declared->partner + part - 1].info.name});
}

static void run_parts(void *argument)
{
    run *job = argument;
    const tenon_program *program = job->context->program;
    tn_tensors inputs = tn_take_inputs_apart(&job->arena, program, job->inputs, job->input_count);
    job->results = TN_NEW(&job->arena, tenon_tensor, job->output_count);
    for (size_t i = 0; i < job->output_count; i++)
        ask_for_parts(job, &job->wanted[i]);
    tenon_error error;
    tenon_status status = tn_run_tensors(job->context, inputs.items, (size_t)inputs.count, job->parts.items,
                                         (size_t)job->parts.count, &error);
    tenon_tensor *parts = job->parts.items;
    for (size_t i = 0; status == TENON_OK && i < job->output_count; i++) {
        const tn_onnx_value *declared = tn_map_get_name(&program->output_names, job->wanted[i].name);
        if (tn_has_parts(declared) && !*(const uint8_t *)parts[TN_NOTE_PART].data) {
            job->results[i].name = job->wanted[i].name;
        } else if (declared->info.container) {
            status = make_container(&declared->info, parts, &job->results[i], &error);
        } else {
            job->results[i] = *parts;
            parts->owner = NULL;
        }
        parts += tn_has_parts(declared) ? TN_PART_COUNT : 1;
    }
    if (status != TENON_OK)
        tn_raise_error(&job->arena, &error);
}

tenon_status tn_run_with_parts(tenon_context *context, const tenon_tensor *inputs, size_t input_count,
                               tenon_tensor *outputs, size_t output_count, tenon_error *error)
{
    run job = {{0}, context, inputs, input_count, output_count, outputs};
    tenon_status status = tn_try(&job.arena, run_parts, &job, error);
    for (size_t i = 0; job.results && i < output_count; i++) {
        if (status != TENON_OK)
            tenon_tensor_free(&job.results[i]);
        else if (!outputs[i].data)
            outputs[i] = job.results[i];
    }
    for (int i = 0; i < job.parts.count; i++)
        tenon_tensor_free(&job.parts.items[i]);
    tn_arena_free(&job.arena);
    return status;
}
