/* The thread pool, and the locks across a fork. A fault here is often a hang, which an alarm ends. */
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "base/integer.h"
#include "base/memory.h"
#include "base/mutex.h"
#include "base/threads.h"
#include "processes.h"
#include "testing.h"

#define MANY_THREADS 23 /* enough for three levels of waking */
#define MOST_TASKS 200
#define UNTIL_ASLEEP 30 /* milliseconds */

static tn_thread_pool *new_pool(int thread_count)
{
    tn_thread_pool *pool;
    assert_int_equal(tn_thread_pool_create(thread_count, &pool, NULL), TENON_OK);
    return pool;
}

/* ---- Counting tasks ---- */

typedef struct tally {
    int thread_count;
    int runs[MOST_TASKS]; /* not atomic, so that ThreadSanitizer checks the pool's ordering */
    atomic_bool is_in_use[MANY_THREADS], went_wrong;
} tally;

static void count_run(void *job, int64_t index, int worker)
{
    tally *counted = job;
    if (worker >= counted->thread_count ||
        atomic_exchange_explicit(&counted->is_in_use[worker], true, memory_order_relaxed)) {
        counted->went_wrong = true;
        return;
    }
    counted->runs[index]++;
    for (volatile int64_t work = index % 7 * 100; work > 0; work--) {
    }
    atomic_store_explicit(&counted->is_in_use[worker], false, memory_order_relaxed);
}

static bool runs_each_task_once(void *pool)
{
    for (int round = 0; round < 5 * MOST_TASKS; round++) {
        int task_count = round * 37 % MOST_TASKS;
        tally counted = {tn_thread_count(pool)};
        tn_parallel_for(pool, task_count, count_run, &counted);
        for (int i = 0; i < MOST_TASKS; i++) {
            if (counted.went_wrong || counted.runs[i] != (i < task_count))
                return false;
        }
    }
    return true;
}

static void every_task_runs_once(void **state)
{
    (void)state;
    const int thread_counts[] = {1, 2, 3, 16, MANY_THREADS};
    for (int i = 0; i < TN_COUNT_OF(thread_counts); i++) {
        tn_thread_pool *pool = new_pool(thread_counts[i]);
        assert_true(runs_each_task_once(pool));
        tn_thread_pool_free(pool);
    }
}

static void *call_pool(void *pool)
{
    return runs_each_task_once(pool) ? pool : NULL;
}

static void callers_may_share_a_pool(void **state)
{
    (void)state;
    tn_thread_pool *pool = new_pool(3);
    pthread_t callers[4];
    for (int i = 0; i < TN_COUNT_OF(callers); i++)
        assert_int_equal(pthread_create(&callers[i], NULL, call_pool, pool), 0);
    for (int i = 0; i < TN_COUNT_OF(callers); i++) {
        void *result;
        pthread_join(callers[i], &result);
        assert_non_null(result);
    }
    tn_thread_pool_free(pool);
}

/* ---- Who does the work ---- */

typedef struct meeting {
    pthread_barrier_t all;
    pthread_t threads[MANY_THREADS];
} meeting;

static void meet(void *job, int64_t index, int worker)
{
    (void)index;
    meeting *held = job;
    held->threads[worker] = pthread_self();
    pthread_barrier_wait(&held->all);
}

/* Returns only if every worker takes a task. */
static void hold_meeting(tn_thread_pool *pool, meeting *held)
{
    pthread_barrier_init(&held->all, NULL, (unsigned)tn_thread_count(pool));
    tn_parallel_for(pool, tn_thread_count(pool), meet, held);
    pthread_barrier_destroy(&held->all);
}

static void a_job_wakes_every_worker(void **state)
{
    (void)state;
    tn_thread_pool *pool = new_pool(MANY_THREADS);
    for (int round = 0; round < 3; round++) {
        meeting held;
        sleep_for(UNTIL_ASLEEP);
        hold_meeting(pool, &held);
        for (int i = 1; i < MANY_THREADS; i++)
            assert_false(pthread_equal(held.threads[i], held.threads[i - 1]));
    }
    tn_thread_pool_free(pool);
}

static void wait_for_the_rest(void *job, int64_t index, int worker)
{
    (void)worker;
    atomic_int *finished = job;
    while (index == 1 && *finished < MOST_TASKS - 1)
        sleep_for(1);
    ++*finished;
}

static void a_slow_task_holds_up_no_other(void **state)
{
    (void)state;
    tn_thread_pool *pool = new_pool(3);
    atomic_int finished = 0;
    tn_parallel_for(pool, MOST_TASKS, wait_for_the_rest, &finished);
    assert_int_equal(finished, MOST_TASKS);
    tn_thread_pool_free(pool);
}

