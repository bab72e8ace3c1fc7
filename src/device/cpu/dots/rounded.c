/* Weights of 4 bits times rows that are rounded to int8, so that the dot products are of integers.
 *
 * A row is rounded in *pieces*, each with its own scale: a block, or 32 elements of one. A word of codes has
 * its even ones in the low halves of its bytes, so each 8 elements of a piece are stored evens first. */
#include <float.h>

#include "device/cpu/dots/routines.h"
#include "device/cpu/isa/block_gemm.h"
#include "device/cpu/isa/product.h"

#define LONGEST_PIECE 32
#define WORD_CODES 8

/* Rows that share the unpacking of the codes, with as many columns as the registers then hold. */
#define SHARING_ROWS 4
#define SHARING_VECTORS (TILE_VECTORS == 3 ? 3 : 1)
#define MOST_BLOCK_ROWS (8 * SHARING_ROWS)

typedef struct piece {
    int8_t bytes[LONGEST_PIECE];
    float scale, minus_total; /* of the bytes */
} piece;

typedef struct rounded_job {
    const tn_block_gemm *gemm;
    int64_t piece_size, pieces, block_pieces; /* in a row, and in a block */
    int64_t row_blocks, column_blocks;
    tn_rooms rooms;
    int64_t row_copy, rows, sums; /* in a worker's room */
} rounded_job;

/* ---- Rounding ---- */

/* Of 8 bytes, by swapping the middle two of each four, and then the middle two pairs. */
TEMPLATE void put_evens_first(int8_t *out, const int8_t *bytes)
{
    uint64_t x;
    memcpy(&x, bytes, sizeof x);
    uint64_t change = (x ^ x >> 8) & 0x0000ff000000ff00;
    x ^= change ^ change << 8;
    change = (x ^ x >> 16) & 0x00000000ffff0000;
    x ^= change ^ change << 16;
    memcpy(out, &x, sizeof x);
}

/* A piece with an infinity or a NaN gets a scale of NaN. */
TEMPLATE void round_piece(int size, piece *out, const float *x)
{
    vector greatest = vector_zero(), poison = vector_zero(), total = vector_zero();
    UNROLLED_FOR (int i = 0; i < size; i += LANES) {
        greatest = vector_max(vector_abs(vector_load(x + i)), greatest);
        poison = vector_multiply_add(vector_load(x + i), vector_zero(), poison);
    }
    bool is_finite = !vector_any(vector_is_nan(poison));
    float scale = vector_max_lanes(greatest)[0] / INT8_MAX,
          inverse = is_finite && scale >= FLT_MIN ? 1 / scale : 0;
    int8_t bytes[LONGEST_PIECE];
    UNROLLED_FOR (int i = 0; i < size; i += LANES) {
        vector steps = is_finite ? vector_round(vector_load(x + i) * inverse) : vector_zero();
        vector_store_low_bytes(bytes + i, (vector_bits) __builtin_convertvector(steps, vector_integers));
        total += steps;
    }
    for (int word = 0; word < size; word += WORD_CODES)
        put_evens_first(out->bytes + word, bytes + word);
    out->scale = is_finite ? scale : __builtin_nanf("");
    out->minus_total = -vector_sum_lanes(total)[0];
}

static void round_rows(const rounded_job *job, tn_span rows, piece *out, float *copy)
{
    const tn_block_gemm *gemm = job->gemm;
    int64_t whole = gemm->k / job->piece_size * job->piece_size;
    for (int64_t row = 0; row < rows.count; row++) {
        tn_matrix a = matrix_from(first_matrix(&gemm->a), rows.first + row, 0);
        memset(copy + whole, 0, LONGEST_PIECE * sizeof *copy);
        tn_copy_matrix(copy, 0, &a, 1, gemm->k);
        for (int64_t i = 0; i < job->pieces; i++) {
            if (job->piece_size == LONGEST_PIECE)
                round_piece(LONGEST_PIECE, out++, copy + i * LONGEST_PIECE);
            else
                round_piece(TN_BLOCK_SIZE_UNIT, out++, copy + i * TN_BLOCK_SIZE_UNIT);
        }
    }
}

/* ---- Multiplying ---- */

