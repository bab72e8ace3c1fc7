#include "device/gpu/quantized_matmul.h"

#include <assert.h>
#include <inttypes.h>

#include "base/integer.h"
#include "device/gpu/blas.h"
#include "device/gpu/block_function.h"
#include "device/gpu/commands.h"

/* By count of instructions, more rows than this cost as much as dequantizing does. */
#define MOST_DIRECT_ROWS (1 << (TN_GPU_ROW_FORM_COUNT - 1))

/* These share the cost of reading and widening the vector. */
#define TEAM_COLUMNS 4

#define SMALLEST_BLOCK 16
#define LARGEST_BLOCK 4096

/* What is dequantized at a time: little enough to stay in an H100's L2 cache, in whole tiles of the library.
 */
#define CHUNK_BYTES ((int64_t)32 << 20)
#define CHUNK_COLUMNS 256

/* As RUN in kernels/dequantize.cu. */
#define PACKS_PER_THREAD 4

/* As `quantized_weights` in kernels/block_codes.cuh. */
typedef struct weight_addresses {
    CUdeviceptr codes, scales, zero_points;
} weight_addresses;

/* As `arguments` in kernels/quantized_matvec.cu, and in kernels/dequantize.cu. */
typedef struct multiplying {
    weight_addresses weights;
    CUdeviceptr vectors;
    int64_t rows, row_stride;
    uint64_t parameters[2 * TN_GPU_MAX_PARAMETERS]; /* the prologue's, then the epilogue's */
} multiplying;

typedef struct dequantizing {
    weight_addresses weights;
    CUdeviceptr result;
    int64_t pack_count;
} dequantizing;

/* They are constants in a product that is kept. */
static tn_gpu_quantized_matmul read_sizes(tn_sizes *sizes, tn_value node)
{
    const tn_size *dims = node->inputs[TN_BLOCK_CODES]->dims;
    return (tn_gpu_quantized_matmul){.k = tn_size_resolve(sizes, node->inputs[0]->dims[1])->example,
                                     .n = tn_size_resolve(sizes, dims[0])->example,
                                     .blocks = tn_size_resolve(sizes, dims[1])->example,
                                     .block_bytes = tn_size_resolve(sizes, dims[2])->example,
                                     .bits = node->attributes.blocks.bits};
}

static int64_t block_size(const tn_gpu_quantized_matmul *q)
{
    return q->block_bytes * 8 / q->bits;
}

/* The codes of one column that a thread loads at once. */
static int64_t place_depth(const tn_gpu_quantized_matmul *q)
{
    return tn_min(q->block_bytes, TN_GPU_PIECE_BYTES) * 8 / q->bits;
}

static int64_t bytes_of(const tn_operand *operand, int64_t elements)
{
    return elements * (int64_t)tenon_dtype_size(operand->dtype);
}

/* ---- What the passes ask ---- */

bool tn_gpu_keeps_quantized_matmul(tn_sizes *sizes, tn_value node)
{
    if (tn_static_count(sizes, node->inputs[TN_BLOCK_CODES]) <= 0 ||
        !tn_size_resolve(sizes, node->inputs[0]->dims[1])->is_constant)
        return false;
    tn_gpu_quantized_matmul q = read_sizes(sizes, node);
    int64_t block = block_size(&q);
    return node->dtype == TN_F32 && block >= SMALLEST_BLOCK && block <= LARGEST_BLOCK &&
           !(block & (block - 1)) && q.k > 0 && tn_max(q.k, q.n) <= TN_GPU_LONGEST_MATVEC_SIDE;
}

/* The direct kernel reads weights before earlier kernels have ended, and by whole pieces. */
static bool has_fixed_weights(const tn_plan *plan, const tn_step *step)
{
    int64_t offset;
    bool found =
        tn_size_is_constant(plan->sizes, step->operands[TN_BLOCK_CODES].access.position.offset, &offset) &&
        offset % TN_GPU_PIECE_BYTES == 0;
    for (int i = TN_BLOCK_CODES; i < step->operand_count; i++)
        found &= plan->buffers.items[step->operands[i].access.buffer].kind == TN_BUFFER_CONSTANT;
    return found;
}

static tn_size rows_of(const tn_plan *plan, const tn_step *step)
{
    return tn_size_resolve(plan->sizes, step->operands[0].dims[0]);
}

bool tn_gpu_always_multiplies_directly(const tn_plan *plan, const tn_step *step)
{
    return has_fixed_weights(plan, step) && rows_of(plan, step)->high <= MOST_DIRECT_ROWS;
}

/* See staged_vector in the kernel. */
static bool is_staged(const tn_plan *plan, const tn_step *step)
{
    tn_gpu_quantized_matmul q = read_sizes(plan->sizes, step->node);
    int64_t pitch = bytes_of(&step->operands[0], place_depth(&q)) + TN_GPU_PIECE_BYTES;
    return has_fixed_weights(plan, step) && tn_size_is(plan->sizes, rows_of(plan, step), 1) &&
           tn_divide_up(q.k, place_depth(&q)) * pitch <= TN_GPU_STAGED_BYTES;
}

