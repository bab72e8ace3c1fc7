/* What the files of the `tenon` command share. The command uses the library only through its public API.
 *
 * It is a short-lived program, so a failure ends it on the spot, and its own memory lasts until it ends. */
#ifndef TN_CLI_H
#define TN_CLI_H

#include <stdbool.h>

#include "tenon/explain.h"

#define CLI_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define CLI_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Exit statuses beside 0, as with diff and grep. */
enum { CLI_MISMATCH = 1, CLI_FAILURE = 2 };

/* ---- arguments.c ---- */

typedef struct cli_words {
    const char **items;
    size_t count;
} cli_words;

/* What `tenon train` alone takes. A count is 0, and a path NULL, if it is not given. */
typedef struct cli_train_flags {
    tenon_option *options; /* the trainer's own */
    size_t option_count;
    cli_words evaluation_files; /* NAME=FILE */
    const char *checkpoint, *export;
    int64_t batch_size, epochs, steps, evaluate_every, checkpoint_every;
    bool list, no_shuffle, resume, external_data;
} cli_train_flags;

typedef struct cli_arguments {
    int (*command)(const struct cli_arguments *arguments); /* NULL once help or the version is shown */
    const char *model;                                     /* a file, or a folder with model.onnx */
    cli_words input_files;                                 /* NAME=FILE, or FILE */
    cli_words dims;                                        /* NAME=SIZE */
    cli_words outputs;
    const char *device, *threads, *precision, *disable, *save, *stage, *trace, *html; /* NULL if not given */
    const char *memory_limit;
    int64_t seed, runs;
    bool strict, tune, profile, bisect, brief, markdown;
    cli_train_flags train;
} cli_arguments;

cli_arguments cli_parse_arguments(int count, char **words);

/* The whole number that `text` spells. `what` names it in the failure. */
int64_t cli_parse_number(const char *text, int64_t least, const char *what);

/* The NAME and the SIZE of a --dim. */
tenon_option cli_parse_dim(const char *word);

/* ---- The commands, each in its own file. They return the exit status. ---- */

int cli_run(const cli_arguments *arguments);
int cli_verify(const cli_arguments *arguments);
int cli_bench(const cli_arguments *arguments);
int cli_inspect(const cli_arguments *arguments);
int cli_explain(const cli_arguments *arguments);
int cli_ops(const cli_arguments *arguments);
int cli_train(const cli_arguments *arguments);
int cli_devices(const cli_arguments *arguments);

/* ---- clock.c ---- */

double cli_seconds(void);

/* ---- memory.c ---- */

/* Zeroed memory, which cli_free_all() frees. */
void *cli_allocate(size_t count, size_t item_size);
#define CLI_NEW(type, count) ((type *)cli_allocate(count, sizeof(type)))
CLI_PRINTF(1) char *cli_format(const char *format, ...);
void cli_keep(tenon_tensor tensor); /* which that frees too */
void cli_free_all(void);

/* ---- report.c ----
 *
 * A command describes its result twice, with cli_say() and with cli_json_*(), and the form that the user
 * did not ask for is dropped. */

void cli_report_begin(bool json);
void cli_report_end(void);

/* Each prints one line, with control characters and broken UTF-8 escaped: a result, a remark on standard
 * error, or a failure that ends the program. */
CLI_PRINTF(1) void cli_say(const char *format, ...);
CLI_PRINTF(1) void cli_note(const char *format, ...);
CLI_PRINTF(2) _Noreturn void cli_fail(tenon_status status, const char *format, ...);

/* Sends on what has been said, for somebody who follows a long command through a pipe. */
void cli_flush(void);

/* Prints text of many lines, escaped likewise. */
void cli_say_lines(const char *text);

/* Fails unless `status` is TENON_OK. */
void cli_check(tenon_status status, const tenon_error *error);

/* `key` is NULL for an item of an array. The outermost object is already open. */
void cli_json_open(const char *key, char bracket);
void cli_json_close(char bracket);
void cli_json_text(const char *key, const char *text);
void cli_json_integer(const char *key, int64_t value);
void cli_json_real(const char *key, double value);     /* null unless finite */
void cli_json_word(const char *key, const char *word); /* a number, true, false or null, as it stands */
void cli_json_bool(const char *key, bool value);
void cli_json_members(const char *object); /* of one that is JSON already, and not empty */
bool cli_wants_json(void);

/* Sends cli_json_*() to an object in a file instead, until that is closed, with or without --json. */
void cli_json_open_file(const char *path);
void cli_json_close_file(void);

/* Such as "1.5 MiB" and "2.50 ms". */
const char *cli_bytes_text(double bytes);
const char *cli_time_text(double ms);

/* ---- tensors.c: dense tensors on the host ---- */

typedef struct cli_tensors {
    tenon_tensor *items;
    size_t count;
} cli_tensors;

/* Frees those that Tenon allocated. */
void cli_free_tensors(cli_tensors tensors);

/* NULL if none has that name. */
tenon_tensor *cli_find_tensor(cli_tensors tensors, const char *name);

bool cli_is_container(tenon_dtype dtype);
bool cli_is_float(tenon_dtype dtype);
int64_t cli_element_count(int rank, const int64_t *shape);
double cli_element(const tenon_tensor *tensor, int64_t index);

