/* A .npy file is a magic string, a version, a length, a Python dictionary of that length, and the elements:
 *
 *     {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), } */
#include "onnx/npy.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/integer.h"
#include "base/utf8.h"

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES 6
#define VERSION_BYTES 2
#define HEADER_ALIGNMENT 64

static const char *const type_codes[TN_DTYPE_LIMIT] = {
    [TN_BOOL] = "b1", [TN_I8] = "i1",  [TN_I16] = "i2", [TN_I32] = "i4", [TN_I64] = "i8", [TN_U8] = "u1",
    [TN_U16] = "u2",  [TN_U32] = "u4", [TN_U64] = "u8", [TN_F16] = "f2", [TN_F32] = "f4", [TN_F64] = "f8",
};

typedef struct parser {
    tn_arena *arena;
    int64_t string_width; /* the characters in each element, if those are strings */
    int character_bytes;
    bool big_endian;
    const char *next; /* in a zero-terminated copy of the dictionary */
} parser;

_Noreturn static void damaged(tn_arena *arena, const char *cause)
{
    tn_raise(arena, TENON_INVALID_ARGUMENT, "the .npy file %s; save it again", cause);
}

_Noreturn static void malformed(parser *text)
{
    damaged(text->arena, "has a damaged header");
}

static bool accept(parser *text, const char *token)
{
    text->next += strspn(text->next, " \t\r\n");
    if (strncmp(text->next, token, strlen(token)) != 0)
        return false;
    text->next += strlen(token);
    return true;
}

static void expect(parser *text, const char *token)
{
    if (!accept(text, token))
        malformed(text);
}

static const char *parse_string(parser *text)
{
    if (!accept(text, "'"))
        expect(text, "\"");
    const char *start = text->next, *end = strchr(start, start[-1]);
    if (!end)
        malformed(text);
    text->next = end + 1;
    return memcpy(TN_NEW(text->arena, char, end - start + 1), start, (size_t)(end - start));
}

static tn_dtype parse_dtype(parser *text)
{
    const char *descr = accept(text, "[") ? "structured" : parse_string(text);
    text->big_endian = *descr == '>';
    const char *code = descr + (*descr && strchr("<>|=", *descr));
    for (int dtype = 0; dtype < TN_DTYPE_LIMIT; dtype++) {
        if (type_codes[dtype] && strcmp(type_codes[dtype], code) == 0)
            return (tn_dtype)dtype;
    }
    if ((*code == 'U' || *code == 'S') && code[1] >= '0' && code[1] <= '9') {
        text->character_bytes = *code == 'U' ? 4 : 1;
        text->string_width = tn_min(strtoll(code + 1, NULL, 10), INT32_MAX);
        return TENON_STRING;
    }
    tn_raise(text->arena, TENON_UNSUPPORTED, "the .npy file holds the type \"%.40s\"; %s", descr,
             strcmp(code, "V2") == 0 ? "if that is bfloat16, which .npy cannot name, save it as a .pb file"
                                     : "save bools, integers, floats, or strings with astype(str)");
}

static void parse_shape(parser *text, tenon_tensor *tensor)
{
    int64_t *shape = TN_NEW(text->arena, int64_t, TN_MAX_RANK);
    tensor->shape = shape;
    expect(text, "(");
    for (tensor->rank = 0; !accept(text, ")"); tensor->rank++) {
        if (*text->next < '0' || *text->next > '9')
            malformed(text);
        if (tensor->rank == TN_MAX_RANK)
            tn_raise(text->arena, TENON_UNSUPPORTED, "the array has more than %d axes; merge some of them",
                     TN_MAX_RANK);
        int64_t *size = &shape[tensor->rank];
        for (; *text->next >= '0' && *text->next <= '9'; text->next++)
            *size = tn_saturating_add(tn_saturating_multiply(*size, 10), *text->next - '0');
        accept(text, "L"); /* as Python 2 wrote long integers */
        accept(text, ",");
    }
    if (tn_element_count(tensor->rank, shape) < 0)
        damaged(text->arena, "has an impossible shape");
}

static const int64_t *fortran_strides(tn_arena *arena, const tenon_tensor *tensor)
{
    int64_t *strides = TN_NEW(arena, int64_t, tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++)
        strides[axis] = axis ? strides[axis - 1] * tensor->shape[axis - 1] : 1;
    return strides;
}

static tenon_tensor parse_dictionary(parser *text)
{
    tenon_tensor tensor = {.name = ""};
    bool fortran_order = false;
    expect(text, "{");
    while (!accept(text, "}")) {
        const char *key = parse_string(text);
        expect(text, ":");
        if (strcmp(key, "descr") == 0)
            tensor.dtype = parse_dtype(text);
        else if (strcmp(key, "shape") == 0)
            parse_shape(text, &tensor);
        else if (strcmp(key, "fortran_order") != 0)
            malformed(text);
        else if (!(fortran_order = accept(text, "True")))
            expect(text, "False");
        accept(text, ",");
    }
    if (tensor.dtype == TENON_UNDEFINED || !tensor.shape)
        malformed(text);
    if (fortran_order)
        tensor.strides = fortran_strides(text->arena, &tensor);
    return tensor;
}

