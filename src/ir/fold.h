/* Working out a node's value while the graph is built. */
#ifndef TN_IR_FOLD_H
#define TN_IR_FOLD_H

#include "ir/builder.h"

/* The constant or list of sizes that `sketch` comes to, or NULL. */
tn_value tn_fold(tn_builder *b, tn_value sketch);

/* An element of an integer or bool constant, or of a list of sizes. */
tn_size tn_element_as_size(tn_builder *b, tn_value x, int64_t index);

#endif
