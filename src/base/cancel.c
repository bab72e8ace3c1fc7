#include "base/cancel.h"

#include <time.h>

#include "base/mutex.h"

typedef struct cancel_check {
    int (*function)(void *closure);
    void *closure;
} cancel_check;

static _Thread_local cancel_check current;

void tenon_set_cancel_check(int (*is_cancelled)(void *closure), void *closure)
{
    current = (cancel_check){is_cancelled, closure};
}

static tenon_status cancelled(tenon_error *error)
{
    return tn_error(error, TENON_CANCELLED, "the call was cancelled");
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
    return is_cancelled ? cancelled(error) : TENON_OK;
}

void tn_start_watch(tn_watch *watch, bool is_on)
{
    /* A needless write would take the cache line from every worker, at every kernel. */
    if (watch->is_on != is_on || watch->is_cancelled) {
        watch->is_on = is_on;
        watch->is_cancelled = false;
    }
}

static bool is_time_to_ask(tn_watch *watch)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    if (now.tv_nsec == watch->last_asked)
        return false;
    watch->last_asked = now.tv_nsec;
    return true;
}

bool tn_is_cancelled(tn_watch *watch, int worker)
{
    if (worker == 0 && watch->is_on && current.function && !watch->is_cancelled && is_time_to_ask(watch)) {
        /* If the check forks, the child has lost the other threads, with the work that they had in hand. */
        unsigned generation = tn_process_generation();
        tenon_error unused;
        if (tn_check_cancelled(&unused) != TENON_OK || tn_process_generation() != generation)
            watch->is_cancelled = true;
    }
    return watch->is_cancelled;
}

tenon_status tn_watch_status(const tn_watch *watch, tenon_error *error)
{
    return watch->is_cancelled ? cancelled(error) : TENON_OK;
}
