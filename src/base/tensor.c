#include "base/tensor.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/integer.h"

typedef struct tensor_owner {
    void (*release)(void *holder);
    void *holder;
    int64_t shape[TN_MAX_RANK];
    char name[];
} tensor_owner;

int64_t tn_element_count(int rank, const int64_t *shape)
{
    int64_t count = 1;
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0)
            return -1;
        empty |= shape[axis] == 0;
        count = tn_saturating_multiply(count, tn_max(shape[axis], 1));
    }
    return count > TN_MAX_ELEMENTS ? -1 : empty ? 0 : count;
}

size_t tn_tensor_bytes(const tenon_tensor *tensor)
{
    return (size_t)tn_element_count(tensor->rank, tensor->shape) * tenon_dtype_size(tensor->dtype);
}

bool tn_tensor_is_dense(const tenon_tensor *tensor)
{
    if (!tensor->strides || tn_tensor_bytes(tensor) == 0)
        return true;
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride)
            return false;
        stride *= tensor->shape[axis];
    }
    return true;
}

/* Copies the part that starts at `from` and spans `axis` and all later axes; returns where it ends. */
static char *pack_axis(const tenon_tensor *tensor, int axis, const char *from, char *to)
{
    int64_t size = (int64_t)tenon_dtype_size(tensor->dtype);
    if (axis == tensor->rank || (axis == tensor->rank - 1 && tensor->strides[axis] == 1)) {
        size_t bytes = (size_t)(axis == tensor->rank ? size : size * tensor->shape[axis]);
        return (char *)memcpy(to, from, bytes) + bytes;
    }
    for (int64_t i = 0; i < tensor->shape[axis]; i++)
        to = pack_axis(tensor, axis + 1, from + i * tensor->strides[axis] * size, to);
    return to;
}

void tn_tensor_pack(const tenon_tensor *tensor, void *dense)
{
    if (!tn_tensor_is_dense(tensor))
        pack_axis(tensor, 0, tensor->data, dense);
    else if (tn_tensor_bytes(tensor))
        memcpy(dense, tensor->data, tn_tensor_bytes(tensor));
}

size_t tn_text_bytes(const tenon_tensor *strings)
{
    int64_t bytes = 0;
    for (int64_t i = 0, count = tn_element_count(strings->rank, strings->shape); i < count; i++)
        bytes = tn_saturating_add(bytes, (int64_t)strlen(tn_string_at(strings, i)) + 1);
    return (size_t)bytes;
}

void tn_move_strings(const tenon_tensor *strings, char *text)
{
    for (int64_t i = 0, count = tn_element_count(strings->rank, strings->shape); i < count; i++) {
        const char *string = tn_string_at(strings, i);
        size_t bytes = strlen(string) + 1;
        ((const char **)strings->data)[i] = memcpy(text, string, bytes);
        text += bytes;
    }
}

void *tn_copy_elements(const tenon_tensor *tensor)
{
    size_t bytes = tn_tensor_bytes(tensor);
    bool has_text = tensor->dtype == TENON_STRING;
    tenon_tensor copy = {"", tensor->dtype, tensor->rank, tensor->shape};
    copy.data = tn_allocate(bytes + (has_text ? tn_text_bytes(tensor) : 0));
    if (copy.data)
        tn_tensor_pack(tensor, copy.data);
    if (copy.data && has_text)
        tn_move_strings(&copy, (char *)copy.data + bytes);
    return copy.data;
}

const char *tn_format_shape(tn_shape_text *text, int rank, const int64_t *shape)
{
    char *next = text->text, *end = next + sizeof text->text;
    *next++ = '[';
    for (int axis = 0; axis < rank; axis++)
        next += snprintf(next, (size_t)(end - next), "%s%" PRId64, axis ? ", " : "", shape[axis]);
    snprintf(next, (size_t)(end - next), "]");
    return text->text;
}

tenon_status tn_tensor_adopt(tenon_tensor *tensor, void (*release)(void *holder), void *holder,
                             tenon_error *error)
{
    size_t name_bytes = strlen(tensor->name) + 1;
    tensor_owner *owner = tn_allocate(sizeof *owner + name_bytes);
    if (!owner) {
        release(holder);
        return tn_out_of_memory(error);
    }
    owner->release = release;
    owner->holder = holder;
    for (int axis = 0; axis < tensor->rank; axis++)
        owner->shape[axis] = tensor->shape[axis];
    tensor->name = memcpy(owner->name, tensor->name, name_bytes);
    tensor->shape = owner->shape;
    tensor->owner = owner;
    return TENON_OK;
}

void tenon_tensor_free(tenon_tensor *tensor)
{
    if (!tensor || !tensor->owner)
        return;
    tensor_owner *owner = tensor->owner;
    owner->release(owner->holder);
    tn_free(owner);
    *tensor = (tenon_tensor){0};
}

bool tn_has_type_and_shape(const tenon_tensor *tensor, const tenon_tensor *like)
{
    bool same = tensor->dtype == like->dtype && tensor->rank == like->rank;
    for (int axis = 0; same && axis < like->rank; axis++)
        same = tensor->shape[axis] == like->shape[axis];
    return same;
}
