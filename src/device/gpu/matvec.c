/* Which matmuls go to kernels/matvec.cu, and how their columns are shared out. The weights' shape and strides
 * are constants of the source, so layers of one shape share a kernel. */
#include "device/gpu/matvec.h"

#include <inttypes.h>

#include "base/integer.h"
#include "device/gpu/block_function.h"
#include "device/gpu/commands.h"

#define THREADS 512

/* Where each row's weights are adjacent: a tile has at most this many columns, and at least a sector. */
#define WIDEST_STRIP 128
#define SECTOR_BYTES 32

/* The share of the multiprocessors that should have a tile in an average round. */
#define BUSY_PERCENT 85

typedef struct weight_layout {
    int64_t k, n, offset;
    bool is_along_k;
    int64_t line; /* the stride that is not 1 */
} weight_layout;

/* As `arguments` in kernels/matvec.cu. */
typedef struct arguments {
    CUdeviceptr weights, vector;
    int64_t vector_stride;
    uint64_t parameters[2 * TN_GPU_MAX_PARAMETERS]; /* the prologue's, then the epilogue's */
} arguments;

/* False unless it is all constants. Along a side of length 1, a stride means nothing. */
static bool find_layout(tn_sizes *sizes, const tn_operand *b, weight_layout *out)
{
    int rows = b->rank - 2, columns = b->rank - 1;
    const tn_position *position = &b->access.position;
    int64_t k_stride = 0, n_stride = 0;
    if (!tn_size_is_constant(sizes, b->dims[rows], &out->k) ||
        !tn_size_is_constant(sizes, b->dims[columns], &out->n) ||
        !tn_size_is_constant(sizes, position->offset, &out->offset) ||
        (out->k > 1 && !tn_size_is_constant(sizes, position->strides[rows], &k_stride)) ||
        (out->n > 1 && !tn_size_is_constant(sizes, position->strides[columns], &n_stride)))
        return false;
    out->is_along_k = k_stride == 1 || (n_stride != 1 && out->k == 1);
    out->line = out->is_along_k ? n_stride : k_stride;
    return out->is_along_k || n_stride == 1 || out->n == 1;
}

/* The kernel reads its first weights before earlier kernels have ended, so nothing may write them. */
bool tn_gpu_is_matvec(const tn_plan *plan, const tn_step *step)
{
    if (step->kind != TN_STEP_HEAVY || step->node->primitive != TN_MATMUL)
        return false;
    const tn_operand *a = &step->operands[0], *b = &step->operands[1];
    weight_layout layout;
    bool suits = a->dtype != TN_F64 && plan->buffers.items[b->access.buffer].kind == TN_BUFFER_CONSTANT;
    for (int axis = 0; suits && axis < a->rank - 1; axis++)
        suits = tn_size_is(plan->sizes, a->dims[axis], 1);
    return suits && find_layout(plan->sizes, b, &layout) && tn_min(layout.k, layout.n) > 0 &&
           tn_max(layout.k, layout.n) <= TN_GPU_LONGEST_MATVEC_SIDE;
}

static weight_layout layout_of(const tn_plan *plan, const tn_step *step)
{
    weight_layout layout;
    find_layout(plan->sizes, &step->operands[1], &layout);
    return layout;
}

static bool is_staged(const tn_plan *plan, const tn_step *step)
{
    return layout_of(plan, step).k * (int64_t)tenon_dtype_size(step->operands[0].dtype) <=
           TN_GPU_STAGED_BYTES;
}

bool tn_gpu_starts_matvec(const tn_plan *plan, const tn_step *heavy, const tn_kernel *kernel)
{
    return tn_gpu_is_matvec(plan, heavy) && is_staged(plan, heavy) && tn_gpu_suits_one_block(kernel);
}

/* ---- Sharing out the columns ---- */

static int choose_piece(const weight_layout *layout, int element_bytes)
{
    int64_t all_bits = (TN_GPU_PIECE_BYTES / element_bytes) | layout->offset | layout->line |
                       (layout->is_along_k ? layout->k : layout->n);
    return (int)(all_bits & -all_bits);
}

/* Small teams are cheapest to sum, and make wide tiles. They grow until the tiles keep the GPU evenly busy.
 * Then there are as few blocks as take no more rounds, so that all end together. */
static tn_gpu_teams grow_teams(const tn_gpu *gpu, int64_t n, int64_t places, int columns, int team,
                               int largest)
{
    int64_t tiles;
    for (;; team *= 2) {
        tiles = tn_divide_up(n, (int64_t)THREADS / team * columns);
        if (team >= largest || team >= places ||
            100 * tiles >= BUSY_PERCENT * tn_round_up(tiles, gpu->processor_count))
            break;
    }
    return (tn_gpu_teams){team,
                          {(int)tn_divide_up(tiles, tn_divide_up(tiles, gpu->processor_count)), THREADS}};
}

tn_gpu_teams tn_gpu_form_teams_along_k(const tn_gpu *gpu, int64_t n, int64_t places, int columns)
{
    int team = columns;
    while (team < gpu->warp_threads && team < tn_divide_up(places, 4))
        team *= 2;
    return grow_teams(gpu, n, places, columns, team, THREADS);
}