/* An element in full: a 64-bit integer keeps every digit, and a string is as it is. */
const char *cli_element_text(const tenon_tensor *tensor, int64_t index);

/* The type must be able to hold `value`; narrow floats drop the bits that do not fit. */
void cli_set_element(tenon_tensor *tensor, int64_t index, double value);

/* Such as "[2, 3]". */
const char *cli_shape_text(int rank, const int64_t *shape);

/* Writes "name", "dtype" and "shape" into the open JSON object. */
void cli_json_tensor(const tenon_tensor *tensor);

/* ---- session.c: a model, compiled and ready to run ---- */

typedef struct cli_session {
    tenon_device *device;
    tenon_program *program;
    tenon_context *context;
} cli_session;

bool cli_is_folder(const char *path);
tenon_model *cli_load_model(const cli_arguments *arguments);
const char *cli_device_name(const cli_arguments *arguments);
tenon_status cli_open_device(const char *name, const cli_arguments *arguments, tenon_device **out_device,
                             tenon_error *error);

/* The program's options, with room for `spare` more before the end. */
tenon_option *cli_compile_options(const cli_arguments *arguments, size_t spare);
cli_session cli_open_session(tenon_model *model, const cli_arguments *arguments);
void cli_close_session(cli_session *session);

/* Empty tensors that name the outputs given with --output, or else all the model's. */
cli_tensors cli_choose_outputs(const tenon_model *model, const cli_arguments *arguments);

/* Fills in `outputs`, by their names. Free them with cli_free_tensors(). */
void cli_run_session(const cli_session *session, cli_tensors inputs, cli_tensors outputs);

/* ---- files.c ---- */

/* These count the optional inputs too. NULL if there is none of that name. */
size_t cli_input_count(const tenon_model *model);
const tenon_value_info *cli_find_input(const tenon_model *model, const char *name);

/* The input that NAME=FILE names, where either part may itself hold an equals sign; or NULL. */
const char *cli_named_input(const tenon_model *model, const char *word);

/* As tenon_value_load(), but `path` may also be FILE.npz:ARRAY. */
tenon_tensor cli_load_value(const char *path, const tenon_value_info *value);

/* A file's only tensor; or else those of its arrays that are named after inputs, or `target` if not NULL. */
cli_tensors cli_load_unnamed(const tenon_model *model, const char *path, const char *target);

/* `inputs` must have room. Fails if they have one of its name. */
void cli_add_input(cli_tensors *inputs, tenon_tensor tensor);

/* ---- inputs.c, axes.c and generate.c ---- */

/* The inputs that the user gave as files, and generated ones for the rest. Reports what it used. */
cli_tensors cli_make_inputs(const tenon_model *model, const cli_arguments *arguments);

/* Only the former, with room for `spare` more. */
cli_tensors cli_load_inputs(const tenon_model *model, const cli_arguments *arguments, size_t spare);

/* A dynamic axis of the inputs. Axes of one name are one axis. */
typedef struct cli_axis {
    const char *name;              /* the model's, or INPUT:INDEX */
    const tenon_value_info *input; /* the first that has it */
    int index;                     /* in that input */
    int64_t size;
    bool is_default;
} cli_axis;

typedef struct cli_axes {
    cli_axis *items;
    size_t count;
    int64_t past_length; /* the tokens already in a language model's cache */
} cli_axes;

/* Sizes every dynamic axis: from the inputs in `given`, from --dim, or by default. */
cli_axes cli_size_axes(const tenon_model *model, cli_tensors given, cli_words dims);
int64_t cli_axis_size(const cli_axes *axes, const tenon_value_info *input, int index);

/* Whether `name` contains `word`, in either case. */
bool cli_mentions(const char *name, const char *word);

tenon_tensor cli_generate_input(const tenon_value_info *input, const cli_axes *axes, uint64_t seed);

/* ---- profile.c ---- */

typedef struct cli_profile cli_profile;

/* Adds the events of the context's last run. `profile` is NULL for the first. */
cli_profile *cli_add_to_profile(cli_profile *profile, const tenon_context *context);

/* Lists the steps, while the context that ran them last is alive. */
void cli_report_profile(cli_profile *profile);

/* Writes the events of the context's last run in Chrome's trace format. */
void cli_write_trace(const char *path, const cli_session *session);

/* ---- bounds.c ---- */

/* |got - want| may be at most absolute + relative * |want| + peak * max|want|. */
typedef struct cli_bounds {
    double relative, absolute, peak;
} cli_bounds;

cli_bounds cli_default_bounds(tenon_dtype dtype);

/* Reads a case's data.json. Returns false if there is no such file, or it sets no bound. */
bool cli_read_bounds(const char *path, cli_bounds *out_bounds);

/* ---- compare.c and bisect.c. `bounds` may be NULL, for each type's own. ---- */

/* Why `got` is not `want`, or NULL if it is. NaN matches NaN, and only floats may differ at all. */
const char *cli_find_mismatch(const tenon_tensor *got, const tenon_tensor *want, const cli_bounds *bounds,
                              double *out_largest_error);

bool cli_is_finite(const tenon_tensor *tensor);

/* Reports the node that spoils `output`, which is wrong or not finite. */
void cli_bisect(tenon_model *model, const cli_arguments *arguments, cli_tensors inputs, const char *output,
                const cli_bounds *bounds);

#endif
