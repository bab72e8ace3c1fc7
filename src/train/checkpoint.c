/* Checkpoints and exports. docs/training.md describes the format.
 *
 * A checkpoint is the model with its present weights, and with more initializers and metadata, which no node
 * reads. Their names start with TN_CHECKPOINT. */
#include <inttypes.h>
#include <math.h>

#include "base/tensor.h"
#include "base/text.h"
#include "onnx/writer.h"
#include "runtime/options.h"
#include "train/trainer.h"

/* Every later release reads this format. One that adds what an older release must not ignore has a higher
 * number. */
#define FORMAT_VERSION 1

#define OPTION_PREFIX TN_CHECKPOINT "option/"
#define NOTE_PREFIX TN_CHECKPOINT "note/"
#define TABLES_KEY TN_CHECKPOINT "tables"
#define NOTE_OPTION "note:"

/* A variable's part of a vector is the initializer TN_CHECKPOINT "ROLE/NAME". */
static const char *const roles[TN_VECTOR_COUNT] = {[TN_WEIGHTS] = "master",
                                                   [TN_STATISTICS] = "master",
                                                   [TN_GRADIENTS] = "gradient",
                                                   [TN_FIRST_MOMENTS] = "first_moment",
                                                   [TN_SECOND_MOMENTS] = "second_moment"};

enum {
    FORMAT,
    BATCHES,
    STEPS,
    SKIPPED_STEPS,
    PENDING_BATCHES,
    MOMENTS,
    TENSORS,
    SCALE_EXPONENT,
    STEPS_AT_SCALE,
    NUMBER_COUNT
};

static const struct {
    const char *key;
    int64_t least, most;
} numbers[NUMBER_COUNT] = {
    {TN_CHECKPOINT "format", 1, INT64_MAX},
    {TN_CHECKPOINT "batches", 0, TN_MOST_COUNTED},
    {TN_CHECKPOINT "steps", 0, TN_MOST_COUNTED},
    {TN_CHECKPOINT "skipped_steps", 0, TN_MOST_COUNTED},
    {TN_CHECKPOINT "pending_batches", 0, TN_MOST_PENDING_BATCHES},
    {TN_CHECKPOINT "moments", 0, 2},
    {TN_CHECKPOINT "tensors", 0, INT32_MAX},
    {TN_CHECKPOINT "loss_scale_exponent", -64, 64},
    {TN_CHECKPOINT "steps_at_loss_scale", 0, TN_MOST_COUNTED},
};

static const char *state_name(tn_arena *arena, tn_vector vector, const tn_variable *variable)
{
    return tn_format(arena, TN_CHECKPOINT "%s/%s", roles[vector], variable->initializer->name);
}

static int count_own_tensors(const tn_onnx_tensor *tensors, int count)
{
    int own = 0;
    for (int i = 0; i < count; i++)
        own += tn_is_checkpoint_name(tensors[i].name);
    return own;
}

/* ---- Reading ---- */

static const char *find_metadata(const tenon_model *model, const char *key)
{
    const tenon_option *entry = tenon_model_metadata(model);
    while (entry->key && strcmp(entry->key, key) != 0)
        entry++;
    return entry->value;
}

static int64_t read_number(tenon_trainer *trainer, int index)
{
    const char *text = find_metadata(trainer->model, numbers[index].key);
    int64_t number;
    if (!text || !tn_parse_integer(text, &number) || number < numbers[index].least ||
        number > numbers[index].most)
        tn_raise(&trainer->arena, TENON_INVALID_MODEL,
                 "the checkpoint's metadata \"%s\" is missing or damaged; go back to an earlier checkpoint",
                 numbers[index].key);
    return number;
}

static bool is_checkpoint(const tenon_model *model)
{
    bool found = false;
    for (const tenon_option *entry = tenon_model_metadata(model); entry->key; entry++)
        found |= tn_is_checkpoint_name(entry->key);
    for (int i = 0; i < model->graph.initializer_count; i++)
        found |= tn_is_checkpoint_name(model->graph.initializers[i].name);
    return found;
}

