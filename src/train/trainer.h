/* What the parts of the trainer share.
 *
 * The trained weights lie one after another in a single vector on the device, and so do their gradients and
 * each of the optimizer's moments. A batch is a run of the model with views of the weights as inputs, and
 * views of the gradients as outputs. Clipping, and the check that the gradient is finite, need all of it
 * before any weight changes, so the update is a run of its own: one kernel over the whole vectors, in place.
 */
#ifndef TN_TRAIN_TRAINER_H
#define TN_TRAIN_TRAINER_H

#include "base/text.h"
#include "onnx/lowering.h"
#include "runtime/program.h"
#include "tenon/train.h"

/* The names of the inputs and outputs that the trainer adds to a model start with this. */
#define TN_ADDED "tenon/"
#define TN_LOSS_OUTPUT TN_ADDED "loss"

/* A checkpoint's own initializers and metadata keys start with this. */
#define TN_CHECKPOINT "tenon.training/"

typedef enum tn_criterion {
    TN_OWN_LOSS,
    TN_CROSS_ENTROPY_LOSS,
    TN_MSE_LOSS,
    TN_L1_LOSS,
    TN_BCE_LOSS
} tn_criterion;
typedef enum tn_optimizer { TN_ADAMW, TN_SGD } tn_optimizer;
typedef enum tn_rate_schedule { TN_CONSTANT_RATE, TN_LINEAR_RATE, TN_COSINE_RATE } tn_rate_schedule;

/* The options, read. tenon/train.h says what they mean. */
typedef struct tn_settings {
    const tenon_option *options; /* a checkpoint's and the caller's together */
    const char *loss, *target;
    int criterion, optimizer, schedule, nesterov;
    double learning_rate, weight_decay, beta1, beta2, epsilon, momentum, dampening, clip_norm, loss_scale;
    int64_t warmup_steps, total_steps, accumulate, loss_scale_steps, seed, replica;
} tn_settings;

/* The vectors that an update reads end in this many elements that belong to no variable. They are enough for
 * a kernel to take all the scratch memory that it ever does. */
#define TN_SPARE_ELEMENTS 4096

typedef enum tn_vector {
    TN_WEIGHTS,
    TN_GRADIENTS,
    TN_FIRST_MOMENTS, /* or SGD's momentum */
    TN_SECOND_MOMENTS,
    TN_BATCH_GRADIENTS, /* on their way to being added to the others */
    TN_STATISTICS,
    TN_NEXT_STATISTICS,
    TN_VECTOR_COUNT
} tn_vector;

/* An initializer that changes: a trained weight, or a batch norm's running statistic. */
typedef struct tn_variable {
    const tn_onnx_tensor *initializer;
    const char *input_name;
    const char *next_name; /* a statistic's output; NULL for a weight */
    int node, input;       /* of a statistic's batch norm */
    bool decays;
    int64_t offset, count; /* in its vectors */
} tn_variable;

struct tenon_trainer {
    tn_arena arena;
    tenon_model *model;
    tn_device *device;
    tn_settings settings;
    const char *loss_output; /* of the model */
    tn_value_infos inputs;
    bool adds_target;
    TN_LIST(tenon_weight_info) infos;

    int weight_count; /* the first of the variables */
    TN_LIST(tn_variable) variables;
    tn_map variables_by_name;
    tn_text tables; /* the names, each in quotes, of what is constant by the look of its values */

    /* Weights that decay come first. */
    tn_dtype dtype;
    int64_t decayed_length, length, statistics_length;
    tn_block *vectors[TN_VECTOR_COUNT]; /* NULL until needed */

    tenon_model *training_model;
    tenon_context *training, *evaluation;
    tenon_context *adding, *measuring, *updating; /* see optimizer.c */
    bool has_rehearsed_update;
    tenon_context *copying;
    const char *warning;

    tenon_progress progress;
    int64_t scale_exponent, steps_at_scale;
};

/* Functions with no `error` raise in the trainer's arena. */

/* ---- settings.c ---- */

void tn_read_settings(tenon_trainer *trainer, const tenon_option *given);

/* Whether an option is for tenon_compile(); and whether a checkpoint holds it. */
bool tn_is_compile_option(const char *key);
bool tn_is_saved_option(const char *key);

