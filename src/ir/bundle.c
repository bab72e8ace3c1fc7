#include "ir/bundle.h"

#include "base/integer.h"

static tn_node sketch_bundle(tn_bundle_kind kind, tn_dtype dtype, const tn_value *inputs, int input_count)
{
    tn_node sketch = tn_sketch(TN_BUNDLE, dtype, 0, NULL, inputs, input_count);
    sketch.attributes.bundle.kind = kind;
    return sketch;
}

tn_value tn_bundle(tn_builder *b, tn_bundle_kind kind, tn_dtype dtype, const tn_value *inputs,
                   int input_count)
{
    tn_node sketch = sketch_bundle(kind, dtype, inputs, input_count);
    return tn_add_node(b, &sketch);
}

const char *tn_describe_bundle(tn_builder *b, tn_value x)
{
    const char *dtype = tenon_dtype_name(x->dtype);
    switch (x->attributes.bundle.kind) {
    case TN_PAIRED:
        return tn_format(b->arena, "%s from %s to %s",
                         x->inputs[1]->rank == 1 ? "a map" : "a sequence of maps",
                         tenon_dtype_name(x->inputs[0]->dtype), dtype);
    case TN_MAYBE:
        return x->input_count
                   ? tn_format(b->arena, "an optional that may hold %s", tn_describe(b, x->inputs[1]))
                   : "an empty optional";
    case TN_UNKNOWN: return "unknown";
    default: return x->dtype ? tn_format(b->arena, "a sequence of %s", dtype) : "an empty sequence";
    }
}

static void check_known(tn_builder *b, tn_value x)
{
    if (tn_is_bundle(x, TN_UNKNOWN))
        tn_fail(b, TN_UNDECIDED, "it needs a value whose type or rank the model does not declare");
}

tn_value tn_check_is_tensor(tn_builder *b, tn_value x, const char *what)
{
    check_known(b, x);
    if (!tn_is_tensor(x))
        tn_fail(b, TENON_INVALID_MODEL, "%s is %s, but must be a tensor; take one out of it first", what,
                tn_describe(b, x));
    return x;
}

tn_value tn_check_plain(tn_builder *b, tn_value x, const char *what)
{
    if (tn_check_is_tensor(b, x, what)->primitive == TN_BUNDLE)
        tn_fail(b, TENON_UNSUPPORTED,
                "%s is %s, and this operator does not take that type; add a Cast before it", what,
                tn_describe(b, x));
    return x;
}

tn_value tn_coded(tn_builder *b, tn_dtype dtype, tn_value codes)
{
    if (!tn_is_coded(dtype))
        return codes;
    tn_node sketch = sketch_bundle(TN_CODED, dtype, &codes, 1);
    sketch.rank = codes->rank;
    sketch.dims = codes->dims;
    return tn_add_node(b, &sketch);
}

/* ---- Optionals ---- */

static bool is_absent(tn_value x)
{
    return tn_is_bundle(x, TN_MAYBE) && x->input_count == 0;
}

tn_value tn_is_present(tn_builder *b, tn_value x)
{
    check_known(b, x);
    return tn_is_bundle(x, TN_MAYBE) && !is_absent(x) ? x->inputs[0] : tn_integer(b, TN_BOOL, !is_absent(x));
}

tn_value tn_present_value(tn_builder *b, tn_value x)
{
    if (!tn_is_bundle(x, TN_MAYBE))
        return x;
    if (is_absent(x))
        tn_fail(b, TENON_INVALID_ARGUMENT, "it needs the value of an optional that is empty");
    tn_require_equal(b, tn_as_size(b, x->inputs[0], "the presence"), b->sizes->one,
                     "the optional must hold a value");
    return x->inputs[1];
}

/* ---- Sequences ---- */

