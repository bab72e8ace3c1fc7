/* CUDA streams for ONNX Runtime, on which partitions and copies queue their work.
 *
 * Tenon's own work is complete when its call returns. An application may have queued more on the same stream,
 * though, so whoever waits for a stream does wait for it. */
#include "device/gpu/gpu.h"
#include "ort/ort.h"

typedef struct stream {
    OrtSyncStreamImpl callbacks;
    tn_gpu *gpu;
    CUstream queue;
} stream;

typedef struct notification {
    OrtSyncNotificationImpl callbacks;
    stream *producer;
} notification;

static OrtStatus *wait_for_stream(OrtSyncStreamImpl *handle)
{
    const stream *self = (stream *)handle;
    const tn_cuda *cuda = &self->gpu->cuda;
    tenon_error error;
    tenon_status status = tn_gpu_enter(self->gpu, &error);
    if (status == TENON_OK) {
        status = tn_cuda_check(cuda, cuda->cuStreamSynchronize(self->queue), "wait for a stream", &error);
        tn_gpu_leave(self->gpu);
    }
    return tn_to_ort_status(status, &error);
}

/* ---- Notifications ---- */

static void release_notification(OrtSyncNotificationImpl *handle)
{
    tn_free(handle);
}

static OrtStatus *activate(OrtSyncNotificationImpl *handle)
{
    (void)handle;
    return NULL;
}

static OrtStatus *wait_on_host(OrtSyncNotificationImpl *handle)
{
    return wait_for_stream(&((notification *)handle)->producer->callbacks);
}

static OrtStatus *wait_on_device(OrtSyncNotificationImpl *handle, OrtSyncStream *consumer)
{
    (void)consumer;
    return wait_on_host(handle);
}

static OrtStatus *create_notification(OrtSyncStreamImpl *producer, OrtSyncNotificationImpl **out_notification)
{
    notification *self = tn_allocate(sizeof *self);
    if (!self)
        return tn_ort_out_of_memory();
    *self = (notification){{TN_ORT_VERSION, release_notification, activate, wait_on_device, wait_on_host},
                           (stream *)producer};
    *out_notification = &self->callbacks;
    return NULL;
}

/* ---- Streams ---- */

static void release_stream(OrtSyncStreamImpl *handle)
{
    stream *self = (stream *)handle;
    if (tn_gpu_enter(self->gpu, NULL) == TENON_OK) {
        self->gpu->cuda.cuStreamDestroy_v2(self->queue);
        tn_gpu_leave(self->gpu);
    }
    tenon_device_free(&self->gpu->device);
    tn_free(self);
}

static void *get_handle(OrtSyncStreamImpl *handle)
{
    return ((stream *)handle)->queue;
}

static OrtStatus *end_run(OrtSyncStreamImpl *handle)
{
    (void)handle;
    return NULL;
}

OrtStatus *tn_create_ort_stream(tn_ort_gpu *gpu, OrtSyncStreamImpl **out_stream)
{
    stream *self = tn_allocate(sizeof *self);
    if (!self)
        return tn_ort_out_of_memory();
    *self =
        (stream){{TN_ORT_VERSION, release_stream, get_handle, create_notification, wait_for_stream, end_run}};
    tenon_error error;
    tenon_status status = tn_enter_ort_gpu(gpu, &self->gpu, &error);
    if (status == TENON_OK) {
        /* Such a stream waits for CUDA's default one, where callers usually prepare their inputs. */
        const tn_cuda *cuda = &self->gpu->cuda;
        status = tn_cuda_check(cuda, cuda->cuStreamCreate(&self->queue, CU_STREAM_DEFAULT), "create a stream",
                               &error);
        tn_gpu_leave(self->gpu);
    }
    if (status != TENON_OK) {
        tn_free(self);
        return tn_to_ort_status(status, &error);
    }
    tn_device_retain(&self->gpu->device);
    *out_stream = &self->callbacks;
    return NULL;
}
