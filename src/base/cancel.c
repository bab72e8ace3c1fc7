#include "base/cancel.h"

typedef struct cancel_check {
    int (*function)(void *closure);
    void *closure;
} cancel_check;

static _Thread_local cancel_check current;

void tenon_set_cancel_check(int (*is_cancelled)(void *closure), void *closure)
{
    current = (cancel_check){is_cancelled, closure};
}

tenon_status tn_check_cancelled(tenon_error *error)
{
    cancel_check check = current;
    if (!check.function)
        return TENON_OK;
    /* The function may call Tenon, with a check of its own or with none. */
    current.function = NULL;
    int is_cancelled = check.function(check.closure);
    current = check;
    return is_cancelled ? tn_error(error, TENON_CANCELLED, "the call was cancelled") : TENON_OK;
}
