/* Compiling CUDA C with NVRTC. */
#ifndef TN_DEVICE_GPU_COMPILER_H
#define TN_DEVICE_GPU_COMPILER_H

#include <stdbool.h>

#include "device/gpu/libraries.h"
#include "device/gpu/sha256.h"

/* The width of the prelude's index_t and count_t. */
typedef enum tn_index_width { TN_INDEX_32, TN_INDEX_64, TN_INDEX_WIDTH_COUNT } tn_index_width;

typedef struct tn_gpu_compiler {
    const tn_cuda *cuda;
    bool gives_ptx; /* the code is for an older GPU, so the driver has to finish the job */
    char target_option[48];

    /* Digests of all that decides a kernel's machine code, other than its own source. */
    tn_digest identity[TN_INDEX_WIDTH_COUNT];
} tn_gpu_compiler;

/* Generates code for `architecture`, to run on a GPU of `own_architecture`, which is no older. */
tenon_status tn_gpu_start_compiler(tn_gpu_compiler *compiler, const tn_cuda *cuda, int architecture,
                                   int own_architecture, tenon_error *error);

/* What the driver loads as a module. Free `bytes` with tn_free(). */
typedef struct tn_gpu_image {
    char *bytes;
    size_t size;
} tn_gpu_image;

/* Several threads may compile at once. */
tenon_status tn_gpu_compile(const tn_gpu_compiler *compiler, const char *source, tn_index_width width,
                            tn_gpu_image *out_image, tenon_error *error);

/* The lines with which a source starts. These files are built into the library; none is read from disk. */
#define TN_GPU_PRELUDE                                                                 \
    "#include \"prelude.cuh\"\n#include \"elementwise.cuh\"\n#include \"loops.cuh\"\n" \
    "#include \"packs.cuh\"\n#include \"rows.cuh\"\n#include \"launch.cuh\"\n"

#endif
