/* Sorts on the CPU, a row to a thread.
 *
 * Each element becomes an unsigned key that is smaller the earlier it belongs. Keys go onto a shortlist, and
 * whenever that is full, it is sorted and cut to the count that is wanted. After that only a key that beats
 * the last one kept goes on it, so finding the first few of a long row takes little more than reading it. */
#include "base/integer.h"
#include "device/cpu/cpu.h"

#define FEWEST_SHARED_ELEMENTS 8192
#define MOST_INSERTED_ENTRIES 48
#define DIGIT_BITS 8
#define DIGIT_VALUES (1 << DIGIT_BITS)

typedef struct entry {
    uint64_t key;
    int64_t place;
} entry;

/* Floats of one sign are in the order of their bits. A branch on the sign would often be guessed wrong. */
static inline uint64_t float_key(uint64_t bits, uint64_t sign, uint64_t infinity)
{
    uint64_t magnitude = bits & (sign - 1), negation = 0 - (uint64_t)(bits >= sign);
    return magnitude > infinity ? sign + infinity + 1 : sign + ((magnitude ^ negation) - negation);
}

static inline uint64_t ascending_key(tn_dtype dtype, const char *row, int64_t place)
{
    if (dtype == TN_F32) {
        uint32_t bits;
        memcpy(&bits, row + place * (int64_t)sizeof bits, sizeof bits);
        return float_key(bits, 0x80000000, 0x7f800000);
    }
    uint64_t bits, sign = (uint64_t)1 << 63;
    memcpy(&bits, row + place * (int64_t)sizeof bits, sizeof bits);
    return dtype == TN_F64 ? float_key(bits, sign, 0x7ff0000000000000) : dtype == TN_I64 ? bits ^ sign : bits;
}

/* ---- Two sorts, in both of which equal keys keep their order ---- */

static void sort_by_insertion(entry *entries, int64_t count)
{
    for (int64_t i = 1; i < count; i++) {
        entry own = entries[i];
        int64_t to = i;
        for (; to > 0 && own.key < entries[to - 1].key; to--)
            entries[to] = entries[to - 1];
        entries[to] = own;
    }
}

/* Sorts by each digit in which any keys differ, the lowest first. */
static void sort_by_digits(entry *entries, entry *spare, int64_t count)
{
    uint64_t differing = 0;
    for (int64_t i = 1; i < count; i++)
        differing |= entries[i].key ^ entries[0].key;
    entry *from = entries, *to = spare;
    for (int shift = 0; shift < 64; shift += DIGIT_BITS) {
        if ((differing >> shift) % DIGIT_VALUES == 0)
            continue;
        int64_t starts[DIGIT_VALUES + 1] = {0};
        for (int64_t i = 0; i < count; i++)
            starts[(from[i].key >> shift) % DIGIT_VALUES + 1]++;
        for (int digit = 1; digit < DIGIT_VALUES; digit++)
            starts[digit] += starts[digit - 1];
        for (int64_t i = 0; i < count; i++)
            to[starts[(from[i].key >> shift) % DIGIT_VALUES]++] = from[i];
        entry *filled = to;
        to = from;
        from = filled;
    }
    if (from != entries)
        memcpy(entries, from, (size_t)count * sizeof *entries);
}

/* ---- Rows ---- */

typedef struct sort_job {
    tn_dtype dtype;
    uint64_t flip; /* every bit for a descending order, otherwise none */
    const char *x;
    int64_t *result;
    int64_t rows, length, count, rows_per_task;
    int64_t capacity; /* of a shortlist. Each worker has one, and as much spare room after it */
    entry *shortlists;
} sort_job;

/* The job is a copy, which stores to the shortlist cannot change, so its fields stay in registers. */
static void sort_row(sort_job job, const char *row, entry *shortlist, int64_t *places)
{
    int64_t place = 0, listed = 0;
    for (; place < job.capacity; place++)
        shortlist[listed++] = (entry){ascending_key(job.dtype, row, place) ^ job.flip, place};
    while (true) {
        if (listed <= MOST_INSERTED_ENTRIES)
            sort_by_insertion(shortlist, listed);
        else
            sort_by_digits(shortlist, shortlist + job.capacity, listed);
        if (place == job.length)
            break;
        uint64_t last_kept = shortlist[job.count - 1].key;
        for (listed = job.count; place < job.length && listed < job.capacity; place++) {
            uint64_t key = ascending_key(job.dtype, row, place) ^ job.flip;
            if (key < last_kept)
                shortlist[listed++] = (entry){key, place};
        }
    }
    for (int64_t i = 0; i < job.count; i++)
        places[i] = shortlist[i].place;
}

static void sort_rows(void *argument, int64_t task, int worker)
{
    const sort_job *job = argument;
    int64_t row_bytes = job->length * (int64_t)tenon_dtype_size(job->dtype);
    int64_t end = tn_min((task + 1) * job->rows_per_task, job->rows);
    entry *shortlist = job->shortlists + (job->rows_per_task < job->rows ? worker : 0) * job->capacity * 2;
    for (int64_t row = task * job->rows_per_task; row < end; row++)
        sort_row(*job, job->x + row * row_bytes, shortlist, job->result + row * job->count);
}

bool tn_cpu_sort(tn_cpu_stream *stream, const tn_step *step, const tn_frame *frame)
{
    tn_value node = step->node;
    sort_job job = {.dtype = node->inputs[0]->dtype,
                    .flip = node->attributes.descending ? UINT64_MAX : 0,
                    .result = frame->buffers[step->result],
                    .rows = tn_size_value(frame->bindings, node->dims[0]),
                    .length = tn_size_value(frame->bindings, node->inputs[0]->dims[1]),
                    .count = tn_size_value(frame->bindings, node->dims[1])};
    if (job.rows == 0 || job.count == 0)
        return true;
    job.x = tn_cpu_locate(frame, &step->operands[0]);
    /* A short list takes each newcomer in at once, which keeps the key to beat as hard as it can be. */
    job.capacity = tn_min(job.length, job.count < MOST_INSERTED_ENTRIES / 2 ? job.count + 1 : 2 * job.count);
    job.rows_per_task = tn_divide_up(FEWEST_SHARED_ELEMENTS, job.length);
    int64_t task_count = tn_divide_up(job.rows, job.rows_per_task);
    int64_t workers = task_count > 1 ? tn_thread_count(stream->team.pool) : 1;
    if (!tn_scratch_reserve(&stream->team.scratch, (size_t)(workers * 2 * job.capacity) * sizeof(entry)))
        return false;
    job.shortlists = (entry *)stream->team.scratch.memory;
    tn_share_tasks(&stream->team, task_count, sort_rows, &job);
    return true;
}
