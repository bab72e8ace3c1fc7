/* Compiling one variant: the model, and one run's sizes as examples, through every pass. */
#include "base/tensor.h"
#include "ir/random.h"
#include "passes/passes.h"
#include "runtime/program.h"

#define MOST_SHAPES_LISTED 6

/* The memory that compiling may take: the program's limit for a run, but within these. */
#define LEAST_COMPILING_BYTES ((size_t)256e6)
#define MOST_COMPILING_BYTES ((size_t)4e9)

typedef struct compilation {
    tenon_program *program;
    const tn_request *request;
    tn_arena *arena;
    tn_variant *variant;
    tn_builder *builder;
    const char *stage; /* where to stop and print, or NULL */
    tn_text text;
    tn_study *study; /* or NULL */
} compilation;

static const void *guard_input(void *closure, tn_value input)
{
    compilation *c = closure;
    int index = input->attributes.index;
    void *elements = TN_NEW(c->arena, char, tn_tensor_bytes(c->request->inputs[index]));
    tenon_error error;
    if (c->request->read_input(c->request->closure, index, elements, &error) != TENON_OK)
        tn_raise_error(c->arena, &error);
    return c->variant->inputs[index].elements = elements;
}

/* Axes of one name share a size if this run gives them one. Nothing else demands that they do. */
static tn_size size_of_axis(compilation *c, tn_map *named_sizes, int index, int axis)
{
    const tenon_value_info *declared = &c->program->model->graph.inputs[index].info;
    tn_sizes *sizes = c->variant->sizes;
    int64_t example = c->request->inputs[index]->shape[axis];
    if (declared->rank >= 0 && declared->shape[axis] >= 0)
        return tn_size_constant(sizes, example);

    c->builder->mismatch_status = TENON_INVALID_ARGUMENT;
    const tenon_value_info *likely = c->program->model->graph.inputs[index].likely;
    if (likely && likely->rank == c->request->inputs[index]->rank)
        declared = likely;
    const char *name = declared->rank >= 0 ? declared->dim_names[axis] : "";
    tn_size namesake = tn_map_get_name(named_sizes, name);
    if (!*name || namesake)
        name = tn_format(c->arena, "%s[%d]", declared->name, axis);
    tn_size size = tn_size_of_input_axis(sizes, name, example, &c->variant->inputs[index].symbols[axis]);
    if (declared == likely && likely->shape[axis] == example) {
        tn_size_ask_equal(sizes, size, tn_size_constant(sizes, example));
        return tn_size_constant(sizes, example);
    }
    if (!namesake)
        tn_map_put_name(c->arena, named_sizes, name, size);
    else if (namesake->example == example)
        tn_size_ask_equal(sizes, size, namesake);
    return size;
}

static void lower(void *argument)
{
    compilation *c = argument;
    const tenon_model *model = c->program->model;
    tn_value *inputs = TN_NEW(c->arena, tn_value, model->graph.input_count);
    tn_map named_sizes = {0};
    for (int i = 0; i < model->graph.input_count; i++) {
        const tenon_tensor *given = c->request->inputs[i];
        const tn_onnx_value *declared = &model->graph.inputs[i];
        if (!given && c->study && !declared->initializer && !declared->info.may_be_absent)
            inputs[i] = tn_bundle(c->builder, TN_UNKNOWN, TENON_UNDEFINED, NULL, 0);
        if (!given)
            continue;
        c->variant->inputs[i] =
            (tn_expected_input){true, given->dtype, given->rank, TN_NEW(c->arena, tn_size, given->rank)};
        tn_shape shape = {.rank = given->rank};
        for (int axis = 0; axis < shape.rank; axis++)
            shape.dims[axis] = size_of_axis(c, &named_sizes, i, axis);
        tn_value codes = tn_graph_input(c->builder, i, tn_code_dtype(given->dtype), &shape);
        inputs[i] = tn_coded(c->builder, given->dtype, codes);
    }
    const tn_request *request = c->request;
    int count = request->output_count + request->gradients.seeded_count,
        *outputs = TN_NEW(c->arena, int, count);
    for (int i = 0; i < count; i++)
        outputs[i] = i < request->output_count ? request->outputs[i]
                                               : request->gradients.indices[i - request->output_count];
    tn_import_job job = {model, inputs, outputs, count};
    if (c->study) {
        job.watch = c->study->watch;
        job.closure = c->study->closure;
    }
    tn_import(c->builder, &job);
    c->variant->output_dtypes = job.output_dtypes;
    for (int i = request->output_count - c->program->state_count; i < request->output_count; i++) {
        if (job.output_dtypes[i] == TENON_STRING)
            tn_fail(c->builder, TENON_UNSUPPORTED,
                    "output \"%.200s\" holds strings, which cannot be a state; feed it back yourself",
                    model->graph.outputs[outputs[i]].info.name);
    }
}

