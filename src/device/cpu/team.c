#include "device/cpu/team.h"

bool tn_scratch_reserve(tn_scratch *scratch, size_t bytes)
{
    if (scratch->memory && bytes <= scratch->bytes)
        return true;
    tn_scratch_free(scratch);
    /* The slack keeps a sequence that grows by one token from reallocating at every step. */
    bytes += bytes / 8;
    scratch->memory = tn_allocate(bytes);
    scratch->bytes = scratch->memory ? bytes : 0;
    return scratch->memory != NULL;
}

void tn_scratch_free(tn_scratch *scratch)
{
    tn_free(scratch->memory);
    *scratch = (tn_scratch){0};
}
