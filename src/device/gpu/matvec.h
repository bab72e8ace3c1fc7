/* Matmuls of one row by a weight, as in decoding, which have a kernel of our own: kernels/matvec.cu. It takes
 * any epilogue, and a prologue. */
#ifndef TN_DEVICE_GPU_MATVEC_H
#define TN_DEVICE_GPU_MATVEC_H

#include "device/gpu/late_kernels.h"
#include "device/gpu/parameters.h"

/* The kernels count rows and columns in 32 bits, and step a little past their ends. */
#define TN_GPU_LONGEST_MATVEC_SIDE ((int64_t)1 << 30)

/* For the vector, of the 48 KB that a block has on any GPU. Partial sums take up to 8 KB. */
#define TN_GPU_STAGED_BYTES (38 << 10)

/* The source of the namespaces `prologue` and `epilogue`, and their parameters. */
typedef struct tn_gpu_matvec_ends {
    const char *source;
    tn_gpu_parameters prologue, epilogue;
} tn_gpu_matvec_ends;

typedef struct tn_gpu_matvec {
    tn_gpu_code code;
    tn_gpu_grid grid;
    tn_gpu_matvec_ends ends;
} tn_gpu_matvec;

bool tn_gpu_is_matvec(const tn_plan *plan, const tn_step *step);

/* See tn_target.starts. */
bool tn_gpu_starts_matvec(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel);

tn_gpu_matvec *tn_gpu_print_matvec(tn_arena *arena, const tn_gpu *gpu, const tn_plan *plan,
                                   const tn_step *step);

tenon_status tn_gpu_launch_matvec(tn_gpu_stream *stream, tn_gpu_matvec *matvec, const tn_step *step,
                                  const tn_frame *frame, tenon_error *error);

/* ---- For quantized_matmul.c too ---- */

/* See kernels/matvec_teams.cuh. */
typedef struct tn_gpu_teams {
    int size;
    tn_gpu_grid grid;
} tn_gpu_teams;

/* For `n` columns that each take `places` loads, of which a team has `columns`. */
tn_gpu_teams tn_gpu_form_teams_along_k(const tn_gpu *gpu, int64_t n, int64_t places, int columns);

tn_gpu_matvec_ends tn_gpu_print_matvec_ends(tn_arena *arena, const tn_plan *plan, const tn_step *step);

/* The arguments `given` have `bytes`, and then room for both lists of parameters, which this fills in. */
tenon_status tn_gpu_queue_matvec(tn_gpu_stream *stream, tn_gpu_code *code, tn_gpu_grid grid,
                                 const tn_gpu_matvec_ends *ends, const tn_frame *frame, void *given,
                                 size_t bytes, tenon_error *error);

#endif
