/* Building graphs.
 *
 * Each function checks its operands, works out the result's shape, and raises (see base/arena.h) an error
 * that names the current ONNX node if they do not fit. Equal nodes are shared. Small constants are folded
 * at once, and small integer tensors are carried as lists of sizes, so shape arithmetic leaves no work.
 *
 * C leaves the order of arguments open, so give a call at most one argument that builds nodes: every
 * compiler then produces the same graph. */
#ifndef TN_IR_BUILDER_H
#define TN_IR_BUILDER_H

#include "ir/graph.h"
#include "shape/guards.h"

/* The most elements that are folded while lowering, carried as sizes, read back or guarded by value. */
#define TN_SMALL_COUNT 64

typedef struct tn_builder tn_builder;

struct tn_builder {
    tn_arena *arena;
    tn_sizes *sizes;
    tn_graph *graph;
    tn_region *region;       /* where new nodes go */
    const tn_origin *origin; /* what new nodes and errors name */
    bool in_backward;        /* see tn_node */
    tn_size random_key;      /* differs from run to run, and from trip to trip; NULL after lowering */
    bool evaluates;          /* dropout and batch norms are lowered as if they were not in training mode */
    tn_map shared_nodes;
    tn_key key;
    int64_t fold_limit; /* the most elements in a folded result */
    int64_t fold_work;  /* so far, in elements */

    /* Whose fault it is when sizes do not fit: the caller's if any input is dynamic, else the model's. */
    tenon_status mismatch_status;
    bool may_be_skipped; /* within tn_build_skippable() */
    bool in_branch;

    /* If set, sees each new node and returns what to use in its place. */
    tn_value (*rewrite)(tn_builder *b, tn_value node);
    int rewrite_depth;

    /* Gives this run's elements of a small input, and guards the variant by them. */
    const void *(*guard_input)(void *closure, tn_value input);

    /* If set, hears of each requirement that algebra does not settle, before the examples are asked. */
    void (*note_requirement)(void *closure, tn_comparison comparison, tn_size left, tn_size right,
                             const char *demand);
    void *closure;
};

/* What is raised, only while a report is being made, where the answer needs more than it was told. */
#define TN_UNDECIDED ((tenon_status)(TENON_CANCELLED + 1))

/* A builder of a new, empty graph. */
tn_builder *tn_builder_create(tn_arena *arena, tn_sizes *sizes);

/* ---- Failures and requirements ---- */

TN_PRINTF(3) _Noreturn void tn_fail(tn_builder *b, tenon_status status, const char *format, ...);

/* What an operator demands of sizes. `demand` says it in words, as in "the inner sizes must be equal", and
 * must outlive the graph. It is checked now and guarded, or, for sizes that come from data, in the run. */
void tn_require_equal(tn_builder *b, tn_size left, tn_size right, const char *demand);
void tn_require_at_most(tn_builder *b, tn_size left, tn_size right, const char *demand);

/* `x` with exactly this shape, or this size on one axis, which it is required to have. */
tn_value tn_require_shape(tn_builder *b, tn_value x, const tn_shape *shape, const char *demand);
tn_value tn_require_dim(tn_builder *b, tn_value x, int axis, tn_size size, const char *demand);

/* Has the run give a symbol the value of `size`, at this point. */
void tn_bind_size(tn_builder *b, tn_size symbol, tn_size size);

/* As in "float32[batch = 2, 96]". */
const char *tn_describe(tn_builder *b, tn_value x);

/* Adds an axis at the end of `shape`, failing past TN_MAX_RANK. */
void tn_append_dim(tn_builder *b, tn_shape *shape, tn_size size);

/* ---- Sources ---- */

tn_value tn_graph_input(tn_builder *b, int index, tn_dtype dtype, const tn_shape *shape);

/* A constant of a copy of `data`; and one whose data lives as long as the model, and is not copied. */
tn_value tn_constant(tn_builder *b, tn_dtype dtype, int rank, const int64_t *shape, const void *data);
tn_value tn_weight(tn_builder *b, tn_dtype dtype, int rank, const int64_t *shape, const void *data,
                   bool mapped);

