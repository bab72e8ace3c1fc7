/* The library's two entry points, and the factory that lists Tenon's devices and opens providers on them. */
#include <stdio.h>
#include <stdlib.h>

#include "ort/ort.h"

/* In a device's metadata: its name for tenon_device_open(). */
#define DEVICE_KEY "device"

const OrtApi *tn_ort;
const OrtEpApi *tn_ort_ep;
int tn_ort_release;

typedef struct factory {
    OrtEpFactory callbacks;
    tn_ort_gpus gpus;
    OrtCustomOpDomain *schemas;
} factory;

static const char *get_name(const OrtEpFactory *self)
{
    (void)self;
    return TN_ORT_NAME;
}

static const char *get_vendor(const OrtEpFactory *self)
{
    (void)self;
    return "Tenon";
}

static uint32_t get_vendor_id(const OrtEpFactory *self)
{
    (void)self;
    return 0;
}

static const char *get_version(const OrtEpFactory *self)
{
    (void)self;
    return TENON_VERSION;
}

/* ---- Devices ---- */

/* ONNX Runtime's own list of GPUs is not in CUDA's order, and ignores CUDA_VISIBLE_DEVICES. */
static OrtStatus *announce_gpus(tn_ort_gpus *gpus)
{
    int count = tenon_cuda_device_count();
    gpus->items = tn_allocate_zeroed((size_t)count * sizeof *gpus->items);
    if (!gpus->items)
        return tn_ort_out_of_memory();
    for (int index = 0; index < count; index++) {
        tn_ort_gpu *gpu = &gpus->items[gpus->count++];
        snprintf(gpu->name, sizeof gpu->name, "cuda:%u", (unsigned)index);
        pthread_mutex_init(&gpu->opening, NULL);
        TN_ORT_CHECK(tn_ort_ep->CreateHardwareDevice(OrtHardwareDeviceType_GPU, TN_NVIDIA_VENDOR,
                                                     (uint32_t)index, "NVIDIA", NULL, &gpu->hardware));
        TN_ORT_CHECK(tn_ort->CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, TN_NVIDIA_VENDOR, index,
                                                 OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator,
                                                 &gpu->memory_info));
    }
    return NULL;
}

static OrtStatus *offer_device(OrtEpFactory *self, const OrtHardwareDevice *hardware, const char *name,
                               OrtEpDevice **out_device)
{
    OrtKeyValuePairs *metadata;
    tn_ort->CreateKeyValuePairs(&metadata);
    tn_ort->AddKeyValuePair(metadata, DEVICE_KEY, name);
    OrtStatus *status = tn_ort_ep->CreateEpDevice(self, hardware, metadata, NULL, out_device);
    tn_ort->ReleaseKeyValuePairs(metadata);
    return status;
}

static OrtStatus *list_devices(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                               size_t hardware_count, OrtEpDevice **devices, size_t room, size_t *out_count)
{
    const tn_ort_gpus *gpus = &((factory *)self)->gpus;
    *out_count = 0;
    for (int i = 0; i < gpus->count && *out_count < room; i++) {
        TN_ORT_CHECK(offer_device(self, gpus->items[i].hardware, gpus->items[i].name, &devices[*out_count]));
        TN_ORT_CHECK(
            tn_ort_ep->EpDevice_AddAllocatorInfo(devices[(*out_count)++], gpus->items[i].memory_info));
    }
    /* There is room for eight. The CPU takes the last place even on a machine with as many GPUs. */
    for (size_t i = 0; i < hardware_count && room > 0; i++) {
        if (tn_ort->HardwareDevice_Type(hardware[i]) != OrtHardwareDeviceType_CPU)
            continue;
        if (*out_count == room)
            tn_ort_ep->ReleaseEpDevice(devices[--*out_count]);
        TN_ORT_CHECK(offer_device(self, hardware[i], "cpu", &devices[*out_count]));
        ++*out_count;
        break;
    }
    return NULL;
}

static OrtStatus *create_provider(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **out_provider)
{
    (void)self;
    (void)hardware;
    *out_provider = NULL;
    if (count != 1)
        return tn_ort->CreateStatus(
            ORT_INVALID_ARGUMENT, "Tenon: a session runs on one device; choose one by the entry \"" DEVICE_KEY
                                  "\" of its metadata, such as \"cpu\" or \"cuda:0\"");
    return tn_open_provider(tn_ort->GetKeyValue(metadata[0], DEVICE_KEY), options, logger, out_provider);
}

static void release_provider(OrtEpFactory *self, OrtEp *provider)
{
    (void)self;
    tn_close_provider(provider);
}

/* ---- What only a GPU needs. For other memory, NULL leaves the matter to ONNX Runtime. ---- */

static OrtStatus *create_allocator(OrtEpFactory *self, const OrtMemoryInfo *memory,
                                   const OrtKeyValuePairs *options, OrtAllocator **out_allocator)
{
    (void)options;
    tn_ort_gpu *gpu =
        memory ? tn_gpu_with_memory(&((factory *)self)->gpus, tn_ort_ep->MemoryInfo_GetMemoryDevice(memory))
               : NULL;
    *out_allocator = NULL;
    return gpu ? tn_create_allocator(gpu, out_allocator) : NULL;
}

