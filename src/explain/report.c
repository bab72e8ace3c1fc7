/* From the last round's findings and plan to the public report, which owns a copy of all that it says. */
#include "explain/explain.h"
#include "runtime/profile.h"

typedef TN_LIST(int32_t) indices;

typedef struct writer {
    tn_explanation *e;
    tn_arena *arena;
    const tn_variant *variant;
    tenon_report_node *nodes;
    indices *node_steps;
    TN_LIST(const tenon_report_step *) steps;
    TN_LIST(const tenon_report_refusal *) refusals;
    TN_LIST(const tenon_report_copy *) copies;
    tn_map types; /* of the main graph's values, by name */
    int counts[TENON_UNDECIDED + 1], host_step_count;
} writer;

static const char *own(const writer *w, const char *text)
{
    return tn_arena_copy(w->arena, text, strlen(text) + 1, 1);
}

static const char *type_text(const writer *w, tn_dtype dtype, int rank, const tn_size *dims)
{
    tn_text text = {.arena = w->arena};
    tn_print(&text, "%s", tenon_dtype_name(dtype));
    tn_print_shape(&text, w->variant->sizes, rank, dims);
    return tn_text_string(&text);
}

static const char *type_of(const writer *w, tn_value x)
{
    if (!x || tn_is_bundle(x, TN_UNKNOWN))
        return "";
    if (tn_is_tensor(x))
        return type_text(w, x->dtype, x->rank, x->dims);
    if (tn_is_bundle(x, TN_MAYBE) && x->input_count)
        return tn_format(w->arena, "an optional that may hold %s", type_of(w, x->inputs[1]));
    return own(w, tn_describe_bundle(w->e->round.builder, x));
}

static const tenon_report_value *new_value(const writer *w, const char *name, const char *type)
{
    return TN_COPY(w->arena, &((tenon_report_value){own(w, name), type}), 1);
}

/* ---- Refusals ---- */

static void add_refusal(writer *w, int node, const tenon_error *error)
{
    tenon_report_refusal refusal = {node, error->status, own(w, error->message)};
    TN_PUSH(w->arena, &w->refusals, TN_COPY(w->arena, &refusal, 1));
}

/* A message is the node, the cause, and after its last semicolon the remedy. */
static void set_reason(const writer *w, int index, tenon_placement placement, const tenon_error *error)
{
    tenon_report_node *node = &w->nodes[index];
    tenon_error prefix = {TENON_OK};
    tn_error_at(&prefix, &(tn_origin){node->name, node->op_type});
    size_t skipped =
        strncmp(error->message, prefix.message, strlen(prefix.message)) == 0 ? strlen(prefix.message) : 0;
    char *reason = (char *)own(w, error->message + skipped), *last = NULL;
    for (char *found = reason; (found = strstr(found, "; ")); found++)
        last = found;
    node->placement = placement;
    node->reason = reason;
    node->remedy = last ? last + 2 : "correct the node, or export the model again";
    if (last)
        *last = '\0';
}

/* ---- Nodes ---- */

static const char *why_folded(const writer *w, const tn_node_entry *entry, const tn_finding *finding)
{
    tn_value x = NULL;
    for (int i = entry->node->output_count - 1; i >= 0; i--)
        x = finding->outputs[i] ? tn_codes_of(finding->outputs[i]) : x;
    if (!x || x->primitive == TN_BUNDLE)
        return "it only groups other values";
    tn_primitive source = tn_beneath_views(x)->primitive;
    if (source == TN_CONSTANT || source == TN_SIZES)
        return source == TN_CONSTANT ? "its result is a constant" : "it is arithmetic on sizes";
    if (tn_node_index(w->e, x->origin) != entry->index)
        return "it gives a value that exists already";
    return "it is computed once from weights, absorbed by a neighbour, or needed only for its shape";
}

