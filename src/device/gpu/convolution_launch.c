/* Launching a convolution: measuring it for the run, and finding a library or a form of the kernel for it. */
#include "base/integer.h"
#include "device/gpu/blas.h"
#include "device/gpu/choices.h"
#include "device/gpu/commands.h"
#include "device/gpu/convolution.h"
#include "device/gpu/cudnn.h"
#include "device/gpu/late_kernels.h"
#include "device/gpu/loop_form.h"

/* As `arguments` in kernels/convolution.cuh. */
typedef struct arguments {
    CUdeviceptr input, filter;
    tn_gpu_convolution_sizes sizes;
    int64_t splits;
    CUdeviceptr partials, tickets;
    uint64_t parameters[TN_GPU_MAX_PARAMETERS];
} arguments;

/* A convolution in one run. */
typedef struct job {
    tn_gpu_convolution *convolution;
    const tn_frame *frame;
    CUdeviceptr input, filter;
    tn_gpu_convolution_sizes sizes;
    int64_t images, result_count;
    bool is_aligned;
    tn_index_width width;
} job;

/* ---- Measuring ---- */

static bool is_whole_pieces(const tn_gpu_convolution *c, int64_t elements)
{
    return (uint64_t)elements * tenon_dtype_size(c->dtype) % TN_GPU_PIECE_BYTES == 0;
}

/* Whether the run has what an aligned form counts on. A caller's tensor may start anywhere. */
static bool is_aligned(const job *j)
{
    const tn_gpu_convolution *c = j->convolution;
    bool found = j->filter % TN_GPU_PIECE_BYTES == 0;
    if (c->packs_input) {
        found &= j->input % TN_GPU_PIECE_BYTES == 0 && is_whole_pieces(c, j->sizes.image_stride);
        for (int i = 0; i < c->shape.axis_count; i++)
            found &= is_whole_pieces(c, j->sizes.axes[i].stride);
    }
    return found && (!c->epilogue.study || tn_gpu_buffers_keep_step(c->epilogue.study, j->frame));
}

/* The stride of an axis of size 1 means nothing, and becomes 0. */
static int64_t read_stride(const job *j, const tn_operand *input, int axis, int64_t *reach)
{
    int64_t extent = tn_size_value(j->frame->bindings, input->dims[axis]);
    int64_t stride = extent > 1 ? tn_size_value(j->frame->bindings, input->access.position.strides[axis]) : 0;
    *reach = tn_saturating_add(*reach, tn_saturating_multiply(stride, stride < 0 ? 1 - extent : extent - 1));
    return stride;
}

static job measure(const tn_step *step, const tn_frame *frame)
{
    const tn_operand *input = &step->operands[0], *filter = &step->operands[1];
    tn_gpu_convolution *c = step->prepared;
    tn_bindings *bindings = frame->bindings;
    job j = {c, frame, tn_gpu_access_address(frame, &input->access, c->dtype),
             tn_gpu_access_address(frame, &filter->access, c->dtype)};
    int64_t reach = 0, longest = 0;
    j.sizes.pixels = j.images = tn_size_value(bindings, input->dims[0]);
    j.sizes.image_stride = read_stride(&j, input, 0, &reach);
    j.sizes.channel_stride = read_stride(&j, input, input->rank - 1, &reach);
    for (int i = 0; i < c->shape.axis_count; i++) {
        j.sizes.axes[i].input = tn_size_value(bindings, input->dims[1 + i]);
        j.sizes.axes[i].result = tn_size_value(bindings, step->node->dims[1 + i]);
        j.sizes.axes[i].padding = tn_size_value(bindings, step->node->sizes[i]);
        j.sizes.axes[i].stride = read_stride(&j, input, 1 + i, &reach);
        j.sizes.pixels = tn_saturating_multiply(j.sizes.pixels, j.sizes.axes[i].result);
        int64_t padding = tn_saturating_add(
            j.sizes.axes[i].padding, tn_size_value(bindings, step->node->sizes[c->shape.axis_count + i]));
        longest = tn_max(longest, tn_saturating_add(j.sizes.axes[i].input, padding));
    }
    if (c->is_flat)
        j.sizes.image_stride = c->shape.groups * c->shape.channels;
    j.result_count = tn_saturating_multiply(j.sizes.pixels, c->shape.groups * c->shape.filters);
    bool is_short = tn_max(tn_max(reach, longest), j.result_count) <= INT32_MAX &&
                    tn_gpu_fits_32_bits(c->epilogue.parameters.kernel, bindings);
    j.width = is_short ? TN_INDEX_32 : TN_INDEX_64;
    j.is_aligned = is_aligned(&j);
    return j;
}

