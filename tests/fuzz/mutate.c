/* Changes a Protocol Buffers message and keeps it well formed, since a changed byte nearly always breaks a
 * length and is refused before the compiler sees it. No schema is needed: whatever parses as a message is
 * taken for one, and two fields are of a kind if they, and those that hold them, have the same numbers.
 * Other files have no fields, and get plain changes to their bytes. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/dtype.h"
#include "fuzz.h"
#include "onnx/fields.h"
#include "onnx/wire.h"
#include "tenon/explain.h"

enum { MOST_FIELDS = 8192, DEEPEST = 24, LONGEST_NAME = 64, NO_FIELD = -1 };

typedef struct field {
    uint32_t number, kind;
    tn_wire_type type;
    int parent;
    size_t start, value, end; /* of the tag, the value and the next field */
} field;

typedef struct outline {
    const uint8_t *bytes;
    int count;
    field fields[MOST_FIELDS];
} outline;

static uint64_t random_state;

/* A number below `limit`, from SplitMix64. */
static size_t pick(size_t limit)
{
    uint64_t bits = random_state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return limit ? (bits ^ bits >> 31) % limit : 0;
}

static int64_t pick_integer(void)
{
    static const int powers[] = {4, 7, 8, 15, 16, 24, 31, 31, 32, 32, 47, 48, 62, 63, 63, 63};
    if (pick(3))
        return pick(2) ? (int64_t)pick(7) - 2 : (int64_t)pick(36) - 8;
    uint64_t edge = ((uint64_t)1 << powers[pick(TN_COUNT_OF(powers))]) + pick(3) - 1;
    return (int64_t)(pick(4) ? edge : -edge);
}

static float pick_real(void)
{
    static const float reals[] = {0, 0.5f, 1, 2, 1e-3f, 1e-40f, 1e9f, 1e19f, 3e38f, INFINITY, NAN};
    return reals[pick(TN_COUNT_OF(reals))] * (pick(3) ? 1.0f : -1.0f);
}

/* ---- Finding the fields ---- */

static bool take_varint(const uint8_t *bytes, size_t *at, size_t end, uint64_t *out_value)
{
    *out_value = 0;
    for (int shift = 0; shift < 64 && *at < end; shift += 7) {
        *out_value |= (uint64_t)(bytes[*at] & 0x7f) << shift;
        if (bytes[(*at)++] < 0x80)
            return true;
    }
    return false;
}

static bool take_field(const uint8_t *bytes, size_t at, size_t end, field *out)
{
    uint64_t tag, size;
    out->start = at;
    if (!take_varint(bytes, &at, end, &tag) || tag >> 3 == 0 || tag >> 3 > MODEL_FUNCTION + 8)
        return false;
    out->number = (uint32_t)(tag >> 3);
    out->type = (tn_wire_type)(tag & 7);
    out->value = at;
    if (out->type == TN_WIRE_FIXED32)
        size = 4;
    else if ((out->type != TN_WIRE_VARINT && out->type != TN_WIRE_BYTES) ||
             !take_varint(bytes, &at, end, &size))
        return false;
    if (out->type == TN_WIRE_VARINT)
        size = 0;
    else
        out->value = at;
    out->end = at + size;
    return size <= end - at;
}

/* Lists the fields between two offsets and those inside them, or nothing if that is not a message. */
static void list_fields(outline *o, int parent, size_t at, size_t end, int depth)
{
    int first = o->count;
    for (field next = {.parent = parent}; at < end && o->count < MOST_FIELDS; at = next.end) {
        if (!take_field(o->bytes, at, end, &next)) {
            o->count = first;
            return;
        }
        next.kind = (parent == NO_FIELD ? 0 : o->fields[parent].number << 8) | next.number;
        o->fields[o->count++] = next;
        if (next.type == TN_WIRE_BYTES && depth < DEEPEST)
            list_fields(o, o->count - 1, next.value, next.end, depth + 1);
    }
}

static void make_outline(outline *o, const uint8_t *bytes, size_t size)
{
    o->bytes = bytes;
    o->count = 0;
    list_fields(o, NO_FIELD, 0, size, 0);
}

/* Any field whose kind is `kind` in the bits of `mask`, or NULL. */
static const field *pick_field(const outline *o, uint32_t kind, uint32_t mask)
{
    const field *chosen = NULL;
    for (int i = 0, seen = 0; i < o->count; i++) {
        if (((o->fields[i].kind ^ kind) & mask) == 0 && pick((size_t)++seen) == 0)
            chosen = &o->fields[i];
    }
    return chosen;
}

