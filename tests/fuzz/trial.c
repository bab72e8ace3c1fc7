/* The bounds and the checks of one input's turn. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/tensor.h"
#include "fuzz.h"

#define LARGEST_ALLOCATION ((size_t)4 << 20)
#define MEMORY_BUDGET ((size_t)64 << 20)
#define MOST_STEPS 4000
#define MOST_SECONDS 2

size_t fuzz_accepted;
static size_t budget;
static int steps;
static time_t deadline;

static bool spend(size_t bytes)
{
    if (bytes > LARGEST_ALLOCATION || bytes > budget)
        return false;
    budget -= bytes;
    return true;
}

/* A valid model may loop, or sum, for ever. So an input that times out is one that cannot be cancelled. */
static int has_had_its_turn(void *unused)
{
    (void)unused;
    return ++steps > MOST_STEPS || time(NULL) > deadline;
}

void fuzz_start_trial(void)
{
    steps = 0;
    deadline = time(NULL) + MOST_SECONDS;
    tenon_set_cancel_check(has_had_its_turn, NULL);
    budget = MEMORY_BUDGET;
    tn_set_allocation_gate(spend);
}

void fuzz_report(const char *promise, const char *file, int line)
{
    fprintf(stderr, "%s:%d: broken promise: %s\n", file, line, promise);
    abort();
}

bool fuzz_succeeded(tenon_status status, const tenon_error *error)
{
    if (status == TENON_OK)
        return true;
    FUZZ_REQUIRE(error->status == status && *error->message &&
                 memchr(error->message, 0, sizeof error->message));
    if (status == TENON_INTERNAL_ERROR || getenv("TENON_FUZZ_VERBOSE"))
        fprintf(stderr, "%s: %s\n", tenon_status_name(status), error->message);
    FUZZ_REQUIRE(status != TENON_INTERNAL_ERROR);
    return false;
}

static char scratch_folder[PATH_MAX / 2], scratch_path[PATH_MAX];

static void remove_scratch(void)
{
    unlink(scratch_path);
    rmdir(scratch_folder);
}

const char *fuzz_scratch_path(void)
{
    if (*scratch_path)
        return scratch_path;
    /* Saving waits for the disk, so memory is the better place. */
    const char *parent = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp";
    snprintf(scratch_folder, sizeof scratch_folder, "%s/tenon-fuzz-XXXXXX", parent);
    FUZZ_REQUIRE(mkdtemp(scratch_folder));
    snprintf(scratch_path, sizeof scratch_path, "%s/file", scratch_folder);
    atexit(remove_scratch);
    return scratch_path;
}

const char *fuzz_write_file(const uint8_t *bytes, size_t size)
{
    FILE *file = fopen(fuzz_scratch_path(), "wb");
    FUZZ_REQUIRE(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return scratch_path;
}

tenon_device *fuzz_cpu(void)
{
    tenon_device *device;
    tenon_error error;
    const tenon_option options[] = {{"threads", "1"}, {NULL}};
    FUZZ_REQUIRE(tenon_device_open("cpu", options, &device, &error) == TENON_OK);
    return device;
}

void fuzz_read_tensor(const tenon_tensor *tensor)
{
    if (tensor->dtype == TENON_UNDEFINED)
        return;
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    FUZZ_REQUIRE(count >= 0 && tensor->name);
    if (tensor->dtype == TENON_SEQUENCE || tensor->dtype == TENON_MAP) {
        for (int64_t i = 0; i < count; i++)
            fuzz_read_tensor((const tenon_tensor *)tensor->data + i);
        return;
    }
    void *copy = tn_copy_elements(tensor);
    tn_free(copy);
}
