/* The limits here follow measurements of written softmax kernels on an H100. */
#include "device/gpu/loop_form.h"

#include "base/integer.h"
#include "base/tensor.h"

#define WARP_THREADS 32
#define SMALLEST_ROW_BLOCK 128

/* With this many blocks, 32-bit counts cannot overflow as they stride. */
#define MAX_BLOCKS (1 << 21)

/* A line that must be peeled is worth packing only if it has this many packs. */
#define PACKS_WORTH_PEELING 16

/* Up to this many bytes a row, the rows in progress stay in the L2 cache between passes. */
#define CACHED_ROW_BYTES (320 << 10)

/* A split costs a launch for each phase, so it must save each thread this many rounds of loads. */
#define ROUNDS_WORTH_SPLITTING 4

/* A guess, for a size that only the data gives. */
#define USUAL_SIZE 1024

/* ---- Sizes ---- */

static int64_t value_of(const tn_frame *frame, tn_size size)
{
    if (frame)
        return tn_size_value(frame->bindings, size);
    return size->from_data ? tn_max(size->low, tn_min(size->high, USUAL_SIZE)) : size->example;
}

static int64_t stride_magnitude(const tn_frame *frame, const tn_access *access, int loop)
{
    int64_t stride = value_of(frame, access->position.strides[loop]);
    return stride < 0 ? tn_saturating_multiply(stride, -1) : stride;
}

/* The last loop from `first` up to `end` that has more than one point, or -1. */
static int innermost_loop(const int64_t *extents, int first, int end)
{
    while (end > first && extents[end - 1] <= 1)
        end--;
    return end > first ? end - 1 : -1;
}

static bool rows_are_adjacent(const tn_kernel *kernel, const tn_frame *frame, const int64_t *extents)
{
    int parallel_count = kernel->loop_count - kernel->reduced_count;
    int row_loop = innermost_loop(extents, 0, parallel_count);
    int element_loop = innermost_loop(extents, parallel_count, kernel->loop_count);
    if (row_loop < 0 || element_loop < 0)
        return false;
    int votes = 0;
    for (int i = 0; i < kernel->access_count; i++) {
        int64_t across = stride_magnitude(frame, &kernel->accesses[i], row_loop),
                along = stride_magnitude(frame, &kernel->accesses[i], element_loop);
        if (across != 0 && along != 0)
            votes += across < along ? 1 : -1;
    }
    return votes > 0;
}

tn_gpu_nest tn_gpu_measure_nest(const tn_kernel *kernel, const tn_frame *frame)
{
    int64_t extents[TN_MAX_LOOPS];
    for (int loop = 0; loop < kernel->loop_count; loop++)
        extents[loop] = value_of(frame, kernel->extents[loop]);
    int inner_count = kernel->reduced_count ? kernel->reduced_count : kernel->loop_count > 0;
    int outer_count = kernel->loop_count - inner_count;
    return (tn_gpu_nest){tn_element_count(outer_count, extents),
                         tn_element_count(inner_count, extents + outer_count),
                         rows_are_adjacent(kernel, frame, extents)};
}

/* ---- Forms ---- */

/* How many elements the buffer of an instruction starts past the start of a pack. */
static uint64_t misalignment(const tn_gpu_study *study, const tn_frame *frame, int index)
{
    const tn_instruction *instruction = &study->kernel->instructions[index];
    CUdeviceptr start = tn_cuda_address(frame->buffers[study->kernel->accesses[instruction->access].buffer]);
    return start / tenon_dtype_size(instruction->dtype) % (uint64_t)study->lanes;
}

/* A caller's tensor may start anywhere. */
static void allow_for_buffers(const tn_gpu_study *study, const tn_frame *frame, tn_gpu_form *form)
{
    uint64_t lead = study->kernel->reduced_count > 1 ? 0 : misalignment(study, frame, study->lead);
    form->is_peeled |= lead != 0;
    for (int i = 0; i < study->kernel->instruction_count; i++)
        if (study->roles[i].is_packed && misalignment(study, frame, i) != lead)
            form->out_of_step |= 1u << study->kernel->instructions[i].access;
}

