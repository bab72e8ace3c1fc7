/* Sequences. One whose length is known, as PyTorch's exporters write for split, chunk and unbind, is a list
 * of values while the positions are constants too. Any other is packed (see ir/bundle.h), and its operators
 * work on the table: elements are only ever added at the end, and stay where they are when an item is erased.
 */
#include "onnx/ops/sequences.h"

tn_value tn_sequence_input(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = tn_input(b, op, 0);
    if (!tn_is_sequence(sequence))
        tn_fail(b, TENON_INVALID_MODEL, "it takes a sequence of tensors, not %s; export the model again",
                tn_describe(b, sequence));
    return sequence;
}

int tn_item_rank(tn_builder *b, tn_value sequence)
{
    if (sequence->attributes.bundle.least_rank == TN_NO_RANK)
        tn_fail(b, TENON_INVALID_ARGUMENT, "the sequence is empty");
    if (sequence->attributes.bundle.least_rank != sequence->attributes.bundle.most_rank)
        tn_fail(b, TENON_UNSUPPORTED,
                "the sequence may hold tensors of %d to %d axes, so the result's rank is unknown; give them "
                "one rank",
                sequence->attributes.bundle.least_rank, sequence->attributes.bundle.most_rank);
    return sequence->attributes.bundle.most_rank;
}

/* Input `index` as a place from 0 to `last`, which is also the default. A negative one counts from the end.
 */
static tn_size position_input(tn_builder *b, const tn_operation *op, int index, tn_size length, tn_size last)
{
    tn_sizes *s = b->sizes;
    tn_size position = last;
    if (tn_optional_input(op, index)) {
        position = tn_size_input(b, op, index, "the position");
        position = tn_size_if_less(s, position, s->zero, tn_size_add(s, position, length), position);
    }
    const char *demand = "the position must lie inside the sequence";
    tn_require_at_most(b, position, last, demand);
    return tn_checked_length(b, position, demand);
}

/* The place in a list, or -1 if the sequence has to be packed. */
static int list_position(tn_builder *b, tn_value sequence, tn_size position)
{
    int64_t known;
    return tn_is_bundle(sequence, TN_LISTED) && tn_size_is_constant(b->sizes, position, &known) ? (int)known
                                                                                                : -1;
}

static tn_value item_at(tn_builder *b, tn_value sequence, tn_size position)
{
    int listed = list_position(b, sequence, position), count;
    if (listed >= 0)
        return sequence->inputs[listed];
    tn_shape shape = {tn_item_rank(b, sequence)};
    sequence = tn_pack(b, sequence, 0);
    const tn_size *row = tn_as_sizes(b, tn_pick(b, sequence->inputs[1], 0, position), "the table", &count);
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = tn_size_max(b->sizes, row[TN_FIRST_SIZE_COLUMN + axis], b->sizes->zero);
    tn_value elements = tn_slice(b, sequence->inputs[0], 0, row[TN_START_COLUMN], 1,
                                 tn_size_product(b->sizes, shape.dims, shape.rank));
    return tn_coded(b, sequence->dtype, tn_reshape_unchecked(b, elements, &shape));
}

/* The sequence with `removed` items, 0 or 1, taken out at `position`, and `added` put there unless it is
 * NULL. */
static tn_value spliced(tn_builder *b, tn_value sequence, tn_size position, int removed, tn_value added)
{
    tn_sizes *s = b->sizes;
    int listed = list_position(b, sequence, position);
    if (listed >= 0 && sequence->input_count < TN_LONGEST_LIST) {
        tn_values items = {0};
        for (int i = 0; i <= sequence->input_count; i++) {
            if (i == listed && added)
                TN_PUSH(b->arena, &items, added);
            if (i < sequence->input_count && (i != listed || !removed))
                TN_PUSH(b->arena, &items, sequence->inputs[i]);
        }
        return tn_listed(b, sequence->dtype, items.items, items.count);
    }
    tn_form form = tn_form_of(b, sequence);
    if (added)
        tn_join_forms(&form, tn_form_of(b, tn_listed(b, sequence->dtype, &added, 1)));
    tn_values parts = {0}, rows = {0};
    tn_take_apart(b, sequence, form, &parts);
    tn_value elements = parts.items[0], table = parts.items[1];
    tn_size end = tn_size_plus(s, position, removed);
    tn_size rest = tn_size_max(s, tn_size_subtract(s, table->dims[0], end), s->zero);
    TN_PUSH(b->arena, &rows, tn_slice(b, table, 0, s->zero, 1, position));
    if (added) {
        TN_PUSH(b->arena, &rows, tn_table_row(b, elements->dims[0], added, form.most_rank));
        elements = tn_concat(b, (tn_value[]){elements, tn_flatten(b, tn_codes_of(added))}, 2, 0);
    }
    TN_PUSH(b->arena, &rows, tn_slice(b, table, 0, end, 1, rest));
    table = tn_concat(b, rows.items, rows.count, 0);
    return tn_packed(b, form.dtype, elements, table, form.least_rank, form.most_rank);
}

