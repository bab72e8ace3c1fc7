/* Which characters of a model's text may be shown as they are. It is all inline, so that the command can use
 * it without reaching into the library. */
#ifndef TN_BASE_CHARACTERS_H
#define TN_BASE_CHARACTERS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define TN_REPLACEMENT_CHARACTER 0xfffd
#define TN_LAST_CHARACTER 0x10ffff

/* Returns the length of the UTF-8 character at `text`, or 0 if there is none. It reads at least one byte, at
 * most `available`, and none past a zero. */
static inline int tn_decode_within(const char *text, size_t available, uint32_t *out_code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    uint32_t code = (unsigned char)text[0];
    int length = code < 0x80 ? 1 : code < 0xc0 ? 0 : code < 0xe0 ? 2 : code < 0xf0 ? 3 : code < 0xf8 ? 4 : 0;
    if (length > 1)
        code &= 0x7fu >> length;
    for (int i = 1; i < length; i++) {
        if ((size_t)i >= available || (text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    *out_code = code;
    return code < smallest[length] || code > TN_LAST_CHARACTER || (code >= 0xd800 && code <= 0xdfff) ? 0
                                                                                                     : length;
}

static inline int tn_decode_character(const char *text, uint32_t *out_code)
{
    return tn_decode_within(text, SIZE_MAX, out_code);
}

/* Control characters, and those that break lines or change the direction of writing. */
static inline bool tn_is_unsafe_character(uint32_t code)
{
    return code < ' ' || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

/* The bytes before the first character that is broken, unsafe or among `special`. */
static inline size_t tn_count_harmless(const char *text, const char *special)
{
    size_t count = 0;
    uint32_t code;
    for (int length; (length = tn_decode_character(text + count, &code)) && !tn_is_unsafe_character(code) &&
                     !strchr(special, text[count]);)
        count += (size_t)length;
    return count;
}

#endif
