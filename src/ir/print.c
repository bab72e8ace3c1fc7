/* A graph as text, one live node to a line. */
#include <inttypes.h>

#include "ir/graph.h"

#define MOST_ELEMENTS_SHOWN 8

void tn_print_shape(tn_text *text, tn_sizes *sizes, int rank, const tn_size *dims)
{
    tn_print(text, "[");
    for (int axis = 0; axis < rank; axis++) {
        tn_print(text, "%s", axis ? ", " : "");
        tn_size_print(text, sizes, dims[axis]);
    }
    tn_print(text, "]");
}

void tn_print_scalar(tn_text *text, tn_dtype dtype, tn_scalar value)
{
    if (tn_is_float(dtype))
        tn_print(text, "%g", value.real);
    else if (dtype == TN_U64)
        tn_print(text, "%" PRIu64, (uint64_t)value.integer);
    else
        tn_print(text, "%" PRId64, value.integer);
}

void tn_print_origin(tn_text *text, const tn_origin *origin)
{
    if (origin) {
        tn_print(text, "  # ");
        tn_print_quoted(text, origin->name);
    }
    tn_print(text, "\n");
}

static void print_axes(tn_text *text, tn_axes axes)
{
    tn_print(text, " over");
    for (int axis = 0; axis < TN_MAX_RANK; axis++) {
        if (axes & TN_AXIS(axis))
            tn_print(text, " %d", axis);
    }
}

static void print_constant(tn_text *text, tn_sizes *sizes, tn_value node)
{
    int64_t count = tn_static_count(sizes, node);
    for (int64_t i = 0; count <= MOST_ELEMENTS_SHOWN && i < count; i++) {
        tn_print(text, " ");
        tn_print_scalar(text, node->dtype, tn_scalar_load(node->dtype, node->attributes.constant.data, i));
    }
}

/* As the source's subscripts, in the result's coordinates: [i1, 32 + i0]. */
static void print_view(tn_text *text, tn_sizes *sizes, tn_value node)
{
    tn_view view = tn_view_of(node);
    tn_print(text, "[");
    for (int source = 0; source < node->inputs[0]->rank; source++) {
        tn_print(text, "%s", source ? ", " : "");
        bool started = !tn_size_is(sizes, view.starts[source], 0);
        if (started)
            tn_size_print(text, sizes, view.starts[source]);
        for (int axis = 0; axis < node->rank; axis++) {
            if (view.source_axes[axis] != source)
                continue;
            tn_print(text, "%si%d", started ? " + " : "", axis);
            if (!tn_size_is(sizes, view.steps[axis], 1)) {
                tn_print(text, "*");
                tn_size_print(text, sizes, view.steps[axis]);
            }
            started = true;
        }
        tn_print(text, "%s", started ? "" : "0");
    }
    tn_print(text, "]");
}

static void print_details(tn_text *text, tn_sizes *sizes, tn_value node)
{
    const tn_attributes *a = &node->attributes;
    switch (node->primitive) {
    case TN_INPUT:
    case TN_PARAMETER:
    case TN_RESULT: tn_print(text, " #%d", a->index); break;
    case TN_CONSTANT: print_constant(text, sizes, node); break;
    case TN_VIEW: print_view(text, sizes, node); return;
    case TN_APPEND:
    case TN_CONCAT:
    case TN_CROSS_ENTROPY: print_axes(text, TN_AXIS(a->axis)); break;
    case TN_SOFTMAX:
    case TN_LOG_SOFTMAX: print_axes(text, a->axes); break;
    case TN_GATHER:
        tn_print(text, " at");
        for (int axis = 0; axis < node->inputs[0]->rank; axis++)
            tn_print(text, a->gather.follows[axis] == TN_INDEXED ? " index" : " i%d",
                     a->gather.follows[axis]);
        break;
    case TN_REDUCE:
        tn_print(text, " by %s", tn_functions[a->reduce.function].name);
        print_axes(text, a->reduce.axes);
        break;
    case TN_BLOCK_MATMUL: tn_print(text, " of %d bits", a->blocks.bits); break;
    case TN_BYTE_CONVOLUTION:
    case TN_CONVOLUTION:
        tn_print(text, "%s groups %" PRId64 " padding", a->convolution.channels_last ? " channels last" : "",
                 a->convolution.groups);
        break;
    case TN_SCAN:
    case TN_SCATTER: tn_print(text, " by %s", tn_functions[a->function].name); break;
    case TN_SORT: tn_print(text, a->descending ? " descending" : " ascending"); break;
    case TN_ATTENTION:
    case TN_ATTENTION_GRADIENT:
        tn_print(text, " scale %g", a->attention.scale);
        if (a->attention.dropout > 0)
            tn_print(text, " dropout %g key", a->attention.dropout);
        break;
    case TN_NORMALIZE:
        tn_print(text, "%s epsilon %g", a->normalize.centered ? " centered" : "", a->normalize.epsilon);
        print_axes(text, a->normalize.axes);
        break;
    case TN_REQUIRE: tn_print(text, " "), tn_print_quoted(text, a->requirement.message); break;
    case TN_HOST: tn_print(text, " %s", a->host.name); break;
    default: break;
    }
    if (node->size_count) {
        tn_print(text, " ");
        tn_print_shape(text, sizes, node->size_count, node->sizes);
    }
}

static void print_region(tn_text *text, tn_sizes *sizes, const tn_region *region, const int *uses, int indent)
{
    for (int n = 0; n < region->nodes.count; n++) {
        tn_value node = region->nodes.items[n];
        if (!uses[node->id])
            continue;
        tn_print(text, "%*s%%%d", indent, "", node->id);
        if (node->dtype != TENON_UNDEFINED) {
            tn_print(text, ": %s", tenon_dtype_name(node->dtype));
            tn_print_shape(text, sizes, node->rank, node->dims);
        }
        tn_print(text, " = %s", tn_primitive_name(node));
        for (int i = 0; i < node->input_count; i++)
            tn_print(text, " %%%d", node->inputs[i]->id);
        print_details(text, sizes, node);
        tn_print_origin(text, node->origin);
        for (int i = 0; i < tn_region_count(node); i++) {
            if (i)
                tn_print(text, "%*selse\n", indent, "");
            print_region(text, sizes, node->attributes.regions[i], uses, indent + 4);
        }
    }
    tn_print(text, "%*sreturn", indent, "");
    for (int i = 0; i < region->results.count; i++)
        tn_print(text, " %%%d", region->results.items[i]->id);
    tn_print(text, "\n");
}

void tn_print_graph(tn_text *text, const tn_graph *graph)
{
    static const char *const relations[] = {"== 0", "!= 0", ">= 0"};
    for (int i = 0; i < graph->sizes->guards.count; i++) {
        const tn_guard *guard = &graph->sizes->guards.items[i];
        tn_print(text, "guard ");
        tn_size_print_unresolved(text, graph->sizes, guard->size);
        tn_print(text, " %s\n", relations[guard->relation]);
    }
    print_region(text, graph->sizes, &graph->body, tn_count_uses(graph), 0);
}