static void release_allocator(OrtEpFactory *self, OrtAllocator *allocator)
{
    (void)self;
    tn_free_allocator(allocator);
}

static OrtStatus *create_copier(OrtEpFactory *self, OrtDataTransferImpl **out_copier)
{
    const tn_ort_gpus *gpus = &((factory *)self)->gpus;
    *out_copier = NULL;
    return gpus->count ? tn_create_copier(gpus, out_copier) : NULL;
}

static bool has_streams(const OrtEpFactory *self)
{
    return ((const factory *)self)->gpus.count > 0;
}

static OrtStatus *create_stream(OrtEpFactory *self, const OrtMemoryDevice *memory,
                                const OrtKeyValuePairs *options, OrtSyncStreamImpl **out_stream)
{
    (void)options;
    tn_ort_gpu *gpu = tn_gpu_with_memory(&((factory *)self)->gpus, memory);
    *out_stream = NULL;
    return gpu ? tn_create_ort_stream(gpu, out_stream) : NULL;
}

/* ---- Schemas ---- */

static OrtStatus *count_domains(OrtEpFactory *self, size_t *out_count)
{
    (void)self;
    *out_count = 1;
    return NULL;
}

static OrtStatus *list_domains(OrtEpFactory *self, OrtCustomOpDomain **domains, size_t count)
{
    if (count)
        domains[0] = ((factory *)self)->schemas;
    return NULL;
}

/* ---- Entry points ---- */

TENON_API OrtStatus *ReleaseEpFactory(OrtEpFactory *handle);
TENON_API OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base,
                                       const OrtLogger *logger, OrtEpFactory **factories, size_t room,
                                       size_t *out_count);

OrtStatus *ReleaseEpFactory(OrtEpFactory *handle)
{
    factory *self = (factory *)handle;
    for (tn_ort_gpu *gpu = self->gpus.items; gpu < self->gpus.items + self->gpus.count; gpu++) {
        tenon_device_free(gpu->device);
        tn_ort->ReleaseMemoryInfo(gpu->memory_info);
        tn_ort_ep->ReleaseHardwareDevice(gpu->hardware);
        pthread_mutex_destroy(&gpu->opening);
    }
    tn_free(self->gpus.items);
    tn_ort->ReleaseCustomOpDomain(self->schemas);
    tn_free(self);
    return NULL;
}

/* The version is read from its text, because a host that is asked for a newer interface prints a complaint.
 */
static OrtStatus *connect_to_host(const OrtApiBase *base)
{
    const char *version = base->GetVersionString();
    char *end;
    long major = strtol(version, &end, 10), minor = *end == '.' ? strtol(end + 1, NULL, 10) : 0;
    int release = major > 1 ? INT32_MAX : (int)minor;
    const OrtApi *api = release >= TN_ORT_VERSION ? base->GetApi(TN_ORT_VERSION) : NULL;
    if (!api) {
        char message[200];
        snprintf(message, sizeof message,
                 "Tenon needs ONNX Runtime 1.%d or later, but this is %.40s; upgrade onnxruntime",
                 TN_ORT_VERSION, version);
        return base->GetApi(1)->CreateStatus(ORT_NOT_IMPLEMENTED, message);
    }
    tn_ort = api;
    tn_ort_release = release;
    tn_ort_ep = api->GetEpApi();
    return NULL;
}

OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t room, size_t *out_count)
{
    (void)registered_name;
    (void)logger;
    *out_count = 0;
    TN_ORT_CHECK(connect_to_host(base));
    if (room == 0)
        return tn_ort->CreateStatus(ORT_INVALID_ARGUMENT, "Tenon: there is no room for its factory");
    factory *self = tn_allocate_zeroed(sizeof *self);
    if (!self)
        return tn_ort_out_of_memory();
    self->callbacks = (OrtEpFactory){.ort_version_supported = TN_ORT_VERSION,
                                     .GetName = get_name,
                                     .GetVendor = get_vendor,
                                     .GetVendorId = get_vendor_id,
                                     .GetVersion = get_version,
                                     .GetSupportedDevices = list_devices,
                                     .CreateEp = create_provider,
                                     .ReleaseEp = release_provider,
                                     .CreateAllocator = create_allocator,
                                     .ReleaseAllocator = release_allocator,
                                     .CreateDataTransfer = create_copier,
                                     .IsStreamAware = has_streams,
                                     .CreateSyncStreamForDevice = create_stream,
                                     .GetNumCustomOpDomains = count_domains,
                                     .GetCustomOpDomains = list_domains};
    OrtStatus *status = announce_gpus(&self->gpus);
    status = status ? status : tn_create_schemas(&self->schemas);
    if (status) {
        ReleaseEpFactory(&self->callbacks);
        return status;
    }
    factories[(*out_count)++] = &self->callbacks;
    return NULL;
}
