/* Takes a model from its file to a run, as the command line asks. */
#include <sys/stat.h>

#include "cli.h"

bool cli_is_folder(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

tenon_model *cli_load_model(const cli_arguments *arguments)
{
    const char *path = arguments->model;
    tenon_model *model;
    tenon_error error;
    path = cli_is_folder(path) ? cli_format("%s/model.onnx", path) : path;
    bool only_looks =
        arguments->command == cli_explain || (arguments->command == cli_inspect && !arguments->stage);
    cli_check((only_looks ? tenon_model_load_graph : tenon_model_load)(path, &model, &error), &error);
    return model;
}

const char *cli_device_name(const cli_arguments *arguments)
{
    return arguments->device ? arguments->device : "auto";
}

tenon_status cli_open_device(const char *name, const cli_arguments *arguments, tenon_device **out_device,
                             tenon_error *error)
{
    const tenon_option options[] = {{"threads", arguments->threads}, {NULL, NULL}};
    return tenon_device_open(name, arguments->threads ? options : NULL, out_device, error);
}

tenon_option *cli_compile_options(const cli_arguments *arguments, size_t spare)
{
    tenon_option *options = CLI_NEW(tenon_option, 6 + spare), *option = options;
    if (arguments->precision)
        *option++ = (tenon_option){"precision", arguments->precision};
    if (arguments->strict)
        *option++ = (tenon_option){"strict", "true"};
    if (arguments->memory_limit)
        *option++ = (tenon_option){"memory_limit", arguments->memory_limit};
    if (arguments->tune)
        *option++ = (tenon_option){"tune", "true"};
    if (arguments->disable)
        *option++ = (tenon_option){"disable", arguments->disable};
    return options;
}

cli_session cli_open_session(tenon_model *model, const cli_arguments *arguments)
{
    const tenon_option *options = cli_compile_options(arguments, 0);
    cli_session session = {0};
    tenon_error error;
    cli_check(cli_open_device(cli_device_name(arguments), arguments, &session.device, &error), &error);
    cli_check(tenon_compile(model, session.device, options, &session.program, &error), &error);
    cli_check(tenon_context_create(session.program, &session.context, &error), &error);
    return session;
}

void cli_close_session(cli_session *session)
{
    tenon_context_free(session->context);
    tenon_program_free(session->program);
    tenon_device_free(session->device);
}

cli_tensors cli_choose_outputs(const tenon_model *model, const cli_arguments *arguments)
{
    cli_words names = arguments->outputs;
    size_t count = names.count ? names.count : tenon_model_value_count(model, TENON_OUTPUT);
    cli_tensors outputs = {CLI_NEW(tenon_tensor, count), count};
    for (size_t i = 0; i < count; i++)
        outputs.items[i].name =
            names.count ? names.items[i] : tenon_model_value(model, TENON_OUTPUT, i)->name;
    return outputs;
}

void cli_run_session(const cli_session *session, cli_tensors inputs, cli_tensors outputs)
{
    tenon_error error;
    cli_check(tenon_run(session->context, inputs.items, inputs.count, outputs.items, outputs.count, &error),
              &error);
    const char *warning = tenon_context_warning(session->context);
    if (warning)
        cli_note("warning: %s", warning);
}
