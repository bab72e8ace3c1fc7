/* Floats times weights of a few bits, which are never stored as floats. A row or two read the codes as they
 * stream past. More rows share the dequantizing of one step of a block, as an ordinary product. */
#include "device/cpu/isa/block_gemm.h"

#include "device/cpu/isa/product.h"
#include "device/cpu/isa/routines.h"

#define MOST_STREAMED_ROWS 2

/* Zero points come off a block's finished sum. That would make NaN of an infinity, or of a sum that
 * overflows. */
#define GREATEST_STREAMED 0x1p100f

/* A code is masked where it lies in its half of a word, which leaves it too large by a power of two. The
 * row's element has been made that much smaller. */
#define HALF_WORD_BITS 16

/* ---- Many rows ---- */

static tn_matrix locate_rows(const void *source, const tn_product_block *block, tn_span step, char *room)
{
    (void)room;
    return matrix_from(first_matrix(&((const tn_block_gemm *)source)->a), block->rows.first, step.first);
}

static void dequantize_step(const void *source, const tn_product_block *part, tn_span step, float *panels,
                            int64_t panel_stride)
{
    const tn_block_gemm *gemm = source;
    const int bits = gemm->bits, word_shift = __builtin_ctz(WORD_BITS / bits);
    for (int64_t column = 0; column < part->columns.count; column += LANES) {
        block_columns c = block_columns_at(gemm, part->columns.first + column);
        float *out = panels + column / PANEL_WIDTH * panel_stride + column % PANEL_WIDTH;
        for (int64_t row = step.first, block = row / gemm->block_size; row < step.first + step.count;
             block++) {
            vector scales = load_scales(&c, block, 0), zeros = load_zero_points(&c, block, 0);
            for (int64_t end = tn_min(step.first + step.count, (block + 1) * gemm->block_size); row < end;
                 row++, out += PANEL_WIDTH) {
                vector_bits codes = load_words(&c, row >> word_shift, 0) >> (row * bits & (WORD_BITS - 1)) &
                                    ((1u << bits) - 1);
                vector_store(out, (__builtin_convertvector((vector_integers)codes, vector) - zeros) * scales);
            }
        }
    }
}

static bool multiply_dequantized(const tn_block_gemm *gemm, tn_team *team)
{
    tn_product product = {
        1, gemm->m, gemm->n, gemm->k, gemm, locate_rows, .pack_b = dequantize_step, .result = gemm->result};
    return tn_run_product(&product, team);
}

/* ---- Few rows ---- */

typedef struct streaming_job {
    const tn_block_gemm *gemm;
    int64_t parts;
    const float *rows;   /* [m, block, block size], shrunk for their codes */
    const float *totals; /* [m, block], of the rows as they were */
} streaming_job;

