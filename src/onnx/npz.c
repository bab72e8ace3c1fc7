/* A zip archive is read from its end, where a record points to a directory of its files. A size or an offset
 * that does not fit 32 bits is all ones there, and stands in full in a "zip64" record or field. */
#include "onnx/npz.h"

#include <string.h>

#include "base/inflate.h"
#include "base/text.h"
#include "onnx/npy.h"

#define FILE_MARK "PK\3\4"
#define ENTRY_MARK "PK\1\2"
#define END_MARK "PK\5\6"
#define WIDE_END_MARK "PK\6\6"
#define WIDE_LOCATOR_MARK "PK\6\7"
#define EXTENSION ".npy"

enum { MARK_BYTES = 4, FILE_BYTES = 30, ENTRY_BYTES = 46, END_BYTES = 22, WIDE_LOCATOR_BYTES = 20 };
enum { WIDE_FIELD = 1, ENCRYPTED = 1, STORED = 0, DEFLATED = 8 };

typedef struct archive {
    tn_arena *arena;
    tn_file file;
} archive;

typedef struct member {
    const char *name;
    uint64_t flags, method, checksum;
    uint64_t size, packed_size, start;
} member;

typedef TN_LIST(member) members;

_Noreturn static void damaged(const archive *zip, const char *cause)
{
    tn_raise(zip->arena, TENON_INVALID_ARGUMENT, "the .npz file %s; download or save it again", cause);
}

static const uint8_t *bytes_at(const archive *zip, uint64_t offset, uint64_t size)
{
    if (offset > zip->file.size || size > zip->file.size - offset)
        damaged(zip, "is damaged");
    return zip->file.bytes + offset;
}

static uint64_t number_at(const archive *zip, uint64_t offset, size_t size)
{
    uint64_t number = 0;
    memcpy(&number, bytes_at(zip, offset, size), size);
    return number;
}

static bool has_mark(const archive *zip, uint64_t offset, const char *mark)
{
    return memcmp(bytes_at(zip, offset, MARK_BYTES), mark, MARK_BYTES) == 0;
}

static void expect_mark(const archive *zip, uint64_t offset, const char *mark)
{
    if (!has_mark(zip, offset, mark))
        damaged(zip, "is damaged");
}

/* ---- The directory ---- */

/* A comment may follow the last record. */
static uint64_t find_end(const archive *zip)
{
    for (size_t comment = 0; comment <= UINT16_MAX && comment + END_BYTES <= zip->file.size; comment++) {
        uint64_t end = zip->file.size - comment - END_BYTES;
        if (has_mark(zip, end, END_MARK) && number_at(zip, end + 20, 2) <= comment)
            return end;
    }
    damaged(zip, "is cut off");
}

static uint64_t find_directory(const archive *zip, uint64_t *out_count)
{
    uint64_t end = find_end(zip);
    if (end < WIDE_LOCATOR_BYTES || !has_mark(zip, end - WIDE_LOCATOR_BYTES, WIDE_LOCATOR_MARK)) {
        *out_count = number_at(zip, end + 10, 2);
        return number_at(zip, end + 16, 4);
    }
    end = number_at(zip, end - WIDE_LOCATOR_BYTES + 8, 8);
    expect_mark(zip, end, WIDE_END_MARK);
    *out_count = number_at(zip, end + 32, 8);
    return number_at(zip, end + 48, 8);
}

/* Between the two offsets are fields, each with a tag and a length. */
static void read_wide_numbers(const archive *zip, uint64_t at, uint64_t end, member *m)
{
    while (at + 4 <= end && number_at(zip, at, 2) != WIDE_FIELD)
        at += 4 + number_at(zip, at + 2, 2);
    uint64_t *numbers[] = {&m->size, &m->packed_size, &m->start};
    at += 4;
    for (int i = 0; i < TN_COUNT_OF(numbers) && at + 8 <= end; i++) {
        if (*numbers[i] == UINT32_MAX) {
            *numbers[i] = number_at(zip, at, 8);
            at += 8;
        }
    }
}

/* Moves `at` on to the next entry. */
static member read_entry(const archive *zip, uint64_t *at)
{
    uint64_t entry = *at;
    expect_mark(zip, entry, ENTRY_MARK);
    uint64_t name_size = number_at(zip, entry + 28, 2), fields = entry + ENTRY_BYTES + name_size;
    uint64_t comment = fields + number_at(zip, entry + 30, 2);
    const uint8_t *name = bytes_at(zip, entry + ENTRY_BYTES, name_size);
    member m = {memcpy(TN_NEW(zip->arena, char, name_size + 1), name, name_size),
                .flags = number_at(zip, entry + 8, 2),
                .method = number_at(zip, entry + 10, 2),
                .checksum = number_at(zip, entry + 16, 4),
                .packed_size = number_at(zip, entry + 20, 4),
                .size = number_at(zip, entry + 24, 4),
                .start = number_at(zip, entry + 42, 4)};
    read_wide_numbers(zip, fields, comment, &m);
    *at = comment + number_at(zip, entry + 32, 2);
    return m;
}