static void pass_on_requirement(void *closure, tn_comparison comparison, tn_size left, tn_size right,
                                const char *demand)
{
    const tn_study *study = ((compilation *)closure)->study;
    study->note_requirement(study->closure, comparison, left, right, demand);
}

/* Sizes of 0 and 1 are constants by the time that they clash, so the error also shows where they came from.
 */
static void append_input_shapes(const compilation *c, tenon_error *error)
{
    tn_error_append(error, "; check the inputs:");
    const tenon_model *model = c->program->model;
    int listed = 0;
    for (int i = 0; i < model->graph.input_count - model->hidden_input_count; i++) {
        const tenon_tensor *given = c->request->inputs[i];
        tn_shape_text shape;
        if (given && listed++ < MOST_SHAPES_LISTED)
            tn_error_append(error, "%s \"%.60s\" is %s", listed > 1 ? "," : "", given->name,
                            tn_format_shape(&shape, given->rank, given->shape));
    }
    if (listed > MOST_SHAPES_LISTED)
        tn_error_append(error, ", and %d more", listed - MOST_SHAPES_LISTED);
}

static const tn_graph *lower_model(compilation *c)
{
    c->builder = tn_builder_create(c->arena, c->variant->sizes);
    c->builder->guard_input = guard_input;
    c->builder->note_requirement = c->study ? pass_on_requirement : NULL;
    c->builder->closure = c;
    c->builder->evaluates = c->variant->evaluates;
    c->builder->random_key = c->variant->random_key =
        tn_size_input_symbol(c->variant->sizes, "random", 0, TN_RANDOM_KEY_LIMIT, 0);
    tenon_error error;
    if (tn_try(c->arena, lower, c, &error) == TENON_OK)
        return c->builder->graph;
    if (error.status == TENON_INVALID_ARGUMENT)
        append_input_shapes(c, &error);
    tn_raise_error(c->arena, &error);
}

static bool stops_at(const compilation *c, const char *stage)
{
    return c->stage && strcmp(c->stage, stage) == 0;
}

/* Verifies a pass's graph, and returns whether to go on. */
static bool finish_pass(compilation *c, const char *pass, const tn_graph *graph)
{
    tn_verify_graph(graph, pass);
    c->variant->graph = graph;
    if (stops_at(c, pass))
        tn_print_graph(&c->text, graph);
    return !stops_at(c, pass);
}

tenon_status tn_judge_host_step(const tenon_program *program, const tn_step *step, tenon_error *message)
{
    tn_error(message, TENON_UNSUPPORTED, "it has no GPU kernel, so its tensors %s",
             program->strict
                 ? "would go to the host, which \"strict\" forbids; drop that option, or export "
                   "the model without this operator"
                 : "are copied to the host and back at every run; run the model on the CPU, or do "
                   "this work outside it");
    tn_error_at(message, step->node->origin);
    return program->strict ? TENON_UNSUPPORTED : TENON_OK;
}

static void check_host_work(compilation *c, const tn_plan *plan)
{
    for (int i = 0; c->program->device->memory != TENON_MEMORY_HOST && i < plan->all_steps.count; i++) {
        if (plan->all_steps.items[i]->kind != TN_STEP_HOST)
            continue;
        tenon_error error;
        if (tn_judge_host_step(c->program, plan->all_steps.items[i], &error) != TENON_OK)
            tn_raise_error(c->arena, &error);
        c->variant->warning = tn_format(c->arena, "%s", error.message);
        return;
    }
}