/* Scalars of any type, converted from a number or given in that type's own member of tn_scalar. */
tn_value tn_real(tn_builder *b, tn_dtype dtype, double value);
tn_value tn_integer(tn_builder *b, tn_dtype dtype, int64_t value);
tn_value tn_scalar_constant(tn_builder *b, tn_dtype dtype, tn_scalar value);

tn_value tn_zeros(tn_builder *b, tn_dtype dtype, const tn_shape *shape);

/* int64 tensors of sizes: a scalar, and a list of at most TN_SMALL_COUNT. */
tn_value tn_size_scalar(tn_builder *b, tn_size size);
tn_value tn_size_list(tn_builder *b, const tn_size *sizes, int count);

/* int64[count] holding 0, 1, 2...; and a tensor of `shape` holding each element's coordinate on `axis`. */
tn_value tn_iota(tn_builder *b, tn_size count);
tn_value tn_coordinates(tn_builder *b, const tn_shape *shape, int axis);

/* ---- From tensors to sizes and constants. `what` names the operand in errors. ---- */

/* The elements of a small integer tensor, as sizes: known ones if possible, otherwise symbols that a
 * read-back binds. They are clamped to ±TN_SIZE_LIMIT. */
const tn_size *tn_as_sizes(tn_builder *b, tn_value x, const char *what, int *out_count);

/* The elements of a small tensor that must be known now, since they decide a rank or an axis. If they
 * depend on inputs or sizes, the variant is guarded by those values. */
const tn_scalar *tn_known_elements(tn_builder *b, tn_value x, const char *what, int *out_count);

/* What tn_known_elements() would give, as a constant; or NULL if it would fail. */
tn_value tn_specialise(tn_builder *b, tn_value x);

/* A scalar of bool or an integer type, as a size. */
tn_size tn_as_size(tn_builder *b, tn_value scalar, const char *what);

/* ---- Elementwise. Operands are broadcast together as in NumPy. ---- */

tn_value tn_unary(tn_builder *b, tn_function function, tn_value x);
tn_value tn_binary(tn_builder *b, tn_function function, tn_value x, tn_value y);
tn_value tn_select(tn_builder *b, tn_value condition, tn_value then, tn_value otherwise);
tn_value tn_cast(tn_builder *b, tn_value x, tn_dtype dtype);

/* With a constant of x's type as the second operand. */
tn_value tn_binary_scalar(tn_builder *b, tn_function function, tn_value x, double y);

/* select(condition, x, fill), with a constant of x's type. */
tn_value tn_keep_where(tn_builder *b, tn_value condition, tn_value x, double fill);

/* 1 - x. */
tn_value tn_complement(tn_builder *b, tn_value x);

/* A min or a max, for a formula whose gradient must not be halved at its kink. */
tn_value tn_extreme(tn_builder *b, tn_function function, tn_value x, tn_value y, tn_ties ties);

/* Whether each element equals `extreme`, a maximum or minimum over it. If that is NaN, each NaN does. */
tn_value tn_attains(tn_builder *b, tn_value x, tn_value extreme);

/* Casts 16-bit floats to float32, and leaves other types alone. */
tn_value tn_widen(tn_builder *b, tn_value x);

/* ---- Random numbers ---- */

/* The key for the draws of one node, which `name` tells from all others. */
tn_size tn_random_key(tn_builder *b, const char *name);

/* float32 from 0 up to 1, each counted by its place in row-major order. */
tn_value tn_random_uniform(tn_builder *b, const tn_shape *shape, tn_size key);

/* Whether each element's random number is at least `ratio` as a float32; and `x` with those elements divided
 * by 1 - ratio, and the others 0. */
tn_value tn_dropout_mask(tn_builder *b, const tn_shape *shape, double ratio, tn_size key);
tn_value tn_drop_out(tn_builder *b, tn_value x, double ratio, tn_size key);

/* ---- Moving data. Axes are counted from 0 and must exist. ---- */

/* The view that changes nothing, to be edited and applied. The caller keeps it inside the source. */
tn_view tn_identity_view(tn_builder *b, tn_value x);
tn_value tn_apply_view(tn_builder *b, tn_value x, const tn_view *view);

/* Requires the same number of elements, and no negative size. */
tn_value tn_reshape(tn_builder *b, tn_value x, const tn_shape *shape);

