/* Choosing and opening a device. */
#include <stdlib.h>
#include <string.h>

#include "base/threads.h"
#include "runtime/options.h"
#include "runtime/program.h"

const char *tenon_version(void)
{
    return TENON_VERSION;
}

static void close_bare_device(tn_device *device)
{
    tn_free(device);
}

/* A device that runs no plans. */
static tenon_status open_bare_device(const tn_device *like, tn_device **out_device, tenon_error *error)
{
    static const tn_device_methods methods = {.close = close_bare_device};
    *out_device = tn_allocate(sizeof **out_device);
    if (!*out_device)
        return tn_out_of_memory(error);
    **out_device = *like;
    (*out_device)->methods = &methods;
    return TENON_OK;
}

static bool names_cuda(const char *name, int *out_index)
{
    return strcmp(name, "cuda") == 0 ||
           (strncmp(name, "cuda:", 5) == 0 && tn_parse_number(name + 5, 0, 9999, out_index));
}

static void start_device(tn_device *device)
{
    device->references = 1;
    tn_pool_start(&device->pool, device, device->memory == TENON_MEMORY_HOST);
    tn_pool_start(&device->host_pool, device, true);
}

/* Plans depend on the kind of a device and on nothing else about it, so no driver is needed to make one. */
tenon_status tn_describe_device(const char *name, tenon_device **out_device, tenon_error *error)
{
    static const tn_device cpu = {.target = &tn_cpu_target, .name = "cpu"};
    static const tn_device gpu = {.target = &tn_gpu_target, .memory = TENON_MEMORY_CUDA, .name = "cuda"};
    int index;
    if (strcmp(name, "auto") == 0)
        name = tenon_cuda_device_count() ? "cuda" : "cpu";
    if (strcmp(name, "cpu") != 0 && !names_cuda(name, &index))
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "there are no plans for a device \"%.100s\"; choose \"auto\", \"cpu\" or \"cuda\"",
                        name);
    TN_CHECK(open_bare_device(strcmp(name, "cpu") == 0 ? &cpu : &gpu, out_device, error));
    start_device(*out_device);
    return TENON_OK;
}

static tenon_status open_named(const char *name, int threads, const char *isa, tn_device **out_device,
                               tenon_error *error)
{
    /* One variable serves every device of a process, so each takes only the names of its own kind. */
    bool names_gpu = isa && strncmp(isa, "sm", 2) == 0;
    const char *cpu_isa = names_gpu ? NULL : isa, *gpu_isa = names_gpu ? isa : NULL;
    int index = 0;
    if (strcmp(name, "auto") == 0) {
        for (int count = tenon_cuda_device_count(); index < count; index++) {
            if (tn_cuda_open(index, gpu_isa, out_device, NULL) == TENON_OK)
                return TENON_OK;
        }
        name = "cpu";
    }
    if (strcmp(name, "cpu") == 0)
        return tn_cpu_open(threads, cpu_isa, out_device, error);
    if (strcmp(name, "reference") == 0)
        return open_bare_device(
            &(tn_device){.name = "reference",
                         .description = "the plain evaluator, in double precision on one thread"},
            out_device, error);
    if (names_cuda(name, &index))
        return tn_cuda_open(index, gpu_isa, out_device, error);
    return tn_error(
        error, TENON_INVALID_ARGUMENT,
        "there is no device \"%.100s\"; choose \"auto\", \"cpu\", \"cuda\", \"cuda:N\" or \"reference\"",
        name);
}

tenon_status tenon_device_open(const char *name, const tenon_option *options, tenon_device **out_device,
                               tenon_error *error)
{
    if (out_device)
        *out_device = NULL;
    if (!name || !out_device)
        return tn_null_argument(error, __func__);
    enum { THREADS, ISA, OPTION_COUNT };
    const char *values[OPTION_COUNT];
    TN_CHECK(tn_read_options(options, (const char *[]){"threads", "isa"}, OPTION_COUNT, values, error));
    int threads = values[THREADS] ? 0 : tn_core_count();
    if (values[THREADS] && !tn_parse_number(values[THREADS], 1, TN_MAX_THREADS, &threads))
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "\"threads\" must be a number from 1 to %d, not \"%.100s\"", TN_MAX_THREADS,
                        values[THREADS]);

    tn_device *device = NULL;
    TN_CHECK(open_named(name, threads, values[ISA] ? values[ISA] : getenv("TENON_ISA"), &device, error));
    start_device(device);
    *out_device = device;
    return TENON_OK;
}

tn_device *tn_device_retain(tn_device *device)
{
    device->references++;
    return device;
}

void tenon_device_free(tenon_device *device)
{
    if (!device || --device->references > 0)
        return;
    tn_pool_finish(&device->pool);
    tn_pool_finish(&device->host_pool);
    device->methods->close(device);
}

const char *tenon_device_name(const tenon_device *device)
{
    return device->name;
}

const char *tenon_device_description(const tenon_device *device)
{
    return device->description;
}

size_t tenon_device_peak_bytes(tenon_device *device)
{
    return tn_pool_peak_bytes(&device->pool);
}
