/* From the command line, and from what a checkpoint remembers of an earlier one, to a trainer and its data.
 */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "train.h"

/* docs/training.md describes a checkpoint's metadata. */
#define SAVED "tenon.training/"

/* Those that this file adds to the command line's. */
#define MOST_ADDED_OPTIONS 9

typedef struct setup {
    const cli_arguments *arguments;
    tenon_model *model;
    tenon_option *options; /* the trainer's */
    size_t option_count;
    int64_t epochs, steps; /* 0 for no limit */
} setup;

/* ---- Settings ---- */

static const char *saved_text(const setup *s, const char *key)
{
    const tenon_option *entry = tenon_model_metadata(s->model);
    while (entry->key && strcmp(entry->key, key) != 0)
        entry++;
    return entry->value;
}

/* 0 if the model has no such entry. */
static int64_t saved_count(const setup *s, const char *key)
{
    const char *text = saved_text(s, key);
    return text ? cli_parse_number(text, 0, cli_format("the checkpoint's \"%s\"", key)) : 0;
}

static const char *given_option(const setup *s, const char *key)
{
    const char *value = NULL;
    for (size_t i = 0; i < s->option_count; i++)
        value = strcmp(s->options[i].key, key) == 0 ? s->options[i].value : value;
    return value;
}

/* The value that the trainer will use, or NULL for its default. */
static const char *option_value(const setup *s, const char *key)
{
    const char *value = NULL;
    for (const tenon_option *entry = tenon_model_metadata(s->model); entry->key; entry++) {
        bool is_option = strncmp(entry->key, SAVED "option/", strlen(SAVED "option/")) == 0;
        value = is_option && strcmp(strrchr(entry->key, '/') + 1, key) == 0 ? entry->value : value;
    }
    return given_option(s, key) ? given_option(s, key) : value;
}

static int64_t option_number(const setup *s, const char *key, int64_t least)
{
    const char *value = option_value(s, key);
    return value ? cli_parse_number(value, least, key) : least;
}

static void add_option(setup *s, const char *key, const char *value)
{
    s->options[s->option_count++] = (tenon_option){key, value};
}

static void gather_options(setup *s)
{
    const cli_arguments *arguments = s->arguments;
    s->options = CLI_NEW(tenon_option, arguments->train.option_count + MOST_ADDED_OPTIONS);
    for (size_t i = 0; i < arguments->train.option_count; i++)
        add_option(s, arguments->train.options[i].key, arguments->train.options[i].value);
    for (const tenon_option *option = cli_compile_options(arguments, 0); option->key; option++)
        add_option(s, option->key, option->value);
}

/* ---- Files ---- */

static void check_writable(const char *path, const char *flag)
{
    const char *slash = path ? strrchr(path, '/') : NULL;
    const char *folder = slash ? cli_format("%.*s", (int)(slash + 1 - path), path) : ".";
    if (path && (cli_is_folder(path) || access(folder, W_OK) != 0))
        cli_fail(TENON_FILE_ERROR, "%s cannot write \"%s\": %s", flag, path,
                 strerror(cli_is_folder(path) ? EISDIR : errno));
}

/* Before any work, so that none is lost. */
static void check_flags(const cli_arguments *arguments)
{
    const cli_train_flags *flags = &arguments->train;
    if (!arguments->input_files.count)
        cli_fail(TENON_INVALID_ARGUMENT, "train needs data: tenon train model.onnx NAME=FILE.npy ...");
    if ((flags->resume || flags->checkpoint_every) && !flags->checkpoint)
        cli_fail(TENON_INVALID_ARGUMENT, "%s needs --checkpoint FILE",
                 flags->resume ? "--resume" : "--checkpoint-every");
    if (flags->evaluate_every && !flags->evaluation_files.count)
        cli_fail(TENON_INVALID_ARGUMENT, "--evaluate-every needs data: --evaluate NAME=FILE");
    if (flags->checkpoint && flags->export && strcmp(flags->checkpoint, flags->export) == 0)
        cli_fail(TENON_INVALID_ARGUMENT, "the export would replace the checkpoint; give it another name");
    check_writable(flags->checkpoint, "--checkpoint");
    check_writable(flags->export, "--export");
}

