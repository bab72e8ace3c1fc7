/* Fails each operation that the library asks of the system, in turn.
 *
 * A *scenario* is a series of calls on one file. It is played with nothing failing, which gives the right
 * answers, and then once for each operation. The call that meets the fault must give the right answer or
 * a clean error, and after an error the same call is made again. */
#ifndef TN_TESTS_FAULTS_H
#define TN_TESTS_FAULTS_H

#include <stdbool.h>

#include "tenon/tenon.h"

/* ---- injection.c and gpu.c: the system, as the library sees it ---- */

typedef enum fault_kind { HOST_MEMORY, THREADS, FILES, DEVICE_MEMORY, FAULT_KIND_COUNT } fault_kind;

typedef struct fault {
    int64_t position; /* of the operation that fails, among all in the scenario; or -1 */
    bool lasts;       /* if so, later ones of its kind fail too, until the call returns */

    /* Once it has struck: */
    const char *operation;
    fault_kind kind;
    void *stack[24];
    int depth;
    bool kept_a_file; /* removing one failed */
} fault;

/* Starts to count operations from 0, and returns how many there were since the last time. */
int64_t fault_plan(fault *planned);

/* Operations count, and can fail, only between these two. The second says whether any did. */
void fault_enter(void);
bool fault_leave(void);

/* Counts an operation, and says whether it is to fail. */
bool fault_strikes(fault_kind kind, const char *operation);

/* How many blocks, threads, descriptors, mappings and GPU objects are held. */
extern _Atomic int64_t fault_held[FAULT_KIND_COUNT];

/* Only operations on a GPU count, and can fail. */
extern bool fault_spares_host;

/* Makes every file system one without O_TMPFILE. */
extern bool fault_lacks_unnamed_files;

/* ---- calls.c: judging a call ---- */

/* Makes a call, again if the fault stopped it, and returns from the scenario if it fails with no fault. */
#define ATTEMPT(call)                      \
    do {                                   \
        do                                 \
            start_call(#call);             \
        while (must_repeat_call(call));    \
        if (call_error.status != TENON_OK) \
            return;                        \
    } while (0)

extern tenon_error call_error;
void start_call(const char *text);
bool must_repeat_call(tenon_status status);

/* Each of these must be what it was when nothing failed. */
void check_bytes(const void *bytes, size_t size);
void check_tensor(const tenon_tensor *tensor);

typedef struct scenario {
    const char *name;
    void (*play)(void);
} scenario;

/* Plays it with `planned`, or records the right answers if that is NULL. Returns the count of operations.
 * Stops the process over a broken promise. */
int64_t play_scenario(const scenario *played, fault *planned);

/* ---- scenarios.c ---- */

extern const char *subject_path, *subject_device;

/* Each list ends with a NULL name. Scenarios write only to the current folder. */
extern const scenario model_scenarios[], tensor_scenarios[];

void free_scenario_objects(void);

#endif
