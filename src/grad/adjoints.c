/* Summing the gradients that a node's readers give it. */
#include "grad/tape.h"

tn_adjoint tn_empty_adjoint(tn_value old)
{
    /* A float32 weight that is rounded on its way to a matmul gets that matmul's sums as they are. */
    tn_value source = tn_beneath_views(old);
    bool is_rounded_weight = tn_is_half(old->dtype) && tn_is_function(source, TN_CAST) &&
                             source->inputs[0]->dtype == TN_F32 &&
                             tn_beneath_views(source->inputs[0])->primitive == TN_INPUT;
    return (tn_adjoint){is_rounded_weight ? TN_F32 : old->dtype};
}

/* `x` with the sizes of `like`, which are equal to its own but may be spelled differently. */
static tn_value shaped_like(tn_builder *b, tn_value x, tn_value like)
{
    tn_view view = tn_identity_view(b, x);
    view.shape = tn_shape_of(like);
    return tn_apply_view(b, x, &view);
}

void tn_add_gradient(tn_tape *t, tn_value old, tn_value gradient)
{
    tn_adjoint *own = &t->adjoints[old->id];
    if (!t->active[old->id])
        return;
    gradient = tn_cast(t->b, shaped_like(t->b, gradient, old), own->dtype);
    own->sum = own->sum ? tn_binary(t->b, TN_ADD, own->sum, gradient) : gradient;
}

/* ---- Pieces. Those that do not overlap are joined, so a split costs one concat and no sums. ---- */

void tn_add_piece(tn_tape *t, tn_value old, tn_piece piece)
{
    tn_adjoint *own = &t->adjoints[old->id];
    piece.gradient = tn_cast(t->b, piece.gradient, own->dtype);
    TN_PUSH(t->b->arena, &own->pieces, piece);
}

/* Zeros that reach from `start` to `end` beside a piece. */
static tn_value gap(tn_builder *b, const tn_piece *beside, tn_size start, tn_size end)
{
    tn_shape shape = tn_shape_of(beside->gradient);
    shape.dims[beside->axis] = tn_size_subtract(b->sizes, end, start);
    return tn_zeros(b, beside->gradient->dtype, &shape);
}

static tn_size end_of(tn_builder *b, const tn_piece *piece)
{
    return tn_size_add(b->sizes, piece->start, piece->gradient->dims[piece->axis]);
}

tn_value tn_piece_in_place(tn_builder *b, tn_piece piece, tn_size length)
{
    tn_value parts[3] = {gap(b, &piece, b->sizes->zero, piece.start), piece.gradient};
    parts[2] = gap(b, &piece, end_of(b, &piece), length);
    return tn_concat(b, parts, 3, piece.axis);
}

/* The piece on `axis` that comes first from `reached` on, or -1. With no `reached`, any may. */
static int next_piece(tn_sizes *sizes, const tn_adjoint *own, int axis, tn_size reached)
{
    int best = -1;
    for (int i = own->pieces.count - 1; i >= 0; i--) {
        const tn_piece *piece = &own->pieces.items[i];
        if (piece->axis != axis || (reached && !tn_size_at_most(sizes, reached, piece->start)))
            continue;
        if (tn_size_equal(sizes, piece->start, reached ? reached : sizes->zero))
            return i;
        if (best < 0 || tn_size_at_most(sizes, piece->start, own->pieces.items[best].start))
            best = i;
    }
    return best;
}

/* Takes out one run of pieces, and gives them as a whole gradient. */
static tn_value join_some_pieces(tn_builder *b, tn_adjoint *own, tn_value old)
{
    tn_piece piece = own->pieces.items[own->pieces.count - 1];
    tn_values parts = {0};
    tn_size reached = NULL;
    for (int i; (i = next_piece(b->sizes, own, piece.axis, reached)) >= 0; reached = end_of(b, &piece)) {
        piece = own->pieces.items[i];
        own->pieces.items[i] = own->pieces.items[--own->pieces.count];
        TN_PUSH(b->arena, &parts, gap(b, &piece, reached ? reached : b->sizes->zero, piece.start));
        TN_PUSH(b->arena, &parts, piece.gradient);
    }
    TN_PUSH(b->arena, &parts, gap(b, &piece, reached, old->dims[piece.axis]));
    return tn_concat(b, parts.items, parts.count, piece.axis);
}

tn_value tn_gradient_of(tn_tape *t, tn_value old)
{
    tn_adjoint *own = &t->adjoints[old->id];
    while (own->pieces.count > 0)
        tn_add_gradient(t, old, join_some_pieces(t->b, own, old));
    return own->sum;
}

tn_value tn_gradient_or_zeros(tn_tape *t, tn_value old)
{
    tn_value gradient = tn_gradient_of(t, old);
    tn_shape shape = tn_shape_of(old);
    return gradient ? gradient : tn_zeros(t->b, t->adjoints[old->id].dtype, &shape);
}
