/* What the files of operators share: their tables, and the reading and checking of operands.
 *
 * A model may be hostile, and the builder trusts views and axes, so everything that a lowering takes from
 * a node goes through a check, here or in the lowering. */
#ifndef TN_ONNX_OPS_OPS_H
#define TN_ONNX_OPS_OPS_H

#include "base/integer.h"
#include "base/tensor.h"
#include "onnx/lowering.h"

extern const tn_onnx_op tn_activation_ops[], tn_algebra_ops[], tn_attention_ops[], tn_cast_ops[],
    tn_classical_ops[], tn_control_ops[], tn_decoder_ops[], tn_elementwise_ops[], tn_feature_ops[],
    tn_fused_attention_ops[], tn_fused_ops[], tn_gradient_ops[], tn_indexing_ops[], tn_legacy_ops[],
    tn_loss_ops[], tn_matmul_ops[], tn_normalization_ops[], tn_optimizer_ops[], tn_ordering_ops[],
    tn_quantization_ops[], tn_quantized_layer_ops[], tn_random_ops[], tn_recurrent_ops[], tn_reduction_ops[],
    tn_reshaping_ops[], tn_resize_ops[], tn_sampling_ops[], tn_sequence_ops[], tn_signal_ops[],
    tn_slicing_ops[], tn_softmax_ops[], tn_source_ops[], tn_string_ops[], tn_tree_ops[], tn_unwindow_ops[],
    tn_window_ops[];

/* The domain of ONNX Runtime's own operators. */
#define TN_MICROSOFT "com.microsoft"

/* That of ONNX's Gradient and optimizers. */
#define TN_TRAINING_DOMAIN "ai.onnx.preview.training"

#define TN_ML_DOMAIN "ai.onnx.ml"

/* For what PyTorch can say and ONNX cannot. */
#define TN_OWN_DOMAIN "tenon"

/* ---- Inputs. `what` names the operand in errors. ---- */

/* A required input whose type is among `kinds`: TN_ON_FLOATS, TN_ON_INTEGERS and the like. */
tn_value tn_typed_input(tn_builder *b, const tn_operation *op, int index, unsigned kinds);

/* `x`, which must have from `least` to `most` axes. */
tn_value tn_checked_rank(tn_builder *b, tn_value x, int least, int most, const char *what);

/* The only element of `x`, with no axes. */
tn_value tn_checked_scalar(tn_builder *b, tn_value x, const char *what);

/* `x`, which must have exactly this shape. `demand` says so in words. */
tn_value tn_checked_shape(tn_builder *b, tn_value x, tn_shape shape, const char *demand);

/* An input of one integer, as a size. */
tn_size tn_size_input(tn_builder *b, const tn_operation *op, int index, const char *what);

/* ---- Attributes ---- */

int64_t tn_required_int(tn_builder *b, const tn_operation *op, const char *name);

/* `value`, which must be from `least` to `most`. */
int64_t tn_checked_range(tn_builder *b, int64_t value, int64_t least, int64_t most, const char *what);

/* The attribute "axis", counted from the front. */
int tn_attribute_axis(tn_builder *b, const tn_operation *op, int64_t otherwise, int rank);

/* The place of a string attribute among `choices`, which end in NULL. The first is the default. */
int tn_attribute_choice(tn_builder *b, const tn_operation *op, const char *name, const char *const *choices);

/* A required attribute from 1 to INT32_MAX. */
tn_size tn_attribute_count(tn_builder *b, const tn_operation *op, const char *name);

/* The float type of a norm's statistics. */
tn_dtype tn_stash_type(tn_builder *b, const tn_operation *op);

/* A required graph with this many inputs, and an output for each of the node's. */
const tn_onnx_graph *tn_attribute_graph(tn_builder *b, const tn_operation *op, const char *name,
                                        int input_count);

/* ---- Lists, which older opsets give as attributes and newer ones as inputs ---- */

typedef struct tn_integer_operand {
    bool given;
    int count;
    const int64_t *items;
} tn_integer_operand;

typedef struct tn_size_operand {
    bool given;
    int count;
    const tn_size *items;
} tn_size_operand;

tn_integer_operand tn_attribute_integers(tn_builder *b, const tn_operation *op, const char *name);

