/* The reference evaluator: plain scalar code that defines the right answer.
 *
 * It computes each primitive in double precision, or in exact integers, and rounds once to that
 * primitive's type. Passes and kernels are tested against it, and it folds small constants. */
#ifndef TN_IR_REFERENCE_H
#define TN_IR_REFERENCE_H

#include "ir/graph.h"
#include "shape/bindings.h"

typedef struct tn_array {
    tn_dtype dtype;
    int rank;
    int64_t shape[TN_MAX_RANK];
    int64_t count;
    tn_scalar *elements;
} tn_array;

/* Convert from and to dense elements of the array's type. */
void tn_array_read(tn_array *array, const void *data);
void tn_array_write(const tn_array *array, void *data);

/* Fills in the elements of `result` for a node that is neither an input, a control primitive nor an
 * effect. `sizes` are the values of the node's own. Raises in `arena`. */
void tn_evaluate_primitive(tn_arena *arena, tn_value node, const tn_array *inputs, const int64_t *sizes,
                           tn_array *result);

/* Runs a graph on dense inputs, given by their index, whose symbols are bound. `deliver` is called for
 * each result in turn. */
typedef tenon_status tn_result_receiver(void *closure, int index, const tn_array *result, tenon_error *error);
tenon_status tn_evaluate_graph(const tn_graph *graph, tn_bindings *bindings, const void *const *inputs,
                               tn_result_receiver *deliver, void *closure, tenon_error *error);

#endif