static tn_gpu_teams form_teams(const tn_gpu *gpu, const weight_layout *layout, int piece, int element_bytes)
{
    if (layout->is_along_k)
        return tn_gpu_form_teams_along_k(gpu, layout->n, layout->k / piece, 2);
    return grow_teams(gpu, layout->n, layout->k, piece, THREADS * piece / WIDEST_STRIP,
                      THREADS * piece * element_bytes / SECTOR_BYTES);
}

/* ---- Source ---- */

static const tn_kernel *prologue_of(tn_arena *arena, const tn_plan *plan, const tn_step *step)
{
    if (step->prologue)
        return step->prologue;
    const tn_operand *a = &step->operands[0];
    tn_access vector = {a->access.buffer,
                        {a->access.position.offset, {a->access.position.strides[a->rank - 1]}}};
    tn_size k = tn_size_constant(plan->sizes, tn_size_resolve(plan->sizes, a->dims[a->rank - 1])->example);
    return tn_gpu_plain_kernel(arena, (tn_instruction){TN_DO_LOAD, a->dtype}, k, vector, vector);
}

tn_gpu_matvec_ends tn_gpu_print_matvec_ends(tn_arena *arena, const tn_plan *plan, const tn_step *step)
{
    tn_gpu_point_function prologue =
        tn_gpu_print_block_function(arena, plan, prologue_of(arena, plan, step), "prologue");
    tn_gpu_point_function epilogue =
        tn_gpu_print_point_function(arena, tn_gpu_epilogue_of(arena, plan, step), "epilogue");
    return (tn_gpu_matvec_ends){tn_format(arena, "%s%s", prologue.source, epilogue.source),
                                prologue.parameters, epilogue.parameters};
}

tn_gpu_matvec *tn_gpu_print_matvec(tn_arena *arena, const tn_gpu *gpu, const tn_plan *plan,
                                   const tn_step *step)
{
    tn_dtype dtype = step->operands[0].dtype;
    weight_layout layout = layout_of(plan, step);
    int element_bytes = (int)tenon_dtype_size(dtype), piece = choose_piece(&layout, element_bytes);
    tn_gpu_teams teams = form_teams(gpu, &layout, piece, element_bytes);
    tn_gpu_matvec_ends ends = tn_gpu_print_matvec_ends(arena, plan, step);

    tn_text source = {.arena = arena};
    tn_print(&source, "/* a vector times a matrix */\ntypedef %s element;\n", tn_gpu_type_name(dtype));
    tn_print(&source,
             "constexpr u32 K = %" PRId64 ", N = %" PRId64 ", THREADS = %d, PIECE = %d, TEAM = %d;\n",
             layout.k, layout.n, THREADS, piece, teams.size);
    tn_print(&source, "constexpr i64 LINE = %" PRId64 ";\n", layout.line);
    tn_print(&source, "constexpr bool IS_ALONG_K = %d, IS_STAGED = %d;\n", layout.is_along_k,
             is_staged(plan, step));
    tn_print(&source, "%s#include \"matvec.cu\"\n", ends.source);
    tn_gpu_matvec matvec = {{{tn_text_string(&source)}}, teams.grid, ends};
    return TN_COPY(arena, &matvec, 1);
}

/* ---- Launching ---- */

tenon_status tn_gpu_queue_matvec(tn_gpu_stream *stream, tn_gpu_code *code, tn_gpu_grid grid,
                                 const tn_gpu_matvec_ends *ends, const tn_frame *frame, void *given,
                                 size_t bytes, tenon_error *error)
{
    bool is_short = tn_gpu_fits_32_bits(ends->prologue.kernel, frame->bindings) &&
                    tn_gpu_fits_32_bits(ends->epilogue.kernel, frame->bindings);
    CUfunction function;
    TN_CHECK(tn_gpu_find_code(stream, code, is_short ? TN_INDEX_32 : TN_INDEX_64, 0, &function, error));
    uint64_t *parameters = (uint64_t *)((char *)given + bytes);
    int words = tn_gpu_fill_parameters(stream, &ends->prologue, frame, parameters);
    words += tn_gpu_fill_parameters(stream, &ends->epilogue, frame, parameters + words);
    return tn_gpu_queue_kernel(stream, function, grid, given, bytes + (size_t)words * sizeof(uint64_t),
                               error);
}

tenon_status tn_gpu_launch_matvec(tn_gpu_stream *stream, tn_gpu_matvec *matvec, const tn_step *step,
                                  const tn_frame *frame, tenon_error *error)
{
    const tn_operand *a = &step->operands[0], *b = &step->operands[1];
    arguments given;
    given.weights = tn_gpu_access_address(frame, &b->access, b->dtype);
    given.vector = tn_gpu_access_address(frame, &a->access, a->dtype);
    given.vector_stride = tn_size_value(frame->bindings, a->access.position.strides[a->rank - 1]);
    return tn_gpu_queue_matvec(stream, &matvec->code, matvec->grid, &matvec->ends, frame, &given,
                               offsetof(arguments, parameters), error);
}
