#include "device/gpu/graphs.h"

#include <string.h>

/* Capturing has a queue of its own. The caller's may be the legacy default stream, which cannot capture, and
 * the stream's own would be disturbed by any thread that used the legacy one meanwhile. The relaxed mode
 * leaves all threads free to allocate. */
static CUgraphExec capture(tn_gpu_stream *stream, tn_gpu_graphs *graphs, tn_gpu_call *issue, const void *list)
{
    const tn_cuda *cuda = &stream->gpu->cuda;
    CUstream queue = graphs->capturing_queue;
    if (!queue && cuda->cuStreamCreate(&queue, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS)
        return NULL;
    graphs->capturing_queue = queue;
    if (cuda->cuStreamBeginCapture_v2(queue, CU_STREAM_CAPTURE_MODE_RELAXED) != CUDA_SUCCESS)
        return NULL;
    tenon_status status = issue(stream, queue, list, NULL);
    CUgraph captured;
    if (cuda->cuStreamEndCapture(queue, &captured) != CUDA_SUCCESS)
        return NULL;
    CUgraphExec graph;
    bool works = status == TENON_OK && cuda->cuGraphInstantiateWithFlags(&graph, captured, 0) == CUDA_SUCCESS;
    cuda->cuGraphDestroy(captured);
    return works ? graph : NULL;
}

/* The driver lets a graph that is still running finish. */
static void drop(const tn_cuda *cuda, tn_gpu_graph *entry)
{
    if (entry->graph)
        cuda->cuGraphExecDestroy(entry->graph);
    tn_free(entry->list);
    *entry = (tn_gpu_graph){0};
}

/* A hash that collides only has a list captured early. */
static bool was_seen(tn_gpu_graphs *graphs, uint64_t hash)
{
    for (int i = 0; i < TN_GPU_GRAPH_COUNT; i++) {
        if (graphs->seen[i] == hash) {
            graphs->seen[i] = 0;
            return true;
        }
    }
    graphs->seen[graphs->next_seen] = hash;
    graphs->next_seen = (graphs->next_seen + 1) % TN_GPU_GRAPH_COUNT;
    return false;
}

CUgraphExec tn_gpu_find_graph(tn_gpu_stream *stream, tn_gpu_graphs *graphs, tn_gpu_call *issue,
                              const void *list, size_t bytes)
{
    /* A list of the same bytes may now mean other kernels. */
    uint64_t unloaded_count = stream->gpu->unloaded_count;
    for (int i = 0; graphs->unloaded_count != unloaded_count && i < TN_GPU_GRAPH_COUNT; i++)
        drop(&stream->gpu->cuda, &graphs->kept[i]);
    graphs->unloaded_count = unloaded_count;

    tn_gpu_graph *stalest = graphs->kept;
    for (tn_gpu_graph *entry = graphs->kept; entry < graphs->kept + TN_GPU_GRAPH_COUNT; entry++) {
        if (entry->bytes == bytes && memcmp(entry->list, list, bytes) == 0) {
            entry->last_use = ++graphs->use_count;
            return entry->graph;
        }
        if (entry->last_use < stalest->last_use)
            stalest = entry;
    }
    void *copy = was_seen(graphs, tn_hash(list, bytes)) ? tn_allocate(bytes) : NULL;
    if (!copy)
        return NULL;
    drop(&stream->gpu->cuda, stalest);
    memcpy(copy, list, bytes);
    *stalest = (tn_gpu_graph){copy, bytes, capture(stream, graphs, issue, list), ++graphs->use_count};
    return stalest->graph;
}

void tn_gpu_free_graphs(const tn_cuda *cuda, tn_gpu_graphs *graphs)
{
    for (int i = 0; i < TN_GPU_GRAPH_COUNT; i++)
        drop(cuda, &graphs->kept[i]);
    if (graphs->capturing_queue)
        cuda->cuStreamDestroy_v2(graphs->capturing_queue);
}
