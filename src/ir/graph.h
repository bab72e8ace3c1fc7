/* The compiler's graph: primitives with symbolic sizes.
 *
 * A node is one primitive and the tensor that it gives. Nodes never change: a pass builds a new graph.
 * Their ids follow the order of creation, which is always an order in which they can run. */
#ifndef TN_IR_GRAPH_H
#define TN_IR_GRAPH_H

#include "ir/elementwise.h"
#include "shape/size.h"

typedef const struct tn_node *tn_value;
typedef struct tn_region tn_region;

/* A set of axes, one bit each. */
typedef uint32_t tn_axes;
#define TN_AXIS(axis) ((tn_axes)1 << (axis))

typedef struct tn_shape {
    int rank;
    tn_size dims[TN_MAX_RANK];
} tn_shape;

/* Each comment gives a primitive's inputs, then its `sizes` and its attributes. */
typedef enum tn_primitive {
    /* Sources. */
    TN_INPUT,     /* `index` among the model's inputs */
    TN_PARAMETER, /* `index` among the values that its loop carries */
    TN_CONSTANT,  /* `constant` */
    TN_SIZES,     /* a small tensor whose elements are `sizes` */
    TN_IOTA,      /* 0, 1, 2... as int64, of rank 1 */

    TN_ELEMENTWISE, /* operands of the result's shape; `function` */

    /* Moving data. */
    TN_RESHAPE, /* x, read in row-major order */
    TN_VIEW,    /* x; see tn_view */
    TN_CONCAT,  /* pieces; `axis` */
    TN_GATHER,  /* data, then int64 indices of the result's shape; `gather` */

    TN_REDUCE, /* x; `reduce`. The reduced axes stay, with size 1 */

    /* base[rows, columns], updates[count, columns], and int64 rows[count], all in range; `function`. Combines
     * each row of updates, in order, into its row of the base: by add, mul, min or max, or by select, which
     * replaces it. The type is float32, float64, int64 or uint64. */
    TN_SCATTER,

    /* Along a row, in a scatter's types. */
    TN_SCAN, /* x[outer, length, inner]; `function`, add or mul. Gives the total so far along the length */
    TN_SORT, /* x[rows, length]; `descending`. Gives int64[rows, count]: the places of each row's first
                elements in order. Equal ones keep their order, -0 equals 0, and NaN is the greatest */

    /* Heavy. 16-bit operands are summed in float32, which a matmul's result may keep. */
    TN_MATMUL,      /* a[batch..., m, k], b[batch..., k, n] */
    TN_CONVOLUTION, /* x[n, c, in...], filter[out, c / groups, kernel...]; the padding before each axis,
                       then after each; `convolution` */
    TN_ATTENTION,   /* q[b, h, queries, d], k[b, h, keys, d], v[b, h, keys, e], and perhaps a float
                       bias[b, h, queries, keys]; the dropout's key, if it has any; `attention`. Gives
                       dropout(softmax(scale·q·kᵀ + bias))·v as [b, queries, h, e], the order in which models
                       go on to use it. A key whose bias is -inf need not be read */

    /* q, k, v, then attention's result and that result's gradient, both as [b, h, queries, e], and perhaps
     * the bias; the rest as for attention. Gives a vector that holds the gradients of q, k and v in turn,
     * each in the order [b, positions, h, features]. */
    TN_ATTENTION_GRADIENT,

    /* Quantized, and heavy too. The first two take int8 or uint8 operands, and then the zero point of each,
     * in its type and of its rank. They give the exact product of the operands less their zero points, as
     * int32. */
    TN_BYTE_MATMUL,      /* a, b, zero points [batch..., m, 1] and [batch..., 1, n] */
    TN_BYTE_CONVOLUTION, /* x, filter, zero points [1...] and [out, 1...]; the rest as for a convolution */

    /* Floats x[m, k], uint8 codes[n, blocks, bytes], scales[n, blocks] of up to 32 bits, and perhaps float
     * zero points of that shape, which are otherwise 2^(bits - 1); `blocks`. Gives x·wᵀ[m, n] in the type of
     * its sums, where w is (code - zero point) · scale. A byte has its first code in its lowest bits, and the
     * last block may reach past k. */
    TN_BLOCK_MATMUL,

    /* Composite: each has a decomposition into the above, and is computed in at least float32. */
    TN_SOFTMAX,       /* x; `axes` */
    TN_LOG_SOFTMAX,   /* x; `axes` */
    TN_CROSS_ENTROPY, /* scores, and int64 labels whose class axis has size 1; `axis`. Gives each label's
                         negative log-probability */
    TN_NORMALIZE,     /* x; `normalize` */

    /* Control. A region reads the values of those around it directly. */
    TN_IF,   /* a bool scalar; `regions`: then, else */
    TN_LOOP, /* the first carried values; the trip count, the symbol that counts trips, and see tn_rebinds();
                `regions[0]`, whose results are the next carried values, then values to stack along a new
                first axis, the last of which are the carried values as each trip found them */
    TN_RESULT, /* an if or a loop; `index` among its results */

    /* Effects, which give no tensor and are kept although nothing reads them. */
    TN_READ_BACK, /* int64 elements; a symbol to bind to each */
    TN_BIND,      /* a symbol, and the size to bind it to */
    TN_REQUIRE,   /* two sizes; `requirement` */

    TN_HOST, /* operands; `host`: one C function, which runs only on the CPU */

    TN_BUNDLE, /* see bundle.h. Only lowerings read it, so it is never live */

    /* Storage, which only the last passes bring in. */
    TN_PRECOMPUTED, /* `formula`, over constants alone, which the device computes once */
    TN_APPEND,      /* an input with spare room, then pieces; where the first piece goes; `axis`. Writes the
                       pieces into that very input, and gives all of it */

    TN_PRIMITIVE_COUNT
} tn_primitive;