static void plan(compilation *c)
{
    tn_device *device = c->program->device;
    tn_plan *plan =
        tn_schedule(c->variant->graph, device->target, !(c->program->disabled_passes & TN_PASS_FUSE));
    plan->forgoes_graphs = c->program->disabled_passes & TN_PASS_GRAPHS;
    plan->forgoes_cudnn = c->program->disabled_passes & TN_PASS_CUDNN;
    plan->forgoes_winograd = c->program->disabled_passes & TN_PASS_WINOGRAD;
    plan->tunes = c->program->tunes;
    plan->allows_tf32 = c->program->allows_tf32;
    tn_plan_memory(plan);
    tn_find_stages(plan, c->program->model->graph.input_count);
    if (c->study) {
        c->variant->plan = plan;
    } else if (stops_at(c, "plan")) {
        tn_print_plan(&c->text, plan);
    } else if (stops_at(c, "kernels")) {
        device->methods->print_kernels(device, plan, &c->text);
    } else {
        check_host_work(c, plan);
        device->methods->prepare(device, plan, &c->program->weights);
        c->variant->constants = tn_place_constants(&c->program->weights, plan);
        c->variant->plan = plan;
    }
}

/* The passes that fit a recognised graph to the program's options and its device. */
static const tn_graph *arrange(const compilation *c)
{
    const tenon_program *program = c->program;
    const tn_target *target = program->device->target;
    const tn_graph *graph = tn_append_in_place(c->variant->graph, c->variant->growths, program->state_count);
    if (target->multiplies_bytes && !(program->disabled_passes & TN_PASS_RECOGNISE))
        graph = tn_multiply_dequantized_as_bytes(graph);
    if (!(program->disabled_passes & TN_PASS_FUSE)) {
        graph = tn_chunk_losses(tn_reuse_log_probabilities(graph), target, c->request->gradients.is_made);
        graph = target->merges_siblings ? tn_merge_siblings(graph) : graph;
    }
    return program->rounded_dtype
               ? tn_lower_precision(graph, program->rounded_dtype, c->request->gradients.is_made)
               : graph;
}

static tn_value seed_input(tn_builder *b, void *closure, int index, tn_value result)
{
    const compilation *c = closure;
    tn_shape shape = tn_shape_of(result);
    return tn_graph_input(b, c->program->model->graph.input_count + index, result->dtype, &shape);
}

static const tn_graph *differentiate(compilation *c, bool simplify)
{
    const tn_gradient_request *request = &c->variant->gradients;
    if (!request->is_made)
        return c->variant->graph;
    tn_derivative derivative = {.seeded_count = request->seeded_count,
                                .variable_count = request->variable_count,
                                .variables = request->indices + request->seeded_count,
                                .seed = seed_input,
                                .closure = c,
                                .seeds_come_late = request->seeds_come_late,
                                .refuses_flat_paths = !request->seeds_come_late,
                                .recomputes_blocks = c->program->recomputes_blocks};
    c->variant->gradient_results = TN_NEW(c->arena, int, request->variable_count);
    return tn_add_backward_pass(c->variant->graph, &derivative, simplify, c->variant->gradient_results);
}

static const tn_graph *decompose(const compilation *c, bool simplify)
{
    const tn_target *target = c->program->device->target;
    const tn_graph *graph = tn_put_channels_last(tn_decompose(c->variant->graph, target, simplify), target);
    return simplify ? tn_precompute_weights(graph, target) : graph;
}