bool tn_gpu_starts_quantized_matmul(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    return is_staged(plan, heavy) && tn_gpu_suits_one_block(kernel);
}

/* ---- Source ---- */

static const char *print_format(tn_arena *arena, const tn_step *step, const tn_gpu_quantized_matmul *q)
{
    bool has_zero_points = step->operand_count > TN_BLOCK_ZERO_POINTS;
    return tn_format(arena,
                     "typedef %s element;\ntypedef %s scale_type;\ntypedef %s zero_type;\n"
                     "constexpr u32 BITS = %d, BLOCK = %" PRId64 ";\nconstexpr bool HAS_ZERO_POINTS = %d;\n",
                     tn_gpu_type_name(step->operands[0].dtype),
                     tn_gpu_type_name(step->operands[TN_BLOCK_SCALES].dtype),
                     tn_gpu_type_name(has_zero_points ? step->operands[TN_BLOCK_ZERO_POINTS].dtype : TN_F32),
                     q->bits, block_size(q), has_zero_points);
}

/* The form for this many rows, which are at most MOST_DIRECT_ROWS. */
static int form_for(int64_t rows)
{
    int form = 0;
    while (1 << form < rows)
        form++;
    return form;
}

static void print_direct_forms(tn_arena *arena, const tn_gpu *gpu, const tn_plan *plan, const tn_step *step,
                               tn_gpu_quantized_matmul *q)
{
    tn_gpu_teams teams =
        tn_gpu_form_teams_along_k(gpu, q->n, tn_divide_up(q->k, place_depth(q)), TEAM_COLUMNS);
    q->ends = tn_gpu_print_matvec_ends(arena, plan, step);
    q->grid = teams.grid;
    const char *common =
        tn_format(arena,
                  "%sconstexpr u32 K = %" PRId64 ", N = %" PRId64 ", DEPTH = %" PRId64
                  ", THREADS = %d, TEAM = %d, COLUMNS = %d;\n"
                  "constexpr bool IS_STAGED = %d;\n%s#include \"quantized_matvec.cu\"\n",
                  print_format(arena, step, q), q->k, q->n, place_depth(q), teams.grid.threads, teams.size,
                  TEAM_COLUMNS, q->is_staged, q->ends.source);
    for (int form = 0; form <= form_for(tn_min(rows_of(plan, step)->high, MOST_DIRECT_ROWS)); form++)
        for (int is_aligned = 0; is_aligned < 2; is_aligned++)
            q->direct[form][is_aligned].kernel.source =
                tn_format(arena,
                          "/* vectors times a quantized matrix */\nconstexpr u32 ROWS = %d;\nconstexpr bool "
                          "IS_ALIGNED = %d;\n%s",
                          1 << form, is_aligned, common);
}

/* A staged vector is always aligned. */
static tn_gpu_code *choose_code(tn_gpu_quantized_matmul *q, int64_t rows, bool is_aligned)
{
    if (rows > MOST_DIRECT_ROWS || !q->direct[0][0].kernel.source)
        return &q->dequantize;
    return &q->direct[form_for(rows)][q->is_staged || (is_aligned && q->k % place_depth(q) == 0)];
}

tn_gpu_quantized_matmul *tn_gpu_prepare_quantized_matmul(tn_arena *arena, const tn_gpu *gpu,
                                                         const tn_plan *plan, const tn_step *step)
{
    tn_gpu_quantized_matmul *q = TN_NEW(arena, tn_gpu_quantized_matmul, 1);
    *q = read_sizes(plan->sizes, step->node);
    q->is_staged = is_staged(plan, step);
    if (has_fixed_weights(plan, step))
        print_direct_forms(arena, gpu, plan, step, q);
    if (!tn_gpu_always_multiplies_directly(plan, step)) {
        bool matched = tn_gpu_match_library_epilogue(plan, step, step->kernel, &q->for_library);
        assert(matched && "the target accepted this epilogue");
        (void)matched;
        q->dequantize.kernel.source =
            tn_format(arena,
                      "/* dequantizing */\n%sconstexpr u32 THREADS = %d;\nconstexpr bool IS_ALIGNED = "
                      "%d;\n#include \"dequantize.cu\"\n",
                      print_format(arena, step, q), TN_GPU_BLOCK_THREADS, has_fixed_weights(plan, step));
    }
    tn_size rows = rows_of(plan, step);
    q->likely = choose_code(q, rows->from_data ? rows->high : rows->example, true);
    return q;
}

/* ---- Launching ---- */

