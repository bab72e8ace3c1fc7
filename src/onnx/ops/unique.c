/* Unique. The host sorts the items and lists the distinct ones, which a gather then fetches. */
#include "onnx/ops/ordering.h"

typedef struct item_list {
    const tenon_tensor *tensor; /* [count, width] */
    const tn_scalar *numbers;   /* its elements; or NULL if they are strings */
} item_list;

static int compare_elements(const item_list *list, int64_t first, int64_t second)
{
    if (!list->numbers)
        return strcmp(tn_string_at(list->tensor, first), tn_string_at(list->tensor, second));
    tn_dtype dtype = list->tensor->dtype;
    tn_scalar x = list->numbers[first], y = list->numbers[second];
    if (tn_is_float(dtype))
        return tn_compare_reals(x.real, y.real);
    bool is_less = dtype == TN_U64 ? (uint64_t)x.integer < (uint64_t)y.integer : x.integer < y.integer;
    return is_less ? -1 : x.integer != y.integer;
}

static int compare_items(const void *items, int64_t first, int64_t second)
{
    const item_list *list = items;
    int order = 0;
    for (int64_t i = 0, width = list->tensor->shape[1]; i < width && order == 0; i++)
        order = compare_elements(list, first * width + i, second * width + i);
    return order;
}

typedef struct unique_settings {
    bool has_strings, sorts;
} unique_settings;

/* The rows of the host's table, in the order of the operator's outputs. The first holds only the number of
 * distinct items, for which it has room even if there are no items. */
enum { DISTINCT_COUNT, FIRST_PLACES, NUMBERS, OCCURRENCES, ROW_COUNT };

/* From items[count, width] to int64[ROW_COUNT, count + 1]. */
static void list_distinct_items(const tn_host_call *call)
{
    const unique_settings *settings = call->settings;
    const tenon_tensor *x = &call->operands[0];
    int64_t count = x->shape[0], *table = memset(call->result->data, 0, tn_tensor_bytes(call->result));
    tn_scalar *elements = settings->has_strings ? NULL : TN_NEW(call->arena, tn_scalar, count * x->shape[1]);
    for (int64_t i = 0; elements && i < count * x->shape[1]; i++)
        elements[i] = tn_scalar_load(x->dtype, x->data, i);
    item_list list = {x, elements};

    int64_t *order = TN_NEW(call->arena, int64_t, count), *first_equal = TN_NEW(call->arena, int64_t, count);
    for (int64_t i = 0; i < count; i++)
        order[i] = i;
    tn_sort_places(order, first_equal, count, compare_items, &list);
    for (int64_t i = 0; i < count; i++) {
        bool repeats = i > 0 && compare_items(&list, order[i - 1], order[i]) == 0;
        first_equal[order[i]] = repeats ? first_equal[order[i - 1]] : order[i];
    }

    /* In either order, an item comes after the first of its equals. */
    int64_t pitch = count + 1, *numbers = table + NUMBERS * pitch, distinct = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t place = settings->sorts ? order[i] : i;
        if (first_equal[place] == place) {
            table[FIRST_PLACES * pitch + distinct] = place;
            numbers[place] = distinct++;
        }
        numbers[place] = numbers[first_equal[place]];
        table[OCCURRENCES * pitch + numbers[place]]++;
    }
    table[DISTINCT_COUNT * pitch] = distinct;
}

void tn_lower_unique(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = tn_input(b, op, 0), x = tn_codes_of(input);
    if (input->dtype != TENON_STRING)
        tn_check_plain(b, input, "the input");
    if (!tn_attribute(b, op, "axis", TN_ATTRIBUTE_INT))
        x = tn_flatten(b, x);
    int axis = tn_attribute_axis(b, op, 0, x->rank);
    tn_size count = x->dims[axis],
            width = tn_size_of_axes(s, x, tn_axes_between(0, x->rank) & ~TN_AXIS(axis));
    tn_value items = tn_reshape(b, tn_move_axis(b, x, axis, 0), &(tn_shape){2, {count, width}});

    unique_settings settings = {input->dtype == TENON_STRING, tn_attribute_int(b, op, "sorted", 1) != 0};
    tn_host_work work = {"unique", list_distinct_items, TN_COPY(b->arena, &settings, 1)};
    tn_value table = tn_host(b, work, &items, 1, TN_I64,
                             &(tn_shape){2, {tn_size_constant(s, ROW_COUNT), tn_size_plus(s, count, 1)}});
    tn_value rows[ROW_COUNT];
    for (int row = 0; row < ROW_COUNT; row++)
        rows[row] = tn_pick(b, table, 0, tn_size_constant(s, row));
    tn_size distinct = tn_length_found(b, tn_pick(b, rows[DISTINCT_COUNT], 0, s->zero), count);
    for (int row = FIRST_PLACES; row < ROW_COUNT; row++) {
        rows[row] = tn_slice(b, rows[row], 0, s->zero, 1, row == NUMBERS ? count : distinct);
        tn_set_output(op, row, rows[row]);
    }
    tn_set_output(op, 0, tn_coded(b, input->dtype, tn_take(b, x, rows[FIRST_PLACES], axis)));
}
