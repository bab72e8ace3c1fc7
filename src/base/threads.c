/* A job's tasks are cut into *shares* of neighbours, one for each worker, so that a worker tends to read
 * what it wrote in the job before. A worker claims the tasks of its own
 * share, and then whatever is left in the others. A share lies in a cache line of its own, which its worker
 * watches between jobs, so starting a job and claiming a task contend with nobody until the job's end.
 *
 * Only a claimed task ties a worker to a job. So the caller never waits for one that is asleep or descheduled
 * with no task in hand: the others take its share. And a worker reads which job a share is of only after it
 * has claimed from it, when that job cannot end.
 *
 * Whoever waits spins for a moment, because a model's next kernel comes within microseconds and waking a
 * sleeper takes tens of them. Then it sleeps, so an idle pool costs nothing. */
#include "base/threads.h"

#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/memory.h"
#include "base/mutex.h"
#include "base/quota.h"

/* The caller gives up sooner: a task that is this late may be waiting for the very core that it spins on. */
#define WORKER_SPIN_NANOSECONDS 300000
#define CALLER_SPIN_NANOSECONDS 100000
#define SPINS_PER_ROUND 64

/* A caller that may be cancelled sleeps no longer than this at a time. */
#define NAP_NANOSECONDS 10000000

/* Each wake is a system call, so they spread down a tree, in which a share has this many below it. */
#define WAKE_BRANCHES 4

#define MOST_PROCESSORS 8192 /* that Linux can be built for */
#define OWN_LINE _Alignas(TN_ALIGNMENT)

typedef struct deal {
    tn_task *task;
    void *job;
    int64_t task_count;
    int share_count;
} deal;

/* The caller is worker 0. */
typedef struct worker {
    OWN_LINE _Atomic int64_t unclaimed; /* of its share; a claim that comes too late leaves it negative */
    _Atomic uint64_t job_number;        /* of the last job in which it had a share */
    uint64_t last_joined;
    int64_t share_size;
    deal dealt;

    OWN_LINE atomic_bool is_asleep; /* whoever clears this posts the alarm */
    sem_t alarm;
    tn_thread_pool *pool;
    pthread_t thread;
} worker;

_Static_assert(offsetof(worker, is_asleep) == TN_ALIGNMENT, "a share fits one cache line");

struct tn_thread_pool {
    int thread_count;
    int started_count;   /* counting the caller */
    unsigned generation; /* of the process in which they started */
    atomic_bool is_stopping;
    OWN_LINE atomic_uint taken_in; /* the caller's generation, or 0: a child ignores its parent's caller */
    OWN_LINE _Atomic int64_t unfinished;
    worker workers[];
};

int tn_core_count(void)
{
    int64_t count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef CPU_COUNT_S
    cpu_set_t allowed[MOST_PROCESSORS / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof allowed, allowed) == 0)
        count = CPU_COUNT_S(sizeof allowed, allowed);
#endif
    return (int)tn_min(tn_max(count, 1), tn_min(tn_quota_cores(""), TN_MAX_THREADS));
}

/* ---- Waiting ---- */

typedef bool condition(const worker *self);

static bool is_needed(const worker *self)
{
    return self->job_number != self->last_joined || self->pool->is_stopping;
}

