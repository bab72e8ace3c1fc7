/* A GPU's memory as ONNX Runtime uses it: for feeds, fetches, IO binding, and the edges of partitions. */
#include "base/tensor.h"
#include "device/gpu/gpu.h"
#include "ort/graph.h"

#define BUCKET_COUNT 1024

tn_ort_gpu *tn_gpu_with_memory(const tn_ort_gpus *gpus, const OrtMemoryDevice *memory)
{
    uint32_t index = tn_ort_ep->MemoryDevice_GetDeviceId(memory);
    bool is_ours = tn_ort_ep->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_GPU &&
                   tn_ort_ep->MemoryDevice_GetMemoryType(memory) == OrtDeviceMemoryType_DEFAULT &&
                   tn_ort_ep->MemoryDevice_GetVendorId(memory) == TN_NVIDIA_VENDOR;
    return is_ours && index < (uint32_t)gpus->count ? &gpus->items[index] : NULL;
}

static tenon_status open_gpu(tn_ort_gpu *gpu, tn_device **out_device, tenon_error *error)
{
    pthread_mutex_lock(&gpu->opening);
    tenon_status status = gpu->device ? TENON_OK : tenon_device_open(gpu->name, NULL, &gpu->device, error);
    *out_device = gpu->device;
    pthread_mutex_unlock(&gpu->opening);
    return status;
}

tenon_status tn_enter_ort_gpu(tn_ort_gpu *gpu, tn_gpu **out_gpu, tenon_error *error)
{
    tn_device *device;
    TN_CHECK(open_gpu(gpu, &device, error));
    *out_gpu = (tn_gpu *)device;
    return tn_gpu_enter(*out_gpu, error);
}

/* ---- The allocator ---- */

/* ONNX Runtime calls it for each tensor of each run, so it draws on the device's pool. */
typedef struct allocator {
    OrtAllocator callbacks;
    tn_ort_gpu *gpu;
    pthread_mutex_t mutex;
    tn_block *lent[BUCKET_COUNT]; /* by their addresses, which is all that comes back */
} allocator;

static tn_block **bucket_of(allocator *self, const void *memory)
{
    return &self->lent[tn_hash((const void *)&memory, sizeof memory) % BUCKET_COUNT];
}

static void *allocate(OrtAllocator *handle, size_t bytes)
{
    allocator *self = (allocator *)handle;
    tn_device *device;
    tn_block *block;
    if (open_gpu(self->gpu, &device, NULL) != TENON_OK ||
        tn_pool_take(&device->pool, bytes, &block, NULL) != TENON_OK)
        return NULL;
    pthread_mutex_lock(&self->mutex);
    tn_block **bucket = bucket_of(self, block->memory);
    block->next = *bucket;
    *bucket = block;
    pthread_mutex_unlock(&self->mutex);
    return block->memory;
}

/* Runs and copies return only once they are complete, so no queued work of ours still uses the memory. */
static void free_memory(OrtAllocator *handle, void *memory)
{
    allocator *self = (allocator *)handle;
    pthread_mutex_lock(&self->mutex);
    tn_block **link = bucket_of(self, memory);
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    tn_block *block = *link;
    if (block)
        *link = block->next;
    pthread_mutex_unlock(&self->mutex);
    tn_pool_give_back(block);
}

static const OrtMemoryInfo *get_info(const OrtAllocator *handle)
{
    return ((const allocator *)handle)->gpu->memory_info;
}

OrtStatus *tn_create_allocator(tn_ort_gpu *gpu, OrtAllocator **out_allocator)
{
    allocator *self = tn_allocate_zeroed(sizeof *self);
    if (!self)
        return tn_ort_out_of_memory();
    self->callbacks = (OrtAllocator){TN_ORT_VERSION, allocate, free_memory, get_info, .Reserve = allocate};
    self->gpu = gpu;
    pthread_mutex_init(&self->mutex, NULL);
    *out_allocator = &self->callbacks;
    return NULL;
}

void tn_free_allocator(OrtAllocator *handle)
{
    allocator *self = (allocator *)handle;
    if (self)
        pthread_mutex_destroy(&self->mutex);
    tn_free(self);
}

/* ---- Copies ---- */

typedef struct copier {
    OrtDataTransferImpl callbacks;
    const tn_ort_gpus *gpus;
} copier;

static bool is_on_host(const OrtMemoryDevice *memory)
{
    return tn_ort_ep->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU ||
           tn_ort_ep->MemoryDevice_GetMemoryType(memory) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

static bool can_copy(const OrtDataTransferImpl *handle, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to)
{
    const tn_ort_gpus *gpus = ((const copier *)handle)->gpus;
    const tn_ort_gpu *source = tn_gpu_with_memory(gpus, from), *target = tn_gpu_with_memory(gpus, to);
    return source ? target || is_on_host(to) : target && is_on_host(from);
}

static tenon_status copy_tensor(const copier *self, const OrtValue *from, OrtValue *to, OrtSyncStream *stream,
                                tenon_error *error)
{
    tenon_tensor source, target;
    size_t bytes;
    TN_CHECK(tn_view_ort_tensor(from, &source, error));
    TN_CHECK(tn_view_ort_tensor(to, &target, error));
    if (source.dtype == TENON_STRING)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "strings cannot be put on a GPU; leave them on the host");
    TN_CHECK(tn_from_ort_status(tn_ort->GetTensorSizeInBytes(from, &bytes), error));
    if (bytes == 0)
        return TENON_OK;
    tn_ort_gpu *from_gpu = tn_gpu_with_memory(self->gpus, tn_ort_ep->Value_GetMemoryDevice(from));
    tn_ort_gpu *to_gpu = tn_gpu_with_memory(self->gpus, tn_ort_ep->Value_GetMemoryDevice(to));
    tn_gpu *gpu;
    TN_CHECK(tn_enter_ort_gpu(to_gpu ? to_gpu : from_gpu, &gpu, error));
    const tn_cuda *cuda = &gpu->cuda;
    CUstream queue = stream ? tn_ort->SyncStream_GetHandle(stream) : NULL;
    CUdeviceptr source_address = tn_cuda_address(source.data), target_address = tn_cuda_address(target.data);
    CUresult result = !from_gpu ? cuda->cuMemcpyHtoDAsync_v2(target_address, source.data, bytes, queue)
                      : !to_gpu ? cuda->cuMemcpyDtoHAsync_v2(target.data, source_address, bytes, queue)
                                : cuda->cuMemcpyDtoDAsync_v2(target_address, source_address, bytes, queue);
    if (result == CUDA_SUCCESS)
        result = cuda->cuStreamSynchronize(queue);
    tn_gpu_leave(gpu);
    return tn_cuda_check(cuda, result, "copy a tensor", error);
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *handle, const OrtValue **from, OrtValue **to,
                               OrtSyncStream **streams, size_t count)
{
    tenon_error error;
    tenon_status status = TENON_OK;
    for (size_t i = 0; i < count && status == TENON_OK; i++)
        status = copy_tensor((copier *)handle, from[i], to[i], streams ? streams[i] : NULL, &error);
    return tn_to_ort_status(status, &error);
}

static void release_copier(OrtDataTransferImpl *handle)
{
    tn_free(handle);
}

OrtStatus *tn_create_copier(const tn_ort_gpus *gpus, OrtDataTransferImpl **out_copier)
{
    copier *self = tn_allocate(sizeof *self);
    if (!self)
        return tn_ort_out_of_memory();
    *self = (copier){{TN_ORT_VERSION, release_copier, can_copy, copy_tensors}, gpus};
    *out_copier = &self->callbacks;
    return NULL;
}
