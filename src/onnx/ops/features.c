/* The operators of ai.onnx.ml that prepare features, and that turn maps into tensors and back. */
#include <math.h>

#include "onnx/ops/classical.h"

/* ---- Numbers ---- */

/* One value for all features or one for each, lined up with the last axis of `x`, and in its type. */
static tn_value per_feature(tn_builder *b, tn_items items, tn_value x)
{
    tn_value vector = tn_cast(b, tn_items_vector(b, items), x->dtype);
    if (items.count == 1)
        return tn_squeeze(b, vector, TN_AXIS(0));
    tn_checked_rank(b, x, 1, TN_MAX_RANK, "the input");
    return tn_require_dim(b, vector, 0, x->dims[x->rank - 1],
                          tn_format(b->arena, "%s must have one item, or one for each feature", items.name));
}

/* In the type that an operator with a float32 result computes in. */
static tn_value real_input(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    return x->dtype == TN_F64 ? x : tn_cast(b, x, TN_F32);
}

static void lower_scaler(tn_builder *b, const tn_operation *op)
{
    tn_value x = real_input(b, op);
    tn_items offset = tn_float_items(b, op, "offset"), scale = tn_float_items(b, op, "scale");
    if (offset.count)
        x = tn_binary(b, TN_SUB, x, per_feature(b, offset, x));
    if (scale.count)
        x = tn_binary(b, TN_MUL, x, per_feature(b, scale, x));
    tn_set_output(op, 0, tn_cast(b, x, TN_F32));
}

static void lower_normalizer(tn_builder *b, const tn_operation *op)
{
    static const char *const norms[] = {"MAX", "L1", "L2", NULL};
    int p = tn_attribute_choice(b, op, "norm", norms);
    tn_value x = tn_checked_rank(b, real_input(b, op), 1, 2, "the input");
    tn_axes features = TN_AXIS(x->rank - 1);
    tn_value norm = p ? tn_norm(b, x, features, p) : tn_reduce(b, TN_MAX, x, features);
    tn_value divides = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_EQUAL, norm, 0));
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_DIV, x, tn_keep_where(b, divides, norm, 1)), TN_F32));
}

static void lower_binarizer(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS);
    tn_value real = tn_as_real(b, x);
    tn_value threshold = tn_real(b, real->dtype, tn_attribute_float(b, op, "threshold", 0));
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_LESS, threshold, real), x->dtype));
}

static void lower_imputer(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_NUMBERS), is_missing;
    tn_items imputed;
    if (tn_is_float(x->dtype)) {
        float missing = tn_attribute_float(b, op, "replaced_value_float", 0);
        is_missing = isnan(missing) ? tn_unary(b, TN_IS_NAN, x) : tn_binary_scalar(b, TN_EQUAL, x, missing);
        imputed = tn_float_items(b, op, "imputed_value_floats");
    } else {
        tn_value missing = tn_integer(b, TN_I64, tn_attribute_int(b, op, "replaced_value_int64", 0));
        is_missing = tn_binary(b, TN_EQUAL, tn_cast(b, x, TN_I64), missing);
        imputed = tn_integer_items(b, op, "imputed_value_int64s");
    }
    if (!imputed.count)
        tn_fail(b, TENON_INVALID_MODEL, "the input is %s, but there is nothing in %s; give that attribute",
                tn_describe(b, x), imputed.name);
    tn_set_output(op, 0, tn_select(b, is_missing, per_feature(b, imputed, x), x));
}

/* ---- Columns ---- */

static void lower_array_feature_extractor(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_input(b, op, 0), 1, TN_MAX_RANK, "the input");
    tn_value places = tn_typed_input(b, op, 1, TN_ON_INTEGERS);
    places = tn_flatten(b, places);
    if (x->rank == 1)
        x = tn_unsqueeze(b, x, TN_AXIS(0));
    int follows[TN_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        follows[axis] = axis == x->rank - 1 ? TN_INDEXED : axis;
    tn_shape shape = tn_shape_of(x);
    shape.dims[x->rank - 1] = places->dims[0];
    tn_set_output(op, 0, tn_gather(b, x, follows, &places, &shape, false));
}

