/* Finds the elements of tensors that are stored in files beside the model.
 *
 * A model from a stranger must not be able to name a private file as its weights and return it as an
 * output. So a location has to stay inside the model's folder, and a symbolic link may lead out of it only
 * to where the model file's own link leads, or to the store of the Hugging Face cache that it lies in. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "base/tensor.h"
#include "base/text.h"
#include "onnx/fields.h"
#include "onnx/reader.h"

#define UNUSABLE_FILE \
    "is stored in the weights file \"%.200s\", which is %s; download or copy it beside the model "

const char *tn_folder_of(tn_arena *arena, const char *path)
{
    const char *slash = strrchr(path, '/');
    return !slash ? "." : slash == path ? "/" : tn_format(arena, "%.*s", (int)(slash - path), path);
}

tenon_status tn_reader_map(tn_reader *reader, const char *path, tn_file *out_file, tenon_error *error)
{
    /* Make room first: a failure to allocate later would lose the mapping. */
    TN_PUSH(reader->arena, reader->files, (tn_file){0});
    TN_CHECK(tn_file_map(path, out_file, error));
    reader->files->items[reader->files->count - 1] = *out_file;
    return TENON_OK;
}

/* `location` without its "." and ".." parts, or NULL if it is absolute or climbs above its start. */
static const char *confine(tn_arena *arena, const char *location)
{
    if (*location == '/')
        return NULL;
    char *plain = TN_NEW(arena, char, strlen(location) + 2), *end = plain;
    for (const char *part = location; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && part[0] == '.' && part[1] == '.') {
            if (end == plain)
                return NULL;
            end = strrchr(plain, '/');
        } else if (length != 1 || part[0] != '.') {
            *end++ = '/';
            end = (char *)memcpy(end, part, length) + length;
        }
        *end = 0;
        part += length;
    }
    return plain + 1;
}

/* `path` with every link followed. A path can open and yet not resolve, when its links lead through more than
 * PATH_MAX bytes, so only the result may be opened. */
static const char *resolve(tn_reader *reader, const tn_onnx_tensor *tensor, const char *location,
                           const char *path)
{
    char resolved[PATH_MAX];
    if (!realpath(path, resolved)) {
        int cause = errno;
        tn_refuse_tensor(reader, tensor, TENON_FILE_ERROR, UNUSABLE_FILE "(\"%.300s\": %s)", location,
                         cause == ENOENT ? "missing" : "unreadable", path, strerror(cause));
    }
    return tn_format(reader->arena, "%s", resolved);
}

static bool is_inside(const char *path, const char *folder)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || length == 1);
}

/* CACHE/REPOSITORY/snapshots/REVISION/ holds links into REPOSITORY/blobs/, or on into CACHE/blobs/. */
static bool is_in_hub_store(tn_arena *arena, const char *target, const char *folder)
{
    for (const char *at = folder; (at = strstr(at, "/snapshots/")); at++) {
        const char *repository = tn_format(arena, "%.*s", (int)(at - folder), folder);
        if (is_inside(target, tn_format(arena, "%s/blobs", repository)) ||
            is_inside(target, tn_format(arena, "%s/blobs", tn_folder_of(arena, repository))))
            return true;
    }
    return false;
}

static bool may_read(tn_reader *reader, const tn_onnx_tensor *tensor, const char *location,
                     const char *target)
{
    const char *folder = resolve(reader, tensor, location, reader->folder);
    if (is_inside(target, folder) || is_in_hub_store(reader->arena, target, folder))
        return true;
    return reader->path &&
           is_inside(target, tn_folder_of(reader->arena, resolve(reader, tensor, location, reader->path)));
}

static tn_file map_location(tn_reader *reader, const tn_onnx_tensor *tensor, const char *location)
{
    const char *path = tn_format(reader->arena, "%s/%s", reader->folder, location);
    const char *target = resolve(reader, tensor, location, path);
    if (!may_read(reader, tensor, location, target))
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "is stored in \"%s\", a link that leads outside the model's folder; move the "
                         "weights file itself beside the model",
                         path);
    tn_file file;
    tenon_error cause;
    if (tn_reader_map(reader, target, &file, &cause) != TENON_OK)
        tn_refuse_tensor(reader, tensor, cause.status, UNUSABLE_FILE "(%s)", location, "unreadable",
                         cause.message);
    const tn_other_format *placeholder = tn_find_placeholder(file);
    if (placeholder)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL, "is stored in \"%s\", which is %s; %s", path,
                         placeholder->name, placeholder->remedy);
    return file;
}

