/* Loads and saves single values: tensors as TensorProto or in NumPy's formats, and ONNX's sequences and
 * optionals. */
#include "base/integer.h"
#include "onnx/fields.h"
#include "onnx/npy.h"
#include "onnx/npz.h"
#include "onnx/reader.h"

typedef struct tensor_loading {
    tn_arena arena;
    const char *path;
    const tenon_value_info *declared;
    tn_file file;
    tn_files external_files;
    tenon_tensor stored; /* which may lie in the file */
} tensor_loading;

static tenon_tensor read_tensor_proto(tn_reader *reader, tn_wire message)
{
    tn_onnx_tensor read = tn_read_tensor(reader, message);
    if (!read.data)
        tn_refuse_tensor(reader, &read, TENON_UNSUPPORTED,
                         "has the type %s, which Tenon lacks; save real numbers, bools or strings",
                         tenon_dtype_name(read.dtype));
    tenon_tensor tensor = {read.name, read.dtype, read.rank, read.shape, NULL, (void *)read.data};
    int per_byte = tn_elements_per_byte(read.dtype), bits = 8 / per_byte;
    if (per_byte == 1)
        return tensor;
    size_t count = tn_tensor_bytes(&tensor);
    uint8_t *codes = tensor.data = TN_NEW(reader->arena, uint8_t, count);
    for (size_t i = 0; i < count; i++)
        codes[i] =
            ((const uint8_t *)read.data)[i / (size_t)per_byte] >> (i % (size_t)per_byte * (size_t)bits) &
            ((1 << bits) - 1);
    return tensor;
}

static tenon_tensor read_sequence_proto(tn_reader *reader, tn_wire message)
{
    int64_t *count = TN_NEW(reader->arena, int64_t, 1);
    tenon_tensor *items = TN_NEW(reader->arena, tenon_tensor, tn_wire_count(message).of[CONTAINER_TENSOR]);
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == CONTAINER_TENSOR)
            items[(*count)++] = read_tensor_proto(reader, tn_wire_bytes(&field));
    }
    return (tenon_tensor){"", TENON_SEQUENCE, 1, count, NULL, items};
}

static tenon_tensor read_proto(tn_reader *reader, const tenon_value_info *declared, tn_wire message)
{
    if (declared->key_dtype)
        tn_raise(reader->arena, TENON_UNSUPPORTED,
                 "Tenon reads no maps from files; pass them from Python or C");
    tn_wire_field field;
    if (declared->may_be_absent) {
        if (!tn_wire_find(message, declared->container ? CONTAINER_SEQUENCE : CONTAINER_TENSOR, &field))
            return (tenon_tensor){""};
        message = tn_wire_bytes(&field);
    }
    return (declared->container ? read_sequence_proto : read_tensor_proto)(reader, message);
}

static void read_stored_tensor(void *argument)
{
    tensor_loading *job = argument;
    tn_arena *arena = &job->arena;
    if (tn_is_npy(job->file)) {
        job->stored = tn_npy_read(arena, job->file);
        return;
    }
    if (tn_is_zip(job->file)) {
        const char *name = job->declared->name;
        job->stored = tn_npz_read(arena, job->file, name && *name && !job->declared->container ? name : NULL);
        return;
    }
    tn_reader reader = {.arena = arena, .path = job->path, .files = &job->external_files};
    reader.folder = tn_folder_of(arena, job->path);
    tn_wire_source source = {arena, job->file.bytes, job->file.size};
    job->stored = read_proto(&reader, job->declared, tn_wire_open(&source));
}

/* The list ends with one that has no owner. */
static void free_items(void *items)
{
    for (tenon_tensor *item = items; item->owner; item++)
        tenon_tensor_free(item);
    tn_free(items);
}

