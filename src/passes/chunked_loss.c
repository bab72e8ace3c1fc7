/* A linear layer that feeds only the loss runs a chunk of rows at a time, so the full logits never exist.
 *
 * Between the two, models slice, transpose and flatten the rows, and cast, scale or bias the logits. What
 * moves rows is done to the layer's input instead, and what changes logits is done to each chunk. */
#include "base/integer.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

#define LONGEST_CHAIN 12

typedef struct link {
    tn_value node;
    int class_axis;
    int operand; /* that leads to the matmul */
} link;

/* The nodes from the loss's scores back to the matmul, which is the last. */
typedef struct chain {
    int count;
    link links[LONGEST_CHAIN];
} chain;

typedef struct chunking {
    tn_sizes *sizes;
    int64_t fewest_rows, fewest_elements, class_multiple;
    const int *uses;
    chain **chains; /* by the loss's id */
} chunking;

/* ---- Finding the matmul ---- */

static bool varies_only_along(tn_sizes *sizes, tn_value x, int kept_axis)
{
    for (int axis = 0; axis < x->rank; axis++) {
        bool repeats = x->primitive == TN_VIEW && x->attributes.source_axes[axis] == TN_BROADCAST;
        if (axis != kept_axis && !repeats && !tn_size_is(sizes, x->dims[axis], 1))
            return false;
    }
    return true;
}

/* The axis of a view's or a reshape's source that holds the classes, whole and in order; or -1. */
static int source_class_axis(tn_sizes *sizes, tn_value x, int class_axis)
{
    tn_value source = x->inputs[0];
    int from = x->primitive == TN_VIEW     ? x->attributes.source_axes[class_axis]
               : class_axis == x->rank - 1 ? source->rank - 1
                                           : -1;
    if (from < 0 || !tn_size_equal(sizes, x->dims[class_axis], source->dims[from]))
        return -1;
    return x->primitive == TN_RESHAPE || tn_size_is(sizes, x->sizes[class_axis], 1) ? from : -1;
}

static bool follow(const chunking *job, chain *path, int depth, tn_value x, int class_axis)
{
    if (depth == LONGEST_CHAIN || class_axis < 0 || job->uses[x->id] != 1)
        return false;
    link *own = &path->links[depth];
    *own = (link){x, class_axis};
    path->count = depth + 1;
    /* Logits that are no larger than the layer's input are not worth a loop. */
    if (x->primitive == TN_MATMUL)
        return x->rank == 2 && class_axis == 1 &&
               !tn_size_at_most(job->sizes, x->dims[1], x->inputs[0]->dims[1]);
    if (tn_only_moves(x))
        return follow(job, path, depth + 1, x->inputs[0], source_class_axis(job->sizes, x, class_axis));
    int varying_count = 0;
    for (int i = 0; x->primitive == TN_ELEMENTWISE && i < x->input_count; i++) {
        if (!varies_only_along(job->sizes, x->inputs[i], class_axis)) {
            own->operand = i;
            varying_count++;
        }
    }
    return varying_count == 1 && follow(job, path, depth + 1, x->inputs[own->operand], class_axis);
}

/* Few classes make for many rows, or a chunk would be too little work. */
static int64_t rows_per_chunk(const chunking *job, tn_value loss)
{
    int64_t classes;
    if (!tn_size_is_constant(job->sizes, loss->inputs[0]->dims[loss->attributes.axis], &classes) ||
        classes < 2)
        return INT64_MAX;
    return tn_max(job->fewest_rows, job->fewest_elements / classes);
}

/* ---- Building the loop ---- */

typedef struct body {
    const chain *path;
    const tn_value *replacements;
    tn_value features, labels; /* [rows, features] and [rows, 1] */
    tn_value weights;          /* [features, classes and padding] */
    tn_size chunk_rows;
} body;

