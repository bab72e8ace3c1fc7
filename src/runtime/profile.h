/* What a profile says of a step, apart from its time. */
#ifndef TN_RUNTIME_PROFILE_H
#define TN_RUNTIME_PROFILE_H

#include "runtime/program.h"

/* ---- step_cost.c: for the sizes that are bound now ---- */

double tn_step_bytes(const tn_plan *plan, const tn_step *step, tn_bindings *bindings);
double tn_step_operations(const tn_step *step, tn_bindings *bindings);

/* ---- step_nodes.c ---- */

typedef TN_LIST(const tn_origin *) tn_origins;

/* For each step by id: the ONNX nodes that it computes, in order; and an event with its number, its kind and
 * those nodes. They raise in `arena`. */
const tn_origins *tn_find_step_origins(tn_arena *arena, const tn_variant *variant);
const tenon_event *tn_describe_steps(tn_arena *arena, const tn_variant *variant);

#endif
