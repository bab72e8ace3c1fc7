/* Made-up inputs for a report: sizes that satisfy the model, and elements for the inputs that decide an axis.
 */
#include "base/integer.h"
#include "base/tensor.h"
#include "explain/explain.h"
#include "runtime/options.h"

/* The longest axis that is tried, and how far from the present size each one is. */
#define LARGEST_TRIED ((int64_t)1 << 24)
#define NEIGHBOURHOOD 1024

enum { COUNTING_FROM_0, ALL_ONES, COUNTING_FROM_1, COUNTING_TO_MINUS_1, GUESS_COUNT };

/* Primes, so that no size equals or divides another, or one of the model's own, by chance. */
static int64_t unrelated_size(int which)
{
    static const int64_t primes[] = {101, 103, 107, 109, 113, 131, 137, 139,
                                     149, 151, 157, 163, 167, 173, 179};
    return primes[which % TN_COUNT_OF(primes)];
}

static tn_free_axis *free_axis(tn_explanation *e, tn_map *by_name, const char *name, int input, int axis)
{
    tn_free_axis *found = *name ? tn_map_get_name(by_name, name) : NULL;
    if (found)
        return found;
    int64_t size = unrelated_size(e->free_axes.count);
    found = TN_COPY(e->arena, &((tn_free_axis){size, size, false, input, axis}), 1);
    TN_PUSH(e->arena, &e->free_axes, found);
    tn_map_put_name(e->arena, by_name, name, found);
    return found;
}

/* A container's parts have axes that no file declares. */
static void make_up_container(tn_explanation *e, tn_map *by_name, int input)
{
    const tn_onnx_value *declared = &e->program->model->graph.inputs[input];
    tn_example *elements = &e->examples[input], *index = &e->examples[declared->partner], *note = index + 1;
    elements->tensor = (tenon_tensor){.dtype = declared->info.dtype, .rank = 1};
    elements->axes[0] = free_axis(e, by_name, "", input, 0);
    if (declared->info.key_dtype) {
        index->tensor = (tenon_tensor){.dtype = declared->info.key_dtype, .rank = 1};
        index->axes[0] = elements->axes[0];
        return;
    }
    e->has_guessed_rank |= declared->item_rank < 0;
    int64_t rank = declared->item_rank < 0 ? 1 : declared->item_rank, ranks[] = {rank, rank};
    *index = (tn_example){{.dtype = TN_I64, .rank = 2}, {0, TN_FIRST_SIZE_COLUMN + rank}};
    index->axes[0] = free_axis(e, by_name, "", declared->partner, 0);
    *note = (tn_example){{.dtype = TN_I64, .rank = 1, .data = TN_COPY(e->arena, ranks, 2)}, {2}};
}

static void make_up(tn_explanation *e, tn_map *by_name, int input, const tenon_tensor *given)
{
    const tn_onnx_value *declared = &e->program->model->graph.inputs[input];
    const tenon_value_info *info = &declared->info;
    tn_example *example = &e->examples[input];
    if (given) {
        example->tensor = *given;
        example->is_given = true;
    } else if (declared->part || declared->initializer || !tenon_dtype_size(info->dtype) ||
               tn_check_value(declared, true, NULL) != TENON_OK) {
        return;
    } else if (info->container) {
        make_up_container(e, by_name, input);
    } else if (info->rank >= 0) {
        example->tensor = (tenon_tensor){.dtype = info->dtype, .rank = info->rank};
    }
    for (int axis = 0; (given || !info->container) && axis < example->tensor.rank; axis++) {
        example->shape[axis] = given ? given->shape[axis] : info->shape[axis];
        if (info->rank < 0 || info->shape[axis] >= 0)
            continue;
        tn_free_axis *own = free_axis(e, by_name, info->dim_names[axis], input, axis);
        if (given)
            *own = (tn_free_axis){given->shape[axis], given->shape[axis], true, input, axis};
        else
            example->axes[axis] = own;
    }
}