static tenon_model *load_model(const cli_arguments *arguments)
{
    const char *checkpoint = arguments->train.checkpoint;
    bool resumes = arguments->train.resume && checkpoint && access(checkpoint, F_OK) == 0;
    return cli_load_model(resumes ? &(cli_arguments){.model = checkpoint} : arguments);
}

/* ---- The data, and how long to train on it ---- */

static void load_data(const setup *s, cli_training *t)
{
    const cli_train_flags *flags = t->flags;
    const char *shuffle = saved_text(s, SAVED "note/shuffle");
    int64_t saved_size = saved_count(s, SAVED "note/batch_size");
    const char *target = option_value(s, "target") ? option_value(s, "target") : "labels";
    t->data = cli_load_data(s->model, s->arguments->input_files, target,
                            flags->batch_size ? flags->batch_size : saved_size);
    t->data.shuffles = !flags->no_shuffle && !(shuffle && strcmp(shuffle, "false") == 0);
    t->data.seed = (uint64_t)option_number(s, "seed", 0);
    if (flags->evaluation_files.count)
        t->evaluation = cli_load_data(s->model, flags->evaluation_files, target, t->data.batch_size);
    if (saved_size && saved_size != t->data.batch_size)
        cli_note("the checkpoint's batches had %" PRId64
                 " rows, but its epochs are now counted in batches of %" PRId64,
                 saved_size, t->data.batch_size);
}

static void choose_length(setup *s, const cli_train_flags *flags)
{
    bool is_given = flags->epochs || flags->steps;
    s->epochs = is_given ? flags->epochs : saved_count(s, SAVED "note/epochs");
    s->steps = is_given ? flags->steps : saved_count(s, SAVED "note/steps");
    if (!s->epochs && !s->steps)
        s->steps = option_number(s, "total_steps", 0);
    if (!s->epochs && !s->steps)
        s->epochs = 1;
}

static void find_end(setup *s, cli_training *t)
{
    choose_length(s, t->flags);
    if (!s->epochs || __builtin_mul_overflow(s->epochs, t->data.batches_per_epoch, &t->last_batch))
        t->last_batch = INT64_MAX;
    int64_t left = t->last_batch - saved_count(s, SAVED "batches"), each = option_number(s, "accumulate", 1);
    int64_t pending = saved_count(s, SAVED "pending_batches"), done = saved_count(s, SAVED "steps");
    /* The next step takes at least one batch, even if a smaller "accumulate" leaves enough pending. */
    int64_t next = pending < each ? each - pending : 1;
    int64_t more = left > next ? (left - next - 1) / each + 2 : left > 0 || pending;
    if (__builtin_add_overflow(done, more, &t->last_step) || (s->steps && s->steps < t->last_step))
        t->last_step = s->steps ? s->steps : INT64_MAX;

    const char *schedule = option_value(s, "schedule");
    if (!schedule || strcmp(schedule, "constant") == 0)
        return;
    if (given_option(s, "schedule") && !given_option(s, "total_steps"))
        add_option(s, "total_steps", cli_format("%" PRId64, t->last_step));
    if (option_number(s, "total_steps", 0) < t->last_step)
        cli_note("the learning rate falls to 0 at step %s of %" PRId64 "; see --total-steps",
                 option_value(s, "total_steps") ? option_value(s, "total_steps") : "0", t->last_step);
}

