/* The CUDA back end's device and stream, and what its files ask of each other.
 *
 *     device.c ── steps.c ─┬─ loop_*.c                       loop kernels: see loops.h
 *        │                 ├─ matmul.c ── blas.c             products: arranged, handed to cuBLASLt
 *        │                 ├─ matvec.c ── block_function.c   products of one row, and their prologues
 *        │                 ├─ quantized_matmul.c             products by weights of a few bits
 *        │                 ├─ convolution_*.c ── cudnn.c     see convolution.h
 *        │                 ├─ attention_*.c                  fused attention: see attention.h
 *        │                 └─ scatter.c, scan.c, sort.c      see routines.h
 *        ├─ modules.c ── compiler.c, disk_cache.c            kernels: compiled, kept and loaded
 *        └─ stream.c, copy.c ── commands.c ── graphs.c       the order of work, listed and replayed */
#ifndef TN_DEVICE_GPU_GPU_H
#define TN_DEVICE_GPU_GPU_H

#include "device/device.h"
#include "device/gpu/libraries.h"

/* The threads in a block of an elementwise kernel, and the most in any block. */
#define TN_GPU_BLOCK_THREADS 256
#define TN_GPU_MAX_BLOCK_THREADS 1024

/* The most that a thread moves at once, and the alignment that this needs. */
#define TN_GPU_PIECE_BYTES 16

#define TN_GPU_SCRATCH_BYTES ((size_t)4 << 20)
#define TN_GPU_TICKET_COUNT 1024
#define TN_GPU_SUMMARY_COUNT 4

typedef struct tn_gpu {
    tn_device device;
    tn_cuda cuda;
    CUdevice handle;
    CUcontext context; /* the primary one, which every other CUDA user in the process shares */
    CUstream upload_queue;
    cublasLtHandle_t blas;
    int architecture;     /* that code is generated for: 90 for compute capability 9.0 */
    int own_architecture; /* the same, unless the option "isa" names an older one */
    int processor_count, warp_threads;
    struct tn_gpu_modules *modules;
    _Atomic uint64_t unloaded_count; /* of modules, whose handles the driver may then use again */
    struct tn_gpu_choices *choices;

    pthread_mutex_t opening_cudnn;
    bool has_sought_cudnn, has_cudnn;
} tn_gpu;

/* As `fault` in kernels/loops.cuh. */
typedef struct tn_gpu_fault {
    uint32_t happened;
    int32_t site;
    int64_t index, limit;
} tn_gpu_fault;

/* An attention bias, summarised for tiles of this size; of none, if it is not valid. */
typedef struct tn_gpu_summary {
    tn_block *block;
    int leader;
    bool for_gradient; /* it then lists the tiles by keys as well */
    int tile_queries, tile_keys;
} tn_gpu_summary;

/* Other back ends have their own structs behind tn_stream, so this one is reached by a cast. */
typedef struct tn_gpu_stream {
    tn_gpu *gpu;
    CUstream own_queue;
    CUstream queue; /* that of the run in progress. Work reaches it through commands.h */
    struct tn_gpu_commands *commands;
    const tn_arena *plan_arena; /* of the step being launched, which holds any kernel that it loads */

    /* On the device, in one allocation. One piece of work at a time uses the scratch memory. */
    void *scratch;
    uint32_t *tickets; /* for blocks to count themselves. A kernel finds them 0 and leaves them so */
    tn_gpu_fault *fault;

    tn_block *working; /* like the scratch memory, but as large as any step has asked for */

    bool may_have_fault; /* a kernel that checks indices was queued since the last wait */
    CUfunction strided_copy;
    struct tn_blas_cache *blas_cache;
    cudnnHandle_t cudnn; /* NULL until it is needed */
    tn_gpu_summary summaries[TN_GPU_SUMMARY_COUNT];
} tn_gpu_stream;

/* Makes the GPU's context current on this thread, until tn_gpu_leave() restores the one before. The
 * stream's methods do so in `begin` and `end`. */
tenon_status tn_gpu_enter(tn_gpu *gpu, tenon_error *error);
void tn_gpu_leave(tn_gpu *gpu);

/* Makes one of the stream's blocks, which may be NULL, hold at least `bytes`. If it has to grow, this waits
 * for the queued work, and its contents are lost. */
tenon_status tn_gpu_reserve(tn_gpu_stream *stream, tn_block **block, size_t bytes, tenon_error *error);

typedef struct tn_gpu_grid {
    int blocks, threads, shared_bytes;
} tn_gpu_grid;

/* A grid for a kernel that strides over `work` blocks' worth of points. */
tn_gpu_grid tn_gpu_grid_for(const tn_gpu *gpu, int64_t work, int threads);

/* Where an access starts in this run. It may lie outside the buffer, or in an empty one. */
static inline CUdeviceptr tn_gpu_access_address(const tn_frame *frame, const tn_access *access,
                                                tn_dtype dtype)
{
    CUdeviceptr offset = (CUdeviceptr)tn_size_value(frame->bindings, access->position.offset);
    return tn_cuda_address(frame->buffers[access->buffer]) + offset * tenon_dtype_size(dtype);
}

/* Methods; see device.h. */
void tn_gpu_prepare(tn_device *device, tn_plan *plan, tn_weights *weights);
void tn_gpu_print_kernels(tn_device *device, const tn_plan *plan, tn_text *text);
tenon_status tn_gpu_launch(tn_stream *stream, const tn_step *step, const tn_frame *frame, tenon_error *error);
tenon_status tn_gpu_open_stream(tn_device *device, tn_stream **out_stream, tenon_error *error);
void tn_gpu_close_stream(tn_stream *stream);
tenon_status tn_gpu_begin(tn_stream *stream, void *foreign, tenon_error *error);
void tn_gpu_end(tn_stream *stream);
tenon_status tn_gpu_wait(tn_stream *stream, tn_fault *out_fault, tenon_error *error);
tenon_status tn_gpu_copy(tn_stream *stream, const tenon_tensor *from, void *to, tenon_memory to_memory,
                         tenon_error *error);
tenon_status tn_gpu_copy_lines(tn_stream *stream, const tn_lines *lines, tenon_error *error);

#endif