static void start_node(writer *w, const tn_node_entry *entry)
{
    const tn_onnx_node *source = entry->node;
    const tn_finding *finding = &w->e->round.findings[entry->index];
    const char **inputs = TN_NEW(w->arena, const char *, source->input_count);
    const tenon_report_value **outputs = TN_NEW(w->arena, const tenon_report_value *, source->output_count);
    for (int i = 0; i < source->input_count; i++)
        inputs[i] = own(w, source->inputs[i]);
    for (int i = 0; i < source->output_count; i++) {
        outputs[i] =
            new_value(w, source->outputs[i], finding->was_reached ? type_of(w, finding->outputs[i]) : "");
        if (entry->parent < 0)
            tn_map_put_name(w->arena, &w->types, outputs[i]->name, outputs[i]->type);
    }
    tenon_report_node *node = &w->nodes[entry->index];
    *node = (tenon_report_node){own(w, source->name),
                                own(w, source->op_type),
                                own(w, source->domain),
                                source->opset,
                                entry->parent,
                                TENON_UNUSED,
                                "no output needs it",
                                "",
                                (size_t)source->input_count,
                                (size_t)source->output_count,
                                0,
                                inputs,
                                outputs};
    const tenon_error *failure = entry->refusal ? entry->refusal : finding->failure;
    tenon_placement outer = entry->parent < 0 ? TENON_UNUSED : w->nodes[entry->parent].placement;
    if (failure) {
        set_reason(w, entry->index, failure->status == TN_UNDECIDED ? TENON_UNDECIDED : TENON_REFUSED,
                   failure);
        if (node->placement == TENON_REFUSED)
            add_refusal(w, entry->index, failure);
    } else if (outer >= TENON_REFUSED || !w->variant->plan) {
        node->placement = TENON_UNDECIDED;
        node->reason = w->variant->plan ? "the node that holds it has no plan" : "the model has no plan";
    } else if (finding->was_reached) {
        node->placement = TENON_FOLDED;
        node->reason = why_folded(w, entry, finding);
    }
}

/* ---- Steps ---- */

static bool is_on_gpu(const writer *w)
{
    return w->e->program->device->memory != TENON_MEMORY_HOST;
}

static void add_copies(writer *w, const tn_step *step, const char *reason)
{
    int node = tn_node_index(w->e, step->node->origin);
    for (int i = 0; is_on_gpu(w) && i < step->operand_count + (step->result >= 0); i++) {
        const tn_operand *operand = &step->operands[i];
        tenon_report_copy copy = {node, i < step->operand_count ? TENON_MEMORY_HOST : TENON_MEMORY_CUDA, NULL,
                                  reason};
        copy.type = i < step->operand_count ? type_text(w, operand->dtype, operand->rank, operand->dims)
                                            : type_of(w, step->node);
        TN_PUSH(w->arena, &w->copies, TN_COPY(w->arena, &copy, 1));
    }
}

static void place(writer *w, int index, tenon_placement placement, const char *reason)
{
    if (index >= 0 && w->nodes[index].placement < placement) {
        w->nodes[index].placement = placement;
        w->nodes[index].reason = reason;
    }
}

static void place_on_host(writer *w, const tn_step *step)
{
    int index = tn_node_index(w->e, step->node->origin);
    tenon_error message;
    bool is_refused = tn_judge_host_step(w->e->program, step, &message) != TENON_OK;
    w->host_step_count++;
    add_copies(w, step, "it runs on the host");
    if (is_on_gpu(w) && w->nodes[index].placement < TENON_ON_HOST) {
        set_reason(w, index, is_refused ? TENON_REFUSED : TENON_ON_HOST, &message);
        if (is_refused)
            add_refusal(w, index, &message);
    }
    place(w, index, TENON_ON_HOST, "it is a plain C function, which fuses with nothing");
}