static void compile(void *argument)
{
    compilation *c = argument;
    const tn_target *target = c->program->device->target;
    size_t limit = c->program->memory_limit;
    c->arena->byte_limit = limit < LEAST_COMPILING_BYTES  ? LEAST_COMPILING_BYTES
                           : limit > MOST_COMPILING_BYTES ? MOST_COMPILING_BYTES
                                                          : limit;
    c->arena->is_cancellable = !c->request->ignores_cancelling;
    tn_variant *variant = c->variant = TN_NEW(c->arena, tn_variant, 1);
    if (c->study)
        c->study->variant = variant;
    variant->arena = c->arena;
    variant->program = c->program;
    variant->references = 1;
    variant->sizes = tn_sizes_create(c->arena);
    variant->inputs = TN_NEW(c->arena, tn_expected_input, c->program->model->graph.input_count);
    variant->output_count = c->request->output_count;
    variant->outputs = TN_COPY(c->arena, c->request->outputs, c->request->output_count);
    variant->evaluates = c->request->evaluates;
    variant->gradients = c->request->gradients;
    variant->gradients.indices = TN_COPY(c->arena, variant->gradients.indices,
                                         variant->gradients.seeded_count + variant->gradients.variable_count);

    int state_count = c->program->state_count;
    variant->growths = TN_NEW(c->arena, tn_growth, state_count);
    for (int i = 0; i < state_count; i++)
        variant->growths[i] =
            (tn_growth){c->program->states[i].input, variant->output_count - state_count + i};

    bool simplify = !(c->program->disabled_passes & TN_PASS_SIMPLIFY);
    bool recognise = !(c->program->disabled_passes & TN_PASS_RECOGNISE);
    variant->lowered = lower_model(c);
    if ((c->study && !c->study->finish_lowering(c->builder, c->study->closure)) ||
        !finish_pass(c, "lower", variant->lowered))
        return;
    if (!target)
        finish_pass(c, "differentiate", differentiate(c, false));
    else if (finish_pass(c, "simplify", simplify ? tn_simplify(variant->graph) : variant->graph) &&
             finish_pass(c, "recognise", recognise ? tn_recognise(variant->graph) : variant->graph) &&
             finish_pass(c, "arrange", arrange(c)) &&
             finish_pass(c, "differentiate", differentiate(c, simplify)) &&
             finish_pass(c, "decompose", decompose(c, simplify)))
        plan(c);
}

static void free_arena(tn_device *device, tn_arena *arena)
{
    if (device->methods->forget)
        device->methods->forget(device, arena);
    tn_arena_free(arena);
    tn_free(arena);
}

tn_variant *tn_variant_retain(tn_variant *variant)
{
    variant->references++;
    return variant;
}

void tn_variant_release(tn_variant *variant)
{
    if (!variant || --variant->references > 0)
        return;
    tenon_program *program = variant->program;
    free_arena(program->device, variant->arena);
    program->live_variant_count--;
}

tenon_status tn_compile_variant(tenon_program *program, const tn_request *request, tn_variant **out_variant,
                                tenon_error *error)
{
    compilation c = {program, request, tn_allocate_zeroed(sizeof(tn_arena))};
    if (!c.arena)
        return tn_out_of_memory(error);
    tenon_status status = tn_try(c.arena, compile, &c, error);
    if (status == TENON_OUT_OF_MEMORY)
        tn_error_prepend(error, "cannot compile the model: ");
    if (status != TENON_OK) {
        free_arena(program->device, c.arena);
        return status;
    }
    program->live_variant_count++;
    *out_variant = c.variant;
    return TENON_OK;
}

void tn_study_variant(tn_arena *arena, tenon_program *program, const tn_request *request, tn_study *study)
{
    compile(&(compilation){program, request, arena, .study = study});
}

tenon_status tn_show_stage(tenon_program *program, const tn_request *request, const char *stage,
                           char **out_text, tenon_error *error)
{
    static const char *const stages[] = {"lower",         "simplify",  "recognise", "arrange",
                                         "differentiate", "decompose", "plan",      "kernels"};
    int known_count = program->device->target ? TN_COUNT_OF(stages) : 1, found = 0;
    while (found < known_count && strcmp(stage, stages[found]) != 0)
        found++;
    if (found == known_count) {
        tn_error(error, TENON_INVALID_ARGUMENT, "there is no stage \"%.100s\" on %s; choose from", stage,
                 program->device->name);
        for (int i = 0; i < known_count; i++)
            tn_error_append(error, "%s %s", i ? "," : "", stages[i]);
        return TENON_INVALID_ARGUMENT;
    }

    tn_arena arena = {0};
    compilation c = {program, request, &arena, .stage = stage, .text = {.arena = &arena}};
    tenon_status status = tn_try(&arena, compile, &c, error);
    if (status == TENON_OK)
        status = tn_export_text(&c.text, out_text, error);
    tn_arena_free(&arena);
    return status;
}