static const field *find_child(const outline *o, const field *parent, uint32_t number, tn_wire_type type)
{
    for (const field *f = parent + 1; f < o->fields + o->count && f->start < parent->end; f++) {
        if (f->parent == parent - o->fields && f->number == number && f->type == type)
            return f;
    }
    return NULL;
}

/* ---- Changing them ---- */

static outline own, donated;

static void splice(fuzz_bytes *input, size_t start, size_t end, const void *bytes, size_t size)
{
    memmove(input->bytes + start + size, input->bytes + end, input->size - end);
    memcpy(input->bytes + start, bytes, size);
    input->size += size - (end - start);
}

/* Replaces a stretch inside the field `holder`, and mends the lengths of that and of all around it. */
static void replace(fuzz_bytes *input, int holder, size_t start, size_t end, const void *bytes, size_t size)
{
    static uint8_t copy[1 << 16]; /* `bytes` may lie in the input */
    if (size > sizeof copy || input->size + size + (size_t)DEEPEST * TN_WIRE_VARINT_BYTES > input->room)
        return;
    size_t old_size = input->size;
    splice(input, start, end, memcpy(copy, bytes, size), size);
    for (; holder != NO_FIELD; holder = own.fields[holder].parent) {
        const field *f = &own.fields[holder];
        uint8_t *head_end = tn_wire_put(copy, f->number, f->type, f->end - f->value + input->size - old_size);
        splice(input, f->start, f->value, copy, (size_t)(head_end - copy));
    }
}

static void replace_value(fuzz_bytes *input, const field *f, const void *bytes, size_t size)
{
    replace(input, (int)(f - own.fields), f->value, f->end, bytes, size);
}

static void change_bytes(uint8_t *bytes, size_t size)
{
    int64_t integer = pick_integer();
    float real = pick_real();
    size_t shift = size % 8 == 0 && pick(2) ? 3 : pick(4), width = (size_t)1 << shift;
    if (size >= width)
        memcpy(bytes + pick(size >> shift) * width, width == 4 && pick(2) ? (void *)&real : &integer, width);
}

/* Gives a TensorProto another shape, and perhaps another type, with its old bytes over and over. */
static void reshape_tensor(fuzz_bytes *input, const field *tensor)
{
    enum { LONGEST_AXIS = 4, MOST_BYTES = LONGEST_AXIS * LONGEST_AXIS * LONGEST_AXIS * 8 };
    const field *type = find_child(&own, tensor, TENSOR_DTYPE, TN_WIRE_VARINT),
                *name = find_child(&own, tensor, TENSOR_NAME, TN_WIRE_BYTES),
                *data = find_child(&own, tensor, TENSOR_RAW_DATA, TN_WIRE_BYTES);
    uint8_t message[MOST_BYTES + 4 * LONGEST_NAME], *next = message;
    if (!type || !data || data->value == data->end || (name && name->end - name->start > LONGEST_NAME))
        return;
    tenon_dtype dtype = pick(4) ? input->bytes[type->value] : pick(TENON_INT2 + 1);
    size_t size = tenon_dtype_size(dtype);
    for (size_t rank = pick(2) ? 1 : pick(4); rank > 0; rank--) {
        size_t length = pick(LONGEST_AXIS + 1);
        next = tn_wire_put(next, TENSOR_SHAPE, TN_WIRE_VARINT, length);
        size *= length;
    }
    if (name)
        next = mempcpy(next, input->bytes + name->start, name->end - name->start);
    next = tn_wire_put(tn_wire_put(next, TENSOR_DTYPE, TN_WIRE_VARINT, dtype), TENSOR_RAW_DATA, TN_WIRE_BYTES,
                       size);
    for (size_t i = 0; i < size; i++)
        *next++ = input->bytes[data->value + i % (data->end - data->value)];
    replace_value(input, tensor, message, (size_t)(next - message));
}

static const char *pick_operator(void)
{
    static size_t count;
    while (tenon_operator_at(count))
        count++;
    return tenon_operator_at(pick(count))->name;
}

