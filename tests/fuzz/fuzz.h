/* What the fuzz targets share. A target is a file fuzz_NAME.c with libFuzzer's entry point. It links to
 * libFuzzer, or to driver.c, which needs no Clang. */
#ifndef TN_TESTS_FUZZ_H
#define TN_TESTS_FUZZ_H

#include <stdbool.h>

#include "tenon/tenon.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* ---- trial.c: one input's turn ---- */

/* Gives the library a new budget of memory and steps, so that a model which asks for much soon gets an error.
 */
void fuzz_start_trial(void);

/* Stops the process over a broken promise. */
#define FUZZ_REQUIRE(condition) ((condition) ? (void)0 : fuzz_report(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_report(const char *promise, const char *file, int line);

/* Whether a call succeeded. A failure must be explained, and must not be Tenon's own. */
bool fuzz_succeeded(tenon_status status, const tenon_error *error);

/* Counts the inputs that got through every stage, which shows that the seeds are still good. */
extern size_t fuzz_accepted;

/* A path in an empty folder, which is removed when the process ends. */
const char *fuzz_scratch_path(void);

/* Puts the bytes at that path, and returns it. */
const char *fuzz_write_file(const uint8_t *bytes, size_t size);

tenon_device *fuzz_cpu(void);

/* Touches every byte of a tensor that the library returned, for the sanitizer to check. */
void fuzz_read_tensor(const tenon_tensor *tensor);

/* ---- feed.c: small inputs for any model ---- */

enum { FUZZ_MOST_VALUES = 32 };

typedef struct fuzz_feed {
    tenon_tensor inputs[FUZZ_MOST_VALUES];
    size_t count;
    bool has_dynamic_axes;
} fuzz_feed;

/* Makes up an input, unless it would be large. Each dynamic axis gets the size `dynamic`. */
void fuzz_add_input(fuzz_feed *feed, const tenon_value_info *input, int64_t dynamic);

/* Feeds each input that has an initializer with a copy of it, so that the file chooses data too. */
void fuzz_add_defaults(fuzz_feed *feed, const tenon_model *model);

void fuzz_free_feed(fuzz_feed *feed);

/* ---- mutate.c ---- */

typedef struct fuzz_bytes {
    uint8_t *bytes;
    size_t size, room;
} fuzz_bytes;

/* Makes a few changes to `input`, some with parts of `donor`. The same seed makes the same changes. */
void fuzz_mutate(fuzz_bytes *input, const uint8_t *donor, size_t donor_size, uint64_t seed);

#endif
