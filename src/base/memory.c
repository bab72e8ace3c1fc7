#include "base/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* No machine has this much, and sanitizers abort on such requests where the C library returns NULL. */
#define IMPOSSIBLE_BYTES ((size_t)1 << 40)

static bool (*allocation_gate)(size_t bytes);

void tn_set_allocation_gate(bool (*gate)(size_t bytes))
{
    allocation_gate = gate;
}

void *tn_allocate(size_t bytes)
{
    if (bytes >= IMPOSSIBLE_BYTES || (allocation_gate && !allocation_gate(bytes)))
        return NULL;
    bool huge = bytes >= HUGE_PAGE_BYTES;
    void *memory = NULL;
    if (posix_memalign(&memory, huge ? HUGE_PAGE_BYTES : TN_ALIGNMENT, bytes ? bytes : 1) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    /* Huge pages spare a fault per 4 KB at start-up, and TLB misses while streaming weights. */
    if (huge)
        madvise(memory, bytes - bytes % HUGE_PAGE_BYTES, MADV_HUGEPAGE);
#endif
    return memory;
}

void *tn_allocate_zeroed(size_t bytes)
{
    void *memory = tn_allocate(bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void tn_free(void *memory)
{
    free(memory);
}
