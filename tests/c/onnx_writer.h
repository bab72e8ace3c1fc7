/* Builds small ONNX files for the tests of loading, and keeps them in a scratch folder. Field numbers are
 * spelled out here from the ONNX standard, apart from the library's own list. */
#ifndef TN_TESTS_ONNX_WRITER_H
#define TN_TESTS_ONNX_WRITER_H

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "testing.h"

typedef struct message {
    const uint8_t *bytes;
    size_t size;
} message;

/* Memory that lasts until the tests end. */
static struct scratch_block {
    struct scratch_block *next;
    uint8_t bytes[];
} * scratch_blocks;

static char scratch_folder[4096];

static inline void *scratch(size_t size)
{
    struct scratch_block *block = calloc(1, sizeof *block + size);
    assert_non_null(block);
    block->next = scratch_blocks;
    scratch_blocks = block;
    return block->bytes;
}

/* ---- The wire format ---- */

static inline message join_all(const message *parts, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    uint8_t *bytes = scratch(size), *next = bytes;
    for (size_t i = 0; i < count; next += parts[i++].size) {
        if (parts[i].size)
            memcpy(next, parts[i].bytes, parts[i].size);
    }
    return (message){bytes, size};
}

#define JOIN(...) join_all((message[]){__VA_ARGS__}, sizeof((message[]){__VA_ARGS__}) / sizeof(message))
#define NOTHING ((message){NULL, 0})
#define LITERAL(text) ((message){(const uint8_t *)(text), sizeof(text) - 1})
#define ARRAY(type, ...) ((message){(const uint8_t *)(type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})})

static inline message varint(int64_t signed_value)
{
    uint8_t *bytes = scratch(10);
    size_t size = 0;
    uint64_t value = (uint64_t)signed_value;
    do
        bytes[size++] = (uint8_t)(value % 128 + (value >= 128 ? 128 : 0));
    while (value /= 128);
    return (message){bytes, size};
}

static inline message integer(int field, int64_t value)
{
    return JOIN(varint((int64_t)field * 8), varint(value));
}

static inline message real(int field, float value)
{
    return JOIN(varint(field * 8 + 5), ARRAY(float, value));
}

static inline message nested(int field, message content)
{
    return JOIN(varint(field * 8 + 2), varint((int64_t)content.size), content);
}

static inline message text(int field, const char *content)
{
    return nested(field, (message){(const uint8_t *)content, strlen(content)});
}

/* One field for each of the space-separated `words`. */
static inline message texts(int field, const char *words)
{
    message all = NOTHING;
    while (*words) {
        size_t length = strcspn(words, " ");
        all = JOIN(all, nested(field, (message){(const uint8_t *)words, length}));
        words += length + (words[length] == ' ');
    }
    return all;
}

/* ---- ONNX messages ---- */

/* A TensorProto with one axis. */
static inline message vector(const char *name, tenon_dtype dtype, int64_t length, message elements)
{
    return JOIN(integer(1, length), integer(2, dtype), text(8, name), elements);
}

static inline message entry(int field, const char *key, const char *value)
{
    return nested(field, JOIN(text(1, key), text(2, value)));
}

static inline message attribute(const char *name, int kind, message value)
{
    return nested(5, JOIN(text(1, name), value, integer(20, kind)));
}

/* These are fields of a GraphProto. */

static inline message node(const char *op_type, const char *inputs, const char *outputs, message more)
{
    return nested(1, JOIN(texts(1, inputs), texts(2, outputs), text(4, op_type), more));
}

static inline message weight(message tensor)
{
    return nested(5, tensor);
}

/* float32 [batch, 2, ?] */
static inline message input(const char *name)
{
    message shape = JOIN(nested(1, text(2, "batch")), nested(1, integer(1, 2)), nested(1, NOTHING));
    return nested(11, JOIN(text(1, name), nested(2, nested(1, JOIN(integer(1, 1), nested(2, shape))))));
}

static inline message output(const char *name)
{
    return nested(12, text(1, name));
}

static inline message versioned_model(int ir_version, int opset, message graph)
{
    return JOIN(integer(1, ir_version), nested(7, graph), nested(8, integer(2, opset)));
}

static inline message model_of(message graph)
{
    return versioned_model(10, 20, graph);
}

/* ---- Files ---- */

static inline const char *scratch_path(const char *name)
{
    char *path = scratch(strlen(scratch_folder) + strlen(name) + 2);
    sprintf(path, "%s/%s", scratch_folder, name);
    return path;
}

static inline const char *write_file(const char *name, message content)
{
    const char *path = scratch_path(name);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_true(content.size == 0 || fwrite(content.bytes, content.size, 1, file) == 1);
    assert_int_equal(fclose(file), 0);
    return path;
}

static inline int make_scratch(void **state)
{
    (void)state;
    const char *temporary = getenv("TMPDIR");
    snprintf(scratch_folder, sizeof scratch_folder, "%s/tenon-test-XXXXXX", temporary ? temporary : "/tmp");
    return mkdtemp(scratch_folder) ? 0 : -1;
}

static inline int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *position)
{
    (void)facts, (void)kind, (void)position;
    return remove(path);
}

static inline int remove_scratch(void **state)
{
    (void)state;
    while (scratch_blocks) {
        struct scratch_block *next = scratch_blocks->next;
        free(scratch_blocks);
        scratch_blocks = next;
    }
    return nftw(scratch_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* ---- Failures ---- */

static inline void assert_failure(tenon_status status, const tenon_error *error, tenon_status expected,
                                  const char *phrase)
{
    if (status == TENON_OK)
        fail_msg("succeeded, but should have said: %s", phrase);
    if (status != expected || error->status != expected || !strstr(error->message, phrase))
        fail_msg("expected status %d and \"%s\", but got %d: %s", expected, phrase, status, error->message);
}

static int allocations_allowed;

static inline bool limit_allocations(size_t bytes)
{
    (void)bytes;
    return allocations_allowed-- > 0;
}

#endif