/* As float32[samples, width]: each sample's features are cut short, or padded with zeros. */
static tn_value fit_to_width(tn_builder *b, tn_value x, tn_size width)
{
    tn_sizes *sizes = b->sizes;
    if (x->rank == 1)
        x = tn_unsqueeze(b, x, TN_AXIS(0));
    tn_size features = tn_size_of_axes(sizes, x, tn_axes_between(1, x->rank));
    tn_size kept = tn_size_min(sizes, features, width);
    x = tn_reshape(b, tn_cast(b, x, TN_F32), &(tn_shape){2, {x->dims[0], features}});
    x = tn_slice(b, x, 1, sizes->zero, 1, kept);
    return tn_pad_axis(b, x, 1, sizes->zero, tn_size_subtract(sizes, width, kept));
}

static void lower_feature_vectorizer(tn_builder *b, const tn_operation *op)
{
    tn_items widths = tn_counted_items(b, tn_integer_items(b, op, "inputdimensions"), op->input_count);
    tn_value *pieces = TN_NEW(b->arena, tn_value, op->input_count);
    for (int i = 0; i < op->input_count; i++) {
        tn_value x = tn_checked_rank(b, tn_typed_input(b, op, i, TN_ON_NUMBERS), 1, TN_MAX_RANK, "an input");
        int64_t width =
            tn_checked_range(b, tn_integer_item(widths, i), 0, INT32_MAX, "an item of inputdimensions");
        pieces[i] = fit_to_width(b, x, tn_size_constant(b->sizes, width));
    }
    tn_set_output(op, 0, tn_concat(b, pieces, op->input_count, 1));
}

/* ---- Categories ---- */

static void lower_one_hot_encoder(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_input(b, op, 0);
    tn_items categories = tn_required_items(b, op, "cats_strings", "cats_int64s", NULL);
    tn_value places = tn_look_up(b, tn_is_float(x->dtype) ? tn_cast(b, x, TN_I64) : x, categories);
    tn_size count = tn_size_constant(b->sizes, categories.count);
    if (!tn_attribute_int(b, op, "zeros", 1))
        tn_require_elements_up_to(b, places, tn_size_plus(b->sizes, count, -1),
                                  "every element must be one of the categories, since zeros is 0");
    places = tn_unsqueeze(b, places, TN_AXIS(places->rank));
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_EQUAL, places, tn_iota(b, count)), TN_F32));
}

/* The codes of what an unknown key becomes, as a vector of one. */
static tn_value default_codes(tn_builder *b, const tn_operation *op, tn_dtype dtype)
{
    tn_items given = tn_tensor_items(b, op, "default_tensor");
    if (given.count && given.dtype != dtype)
        tn_fail(b, TENON_INVALID_MODEL, "default_tensor is %s, but the values are %s; give both one type",
                tenon_dtype_name(given.dtype), tenon_dtype_name(dtype));
    if (given.count)
        return tn_codes_of(tn_items_vector(b, tn_counted_items(b, given, 1)));
    if (dtype == TENON_STRING) {
        const char *text = tn_attribute_string(b, op, "default_string", "_Unused");
        return tn_codes_of(tn_string_constant(b, 1, &(int64_t){1}, &text));
    }
    tn_value number = tn_is_float(dtype)
                          ? tn_real(b, dtype, tn_attribute_float(b, op, "default_float", -0.0f))
                          : tn_integer(b, dtype, tn_attribute_int(b, op, "default_int64", -1));
    return tn_unsqueeze(b, number, TN_AXIS(0));
}

/* Gives the value at each place, and the default at the place just past them. */
static void set_values_at(tn_builder *b, const tn_operation *op, tn_value values, tn_value places)
{
    tn_value pieces[] = {tn_codes_of(values), default_codes(b, op, values->dtype)};
    tn_set_output(op, 0, tn_take_items(b, tn_coded(b, values->dtype, tn_concat(b, pieces, 2, 0)), places));
}

