/* Linear models and support vector machines. They compute in float32, whatever the input's type. */
#include "onnx/ops/classical.h"

static tn_value samples_of(tn_builder *b, const tn_operation *op)
{
    return tn_cast(b, tn_sample_rows(b, op), TN_F32);
}

/* `items` as [rows, columns], for rows > 0. */
static tn_value as_matrix(tn_builder *b, tn_items items, int64_t rows)
{
    if (!items.count || items.count % rows)
        tn_fail(b, TENON_INVALID_MODEL,
                "%s has %d items, which do not make %d equal rows; export the model again", items.name,
                items.count, (int)rows);
    return tn_weight(b, TN_F32, 2, (int64_t[]){rows, items.count / rows}, items.data, false);
}

static tn_value with_features_of(tn_builder *b, tn_value x, tn_value matrix)
{
    return tn_require_dim(b, x, 1, matrix->dims[1], "the input must have as many features as the model");
}

/* x·matrixᵀ */
static tn_value dot_with_rows(tn_builder *b, tn_value x, tn_value matrix)
{
    x = with_features_of(b, x, matrix);
    return tn_matmul(b, x, tn_swap_axes(b, matrix, 0, 1));
}

static tn_value add_items(tn_builder *b, tn_value x, tn_items items, int64_t count)
{
    return tn_binary(b, TN_ADD, x, tn_items_vector(b, tn_counted_items(b, items, count)));
}

/* ---- Linear models ---- */

static tn_value linear_scores(tn_builder *b, const tn_operation *op, int64_t columns)
{
    tn_value x = samples_of(b, op);
    tn_value scores = dot_with_rows(b, x, as_matrix(b, tn_float_items(b, op, "coefficients"), columns));
    tn_items intercepts = tn_float_items(b, op, "intercepts");
    return intercepts.count ? add_items(b, scores, intercepts, columns) : scores;
}

static void lower_linear_regressor(tn_builder *b, const tn_operation *op)
{
    int64_t targets = tn_checked_range(b, tn_attribute_int(b, op, "targets", 1), 1, INT32_MAX, "targets");
    tn_post_transform transform = tn_attribute_post_transform(b, op);
    tn_set_output(op, 0, tn_transform_scores(b, linear_scores(b, op, targets), transform));
}

/* Two classes may share one row of coefficients. With no intercepts, only the input's width shows that. */
static bool has_one_score(tn_builder *b, const tn_operation *op)
{
    int intercepts = tn_float_items(b, op, "intercepts").count;
    if (intercepts)
        return intercepts == 1;
    tn_size coefficients = tn_size_constant(b->sizes, tn_float_items(b, op, "coefficients").count);
    return tn_size_ask_equal(b->sizes, tn_sample_rows(b, op)->dims[1], coefficients);
}

static void lower_linear_classifier(tn_builder *b, const tn_operation *op)
{
    tn_items labels = tn_required_items(b, op, "classlabels_strings", "classlabels_ints", NULL);
    tn_post_transform transform = tn_attribute_post_transform(b, op);
    if (labels.count == 2 && has_one_score(b, op)) {
        tn_value score = linear_scores(b, op, 1);
        tn_set_output(op, 0, tn_binary_labels(b, score, 0, labels));
        tn_set_output(op, 1, tn_binary_scores(b, score, true, transform));
    } else {
        tn_value scores = linear_scores(b, op, labels.count);
        tn_set_output(op, 0, tn_best_labels(b, scores, labels));
        tn_set_output(op, 1, tn_transform_scores(b, scores, transform));
    }
}

/* ---- Support vectors ---- */

/* [samples, vectors]. Expanding the square into a matmul would cancel badly for features far from 0. The
 * vectors are usually many more than the features, so a copy of them puts that axis innermost. */
static tn_value squared_distances(tn_builder *b, tn_value x, tn_items listed, int64_t count)
{
    x = tn_unsqueeze(b, with_features_of(b, x, as_matrix(b, listed, count)), TN_AXIS(2));
    int64_t features = listed.count / count;
    float *columns = TN_NEW(b->arena, float, listed.count);
    for (int64_t i = 0; i < listed.count; i++)
        columns[i % features * count + i / features] = ((const float *)listed.data)[i];
    tn_value gaps = tn_binary(b, TN_SUB, x, tn_constant(b, TN_F32, 2, (int64_t[]){features, count}, columns));
    return tn_squeeze(b, tn_reduce(b, TN_ADD, tn_binary(b, TN_MUL, gaps, gaps), TN_AXIS(1)), TN_AXIS(1));
}