/* Notes that the command does not know are passed on. Of two with one name, the later holds. */
static const tenon_option *make_save_options(const setup *s, const cli_training *t)
{
    const tenon_option *metadata = tenon_model_metadata(s->model), *entry = metadata;
    while (entry->key)
        entry++;
    tenon_option *options = CLI_NEW(tenon_option, (size_t)(entry - metadata) + MOST_ADDED_OPTIONS),
                 *next = options;
    for (entry = metadata; entry->key; entry++) {
        if (strncmp(entry->key, SAVED "note/", strlen(SAVED "note/")) == 0)
            *next++ = (tenon_option){cli_format("note:%s", entry->key + strlen(SAVED "note/")), entry->value};
    }
    *next++ = (tenon_option){"note:batch_size", cli_format("%" PRId64, t->data.batch_size)};
    *next++ = (tenon_option){"note:shuffle", t->data.shuffles ? "true" : "false"};
    *next++ = (tenon_option){"note:epochs", cli_format("%" PRId64, s->epochs)};
    *next++ = (tenon_option){"note:steps", cli_format("%" PRId64, s->steps)};
    *next = (tenon_option){"external_data", t->flags->external_data ? "true" : "false"};
    return options;
}

/* ---- Reporting ---- */

static void list_weight(const tenon_weight_info *weight)
{
    const tenon_value_info *value = &weight->value;
    cli_say("%s: %s %s, %s%s", value->name, tenon_dtype_name(value->dtype),
            cli_shape_text(value->rank, value->shape), weight->why_frozen ? "frozen: " : "trained",
            weight->why_frozen ? weight->why_frozen : "");
    cli_json_open(NULL, '{');
    cli_json_tensor(&(tenon_tensor){value->name, value->dtype, value->rank, value->shape});
    cli_json_bool("trained", !weight->why_frozen);
    if (weight->why_frozen)
        cli_json_text("why_frozen", weight->why_frozen);
    cli_json_close('}');
}

static void report_weights(const cli_training *t)
{
    const tenon_weight_info *weight;
    int64_t elements = 0;
    size_t count = 0, trained = 0;
    if (t->flags->list)
        cli_json_open("weights", '[');
    for (; (weight = tenon_trainer_weight(t->trainer, count)); count++) {
        if (t->flags->list)
            list_weight(weight);
        trained += !weight->why_frozen;
        elements += weight->why_frozen ? 0 : cli_element_count(weight->value.rank, weight->value.shape);
    }
    if (t->flags->list)
        cli_json_close(']');
    cli_say("training %zu of %zu weights, %" PRId64 " elements, on %s%s", trained, count, elements,
            tenon_device_name(t->device), t->flags->list ? "" : "; --list names them");
    cli_json_text("device", tenon_device_name(t->device));
    cli_json_integer("trained_weights", (int64_t)trained);
    cli_json_integer("trained_elements", elements);
}

static void report_plan(const cli_training *t)
{
    int64_t done = tenon_trainer_progress(t->trainer)->steps;
    cli_say("%" PRId64 " rows in batches of %" PRId64 ", from step %" PRId64 " to step %" PRId64,
            t->data.rows, t->data.batch_size, done, t->last_step);
    cli_json_integer("rows", t->data.rows);
    cli_json_integer("batch_size", t->data.batch_size);
    if (t->last_step <= done)
        cli_note(
            "there is nothing to train: --epochs and --steps count the checkpoint's too, so ask for more");
    else if (!t->flags->checkpoint && !t->flags->export)
        cli_note("the result will not be kept; add --export FILE or --checkpoint FILE");
}

cli_training cli_set_up_training(const cli_arguments *arguments)
{
    cli_training t = {&arguments->train};
    if (!t.flags->list)
        check_flags(arguments);
    setup s = {arguments, load_model(arguments)};
    gather_options(&s);
    if (!t.flags->list || arguments->input_files.count) {
        load_data(&s, &t);
        find_end(&s, &t);
        t.save_options = make_save_options(&s, &t);
    }
    tenon_error error;
    cli_check(cli_open_device(cli_device_name(arguments), arguments, &t.device, &error), &error);
    cli_check(tenon_trainer_create(s.model, t.device, s.options, &t.trainer, &error), &error);
    if (t.data.rows)
        cli_check_data(&t.data, s.model, t.trainer, "");
    if (t.evaluation.rows)
        cli_check_data(&t.evaluation, s.model, t.trainer, "--evaluate ");
    report_weights(&t);
    if (!t.flags->list)
        report_plan(&t);
    tenon_model_free(s.model);
    return t;
}
