/* bfloat16 rows times packed bfloat16 weights, on the instruction that multiplies pairs of them. It sums in
 * float32, but takes subnormal numbers for zero.
 *
 * A row's neighbouring elements are pairs as they lie. A panel's rows are interleaved a step at a time. */
#include "device/cpu/dots/routines.h"
#include "device/cpu/isa/product.h"

#ifdef __AVX512BF16__

#define STEP_PAIRS 128
#define MAX_BLOCK_ROWS (16 * TILE_ROWS)

typedef struct bf16_job {
    const tn_gemm *gemm;
    int64_t row_blocks, column_blocks;
    tn_rooms rooms;
    int64_t pairs, sums; /* in a worker's room */
} bf16_job;

TEMPLATE vector add_pair_dots(vector sums, vector_bits left, vector_bits right)
{
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
}

static void interleave(vector_bits *out, const uint16_t *rows, int64_t pairs)
{
    for (int64_t pair = 0; pair < pairs; pair++, rows += 2 * PANEL_WIDTH) {
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            *out++ = (vector_bits)vector_load_bf16(rows + v * LANES) >> 16 |
                     (vector_bits)vector_load_bf16(rows + PANEL_WIDTH + v * LANES);
    }
}

/* Rows from `count` on repeat the last one. */
static void multiply_tile(tn_matrix a, int64_t count, const vector_bits *right, int64_t pairs,
                          uintptr_t ahead, float *out, bool accumulates)
{
    vector sums[TILE_ROWS][TILE_VECTORS];
    const char *left[TILE_ROWS];
    UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
        left[row] = matrix_from(a, tn_min(row, count - 1), 0).data;
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            sums[row][v] =
                accumulates ? vector_load(out + row * DELIVERED_COLUMNS + v * LANES) : vector_zero();
    }
    for (int64_t pair = 0; pair < pairs; pair++, right += TILE_VECTORS) {
        prefetch_to_l2(ahead + (uintptr_t)pair * LINE_BYTES);
        UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
            vector_bits group = repeat_group(left[row] + pair * FLOAT_BYTES);
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                sums[row][v] = add_pair_dots(sums[row][v], group, right[v]);
        }
    }
    UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++)
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            vector_store(out + row * DELIVERED_COLUMNS + v * LANES, sums[row][v]);
}

static void multiply_panel(const bf16_job *job, tn_span rows, int64_t column, float *sums, int worker)
{
    const tn_gemm *gemm = job->gemm;
    vector_bits *right = worker_room(&job->rooms, worker, job->pairs);
    for (int64_t first = 0; first < gemm->k; first += 2 * STEP_PAIRS) {
        int64_t pairs = tn_min((gemm->k - first) / 2, STEP_PAIRS);
        const uint16_t *step = (const uint16_t *)gemm->packed_b + column * gemm->k + first * PANEL_WIDTH;
        interleave(right, step, pairs);
        /* The first tiles each fetch a line of the next step for each pair. */
        uintptr_t next = (uintptr_t)(step + 2 * pairs * PANEL_WIDTH);
        for (int64_t row = 0, tile = 0; row < rows.count; row += TILE_ROWS, tile++)
            multiply_tile(matrix_from(first_matrix(&gemm->a), rows.first + row, first), rows.count - row,
                          right, pairs,
                          next + (uintptr_t)(tn_min(tile, TILE_VECTORS - 1) * pairs * LINE_BYTES),
                          sums + row * DELIVERED_COLUMNS, first > 0);
    }
}

static void multiply_block(void *argument, int64_t index, int worker)
{
    const bf16_job *job = argument;
    const tn_gemm *gemm = job->gemm;
    tn_span rows = even_part(gemm->m, TILE_ROWS, job->row_blocks, index / job->column_blocks);
    tn_span columns = even_part(gemm->n, PANEL_WIDTH, job->column_blocks, index % job->column_blocks);
    float *sums = worker_room(&job->rooms, worker, job->sums);
    for (int64_t first = columns.first, end = first + columns.count; first < end;
         first += DELIVERED_COLUMNS) {
        int64_t count = tn_min(end - first, DELIVERED_COLUMNS);
        for (int64_t column = 0; column < count; column += PANEL_WIDTH)
            multiply_panel(job, rows, first + column, sums + column, worker);
        deliver(&gemm->result,
                (tn_tile){sums, DELIVERED_COLUMNS, rows.first * gemm->n + first, gemm->n, rows.count, count},
                worker);
    }
}

bool tn_multiply_bf16(const tn_gemm *gemm, tn_team *team)
{
    int threads = threads_for(team, (double)gemm->m * (double)gemm->n * (double)gemm->k / 2);
    bf16_job job = {gemm, tn_divide_up(gemm->m, MAX_BLOCK_ROWS),
                    tn_min(threads, tn_divide_up(gemm->n, PANEL_WIDTH))};
    job.pairs = claim_floats(&job.rooms.worker_bytes, STEP_PAIRS, PANEL_WIDTH);
    job.sums = claim_floats(&job.rooms.worker_bytes, MAX_BLOCK_ROWS, DELIVERED_COLUMNS);
    if (!reserve_rooms(&job.rooms, team, threads))
        return false;
    run_tasks(team, threads, job.row_blocks * job.column_blocks, multiply_block, &job);
    return true;
}

#endif