tn_value tn_listed(tn_builder *b, tn_dtype dtype, const tn_value *items, int count)
{
    int least = TN_NO_RANK, most = 0;
    for (int i = 0; i < count; i++) {
        tn_check_is_tensor(b, items[i], "an item of the sequence");
        dtype = dtype ? dtype : items[i]->dtype;
        if (items[i]->dtype != dtype)
            tn_fail(b, TENON_INVALID_MODEL, "%s cannot be in a sequence of %s; add a Cast",
                    tn_describe(b, items[i]), tenon_dtype_name(dtype));
        least = (int)tn_min(least, items[i]->rank);
        most = (int)tn_max(most, items[i]->rank);
    }
    tn_node sketch = sketch_bundle(TN_LISTED, dtype, items, count);
    sketch.attributes.bundle.least_rank = least;
    sketch.attributes.bundle.most_rank = most;
    return tn_add_node(b, &sketch);
}

tn_value tn_packed(tn_builder *b, tn_dtype dtype, tn_value elements, tn_value table, int least_rank,
                   int most_rank)
{
    tn_value parts[] = {elements, table};
    tn_node sketch = sketch_bundle(TN_PACKED, dtype, parts, 2);
    sketch.attributes.bundle.least_rank = least_rank;
    sketch.attributes.bundle.most_rank = most_rank;
    return tn_add_node(b, &sketch);
}

static tn_value empty_tensor(tn_builder *b, tn_dtype dtype, int rank)
{
    tn_shape shape = {rank};
    for (int axis = 0; axis < rank; axis++)
        shape.dims[axis] = b->sizes->zero;
    return tn_zeros(b, dtype ? tn_code_dtype(dtype) : TN_F32, &shape);
}

static tn_value empty_table(tn_builder *b, int most_rank)
{
    tn_size columns = tn_size_constant(b->sizes, TN_FIRST_SIZE_COLUMN + most_rank);
    return tn_zeros(b, TN_I64, &(tn_shape){2, {b->sizes->zero, columns}});
}

tn_value tn_table_row(tn_builder *b, tn_size start, tn_value item, int most_rank)
{
    tn_size row[TN_FIRST_SIZE_COLUMN + TN_MAX_RANK] = {start, tn_size_constant(b->sizes, item->rank)};
    for (int axis = 0; axis < most_rank; axis++)
        row[TN_FIRST_SIZE_COLUMN + axis] = axis < item->rank ? item->dims[axis] : b->sizes->zero;
    return tn_unsqueeze(b, tn_size_list(b, row, TN_FIRST_SIZE_COLUMN + most_rank), TN_AXIS(0));
}

static void pack_list(tn_builder *b, tn_value list, int most_rank, tn_value *out_elements,
                      tn_value *out_table)
{
    int count = list->input_count;
    tn_value *pieces = TN_NEW(b->arena, tn_value, count), *rows = TN_NEW(b->arena, tn_value, count);
    tn_size start = b->sizes->zero;
    for (int i = 0; i < count; i++) {
        tn_value item = tn_codes_of(list->inputs[i]);
        pieces[i] = tn_reshape_unchecked(b, item, &(tn_shape){1, {tn_element_size_count(b->sizes, item)}});
        rows[i] = tn_table_row(b, start, item, most_rank);
        start = tn_size_add(b->sizes, start, pieces[i]->dims[0]);
    }
    *out_elements = count ? tn_concat(b, pieces, count, 0) : empty_tensor(b, list->dtype, 1);
    *out_table = count ? tn_concat(b, rows, count, 0) : empty_table(b, most_rank);
}

tn_value tn_pack(tn_builder *b, tn_value sequence, int rank)
{
    int own_rank = sequence->attributes.bundle.most_rank, most_rank = (int)tn_max(own_rank, rank);
    tn_value elements, table;
    if (tn_is_bundle(sequence, TN_LISTED)) {
        pack_list(b, sequence, most_rank, &elements, &table);
    } else {
        tn_size zero = b->sizes->zero, added = tn_size_constant(b->sizes, most_rank - own_rank);
        elements = sequence->inputs[0];
        table = tn_pad(b, sequence->inputs[1], (tn_size[]){zero, zero}, (tn_size[]){zero, added},
                       tn_integer(b, TN_I64, 0));
    }
    return tn_packed(b, sequence->dtype, elements, table, sequence->attributes.bundle.least_rank, most_rank);
}

tn_size tn_sequence_length(tn_builder *b, tn_value sequence)
{
    return tn_is_bundle(sequence, TN_LISTED) ? tn_size_constant(b->sizes, sequence->input_count)
                                             : sequence->inputs[1]->dims[0];
}

