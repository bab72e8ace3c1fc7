/* Ensembles of decision trees: reads and checks both of ONNX's encodings, and lays them out as in forest.h.
 */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "onnx/ops/classical.h"
#include "onnx/ops/forest.h"

/* Numbered as TreeEnsemble does, which has no mode for a leaf. */
typedef enum node_mode { AT_MOST, BELOW, AT_LEAST, ABOVE, EQUAL, UNEQUAL, MEMBER, LEAF } node_mode;
typedef enum aggregate { AVERAGE, SUM, MINIMUM, MAXIMUM } aggregate;

/* The lists that both encodings have, with an item for each node. */
typedef struct node_lists {
    tn_items features, thresholds, true_children, false_children, nan_is_true;
} node_lists;

static tn_items checked_numbers(tn_builder *b, tn_items items)
{
    if (items.dtype == TENON_STRING)
        tn_fail(b, TENON_INVALID_MODEL, "%s holds strings, but must hold numbers; export the model again",
                items.name);
    return items;
}

static int32_t checked_item(tn_builder *b, tn_items items, int index, int64_t most)
{
    int64_t item = tn_integer_item(items, index);
    if (item < 0 || item > most)
        tn_fail(b, TENON_INVALID_MODEL,
                "item %d of %s is %" PRId64 ", but must be from 0 to %" PRId64 "; export the model again",
                index, items.name, item, most);
    return (int32_t)item;
}

static tn_items counted_integers(tn_builder *b, const tn_operation *op, const char *name, int count)
{
    return tn_counted_items(b, tn_integer_items(b, op, name), count);
}

static node_lists read_node_lists(tn_builder *b, const tn_operation *op, tn_items thresholds, int count)
{
    node_lists lists = {.thresholds = tn_counted_items(b, thresholds, count)};
    lists.features = counted_integers(b, op, "nodes_featureids", count);
    lists.true_children = counted_integers(b, op, "nodes_truenodeids", count);
    lists.false_children = counted_integers(b, op, "nodes_falsenodeids", count);
    lists.nan_is_true = tn_integer_items(b, op, "nodes_missing_value_tracks_true");
    if (lists.nan_is_true.count)
        tn_counted_items(b, lists.nan_is_true, count);
    return lists;
}

/* ---- Building a forest ---- */

/* Every node starts as a leaf with no votes. */
static tn_forest *create_forest(tn_builder *b, tn_value samples, int64_t node_count, int64_t target_count)
{
    tn_forest *forest = TN_NEW(b->arena, tn_forest, 1);
    forest->node_count = (int)tn_checked_range(b, node_count, 0, INT32_MAX, "the number of nodes");
    forest->target_count = (int)tn_checked_range(b, target_count, 1, INT32_MAX, "n_targets");
    forest->feature_count = 1;
    forest->nodes = TN_NEW(b->arena, tn_tree_node, node_count);
    forest->wide_thresholds = samples->dtype == TN_F64 ? TN_NEW(b->arena, double, node_count) : NULL;
    for (int i = 0; i < forest->node_count; i++)
        forest->nodes[i] = (tn_tree_node){.first_vote = -1, .children = {i, i}};
    return forest;
}

static bool is_leaf(const tn_forest *forest, int32_t index)
{
    return forest->nodes[index].children[0] == index;
}

static _Noreturn void fail_on_cycle(tn_builder *b, int index)
{
    tn_fail(b, TENON_INVALID_MODEL,
            "the path to item %d of its nodes has a cycle, so they are not trees; export the model again",
            index);
}

/* The greatest float32 that is at most `x`. A float32 is above it exactly if it is above `x`. */
static float round_down(double x)
{
    float nearest = (float)x;
    return nearest > x ? nextafterf(nearest, -INFINITY) : nearest;
}