const char *tn_saved_tables(const tenon_trainer *trainer)
{
    return find_metadata(trainer->model, TABLES_KEY);
}

const tenon_option *tn_saved_options(tenon_trainer *trainer)
{
    int64_t format = is_checkpoint(trainer->model) ? read_number(trainer, FORMAT) : FORMAT_VERSION;
    if (format > FORMAT_VERSION)
        tn_raise(&trainer->arena, TENON_UNSUPPORTED,
                 "the checkpoint has format %" PRId64 ", and Tenon %s reads formats up to %d; upgrade Tenon",
                 format, TENON_VERSION, FORMAT_VERSION);
    TN_LIST(tenon_option) options = {0};
    for (const tenon_option *entry = tenon_model_metadata(trainer->model); entry->key; entry++) {
        /* A number follows the prefix, since an option may be repeated and a key may not. */
        bool is_option = strncmp(entry->key, OPTION_PREFIX, strlen(OPTION_PREFIX)) == 0;
        const char *slash = is_option ? strchr(entry->key + strlen(OPTION_PREFIX), '/') : NULL;
        if (slash)
            TN_PUSH(&trainer->arena, &options, (tenon_option){slash + 1, entry->value});
    }
    TN_PUSH(&trainer->arena, &options, (tenon_option){NULL, NULL});
    return options.items;
}

typedef struct loading {
    tenon_trainer *trainer;
    const tn_onnx_tensor **sources; /* by variable, then by vector; NULL where there is none */
} loading;

static void read_progress(tenon_trainer *trainer)
{
    tenon_progress *progress = &trainer->progress;
    progress->batches = read_number(trainer, BATCHES);
    progress->steps = read_number(trainer, STEPS);
    progress->skipped_steps = read_number(trainer, SKIPPED_STEPS);
    progress->pending_batches = (int32_t)read_number(trainer, PENDING_BATCHES);
    if (progress->skipped_steps > progress->steps)
        tn_raise(&trainer->arena, TENON_INVALID_MODEL,
                 "the checkpoint has skipped more steps than it has run; go back to an earlier checkpoint");
    if (read_number(trainer, MOMENTS) != tn_moment_count(&trainer->settings))
        tn_raise(&trainer->arena, TENON_INVALID_ARGUMENT,
                 "the checkpoint holds the state of another optimizer; go on with that one, or export the "
                 "model and train the export");
    int64_t exponent = read_number(trainer, SCALE_EXPONENT), steps = read_number(trainer, STEPS_AT_SCALE);
    if (!progress->scales_loss && exponent != 0 && progress->pending_batches)
        tn_raise(&trainer->arena, TENON_INVALID_ARGUMENT,
                 "the checkpoint holds scaled gradients; finish its step before changing the precision");
    if (progress->scales_loss) {
        trainer->scale_exponent = exponent;
        trainer->steps_at_scale = steps;
        progress->loss_scale = ldexp(1, (int)exponent);
    }
}

static const tn_onnx_tensor *find_state(tenon_trainer *trainer, const tn_map *tensors, tn_vector vector,
                                        const tn_variable *variable)
{
    const tn_onnx_tensor *state = tn_map_get_name(tensors, state_name(&trainer->arena, vector, variable));
    const tn_onnx_tensor *weight = variable->initializer;
    if (state && !tn_has_type_and_shape(&(tenon_tensor){.rank = state->rank, .shape = state->shape},
                                        &(tenon_tensor){.rank = weight->rank, .shape = weight->shape}))
        tn_raise(
            &trainer->arena, TENON_INVALID_MODEL,
            "the checkpoint's tensor \"%.300s\" does not fit its weight; go back to an earlier checkpoint",
            state->name);
    return state;
}

