/* `tenon ops`: lists the operators, plainly or as the tables of the manual. */
#include <inttypes.h>
#include <string.h>

#include "cli.h"

static const char *domain_name(const tenon_operator *entry)
{
    return *entry->domain ? entry->domain : "ai.onnx";
}

static void list_plainly(void)
{
    cli_say("%-25s %-36s %-6s %s", "domain", "operator", "opsets", "on the host");
    cli_json_open("operators", '[');
    const tenon_operator *entry;
    for (size_t i = 0; (entry = tenon_operator_at(i)); i++) {
        const char *opsets = cli_format("%" PRId32 "+", entry->first_opset);
        cli_say("%-25s %-36s %s", domain_name(entry), entry->name,
                entry->on_host ? cli_format("%-6s %s", opsets, entry->on_host) : opsets);
        cli_json_open(NULL, '{');
        cli_json_text("domain", entry->domain);
        cli_json_text("name", entry->name);
        cli_json_text("family", entry->family);
        cli_json_integer("first_opset", entry->first_opset);
        if (entry->on_host)
            cli_json_text("on_host", entry->on_host);
        else
            cli_json_word("on_host", "null");
        cli_json_close('}');
    }
    cli_json_close(']');
}

static bool same_group(const tenon_operator *one, const tenon_operator *other)
{
    return strcmp(one->domain, other->domain) == 0 && strcmp(one->family, other->family) == 0;
}

static void list_as_tables(void)
{
    const tenon_operator *entry, *other;
    cli_say("| Domain | Family | Operators, each with its first opset |");
    cli_say("|---|---|---|");
    for (size_t i = 0; (entry = tenon_operator_at(i)); i++) {
        const char *names = "";
        for (size_t k = 0; (other = tenon_operator_at(k)) && (*names || k <= i); k++) {
            if (same_group(entry, other) && k < i)
                break;
            if (same_group(entry, other))
                names = cli_format("%s%s`%s` %" PRId32, names, *names ? ", " : "", other->name,
                                   other->first_opset);
        }
        if (*names)
            cli_say("| %s | %s | %s |", domain_name(entry), entry->family, names);
    }
    cli_say("%s", "");
    cli_say("| Operator | Runs a host primitive |");
    cli_say("|---|---|");
    for (size_t i = 0; (entry = tenon_operator_at(i)); i++) {
        if (entry->on_host)
            cli_say("| `%s`%s | %s |", entry->name, *entry->domain ? cli_format(" (%s)", entry->domain) : "",
                    entry->on_host);
    }
}

int cli_ops(const cli_arguments *arguments)
{
    (arguments->markdown && !cli_wants_json() ? list_as_tables : list_plainly)();
    return 0;
}
