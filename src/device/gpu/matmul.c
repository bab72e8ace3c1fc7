/* Turns a matmul step into calls of cuBLASLt, which knows one batch axis. Batch axes are merged with the
 * rows and with each other where the strides of the run allow. The longest that is left goes to the
 * library, and the host loops over the others. */
#include "device/gpu/matmul.h"

#include <assert.h>

#include "base/integer.h"
#include "device/gpu/blas.h"
#include "device/gpu/commands.h"

static const tn_kernel *with_zero_product(tn_arena *arena, const tn_kernel *epilogue)
{
    tn_kernel *kernel = TN_COPY(arena, epilogue, 1);
    kernel->instructions = TN_COPY(arena, epilogue->instructions, epilogue->instruction_count);
    for (int i = 0; i < kernel->instruction_count; i++)
        if (kernel->instructions[i].kind == TN_DO_RESULT)
            kernel->instructions[i] = (tn_instruction){TN_DO_CONSTANT, kernel->instructions[i].dtype};
    return kernel;
}

tn_gpu_matmul *tn_gpu_prepare_matmul(tn_arena *arena, const tn_plan *plan, const tn_step *step)
{
    tn_gpu_matmul *matmul = TN_NEW(arena, tn_gpu_matmul, 1);
    bool matched = tn_gpu_match_library_epilogue(plan, step, step->kernel, &matmul->epilogue);
    assert(matched && "the target accepted this epilogue");
    (void)matched;
    tn_size k = step->operands[0].dims[step->operands[0].rank - 1];
    if ((matmul->epilogue.bias || matmul->epilogue.residual) && k->low <= 0)
        matmul->empty_sum = tn_gpu_print_loops(arena, with_zero_product(arena, step->kernel), 0);
    return matmul;
}

/* ---- Launching ---- */

/* Strides are in elements. The residual has the result's. */
typedef struct batch_axis {
    int64_t extent;
    int64_t strides[TN_BLAS_MATRIX_COUNT];
} batch_axis;

typedef struct product {
    tn_blas_problem problem;
    int64_t a_strides[2], b_strides[2]; /* between rows, and between columns */
    int axis_count;
    batch_axis axes[TN_MAX_RANK]; /* innermost first */
    CUdeviceptr addresses[TN_BLAS_MATRIX_COUNT], bias;
    bool tunes;
} product;

static bool continues(const batch_axis *outer, const batch_axis *inner)
{
    for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++)
        if (outer->strides[which] != tn_saturating_multiply(inner->strides[which], inner->extent))
            return false;
    return true;
}

/* Whether the matrices of `axis` can be stacked as more rows of a, against one b. */
static bool stacks_rows(const product *p, const batch_axis *axis)
{
    int64_t stride = axis->strides[TN_BLAS_A];
    if (axis->strides[TN_BLAS_B] != 0)
        return false;
    if (p->problem.m == 1)
        return stride >= p->problem.k && (p->problem.k == 1 || p->a_strides[1] == 1);
    return (p->problem.k == 1 || p->a_strides[1] == 1) &&
           stride == tn_saturating_multiply(p->a_strides[0], p->problem.m);
}

static void add_outer_axis(product *p, batch_axis axis)
{
    if (axis.extent == 1)
        return;
    if (p->axis_count == 0 && stacks_rows(p, &axis)) {
        if (p->problem.m == 1)
            p->a_strides[0] = axis.strides[TN_BLAS_A];
        p->problem.m *= axis.extent;
    } else if (p->axis_count > 0 && continues(&axis, &p->axes[p->axis_count - 1])) {
        p->axes[p->axis_count - 1].extent *= axis.extent;
    } else {
        p->axes[p->axis_count++] = axis;
    }
}

/* The stride along an axis of size 1 means nothing, and is replaced by one that the library accepts. */
static tn_blas_matrix lay_out(int64_t rows, int64_t columns, const int64_t strides[2])
{
    if ((columns == 1 || strides[1] == 1) && (rows == 1 || strides[0] >= columns))
        return (tn_blas_matrix){.transposed = false, .leading = rows == 1 ? columns : strides[0]};
    return (tn_blas_matrix){.transposed = true, .leading = columns == 1 ? rows : strides[1]};
}

/* Removes the longest axis that the library can take, which needs strides that are not negative. */
static batch_axis take_library_axis(product *p)
{
    int best = -1;
    for (int i = 0; i < p->axis_count; i++) {
        const batch_axis *axis = &p->axes[i];
        if (axis->strides[TN_BLAS_A] >= 0 && axis->strides[TN_BLAS_B] >= 0 &&
            (best < 0 || axis->extent > p->axes[best].extent))
            best = i;
    }
    if (best < 0)
        return (batch_axis){.extent = 1};
    batch_axis taken = p->axes[best];
    p->axes[best] = p->axes[--p->axis_count];
    return taken;
}

static CUdeviceptr bytes_along(const product *p, const batch_axis *axis, int which)
{
    bool is_operand = which == TN_BLAS_A || which == TN_BLAS_B;
    tn_dtype dtype = (tn_dtype)(is_operand ? p->problem.operand_dtype : p->problem.result_dtype);
    return (CUdeviceptr)axis->strides[which] * tenon_dtype_size(dtype);
}

/* One algorithm serves all of a step's calls, so it is promised what holds for every one of them. The
 * library has no separate promise for the bias, which it reads as it writes the result. */
