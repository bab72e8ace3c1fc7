/* The `tenon` command. */
#include "cli.h"

int main(int count, char **words)
{
    cli_arguments arguments = cli_parse_arguments(count, words);
    int status = arguments.command ? arguments.command(&arguments) : 0;
    cli_report_end();
    cli_free_all();
    return status;
}
