/* One stage of a scan. The lines before this file give `element`, `total`, combine(), IDENTITY, THREADS and
 * STRETCH.
 *
 * A block's threads are [groups, along, across]: `along` of them share a line, and neighbours take
 * neighbouring lines if those are neighbours in memory. They go through a span one tile at a time. */

enum stage : i32 { TOTAL_SPANS, SCAN_TOTALS, SCAN_ELEMENTS };

/* As `scanning` in scan.c. */
struct parameters {
    const element *x; /* [outer, length, inner] */
    element *result;
    total *totals; /* [outer, spans, inner]. While they are scanned, in place, they are the lines */
    i64 lines, length, inner, span, span_count;
    i32 across, along;
    stage now;
};

/* Given each thread's total, gives that of the line before the thread, and moves `so_far` past the tile. */
DEVICE total total_before(const parameters &p, u32 rank, total own, total &so_far)
{
    __shared__ total through[THREADS];
    through[threadIdx.x] = own;
    __syncthreads();
    for (u32 distance = 1; distance < p.along; distance *= 2) {
        if (rank >= distance)
            own = combine(through[threadIdx.x - distance * p.across], own);
        __syncthreads();
        through[threadIdx.x] = own;
        __syncthreads();
    }
    total before = rank > 0 ? combine(so_far, through[threadIdx.x - p.across]) : so_far;
    so_far = combine(so_far, through[threadIdx.x + (p.along - 1 - rank) * p.across]);
    __syncthreads();
    return before;
}

DEVICE void scan_span(const parameters &p, i64 line, i64 span_number, u32 rank)
{
    const bool exists = line < p.lines;
    const i64 outer = line / p.inner, column = line % p.inner, start = outer * p.length * p.inner + column;
    const i64 end = min(p.length, (span_number + 1) * p.span);
    const i64 own_total = (outer * p.span_count + span_number) * p.inner + column;
    total so_far =
        exists && p.now == SCAN_ELEMENTS && span_number > 0 ? p.totals[own_total - p.inner] : IDENTITY;
    for (i64 tile = span_number * p.span; tile < end; tile += p.along * STRETCH) {
        const i64 first = tile + rank * STRETCH, left = exists ? end - first : 0;
        total held[STRETCH];
#pragma unroll
        for (int i = 0; i < STRETCH; i++) {
            i64 at = start + (first + i) * p.inner;
            held[i] = i >= left ? IDENTITY : p.now == SCAN_TOTALS ? p.totals[at] : (total)p.x[at];
        }
#pragma unroll
        for (int i = 1; i < STRETCH; i++)
            held[i] = combine(held[i - 1], held[i]);
        total before = total_before(p, rank, held[STRETCH - 1], so_far);
#pragma unroll
        for (int i = 0; i < STRETCH; i++) {
            i64 at = start + (first + i) * p.inner;
            if (i < left && p.now == SCAN_TOTALS)
                write_global(p.totals + at, combine(before, held[i]));
            else if (i < left && p.now == SCAN_ELEMENTS)
                write_global(p.result + at, (element)combine(before, held[i]));
        }
    }
    if (exists && p.now == TOTAL_SPANS && rank == 0)
        write_global(p.totals + own_total, so_far);
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const parameters *block)
{
    const parameters p = take_arguments(block);
    const u32 lines_in_block = THREADS / p.along, rank = threadIdx.x / p.across % p.along;
    const u32 own_line = threadIdx.x / (p.across * p.along) * p.across + threadIdx.x % p.across;
    const i64 tasks = (p.lines + lines_in_block - 1) / lines_in_block * p.span_count;
    for (i64 task = blockIdx.x; task < tasks; task += gridDim.x)
        scan_span(p, task / p.span_count * lines_in_block + own_line, task % p.span_count, rank);
}
