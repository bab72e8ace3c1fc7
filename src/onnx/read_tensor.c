/* Reads TensorProto and SparseTensorProto. Elements stay where they lie in the file whenever the file
 * spells them as memory does. */
#include <inttypes.h>

#include "base/integer.h"
#include "base/tensor.h"
#include "onnx/fields.h"
#include "onnx/reader.h"

/* A few bytes of a file can describe a sparse tensor of any size, so their dense total needs a limit. */
#define MOST_DENSIFIED_BYTES ((size_t)2 << 30)

void tn_refuse_tensor(tn_reader *reader, const tn_onnx_tensor *tensor, tenon_status status,
                      const char *format, ...)
{
    tenon_error error;
    va_list arguments;
    va_start(arguments, format);
    tn_error_list(&error, status, format, arguments);
    va_end(arguments);
    if (*tensor->name)
        tn_error_prepend(&error, "tensor \"%.200s\" ", tensor->name);
    else if (reader->node_name)
        tn_error_prepend(&error, "the tensor of node \"%.200s\" ", reader->node_name);
    else
        tn_error_prepend(&error, "a tensor ");
    tn_raise_error(reader->arena, &error);
}

tn_dtype tn_read_dtype(const tn_wire_field *field)
{
    int64_t number = tn_wire_integer(field);
    return number > 0 && number <= INT32_MAX ? (tn_dtype)number : TENON_UNDEFINED;
}

tenon_option tn_read_entry(const tn_wire_field *entry_field)
{
    tenon_option entry = {"", ""};
    tn_wire message = tn_wire_bytes(entry_field);
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == ENTRY_KEY)
            entry.key = tn_wire_text(&field);
        else if (field.number == ENTRY_VALUE)
            entry.value = tn_wire_text(&field);
    }
    return entry;
}

/* Returns the number of elements. */
static size_t read_shape(tn_reader *reader, tn_onnx_tensor *tensor, tn_wire message, uint32_t number)
{
    size_t rank = tn_wire_count_numbers(message, number, TN_WIRE_VARINT);
    if (rank > TN_MAX_RANK)
        tn_refuse_tensor(reader, tensor, TENON_UNSUPPORTED,
                         "has %zu axes, and Tenon takes at most %d; merge some of them", rank, TN_MAX_RANK);
    int64_t *shape = TN_NEW(reader->arena, int64_t, rank);
    tn_wire_read_numbers(message, number, TN_WIRE_VARINT, shape, sizeof *shape);
    tensor->rank = (int)rank;
    tensor->shape = shape;
    int64_t count = tn_element_count(tensor->rank, shape);
    tn_shape_text text;
    if (count < 0)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "has the impossible shape %s; download or export the file again",
                         tn_format_shape(&text, tensor->rank, shape));
    return (size_t)count;
}

static void require_amount(tn_reader *reader, const tn_onnx_tensor *tensor, size_t held, size_t needed,
                           const char *unit)
{
    tn_shape_text text;
    if (held != needed)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "holds %zu %s, but %s %s takes %zu; download or export the file again", held, unit,
                         tenon_dtype_name(tensor->dtype), tn_format_shape(&text, tensor->rank, tensor->shape),
                         needed);
}

/* The field that holds a type's elements when they are not raw bytes. */
static uint32_t typed_field(tn_dtype dtype)
{
    switch (dtype) {
    case TN_F32: return TENSOR_FLOAT_DATA;
    case TN_F64: return TENSOR_DOUBLE_DATA;
    case TN_I64: return TENSOR_INT64_DATA;
    case TN_U32:
    case TN_U64: return TENSOR_UINT64_DATA;
    default: return TENSOR_INT32_DATA; /* narrow floats as their bits, and packed types a byte at a time */
    }
}

/* The bytes of a field that holds all `size` of them, or NULL. */
static const void *find_whole(tn_wire message, uint32_t number, size_t size)
{
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == number && tn_wire_size(field.value) == size)
            return field.value.next;
    }
    return NULL;
}

static void read_typed_elements(tn_reader *reader, tn_onnx_tensor *tensor, tn_wire message, size_t count)
{
    uint32_t number = typed_field(tensor->dtype);
    tn_wire_type type = tensor->dtype == TN_F32   ? TN_WIRE_FIXED32
                        : tensor->dtype == TN_F64 ? TN_WIRE_FIXED64
                                                  : TN_WIRE_VARINT;
    require_amount(reader, tensor, tn_wire_count_numbers(message, number, type), count, "elements");
    size_t element_size = tenon_dtype_size(tensor->dtype);
    if (type != TN_WIRE_VARINT && (tensor->data = find_whole(message, number, count * element_size))) {
        tensor->mapped = reader->mapped;
        return;
    }
    void *elements = tn_arena_allocate(reader->arena, count, element_size);
    tn_wire_read_numbers(message, number, type, elements, element_size);
    tensor->data = elements;
}

static void read_strings(tn_reader *reader, tn_onnx_tensor *tensor, tn_wire message, size_t count)
{
    require_amount(reader, tensor, (size_t)tn_wire_count(message).of[TENSOR_STRING_DATA], count, "elements");
    const char **next = TN_NEW(reader->arena, const char *, count);
    tensor->data = (const void *)next;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number != TENSOR_STRING_DATA)
            continue;
        *next = tn_wire_text(&field);
        if (strlen(*next++) != tn_wire_size(field.value))
            tn_refuse_tensor(reader, tensor, TENON_UNSUPPORTED,
                             "has a string with a zero byte in it; store binary data as uint8");
    }
}

