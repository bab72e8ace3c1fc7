/* The command line: two tables, which both the parser and the help read. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

enum { RUN = 1, VERIFY = 2, BENCH = 4, INSPECT = 8, DEVICES = 16 };
enum { WITH_MODEL = RUN | VERIFY | BENCH | INSPECT, ALL = WITH_MODEL | DEVICES };

typedef struct command {
    const char *name;
    unsigned bit;
    int (*function)(const cli_arguments *arguments);
    const char *summary, *details;
} command;

static const command commands[] = {
    {"run", RUN, cli_run, "Run a model, and summarise or save its outputs", ""},
    {"verify", VERIFY, cli_verify, "Check a model's outputs on a device",
     "If MODEL is a folder with test_data_set_K/{input,output}_N.pb, those are the inputs and the\n"
     "right answers. Otherwise the slow reference evaluator gives the answers. A mismatch exits\n"
     "with 1.\n\n"},
    {"bench", BENCH, cli_bench, "Time a model, and measure its memory", ""},
    {"inspect", INSPECT, cli_inspect, "Show a model's inputs, outputs and weights, or how it compiles", ""},
    {"devices", DEVICES, cli_devices, "List the devices, and say why a GPU cannot be used",
     "With --device, checks that device alone, and fails if it cannot be used.\n\n"},
};

static const char inputs_help[] =
    "MODEL is an ONNX file, or a folder with model.onnx. NAME=FILE feeds an input from a .npy or\n"
    ".pb file. The other inputs are generated: floats in [-1, 1), masks of ones, small token ids.\n"
    "A dynamic axis that nothing sizes is 1 for a batch, 0 for a cache's past, 224 for a side of\n"
    "an image, and otherwise 16.\n\n";

typedef enum flag_id {
    DIM,
    SEED,
    OUTPUT,
    SAVE,
    RUNS,
    PROFILE,
    TRACE,
    STAGE,
    DEVICE,
    THREADS,
    PRECISION,
    STRICT,
    DISABLE,
    JSON,
    HELP
} flag_id;

static const struct {
    const char *name, *value; /* `value` is NULL for a flag that takes none */
    unsigned commands;
    const char *help;
} flags[] = {
    [DIM] = {"--dim", "NAME=SIZE", WITH_MODEL, "size a dynamic axis (INPUT:INDEX if unnamed); may repeat"},
    [SEED] = {"--seed", "N", WITH_MODEL, "seed for generated inputs (default: 0)"},
    [OUTPUT] = {"--output", "NAME", RUN | VERIFY | BENCH, "compute this output only; may repeat"},
    [SAVE] = {"--save", "FOLDER", RUN, "write each output there as NAME.npy (bfloat16: NAME.pb)"},
    [RUNS] = {"--runs", "N", BENCH, "timed runs (default: about two seconds' worth, at least 5)"},
    [PROFILE] = {"--profile", NULL, BENCH, "list each kernel with its ONNX nodes, time and speed"},
    [TRACE] = {"--trace", "FILE", BENCH, "write one run's kernels as a trace that Perfetto opens"},
    [STAGE] = {"--stage", "STAGE", INSPECT,
               "lower, simplify, recognise, arrange, decompose, plan or kernels"},
    [DEVICE] = {"--device", "NAME", ALL, "auto (default), cpu, cuda, cuda:N or reference"},
    [THREADS] = {"--threads", "N", ALL, "CPU threads (default: the cores available)"},
    [PRECISION] = {"--precision", "NAME", WITH_MODEL,
                   "fp32 (default), tf32, bf16 or fp16, for float32 products"},
    [STRICT] = {"--strict", NULL, WITH_MODEL, "refuse tensor work on the host when the device is a GPU"},
    [DISABLE] = {"--disable", "PASSES", WITH_MODEL,
                 "turn off any of simplify,recognise,fuse,graphs to find a fault"},
    [JSON] = {"--json", NULL, ALL, "print one JSON object"},
    [HELP] = {"--help", NULL, ALL, "show this help"},
};

static void show_overview(void)
{
    puts("Tenon compiles and runs ONNX models.\n\nUsage: tenon COMMAND [ARGUMENTS]\n\nCommands:");
    for (size_t i = 0; i < CLI_COUNT_OF(commands); i++)
        printf("  %-9s %s\n", commands[i].name, commands[i].summary);
    puts("\nExamples:\n"
         "  tenon run model.onnx --dim seq=128\n"
         "  tenon run model.onnx pixel_values=cat.npy --save results\n"
         "  tenon verify model.onnx --device cuda --json\n\n"
         "`tenon COMMAND --help` lists a command's options, and `tenon --version` prints the version.");
}

static void show_help(const command *chosen)
{
    bool with_model = chosen->bit & WITH_MODEL;
    printf("%s.\n\nUsage: tenon %s%s [OPTIONS]\n\n%s%sOptions:\n", chosen->summary, chosen->name,
           with_model ? " MODEL [NAME=FILE...]" : "", with_model ? inputs_help : "", chosen->details);
    for (size_t i = 0; i < CLI_COUNT_OF(flags); i++) {
        if (flags[i].commands & chosen->bit)
            printf("  %-18s %s\n", cli_format("%s %s", flags[i].name, flags[i].value ? flags[i].value : ""),
                   flags[i].help);
    }
}

