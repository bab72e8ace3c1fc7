/* Failures, from Tenon's statuses to ONNX Runtime's and back; and its log. */
#include <stdio.h>

#include "ort/ort.h"

/* ORT_EP_FAIL is never used: ONNX Runtime's Python package answers it by running on without the provider. */
static OrtErrorCode code_for(tenon_status status)
{
    switch (status) {
    case TENON_INVALID_ARGUMENT: return ORT_INVALID_ARGUMENT;
    case TENON_INVALID_MODEL: return ORT_INVALID_GRAPH;
    case TENON_UNSUPPORTED: return ORT_NOT_IMPLEMENTED;
    case TENON_FILE_ERROR: return ORT_NO_SUCHFILE;
    default: return ORT_FAIL;
    }
}

OrtStatus *tn_to_ort_status(tenon_status status, const tenon_error *error)
{
    if (status == TENON_OK)
        return NULL;
    tenon_error named = *error;
    tn_error_prepend(&named, "Tenon: ");
    return tn_ort->CreateStatus(code_for(status), named.message);
}

OrtStatus *tn_ort_out_of_memory(void)
{
    tenon_error error;
    return tn_to_ort_status(tn_out_of_memory(&error), &error);
}

tenon_status tn_from_ort_status(OrtStatus *status, tenon_error *error)
{
    if (!status)
        return TENON_OK;
    bool blames_caller = tn_ort->GetErrorCode(status) == ORT_INVALID_ARGUMENT;
    tenon_status own = tn_error(error, blames_caller ? TENON_INVALID_ARGUMENT : TENON_INTERNAL_ERROR, "%s",
                                tn_ort->GetErrorMessage(status));
    tn_ort->ReleaseStatus(status);
    return own;
}

void tn_ort_require(tn_arena *arena, OrtStatus *status)
{
    tenon_error error;
    if (tn_from_ort_status(status, &error) != TENON_OK)
        tn_raise_error(arena, &error);
}

void tn_ort_log(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    tn_from_ort_status(tn_ort->Logger_LogMessage(logger, level, message, "tenon", 0, TN_ORT_NAME), NULL);
}