/* No node reads them, so a tool that tidies models drops them, and that must not pass for a fresh start. */
static void check_tensor_count(tenon_trainer *trainer)
{
    const tn_onnx_graph *graph = &trainer->model->graph;
    int count = count_own_tensors(graph->initializers, graph->initializer_count);
    int64_t saved = read_number(trainer, TENSORS);
    if (count != saved)
        tn_raise(&trainer->arena, TENON_INVALID_MODEL,
                 "the checkpoint was saved with %" PRId64 " tensors of training state, and now has %d; go "
                 "back to the file as Tenon wrote it, since tools that optimise a model remove them",
                 saved, count);
}

/* Also of a weight that is now frozen, since saving would keep a tensor of another type. */
static void check_tensor_types(tenon_trainer *trainer)
{
    const tn_onnx_graph *graph = &trainer->model->graph;
    for (int i = 0; i < graph->initializer_count; i++) {
        const tn_onnx_tensor *tensor = &graph->initializers[i];
        if (tn_is_checkpoint_name(tensor->name) && !tn_is_float(tensor->dtype))
            tn_raise(
                &trainer->arena, TENON_INVALID_MODEL,
                "the checkpoint's tensor \"%.300s\" does not hold floats; go back to an earlier checkpoint",
                tensor->name);
    }
}

static void check_name(tn_arena *arena, const char *name)
{
    if (tn_is_checkpoint_name(name))
        tn_raise(arena, TENON_INVALID_MODEL,
                 "the model has a value \"%.300s\", but names that start with \"" TN_CHECKPOINT
                 "\" are kept for a checkpoint's training state; rename it",
                 name);
}

static void check_interface_names(tn_arena *arena, const tn_onnx_graph *graph)
{
    for (int i = 0; i < graph->input_count; i++)
        check_name(arena, graph->inputs[i].info.name);
    for (int i = 0; i < graph->output_count; i++)
        check_name(arena, graph->outputs[i].info.name);
}

/* Saving drops the tensors that have such names and adds others, so the graph may neither read nor define
 * one. */
static void check_node_names(void *arena, const tn_onnx_node *node)
{
    for (int i = 0; i < node->input_count; i++)
        check_name(arena, node->inputs[i]);
    for (int i = 0; i < node->output_count; i++)
        check_name(arena, node->outputs[i]);
    for (int i = 0; i < node->attribute_count; i++) {
        if (node->attributes[i].graph)
            check_interface_names(arena, node->attributes[i].graph);
    }
}

/* A weight that was frozen until now has no state, and starts with zeros. */
static void find_sources(void *argument)
{
    loading *job = argument;
    tenon_trainer *trainer = job->trainer;
    const tn_onnx_graph *graph = &trainer->model->graph;
    tn_map tensors = {0};
    check_interface_names(&trainer->arena, graph);
    tn_visit_nodes(graph, check_node_names, &trainer->arena);
    if (is_checkpoint(trainer->model)) {
        read_progress(trainer);
        check_tensor_count(trainer);
        check_tensor_types(trainer);
    }
    for (int i = 0; i < graph->initializer_count; i++)
        tn_map_put_name(&trainer->arena, &tensors, graph->initializers[i].name, &graph->initializers[i]);
    int source_count = trainer->variables.count * TN_VECTOR_COUNT;
    job->sources = TN_NEW(&trainer->arena, const tn_onnx_tensor *, source_count);
    for (int i = 0; i < trainer->variables.count; i++) {
        const tn_variable *variable = &trainer->variables.items[i];
        const tn_onnx_tensor **own = &job->sources[(ptrdiff_t)i * TN_VECTOR_COUNT];
        const tn_onnx_tensor *master = find_state(trainer, &tensors, tn_home_of(variable), variable);
        own[tn_home_of(variable)] = master ? master : variable->initializer;
        for (tn_vector vector = TN_GRADIENTS; i < trainer->weight_count && vector <= TN_SECOND_MOMENTS;
             vector++)
            own[vector] = find_state(trainer, &tensors, vector, variable);
    }
}