static void translate(tn_builder *b, const tn_operation *op, tn_items keys, tn_items values)
{
    tn_value places = tn_look_up(b, tn_input(b, op, 0), keys);
    set_values_at(b, op, tn_items_vector(b, tn_counted_items(b, values, keys.count)), places);
}

static void lower_category_mapper(tn_builder *b, const tn_operation *op)
{
    tn_items strings = tn_string_items(b, op, "cats_strings"),
             integers = tn_integer_items(b, op, "cats_int64s");
    bool from_strings = tn_input(b, op, 0)->dtype == TENON_STRING;
    translate(b, op, from_strings ? strings : integers, from_strings ? integers : strings);
}

/* The first LabelEncoder goes between a string and its place in a list. */
static void lower_class_encoder(tn_builder *b, const tn_operation *op)
{
    tn_items classes = tn_string_items(b, op, "classes_strings");
    if (tn_input(b, op, 0)->dtype == TENON_STRING) {
        tn_value places = tn_look_up(b, tn_input(b, op, 0), classes);
        set_values_at(b, op, tn_iota(b, tn_size_constant(b->sizes, classes.count)), places);
        return;
    }
    tn_value x = tn_cast(b, tn_typed_input(b, op, 0, TN_ON_INTEGERS), TN_I64);
    /* Without its sign, a negative number is past the end too. */
    tn_value places = tn_cast(b, tn_binary_scalar(b, TN_MIN, tn_cast(b, x, TN_U64), classes.count), TN_I64);
    set_values_at(b, op, tn_items_vector(b, classes), places);
}

static tn_items tensor_or_list(tn_builder *b, const tn_operation *op, const char *tensor, const char *strings,
                               const char *integers, const char *floats)
{
    if (tn_attribute(b, op, tensor, TN_ATTRIBUTE_TENSOR))
        return tn_tensor_items(b, op, tensor);
    return tn_required_items(b, op, strings, integers, floats);
}

static void lower_label_encoder(tn_builder *b, const tn_operation *op)
{
    tn_items keys = tensor_or_list(b, op, "keys_tensor", "keys_strings", "keys_int64s", "keys_floats");
    translate(b, op, keys,
              tensor_or_list(b, op, "values_tensor", "values_strings", "values_int64s", "values_floats"));
}

/* ---- Maps ---- */

static tn_value map_input(tn_builder *b, const tn_operation *op)
{
    tn_value map = tn_present_value(b, tn_input(b, op, 0));
    if (!tn_is_bundle(map, TN_PAIRED) || map->inputs[1]->rank != 1)
        tn_fail(b, TENON_INVALID_MODEL, "the input is %s, but must be a map; export the model again",
                tn_describe(b, map));
    return map;
}

/* Gives [1, width], with each value at its place and zeros elsewhere. The place `width` drops its value. */
static void set_spread_row(tn_builder *b, const tn_operation *op, tn_value values, tn_value places,
                           int64_t width)
{
    tn_value codes = tn_codes_of(values);
    tn_value row = tn_zeros(b, codes->dtype, &(tn_shape){1, {tn_size_constant(b->sizes, width + 1)}});
    row = tn_scatter(b, TN_SELECT, row, (int[]){TN_INDEXED}, &places, codes, false);
    row = tn_slice(b, row, 0, b->sizes->zero, 1, tn_size_constant(b->sizes, width));
    tn_set_output(op, 0, tn_coded(b, values->dtype, tn_unsqueeze(b, row, TN_AXIS(0))));
}

static void lower_dict_vectorizer(tn_builder *b, const tn_operation *op)
{
    tn_value map = map_input(b, op);
    tn_items vocabulary = tn_required_items(b, op, "string_vocabulary", "int64_vocabulary", NULL);
    set_spread_row(b, op, map->inputs[1], tn_look_up(b, map->inputs[0], vocabulary), vocabulary.count);
}

