#include "device/gpu/choices.h"

#include <math.h>
#include <string.h>

#include "device/gpu/commands.h"
#include "device/gpu/disk_cache.h"

/* A server that sees ever more sizes must not grow for ever, so a full memory starts again. */
#define MOST_CHOICES 65536

/* A list of repeats is issued, then captured, and from then on replayed, which hides the host's time. */
#define REPEATS 4
#define ROUNDS 5

/* A later method must beat the noise. */
#define WORTHWHILE_SHARE 0.98F

struct tn_gpu_choices {
    pthread_mutex_t mutex;
    tn_arena arena;
    tn_map by_topic[TN_TOPIC_COUNT];

    tn_disk_cache disk;
    tn_digest identity; /* of the GPU and its libraries */
};

tenon_status tn_gpu_open_choices(tn_gpu *gpu, tenon_error *error)
{
    struct tn_gpu_choices *choices = gpu->choices = tn_allocate_zeroed(sizeof *choices);
    if (!choices)
        return tn_out_of_memory(error);
    pthread_mutex_init(&choices->mutex, NULL);
    tn_disk_cache_open(&choices->disk);
    size_t version = gpu->cuda.cublasLtGetVersion();
    choices->identity = tn_digest_extend(tn_sha256(&version, sizeof version), gpu->device.description);
    return TENON_OK;
}

void tn_gpu_close_choices(tn_gpu *gpu)
{
    if (!gpu->choices)
        return;
    pthread_mutex_destroy(&gpu->choices->mutex);
    tn_arena_free(&gpu->choices->arena);
    tn_free(gpu->choices);
    gpu->choices = NULL;
}

/* ---- In memory ---- */

bool tn_gpu_recall(tn_gpu *gpu, tn_gpu_question question, tn_gpu_choice *out_choice)
{
    struct tn_gpu_choices *choices = gpu->choices;
    pthread_mutex_lock(&choices->mutex);
    const tn_gpu_choice *known =
        tn_map_get(&choices->by_topic[question.topic], question.problem, question.bytes);
    if (known)
        *out_choice = *known;
    pthread_mutex_unlock(&choices->mutex);
    return known != NULL;
}

typedef struct addition {
    struct tn_gpu_choices *choices;
    tn_gpu_question question;
    tn_gpu_choice *choice;
} addition;

static void add(void *argument)
{
    const addition *job = argument;
    tn_arena *arena = &job->choices->arena;
    tn_map *map = &job->choices->by_topic[job->question.topic];
    const tn_gpu_choice *known = tn_map_get(map, job->question.problem, job->question.bytes);
    if (known)
        *job->choice = *known;
    else
        tn_map_put(arena, map, job->question.problem, job->question.bytes, TN_COPY(arena, job->choice, 1));
}

tenon_status tn_gpu_remember(tn_gpu *gpu, tn_gpu_question question, tn_gpu_choice *choice, tenon_error *error)
{
    struct tn_gpu_choices *choices = gpu->choices;
    pthread_mutex_lock(&choices->mutex);
    if (choices->by_topic[question.topic].count == MOST_CHOICES) {
        tn_arena_free(&choices->arena);
        memset(choices->by_topic, 0, sizeof choices->by_topic);
    }
    tenon_status status = tn_try(&choices->arena, add, &(addition){choices, question, choice}, error);
    pthread_mutex_unlock(&choices->mutex);
    return status;
}

/* ---- Timing ---- */

typedef struct stopwatch {
    CUevent start, end;
    tn_block *result;
} stopwatch;

static tenon_status time_round(tn_gpu_stream *stream, const tn_gpu_contest *contest, int method,
                               const stopwatch *watch, float *out_time, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    const char *action = "time a kernel";
    for (int i = 0; i < REPEATS; i++)
        TN_CHECK(
            contest->queue(stream, contest->closure, method, tn_cuda_address(watch->result->memory), error));
    TN_CHECK(tn_cuda_check(cuda, cuda->cuEventRecord(watch->start, stream->queue), action, error));
    TN_CHECK(tn_gpu_flush(stream, error));
    TN_CHECK(tn_cuda_check(cuda, cuda->cuEventRecord(watch->end, stream->queue), action, error));
    TN_CHECK(tn_gpu_synchronize(stream, error));
    return tn_cuda_check(cuda, cuda->cuEventElapsedTime(out_time, watch->start, watch->end), action, error);
}

