/* Sequences. One whose length is known, as PyTorch's exporters write for split, chunk and unbind, is a list
 * of values while the positions are constants too. Any other is packed (see ir/bundle.h), and its operators
 * work on the table: elements are only ever added at the end, and stay where they are when an item is erased.
 */
#include "onnx/ops/ops.h"

/* A longer sequence is packed. */
#define LONGEST_LIST 1024

static tn_value sequence_input(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = tn_input(b, op, 0);
    if (!tn_is_sequence(sequence))
        tn_fail(b, TENON_INVALID_MODEL, "it takes a sequence of tensors, not %s; export the model again",
                tn_describe(b, sequence));
    return sequence;
}

/* The rank that all items have. */
static int item_rank(tn_builder *b, tn_value sequence)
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
        tn_value given = tn_checked_scalar(b, tn_typed_input(b, op, index, TN_ON_INTEGERS), "the position");
        position = tn_as_size(b, given, "the position");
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

static tn_value flattened(tn_builder *b, tn_value x)
{
    return tn_reshape_unchecked(b, tn_codes_of(x), &(tn_shape){1, {tn_element_size_count(b->sizes, x)}});
}

static tn_value item_at(tn_builder *b, tn_value sequence, tn_size position)
{
    int listed = list_position(b, sequence, position), count;
    if (listed >= 0)
        return sequence->inputs[listed];
    tn_shape shape = {item_rank(b, sequence)};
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
    if (listed >= 0 && sequence->input_count < LONGEST_LIST) {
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
        elements = tn_concat(b, (tn_value[]){elements, flattened(b, added)}, 2, 0);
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
    tn_set_output(op, 0, tn_size_scalar(b, tn_sequence_length(b, sequence_input(b, op))));
}

enum { AT, INSERT, ERASE };

static void lower_at_position(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = sequence_input(b, op), added = op->variant == INSERT ? tn_input(b, op, 1) : NULL;
    tn_size length = tn_sequence_length(b, sequence);
    tn_size position =
        position_input(b, op, added ? 2 : 1, length, tn_size_plus(b->sizes, length, added ? 0 : -1));
    tn_set_output(op, 0,
                  op->variant == AT ? item_at(b, sequence, position)
                                    : spliced(b, sequence, position, !added, added));
}

/* ---- Splitting ---- */

static tn_value sized(tn_builder *b, tn_function function, tn_value x, tn_size y)
{
    return tn_binary(b, function, x, tn_size_scalar(b, y));
}

/* Where each of some pieces starts, given their lengths. */
static tn_value starts_of(tn_builder *b, tn_value lengths)
{
    return tn_binary(b, TN_SUB, tn_scan(b, TN_ADD, lengths, 0), lengths);
}

/* For each position along an axis, the piece that it lies in. It counts the pieces that have started. */
static tn_value piece_of_each(tn_builder *b, tn_value starts, tn_size total)
{
    tn_shape places = tn_shape_of(starts);
    tn_value marks = tn_zeros(b, TN_I64, &(tn_shape){1, {tn_size_plus(b->sizes, total, 1)}});
    marks = tn_scatter(b, TN_ADD, marks, (int[]){TN_INDEXED}, &starts,
                       tn_broadcast_to(b, tn_integer(b, TN_I64, 1), &places), false);
    tn_value started = tn_scan(b, TN_ADD, tn_slice(b, marks, 0, b->sizes->zero, 1, total), 0);
    return tn_binary_scalar(b, TN_SUB, started, 1);
}

/* Sees a tensor as [outer, length, inner], and gives [outer, length]: which line of `inner` elements each of
 * its own is in a sequence of pieces. `firsts` are the lines at which the pieces lie. */
static tn_value lines_in_pieces(tn_builder *b, tn_value firsts, tn_value lengths, tn_size outer,
                                tn_size total)
{
    tn_value starts = starts_of(b, lengths), piece = piece_of_each(b, starts, total);
    tn_value shift = tn_take(b, tn_binary(b, TN_SUB, firsts, starts), piece, 0);
    tn_value line = tn_binary(b, TN_ADD, tn_iota(b, total), shift);
    tn_value rows = tn_unsqueeze(b, tn_iota(b, outer), TN_AXIS(1));
    return tn_binary(b, TN_ADD, line, tn_binary(b, TN_MUL, rows, tn_take(b, lengths, piece, 0)));
}

static tn_value split_packed(tn_builder *b, tn_value whole, int axis, tn_value lengths, bool drops_axis)
{
    tn_sizes *s = b->sizes;
    tn_value x = tn_codes_of(whole);
    tn_size outer = tn_size_product(s, x->dims, axis), total = x->dims[axis];
    tn_size inner = tn_size_product(s, x->dims + axis + 1, x->rank - axis - 1);
    tn_value firsts = sized(b, TN_MUL, starts_of(b, lengths), outer);
    if (!tn_size_is(s, outer, 1)) {
        tn_value lines = lines_in_pieces(b, firsts, lengths, outer, total);
        tn_shape matrix = {2, {tn_size_multiply(s, outer, total), inner}};
        lines = tn_reshape_unchecked(b, lines, &(tn_shape){2, {matrix.dims[0], s->one}});
        x = tn_reshape_unchecked(b, x, &matrix);
        x = tn_scatter(b, TN_SELECT, tn_zeros(b, x->dtype, &matrix), (int[]){TN_INDEXED, 1}, &lines, x,
                       false);
    }
    tn_shape column = {2, {lengths->dims[0], s->one}};
    tn_value columns[TN_FIRST_SIZE_COLUMN + TN_MAX_RANK] = {sized(b, TN_MUL, firsts, inner)};
    int rank = whole->rank - drops_axis, count = TN_FIRST_SIZE_COLUMN;
    columns[TN_RANK_COLUMN] = tn_integer(b, TN_I64, rank);
    for (int i = 0; i < whole->rank; i++) {
        if (i != axis || !drops_axis)
            columns[count++] = i == axis ? lengths : tn_size_scalar(b, whole->dims[i]);
    }
    for (int i = 0; i < count; i++)
        columns[i] = tn_broadcast_to(b, tn_unsqueeze(b, columns[i], TN_AXIS(columns[i]->rank)), &column);
    tn_value table = tn_concat(b, columns, count, 1);
    return tn_packed(b, whole->dtype, flattened(b, x), table, rank, rank);
}

static tn_value split_listed(tn_builder *b, tn_value x, int axis, const tn_size *lengths, int count,
                             bool drops_axis)
{
    tn_size *starts = TN_NEW(b->arena, tn_size, count + 1), *checked = TN_NEW(b->arena, tn_size, count);
    starts[0] = b->sizes->zero;
    for (int i = 0; i < count; i++) {
        checked[i] = tn_checked_length(b, lengths[i], "the length of a piece must not be negative");
        starts[i + 1] = tn_size_add(b->sizes, starts[i], checked[i]);
    }
    tn_require_equal(b, starts[count], x->dims[axis], "the pieces must add up to the axis");
    tn_value codes = tn_codes_of(x), *pieces = TN_NEW(b->arena, tn_value, count);
    for (int i = 0; i < count; i++)
        pieces[i] = tn_coded(b, x->dtype,
                             drops_axis ? tn_pick(b, codes, axis, starts[i])
                                        : tn_slice(b, codes, axis, starts[i], 1, checked[i]));
    return tn_listed(b, x->dtype, pieces, count);
}

/* Pieces of one length, but for a shorter last one. A few are listed, and the variant is guarded by their
 * number: that is how exporters write a chunk of a dynamic axis. */
static tn_value split_evenly(tn_builder *b, tn_value x, int axis, tn_size each, bool drops_axis)
{
    enum { MOST_GUARDED_PIECES = 8 };
    tn_sizes *s = b->sizes;
    tn_require_at_most(b, s->one, each, "the length of a piece must be positive");
    tn_size total = x->dims[axis], count = tn_size_divide_up(s, total, tn_size_max(s, each, s->one));
    if (count->from_data ||
        !tn_size_ask_at_most(s, count,
                             tn_size_constant(s, count->is_constant ? LONGEST_LIST : MOST_GUARDED_PIECES))) {
        tn_value starts = sized(b, TN_MUL, tn_iota(b, count), each);
        tn_value left = tn_binary(b, TN_SUB, tn_size_scalar(b, total), starts);
        return split_packed(b, x, axis, sized(b, TN_MIN, left, each), drops_axis);
    }
    int known = (int)tn_known_size(b, count, "the number of pieces");
    tn_size *lengths = TN_NEW(b->arena, tn_size, known);
    for (int i = 0; i < known; i++)
        lengths[i] = i + 1 < known ? each : tn_size_subtract(s, total, tn_size_times(s, each, i));
    return split_listed(b, x, axis, lengths, known, drops_axis);
}

static tn_value split_at_lengths(tn_builder *b, tn_value x, int axis, tn_value lengths)
{
    int64_t known = tn_static_count(b->sizes, lengths);
    if (known >= 0 && known <= (lengths->primitive == TN_CONSTANT ? LONGEST_LIST : TN_SMALL_COUNT)) {
        int count;
        const tn_size *sizes = tn_as_sizes(b, lengths, "split", &count);
        return split_listed(b, x, axis, sizes, count, false);
    }
    lengths = tn_cast(b, lengths, TN_I64);
    const char *demand = "the pieces must add up to the axis";
    tn_require_elements_up_to(b, lengths, x->dims[axis], demand);
    tn_require_equal(b, tn_as_size(b, tn_reduce(b, TN_ADD, lengths, TN_AXIS(0)), "split"), x->dims[axis],
                     demand);
    return split_packed(b, x, axis, lengths, false);
}

static void lower_split_to_sequence(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0), split = tn_optional_input(op, 1);
    int axis = tn_attribute_axis(b, op, 0, x->rank);
    if (split)
        tn_checked_rank(b, tn_typed_input(b, op, 1, TN_ON_INTEGERS), 0, 1, "split");
    if (split && split->rank == 1)
        tn_set_output(op, 0, split_at_lengths(b, x, axis, split));
    else
        tn_set_output(op, 0,
                      split_evenly(b, x, axis, split ? tn_as_size(b, split, "split") : b->sizes->one,
                                   !split && !tn_attribute_int(b, op, "keepdims", 1)));
}

