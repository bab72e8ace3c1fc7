/* Reporting a failure to the caller. */
#ifndef TN_BASE_ERROR_H
#define TN_BASE_ERROR_H

#include <stdarg.h>

#include "tenon/tenon.h"

#define TN_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns from the calling function if `call` fails. */
#define TN_CHECK(call)                  \
    do {                                \
        tenon_status checked_ = (call); \
        if (checked_ != TENON_OK)       \
            return checked_;            \
    } while (0)

/* These fill in `error`, which may be NULL, and return `status`. */
TN_PRINTF(3) tenon_status tn_error(tenon_error *error, tenon_status status, const char *format, ...);
tenon_status tn_error_list(tenon_error *error, tenon_status status, const char *format, va_list arguments);
tenon_status tn_out_of_memory(tenon_error *error);

/* Add context before or after the message that `error` already holds. */
TN_PRINTF(2) void tn_error_prepend(tenon_error *error, const char *format, ...);
TN_PRINTF(2) void tn_error_append(tenon_error *error, const char *format, ...);

#endif