/* The attribute `name` before opset `input_since`, and from then on the input `index`. Integers must be
 * known while compiling, so they are for axes and steps; sizes may come from data. */
tn_integer_operand tn_read_integers(tn_builder *b, const tn_operation *op, const char *name, int index,
                                    int input_since);
tn_size_operand tn_read_sizes(tn_builder *b, const tn_operation *op, const char *name, int index,
                              int input_since);

/* Fails unless a list has `expected` items. */
void tn_check_count(tn_builder *b, int count, int expected, const char *what);

/* ---- Axes ---- */

/* The axes from `first` up to, but not including, `end`. */
static inline tn_axes tn_axes_between(int first, int end)
{
    return first < end ? TN_AXIS(end) - TN_AXIS(first) : 0;
}

/* Writes the listed axes, which must differ, counted from the front; or if none are given, the first
 * `default_count`. `out_axes` needs room for `rank`. Returns how many there are. */
int tn_distinct_axes(tn_builder *b, tn_integer_operand listed, int default_count, int rank, int *out_axes);

/* The set of the listed axes, in which one may repeat. */
tn_axes tn_axis_set(tn_builder *b, tn_integer_operand listed, int rank);

/* ---- Sizes ---- */

/* `size`, required not to be negative, in a form whose range shows that. */
tn_size tn_checked_length(tn_builder *b, tn_size size, const char *demand);

/* `size` divided by `parts`, which is required to leave no remainder. */
tn_size tn_exact_share(tn_builder *b, tn_size size, tn_size parts, const char *demand);

/* The value of a size that decides a rank or the like. The variant is guarded by it. */
int64_t tn_known_size(tn_builder *b, tn_size size, const char *what);

/* Requires every element of the integer tensor `x` to be from 0 to `most`. This costs a read-back. */
void tn_require_elements_up_to(tn_builder *b, tn_value x, tn_size most, const char *demand);

/* ---- Formulas that several families use ---- */

tn_value tn_reciprocal(tn_builder *b, tn_value x);

/* `x` in a type that can take roots and logarithms. */
tn_value tn_as_real(tn_builder *b, tn_value x);

/* Applies an operand that must broadcast to x, and not the other way. */
tn_value tn_apply_to(tn_builder *b, tn_function function, tn_value x, tn_value operand);

/* A min or a max with a constant; and min(max(x, low), high). An x that is at a bound gets no gradient. */
tn_value tn_bound(tn_builder *b, tn_function extreme, tn_value x, double bound);
tn_value tn_clamp(tn_builder *b, tn_value x, double low, double high);

/* The p-norm over `axes`, for a float x. */
tn_value tn_norm(tn_builder *b, tn_value x, tn_axes axes, int64_t p);

/* All the elements, as a vector. */
tn_value tn_flatten(tn_builder *b, tn_value x);

/* Adds zeros, or copies of a scalar, around one axis. The amounts must not be negative. */
tn_value tn_pad_axis(tn_builder *b, tn_value x, int axis, tn_size before, tn_size after);
tn_value tn_pad_axis_with(tn_builder *b, tn_value x, int axis, tn_size before, tn_size after, tn_value fill);

tn_value tn_reverse(tn_builder *b, tn_value x, int axis);

/* Takes axis `from` out, and puts it back so that it becomes axis `to`. */
tn_value tn_move_axis(tn_builder *b, tn_value x, int from, int to);

/* Makes `axis` `times` as long, by repeating each element, or else the whole axis. */
tn_value tn_repeat(tn_builder *b, tn_value x, int axis, tn_size times, bool each_element);

/* Lines up a vector that has a value for each channel with axis 1 of `x`. */
tn_value tn_per_channel(tn_builder *b, tn_value vector, tn_value x, const char *demand);

/* A function of floats with up to two parameters, which is an operator or a recurrent layer's option. */
typedef struct tn_activation {
    const char *name;
    tn_value (*apply)(tn_builder *b, tn_value x, double alpha, double beta);
    struct {
        const char *attribute; /* NULL if the function lacks this parameter */
        float otherwise;
    } alpha, beta;
} tn_activation;

/* Ignores case, and gives NULL for an unknown name. */
const tn_activation *tn_find_activation(const char *name);

#endif