/* A file may spell true as any byte but 0. */
static void normalise_bools(tn_reader *reader, tn_onnx_tensor *tensor, size_t count)
{
    const uint8_t *bools = tensor->data;
    uint8_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits |= bools[i];
    if (bits <= 1)
        return;
    uint8_t *copy = TN_NEW(reader->arena, uint8_t, count);
    for (size_t i = 0; i < count; i++)
        copy[i] = bools[i] != 0;
    tensor->data = copy;
    tensor->mapped = false;
}

tn_onnx_tensor tn_read_tensor(tn_reader *reader, tn_wire message)
{
    tn_onnx_tensor tensor = {.name = ""};
    tn_wire raw = {0}, rest = message;
    bool external = false, segmented = false;
    for (tn_wire_field field; tn_wire_next(&rest, &field);) {
        switch (field.number) {
        case TENSOR_NAME: tensor.name = tn_wire_name(&field); break;
        case TENSOR_DTYPE: tensor.dtype = tn_read_dtype(&field); break;
        case TENSOR_RAW_DATA: raw = tn_wire_bytes(&field); break;
        case TENSOR_IS_EXTERNAL: external = tn_wire_integer(&field) != 0; break;
        case TENSOR_SEGMENT: segmented = true; break;
        }
    }
    if (tensor.dtype == TENON_UNDEFINED)
        tn_refuse_tensor(reader, &tensor, TENON_INVALID_MODEL,
                         "has no element type; download or export the file again");
    if (segmented)
        tn_refuse_tensor(reader, &tensor, TENON_UNSUPPORTED,
                         "is stored in segments; save it whole, or as external data");
    size_t count = read_shape(reader, &tensor, message, TENSOR_SHAPE);
    size_t element_size = tenon_dtype_size(tensor.dtype);
    if (element_size == 0)
        return tensor;

    count = (size_t)tn_divide_up((int64_t)count, tn_elements_per_byte(tensor.dtype));
    if (tensor.dtype == TENON_STRING) {
        read_strings(reader, &tensor, message, count);
        return tensor;
    }
    if (external && count) {
        tensor.data = tn_read_external_data(reader, &tensor, message, count * element_size);
        tensor.mapped = true;
    } else if (raw.next != raw.end) {
        require_amount(reader, &tensor, tn_wire_size(raw), count * element_size, "bytes");
        tensor.data = raw.next;
        tensor.mapped = reader->mapped;
    } else {
        read_typed_elements(reader, &tensor, message, count);
    }
    if (tensor.dtype == TN_BOOL)
        normalise_bools(reader, &tensor, count);
    if (external)
        tn_map_put(reader->arena, &reader->external_tensors, &message.next, sizeof message.next,
                   TN_COPY(reader->arena, &tensor, 1));
    return tensor;
}

/* Where value `which` goes in the dense tensor. Its index is one flat position, or one for each axis. */
static int64_t dense_position(tn_reader *reader, const tn_onnx_tensor *dense, const tn_onnx_tensor *indices,
                              int64_t which)
{
    int64_t flat_size = tn_element_count(dense->rank, dense->shape), position = 0;
    int rank = indices->rank == 1 ? 1 : dense->rank;
    const int64_t *shape = indices->rank == 1 ? &flat_size : dense->shape;
    for (int axis = 0; axis < rank; axis++) {
        int64_t index = tn_scalar_load(indices->dtype, indices->data, which * rank + axis).integer;
        if (index < 0 || index >= shape[axis])
            tn_refuse_tensor(reader, dense, TENON_INVALID_MODEL,
                             "is sparse, and has the index %" PRId64 " where the size is %" PRId64
                             "; download or export the file again",
                             index, shape[axis]);
        position = position * shape[axis] + index;
    }
    return position;
}

static bool indices_fit(const tn_onnx_tensor *indices, int64_t value_count, int rank)
{
    return tn_is_signed_integer(indices->dtype) &&
           (indices->rank == 1 || (indices->rank == 2 && indices->shape[1] == rank)) &&
           indices->shape[0] == value_count;
}

tn_onnx_tensor tn_read_sparse_tensor(tn_reader *reader, tn_wire message)
{
    tn_onnx_tensor values = {.name = ""}, indices = {0};
    tn_wire rest = message;
    for (tn_wire_field field; tn_wire_next(&rest, &field);) {
        if (field.number == SPARSE_VALUES)
            values = tn_read_tensor(reader, tn_wire_bytes(&field));
        else if (field.number == SPARSE_INDICES)
            indices = tn_read_tensor(reader, tn_wire_bytes(&field));
    }
    tn_onnx_tensor dense = {.name = values.name, .dtype = values.dtype};
    size_t count = read_shape(reader, &dense, message, SPARSE_SHAPE);
    if (values.rank != 1 || (values.shape[0] && !indices_fit(&indices, values.shape[0], dense.rank)))
        tn_refuse_tensor(reader, &dense, TENON_INVALID_MODEL,
                         "is sparse, and its indices do not match its values; download or export the file "
                         "again");
    size_t element_size = tenon_dtype_size(dense.dtype);
    if (element_size == 0 || tn_elements_per_byte(dense.dtype) > 1)
        return dense;

    reader->densified_bytes += count * element_size;
    if (reader->densified_bytes > MOST_DENSIFIED_BYTES)
        tn_refuse_tensor(reader, &dense, TENON_UNSUPPORTED,
                         "is sparse, and Tenon makes at most %zu GiB of sparse tensors dense; store it "
                         "densely, as external data",
                         MOST_DENSIFIED_BYTES >> 30);
    char *elements = tn_arena_allocate(reader->arena, count, element_size);
    for (int64_t i = 0; i < values.shape[0]; i++)
        memcpy(elements + (size_t)dense_position(reader, &dense, &indices, i) * element_size,
               (const char *)values.data + (size_t)i * element_size, element_size);
    dense.data = elements;
    return dense;
}
