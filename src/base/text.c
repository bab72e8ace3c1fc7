#include "base/text.h"

#include <stdio.h>
#include <string.h>

void tn_print_list(tn_text *text, const char *format, va_list arguments)
{
    va_list again;
    va_copy(again, arguments);
    size_t room = text->capacity - text->length;
    int written = vsnprintf(room ? text->bytes + text->length : NULL, room, format, again);
    va_end(again);
    if (written < 0)
        tn_raise(text->arena, TENON_OUT_OF_MEMORY, "a text is too long");
    if ((size_t)written >= room) {
        size_t capacity = 2 * text->length + (size_t)written + 32;
        char *bytes = TN_NEW(text->arena, char, capacity);
        if (text->length)
            memcpy(bytes, text->bytes, text->length);
        text->bytes = bytes;
        text->capacity = capacity;
        vsnprintf(bytes + text->length, capacity - text->length, format, arguments);
    }
    text->length += (size_t)written;
}

void tn_print(tn_text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tn_print_list(text, format, arguments);
    va_end(arguments);
}

void tn_print_quoted(tn_text *text, const char *foreign)
{
    tn_print(text, "\"");
    for (const unsigned char *c = (const unsigned char *)foreign; *c; c++) {
        if (*c < ' ' || *c == 0x7f)
            tn_print(text, "\\x%02x", *c);
        else
            tn_print(text, *c == '"' || *c == '\\' ? "\\%c" : "%c", *c);
    }
    tn_print(text, "\"");
}

const char *tn_text_string(const tn_text *text)
{
    return text->bytes ? text->bytes : "";
}

tenon_status tn_export_text(const tn_text *text, char **out_text, tenon_error *error)
{
    *out_text = tn_allocate(text->length + 1);
    if (!*out_text)
        return tn_out_of_memory(error);
    memcpy(*out_text, tn_text_string(text), text->length + 1);
    return TENON_OK;
}

void tenon_text_free(char *text)
{
    tn_free(text);
}

const char *tn_format(tn_arena *arena, const char *format, ...)
{
    tn_text text = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    tn_print_list(&text, format, arguments);
    va_end(arguments);
    return tn_text_string(&text);
}
