/* Questions about nodes. */
#include "ir/graph.h"

#include "base/integer.h"
#include "base/tensor.h"

/* Larger constants are not searched for being uniform. */
#define LARGEST_UNIFORM_CONSTANT 64

tn_view tn_view_of(tn_value view)
{
    tn_view map = {.shape = tn_shape_of(view)};
    for (int axis = 0; axis < view->rank; axis++) {
        map.source_axes[axis] = (int)view->attributes.source_axes[axis];
        map.steps[axis] = view->sizes[axis];
    }
    for (int axis = 0; axis < view->inputs[0]->rank; axis++)
        map.starts[axis] = view->sizes[view->rank + axis];
    return map;
}

tn_shape tn_shape_of(tn_value x)
{
    tn_shape shape = {.rank = x->rank};
    for (int axis = 0; axis < x->rank; axis++)
        shape.dims[axis] = x->dims[axis];
    return shape;
}

bool tn_has_shape(tn_sizes *sizes, tn_value x, const tn_shape *shape)
{
    bool same = x->rank == shape->rank;
    for (int axis = 0; same && axis < x->rank; axis++)
        same = tn_size_equal(sizes, x->dims[axis], shape->dims[axis]);
    return same;
}

tn_size tn_size_of_axes(tn_sizes *sizes, tn_value x, tn_axes axes)
{
    tn_size product = sizes->one;
    for (int axis = 0; axis < x->rank; axis++) {
        if (axes & TN_AXIS(axis))
            product = tn_size_multiply(sizes, product, x->dims[axis]);
    }
    return product;
}

tn_size tn_element_size_count(tn_sizes *sizes, tn_value x)
{
    return tn_size_product(sizes, x->dims, x->rank);
}

bool tn_depends_on_data(tn_value x)
{
    bool depends = false;
    for (int axis = 0; axis < x->rank; axis++)
        depends |= x->dims[axis]->from_data;
    return depends;
}

int64_t tn_static_count(tn_sizes *sizes, tn_value x)
{
    int64_t count = 1, size;
    bool dynamic = false;
    for (int axis = 0; axis < x->rank; axis++) {
        if (tn_size_is_constant(sizes, x->dims[axis], &size))
            count = tn_saturating_multiply(count, size);
        else
            dynamic = true;
    }
    return dynamic && count != 0 ? -1 : count;
}

int64_t tn_static_bytes(tn_sizes *sizes, tn_value x)
{
    return tn_saturating_multiply(tn_static_count(sizes, x), (int64_t)tenon_dtype_size(x->dtype));
}

tn_value tn_beneath_views(tn_value x)
{
    return tn_only_moves(x) ? x->inputs[0]->beneath_views : x;
}

bool tn_is_widened_weight(tn_value x)
{
    return tn_is_function(x, TN_CAST) && x->dtype == TN_F32 && tn_is_half(x->inputs[0]->dtype) &&
           tn_beneath_views(x->inputs[0])->primitive == TN_CONSTANT;
}

bool tn_keeps_order(tn_sizes *sizes, tn_value x)
{
    if (x->primitive != TN_VIEW)
        return x->primitive == TN_RESHAPE;
    tn_value source = x->inputs[0];
    for (int axis = 0, from = 0;; axis++, from++) {
        while (axis < x->rank && tn_size_is(sizes, x->dims[axis], 1))
            axis++;
        while (from < source->rank && tn_size_is(sizes, source->dims[from], 1))
            from++;
        if (axis == x->rank || from == source->rank)
            return axis == x->rank && from == source->rank;
        if (x->attributes.source_axes[axis] != from || !tn_size_is(sizes, x->sizes[axis], 1) ||
            !tn_size_equal(sizes, x->dims[axis], source->dims[from]))
            return false;
    }
}