/* `children` are the false one and the true one. `members` is for the mode MEMBER. */
static void set_branch(tn_builder *b, tn_forest *forest, const node_lists *lists, int index, node_mode mode,
                       const int32_t children[2], tn_number_set members)
{
    if (children[0] == index || children[1] == index)
        fail_on_cycle(b, index);
    tn_tree_node *node = &forest->nodes[index];
    double threshold = tn_real_item(lists->thresholds, index);
    bool passing_means_true = mode != AT_MOST && mode != BELOW && mode != UNEQUAL;
    if (mode == EQUAL || mode == UNEQUAL || mode == MEMBER) {
        node->tests_set = true;
        node->set = forest->sets.count;
        TN_PUSH(b->arena, &forest->sets,
                mode == MEMBER ? members : (tn_number_set){TN_COPY(b->arena, &threshold, 1), 1});
    } else {
        bool equal_passes = mode == BELOW || mode == AT_LEAST;
        /* Nothing is above NaN. That serves a test that never holds, and one that always does. */
        if (isnan(threshold) || (equal_passes && threshold == -INFINITY)) {
            passing_means_true = isnan(threshold) || mode == BELOW;
            threshold = NAN;
        } else if (equal_passes) {
            threshold = nextafter(threshold, -INFINITY);
        }
        node->threshold = round_down(threshold);
        if (forest->wide_thresholds)
            forest->wide_thresholds[index] = threshold;
    }
    bool nan_is_true =
        mode == UNEQUAL || (lists->nan_is_true.count && tn_integer_item(lists->nan_is_true, index));
    node->nan_passes = nan_is_true == passing_means_true;
    node->children[0] = children[!passing_means_true];
    node->children[1] = children[passing_means_true];
    node->feature = (uint32_t)checked_item(b, lists->features, index, TN_LAST_FEATURE);
    forest->feature_count = (int)tn_max(forest->feature_count, node->feature + 1);
}

static int *count_parents(tn_arena *arena, const tn_forest *forest)
{
    int *parents = TN_NEW(arena, int, forest->node_count);
    for (int i = 0; i < forest->node_count; i++) {
        for (int side = 0; side < 2 && !is_leaf(forest, i); side++)
            parents[forest->nodes[i].children[side]]++;
    }
    return parents;
}

/* Takes away nodes that have no parent left, using up `parents`. Any that stay are on or below a cycle. */
static void check_for_cycles(tn_builder *b, const tn_forest *forest, int *parents)
{
    int32_t *orphans = TN_NEW(b->arena, int32_t, forest->node_count);
    int count = 0;
    for (int i = 0; i < forest->node_count; i++) {
        if (!parents[i])
            orphans[count++] = i;
    }
    while (count) {
        int32_t taken = orphans[--count];
        for (int side = 0; side < 2 && !is_leaf(forest, taken); side++) {
            if (--parents[forest->nodes[taken].children[side]] == 0)
                orphans[count++] = forest->nodes[taken].children[side];
        }
    }
    for (int i = 0; i < forest->node_count; i++) {
        if (parents[i])
            fail_on_cycle(b, i);
    }
}

static tn_value aggregate_votes(tn_builder *b, tn_forest *forest, tn_value samples, aggregate how)
{
    forest->aggregate = how == MINIMUM ? TN_MIN : how == MAXIMUM ? TN_MAX : TN_ADD;
    tn_value totals = tn_walk_forest(b, forest, samples);
    return how == AVERAGE ? tn_binary_scalar(b, TN_DIV, totals, (double)tn_max(forest->roots.count, 1))
                          : totals;
}

/* ---- TreeEnsemble, whose nodes and leaves are named by their places in two lists ---- */

static int compare_numbers(const void *first, const void *second)
{
    double x = *(const double *)first, y = *(const double *)second;
    return (x > y) - (x < y);
}

/* The members from `*next` up to a NaN or the list's end. */
static tn_number_set read_set(tn_builder *b, tn_items listed, int64_t *next)
{
    if (*next >= listed.count)
        tn_fail(b, TENON_INVALID_MODEL,
                "membership_values has fewer sets than the nodes test; export the model again");
    int count = 0;
    while (*next + count < listed.count && !isnan(tn_real_item(listed, *next + count)))
        count++;
    double *members = TN_NEW(b->arena, double, count);
    for (int i = 0; i < count; i++)
        members[i] = tn_real_item(listed, *next + i);
    qsort(members, (size_t)count, sizeof *members, compare_numbers);
    *next += count + 1;
    return (tn_number_set){members, count};
}

static tn_items number_tensor(tn_builder *b, const tn_operation *op, const char *name)
{
    return checked_numbers(b, tn_tensor_items(b, op, name));
}

