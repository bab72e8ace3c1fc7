/* Locks that a forked child can use.
 *
 * A child has only the thread that forked, so a lock that another thread held would stay held for good, over
 * data that is half changed. Each lock here says how that is avoided. */
#ifndef TN_BASE_MUTEX_H
#define TN_BASE_MUTEX_H

#include <pthread.h>
#include <time.h>

typedef enum tn_mutex_kind {
    /* A fork waits for the holder, who calls nothing else here but to unlock. */
    TN_MUTEX_BRIEF,
    /* A fork does not wait, and the child finds it unlocked. So the holder must keep the data whole: it
     * changes it atomically, or with forks held off. */
    TN_MUTEX_LONG
} tn_mutex_kind;

typedef struct tn_mutex {
    pthread_mutex_t lock;
    tn_mutex_kind kind;
    struct tn_mutex *previous, *next;
} tn_mutex;

/* A mutex that has started may not move, and must be finished before its memory is freed. */
void tn_mutex_start(tn_mutex *mutex, tn_mutex_kind kind);
void tn_mutex_finish(tn_mutex *mutex);

static inline void tn_lock(tn_mutex *mutex)
{
    pthread_mutex_lock(&mutex->lock);
}

static inline void tn_unlock(tn_mutex *mutex)
{
    pthread_mutex_unlock(&mutex->lock);
}

/* The end of a wait, as timed locks and semaphores take it. */
struct timespec tn_deadline_after(long nanoseconds);

/* For a long mutex. Returns 0 if it took it, ETIMEDOUT, or EDEADLK if this thread already holds it. */
int tn_lock_within(tn_mutex *mutex, long nanoseconds);

/* A child sees all or none of what a thread does between these. They do not nest. */
void tn_hold_off_forks(void);
void tn_allow_forks(void);

/* Never 0, and greater in a forked child than it was in the parent. */
unsigned tn_process_generation(void);

#endif
