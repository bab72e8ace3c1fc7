#include "device/gpu/commands.h"

#include <string.h>

#include "base/integer.h"
#include "device/gpu/graphs.h"

#define LIST_BYTES ((size_t)64 << 10)
#define BLOCK_BYTES ((size_t)128 << 10)
#define ARGUMENT_ALIGNMENT 16

/* The driver reads a struct's padding too, which the caller need not count. */
#define LARGEST_PADDING 128

/* The first list after a wait is short, so that the GPU is at work while the host writes longer ones. */
#define FIRST_LIST_LENGTH 32
#define LIST_GROWTH 4
#define LONGEST_LIST 512

/* For fewer commands, a graph saves nothing. */
#define SHORTEST_GRAPH 3

/* Lists are compared bytewise, so this has no padding. The arguments follow it. */
typedef struct command {
    CUfunction function;
    tn_gpu_call *call; /* if there is no function */
    tn_gpu_grid grid;
    int32_t overlaps; /* whether it may start before the kernel before it has ended */
    size_t bytes;
} command;

_Static_assert(sizeof(command) == 2 * sizeof(void *) + sizeof(tn_gpu_grid) + sizeof(int32_t) + sizeof(size_t),
               "a command has no padding");

struct tn_gpu_commands {
    /* `mirror` is pinned, and equals the block on the device outside the stale range. Only a wait frees
     * room in them. */
    CUdeviceptr block;
    char *mirror;
    size_t block_used, stale_start, stale_end;

    tn_gpu_graphs graphs;

    int count, limit;
    bool ends_in_kernel, forgoes_graph;
    size_t list_used;
    _Alignas(command) char list[LIST_BYTES + LARGEST_PADDING];
};

static CUresult allocate_block(tn_gpu_stream *stream, struct tn_gpu_commands *own)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    CUdeviceptr block;
    CUresult result = cuda->cuMemAlloc_v2(&block, BLOCK_BYTES);
    if (result != CUDA_SUCCESS)
        return result;
    own->block = block;
    void *mirror;
    result = cuda->cuMemHostAlloc(&mirror, BLOCK_BYTES, 0);
    if (result != CUDA_SUCCESS)
        return result;
    own->mirror = memset(mirror, 0, BLOCK_BYTES);
    return cuda->cuMemsetD8Async(block, 0, BLOCK_BYTES, stream->queue);
}

tenon_status tn_gpu_open_commands(tn_gpu_stream *stream, tenon_error *error)
{
    struct tn_gpu_commands *own = stream->commands = tn_allocate_zeroed(sizeof *own);
    if (!own)
        return tn_out_of_memory(error);
    own->stale_start = BLOCK_BYTES;
    TN_CHECK(
        tn_cuda_check(&stream->gpu->cuda, allocate_block(stream, own), "create a stream on the GPU", error));
    return tn_gpu_synchronize(stream, error);
}

void tn_gpu_close_commands(tn_gpu_stream *stream)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    struct tn_gpu_commands *own = stream->commands;
    if (!own)
        return;
    tn_gpu_free_graphs(cuda, &own->graphs);
    if (own->block)
        cuda->cuMemFree_v2(own->block);
    if (own->mirror)
        cuda->cuMemFreeHost(own->mirror);
}

/* ---- Giving a list to the GPU ---- */

static tenon_status launch(const tn_cuda *cuda, CUstream queue, const command *kernel, tenon_error *error)
{
    CUlaunchAttribute overlap = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {.gridDimX = (unsigned)kernel->grid.blocks,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = (unsigned)kernel->grid.threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)kernel->grid.shared_bytes,
                             .hStream = queue,
                             .attrs = &overlap,
                             .numAttrs = kernel->overlaps ? 1 : 0};
    void *arguments = (void *)(kernel + 1);
    return tn_cuda_check(cuda, cuda->cuLaunchKernelEx(&config, kernel->function, &arguments, NULL),
                         "launch a kernel", error);
}

static tenon_status issue(tn_gpu_stream *stream, CUstream queue, const void *list, tenon_error *error)
{
    for (size_t place = 0; place < stream->commands->list_used;) {
        const command *next = (const command *)((const char *)list + place);
        TN_CHECK(next->call ? next->call(stream, queue, next + 1, error)
                            : launch(&stream->gpu->cuda, queue, next, error));
        place += sizeof *next + next->bytes;
    }
    return TENON_OK;
}

static tenon_status update_block(tn_gpu_stream *stream, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    struct tn_gpu_commands *own = stream->commands;
    if (own->stale_start >= own->stale_end)
        return TENON_OK;
    CUresult result =
        cuda->cuMemcpyHtoDAsync_v2(own->block + own->stale_start, own->mirror + own->stale_start,
                                   own->stale_end - own->stale_start, stream->queue);
    TN_CHECK(tn_cuda_check(cuda, result, "give kernels their arguments", error));
    own->stale_start = BLOCK_BYTES;
    own->stale_end = 0;
    return TENON_OK;
}

static tenon_status submit(tn_gpu_stream *stream, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    struct tn_gpu_commands *own = stream->commands;
    TN_CHECK(update_block(stream, error));
    CUgraphExec graph = own->count < SHORTEST_GRAPH || own->forgoes_graph
                            ? NULL
                            : tn_gpu_find_graph(stream, &own->graphs, issue, own->list, own->list_used);
    if (!graph)
        return issue(stream, stream->queue, own->list, error);
    return tn_cuda_check(cuda, cuda->cuGraphLaunch(graph, stream->queue), "replay a graph of kernels", error);
}