/* The leaves follow the other nodes. */
static tn_forest *read_placed_forest(tn_builder *b, const tn_operation *op, tn_value samples)
{
    tn_items modes = number_tensor(b, op, "nodes_modes"), weights = number_tensor(b, op, "leaf_weights");
    int count = modes.count;
    tn_forest *forest =
        create_forest(b, samples, (int64_t)count + weights.count, tn_required_int(b, op, "n_targets"));
    node_lists lists = read_node_lists(b, op, number_tensor(b, op, "nodes_splits"), count);
    tn_items members = number_tensor(b, op, "membership_values"), leads_to_leaf[2];
    leads_to_leaf[0] = counted_integers(b, op, "nodes_falseleafs", count);
    leads_to_leaf[1] = counted_integers(b, op, "nodes_trueleafs", count);
    int64_t next_member = 0;
    for (int i = 0; i < count; i++) {
        int32_t children[2];
        for (int side = 0; side < 2; side++) {
            tn_items places = side ? lists.true_children : lists.false_children;
            children[side] = tn_integer_item(leads_to_leaf[side], i)
                                 ? count + checked_item(b, places, i, weights.count - 1)
                                 : checked_item(b, places, i, count - 1);
        }
        node_mode mode = (node_mode)checked_item(b, modes, i, MEMBER);
        tn_number_set set = mode == MEMBER ? read_set(b, members, &next_member) : (tn_number_set){0};
        set_branch(b, forest, &lists, i, mode, children, set);
    }

    tn_items targets = counted_integers(b, op, "leaf_targetids", weights.count);
    forest->votes = TN_NEW(b->arena, tn_vote, weights.count);
    for (int i = 0; i < weights.count; i++) {
        forest->votes[i] =
            (tn_vote){tn_real_item(weights, i), checked_item(b, targets, i, forest->target_count - 1), -1};
        forest->nodes[count + i].first_vote = i;
    }
    tn_items roots = tn_integer_items(b, op, "tree_roots");
    for (int i = 0; i < roots.count; i++)
        TN_PUSH(b->arena, &forest->roots, checked_item(b, roots, i, count - 1));
    check_for_cycles(b, forest, count_parents(b->arena, forest));
    return forest;
}

static void lower_tree_ensemble(tn_builder *b, const tn_operation *op)
{
    tn_dtype dtype = tn_typed_input(b, op, 0, TN_ON_FLOATS)->dtype;
    tn_value samples = tn_sample_rows(b, op);
    int64_t how = tn_checked_range(b, tn_attribute_int(b, op, "aggregate_function", SUM), 0, MAXIMUM,
                                   "aggregate_function");
    int64_t transform = tn_checked_range(b, tn_attribute_int(b, op, "post_transform", 0), 0, TN_POST_PROBIT,
                                         "post_transform");
    tn_value scores = aggregate_votes(b, read_placed_forest(b, op, samples), samples, (aggregate)how);
    scores =
        tn_apply_post_transform(b, tn_cast(b, scores, tn_compute_dtype(dtype)), (tn_post_transform)transform);
    tn_set_output(op, 0, tn_cast(b, scores, dtype));
}

/* ---- The older operators, whose nodes are named by a tree's id and their own ---- */

/* A hash table of places in the lists. A tn_map would take ten times the memory, for millions of nodes. */
typedef struct node_index {
    const int64_t *trees, *ids;
    int32_t *slots; /* one more than a place, or 0 */
    size_t slot_count;
} node_index;

static int32_t *slot_of(const node_index *index, int64_t tree, int64_t id)
{
    for (size_t at = tn_hash((int64_t[]){tree, id}, 2 * sizeof id);; at++) {
        int32_t *slot = &index->slots[at % index->slot_count];
        if (!*slot || (index->trees[*slot - 1] == tree && index->ids[*slot - 1] == id))
            return slot;
    }
}