static void add_step(writer *w, const tn_step *step, const tn_origins *origins)
{
    indices nodes = {0};
    for (int i = 0; i < origins->count; i++) {
        int index = tn_node_index(w->e, origins->items[i]);
        indices *steps = &w->node_steps[index];
        if (w->e->round.findings[index].failure ||
            (steps->count && steps->items[steps->count - 1] == w->steps.count))
            continue;
        TN_PUSH(w->arena, steps, w->steps.count);
        TN_PUSH(w->arena, &nodes, index);
        place(w, index, TENON_FUSED, "");
    }
    tn_text summary = {.arena = w->arena};
    tn_print_step(&summary, step);
    tenon_report_step described = {step->id, tn_step_name(step), tn_text_string(&summary),
                                   (size_t)nodes.count, nodes.items};
    TN_PUSH(w->arena, &w->steps, TN_COPY(w->arena, &described, 1));
}

static void read_plan(writer *w)
{
    const tn_origins *origins = tn_find_step_origins(&w->e->round.arena, w->variant);
    const tn_steps *steps = &w->variant->plan->all_steps;
    for (int id = 0; id < steps->count; id++) {
        const tn_step *step = steps->items[id];
        bool is_on_host = step->kind == TN_STEP_HOST && step->node->attributes.host.function;
        if (step->kind == TN_STEP_KERNEL || step->kind == TN_STEP_HEAVY || is_on_host)
            add_step(w, step, &origins[id]);
        if (is_on_host)
            place_on_host(w, step);
        if (step->kind == TN_STEP_IF || step->kind == TN_STEP_EFFECT)
            add_copies(w, step,
                       step->kind == TN_STEP_IF ? "the host chooses the branch" : "the data decides a size");
        int index = tn_node_index(w->e, step->node->origin);
        if (step->kind == TN_STEP_EFFECT && step->operand_count && index >= 0 &&
            w->nodes[index].placement == TENON_FOLDED)
            w->nodes[index].reason = "it only reads back sizes from the data";
        if (tn_region_count(step->node) && index >= 0 && w->e->nodes.items[index]->end > index + 1)
            place(w, index, TENON_CONTROL, "");
    }
}

/* ---- The model as a whole ---- */

static const char *declared_type(const writer *w, int input)
{
    const tn_onnx_value *declared = &w->e->program->model->graph.inputs[input];
    const tenon_value_info *info = &declared->info;
    const tn_expected_input *fed = &w->variant->inputs[input];
    if (info->container)
        return tn_format(w->arena, "a %s of %s", tenon_dtype_name(info->container),
                         tenon_dtype_name(info->dtype));
    const tn_onnx_tensor *initializer = fed->fed ? NULL : declared->initializer;
    if (!fed->fed && !initializer)
        return "";
    tn_size dims[TN_MAX_RANK];
    int rank = initializer ? initializer->rank : fed->rank;
    for (int axis = 0; axis < rank; axis++) {
        int64_t size = (initializer ? initializer->shape : w->e->examples[input].shape)[axis];
        bool is_named = !initializer && fed->symbols[axis] && size > 1;
        dims[axis] = is_named ? fed->symbols[axis] : tn_size_constant(w->variant->sizes, size);
    }
    return type_text(w, initializer ? initializer->dtype : fed->dtype, rank, dims);
}

static void write_interface(writer *w, tenon_report *report)
{
    const tenon_model *model = w->e->program->model;
    report->input_count = (size_t)(model->graph.input_count - model->hidden_input_count);
    report->output_count = (size_t)(model->graph.output_count - model->hidden_output_count);
    const tenon_report_value **values =
        TN_NEW(w->arena, const tenon_report_value *, report->input_count + report->output_count);
    report->inputs = values;
    report->outputs = values + report->input_count;
    for (size_t i = 0; i < report->input_count + report->output_count; i++) {
        bool is_input = i < report->input_count;
        const tn_onnx_value *value =
            is_input ? &model->graph.inputs[i] : &model->graph.outputs[i - report->input_count];
        const char *type = is_input ? declared_type(w, (int)i) : tn_map_get_name(&w->types, value->info.name);
        values[i] = new_value(w, value->info.name, type ? type : "");
        tn_map_put_name(w->arena, &w->types, values[i]->name, values[i]->type);
        tenon_error error;
        if (tn_check_value(value, is_input, &error) != TENON_OK)
            add_refusal(w, -1, &error);
    }
}

