/* SplitToSequence and ConcatFromSequence, which go between an axis of a tensor and the items of a sequence.
 */
#include "onnx/ops/positions.h"
#include "onnx/ops/sequences.h"

/* ---- Splitting ---- */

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
    tn_value firsts = tn_binary_size(b, TN_MUL, starts_of(b, lengths), outer);
    if (!tn_size_is(s, outer, 1)) {
        tn_value lines = lines_in_pieces(b, firsts, lengths, outer, total);
        tn_shape matrix = {2, {tn_size_multiply(s, outer, total), inner}};
        lines = tn_reshape_unchecked(b, lines, &(tn_shape){2, {matrix.dims[0], s->one}});
        x = tn_reshape_unchecked(b, x, &matrix);
        x = tn_scatter(b, TN_SELECT, tn_zeros(b, x->dtype, &matrix), (int[]){TN_INDEXED, 1}, &lines, x,
                       false);
    }
    tn_shape column = {2, {lengths->dims[0], s->one}};
    tn_value columns[TN_FIRST_SIZE_COLUMN + TN_MAX_RANK] = {tn_binary_size(b, TN_MUL, firsts, inner)};
    int rank = whole->rank - drops_axis, count = TN_FIRST_SIZE_COLUMN;
    columns[TN_RANK_COLUMN] = tn_integer(b, TN_I64, rank);
    for (int i = 0; i < whole->rank; i++) {
        if (i != axis || !drops_axis)
            columns[count++] = i == axis ? lengths : tn_size_scalar(b, whole->dims[i]);
    }
    for (int i = 0; i < count; i++)
        columns[i] = tn_broadcast_to(b, tn_unsqueeze(b, columns[i], TN_AXIS(columns[i]->rank)), &column);
    tn_value table = tn_concat(b, columns, count, 1);
    return tn_packed(b, whole->dtype, tn_flatten(b, x), table, rank, rank);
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
        !tn_size_ask_at_most(
            s, count, tn_size_constant(s, count->is_constant ? TN_LONGEST_LIST : MOST_GUARDED_PIECES))) {
        tn_value starts = tn_binary_size(b, TN_MUL, tn_iota(b, count), each);
        tn_value left = tn_binary(b, TN_SUB, tn_size_scalar(b, total), starts);
        return split_packed(b, x, axis, tn_binary_size(b, TN_MIN, left, each), drops_axis);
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
    if (known >= 0 && known <= (lengths->primitive == TN_CONSTANT ? TN_LONGEST_LIST : TN_SMALL_COUNT)) {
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

void tn_lower_split_to_sequence(tn_builder *b, const tn_operation *op)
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
    tn_shape item = joined_shape(b, table, tn_item_rank(b, sequence), adds_axis ? -1 : axis), shape = {0};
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
    tn_value places =
        tn_binary_size(b, TN_MUL, lines_in_pieces(b, zeros, lengths, outer, shape.dims[axis]), inner);
    tn_value piece = piece_of_each(b, starts_of(b, lengths), shape.dims[axis]);
    places = tn_binary(b, TN_ADD, places, tn_take(b, column_of(b, table, TN_START_COLUMN), piece, 0));
    places = tn_unsqueeze(b, places, TN_AXIS(2));
    places = tn_binary(b, TN_ADD, places, tn_iota(b, inner));
    return tn_reshape_unchecked(b, tn_take(b, sequence->inputs[0], places, 0), &shape);
}

void tn_lower_concat_from_sequence(tn_builder *b, const tn_operation *op)
{
    tn_value sequence = tn_sequence_input(b, op), *pieces = TN_NEW(b->arena, tn_value, sequence->input_count);
    tn_require_at_most(b, b->sizes->one, tn_sequence_length(b, sequence), "the sequence must not be empty");
    bool adds_axis = tn_attribute_int(b, op, "new_axis", 0) != 0,
         is_listed = tn_is_bundle(sequence, TN_LISTED);
    int rank = is_listed ? sequence->inputs[0]->rank : tn_item_rank(b, sequence);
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