/* ---- Our kernels ---- */

typedef struct wanted_form {
    const tn_gpu *gpu;
    const tn_gpu_convolution *convolution;
    tn_gpu_convolution_form form;
} wanted_form;

static const char *print_form(tn_arena *arena, const void *closure)
{
    const wanted_form *wanted = closure;
    return tn_gpu_print_convolution(arena, wanted->gpu, wanted->convolution, wanted->form);
}

static tenon_status find_form(tn_gpu_stream *stream, const job *j, tn_gpu_tile_size tile_size,
                              int shared_bytes, CUfunction *out_function, tenon_error *error)
{
    _Atomic(CUfunction) *ready = &j->convolution->ready[tile_size][j->is_aligned][j->width];
    if ((*out_function = atomic_load(ready)))
        return TENON_OK;
    wanted_form wanted = {stream->gpu, j->convolution, {tile_size, j->is_aligned}};
    TN_CHECK(tn_gpu_print_and_load(stream, print_form, &wanted, j->width, shared_bytes, out_function, error));
    atomic_store(ready, *out_function);
    return TENON_OK;
}

/* Here and below, the results go to `elsewhere` unless that is 0. */
static tenon_status queue_kernel(tn_gpu_stream *stream, const job *j, tn_gpu_tile_size tile_size,
                                 CUdeviceptr elsewhere, tenon_error *error)
{
    tn_gpu_tiles tiles = tn_gpu_lay_tiles(stream->gpu, j->convolution, tile_size, j->sizes.pixels);
    if (tiles.count > INT32_MAX)
        return tn_size_error(error, NULL);
    CUfunction function;
    TN_CHECK(find_form(stream, j, tile_size, tiles.shared_bytes, &function, error));

    arguments given;
    given.input = j->input;
    given.filter = j->filter;
    given.sizes = j->sizes;
    given.splits = tiles.splits;
    given.partials = tn_cuda_address(stream->scratch);
    given.tickets = tn_cuda_address(stream->tickets);
    const tn_gpu_parameters *parameters = &j->convolution->epilogue.parameters;
    int words = tn_gpu_fill_parameters(stream, parameters, j->frame, given.parameters);
    for (int i = 0; elsewhere && i < parameters->fields.count; i++)
        if (parameters->fields.items[i].kind == TN_PASS_DESTINATION)
            given.parameters[i] = elsewhere;
    tn_gpu_grid grid = {(int)tiles.count * tiles.splits, TN_GPU_CONVOLUTION_THREADS, tiles.shared_bytes};
    return tn_gpu_queue_kernel(stream, function, grid, &given,
                               offsetof(arguments, parameters) + (size_t)words * sizeof(uint64_t), error);
}

/* ---- Libraries ---- */

static bool suits_cudnn(tn_gpu *gpu, const tn_plan *plan, const tn_gpu_convolution *c)
{
    const tn_gpu_library_epilogue *epilogue = &c->for_libraries;
    return c->suits_libraries && !plan->forgoes_cudnn && c->shape.axis_count <= TN_CUDNN_AXES &&
           c->packs_input && is_whole_pieces(c, c->shape.filters) && epilogue->result_dtype == c->dtype &&
           (epilogue->bias || !(epilogue->residual || epilogue->has_relu)) && tn_cudnn_is_usable(gpu);
}

static bool suits_blas(const tn_gpu_convolution *c)
{
    return c->suits_libraries && c->is_flat && c->shape.groups == 1 && !c->for_libraries.has_relu;
}

const char *tn_gpu_convolution_library(tn_gpu *gpu, const tn_plan *plan,
                                       const tn_gpu_convolution *convolution)
{
    return suits_cudnn(gpu, plan, convolution) ? "cuDNN" : suits_blas(convolution) ? "cuBLASLt" : NULL;
}

static tn_gpu_library_addresses locate_epilogue(const job *j, CUdeviceptr elsewhere)
{
    const tn_gpu_library_epilogue *epilogue = &j->convolution->for_libraries;
    tn_gpu_library_addresses at = tn_gpu_locate_library_epilogue(epilogue, j->frame, 0);
    if (elsewhere)
        at = (tn_gpu_library_addresses){at.bias, epilogue->residual ? at.residual : elsewhere, elsewhere};
    return at;
}

