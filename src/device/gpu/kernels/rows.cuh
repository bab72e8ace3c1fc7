/* Sharing a row among threads, and combining what they find in an order that never varies. */

/* The threads of a block that share a row: size() of them, whose numbers are spacing() apart. With a spacing
 * of 1 a warp reads along a row; with more, up to a warp's width, it reads across rows. */
struct row_team {
    u32 size_log2, spacing_log2;

    DEVICE u32 size() const
    {
        return 1u << size_log2;
    }
    DEVICE u32 spacing() const
    {
        return 1u << spacing_log2;
    }
    DEVICE u32 member() const
    {
        return threadIdx.x >> spacing_log2 & (size() - 1);
    }
    DEVICE u32 rows_per_block() const
    {
        return blockDim.x >> size_log2;
    }

    DEVICE u32 row_in_block() const
    {
        return threadIdx.x >> (size_log2 + spacing_log2) << spacing_log2 | (threadIdx.x & (spacing() - 1));
    }
};

/* Rows that are too few to fill the GPU are split into parts, each for a team in another block. The kernel is
 * then launched once for each phase. It leaves that phase's partial results in memory, and combines those of
 * the earlier phases. */
struct row_split {
    u32 parts_log2;
    u32 busy_log2; /* the parts that this launch has work for: all, or just the first */
    i64 phase;
    u64 *partials;

    DEVICE bool passes_in(int own_phase) const
    {
        return parts_log2 == 0 || phase == own_phase;
    }
    DEVICE bool stops_after(int own_phase) const
    {
        return parts_log2 > 0 && phase == own_phase;
    }

    /* `result` numbers the reductions of all rows. */
    template <class T> DEVICE T &partial(count_t result, u32 part) const
    {
        return *(T *)(partials + (result << parts_log2) + part);
    }
};

/* ---- Reductions ---- */

/* A word for each thread, if teams span warps. */
extern __shared__ u64 partial_results[];

template <class T> DEVICE T larger(T a, T b)
{
    return do_max(a, b);
}

/* Combines the values of the threads whose numbers differ in the bits from `mask` up to `end`. */
template <class T, T combine(T, T)> DEVICE T reduce_in_warp(T value, u32 mask, u32 end)
{
#pragma unroll 1
    for (; mask < min(end, WARP_THREADS); mask *= 2) {
        /* Both threads take the operands in one order, or they could disagree on the sign of a zero. */
        T other = exchange(value, mask);
        bool is_second = threadIdx.x & mask;
        value = combine(is_second ? other : value, is_second ? value : other);
    }
    return value;
}

/* Combines the members' values, and gives each of them the result. The whole block must call it. */
template <class T, T combine(T, T)> DEVICE T reduce(row_team team, T value)
{
    u32 span = team.size() << team.spacing_log2;
    value = reduce_in_warp<T, combine>(value, team.spacing(), span);
    if (span <= WARP_THREADS)
        return value;

    T *partials = (T *)partial_results;
    __syncthreads();
    partials[threadIdx.x] = value;
    __syncthreads();

    /* The members in each warp share out the warps' results, and combine them as they did their own. Each
     * reads the copy in its own lane's bank. */
    u32 warps = span / WARP_THREADS, members = WARP_THREADS >> team.spacing_log2;
    u32 lane = threadIdx.x % WARP_THREADS, warp = lane >> team.spacing_log2 & (warps - 1);
    partials += (threadIdx.x & ~(span - 1)) + lane;
    value = partials[warp * WARP_THREADS];
#pragma unroll 1
    for (warp += members; warp < warps; warp += members)
        value = combine(value, partials[warp * WARP_THREADS]);
    return reduce_in_warp<T, combine>(value, team.spacing(), warps << team.spacing_log2);
}

#if __CUDA_ARCH__ >= 900
/* All the threads of a cluster of BLOCKS, on one row. */
template <u32 BLOCKS> struct cluster_team {
    row_team in_block;
};

template <class T, T combine(T, T), u32 BLOCKS> DEVICE T reduce(cluster_team<BLOCKS> team, T value)
{
    __shared__ T of_block;
    value = reduce<T, combine>(team.in_block, value);
    if (threadIdx.x == 0)
        of_block = value;
    synchronize_cluster();
    value = *in_cluster_block(&of_block, threadIdx.x % BLOCKS);
    synchronize_cluster(); /* no block may leave, or write again, while another reads */
    return reduce_in_warp<T, combine>(value, 1, BLOCKS);
}
#endif

/* ---- Exponentials of x - max(x) ---- */

constexpr f32 LOG2_E = 1.44269504f;

/* Rounding x·log2(e) costs up to |x| units in the last place of exp(x). In a sum whose largest term is 1,
 * that is less than one unit of the largest term, since |x|·exp(x) < 1. */
DEVICE f32 exp_for_sum(f32 x)
{
    return quick_exp2(x * LOG2_E);
}

DEVICE f64 exp_for_sum(f64 x)
{
    return exp(x);
}

/* Nor does a 16-bit result show that error. Squaring reaches the subnormal values of bfloat16. */
DEVICE f32 exp_for_half(f32 x)
{
    f32 root = quick_exp2(x * (LOG2_E / 2));
    return root * root;
}

/* A maximum and the sum of exp(x - maximum) are found in one pass, by rescaling the sum whenever the maximum
 * grows. While that is -infinity the sum is 0, and a finite number is subtracted so that it stays 0. */
DEVICE f32 subtrahend(f32 peak)
{
    return larger(peak, __uint_as_float(0xff7fffffu));
}

DEVICE f64 subtrahend(f64 peak)
{
    return larger(peak, __longlong_as_double(0xffefffffffffffffull));
}

template <class T> DEVICE void raise_peak(T &peak, T &sum, T higher)
{
    sum *= exp_for_sum(peak - subtrahend(higher));
    peak = higher;
}

template <class T, int N> DEVICE void add_exponentials(T &peak, T &sum, const T (&x)[N])
{
    T higher = peak;
#pragma unroll
    for (int lane = 0; lane < N; lane++)
        higher = larger(higher, x[lane]);
    raise_peak(peak, sum, higher);

    /* The lanes are summed first, so that a large sum is rounded less often. */
    T terms = exp_for_sum(x[0] - subtrahend(peak));
#pragma unroll
    for (int lane = 1; lane < N; lane++)
        terms += exp_for_sum(x[lane] - subtrahend(peak));
    sum += terms;
}

template <class T> DEVICE void merge_exponentials(T &peak, T &sum, T other_peak, T other_sum)
{
    raise_peak(peak, sum, larger(peak, other_peak));
    raise_peak(other_peak, other_sum, peak);
    sum += other_sum;
}

template <class Team, class T> DEVICE void reduce_exponentials(Team team, T &peak, T &sum)
{
    raise_peak(peak, sum, reduce<T, larger>(team, peak));
    sum = reduce<T, do_add>(team, sum);
}

/* In a row that is all -infinity, each x - maximum is NaN. */
template <class T> DEVICE T finish_exponentials(T peak, T sum, count_t length)
{
    return length > 0 ? sum + (peak - peak) : sum;
}