static tenon_status copy_out(tenon_tensor tensor, tenon_tensor *out_tensor, tenon_error *error)
{
    if (tensor.dtype == TENON_UNDEFINED) {
        *out_tensor = tensor;
        return TENON_OK;
    }
    bool is_sequence = tensor.dtype == TENON_SEQUENCE;
    const tenon_tensor *items = tensor.data;
    size_t size = tn_tensor_bytes(&tensor);
    uint8_t *bytes = tensor.data = is_sequence
                                       ? tn_allocate_zeroed((size_t)(tensor.shape[0] + 1) * sizeof tensor)
                                       : tn_copy_elements(&tensor);
    if (!bytes)
        return tn_out_of_memory(error);
    for (size_t i = 0; tensor.dtype == TN_BOOL && i < size; i++)
        bytes[i] = bytes[i] != 0;
    tensor.strides = NULL;
    TN_CHECK(tn_tensor_adopt(&tensor, is_sequence ? free_items : tn_free, bytes, error));
    for (int64_t i = 0; is_sequence && i < tensor.shape[0]; i++) {
        if (copy_out(items[i], (tenon_tensor *)tensor.data + i, error) != TENON_OK) {
            tenon_tensor_free(&tensor);
            return TENON_OUT_OF_MEMORY;
        }
    }
    *out_tensor = tensor;
    return TENON_OK;
}

static bool is_named_as_proto(const char *path)
{
    const char *extension = strrchr(path, '.');
    return extension && strcmp(extension, ".pb") == 0;
}

static tenon_status explain_failure(const tensor_loading *job, tenon_status status, tenon_error *error)
{
    const char *remedy = "make an array of it, and save that with numpy.save";
    const tn_other_format *other = tn_find_other_format(job->file);
    bool is_numpy = tn_is_npy(job->file) || (tn_is_zip(job->file) && !tn_is_pytorch_archive(job->file));
    if (!is_numpy && other)
        status = tn_error(error, TENON_INVALID_ARGUMENT, "this is not a .npy or .pb tensor but %s; %s",
                          other->name, other->is_wrapping ? other->remedy : remedy);
    else if (status == TENON_INVALID_MODEL && job->file.size && !is_named_as_proto(job->path))
        tn_error(error, status, "this is not a .npy or .pb tensor; %s", remedy);
    /* The wire reader blames the model, but here it was given an input. */
    if (status == TENON_INVALID_MODEL)
        status = TENON_INVALID_ARGUMENT;
    if (error)
        error->status = status;
    tn_error_prepend(error, "%.300s: ", job->path);
    return status;
}

tenon_status tenon_tensor_load(const char *path, tenon_tensor *out_tensor, tenon_error *error)
{
    return tenon_value_load(path, &(tenon_value_info){""}, out_tensor, error);
}

tenon_status tenon_value_load(const char *path, const tenon_value_info *value, tenon_tensor *out_tensor,
                              tenon_error *error)
{
    if (out_tensor)
        *out_tensor = (tenon_tensor){0};
    if (!path || !value || !out_tensor)
        return tn_error(error, TENON_INVALID_ARGUMENT, "loading a value needs a path and an out_tensor");
    tensor_loading job = {.path = path, .declared = value};
    TN_CHECK(tn_file_map(path, &job.file, error));
    tenon_status status = tn_try(&job.arena, read_stored_tensor, &job, error);
    status =
        status == TENON_OK ? copy_out(job.stored, out_tensor, error) : explain_failure(&job, status, error);
    for (int i = 0; i < job.external_files.count; i++)
        tn_file_unmap(&job.external_files.items[i]);
    tn_file_unmap(&job.file);
    tn_arena_free(&job.arena);
    return status;
}

