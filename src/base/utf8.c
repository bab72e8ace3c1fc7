#include "base/utf8.h"

#include <string.h>

tn_span tn_whole_span(const char *string)
{
    return (tn_span){string, string + strlen(string)};
}

static int encoded_length(uint32_t character)
{
    return 1 + (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
}

uint32_t tn_read_character(const char **at, const char *end)
{
    uint32_t character;
    int length = tn_decode_within(*at, (size_t)(end - *at), &character);
    *at += length ? length : 1;
    return length ? character : TN_BAD_CHARACTER;
}

char *tn_write_character(char *at, uint32_t character)
{
    static const uint8_t first_bits[] = {0, 0, 0xc0, 0xe0, 0xf0};
    int length = encoded_length(character);
    for (int i = length - 1; i > 0; i--, character >>= 6)
        at[i] = (char)(0x80 | (character & 0x3f));
    at[0] = (char)(first_bits[length] | character);
    return at + length;
}

int64_t tn_count_characters(tn_span text)
{
    int64_t count = 0;
    for (; text.start < text.end; count++)
        tn_read_character(&text.start, text.end);
    return count;
}
