/* Choosing which values the backward pass keeps from the forward one, and which it computes again. Only the
 * graph's own nodes are in question, as nothing inside a region is ever kept. */
#include <math.h>

#include "grad/tape.h"

/* The most functions between a value and those that it is computed from again. */
#define LONGEST_RECOMPUTATION 16

/* An operand this much smaller than a result, such as a row's sum, is not worth saving. */
#define NEGLIGIBLE_SHARE 8

/* What a size that comes from data is taken to be. */
#define UNKNOWN_EXTENT 1024

/* How the backward pass can come by a node's value. */
typedef struct source {
    bool is_kept;
    tn_value needs;  /* a large value that would have to be kept, perhaps the node itself; or NULL */
    bool reads_kept; /* it also reads a large value that is kept anyway */
    int length;
} source;

static double bytes_of(tn_value x)
{
    double bytes = (double)tenon_dtype_size(x->dtype);
    for (int axis = 0; axis < x->rank; axis++)
        bytes *= x->dims[axis]->from_data ? UNKNOWN_EXTENT : (double)x->dims[axis]->example;
    return bytes;
}

/* ---- Cheap values: those of elementwise functions and norms ---- */

/* A weight's cast is left out: it saves no memory that grows with the batch. */
static bool is_cheap(const tn_tape *t, tn_value x)
{
    if (tn_is_function(x, TN_CAST) && t->active[x->id] &&
        tn_beneath_views(x->inputs[0])->primitive == TN_INPUT)
        return false;
    return x->primitive == TN_ELEMENTWISE || x->primitive == TN_NORMALIZE;
}

static void keep(source *sources, bool *recomputed, tn_value x)
{
    sources[x->id] = (source){.is_kept = true, .reads_kept = x->input_count > 0};
    recomputed[x->id] = false;
}

/* Whether `x` follows from what is kept anyway, or else from one value alone. A residual sum follows from
 * two, and computing it again would keep every term of the sum. */
static bool find_source(source *sources, bool *recomputed, tn_value x)
{
    source own = {.length = 1};
    for (int i = 0; i < x->input_count; i++) {
        tn_value input = tn_beneath_views(x->inputs[i]);
        source theirs = sources[input->id];
        if (theirs.needs && sources[theirs.needs->id].is_kept)
            theirs = (source){.reads_kept = true, .length = theirs.length};
        if (bytes_of(input) * NEGLIGIBLE_SHARE <= bytes_of(x)) {
            if (theirs.needs)
                keep(sources, recomputed, input);
            continue;
        }
        if (own.needs && theirs.needs && own.needs != theirs.needs)
            return false;
        own.needs = own.needs ? own.needs : theirs.needs;
        own.reads_kept |= theirs.reads_kept;
        own.length = theirs.length >= own.length ? theirs.length + 1 : own.length;
    }
    sources[x->id] = own;
    return own.length <= LONGEST_RECOMPUTATION && !(own.needs && own.reads_kept);
}

static source *choose_cheap_values(const tn_tape *t, bool *recomputed)
{
    const tn_values *nodes = &t->graph->body.nodes;
    source *sources = TN_NEW(t->graph->arena, source, t->graph->nodes.count);
    for (int n = 0; n < nodes->count; n++) {
        tn_value x = nodes->items[n];
        if (!t->forward.uses[x->id] || tn_only_moves(x))
            continue;
        recomputed[x->id] = is_cheap(t, x) && find_source(sources, recomputed, x);
        if (!recomputed[x->id])
            sources[x->id] = (source){.needs = x};
        tn_value needs = sources[x->id].needs;
        if (x->input_count == 0 || (t->wanted[x->id] && needs))
            keep(sources, recomputed, bytes_of(needs) < bytes_of(x) ? needs : x);
    }
    return sources;
}

/* ---- Blocks ----
 *
 * With T bytes to keep, and C that pass from one block to the next, blocks that each keep sqrt(T·C) need the
 * least memory. Each ends near that size, where the fewest bytes pass. All arrays here are by id. */

typedef struct profile {
    int count;
    int *last_readers;
    double *kept_before; /* the bytes that the nodes before this one keep */
    double *passing;     /* the active bytes that are made before this node, and read by it or later */
} profile;

static profile measure(const tn_tape *t, const source *sources)
{
    const tn_graph *graph = t->graph;
    int count = graph->nodes.count;
    profile p = {count, TN_NEW(graph->arena, int, count), TN_NEW(graph->arena, double, count + 1),
                 TN_NEW(graph->arena, double, count + 1)};
    for (int id = 0; id < count; id++) {
        tn_value reader = graph->nodes.items[id];
        for (int i = 0; t->forward.uses[id] && i < reader->input_count; i++)
            p.last_readers[tn_beneath_views(reader->inputs[i])->id] = id;
    }
    for (int id = 0; id < count; id++) {
        tn_value x = graph->nodes.items[id];
        double bytes = x->input_count > 0 ? bytes_of(x) : 0;
        p.kept_before[id + 1] = p.kept_before[id] + (sources[id].is_kept ? bytes : 0);
        p.passing[id + 1] += p.passing[id];
        if (t->active[id] && p.last_readers[id] > id) {
            p.passing[id + 1] += bytes;
            p.passing[p.last_readers[id] + 1] -= bytes;
        }
    }
    return p;
}

/* The narrowest place after `start` before which from `least` to `most` bytes are kept; or the end. */
static int narrowest(const profile *p, int start, double least, double most)
{
    int best = p->count;
    for (int id = start + 1; id < p->count && (best == p->count || p->kept_before[id] <= most); id++) {
        if (p->kept_before[id] >= least && (best == p->count || p->passing[id] <= p->passing[best]))
            best = id;
    }
    return best;
}

static bool can_be_repeated(const tn_graph *graph, tn_value x)
{
    return x->region == &graph->body && x->input_count > 0 && x->primitive < TN_IF;
}

static void choose_blocks(const tn_tape *t, const source *sources, bool *recomputed)
{
    profile p = measure(t, sources);
    double total = p.kept_before[p.count];
    double block = sqrt(total * fmax(p.passing[narrowest(&p, 0, total / 4, 3 * total / 4)], 1));
    /* The last block's turn comes at once, so there is nothing to gain by computing it again. */
    for (int start = 0, end; start < p.count && total - p.kept_before[start] > 1.5 * block; start = end) {
        end = narrowest(&p, start, p.kept_before[start] + block / 2, p.kept_before[start] + 1.5 * block);
        for (int id = start; id < end; id++)
            recomputed[id] = can_be_repeated(t->graph, t->graph->nodes.items[id]) && p.last_readers[id] < end;
    }
}

const bool *tn_choose_recomputed(const tn_tape *rehearsal)
{
    bool *recomputed = TN_NEW(rehearsal->graph->arena, bool, rehearsal->graph->nodes.count);
    const source *sources = choose_cheap_values(rehearsal, recomputed);
    if (rehearsal->derivative->recomputes_blocks)
        choose_blocks(rehearsal, sources, recomputed);
    return recomputed;
}