/* Reshapes one axis into [outer, inner], and the two axes from `axis` on into one. */
tn_value tn_split_axis(tn_builder *b, tn_value x, int axis, tn_size outer, tn_size inner);
tn_value tn_merge_axes(tn_builder *b, tn_value x, int axis);

/* As a matrix: [all axes but the last, the last]. */
tn_value tn_as_rows(tn_builder *b, tn_value x);

/* Splits each uint8 along the last axis into 8 / `bits` of them, the lowest bits first. */
tn_value tn_unpack_bits(tn_builder *b, tn_value bytes, int bits);

/* Axis i of the result is axis order[i] of x. */
tn_value tn_permute(tn_builder *b, tn_value x, const int *order);
tn_value tn_swap_axes(tn_builder *b, tn_value x, int first, int second);

/* Adds axes of size 1, named by their places in the result; and drops axes, required to have size 1. */
tn_value tn_unsqueeze(tn_builder *b, tn_value x, tn_axes axes);
tn_value tn_squeeze(tn_builder *b, tn_value x, tn_axes axes);

/* `count` elements from `start`, `step` apart; and one element, dropping the axis. All must exist. */
tn_value tn_slice(tn_builder *b, tn_value x, int axis, tn_size start, int64_t step, tn_size count);
tn_value tn_pick(tn_builder *b, tn_value x, int axis, tn_size index);

tn_shape tn_broadcast_shapes(tn_builder *b, const tn_shape *first, const tn_shape *second);
tn_value tn_broadcast_to(tn_builder *b, tn_value x, const tn_shape *shape);

tn_value tn_concat(tn_builder *b, const tn_value *pieces, int count, int axis);

/* Adds copies of the scalar `fill` around each axis. The amounts must not be negative. */
tn_value tn_pad(tn_builder *b, tn_value x, const tn_size *before, const tn_size *after, tn_value fill);

/* Sliding windows over the last `count` axes: [lead..., in...] becomes [lead..., out..., kernel...].
 * Every window must lie inside x. */
tn_value tn_windows(tn_builder *b, tn_value x, int count, const tn_size *out, const tn_size *kernel,
                    const int64_t *strides, const int64_t *dilations);

/* See tn_attributes.gather. Indices of any integer type are broadcast to `shape`. An axis that is followed
 * must be at least as long as the result's. */
tn_value tn_gather(tn_builder *b, tn_value data, const int *follows, const tn_value *indices,
                   const tn_shape *shape, bool wraps);

/* NumPy's take and take_along_axis, with negative indices counting from the end. */
tn_value tn_take(tn_builder *b, tn_value data, tn_value indices, int axis);
tn_value tn_take_along_axis(tn_builder *b, tn_value data, tn_value indices, int axis, bool wraps);

/* The reverse of tn_gather(), with `updates` in the place of its result: see TN_SCATTER. */
tn_value tn_scatter(tn_builder *b, tn_function function, tn_value base, const int *follows,
                    const tn_value *indices, tn_value updates, bool wraps);

/* ---- Reductions, which keep their axes with size 1, and heavy and composite primitives ---- */

tn_value tn_reduce(tn_builder *b, tn_function function, tn_value x, tn_axes axes);
tn_value tn_mean(tn_builder *b, tn_value x, tn_axes axes);

/* NumPy's matmul, with its broadcasting and its vectors; and the same with a result that stays in the
 * type it was summed in. */
tn_value tn_matmul(tn_builder *b, tn_value left, tn_value right);
tn_value tn_matmul_wide(tn_builder *b, tn_value left, tn_value right);

/* The arrays have an entry for each spatial axis. */
tn_value tn_convolve(tn_builder *b, tn_value x, tn_value filter, int64_t groups, const int64_t *strides,
                     const int64_t *dilations, const tn_size *pad_before, const tn_size *pad_after);

/* The input of a convolution like `node`, as the windows [n, groups, c / groups, out..., kernel...]; and as
 * the matrices [n, groups, c / groups · kernel..., out...], which its filter multiplies. */
tn_value tn_convolution_windows(tn_builder *b, tn_value node, tn_value x);
tn_value tn_convolution_columns(tn_builder *b, tn_value node, tn_value x);