static atomic_int stalled_count;
static atomic_bool may_go_on;

static void stall(int signal_number)
{
    (void)signal_number;
    stalled_count++;
    while (!may_go_on)
        sleep_for(1);
}

/* A signal's handler keeps some workers away, as a scheduler with no core for them would. */
static void absent_workers_stall_no_job(void **state)
{
    (void)state;
    enum { THREADS = 8, ABSENT = 5 };
    tn_thread_pool *pool = new_pool(THREADS);
    meeting held;
    hold_meeting(pool, &held);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = stall}, NULL);
    for (int i = 1; i <= ABSENT; i++)
        pthread_kill(held.threads[i], SIGUSR1);
    while (stalled_count < ABSENT)
        sleep_for(1);
    assert_true(runs_each_task_once(pool));
    may_go_on = true;
    assert_true(runs_each_task_once(pool));
    tn_thread_pool_free(pool);
}

/* ---- Waiting ---- */

static double processor_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static void keep_the_caller_waiting(void *job, int64_t index, int worker)
{
    meet(job, index, worker);
    if (worker == 1)
        sleep_for(300);
}

/* One thread that spun would use 0.3 s each time. */
static void waiting_uses_no_processor_time(void **state)
{
    (void)state;
    tn_thread_pool *pool = new_pool(4);
    meeting held;
    hold_meeting(pool, &held);
    double start = processor_seconds();
    sleep_for(300);
    assert_true(processor_seconds() - start < 0.03);

    pthread_barrier_init(&held.all, NULL, 4);
    start = processor_seconds();
    tn_parallel_for(pool, 4, keep_the_caller_waiting, &held);
    assert_true(processor_seconds() - start < 0.03);
    pthread_barrier_destroy(&held.all);
    tn_thread_pool_free(pool);
}

/* ---- Cancelling ---- */

typedef struct endless_job {
    tn_watch watch;
    atomic_bool worker_has_begun;
    pid_t child; /* -1 until the check forks */
} endless_job;

/* The caller's task ends at once, so that it has to ask while it waits. */
static void work_until_cancelled(void *argument, int64_t index, int worker)
{
    (void)index;
    endless_job *job = argument;
    if (worker > 0)
        job->worker_has_begun = true;
    while (worker > 0 ? !tn_is_cancelled(&job->watch, worker) : !job->worker_has_begun)
        sleep_for(1);
}

static int has_a_worker_begun(void *job)
{
    return ((endless_job *)job)->worker_has_begun;
}

static int fork_once_a_worker_has_begun(void *argument)
{
    endless_job *job = argument;
    if (job->worker_has_begun && job->child < 0)
        job->child = fork();
    return job->child > 0;
}

static void cancel_endless_job(tn_thread_pool *pool, endless_job *job, int (*check)(void *))
{
    tenon_set_cancel_check(check, job);
    tn_start_watch(&job->watch, true);
    tn_watched_parallel_for(pool, &job->watch, 2, work_until_cancelled, job);
    tenon_set_cancel_check(NULL, NULL);
}

static void a_waiting_caller_cancels_its_workers_and_later_jobs(void **state)
{
    (void)state;
    tn_thread_pool *pool = new_pool(2);
    endless_job job = {0};
    cancel_endless_job(pool, &job, has_a_worker_begun);
    assert_int_equal(tn_watch_status(&job.watch, NULL), TENON_CANCELLED);

    tally counted = {2};
    tn_watched_parallel_for(pool, &job.watch, MOST_TASKS, count_run, &counted);
    tn_start_watch(&job.watch, true);
    tn_watched_parallel_for(pool, &job.watch, MOST_TASKS, count_run, &counted);
    for (int i = 0; i < MOST_TASKS; i++)
        assert_int_equal(counted.runs[i], 1);
    tn_thread_pool_free(pool);
}

static void a_check_that_forks_cancels_the_childs_job(void **state)
{
    (void)state;
    tn_thread_pool *pool = new_pool(2);
    endless_job job = {.child = -1};
    cancel_endless_job(pool, &job, fork_once_a_worker_has_begun);
    if (job.child == 0)
        _exit(tn_watch_status(&job.watch, NULL) != TENON_CANCELLED);
    int status;
    assert_int_equal(waitpid(job.child, &status, 0), job.child);
    assert_int_equal(status, 0);
    tn_thread_pool_free(pool);
}

/* ---- Affinity ---- */

static void the_count_and_the_workers_keep_to_the_affinity(void **state)
{
    (void)state;
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    tn_thread_pool *pool = new_pool(3);
    meeting held;
    hold_meeting(pool, &held);
    assert_int_equal(tn_core_count(), 1);
    for (int i = 0; i < 3; i++) {
        cpu_set_t allowed;
        assert_int_equal(pthread_getaffinity_np(held.threads[i], sizeof allowed, &allowed), 0);
        assert_true(CPU_EQUAL(&allowed, &one));
    }
    assert_true(runs_each_task_once(pool));
    tn_thread_pool_free(pool);
    sched_setaffinity(0, sizeof before, &before);
}