bool tn_is_uniform(tn_sizes *sizes, tn_value x, tn_scalar *out_value)
{
    x = tn_beneath_views(x);
    int64_t count = x->primitive == TN_CONSTANT ? tn_static_count(sizes, x) : 0;
    if (count < 1 || count > LARGEST_UNIFORM_CONSTANT)
        return false;
    const char *bytes = x->attributes.constant.data;
    size_t size = tenon_dtype_size(x->dtype);
    *out_value = tn_scalar_load(x->dtype, bytes, 0);
    return memcmp(bytes, bytes + size, (size_t)(count - 1) * size) == 0;
}

/* Whether `x` is an if or a loop that decides a size. Nodes may use that size and read none of its results.
 */
static bool decides_size(tn_value x)
{
    for (int n = 0; x->primitive == TN_IF && n < x->attributes.regions[0]->nodes.count; n++) {
        if (x->attributes.regions[0]->nodes.items[n]->primitive == TN_BIND)
            return true;
    }
    return tn_rebinds(x);
}

static void count_region_uses(const tn_region *region, int *uses)
{
    for (int i = 0; i < region->results.count; i++)
        uses[region->results.items[i]->id]++;
    for (int n = region->nodes.count - 1; n >= 0; n--) {
        tn_value node = region->nodes.items[n];
        uses[node->id] += tn_is_effect(node) || decides_size(node);
        if (!uses[node->id])
            continue;
        for (int i = 0; i < node->input_count; i++)
            uses[node->inputs[i]->id]++;
        for (int i = 0; i < tn_region_count(node); i++)
            count_region_uses(node->attributes.regions[i], uses);
    }
}

int *tn_count_uses(const tn_graph *graph)
{
    int *uses = TN_NEW(graph->arena, int, graph->nodes.count);
    count_region_uses(&graph->body, uses);
    return uses;
}

const char *tn_primitive_name(tn_value x)
{
    static const char *const names[TN_PRIMITIVE_COUNT] = {
        [TN_INPUT] = "input",
        [TN_PARAMETER] = "carried",
        [TN_CONSTANT] = "constant",
        [TN_SIZES] = "sizes",
        [TN_IOTA] = "iota",
        [TN_RESHAPE] = "reshape",
        [TN_VIEW] = "view",
        [TN_CONCAT] = "concat",
        [TN_GATHER] = "gather",
        [TN_REDUCE] = "reduce",
        [TN_SCATTER] = "scatter",
        [TN_SCAN] = "scan",
        [TN_SORT] = "sort",
        [TN_MATMUL] = "matmul",
        [TN_CONVOLUTION] = "convolution",
        [TN_ATTENTION] = "attention",
        [TN_ATTENTION_GRADIENT] = "attention_gradient",
        [TN_BYTE_MATMUL] = "byte_matmul",
        [TN_BYTE_CONVOLUTION] = "byte_convolution",
        [TN_BLOCK_MATMUL] = "block_matmul",
        [TN_SOFTMAX] = "softmax",
        [TN_LOG_SOFTMAX] = "log_softmax",
        [TN_CROSS_ENTROPY] = "cross_entropy",
        [TN_NORMALIZE] = "normalize",
        [TN_IF] = "if",
        [TN_LOOP] = "loop",
        [TN_RESULT] = "result",
        [TN_READ_BACK] = "read_back",
        [TN_BIND] = "bind",
        [TN_REQUIRE] = "require",
        [TN_HOST] = "host",
        [TN_BUNDLE] = "bundle",
        [TN_PRECOMPUTED] = "precomputed",
        [TN_APPEND] = "append",
    };
    return x->primitive == TN_ELEMENTWISE ? tn_functions[x->attributes.function].name : names[x->primitive];
}

typedef struct host_job {
    tn_host_function *function;
    tn_host_call call;
} host_job;

static void run_host_job(void *argument)
{
    const host_job *job = argument;
    job->function(&job->call);
}

tenon_status tn_call_host(tn_value node, const tn_host_call *call, tenon_error *error)
{
    host_job job = {node->attributes.host.function, *call};
    job.call.settings = node->attributes.host.settings;
    tenon_status status =
        tn_tensor_bytes(call->result) ? tn_try(call->arena, run_host_job, &job, error) : TENON_OK;
    if (status != TENON_OK)
        tn_error_at(error, node->origin);
    return status;
}
