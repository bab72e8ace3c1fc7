#include "base/error.h"

#include <stdio.h>
#include <string.h>

tenon_status tn_error_list(tenon_error *error, tenon_status status, const char *format, va_list arguments)
{
    if (error) {
        error->status = status;
        vsnprintf(error->message, sizeof error->message, format, arguments);
    }
    return status;
}

tenon_status tn_error(tenon_error *error, tenon_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    tn_error_list(error, status, format, arguments);
    va_end(arguments);
    return status;
}

tenon_status tn_out_of_memory(tenon_error *error)
{
    return tn_error(error, TENON_OUT_OF_MEMORY, "out of memory");
}

void tn_error_prepend(tenon_error *error, const char *format, ...)
{
    if (!error)
        return;
    tenon_error cause = *error;
    va_list arguments;
    va_start(arguments, format);
    tn_error_list(error, cause.status, format, arguments);
    va_end(arguments);
    tn_error_append(error, "%s", cause.message);
}

void tn_error_append(tenon_error *error, const char *format, ...)
{
    if (!error)
        return;
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

const char *tenon_status_name(tenon_status status)
{
    switch (status) {
    case TENON_OK: return "ok";
    case TENON_INVALID_ARGUMENT: return "invalid_argument";
    case TENON_INVALID_MODEL: return "invalid_model";
    case TENON_UNSUPPORTED: return "unsupported";
    case TENON_OUT_OF_MEMORY: return "out_of_memory";
    case TENON_FILE_ERROR: return "file_error";
    case TENON_DEVICE_ERROR: return "device_error";
    case TENON_CANCELLED: return "cancelled";
    default: return "internal_error";
    }
}
