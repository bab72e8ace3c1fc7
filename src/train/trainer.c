/* Making and freeing a trainer, and the questions that it answers. */
#include "train/trainer.h"

#include <math.h>

#include "base/tensor.h"
#include "onnx/import.h"
#include "runtime/context.h"
#include "runtime/options.h"

typedef struct creation {
    tenon_trainer *trainer;
    const tenon_option *options;
    TN_LIST(tenon_option) compile_options;
} creation;

static void study(void *argument)
{
    creation *c = argument;
    tenon_trainer *trainer = c->trainer;
    tn_read_settings(trainer, c->options);
    tn_read_interface(trainer);
    tn_choose_variables(trainer);
    tn_lay_out_variables(trainer);
    for (const tenon_option *option = trainer->settings.options; option->key; option++) {
        if (tn_is_compile_option(option->key))
            TN_PUSH(&trainer->arena, &c->compile_options, *option);
    }
    TN_PUSH(&trainer->arena, &c->compile_options, (tenon_option){NULL, NULL});
}

/* One program serves both, so that frozen weights are packed and uploaded once. */
static tenon_status open_contexts(tenon_trainer *trainer, const tenon_option *options, tenon_error *error)
{
    tenon_program *program;
    TN_CHECK(tenon_compile(trainer->training_model, trainer->device, options, &program, error));
    tenon_context **contexts[] = {&trainer->training, &trainer->evaluation, &trainer->copying};
    tenon_status status = TENON_OK;
    for (int i = 0; status == TENON_OK && i < TN_COUNT_OF(contexts); i++)
        status = tenon_context_create(program, contexts[i], error);
    if (status == TENON_OK)
        trainer->evaluation->evaluates = true;
    tenon_program_free(program);
    return status;
}

static void start_progress(tenon_trainer *trainer)
{
    bool scales = trainer->training->program->rounded_dtype == TN_F16;
    for (int i = 0; i < trainer->weight_count; i++)
        scales |= trainer->variables.items[i].initializer->dtype == TN_F16;
    trainer->scale_exponent = scales ? ilogb(trainer->settings.loss_scale) : 0;
    trainer->progress = (tenon_progress){.batches_per_step = (int32_t)trainer->settings.accumulate,
                                         .loss_scale = ldexp(1, (int)trainer->scale_exponent),
                                         .scales_loss = scales};
}

static tenon_status set_up(tenon_trainer *trainer, const tenon_option *options, tenon_error *error)
{
    static const tn_vector first_vectors[] = {TN_WEIGHTS, TN_GRADIENTS, TN_STATISTICS, TN_NEXT_STATISTICS};
    creation c = {trainer, options};
    TN_CHECK(tn_check_support(trainer->model, error));
    TN_CHECK(tn_try(&trainer->arena, study, &c, error));
    TN_CHECK(tn_make_training_model(trainer, error));
    TN_CHECK(open_contexts(trainer, c.compile_options.items, error));
    TN_CHECK(tn_open_optimizer(trainer, error));
    for (int i = 0; i < TN_COUNT_OF(first_vectors); i++)
        TN_CHECK(tn_need_vector(trainer, first_vectors[i], error));
    start_progress(trainer);
    return tn_load_state(trainer, error);
}

tenon_status tenon_trainer_create(tenon_model *model, tenon_device *device, const tenon_option *options,
                                  tenon_trainer **out_trainer, tenon_error *error)
{
    if (out_trainer)
        *out_trainer = NULL;
    if (!model || !device || !out_trainer)
        return tn_null_argument(error, __func__);
    tenon_trainer *trainer = tn_allocate_zeroed(sizeof *trainer);
    if (!trainer)
        return tn_out_of_memory(error);
    trainer->model = tn_model_retain(model);
    trainer->device = tn_device_retain(device);
    tenon_status status = set_up(trainer, options, error);
    if (status == TENON_OK)
        *out_trainer = trainer;
    else
        tenon_trainer_free(trainer);
    return status;
}

#define CONTEXTS_OF(trainer)                                                               \
    {                                                                                      \
        (trainer)->training, (trainer)->evaluation, (trainer)->copying, (trainer)->adding, \
            (trainer)->measuring, (trainer)->updating                                      \
    }

void tenon_trainer_free(tenon_trainer *trainer)
{
    if (!trainer)
        return;
    tenon_context *contexts[] = CONTEXTS_OF(trainer);
    for (int i = 0; i < TN_COUNT_OF(contexts); i++)
        tenon_context_free(contexts[i]);
    for (int i = 0; i < TN_VECTOR_COUNT; i++)
        tn_pool_give_back(trainer->vectors[i]);
    tenon_model_free(trainer->training_model);
    tenon_model_free(trainer->model);
    tenon_device_free(trainer->device);
    tn_arena_free(&trainer->arena);
    tn_free(trainer);
}

void tenon_trainer_set_stream(tenon_trainer *trainer, void *stream)
{
    tenon_context *contexts[] = CONTEXTS_OF(trainer);
    for (int i = 0; i < TN_COUNT_OF(contexts); i++)
        tenon_context_set_stream(contexts[i], stream);
}

const tenon_value_info *tenon_trainer_input(const tenon_trainer *trainer, size_t index)
{
    return index < (size_t)trainer->inputs.count ? &trainer->inputs.items[index] : NULL;
}

const tenon_weight_info *tenon_trainer_weight(const tenon_trainer *trainer, size_t index)
{
    return index < (size_t)trainer->infos.count ? &trainer->infos.items[index] : NULL;
}

const tenon_progress *tenon_trainer_progress(const tenon_trainer *trainer)
{
    return &trainer->progress;
}

tenon_tensor tenon_trainer_vector(tenon_trainer *trainer, tenon_trainer_buffer which)
{
    bool is_weights = which == TENON_ALL_WEIGHTS;
    return tn_stretch_of(trainer, is_weights ? TN_WEIGHTS : TN_GRADIENTS,
                         is_weights ? "weights" : "gradients", 0, &trainer->length);
}

tenon_status tenon_trainer_read_weight(tenon_trainer *trainer, const char *name, tenon_tensor *out_tensor,
                                       tenon_error *error)
{
    if (!trainer || !name || !out_tensor)
        return tn_null_argument(error, __func__);
    const tn_onnx_graph *graph = &trainer->model->graph;
    const tn_onnx_tensor *weight = graph->initializers, *end = weight + graph->initializer_count;
    while (weight < end && strcmp(weight->name, name) != 0)
        weight++;
    if (weight == end || tn_is_checkpoint_name(name) || !tn_is_computed(weight->dtype))
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "the model has no weight \"%.200s\" of a type that Tenon computes with", name);
    const tn_variable *variable = tn_map_get_name(&trainer->variables_by_name, name);
    tenon_tensor part = {name, weight->dtype, weight->rank, weight->shape, NULL, (void *)weight->data};
    if (variable)
        part = tn_part_of(trainer, tn_home_of(variable), variable);
    part.name = name;
    return tn_fetch_part(trainer, &part, weight->dtype, out_tensor, error);
}

const char *tenon_trainer_warning(const tenon_trainer *trainer)
{
    return trainer->warning;
}

void tenon_trainer_set_profiling(tenon_trainer *trainer, int enabled)
{
    tenon_context_set_profiling(trainer->training, enabled);
}

const tenon_event *tenon_trainer_event(const tenon_trainer *trainer, size_t index)
{
    return tenon_context_event(trainer->training, index);
}
