/* The models that the trainer runs, which are put together in memory. */
#include "base/text.h"
#include "runtime/context.h"
#include "train/trainer.h"

typedef TN_LIST(tn_onnx_value) value_list;
typedef TN_LIST(tn_onnx_node) node_list;

static tn_onnx_value undeclared(const char *name)
{
    return (tn_onnx_value){{name, TENON_UNDEFINED, -1}};
}

static const tn_onnx_value *find_value(const tn_onnx_value *values, int count, const char *name)
{
    for (int i = 0; i < count; i++) {
        if (strcmp(values[i].info.name, name) == 0)
            return &values[i];
    }
    return NULL;
}

void tn_read_interface(tenon_trainer *trainer)
{
    const tn_onnx_graph *graph = &trainer->model->graph;
    const tn_settings *s = &trainer->settings;
    if (trainer->model->has_parts)
        tn_raise(&trainer->arena, TENON_UNSUPPORTED,
                 "the model has a container or an optional among its inputs or outputs, and the trainer "
                 "takes only tensors there; export it with tensors");
    const char *name = s->loss ? s->loss : graph->output_count == 1 ? graph->outputs[0].info.name : "loss";
    if (!find_value(graph->outputs, graph->output_count, name)) {
        tenon_error error;
        tn_unknown_name("output", name, graph->outputs, graph->output_count, &error);
        tn_error_append(&error, "; name the one to train on with the option \"loss\"");
        tn_raise_error(&trainer->arena, &error);
    }
    trainer->loss_output = name;
    for (size_t i = 0; i < tenon_model_value_count(trainer->model, TENON_INPUT); i++)
        TN_PUSH(&trainer->arena, &trainer->inputs, *tenon_model_value(trainer->model, TENON_INPUT, i));
    trainer->adds_target =
        s->criterion != TN_OWN_LOSS && !find_value(graph->inputs, graph->input_count, s->target);
    if (trainer->adds_target)
        TN_PUSH(&trainer->arena, &trainer->inputs, undeclared(s->target).info);
}

/* ---- The training model ---- */

typedef struct assembly {
    const tenon_trainer *trainer;
    tn_arena *arena;
    value_list inputs, outputs;
    node_list nodes;
} assembly;

static void lower_conversion(tn_builder *b, const tn_operation *op)
{
    tn_set_output(op, 0, tn_cast(b, tn_input(b, op, 0), (tn_dtype)op->variant));
}

static void add_node(assembly *a, const tn_onnx_op *row, const char *name, const char *const *inputs,
                     const char *output)
{
    TN_PUSH(a->arena, &a->nodes,
            (tn_onnx_node){name, row->name, "", .input_count = row->inputs.least, .output_count = 1,
                           .inputs = TN_COPY(a->arena, inputs, row->inputs.least),
                           .outputs = TN_COPY(a->arena, &output, 1), .row = TN_COPY(a->arena, row, 1)});
}

static void add_conversion(assembly *a, const char *from, const char *to, tn_dtype dtype)
{
    add_node(a, &(tn_onnx_op){"Cast", 0, {1, 1}, lower_conversion, (int)dtype}, to, &from, to);
}

static void add_output(assembly *a, const char *value, const char *name)
{
    add_conversion(a, value, name, a->trainer->dtype);
    TN_PUSH(a->arena, &a->outputs, undeclared(name));
}

/* A variable's node defines the initializer's own name, and so hides it. */
static void add_variable(assembly *a, const tn_variable *variable)
{
    const tn_onnx_tensor *initializer = variable->initializer;
    tn_onnx_value input = undeclared(variable->input_name);
    input.info.rank = initializer->rank;
    input.info.shape = initializer->shape;
    TN_PUSH(a->arena, &a->inputs, input);
    add_conversion(a, variable->input_name, initializer->name, initializer->dtype);
}

