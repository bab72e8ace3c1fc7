/* Gradients for the trainer, which knows the seeds from the start. */
#ifndef TN_RUNTIME_GRADIENTS_H
#define TN_RUNTIME_GRADIENTS_H

#include "tenon/tenon.h"

typedef struct tn_gradient_run {
    const tenon_tensor *inputs, *seeds;
    tenon_tensor *outputs, *gradients;
    size_t input_count, seed_count, output_count, gradient_count;
} tn_gradient_run;

/* tenon_forward() and tenon_backward() as one run, which computes a loss beside its gradient. The shapes of
 * the seeds must not depend on data. An input that reaches the seeded outputs only through steps, comparisons
 * or integers is an error that names the node. */
tenon_status tn_run_gradients(tenon_context *context, const tn_gradient_run *run, tenon_error *error);

/* tenon_program_inspect() for such a run, of whose outputs, seeds and gradients only the names are read. It
 * also takes the stage "differentiate". */
tenon_status tn_inspect_gradients(tenon_program *program, const tn_gradient_run *run, const char *stage,
                                  char **out_text, tenon_error *error);

#endif