/* Files that are not arrays are passed over, as are the notes that macOS adds when it packs a folder. */
static members list_arrays(const archive *zip)
{
    members arrays = {0};
    uint64_t count, at = find_directory(zip, &count), room = zip->file.size;
    for (uint64_t i = 0; i < count; i++) {
        member m = read_entry(zip, &at);
        /* Entries that share their bytes could unpack to any size. */
        if (__builtin_sub_overflow(room, m.packed_size, &room))
            damaged(zip, "is damaged");
        const char *dot = strrchr(m.name, '.');
        if (!dot || strcmp(dot, EXTENSION) != 0 || strstr(m.name, "__MACOSX/"))
            continue;
        m.name = tn_format(zip->arena, "%.*s", (int)(dot - m.name), m.name);
        TN_PUSH(zip->arena, &arrays, m);
    }
    return arrays;
}

/* ---- The arrays ---- */

static tn_file unpack(const archive *zip, const member *m)
{
    if (m->flags & ENCRYPTED || (m->method != STORED && m->method != DEFLATED))
        tn_raise(zip->arena, TENON_UNSUPPORTED, "it is %s; save it with numpy.savez or savez_compressed",
                 m->flags & ENCRYPTED ? "encrypted" : "packed by a method other than deflate");
    expect_mark(zip, m->start, FILE_MARK);
    uint64_t start =
        m->start + FILE_BYTES + number_at(zip, m->start + 26, 2) + number_at(zip, m->start + 28, 2);
    tn_file content = {bytes_at(zip, start, m->packed_size), m->packed_size};
    if (m->method == DEFLATED) {
        uint8_t *bytes =
            m->size / TN_MOST_INFLATION <= m->packed_size ? TN_NEW(zip->arena, uint8_t, m->size) : NULL;
        if (!bytes || !tn_inflate(content.bytes, content.size, bytes, m->size))
            damaged(zip, "is damaged");
        content = (tn_file){bytes, m->size};
    }
    if (tn_crc32(content.bytes, content.size) != m->checksum)
        damaged(zip, "does not match its checksum");
    return content;
}

typedef struct array_reading {
    const archive *zip;
    const member *member;
    tenon_tensor array;
} array_reading;

static void read_unnamed_array(void *argument)
{
    array_reading *job = argument;
    job->array = tn_npy_read(job->zip->arena, unpack(job->zip, job->member));
}

static tenon_tensor read_array(const archive *zip, const member *m)
{
    array_reading job = {zip, m};
    tenon_error error;
    if (tn_try(zip->arena, read_unnamed_array, &job, &error) != TENON_OK) {
        tn_error_prepend(&error, "array \"%.200s\": ", m->name);
        tn_raise_error(zip->arena, &error);
    }
    job.array.name = m->name;
    return job.array;
}

/* Of two files with one name, the later one replaces the earlier. */
static const member *find_array(const archive *zip, members arrays, const char *name)
{
    enum { MOST_LISTED = 8 };
    for (int i = arrays.count - 1; i >= 0; i--) {
        if (arrays.count == 1 || strcmp(arrays.items[i].name, name) == 0)
            return &arrays.items[i];
    }
    const char *names = "";
    for (int i = 0; i < arrays.count && i < MOST_LISTED; i++)
        names = tn_format(zip->arena, "%s%s\"%.50s\"", names, i ? ", " : "", arrays.items[i].name);
    tn_raise(zip->arena, TENON_INVALID_ARGUMENT, "the .npz file has no array \"%.200s\"; it holds %s%s", name,
             names, arrays.count > MOST_LISTED ? " and more" : "");
}

bool tn_is_zip(tn_file file)
{
    const archive zip = {NULL, file};
    return file.size >= MARK_BYTES && (has_mark(&zip, 0, FILE_MARK) || has_mark(&zip, 0, END_MARK));
}

tenon_tensor tn_npz_read(tn_arena *arena, tn_file file, const char *name)
{
    const archive zip = {arena, file};
    members arrays = list_arrays(&zip);
    if (arrays.count == 0)
        tn_raise(arena, TENON_INVALID_ARGUMENT, "the archive holds no array; save some with numpy.savez");
    if (name)
        return read_array(&zip, find_array(&zip, arrays, name));
    tenon_tensor *items = TN_NEW(arena, tenon_tensor, arrays.count);
    for (int i = 0; i < arrays.count; i++)
        items[i] = read_array(&zip, &arrays.items[i]);
    return (tenon_tensor){"", TENON_SEQUENCE, 1, TN_COPY(arena, &(int64_t){arrays.count}, 1), NULL, items};
}
