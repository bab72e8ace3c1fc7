/* Tenon's trainer: trains the weights of an ONNX model. tenon.h gives the rules that hold here too.
 *
 * A *batch* is one set of inputs. A *step* is "accumulate" batches, and then one update of the weights. */
#ifndef TENON_TRAIN_H
#define TENON_TRAIN_H

#include "tenon/tenon.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One thread uses a trainer at a time. */
typedef struct tenon_trainer tenon_trainer;

/* Copies the weights that are to be trained to the device. If `model` is a checkpoint, the trainer goes on
 * where that left off, with its options in the place of any that are not given.
 *
 * The loss:
 *   "loss"           An output: by default the one named "loss", or the only one. Its mean is minimised.
 *   "criterion"      "cross_entropy", "mse", "l1" or "bce" (of logits): that output is a prediction, and
 *                    the loss is this mean. Cross-entropy takes integer labels, of which -100 is ignored,
 *                    or probabilities. Its classes are on the last axis, or on axis 1 if only that fits
 *                    the labels.
 *   "target"         The input that a criterion compares with (default "labels"). It is added if it is new.
 *
 * The weights. Each of these is a pattern with * ? and [...], and may be given many times:
 *   "train"          Trains only the weights that match. One that starts frozen must be named exactly.
 *   "freeze"         Does not train these.
 *   "no_decay"       Spares these the weight decay.
 *
 * The optimizer, with PyTorch's arithmetic and defaults:
 *   "optimizer"      "adamw" (the default) or "sgd".
 *   "learning_rate"  (0.001), "weight_decay" (AdamW 0.01, SGD 0).
 *   "beta1", "beta2", "epsilon"              AdamW's (0.9, 0.999, 1e-8).
 *   "momentum", "dampening", "nesterov"      SGD's (0, 0, "false").
 *   "schedule"       "constant" (the default), or "linear" or "cosine", which fall to 0 at "total_steps".
 *   "warmup_steps"   The rate first rises from 0 over this many steps.
 *   "clip_norm"      Scales the gradient down to this Euclidean norm, taken over all weights; 0 does not.
 *   "accumulate"     The batches whose gradients are averaged for a step (1).
 *
 * The arithmetic:
 *   "precision"      As in tenon_compile(). Weights and the optimizer's state stay at least float32.
 *   "loss_scale"     With "fp16", or float16 weights, the loss is first multiplied by this power of two
 *                    (65536). It halves when a gradient overflows, and doubles after "loss_scale_steps"
 *                    (2000) without.
 *   "seed"           Of the random numbers (0). "replica" (0) tells those of several processes apart.
 *   "recompute", "strict", "tune", "disable", "memory_limit"
 *                    As in tenon_compile(). These and "replica" are not saved. */
TENON_API tenon_status tenon_trainer_create(tenon_model *model, tenon_device *device,
                                            const tenon_option *options, tenon_trainer **out_trainer,
                                            tenon_error *error);

TENON_API void tenon_trainer_free(tenon_trainer *trainer);

/* As tenon_context_set_stream(). */
TENON_API void tenon_trainer_set_stream(tenon_trainer *trainer, void *stream);

/* ---- What is trained. These live as long as the trainer, and are NULL if `index` is past the last. ---- */

/* The inputs of a batch: those that the model must be fed, and a criterion's target. A new target has the
 * type TENON_UNDEFINED and the rank -1. */
TENON_API const tenon_value_info *tenon_trainer_input(const tenon_trainer *trainer, size_t index);

/* Later versions may add fields at the end. */
typedef struct tenon_weight_info {
    tenon_value_info value;
    const char *why_frozen; /* NULL if it is trained */
} tenon_weight_info;

/* Every initializer of the model, in its order, but for a checkpoint's own. */
TENON_API const tenon_weight_info *tenon_trainer_weight(const tenon_trainer *trainer, size_t index);

/* ---- Training ---- */

/* It lives as long as the trainer, which keeps it up to date. Later versions may add fields at the end. */
typedef struct tenon_progress {
    int64_t batches, steps; /* ever run, before a checkpoint too */
    int64_t skipped_steps;  /* of those: their gradient was not finite, so they changed nothing */
    int32_t pending_batches, batches_per_step;
    int32_t skipped_last_step;
    double loss;          /* of the last batch */
    double gradient_norm; /* of the last step, before clipping */
    double learning_rate; /* of the last step */
    double loss_scale;    /* for the next step; 1 if the loss is not scaled */
    int32_t scales_loss;  /* if so, a skipped step now and then is normal */
} tenon_progress;