/* ---- Forms ---- */

tn_form tn_form_of(tn_builder *b, tn_value x)
{
    check_known(b, x);
    if (tn_is_tensor(x))
        return (tn_form){TN_TENSOR, false, x->dtype, TENON_UNDEFINED, x->rank, x->rank};
    if (tn_is_sequence(x))
        return (tn_form){TN_SEQUENCE,
                         false,
                         x->dtype,
                         TENON_UNDEFINED,
                         x->attributes.bundle.least_rank,
                         x->attributes.bundle.most_rank};
    if (tn_is_bundle(x, TN_PAIRED))
        return (tn_form){
            TN_MAP, false, x->dtype, x->inputs[0]->dtype, x->inputs[1]->rank, x->inputs[1]->rank};
    tn_form form = is_absent(x) ? (tn_form){TN_NOTHING} : tn_form_of(b, x->inputs[1]);
    form.is_optional = true;
    return form;
}

tenon_status tn_join_forms(tn_form *form, tn_form other)
{
    if (form->kind == TN_NOTHING || other.kind == TN_NOTHING) {
        *form = form->kind == TN_NOTHING ? other : *form;
        form->is_optional = true;
        return TENON_OK;
    }
    if (form->kind != other.kind || form->key_dtype != other.key_dtype ||
        (form->dtype && other.dtype && form->dtype != other.dtype))
        return TENON_INVALID_MODEL;
    if (form->kind != TN_SEQUENCE && form->most_rank != other.most_rank)
        return form->kind == TN_TENSOR ? TENON_UNSUPPORTED : TENON_INVALID_MODEL;
    form->is_optional |= other.is_optional;
    form->dtype = form->dtype ? form->dtype : other.dtype;
    form->least_rank = (int)tn_min(form->least_rank, other.least_rank);
    form->most_rank = (int)tn_max(form->most_rank, other.most_rank);
    return TENON_OK;
}

void tn_take_apart(tn_builder *b, tn_value x, tn_form form, tn_values *parts)
{
    tn_value value = is_absent(x) ? NULL : tn_is_bundle(x, TN_MAYBE) ? x->inputs[1] : x;
    if (form.kind == TN_TENSOR) {
        TN_PUSH(b->arena, parts, value ? tn_codes_of(value) : empty_tensor(b, form.dtype, form.most_rank));
    } else if (form.kind == TN_SEQUENCE) {
        /* One with no type has no items, and takes the form's type. */
        value = tn_pack(b, value && value->dtype ? value : tn_listed(b, form.dtype, NULL, 0), form.most_rank);
        TN_PUSH(b->arena, parts, value->inputs[0]);
        TN_PUSH(b->arena, parts, value->inputs[1]);
    } else if (form.kind == TN_MAP) {
        TN_PUSH(b->arena, parts,
                value ? tn_codes_of(value->inputs[1]) : empty_tensor(b, form.dtype, form.most_rank));
        TN_PUSH(b->arena, parts, value ? tn_codes_of(value->inputs[0]) : empty_tensor(b, form.key_dtype, 1));
    }
    if (form.is_optional && form.kind != TN_NOTHING)
        TN_PUSH(b->arena, parts, tn_is_present(b, x));
}

tn_value tn_put_together(tn_builder *b, tn_form form, const tn_value **parts)
{
    if (form.kind == TN_NOTHING)
        return tn_bundle(b, TN_MAYBE, TENON_UNDEFINED, NULL, 0);
    tn_value value = *(*parts)++;
    if (form.kind == TN_SEQUENCE)
        value = tn_packed(b, form.dtype, value, *(*parts)++, form.least_rank, form.most_rank);
    else
        value = tn_coded(b, form.dtype, value);
    if (form.kind == TN_MAP)
        value = tn_bundle(b, TN_PAIRED, form.dtype,
                          (tn_value[]){tn_coded(b, form.key_dtype, *(*parts)++), value}, 2);
    return form.is_optional ? tn_bundle(b, TN_MAYBE, form.dtype, (tn_value[]){*(*parts)++, value}, 2) : value;
}
