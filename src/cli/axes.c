/* Gives a size to each dynamic axis of a model's inputs.
 *
 * A file does not say how its axes relate, so the defaults go by the names that exporters use. They aim
 * only to let a model run with no flags; the command says which ones it chose. */
#include <inttypes.h>
#include <string.h>

#include "cli.h"

#define UNSIZED (-1)
#define DEFAULT_LENGTH 16
#define DEFAULT_IMAGE_SIDE 224
#define DEFAULT_CHANNELS 3

bool cli_mentions(const char *name, const char *word)
{
    return strcasestr(name, word) != NULL;
}

static const char *axis_name(const tenon_value_info *input, int index)
{
    return *input->dim_names[index] ? input->dim_names[index] : cli_format("%s:%d", input->name, index);
}

static cli_axis *find_axis(const cli_axes *axes, const char *name)
{
    for (size_t i = 0; i < axes->count; i++) {
        if (strcmp(axes->items[i].name, name) == 0)
            return &axes->items[i];
    }
    return NULL;
}

int64_t cli_axis_size(const cli_axes *axes, const tenon_value_info *input, int index)
{
    return input->shape[index] >= 0 ? input->shape[index] : find_axis(axes, axis_name(input, index))->size;
}

/* Lists the axes, with the sizes that the given inputs have. */
static cli_axes list_axes(const tenon_model *model, cli_tensors given)
{
    size_t input_count = tenon_model_value_count(model, TENON_INPUT), most = 0;
    for (size_t i = 0; i < input_count; i++)
        most += (size_t)(tenon_model_value(model, TENON_INPUT, i)->rank + 1);
    cli_axes axes = {.items = CLI_NEW(cli_axis, most)};
    for (size_t i = 0; i < input_count; i++) {
        const tenon_value_info *input = tenon_model_value(model, TENON_INPUT, i);
        const tenon_tensor *tensor = cli_find_tensor(given, input->name);
        for (int index = 0; index < input->rank; index++) {
            if (input->shape[index] >= 0)
                continue;
            const char *name = axis_name(input, index);
            if (!find_axis(&axes, name))
                axes.items[axes.count++] = (cli_axis){name, input, index, UNSIZED};
            if (tensor && tensor->rank == input->rank)
                find_axis(&axes, name)->size = tensor->shape[index];
        }
    }
    return axes;
}

static void apply_dim(cli_axes *axes, const char *word)
{
    tenon_option dim = cli_parse_dim(word);
    const char *name = dim.key, *known = "";
    cli_axis *axis = find_axis(axes, name);
    if (!axis) {
        for (size_t i = 0; i < axes->count; i++)
            known = cli_format("%s%s\"%s\"", known, i ? ", " : "", axes->items[i].name);
        cli_fail(TENON_INVALID_ARGUMENT, "no input has a dynamic axis \"%s\"; %s%s", name,
                 axes->count ? "give one --dim for any of " : "the model has none, so leave --dim out",
                 known);
    }
    int64_t size = cli_parse_number(dim.value, 0, cli_format("--dim %s", name));
    if (axis->size != UNSIZED && axis->size != size)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "--dim %s contradicts the size %" PRId64 " from an input file or another --dim; drop one",
                 word, axis->size);
    axis->size = size;
}

/* The length of a language model's mask, which covers the cached tokens and the new ones. */
static bool is_total_length(const cli_axis *axis)
{
    return cli_mentions(axis->name, "total") || (cli_mentions(axis->name, "past") && strchr(axis->name, '+'));
}

static bool is_batch(const cli_axis *axis)
{
    const char *declared = axis->input->dim_names[axis->index];
    return cli_mentions(declared, "batch") ||
           (axis->index == 0 && axis->input->rank > 1 && !cli_mentions(declared, "seq"));
}

static bool is_past_length(const cli_axis *axis)
{
    return cli_mentions(axis->name, "past") && !is_total_length(axis) && !is_batch(axis);
}

static int64_t default_size(const cli_axis *axis)
{
    if (is_batch(axis))
        return 1;
    if (is_past_length(axis))
        return 0;
    if (cli_mentions(axis->name, "channel"))
        return DEFAULT_CHANNELS;
    const char *input = axis->input->name;
    bool in_image = axis->input->rank == 4 && (cli_mentions(input, "pixel") || cli_mentions(input, "image"));
    if (in_image || cli_mentions(axis->name, "height") || cli_mentions(axis->name, "width"))
        return DEFAULT_IMAGE_SIDE;
    return DEFAULT_LENGTH;
}

/* How many tokens a run adds to the cache: the length of the first input of ids or embeddings. */
static int64_t new_token_count(const tenon_model *model, const cli_axes *axes)
{
    for (size_t i = 0; i < tenon_model_value_count(model, TENON_INPUT); i++) {
        const tenon_value_info *input = tenon_model_value(model, TENON_INPUT, i);
        bool holds_tokens = cli_mentions(input->name, "ids") || cli_mentions(input->name, "embed");
        if (holds_tokens && input->rank >= 2 && cli_axis_size(axes, input, 1) != UNSIZED)
            return cli_axis_size(axes, input, 1);
    }
    return DEFAULT_LENGTH;
}

cli_axes cli_size_axes(const tenon_model *model, cli_tensors given, cli_words dims)
{
    cli_axes axes = list_axes(model, given);
    for (size_t i = 0; i < dims.count; i++)
        apply_dim(&axes, dims.items[i]);
    for (cli_axis *axis = axes.items; axis < axes.items + axes.count; axis++) {
        axis->is_default = axis->size == UNSIZED;
        if (axis->is_default && !is_total_length(axis))
            axis->size = default_size(axis);
        if (is_past_length(axis))
            axes.past_length = axis->size;
    }
    for (cli_axis *axis = axes.items; axis < axes.items + axes.count; axis++) {
        if (axis->size == UNSIZED &&
            __builtin_add_overflow(axes.past_length, new_token_count(model, &axes), &axis->size))
            axis->size = INT64_MAX;
    }
    return axes;
}