tn_value tn_softmax(tn_builder *b, tn_value x, tn_axes axes);
tn_value tn_log_softmax(tn_builder *b, tn_value x, tn_axes axes);
tn_value tn_cross_entropy(tn_builder *b, tn_value scores, tn_value labels, int axis);
tn_value tn_normalize(tn_builder *b, tn_value x, tn_axes axes, double epsilon, bool centered);

/* 1 / sqrt(mean(x²) + epsilon), by which a norm multiplies x. */
tn_value tn_inverse_spread(tn_builder *b, tn_value x, tn_axes axes, double epsilon);

/* The gradient of the input, from the result and that result's gradient. */
tn_value tn_softmax_gradient(tn_builder *b, tn_value result, tn_value gradient, tn_axes axes);
tn_value tn_log_softmax_gradient(tn_builder *b, tn_value result, tn_value gradient, tn_axes axes);

/* The total so far along an axis, by add or mul. 16-bit floats are totalled in float32. */
tn_value tn_scan(tn_builder *b, tn_function function, tn_value x, int axis);

/* The places along `axis` of the first `count` elements in order, as int64: see TN_SORT. The axis must have
 * that many. */
tn_value tn_sort(tn_builder *b, tn_value x, int axis, tn_size count, bool descending);

/* A kind of work that only the host can do. */
typedef struct tn_host_work {
    const char *name;
    tn_host_function *function;
    const void *settings; /* in the builder's arena, or the model's */
} tn_host_work;

/* The operands and `dtype` may be coded. Where only the data gives a result's size, one call finds it for a
 * read-back, or else fills a result as large as it can be, which is then sliced. */
tn_value tn_host(tn_builder *b, tn_host_work work, const tn_value *operands, int operand_count,
                 tn_dtype dtype, const tn_shape *shape);

/* ---- Quantized products: see TN_BYTE_MATMUL ---- */

/* Bytes, and a zero point of their type that can be broadcast to them. A NULL one is 0. */
typedef struct tn_bytes {
    tn_value values, zero_point;
} tn_bytes;

/* The zero points of matrices may differ from row to row on the left, and from column to column on the right.
 * Those of a convolution differ only from filter to filter. */
tn_value tn_byte_matmul(tn_builder *b, tn_bytes left, tn_bytes right);
tn_value tn_convolve_bytes(tn_builder *b, tn_bytes x, tn_bytes filter, int64_t groups, const int64_t *strides,
                           const int64_t *dilations, const tn_size *pad_before, const tn_size *pad_after);

/* The zero point, broadcast to the shape of the values but for a size of 1 on the `shared` axes. */
tn_value tn_spread_zero_point(tn_builder *b, tn_bytes x, tn_axes shared);

/* For a block matmul like `node` over these inputs: its codes less their zero points, as float32[n, blocks,
 * block size]; and its weights as [n, k], in the type of its first input. */
tn_value tn_centred_codes(tn_builder *b, tn_value node, const tn_value *inputs);
tn_value tn_block_weights(tn_builder *b, tn_value node, const tn_value *inputs);

/* What each of the three primitives gives, from products of floats. */
tn_value tn_byte_matmul_by_parts(tn_builder *b, tn_value node);
tn_value tn_byte_convolution_by_parts(tn_builder *b, tn_value node);
tn_value tn_block_matmul_by_parts(tn_builder *b, tn_value node);

/* ---- Attention: see TN_ATTENTION ---- */

typedef struct tn_attention_operands {
    tn_value q, k, v;
    tn_value bias; /* may be NULL */
    double scale;
    bool nan_weights_are_zero;
    double dropout;
    tn_size dropout_key;
} tn_attention_operands;

/* Each has the shape of its operand. */
typedef struct tn_attention_gradients {
    tn_value of[3];   /* q, k and v */
    tn_value of_bias; /* only by parts */
} tn_attention_gradients;

/* The bias is broadcast. */
tn_value tn_attend(tn_builder *b, const tn_attention_operands *operands);

/* Those of an attention or its gradient, with these inputs in the place of its own. */
tn_attention_operands tn_attention_operands_of(tn_value node, const tn_value *inputs);

