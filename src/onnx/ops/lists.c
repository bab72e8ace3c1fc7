/* Lists that a node keeps in its attributes, and looking elements up in them. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "onnx/ops/classical.h"

/* ---- Reading ---- */

tn_items tn_float_items(tn_builder *b, const tn_operation *op, const char *name)
{
    const tn_onnx_attribute *list = tn_attribute(b, op, name, TN_ATTRIBUTE_FLOATS);
    return (tn_items){name, TN_F32, list ? list->count : 0, list ? list->floats : NULL};
}

tn_items tn_integer_items(tn_builder *b, const tn_operation *op, const char *name)
{
    tn_integer_operand list = tn_attribute_integers(b, op, name);
    return (tn_items){name, TN_I64, list.count, list.items};
}

tn_items tn_string_items(tn_builder *b, const tn_operation *op, const char *name)
{
    const tn_onnx_attribute *list = tn_attribute(b, op, name, TN_ATTRIBUTE_STRINGS);
    return (tn_items){name, TENON_STRING, list ? list->count : 0, list ? (const void *)list->strings : NULL};
}

tn_items tn_tensor_items(tn_builder *b, const tn_operation *op, const char *name)
{
    const tn_onnx_attribute *attribute = tn_attribute(b, op, name, TN_ATTRIBUTE_TENSOR);
    if (!attribute)
        return (tn_items){name, TN_F32};
    const tn_onnx_tensor *tensor = attribute->tensor;
    tn_dtype dtype = tensor->dtype == TENON_STRING ? TENON_STRING : tn_checked_dtype(b, tensor->dtype);
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    tn_checked_range(b, count, 0, INT32_MAX, tn_format(b->arena, "the length of %s", name));
    return (tn_items){name, dtype, (int)count, tensor->data};
}

tn_items tn_either_items(tn_builder *b, tn_items first, tn_items second)
{
    if (first.count && second.count)
        tn_fail(b, TENON_INVALID_MODEL, "it has both %s and %s; give only one of them", first.name,
                second.name);
    return second.count ? second : first;
}

tn_items tn_required_items(tn_builder *b, const tn_operation *op, const char *strings, const char *integers,
                           const char *floats)
{
    tn_items items = tn_string_items(b, op, strings);
    items = tn_either_items(b, items, tn_integer_items(b, op, integers));
    if (floats)
        items = tn_either_items(b, items, tn_float_items(b, op, floats));
    if (!items.count)
        tn_fail(b, TENON_INVALID_MODEL, "it has nothing in %s%s%s or %s; give one of them", strings,
                floats ? ", " : "", floats ? floats : "", integers);
    return items;
}

tn_items tn_counted_items(tn_builder *b, tn_items items, int64_t count)
{
    if (items.count != count)
        tn_fail(b, TENON_INVALID_MODEL, "%s must have %" PRId64 " item%s, but has %d; export the model again",
                items.name, count, count == 1 ? "" : "s", items.count);
    return items;
}

const char *tn_string_item(tn_items items, int64_t index)
{
    const char *string = ((const char *const *)items.data)[index];
    return string ? string : "";
}

double tn_real_item(tn_items items, int64_t index)
{
    return tn_scalar_cast(tn_scalar_load(items.dtype, items.data, index), items.dtype, TN_F64).real;
}

int64_t tn_integer_item(tn_items items, int64_t index)
{
    return tn_scalar_cast(tn_scalar_load(items.dtype, items.data, index), items.dtype, TN_I64).integer;
}

tn_value tn_items_vector(tn_builder *b, tn_items items)
{
    tn_dtype dtype = tn_code_dtype(items.dtype);
    if (!items.count)
        return tn_coded(b, items.dtype, tn_zeros(b, dtype, &(tn_shape){1, {b->sizes->zero}}));
    return tn_coded(b, items.dtype, tn_weight(b, dtype, 1, &(int64_t){items.count}, items.data, false));
}

tn_value tn_take_items(tn_builder *b, tn_value vector, tn_value places)
{
    return tn_coded(b, vector->dtype, tn_take(b, tn_codes_of(vector), places, 0));
}

/* ---- Looking up strings, in a hash map on the host ---- */

typedef struct string_index {
    tn_map places; /* to int64s */
    int64_t missing;
} string_index;

static void look_up_strings(const tn_host_call *call)
{
    const string_index *index = call->settings;
    int64_t *places = call->result->data;
    for (int64_t i = 0, count = tn_count_of(call->result); i < count; i++) {
        const int64_t *found = tn_map_get_name(&index->places, tn_string_at(call->operands, i));
        places[i] = found ? *found : index->missing;
    }
}

