/* Small inputs for any model. */
#include <stdlib.h>
#include <string.h>

#include "base/tensor.h"
#include "fuzz.h"
#include "onnx/model.h"

#define MOST_ELEMENTS 4096

static tenon_tensor make_tensor(tenon_dtype dtype, int rank, const int64_t *shape)
{
    int64_t count = tn_element_count(rank, shape);
    if (count < 0 || count > MOST_ELEMENTS || !tenon_dtype_size(dtype))
        return (tenon_tensor){0};
    tenon_tensor tensor = {"", dtype, rank};
    tensor.shape = memcpy(malloc((size_t)rank * sizeof *shape), shape, (size_t)rank * sizeof *shape);
    tensor.data = calloc((size_t)count, tenon_dtype_size(dtype));
    return tensor;
}

/* Integers are 0 or 1, which most indices and labels may be. */
static void fill(const tenon_tensor *tensor)
{
    static const char *const strings[] = {"a", "", "two words", "1.5", "\xc3\xa9"};
    for (int64_t i = 0; i < tn_element_count(tensor->rank, tensor->shape); i++) {
        if (tensor->dtype == TENON_STRING)
            ((const char **)tensor->data)[i] = strings[i % TN_COUNT_OF(strings)];
        else if (tn_is_computed(tensor->dtype) && tn_is_float(tensor->dtype))
            tn_scalar_store(tensor->dtype, tensor->data, i, (tn_scalar){.real = (double)(i % 7) / 2 - 0.75});
        else
            ((uint8_t *)tensor->data)[(size_t)i * tenon_dtype_size(tensor->dtype)] = i % 3 == 0;
    }
}

static tenon_tensor make_up(tenon_dtype dtype, int rank, const int64_t *shape)
{
    tenon_tensor tensor = make_tensor(dtype, rank, shape);
    if (tensor.dtype)
        fill(&tensor);
    return tensor;
}

/* A sequence of two tensors, or a map. */
static tenon_tensor make_up_container(const tenon_value_info *input, int64_t length)
{
    tenon_tensor container = {"", input->container, 1, NULL, NULL, calloc(2, sizeof container)};
    container.shape = memcpy(malloc(sizeof length), &(int64_t){2}, sizeof length);
    tenon_tensor *items = container.data;
    items[0] = make_up(input->container == TENON_MAP ? input->key_dtype : input->dtype, 1, &length);
    items[1] = make_up(input->dtype, 1, &length);
    return container;
}

static void add(fuzz_feed *feed, tenon_tensor tensor, const char *name)
{
    tensor.name = name;
    if (tensor.data)
        feed->inputs[feed->count++] = tensor;
}

void fuzz_add_input(fuzz_feed *feed, const tenon_value_info *input, int64_t dynamic)
{
    if (feed->count == FUZZ_MOST_VALUES)
        return;
    int rank = input->rank < 0 ? 1 : input->rank;
    int64_t shape[TN_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        bool is_dynamic = input->rank < 0 || input->shape[axis] < 0;
        shape[axis] = is_dynamic ? dynamic : input->shape[axis];
        feed->has_dynamic_axes |= is_dynamic;
    }
    add(feed,
        input->container ? make_up_container(input, dynamic)
                         : make_up(input->dtype ? input->dtype : TENON_INT64, rank, shape),
        input->name);
}

void fuzz_add_defaults(fuzz_feed *feed, const tenon_model *model)
{
    for (int i = 0; i < model->graph.input_count && feed->count < FUZZ_MOST_VALUES; i++) {
        const tn_onnx_tensor *given = model->graph.inputs[i].initializer;
        if (!given || !given->data || tn_elements_per_byte(given->dtype) != 1)
            continue;
        tenon_tensor tensor = make_tensor(given->dtype, given->rank, given->shape);
        if (!tensor.data)
            continue;
        memcpy(tensor.data, given->data, tn_tensor_bytes(&tensor));
        add(feed, tensor, given->name);
    }
}

static void free_tensor(const tenon_tensor *tensor)
{
    for (int i = 0; (tensor->dtype == TENON_SEQUENCE || tensor->dtype == TENON_MAP) && i < 2; i++)
        free_tensor((const tenon_tensor *)tensor->data + i);
    free((void *)tensor->shape);
    free(tensor->data);
}

void fuzz_free_feed(fuzz_feed *feed)
{
    while (feed->count)
        free_tensor(&feed->inputs[--feed->count]);
}