static void lower_cast_map(tn_builder *b, const tn_operation *op)
{
    static const char *const targets[] = {"TO_FLOAT", "TO_STRING", "TO_INT64", NULL};
    static const tn_dtype dtypes[] = {TN_F32, TENON_STRING, TN_I64};
    static const char *const forms[] = {"DENSE", "SPARSE", NULL};
    tn_value map = map_input(b, op), keys = map->inputs[0], values = map->inputs[1];
    if (!tn_is_integer(keys->dtype) || (values->dtype != TENON_STRING && !tn_is_computed(values->dtype)))
        tn_fail(b, TENON_INVALID_MODEL,
                "the input is %s, but must map integers to numbers or strings; export the model again",
                tn_describe(b, map));
    keys = tn_cast(b, keys, TN_I64);
    tn_dtype dtype = dtypes[tn_attribute_choice(b, op, "cast_to", targets)];
    bool has_text = dtype == TENON_STRING || values->dtype == TENON_STRING;
    values = has_text ? tn_cast_strings(b, values, dtype) : tn_cast(b, values, dtype);
    if (tn_attribute_choice(b, op, "map_form", forms)) {
        int64_t width = tn_checked_range(b, tn_attribute_int(b, op, "max_map", 1), 1, INT32_MAX, "max_map");
        set_spread_row(b, op, values, tn_binary_scalar(b, TN_MIN, keys, (double)width), width);
    } else {
        tn_value order = tn_sort(b, keys, 0, keys->dims[0], false);
        tn_set_output(op, 0, tn_take_items(b, values, tn_unsqueeze(b, order, TN_AXIS(0))));
    }
}

static void lower_zip_map(tn_builder *b, const tn_operation *op)
{
    tn_value pair[2];
    pair[0] = tn_items_vector(b, tn_required_items(b, op, "classlabels_strings", "classlabels_int64s", NULL));
    pair[1] = tn_require_dim(b, tn_cast(b, tn_sample_rows(b, op), TN_F32), 1, pair[0]->dims[0],
                             "the input must have a column for each label");
    tn_set_output(op, 0, tn_bundle(b, TN_PAIRED, TN_F32, pair, 2));
}

#define ML .domain = TN_ML_DOMAIN
#define ON_CATEGORIES ML, .takes = TN_TAKES_CODED, .on_host = "for an input of strings"

const tn_onnx_op tn_feature_ops[] = {
    {"ArrayFeatureExtractor", 1, {2, 2}, lower_array_feature_extractor, ML, .moves = TN_INPUT_BIT(0)},
    {"Binarizer", 1, {1, 1}, lower_binarizer, ML},
    {"CastMap", 1, {1, 1}, lower_cast_map, ML, .takes = TN_TAKES_ANYTHING, .on_host = "for strings"},
    {"CategoryMapper", 1, {1, 1}, lower_category_mapper, ON_CATEGORIES},
    {"DictVectorizer",
     1,
     {1, 1},
     lower_dict_vectorizer,
     ML,
     .takes = TN_TAKES_ANYTHING,
     .on_host = "for keys that are strings"},
    {"FeatureVectorizer", 1, {1, TN_ANY_COUNT}, lower_feature_vectorizer, ML},
    {"Imputer", 1, {1, 1}, lower_imputer, ML},
    {"LabelEncoder", 1, {1, 1}, lower_class_encoder, ON_CATEGORIES},
    {"LabelEncoder", 2, {1, 1}, lower_label_encoder, ON_CATEGORIES},
    {"Normalizer", 1, {1, 1}, lower_normalizer, ML},
    {"OneHotEncoder", 1, {1, 1}, lower_one_hot_encoder, ON_CATEGORIES},
    {"Scaler", 1, {1, 1}, lower_scaler, ML},
    {"ZipMap", 1, {1, 1}, lower_zip_map, ML},
    {0},
};
