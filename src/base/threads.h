/* The thread pool that every CPU kernel shares. */
#ifndef TN_BASE_THREADS_H
#define TN_BASE_THREADS_H

#include "base/cancel.h"

#define TN_MAX_THREADS 256

typedef struct tn_thread_pool tn_thread_pool;

/* The cores that the calling thread may run on, or fewer if a container's quota allows less. It reads files.
 */
int tn_core_count(void);

/* A pool of `thread_count` workers, counting the thread that hands it a job. */
tenon_status tn_thread_pool_create(int thread_count, tn_thread_pool **out_pool, tenon_error *error);
void tn_thread_pool_free(tn_thread_pool *pool);
int tn_thread_count(const tn_thread_pool *pool);

/* `worker` is below the pool's thread count, and no two tasks of one job run at once with the same. */
typedef void tn_task(void *job, int64_t index, int worker);

/* Runs task(job, 0 .. task_count - 1) and waits for them all. Worker w prefers the wth of as many even
 * ranges as there are threads, in order, but takes any when it is free: so a result must not depend on
 * `worker` or on the order, and no task may wait for another. If the pool is serving another caller, the
 * calling thread does every task itself. In a forked child, the first job starts the workers again. */
void tn_parallel_for(tn_thread_pool *pool, int64_t task_count, tn_task *task, void *job);

/* The same, but the calling thread looks at `watch` between its tasks and while it waits, and once that is
 * cancelled it drops the tasks that have not begun. A long task should look too. With no pool, the calling
 * thread does every task. */
void tn_watched_parallel_for(tn_thread_pool *pool, tn_watch *watch, int64_t task_count, tn_task *task,
                             void *job);

#endif