static void lower_construct(tn_builder *b, const tn_operation *op)
{
    for (int i = 0; i < op->input_count; i++)
        tn_input(b, op, i);
    tn_set_output(op, 0, tn_listed(b, TENON_UNDEFINED, op->inputs, op->input_count));
}

/* Exporters leave out `dtype` whatever the sequence goes on to hold, so by default the first item decides. */
static void lower_empty(tn_builder *b, const tn_operation *op)
{
    int64_t number = tn_attribute_int(b, op, "dtype", 0);
    tn_set_output(op, 0,
                  tn_listed(b, number ? tn_checked_element_dtype(b, number) : TENON_UNDEFINED, NULL, 0));
}

static void lower_length(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_size_scalar(b, tn_sequence_length(b, tn_sequence_input(b, op))));
}

enum { AT, INSERT, ERASE };

static void lower_at_position(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = tn_sequence_input(b, op), added = op->variant == INSERT ? tn_input(b, op, 1) : NULL;
    tn_size length = tn_sequence_length(b, sequence);
    tn_size position =
        position_input(b, op, added ? 2 : 1, length, tn_size_plus(b->sizes, length, added ? 0 : -1));
    tn_set_output(op, 0,
                  op->variant == AT ? item_at(b, sequence, position)
                                    : spliced(b, sequence, position, !added, added));
}

/* ---- SequenceMap: a loop that carries its results ---- */

static void map_item(tn_builder *b, void *closure, tn_size position, const tn_value *carried,
                     tn_value *results)
{
    const tn_operation *op = closure;
    const tn_onnx_graph *body = tn_attribute_graph(b, op, "body", op->input_count);
    tn_value *inputs = TN_NEW(b->arena, tn_value, op->input_count);
    for (int i = 0; i < op->input_count; i++)
        inputs[i] = tn_is_sequence(op->inputs[i]) ? item_at(b, op->inputs[i], position) : op->inputs[i];
    tn_lower_subgraph(b, op, body, inputs, results);
    for (int i = 0; i < op->output_count; i++)
        results[i] = spliced(b, carried[i], tn_sequence_length(b, carried[i]), 0, results[i]);
    results[op->output_count] = tn_integer(b, TN_BOOL, 1);
}

static void lower_map(tn_builder *b, const tn_operation *op)
{
    tn_size length = tn_sequence_length(b, tn_sequence_input(b, op));
    for (int i = 1; i < op->input_count; i++) {
        if (tn_is_sequence(tn_input(b, op, i)))
            tn_require_equal(b, tn_sequence_length(b, op->inputs[i]), length,
                             "the sequences must have one length");
    }
    tn_value *results = TN_NEW(b->arena, tn_value, op->output_count);
    for (int i = 0; i < op->output_count; i++)
        results[i] = tn_listed(b, TENON_UNDEFINED, NULL, 0);
    if (!tn_size_is(b->sizes, length, 0))
        tn_while(b, length, tn_integer(b, TN_BOOL, 1), TN_COPY(b->arena, results, op->output_count),
                 op->output_count, 0, map_item, (void *)op, results);
    for (int i = 0; i < op->output_count; i++)
        tn_set_output(op, i, results[i]);
}

const tn_onnx_op tn_sequence_ops[] = {
    {"ConcatFromSequence", 11, {1, 1}, tn_lower_concat_from_sequence, .takes = TN_TAKES_ANYTHING},
    {"SequenceAt", 11, {2, 2}, lower_at_position, AT, .takes = TN_TAKES_ANYTHING},
    {"SequenceConstruct", 11, {1, TN_ANY_COUNT}, lower_construct, .takes = TN_TAKES_CODED},
    {"SequenceEmpty", 11, {0, 0}, lower_empty},
    {"SequenceErase", 11, {1, 2}, lower_at_position, ERASE, .takes = TN_TAKES_ANYTHING},
    {"SequenceInsert", 11, {2, 3}, lower_at_position, INSERT, .takes = TN_TAKES_ANYTHING},
    {"SequenceLength", 11, {1, 1}, lower_length, .takes = TN_TAKES_ANYTHING},
    {"SequenceMap", 17, {1, TN_ANY_COUNT}, lower_map, .takes = TN_TAKES_ANYTHING},
    {"SplitToSequence", 11, {1, 2}, tn_lower_split_to_sequence, .takes = TN_TAKES_CODED},
    {0},
};