static node_index index_nodes(tn_builder *b, const tn_operation *op, int count)
{
    node_index index = {.slot_count = 2 * (size_t)count + 1};
    index.trees = counted_integers(b, op, "nodes_treeids", count).data;
    index.ids = counted_integers(b, op, "nodes_nodeids", count).data;
    index.slots = TN_NEW(b->arena, int32_t, index.slot_count);
    for (int i = 0; i < count; i++) {
        int32_t *slot = slot_of(&index, index.trees[i], index.ids[i]);
        if (*slot)
            tn_fail(b, TENON_INVALID_MODEL,
                    "tree %" PRId64 " has two nodes with the id %" PRId64 "; export the model again",
                    index.trees[i], index.ids[i]);
        *slot = i + 1;
    }
    return index;
}

/* The place of the node that an item of `ids` names. */
static int32_t find_node(tn_builder *b, const node_index *index, int64_t tree, tn_items ids, int item)
{
    int64_t id = tn_integer_item(ids, item);
    int32_t found = *slot_of(index, tree, id);
    if (!found)
        tn_fail(b, TENON_INVALID_MODEL,
                "%s names node %" PRId64 " of tree %" PRId64 ", which does not exist; export the model again",
                ids.name, id, tree);
    return found - 1;
}

static node_mode mode_named(tn_builder *b, const char *name)
{
    static const char *const names[] = {"BRANCH_LEQ", "BRANCH_LT",  "BRANCH_GTE",   "BRANCH_GT",
                                        "BRANCH_EQ",  "BRANCH_NEQ", [LEAF] = "LEAF"};
    for (node_mode mode = 0; mode <= LEAF; mode++) {
        if (names[mode] && strcmp(name, names[mode]) == 0)
            return mode;
    }
    tn_fail(b, TENON_INVALID_MODEL, "nodes_modes has the unknown mode \"%.60s\"; export the model again",
            name);
}

/* From opset 3 on, a list of floats may be a tensor instead, which can hold doubles. */
static tn_items real_items(tn_builder *b, const tn_operation *op, const char *name)
{
    tn_items tensor = number_tensor(b, op, tn_format(b->arena, "%s_as_tensor", name));
    return tn_either_items(b, tn_float_items(b, op, name), tensor);
}

/* Gives how many there are. The names of their attributes start with `prefix`. */
static int read_votes(tn_builder *b, const tn_operation *op, tn_forest *forest, const node_index *index,
                      const char *prefix)
{
    tn_items weights = real_items(b, op, tn_format(b->arena, "%s_weights", prefix));
    tn_items trees = counted_integers(b, op, tn_format(b->arena, "%s_treeids", prefix), weights.count);
    tn_items ids = counted_integers(b, op, tn_format(b->arena, "%s_nodeids", prefix), weights.count);
    tn_items targets = counted_integers(b, op, tn_format(b->arena, "%s_ids", prefix), weights.count);
    forest->votes = TN_NEW(b->arena, tn_vote, weights.count);
    for (int i = weights.count - 1; i >= 0; i--) {
        int32_t place = find_node(b, index, tn_integer_item(trees, i), ids, i);
        forest->votes[i] =
            (tn_vote){tn_real_item(weights, i), checked_item(b, targets, i, forest->target_count - 1), -1};
        /* Old converters also give weights to inner nodes, where they mean nothing. */
        if (is_leaf(forest, place)) {
            forest->votes[i].next = forest->nodes[place].first_vote;
            forest->nodes[place].first_vote = i;
        }
    }
    return weights.count;
}

/* A tree's root is the first of its nodes that has no parent. Pruning may have left others. */
static void find_roots(tn_builder *b, tn_forest *forest, const int64_t *trees)
{
    int *parents = count_parents(b->arena, forest);
    tn_map rooted = {0};
    for (int i = 0; i < forest->node_count; i++) {
        if (parents[i] || tn_map_get(&rooted, &trees[i], sizeof *trees))
            continue;
        tn_map_put(b->arena, &rooted, &trees[i], sizeof *trees, forest);
        TN_PUSH(b->arena, &forest->roots, i);
    }
    check_for_cycles(b, forest, parents);
}

