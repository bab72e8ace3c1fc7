/* One stage of one pass of a stable radix sort. A block is a single warp, which owns `span` neighbouring
 * entries. The passes start from the lowest digit of the rows. */
#include "scatter.cuh"

constexpr u32 DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS, ALL_LANES = 0xffffffffu;

enum stage : i32 { COUNT, SCAN, PLACE };

/* As `sorting` in scatter.c. */
struct parameters {
    const i64 *rows; /* the first pass makes its entries from these */
    const entry *from;
    entry *to;
    count_t *tallies; /* [digit, span], and then a total for each digit */
    i64 count, span, span_count;
    i32 shift;
    stage now;

    DEVICE entry entry_at(count_t i) const
    {
        return shift == 0 ? entry{(count_t)rows[i], i} : from[i];
    }

    DEVICE u32 digit_of(entry e) const
    {
        return e.row >> shift & (DIGITS - 1);
    }

    DEVICE count_t &tally(u32 digit, u32 span_number) const
    {
        return tallies[digit * span_count + span_number];
    }

    DEVICE count_t &total(u32 digit) const
    {
        return tallies[DIGITS * span_count + digit];
    }
};

/* Gives each lane `sum` plus the values of the lanes before it, and adds all the values to `sum`. */
DEVICE count_t sum_before(count_t value, count_t &sum)
{
    count_t through = value;
#pragma unroll
    for (u32 distance = 1; distance < WARP_THREADS; distance *= 2) {
        count_t earlier = __shfl_up_sync(ALL_LANES, through, distance);
        through += threadIdx.x >= distance ? earlier : 0;
    }
    count_t before = sum + through - value;
    sum += __shfl_sync(ALL_LANES, through, WARP_THREADS - 1);
    return before;
}

DEVICE u32 lanes_with(u32 digit, bool exists)
{
    u32 lanes = __ballot_sync(ALL_LANES, exists);
#pragma unroll
    for (u32 bit = 1; bit < DIGITS; bit *= 2) {
        u32 with_bit = __ballot_sync(ALL_LANES, digit & bit);
        lanes &= digit & bit ? with_bit : ~with_bit;
    }
    return lanes;
}

/* Goes through the block's span in order, counting in `next`, and perhaps moves each entry to its count. */
DEVICE void walk_span(const parameters &p, count_t (&next)[DIGITS], bool moves)
{
    const i64 end = min(p.count, (blockIdx.x + 1) * p.span);
    __syncwarp();
    for (i64 first = blockIdx.x * p.span; first < end; first += WARP_THREADS) {
        bool exists = first + threadIdx.x < end;
        entry own = exists ? p.entry_at(first + threadIdx.x) : entry{};
        u32 digit = p.digit_of(own), peers = lanes_with(digit, exists);
        count_t place = next[digit] + __popc(peers & ((1u << threadIdx.x) - 1));
        __syncwarp();
        if (peers >> threadIdx.x == 1)
            next[digit] = place + 1;
        if (exists && moves)
            p.to[place] = own;
        __syncwarp();
    }
}

extern "C" __global__ void __launch_bounds__(WARP_THREADS) KERNEL(const parameters *block)
{
    __shared__ count_t next[DIGITS];
    const parameters p = take_arguments(block);
    count_t sum = 0;
    if (p.now == SCAN) { /* a block for each digit */
        for (u32 span = threadIdx.x; span - threadIdx.x < p.span_count; span += WARP_THREADS) {
            count_t before = sum_before(span < p.span_count ? p.tally(blockIdx.x, span) : 0, sum);
            if (span < p.span_count)
                p.tally(blockIdx.x, span) = before;
        }
        if (threadIdx.x == 0)
            p.total(blockIdx.x) = sum;
        return;
    }
#pragma unroll
    for (u32 first = 0; first < DIGITS; first += WARP_THREADS) {
        u32 digit = first + threadIdx.x;
        next[digit] = p.now == PLACE ? sum_before(p.total(digit), sum) + p.tally(digit, blockIdx.x) : 0;
    }
    walk_span(p, next, p.now == PLACE);
    for (u32 digit = threadIdx.x; p.now == COUNT && digit < DIGITS; digit += WARP_THREADS)
        p.tally(digit, blockIdx.x) = next[digit];
}
