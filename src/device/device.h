/* What the runtime asks of a device. */
#ifndef TN_DEVICE_DEVICE_H
#define TN_DEVICE_DEVICE_H

#include <stdatomic.h>

#include "device/pool.h"
#include "passes/plan.h"
#include "shape/bindings.h"

typedef struct tenon_device tn_device;

/* The device's part of a context: an order of work, and scratch memory. One thread uses it at a time,
 * though not always the same thread. */
typedef struct tn_stream tn_stream;

/* A program's weights in the forms that its device reads; see weights.h. */
typedef struct tn_weights tn_weights;

/* What a step sees of a run. */
typedef struct tn_frame {
    const tn_plan *plan;
    tn_bindings *bindings;
    /* Each buffer's first element on the device, aligned to its type's size, except for constants on the
     * host. */
    void **buffers;
    bool is_cancellable; /* a device that can may then abandon a step, and fail with TENON_CANCELLED */
} tn_frame;

/* The first index that a kernel found out of range. */
typedef struct tn_fault {
    bool happened;
    int site;
    int64_t index;
    int64_t limit;
} tn_fault;

/* Runs of bytes at even distances, to be copied to other distances. */
typedef struct tn_lines {
    const void *from;
    void *to;
    int64_t count;
    size_t bytes, from_pitch, to_pitch;
} tn_lines;

/* A point in a stream's work, which starts zeroed and may be set again and again. */
typedef union tn_timestamp {
    int64_t nanoseconds;
    void *event;
} tn_timestamp;

/* How a device times its work, for profiles. All but `release` are called between `begin` and `end`. */
typedef struct tn_clock {
    /* Queues the setting of `stamp`. */
    tenon_status (*set)(tn_stream *stream, tn_timestamp *stamp, tenon_error *error);

    /* The stream must have been waited for since both were set. */
    tenon_status (*measure)(tn_stream *stream, tn_timestamp from, tn_timestamp to, double *out_seconds,
                            tenon_error *error);

    /* NULL if timestamps own nothing. */
    void (*release)(tn_stream *stream, tn_timestamp *stamps, size_t count);
} tn_clock;

typedef struct tn_device_methods {
    void (*close)(tn_device *device);

    /* Memory beneath the pool, which any thread may allocate or free. NULL if there is none left. */
    void *(*allocate)(tn_device *device, size_t bytes);
    void (*free)(tn_device *device, void *memory);

    /* Copies a weight from the host, and returns once any stream can read it. */
    tenon_status (*upload_weight)(tn_device *device, void *to, const void *from, size_t bytes,
                                  tenon_error *error);

    /* Sets each device step's `prepared`, in the plan's arena, and raises its errors there. One thread at
     * a time prepares a program's plans, while others may be running earlier ones. What lies outside the
     * arena belongs to the device or to `weights`. */
    void (*prepare)(tn_device *device, tn_plan *plan, tn_weights *weights);

    /* Lets go of what the device holds for the plans of an arena that is about to be freed; and frees what no
     * plan holds. Both may be NULL. */
    void (*forget)(tn_device *device, const tn_arena *arena);
    void (*trim)(tn_device *device);

    /* Writes out the code that `prepare` would give each step, compiling nothing. */
    void (*print_kernels)(tn_device *device, const tn_plan *plan, tn_text *text);

    tenon_status (*open_stream)(tn_device *device, tn_stream **out_stream, tenon_error *error);
    void (*close_stream)(tn_stream *stream);

    /* A run's work lies between `begin` and `end`, on one thread. `foreign` is the caller's own stream to
     * use, or NULL. `end` waits for the work, and leaves the stream fit for another run whatever failed. */
    tenon_status (*begin)(tn_stream *stream, void *foreign, tenon_error *error);
    void (*end)(tn_stream *stream);

    /* Queues a kernel or heavy step. Any of its sizes may be 0. */
    tenon_status (*launch)(tn_stream *stream, const tn_step *step, const tn_frame *frame, tenon_error *error);

    /* Waits for the queued work, and takes its fault. */
    tenon_status (*wait)(tn_stream *stream, tn_fault *out_fault, tenon_error *error);

    /* Queues a copy of a non-empty tensor to dense memory. Either may be on the host, but not both, and a
     * source on the host is dense. Host memory stays untouched until the next `wait`. */
    tenon_status (*copy)(tn_stream *stream, const tenon_tensor *from, void *to, tenon_memory to_memory,
                         tenon_error *error);

    /* Queues a copy of lines that are not empty, within the device. */
    tenon_status (*copy_lines)(tn_stream *stream, const tn_lines *lines, tenon_error *error);

    const tn_clock *clock;
} tn_device_methods;

/* Each back end's own struct starts with this one. A device whose memory is the host's needs no
 * `upload_weight`, copies, `begin` or `end`; the reference evaluator has no target and runs no plans. */
struct tenon_device {
    const tn_device_methods *methods;
    const tn_target *target;
    tenon_memory memory;
    int index;
    char name[16];
    char description[200];

    /* The runtime's. */
    atomic_int references;
    tn_pool pool;      /* of the device's memory */
    tn_pool host_pool; /* for outputs and staging, when that is not the host's */
};

/* Each allocates its device zeroed and fills in the fields before `references`; `close` frees it. */
tenon_status tn_cpu_open(int threads, const char *isa, tn_device **out_device, tenon_error *error);
tenon_status tn_cuda_open(int index, const char *isa, tn_device **out_device, tenon_error *error);

extern const tn_target tn_cpu_target, tn_gpu_target;
extern const tn_clock tn_cpu_clock, tn_gpu_clock;

/* Adds a reference, which tenon_device_free() drops. */
tn_device *tn_device_retain(tn_device *device);

#endif