static void change_text(fuzz_bytes *input, const field *f)
{
    char number[32];
    const field *other = &own.fields[pick((size_t)own.count)];
    uint8_t first = f->value < f->end ? input->bytes[f->value] : 0;
    if (f->number == NODE_OP_TYPE && first >= 'A' && first <= 'Z') {
        const char *name = pick_operator();
        replace_value(input, f, name, strlen(name));
    } else if (first >= '0' && first <= '9' && f->end - f->value < sizeof number) {
        int length =
            pick(4) ? sprintf(number, "%" PRId64, pick_integer()) : sprintf(number, "%g", pick_real());
        replace_value(input, f, number, (size_t)length);
    } else if (f->number != TENSOR_RAW_DATA && other->type == TN_WIRE_BYTES &&
               other->end - other->value < LONGEST_NAME) {
        replace_value(input, f, input->bytes + other->value, other->end - other->value);
    } else {
        change_bytes(input->bytes + f->value, f->end - f->value);
    }
}

static void change_value(fuzz_bytes *input, const field *f)
{
    uint8_t encoded[2 * TN_WIRE_VARINT_BYTES];
    float real = pick_real();
    if (f->type == TN_WIRE_VARINT) {
        uint8_t *end = tn_wire_put(encoded, f->number, f->type, (uint64_t)pick_integer());
        replace(input, f->parent, f->start, f->end, encoded, (size_t)(end - encoded));
    } else if (f->type == TN_WIRE_FIXED32) {
        memcpy(input->bytes + f->value, &real, sizeof real);
    } else if (find_child(&own, f, TENSOR_RAW_DATA, TN_WIRE_BYTES)) {
        reshape_tensor(input, f);
    } else {
        change_text(input, f);
    }
}

static bool has_children(const field *f)
{
    return f + 1 < own.fields + own.count && f[1].parent == f - own.fields;
}

/* Most fields are names, and changing one seldom gets past the reader, so numbers come first. */
static const field *pick_promising_field(void)
{
    const field *f = &own.fields[pick((size_t)own.count)];
    for (int tries = 0; tries < 3 && f->type == TN_WIRE_BYTES && f->number != TENSOR_RAW_DATA; tries++)
        f = &own.fields[pick((size_t)own.count)];
    return f;
}

static void change_field(fuzz_bytes *input)
{
    const field *f = &own.fields[pick((size_t)own.count)], *other;
    const outline *source = pick(2) ? &donated : &own;
    switch (pick(10)) {
    case 0: replace(input, f->parent, f->start, f->end, "", 0); break;
    case 1: replace(input, f->parent, f->start, f->start, input->bytes + f->start, f->end - f->start); break;
    case 2: /* one of its kind takes its place */
        if ((other = pick_field(source, f->kind, 0xffff)))
            replace(input, f->parent, f->start, f->end, source->bytes + other->start,
                    other->end - other->start);
        break;
    case 3: /* it gets a neighbour that its kind has elsewhere */
        if ((other = pick_field(source, f->kind, 0xff00)))
            replace(input, f->parent, f->end, f->end, source->bytes + other->start,
                    other->end - other->start);
        break;
    case 4:
    case 5:
        if (!has_children(f) || find_child(&own, f, TENSOR_RAW_DATA, TN_WIRE_BYTES)) {
            change_value(input, f);
            break;
        }
        __attribute__((fallthrough));
    default: change_value(input, pick_promising_field());
    }
}

static void change_file(fuzz_bytes *input)
{
    enum { HEADER_BYTES = 128 };
    char number[32];
    size_t at = pick(pick(2) && input->size > HEADER_BYTES ? HEADER_BYTES : input->size);
    switch (pick(8)) {
    case 0: input->size = at; break;
    case 1:
        replace(input, NO_FIELD, at, at, number, (size_t)sprintf(number, "%" PRId64, pick_integer()));
        break;
    case 2:
    case 3: input->bytes[at] ^= 1 << pick(8); break;
    default: change_bytes(input->bytes + at, input->size - at < 8 ? input->size - at : 8);
    }
}

void fuzz_mutate(fuzz_bytes *input, const uint8_t *donor, size_t donor_size, uint64_t seed)
{
    random_state = seed;
    make_outline(&donated, donor, donor_size);
    do {
        make_outline(&own, input->bytes, input->size);
        if (own.count && pick(32))
            change_field(input);
        else if (input->size)
            change_file(input);
    } while (pick(3) == 0);
}
