/* `tenon run`: runs a model once, and summarises or saves its outputs. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "cli.h"

#define SHOWN_ELEMENTS 6
#define LONGEST_FILE_STEM 120

/* Of the finite elements; NaN if there are none. */
typedef struct summary {
    double least, most, mean;
    int64_t not_finite;
} summary;

static summary summarise(const tenon_tensor *tensor, int64_t count)
{
    summary result = {NAN, NAN, NAN, 0};
    long double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = cli_element(tensor, i);
        if (!isfinite(value)) {
            result.not_finite++;
            continue;
        }
        result.least = fmin(result.least, value);
        result.most = fmax(result.most, value);
        sum += value;
    }
    if (count > result.not_finite)
        result.mean = (double)(sum / (long double)(count - result.not_finite));
    return result;
}

static void report_first_elements(const tenon_tensor *tensor, int64_t count)
{
    const char *text = "";
    cli_json_open("first", '[');
    for (int64_t i = 0; i < count && i < SHOWN_ELEMENTS; i++) {
        double value = cli_element(tensor, i);
        const char *full = cli_element_text(tensor, i);
        if (tensor->dtype == TENON_STRING) {
            cli_json_text(NULL, full);
            full = cli_format("\"%.60s\"", full);
        } else {
            cli_json_word(NULL, isfinite(value) ? full : "null");
        }
        text = cli_format("%s %s", text, cli_is_float(tensor->dtype) ? cli_format("%.6g", value) : full);
    }
    cli_json_close(']');
    if (count)
        cli_say("   %s%s", text, count > SHOWN_ELEMENTS ? " ..." : "");
}

/* `path` is where it was saved, or NULL. */
static void report_output(const tenon_tensor *tensor, const char *path)
{
    int64_t count = cli_element_count(tensor->rank, tensor->shape);
    int64_t numbers = tensor->dtype == TENON_STRING ? 0 : count;
    summary facts = summarise(tensor, numbers);
    cli_say("%s: %s %s%s%s%s", tensor->name, tenon_dtype_name(tensor->dtype),
            cli_shape_text(tensor->rank, tensor->shape),
            numbers > 1 && numbers > facts.not_finite
                ? cli_format(", min %.6g, max %.6g, mean %.6g", facts.least, facts.most, facts.mean)
                : "",
            facts.not_finite ? cli_format(", %" PRId64 " not finite", facts.not_finite) : "",
            path ? cli_format(", saved as %s", path) : "");
    cli_json_open(NULL, '{');
    cli_json_tensor(tensor);
    cli_json_real("min", facts.least);
    cli_json_real("max", facts.most);
    cli_json_real("mean", facts.mean);
    cli_json_integer("not_finite", facts.not_finite);
    report_first_elements(tensor, count);
    if (path)
        cli_json_text("file", path);
    cli_json_close('}');
}

/* A name from a model, made safe as one part of a path: it cannot climb, hide or look like a flag. */
static const char *file_stem(const char *name)
{
    char *stem = cli_format("%.*s", LONGEST_FILE_STEM, *name ? name : "_");
    for (char *c = stem; *c; c++) {
        bool alphanumeric = (*c >= 'a' && *c <= 'z') || (*c >= 'A' && *c <= 'Z') || (*c >= '0' && *c <= '9');
        if (!alphanumeric && (c == stem || (*c != '.' && *c != '-')))
            *c = '_';
    }
    return stem;
}

/* Case is ignored, as some file systems ignore it. */
static bool is_taken(const char *const *paths, size_t count, const char *path)
{
    for (size_t i = 0; i < count; i++) {
        if (strcasecmp(paths[i], path) == 0)
            return true;
    }
    return false;
}

static void make_folder(const char *folder)
{
    char *path = cli_format("%s/", folder);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        if (!cli_is_folder(path) && mkdir(path, 0777) != 0)
            cli_fail(TENON_FILE_ERROR, "cannot make the folder \"%s\": %s", path, strerror(errno));
        *slash = '/';
    }
}

static void save_outputs(cli_tensors outputs, const char *folder, const char **out_paths)
{
    make_folder(folder);
    for (size_t i = 0; i < outputs.count; i++) {
        const tenon_tensor *tensor = &outputs.items[i];
        bool has_npy_type = tensor->dtype < TENON_BFLOAT16 && tensor->dtype != TENON_STRING;
        const char *stem = file_stem(tensor->name), *extension = has_npy_type ? "npy" : "pb";
        out_paths[i] = cli_format("%s/%s.%s", folder, stem, extension);
        for (int copy = 2; is_taken(out_paths, i, out_paths[i]); copy++)
            out_paths[i] = cli_format("%s/%s-%d.%s", folder, stem, copy, extension);
        tenon_error error;
        cli_check(tenon_tensor_save(out_paths[i], tensor, &error), &error);
    }
}

/* Adds the tensors in `value` to the list, or only counts them if that has no items yet. */
static void list_tensors(const tenon_tensor *value, const char *name, cli_tensors *list)
{
    for (int64_t i = 0; cli_is_container(value->dtype) && i < value->shape[0]; i++)
        list_tensors((const tenon_tensor *)value->data + i,
                     value->dtype == TENON_MAP ? cli_format("%s.%s", name, i ? "values" : "keys")
                                               : cli_format("%s.%" PRId64, name, i),
                     list);
    if (list->items &&
        (value->dtype == TENON_UNDEFINED || (cli_is_container(value->dtype) && !value->shape[0])))
        cli_say("%s: %s", name, value->dtype ? "an empty sequence" : "absent");
    if (value->dtype == TENON_UNDEFINED || cli_is_container(value->dtype))
        return;
    if (list->items)
        list->items[list->count] =
            (tenon_tensor){name, value->dtype, value->rank, value->shape, NULL, value->data};
    list->count++;
}

static cli_tensors tensors_among(cli_tensors values)
{
    cli_tensors list = {0};
    for (size_t i = 0; i < values.count; i++)
        list_tensors(&values.items[i], values.items[i].name, &list);
    list = (cli_tensors){CLI_NEW(tenon_tensor, list.count)};
    for (size_t i = 0; i < values.count; i++)
        list_tensors(&values.items[i], values.items[i].name, &list);
    return list;
}

int cli_run(const cli_arguments *arguments)
{
    tenon_model *model = cli_load_model(arguments);
    cli_session session = cli_open_session(model, arguments);
    cli_json_text("device", tenon_device_name(session.device));
    cli_tensors inputs = cli_make_inputs(model, arguments), values = cli_choose_outputs(model, arguments);
    cli_run_session(&session, inputs, values);
    cli_tensors outputs = tensors_among(values);

    const char **paths = CLI_NEW(const char *, outputs.count);
    if (arguments->save)
        save_outputs(outputs, arguments->save, paths);
    cli_json_open("outputs", '[');
    for (size_t i = 0; i < outputs.count; i++)
        report_output(&outputs.items[i], paths[i]);
    cli_json_close(']');

    cli_free_tensors(inputs);
    cli_free_tensors(values);
    cli_close_session(&session);
    tenon_model_free(model);
    return 0;
}