tenon_status tn_gpu_flush(tn_gpu_stream *stream, tenon_error *error)
{
    struct tn_gpu_commands *own = stream->commands;
    tenon_status status = own->count > 0 ? submit(stream, error) : TENON_OK;
    own->count = 0;
    own->list_used = 0;
    own->ends_in_kernel = own->forgoes_graph = false;
    return status;
}

tenon_status tn_gpu_synchronize(tn_gpu_stream *stream, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    tenon_status flushed = tn_gpu_flush(stream, error);
    CUresult result = cuda->cuStreamSynchronize(stream->queue);
    stream->commands->block_used = 0;
    stream->commands->limit = FIRST_LIST_LENGTH;
    return flushed == TENON_OK ? tn_cuda_check(cuda, result, "finish the work on the GPU", error) : flushed;
}

/* ---- Writing a list ---- */

static size_t padded(size_t bytes)
{
    return (size_t)tn_round_up((int64_t)bytes, _Alignof(command));
}

static tenon_status make_room(tn_gpu_stream *stream, size_t argument_bytes, tenon_error *error)
{
    struct tn_gpu_commands *own = stream->commands;
    if (own->count < own->limit && own->list_used + sizeof(command) + padded(argument_bytes) <= LIST_BYTES)
        return TENON_OK;
    own->limit = (int)tn_min((int64_t)own->limit * LIST_GROWTH, LONGEST_LIST);
    return tn_gpu_flush(stream, error);
}

static void append(struct tn_gpu_commands *own, command added, const void *arguments, size_t bytes)
{
    command *place = (command *)(own->list + own->list_used);
    added.bytes = padded(bytes);
    *place = added;
    memcpy(place + 1, arguments, bytes);
    memset((char *)(place + 1) + bytes, 0, added.bytes - bytes);
    own->list_used += sizeof added + added.bytes;
    own->count++;
    own->ends_in_kernel = added.function != NULL;
}

static tenon_status make_room_in_block(tn_gpu_stream *stream, size_t bytes, tenon_error *error)
{
    return stream->commands->block_used + bytes > BLOCK_BYTES ? tn_gpu_synchronize(stream, error) : TENON_OK;
}

/* Most arguments are as in the run before, and a run in which all are uploads nothing. */
static CUdeviceptr place_arguments(struct tn_gpu_commands *own, const void *arguments, size_t bytes)
{
    size_t start = own->block_used;
    if (memcmp(own->mirror + start, arguments, bytes) != 0) {
        memcpy(own->mirror + start, arguments, bytes);
        own->stale_start = start < own->stale_start ? start : own->stale_start;
        own->stale_end = start + bytes > own->stale_end ? start + bytes : own->stale_end;
    }
    own->block_used += (size_t)tn_round_up((int64_t)bytes, ARGUMENT_ALIGNMENT);
    return own->block + start;
}

/* Programmatic dependent launch came with Hopper, and graphs have kept it since CUDA 12.3. */
static bool overlaps_kernels(const tn_gpu *gpu)
{
    return gpu->architecture >= 90 && gpu->cuda.driver_version >= 12030;
}

tenon_status tn_gpu_queue_kernel(tn_gpu_stream *stream, CUfunction function, tn_gpu_grid grid,
                                 const void *arguments, size_t bytes, tenon_error *error)
{
    struct tn_gpu_commands *own = stream->commands;
    TN_CHECK(make_room_in_block(stream, bytes, error));
    TN_CHECK(make_room(stream, sizeof(CUdeviceptr), error));
    CUdeviceptr place = place_arguments(own, arguments, bytes);
    command kernel = {function, NULL, grid, own->ends_in_kernel && overlaps_kernels(stream->gpu)};
    append(own, kernel, &place, sizeof place);
    return TENON_OK;
}

tenon_status tn_gpu_queue_frozen_kernel(tn_gpu_stream *stream, CUfunction function, tn_gpu_grid grid,
                                        const void *arguments, size_t bytes, tenon_error *error)
{
    TN_CHECK(make_room(stream, bytes, error));
    append(stream->commands, (command){function, NULL, grid}, arguments, bytes);
    return TENON_OK;
}

tenon_status tn_gpu_place_value(tn_gpu_stream *stream, uint64_t value, CUdeviceptr *out_address,
                                tenon_error *error)
{
    TN_CHECK(make_room_in_block(stream, sizeof value, error));
    *out_address = place_arguments(stream->commands, &value, sizeof value);
    return TENON_OK;
}

tenon_status tn_gpu_queue_call(tn_gpu_stream *stream, tn_gpu_call *call, const void *arguments, size_t bytes,
                               tenon_error *error)
{
    TN_CHECK(make_room(stream, bytes, error));
    append(stream->commands, (command){.call = call}, arguments, bytes);
    return TENON_OK;
}

void tn_gpu_forgo_graph(tn_gpu_stream *stream)
{
    stream->commands->forgoes_graph = true;
}

typedef struct clearing {
    CUdeviceptr memory;
    size_t bytes;
} clearing;

static tenon_status clear(tn_gpu_stream *stream, CUstream queue, const void *arguments, tenon_error *error)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    const clearing *job = arguments;
    return tn_cuda_check(cuda, cuda->cuMemsetD8Async(job->memory, 0, job->bytes, queue),
                         "clear a tensor on the GPU", error);
}

tenon_status tn_gpu_queue_clear(tn_gpu_stream *stream, CUdeviceptr memory, size_t bytes, tenon_error *error)
{
    return tn_gpu_queue_call(stream, clear, &(clearing){memory, bytes}, sizeof(clearing), error);
}
