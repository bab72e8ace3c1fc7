/* Sequences whose length is known while compiling, as PyTorch's exporters write for split, chunk and unbind.
 * Such a sequence is only a list of values, and leaves nothing in the plan. */
#include <inttypes.h>

#include "onnx/ops/ops.h"

#define LONGEST_SEQUENCE 65536

static tn_value sequence_of(tn_builder *b, const tn_value *elements, int count)
{
    tn_node sketch = tn_sketch(TN_SEQUENCE, TENON_UNDEFINED, 0, NULL, elements, count);
    for (int i = 0; i < count; i++) {
        if (elements[i]->dtype != elements[0]->dtype)
            tn_fail(b, TENON_INVALID_MODEL, "%s and %s cannot be in one sequence: they need one type",
                    tn_describe(b, elements[0]), tn_describe(b, elements[i]));
    }
    return tn_add_node(b, &sketch);
}

static tn_value sequence_input(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = tn_input(b, op, 0);
    if (sequence->primitive != TN_SEQUENCE)
        tn_fail(b, TENON_INVALID_MODEL, "it takes a sequence, not %s; export the model again",
                tn_describe(b, sequence));
    return sequence;
}

/* Input `index` as a place from 0 to `last`. A negative one counts from the end of the sequence. */
static int position_input(tn_builder *b, const tn_operation *op, int index, int length, int last)
{
    int count;
    tn_value given = tn_checked_scalar(b, tn_typed_input(b, op, index, TN_ON_INTEGERS), "the position");
    int64_t position = tn_known_elements(b, given, "the position", &count)->integer;
    if (position < -length || position > last)
        tn_fail(b, b->mismatch_status, "position %" PRId64 " is outside a sequence of %d tensors", position,
                length);
    return (int)(position < 0 ? position + length : position);
}

static void lower_construct(tn_builder *b, const tn_operation *op)
{
    for (int i = 0; i < op->input_count; i++)
        tn_input(b, op, i);
    tn_set_output(op, 0, sequence_of(b, op->inputs, op->input_count));
}

static void lower_length(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_integer(b, TN_I64, sequence_input(b, op)->input_count));
}

static void lower_at(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = sequence_input(b, op);
    tn_set_output(
        op, 0, sequence->inputs[position_input(b, op, 1, sequence->input_count, sequence->input_count - 1)]);
}

static void lower_insert(tn_builder *b, const tn_operation *op)
{
    tn_value old = sequence_input(b, op), *elements = TN_NEW(b->arena, tn_value, old->input_count + 1);
    int length = old->input_count,
        position = tn_optional_input(op, 2) ? position_input(b, op, 2, length, length) : length;
    for (int i = 0; i <= length; i++)
        elements[i] = i == position ? tn_input(b, op, 1) : old->inputs[i - (i > position)];
    tn_set_output(op, 0, sequence_of(b, elements, length + 1));
}

static void lower_erase(tn_builder *b, const tn_operation *op)
{
    tn_value old = sequence_input(b, op), *elements = TN_NEW(b->arena, tn_value, old->input_count);
    int last = old->input_count - 1;
    if (last < 0)
        tn_fail(b, b->mismatch_status, "the sequence is empty, so nothing can be erased from it");
    int position = tn_optional_input(op, 1) ? position_input(b, op, 1, last + 1, last) : last;
    for (int i = 0; i < last; i++)
        elements[i] = old->inputs[i + (i >= position)];
    tn_set_output(op, 0, sequence_of(b, elements, last));
}

/* Pieces of one length, but for a shorter last one. The variant is guarded by their number. */
static const tn_size *even_lengths(tn_builder *b, tn_size total, tn_size each, int *out_count)
{
    tn_sizes *s = b->sizes;
    tn_require_at_most(b, s->one, each, "the length of a piece must be positive");
    int64_t count = tn_known_size(b, tn_size_divide_up(s, total, each), "the number of pieces");
    if (count > LONGEST_SEQUENCE)
        tn_fail(b, TENON_UNSUPPORTED,
                "it makes a sequence of %" PRId64 " tensors, and Tenon takes at most %d; use Scan or Reshape",
                count, LONGEST_SEQUENCE);
    tn_size *lengths = TN_NEW(b->arena, tn_size, count);
    for (int64_t i = 0; i < count; i++)
        lengths[i] = i + 1 < count ? each : tn_size_subtract(s, total, tn_size_times(s, each, i));
    *out_count = (int)count;
    return lengths;
}

static void lower_split_to_sequence(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), split = tn_optional_input(op, 1);
    int axis = tn_attribute_axis(b, op, 0, x->rank), count;
    const tn_size *lengths =
        split ? tn_as_sizes(b, tn_checked_rank(b, split, 0, 1, "split"), "split", &count) : &b->sizes->one;
    if (!split || split->rank == 0)
        lengths = even_lengths(b, x->dims[axis], lengths[0], &count);
    tn_size *starts = TN_NEW(b->arena, tn_size, count + 1), *checked = TN_NEW(b->arena, tn_size, count);
    starts[0] = b->sizes->zero;
    for (int i = 0; i < count; i++) {
        checked[i] = tn_checked_length(b, lengths[i], "the length of a piece must not be negative");
        starts[i + 1] = tn_size_add(b->sizes, starts[i], checked[i]);
    }
    tn_require_equal(b, starts[count], x->dims[axis], "the pieces must add up to the axis");
    bool drops_axis = !split && !tn_attribute_int(b, op, "keepdims", 1);
    tn_value *pieces = TN_NEW(b->arena, tn_value, count);
    for (int i = 0; i < count; i++)
        pieces[i] =
            drops_axis ? tn_pick(b, x, axis, starts[i]) : tn_slice(b, x, axis, starts[i], 1, checked[i]);
    tn_set_output(op, 0, sequence_of(b, pieces, count));
}

static void lower_concat_from_sequence(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = sequence_input(b, op), *pieces = TN_NEW(b->arena, tn_value, sequence->input_count);
    if (sequence->input_count == 0)
        tn_fail(b, b->mismatch_status, "the sequence is empty, so there is nothing to join");
    int rank = sequence->inputs[0]->rank, adds_axis = tn_attribute_int(b, op, "new_axis", 0) != 0;
    int axis = tn_checked_axis(b, tn_required_int(b, op, "axis"), rank + adds_axis);
    for (int i = 0; i < sequence->input_count; i++) {
        pieces[i] = tn_checked_rank(b, sequence->inputs[i], rank, rank, "each tensor of the sequence");
        pieces[i] = adds_axis ? tn_unsqueeze(b, pieces[i], TN_AXIS(axis)) : pieces[i];
    }
    tn_set_output(op, 0, tn_concat(b, pieces, sequence->input_count, axis));
}

const tn_onnx_op tn_sequence_ops[] = {
    {"ConcatFromSequence", 11, {1, 1}, lower_concat_from_sequence, .takes_sequence = true},
    {"SequenceAt", 11, {2, 2}, lower_at, .takes_sequence = true},
    {"SequenceConstruct", 11, {1, TN_ANY_COUNT}, lower_construct},
    {"SequenceEmpty", 11, {0, 0}, lower_construct},
    {"SequenceErase", 11, {1, 2}, lower_erase, .takes_sequence = true},
    {"SequenceInsert", 11, {2, 3}, lower_insert, .takes_sequence = true},
    {"SequenceLength", 11, {1, 1}, lower_length, .takes_sequence = true},
    {"SplitToSequence", 11, {1, 2}, lower_split_to_sequence},
    {0},
};
