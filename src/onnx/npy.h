/* NumPy's .npy format. */
#ifndef TN_ONNX_NPY_H
#define TN_ONNX_NPY_H

#include "base/arena.h"
#include "base/file.h"
#include "base/tensor.h"

bool tn_is_npy(tn_file file);

/* Describes the array, where it lies in the file if it can: it has strides if it is in Fortran order. Raises
 * if the file is damaged or holds a type that Tenon lacks. */
tenon_tensor tn_npy_read(tn_arena *arena, tn_file file);

/* Writes a valid, dense host tensor. */
tenon_status tn_npy_write(const char *path, const tenon_tensor *tensor, tenon_error *error);

#endif
