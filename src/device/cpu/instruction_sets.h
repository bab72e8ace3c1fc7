/* The instruction sets that the CPU's routines are compiled for. */
#ifndef TN_DEVICE_CPU_INSTRUCTION_SETS_H
#define TN_DEVICE_CPU_INSTRUCTION_SETS_H

#include "device/cpu/blocks.h"
#include "device/cpu/heavy.h"

typedef struct tn_instruction_set {
    const char *name;
    const tn_block_routines *blocks;
    const tn_heavy_routines *heavy;
    const tn_dot_routines *dots;
} tn_instruction_set;

#define TN_MAX_INSTRUCTION_SETS 6

/* Lists those that this processor has, the best first, and returns how many. */
int tn_find_instruction_sets(tn_instruction_set out_sets[TN_MAX_INSTRUCTION_SETS]);

#endif
