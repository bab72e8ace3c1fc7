/* Reads ValueInfoProto: what a file declares about a value. */
#include <inttypes.h>

#include "base/tensor.h"
#include "onnx/fields.h"
#include "onnx/reader.h"

static void read_declared_shape(tn_arena *arena, tenon_value_info *info, tn_wire message)
{
    int rank = tn_wire_count(message).of[SHAPE_AXIS], axis = 0;
    if (rank > TN_MAX_RANK)
        tn_raise(arena, TENON_UNSUPPORTED,
                 "\"%.200s\" has %d axes, and Tenon takes at most %d; merge some of them", info->name, rank,
                 TN_MAX_RANK);
    int64_t *shape = TN_NEW(arena, int64_t, rank);
    const char **names = TN_NEW(arena, const char *, rank);
    for (tn_wire_field field, part; tn_wire_next(&message, &field);) {
        if (field.number != SHAPE_AXIS)
            continue;
        int64_t size = tn_wire_find(tn_wire_bytes(&field), AXIS_SIZE, &part) ? tn_wire_integer(&part) : -1;
        if (size > TN_MAX_ELEMENTS)
            tn_raise(arena, TENON_INVALID_MODEL,
                     "\"%.200s\" is declared with the impossible size %" PRId64
                     "; download or export the model again",
                     info->name, size);
        shape[axis] = size < 0 ? -1 : size;
        names[axis++] = size < 0 && tn_wire_find(field.value, AXIS_NAME, &part) ? tn_wire_name(&part) : "";
    }
    info->rank = rank;
    info->shape = shape;
    info->dim_names = names;
}

static void read_tensor_type(tn_arena *arena, tenon_value_info *info, tn_wire message)
{
    tn_wire_field field;
    if (tn_wire_find(message, TENSOR_TYPE_DTYPE, &field))
        info->dtype = tn_read_dtype(&field);
    if (tn_wire_find(message, TENSOR_TYPE_SHAPE, &field))
        read_declared_shape(arena, info, tn_wire_bytes(&field));
}

/* Moves on to a type's field `kind`, if it is of that kind. */
static bool enter(tn_wire *type, uint32_t kind)
{
    tn_wire_field field;
    if (!tn_wire_find(*type, kind, &field))
        return false;
    *type = tn_wire_bytes(&field);
    return true;
}

/* Moves on to the type that a container or an optional holds, which may be left out. */
static void enter_held(tn_wire *type, uint32_t number)
{
    if (!enter(type, number))
        type->next = type->end;
}

/* Tenon takes the nestings that operators can make: a tensor, in a map, in a sequence, in an optional, with
 * any of the last three left out. */
static void read_type(tn_arena *arena, tn_onnx_value *value, tn_wire type)
{
    tenon_value_info *info = &value->info;
    tn_wire_field field;
    info->may_be_absent = enter(&type, TYPE_OPTIONAL);
    if (info->may_be_absent)
        enter_held(&type, HELD_TYPE);
    if (enter(&type, TYPE_SEQUENCE)) {
        info->container = TENON_SEQUENCE;
        enter_held(&type, HELD_TYPE);
    }
    if (enter(&type, TYPE_MAP)) {
        info->container = info->container ? info->container : TENON_MAP;
        info->key_dtype = tn_wire_find(type, MAP_KEY_DTYPE, &field) ? tn_read_dtype(&field) : TN_I64;
        enter_held(&type, MAP_VALUE_TYPE);
    }
    if (enter(&type, TYPE_TENSOR))
        read_tensor_type(arena, info, type);
    else if (enter(&type, TYPE_SPARSE_TENSOR))
        value->strange_kind = "sparse tensor";
    else if (enter(&type, TYPE_SEQUENCE) || enter(&type, TYPE_MAP) || enter(&type, TYPE_OPTIONAL))
        value->strange_kind = "nested container";
    if (info->container) {
        value->item_rank = info->rank;
        info->rank = -1;
    }
}

tn_onnx_value tn_read_value(tn_arena *arena, tn_wire message)
{
    tn_onnx_value value = {.info = {.name = "", .rank = -1}, .item_rank = -1};
    tn_wire_field field;
    if (tn_wire_find(message, VALUE_NAME, &field))
        value.info.name = tn_wire_name(&field);
    if (enter(&message, VALUE_TYPE))
        read_type(arena, &value, message);
    return value;
}

typedef struct hint_reading {
    tn_arena *arena;
    tn_wire_field field;
    tn_map *hints;
} hint_reading;

static void read_hint(void *argument)
{
    const hint_reading *job = argument;
    tn_onnx_value value = tn_read_value(job->arena, tn_wire_bytes(&job->field));
    if (value.info.dtype || !tn_map_get_name(job->hints, value.info.name))
        tn_map_put_name(job->arena, job->hints, value.info.name, TN_COPY(job->arena, &value, 1));
}

void tn_read_hints(tn_arena *arena, const tn_onnx_graph *graph, tn_map *hints)
{
    if (graph->hints) {
        *hints = *graph->hints;
        return;
    }
    tn_wire_source source = {arena, graph->source.bytes, graph->source.size};
    hint_reading job = {arena, .hints = hints};
    tenon_error error;
    tn_wire rest = {&source, source.bytes, source.bytes + source.size};
    while (tn_wire_next(&rest, &job.field)) {
        if ((job.field.number == GRAPH_HINT || job.field.number == GRAPH_OUTPUT) &&
            tn_try(arena, read_hint, &job, &error) == TENON_OUT_OF_MEMORY)
            tn_raise_error(arena, &error);
    }
}
