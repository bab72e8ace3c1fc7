#include "onnx/wire.h"

#include <limits.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "weights are used in place, and are little-endian");

#define LARGEST_FIELD_NUMBER ((1u << 29) - 1)

_Noreturn static void damaged(const tn_wire *wire, const char *cause)
{
    tn_raise(wire->source->arena, TENON_INVALID_MODEL,
             "the file is damaged, or is not ONNX: at byte %zu, %s; download or export it again",
             (size_t)(wire->next - wire->source->bytes), cause);
}

_Noreturn static void overrun(const tn_wire *wire)
{
    const tn_wire_source *source = wire->source;
    if (wire->end != source->bytes + source->size)
        damaged(wire, "a field runs past the end of its message");
    tn_raise(source->arena, TENON_INVALID_MODEL,
             "the file is cut off, or is not ONNX: it ends after %zu bytes, in the middle of a field; "
             "download or export it again",
             source->size);
}

static inline uint64_t take_varint(tn_wire *wire)
{
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        if (wire->next == wire->end)
            overrun(wire);
        uint8_t byte = *wire->next++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
    damaged(wire, "a number is longer than 64 bits");
}

static inline tn_wire take_bytes(tn_wire *wire, uint64_t size)
{
    if (size > tn_wire_size(*wire))
        overrun(wire);
    wire->next += size;
    return (tn_wire){wire->source, wire->next - size, wire->next};
}

static size_t fixed_size(tn_wire_type type)
{
    return type == TN_WIRE_FIXED32 ? 4 : 8;
}

tn_wire tn_wire_open(const tn_wire_source *source)
{
    if (source->size == 0)
        tn_raise(source->arena, TENON_INVALID_MODEL, "the file is empty; download or export it again");
    return (tn_wire){source, source->bytes, source->bytes + source->size};
}

void tn_wire_take(tn_wire *message, tn_wire_field *out_field)
{
    uint64_t tag = take_varint(message);
    if (tag >> 3 == 0 || tag >> 3 > LARGEST_FIELD_NUMBER)
        damaged(message, "a field has an impossible number");
    out_field->number = (uint32_t)(tag >> 3);
    out_field->type = (tn_wire_type)(tag & 7);
    switch (out_field->type) {
    case TN_WIRE_VARINT:
        out_field->value = *message;
        take_varint(message);
        out_field->value.end = message->next;
        return;
    case TN_WIRE_BYTES: out_field->value = take_bytes(message, take_varint(message)); return;
    case TN_WIRE_FIXED32:
    case TN_WIRE_FIXED64: out_field->value = take_bytes(message, fixed_size(out_field->type)); return;
    }
    damaged(message, "a field has an unknown encoding");
}

tn_wire_counts tn_wire_count(tn_wire message)
{
    tn_wire_counts counts = {0};
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number < TN_COUNT_OF(counts.of) && ++counts.of[field.number] == INT_MAX / 2)
            damaged(&message, "a list has over a billion items");
    }
    return counts;
}

static tn_wire expect(const tn_wire_field *field, tn_wire_type type)
{
    if (field->type != type)
        damaged(&field->value, "a field has the wrong encoding");
    return field->value;
}

int64_t tn_wire_integer(const tn_wire_field *field)
{
    tn_wire value = expect(field, TN_WIRE_VARINT);
    return (int64_t)take_varint(&value);
}

float tn_wire_float(const tn_wire_field *field)
{
    float value;
    memcpy(&value, expect(field, TN_WIRE_FIXED32).next, sizeof value);
    return value;
}

tn_wire tn_wire_bytes(const tn_wire_field *field)
{
    return expect(field, TN_WIRE_BYTES);
}

const char *tn_wire_text(const tn_wire_field *field)
{
    tn_wire text = tn_wire_bytes(field);
    size_t size = tn_wire_size(text);
    return size ? memcpy(TN_NEW(text.source->arena, char, size + 1), text.next, size) : "";
}

const char *tn_wire_name(const tn_wire_field *field)
{
    const char *name = tn_wire_text(field);
    if (strlen(name) != tn_wire_size(field->value))
        damaged(&field->value, "a name holds a zero byte");
    return name;
}

/* The numbers in one field of a repeated number, back to back. */
static tn_wire numbers_of(const tn_wire_field *field, tn_wire_type type)
{
    tn_wire numbers = field->type == TN_WIRE_BYTES ? field->value : expect(field, type);
    size_t size = tn_wire_size(numbers);
    if (type == TN_WIRE_VARINT ? size && numbers.end[-1] >= 0x80 : size % fixed_size(type) != 0)
        damaged(&numbers, "a list ends in the middle of a number");
    return numbers;
}

size_t tn_wire_count_numbers(tn_wire message, uint32_t number, tn_wire_type type)
{
    size_t count = 0;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number != number)
            continue;
        tn_wire numbers = numbers_of(&field, type);
        if (type != TN_WIRE_VARINT) {
            count += tn_wire_size(numbers) / fixed_size(type);
            continue;
        }
        for (; numbers.next < numbers.end; numbers.next++)
            count += *numbers.next < 0x80;
    }
    return count;
}

void tn_wire_read_numbers(tn_wire message, uint32_t number, tn_wire_type type, void *items, size_t item_size)
{
    char *to = items;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number != number)
            continue;
        for (tn_wire numbers = numbers_of(&field, type); numbers.next < numbers.end; to += item_size) {
            uint64_t value = 0;
            if (type == TN_WIRE_VARINT)
                value = take_varint(&numbers);
            else
                memcpy(&value, take_bytes(&numbers, fixed_size(type)).next, fixed_size(type));
            memcpy(to, &value, item_size);
        }
    }
}

static uint8_t *put_varint(uint8_t *to, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *to++ = (uint8_t)(value | 0x80);
    *to++ = (uint8_t)value;
    return to;
}

uint8_t *tn_wire_put(uint8_t *to, uint32_t number, tn_wire_type type, uint64_t varint)
{
    return put_varint(put_varint(to, (uint64_t)number << 3 | type), varint);
}

bool tn_wire_find(tn_wire message, uint32_t number, tn_wire_field *out_field)
{
    bool found = false;
    for (tn_wire_field field; tn_wire_next(&message, &field);) {
        if (field.number == number) {
            *out_field = field;
            found = true;
        }
    }
    return found;
}
