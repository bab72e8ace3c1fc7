/* Everything that the command prints. Names come from models, which anyone may have written, so no text
 * reaches the terminal or the JSON without being escaped here. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/characters.h"
#include "cli.h"

/* JSON is held back until the command ends, so that a failure never leaves half a document. */
static struct {
    FILE *stream; /* NULL without --json */
    char *text;
    size_t size;
    bool needs_comma;
} json;

/* While JSON goes to a file: its name, and where the report had got to. */
static struct {
    const char *path;
    FILE *stream;
    bool needs_comma;
} diverted;

/* ---- Escaping ---- */

/* `kept` lists the control characters that may pass. */
static void put_escaped(FILE *stream, const char *text, const char *kept)
{
    while (*text) {
        uint32_t code;
        int length = tn_decode_character(text, &code);
        if (length && (!tn_is_unsafe_character(code) || strchr(kept, *text))) {
            fwrite(text, 1, (size_t)length, stream);
            text += length;
        } else {
            fprintf(stream, "\\x%02x", (unsigned char)*text++);
        }
    }
}

static void put_json_string(const char *text)
{
    fputc('"', json.stream);
    while (*text) {
        uint32_t code;
        int length = tn_decode_character(text, &code);
        if (!length || tn_is_unsafe_character(code))
            fprintf(json.stream, "\\u%04" PRIx32, length ? code : TN_REPLACEMENT_CHARACTER);
        else
            fprintf(json.stream, "%s%.*s", code == '"' || code == '\\' ? "\\" : "", length, text);
        text += length ? length : 1;
    }
    fputc('"', json.stream);
}

/* ---- Text ---- */

static void put_line(FILE *stream, const char *prefix, const char *format, va_list arguments)
{
    char *line;
    if (vasprintf(&line, format, arguments) < 0)
        cli_fail(TENON_OUT_OF_MEMORY, "out of memory");
    fputs(prefix, stream);
    put_escaped(stream, line, "");
    fputc('\n', stream);
    free(line);
}

void cli_say(const char *format, ...)
{
    if (json.stream)
        return;
    va_list arguments;
    va_start(arguments, format);
    put_line(stdout, "", format, arguments);
    va_end(arguments);
}

void cli_say_lines(const char *text)
{
    if (!json.stream)
        put_escaped(stdout, text, "\n\t");
}

void cli_flush(void)
{
    fflush(stdout);
}

void cli_note(const char *format, ...)
{
    fflush(stdout);
    va_list arguments;
    va_start(arguments, format);
    put_line(stderr, "tenon: ", format, arguments);
    va_end(arguments);
}

const char *cli_bytes_text(double bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < CLI_COUNT_OF(units); unit++)
        bytes /= 1024;
    return cli_format("%.*f %s", unit ? 1 : 0, bytes, units[unit]);
}

const char *cli_time_text(double ms)
{
    return ms < 1     ? cli_format("%.1f us", ms * 1e3)
           : ms < 1e4 ? cli_format("%.2f ms", ms)
                      : cli_format("%.1f s", ms / 1e3);
}

/* ---- JSON ---- */

/* Writes what comes before a value. Returns false if JSON is not wanted. */
static bool begin_value(const char *key)
{
    if (!json.stream)
        return false;
    if (json.needs_comma)
        fputs(", ", json.stream);
    json.needs_comma = true;
    if (key) {
        put_json_string(key);
        fputs(": ", json.stream);
    }
    return true;
}

void cli_json_open(const char *key, char bracket)
{
    if (begin_value(key))
        fputc(bracket, json.stream);
    json.needs_comma = false;
}

void cli_json_close(char bracket)
{
    if (json.stream)
        fputc(bracket, json.stream);
    json.needs_comma = true;
}

void cli_json_text(const char *key, const char *text)
{
    if (begin_value(key))
        put_json_string(text);
}

void cli_json_word(const char *key, const char *word)
{
    if (begin_value(key))
        fputs(word, json.stream);
}

void cli_json_members(const char *object)
{
    if (begin_value(NULL))
        fwrite(object + 1, 1, strlen(object) - 2, json.stream);
}

bool cli_wants_json(void)
{
    return json.stream != NULL;
}

void cli_json_bool(const char *key, bool value)
{
    cli_json_word(key, value ? "true" : "false");
}

void cli_json_integer(const char *key, int64_t value)
{
    if (begin_value(key))
        fprintf(json.stream, "%" PRId64, value);
}

void cli_json_real(const char *key, double value)
{
    if (!isfinite(value))
        cli_json_word(key, "null");
    else if (begin_value(key))
        fprintf(json.stream, "%.9g", value);
}

void cli_json_open_file(const char *path)
{
    FILE *file = fopen(path, "w");
    if (!file)
        cli_fail(TENON_FILE_ERROR, "cannot write \"%s\": %s", path, strerror(errno));
    diverted.path = path;
    diverted.stream = json.stream;
    diverted.needs_comma = json.needs_comma;
    json.stream = file;
    json.needs_comma = false;
    cli_json_open(NULL, '{');
}

void cli_json_close_file(void)
{
    FILE *file = json.stream;
    const char *path = diverted.path;
    json.stream = diverted.stream;
    json.needs_comma = diverted.needs_comma;
    diverted.path = NULL;
    bool failed = fputs("}\n", file) == EOF || ferror(file);
    if (fclose(file) != 0 || failed)
        cli_fail(TENON_FILE_ERROR, "cannot write \"%s\": %s", path, strerror(errno));
}

/* ---- Beginning and ending ---- */

void cli_report_begin(bool wants_json)
{
    if (wants_json && !(json.stream = open_memstream(&json.text, &json.size)))
        cli_fail(TENON_OUT_OF_MEMORY, "out of memory");
    cli_json_open(NULL, '{');
}

void cli_report_end(void)
{
    if (json.stream) {
        bool empty = !json.needs_comma;
        cli_json_close('}');
        if (ferror(json.stream))
            cli_fail(TENON_OUT_OF_MEMORY, "out of memory");
        fclose(json.stream);
        json.stream = NULL;
        if (!empty)
            puts(json.text);
        free(json.text);
    }
    if (fflush(stdout) != 0 || ferror(stdout))
        cli_fail(TENON_FILE_ERROR, "cannot write the result: %s", strerror(errno));
}

void cli_fail(tenon_status status, const char *format, ...)
{
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (diverted.path ? diverted.stream : json.stream) {
        json.stream = stdout;
        printf("{\"error\": {\"status\": \"%s\", \"message\": ", tenon_status_name(status));
        put_json_string(message);
        puts("}}");
    }
    fflush(stdout);
    fputs("tenon: ", stderr);
    put_escaped(stderr, message, "");
    fputc('\n', stderr);
    /* Devices may still be open, with threads running, so no exit handlers. */
    _Exit(CLI_FAILURE);
}

void cli_check(tenon_status status, const tenon_error *error)
{
    if (status != TENON_OK)
        cli_fail(status, "%s", error->message);
}
