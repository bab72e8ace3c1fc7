/* NumPy's .npz format: a zip archive with a file NAME.npy for each array. */
#ifndef TN_ONNX_NPZ_H
#define TN_ONNX_NPZ_H

#include "base/arena.h"
#include "base/file.h"

bool tn_is_zip(tn_file file);

/* The array of this name, or else the only one. If `name` is NULL, a sequence of them all. Each has its own
 * name, and is described as by tn_npy_read(). Raises if the archive is damaged, or has no such array. */
tenon_tensor tn_npz_read(tn_arena *arena, tn_file file, const char *name);

#endif