/* A product in one run. */
typedef struct job {
    tn_gpu_quantized_matmul *q;
    const tn_step *step;
    const tn_frame *frame;
    CUdeviceptr vectors;
    int64_t rows, row_stride;
} job;

static CUdeviceptr address_in(const job *j, int input, int64_t element)
{
    if (input >= j->step->operand_count)
        return 0;
    const tn_operand *operand = &j->step->operands[input];
    return tn_gpu_access_address(j->frame, &operand->access, operand->dtype) +
           (CUdeviceptr)bytes_of(operand, element);
}

static weight_addresses weights_from(const job *j, int64_t column)
{
    int64_t block = column * j->q->blocks;
    return (weight_addresses){address_in(j, TN_BLOCK_CODES, block * j->q->block_bytes),
                              address_in(j, TN_BLOCK_SCALES, block),
                              address_in(j, TN_BLOCK_ZERO_POINTS, block)};
}

static tenon_status multiply_directly(tn_gpu_stream *stream, const job *j, tn_gpu_code *code,
                                      tenon_error *error)
{
    const tn_gpu_quantized_matmul *q = j->q;
    multiplying given;
    given.weights = weights_from(j, 0);
    given.vectors = j->vectors;
    given.rows = j->rows;
    given.row_stride = j->row_stride;
    return tn_gpu_queue_matvec(stream, code, q->grid, &q->ends, j->frame, &given,
                               offsetof(multiplying, parameters), error);
}

static tenon_status dequantize_columns(tn_gpu_stream *stream, const job *j, int64_t first, int64_t bytes,
                                       tenon_error *error)
{
    dequantizing given = {weights_from(j, first), tn_cuda_address(stream->working->memory),
                          bytes / TN_GPU_PIECE_BYTES};
    CUfunction function;
    TN_CHECK(tn_gpu_find_code(stream, &j->q->dequantize,
                              given.pack_count > INT32_MAX ? TN_INDEX_64 : TN_INDEX_32, 0, &function, error));
    int64_t work = tn_divide_up(given.pack_count, (int64_t)TN_GPU_BLOCK_THREADS * PACKS_PER_THREAD);
    return tn_gpu_queue_kernel(stream, function, tn_gpu_grid_for(stream->gpu, work, TN_GPU_BLOCK_THREADS),
                               &given, sizeof given, error);
}

static tenon_status multiply_columns(tn_gpu_stream *stream, const job *j, int64_t first, int64_t count,
                                     tenon_error *error)
{
    const tn_gpu_quantized_matmul *q = j->q;
    tn_gpu_library_addresses at = tn_gpu_locate_library_epilogue(&q->for_library, j->frame, first);
    tn_blas_linear layer = {j->step->operands[0].dtype,
                            j->rows,
                            count,
                            q->k,
                            j->vectors,
                            tn_cuda_address(stream->working->memory),
                            j->row_stride,
                            q->blocks * block_size(q),
                            q->n};
    return tn_blas_apply_linear(stream, j->frame->plan, &layer, &q->for_library, &at, error);
}

static tenon_status multiply_by_chunks(tn_gpu_stream *stream, const job *j, tenon_error *error)
{
    const tn_gpu_quantized_matmul *q = j->q;
    int64_t column_bytes = bytes_of(&j->step->operands[0], q->blocks * block_size(q));
    int64_t widest = tn_max(CHUNK_BYTES / column_bytes / CHUNK_COLUMNS, 1) * CHUNK_COLUMNS;
    int64_t width = tn_min(tn_round_up(tn_divide_up(q->n, tn_divide_up(q->n, widest)), CHUNK_COLUMNS), q->n);
    TN_CHECK(tn_gpu_reserve(stream, &stream->working, (size_t)(width * column_bytes), error));
    for (int64_t first = 0; first < q->n; first += width) {
        int64_t count = tn_min(width, q->n - first);
        TN_CHECK(dequantize_columns(stream, j, first, count * column_bytes, error));
        TN_CHECK(multiply_columns(stream, j, first, count, error));
    }
    return TENON_OK;
}

tenon_status tn_gpu_launch_quantized_matmul(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                            tenon_error *error)
{
    const tn_operand *x = &step->operands[0];
    job j = {step->prepared, step, frame, .rows = tn_size_value(frame->bindings, x->dims[0])};
    if (j.rows == 0)
        return TENON_OK;
    j.vectors = address_in(&j, 0, 0);
    j.row_stride = j.rows == 1 ? j.q->k : tn_size_value(frame->bindings, x->access.position.strides[0]);
    bool is_aligned = (j.vectors | (CUdeviceptr)bytes_of(x, j.row_stride)) % TN_GPU_PIECE_BYTES == 0;
    tn_gpu_code *code = choose_code(j.q, j.rows, is_aligned);
    return code == &j.q->dequantize ? multiply_by_chunks(stream, &j, error)
                                    : multiply_directly(stream, &j, code, error);
}