/* ---- Joining ---- */

static tn_value column_of(tn_builder *b, tn_value table, int column)
{
    return tn_pick(b, table, 1, tn_size_constant(b->sizes, column));
}

/* The items' shape, with the sum of their sizes on the axis `joined` unless that is -1. */
static tn_shape joined_shape(tn_builder *b, tn_value table, int rank, int joined)
{
    static const tn_function functions[] = {TN_MIN, TN_MAX, TN_ADD};
    tn_value summaries[TN_COUNT_OF(functions)];
    for (int i = 0; i < TN_COUNT_OF(functions); i++)
        summaries[i] = tn_reduce(b, functions[i], table, TN_AXIS(0));
    int count, columns = TN_FIRST_SIZE_COLUMN + rank;
    const tn_size *least = tn_as_sizes(b, tn_concat(b, summaries, 3, 0), "the table", &count);
    least += TN_FIRST_SIZE_COLUMN;
    const tn_size *most = least + columns, *sum = most + columns;
    tn_shape shape = {rank};
    for (int axis = 0; axis < rank; axis++) {
        if (axis != joined)
            tn_require_equal(b, least[axis], most[axis],
                             "tensors that are joined must agree on the other axes");
        shape.dims[axis] = tn_size_max(b->sizes, (axis == joined ? sum : most)[axis], b->sizes->zero);
    }
    return shape;
}

