/* How the kernels that multiply vectors share out N columns. A block takes *tiles* of them in turn, and in a
 * tile, each *team* of TEAM threads has COLUMNS. If IS_ALONG_K, a team has at least as many threads as
 * columns. */

constexpr u32 TEAMS = THREADS / TEAM, TILE = TEAMS * COLUMNS, TILES = divide_up(N, TILE);

/* Neighbouring threads read neighbouring pieces, so a team's members are SPACING apart. */
constexpr u32 SPACING = IS_ALONG_K ? 1 : TEAMS;

DEVICE u32 own_member()
{
    return threadIdx.x / SPACING % TEAM;
}

/* The first of the team's columns, within a tile. */
DEVICE u32 own_column()
{
    return (IS_ALONG_K ? threadIdx.x / TEAM : threadIdx.x % TEAMS) * COLUMNS;
}

/* Adds up the team's sums in a fixed order, and runs the epilogue on them. */
DEVICE void finish_tile(const epilogue::parameters p, u32 row, u32 tile, f32 (&sums)[COLUMNS])
{
    constexpr u32 SPAN = TEAM * SPACING < WARP_THREADS ? TEAM * SPACING : WARP_THREADS;
    constexpr u32 IN_WARP = divide_up(SPAN, SPACING), PARTS = TEAM / IN_WARP;
#pragma unroll
    for (u32 mask = SPACING; mask < SPAN; mask *= 2)
#pragma unroll
        for (u32 column = 0; column < COLUMNS; column++)
            sums[column] += exchange(sums[column], mask);

    u32 column;
    f32 sum;
    if constexpr (IS_ALONG_K && PARTS == 1) {
        column = own_member() < COLUMNS ? own_column() + own_member() : TILE;
        sum = sums[0];
        UNROLLED_FOR (u32 i = 1; i < COLUMNS; i++)
            sum = own_member() == i ? sums[i] : sum;
    } else {
        __shared__ f32 parts[PARTS][TILE];
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < COLUMNS; i++)
            if (own_member() % IN_WARP == 0)
                parts[own_member() / IN_WARP][own_column() + i] = sums[i];
        __syncthreads();
        column = threadIdx.x;
        sum = 0;
#pragma unroll 4
        for (u32 part = 0; column < TILE && part < PARTS; part++)
            sum += parts[part][column];
    }
    if (column < TILE && tile * TILE + column < N)
        epilogue::at(p, (count_t)row * N + (tile * TILE + column), sum);
}
