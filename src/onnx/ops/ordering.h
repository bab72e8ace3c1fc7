/* What the operators that sort or pick elements share. Those that run on the host have a file each. */
#ifndef TN_ONNX_OPS_ORDERING_H
#define TN_ONNX_OPS_ORDERING_H

#include "onnx/ops/ops.h"

/* Negative if the item at `first` belongs before that at `second`, positive if after, and otherwise 0. */
typedef int tn_place_comparison(const void *items, int64_t first, int64_t second);

/* Sorts the places of some items, keeping equal ones in order. `spare` has room for as many. */
void tn_sort_places(int64_t *places, int64_t *spare, int64_t count, tn_place_comparison *compare,
                    const void *items);

/* In the order of TN_SORT. */
int tn_compare_reals(double first, double second);

/* Reads back the length of a list that lies at the start of a tensor with room for `most`. */
tn_size tn_length_found(tn_builder *b, tn_value length, tn_size most);

void tn_lower_unique(tn_builder *b, const tn_operation *op);
void tn_lower_non_max_suppression(tn_builder *b, const tn_operation *op);

#endif
