/* Up to ROWS vectors of K elements times K by N quantized weights, which are read as they are stored.
 *
 * It is arranged like matvec.cu, with each column's weights adjacent. A *place* is one load of codes from
 * each of a team's columns, and lies within one block, so its sum is scaled only once. There are several
 * instructions for each code, and one warp's arithmetic hides the others' loads.
 *
 * The printed lines before this file (see quantized_matmul.c) also give the namespaces `prologue` and
 * `epilogue`, K, N, THREADS, TEAM, COLUMNS and:
 *
 *     DEPTH         the codes of one column in a place
 *     IS_STAGED     whether there is one vector, which the prologue writes to shared memory
 *     IS_ALIGNED    if not, whether the vectors are whole places that start at multiples of 16 bytes */
#include "block_codes.cuh"

constexpr bool IS_ALONG_K = true;
#include "matvec_teams.cuh"

constexpr u32 PLACES = divide_up(K, DEPTH), STEPS = divide_up(PLACES, TEAM), BLOCKS = divide_up(K, BLOCK);
constexpr u32 PLACE_BYTES = DEPTH * BITS / 8, PIECE = 16 / sizeof(element);

typedef pack<element, PIECE> piece;

struct arguments {
    quantized_weights weights;
    const element *vectors;
    i64 rows, row_stride;
    prologue::parameters of_prologue;
    epilogue::parameters of_epilogue;
};

/* A spare piece follows each place, so that neighbouring threads read different banks. */
struct staged_vector {
    static constexpr u32 PITCH = DEPTH + PIECE;
    element *start;

    DEVICE element *operator+(u32 k) const
    {
        return start + k / DEPTH * PITCH + k % DEPTH;
    }
};

/* The elements from `k` on, with zeros past the last. Rows past the last repeat it. */
DEVICE piece read_vector(const arguments &given, staged_vector staged, u32 row, u32 k)
{
    if constexpr (IS_STAGED) {
        uint4 bits = *(const uint4 *)(staged + k);
        return {{bits.x, bits.y, bits.z, bits.w}};
    }
    const element *start = given.vectors + min(row, (u32)given.rows - 1) * given.row_stride + k;
    if constexpr (IS_ALIGNED)
        return load_pack<PIECE, WHOLE>(start);
    piece x;
    UNROLLED_FOR (u32 i = 0; i < PIECE; i++)
        x.set_bits(i, k + i < K ? read_only((const typename bits_of<sizeof(element)>::type *)start + i) : 0);
    return x;
}

struct in_flight {
    pack<u8, PLACE_BYTES> codes[COLUMNS];
    block_parameters shared[COLUMNS];

    /* Columns and places past the last repeat it. */
    DEVICE void fetch(const quantized_weights &weights, u32 tile, u32 step)
    {
        u32 place = min(step * TEAM + own_member(), PLACES - 1);
        UNROLLED_FOR (u32 i = 0; i < COLUMNS; i++) {
            i64 first_block = (i64)min(tile * TILE + own_column() + i, N - 1) * BLOCKS;
            codes[i] = load_pack<PLACE_BYTES, WHOLE_LAST>(weights.codes + first_block * (BLOCK * BITS / 8) +
                                                          place * PLACE_BYTES);
            shared[i].fetch(weights, first_block + place / (BLOCK / DEPTH));
        }
    }
};

DEVICE void add_place(f32 (&sums)[ROWS][COLUMNS], const in_flight &own, const arguments &given,
                      staged_vector staged, u32 place)
{
    f32 parts[ROWS][COLUMNS] = {};
    UNROLLED_FOR (u32 first = 0; first < DEPTH; first += PIECE) {
        piece x[ROWS];
        UNROLLED_FOR (u32 row = 0; row < ROWS; row++)
            x[row] = read_vector(given, staged, row, place * DEPTH + first);
        UNROLLED_FOR (u32 k = 0; k < PIECE; k++) {
            UNROLLED_FOR (u32 column = 0; column < COLUMNS; column++) {
                f32 weight =
                    centred_code(own.codes[column].words, first + k, own.shared[column].zero_point());
                UNROLLED_FOR (u32 row = 0; row < ROWS; row++)
                    parts[row][column] = fmaf(x[row][k], weight, parts[row][column]);
            }
        }
    }
    UNROLLED_FOR (u32 row = 0; row < ROWS; row++)
        UNROLLED_FOR (u32 column = 0; column < COLUMNS; column++)
            sums[row][column] =
                fmaf(parts[row][column] * MAGNIFICATION, own.shared[column].scale[0], sums[row][column]);
}

extern "C" __global__ void __launch_bounds__(THREADS, IS_STAGED ? 2 : 1) KERNEL(const arguments *block)
{
    __shared__ __align__(16) element memory[IS_STAGED ? PLACES * staged_vector::PITCH : 1];
    const staged_vector staged = {memory};
    admit_next_kernel();
    const quantized_weights weights = block->weights;
    in_flight next;
    next.fetch(weights, blockIdx.x, 0);
    const arguments &given = await_earlier_kernels(block);

    if constexpr (IS_STAGED) {
        prologue::fill(given.of_prologue, staged);
        if (K + threadIdx.x < PLACES * DEPTH)
            *(staged + (K + threadIdx.x)) = element{};
        __syncthreads();
    }

    for (u32 tile = blockIdx.x; tile < TILES; tile += gridDim.x) {
        f32 sums[ROWS][COLUMNS] = {};
#pragma unroll 1
        for (u32 step = 0; step < STEPS; step++) {
            u32 place = step * TEAM + own_member();
            if (PLACES % TEAM == 0 || place < PLACES)
                add_place(sums, next, given, staged, place);
            bool is_last = step == STEPS - 1;
            if (!is_last || tile + gridDim.x < TILES)
                next.fetch(weights, is_last ? tile + gridDim.x : tile, is_last ? 0 : step + 1);
        }
        UNROLLED_FOR (u32 row = 0; row < ROWS; row++)
            if (row == 0 || row < given.rows)
                finish_tile(given.of_epilogue, row, tile, sums[row]);
    }
}