/* A file may leave out the outputs that hold a batch norm's next statistics. */
static void add_next_statistic(assembly *a, const tn_variable *variable)
{
    tn_onnx_node *node = &a->nodes.items[a->trainer->variables.count + variable->node];
    const char **outputs = TN_NEW(a->arena, const char *, 3);
    for (int i = 0; i < 3; i++) {
        bool is_named = i < node->output_count && *node->outputs[i];
        outputs[i] = is_named ? node->outputs[i] : tn_format(a->arena, TN_ADDED "%d/%d", variable->node, i);
    }
    node->outputs = outputs;
    node->output_count = 3;
    add_output(a, outputs[variable->input - 2], variable->next_name);
}

static void assemble(void *argument)
{
    const tenon_trainer *trainer = argument;
    const tn_settings *s = &trainer->settings;
    const tn_onnx_graph *old = &trainer->model->graph;
    tenon_model *model = trainer->training_model;
    assembly a = {trainer, &model->arena};
    for (int i = 0; i < old->input_count; i++) {
        if (!tn_map_get_name(&trainer->variables_by_name, old->inputs[i].info.name))
            TN_PUSH(a.arena, &a.inputs, old->inputs[i]);
    }
    if (trainer->adds_target)
        TN_PUSH(a.arena, &a.inputs, undeclared(s->target));
    for (int i = 0; i < trainer->variables.count; i++)
        add_variable(&a, &trainer->variables.items[i]);
    for (int i = 0; i < old->node_count; i++)
        TN_PUSH(a.arena, &a.nodes, old->nodes[i]);
    for (int i = 0; i < old->output_count; i++)
        TN_PUSH(a.arena, &a.outputs, old->outputs[i]);

    add_node(&a, &tn_criteria[s->criterion], "the loss", (const char *[]){trainer->loss_output, s->target},
             TN_ADDED "mean");
    add_output(&a, TN_ADDED "mean", TN_LOSS_OUTPUT);
    for (int i = trainer->weight_count; i < trainer->variables.count; i++)
        add_next_statistic(&a, &trainer->variables.items[i]);

    model->hidden_input_count = trainer->variables.count;
    model->graph = (tn_onnx_graph){old->name,     a.inputs.count, a.outputs.count, old->initializer_count,
                                   a.nodes.count, a.inputs.items, a.outputs.items, old->initializers,
                                   a.nodes.items};
}

tenon_status tn_make_training_model(tenon_trainer *trainer, tenon_error *error)
{
    TN_CHECK(tn_model_create(trainer->model, &trainer->training_model, error));
    return tn_try(&trainer->training_model->arena, assemble, trainer, error);
}

/* ---- Formulas ---- */

typedef struct formula {
    tenon_model *model;
    tn_onnx_node node;
} formula;

static const tn_onnx_value *list_values(tn_arena *arena, const char *const *names, int *out_count)
{
    value_list values = {0};
    for (; *names; names++)
        TN_PUSH(arena, &values, undeclared(*names));
    *out_count = values.count;
    return values.items;
}

static void assemble_formula(void *argument)
{
    formula *f = argument;
    tn_arena *arena = &f->model->arena;
    tn_onnx_graph *graph = &f->model->graph;
    graph->name = f->node.name;
    graph->inputs = list_values(arena, f->node.inputs, &graph->input_count);
    graph->outputs = list_values(arena, f->node.outputs, &graph->output_count);
    f->node.input_count = graph->input_count;
    f->node.output_count = graph->output_count;
    graph->nodes = TN_COPY(arena, &f->node, 1);
    graph->node_count = 1;
}

tenon_status tn_open_formula(tn_device *device, const tn_onnx_op *row, const char *const *inputs,
                             const char *const *outputs, tenon_context **out_context, tenon_error *error)
{
    formula f = {.node = {"the optimizer", row->name, "", .inputs = inputs, .outputs = outputs, .row = row}};
    tenon_program *program = NULL;
    TN_CHECK(tn_model_create(NULL, &f.model, error));
    tenon_status status = tn_try(&f.model->arena, assemble_formula, &f, error);
    if (status == TENON_OK)
        status = tenon_compile(f.model, device, NULL, &program, error);
    if (status == TENON_OK)
        status = tenon_context_create(program, out_context, error);
    if (status == TENON_OK)
        (*out_context)->ignores_cancelling = true; /* half an update could not be undone */
    tenon_program_free(program);
    tenon_model_free(f.model);
    return status;
}
