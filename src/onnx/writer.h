/* Writing a model again with other weights. All that Tenon does not know in the file is kept as it is. */
#ifndef TN_ONNX_WRITER_H
#define TN_ONNX_WRITER_H

#include "onnx/model.h"

typedef struct tn_model_edit {
    /* The main graph's initializers, in the place of its own. One with no data gets it from `fetch` when its
     * turn comes, as a tensor on the host that the writer frees. */
    int tensor_count;
    const tn_onnx_tensor *tensors;
    tenon_status (*fetch)(void *closure, int index, tenon_tensor *out_tensor, tenon_error *error);
    void *closure;

    const tenon_option *metadata; /* in the place of the model's own */
    bool ends_training_mode;      /* of Dropout and BatchNormalization */
    bool has_data_file;           /* even if one file could hold it all */
} tn_model_edit;

/* Whatever happens, `path` is afterwards either the old model or the new one, whole. So a data file gets a
 * new name each time, and the one that the old model named is deleted last. */
tenon_status tn_write_model(const tenon_model *model, const tn_model_edit *edit, const char *path,
                            tenon_error *error);

#endif
