#include "device/cpu/instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__AARCH64EL__)
#include <sys/auxv.h>
#endif

/* Adds the set `name`, which is `base` or extends it with dot products. */
#define OFFER(name, base, is_available)                                                                   \
    do {                                                                                                  \
        extern const tn_block_routines tn_block_routines_##base;                                          \
        extern const tn_heavy_routines tn_heavy_routines_##base;                                          \
        extern const tn_dot_routines tn_dot_routines_##name;                                              \
        if (is_available)                                                                                 \
            out_sets[count++] = (tn_instruction_set){#name, &tn_block_routines_##base,                    \
                                                     &tn_heavy_routines_##base, &tn_dot_routines_##name}; \
    } while (0)

#ifdef __x86_64__
/* Not every compiler knows this one by name. */
static bool has_avx_vnni(void)
{
    enum { FEATURES = 7, LATER_FEATURES = 1, AVX_VNNI = 1 << 4 };
    unsigned a, b, c, d;
    return __get_cpuid_count(FEATURES, LATER_FEATURES, &a, &b, &c, &d) && a & AVX_VNNI;
}
#endif

int tn_find_instruction_sets(tn_instruction_set out_sets[TN_MAX_INSTRUCTION_SETS])
{
    int count = 0;
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* F16C is older than both */
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    OFFER(avx512bf16, avx512, vnni && __builtin_cpu_supports("avx512bf16"));
    OFFER(avx512vnni, avx512, vnni);
    OFFER(avx512, avx512, avx512);
    OFFER(avxvnni, avx2, avx2 && has_avx_vnni());
    OFFER(avx2, avx2, avx2);
#elif defined(__AARCH64EL__)
    OFFER(neondot, neon, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
    OFFER(neon, neon, true);
#endif
    OFFER(portable, portable, true);
    return count;
}
