/* `tenon verify`: compares a device's outputs with a case folder's, or with the reference evaluator's. */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

typedef struct verifier {
    const cli_arguments *arguments;
    tenon_model *model;
    cli_session session;
    bool has_bounds; /* the case's own, in place of each type's */
    cli_bounds bounds;
    size_t compared, failed;

    /* For --bisect: the first output that is wrong or not finite, and its inputs. */
    const char *suspect;
    cli_tensors suspect_inputs;
} verifier;

/* Runs the model and judges each of `wanted`. `data_set` is NULL when the reference gave them. */
static void check(verifier *job, const char *data_set, cli_tensors inputs, cli_tensors wanted)
{
    cli_tensors got = {CLI_NEW(tenon_tensor, wanted.count), wanted.count};
    for (size_t i = 0; i < got.count; i++)
        got.items[i].name = wanted.items[i].name;
    cli_run_session(&job->session, inputs, got);
    for (size_t i = 0; i < got.count; i++) {
        const tenon_tensor *want = &wanted.items[i];
        double largest_error;
        const char *mismatch =
            cli_find_mismatch(&got.items[i], want, job->has_bounds ? &job->bounds : NULL, &largest_error);
        if (job->arguments->bisect && !job->suspect && (mismatch || !cli_is_finite(&got.items[i]))) {
            job->suspect = cli_format("%s", want->name);
            job->suspect_inputs = inputs;
        }
        job->compared++;
        job->failed += mismatch != NULL;

        const char *label = data_set ? cli_format("%s %s", data_set, want->name) : want->name;
        if (mismatch)
            cli_say("WRONG %s: %s", label, mismatch);
        else
            cli_say("ok    %s: largest error %.3g", label, largest_error);
        cli_json_open(NULL, '{');
        cli_json_text("name", want->name);
        if (data_set)
            cli_json_text("data_set", data_set);
        cli_json_bool("passed", !mismatch);
        cli_json_real("largest_error", largest_error);
        if (mismatch)
            cli_json_text("mismatch", mismatch);
        cli_json_close('}');
    }
    cli_free_tensors(got);
    if (job->suspect_inputs.items != inputs.items)
        cli_free_tensors(inputs);
    cli_free_tensors(wanted);
}

/* ---- Case folders ---- */