/* What a host function is given. The tensors are dense, aligned and on the host, and coded ones come as their
 * codes. The result has its shape, and at least one element. */
typedef struct tn_host_call {
    tn_arena *arena; /* for the call's own memory, new strings included; raise in it to fail the run */
    const void *settings;
    const tenon_tensor *operands;
    int operand_count;
    const tenon_tensor *result;
} tn_host_call;

/* Fills in every element of the result. Many threads may be calling it at once. */
typedef void tn_host_function(const tn_host_call *call);

typedef enum tn_bundle_kind {
    TN_CODED,  /* a tensor of a coded type: its codes */
    TN_LISTED, /* a sequence whose length is known: its tensors */
    TN_PACKED, /* any sequence: see bundle.h */
    TN_PAIRED, /* keys[count] and values[count]: a map. With values[maps, count], a sequence of maps */
    TN_MAYBE,  /* an optional: a bool scalar and the value; or nothing, if it is known to be absent */
    TN_UNKNOWN /* what a refused node would have given, in a report that goes on past it */
} tn_bundle_kind;

typedef enum tn_comparison {
    TN_MUST_EQUAL,
    TN_MUST_BE_AT_MOST,
    TN_MUST_NOT_RUN /* the first size counts the runs of a region that cannot; the message is all of the error
                     */
} tn_comparison;

/* Which operand of an elementwise min or max takes the gradient where the two are equal. */
typedef enum tn_ties { TN_TIES_ARE_SHARED, TN_TIES_GO_TO_FIRST, TN_TIES_GO_TO_SECOND } tn_ties;

/* Nodes are compared bytewise, so start from tn_sketch(), which zeroes the padding. */
typedef union tn_attributes {
    int index;
    int axis;
    bool descending;
    tn_axes axes;
    struct {
        tn_function function;
        tn_ties ties;
    };
    struct {
        const void *data; /* dense, at any byte address */
        bool from_model;  /* lives as long as the model, so its address identifies it across variants */
        bool mapped;      /* lies in a mapped file */
    } constant;
    int8_t source_axes[TN_MAX_RANK];
    struct {
        /* For each axis of the data: the axis of the result whose coordinate it takes, or TN_INDEXED to
         * take that of the next index tensor. An index outside its axis is an error at run time. */
        int8_t follows[TN_MAX_RANK];
        bool wraps; /* whether a negative index counts from the end */
    } gather;
    struct {
        tn_function function; /* add, mul, min or max */
        tn_axes axes;
        bool for_loss;   /* only keeps it apart from a softmax's equal reduction */
        bool first_wins; /* of equal extremes, the first takes the whole gradient; otherwise they share it */
    } reduce;
    struct {
        int64_t groups;
        int32_t strides[TN_MAX_RANK / 2], dilations[TN_MAX_RANK / 2];

        /* Set by the layout pass, for every convolution that a device keeps: the input is then [n, in..., c],
         * the filter [out, kernel..., c / groups], and the result [n, out..., filters]. */
        bool channels_last;
    } convolution;
    struct {
        int bits;             /* 2, 4 or 8 */
        bool may_round_input; /* to int8, with a scale for each block */
    } blocks;
    struct {
        double scale;
        double dropout;            /* the ratio, as in tn_drop_out() over [b, h, queries, keys] */
        bool nan_weights_are_zero; /* as exporters ask for rows that are wholly masked */
    } attention;
    struct {
        double epsilon; /* gives x / sqrt(mean(x²) + epsilon) over `axes` */
        tn_axes axes;
        bool centered; /* subtracts the mean from x first */
    } normalize;
    tn_region *regions[2];
    tn_value formula;
    struct {
        const char *message;
        tn_comparison comparison;
    } requirement;
    struct {
        const char *name;
        tn_host_function *function;
        const void *settings;
        bool gives_strings;
    } host;
    struct {
        tn_bundle_kind kind;
        int least_rank, most_rank; /* among a sequence's tensors */
    } bundle;
} tn_attributes;