static const tenon_tensor **match_given(tn_explanation *e, tn_tensors given)
{
    const tn_onnx_graph *graph = &e->program->model->graph;
    const tenon_tensor **matched = TN_NEW(e->arena, const tenon_tensor *, graph->input_count);
    for (int i = 0; i < given.count; i++) {
        const tn_onnx_value *declared = tn_map_get_name(&e->program->input_names, given.items[i].name);
        tenon_tensor checked = given.items[i];
        checked.data = checked.data ? checked.data : &checked;
        tenon_error error;
        if (checked.memory != TENON_MEMORY_HOST)
            tn_raise(e->arena, TENON_INVALID_ARGUMENT, "input \"%.200s\" is not on the host; copy it there",
                     checked.name);
        if (tn_check_input(&declared->info, &checked, &error) != TENON_OK)
            tn_raise_error(e->arena, &error);
        matched[declared - graph->inputs] = &given.items[i];
    }
    return matched;
}

void tn_make_examples(tn_explanation *e, tn_tensors given, const tenon_option *dims)
{
    const tn_onnx_graph *graph = &e->program->model->graph;
    const tenon_tensor **matched = match_given(e, given);
    tn_map by_name = {0};
    e->examples = TN_NEW(e->arena, tn_example, graph->input_count);
    for (int i = 0; i < graph->input_count; i++)
        make_up(e, &by_name, i, matched[i]);
    for (; dims->key; dims++) {
        tn_free_axis *axis = *dims->key ? tn_map_get_name(&by_name, dims->key) : NULL;
        int size;
        if (!axis)
            tn_raise(e->arena, TENON_INVALID_ARGUMENT, "no input has a dynamic axis named \"%.200s\"",
                     dims->key);
        if (!dims->value || !tn_parse_number(dims->value, 0, INT32_MAX, &size))
            tn_raise(e->arena, TENON_INVALID_ARGUMENT, "the size of \"%.200s\" must be a whole number",
                     dims->key);
        axis->size = axis->first_size = size;
        axis->is_given = true;
    }
}

void tn_leave_out_example(tn_explanation *e, const char *name)
{
    const tn_onnx_value *declared = tn_map_get_name(&e->program->input_names, name);
    if (!declared->info.may_be_absent)
        return;
    e->examples[declared - e->program->model->graph.inputs] = (tn_example){.is_given = true};
    for (int part = TN_INDEX_PART; part < TN_PART_COUNT; part++)
        e->examples[declared->partner + part - 1] = (tn_example){.is_given = true};
}

/* ---- Elements ---- */

static tenon_status read_example(void *closure, int index, void *elements, tenon_error *error)
{
    (void)error;
    tn_explanation *e = closure;
    const tn_example *example = &e->examples[index];
    const tenon_tensor *tensor = &example->tensor;
    if (tensor->data) {
        tn_tensor_pack(tensor, elements);
        return TENON_OK;
    }
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    int64_t first = example->guess == COUNTING_TO_MINUS_1 ? -count : example->guess != COUNTING_FROM_0;
    tn_dtype dtype = tn_code_dtype(tensor->dtype);
    for (int64_t i = 0; i < count && tensor->dtype != TENON_STRING; i++) {
        tn_scalar number = {.integer = first + (example->guess == ALL_ONES ? 0 : i)};
        tn_scalar_store(dtype, elements, i, tn_scalar_cast(number, TN_I64, dtype));
    }
    bool is_listed = count == 0;
    for (int i = 0; i < e->round.guessed.count; i++)
        is_listed |= e->round.guessed.items[i] == index;
    if (!is_listed)
        TN_PUSH(&e->round.arena, &e->round.guessed, index);
    return TENON_OK;
}

bool tn_guess_again(tn_explanation *e)
{
    for (int i = 0; i < e->free_axes.count; i++)
        e->free_axes.items[i]->size = e->free_axes.items[i]->first_size;
    e->requirements.count = 0;
    e->required = (tn_map){0};
    for (int i = e->round.guessed.count - 1; i >= 0; i--) {
        int *guess = &e->examples[e->round.guessed.items[i]].guess;
        *guess = (*guess + 1) % GUESS_COUNT;
        if (*guess)
            return true;
    }
    return false;
}

