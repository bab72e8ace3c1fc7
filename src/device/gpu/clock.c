/* The GPU's timestamps, which are CUDA events. */
#include "device/gpu/commands.h"

static tenon_status record(tn_gpu_stream *stream, CUstream queue, const void *event, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    return tn_cuda_check(cuda, cuda->cuEventRecord(*(const CUevent *)event, queue), "set a timer", error);
}

static tenon_status set(tn_stream *handle, tn_timestamp *stamp, tenon_error *error)
{
    tn_gpu_stream *stream = (tn_gpu_stream *)handle;
    const tn_cuda *cuda = &stream->gpu->cuda;
    if (!stamp->event) {
        CUevent event;
        TN_CHECK(tn_cuda_check(cuda, cuda->cuEventCreate(&event, CU_EVENT_DEFAULT), "create a timer", error));
        stamp->event = event;
    }
    CUevent event = stamp->event;
    TN_CHECK(tn_gpu_queue_call(stream, record, &event, sizeof(CUevent), error));
    tn_gpu_forgo_graph(stream); /* an event that was recorded in one cannot be read */
    return TENON_OK;
}

static tenon_status measure(tn_stream *handle, tn_timestamp from, tn_timestamp to, double *out_seconds,
                            tenon_error *error)
{
    const tn_cuda *cuda = &((tn_gpu_stream *)handle)->gpu->cuda;
    float milliseconds = 0;
    CUresult result = cuda->cuEventElapsedTime(&milliseconds, from.event, to.event);
    *out_seconds = milliseconds / 1e3;
    return tn_cuda_check(cuda, result, "read a timer", error);
}

static void release(tn_stream *handle, tn_timestamp *stamps, size_t count)
{
    tn_gpu *gpu = ((tn_gpu_stream *)handle)->gpu;
    if (tn_gpu_enter(gpu, NULL) != TENON_OK)
        return;
    for (size_t i = 0; i < count; i++) {
        if (stamps[i].event)
            gpu->cuda.cuEventDestroy_v2(stamps[i].event);
    }
    tn_gpu_leave(gpu);
}

const tn_clock tn_gpu_clock = {set, measure, release};
