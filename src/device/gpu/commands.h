/* A stream's work is listed on the host, and given to the GPU a list at a time. A list that has come before
 * is replayed as one CUDA graph.
 *
 * A graph freezes its kernels' arguments, so a kernel's only argument is a place in the stream's *argument
 * block* on the device, which is brought up to date before each list. Sizes and addresses can then change
 * from run to run while the list stays the same. */
#ifndef TN_DEVICE_GPU_COMMANDS_H
#define TN_DEVICE_GPU_COMMANDS_H

#include "device/gpu/gpu.h"

/* The GPU's context is current for both. Closing releases what the driver holds, also after opening has
 * failed, and leaves the stream to free `commands`. */
tenon_status tn_gpu_open_commands(tn_gpu_stream *stream, tenon_error *error);
void tn_gpu_close_commands(tn_gpu_stream *stream);

/* Queues a kernel whose one argument points to a copy of `arguments`. It may start before the kernel before
 * it has ended, so it begins with take_arguments() of kernels/launch.cuh. */
tenon_status tn_gpu_queue_kernel(tn_gpu_stream *stream, CUfunction function, tn_gpu_grid grid,
                                 const void *arguments, size_t bytes, tenon_error *error);

/* Queues a kernel whose one argument is the struct itself. Other arguments then make another list. */
tenon_status tn_gpu_queue_frozen_kernel(tn_gpu_stream *stream, CUfunction function, tn_gpu_grid grid,
                                        const void *arguments, size_t bytes, tenon_error *error);

/* Gives a frozen kernel a value that changes from run to run, at an address that does not. It must be the
 * next thing queued. */
tenon_status tn_gpu_place_value(tn_gpu_stream *stream, uint64_t value, CUdeviceptr *out_address,
                                tenon_error *error);

/* Puts work on `queue`, which may be capturing. The work must depend only on the arguments. */
typedef tenon_status tn_gpu_call(tn_gpu_stream *stream, CUstream queue, const void *arguments,
                                 tenon_error *error);

tenon_status tn_gpu_queue_call(tn_gpu_stream *stream, tn_gpu_call *call, const void *arguments, size_t bytes,
                               tenon_error *error);

/* Keeps the list that holds the last command from being captured. */
void tn_gpu_forgo_graph(tn_gpu_stream *stream);

tenon_status tn_gpu_queue_clear(tn_gpu_stream *stream, CUdeviceptr memory, size_t bytes, tenon_error *error);

/* Gives the GPU what is listed, as must be done before anything else uses the stream's queue. The list is
 * empty afterwards, even if this fails. */
tenon_status tn_gpu_flush(tn_gpu_stream *stream, tenon_error *error);

/* Flushes, and waits for the queue. */
tenon_status tn_gpu_synchronize(tn_gpu_stream *stream, tenon_error *error);

#endif
