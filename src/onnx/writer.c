/* Putting an outlined model on the disk, in an order that never leaves it without its data. */
#include "onnx/writer.h"

#include <dirent.h>
#include <inttypes.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"
#include "onnx/outline.h"
#include "onnx/reader.h"

/* Protocol Buffers' libraries read no more. */
#define LARGEST_MODEL_FILE ((size_t)INT32_MAX)

/* A data file is named after its model: the model's name, a dot, this many hexadecimal digits, and ".data".
 */
#define STAMP_DIGITS 16

#define BUFFER_BYTES ((size_t)1 << 16)

typedef struct writing {
    tn_arena arena;
    const tenon_model *model;
    const tn_model_edit *edit;
    const char *path, *file_name, *folder;
    const char *data_path; /* or NULL */
    tn_outline outline, data;
    char *buffer;
} writing;

static void plan_files(void *argument)
{
    writing *w = argument;
    const char *slash = strrchr(w->path, '/');
    w->file_name = slash ? slash + 1 : w->path;
    w->folder = tn_folder_of(&w->arena, w->path);
    w->buffer = TN_NEW(&w->arena, char, BUFFER_BYTES);
    if (!w->edit->has_data_file)
        tn_outline_model(&w->arena, w->model, w->edit, NULL, &w->outline, &w->data);
    if (!w->edit->has_data_file && w->outline.size <= LARGEST_MODEL_FILE)
        return;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t stamp = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    const char *data_path = tn_format(&w->arena, "%s.%0*" PRIx64 ".data", w->path, STAMP_DIGITS, stamp);
    tn_outline_model(&w->arena, w->model, w->edit, data_path + (w->file_name - w->path), &w->outline,
                     &w->data);
    w->data_path = w->data.size ? data_path : NULL;
}

static tenon_status write_stretch(const writing *w, tn_draft *draft, const tn_stretch *stretch,
                                  tenon_error *error)
{
    tenon_tensor fetched = {.data = (void *)stretch->bytes};
    if (!stretch->bytes)
        TN_CHECK(w->edit->fetch(w->edit->closure, stretch->tensor, &fetched, error));
    tenon_status status = tn_draft_write(draft, fetched.data, stretch->size, error);
    tenon_tensor_free(&fetched);
    return status;
}

/* Most stretches are a few bytes, and are gathered first. */
static tenon_status write_stretches(const writing *w, tn_draft *draft, const tn_outline *outline,
                                    tenon_error *error)
{
    size_t gathered = 0;
    for (int i = 0; i < outline->stretches.count; i++) {
        const tn_stretch *stretch = &outline->stretches.items[i];
        if (stretch->bytes && stretch->size <= BUFFER_BYTES - gathered) {
            memcpy(w->buffer + gathered, stretch->bytes, stretch->size);
            gathered += stretch->size;
            continue;
        }
        TN_CHECK(tn_draft_write(draft, w->buffer, gathered, error));
        TN_CHECK(write_stretch(w, draft, stretch, error));
        gathered = 0;
    }
    return tn_draft_write(draft, w->buffer, gathered, error);
}

static tenon_status write_file(const writing *w, const char *path, const tn_outline *outline,
                               tenon_error *error)
{
    tn_draft draft;
    TN_CHECK(tn_draft_start(&draft, path, 0666, error));
    tenon_status status = write_stretches(w, &draft, outline, error);
    if (status == TENON_OK)
        return tn_draft_publish(&draft, true, error);
    tn_draft_discard(&draft);
    return status;
}

static bool is_data_file_name(const char *name, const char *model_name)
{
    size_t length = strlen(model_name);
    return strncmp(name, model_name, length) == 0 && name[length] == '.' &&
           strspn(name + length + 1, "0123456789abcdef") == STAMP_DIGITS &&
           strcmp(name + length + 1 + STAMP_DIGITS, ".data") == 0;
}

/* Only what the replaced model names: any other such file may belong to an earlier model that was renamed. */
static void delete_old_data(const writing *w, const tn_file *old)
{
    DIR *folder = old->size ? opendir(w->folder) : NULL;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        if (is_data_file_name(entry->d_name, w->file_name) &&
            memmem(old->bytes, old->size, entry->d_name, strlen(entry->d_name)))
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    if (folder)
        closedir(folder);
}

static tenon_status write_files(const writing *w, tenon_error *error)
{
    if (w->data_path)
        TN_CHECK(write_file(w, w->data_path, &w->data, error));
    tn_file old;
    if (tn_file_map(w->path, &old, NULL) != TENON_OK)
        old = (tn_file){0};
    tenon_status status = write_file(w, w->path, &w->outline, error);
    if (status == TENON_OK)
        delete_old_data(w, &old);
    else if (w->data_path)
        unlink(w->data_path);
    tn_file_unmap(&old);
    return status;
}

tenon_status tn_write_model(const tenon_model *model, const tn_model_edit *edit, const char *path,
                            tenon_error *error)
{
    writing w = {.model = model, .edit = edit, .path = path};
    tenon_status status = tn_try(&w.arena, plan_files, &w, error);
    if (status == TENON_OK)
        status = write_files(&w, error);
    tn_arena_free(&w.arena);
    return status;
}
