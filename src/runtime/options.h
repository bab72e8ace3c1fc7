/* Reading the options of the public API. */
#ifndef TN_RUNTIME_OPTIONS_H
#define TN_RUNTIME_OPTIONS_H

#include <stdbool.h>

#include "base/error.h"

/* Sets values[i] to the last value given for keys[i], or NULL. Any other key is an error. What follows a
 * colon in a key stands for any text. */
tenon_status tn_read_options(const tenon_option *options, const char *const *keys, int key_count,
                             const char **values, tenon_error *error);

/* Reads the whole of `text` as a number from `least` to `most`. */
bool tn_parse_number(const char *text, int least, int most, int *out_number);

tenon_status tn_null_argument(tenon_error *error, const char *function);

/* Reads a positive count of bytes, which may end in "MB" or "GB". */
bool tn_parse_bytes(const char *text, size_t *out_bytes);

#endif