static tn_value find_strings(tn_builder *b, tn_value x, tn_items keys)
{
    string_index *index = TN_NEW(b->arena, string_index, 1);
    int64_t *places = TN_NEW(b->arena, int64_t, keys.count);
    index->missing = keys.count;
    for (int i = 0; i < keys.count; i++) {
        places[i] = i;
        tn_map_put_name(b->arena, &index->places, tn_string_item(keys, i), &places[i]);
    }
    tn_shape shape = tn_shape_of(x);
    return tn_host(b, (tn_host_work){"look_up_strings", look_up_strings, index}, &x, 1, TN_I64, &shape);
}

/* ---- Looking up numbers, by a binary search that is written out as a formula ---- */

/* One of `real` and `integer` is 0 in all of a list's keys. */
typedef struct number_key {
    double real;
    int64_t integer, place;
} number_key;

static int compare_keys(const void *first, const void *second)
{
    const number_key *x = first, *y = second;
    if (x->real != y->real)
        return x->real < y->real ? -1 : 1;
    if (x->integer != y->integer)
        return x->integer < y->integer ? -1 : 1;
    return (x->place > y->place) - (x->place < y->place);
}

/* The place in `sorted` of the last element that is at most x, or 0. */
static tn_value search(tn_builder *b, tn_value x, tn_value sorted, int64_t count)
{
    tn_shape shape = tn_shape_of(x);
    tn_value low = tn_zeros(b, TN_I64, &shape);
    for (int64_t left = count; left > 1; left -= left / 2) {
        tn_value middle = tn_binary(b, TN_ADD, low, tn_integer(b, TN_I64, left / 2));
        low = tn_select(b, tn_binary(b, TN_LESS_EQUAL, tn_take(b, sorted, middle, 0), x), middle, low);
    }
    return low;
}

static tn_value find_numbers(tn_builder *b, tn_value x, tn_items keys)
{
    bool is_real = tn_is_float(keys.dtype);
    number_key *order = TN_NEW(b->arena, number_key, keys.count);
    int64_t count = 0, place_of_nan = keys.count;
    for (int i = 0; i < keys.count; i++) {
        number_key key = {is_real ? tn_real_item(keys, i) : 0, is_real ? 0 : tn_integer_item(keys, i), i};
        if (isnan(key.real))
            place_of_nan = i;
        else
            order[count++] = key;
    }
    qsort(order, (size_t)count, sizeof *order, compare_keys);
    tn_scalar *sorted = TN_NEW(b->arena, tn_scalar, count);
    int64_t *places = TN_NEW(b->arena, int64_t, count);
    for (int64_t i = 0; i < count; i++) {
        sorted[i] = is_real ? (tn_scalar){.real = order[i].real} : (tn_scalar){.integer = order[i].integer};
        places[i] = order[i].place;
    }

    x = tn_cast(b, x, is_real ? TN_F64 : TN_I64);
    tn_shape shape = tn_shape_of(x);
    tn_value found = tn_broadcast_to(b, tn_integer(b, TN_I64, keys.count), &shape);
    if (count) {
        tn_value table = tn_constant(b, x->dtype, 1, &count, sorted), nearest = search(b, x, table, count);
        tn_value is_key = tn_binary(b, TN_EQUAL, tn_take(b, table, nearest, 0), x);
        found =
            tn_select(b, is_key, tn_take(b, tn_constant(b, TN_I64, 1, &count, places), nearest, 0), found);
    }
    if (place_of_nan == keys.count)
        return found;
    tn_value is_nan = tn_unary(b, TN_IS_NAN, x);
    return tn_select(b, is_nan, tn_integer(b, TN_I64, place_of_nan), found);
}

tn_value tn_look_up(tn_builder *b, tn_value x, tn_items keys)
{
    bool is_alike = x->dtype == keys.dtype || (tn_is_float(x->dtype) && tn_is_float(keys.dtype)) ||
                    (tn_is_integer(x->dtype) && tn_is_integer(keys.dtype));
    if (!is_alike)
        tn_fail(b, TENON_INVALID_MODEL, "it looks for %s in %s, whose type is %s; add a Cast before it",
                tn_describe(b, x), keys.name, tenon_dtype_name(keys.dtype));
    return keys.dtype == TENON_STRING ? find_strings(b, x, keys) : find_numbers(b, x, keys);
}
