/* Every mutex is on one list, which the handlers of pthread_atfork() walk. */
#include "base/mutex.h"

#define NANOSECONDS_IN_A_SECOND 1000000000

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static tn_mutex list = {.previous = &list, .next = &list}; /* a ring, of which this is only the head */
static unsigned generation = 1;                            /* changes only while a process has one thread */

static void make_unlocked(tn_mutex *mutex)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    if (mutex->kind == TN_MUTEX_LONG)
        pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&mutex->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

static void before_fork(void)
{
    tn_hold_off_forks();
    for (tn_mutex *mutex = list.next; mutex != &list; mutex = mutex->next) {
        if (mutex->kind == TN_MUTEX_BRIEF)
            tn_lock(mutex);
    }
}

static void after_fork(void)
{
    for (tn_mutex *mutex = list.next; mutex != &list; mutex = mutex->next) {
        if (mutex->kind == TN_MUTEX_BRIEF)
            tn_unlock(mutex);
    }
    tn_allow_forks();
}

static void after_fork_in_child(void)
{
    generation++;
    for (tn_mutex *mutex = list.next; mutex != &list; mutex = mutex->next) {
        if (mutex->kind == TN_MUTEX_LONG)
            make_unlocked(mutex);
    }
    after_fork();
}

/* As the library loads: were it done on first use, a fork could cut into that, and the child do it twice. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

void tn_mutex_start(tn_mutex *mutex, tn_mutex_kind kind)
{
    mutex->kind = kind;
    make_unlocked(mutex);
    tn_hold_off_forks();
    mutex->previous = &list;
    mutex->next = list.next;
    list.next->previous = mutex;
    list.next = mutex;
    tn_allow_forks();
}

void tn_mutex_finish(tn_mutex *mutex)
{
    tn_hold_off_forks();
    mutex->previous->next = mutex->next;
    mutex->next->previous = mutex->previous;
    tn_allow_forks();
    pthread_mutex_destroy(&mutex->lock);
}

struct timespec tn_deadline_after(long nanoseconds)
{
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_nsec += nanoseconds;
    end.tv_sec += end.tv_nsec / NANOSECONDS_IN_A_SECOND;
    end.tv_nsec %= NANOSECONDS_IN_A_SECOND;
    return end;
}

int tn_lock_within(tn_mutex *mutex, long nanoseconds)
{
    struct timespec end = tn_deadline_after(nanoseconds);
    return pthread_mutex_timedlock(&mutex->lock, &end);
}

void tn_hold_off_forks(void)
{
    pthread_mutex_lock(&list_lock);
}

void tn_allow_forks(void)
{
    pthread_mutex_unlock(&list_lock);
}

unsigned tn_process_generation(void)
{
    return generation;
}