static bool job_is_done(const worker *self)
{
    return self->pool->unfinished == 0;
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool spin_a_round(const worker *self, condition *holds)
{
    for (int spins = 0; spins < SPINS_PER_ROUND; spins++) {
        if (holds(self))
            return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb"); /* most cores do nothing for a "yield" */
#endif
    }
    return false;
}

/* A worker with no task offers its core to any thread that wants it. The caller does not, since it could lose
 * the core for a whole time slice just as its job ends. */
static bool spin_until(const worker *self, condition *holds)
{
    if (spin_a_round(self, holds))
        return true;
    bool is_caller = self == self->pool->workers;
    int64_t deadline = nanoseconds() + (is_caller ? CALLER_SPIN_NANOSECONDS : WORKER_SPIN_NANOSECONDS);
    while (nanoseconds() < deadline) {
        if (!is_caller)
            sched_yield();
        if (spin_a_round(self, holds))
            return true;
    }
    return false;
}

/* False if the alarm did not ring. */
static bool nap(worker *self)
{
    struct timespec end = tn_deadline_after(NAP_NANOSECONDS);
    return sem_timedwait(&self->alarm, &end) == 0;
}

/* Returns when it is woken, by which time the condition may no longer hold; or else after a nap, if it is to
 * take only that. */
static void wait_for(worker *self, condition *holds, bool only_naps)
{
    if (spin_until(self, holds))
        return;
    self->is_asleep = true;
    if (holds(self) && atomic_exchange(&self->is_asleep, false))
        return;
    if (only_naps && (nap(self) || atomic_exchange(&self->is_asleep, false)))
        return;
    while (sem_wait(&self->alarm) != 0 && errno == EINTR) {
    }
}

static void wake(worker *sleeper)
{
    if (sleeper->is_asleep && atomic_exchange(&sleeper->is_asleep, false))
        sem_post(&sleeper->alarm);
}

/* ---- Working ---- */

static void wake_below(tn_thread_pool *pool, int share, int share_count)
{
    int first = share * WAKE_BRANCHES + 1;
    for (int below = first; below < first + WAKE_BRANCHES && below < share_count; below++)
        wake(&pool->workers[below]);
}

/* How many tasks the share had left, counting the one that this claims. */
static int64_t claim(worker *owner)
{
    return owner->unclaimed > 0 ? owner->unclaimed-- : 0;
}

static bool is_dropped(tn_watch *watch)
{
    return watch && tn_is_cancelled(watch, 0);
}

/* Only the caller has a `watch`. */
static void run_share(tn_thread_pool *pool, int share, int worker_index, tn_watch *watch)
{
    worker *owner = &pool->workers[share];
    int64_t left = claim(owner), finished = 0;
    if (left <= 0)
        return;
    deal dealt = owner->dealt;
    int64_t size = owner->share_size;
    int64_t first =
        share * (dealt.task_count / dealt.share_count) + tn_min(share, dealt.task_count % dealt.share_count);
    /* This falls to whoever starts a share, so that an absent owner leaves nobody asleep. */
    if (left == size)
        wake_below(pool, share, dealt.share_count);
    for (; left > 0; left = claim(owner), finished++) {
        if (!is_dropped(watch))
            dealt.task(dealt.job, first + size - left, worker_index);
    }
    if (atomic_fetch_sub(&pool->unfinished, finished) == finished)
        wake(&pool->workers[0]);
}

/* Its own share, and then the others from its neighbour's on, so that the workers do not all make for the
 * same. It leaves alone those of a later job, in which it may have a share of its own to start with. */
static void join_job(tn_thread_pool *pool, int index, tn_watch *watch)
{
    worker *workers = pool->workers;
    uint64_t number = workers[index].last_joined = workers[index].job_number;
    for (int share = index; share < pool->thread_count && workers[share].job_number == number; share++)
        run_share(pool, share, index, watch);
    for (int share = 0; share < index && workers[share].job_number == number; share++)
        run_share(pool, share, index, watch);
}

static void *serve(void *argument)
{
    worker *self = argument;
    tn_thread_pool *pool = self->pool;
    for (wait_for(self, is_needed, false); !pool->is_stopping; wait_for(self, is_needed, false))
        join_job(pool, (int)(self - pool->workers), NULL);
    return NULL;
}

/* ---- The pool ---- */

/* Also in a forked child, which has none of its parent's threads, and may have half of a job. */
static bool start_workers(tn_thread_pool *pool)
{
    pool->generation = tn_process_generation();
    pool->started_count = 1;
    for (int i = 0; i < pool->thread_count; i++) {
        pool->workers[i] = (worker){.pool = pool};
        if (sem_init(&pool->workers[i].alarm, 0, 0) != 0)
            return pool->thread_count == 1;
    }
    for (; pool->started_count < pool->thread_count; pool->started_count++) {
        worker *added = &pool->workers[pool->started_count];
        if (pthread_create(&added->thread, NULL, serve, added) != 0)
            return false;
    }
    return true;
}

tenon_status tn_thread_pool_create(int thread_count, tn_thread_pool **out_pool, tenon_error *error)
{
    *out_pool = NULL;
    tn_thread_pool *pool = tn_allocate_zeroed(sizeof *pool + (size_t)thread_count * sizeof(worker));
    if (!pool)
        return tn_out_of_memory(error);
    pool->thread_count = thread_count;
    if (!start_workers(pool)) {
        tn_thread_pool_free(pool);
        return tn_error(error, TENON_OUT_OF_MEMORY, "cannot start %d threads; ask for fewer", thread_count);
    }
    *out_pool = pool;
    return TENON_OK;
}

void tn_thread_pool_free(tn_thread_pool *pool)
{
    if (pool && pool->generation == tn_process_generation()) {
        pool->is_stopping = true;
        for (int i = 1; i < pool->started_count; i++)
            wake(&pool->workers[i]);
        for (int i = 1; i < pool->started_count; i++)
            pthread_join(pool->workers[i].thread, NULL);
        for (int i = 0; i < pool->thread_count; i++)
            sem_destroy(&pool->workers[i].alarm);
    }
    tn_free(pool);
}

int tn_thread_count(const tn_thread_pool *pool)
{
    return pool->thread_count;
}

/* The last share first, so that whoever starts one finds those below it dealt. Only the caller's own needs a
 * full barrier, which then stands between all the others and its look at who is asleep. */
static void deal_shares(tn_thread_pool *pool, deal dealt)
{
    int64_t each = dealt.task_count / dealt.share_count, longer = dealt.task_count % dealt.share_count;
    uint64_t number = pool->workers[0].job_number + 1;
    atomic_store_explicit(&pool->unfinished, dealt.task_count, memory_order_relaxed);
    for (int share = dealt.share_count - 1; share >= 0; share--) {
        worker *owner = &pool->workers[share];
        int64_t size = each + (share < longer);
        owner->dealt = dealt;
        owner->share_size = size;
        atomic_store_explicit(&owner->unclaimed, size, memory_order_release);
        if (share > 0)
            atomic_store_explicit(&owner->job_number, number, memory_order_release);
    }
    pool->workers[0].job_number = number;
}

static void wait_for_job(tn_thread_pool *pool, tn_watch *watch, unsigned generation)
{
    /* A cancel check that forks leaves the child with no workers to wait for. */
    while (!job_is_done(pool->workers)) {
        bool may_yet_cancel = watch && watch->is_on && !tn_is_cancelled(watch, 0);
        if (tn_process_generation() != generation)
            return;
        wait_for(pool->workers, job_is_done, may_yet_cancel);
    }
}

void tn_watched_parallel_for(tn_thread_pool *pool, tn_watch *watch, int64_t task_count, tn_task *task,
                             void *job)
{
    unsigned generation = tn_process_generation();
    if (!pool || task_count <= 1 || pool->thread_count == 1 || is_dropped(watch) ||
        atomic_exchange(&pool->taken_in, generation) == generation) {
        for (int64_t index = 0; index < task_count && !is_dropped(watch); index++)
            task(job, index, 0);
        return;
    }
    if (pool->generation != generation)
        start_workers(pool); /* however many start, they do the same tasks */

    deal_shares(pool, (deal){task, job, task_count, (int)tn_min(task_count, pool->started_count)});
    join_job(pool, 0, watch);
    wait_for_job(pool, watch, generation);
    if (tn_process_generation() == generation)
        atomic_store_explicit(&pool->taken_in, 0, memory_order_release);
}

void tn_parallel_for(tn_thread_pool *pool, int64_t task_count, tn_task *task, void *job)
{
    tn_watched_parallel_for(pool, NULL, task_count, task, job);
}