static int64_t common_alignment(const product *p, int which)
{
    CUdeviceptr bits = p->addresses[which] | (which == TN_BLAS_D ? p->bias : 0);
    for (int i = 0; i < p->axis_count; i++)
        bits |= bytes_along(p, &p->axes[i], which);
    return tn_blas_alignment(bits);
}

static tenon_status multiply_all(tn_gpu_stream *stream, product *p, tenon_error *error)
{
    batch_axis batch = take_library_axis(p);
    int64_t calls = 1;
    for (int i = 0; i < p->axis_count; i++)
        calls *= p->axes[i].extent;
    for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++) {
        p->problem.matrices[which].batch_stride = batch.strides[which];
        p->problem.matrices[which].alignment = common_alignment(p, which);
    }

    for (int64_t call = 0; call < calls; call++) {
        for (int64_t first = 0; first < batch.extent; first += TN_BLAS_MAX_BATCH) {
            CUdeviceptr addresses[TN_BLAS_MATRIX_COUNT];
            for (int which = 0; which < TN_BLAS_MATRIX_COUNT; which++) {
                addresses[which] = p->addresses[which] + (CUdeviceptr)first * bytes_along(p, &batch, which);
                for (int64_t i = 0, rest = call; i < p->axis_count; rest /= p->axes[i++].extent)
                    addresses[which] +=
                        (CUdeviceptr)(rest % p->axes[i].extent) * bytes_along(p, &p->axes[i], which);
            }
            p->problem.batch = tn_min(batch.extent - first, TN_BLAS_MAX_BATCH);
            TN_CHECK(tn_blas_multiply(stream, &p->problem, addresses, p->bias, p->tunes, error));
        }
    }
    return TENON_OK;
}

static tenon_status finish_empty_sum(tn_gpu_stream *stream, const tn_gpu_matmul *matmul,
                                     const tn_frame *frame, int64_t count, tenon_error *error)
{
    if (matmul->empty_sum)
        return tn_gpu_launch_loops(stream, matmul->empty_sum, frame, error);
    return tn_gpu_queue_clear(
        stream, tn_gpu_access_address(frame, &matmul->epilogue.result, matmul->epilogue.result_dtype),
        (size_t)count * tenon_dtype_size(matmul->epilogue.result_dtype), error);
}

static void find_addresses(product *p, const tn_step *step, const tn_frame *frame)
{
    const tn_gpu_matmul *matmul = step->prepared;
    const tn_operand *a = &step->operands[0], *b = &step->operands[1];
    tn_gpu_library_addresses at = tn_gpu_locate_library_epilogue(&matmul->epilogue, frame, 0);
    p->addresses[TN_BLAS_A] = tn_gpu_access_address(frame, &a->access, a->dtype);
    p->addresses[TN_BLAS_B] = tn_gpu_access_address(frame, &b->access, b->dtype);
    p->addresses[TN_BLAS_RESIDUAL] = at.residual;
    p->addresses[TN_BLAS_D] = at.result;
    p->bias = at.bias;
}

tenon_status tn_gpu_launch_matmul(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                  tenon_error *error)
{
    const tn_gpu_matmul *matmul = step->prepared;
    const tn_operand *a = &step->operands[0], *b = &step->operands[1];
    tn_bindings *bindings = frame->bindings;
    int batch_rank = a->rank - 2;
    product p = {.problem = {.operand_dtype = a->dtype,
                             .uses_tf32 = frame->plan->allows_tf32 && a->dtype == TN_F32 &&
                                          matmul->epilogue.result_dtype == TN_F32,
                             .result_dtype = matmul->epilogue.result_dtype,
                             .m = tn_size_value(bindings, a->dims[batch_rank]),
                             .k = tn_size_value(bindings, a->dims[batch_rank + 1]),
                             .n = tn_size_value(bindings, b->dims[batch_rank + 1]),
                             .has_bias = matmul->epilogue.bias != NULL,
                             .has_residual = matmul->epilogue.residual != NULL},
                 .tunes = frame->plan->tunes};
    tn_size_values(bindings, a->access.position.strides + batch_rank, 2, p.a_strides);
    tn_size_values(bindings, b->access.position.strides + batch_rank, 2, p.b_strides);

    int64_t count = p.problem.m * p.problem.n;
    for (int axis = batch_rank - 1; axis >= 0 && count > 0; axis--) {
        batch_axis outer = {tn_size_value(bindings, a->dims[axis]),
                            {[TN_BLAS_A] = tn_size_value(bindings, a->access.position.strides[axis]),
                             [TN_BLAS_B] = tn_size_value(bindings, b->access.position.strides[axis]),
                             [TN_BLAS_RESIDUAL] = count,
                             [TN_BLAS_D] = count}};
        count *= outer.extent;
        add_outer_axis(&p, outer);
    }
    /* The library fails on an empty result, and does not say what it makes of an empty sum. */
    if (count == 0)
        return TENON_OK;
    if (p.problem.k == 0)
        return finish_empty_sum(stream, matmul, frame, count, error);

    tn_blas_matrix *matrices = p.problem.matrices;
    matrices[TN_BLAS_A] = lay_out(p.problem.m, p.problem.k, p.a_strides);
    matrices[TN_BLAS_B] = lay_out(p.problem.k, p.problem.n, p.b_strides);
    matrices[TN_BLAS_RESIDUAL] = matrices[TN_BLAS_D] = (tn_blas_matrix){.leading = p.problem.n};
    find_addresses(&p, step, frame);
    return multiply_all(stream, &p, error);
}