bool tn_gpu_buffers_keep_step(const tn_gpu_study *study, const tn_frame *frame)
{
    tn_gpu_form form = {TN_BY_PACKS, study->is_peeled, study->out_of_step};
    allow_for_buffers(study, frame, &form);
    return form.is_peeled == study->is_peeled && form.out_of_step == study->out_of_step;
}

static int64_t threads_to_hold(const tn_gpu_study *study, const tn_gpu_nest *nest)
{
    return tn_divide_up(tn_max(nest->length, 0) / study->lanes, study->thread_packs);
}

static tn_gpu_method method_for_rows(const tn_gpu_study *study, const tn_gpu_nest *nest, int architecture)
{
    int64_t threads = threads_to_hold(study, nest);
    if (!study->can_reside)
        return TN_STREAMED;
    if (nest->rows_are_adjacent)
        return threads <= TN_GPU_MAX_BLOCK_THREADS / WARP_THREADS ? TN_RESIDENT : TN_STREAMED;
    if (threads <= TN_GPU_MAX_BLOCK_THREADS)
        return TN_RESIDENT;
    bool fits_cluster = architecture >= 90 && threads <= TN_GPU_MAX_BLOCK_THREADS << TN_GPU_CLUSTER_LOG2;
    return fits_cluster && nest->length * study->reread_bytes > CACHED_ROW_BYTES ? TN_CLUSTERED : TN_STREAMED;
}

tn_gpu_form tn_gpu_choose_form(const tn_gpu_study *study, const tn_gpu_nest *nest, int architecture,
                               const tn_frame *frame)
{
    tn_gpu_form form = {TN_BY_PACKS, study->is_peeled, study->out_of_step};
    if (frame && study->lanes > 1)
        allow_for_buffers(study, frame, &form);
    if (study->kernel->reduced_count > 0)
        form.method = method_for_rows(study, nest, architecture);
    else if (study->lanes == 1 || (form.is_peeled && study->kernel->loop_count > 1 &&
                                   nest->length < PACKS_WORTH_PEELING * (int64_t)study->lanes))
        form = (tn_gpu_form){TN_BY_POINTS};
    return form;
}

/* ---- Teams ---- */

/* The exponent of the least power of two that is at least `count`, but at most `limit`, which is one. */
static uint32_t log2_to_cover(int64_t count, int64_t limit)
{
    uint32_t exponent = 0;
    while ((int64_t)1 << exponent < tn_min(count, limit))
        exponent++;
    return exponent;
}

static int64_t threads_to_fill(const tn_gpu *gpu)
{
    return (int64_t)gpu->processor_count * TN_GPU_MAX_BLOCK_THREADS;
}

/* The fewest members that serve a row well. A row that is read again gets the most, so that few rows are in
 * progress at once and the cache keeps them. */
static int64_t fewest_members(const tn_gpu_study *study, const tn_gpu_nest *nest, tn_gpu_method method)
{
    int64_t threads = threads_to_hold(study, nest);
    if (method == TN_STREAMED && study->reread_bytes == 0)
        threads = tn_min(threads, nest->rows_are_adjacent ? 1 : TN_GPU_BLOCK_THREADS);
    return nest->rows_are_adjacent ? threads : tn_max(threads, WARP_THREADS);
}

