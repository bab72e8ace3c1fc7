/* The start of every program: types, and all that is particular to NVIDIA's GPUs. INDEX_BITS is set by
 * the compiler's options. Nothing is included, since a machine need not have the toolkit's headers. */

#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

/* These exist only in memory: in a register, their values are held as f32. */
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

/* Offsets and coordinates; and counts of points, which a loop may step past without overflowing. */
#if INDEX_BITS == 32
typedef i32 index_t;
typedef u32 count_t;
#else
typedef i64 index_t;
typedef u64 count_t;
#endif

constexpr u32 WARP_THREADS = 32;

/* The result has the type of `count`. */
template <class T> DEVICE constexpr T divide_up(T count, decltype(+count) each)
{
    return (count + each - 1) / each;
}

DEVICE u32 shared_address(const void *pointer)
{
    return (u32)__cvta_generic_to_shared(pointer);
}

/* The value of the thread whose number differs from this one's by `mask`. The whole warp must call it. */
template <class T> DEVICE T exchange(T value, u32 mask)
{
    return (T)__shfl_xor_sync(0xffffffffu, +value, mask);
}

/* Reads memory that nothing writes while the kernel runs. */
template <class T> DEVICE T read_only(const T *address)
{
    return __ldg(address);
}

/* The compiler cannot tell that an address which was itself loaded is not one of shared memory. */
template <class T> DEVICE void write_global(T *address, T value)
{
    __builtin_assume(__isGlobal(address));
    *address = value;
}

/* These tell the caches that nothing will want the memory again soon. */
template <class T> DEVICE T read_last(const T *address)
{
    return __ldcs(address);
}

template <class T> DEVICE void write_last(T *address, T value)
{
    __stcs(address, value);
}

/* Makes the compiler forget what it has derived from a register, and so not keep that in others. */
DEVICE void forget_derived(u32 &word)
{
    asm volatile("" : "+r"(word));
}

#if __CUDA_ARCH__ >= 900
/* The blocks of a cluster run at once, and can read each other's shared memory. */
#define CLUSTER_OF(blocks) __cluster_dims__(blocks, 1, 1)

DEVICE void synchronize_cluster()
{
    asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
}

template <class T> DEVICE T *in_cluster_block(T *shared, u32 block)
{
    T *there;
    asm("mapa.u64 %0, %1, %2;" : "=l"(there) : "l"(shared), "r"(block));
    return there;
}
#endif

/* Within 2 units in the last place. Results below the normal range are 0. */
DEVICE f32 quick_exp2(f32 x)
{
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* NaN if either is. Zeros of both signs may give either. */
DEVICE f32 larger(f32 a, f32 b)
{
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a != a || a > b ? a : b;
#endif
}

DEVICE f32 widen(f16 x)
{
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE f32 widen(bf16 x)
{
    return __uint_as_float((u32)x.bits << 16);
}

/* These round to nearest even. */
DEVICE void narrow(f16 *to, f32 x)
{
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    to->bits = bits;
}

DEVICE void narrow(bf16 *to, f32 x)
{
    u16 bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    u32 word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    to->bits = bits;
}

/* Rounds two values to T, which is f16 or bf16, in one instruction. `low` is the first in memory. */
template <class T> DEVICE u32 narrow_pair(f32 low, f32 high)
{
#if __CUDA_ARCH__ >= 800
    u32 word;
    if constexpr (is_same<T, f16>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    T first, second;
    narrow(&first, low);
    narrow(&second, high);
    return first.bits | (u32)second.bits << 16;
#endif
}

/* These drop the fraction and saturate. They are not for NaN. */
DEVICE i64 saturate_signed(f32 x)
{
    return __float2ll_rz(x);
}

DEVICE i64 saturate_signed(f64 x)
{
    return __double2ll_rz(x);
}

DEVICE u64 saturate_unsigned(f32 x)
{
    return __float2ull_rz(x);
}

DEVICE u64 saturate_unsigned(f64 x)
{
    return __double2ull_rz(x);
}
