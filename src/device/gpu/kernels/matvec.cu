/* A vector of K elements times K by N weights, where reading the weights is nearly all of the work.
 *
 * There is at most one block to a multiprocessor. It computes the vector into shared memory once, and then
 * takes *tiles* of columns in turn. A *team* of threads shares a few columns, and each member has up to eight
 * *pieces* of weights in flight. A block needs half of the registers, so the next kernel's fits beside it,
 * and loads its first weights while this one ends.
 *
 * The printed lines before this file (see matvec.c) give the namespaces `prologue` and `epilogue`, the type
 * `element`, K, N, THREADS and:
 *
 *     IS_ALONG_K    whether each column's weights are adjacent, and not each row's
 *     LINE          the distance between two such columns or rows
 *     PIECE         the adjacent weights in one load, which divides the lines
 *     TEAM          a power of two
 *     IS_STAGED     whether the vector fits shared memory. If not, it is read where it lies */

struct arguments {
    const element *weights, *vector;
    i64 vector_stride;
    prologue::parameters of_prologue;
    epilogue::parameters of_epilogue;
};

/* A member takes DEPTH neighbouring rows at a time, a *place*, as LOADS pieces. It has RUN places in flight.
 */
constexpr u32 COLUMNS = IS_ALONG_K ? 2 : PIECE, DEPTH = IS_ALONG_K ? PIECE : 1, LOADS = IS_ALONG_K ? 2 : 1;
constexpr u32 PLACES = K / DEPTH, OWN_PLACES = divide_up(PLACES, TEAM);
constexpr u32 STEPS = divide_up(OWN_PLACES, 8 / LOADS), RUN = divide_up(OWN_PLACES, STEPS);

#include "matvec_teams.cuh"

/* Calls visit(i, place) for those of this member's places in a step that exist. */
template <class Visit> DEVICE void for_places(u32 step, Visit visit)
{
    u32 first = step * RUN * TEAM + own_member();
#pragma unroll
    for (u32 i = 0; i < RUN; i++)
        if ((STEPS - 1) * RUN * TEAM + (i + 1) * TEAM <= PLACES || first + i * TEAM < PLACES)
            visit(i, first + i * TEAM);
}

/* Calls visit(i, load, address) for this member's pieces in a step. Columns past the last repeat it. */
template <class Visit> DEVICE void for_pieces(const element *weights, u32 tile, u32 step, Visit visit)
{
    constexpr i64 PLACE_STRIDE = IS_ALONG_K ? PIECE : LINE, COLUMN_STRIDE = IS_ALONG_K ? LINE : 1;
    weights += (step * RUN * TEAM + own_member()) * PLACE_STRIDE;
    for_places(step, [&](u32 i, u32) {
#pragma unroll
        for (u32 load = 0; load < LOADS; load++) {
            u32 column = min(tile * TILE + own_column() + load, N - COLUMNS / LOADS);
            visit(i, load, weights + column * COLUMN_STRIDE + i * TEAM * PLACE_STRIDE);
        }
    });
}

struct in_flight {
    pack<element, PIECE> pieces[RUN][LOADS];

    DEVICE void fetch(const element *weights, u32 tile, u32 step)
    {
        for_pieces(weights, tile, step, [&](u32 i, u32 load, const element *address) {
            pieces[i][load] = load_pack<PIECE, WHOLE_LAST>(address);
        });
    }
};

struct alignas(DEPTH * sizeof(element)) staged_place {
    element values[DEPTH];
};

DEVICE pack<element, DEPTH> vector_at(const arguments &given, const staged_place *staged, u32 place)
{
    pack<element, DEPTH> x;
    if constexpr (IS_STAGED) {
        typedef typename bits_of<x.BYTES>::type bits;
        bits loaded = *(const bits *)(staged + place);
        memcpy(x.words, &loaded, sizeof loaded);
    } else {
        typedef typename bits_of<sizeof(element)>::type bits;
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++)
            x.set_bits(k, read_only((const bits *)given.vector + (place * DEPTH + k) * given.vector_stride));
    }
    return x;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) KERNEL(const arguments *block)
{
    __shared__ staged_place staged[IS_STAGED ? PLACES : 1];
    admit_next_kernel();
    const element *weights = block->weights;
    in_flight next;
    next.fetch(weights, blockIdx.x, 0);
    const arguments &given = await_earlier_kernels(block);

    if constexpr (IS_STAGED) {
        /* The first weights may have arrived long ago, and the memory should not idle meanwhile. */
        if (STEPS > 1)
            for_pieces(weights, blockIdx.x, 1, [](u32, u32, const element *address) { prefetch(address); });
        prologue::fill(given.of_prologue, (element *)staged);
        __syncthreads();
    }

    for (u32 tile = blockIdx.x; tile < TILES; tile += gridDim.x) {
        f32 sums[COLUMNS] = {};
#pragma unroll 1
        for (u32 step = 0; step < STEPS; step++) {
            for_places(step, [&](u32 i, u32 place) {
                pack<element, DEPTH> x = vector_at(given, staged, place);
#pragma unroll
                for (u32 k = 0; k < DEPTH; k++)
#pragma unroll
                    for (u32 column = 0; column < COLUMNS; column++)
                        sums[column] =
                            fmaf(x[k], next.pieces[i][column % LOADS][IS_ALONG_K ? k : column], sums[column]);
            });
            bool is_last = step == STEPS - 1;
            if (!is_last || tile + gridDim.x < TILES)
                next.fetch(weights, is_last ? tile + gridDim.x : tile, is_last ? 0 : step + 1);
        }
        finish_tile(given.of_epilogue, 0, tile, sums);
    }
}
