/* The CUDA graphs of one stream, each under the list of commands that it was captured from. */
#ifndef TN_DEVICE_GPU_GRAPHS_H
#define TN_DEVICE_GPU_GRAPHS_H

#include "device/gpu/commands.h"

#define TN_GPU_GRAPH_COUNT 32

typedef struct tn_gpu_graph {
    void *list; /* NULL if the entry is free */
    size_t bytes;
    CUgraphExec graph; /* NULL if the list could not be captured */
    uint64_t last_use;
} tn_gpu_graph;

/* Zeroed at first. */
typedef struct tn_gpu_graphs {
    CUstream capturing_queue;
    tn_gpu_graph kept[TN_GPU_GRAPH_COUNT];
    uint64_t use_count;
    uint64_t unloaded_count; /* the GPU's, when these were captured */

    /* The hashes of the latest lists that had no graph. They are no more than the graphs, so a cycle that
     * is too long to keep is never captured. */
    uint64_t seen[TN_GPU_GRAPH_COUNT];
    int next_seen;
} tn_gpu_graphs;

/* The list's graph, which is captured from `issue` the second time that it is asked for. NULL until then, and
 * if capturing fails for any reason: the list is then to be issued as it is. */
CUgraphExec tn_gpu_find_graph(tn_gpu_stream *stream, tn_gpu_graphs *graphs, tn_gpu_call *issue,
                              const void *list, size_t bytes);

void tn_gpu_free_graphs(const tn_cuda *cuda, tn_gpu_graphs *graphs);

#endif
