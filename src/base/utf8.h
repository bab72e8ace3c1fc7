/* Characters in UTF-8 text. */
#ifndef TN_BASE_UTF8_H
#define TN_BASE_UTF8_H

#include "base/characters.h"

/* What a byte that starts no well-formed character is read as. */
#define TN_BAD_CHARACTER (TN_LAST_CHARACTER + 1)

/* A piece of a string, with no zero at its end. */
typedef struct tn_span {
    const char *start, *end;
} tn_span;

tn_span tn_whole_span(const char *string);

/* Reads the character at `*at`, which must be before `end`, and moves past it. */
uint32_t tn_read_character(const char **at, const char *end);

/* Writes one to four bytes, and returns where they end. */
char *tn_write_character(char *at, uint32_t character);

int64_t tn_count_characters(tn_span text);

#endif