static const char *counted(const writer *w, int count, const char *one, const char *many)
{
    return tn_format(w->arena, "%d %s", count, count == 1 ? one : many);
}

static const char *summarise(const writer *w, const tenon_report *report)
{
    const char *undecided =
        counted(w, w->counts[TENON_UNDECIDED], "node is undecided", "nodes are undecided");
    if (report->verdict == TENON_CANNOT_RUN)
        return tn_format(w->arena, "Cannot run on %s: %s%s%s.", report->device,
                         counted(w, w->refusals.count, "refusal", "refusals"),
                         w->counts[TENON_UNDECIDED] ? ", and " : "",
                         w->counts[TENON_UNDECIDED] ? undecided : "");
    if (report->verdict == TENON_MAY_RUN)
        return tn_format(w->arena, "May run on %s: nothing is refused, but %s without example inputs.",
                         report->device, undecided);
    tn_text text = {.arena = w->arena};
    tn_print(&text, "Runs %son %s: %s %s", is_on_gpu(w) && !w->host_step_count ? "wholly " : "",
             report->device, counted(w, w->e->nodes.count, "node becomes", "nodes become"),
             counted(w, w->steps.count - w->host_step_count, "kernel", "kernels"));
    if (w->host_step_count)
        tn_print(&text, " and %s on the host", counted(w, w->host_step_count, "step", "steps"));
    if (w->copies.count)
        tn_print(&text, ", with %s between host and device", counted(w, w->copies.count, "copy", "copies"));
    tn_print(&text, ".");
    return tn_text_string(&text);
}

void tn_write_report(tn_explanation *e, tenon_report *report)
{
    int count = e->nodes.count;
    writer w = {e, e->arena, e->round.study.variant, TN_NEW(e->arena, tenon_report_node, count),
                TN_NEW(e->arena, indices, count)};
    for (int i = 0; i < count; i++)
        start_node(&w, e->nodes.items[i]);
    write_interface(&w, report);
    if (e->round.failure.status != TENON_OK && e->round.failure.status != TN_UNDECIDED)
        add_refusal(&w, -1, &e->round.failure);
    if (w.variant->plan)
        read_plan(&w);
    tn_sentences assumptions = tn_list_assumptions(e);

    const tenon_report_node **nodes = TN_NEW(e->arena, const tenon_report_node *, count);
    for (int i = 0; i < count; i++) {
        nodes[i] = &w.nodes[i];
        w.nodes[i].step_count = (size_t)w.node_steps[i].count;
        w.nodes[i].steps = w.node_steps[i].items;
        w.counts[w.nodes[i].placement]++;
    }
    report->verdict = w.refusals.count            ? TENON_CANNOT_RUN
                      : w.counts[TENON_UNDECIDED] ? TENON_MAY_RUN
                                                  : TENON_RUNS;
    report->device = own(&w, e->program->device->name);
    report->summary = summarise(&w, report);
    report->nodes = nodes;
    report->node_count = (size_t)count;
    report->steps = w.steps.items;
    report->step_count = (size_t)w.steps.count;
    report->refusals = w.refusals.items;
    report->refusal_count = (size_t)w.refusals.count;
    report->requirements = e->requirements.items;
    report->requirement_count = (size_t)e->requirements.count;
    report->copies = w.copies.items;
    report->copy_count = (size_t)w.copies.count;
    report->assumptions = assumptions.items;
    report->assumption_count = (size_t)assumptions.count;
}
