/* An edited model as the stretches of bytes that make up its files, worked out before any is written. */
#ifndef TN_ONNX_OUTLINE_H
#define TN_ONNX_OUTLINE_H

#include "onnx/writer.h"

typedef struct tn_stretch {
    const void *bytes; /* NULL for a tensor that is yet to be fetched */
    size_t size;
    int tensor; /* its index in the edit */
} tn_stretch;

typedef struct tn_outline {
    TN_LIST(tn_stretch) stretches;
    size_t size;
} tn_outline;

/* Fills in the model's outline; and that of its data file, unless `data_name` is NULL. Raises in `arena`. */
void tn_outline_model(tn_arena *arena, const tenon_model *model, const tn_model_edit *edit,
                      const char *data_name, tn_outline *out_model, tn_outline *out_data);

#endif
