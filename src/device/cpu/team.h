/* The threads that a kernel may use, and their scratch memory. Each context has its own team. */
#ifndef TN_DEVICE_CPU_TEAM_H
#define TN_DEVICE_CPU_TEAM_H

#include "base/memory.h"
#include "base/threads.h"

/* Memory that grows to the largest request and is kept, so that a warm run allocates nothing. */
typedef struct tn_scratch {
    char *memory;
    size_t bytes;
} tn_scratch;

/* Makes room for `bytes`, aligned to TN_ALIGNMENT, dropping the contents. False if there is no memory. */
bool tn_scratch_reserve(tn_scratch *scratch, size_t bytes);
void tn_scratch_free(tn_scratch *scratch);

typedef struct tn_team {
    tn_thread_pool *pool;
    tn_scratch scratch; /* for the heavy routine that is running, to divide as it likes */
    tn_watch watch;     /* once it is cancelled, a kernel may leave any of its work undone */
} tn_team;

static inline void tn_share_tasks(tn_team *team, int64_t task_count, tn_task *task, void *job)
{
    tn_watched_parallel_for(team->pool, &team->watch, task_count, task, job);
}

#endif
