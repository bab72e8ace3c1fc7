/* Opening a GPU, and its memory. */
#include <stdio.h>
#include <string.h>

#include "device/gpu/choices.h"
#include "device/gpu/modules.h"

tenon_status tn_gpu_enter(tn_gpu *gpu, tenon_error *error)
{
    return tn_cuda_check(&gpu->cuda, gpu->cuda.cuCtxPushCurrent_v2(gpu->context), "use the GPU", error);
}

void tn_gpu_leave(tn_gpu *gpu)
{
    CUcontext left;
    gpu->cuda.cuCtxPopCurrent_v2(&left);
}

static void *allocate(tn_device *device, size_t bytes)
{
    tn_gpu *gpu = (tn_gpu *)device;
    if (tn_gpu_enter(gpu, NULL) != TENON_OK)
        return NULL;
    CUdeviceptr address;
    CUresult result = gpu->cuda.cuMemAlloc_v2(&address, bytes ? bytes : 1);
    tn_gpu_leave(gpu);
    return result == CUDA_SUCCESS ? (void *)(uintptr_t)address : NULL;
}

static void free_memory(tn_device *device, void *memory)
{
    tn_gpu *gpu = (tn_gpu *)device;
    if (!memory || tn_gpu_enter(gpu, NULL) != TENON_OK)
        return;
    gpu->cuda.cuMemFree_v2(tn_cuda_address(memory));
    tn_gpu_leave(gpu);
}

static tenon_status upload_weight(tn_device *device, void *to, const void *from, size_t bytes,
                                  tenon_error *error)
{
    tn_gpu *gpu = (tn_gpu *)device;
    if (bytes == 0)
        return TENON_OK;
    TN_CHECK(tn_gpu_enter(gpu, error));
    CUresult result = gpu->cuda.cuMemcpyHtoDAsync_v2(tn_cuda_address(to), from, bytes, gpu->upload_queue);
    if (result == CUDA_SUCCESS)
        result = gpu->cuda.cuStreamSynchronize(gpu->upload_queue);
    tn_gpu_leave(gpu);
    return tn_cuda_check(&gpu->cuda, result, "copy a weight to the GPU", error);
}

static void close_device(tn_device *device)
{
    tn_gpu *gpu = (tn_gpu *)device;
    tn_gpu_close_modules(gpu);
    tn_gpu_close_choices(gpu);
    pthread_mutex_destroy(&gpu->opening_cudnn);
    if (gpu->context && tn_gpu_enter(gpu, NULL) == TENON_OK) {
        if (gpu->blas)
            gpu->cuda.cublasLtDestroy(gpu->blas);
        if (gpu->upload_queue)
            gpu->cuda.cuStreamDestroy_v2(gpu->upload_queue);
        tn_gpu_leave(gpu);
    }
    if (gpu->context)
        gpu->cuda.cuDevicePrimaryCtxRelease_v2(gpu->handle);
    tn_free(gpu);
}

static const tn_device_methods methods = {
    .close = close_device,
    .allocate = allocate,
    .free = free_memory,
    .upload_weight = upload_weight,
    .prepare = tn_gpu_prepare,
    .forget = tn_gpu_forget,
    .trim = tn_gpu_trim,
    .print_kernels = tn_gpu_print_kernels,
    .open_stream = tn_gpu_open_stream,
    .close_stream = tn_gpu_close_stream,
    .begin = tn_gpu_begin,
    .end = tn_gpu_end,
    .launch = tn_gpu_launch,
    .wait = tn_gpu_wait,
    .copy = tn_gpu_copy,
    .copy_lines = tn_gpu_copy_lines,
    .clock = &tn_gpu_clock,
};

static tenon_status find_gpu(tn_gpu *gpu, int index, tenon_error *error)
{
    const tn_cuda *cuda = &gpu->cuda;
    int count;
    TN_CHECK(tn_cuda_check(cuda, cuda->cuDeviceGetCount(&count), "count the GPUs", error));
    if (index < 0 || index >= count)
        return tn_error(
            error, TENON_DEVICE_ERROR,
            "there is no GPU %d: the NVIDIA driver finds %d, numbered from 0; check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES",
            index, count);
    return tn_cuda_check(cuda, cuda->cuDeviceGet(&gpu->handle, index), "find the GPU", error);
}