/* `x` as a matrix with that axis last. */
static tn_value as_rows(tn_builder *b, tn_value x, int last_axis)
{
    int order[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        order[axis] = axis == x->rank - 1 ? last_axis : axis + (axis >= last_axis);
    tn_shape shape = {2, {tn_size_of_axes(b->sizes, x, ~TN_AXIS(last_axis)), x->dims[last_axis]}};
    return tn_reshape_unchecked(b, tn_permute(b, x, order), &shape);
}

static tn_value move_features(tn_builder *b, const chain *path, const tn_value *replacements)
{
    tn_value features = replacements[path->links[path->count - 1].node->inputs[0]->id];
    tn_size width = features->dims[1];
    for (int i = path->count - 2; i >= 0; i--) {
        const link *own = &path->links[i];
        if (own->node->primitive == TN_ELEMENTWISE)
            continue;
        bool is_view = own->node->primitive == TN_VIEW;
        tn_view view = is_view ? tn_view_of(own->node) : (tn_view){tn_shape_of(own->node)};
        view.shape.dims[own->class_axis] = width;
        features =
            is_view ? tn_apply_view(b, features, &view) : tn_reshape_unchecked(b, features, &view.shape);
    }
    return as_rows(b, features, path->links[0].class_axis);
}

/* A tensor that varies only by class, for each row of a chunk. */
static tn_value for_each_row(tn_builder *b, tn_value x, int class_axis, const tn_shape *chunk)
{
    tn_view view = tn_identity_view(b, x);
    view.shape = *chunk;
    view.source_axes[0] = TN_BROADCAST;
    view.source_axes[1] = class_axis;
    view.steps[0] = view.steps[1] = b->sizes->one;
    return tn_apply_view(b, x, &view);
}

static tn_value chunk_logits(tn_builder *b, const body *job, tn_value features)
{
    tn_value matmul = job->path->links[job->path->count - 1].node, weights = job->weights;
    const tn_origin *origin = b->origin;
    b->origin = matmul->origin;
    tn_value logits = (matmul->dtype == weights->dtype ? tn_matmul : tn_matmul_wide)(b, features, weights);
    logits = tn_slice(b, logits, 1, b->sizes->zero, 1, matmul->dims[1]);
    tn_shape shape = tn_shape_of(logits);
    for (int i = job->path->count - 2; i >= 0; i--) {
        const link *own = &job->path->links[i];
        tn_node sketch = *own->node;
        tn_value inputs[3];
        if (sketch.primitive != TN_ELEMENTWISE)
            continue;
        b->origin = sketch.origin;
        for (int k = 0; k < sketch.input_count; k++)
            inputs[k] = k == own->operand ? logits
                                          : for_each_row(b, job->replacements[sketch.inputs[k]->id],
                                                         own->class_axis, &shape);
        sketch.rank = shape.rank;
        sketch.dims = shape.dims;
        logits = tn_remake(b, &sketch, inputs);
    }
    b->origin = origin;
    return logits;
}

/* Chunks are of one size, so the last may repeat a few rows of the one before. */
static void build_body(tn_builder *b, void *closure, tn_size trip, const tn_value *carried, tn_value *results)
{
    (void)carried;
    const body *job = closure;
    tn_size start = tn_size_min(b->sizes, tn_size_multiply(b->sizes, trip, job->chunk_rows),
                                tn_size_subtract(b->sizes, job->features->dims[0], job->chunk_rows));
    tn_value logits = chunk_logits(b, job, tn_slice(b, job->features, 0, start, 1, job->chunk_rows));
    results[0] = tn_cross_entropy(b, logits, tn_slice(b, job->labels, 0, start, 1, job->chunk_rows), 1);
}

/* The padding goes where the classes lie, so that a transposed weight is copied in order. */
static tn_value pad_classes(tn_builder *b, tn_value weights, int64_t multiple)
{
    int64_t classes;
    if (!multiple || !tn_size_is_constant(b->sizes, weights->dims[1], &classes) || classes % multiple == 0)
        return weights;
    bool is_transposed = weights->primitive == TN_VIEW && weights->attributes.source_axes[1] == 0;
    tn_size before[] = {b->sizes->zero, b->sizes->zero}, after[] = {b->sizes->zero, b->sizes->zero};
    after[!is_transposed] = tn_size_constant(b->sizes, multiple - classes % multiple);
    weights = is_transposed ? tn_swap_axes(b, weights, 0, 1) : weights;
    weights = tn_pad(b, weights, before, after, tn_real(b, weights->dtype, 0));
    return is_transposed ? tn_swap_axes(b, weights, 0, 1) : weights;
}

static tn_value translate(tn_builder *b, void *closure, tn_value loss, const tn_value *replacements)
{
    const chunking *job = closure;
    tn_sizes *s = b->sizes;
    if (!job->chains[loss->id])
        return NULL;
    body chunk = {job->chains[loss->id], replacements};
    chunk.features = move_features(b, chunk.path, replacements);
    chunk.labels = as_rows(b, replacements[loss->inputs[1]->id], loss->attributes.axis);
    tn_value matmul = chunk.path->links[chunk.path->count - 1].node;
    chunk.weights = pad_classes(b, replacements[matmul->inputs[1]->id], job->class_multiple);
    tn_size rows = chunk.features->dims[0];
    tn_size trips = tn_size_divide_up(s, rows, tn_size_constant(s, rows_per_chunk(job, loss)));
    chunk.chunk_rows = tn_size_divide_up(s, rows, trips);
    tn_value stack;
    tn_loop(b, trips, NULL, 0, 1, build_body, &chunk, &stack);

    tn_size computed = tn_size_multiply(s, trips, chunk.chunk_rows),
            head = tn_size_subtract(s, computed, chunk.chunk_rows);
    tn_size tail = tn_size_subtract(s, rows, head);
    stack = tn_reshape_unchecked(b, stack, &(tn_shape){1, {computed}});
    tn_value pieces[] = {tn_slice(b, stack, 0, s->zero, 1, head), NULL};
    pieces[1] = tn_slice(b, stack, 0, tn_size_subtract(s, computed, tail), 1, tail);
    tn_shape shape = tn_shape_of(loss);
    return tn_reshape_unchecked(b, tn_concat(b, pieces, 2, 0), &shape);
}

const tn_graph *tn_chunk_losses(const tn_graph *graph, const tn_target *target, bool for_training)
{
    chunking job = {graph->sizes,
                    for_training ? target->training_chunk_rows : target->loss_chunk_rows,
                    target->loss_chunk_elements,
                    target->loss_class_multiple,
                    tn_count_uses(graph),
                    TN_NEW(graph->arena, chain *, graph->nodes.count)};
    bool found = false;
    for (int id = 0; id < graph->nodes.count; id++) {
        tn_value loss = graph->nodes.items[id];
        chain path;
        if (!job.uses[id] || loss->primitive != TN_CROSS_ENTROPY || tn_depends_on_data(loss) ||
            tn_element_size_count(job.sizes, loss)->high <= rows_per_chunk(&job, loss) ||
            !follow(&job, &path, 0, loss->inputs[0], loss->attributes.axis))
            continue;
        job.chains[id] = TN_COPY(graph->arena, &path, 1);
        found = true;
    }
    return found ? tn_translate(graph, translate, &job) : graph;
}
