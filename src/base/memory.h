/* The one source of host memory, so that a test can count allocations or make any of them fail. */
#ifndef TN_BASE_MEMORY_H
#define TN_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

/* A cache line, and the widest vector. */
#define TN_ALIGNMENT 64

#define TN_COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Memory aligned to TN_ALIGNMENT, or NULL. A size of 0 is allowed. */
void *tn_allocate(size_t bytes);
void *tn_allocate_zeroed(size_t bytes);
void tn_free(void *memory);

/* `gate` is asked before each allocation, which fails if it says no. Set it only while no other thread
 * is inside the library; NULL removes it. */
void tn_set_allocation_gate(bool (*gate)(size_t bytes));

#endif