tenon_status tn_load_state(tenon_trainer *trainer, tenon_error *error)
{
    loading job = {trainer};
    TN_CHECK(tn_try(&trainer->arena, find_sources, &job, error));
    for (int i = 0; i < trainer->variables.count * TN_VECTOR_COUNT; i++) {
        if (!job.sources[i])
            continue;
        TN_CHECK(tn_need_vector(trainer, i % TN_VECTOR_COUNT, error));
        tenon_tensor part =
            tn_part_of(trainer, i % TN_VECTOR_COUNT, &trainer->variables.items[i / TN_VECTOR_COUNT]);
        TN_CHECK(tn_set_part(trainer, &part, job.sources[i], error));
    }
    return TENON_OK;
}

/* ---- Writing ---- */

typedef struct saving {
    tn_arena arena;
    tenon_trainer *trainer;
    const tenon_option *options;
    bool has_state;
    TN_LIST(tn_onnx_tensor) tensors;
    TN_LIST(tenon_tensor) parts; /* by tensor: where it is fetched from, if it has no data */
    TN_LIST(tenon_option) metadata;
} saving;

static void add_part(saving *job, const char *name, tn_dtype dtype, tn_vector vector,
                     const tn_variable *variable)
{
    const tn_onnx_tensor *like = variable->initializer;
    TN_PUSH(&job->arena, &job->tensors, (tn_onnx_tensor){name, dtype, like->rank, like->shape});
    TN_PUSH(&job->arena, &job->parts, tn_part_of(job->trainer, vector, variable));
}

static void add_state(saving *job, const tn_variable *variable)
{
    const tenon_trainer *trainer = job->trainer;
    tn_vector home = tn_home_of(variable);
    if (variable->initializer->dtype != trainer->dtype)
        add_part(job, state_name(&job->arena, home, variable), trainer->dtype, home, variable);
    for (tn_vector vector = TN_GRADIENTS; home == TN_WEIGHTS && vector <= TN_SECOND_MOMENTS; vector++) {
        if (vector == TN_GRADIENTS ? trainer->progress.pending_batches > 0 : trainer->vectors[vector] != NULL)
            add_part(job, state_name(&job->arena, vector, variable), trainer->dtype, vector, variable);
    }
}

static void add_progress(saving *job)
{
    const tenon_trainer *trainer = job->trainer;
    const tenon_progress *progress = &trainer->progress;
    int64_t values[NUMBER_COUNT] = {[FORMAT] = FORMAT_VERSION,
                                    [BATCHES] = progress->batches,
                                    [STEPS] = progress->steps,
                                    [SKIPPED_STEPS] = progress->skipped_steps,
                                    [PENDING_BATCHES] = progress->pending_batches,
                                    [MOMENTS] = tn_moment_count(&trainer->settings),
                                    [TENSORS] = count_own_tensors(job->tensors.items, job->tensors.count),
                                    [SCALE_EXPONENT] = trainer->scale_exponent,
                                    [STEPS_AT_SCALE] = trainer->steps_at_scale};
    for (int i = 0; i < NUMBER_COUNT; i++)
        TN_PUSH(&job->arena, &job->metadata,
                (tenon_option){numbers[i].key, tn_format(&job->arena, "%" PRId64, values[i])});
}

static void add_options(saving *job)
{
    int count = 0;
    for (const tenon_option *option = job->trainer->settings.options; option->key; option++) {
        if (tn_is_saved_option(option->key))
            TN_PUSH(&job->arena, &job->metadata,
                    (tenon_option){tn_format(&job->arena, OPTION_PREFIX "%d/%s", count++, option->key),
                                   option->value});
    }
}

