/* The command line: two tables, which both the parser and the help read. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

enum { RUN = 1, VERIFY = 2, BENCH = 4, INSPECT = 8, TRAIN = 16, DEVICES = 32, EXPLAIN = 64, OPS = 128 };
enum {
    WITH_INPUTS = RUN | VERIFY | BENCH | INSPECT,
    WITH_MODEL = WITH_INPUTS | TRAIN | EXPLAIN,
    WITH_DEVICE = WITH_INPUTS | TRAIN | DEVICES,
    ALL = WITH_MODEL | DEVICES | OPS
};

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
    {"explain", EXPLAIN, cli_explain, "Say what becomes of each node on a device, and list every refusal",
     "MODEL is an ONNX file, or a folder with model.onnx. It needs no GPU and no inputs, though\n"
     "NAME=FILE may give an example of any. A model that cannot run exits with 1.\n\n"},
    {"ops", OPS, cli_ops, "List the operators and their opsets", ""},
    {"train", TRAIN, cli_train, "Train a model on arrays",
     "MODEL is an ONNX file, a folder with model.onnx, or a checkpoint to go on from. A checkpoint's\n"
     "settings hold unless they are given again, and its steps count towards --epochs and --steps.\n"
     "NAME=FILE feeds an input from a .npy, .npz or .pb file with one example in each row. FILE.npz\n"
     "alone feeds each input from the array of its name, and NAME=FILE.npz:ARRAY picks one.\n"
     "A PATTERN has * ? and [...], and its option may repeat. Ctrl-C saves a checkpoint.\n\n"
     "  tenon train model.onnx x=images.npy labels=digits.npy --criterion cross_entropy \\\n"
     "      --epochs 3 --export trained.onnx\n\n"},
    {"devices", DEVICES, cli_devices, "List the devices, and say why a GPU cannot be used",
     "With --device, checks that device alone, and fails if it cannot be used.\n\n"},
};

static const char inputs_help[] =
    "MODEL is an ONNX file, or a folder with model.onnx. NAME=FILE feeds an input from a .npy, .npz\n"
    "or .pb file. FILE.npz alone feeds its arrays by their names; NAME=FILE.npz:ARRAY picks one.\n"
    "The other inputs are generated: floats in [-1, 1), masks of ones, small token ids.\n"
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
    BISECT,
    NAMED_DIM,
    PLANNED_DEVICE,
    BRIEF,
    HTML,
    MARKDOWN,
    LOSS,
    CRITERION,
    TARGET,
    TRAINED,
    FREEZE,
    LIST,
    BATCH_SIZE,
    EPOCHS,
    STEPS,
    NO_SHUFFLE,
    TRAINING_SEED,
    OPTIMIZER,
    LEARNING_RATE,
    WEIGHT_DECAY,
    NO_DECAY,
    BETA1,
    BETA2,
    EPSILON,
    MOMENTUM,
    DAMPENING,
    NESTEROV,
    SCHEDULE,
    WARMUP_STEPS,
    TOTAL_STEPS,
    CLIP_NORM,
    ACCUMULATE,
    LOSS_SCALE,
    LOSS_SCALE_STEPS,
    RECOMPUTE,
    EVALUATE,
    EVALUATE_EVERY,
    CHECKPOINT,
    CHECKPOINT_EVERY,
    RESUME,
    EXPORT,
    EXTERNAL_DATA,
    DEVICE,
    THREADS,
    PRECISION,
    STRICT,
    MEMORY_LIMIT,
    TUNE,
    DISABLE,
    JSON,
    HELP
} flag_id;

static const struct {
    const char *name, *value; /* `value` is NULL for a flag that takes none */
    unsigned commands;
    const char *help;
    const char *option; /* of the trainer, if the flag only sets that */
} flags[] = {
    [DIM] = {"--dim", "NAME=SIZE", WITH_INPUTS, "size a dynamic axis (INPUT:INDEX if unnamed); may repeat"},
    [SEED] = {"--seed", "N", WITH_INPUTS, "seed for generated inputs (default: 0)"},
    [OUTPUT] = {"--output", "NAME", RUN | VERIFY | BENCH, "compute this output only; may repeat"},
    [SAVE] = {"--save", "FOLDER", RUN, "write each output there as NAME.npy, or NAME.pb if it must"},
    [RUNS] = {"--runs", "N", BENCH, "timed runs (default: about two seconds' worth, at least 5)"},
    [PROFILE] = {"--profile", NULL, BENCH, "list each kernel with its ONNX nodes, time and speed"},
    [TRACE] = {"--trace", "FILE", BENCH, "write one run's kernels as a trace that Perfetto opens"},
    [STAGE] = {"--stage", "STAGE", INSPECT,
               "lower, simplify, recognise, arrange, decompose, plan or kernels"},
    [BISECT] = {"--bisect", NULL, VERIFY, "find the first node that is wrong or not finite, and the pass"},
    [NAMED_DIM] = {"--dim", "NAME=SIZE", EXPLAIN, "size a named axis (default: large); may repeat"},
    [PLANNED_DEVICE] = {"--device", "NAME", EXPLAIN, "auto (default), cpu or cuda, which need not be there"},
    [BRIEF] = {"--brief", NULL, EXPLAIN, "leave out the lists of steps and nodes"},
    [HTML] = {"--html", "FILE", EXPLAIN, "write a page that shows the graph, and be brief here"},
    [MARKDOWN] = {"--markdown", NULL, OPS, "print tables by family"},
    [LOSS] = {"--loss", "OUTPUT", TRAIN, "the output to train on (default: loss, or the only one)", "loss"},
    [CRITERION] = {"--criterion", "NAME", TRAIN,
                   "cross_entropy, mse, l1 or bce, if that output is a prediction", "criterion"},
    [TARGET] = {"--target", "INPUT", TRAIN, "what the criterion compares with (default: labels)", "target"},
    [TRAINED] = {"--train", "PATTERN", TRAIN, "train only the weights that match", "train"},
    [FREEZE] = {"--freeze", "PATTERN", TRAIN, "do not train these", "freeze"},
    [LIST] = {"--list", NULL, TRAIN, "only list what is trained, and why the rest is not"},
    [BATCH_SIZE] = {"--batch-size", "N", TRAIN, "rows in a batch (default: what the model fixes, or 32)"},
    [EPOCHS] = {"--epochs", "N", TRAIN, "stop after this many passes over the data (default: 1)"},
    [STEPS] = {"--steps", "N", TRAIN, "stop after this many updates"},
    [NO_SHUFFLE] = {"--no-shuffle", NULL, TRAIN, "take the rows in order"},
    [TRAINING_SEED] = {"--seed", "N", TRAIN, "seed for shuffling and dropout (default: 0)", "seed"},
    [OPTIMIZER] = {"--optimizer", "NAME", TRAIN, "adamw (default) or sgd", "optimizer"},
    [LEARNING_RATE] = {"--lr", "X", TRAIN, "learning rate (default: 0.001)", "learning_rate"},
    [WEIGHT_DECAY] = {"--weight-decay", "X", TRAIN, "weight decay (default: adamw 0.01, sgd 0)",
                      "weight_decay"},
    [NO_DECAY] = {"--no-decay", "PATTERN", TRAIN, "spare these weights the decay", "no_decay"},
    [BETA1] = {"--beta1", "X", TRAIN, "for adamw (default: 0.9)", "beta1"},
    [BETA2] = {"--beta2", "X", TRAIN, "for adamw (default: 0.999)", "beta2"},
    [EPSILON] = {"--epsilon", "X", TRAIN, "for adamw (default: 1e-8)", "epsilon"},
    [MOMENTUM] = {"--momentum", "X", TRAIN, "for sgd (default: 0)", "momentum"},
    [DAMPENING] = {"--dampening", "X", TRAIN, "for sgd (default: 0)", "dampening"},
    [NESTEROV] = {"--nesterov", NULL, TRAIN, "for sgd: Nesterov's momentum", "nesterov"},
    [SCHEDULE] = {"--schedule", "NAME", TRAIN, "constant (default), linear or cosine", "schedule"},
    [WARMUP_STEPS] = {"--warmup-steps", "N", TRAIN, "first raise the rate from 0", "warmup_steps"},
    [TOTAL_STEPS] = {"--total-steps", "N", TRAIN, "where the schedule reaches 0 (default: the last step)",
                     "total_steps"},
    [CLIP_NORM] = {"--clip-norm", "X", TRAIN, "scale the gradient down to this norm", "clip_norm"},
    [ACCUMULATE] = {"--accumulate", "N", TRAIN, "batches in a step (default: 1)", "accumulate"},
    [LOSS_SCALE] = {"--loss-scale", "X", TRAIN, "the first loss scale with fp16 (default: 65536)",
                    "loss_scale"},
    [LOSS_SCALE_STEPS] = {"--loss-scale-steps", "N", TRAIN,
                          "double it after this many good steps (default: 2000)", "loss_scale_steps"},
    [RECOMPUTE] = {"--recompute", "WHAT", TRAIN, "cheap (default), or blocks to save memory", "recompute"},
    [EVALUATE] = {"--evaluate", "NAME=FILE", TRAIN, "data to measure the loss on; repeat for each input"},
    [EVALUATE_EVERY] = {"--evaluate-every", "N", TRAIN, "in steps (default: after each epoch)"},
    [CHECKPOINT] = {"--checkpoint", "FILE", TRAIN, "save the model and the optimizer's state at the end"},
    [CHECKPOINT_EVERY] = {"--checkpoint-every", "N", TRAIN, "and every this many steps"},
    [RESUME] = {"--resume", NULL, TRAIN, "if that checkpoint exists, take it in place of MODEL"},
    [EXPORT] = {"--export", "FILE", TRAIN, "write the trained model, for any runtime"},
    [EXTERNAL_DATA] = {"--external-data", NULL, TRAIN, "put tensors in a second file (default: past 2 GB)"},
    [DEVICE] = {"--device", "NAME", WITH_DEVICE, "auto (default), cpu, cuda, cuda:N or reference"},
    [THREADS] = {"--threads", "N", WITH_DEVICE, "CPU threads (default: the cores available)"},
    [PRECISION] = {"--precision", "NAME", WITH_MODEL,
                   "fp32 (default), tf32, bf16 or fp16, for float32 products"},
    [STRICT] = {"--strict", NULL, WITH_MODEL, "refuse tensor work on the host when the device is a GPU"},
    [MEMORY_LIMIT] = {"--memory-limit", "SIZE", WITH_MODEL,
                      "the most for a run's tensors, as in 512MB or 2GB"},
    [TUNE] = {"--tune", NULL, WITH_MODEL,
              "on a GPU, time the methods for each product once, and keep the best"},
    [DISABLE] = {"--disable", "PASSES", WITH_MODEL,
                 "turn off any of simplify,recognise,fuse,graphs,cudnn,winograd"},
    [JSON] = {"--json", NULL, ALL, "print one JSON object"},
    [HELP] = {"--help", NULL, ALL, "show this help"},
};