/* The kernel function of each sample and each of `count` support vectors. */
static tn_value similarities(tn_builder *b, const tn_operation *op, int64_t count)
{
    enum { LINEAR, POLYNOMIAL, RADIAL, SIGMOID };
    static const char *const kinds[] = {"LINEAR", "POLY", "RBF", "SIGMOID", NULL};
    int kind = tn_attribute_choice(b, op, "kernel_type", kinds);
    tn_items given = tn_float_items(b, op, "kernel_params");
    const float *parameters = given.count ? tn_counted_items(b, given, 3).data : (const float[3]){0};
    float gamma = parameters[0], offset = parameters[1], degree = parameters[2];

    tn_value x = samples_of(b, op);
    tn_items vectors = tn_float_items(b, op, "support_vectors");
    if (kind == RADIAL)
        return tn_unary(b, TN_EXP,
                        tn_binary_scalar(b, TN_MUL, squared_distances(b, x, vectors, count), -gamma));
    tn_value products = dot_with_rows(b, x, as_matrix(b, vectors, count));
    if (kind == LINEAR)
        return products;
    products = tn_binary_scalar(b, TN_ADD, tn_binary_scalar(b, TN_MUL, products, gamma), offset);
    return kind == SIGMOID ? tn_unary(b, TN_TANH, products) : tn_binary_scalar(b, TN_POW, products, degree);
}

/* With no support vectors, the coefficients weigh the features themselves. */
static tn_value weighted_sums(tn_builder *b, const tn_operation *op, int64_t vector_count, int64_t columns)
{
    tn_items coefficients = tn_float_items(b, op, "coefficients"), rho = tn_float_items(b, op, "rho");
    if (vector_count)
        tn_counted_items(b, coefficients, vector_count * columns);
    tn_value x = vector_count ? similarities(b, op, vector_count) : samples_of(b, op);
    rho.count = (int)tn_min(rho.count, 1);
    return add_items(b, dot_with_rows(b, x, as_matrix(b, coefficients, columns)), rho, 1);
}

static void lower_svm_regressor(tn_builder *b, const tn_operation *op)
{
    int64_t count = tn_checked_range(b, tn_attribute_int(b, op, "n_supports", 0), 0, INT32_MAX, "n_supports");
    tn_post_transform transform = tn_attribute_post_transform(b, op);
    tn_value y = weighted_sums(b, op, count, 1);
    if (tn_attribute_int(b, op, "one_class", 0)) {
        tn_value is_inside = tn_binary(b, TN_LESS, tn_real(b, TN_F32, 0), y);
        y = tn_keep_where(b, is_inside, tn_real(b, TN_F32, 1), -1);
    } else {
        y = tn_transform_scores(b, y, transform);
    }
    tn_set_output(op, 0, y);
}

static tn_value class_probabilities(tn_builder *b, const tn_operation *op, tn_value scores, int64_t classes)
{
    int64_t pairs = classes * (classes - 1) / 2;
    tn_value slopes = tn_items_vector(b, tn_counted_items(b, tn_float_items(b, op, "prob_a"), pairs));
    tn_value odds =
        add_items(b, tn_binary(b, TN_MUL, scores, slopes), tn_float_items(b, op, "prob_b"), pairs);
    tn_value chances = tn_clamp(b, tn_unary(b, TN_SIGMOID, tn_unary(b, TN_NEG, odds)), 1e-7, 1 - 1e-7);
    return tn_couple_pairs(b, chances, classes);
}

/* ---- SVMClassifier, which has a machine for each pair of classes ---- */

/* A class has a *side* in its pair with each other class, so there are [classes, classes - 1] of them. */
typedef struct pairing {
    tn_value first_sides, second_sides; /* [pairs] */
    tn_value pairs, is_first;           /* [classes, classes - 1] */
} pairing;

static pairing pair_classes(tn_builder *b, int64_t classes)
{
    int64_t others = classes - 1, sides = classes * others, count = 0;
    int64_t *first = TN_NEW(b->arena, int64_t, sides / 2), *second = TN_NEW(b->arena, int64_t, sides / 2);
    int64_t *pairs = TN_NEW(b->arena, int64_t, sides);
    bool *is_first = TN_NEW(b->arena, bool, sides);
    for (int64_t i = 0; i < classes; i++) {
        for (int64_t j = i + 1; j < classes; j++, count++) {
            first[count] = i * others + j - 1;
            second[count] = j * others + i;
            pairs[first[count]] = pairs[second[count]] = count;
            is_first[first[count]] = true;
        }
    }
    pairing made;
    made.first_sides = tn_constant(b, TN_I64, 1, &count, first);
    made.second_sides = tn_constant(b, TN_I64, 1, &count, second);
    made.pairs = tn_constant(b, TN_I64, 2, (int64_t[]){classes, others}, pairs);
    made.is_first = tn_constant(b, TN_BOOL, 2, (int64_t[]){classes, others}, is_first);
    return made;
}