int64_t cli_parse_number(const char *text, int64_t least, const char *what)
{
    char *end;
    errno = 0;
    long long number = strtoll(text, &end, 10);
    if (end == text || *end || errno || number < least)
        cli_fail(TENON_INVALID_ARGUMENT, "%s takes a whole number from %" PRId64 " up, not \"%s\"", what,
                 least, text);
    return number;
}

static const command *find_command(const char *name)
{
    for (size_t i = 0; i < CLI_COUNT_OF(commands); i++) {
        if (strcmp(commands[i].name, name) == 0)
            return &commands[i];
    }
    cli_fail(
        TENON_INVALID_ARGUMENT,
        "\"%s\" is not a command; start with run, verify, bench, inspect or devices, or see `tenon --help`",
        name);
}

/* `word` is --name or --name=value. */
static flag_id find_flag(const command *chosen, const char *word)
{
    size_t length = strcspn(word, "=");
    for (size_t i = 0; i < CLI_COUNT_OF(flags); i++) {
        if ((flags[i].commands & chosen->bit) && strlen(flags[i].name) == length &&
            strncmp(flags[i].name, word, length) == 0)
            return (flag_id)i;
    }
    cli_fail(TENON_INVALID_ARGUMENT, "%s has no option %.*s; see `tenon %s --help`", chosen->name,
             (int)length, word, chosen->name);
}

static void set_flag(cli_arguments *arguments, flag_id flag, const char *value)
{
    switch (flag) {
    case DIM: arguments->dims.items[arguments->dims.count++] = value; break;
    case SEED: arguments->seed = cli_parse_number(value, 0, "--seed"); break;
    case OUTPUT: arguments->outputs.items[arguments->outputs.count++] = value; break;
    case SAVE: arguments->save = value; break;
    case RUNS: arguments->runs = cli_parse_number(value, 1, "--runs"); break;
    case PROFILE: arguments->profile = true; break;
    case TRACE: arguments->trace = value; break;
    case STAGE: arguments->stage = value; break;
    case DEVICE: arguments->device = value; break;
    case THREADS: arguments->threads = value; break;
    case PRECISION: arguments->precision = value; break;
    case STRICT: arguments->strict = true; break;
    case DISABLE: arguments->disable = value; break;
    case JSON:
    case HELP: break; /* seen before anything else, so that they also apply to a faulty command line */
    }
}

/* Takes the flag at `word`, and returns the last word that belongs to it. */
static char **take_flag(cli_arguments *arguments, const command *chosen, char **word)
{
    flag_id flag = find_flag(chosen, *word);
    const char *equals = strchr(*word, '='), *value = NULL;
    if (!flags[flag].value && equals)
        cli_fail(TENON_INVALID_ARGUMENT, "%s takes no value", flags[flag].name);
    if (flags[flag].value) {
        value = equals ? equals + 1 : *++word;
        if (!value || !*value || (!equals && strncmp(value, "--", 2) == 0))
            cli_fail(TENON_INVALID_ARGUMENT, "%s needs a value: %s %s", flags[flag].name, flags[flag].name,
                     flags[flag].value);
    }
    set_flag(arguments, flag, value);
    return word;
}

static void take_operand(cli_arguments *arguments, const command *chosen, const char *word)
{
    if (!(chosen->bit & WITH_MODEL))
        cli_fail(TENON_INVALID_ARGUMENT, "%s takes only options, not \"%s\"", chosen->name, word);
    if (arguments->model)
        arguments->input_files.items[arguments->input_files.count++] = word;
    else
        arguments->model = word;
}

static bool has_flag(char **words, const char *flag)
{
    for (; *words && strcmp(*words, "--") != 0; words++) {
        if (strcmp(*words, flag) == 0)
            return true;
    }
    return false;
}

cli_arguments cli_parse_arguments(int count, char **words)
{
    cli_arguments arguments = {0};
    if (count < 2) {
        show_overview();
        return arguments;
    }
    cli_report_begin(has_flag(words + 1, "--json"));
    if (has_flag(words + 1, "--version")) {
        cli_say("tenon %s", tenon_version());
        cli_json_text("version", tenon_version());
        return arguments;
    }
    bool wants_help = has_flag(words + 1, "--help") || has_flag(words + 1, "-h");
    if (wants_help && words[1][0] == '-') {
        show_overview();
        return arguments;
    }
    const command *chosen = find_command(words[1]);
    if (wants_help) {
        show_help(chosen);
        return arguments;
    }

    arguments.input_files.items = CLI_NEW(const char *, (size_t)count);
    arguments.dims.items = CLI_NEW(const char *, (size_t)count);
    arguments.outputs.items = CLI_NEW(const char *, (size_t)count);
    bool flags_ended = false;
    for (char **word = words + 2; *word; word++) {
        if (flags_ended || **word != '-')
            take_operand(&arguments, chosen, *word);
        else if (strcmp(*word, "--") == 0)
            flags_ended = true;
        else
            word = take_flag(&arguments, chosen, word);
    }
    if ((chosen->bit & WITH_MODEL) && !arguments.model)
        cli_fail(TENON_INVALID_ARGUMENT, "%s needs a model: tenon %s model.onnx", chosen->name, chosen->name);
    arguments.command = chosen->function;
    return arguments;
}
