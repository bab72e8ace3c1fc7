/* Tenon as a plugin execution provider of ONNX Runtime.
 *
 *     factory.c ─┬─ provider.c ─┬─ partition.c, survey.c    which nodes Tenon takes
 *                │              ├─ compute.c                compiling and running them
 *                │              └─ graph.c, cut.c           its graph, as our models
 *                ├─ memory.c, streams.c    a GPU's allocator, copies and streams
 *                └─ schemas.c              training operators that its stock build lacks
 *
 * Each object that ONNX Runtime holds is a struct of ours that starts with its table of callbacks. */
#ifndef TN_ORT_ORT_H
#define TN_ORT_ORT_H

#include <onnxruntime_c_api.h>
#include <pthread.h>

#include "base/arena.h"

#define TN_ORT_NAME "TenonExecutionProvider"

/* The oldest interface that serves. Whatever headers the build has, no later slot is filled or called. */
#define TN_ORT_VERSION 24
_Static_assert(ORT_API_VERSION >= TN_ORT_VERSION,
               "the provider needs the headers of ONNX Runtime 1.24 or later");

#define TN_NVIDIA_VENDOR 0x10DE

/* The host's function tables, and the N of its version 1.N. They are set when the library is registered. */
extern const OrtApi *tn_ort;
extern const OrtEpApi *tn_ort_ep;
extern int tn_ort_release;

/* ---- status.c: failures, in both directions ---- */

/* Returns from a callback if one of ONNX Runtime's functions fails. */
#define TN_ORT_CHECK(call)               \
    do {                                 \
        OrtStatus *ort_status_ = (call); \
        if (ort_status_)                 \
            return ort_status_;          \
    } while (0)

/* NULL if `status` is TENON_OK. */
OrtStatus *tn_to_ort_status(tenon_status status, const tenon_error *error);
OrtStatus *tn_ort_out_of_memory(void);

/* These release `status`. The second raises it, unless it is NULL. */
tenon_status tn_from_ort_status(OrtStatus *status, tenon_error *error);
void tn_ort_require(tn_arena *arena, OrtStatus *status);

TN_PRINTF(3) void tn_ort_log(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...);

/* ---- provider.c: what one session has of Tenon ---- */

typedef struct tn_provider {
    OrtEp callbacks;
    const OrtLogger *logger;
    tenon_device *device;
    tn_arena arena;
    const tenon_option *compile_options;
    const char *declined; /* the option "decline" */
    bool is_on_gpu;
    bool forbids_fallback; /* a node that is declined fails the load */
    bool has_compiled;
} tn_provider;

OrtStatus *tn_open_provider(const char *device, const OrtSessionOptions *options, const OrtLogger *logger,
                            OrtEp **out_provider);
void tn_close_provider(OrtEp *provider);

/* ---- partition.c and compute.c: a provider's callbacks ---- */

OrtStatus *tn_claim_nodes(OrtEp *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *claims);
OrtStatus *tn_compile_partitions(OrtEp *provider, const OrtGraph **graphs, const OrtNode **fused_nodes,
                                 size_t count, OrtNodeComputeInfo **out_partitions,
                                 OrtNode **out_context_nodes);
void tn_free_partitions(OrtEp *provider, OrtNodeComputeInfo **partitions, size_t count);

/* ---- memory.c and streams.c ---- */

/* A GPU as ONNX Runtime is told of it. It is opened only when its memory or a stream is first needed. */
typedef struct tn_ort_gpu {
    char name[16];
    OrtHardwareDevice *hardware;
    OrtMemoryInfo *memory_info;
    pthread_mutex_t opening;
    tenon_device *device;
} tn_ort_gpu;

typedef struct tn_ort_gpus {
    int count;
    tn_ort_gpu *items;
} tn_ort_gpus;

/* The GPU whose own memory this is, or NULL. */
tn_ort_gpu *tn_gpu_with_memory(const tn_ort_gpus *gpus, const OrtMemoryDevice *memory);

/* Opens the GPU if need be, and makes it current on this thread until tn_gpu_leave(). */
struct tn_gpu;
tenon_status tn_enter_ort_gpu(tn_ort_gpu *gpu, struct tn_gpu **out_gpu, tenon_error *error);

OrtStatus *tn_create_allocator(tn_ort_gpu *gpu, OrtAllocator **out_allocator);
void tn_free_allocator(OrtAllocator *allocator);
OrtStatus *tn_create_copier(const tn_ort_gpus *gpus, OrtDataTransferImpl **out_copier);
OrtStatus *tn_create_ort_stream(tn_ort_gpu *gpu, OrtSyncStreamImpl **out_stream);

/* ---- schemas.c ---- */

/* The caller releases the domain. */
OrtStatus *tn_create_schemas(OrtCustomOpDomain **out_domain);

/* Whether the node is of one of those operators, which nothing else can run. */
struct tn_onnx_node;
bool tn_has_own_schema(const struct tn_onnx_node *node);

#endif
