/* Combines the values of a block's THREADS threads in a fixed order, and gives each of them the result. */
template <class T, T combine(T, T)> DEVICE T reduce_block(T value)
{
    constexpr u32 WARPS = THREADS / WARP_THREADS;
    __shared__ T of_warps[WARPS];
#pragma unroll
    for (u32 mask = 1; mask < WARP_THREADS; mask *= 2)
        value = combine(value, exchange(value, mask));
    __syncthreads();
    if (threadIdx.x % WARP_THREADS == 0)
        of_warps[threadIdx.x / WARP_THREADS] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (u32 warp = 1; warp < WARPS; warp++)
        value = combine(value, of_warps[warp]);
    return value;
}
