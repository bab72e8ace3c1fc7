#include "runtime/options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool is_key(const char *given, const char *key)
{
    const char *colon = strchr(key, ':');
    return colon ? strncmp(given, key, (size_t)(colon + 1 - key)) == 0 : strcmp(given, key) == 0;
}

tenon_status tn_read_options(const tenon_option *options, const char *const *keys, int key_count,
                             const char **values, tenon_error *error)
{
    for (int i = 0; i < key_count; i++)
        values[i] = NULL;
    for (; options && options->key; options++) {
        int found = 0;
        while (found < key_count && !is_key(options->key, keys[found]))
            found++;
        if (found < key_count) {
            values[found] = options->value;
            continue;
        }
        tn_error(error, TENON_INVALID_ARGUMENT, "there is no option \"%.100s\" here; the options are",
                 options->key);
        for (int i = 0; i < key_count; i++)
            tn_error_append(error, "%s \"%s\"", i ? "," : "", keys[i]);
        return TENON_INVALID_ARGUMENT;
    }
    return TENON_OK;
}

bool tn_parse_number(const char *text, int least, int most, int *out_number)
{
    char *end;
    long number = strtol(text, &end, 10);
    *out_number = (int)number;
    return isdigit((unsigned char)*text) && !*end && number >= least && number <= most;
}

bool tn_parse_bytes(const char *text, size_t *out_bytes)
{
    char *end;
    unsigned long long number = strtoull(text, &end, 10);
    size_t unit = !*end ? 1 : strcmp(end, "MB") == 0 ? 1000000 : strcmp(end, "GB") == 0 ? 1000000000 : 0;
    return isdigit((unsigned char)*text) && !__builtin_mul_overflow(number, unit, out_bytes) &&
           *out_bytes > 0;
}

tenon_status tn_null_argument(tenon_error *error, const char *function)
{
    return tn_error(error, TENON_INVALID_ARGUMENT, "%s() was given NULL for an argument that it needs",
                    function);
}
