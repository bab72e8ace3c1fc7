#include "device/gpu/compiler.h"

#include <stdio.h>

#include "base/memory.h"

/* header_names and header_texts: every file of kernels/, which any source may include. */
#include "kernels/headers.inc"

#define OPTION_COUNT 8

typedef struct options {
    const char *items[OPTION_COUNT];
} options;

/* Every operation rounds by itself, as on the CPU: no contraction, no flushing, exact division and roots. */
static options options_for(const tn_gpu_compiler *compiler, tn_index_width width)
{
    return (options){{compiler->target_option, width == TN_INDEX_32 ? "-DINDEX_BITS=32" : "-DINDEX_BITS=64",
                      "--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true",
                      "--disable-warnings"}};
}

static tenon_status check(const tn_cuda *cuda, nvrtcResult result, tenon_error *error)
{
    if (result == NVRTC_SUCCESS)
        return TENON_OK;
    tenon_status status = result == NVRTC_ERROR_OUT_OF_MEMORY ? TENON_OUT_OF_MEMORY
                          : result == NVRTC_ERROR_COMPILATION ? TENON_INTERNAL_ERROR
                                                              : TENON_DEVICE_ERROR;
    return tn_error(error, status, "cannot compile kernels for the GPU: %s",
                    cuda->nvrtcGetErrorString(result));
}

/* The newest architecture that NVRTC knows and that is no newer than the GPU's, or 0. */
static tenon_status nearest_architecture(const tn_cuda *cuda, int architecture, int *out_nearest,
                                         tenon_error *error)
{
    int count;
    TN_CHECK(check(cuda, cuda->nvrtcGetNumSupportedArchs(&count), error));
    int *known = tn_allocate((size_t)count * sizeof *known);
    if (!known)
        return tn_out_of_memory(error);
    nvrtcResult result = cuda->nvrtcGetSupportedArchs(known);
    *out_nearest = 0;
    for (int i = 0; result == NVRTC_SUCCESS && i < count; i++)
        if (known[i] <= architecture && known[i] > *out_nearest)
            *out_nearest = known[i];
    tn_free(known);
    return check(cuda, result, error);
}

tenon_status tn_gpu_start_compiler(tn_gpu_compiler *compiler, const tn_cuda *cuda, int architecture,
                                   int own_architecture, tenon_error *error)
{
    int major, minor, target = 0;
    TN_CHECK(check(cuda, cuda->nvrtcVersion(&major, &minor), error));
    TN_CHECK(nearest_architecture(cuda, architecture, &target, error));
    if (target == 0)
        return tn_error(
            error, TENON_DEVICE_ERROR,
            "NVRTC %d.%d cannot compile for compute capability %d.%d; use a newer GPU, or the CPU", major,
            minor, architecture / 10, architecture % 10);
    compiler->cuda = cuda;
    compiler->gives_ptx = target != own_architecture;
    /* Hopper's wgmma exists only in code that no later GPU can run. */
    const char *suffix = target == 90 && !compiler->gives_ptx ? "a" : "";
    snprintf(compiler->target_option, sizeof compiler->target_option, "--gpu-architecture=%s_%d%s",
             compiler->gives_ptx ? "compute" : "sm", target, suffix);

    const int version[] = {major, minor};
    tn_digest common = tn_sha256(version, sizeof version);
    for (int i = 0; i < TN_COUNT_OF(header_texts); i++)
        common = tn_digest_extend(common, header_texts[i]);
    for (tn_index_width width = 0; width < TN_INDEX_WIDTH_COUNT; width++) {
        options chosen = options_for(compiler, width);
        compiler->identity[width] = common;
        for (int i = 0; i < OPTION_COUNT; i++)
            compiler->identity[width] = tn_digest_extend(compiler->identity[width], chosen.items[i]);
    }
    return TENON_OK;
}

static void append_log(const tn_cuda *cuda, nvrtcProgram program, tenon_error *error)
{
    size_t size;
    if (cuda->nvrtcGetProgramLogSize(program, &size) != NVRTC_SUCCESS || size <= 1)
        return;
    char *log = tn_allocate(size);
    if (log && cuda->nvrtcGetProgramLog(program, log) == NVRTC_SUCCESS)
        tn_error_append(error, "\n%s", log);
    tn_free(log);
}

static tenon_status take_image(const tn_gpu_compiler *compiler, nvrtcProgram program, tn_gpu_image *out_image,
                               tenon_error *error)
{
    const tn_cuda *cuda = compiler->cuda;
    size_t size;
    TN_CHECK(check(cuda,
                   (compiler->gives_ptx ? cuda->nvrtcGetPTXSize : cuda->nvrtcGetCUBINSize)(program, &size),
                   error));
    char *bytes = tn_allocate(size);
    if (!bytes)
        return tn_out_of_memory(error);
    nvrtcResult result = (compiler->gives_ptx ? cuda->nvrtcGetPTX : cuda->nvrtcGetCUBIN)(program, bytes);
    if (result == NVRTC_SUCCESS)
        *out_image = (tn_gpu_image){bytes, size};
    else
        tn_free(bytes);
    return check(cuda, result, error);
}

tenon_status tn_gpu_compile(const tn_gpu_compiler *compiler, const char *source, tn_index_width width,
                            tn_gpu_image *out_image, tenon_error *error)
{
    const tn_cuda *cuda = compiler->cuda;
    *out_image = (tn_gpu_image){0};
    nvrtcProgram program;
    nvrtcResult created = cuda->nvrtcCreateProgram(&program, source, "kernels.cu", TN_COUNT_OF(header_texts),
                                                   header_texts, header_names);
    TN_CHECK(check(cuda, created, error));
    options chosen = options_for(compiler, width);
    tenon_status status = check(cuda, cuda->nvrtcCompileProgram(program, OPTION_COUNT, chosen.items), error);
    if (status == TENON_OK)
        status = take_image(compiler, program, out_image, error);
    else
        append_log(cuda, program, error);
    cuda->nvrtcDestroyProgram(&program);
    return status;
}
