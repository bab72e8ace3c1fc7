/* Made-up inputs for a report: first sizes, and elements for the inputs that decide an axis. */
#include "base/tensor.h"
#include "explain/explain.h"
#include "runtime/options.h"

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
