/* Loads and saves single tensors, as TensorProto or in .npy format. */
#include "onnx/fields.h"
#include "onnx/npy.h"
#include "onnx/reader.h"

typedef struct tensor_loading {
    tn_arena arena;
    const char *path;
    tn_file file;
    tn_files external_files;
    tenon_tensor stored; /* as it lies in the file */
    bool big_endian;
} tensor_loading;

static void read_stored_tensor(void *argument)
{
    tensor_loading *job = argument;
    tn_arena *arena = &job->arena;
    if (tn_is_npy(job->file)) {
        job->stored = tn_npy_read(arena, job->file, &job->big_endian);
        return;
    }
    tn_reader reader = {.arena = arena, .path = job->path, .files = &job->external_files};
    reader.folder = tn_folder_of(arena, job->path);
    tn_wire_source source = {arena, job->file.bytes, job->file.size};
    tn_onnx_tensor tensor = tn_read_tensor(&reader, tn_wire_open(&source));
    if (!tensor.data)
        tn_refuse_tensor(&reader, &tensor, TENON_UNSUPPORTED,
                         "has the type %s, which Tenon does not compute with; save bools, integers or floats",
                         tenon_dtype_name(tensor.dtype));
    job->stored = (tenon_tensor){tensor.name, tensor.dtype, tensor.rank, tensor.shape};
    job->stored.data = (void *)tensor.data;
}

static void reverse_each_element(uint8_t *bytes, size_t size, size_t element_size)
{
    for (size_t start = 0; start < size; start += element_size) {
        for (size_t low = start, high = start + element_size - 1; low < high; low++, high--) {
            uint8_t byte = bytes[low];
            bytes[low] = bytes[high];
            bytes[high] = byte;
        }
    }
}

static tenon_status copy_out(const tensor_loading *job, tenon_tensor *out_tensor, tenon_error *error)
{
    tenon_tensor tensor = job->stored;
    size_t size = tn_tensor_bytes(&tensor);
    uint8_t *bytes = tn_allocate(size);
    if (!bytes)
        return tn_out_of_memory(error);
    tn_tensor_pack(&tensor, bytes);
    if (job->big_endian)
        reverse_each_element(bytes, size, tenon_dtype_size(tensor.dtype));
    for (size_t i = 0; tensor.dtype == TN_BOOL && i < size; i++)
        bytes[i] = bytes[i] != 0;
    tensor.data = bytes;
    tensor.strides = NULL;
    TN_CHECK(tn_tensor_adopt(&tensor, tn_free, bytes, error));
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
    const char *other_format = tn_describe_other_format(job->file.bytes, job->file.size);
    if (other_format && !tn_is_npy(job->file))
        status =
            tn_error(error, TENON_INVALID_ARGUMENT, "this is not a .npy or .pb tensor but %s", other_format);
    else if (status == TENON_INVALID_MODEL && job->file.size && !tn_is_npy(job->file) &&
             !is_named_as_proto(job->path))
        tn_error(error, status,
                 "this is not a .npy or .pb tensor; make an array of it, and save that with numpy.save");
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
    if (out_tensor)
        *out_tensor = (tenon_tensor){0};
    if (!path || !out_tensor)
        return tn_error(error, TENON_INVALID_ARGUMENT, "tenon_tensor_load needs a path and an out_tensor");
    tensor_loading job = {.path = path};
    TN_CHECK(tn_file_map(path, &job.file, error));
    tenon_status status = tn_try(&job.arena, read_stored_tensor, &job, error);
    status = status == TENON_OK ? copy_out(&job, out_tensor, error) : explain_failure(&job, status, error);
    for (int i = 0; i < job.external_files.count; i++)
        tn_file_unmap(&job.external_files.items[i]);
    tn_file_unmap(&job.file);
    tn_arena_free(&job.arena);
    return status;
}

static tenon_status write_proto(const char *path, const tenon_tensor *tensor, tenon_error *error)
{
    const char *name = tensor->name ? tensor->name : "";
    size_t name_bytes = strlen(name), data_bytes = tn_tensor_bytes(tensor);
    size_t field_count = TN_MAX_RANK + 3;
    uint8_t *header = tn_allocate(field_count * 2 * TN_WIRE_VARINT_BYTES + name_bytes), *next = header;
    if (!header)
        return tn_out_of_memory(error);
    for (int axis = 0; axis < tensor->rank; axis++)
        next = tn_wire_put(next, TENSOR_SHAPE, TN_WIRE_VARINT, (uint64_t)tensor->shape[axis]);
    next = tn_wire_put(next, TENSOR_DTYPE, TN_WIRE_VARINT, tensor->dtype);
    next = tn_wire_put(next, TENSOR_NAME, TN_WIRE_BYTES, name_bytes);
    memcpy(next, name, name_bytes);
    next = tn_wire_put(next + name_bytes, TENSOR_RAW_DATA, TN_WIRE_BYTES, data_bytes);
    tenon_status status =
        tn_file_write(path, 0666, header, (size_t)(next - header), tensor->data, data_bytes, error);
    tn_free(header);
    return status;
}

static const char *why_not_saveable(const tenon_tensor *tensor)
{
    if (tenon_dtype_size(tensor->dtype) == 0)
        return "has a type that Tenon does not compute with";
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
