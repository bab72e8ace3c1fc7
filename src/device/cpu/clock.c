/* The CPU's timestamps. A step is complete when its launch returns, so they are the host's time. */
#include <time.h>

#include "device/device.h"

static tenon_status set(tn_stream *stream, tn_timestamp *stamp, tenon_error *error)
{
    (void)stream, (void)error;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    stamp->nanoseconds = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    return TENON_OK;
}

static tenon_status measure(tn_stream *stream, tn_timestamp from, tn_timestamp to, double *out_seconds,
                            tenon_error *error)
{
    (void)stream, (void)error;
    *out_seconds = (double)(to.nanoseconds - from.nanoseconds) / 1e9;
    return TENON_OK;
}

const tn_clock tn_cpu_clock = {set, measure};