/* The inputs of a block matmul after the first. */
enum { TN_BLOCK_CODES = 1, TN_BLOCK_SCALES, TN_BLOCK_ZERO_POINTS };

#define TN_INDEXED (-1)
#define TN_BROADCAST (-1)

/* The ONNX node that a primitive came from. Both strings are the model's own text. */
typedef struct tn_origin {
    const char *name;
    const char *op_type;
    const void *source; /* the importer's record of the node; within a function, of the outermost call */
    int merged_count;   /* if a pass made one primitive do the work of several nodes, this lists them all */
    const struct tn_origin *const *merged;
} tn_origin;

typedef struct tn_node {
    int id;
    tn_primitive primitive;
    tn_dtype dtype; /* TENON_UNDEFINED if it gives no tensor */
    int rank, input_count, size_count;
    const tn_size *dims;
    const tn_value *inputs;
    const tn_size *sizes;
    tn_attributes attributes;
    tn_region *region;
    const tn_origin *origin; /* NULL for the model's inputs */
    tn_value beneath_views;  /* not set in a sketch; ask tn_beneath_views() */

    /* A node of the backward pass never stands in for an equal one of the forward pass, or the other way
     * round. That is how a value comes to be computed again instead of being kept. */
    bool in_backward;
} tn_node;

typedef TN_LIST(tn_value) tn_values;

struct tn_region {
    tn_region *parent;
    tn_values nodes; /* its own, in order */
    tn_values results;
    bool closed;
    struct tn_loop_notes *notes; /* of the loop whose body it is, while that is being built */
};

typedef struct tn_graph {
    tn_arena *arena;
    tn_sizes *sizes;
    tn_values nodes; /* those of every region, by id */
    tn_region body;
    /* How many of the last results are gradients. A caller may take one away while the run goes on, so no
     * step reads its memory. */
    int gradient_count;

    bool rounds_every_step; /* so that no kernel keeps a 16-bit float in float32 */
} tn_graph;

/* The affine views: any mix of permuting, broadcasting, slicing and sliding windows. Along each axis of
 * the source, the element read is at `starts[source axis]` plus step·coordinate for every axis of the
 * result that names it. */
typedef struct tn_view {
    tn_shape shape;
    int source_axes[TN_MAX_RANK]; /* for each axis of the result; or TN_BROADCAST */
    tn_size steps[TN_MAX_RANK];   /* for each axis of the result */
    tn_size starts[TN_MAX_RANK];  /* for each axis of the source */
} tn_view;

/* The map of a TN_VIEW node. */
tn_view tn_view_of(tn_value view);

tn_shape tn_shape_of(tn_value x);
bool tn_has_shape(tn_sizes *sizes, tn_value x, const tn_shape *shape);
tn_size tn_size_of_axes(tn_sizes *sizes, tn_value x, tn_axes axes);
tn_size tn_element_size_count(tn_sizes *sizes, tn_value x);

/* Whether any of its sizes is known only once the run has computed something. */
bool tn_depends_on_data(tn_value x);

/* The number of elements if it is a constant, otherwise -1. */
int64_t tn_static_count(tn_sizes *sizes, tn_value x);

/* The bytes of a tensor whose number of elements is a constant. */
int64_t tn_static_bytes(tn_sizes *sizes, tn_value x);

static inline bool tn_only_moves(tn_value x)
{
    return x->primitive == TN_VIEW || x->primitive == TN_RESHAPE;
}

