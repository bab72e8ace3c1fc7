/* A program's weights on its device: uploaded or packed once, and shared by all its variants. These
 * functions are called while a plan is prepared, and raise in its arena. */
#ifndef TN_DEVICE_WEIGHTS_H
#define TN_DEVICE_WEIGHTS_H

#include "device/device.h"

struct tn_weights {
    tn_device *device;
    tn_arena arena;
    tn_map entries;
    tn_block *blocks;  /* a list, the newest first */
    size_t used_bytes; /* of the newest block */
    size_t total_bytes;
};

/* Leaves them empty, and fit for use. */
void tn_weights_free(tn_weights *weights);

/* The size of a buffer whose shape is constant. */
size_t tn_constant_bytes(const tn_buffer *buffer);

/* Writes a weight's form into device memory. `elements` are the buffer's own: on the host for a constant, and
 * on the device for a precomputed one. */
typedef tenon_status tn_weight_writer(void *closure, const void *elements, void *memory, tenon_error *error);

/* A constant buffer in the form that `form` identifies, which `write` makes if no variant has yet. The
 * memory is aligned to 256 bytes on a GPU, and to TN_ALIGNMENT on the host. Each call stands for one read of
 * the buffer by a step, which will use the form and not the buffer. */
void *tn_weight_form(tn_weights *weights, const tn_plan *plan, int buffer, const void *form, size_t form_size,
                     size_t bytes, tn_weight_writer *write, void *closure);

/* Once the plan is prepared: where the device finds each constant buffer that a step reads as it is. NULL for
 * the other buffers. */
void **tn_place_constants(tn_weights *weights, const tn_plan *plan);

#endif
