/* How a kernel begins. Its arguments are in a block on the device (see commands.h), and from Hopper on, it
 * may start while the kernels before it are still running. */

/* Asks for memory that will be read soon. */
DEVICE void prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Lets the next kernel's blocks start once all of this one's have. */
DEVICE void admit_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Waits until every earlier kernel has ended. Before this, a kernel may read only its arguments and weights,
 * and write nothing. Every kernel must come here, since the next one waits only for it.
 *
 * The assembler may move a read_only() above the wait. Plain loads stay below it, so the addresses of
 * everything but weights are loaded from the result. */
template <class T> DEVICE const T &await_earlier_kernels(const T *arguments)
{
#if __CUDA_ARCH__ >= 900
    constexpr u32 SECTOR_BYTES = 32;
    if (threadIdx.x * SECTOR_BYTES < sizeof(T))
        prefetch((const char *)arguments + threadIdx.x * SECTOR_BYTES);
    asm volatile("griddepcontrol.wait;" : "+l"(arguments)::"memory");
    __builtin_assume(__isGlobal(arguments));
#endif
    return *arguments;
}

/* A kernel's first statement. Copy the result, unless it is large: through a reference, an address is loaded
 * again between the loads that should be in flight together. */
template <class T> DEVICE const T &take_arguments(const T *arguments)
{
    admit_next_kernel();
    return await_earlier_kernels(arguments);
}

/* The same through shared memory, for a kernel that has no registers to hold them. */
template <class T> DEVICE const T &share_arguments(const T *arguments)
{
    constexpr u32 WORDS = sizeof(T) / sizeof(u64);
    __shared__ T copy;
    const u64 *words = (const u64 *)&take_arguments(arguments);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < WORDS; i += blockDim.x)
        ((u64 *)&copy)[i] = words[i];
    __syncthreads();
    return copy;
}