static void split_rows(const tn_gpu *gpu, const tn_gpu_study *study, const tn_gpu_nest *nest,
                       tn_gpu_sharing *sharing)
{
    int64_t threads = threads_to_hold(study, nest), size = 1 << sharing->team.size_log2;
    if (nest->rows * size >= threads_to_fill(gpu) || tn_divide_up(threads, size) < ROUNDS_WORTH_SPLITTING)
        return;
    size = TN_GPU_BLOCK_THREADS >> sharing->team.spacing_log2;
    sharing->team.size_log2 = log2_to_cover(size, size);

    /* Parts are rounded up to a power of two. Those of columns must all fit the GPU at once: their loads are
     * narrow, so a few blocks that were left over would take as long as all the others. */
    int64_t wanted = tn_min(threads, (nest->rows_are_adjacent ? 1 : 2) * threads_to_fill(gpu) / nest->rows);
    sharing->parts_log2 = log2_to_cover(tn_divide_up(wanted, size), MAX_BLOCKS);

    int64_t bytes = 0;
    for (int i = 0; i < study->kernel->instruction_count; i++)
        bytes += study->kernel->instructions[i].kind == TN_DO_REDUCE ? nest->rows * (int)sizeof(uint64_t) : 0;
    while (sharing->parts_log2 > 0 && bytes << sharing->parts_log2 > (int64_t)TN_GPU_SCRATCH_BYTES)
        sharing->parts_log2--;
}

tn_gpu_sharing tn_gpu_share_rows(const tn_gpu *gpu, const tn_gpu_study *study, const tn_gpu_nest *nest,
                                 tn_gpu_method method)
{
    if (method == TN_CLUSTERED) {
        int64_t members = tn_divide_up(threads_to_hold(study, nest), 1 << TN_GPU_CLUSTER_LOG2);
        return (tn_gpu_sharing){{log2_to_cover(members, TN_GPU_MAX_BLOCK_THREADS)}, TN_GPU_CLUSTER_LOG2};
    }

    /* A team grows while the GPU has idle threads and the row has packs for them. */
    uint32_t spacing_log2 = nest->rows_are_adjacent ? log2_to_cover(nest->rows, WARP_THREADS) : 0;
    int64_t members = tn_max(fewest_members(study, nest, method), threads_to_fill(gpu) / nest->rows);
    members = tn_min(members, tn_divide_up(nest->length, study->lanes));
    tn_gpu_sharing sharing = {
        {log2_to_cover(members, TN_GPU_MAX_BLOCK_THREADS >> spacing_log2), spacing_log2}};
    if (method == TN_STREAMED)
        split_rows(gpu, study, nest, &sharing);
    return sharing;
}

/* ---- Grids ---- */

/* A power of two while spare blocks cost next to nothing, and then one of eight steps to each power. */
static int round_blocks(int64_t blocks)
{
    int64_t power = (int64_t)1 << log2_to_cover(blocks, MAX_BLOCKS);
    return (int)(power <= 1024 ? power : tn_min(power, tn_round_up(blocks, power / 16)));
}

tn_gpu_grid tn_gpu_grid_for_points(const tn_gpu_study *study, const tn_gpu_nest *nest, tn_gpu_form form)
{
    int lanes = form.method == TN_BY_PACKS ? study->lanes : 1;
    int64_t threads = nest->rows * tn_divide_up(nest->length + (form.is_peeled ? lanes - 1 : 0), lanes);
    return (tn_gpu_grid){round_blocks(tn_divide_up(threads, TN_GPU_BLOCK_THREADS)), TN_GPU_BLOCK_THREADS};
}

tn_gpu_grid tn_gpu_grid_for_rows(const tn_gpu *gpu, const tn_gpu_nest *nest, tn_gpu_team team,
                                 uint32_t parts_log2)
{
    int span = 1 << (team.size_log2 + team.spacing_log2), threads = (int)tn_max(span, SMALLEST_ROW_BLOCK);
    int64_t blocks = round_blocks(tn_divide_up(nest->rows, threads >> team.size_log2));
    return (tn_gpu_grid){(int)tn_min(blocks << parts_log2, MAX_BLOCKS), threads,
                         span > gpu->warp_threads ? threads * (int)sizeof(uint64_t) : 0};
}