static tenon_status read_properties(tn_gpu *gpu, tenon_error *error)
{
    const tn_cuda *cuda = &gpu->cuda;
    const char *action = "read the GPU's properties";
    int major, minor;
    const struct {
        CUdevice_attribute attribute;
        int *value;
    } wanted[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &gpu->processor_count},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, &gpu->warp_threads},
    };
    for (int i = 0; i < TN_COUNT_OF(wanted); i++)
        TN_CHECK(tn_cuda_check(cuda,
                               cuda->cuDeviceGetAttribute(wanted[i].value, wanted[i].attribute, gpu->handle),
                               action, error));
    gpu->own_architecture = gpu->architecture = 10 * major + minor;

    char model[100];
    size_t bytes;
    TN_CHECK(tn_cuda_check(cuda, cuda->cuDeviceGetName(model, sizeof model, gpu->handle), action, error));
    TN_CHECK(tn_cuda_check(cuda, cuda->cuDeviceTotalMem_v2(&bytes, gpu->handle), action, error));
    snprintf(gpu->device.description, sizeof gpu->device.description,
             "%s, %zu MiB, compute capability %d.%d, driver for CUDA %d.%d", model, bytes >> 20, major, minor,
             cuda->driver_version / 1000, cuda->driver_version % 1000 / 10);
    return TENON_OK;
}

static tenon_status choose_architecture(tn_gpu *gpu, const char *isa, tenon_error *error)
{
    if (!isa)
        return TENON_OK;
    int named, length = 0;
    if (sscanf(isa, "sm_%3d%n", &named, &length) != 1 || isa[length] || named < 10 ||
        named > gpu->architecture)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "this GPU has no instruction set \"%.100s\"; set \"isa\" or TENON_ISA to \"sm_%d\" "
                        "or an older one",
                        isa, gpu->architecture);
    gpu->architecture = named;
    size_t used = strlen(gpu->device.description);
    snprintf(gpu->device.description + used, sizeof gpu->device.description - used, ", code for sm_%d",
             named);
    return TENON_OK;
}

static tenon_status start_context(tn_gpu *gpu, tenon_error *error)
{
    const tn_cuda *cuda = &gpu->cuda;
    CUcontext context;
    TN_CHECK(
        tn_cuda_check(cuda, cuda->cuDevicePrimaryCtxRetain(&context, gpu->handle), "start the GPU", error));
    gpu->context = context;
    TN_CHECK(tn_gpu_enter(gpu, error));
    tenon_status status = tn_cuda_check(
        cuda, cuda->cuStreamCreate(&gpu->upload_queue, CU_STREAM_NON_BLOCKING), "create a stream", error);
    if (status == TENON_OK)
        status = tn_blas_check(cuda, cuda->cublasLtCreate(&gpu->blas), "start cuBLASLt", error);
    tn_gpu_leave(gpu);
    return status;
}

static tenon_status start(tn_gpu *gpu, int index, const char *isa, tenon_error *error)
{
    TN_CHECK(tn_cuda_load_driver(&gpu->cuda, error));
    TN_CHECK(find_gpu(gpu, index, error));
    TN_CHECK(read_properties(gpu, error));
    TN_CHECK(choose_architecture(gpu, isa, error));
    TN_CHECK(tn_cuda_load_toolkit(&gpu->cuda, gpu->architecture, error));
    TN_CHECK(start_context(gpu, error));
    TN_CHECK(tn_gpu_open_choices(gpu, error));
    return tn_gpu_open_modules(gpu, error);
}

tenon_status tn_cuda_open(int index, const char *isa, tn_device **out_device, tenon_error *error)
{
    *out_device = NULL;
    tn_gpu *gpu = tn_allocate_zeroed(sizeof *gpu);
    if (!gpu)
        return tn_out_of_memory(error);
    pthread_mutex_init(&gpu->opening_cudnn, NULL);
    tn_device *device = &gpu->device;
    device->methods = &methods;
    device->target = &tn_gpu_target;
    device->memory = TENON_MEMORY_CUDA;
    device->index = index;
    snprintf(device->name, sizeof device->name, "cuda:%u", (unsigned)index);

    tenon_status status = start(gpu, index, isa, error);
    if (status == TENON_OK)
        *out_device = device;
    else
        close_device(device);
    return status;
}
