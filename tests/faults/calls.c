/* What must hold of a call that meets a fault, and of a scenario once it is over. */
#include <dirent.h>
#include <execinfo.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/tensor.h"
#include "faults.h"

#define MOST_ANSWERS 65536

tenon_error call_error;

static const scenario *playing;
static fault *planned; /* NULL while the answers are recorded */
static const char *call_text;

static uint64_t answers[MOST_ANSWERS];
static int answer_count, recorded_count;
static uint64_t folder_before_call;

static void require(bool holds, const char *complaint)
{
    if (holds)
        return;
    fprintf(stderr, "%s, %s: %s\n  at %s\n  with the error: %s\n", subject_path, playing->name, complaint,
            call_text, call_error.message);
    if (planned && planned->operation) {
        fprintf(stderr, "  when operation %" PRId64 ", %s, fails%s; addr2line names its callers:\n",
                planned->position, planned->operation, planned->lasts ? " with all later ones" : "");
        backtrace_symbols_fd(planned->stack, planned->depth, STDERR_FILENO);
    }
    exit(1);
}

/* FNV-1a. */
static uint64_t digest(const void *bytes, size_t size)
{
    uint64_t sum = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++)
        sum = (sum ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
    return sum;
}

static void check_answer(uint64_t answer, const char *complaint)
{
    require(answer_count < MOST_ANSWERS, "the scenario is too long");
    if (!planned)
        answers[answer_count] = answer;
    require(answers[answer_count++] == answer, complaint);
}

void check_bytes(const void *bytes, size_t size)
{
    check_answer(digest(bytes, size), "the answer changed");
}

void check_tensor(const tenon_tensor *tensor)
{
    check_bytes(&tensor->dtype, sizeof tensor->dtype);
    if (tensor->dtype == TENON_UNDEFINED)
        return;
    check_bytes(tensor->shape, (size_t)tensor->rank * sizeof *tensor->shape);
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    if (tensor->dtype == TENON_SEQUENCE || tensor->dtype == TENON_MAP) {
        for (int64_t i = 0; i < count; i++)
            check_tensor((const tenon_tensor *)tensor->data + i);
    } else if (tensor->dtype == TENON_STRING) {
        for (int64_t i = 0; i < count; i++)
            check_bytes(tn_string_at(tensor, i), strlen(tn_string_at(tensor, i)));
    } else {
        check_bytes(tensor->data, tn_tensor_bytes(tensor));
    }
}

/* A number that changes if any file of the current folder does. */
static uint64_t survey_folder(bool removes_files)
{
    uint64_t sum = 0;
    struct stat facts;
    DIR *folder = opendir(".");
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (stat(entry->d_name, &facts) != 0 || !S_ISREG(facts.st_mode))
            continue;
        char marks[NAME_MAX + 64];
        snprintf(marks, sizeof marks, "%s %lu %ld %ld", entry->d_name, (unsigned long)facts.st_ino,
                 (long)facts.st_size, (long)facts.st_mtim.tv_nsec);
        sum += digest(marks, strlen(marks));
        if (removes_files)
            unlink(entry->d_name);
    }
    closedir(folder);
    return sum;
}

void start_call(const char *text)
{
    call_text = text;
    call_error = (tenon_error){0};
    if (planned && !planned->operation)
        folder_before_call = survey_folder(false);
    fault_enter();
}

bool must_repeat_call(tenon_status status)
{
    if (!fault_leave() || status == TENON_OK || status == answers[answer_count]) {
        call_error.status = status;
        check_answer(status, "the status changed");
        return false;
    }
    require(status == (planned->kind == FILES ? TENON_FILE_ERROR : TENON_OUT_OF_MEMORY),
            "the status does not tell the cause");
    require(call_error.status == status && *call_error.message, "the failure is not explained");
    require(planned->kept_a_file || survey_folder(false) == folder_before_call, "the failure changed a file");
    return true;
}

int64_t play_scenario(const scenario *played, fault *plan)
{
    static const char *const leaks[] = {"host memory is lost", "a thread is left", "a file is left open",
                                        "something is left on the GPU"};
    int64_t held[FAULT_KIND_COUNT];
    for (int kind = 0; kind < FAULT_KIND_COUNT; kind++)
        held[kind] = fault_held[kind];
    playing = played;
    planned = plan;
    answer_count = 0;
    fault_plan(plan);
    played->play();
    free_scenario_objects();
    survey_folder(true);
    /* The first time, the library may set up what it keeps for the whole process. */
    for (int kind = 0; plan && kind < FAULT_KIND_COUNT; kind++)
        require(fault_held[kind] == held[kind], leaks[kind]);
    if (!plan)
        recorded_count = answer_count;
    require(answer_count == recorded_count, "the scenario ended early");
    return fault_plan(NULL);
}