/* The fields that hold strings or packed elements, at `next`. Returns their end. */
static uint8_t *put_encoded(uint8_t *next, const tenon_tensor *tensor)
{
    int64_t count = tn_element_count(tensor->rank, tensor->shape),
            per_byte = tn_elements_per_byte(tensor->dtype);
    for (int64_t i = 0; tensor->dtype == TENON_STRING && i < count; i++) {
        size_t bytes = strlen(tn_string_at(tensor, i));
        next = tn_wire_put(next, TENSOR_STRING_DATA, TN_WIRE_BYTES, bytes);
        next = (uint8_t *)memcpy(next, tn_string_at(tensor, i), bytes) + bytes;
    }
    if (tensor->dtype == TENON_STRING)
        return next;
    int64_t bits = 8 / per_byte, bytes = tn_divide_up(count, per_byte);
    next = memset(tn_wire_put(next, TENSOR_RAW_DATA, TN_WIRE_BYTES, (uint64_t)bytes), 0, (size_t)bytes);
    for (int64_t i = 0; i < count; i++)
        next[i / per_byte] |= (((const uint8_t *)tensor->data)[i] & ((1 << bits) - 1))
                              << (i % per_byte * bits);
    return next + bytes;
}

static tenon_status write_proto(const char *path, const tenon_tensor *tensor, tenon_error *error)
{
    const char *name = tensor->name ? tensor->name : "";
    bool has_text = tensor->dtype == TENON_STRING,
         is_raw = !has_text && tn_elements_per_byte(tensor->dtype) == 1;
    size_t name_bytes = strlen(name), data_bytes = tn_tensor_bytes(tensor);
    size_t field_count = TN_MAX_RANK + 3 + (has_text ? data_bytes / sizeof(char *) : 0);
    size_t encoded_bytes = is_raw ? 0 : has_text ? tn_text_bytes(tensor) : data_bytes;
    uint8_t *header = tn_allocate(field_count * 2 * TN_WIRE_VARINT_BYTES + name_bytes + encoded_bytes),
            *next = header;
    if (!header)
        return tn_out_of_memory(error);
    for (int axis = 0; axis < tensor->rank; axis++)
        next = tn_wire_put(next, TENSOR_SHAPE, TN_WIRE_VARINT, (uint64_t)tensor->shape[axis]);
    next = tn_wire_put(next, TENSOR_DTYPE, TN_WIRE_VARINT, tensor->dtype);
    next = tn_wire_put(next, TENSOR_NAME, TN_WIRE_BYTES, name_bytes);
    next = (uint8_t *)memcpy(next, name, name_bytes) + name_bytes;
    next = is_raw ? tn_wire_put(next, TENSOR_RAW_DATA, TN_WIRE_BYTES, data_bytes) : put_encoded(next, tensor);
    tenon_status status = tn_file_write(path, 0666, header, (size_t)(next - header), tensor->data,
                                        is_raw ? data_bytes : 0, error);
    tn_free(header);
    return status;
}

static const char *why_not_saveable(const tenon_tensor *tensor)
{
    if (tenon_dtype_size(tensor->dtype) == 0)
        return "is a container, or has a type that Tenon lacks";
    if (tensor->rank < 0 || tensor->rank > TN_MAX_RANK || (tensor->rank && !tensor->shape) ||
        tn_element_count(tensor->rank, tensor->shape) < 0)
        return "has an impossible shape";
    if (tensor->memory != TENON_MEMORY_HOST || !tn_tensor_is_dense(tensor))
        return "is not dense and on the host; copy it first";
    return !tensor->data && tn_tensor_bytes(tensor) ? "has no data" : NULL;
}

tenon_status tenon_tensor_save(const char *path, const tenon_tensor *tensor, tenon_error *error)
{
    if (!path || !tensor)
        return tn_error(error, TENON_INVALID_ARGUMENT, "tenon_tensor_save needs a path and a tensor");
    const char *cause = why_not_saveable(tensor);
    if (cause)
        return tn_error(error, TENON_INVALID_ARGUMENT, "cannot write \"%s\": the tensor %s", path, cause);
    if (is_named_as_proto(path))
        return write_proto(path, tensor, error);
    return tn_npy_write(path, tensor, error);
}