static tn_value join_packed(tn_builder *b, tn_value sequence, int axis, bool adds_axis)
{
    tn_sizes *s = b->sizes;
    tn_value table = sequence->inputs[1];
    tn_shape item = joined_shape(b, table, item_rank(b, sequence), adds_axis ? -1 : axis), shape = {0};
    for (int i = 0; i < item.rank + adds_axis; i++)
        tn_append_dim(b, &shape,
                      !adds_axis || i < axis ? item.dims[i]
                      : i == axis            ? table->dims[0]
                                             : item.dims[i - 1]);
    tn_size outer = tn_size_product(s, shape.dims, axis);
    tn_size inner = tn_size_product(s, shape.dims + axis + 1, shape.rank - axis - 1);
    tn_value lengths = adds_axis
                           ? tn_broadcast_to(b, tn_integer(b, TN_I64, 1), &(tn_shape){1, {table->dims[0]}})
                           : column_of(b, table, TN_FIRST_SIZE_COLUMN + axis);

    /* An erased item may have left the others at any element, so lines are counted from each one's start. */
    tn_value zeros = tn_zeros(b, TN_I64, &(tn_shape){1, {table->dims[0]}});
    tn_value places = sized(b, TN_MUL, lines_in_pieces(b, zeros, lengths, outer, shape.dims[axis]), inner);
    tn_value piece = piece_of_each(b, starts_of(b, lengths), shape.dims[axis]);
    places = tn_binary(b, TN_ADD, places, tn_take(b, column_of(b, table, TN_START_COLUMN), piece, 0));
    places = tn_unsqueeze(b, places, TN_AXIS(2));
    places = tn_binary(b, TN_ADD, places, tn_iota(b, inner));
    return tn_reshape_unchecked(b, tn_take(b, sequence->inputs[0], places, 0), &shape);
}

