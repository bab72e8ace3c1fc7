/* A kernel without reductions, printed as a function of one point, for a written template to call: the bias
 * of attention, or an epilogue. The source, which goes before the template, is
 *
 *     namespace NAME {
 *     struct parameters { ... };
 *     constexpr int LOOP_COUNT = ...;                       at least 1: a kernel with no loops gets one
 *     struct coordinates { index_t of[LOOP_COUNT]; };       outermost first
 *     DEVICE count_t extent(const parameters &p, int loop);
 *     DEVICE coordinates locate(const parameters &p, count_t point);
 *     DEVICE auto at(const parameters &p, coordinates where, f32 result = 0);
 *     DEVICE auto at(const parameters &p, count_t point, f32 result = 0);
 *     }
 *
 * `at` does the kernel's stores, or if it has none, returns its last value. `result` is what TN_DO_RESULT
 * gives (an f64 if it is of that type). Points are numbered in row-major order. */
#ifndef TN_DEVICE_GPU_POINT_FUNCTION_H
#define TN_DEVICE_GPU_POINT_FUNCTION_H

#include "device/gpu/loop_study.h"
#include "device/gpu/parameters.h"

typedef struct tn_gpu_point_function {
    const char *source;
    tn_gpu_parameters parameters; /* tn_gpu_fill_parameters() makes a NAME::parameters of these */
    const tn_gpu_study *study;    /* NULL unless it works on packs of more than one lane */
} tn_gpu_point_function;

tn_gpu_point_function tn_gpu_print_point_function(tn_arena *arena, const tn_kernel *kernel, const char *name);

/* The same for an epilogue with float32 results, and also
 *
 *     constexpr int LANES = ...;
 *     DEVICE void at_pack(const parameters &p, count_t point, const f32 *results);
 *
 * for that many points from a multiple of it. The run's buffers must pass tn_gpu_buffers_keep_step(). */
tn_gpu_point_function tn_gpu_print_pack_function(tn_arena *arena, const tn_kernel *kernel, const char *name);

/* A kernel that stores `count` values in order, from a load or from TN_DO_RESULT. */
const tn_kernel *tn_gpu_plain_kernel(tn_arena *arena, tn_instruction value, tn_size count, tn_access from,
                                     tn_access to);

/* A heavy step's epilogue, or else one that only stores its result. */
const tn_kernel *tn_gpu_epilogue_of(tn_arena *arena, const tn_plan *plan, const tn_step *step);

#endif
