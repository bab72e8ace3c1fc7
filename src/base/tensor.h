/* Helpers for the public tensor struct. */
#ifndef TN_BASE_TENSOR_H
#define TN_BASE_TENSOR_H

#include "base/dtype.h"
#include "base/error.h"
#include "base/memory.h"

/* The most elements in one tensor, and so the longest axis. Byte offsets stay far from overflowing. */
#define TN_MAX_ELEMENTS ((int64_t)1 << 48)

/* The product of `shape`, or -1 if a size is negative or the sizes other than 0 multiply to more than
 * TN_MAX_ELEMENTS. */
int64_t tn_element_count(int rank, const int64_t *shape);

/* The bytes of a valid tensor's elements. */
size_t tn_tensor_bytes(const tenon_tensor *tensor);

bool tn_tensor_is_dense(const tenon_tensor *tensor);

/* Copies a host tensor with any strides into dense memory. */
void tn_tensor_pack(const tenon_tensor *tensor, void *dense);

/* An element of a dense tensor of strings. NULL, which is what padding leaves, counts as "". */
static inline const char *tn_string_at(const tenon_tensor *strings, int64_t index)
{
    const char *string = ((const char *const *)strings->data)[index];
    return string ? string : "";
}

/* The bytes of all the strings of such a tensor, with their zeros; and a copy of them into `text`, at which
 * the tensor's elements then point. */
size_t tn_text_bytes(const tenon_tensor *strings);
void tn_move_strings(const tenon_tensor *strings, char *text);

/* One allocation with a host tensor's elements in row-major order, and their text; or NULL. A tensor of
 * strings must be dense. */
void *tn_copy_elements(const tenon_tensor *tensor);

/* Writes "[2, 3]" into `text`, and returns it. */
typedef struct tn_shape_text {
    char text[TN_MAX_RANK * 22 + 3];
} tn_shape_text;
const char *tn_format_shape(tn_shape_text *text, int rank, const int64_t *shape);

/* Gives `tensor` its own copy of its name and shape, and has tenon_tensor_free() call `release(holder)`.
 * On failure that is called at once. */
tenon_status tn_tensor_adopt(tenon_tensor *tensor, void (*release)(void *holder), void *holder,
                             tenon_error *error);

/* Whether two tensors have one type and one shape. */
bool tn_has_type_and_shape(const tenon_tensor *tensor, const tenon_tensor *like);

#endif