TEMPLATE void stream_panel(int bits, const tn_block_gemm *gemm, const float *row, const float *totals,
                           int64_t column, float *out)
{
    block_columns c = block_columns_at(gemm, column);
    int64_t block_words = gemm->block_size * bits / WORD_BITS;
    vector results[TILE_VECTORS] = {{0}};
    for (int64_t block = 0, word = 0; block < gemm->blocks; block++) {
        vector sums[TILE_VECTORS][2] = {{{0}}};
        fetch_scales_ahead(&c, block);
        for (int64_t end = word + block_words; word < end; word++, row += WORD_BITS / bits) {
            fetch_words_ahead(&c, word);
            UNROLLED_FOR (int bit = 0; bit < HALF_WORD_BITS; bit += bits) {
                UNROLLED_FOR (int half = 0; half < 2; half++) {
                    vector element = vector_of(row[(half * HALF_WORD_BITS + bit) / bits]);
                    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) {
                        vector_bits codes =
                            load_words(&c, word, v) >> half * HALF_WORD_BITS & ((1u << bits) - 1) << bit;
                        sums[v][half] = vector_multiply_add(
                            __builtin_convertvector((vector_integers)codes, vector), element, sums[v][half]);
                    }
                }
            }
        }
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) {
            vector centred = vector_multiply_add(load_zero_points(&c, block, v), vector_of(-totals[block]),
                                                 sums[v][0] + sums[v][1]);
            results[v] = vector_multiply_add(centred, load_scales(&c, block, v), results[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
        vector_store(out + v * LANES, results[v]);
}

static void stream_part(void *argument, int64_t index, int worker)
{
    const streaming_job *job = argument;
    const tn_block_gemm *gemm = job->gemm;
    tn_span columns = even_part(gemm->n, PANEL_WIDTH, job->parts, index);
    _Alignas(TN_ALIGNMENT) float sums[MOST_STREAMED_ROWS][STREAMED_COLUMNS];
    for (int64_t first = columns.first, end = first + columns.count; first < end; first += STREAMED_COLUMNS) {
        int64_t count = tn_min(end - first, STREAMED_COLUMNS);
        for (int64_t column = 0; column < count; column += PANEL_WIDTH) {
            for (int64_t i = 0; i < gemm->m; i++) {
                const float *row = job->rows + i * gemm->blocks * gemm->block_size,
                            *totals = job->totals + i * gemm->blocks;
                switch (gemm->bits) {
                case 2: stream_panel(2, gemm, row, totals, first + column, sums[i] + column); break;
                case 4: stream_panel(4, gemm, row, totals, first + column, sums[i] + column); break;
                default: stream_panel(8, gemm, row, totals, first + column, sums[i] + column); break;
                }
            }
        }
        deliver(&gemm->result, (tn_tile){sums[0], STREAMED_COLUMNS, first, gemm->n, gemm->m, count}, worker);
    }
}

static bool multiply_streaming(const tn_block_gemm *gemm, tn_team *team)
{
    int64_t length = gemm->blocks * gemm->block_size;
    int threads = threads_for(team, (double)gemm->n * (double)length * 2);
    tn_rooms rooms = {0};
    int64_t row_room = claim_floats(&rooms.shared_bytes, gemm->m, length),
            total_room = claim_floats(&rooms.shared_bytes, gemm->m, gemm->blocks);
    if (!reserve_rooms(&rooms, team, threads))
        return false;
    float *rows = shared_room(&rooms, row_room), *totals = shared_room(&rooms, total_room);
    tn_matrix a = first_matrix(&gemm->a);
    memset(rows, 0, (size_t)(gemm->m * length * FLOAT_BYTES));
    tn_copy_matrix(rows, length, &a, gemm->m, gemm->k);

    vector greatest = vector_zero();
    for (int64_t i = 0; i < gemm->m * length; i += LANES)
        greatest = vector_max(vector_abs(vector_load(rows + i)), greatest);
    if (vector_any(vector_less(vector_of(GREATEST_STREAMED), greatest)))
        return multiply_dequantized(gemm, team);

    float shrinking[TN_BLOCK_SIZE_UNIT];
    for (int i = 0; i < TN_BLOCK_SIZE_UNIT; i++)
        shrinking[i] = 1.0f / (float)(1 << i * gemm->bits % HALF_WORD_BITS);
    for (int64_t block = 0; block < gemm->m * gemm->blocks; block++) {
        vector total = vector_zero();
        for (int64_t i = block * gemm->block_size; i < (block + 1) * gemm->block_size; i += LANES) {
            total += vector_load(rows + i);
            vector_store(rows + i, vector_load(rows + i) * vector_load(shrinking + i % TN_BLOCK_SIZE_UNIT));
        }
        totals[block] = vector_sum_lanes(total)[0];
    }
    streaming_job job = {gemm, tn_min(threads, tn_divide_up(gemm->n, PANEL_WIDTH)), rows, totals};
    run_tasks(team, threads, job.parts, stream_part, &job);
    return true;
}

bool tn_run_block_gemm(const tn_block_gemm *gemm, tn_team *team)
{
    if (gemm->m == 0 || gemm->n == 0)
        return true;
    return gemm->m <= MOST_STREAMED_ROWS ? multiply_streaming(gemm, team) : multiply_dequantized(gemm, team);
}