/* ---- Forks ---- */

static bool frees(void *pool)
{
    tn_thread_pool_free(pool);
    return true;
}

static bool works_with_every_thread(void *pool)
{
    hold_meeting(pool, &(meeting){0});
    return runs_each_task_once(pool) && frees(pool);
}

typedef struct paused_job {
    tn_thread_pool *pool;
    sem_t has_started, may_end;
} paused_job;

static void pause_task(void *job, int64_t index, int worker)
{
    (void)index, (void)worker;
    sem_post(&((paused_job *)job)->has_started);
    sem_wait(&((paused_job *)job)->may_end);
}

static void *run_paused_job(void *job)
{
    tn_parallel_for(((paused_job *)job)->pool, MOST_TASKS, pause_task, job);
    return NULL;
}

static void a_child_uses_or_frees_a_pool_that_was_idle_or_in_a_job(void **state)
{
    SKIP_IF_EMULATED();
    (void)state;
#ifdef __SANITIZE_THREAD__
    skip(); /* ThreadSanitizer cannot follow new threads in the child of a process that had several */
#endif
    enum { THREADS = 3 };
    paused_job job = {new_pool(THREADS)};
    hold_meeting(job.pool, &(meeting){0});
    assert_true(holds_in_a_child(frees, job.pool));
    assert_true(holds_in_a_child(works_with_every_thread, job.pool));

    pthread_t caller;
    sem_init(&job.has_started, 0, 0);
    sem_init(&job.may_end, 0, 0);
    assert_int_equal(pthread_create(&caller, NULL, run_paused_job, &job), 0);
    for (int i = 0; i < THREADS; i++)
        sem_wait(&job.has_started);
    assert_true(holds_in_a_child(frees, job.pool));
    assert_true(holds_in_a_child(works_with_every_thread, job.pool));
    for (int i = 0; i < MOST_TASKS; i++)
        sem_post(&job.may_end);
    pthread_join(caller, NULL);
    tn_thread_pool_free(job.pool);
}

typedef struct guarded {
    tn_mutex mutex;
    sem_t is_held, has_forked;
    bool is_half_changed;
} guarded;

static void *change_slowly(void *argument)
{
    guarded *data = argument;
    tn_lock(&data->mutex);
    data->is_half_changed = data->mutex.kind == TN_MUTEX_BRIEF;
    sem_post(&data->is_held);
    if (data->mutex.kind == TN_MUTEX_BRIEF)
        sleep_for(50);
    else
        sem_wait(&data->has_forked);
    data->is_half_changed = false;
    tn_unlock(&data->mutex);
    return NULL;
}

static bool finds_it_whole(void *argument)
{
    guarded *data = argument;
    tn_lock(&data->mutex);
    tn_unlock(&data->mutex);
    tn_mutex_finish(&data->mutex);
    return !data->is_half_changed;
}

static void a_fork_waits_for_a_brief_lock_and_not_for_a_long_one(void **state)
{
    (void)state;
    for (tn_mutex_kind kind = TN_MUTEX_BRIEF; kind <= TN_MUTEX_LONG; kind++) {
        guarded data;
        pthread_t holder;
        tn_mutex_start(&data.mutex, kind);
        sem_init(&data.is_held, 0, 0);
        sem_init(&data.has_forked, 0, 0);
        assert_int_equal(pthread_create(&holder, NULL, change_slowly, &data), 0);
        sem_wait(&data.is_held);
        assert_true(holds_in_a_child(finds_it_whole, &data));
        sem_post(&data.has_forked);
        pthread_join(holder, NULL);
        assert_true(finds_it_whole(&data));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(callers_may_share_a_pool),
        cmocka_unit_test(a_job_wakes_every_worker),
        cmocka_unit_test(a_slow_task_holds_up_no_other),
        cmocka_unit_test(absent_workers_stall_no_job),
        cmocka_unit_test(waiting_uses_no_processor_time),
        cmocka_unit_test(a_waiting_caller_cancels_its_workers_and_later_jobs),
        cmocka_unit_test(a_check_that_forks_cancels_the_childs_job),
        cmocka_unit_test(the_count_and_the_workers_keep_to_the_affinity),
        cmocka_unit_test(a_child_uses_or_frees_a_pool_that_was_idle_or_in_a_job),
        cmocka_unit_test(a_fork_waits_for_a_brief_lock_and_not_for_a_long_one),
    };
    alarm(2 * PATIENCE_SECONDS);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