/* ONNX allows a key only once, and of a repeated option the last one holds. */
static void add_notes(saving *job)
{
    for (const tenon_option *note = job->options; note && note->key; note++) {
        bool holds = note->value && strncmp(note->key, NOTE_OPTION, strlen(NOTE_OPTION)) == 0;
        for (const tenon_option *later = note + 1; holds && later->key; later++)
            holds = strcmp(later->key, note->key) != 0;
        if (holds)
            TN_PUSH(&job->arena, &job->metadata,
                    (tenon_option){tn_format(&job->arena, NOTE_PREFIX "%s", note->key + strlen(NOTE_OPTION)),
                                   note->value});
    }
}

static void list_contents(void *argument)
{
    saving *job = argument;
    const tenon_trainer *trainer = job->trainer;
    const tn_onnx_graph *graph = &trainer->model->graph;
    for (int i = 0; i < graph->initializer_count; i++) {
        const tn_onnx_tensor *tensor = &graph->initializers[i];
        const tn_variable *variable = tn_map_get_name(&trainer->variables_by_name, tensor->name);
        if (variable) {
            add_part(job, tensor->name, tensor->dtype, tn_home_of(variable), variable);
        } else if (!tn_is_checkpoint_name(tensor->name)) {
            TN_PUSH(&job->arena, &job->tensors, *tensor);
            TN_PUSH(&job->arena, &job->parts, (tenon_tensor){0});
        }
    }
    for (const tenon_option *entry = tenon_model_metadata(trainer->model); entry->key; entry++) {
        if (!tn_is_checkpoint_name(entry->key))
            TN_PUSH(&job->arena, &job->metadata, *entry);
    }
    for (int i = 0; job->has_state && i < trainer->variables.count; i++)
        add_state(job, &trainer->variables.items[i]);
    if (job->has_state) {
        add_notes(job);
        add_options(job);
        TN_PUSH(&job->arena, &job->metadata, (tenon_option){TABLES_KEY, tn_text_string(&trainer->tables)});
        /* Last, so that a file that is cut short between two entries lacks one that it must have. */
        add_progress(job);
    }
    TN_PUSH(&job->arena, &job->metadata, (tenon_option){NULL, NULL});
}

static tenon_status fetch(void *closure, int index, tenon_tensor *out_tensor, tenon_error *error)
{
    saving *job = closure;
    return tn_fetch_part(job->trainer, &job->parts.items[index], job->tensors.items[index].dtype, out_tensor,
                         error);
}

static tenon_status write_model(tenon_trainer *trainer, const char *path, const tenon_option *options,
                                bool has_state, tenon_error *error)
{
    const char *values[2];
    TN_CHECK(tn_read_options(options, (const char *[]){"external_data", NOTE_OPTION "NAME"},
                             has_state ? 2 : 1, values, error));
    const char *external = values[0];
    if (external && strcmp(external, "true") != 0 && strcmp(external, "false") != 0)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "\"external_data\" must be \"true\" or \"false\", not \"%.100s\"", external);
    saving job = {.trainer = trainer, .options = options, .has_state = has_state};
    tenon_status status = tn_try(&job.arena, list_contents, &job, error);
    tn_model_edit edit = {job.tensors.count,
                          job.tensors.items,
                          fetch,
                          &job,
                          job.metadata.items,
                          .ends_training_mode = !has_state,
                          .has_data_file = external && strcmp(external, "true") == 0};
    if (status == TENON_OK)
        status = tn_write_model(trainer->model, &edit, path, error);
    tn_arena_free(&job.arena);
    return status;
}

tenon_status tenon_trainer_save(tenon_trainer *trainer, const char *path, const tenon_option *options,
                                tenon_error *error)
{
    return trainer && path ? write_model(trainer, path, options, true, error)
                           : tn_null_argument(error, __func__);
}

tenon_status tenon_trainer_export(tenon_trainer *trainer, const char *path, const tenon_option *options,
                                  tenon_error *error)
{
    return trainer && path ? write_model(trainer, path, options, false, error)
                           : tn_null_argument(error, __func__);
}
