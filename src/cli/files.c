/* Reads the files that a user names as inputs. */
#include <string.h>
#include <unistd.h>

#include "cli.h"

/* A message lists no more names once it has this many bytes of them. */
#define LONGEST_LIST 200

const tenon_value_info *cli_find_input(const tenon_model *model, const char *name)
{
    for (tenon_role role = TENON_INPUT; role <= TENON_OPTIONAL_INPUT; role++) {
        const tenon_value_info *input;
        for (size_t i = 0; (input = tenon_model_value(model, role, i)); i++) {
            if (strcmp(input->name, name) == 0)
                return input;
        }
    }
    return NULL;
}

const char *cli_named_input(const tenon_model *model, const char *word)
{
    for (const char *equals = word; (equals = strchr(equals, '=')); equals++) {
        const char *name = cli_format("%.*s", (int)(equals - word), word);
        if (cli_find_input(model, name))
            return name;
    }
    return NULL;
}

tenon_tensor cli_load_value(const char *path, const tenon_value_info *value)
{
    const char *end = access(path, F_OK) == 0 ? NULL : strstr(path, ".npz:");
    const char *array = end ? end + strlen(".npz:") : NULL;
    tenon_value_info wanted = array ? (tenon_value_info){array} : *value;
    path = array ? cli_format("%.*s", (int)(array - 1 - path), path) : path;
    tenon_tensor tensor;
    tenon_error error;
    cli_check(tenon_value_load(path, &wanted, &tensor, &error), &error);
    if (array && strcmp(tensor.name, array) != 0)
        cli_fail(TENON_INVALID_ARGUMENT, "%s: the .npz file has no array \"%s\"; it holds \"%s\"", path,
                 array, tensor.name);
    return tensor;
}

cli_tensors cli_load_unnamed(const tenon_model *model, const char *path, const char *target)
{
    tenon_tensor *loaded = CLI_NEW(tenon_tensor, 1);
    *loaded = cli_load_value(path, &(tenon_value_info){""});
    if (loaded->dtype != TENON_SEQUENCE)
        return (cli_tensors){loaded, 1};
    cli_keep(*loaded);
    size_t count = (size_t)loaded->shape[0];
    cli_tensors taken = {CLI_NEW(tenon_tensor, count), 0};
    const char *unused = "";
    for (size_t i = 0; i < count; i++) {
        tenon_tensor array = ((const tenon_tensor *)loaded->data)[i];
        array.owner = NULL;
        if (count == 1 || cli_find_input(model, array.name) || (target && strcmp(array.name, target) == 0))
            taken.items[taken.count++] = array;
        else if (strlen(unused) < LONGEST_LIST)
            unused = cli_format("%s%s\"%s\"", unused, *unused ? ", " : "", array.name);
    }
    if (taken.count == 0)
        cli_fail(TENON_INVALID_ARGUMENT,
                 "\"%s\" holds %s, and the model has no input of such a name; write NAME=FILE:ARRAY", path,
                 unused);
    if (*unused)
        cli_note("not using %s of \"%s\", since the model has no input of such a name", unused, path);
    return taken;
}

size_t cli_input_count(const tenon_model *model)
{
    return tenon_model_value_count(model, TENON_INPUT) + tenon_model_value_count(model, TENON_OPTIONAL_INPUT);
}

void cli_add_input(cli_tensors *inputs, tenon_tensor tensor)
{
    if (cli_find_tensor(*inputs, tensor.name))
        cli_fail(TENON_INVALID_ARGUMENT, "input \"%s\" is given twice; keep one file for it", tensor.name);
    inputs->items[inputs->count++] = tensor;
}