/* [samples, sides]: what the support vectors of a class add to the score of each of its pairs. */
static tn_value side_sums(tn_builder *b, const tn_operation *op, tn_items per_class, int64_t vector_count)
{
    int others = per_class.count - 1;
    tn_items listed = tn_counted_items(b, tn_float_items(b, op, "coefficients"), others * vector_count);
    tn_value coefficients = as_matrix(b, listed, others), all = similarities(b, op, vector_count);
    tn_value *sums = TN_NEW(b->arena, tn_value, per_class.count);
    tn_size start = b->sizes->zero;
    for (int i = 0; i < per_class.count; i++) {
        tn_size count = tn_size_constant(b->sizes, tn_integer_item(per_class, i));
        tn_value own = tn_slice(b, all, 1, start, 1, count);
        sums[i] = dot_with_rows(b, own, tn_slice(b, coefficients, 1, start, 1, count));
        start = tn_size_add(b->sizes, start, count);
    }
    return tn_concat(b, sums, per_class.count, 1);
}

/* [samples, classes]: a pair votes for its first class if its score is positive. */
static tn_value count_votes(tn_builder *b, tn_value scores, const pairing *sides)
{
    tn_value first_wins = tn_binary(b, TN_LESS, tn_real(b, TN_F32, 0), scores);
    tn_value wins = tn_binary(b, TN_EQUAL, tn_take(b, first_wins, sides->pairs, 1), sides->is_first);
    return tn_squeeze(b, tn_reduce(b, TN_ADD, tn_cast(b, wins, TN_F32), TN_AXIS(2)), TN_AXIS(2));
}

static void lower_svm_classifier(tn_builder *b, const tn_operation *op)
{
    tn_items labels = tn_required_items(b, op, "classlabels_strings", "classlabels_ints", NULL);
    tn_items per_class = tn_integer_items(b, op, "vectors_per_class");
    tn_post_transform transform = tn_attribute_post_transform(b, op);
    int64_t classes = labels.count, vector_count = 0;
    for (int i = 0; i < per_class.count; i++)
        vector_count += tn_checked_range(b, tn_integer_item(per_class, i), 0, INT32_MAX - vector_count,
                                         "an item of vectors_per_class");
    if (!vector_count) {
        tn_value scores = weighted_sums(b, op, 0, classes);
        tn_set_output(op, 0, tn_best_labels(b, scores, labels));
        tn_set_output(op, 1, tn_transform_scores(b, scores, transform));
        return;
    }

    tn_checked_range(b, classes, 2, INT32_MAX, "the number of labels");
    tn_items rho = tn_counted_items(b, tn_float_items(b, op, "rho"), classes * (classes - 1) / 2);
    pairing sides = pair_classes(b, classes);
    tn_value sums = side_sums(b, op, tn_counted_items(b, per_class, classes), vector_count);
    tn_value scores = tn_take(b, sums, sides.first_sides, 1);
    scores =
        add_items(b, tn_binary(b, TN_ADD, scores, tn_take(b, sums, sides.second_sides, 1)), rho, rho.count);
    tn_set_output(op, 0, tn_best_labels(b, count_votes(b, scores, &sides), labels));
    if (tn_float_items(b, op, "prob_a").count)
        tn_set_output(op, 1, tn_transform_scores(b, class_probabilities(b, op, scores, classes), transform));
    else if (classes == 2)
        tn_set_output(op, 1, tn_binary_scores(b, scores, transform != TN_POST_NONE, transform));
    else
        tn_set_output(op, 1, tn_transform_scores(b, scores, transform));
}

const tn_onnx_op tn_classical_ops[] = {
    {"LinearClassifier", 1, {1, 1}, lower_linear_classifier, .domain = TN_ML_DOMAIN},
    {"LinearRegressor", 1, {1, 1}, lower_linear_regressor, .domain = TN_ML_DOMAIN},
    {"SVMClassifier",
     1,
     {1, 1},
     lower_svm_classifier,
     .domain = TN_ML_DOMAIN,
     .on_host = "for probabilities"},
    {"SVMRegressor", 1, {1, 1}, lower_svm_regressor, .domain = TN_ML_DOMAIN},
    {0},
};