/* The names in `folder` that match `pattern`, with numbers in their natural order. */
static cli_words list_folder(const char *folder, const char *pattern)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, versionsort);
    if (count < 0)
        cli_fail(TENON_FILE_ERROR, "cannot list \"%s\": %s", folder, strerror(errno));
    cli_words names = {CLI_NEW(const char *, (size_t)count), 0};
    for (int i = 0; i < count; i++) {
        if (fnmatch(pattern, entries[i]->d_name, 0) == 0)
            names.items[names.count++] = cli_format("%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

/* The value that the number in a file's name stands for, or NULL. Optional inputs count after the others. */
static const tenon_value_info *value_by_position(const tenon_model *model, tenon_role role, const char *path)
{
    size_t index = strtoul(strrchr(path, '_') + 1, NULL, 10), count = tenon_model_value_count(model, role);
    const tenon_value_info *value = tenon_model_value(model, role, index);
    return value || role != TENON_INPUT ? value
                                        : tenon_model_value(model, TENON_OPTIONAL_INPUT, index - count);
}

static cli_tensors load_tensors(const tenon_model *model, const char *folder, tenon_role role)
{
    cli_words files = list_folder(folder, role == TENON_INPUT ? "input_[0-9]*.pb" : "output_[0-9]*.pb");
    cli_tensors tensors = {CLI_NEW(tenon_tensor, files.count), files.count};
    for (size_t i = 0; i < files.count; i++) {
        const char *path = cli_format("%s/%s", folder, files.items[i]);
        tenon_error error;
        const tenon_value_info *value = value_by_position(model, role, path);
        cli_check(tenon_value_load(path, value ? value : &(tenon_value_info){""}, &tensors.items[i], &error),
                  &error);
        if (*tensors.items[i].name)
            continue;
        if (!value)
            cli_fail(TENON_INVALID_ARGUMENT, "\"%s\" has no name, and its number is past the model's last %s",
                     path, role == TENON_INPUT ? "input" : "output");
        tensors.items[i].name = value->name;
    }
    return tensors;
}

/* Those of a data set's outputs that --output names, or all of them. Takes over `stored`. */
static cli_tensors select_outputs(cli_tensors stored, cli_words names, const char *folder)
{
    if (stored.count == 0)
        cli_fail(TENON_INVALID_ARGUMENT, "\"%s\" has no output_N.pb, so there is nothing to compare", folder);
    if (names.count == 0)
        return stored;
    cli_tensors chosen = {CLI_NEW(tenon_tensor, names.count), 0};
    for (size_t i = 0; i < names.count; i++) {
        if (cli_find_tensor(chosen, names.items[i]))
            continue;
        tenon_tensor *tensor = cli_find_tensor(stored, names.items[i]);
        if (!tensor)
            cli_fail(TENON_INVALID_ARGUMENT, "\"%s\" holds no output \"%s\"", folder, names.items[i]);
        chosen.items[chosen.count++] = *tensor;
        tensor->owner = NULL;
    }
    cli_free_tensors(stored);
    return chosen;
}

static void check_data_sets(verifier *job, cli_words data_sets)
{
    const cli_arguments *arguments = job->arguments;
    if (arguments->input_files.count || arguments->dims.count)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "a case folder brings its own inputs; to check others against the reference evaluator, "
                 "name %s/model.onnx",
                 arguments->model);
    cli_json_open("outputs", '[');
    for (size_t i = 0; i < data_sets.count; i++) {
        const char *folder = cli_format("%s/%s", arguments->model, data_sets.items[i]);
        cli_tensors inputs = load_tensors(job->model, folder, TENON_INPUT);
        cli_tensors stored = load_tensors(job->model, folder, TENON_OUTPUT);
        check(job, data_sets.items[i], inputs, select_outputs(stored, arguments->outputs, folder));
    }
    cli_json_close(']');
}

/* ---- The reference evaluator ---- */

static void check_against_reference(verifier *job)
{
    cli_tensors inputs = cli_make_inputs(job->model, job->arguments);
    cli_tensors wanted = cli_choose_outputs(job->model, job->arguments);
    cli_session reference = cli_open_session(job->model, &(cli_arguments){.device = "reference"});
    cli_run_session(&reference, inputs, wanted);
    cli_close_session(&reference);
    cli_json_open("outputs", '[');
    check(job, NULL, inputs, wanted);
    cli_json_close(']');
}

int cli_verify(const cli_arguments *arguments)
{
    verifier job = {.arguments = arguments, .model = cli_load_model(arguments)};
    cli_words data_sets = {0};
    if (cli_is_folder(arguments->model)) {
        data_sets = list_folder(arguments->model, "test_data_set_*");
        job.has_bounds = cli_read_bounds(cli_format("%s/data.json", arguments->model), &job.bounds);
    }
    job.session = cli_open_session(job.model, arguments);
    const char *device = tenon_device_name(job.session.device);
    cli_json_text("device", device);
    cli_json_text("against", data_sets.count ? "case" : "reference");
    if (data_sets.count)
        check_data_sets(&job, data_sets);
    else
        check_against_reference(&job);

    cli_say("%s: %zu of %zu outputs on %s match %s", job.failed ? "FAILED" : "passed",
            job.compared - job.failed, job.compared, device,
            data_sets.count ? "the case's" : "the reference evaluator's");
    cli_json_bool("passed", job.failed == 0);
    cli_close_session(&job.session);
    if (job.suspect)
        cli_bisect(job.model, arguments, job.suspect_inputs, job.suspect,
                   job.has_bounds ? &job.bounds : NULL);
    else if (arguments->bisect)
        cli_say("bisect: every output is right and finite, so there is nothing to find");
    cli_free_tensors(job.suspect_inputs);
    tenon_model_free(job.model);
    return job.failed ? CLI_MISMATCH : 0;
}
