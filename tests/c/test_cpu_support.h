/* What the tests of the CPU's routines share: the instruction sets to try, random operands, and a sink that
 * checks how it is called. */
#ifndef TN_TESTS_TEST_CPU_SUPPORT_H
#define TN_TESTS_TEST_CPU_SUPPORT_H

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/integer.h"
#include "device/cpu/instruction_sets.h"
#include "testing.h"

/* Those that this processor has, and then one with no name. */
static inline const tn_instruction_set *instruction_sets(void)
{
    static tn_instruction_set sets[TN_MAX_INSTRUCTION_SETS + 1];
    if (!sets[0].name)
        tn_find_instruction_sets(sets);
    return sets;
}

/* The same, less those that only add instructions for dot products. */
static inline const tn_instruction_set *base_sets(void)
{
    static tn_instruction_set sets[TN_MAX_INSTRUCTION_SETS + 1];
    int count = 0;
    for (const tn_instruction_set *set = instruction_sets(); set->name; set++) {
        if (set->heavy != set[1].heavy)
            sets[count++] = *set;
    }
    return sets;
}

static inline uint64_t random_bits(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 24;
}

static inline int64_t random_between(int64_t low, int64_t high)
{
    return low + (int64_t)((random_bits() >> 8) % (uint64_t)(high - low + 1));
}

static inline bool one_in(int64_t count)
{
    return random_between(1, count) == 1;
}

/* In [-1, 1]. */
static inline double random_real(void)
{
    return (double)random_between(-(1 << 23), 1 << 23) / (1 << 23);
}

static inline tn_dtype random_dtype(void)
{
    return one_in(3) ? one_in(2) ? TN_F16 : TN_BF16 : TN_F32;
}

static inline tn_dtype random_byte_dtype(void)
{
    return one_in(2) ? TN_I8 : TN_U8;
}

/* Random elements that touch an unreadable page at one end, because sanitizers do not see masked loads.
 * Some are moved off it by a byte, to be unaligned. */
typedef struct operand {
    tn_dtype dtype;
    char *data;
    double *values; /* the same elements */
    char *mapping;
    size_t mapped_bytes;
} operand;

static inline void set_element(operand *x, int64_t index, double value)
{
    tn_scalar_store(x->dtype, x->data, index, tn_scalar_cast((tn_scalar){.real = value}, TN_F64, x->dtype));
    x->values[index] = tn_scalar_cast(tn_scalar_load(x->dtype, x->data, index), x->dtype, TN_F64).real;
}

static inline size_t bytes_of(tn_dtype dtype)
{
    return tenon_dtype_size(dtype);
}

static inline operand random_operand(tn_dtype dtype, int64_t count)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), bytes = (size_t)count * bytes_of(dtype);
    size_t usable = (bytes / page + 1) * page, shift = one_in(3);
    operand x = {dtype, .values = calloc((size_t)count + 1, sizeof(double)),
                 .mapped_bytes = usable + 2 * page};
    x.mapping = mmap(NULL, x.mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(x.mapping + page, usable, PROT_READ | PROT_WRITE), 0);
    x.data = x.mapping + page + (one_in(4) ? shift : usable - bytes - shift);
    for (int64_t i = 0; i < count; i++)
        set_element(&x, i, tn_is_float(dtype) ? random_real() : (double)random_between(0, UINT8_MAX));
    return x;
}

static inline void free_operand(operand *x)
{
    munmap(x->mapping, x->mapped_bytes);
    free(x->values);
}

/* What a result should be, and what a routine delivered. */
typedef struct outcome {
    int64_t count;
    double *expected, *tolerance;
    float *actual;
    atomic_int *deliveries;
    bool counts_deliveries, is_integer;
} outcome;

static inline outcome new_outcome(int64_t count)
{
    size_t size = (size_t)tn_max(count, 1);
    return (outcome){count, calloc(size, sizeof(double)), calloc(size, sizeof(double)),
                     calloc(size, sizeof(float)), calloc(size, sizeof(atomic_int))};
}

static inline void free_outcome(outcome *o)
{
    free(o->expected);
    free(o->tolerance);
    free(o->actual);
    free(o->deliveries);
}

static inline void record_tile(void *closure, const tn_tile *tile, int worker)
{
    (void)worker;
    outcome *o = closure;
    for (int64_t row = 0; row < tile->rows; row++) {
        for (int64_t column = 0; column < tile->columns; column++) {
            int64_t index = tile->first + row * tile->pitch + column;
            memcpy(&o->actual[index], &tile->values[row * tile->stride + column], sizeof(float));
            o->deliveries[index]++;
        }
    }
}

/* Either kind of sink, at random. */
static inline tn_sink sink_into(outcome *o)
{
    for (int64_t i = 0; i < o->count; i++) {
        o->actual[i] = 12345;
        o->deliveries[i] = 0;
    }
    o->counts_deliveries = !one_in(3);
    return o->counts_deliveries
               ? (tn_sink){.finish = record_tile, .closure = o}
               : (tn_sink){.data = o->actual, .plain.out = one_in(2) ? (char *)o->actual : NULL};
}

static inline void check_outcome(const outcome *o, const tn_instruction_set *set)
{
    for (int64_t i = 0; i < o->count; i++) {
        int32_t whole;
        memcpy(&whole, &o->actual[i], sizeof whole);
        double expected = o->expected[i], actual = o->is_integer ? (double)whole : o->actual[i];
        bool agrees = isfinite(expected) ? fabs(actual - expected) <= o->tolerance[i]
                      : isnan(expected)  ? isnan(actual)
                                         : actual == expected;
        if (!agrees || o->deliveries[i] != o->counts_deliveries)
            fail_msg("%s: element %lld of %lld is %.9g, not %.9g, after %d deliveries", set->name,
                     (long long)i, (long long)o->count, actual, expected, (int)o->deliveries[i]);
    }
}

/* Pools of several sizes, as a cmocka group's state. */
static const int pool_sizes[] = {1, 3, 16};

static inline int create_pools(void **state)
{
    static tn_thread_pool *pools[TN_COUNT_OF(pool_sizes)];
    *state = pools;
    for (int i = 0; i < TN_COUNT_OF(pool_sizes); i++)
        if (tn_thread_pool_create(pool_sizes[i], &pools[i], NULL) != TENON_OK)
            return -1;
    return 0;
}

static inline int free_pools(void **state)
{
    for (int i = 0; i < TN_COUNT_OF(pool_sizes); i++)
        tn_thread_pool_free(((tn_thread_pool **)*state)[i]);
    return 0;
}

/* A team with no scratch memory yet, so that a routine which claims too little runs over its end. */
static inline tn_team random_team(void **state)
{
    return (tn_team){((tn_thread_pool **)*state)[random_between(0, TN_COUNT_OF(pool_sizes) - 1)]};
}

/* Fills the scratch memory with NaN, which shows in the next result if anything stale is read. */
static inline void spoil_scratch(tn_team *team)
{
    if (team->scratch.memory)
        memset(team->scratch.memory, 0xff, team->scratch.bytes);
}

static inline bool refuse_allocation(size_t bytes)
{
    (void)bytes;
    return false;
}

#endif
