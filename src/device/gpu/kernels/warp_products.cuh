/* The instructions that feed tensor cores from Ampere on. Shared memory is given by its 32-bit addresses. */

/* Starts to copy 16 bytes, or to write zeros in their place. */
DEVICE void start_copying(u32 to, const void *from, bool exists)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

/* Reads four matrices of 8 rows of 16 bytes, for which each lane names a row. */
template <bool TRANSPOSES> DEVICE void read_matrices(u32 (&words)[4], u32 row)
{
    if constexpr (TRANSPOSES)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(row)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(row)
                     : "memory");
}

#define MULTIPLY_ADD(shape, type)                               \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
        "{%0, %1, %2, %3};"                                     \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* c += a·b, where c is 16 by 16, and the sums run over 32 bytes of `element`. An f32 counts as a tf32. */
DEVICE void multiply_add(f32 *c, const u32 *a, const u32 *b)
{
#pragma unroll
    for (int half = 0; half < 2; half++, c += 4, b += 2) {
        if constexpr (is_same<element, f32>)
            MULTIPLY_ADD("m16n8k8", "tf32");
        else if constexpr (is_same<element, bf16>)
            MULTIPLY_ADD("m16n8k16", "bf16");
        else
            MULTIPLY_ADD("m16n8k16", "f16");
    }
}

#undef MULTIPLY_ADD