/* Reads the whole of `text` as a decimal integer. */
bool tn_parse_integer(const char *text, int64_t *out_integer);

/* ---- selection.c ---- */

/* Fills in the infos and the variables, but for their offsets. */
void tn_choose_variables(tenon_trainer *trainer);

/* ---- constants.c ---- */

/* From the names of the initializers that look like constants, to the reasons. */
tn_map tn_find_constants(tenon_trainer *trainer);

/* The names that one depends on, by more than their shapes. */
tn_map tn_find_sources(tn_arena *arena, const tn_onnx_graph *graph, const char *name);

/* ---- models.c ---- */

/* Finds the loss's output, and lists the inputs. */
void tn_read_interface(tenon_trainer *trainer);

/* The model with its variables as inputs, and the loss and the next statistics as outputs. */
tenon_status tn_make_training_model(tenon_trainer *trainer, tenon_error *error);

/* A context for a model of one node, which `row` lowers. The lists of names end with NULL. All must be
 * static. */
tenon_status tn_open_formula(tn_device *device, const tn_onnx_op *row, const char *const *inputs,
                             const char *const *outputs, tenon_context **out_context, tenon_error *error);

/* ---- criteria.c ---- */

/* By criterion. Each takes a prediction and, unless it is the model's own loss, a target. */
extern const tn_onnx_op tn_criteria[];

/* ---- vectors.c ---- */

void tn_lay_out_variables(tenon_trainer *trainer);

/* Gives a vector memory, of zeros, unless it has some. */
tenon_status tn_need_vector(tenon_trainer *trainer, tn_vector vector, tenon_error *error);

/* A variable's part of a vector; and a stretch of one, whose length must outlive the tensor. */
tenon_tensor tn_part_of(const tenon_trainer *trainer, tn_vector vector, const tn_variable *variable);
tenon_tensor tn_stretch_of(const tenon_trainer *trainer, tn_vector vector, const char *name, int64_t offset,
                           const int64_t *length);

static inline tn_vector tn_home_of(const tn_variable *variable)
{
    return variable->next_name ? TN_STATISTICS : TN_WEIGHTS;
}

/* Sets a part to elements on the host, of any float type; or, if `value` is NULL, to zeros. */
tenon_status tn_set_part(tenon_trainer *trainer, const tenon_tensor *part, const tn_onnx_tensor *value,
                         tenon_error *error);

/* A copy on the host, which the caller frees. */
tenon_status tn_fetch_part(tenon_trainer *trainer, const tenon_tensor *part, tn_dtype dtype,
                           tenon_tensor *out_tensor, tenon_error *error);

/* ---- optimizer.c ---- */

tenon_status tn_open_optimizer(tenon_trainer *trainer, tenon_error *error);

/* How many vectors the optimizer keeps, from TN_FIRST_MOMENTS on. */
int tn_moment_count(const tn_settings *settings);

/* Changes nothing, but after it an update needs no more memory. */
tenon_status tn_rehearse_update(tenon_trainer *trainer, tenon_error *error);

/* Adds the batch's gradients to the pending ones. */
tenon_status tn_add_batch_gradients(tenon_trainer *trainer, tenon_error *error);

/* ---- checkpoint.c ---- */

/* The `tables` of the trainer that saved the model, or NULL. */
const char *tn_saved_tables(const tenon_trainer *trainer);

/* The options that a checkpoint holds, ending with a NULL key: none for any other model. */
const tenon_option *tn_saved_options(tenon_trainer *trainer);

/* Gives the variables their first values, and takes on a checkpoint's state. */
tenon_status tn_load_state(tenon_trainer *trainer, tenon_error *error);

/* The counts stop at the most that a checkpoint may hold, so that whatever is saved opens again. */
#define TN_MOST_COUNTED (INT64_MAX / 2)
#define TN_MOST_PENDING_BATCHES (INT32_MAX - 1)

static inline void tn_count_up(int64_t *count)
{
    *count += *count < TN_MOST_COUNTED;
}

static inline bool tn_is_checkpoint_name(const char *name)
{
    return strncmp(name, TN_CHECKPOINT, strlen(TN_CHECKPOINT)) == 0;
}

#endif
