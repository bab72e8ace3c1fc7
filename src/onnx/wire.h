/* Protocol Buffers' wire format, read in place. Every length is checked against its message, and a fault
 * is raised as TENON_INVALID_MODEL with its position in the file. */
#ifndef TN_ONNX_WIRE_H
#define TN_ONNX_WIRE_H

#include "base/arena.h"

/* How a field's value is encoded. Numbered as on the wire. */
typedef enum tn_wire_type {
    TN_WIRE_VARINT = 0,
    TN_WIRE_FIXED64 = 1,
    TN_WIRE_BYTES = 2,
    TN_WIRE_FIXED32 = 5
} tn_wire_type;

/* The whole file, and the arena that takes copies and failures. */
typedef struct tn_wire_source {
    tn_arena *arena;
    const uint8_t *bytes;
    size_t size;
} tn_wire_source;

/* The part of a message that is still to be read. Copy it to read the message more than once. */
typedef struct tn_wire {
    const tn_wire_source *source;
    const uint8_t *next, *end;
} tn_wire;

typedef struct tn_wire_field {
    uint32_t number;
    tn_wire_type type;
    tn_wire value; /* the encoded value, without its tag or length */
} tn_wire_field;

static inline size_t tn_wire_size(tn_wire wire)
{
    return (size_t)(wire.end - wire.next);
}

/* The outermost message. */
tn_wire tn_wire_open(const tn_wire_source *source);

/* Takes the next field of a message that is not at its end. */
void tn_wire_take(tn_wire *message, tn_wire_field *out_field);

/* Takes the next field, or returns false at the end of the message. */
static inline bool tn_wire_next(tn_wire *message, tn_wire_field *out_field)
{
    const uint8_t *at = message->next;
    size_t room = tn_wire_size(*message);
    /* Most of a graph is short strings, whose tag and length are one byte each. */
    if (room >= 2 && (at[0] & 0x87) == TN_WIRE_BYTES && at[0] >> 3 && at[1] < 0x80 && at[1] <= room - 2) {
        message->next = at + 2 + at[1];
        *out_field = (tn_wire_field){at[0] >> 3, TN_WIRE_BYTES, {message->source, at + 2, message->next}};
    } else if (room) {
        tn_wire_take(message, out_field);
    }
    return room != 0;
}

/* Finds the last field with this number, which is the one that counts. */
bool tn_wire_find(tn_wire message, uint32_t number, tn_wire_field *out_field);

/* How many fields of a message have each of the small numbers. */
typedef struct tn_wire_counts {
    int of[24];
} tn_wire_counts;

tn_wire_counts tn_wire_count(tn_wire message);

/* A field's value. Each raises if the field is encoded as something else. */
int64_t tn_wire_integer(const tn_wire_field *field);
float tn_wire_float(const tn_wire_field *field);
tn_wire tn_wire_bytes(const tn_wire_field *field);

/* Zero-terminated copies. A name is refused if it holds a zero byte, since two names could then be taken
 * for one; other text just ends there. */
const char *tn_wire_text(const tn_wire_field *field);
const char *tn_wire_name(const tn_wire_field *field);

/* A repeated number may be packed, given one to a field, or both. These count them, and store the low
 * `item_size` bytes of each in `items`, which must have room for that count. */
size_t tn_wire_count_numbers(tn_wire message, uint32_t number, tn_wire_type type);
void tn_wire_read_numbers(tn_wire message, uint32_t number, tn_wire_type type, void *items, size_t item_size);

#define TN_WIRE_VARINT_BYTES 10

/* Writes a tag and then a varint, which is the value or the length of the bytes that follow. Returns the
 * end of what it wrote: at most 2 * TN_WIRE_VARINT_BYTES further on. */
uint8_t *tn_wire_put(uint8_t *to, uint32_t number, tn_wire_type type, uint64_t varint);

#endif
