/* The parameters of printed code: whatever differs between runs, or between layers of one shape. They are
 * the fields of one struct, which the printer declares and a launch fills. */
#ifndef TN_DEVICE_GPU_PARAMETERS_H
#define TN_DEVICE_GPU_PARAMETERS_H

#include "device/gpu/gpu.h"

/* CUDA gives a kernel 4 KB of arguments, and a template around printed code has some of its own. */
#define TN_GPU_MAX_PARAMETERS 384

typedef enum tn_gpu_parameter_kind {
    TN_PASS_SOURCE,      /* the address of access `number`, with its offset added */
    TN_PASS_DESTINATION, /* the same, for one that is stored to */
    TN_PASS_SIZE,        /* `size` */
    TN_PASS_SITE,        /* `number`, which identifies a check */
    TN_PASS_FAULT        /* the address of the stream's record */
} tn_gpu_parameter_kind;

typedef struct tn_gpu_parameter {
    tn_gpu_parameter_kind kind;
    int number;
    tn_dtype dtype;
    tn_size size;
} tn_gpu_parameter;

typedef struct tn_gpu_parameters {
    const tn_kernel *kernel;
    TN_LIST(tn_gpu_parameter) fields;
} tn_gpu_parameters;

/* The name of the field, which is added if it is new. */
const char *tn_gpu_parameter_name(tn_arena *arena, tn_gpu_parameters *parameters, tn_gpu_parameter wanted);

/* Declares `struct parameters`. Each field takes 8 bytes, and there is at least one. */
void tn_gpu_declare_parameters(tn_text *text, const tn_gpu_parameters *parameters);

/* Writes that struct for a run, and returns how many words it has: at most TN_GPU_MAX_PARAMETERS. */
int tn_gpu_fill_parameters(tn_gpu_stream *stream, const tn_gpu_parameters *parameters, const tn_frame *frame,
                           uint64_t *out_words);

/* Whether TN_INDEX_32 holds the kernel's counts of points and its offsets in this run. */
bool tn_gpu_fits_32_bits(const tn_kernel *kernel, tn_bindings *bindings);

/* The type's name in kernels/prelude.cuh. */
const char *tn_gpu_type_name(tn_dtype dtype);

#endif
