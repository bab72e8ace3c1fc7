/* Finds NVIDIA's libraries: by soname, then in the nvidia-* wheels, then in the toolkit's usual folders. */
#include "device/gpu/libraries.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define OLDEST_CUDA 12
#define NEWEST_CUDA 13
#define CUDNN_MAJOR 9

/* CUDA 13 dropped the GPUs before Turing. */
#define OLDEST_ARCHITECTURE_IN_CUDA_13 75

typedef struct entry_point {
    const char *symbol;
    size_t offset;
} entry_point;

#define ENTRY_POINT(result, name, parameters) {#name, offsetof(tn_cuda, name)},
static const entry_point driver_entry_points[] = {TN_DRIVER_FUNCTIONS(ENTRY_POINT){0}};
static const entry_point nvrtc_entry_points[] = {TN_NVRTC_FUNCTIONS(ENTRY_POINT){0}};
static const entry_point blas_entry_points[] = {TN_BLAS_FUNCTIONS(ENTRY_POINT){0}};
static const entry_point cudnn_entry_points[] = {TN_CUDNN_FUNCTIONS(ENTRY_POINT){0}};

typedef struct toolkit_library {
    const char *title;
    const char *file;      /* its soname, less the version */
    const char *companion; /* a library that it opens by name, and would not find outside the search path */
    const char *wheel;
    const entry_point *entry_points;
} toolkit_library;

static const toolkit_library toolkit_libraries[] = {
    {"NVRTC", "libnvrtc.so", "libnvrtc-builtins.so", "nvidia-cuda-nvrtc", nvrtc_entry_points},
    {"cuBLASLt", "libcublasLt.so", NULL, "nvidia-cublas", blas_entry_points},
};

/* Patterns for folders, each beneath the value of an environment variable, if it names one. */
static const struct {
    const char *variable;
    const char *pattern;
} folders[] = {
    {"VIRTUAL_ENV", "/lib/python3*/site-packages/nvidia/*/lib"},
    {"CONDA_PREFIX", "/lib/python3*/site-packages/nvidia/*/lib"},
    {"CONDA_PREFIX", "/lib"},
    {"CUDA_HOME", "/lib*"},
    {"CUDA_PATH", "/lib*"},
    {NULL, "/usr/local/cuda/lib*"},
    {NULL, "/usr/local/cuda-*/lib*"},
    {NULL, "/opt/cuda/lib*"},
};

