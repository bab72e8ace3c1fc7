/* `tenon explain`: what runs where, and why. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli.h"

static const tenon_option *explain_options(const cli_arguments *arguments)
{
    tenon_option *options = cli_compile_options(arguments, arguments->dims.count), *next = options;
    while (next->key)
        next++;
    for (size_t i = 0; i < arguments->dims.count; i++) {
        tenon_option dim = cli_parse_dim(arguments->dims.items[i]);
        next[i] = (tenon_option){cli_format("dim:%s", dim.key), dim.value};
    }
    return options;
}

static char *written(const tenon_report *report, const char *format)
{
    char *text;
    tenon_error error;
    cli_check(tenon_report_text(report, format, &text, &error), &error);
    return text;
}

static void write_page(const tenon_report *report, const char *path)
{
    char *page = written(report, "html");
    FILE *file = fopen(path, "w");
    bool failed = !file || fputs(page, file) == EOF;
    if ((file && fclose(file) != 0) || failed)
        cli_fail(TENON_FILE_ERROR, "cannot write \"%s\": %s", path, strerror(errno));
    tenon_text_free(page);
}

int cli_explain(const cli_arguments *arguments)
{
    tenon_model *model = cli_load_model(arguments);
    cli_tensors inputs = cli_load_inputs(model, arguments, 0);
    tenon_report *report;
    tenon_error error;
    cli_check(tenon_explain(model, cli_device_name(arguments), explain_options(arguments), inputs.items,
                            inputs.count, &report, &error),
              &error);
    if (arguments->html)
        write_page(report, arguments->html);
    char *text = written(report, cli_wants_json()                      ? "json"
                                 : arguments->brief || arguments->html ? "brief"
                                                                       : "text");
    if (cli_wants_json())
        cli_json_members(text);
    cli_say_lines(text);
    int status = report->verdict == TENON_CANNOT_RUN ? CLI_MISMATCH : 0;
    tenon_text_free(text);
    tenon_report_free(report);
    cli_free_tensors(inputs);
    tenon_model_free(model);
    return status;
}