static tn_file find_file(tn_reader *reader, const tn_onnx_tensor *tensor, const char *given)
{
    const char *location = confine(reader->arena, given);
    if (!location)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "is stored in \"%.300s\", outside the model's folder; save the model with its "
                         "weights beside it, under a relative name",
                         given);
    if (!*location)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "is stored externally, but names no file; export the model again");
    if (!reader->folder)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_ARGUMENT,
                         "is stored in the weights file \"%.300s\", and a model given as bytes has no "
                         "folder to find it in; load the model by its path",
                         location);
    const tn_file *known = tn_map_get_name(&reader->external_files, location);
    if (known)
        return *known;
    tn_file file = map_location(reader, tensor, location);
    tn_map_put_name(reader->arena, &reader->external_files, location, TN_COPY(reader->arena, &file, 1));
    return file;
}

static uint64_t parse_bytes(tn_reader *reader, const tn_onnx_tensor *tensor, tenon_option entry)
{
    uint64_t value = 0;
    bool valid = *entry.value;
    for (const char *digit = entry.value; *digit && valid; digit++)
        valid = *digit >= '0' && *digit <= '9' && !__builtin_mul_overflow(value, 10, &value) &&
                !__builtin_add_overflow(value, *digit - '0', &value);
    if (!valid)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "has the external %s \"%.40s\", which is not a number of bytes; export the model "
                         "again",
                         entry.key, entry.value);
    return value;
}

typedef struct search {
    tn_reader *reader;
    const tn_onnx_tensor *tensor;
    const char *location;
} search;

static void run_search(void *argument)
{
    const search *job = argument;
    find_file(job->reader, job->tensor, job->location);
}

/* Zeros in the place of a weight whose file is not there, if the reader allows that; otherwise NULL. A small
 * one may decide a shape, so it has to be the real thing. */
static const void *stand_in_if_missing(tn_reader *reader, const tn_onnx_tensor *tensor, const char *location,
                                       size_t size)
{
    enum { LARGEST_NEEDED = 64 };
    tenon_error error;
    if (!reader->may_lack_weights || tn_element_count(tensor->rank, tensor->shape) <= LARGEST_NEEDED)
        return NULL;
    tenon_status status = tn_try(reader->arena, run_search, &(search){reader, tensor, location}, &error);
    if (status != TENON_FILE_ERROR && status != TENON_INVALID_ARGUMENT)
        return NULL;
    if (!reader->missing_weights)
        reader->missing_weights = TN_COPY(reader->arena, &error, 1);
    TN_PUSH(reader->arena, reader->files, (tn_file){0});
    tn_file *zeros = &reader->files->items[reader->files->count - 1];
    if (tn_file_map_zeros(size, zeros, &error) != TENON_OK)
        tn_raise_error(reader->arena, &error);
    return zeros->bytes;
}

const void *tn_read_external_data(tn_reader *reader, const tn_onnx_tensor *tensor, tn_wire message,
                                  size_t size)
{
    const char *location = "";
    uint64_t offset = 0, length = 0;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number != TENSOR_EXTERNAL_DATA)
            continue;
        tenon_option entry = tn_read_entry(&field);
        if (strcmp(entry.key, "location") == 0)
            location = entry.value;
        else if (strcmp(entry.key, "offset") == 0)
            offset = parse_bytes(reader, tensor, entry);
        else if (strcmp(entry.key, "length") == 0)
            length = parse_bytes(reader, tensor, entry);
    }
    if (length && length != size)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "has the external length %" PRIu64 ", but its type and shape take %zu bytes; export "
                         "the model again",
                         length, size);
    const void *zeros = stand_in_if_missing(reader, tensor, location, size);
    if (zeros)
        return zeros;
    tn_file file = find_file(reader, tensor, location);
    if (offset > file.size || size > file.size - offset)
        tn_refuse_tensor(reader, tensor, TENON_INVALID_MODEL,
                         "takes %zu bytes from byte %" PRIu64 " of \"%.300s\", which has only %zu: the "
                         "weights file is cut off, or belongs to another model; download or export it again",
                         size, offset, location, file.size);
    return file.bytes + offset;
}