static tn_forest *read_named_forest(tn_builder *b, const tn_operation *op, tn_value samples,
                                    int64_t target_count, const char *vote_prefix, int *out_vote_count)
{
    tn_items modes = tn_string_items(b, op, "nodes_modes");
    tn_forest *forest = create_forest(b, samples, modes.count, target_count);
    node_lists lists = read_node_lists(b, op, real_items(b, op, "nodes_values"), modes.count);
    node_index index = index_nodes(b, op, modes.count);
    for (int i = 0; i < modes.count; i++) {
        node_mode mode = mode_named(b, tn_string_item(modes, i));
        if (mode == LEAF)
            continue;
        int32_t children[2];
        children[0] = find_node(b, &index, index.trees[i], lists.false_children, i);
        children[1] = find_node(b, &index, index.trees[i], lists.true_children, i);
        set_branch(b, forest, &lists, i, mode, children, (tn_number_set){0});
    }
    find_roots(b, forest, index.trees);
    *out_vote_count = read_votes(b, op, forest, &index, vote_prefix);
    return forest;
}

/* Gives float32. There may be no base values, one for all targets, or one for each. */
static tn_value add_base_values(tn_builder *b, tn_value totals, tn_items base_values, int target_count)
{
    if (base_values.count > 1)
        tn_counted_items(b, base_values, target_count);
    if (base_values.count)
        totals = tn_binary(b, TN_ADD, totals, tn_cast(b, tn_items_vector(b, base_values), TN_F64));
    return tn_cast(b, totals, TN_F32);
}

static void lower_tree_regressor(tn_builder *b, const tn_operation *op)
{
    static const char *const names[] = {"SUM", "AVERAGE", "MIN", "MAX", NULL};
    static const aggregate aggregates[] = {SUM, AVERAGE, MINIMUM, MAXIMUM};
    aggregate how = aggregates[tn_attribute_choice(b, op, "aggregate_function", names)];
    tn_value samples = tn_sample_rows(b, op);
    int vote_count;
    tn_forest *forest =
        read_named_forest(b, op, samples, tn_required_int(b, op, "n_targets"), "target", &vote_count);
    tn_items base_values = real_items(b, op, "base_values");
    tn_value scores =
        add_base_values(b, aggregate_votes(b, forest, samples, how), base_values, forest->target_count);
    tn_set_output(op, 0, tn_transform_scores(b, scores, tn_attribute_post_transform(b, op)));
}

/* A binary classifier may vote for only one of its classes. That score then speaks for the second class, and
 * is taken for a probability if no weight is negative. */
static void lower_tree_classifier(tn_builder *b, const tn_operation *op)
{
    tn_items labels = tn_required_items(b, op, "classlabels_strings", "classlabels_int64s", NULL);
    tn_items base_values = real_items(b, op, "base_values");
    tn_post_transform transform = tn_attribute_post_transform(b, op);
    tn_value samples = tn_sample_rows(b, op);
    int vote_count;
    tn_forest *forest = read_named_forest(b, op, samples, labels.count, "class", &vote_count);
    tn_value scores = add_base_values(b, aggregate_votes(b, forest, samples, SUM), base_values, labels.count);

    bool has_one_score = labels.count == 2 && vote_count, is_probability = true;
    for (int i = 0; i < vote_count; i++) {
        has_one_score &= forest->votes[i].target == forest->votes[0].target;
        is_probability &= forest->votes[i].weight >= 0;
    }
    tn_set_output(op, 1, tn_transform_scores(b, scores, transform));
    if (!has_one_score) {
        tn_set_output(op, 0, tn_best_labels(b, scores, labels));
        return;
    }
    int column = forest->votes[0].target;
    tn_value score = tn_slice(b, scores, 1, tn_size_constant(b->sizes, column), 1, b->sizes->one);
    tn_set_output(op, 0, tn_binary_labels(b, score, is_probability ? 0.5 : 0, labels));
    if (column == 0 && base_values.count < 2)
        tn_set_output(op, 1, tn_binary_scores(b, score, is_probability, transform));
}

const tn_onnx_op tn_tree_ops[] = {
    {"TreeEnsemble", 5, {1, 1}, lower_tree_ensemble, .domain = TN_ML_DOMAIN, .on_host = "always"},
    {"TreeEnsembleClassifier", 1, {1, 1}, lower_tree_classifier, .domain = TN_ML_DOMAIN, .on_host = "always"},
    {"TreeEnsembleRegressor", 1, {1, 1}, lower_tree_regressor, .domain = TN_ML_DOMAIN, .on_host = "always"},
    {0},
};
