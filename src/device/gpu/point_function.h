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

#include "device/gpu/parameters.h"

typedef struct tn_gpu_point_function {
    const char *source;
    tn_gpu_parameters parameters; /* tn_gpu_fill_parameters() makes a NAME::parameters of these */
} tn_gpu_point_function;

tn_gpu_point_function tn_gpu_print_point_function(tn_arena *arena, const tn_kernel *kernel, const char *name);

#endif