static tenon_status ask_cudnn(tn_gpu_stream *stream, const job *j, CUdeviceptr elsewhere, bool *out_taken,
                              tenon_error *error)
{
    const tn_gpu_convolution *c = j->convolution;
    const tn_gpu_filter_shape *shape = &c->shape;
    tn_cudnn_problem problem = {.dtype = c->dtype,
                                .uses_tf32 = j->frame->plan->allows_tf32 && c->dtype == TN_F32,
                                .images = j->images,
                                .groups = shape->groups,
                                .channels = shape->channels,
                                .filters = shape->filters,
                                .has_bias = c->for_libraries.bias != NULL,
                                .has_residual = c->for_libraries.residual != NULL,
                                .has_relu = c->for_libraries.has_relu,
                                .axes = {{1, 1, 1, 1, 1, 0}}};
    for (int i = 0; i < shape->axis_count; i++)
        problem.axes[TN_CUDNN_AXES - shape->axis_count + i] =
            (tn_cudnn_axis){j->sizes.axes[i].input, j->sizes.axes[i].result, shape->taps[i],
                            shape->strides[i],      shape->dilations[i],     j->sizes.axes[i].padding};
    tn_gpu_library_addresses ends = locate_epilogue(j, elsewhere);
    tn_cudnn_addresses at = {j->input, j->filter, ends.bias, ends.residual, ends.result};
    return tn_cudnn_convolve(stream, &problem, &at, out_taken, error);
}

static tenon_status multiply_pixels(tn_gpu_stream *stream, const job *j, CUdeviceptr elsewhere,
                                    tenon_error *error)
{
    const tn_gpu_convolution *c = j->convolution;
    int64_t n = c->shape.filters, k = c->shape.channels;
    tn_blas_linear layer = {c->dtype, j->sizes.pixels, n, k, j->input, j->filter, k, k, n};
    tn_gpu_library_addresses at = locate_epilogue(j, elsewhere);
    return tn_blas_apply_linear(stream, j->frame->plan, &layer, &c->for_libraries, &at, error);
}

/* ---- Choosing ---- */

/* Method 0 is the usual one, and each other is our kernel with one size of tiles. */
static tenon_status queue_method(tn_gpu_stream *stream, const void *closure, int method,
                                 CUdeviceptr elsewhere, tenon_error *error)
{
    const job *j = closure;
    if (method > 0)
        return queue_kernel(stream, j, (tn_gpu_tile_size)(method - 1), elsewhere, error);
    bool taken = false;
    if (j->width == TN_INDEX_32 && suits_cudnn(stream->gpu, j->frame->plan, j->convolution))
        TN_CHECK(ask_cudnn(stream, j, elsewhere, &taken, error));
    if (taken)
        return TENON_OK;
    if (suits_blas(j->convolution))
        return multiply_pixels(stream, j, elsewhere, error);
    return queue_kernel(stream, j, tn_gpu_choose_tile_size(stream->gpu, j->convolution, j->sizes.pixels),
                        elsewhere, error);
}

static tenon_status find_fastest(tn_gpu_stream *stream, const job *j, int *out_method, tenon_error *error)
{
    const struct {
        uint64_t source_hash;
        tn_gpu_convolution_sizes sizes;
        int64_t is_aligned, cudnn_version;
    } problem = {j->convolution->source_hash, j->sizes, j->is_aligned,
                 suits_cudnn(stream->gpu, j->frame->plan, j->convolution)
                     ? (int64_t)stream->gpu->cuda.cudnnGetVersion()
                     : 0};
    tn_gpu_contest contest = {{TN_CONVOLUTION_METHOD, &problem, sizeof problem},
                              .count = 1 + TN_TILE_SIZE_COUNT,
                              .queue = queue_method,
                              .closure = j};
    const tn_gpu_parameters *parameters = &j->convolution->epilogue.parameters;
    for (int i = 0; i < parameters->fields.count; i++) {
        const tn_gpu_parameter *field = &parameters->fields.items[i];
        if (field->kind == TN_PASS_DESTINATION)
            contest.result_bytes =
                tn_max(contest.result_bytes,
                       tn_saturating_multiply(j->result_count, (int64_t)tenon_dtype_size(field->dtype)));
    }
    return tn_gpu_find_fastest(stream, &contest, out_method, error);
}

tenon_status tn_gpu_launch_convolution(tn_gpu_stream *stream, const tn_step *step, const tn_frame *frame,
                                       tenon_error *error)
{
    job j = measure(step, frame);
    if (j.sizes.pixels == 0)
        return TENON_OK;
    int method = 0;
    if (frame->plan->tunes)
        TN_CHECK(find_fastest(stream, &j, &method, error));
    return queue_method(stream, &j, method, 0, error);
}
