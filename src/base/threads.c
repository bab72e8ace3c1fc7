/* Workers spin for a moment after each job, because a model's next kernel comes within microseconds and
 * waking a sleeper takes tens of them. Then they sleep, so an idle pool costs nothing.
 *
 * A job is open while `epoch` is odd. A worker counts itself in `inside` before it looks at the job, and
 * the caller waits for that count to drain after closing, so it never waits for a worker that slept
 * through the whole job. */
#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/memory.h"

#define SPIN_NANOSECONDS 300000
#define SPINS_PER_YIELD 256

typedef struct worker {
    tn_thread_pool *pool;
    pthread_t thread;
    int index;
} worker;

struct tn_thread_pool {
    _Alignas(TN_ALIGNMENT) atomic_uint epoch;
    tn_task *task;
    void *job;
    int64_t task_count;
    _Alignas(TN_ALIGNMENT) atomic_int_fast64_t next_task;
    atomic_int inside;
    _Alignas(TN_ALIGNMENT) atomic_bool taken;
    atomic_bool stopping;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    unsigned fork_count;
    int thread_count;
    worker workers[];
};

/* A forked child has none of its parent's threads. */
static atomic_uint fork_count;

static void count_fork(void)
{
    fork_count++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

int tn_core_count(void)
{
    long count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        count = CPU_COUNT(&allowed);
#endif
    return (int)tn_min(tn_max(count, 1), TN_MAX_THREADS);
}

/* Now and then it yields, in case the thread that we wait for needs this core. */
static void relax(unsigned spins)
{
    if (spins % SPINS_PER_YIELD == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static unsigned wait_for_change(tn_thread_pool *pool, unsigned seen)
{
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; pool->epoch == seen; spins++) {
        relax(spins);
        if (spins % SPINS_PER_YIELD == 0 && nanoseconds() > deadline) {
            pthread_mutex_lock(&pool->mutex);
            pool->sleepers++;
            while (pool->epoch == seen)
                pthread_cond_wait(&pool->wake, &pool->mutex);
            pool->sleepers--;
            pthread_mutex_unlock(&pool->mutex);
        }
    }
    return pool->epoch;
}

static void advance_and_wake(tn_thread_pool *pool, unsigned steps)
{
    pool->epoch += steps;
    if (pool->sleepers) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
}

static void claim_tasks(tn_thread_pool *pool, int worker_index)
{
    for (int64_t index; (index = pool->next_task++) < pool->task_count;)
        pool->task(pool->job, index, worker_index);
}

static void *serve(void *argument)
{
    const worker *self = argument;
    tn_thread_pool *pool = self->pool;
    for (unsigned seen = 0; !pool->stopping;) {
        seen = wait_for_change(pool, seen);
        if (seen % 2 == 0)
            continue;
        pool->inside++;
        if (pool->epoch == seen)
            claim_tasks(pool, self->index);
        pool->inside--;
    }
    return NULL;
}

tenon_status tn_thread_pool_create(int thread_count, tn_thread_pool **out_pool, tenon_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);

    *out_pool = NULL;
    tn_thread_pool *pool = tn_allocate_zeroed(sizeof *pool + (size_t)thread_count * sizeof(worker));
    if (!pool)
        return tn_out_of_memory(error);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->fork_count = fork_count;
    for (pool->thread_count = 1; pool->thread_count < thread_count; pool->thread_count++) {
        worker *added = &pool->workers[pool->thread_count];
        *added = (worker){.pool = pool, .index = pool->thread_count};
        if (pthread_create(&added->thread, NULL, serve, added) != 0) {
            tn_thread_pool_free(pool);
            return tn_error(error, TENON_OUT_OF_MEMORY, "cannot start %d threads; ask for fewer",
                            thread_count);
        }
    }
    *out_pool = pool;
    return TENON_OK;
}

void tn_thread_pool_free(tn_thread_pool *pool)
{
    if (pool && pool->fork_count == fork_count) {
        pool->stopping = true;
        advance_and_wake(pool, 2);
        for (int i = 1; i < pool->thread_count; i++)
            pthread_join(pool->workers[i].thread, NULL);
        pthread_mutex_destroy(&pool->mutex);
        pthread_cond_destroy(&pool->wake);
    }
    tn_free(pool);
}

int tn_thread_count(const tn_thread_pool *pool)
{
    return pool->thread_count;
}

void tn_parallel_for(tn_thread_pool *pool, int64_t task_count, tn_task *task, void *job)
{
    if (task_count <= 1 || pool->thread_count == 1 || pool->fork_count != fork_count ||
        atomic_exchange(&pool->taken, true)) {
        for (int64_t index = 0; index < task_count; index++)
            task(job, index, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->task_count = task_count;
    pool->next_task = 0;
    advance_and_wake(pool, 1);
    claim_tasks(pool, 0);
    pool->epoch++;
    for (unsigned spins = 1; pool->inside; spins++)
        relax(spins);
    pool->taken = false;
}
