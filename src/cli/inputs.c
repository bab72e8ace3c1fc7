/* Gathers a run's inputs: from the files that the user named, and generated for the rest. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"

_Noreturn static void refuse(const tenon_model *model, const char *cause)
{
    enum { MOST_LISTED = 8 };
    size_t count = tenon_model_value_count(model, TENON_INPUT);
    const char *names = count ? "" : "none";
    for (size_t i = 0; i < count && i < MOST_LISTED; i++)
        names =
            cli_format("%s%s\"%s\"", names, i ? ", " : "", tenon_model_value(model, TENON_INPUT, i)->name);
    cli_fail(TENON_INVALID_ARGUMENT, "%s; write NAME=FILE, where the model's inputs are %s%s", cause, names,
             count > MOST_LISTED ? " and more" : "");
}

/* `word` is NAME=FILE; or just FILE, if the file holds the names or the model has only one input. */
static void load_word(const tenon_model *model, const char *word, cli_tensors *inputs)
{
    const char *name = cli_named_input(model, word);
    if (name) {
        tenon_tensor tensor = cli_load_value(word + strlen(name) + 1, cli_find_input(model, name));
        tensor.name = name;
        cli_add_input(inputs, tensor);
        return;
    }
    if (strchr(word, '=') && access(word, F_OK) != 0)
        refuse(model, cli_format("the model has no input \"%.*s\"", (int)strcspn(word, "="), word));
    cli_tensors loaded = cli_load_unnamed(model, word, NULL);
    for (tenon_tensor *tensor = loaded.items; tensor < loaded.items + loaded.count; tensor++) {
        if (!cli_find_input(model, tensor->name) && tenon_model_value_count(model, TENON_INPUT) == 1)
            tensor->name = tenon_model_value(model, TENON_INPUT, 0)->name;
        else if (!cli_find_input(model, tensor->name))
            refuse(model, cli_format("\"%s\" does not say which input it is for", word));
        cli_add_input(inputs, *tensor);
    }
}

static void report_axes(const cli_axes *axes)
{
    const char *defaults = "";
    cli_json_open("dims", '{');
    for (size_t i = 0; i < axes->count; i++) {
        const cli_axis *axis = &axes->items[i];
        cli_json_integer(axis->name, axis->size);
        if (axis->is_default)
            defaults = cli_format("%s%s%s=%" PRId64, defaults, *defaults ? ", " : "", axis->name, axis->size);
    }
    cli_json_close('}');
    if (*defaults)
        cli_note("assuming %s; set sizes with --dim NAME=SIZE", defaults);
}

/* The first `given_count` came from files. */
static void report_inputs(cli_tensors inputs, size_t given_count)
{
    cli_json_open("inputs", '[');
    for (size_t i = 0; i < inputs.count; i++) {
        cli_json_open(NULL, '{');
        cli_json_tensor(&inputs.items[i]);
        cli_json_bool("generated", i >= given_count);
        cli_json_close('}');
    }
    cli_json_close(']');
    /* Somebody who brings real data would not expect the rest to be made up in silence. */
    if (given_count && inputs.count > given_count)
        cli_note("generated %zu of the inputs, since no file was given for them; the first is \"%s\"",
                 inputs.count - given_count, inputs.items[given_count].name);
}

cli_tensors cli_load_inputs(const tenon_model *model, const cli_arguments *arguments, size_t spare)
{
    cli_tensors inputs = {CLI_NEW(tenon_tensor, cli_input_count(model) + spare), 0};
    for (size_t i = 0; i < arguments->input_files.count; i++)
        load_word(model, arguments->input_files.items[i], &inputs);
    return inputs;
}

cli_tensors cli_make_inputs(const tenon_model *model, const cli_arguments *arguments)
{
    size_t required = tenon_model_value_count(model, TENON_INPUT);
    cli_tensors inputs = cli_load_inputs(model, arguments, required), given = inputs;
    cli_axes axes = cli_size_axes(model, given, arguments->dims);
    report_axes(&axes);
    for (size_t i = 0; i < required; i++) {
        const tenon_value_info *input = tenon_model_value(model, TENON_INPUT, i);
        /* Each has its own stream of numbers, whichever others are generated. */
        uint64_t seed = (uint64_t)arguments->seed * required + i;
        if (!cli_find_tensor(given, input->name) && !input->may_be_absent)
            inputs.items[inputs.count++] = cli_generate_input(input, &axes, seed);
    }
    report_inputs(inputs, given.count);
    return inputs;
}