/* The first node under `x`, or `x` itself, that does more than move elements. */
tn_value tn_beneath_views(tn_value x);

/* Whether `x` is a 16-bit constant as float32, which a matmul may be able to read without a copy. */
bool tn_is_widened_weight(tn_value x);

/* Whether `x` is a reshape, or a view that only adds or drops axes of size 1. */
bool tn_keeps_order(tn_sizes *sizes, tn_value x);

static inline bool tn_is_function(tn_value x, tn_function function)
{
    return x->primitive == TN_ELEMENTWISE && x->attributes.function == function;
}

static inline bool tn_is_weight(tn_value x)
{
    return x->primitive == TN_CONSTANT || x->primitive == TN_PRECOMPUTED;
}

static inline bool tn_is_attention(tn_value x)
{
    return x->primitive == TN_ATTENTION || x->primitive == TN_ATTENTION_GRADIENT;
}

static inline bool tn_is_convolution(tn_value x)
{
    return x->primitive == TN_CONVOLUTION || x->primitive == TN_BYTE_CONVOLUTION;
}

static inline bool tn_multiplies_bytes(tn_value x)
{
    return x->primitive == TN_BYTE_MATMUL || x->primitive == TN_BYTE_CONVOLUTION;
}

static inline bool tn_is_heavy(tn_value x)
{
    return x->primitive >= TN_MATMUL && x->primitive <= TN_BLOCK_MATMUL;
}

/* Which input is attention's bias, or -1. */
static inline int tn_bias_input(tn_value x)
{
    int index = x->primitive == TN_ATTENTION ? 3 : 5;
    return tn_is_attention(x) && x->input_count > index ? index : -1;
}

static inline bool tn_is_effect(tn_value x)
{
    return x->primitive == TN_READ_BACK || x->primitive == TN_BIND || x->primitive == TN_REQUIRE;
}

/* Whether `x` is a loop that carries sizes too. Its own sizes then go on in pairs: a symbol, which is bound
 * before the loop, and what that becomes after each trip. The shapes of carried values may be made of these
 * symbols. So may the trip count, which is how a loop ends early. Such a loop stacks nothing. */
static inline bool tn_rebinds(tn_value x)
{
    return x->primitive == TN_LOOP && x->size_count > 2;
}

/* Whether every device runs `x` by a routine of its own, over dense operands and with nothing fused. */
static inline bool tn_is_routine(tn_value x)
{
    return x->primitive == TN_SCATTER || x->primitive == TN_SCAN || x->primitive == TN_SORT;
}

static inline int tn_region_count(tn_value x)
{
    return x->primitive == TN_IF ? 2 : x->primitive == TN_LOOP;
}

/* Whether every element of `x` is one known constant. */
bool tn_is_uniform(tn_sizes *sizes, tn_value x, tn_scalar *out_value);

/* For each node by id, how many times live nodes and regions read it. An effect reads itself, and so does
 * an if or a loop that binds a size, so a node is live exactly if its count is not 0. */
int *tn_count_uses(const tn_graph *graph);

const char *tn_primitive_name(tn_value x);

/* Calls the function of a TN_HOST node, unless the result is empty. Its errors get the node's name. */
tenon_status tn_call_host(tn_value node, const tn_host_call *call, tenon_error *error);

/* Puts `node "name" (Op): ` before the error's message. `origin` may be NULL. */
void tn_error_at(tenon_error *error, const tn_origin *origin);

/* The errors that a run can meet, worded alike by the reference and every device. */
tenon_status tn_index_error(tenon_error *error, const tn_origin *origin, int64_t index, int64_t axis_size);
tenon_status tn_check_requirement(tn_value requirement, int64_t left, int64_t right, tenon_error *error);
tenon_status tn_size_error(tenon_error *error, const tn_origin *origin);

void tn_print_shape(tn_text *text, tn_sizes *sizes, int rank, const tn_size *dims);
void tn_print_scalar(tn_text *text, tn_dtype dtype, tn_scalar value);

/* Ends a line, with the ONNX node's name as a comment. */
void tn_print_origin(tn_text *text, const tn_origin *origin);
void tn_print_graph(tn_text *text, const tn_graph *graph);

/* Raises TENON_INTERNAL_ERROR, blaming `pass`, if the graph breaks a rule of its primitives. */
void tn_verify_graph(const tn_graph *graph, const char *pass);

#endif
