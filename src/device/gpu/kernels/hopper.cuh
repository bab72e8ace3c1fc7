/* Hopper's asynchronous instructions: barriers in memory, tensor copies, and the products of a warpgroup.
 * Addresses are in shared memory, and operands are of the 16-bit type `element`. */

constexpr u32 WARPGROUP_THREADS = 128;

/* Tells the compiler that a value is the same throughout the warp. */
template <class T> DEVICE T uniform(T value)
{
    return __shfl_sync(0xffffffffu, value, 0);
}

template <int COUNT> DEVICE void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* ---- Barriers and copies ---- */

struct barrier {
    u32 address;

    DEVICE void start(u32 arrivals) const
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() const
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) const
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }

    /* Until the phase of this parity is over. */
    DEVICE void wait(u32 parity) const
    {
        u32 is_over;
        do {
            asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2; "
                         "selp.u32 %0, 1, 0, over; }"
                         : "=r"(is_over)
                         : "r"(address), "r"(parity)
                         : "memory");
        } while (!is_over);
    }
};

/* The whole block must call this between starting its barriers and using them. */
DEVICE void publish_barriers()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
}

struct alignas(64) tensor_map {
    u64 opaque[16];
};

/* Coordinates are innermost first. What lies outside the tensor arrives as zeros, and its bytes count. */
DEVICE void start_box_copy(u32 to, const tensor_map &map, barrier done, i32 x, i32 y, i32 z, i32 w)
{
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
                 "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

/* Both addresses and the length are multiples of 16. */
DEVICE void start_bulk_copy(u32 to, const void *from, u32 bytes, barrier done)
{
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(done.address)
        : "memory");
}

/* ---- Products ---- */

/* An operand whose rows have 128 bytes and the 128-byte swizzle. */
struct shared_matrix {
    u32 word; /* the half of its descriptor that varies */

    DEVICE shared_matrix operator+(u32 bytes) const
    {
        return {word + bytes / 16};
    }

    DEVICE u64 descriptor() const
    {
        constexpr u64 EIGHT_ROWS_APART = 8 * 128 / 16, SWIZZLE = 1;
        return word | EIGHT_ROWS_APART << 32 | SWIZZLE << 62;
    }
};

/* `panel_bytes` leads to the next 64 columns of an operand that is transposed. */
DEVICE shared_matrix matrix_at(u32 address, u32 panel_bytes = 16)
{
    return {(address & 0x3ffff) / 16 | panel_bytes / 16 << 16};
}

/* Keeps the compiler from moving uses of registers that a product reads or writes behind its back. */
template <class T, int COUNT> DEVICE void pin(T (&registers)[COUNT])
{
    UNROLLED_FOR (int i = 0; i < COUNT; i++) {
        if constexpr (is_same<T, f32>)
            asm volatile("" : "+f"(registers[i])::"memory");
        else
            asm volatile("" : "+r"(registers[i])::"memory");
    }
}

DEVICE void open_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Until only the newest `PENDING` commits are unfinished. */
template <int PENDING> DEVICE void wait_for_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* clang-format off */
#define SUMS_8(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), \
                  "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define SUMS_OF_64 SUMS_32(0)
#define SUMS_OF_128 SUMS_32(0), SUMS_32(32)
#define NAMES_OF_64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_OF_128 NAMES_OF_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
                     "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PRODUCT_IN(type, columns, operands, ...)                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type                 \
                 " {" NAMES_OF_##columns "}, " operands ";" : SUMS_OF_##columns : __VA_ARGS__)
#define PRODUCT(...)                                                                                   \
    do {                                                                                               \
        if constexpr (is_same<element, bf16>) PRODUCT_IN("bf16", __VA_ARGS__);                         \
        else PRODUCT_IN("f16", __VA_ARGS__);                                                           \
    } while (false)
/* clang-format on */

/* c[64, COLUMNS] = a[64, 16]·b[COLUMNS, 16]ᵀ, plus c if ADDS. */
template <int COLUMNS, int ADDS> DEVICE void start_product(f32 *c, shared_matrix a, shared_matrix b)
{
    if constexpr (COLUMNS == 64)
        PRODUCT(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a.descriptor()), "l"(b.descriptor()), "n"(ADDS));
    else
        PRODUCT(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a.descriptor()), "l"(b.descriptor()), "n"(ADDS));
}

/* c[64, COLUMNS] += a[64, 16]·b[16, COLUMNS], with a in registers. */
template <int COLUMNS> DEVICE void start_product(f32 *c, const u32 *a, shared_matrix b)
{
    if constexpr (COLUMNS == 64)
        PRODUCT(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                "l"(b.descriptor()));
    else
        PRODUCT(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                "l"(b.descriptor()));
}

/* Other kernels may follow in the same program. */
#undef SUMS_8
#undef SUMS_32
#undef SUMS_OF_64
#undef SUMS_OF_128
#undef NAMES_OF_64
#undef NAMES_OF_128
#undef PRODUCT
#undef PRODUCT_IN