/* For a node like `attention` over these inputs. The result and its gradient are [b, queries, h, e]. */
tn_attention_gradients tn_attention_gradient(tn_builder *b, tn_value attention, const tn_value *inputs,
                                             tn_value result, tn_value result_gradient);

/* The same with the scores in memory. Here the result's gradient is [b, h, queries, e]. The last gives what a
 * TN_ATTENTION_GRADIENT node does. */
tn_value tn_attention_by_parts(tn_builder *b, const tn_attention_operands *operands);
tn_attention_gradients tn_attention_gradient_by_parts(tn_builder *b, const tn_attention_operands *operands,
                                                      tn_value result_gradient);
tn_value tn_packed_attention_gradient_by_parts(tn_builder *b, tn_value node);

/* ---- Control. A region's function may use any value from outside it. ---- */

/* Calls `build` for work that a run may skip. Returns NULL; or why it cannot take this run's sizes, having
 * closed the regions that it opened. */
const tenon_error *tn_build_skippable(tn_builder *b, void (*build)(void *), void *argument);

/* Makes a run that comes here fail with `misfit`, unless `times` is 0. */
void tn_put_off_misfit(tn_builder *b, const tenon_error *misfit, tn_size times);

/* Builds the `then` branch or the other, writing `result_count` results. */
typedef void tn_branch_builder(tn_builder *b, void *closure, bool then, tn_value *results);

/* The branches' results, which may be bundles, must agree in type; sizes may differ. So may ranks, if the
 * variant can be guarded by the condition. A branch that cannot take this run's sizes is an error only when
 * it is taken, and if the condition is known, only one is built. */
void tn_if(tn_builder *b, tn_value condition, tn_branch_builder *branch, void *closure, int result_count,
           tn_value *results);

/* Given the trip's number and the carried values, writes their next values, which keep their types and
 * shapes, and then the values to stack, whose shapes must be the same on every trip. */
typedef void tn_body_builder(tn_builder *b, void *closure, tn_size trip, const tn_value *carried,
                             tn_value *results);

/* Gives the last carried values, then the stacks. `trip_count` must not be negative. */
void tn_loop(tn_builder *b, tn_size trip_count, const tn_value *initial, int carried_count, int stacked_count,
             tn_body_builder *body, void *closure, tn_value *results);

/* The general loop. The carried values may be bundles, and may change their sizes but not their ranks. After
 * the others, the body writes a bool scalar: whether to go on. `condition` says whether to start. The body
 * may be built several times, and a loop that needs none of this freedom is the one that tn_loop() gives.
 *
 * A body that cannot take this run's sizes is an error only if a trip is made. That error is then returned,
 * and the caller must supply the empty stacks or raise it. Otherwise the result is NULL. */
const tenon_error *tn_while(tn_builder *b, tn_size most_trips, tn_value condition, const tn_value *initial,
                            int carried_count, int stacked_count, tn_body_builder *body, void *closure,
                            tn_value *results);

/* [trips, ...]: a carried value as each trip found it. It is stored only if something reads it. */
tn_value tn_loop_history(tn_builder *b, tn_value loop, int carried);

/* ---- For the builder's own files, and for passes ---- */

/* A node to fill in and add. It only points to its dims, inputs and sizes; adding copies them. */
tn_node tn_sketch(tn_primitive primitive, tn_dtype dtype, int rank, const tn_size *dims,
                  const tn_value *inputs, int input_count);
tn_value tn_add_node(tn_builder *b, const tn_node *sketch);

/* For shapes that are already known to fit. */
tn_value tn_reshape_unchecked(tn_builder *b, tn_value x, const tn_shape *shape);

/* An equal node that the current region can see, or NULL. */
tn_value tn_find_node(tn_builder *b, const tn_node *sketch);

/* The same primitive over other inputs of the same shapes. */
tn_value tn_remake(tn_builder *b, tn_value node, const tn_value *inputs);

/* A new symbol for the size of an axis, which the run will bind. */
tn_size tn_new_extent(tn_builder *b, const char *kind);

tn_value tn_result_of(tn_builder *b, tn_value control, int index, tn_dtype dtype, const tn_shape *shape);

/* New nodes go into the opened region until it is closed. */
tn_region *tn_open_region(tn_builder *b);
void tn_close_region(tn_builder *b, const tn_value *results, int result_count);

#endif