tn_request tn_example_request(tn_explanation *e)
{
    const tenon_program *program = e->program;
    const tn_onnx_graph *graph = &program->model->graph;
    tn_request request = {TN_NEW(&e->round.arena, const tenon_tensor *, graph->input_count),
                          TN_NEW(&e->round.arena, int, graph->output_count + program->state_count),
                          .read_input = read_example, .closure = e};
    for (int i = 0; i < graph->input_count; i++) {
        tn_example *example = &e->examples[i];
        for (int axis = 0; axis < example->tensor.rank; axis++)
            example->shape[axis] = example->axes[axis] ? example->axes[axis]->size : example->shape[axis];
        example->tensor.name = graph->inputs[i].info.name;
        example->tensor.shape = example->shape;
        request.inputs[i] = example->tensor.dtype ? &example->tensor : NULL;
    }
    tn_request_all_outputs(program, &request);
    for (int i = 0; i < program->state_count; i++)
        request.outputs[request.output_count++] = program->states[i].output;
    return request;
}

/* ---- Sizes ---- */

typedef struct search {
    tn_bindings bindings;
    const tn_size_relation *relations; /* the last is the one that is broken */
    int count;
    tn_size symbol;
} search;

static int64_t value_at(search *s, tn_size size, int64_t value)
{
    tn_bind(&s->bindings, s->symbol, value);
    return tn_size_value(&s->bindings, size);
}

static bool is_met(const tn_size_relation *relation, int64_t difference)
{
    return difference == 0 ||
           (relation->comparison == TN_MUST_BE_AT_MOST && difference < 0 && difference != TN_SIZE_OVERFLOW);
}

static bool meets_all(search *s, int64_t value)
{
    if (value < 1 || value > LARGEST_TRIED)
        return false;
    for (int i = s->count - 1; i >= 0; i--) {
        if (!is_met(&s->relations[i], value_at(s, s->relations[i].difference, value)))
            return false;
    }
    return true;
}

/* Where the broken relation changes its sign, supposing that it does so once. */
static int64_t find_crossing(search *s)
{
    tn_size difference = s->relations[s->count - 1].difference;
    int64_t low = 1, high = LARGEST_TRIED, at_low = value_at(s, difference, low);
    while (high - low > 1 && at_low != 0) {
        int64_t middle = low + (high - low) / 2, found = value_at(s, difference, middle);
        bool is_like_low = found != TN_SIZE_OVERFLOW && found != 0 && (found < 0) == (at_low < 0);
        *(is_like_low ? &low : &high) = middle;
    }
    return low;
}

/* A size for the symbol that meets every relation so far, or 0. One of 1 changes what operators mean, so it
 * is the last resort. */
static int64_t solve(search *s)
{
    int64_t centres[] = {s->symbol->example, find_crossing(s)};
    for (int i = 0; i < TN_COUNT_OF(centres); i++) {
        for (int64_t distance = 0; distance <= NEIGHBOURHOOD; distance++) {
            if (centres[i] + distance > 1 && meets_all(s, centres[i] + distance))
                return centres[i] + distance;
            if (centres[i] - distance > 1 && meets_all(s, centres[i] - distance))
                return centres[i] - distance;
        }
    }
    return meets_all(s, 1) ? 1 : 0;
}

static bool mentions(const tn_sizes *sizes, tn_size size, tn_size symbol, bool *seen)
{
    if (size == symbol || size->newest_symbol < symbol->id || seen[size->id])
        return size == symbol;
    seen[size->id] = true;
    bool found = false;
    for (int i = 0; i < 3 && size->operands[i]; i++)
        found |= mentions(sizes, size->operands[i], symbol, seen);
    for (int t = 0; t < size->term_count; t++) {
        for (int i = 0; i < size->terms[t].degree; i++)
            found |= mentions(sizes, sizes->all.items[size->terms[t].atoms[i]], symbol, seen);
    }
    return found;
}

static tn_size symbol_of(const tn_explanation *e, const tn_free_axis *axis)
{
    const tn_expected_input *input = &e->round.study.variant->inputs[axis->input];
    return input->symbols ? input->symbols[axis->axis] : NULL;
}