static void lower_concat_from_sequence(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = sequence_input(b, op), *pieces = TN_NEW(b->arena, tn_value, sequence->input_count);
    tn_require_at_most(b, b->sizes->one, tn_sequence_length(b, sequence), "the sequence must not be empty");
    bool adds_axis = tn_attribute_int(b, op, "new_axis", 0) != 0,
         is_listed = tn_is_bundle(sequence, TN_LISTED);
    int rank = is_listed ? sequence->inputs[0]->rank : item_rank(b, sequence);
    int axis = tn_checked_axis(b, tn_required_int(b, op, "axis"), rank + adds_axis);
    for (int i = 0; is_listed && i < sequence->input_count; i++) {
        pieces[i] =
            tn_checked_rank(b, tn_codes_of(sequence->inputs[i]), rank, rank, "each tensor of the sequence");
        pieces[i] = adds_axis ? tn_unsqueeze(b, pieces[i], TN_AXIS(axis)) : pieces[i];
    }
    tn_value joined = is_listed ? tn_concat(b, pieces, sequence->input_count, axis)
                                : join_packed(b, sequence, axis, adds_axis);
    tn_set_output(op, 0, tn_coded(b, sequence->dtype, joined));
}

/* ---- SequenceMap: a loop that carries its results ---- */

static void map_item(tn_builder *b, void *closure, tn_size position, const tn_value *carried,
                     tn_value *results)
{
    const tn_operation *op = closure;
    const tn_onnx_graph *body = tn_required_attribute(b, op, "body", TN_ATTRIBUTE_GRAPH)->graph;
    if (body->input_count != op->input_count || body->output_count != op->output_count)
        tn_fail(b, TENON_INVALID_MODEL, "body has %d inputs and %d outputs, but the node needs %d and %d",
                body->input_count, body->output_count, op->input_count, op->output_count);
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
    tn_size length = tn_sequence_length(b, sequence_input(b, op));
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
    {"ConcatFromSequence", 11, {1, 1}, lower_concat_from_sequence, .takes = TN_TAKES_ANYTHING},
    {"SequenceAt", 11, {2, 2}, lower_at_position, AT, .takes = TN_TAKES_ANYTHING},
    {"SequenceConstruct", 11, {1, TN_ANY_COUNT}, lower_construct, .takes = TN_TAKES_CODED},
    {"SequenceEmpty", 11, {0, 0}, lower_empty},
    {"SequenceErase", 11, {1, 2}, lower_at_position, ERASE, .takes = TN_TAKES_ANYTHING},
    {"SequenceInsert", 11, {2, 3}, lower_at_position, INSERT, .takes = TN_TAKES_ANYTHING},
    {"SequenceLength", 11, {1, 1}, lower_length, .takes = TN_TAKES_ANYTHING},
    {"SequenceMap", 17, {1, TN_ANY_COUNT}, lower_map, .takes = TN_TAKES_ANYTHING},
    {"SplitToSequence", 11, {1, 2}, lower_split_to_sequence, .takes = TN_TAKES_CODED},
    {0},
};
