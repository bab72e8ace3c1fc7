/* Ending long work early, at the wish of the thread that asked for it. */
#ifndef TN_BASE_CANCEL_H
#define TN_BASE_CANCEL_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"

/* TENON_CANCELLED if this thread's cancel check says so. That may run any code of the caller's. */
tenon_status tn_check_cancelled(tenon_error *error);

/* Lets work that threads share be cancelled in its middle. Only the thread that asked for the work can ask
 * the cancel check, and the others learn its answer here. A zeroed watch never cancels. */
typedef struct tn_watch {
    bool is_on;
    atomic_bool is_cancelled;
    long last_asked; /* the nanoseconds of a coarse clock */
} tn_watch;

void tn_start_watch(tn_watch *watch, bool is_on);

/* Quick enough for every microsecond, as it asks the check only once in a few milliseconds. `worker` is 0 on
 * the thread that started the watch. A yes stands until the watch is started again. */
bool tn_is_cancelled(tn_watch *watch, int worker);

/* Once the threads are done: TENON_CANCELLED if any of them may have left work undone. */
tenon_status tn_watch_status(const tn_watch *watch, tenon_error *error);

#endif
