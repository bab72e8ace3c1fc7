/* Strings built in an arena. */
#ifndef TN_BASE_TEXT_H
#define TN_BASE_TEXT_H

#include "base/arena.h"

/* Start one as `tn_text text = {.arena = arena};`. */
typedef struct tn_text {
    tn_arena *arena;
    char *bytes;
    size_t length;
    size_t capacity;
} tn_text;

TN_PRINTF(2) void tn_print(tn_text *text, const char *format, ...);
void tn_print_list(tn_text *text, const char *format, va_list arguments);

/* Appends text from a model in double quotes, with quotes and control characters escaped. */
void tn_print_quoted(tn_text *text, const char *foreign);

/* The text so far, ending in a zero byte. */
const char *tn_text_string(const tn_text *text);

/* A copy for the caller of the API, who frees it with tenon_text_free(). */
tenon_status tn_export_text(const tn_text *text, char **out_text, tenon_error *error);

TN_PRINTF(2) const char *tn_format(tn_arena *arena, const char *format, ...);

#endif
