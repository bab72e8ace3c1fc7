/* Stands between the library and NVIDIA's, whose functions it finds with dlsym(). Each that makes an object
 * on the GPU can run out of memory. */
#include <string.h>

#include "base/memory.h"
#include "device/gpu/libraries.h"
#include "faults.h"

static tn_cuda real;

#define MAKING(name, failure, parameters, arguments) \
    static int stand_in_##name parameters            \
    {                                                \
        if (fault_strikes(DEVICE_MEMORY, #name))     \
            return failure;                          \
        int result = real.name arguments;            \
        fault_held[DEVICE_MEMORY] += result == 0;    \
        return result;                               \
    }

#define FREEING(name, type)                 \
    static int stand_in_##name(type object) \
    {                                       \
        fault_held[DEVICE_MEMORY]--;        \
        return real.name(object);           \
    }

/* clang-format off */
MAKING(cuMemAlloc_v2, CUDA_ERROR_OUT_OF_MEMORY, (CUdeviceptr *out, size_t size), (out, size))
MAKING(cuMemHostAlloc, CUDA_ERROR_OUT_OF_MEMORY, (void **out, size_t size, unsigned flags), (out, size, flags))
MAKING(cuStreamCreate, CUDA_ERROR_OUT_OF_MEMORY, (CUstream *out, unsigned flags), (out, flags))
MAKING(cuEventCreate, CUDA_ERROR_OUT_OF_MEMORY, (CUevent *out, unsigned flags), (out, flags))
MAKING(cuModuleLoadData, CUDA_ERROR_OUT_OF_MEMORY, (CUmodule *out, const void *image), (out, image))
MAKING(cuGraphInstantiateWithFlags, CUDA_ERROR_OUT_OF_MEMORY,
       (CUgraphExec *out, CUgraph graph, unsigned long long flags), (out, graph, flags))
MAKING(cublasLtCreate, CUBLAS_STATUS_ALLOC_FAILED, (cublasLtHandle_t *out), (out))
/* clang-format on */

FREEING(cuMemFree_v2, CUdeviceptr)
FREEING(cuMemFreeHost, void *)
FREEING(cuStreamDestroy_v2, CUstream)
FREEING(cuEventDestroy_v2, CUevent)
FREEING(cuModuleUnload, CUmodule)
FREEING(cuGraphExecDestroy, CUgraphExec)
FREEING(cublasLtDestroy, cublasLtHandle_t)

#define PAIR(making, freeing)                       \
    {#making, &real.making, stand_in_##making},     \
    {                                               \
#freeing, &real.freeing, stand_in_##freeing \
    }

static const struct {
    const char *name;
    void *real, *stand_in;
} functions[] = {
    PAIR(cuMemAlloc_v2, cuMemFree_v2),        PAIR(cuMemHostAlloc, cuMemFreeHost),
    PAIR(cuStreamCreate, cuStreamDestroy_v2), PAIR(cuEventCreate, cuEventDestroy_v2),
    PAIR(cuModuleLoadData, cuModuleUnload),   PAIR(cuGraphInstantiateWithFlags, cuGraphExecDestroy),
    PAIR(cublasLtCreate, cublasLtDestroy),
};

void *__real_dlsym(void *library, const char *name);
void *__wrap_dlsym(void *library, const char *name)
{
    void *found = __real_dlsym(library, name);
    for (int i = 0; found && i < TN_COUNT_OF(functions); i++) {
        if (strcmp(functions[i].name, name) == 0) {
            memcpy(functions[i].real, (void *)&found, sizeof found);
            return functions[i].stand_in;
        }
    }
    return found;
}
