/* Bundles: the values that are not plain tensors.
 *
 * No pass or device knows of strings, narrow types, sequences, maps or optionals. While a model is lowered,
 * each such value is a node that names the plain tensors which make it up, and its operators are formulas
 * over those. An if, a loop and the model's own interface pass on these *parts*.
 *
 * A bundle's `dtype` is that of its elements. A sequence whose length is known is just a list of values, and
 * leaves nothing in the plan. Any other is *packed* into two tensors: the elements of all its items in one
 * vector, and a table with a row for each item. */
#ifndef TN_IR_BUNDLE_H
#define TN_IR_BUNDLE_H

#include "ir/builder.h"

static inline bool tn_is_bundle(tn_value x, tn_bundle_kind kind)
{
    return x->primitive == TN_BUNDLE && x->attributes.bundle.kind == kind;
}

/* Plain or coded. */
static inline bool tn_is_tensor(tn_value x)
{
    return x->primitive != TN_BUNDLE || tn_is_bundle(x, TN_CODED);
}

static inline bool tn_is_sequence(tn_value x)
{
    return tn_is_bundle(x, TN_LISTED) || tn_is_bundle(x, TN_PACKED);
}

tn_value tn_bundle(tn_builder *b, tn_bundle_kind kind, tn_dtype dtype, const tn_value *inputs,
                   int input_count);

/* What tn_describe() says of a value that is no tensor, as in "a sequence of float32". */
const char *tn_describe_bundle(tn_builder *b, tn_value x);

/* These give `x`, or fail if it is not what they say. `what` names it. */
tn_value tn_check_plain(tn_builder *b, tn_value x, const char *what);
tn_value tn_check_is_tensor(tn_builder *b, tn_value x, const char *what);

/* ---- Coded tensors, which have the shape of their codes. Both leave other types alone. ---- */

tn_value tn_coded(tn_builder *b, tn_dtype dtype, tn_value codes);

static inline tn_value tn_codes_of(tn_value x)
{
    return tn_is_bundle(x, TN_CODED) ? x->inputs[0] : x;
}

/* ---- Optionals. One that is known to be present is just its value. ---- */

tn_value tn_is_present(tn_builder *b, tn_value x);

/* The value, which is required to be present. */
tn_value tn_present_value(tn_builder *b, tn_value x);

/* ---- Sequences ---- */

/* The columns of a packed sequence's table: where an item starts among the elements, its rank, and then its
 * sizes, followed by zeros. */
enum { TN_START_COLUMN, TN_RANK_COLUMN, TN_FIRST_SIZE_COLUMN };

/* The least rank in a sequence that never has an item. */
#define TN_NO_RANK (TN_MAX_RANK + 1)

/* `dtype` may be TENON_UNDEFINED, for that of the items. */
tn_value tn_listed(tn_builder *b, tn_dtype dtype, const tn_value *items, int count);

/* `elements` are the codes, if `dtype` is coded. The table is trusted. */
tn_value tn_packed(tn_builder *b, tn_dtype dtype, tn_value elements, tn_value table, int least_rank,
                   int most_rank);

/* The same sequence, packed, with a table that has room for at least `rank` sizes. */
tn_value tn_pack(tn_builder *b, tn_value sequence, int rank);

/* A row of the table, as int64[1, columns]. */
tn_value tn_table_row(tn_builder *b, tn_size start, tn_value item, int most_rank);

tn_size tn_sequence_length(tn_builder *b, tn_value sequence);

/* ---- Forms: all that must be known of a value before the run, but its sizes ---- */

typedef enum tn_form_kind { TN_NOTHING, TN_TENSOR, TN_SEQUENCE, TN_MAP } tn_form_kind;

typedef struct tn_form {
    tn_form_kind kind; /* TN_NOTHING for an optional that is always absent */
    bool is_optional;
    tn_dtype dtype, key_dtype;
    int least_rank, most_rank; /* of the tensor, the sequence's items, or the map's values */
} tn_form;

tn_form tn_form_of(tn_builder *b, tn_value x);

/* Widens `form` so that it also holds the values of `other`. Gives TENON_INVALID_MODEL if their types differ,
 * and TENON_UNSUPPORTED if they are tensors of different ranks. */
tenon_status tn_join_forms(tn_form *form, tn_form other);

/* Appends the parts of `x`, which `form` must hold: its elements; a sequence's table or a map's keys; and an
 * optional's presence. One form always has parts of the same types and ranks. */
void tn_take_apart(tn_builder *b, tn_value x, tn_form form, tn_values *parts);

/* The reverse, which moves `*parts` past those that it takes. */
tn_value tn_put_together(tn_builder *b, tn_form form, const tn_value **parts);

#endif