static void *open_library(const char *path)
{
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

/* Opens the first library that matches root + folder + "/" + file. The root is literal text. */
static void *open_match(const char *root, const char *folder, const char *file)
{
    char pattern[2 * PATH_MAX];
    size_t length = 0;
    for (; *root && length < PATH_MAX; root++) {
        if (strchr("*?[\\", *root))
            pattern[length++] = '\\';
        pattern[length++] = *root;
    }
    snprintf(pattern + length, sizeof pattern - length, "%s/%s", folder, file);
    glob_t matches = {0};
    void *handle = NULL;
    if (!*root && glob(pattern, 0, NULL, &matches) == 0)
        for (size_t i = 0; i < matches.gl_pathc && !handle; i++)
            handle = open_library(matches.gl_pathv[i]);
    globfree(&matches);
    return handle;
}

static void *open_in_folder(const char *root, const char *folder, const toolkit_library *library, int major)
{
    char file[64];
    snprintf(file, sizeof file, "%s.%d", library->file, major);
    void *handle = open_match(root, folder, file);
    if (handle && library->companion) {
        snprintf(file, sizeof file, "%s.%d.*", library->companion, major);
        open_match(root, folder, file);
    }
    return handle;
}

/* Gives the folder above the one that holds `file`, if that one has the given name. */
static bool find_folder_above(const char *file, const char *name, char folder[PATH_MAX])
{
    if (!file || !realpath(file, folder))
        return false;
    *strrchr(folder, '/') = 0;
    char *end = strrchr(folder, '/');
    if (!end || strcmp(end + 1, name) != 0)
        return false;
    *end = 0;
    return true;
}

/* Installed from a wheel, this code lies in site-packages/tenon, beside site-packages/nvidia; or it is the
 * command in the environment's bin, which need not have been activated. */
static void *open_in_neighbouring_wheel(const toolkit_library *library, int major)
{
    Dl_info self;
    char folder[PATH_MAX];
    if (dladdr(folders, &self) && find_folder_above(self.dli_fname, "tenon", folder))
        return open_in_folder(folder, "/nvidia/*/lib", library, major);
    if (find_folder_above("/proc/self/exe", "bin", folder))
        return open_in_folder(folder, "/lib*/python3*/*-packages/nvidia/*/lib", library, major);
    return NULL;
}

static void *search_folders(const toolkit_library *library, int major)
{
    void *handle = open_in_neighbouring_wheel(library, major);
    for (int i = 0; i < TN_COUNT_OF(folders) && !handle; i++) {
        const char *root = folders[i].variable ? secure_getenv(folders[i].variable) : "";
        if (!folders[i].variable || (root && *root))
            handle = open_in_folder(root, folders[i].pattern, library, major);
    }
    return handle;
}

static void *find_library(const toolkit_library *library, int oldest, int newest)
{
    void *handle = NULL;
    for (int major = newest; major >= oldest && !handle; major--) {
        char soname[64];
        snprintf(soname, sizeof soname, "%s.%d", library->file, major);
        handle = open_library(soname);
    }
    for (int major = newest; major >= oldest && !handle; major--)
        handle = search_folders(library, major);
    return handle;
}

static tenon_status bind_entry_points(tn_cuda *cuda, void *handle, const char *title,
                                      const entry_point *entries, tenon_error *error)
{
    for (; entries->symbol; entries++) {
        void *function = dlsym(handle, entries->symbol);
        if (!function)
            return tn_error(error, TENON_DEVICE_ERROR, "%s lacks %s; install one for CUDA 12 or 13", title,
                            entries->symbol);
        memcpy((char *)cuda + entries->offset, &function, sizeof function);
    }
    return TENON_OK;
}

tenon_status tn_cuda_load_driver(tn_cuda *cuda, tenon_error *error)
{
    void *handle = open_library("libcuda.so.1");
    if (!handle)
        return tn_error(error, TENON_DEVICE_ERROR,
                        "the NVIDIA driver is missing (%s); install version 525 or later from your system's "
                        "packages or nvidia.com/drivers, or start the container with --gpus all",
                        dlerror());
    TN_CHECK(bind_entry_points(cuda, handle, "the NVIDIA driver", driver_entry_points, error));
    CUresult result = cuda->cuInit(0); /* NOLINT(clang-analyzer-core.CallAndMessage): bound by offset */
    if (result == CUDA_ERROR_NO_DEVICE)
        return tn_error(error, TENON_DEVICE_ERROR,
                        "the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    if (tn_cuda_check(cuda, result, "start the NVIDIA driver", error) != TENON_OK) {
        tn_error_append(error, "; check nvidia-smi, and that this process was not forked after using CUDA");
        return result == CUDA_ERROR_OUT_OF_MEMORY ? TENON_OUT_OF_MEMORY : TENON_DEVICE_ERROR;
    }
    return tn_cuda_check(cuda, cuda->cuDriverGetVersion(&cuda->driver_version), "read the driver's version",
                         error);
}

tenon_status tn_cuda_load_toolkit(tn_cuda *cuda, int architecture, tenon_error *error)
{
    int newest = cuda->driver_version / 1000;
    if (newest < OLDEST_CUDA)
        return tn_error(error, TENON_DEVICE_ERROR,
                        "the NVIDIA driver supports only CUDA %d; install version 525 or later", newest);
    if (newest > NEWEST_CUDA)
        newest = NEWEST_CUDA;
    if (architecture < OLDEST_ARCHITECTURE_IN_CUDA_13)
        newest = OLDEST_CUDA;

    for (int i = 0; i < TN_COUNT_OF(toolkit_libraries); i++) {
        const toolkit_library *library = &toolkit_libraries[i];
        void *handle = find_library(library, OLDEST_CUDA, newest);
        if (!handle)
            return tn_error(
                error, TENON_DEVICE_ERROR,
                "%s (%s.%d) is missing; run `pip install \"%s%s\"`, or install the CUDA %d toolkit "
                "and set CUDA_HOME to its folder",
                library->title, library->file, newest, library->wheel, newest == 12 ? "-cu12" : "==13.*",
                newest);
        TN_CHECK(bind_entry_points(cuda, handle, library->title, library->entry_points, error));
    }
    return TENON_OK;
}

bool tn_cuda_load_cudnn(tn_cuda *cuda)
{
    static const toolkit_library library = {"cuDNN", "libcudnn.so", .entry_points = cudnn_entry_points};
    void *handle = find_library(&library, CUDNN_MAJOR, CUDNN_MAJOR);
    return handle && bind_entry_points(cuda, handle, library.title, library.entry_points, NULL) == TENON_OK;
}

tenon_status tn_cuda_check(const tn_cuda *cuda, CUresult result, const char *action, tenon_error *error)
{
    if (result == CUDA_SUCCESS)
        return TENON_OK;
    const char *cause = NULL;
    if (cuda->cuGetErrorString(result, &cause) != CUDA_SUCCESS || !cause)
        cause = "unknown cause";
    return tn_error(error, result == CUDA_ERROR_OUT_OF_MEMORY ? TENON_OUT_OF_MEMORY : TENON_DEVICE_ERROR,
                    "cannot %s: %s (CUDA error %d)", action, cause, result);
}

tenon_status tn_blas_check(const tn_cuda *cuda, cublasStatus_t result, const char *action, tenon_error *error)
{
    if (result == CUBLAS_STATUS_SUCCESS)
        return TENON_OK;
    return tn_error(error, result == CUBLAS_STATUS_ALLOC_FAILED ? TENON_OUT_OF_MEMORY : TENON_DEVICE_ERROR,
                    "cannot %s: cuBLASLt gives %s", action, cuda->cublasLtGetStatusName(result));
}

int tenon_cuda_device_count(void)
{
    tn_cuda cuda;
    int count;
    /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): a driver that loads has every entry point */
    if (tn_cuda_load_driver(&cuda, NULL) != TENON_OK || cuda.cuDeviceGetCount(&count) != CUDA_SUCCESS)
        return 0;
    return count;
}