bool tn_is_fixed_by_chance(const tn_explanation *e, const tn_free_axis *axis)
{
    return !axis->is_given && symbol_of(e, axis) &&
           tn_size_is(e->round.study.variant->sizes, symbol_of(e, axis), axis->first_size);
}

bool tn_has_fixed_made_up_size(const tn_explanation *e)
{
    bool found = false;
    for (int i = 0; i < e->free_axes.count; i++)
        found |= tn_is_fixed_by_chance(e, e->free_axes.items[i]);
    return found;
}

void tn_keep_moved_sizes(tn_explanation *e)
{
    for (int i = 0; i < e->free_axes.count; i++) {
        tn_free_axis *axis = e->free_axes.items[i];
        if (!axis->is_given && symbol_of(e, axis))
            axis->size = tn_size_resolve(e->round.study.variant->sizes, symbol_of(e, axis))->example;
    }
}

/* Changing an example may break guards that were recorded before, so the round is then only a rehearsal. It
 * goes on, to find the other requirements. */
static void move_a_size(tn_explanation *e, tn_sizes *sizes)
{
    tn_round *round = &e->round;
    for (int i = 0; i < round->relations.count; i++)
        round->relations.items[i].difference = tn_size_resolve(sizes, round->relations.items[i].difference);
    search s = {{sizes, TN_NEW(&round->arena, tn_binding, sizes->all.count)},
                round->relations.items,
                round->relations.count};
    for (int id = 0; id < sizes->all.count; id++) {
        if (sizes->all.items[id]->kind == TN_SIZE_SYMBOL)
            tn_bind(&s.bindings, sizes->all.items[id], sizes->all.items[id]->example);
    }
    bool *seen = TN_NEW(&round->arena, bool, sizes->all.count);
    for (int i = e->free_axes.count - 1; i >= 0; i--) {
        s.symbol = e->free_axes.items[i]->is_given ? NULL : symbol_of(e, e->free_axes.items[i]);
        memset(seen, 0, (size_t)sizes->all.count);
        if (!s.symbol || !mentions(sizes, s.relations[s.count - 1].difference, s.symbol, seen))
            continue;
        round->sizes_misfit = true;
        int64_t size = solve(&s);
        tn_bind(&s.bindings, s.symbol, s.symbol->example);
        if (!size)
            continue;
        tn_size_change_example(sizes, s.symbol, size);
        round->sizes_moved = true;
        e->has_pinned_axis |= size == 1;
        round->sizes_misfit = false;
        round->must_restart = size == 1;
        if (round->must_restart)
            tn_raise(&round->arena, TN_UNDECIDED, "an axis must have the size 1");
        return;
    }
    round->relations.count--;
}

void tn_meet_requirement(void *explanation, tn_comparison comparison, tn_size left, tn_size right,
                         const char *demand)
{
    tn_explanation *e = explanation;
    tn_round *round = &e->round;
    tn_sizes *sizes = round->study.variant->sizes;
    tn_size_relation relation = {comparison, tn_size_subtract(sizes, left, right)};
    /* A branch may well be meant for other sizes. */
    if (relation.difference->from_data || relation.difference->is_constant || !round->builder ||
        round->builder->in_branch)
        return;
    tn_text text = {.arena = e->arena};
    tn_size_print(&text, sizes, left);
    tn_print(&text, comparison == TN_MUST_EQUAL ? " = " : " <= ");
    tn_size_print(&text, sizes, right);
    tenon_report_requirement requirement = {tn_node_index(e, round->builder->origin), tn_text_string(&text)};
    if (!tn_map_get_name(&e->required, requirement.relation)) {
        requirement.demand = tn_format(e->arena, "%s", demand);
        TN_PUSH(e->arena, &e->requirements, TN_COPY(e->arena, &requirement, 1));
        tn_map_put_name(e->arena, &e->required, requirement.relation, e);
    }
    TN_PUSH(&round->arena, &round->relations, relation);
    if (!is_met(&relation, relation.difference->example))
        move_a_size(e, sizes);
}
