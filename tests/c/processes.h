/* For tests of threads and forks, which must fail rather than hang. */
#ifndef TN_TESTS_PROCESSES_H
#define TN_TESTS_PROCESSES_H

#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/mutex.h"

#define PATIENCE_SECONDS 120

static inline void wait_at_most(sem_t *semaphore, long milliseconds)
{
    struct timespec end = tn_deadline_after(milliseconds * 1000000);
    sem_timedwait(semaphore, &end);
}

static inline void sleep_for(long milliseconds)
{
    nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, NULL);
}

static inline bool holds_in_a_child(bool (*check)(void *), void *argument)
{
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        _exit(!check(argument));
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

/* QEMU itself aborts when the child of a process with threads starts one. `make arm` sets this. */
#define SKIP_IF_EMULATED()                 \
    do {                                   \
        if (getenv("TENON_TEST_EMULATED")) \
            skip();                        \
    } while (0)

#endif
