/* How far an output may be from the right answer: by its type, or as a case's data.json says.
 *
 * That file is one JSON object. Its "rtol", "atol" and "peak" are read, and other members are skipped. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

#define LARGEST_FILE ((size_t)1 << 20)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define BLANKS " \t\r\n"

cli_bounds cli_default_bounds(tenon_dtype dtype)
{
    switch (dtype) {
    case TENON_FLOAT16: return (cli_bounds){.relative = 1e-2, .absolute = 1e-3};
    case TENON_BFLOAT16: return (cli_bounds){.relative = 2e-2, .absolute = 1e-2};
    case TENON_FLOAT32: return (cli_bounds){.relative = 1e-3, .absolute = 1e-5, .peak = 2e-5};
    case TENON_FLOAT64: return (cli_bounds){.relative = 1e-7, .absolute = 1e-9};
    default: return (cli_bounds){0};
    }
}

typedef struct parser {
    const char *path, *text, *next;
} parser;

_Noreturn static void refuse(const parser *json, const char *expected)
{
    int line = 1;
    for (const char *c = json->text; c < json->next; c++)
        line += *c == '\n';
    cli_fail(TENON_INVALID_ARGUMENT,
             "%s, line %d: expected %s; write UTF-8 JSON such as {\"rtol\": 1e-3, \"atol\": 1e-5}",
             json->path, line, expected);
}

static bool accept(parser *json, char symbol)
{
    json->next += strspn(json->next, BLANKS);
    if (*json->next != symbol)
        return false;
    json->next++;
    return true;
}

static void expect(parser *json, char symbol)
{
    if (!accept(json, symbol))
        refuse(json, cli_format("'%c'", symbol));
}

/* Returns the string as it is spelled, with its escapes. */
static const char *parse_string(parser *json)
{
    expect(json, '"');
    const char *start = json->next;
    while (*json->next && *json->next != '"')
        json->next += json->next[0] == '\\' && json->next[1] ? 2 : 1;
    int length = (int)(json->next - start);
    expect(json, '"');
    return cli_format("%.*s", length, start);
}

static double parse_bound(parser *json, const char *key)
{
    char *end;
    double value = strtod(json->next, &end);
    if (end == json->next || !isfinite(value) || value < 0)
        refuse(json, cli_format("a number from 0 up for \"%s\"", key));
    json->next = end;
    return value;
}

/* Moves to the comma or brace that ends a member's value. */
static void skip_value(parser *json)
{
    for (int depth = 0; *json->next && (depth > 0 || !strchr(",}", *json->next));) {
        if (*json->next == '"') {
            parse_string(json);
            continue;
        }
        depth += (strchr("{[", *json->next) != NULL) - (strchr("}]", *json->next) != NULL);
        json->next++;
    }
}

/* NULL if there is no such file. */
static const char *read_text(const char *path)
{
    FILE *file = fopen(path, "rb");
    if (!file && errno == ENOENT)
        return NULL;
    char *text = CLI_NEW(char, LARGEST_FILE + 1);
    size_t size = file ? fread(text, 1, LARGEST_FILE, file) : 0;
    if (!file || ferror(file))
        cli_fail(TENON_FILE_ERROR, "cannot read \"%s\": %s", path, strerror(errno));
    fclose(file);
    if (strlen(text) != size)
        cli_fail(TENON_INVALID_ARGUMENT, "%s is UTF-16, or is not text; save it as UTF-8", path);
    return strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0 ? text + strlen(BYTE_ORDER_MARK)
                                                                        : text;
}

bool cli_read_bounds(const char *path, cli_bounds *out_bounds)
{
    const char *text = read_text(path);
    if (!text)
        return false;
    parser json = {path, text, text};
    bool found = false;
    *out_bounds = (cli_bounds){0};
    expect(&json, '{');
    for (bool first = true; !accept(&json, '}'); first = false) {
        if (!first)
            expect(&json, ',');
        const char *key = parse_string(&json);
        expect(&json, ':');
        double *bound = strcmp(key, "rtol") == 0   ? &out_bounds->relative
                        : strcmp(key, "atol") == 0 ? &out_bounds->absolute
                        : strcmp(key, "peak") == 0 ? &out_bounds->peak
                                                   : NULL;
        if (bound)
            *bound = parse_bound(&json, key);
        else
            skip_value(&json);
        found |= bound != NULL;
    }
    json.next += strspn(json.next, BLANKS);
    if (*json.next)
        refuse(&json, "the end of the file");
    return found;
}