TENON_API const tenon_progress *tenon_trainer_progress(const tenon_trainer *trainer);

/* Runs a batch, and updates the weights if that completes a step. A batch that fails changes nothing. */
TENON_API tenon_status tenon_trainer_step(tenon_trainer *trainer, const tenon_tensor *inputs,
                                          size_t input_count, tenon_error *error);

/* The two halves of that. The update takes the mean over however many batches are pending. */
TENON_API tenon_status tenon_trainer_accumulate(tenon_trainer *trainer, const tenon_tensor *inputs,
                                                size_t input_count, tenon_error *error);
TENON_API tenon_status tenon_trainer_update(tenon_trainer *trainer, tenon_error *error);

typedef enum tenon_trainer_buffer { TENON_ALL_WEIGHTS = 0, TENON_ALL_GRADIENTS = 1 } tenon_trainer_buffer;

/* The trainer's own memory for the trained weights, or for their pending, scaled gradients, as one vector on
 * the device. Processes that train one model broadcast the first once, and average the second before each
 * update. */
TENON_API tenon_tensor tenon_trainer_vector(tenon_trainer *trainer, tenon_trainer_buffer which);

/* The loss with dropout off and batch norms on their running statistics. `outputs` are any of the model's
 * own, as in tenon_run(). If `out_loss` is NULL, no target is needed. */
TENON_API tenon_status tenon_trainer_evaluate(tenon_trainer *trainer, const tenon_tensor *inputs,
                                              size_t input_count, tenon_tensor *outputs, size_t output_count,
                                              double *out_loss, tenon_error *error);

/* The gradients that the next batch would have for these inputs, with no loss scale, and changes nothing.
 * `gradients` are named after trained weights, and are otherwise as in tenon_backward(). They are float32, or
 * float64 if any trained weight is. `out_loss` may be NULL. */
TENON_API tenon_status tenon_trainer_gradients(tenon_trainer *trainer, const tenon_tensor *inputs,
                                               size_t input_count, tenon_tensor *gradients,
                                               size_t gradient_count, double *out_loss, tenon_error *error);

/* A copy on the host of any weight's present value, in the type that the model declares. Free it with
 * tenon_tensor_free(). */
TENON_API tenon_status tenon_trainer_read_weight(tenon_trainer *trainer, const char *name,
                                                 tenon_tensor *out_tensor, tenon_error *error);

/* ---- Files ----
 *
 * Both are valid ONNX models, and replace a file at `path` only once they are whole and on the disk. Past 2
 * GB, or with the option "external_data" set to "true", the tensors go in a second file beside it. */

/* A checkpoint: the model with its present weights, and all that the trainer needs to go on bit for bit.
 * Each option "note:NAME" becomes its metadata entry "tenon.training/note/NAME". */
TENON_API tenon_status tenon_trainer_save(tenon_trainer *trainer, const char *path,
                                          const tenon_option *options, tenon_error *error);

/* The model with its present weights alone, and its dropout and batch norms as tenon_trainer_evaluate() runs
 * them. */
TENON_API tenon_status tenon_trainer_export(tenon_trainer *trainer, const char *path,
                                            const tenon_option *options, tenon_error *error);

/* ---- Watching ---- */

/* A warning from the last call, as tenon_context_warning(). */
TENON_API const char *tenon_trainer_warning(const tenon_trainer *trainer);

/* As tenon_program_inspect(), for a batch's forward and backward passes, with the stage "differentiate" too.
 */
TENON_API tenon_status tenon_trainer_inspect(tenon_trainer *trainer, const tenon_tensor *inputs,
                                             size_t input_count, const char *stage, char **out_text,
                                             tenon_error *error);

/* As for a context. The events are those of the last batch's forward and backward passes. */
TENON_API void tenon_trainer_set_profiling(tenon_trainer *trainer, int enabled);
TENON_API const tenon_event *tenon_trainer_event(const tenon_trainer *trainer, size_t index);

#ifdef __cplusplus
}
#endif
#endif
