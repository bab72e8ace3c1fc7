/* Running the training model on a batch: for its gradients, or for its loss alone. */
#include <math.h>

#include "ir/random.h"
#include "runtime/context.h"
#include "runtime/gradients.h"
#include "runtime/options.h"
#include "train/trainer.h"

/* The tensors of one run, in one allocation. The loss is the first output. */
typedef struct batch {
    tn_gradient_run run;
    tenon_tensor seed;
    tn_scalar loss_element, seed_element;
} batch;

/* Lists the caller's inputs and then the variables, and leaves room for `result_count` outputs and gradients.
 */
static tenon_status start_batch(tenon_trainer *trainer, batch *b, const tenon_tensor *inputs,
                                size_t input_count, size_t result_count, tenon_error *error)
{
    size_t count = input_count + (size_t)trainer->variables.count;
    bool is_sane = input_count <= INT32_MAX && result_count <= INT32_MAX;
    /* There is room for a target's stand-in, and for the loss. */
    tenon_tensor *all = is_sane ? tn_allocate_zeroed((count + 2 + result_count) * sizeof *all) : NULL;
    *b = (batch){{.inputs = all, .input_count = count, .seeds = &b->seed, .seed_count = 1}};
    if (!all)
        return tn_out_of_memory(error);
    for (size_t i = 0; i < count; i++) {
        const tn_variable *variable = i < input_count ? NULL : &trainer->variables.items[i - input_count];
        all[i] = variable ? tn_part_of(trainer, tn_home_of(variable), variable) : inputs[i];
    }
    b->run.outputs = all + count + 1;
    b->run.outputs[b->run.output_count++] =
        (tenon_tensor){TN_LOSS_OUTPUT, trainer->dtype, .data = &b->loss_element};
    b->seed = (tenon_tensor){TN_LOSS_OUTPUT, trainer->dtype, .data = &b->seed_element};
    trainer->warning = NULL;
    return TENON_OK;
}

static double loss_of(const tenon_trainer *trainer, const batch *b)
{
    return tn_scalar_load(trainer->dtype, &b->loss_element, 0).real;
}

static tenon_status end_batch(batch *b, tenon_status status)
{
    tn_free((void *)b->run.inputs);
    return status;
}

/* A batch's random numbers follow from its number, so a checkpoint needs no more to go on bit for bit. */
static tenon_status run_with_gradients(tenon_trainer *trainer, batch *b, double scale, tenon_error *error)
{
    const tn_settings *s = &trainer->settings;
    uint64_t start =
        (uint64_t)tn_random_key_part((uint64_t)tn_random_key_part((uint64_t)s->seed) + (uint64_t)s->replica);
    tenon_context_set_seed(trainer->training, start + (uint64_t)trainer->progress.batches);
    tn_scalar_store(trainer->dtype, &b->seed_element, 0, (tn_scalar){.real = scale});
    tenon_status status = tn_run_gradients(trainer->training, &b->run, error);
    trainer->warning = tenon_context_warning(trainer->training);
    return status;
}

/* ---- Training ---- */

static tenon_status start_training_batch(tenon_trainer *trainer, batch *b, const tenon_tensor *inputs,
                                         size_t input_count, tn_vector destination, tenon_error *error)
{
    TN_CHECK(start_batch(trainer, b, inputs, input_count, (size_t)trainer->variables.count, error));
    const tn_variable *variables = trainer->variables.items;
    for (int i = trainer->weight_count; i < trainer->variables.count; i++) {
        tenon_tensor *next = &b->run.outputs[b->run.output_count++];
        *next = tn_part_of(trainer, TN_NEXT_STATISTICS, &variables[i]);
        next->name = variables[i].next_name;
    }
    b->run.gradients = b->run.outputs + b->run.output_count;
    for (int i = 0; i < trainer->weight_count; i++)
        b->run.gradients[b->run.gradient_count++] = tn_part_of(trainer, destination, &variables[i]);
    return TENON_OK;
}

static tenon_status accumulate(tenon_trainer *trainer, batch *b, tn_vector destination, tenon_error *error)
{
    TN_CHECK(run_with_gradients(trainer, b, trainer->progress.loss_scale, error));
    for (int i = 0; i < trainer->weight_count; i++) {
        /* As when a condition on the inputs' sizes leaves the weight out. */
        tenon_tensor part = tn_part_of(trainer, destination, &trainer->variables.items[i]);
        if (b->run.gradients[i].dtype == TENON_UNDEFINED)
            TN_CHECK(tn_set_part(trainer, &part, NULL, error));
    }
    if (destination == TN_BATCH_GRADIENTS)
        TN_CHECK(tn_add_batch_gradients(trainer, error));
    tn_count_up(&trainer->progress.batches);
    trainer->progress.pending_batches += trainer->progress.pending_batches < TN_MOST_PENDING_BATCHES;
    trainer->progress.loss = loss_of(trainer, b);
    if (isfinite(trainer->progress.loss)) {
        tn_block *old = trainer->vectors[TN_STATISTICS];
        trainer->vectors[TN_STATISTICS] = trainer->vectors[TN_NEXT_STATISTICS];
        trainer->vectors[TN_NEXT_STATISTICS] = old;
    }
    return TENON_OK;
}