TEMPLATE void multiply_tile(int rows, int vectors, int piece_words, const rounded_job *job,
                            const piece *pieces, int64_t column, float *out)
{
    const block_columns c = block_columns_at(job->gemm, column);
    const int64_t count = job->pieces, block_pieces = job->block_pieces;
    vector results[SHARING_ROWS][TILE_VECTORS] = {{{0}}};
    for (int64_t at = 0, block = 0, block_end = block_pieces; at < count; at++) {
        vector_bits sums[SHARING_ROWS][TILE_VECTORS] = {{{0}}};
        fetch_scales_ahead(&c, block);
        UNROLLED_FOR (int word = 0; word < piece_words; word++) {
            fetch_words_ahead(&c, at * piece_words + word);
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                UNROLLED_FOR (int v = 0; v < vectors; v++) {
                    vector_bits codes = load_words(&c, at * piece_words + word, v) >> 4 * odd & 0x0f0f0f0f;
                    UNROLLED_FOR (int row = 0; row < rows; row++)
                        sums[row][v] = add_code_dots(
                            sums[row][v], codes,
                            repeat_group(pieces[row * count + at].bytes + word * WORD_CODES + 4 * odd));
                }
            }
        }
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            vector scales = load_scales(&c, block, v), zeros = load_zero_points(&c, block, v);
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                const piece *own = &pieces[row * count + at];
                vector dots = __builtin_convertvector((vector_integers)code_totals(sums[row][v]), vector);
                results[row][v] =
                    vector_multiply_add(vector_multiply_add(zeros, vector_of(own->minus_total), dots),
                                        scales * own->scale, results[row][v]);
            }
        }
        if (at + 1 == block_end) {
            block++;
            block_end += block_pieces;
        }
    }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            vector_store(out + row * STREAMED_COLUMNS + v * LANES, results[row][v]);
}

TEMPLATE void multiply_panel(int piece_words, const rounded_job *job, const piece *pieces, int64_t rows,
                             int64_t column, float *sums)
{
    int64_t row = 0;
    for (; row + SHARING_ROWS <= rows; row += SHARING_ROWS) {
        for (int first = 0; first < PANEL_WIDTH; first += SHARING_VECTORS * LANES)
            multiply_tile(SHARING_ROWS, SHARING_VECTORS, piece_words, job, pieces + row * job->pieces,
                          column + first, sums + row * STREAMED_COLUMNS + first);
    }
    for (; row < rows; row++)
        multiply_tile(1, TILE_VECTORS, piece_words, job, pieces + row * job->pieces, column,
                      sums + row * STREAMED_COLUMNS);
}

/* Each task rounds its rows for itself, which is quicker than waiting for another thread's. */
static void multiply_block(void *argument, int64_t index, int worker)
{
    const rounded_job *job = argument;
    const tn_block_gemm *gemm = job->gemm;
    tn_span rows = even_part(gemm->m, SHARING_ROWS, job->row_blocks, index / job->column_blocks);
    tn_span columns = even_part(gemm->n, PANEL_WIDTH, job->column_blocks, index % job->column_blocks);
    piece *pieces = worker_room(&job->rooms, worker, job->rows);
    float *sums = worker_room(&job->rooms, worker, job->sums);
    const char *words = block_columns_at(gemm, columns.first).words;
    for (int byte = 0; byte < CODES_AHEAD_BYTES; byte += LINE_BYTES)
        prefetch_to_l1((uintptr_t)words + (uintptr_t)byte);
    round_rows(job, rows, pieces, worker_room(&job->rooms, worker, job->row_copy));
    for (int64_t first = columns.first, end = first + columns.count; first < end; first += STREAMED_COLUMNS) {
        int64_t count = tn_min(end - first, STREAMED_COLUMNS);
        for (int64_t column = 0; column < count; column += PANEL_WIDTH) {
            if (job->piece_size == LONGEST_PIECE)
                multiply_panel(LONGEST_PIECE / WORD_CODES, job, pieces, rows.count, first + column,
                               sums + column);
            else
                multiply_panel(TN_BLOCK_SIZE_UNIT / WORD_CODES, job, pieces, rows.count, first + column,
                               sums + column);
        }
        deliver(&gemm->result,
                (tn_tile){sums, STREAMED_COLUMNS, rows.first * gemm->n + first, gemm->n, rows.count, count},
                worker);
    }
}

bool tn_multiply_rounded(const tn_block_gemm *gemm, tn_team *team)
{
    if (gemm->m == 0 || gemm->n == 0)
        return true;
    int threads =
        threads_for(team, (double)(gemm->m + WORK_PER_READ) * (double)gemm->n * (double)gemm->k / 2);
    rounded_job job = {gemm, gemm->block_size % LONGEST_PIECE ? TN_BLOCK_SIZE_UNIT : LONGEST_PIECE};
    job.pieces = tn_divide_up(gemm->k, job.piece_size);
    job.block_pieces = gemm->block_size / job.piece_size;
    job.row_blocks = tn_divide_up(gemm->m, MOST_BLOCK_ROWS);
    job.column_blocks = 1;
    while (job.row_blocks < 4 * threads && job.row_blocks * job.column_blocks % threads &&
           job.column_blocks * PANEL_WIDTH < gemm->n)
        job.column_blocks++;

    int64_t rows = even_part(gemm->m, SHARING_ROWS, job.row_blocks, 0).count;
    job.row_copy = claim_floats(&job.rooms.worker_bytes, 1, gemm->k + LONGEST_PIECE);
    job.rows = claim_bytes(&job.rooms.worker_bytes, rows * job.pieces, sizeof(piece));
    job.sums = claim_floats(&job.rooms.worker_bytes, rows, STREAMED_COLUMNS);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    run_tasks(team, threads, job.row_blocks * job.column_blocks, multiply_block, &job);
    return true;
}
