/* Reading the tensor in an OrtValue. Element types have ONNX's numbers on both sides. */
#include "base/tensor.h"
#include "ort/graph.h"

tenon_status tn_view_ort_tensor(const OrtValue *value, tenon_tensor *out_tensor, tenon_error *error)
{
    ONNXTensorElementDataType dtype;
    const int64_t *shape;
    size_t rank;
    TN_CHECK(tn_from_ort_status(
        tn_ort->GetTensorElementTypeAndShapeDataReference(value, &dtype, &shape, &rank), error));
    if (rank > TN_MAX_RANK)
        return tn_error(error, TENON_UNSUPPORTED,
                        "a tensor has %zu axes, and Tenon takes at most %d; merge some of them", rank,
                        TN_MAX_RANK);
    *out_tensor = (tenon_tensor){"", (tn_dtype)dtype, (int32_t)rank, shape};
    if (out_tensor->dtype == TENON_STRING)
        return TENON_OK;
    return tn_from_ort_status(tn_ort->GetTensorData(value, (const void **)&out_tensor->data), error);
}

static tenon_status copy_strings(const OrtValue *value, size_t count, const char **strings,
                                 tenon_error *error)
{
    char *text = (char *)(strings + count);
    for (size_t i = 0, length; i < count; i++, text += length + 1) {
        TN_CHECK(tn_from_ort_status(tn_ort->GetStringTensorElementLength(value, i, &length), error));
        TN_CHECK(tn_from_ort_status(tn_ort->GetStringTensorElement(value, length, i, text), error));
        if (memchr(text, 0, length))
            return tn_error(error, TENON_UNSUPPORTED,
                            "a string has a zero byte in it; store binary data as uint8");
        text[length] = '\0';
        strings[i] = text;
    }
    return TENON_OK;
}

tenon_status tn_copy_ort_strings(const OrtValue *value, tenon_tensor *tensor, tenon_error *error)
{
    size_t count = (size_t)tn_element_count(tensor->rank, tensor->shape), length = 0;
    if (count)
        TN_CHECK(tn_from_ort_status(tn_ort->GetStringTensorDataLength(value, &length), error));
    void *strings = tn_allocate(count * (sizeof(char *) + 1) + length);
    if (!strings)
        return tn_out_of_memory(error);
    tenon_status status = copy_strings(value, count, strings, error);
    if (status == TENON_OK)
        tensor->data = strings;
    else
        tn_free(strings);
    return status;
}