tenon_status tenon_trainer_accumulate(tenon_trainer *trainer, const tenon_tensor *inputs, size_t input_count,
                                      tenon_error *error)
{
    if (!trainer || (input_count && !inputs))
        return tn_null_argument(error, __func__);
    tn_vector destination = trainer->progress.pending_batches ? TN_BATCH_GRADIENTS : TN_GRADIENTS;
    batch b;
    TN_CHECK(tn_need_vector(trainer, destination, error));
    TN_CHECK(start_training_batch(trainer, &b, inputs, input_count, destination, error));
    return end_batch(&b, accumulate(trainer, &b, destination, error));
}

tenon_status tenon_trainer_step(tenon_trainer *trainer, const tenon_tensor *inputs, size_t input_count,
                                tenon_error *error)
{
    if (!trainer || trainer->progress.pending_batches + 1 < trainer->progress.batches_per_step)
        return tenon_trainer_accumulate(trainer, inputs, input_count, error);
    /* A batch cannot be taken back, so the update must not run out of memory after it. */
    TN_CHECK(tn_rehearse_update(trainer, error));
    TN_CHECK(tenon_trainer_accumulate(trainer, inputs, input_count, error));
    return tenon_trainer_update(trainer, error);
}

tenon_status tenon_trainer_inspect(tenon_trainer *trainer, const tenon_tensor *inputs, size_t input_count,
                                   const char *stage, char **out_text, tenon_error *error)
{
    if (out_text)
        *out_text = NULL;
    if (!trainer || (input_count && !inputs) || !stage || !out_text)
        return tn_null_argument(error, __func__);
    batch b;
    TN_CHECK(start_training_batch(trainer, &b, inputs, input_count, TN_GRADIENTS, error));
    return end_batch(&b, tn_inspect_gradients(trainer->training->program, &b.run, stage, out_text, error));
}

/* ---- Looking ---- */

static tenon_status ask_for_gradients(const tenon_trainer *trainer, batch *b, const tenon_tensor *gradients,
                                      size_t count, tenon_error *error)
{
    b->run.gradients = b->run.outputs + b->run.output_count;
    for (size_t i = 0; i < count; i++) {
        const char *name = gradients[i].name ? gradients[i].name : "";
        const tn_variable *weight = tn_map_get_name(&trainer->variables_by_name, name);
        if (!weight || weight->next_name)
            return tn_error(error, TENON_INVALID_ARGUMENT,
                            "\"%.200s\" is not a weight that is trained, so it has no gradient", name);
        b->run.gradients[i] = gradients[i];
        b->run.gradients[i].name = weight->input_name;
    }
    b->run.gradient_count = count;
    return TENON_OK;
}

tenon_status tenon_trainer_gradients(tenon_trainer *trainer, const tenon_tensor *inputs, size_t input_count,
                                     tenon_tensor *gradients, size_t gradient_count, double *out_loss,
                                     tenon_error *error)
{
    if (!trainer || (input_count && !inputs) || (gradient_count && !gradients))
        return tn_null_argument(error, __func__);
    batch b;
    TN_CHECK(start_batch(trainer, &b, inputs, input_count, gradient_count, error));
    tenon_status status = ask_for_gradients(trainer, &b, gradients, gradient_count, error);
    if (status == TENON_OK)
        status = run_with_gradients(trainer, &b, 1, error);
    for (size_t i = 0; status == TENON_OK && i < gradient_count; i++) {
        const tenon_tensor *made = &b.run.gradients[i];
        const char *name =
            made->owner && !gradients[i].data ? made->name + strlen(TN_ADDED) : gradients[i].name;
        gradients[i] = *made;
        gradients[i].name = name;
    }
    if (status == TENON_OK && out_loss)
        *out_loss = loss_of(trainer, &b);
    return end_batch(&b, status);
}

/* A program demands all its inputs, even one that the outputs do not need. */
static void stand_in_for_target(const tenon_trainer *trainer, batch *b)
{
    tenon_tensor *inputs = (tenon_tensor *)b->run.inputs;
    bool is_missing = trainer->adds_target;
    for (size_t i = 0; i < b->run.input_count; i++)
        is_missing &= !inputs[i].name || strcmp(inputs[i].name, trainer->settings.target) != 0;
    if (is_missing)
        inputs[b->run.input_count++] =
            (tenon_tensor){trainer->settings.target, TN_I64, .data = &b->seed_element};
}

tenon_status tenon_trainer_evaluate(tenon_trainer *trainer, const tenon_tensor *inputs, size_t input_count,
                                    tenon_tensor *outputs, size_t output_count, double *out_loss,
                                    tenon_error *error)
{
    if (!trainer || (input_count && !inputs) || (output_count && !outputs))
        return tn_null_argument(error, __func__);
    batch b;
    TN_CHECK(start_batch(trainer, &b, inputs, input_count, output_count, error));
    tenon_tensor *own = b.run.outputs + 1;
    for (size_t i = 0; i < output_count; i++)
        own[i] = outputs[i];
    if (!out_loss)
        stand_in_for_target(trainer, &b);
    tenon_status status = tenon_run(trainer->evaluation, b.run.inputs, b.run.input_count,
                                    out_loss ? b.run.outputs : own, output_count + (out_loss != NULL), error);
    trainer->warning = tenon_context_warning(trainer->evaluation);
    for (size_t i = 0; status == TENON_OK && i < output_count; i++)
        outputs[i] = own[i];
    if (status == TENON_OK && out_loss)
        *out_loss = loss_of(trainer, &b);
    return end_batch(&b, status);
}