static tenon_status time_method(tn_gpu_stream *stream, const tn_gpu_contest *contest, int method,
                                const stopwatch *watch, float *out_time, tenon_error *error)
{
    tenon_status status = TENON_OK;
    *out_time = INFINITY;
    for (int round = 0; round < ROUNDS && status == TENON_OK; round++) {
        float time = INFINITY;
        status = time_round(stream, contest, method, watch, &time, error);
        *out_time = fminf(*out_time, time);
    }
    /* Whatever a failure left queued still writes the result. */
    tn_gpu_synchronize(stream, NULL);
    return status;
}

static tenon_status time_all(tn_gpu_stream *stream, const tn_gpu_contest *contest, stopwatch *watch,
                             int *out_method, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    TN_CHECK(tn_gpu_synchronize(stream, error));
    TN_CHECK(tn_pool_take_exactly(&stream->gpu->device.pool, (size_t)contest->result_bytes, &watch->result,
                                  error));
    TN_CHECK(
        tn_cuda_check(cuda, cuda->cuEventCreate(&watch->start, CU_EVENT_DEFAULT), "create a timer", error));
    TN_CHECK(
        tn_cuda_check(cuda, cuda->cuEventCreate(&watch->end, CU_EVENT_DEFAULT), "create a timer", error));
    float best, time;
    *out_method = 0;
    TN_CHECK(time_method(stream, contest, 0, watch, &best, error));
    for (int method = 1; method < contest->count; method++) {
        if (time_method(stream, contest, method, watch, &time, NULL) == TENON_OK &&
            time < WORTHWHILE_SHARE * best) {
            best = time;
            *out_method = method;
        }
    }
    return TENON_OK;
}

static tenon_status hold(tn_gpu_stream *stream, const tn_gpu_contest *contest, int *out_method,
                         tenon_error *error)
{
    stopwatch watch = {0};
    tenon_status status = time_all(stream, contest, &watch, out_method, error);
    if (watch.start)
        stream->gpu->cuda.cuEventDestroy_v2(watch.start);
    if (watch.end)
        stream->gpu->cuda.cuEventDestroy_v2(watch.end);
    tn_pool_give_back(watch.result);
    return status;
}

/* ---- On disk ---- */

static tn_digest name_of(const struct tn_gpu_choices *choices, tn_gpu_question question)
{
    const tn_digest parts[] = {choices->identity, tn_sha256(&question.topic, sizeof question.topic),
                               tn_sha256(question.problem, question.bytes)};
    return tn_sha256(parts, sizeof parts);
}

tenon_status tn_gpu_find_fastest(tn_gpu_stream *stream, const tn_gpu_contest *contest, int *out_method,
                                 tenon_error *error)
{
    tn_gpu_choice choice = {0};
    if (!tn_gpu_recall(stream->gpu, contest->question, &choice)) {
        const tn_disk_cache *disk = &stream->gpu->choices->disk;
        tn_digest name = name_of(stream->gpu->choices, contest->question);
        bool is_on_disk = tn_disk_cache_find_choice(disk, name, contest->count, &choice.number);
        if (!is_on_disk) {
            TN_CHECK(hold(stream, contest, &choice.number, error));
            /* Another process may have chosen meanwhile. */
            is_on_disk = tn_disk_cache_find_choice(disk, name, contest->count, &choice.number);
        }
        TN_CHECK(tn_gpu_remember(stream->gpu, contest->question, &choice, error));
        if (!is_on_disk)
            tn_disk_cache_add_choice(disk, name, choice.number);
    }
    *out_method = choice.number;
    return TENON_OK;
}
