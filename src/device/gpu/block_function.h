/* A kernel that makes one vector of a constant length, printed as a function that a whole block calls: a
 * prologue. The source, which goes after a definition of THREADS and before the template, is
 *
 *     namespace NAME {
 *     struct parameters { ... };
 *     template <class Vector> DEVICE void fill(const parameters p, Vector vector);
 *     }
 *
 * `vector` takes the place of the kernel's one store, which must be to each of its points in order. It is a
 * pointer, or gives one when an index is added, and each 16 bytes of it are adjacent. The caller puts a
 * barrier between `fill` and reading the vector. */
#ifndef TN_DEVICE_GPU_BLOCK_FUNCTION_H
#define TN_DEVICE_GPU_BLOCK_FUNCTION_H

#include "device/gpu/point_function.h"

/* Whether it has at most one row, and constant extents. */
bool tn_gpu_suits_one_block(const tn_kernel *kernel);

tn_gpu_point_function tn_gpu_print_block_function(tn_arena *arena, const tn_plan *plan,
                                                  const tn_kernel *kernel, const char *name);

#endif
