/* Questions about sizes that algebra may not settle.
 *
 * Such a question is answered from the example, and the answer is recorded as a guard: the variant will
 * serve only runs in which the answer is the same. Sizes that come from data have no example, so the
 * questions say "no", and the choices build an expression that decides at run time. */
#ifndef TN_SHAPE_GUARDS_H
#define TN_SHAPE_GUARDS_H

#include "shape/size.h"

/* A "yes" to equality also unifies a symbol with what it equals, where that loses nothing. */
bool tn_size_ask_equal(tn_sizes *sizes, tn_size a, tn_size b);
bool tn_size_ask_at_most(tn_sizes *sizes, tn_size a, tn_size b);

tn_size tn_size_min(tn_sizes *sizes, tn_size a, tn_size b);
tn_size tn_size_max(tn_sizes *sizes, tn_size a, tn_size b);
tn_size tn_size_if_less(tn_sizes *sizes, tn_size a, tn_size b, tn_size then, tn_size otherwise);
tn_size tn_size_if_equal(tn_sizes *sizes, tn_size a, tn_size b, tn_size then, tn_size otherwise);

/* The size of an input's dynamic axis. `*out_symbol` is what a run must bind. Sizes of 0 and 1 change what
 * operators mean, so they become guarded constants, and every other size is known to be at least 2. */
tn_size tn_size_of_input_axis(tn_sizes *sizes, const char *name, int64_t example, tn_size *out_symbol);

#endif
