/* Ending long work early, at the wish of the thread that asked for it. */
#ifndef TN_BASE_CANCEL_H
#define TN_BASE_CANCEL_H

#include "base/error.h"

/* TENON_CANCELLED if this thread's cancel check says so. That may run any code of the caller's. */
tenon_status tn_check_cancelled(tenon_error *error);

#endif
