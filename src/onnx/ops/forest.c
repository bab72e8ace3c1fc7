/* Walking decision trees, on the host.
 *
 * A walk alone would wait for each node and mispredict half of its branches. So several walks advance in
 * lockstep, choosing children by index. A block of samples goes through one tree before the next, which keeps
 * both in cache, and gives each sample its votes in the order of the trees, whatever the batch. */
#include "onnx/ops/forest.h"

#include <math.h>

enum { LANES = 8, BLOCK_SAMPLES = 512 };

static bool is_member(tn_number_set set, double x)
{
    int low = 0, high = set.count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (set.members[middle] < x)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set.count && set.members[low] == x;
}

/* What is the same for a whole block of samples. Each combination gets its own code. */
typedef struct walk_kind {
    bool is_wide;
    bool is_plain; /* no node tests a set, and no feature is NaN */
} walk_kind;

#define SPECIALISED static inline __attribute__((always_inline))

SPECIALISED int32_t child_for(const tn_forest *forest, int32_t at, const void *sample, walk_kind kind)
{
    const tn_tree_node *node = &forest->nodes[at];
    double x =
        kind.is_wide ? ((const double *)sample)[node->feature] : ((const float *)sample)[node->feature];
    int passes = x > (kind.is_wide ? forest->wide_thresholds[at] : node->threshold);
    if (!kind.is_plain) {
        if (node->tests_set)
            passes = is_member(forest->sets.items[node->set], x);
        passes |= (isnan(x) != 0) & node->nan_passes;
    }
    return node->children[passes];
}

SPECIALISED void descend(const tn_forest *forest, int32_t *at, const void *const *samples, walk_kind kind)
{
    int32_t moved;
    do {
        moved = 0;
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++) {
            int32_t next = child_for(forest, at[lane], samples[lane], kind);
            moved |= next ^ at[lane];
            at[lane] = next;
        }
    } while (moved);
}

static inline void cast_votes(const tn_forest *forest, int32_t leaf, double *totals)
{
    for (int32_t i = forest->nodes[leaf].first_vote; i >= 0; i = forest->votes[i].next) {
        double weight = forest->votes[i].weight, *total = &totals[forest->votes[i].target];
        if (forest->aggregate == TN_ADD)
            *total += weight;
        else
            *total = forest->aggregate == TN_MIN ? fmin(*total, weight) : fmax(*total, weight);
    }
}

typedef struct block {
    const char *samples;
    int64_t count, features;
    double *totals;
} block;

/* The lanes take the pairs of a tree and a sample in order, so a single sample fills them with trees. */
SPECIALISED void walk_block(const tn_forest *forest, block work, walk_kind kind)
{
    int64_t sample_bytes = work.features * (kind.is_wide ? 8 : 4), sample = 0;
    for (int tree = 0; tree < forest->roots.count;) {
        int32_t at[LANES];
        const void *samples[LANES];
        double *totals[LANES];
        int used = 0;
        for (; used < LANES && tree < forest->roots.count; used++) {
            at[used] = forest->roots.items[tree];
            samples[used] = work.samples + sample * sample_bytes;
            totals[used] = work.totals + sample * forest->target_count;
            if (++sample == work.count)
                sample = 0, tree++;
        }
        for (int lane = used; lane < LANES; lane++)
            at[lane] = at[0], samples[lane] = samples[0];
        descend(forest, at, samples, kind);
        for (int lane = 0; lane < used; lane++)
            cast_votes(forest, at[lane], totals[lane]);
    }
}

static bool has_nan(const float *x, int64_t count)
{
    int found = 0;
    for (int64_t i = 0; i < count; i++)
        found |= isnan(x[i]) != 0;
    return found;
}

static void walk_trees(const tn_host_call *call)
{
    const tn_forest *forest = call->settings;
    const tenon_tensor *x = call->operands;
    int64_t count = x->shape[0], features = x->shape[1], total_count = count * forest->target_count;
    double *totals = call->result->data;
    /* fmin() and fmax() pass over NaN, so it stands for "no vote yet". */
    for (int64_t i = 0; i < total_count; i++)
        totals[i] = forest->aggregate == TN_ADD ? 0 : NAN;
    for (int64_t first = 0; first < count; first += BLOCK_SAMPLES) {
        const void *samples = (const char *)x->data + (size_t)(first * features) * tenon_dtype_size(x->dtype);
        block work = {samples, tn_min(BLOCK_SAMPLES, count - first), features,
                      totals + first * forest->target_count};
        if (forest->wide_thresholds)
            walk_block(forest, work, (walk_kind){.is_wide = true});
        else if (forest->sets.count || has_nan(samples, work.count * features))
            walk_block(forest, work, (walk_kind){0});
        else
            walk_block(forest, work, (walk_kind){.is_plain = true});
    }
    for (int64_t i = 0; forest->aggregate != TN_ADD && i < total_count; i++)
        totals[i] = isnan(totals[i]) ? 0 : totals[i];
}

tn_value tn_walk_forest(tn_builder *b, const tn_forest *forest, tn_value samples)
{
    tn_require_at_most(b, tn_size_constant(b->sizes, forest->feature_count), samples->dims[1],
                       "the input must have every feature that the trees test");
    samples = tn_cast(b, samples, forest->wide_thresholds ? TN_F64 : TN_F32);
    tn_shape shape = {2, {samples->dims[0], tn_size_constant(b->sizes, forest->target_count)}};
    return tn_host(b, (tn_host_work){"walk_trees", walk_trees, forest}, &samples, 1, TN_F64, &shape);
}