bool tn_is_npy(tn_file file)
{
    return file.size >= MAGIC_BYTES && memcmp(file.bytes, MAGIC, MAGIC_BYTES) == 0;
}

/* A string is padded with zeros to one width, as bytes or as UTF-32. */
static char *read_string(const parser *text, const uint8_t *from)
{
    char *string = TN_NEW(text->arena, char, text->string_width * text->character_bytes + 1), *next = string;
    bool has_ended = false;
    for (int64_t i = 0; i < text->string_width; i++, from += text->character_bytes) {
        uint32_t code = 0;
        memcpy(&code, from, (size_t)text->character_bytes);
        if (code && has_ended)
            tn_raise(text->arena, TENON_UNSUPPORTED,
                     "the .npy file has a string with a zero in it; store binary data as uint8");
        has_ended = !code;
        if (text->character_bytes == 1) {
            *next++ = (char)code;
            continue;
        }
        code = text->big_endian ? __builtin_bswap32(code) : code;
        if (code > TN_LAST_CHARACTER)
            damaged(text->arena, "has a string that is not Unicode");
        next = tn_write_character(next, code);
    }
    return string;
}

static void read_strings(const parser *text, tenon_tensor *tensor)
{
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    char **strings = TN_NEW(text->arena, char *, count);
    tenon_tensor stored = *tensor;
    for (int64_t i = 0; i < count; i++)
        strings[i] =
            read_string(text, (const uint8_t *)stored.data + i * text->string_width * text->character_bytes);
    stored.data = (void *)strings;
    tensor->data = tn_arena_allocate(text->arena, (size_t)count, sizeof(char *));
    tensor->strides = NULL;
    tn_tensor_pack(&stored, tensor->data);
}

static void reverse_each_element(tn_arena *arena, tenon_tensor *tensor)
{
    size_t size = tn_tensor_bytes(tensor), last = tenon_dtype_size(tensor->dtype) - 1;
    const uint8_t *stored = tensor->data;
    uint8_t *reversed = tensor->data = TN_NEW(arena, uint8_t, size);
    for (size_t i = 0; i < size; i++)
        reversed[i] = stored[i ^ last]; /* as every size is a power of two */
}

tenon_tensor tn_npy_read(tn_arena *arena, tn_file file)
{
    if (!tn_is_npy(file))
        damaged(arena, "has a damaged header");
    uint32_t length = 0;
    size_t start = MAGIC_BYTES + VERSION_BYTES;
    if (file.size < start + sizeof length)
        damaged(arena, "is cut off");
    int version = file.bytes[MAGIC_BYTES];
    if (version < 1 || version > 3)
        damaged(arena, "has an unknown version");
    size_t length_bytes = version == 1 ? 2 : 4;
    memcpy(&length, file.bytes + start, length_bytes);
    start += length_bytes;
    if (length > file.size - start)
        damaged(arena, "is cut off");

    parser text = {arena,
                   .next = memcpy(TN_NEW(arena, char, (size_t)length + 1), file.bytes + start, length)};
    tenon_tensor tensor = parse_dictionary(&text);
    bool has_text = tensor.dtype == TENON_STRING;
    int64_t each = has_text ? tn_max(text.string_width * text.character_bytes, 1)
                            : (int64_t)tenon_dtype_size(tensor.dtype);
    if ((size_t)tn_saturating_multiply(tn_element_count(tensor.rank, tensor.shape), each) >
        file.size - start - length)
        damaged(arena, "is cut off");
    tensor.data = (void *)(file.bytes + start + length);
    if (has_text)
        read_strings(&text, &tensor);
    else if (text.big_endian)
        reverse_each_element(arena, &tensor);
    return tensor;
}

tenon_status tn_npy_write(const char *path, const tenon_tensor *tensor, tenon_error *error)
{
    if (!tn_is_computed(tensor->dtype) || !type_codes[tensor->dtype])
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "cannot write \"%s\": .npy has no %s type; save it as a .pb file", path,
                        tenon_dtype_name(tensor->dtype));
    enum { PREAMBLE_BYTES = MAGIC_BYTES + VERSION_BYTES + 2 };
    char header[sizeof(tn_shape_text) + (size_t)3 * HEADER_ALIGNMENT] = MAGIC "\1";
    char *next = header + PREAMBLE_BYTES, *end = header + sizeof header;
    next += snprintf(next, (size_t)(end - next), "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                     tenon_dtype_size(tensor->dtype) == 1 ? '|' : '<', type_codes[tensor->dtype]);
    for (int axis = 0; axis < tensor->rank; axis++)
        next += snprintf(next, (size_t)(end - next), "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    next += snprintf(next, (size_t)(end - next), "%s), }", tensor->rank == 1 ? "," : "");
    while ((next - header + 1) % HEADER_ALIGNMENT)
        *next++ = ' ';
    *next++ = '\n';
    uint16_t length = (uint16_t)(next - header - PREAMBLE_BYTES);
    memcpy(header + MAGIC_BYTES + VERSION_BYTES, &length, sizeof length);
    return tn_file_write(path, 0666, header, (size_t)(next - header), tensor->data, tn_tensor_bytes(tensor),
                         error);
}