static void show_overview(void)
{
    puts("Tenon compiles, runs and trains ONNX models.\n\nUsage: tenon COMMAND [ARGUMENTS]\n\nCommands:");
    for (size_t i = 0; i < CLI_COUNT_OF(commands); i++)
        printf("  %-9s %s\n", commands[i].name, commands[i].summary);
    puts("\nExamples:\n"
         "  tenon run model.onnx --dim seq=128\n"
         "  tenon run model.onnx pixel_values=cat.npy --save results\n"
         "  tenon verify model.onnx --device cuda --json\n"
         "  tenon explain model.onnx --device cuda --html report.html\n"
         "  tenon train model.onnx x=x.npy labels=y.npy --criterion mse --export trained.onnx\n\n"
         "`tenon COMMAND --help` lists a command's options, and `tenon --version` prints the version.");
}

static void show_help(const command *chosen)
{
    bool with_model = chosen->bit & WITH_MODEL;
    printf("%s.\n\nUsage: tenon %s%s [OPTIONS]\n\n%s%sOptions:\n", chosen->summary, chosen->name,
           with_model ? " MODEL [NAME=FILE...]" : "", chosen->bit & WITH_INPUTS ? inputs_help : "",
           chosen->details);
    for (size_t i = 0; i < CLI_COUNT_OF(flags); i++) {
        if (flags[i].commands & chosen->bit)
            printf("  %-20s %s\n", cli_format("%s %s", flags[i].name, flags[i].value ? flags[i].value : ""),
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

tenon_option cli_parse_dim(const char *word)
{
    const char *equals = strrchr(word, '=');
    if (!equals)
        cli_fail(TENON_INVALID_ARGUMENT, "--dim takes NAME=SIZE, such as seq=128, not \"%s\"", word);
    return (tenon_option){cli_format("%.*s", (int)(equals - word), word), equals + 1};
}

static const command *find_command(const char *name)
{
    for (size_t i = 0; i < CLI_COUNT_OF(commands); i++) {
        if (strcmp(commands[i].name, name) == 0)
            return &commands[i];
    }
    cli_fail(TENON_INVALID_ARGUMENT,
             "\"%s\" is not a command; start with run, verify, bench, inspect, explain, ops, train or "
             "devices, or see `tenon --help`",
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

static void set_train_flag(cli_train_flags *train, flag_id flag, const char *value)
{
    const char *name = flags[flag].name;
    switch (flag) {
    case LIST: train->list = true; break;
    case BATCH_SIZE: train->batch_size = cli_parse_number(value, 1, name); break;
    case EPOCHS: train->epochs = cli_parse_number(value, 1, name); break;
    case STEPS: train->steps = cli_parse_number(value, 1, name); break;
    case NO_SHUFFLE: train->no_shuffle = true; break;
    case EVALUATE: train->evaluation_files.items[train->evaluation_files.count++] = value; break;
    case EVALUATE_EVERY: train->evaluate_every = cli_parse_number(value, 1, name); break;
    case CHECKPOINT: train->checkpoint = value; break;
    case CHECKPOINT_EVERY: train->checkpoint_every = cli_parse_number(value, 1, name); break;
    case RESUME: train->resume = true; break;
    case EXPORT: train->export = value; break;
    case EXTERNAL_DATA: train->external_data = true; break;
    default:
        train->options[train->option_count++] = (tenon_option){flags[flag].option, value ? value : "true"};
    }
}

static void set_flag(cli_arguments *arguments, flag_id flag, const char *value)
{
    switch (flag) {
    case NAMED_DIM:
    case DIM: arguments->dims.items[arguments->dims.count++] = value; break;
    case SEED: arguments->seed = cli_parse_number(value, 0, "--seed"); break;
    case OUTPUT: arguments->outputs.items[arguments->outputs.count++] = value; break;
    case SAVE: arguments->save = value; break;
    case RUNS: arguments->runs = cli_parse_number(value, 1, "--runs"); break;
    case PROFILE: arguments->profile = true; break;
    case TRACE: arguments->trace = value; break;
    case STAGE: arguments->stage = value; break;
    case BISECT: arguments->bisect = true; break;
    case BRIEF: arguments->brief = true; break;
    case HTML: arguments->html = value; break;
    case MARKDOWN: arguments->markdown = true; break;
    case PLANNED_DEVICE:
    case DEVICE: arguments->device = value; break;
    case THREADS: arguments->threads = value; break;
    case PRECISION: arguments->precision = value; break;
    case MEMORY_LIMIT: arguments->memory_limit = value; break;
    case STRICT: arguments->strict = true; break;
    case TUNE: arguments->tune = true; break;
    case DISABLE: arguments->disable = value; break;
    case JSON:
    case HELP: break; /* seen before anything else, so that they also apply to a faulty command line */
    default: set_train_flag(&arguments->train, flag, value);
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
    arguments.train.options = CLI_NEW(tenon_option, (size_t)count);
    arguments.train.evaluation_files.items = CLI_NEW(const char *, (size_t)count);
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
