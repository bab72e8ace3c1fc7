/* Compiling a partition into a program, and running it on ONNX Runtime's tensors. */
#include "base/tensor.h"
#include "ort/graph.h"
#include "runtime/context.h"

/* What one run at a time needs. A partition keeps as many as have ever run at once. */
typedef struct runner {
    struct runner *next;
    tenon_context *context;
    OrtKernelContext *call; /* of the run in progress */
    tenon_tensor tensors[]; /* the inputs, and then the outputs */
} runner;

typedef struct partition {
    OrtNodeComputeInfo callbacks;
    tenon_program *program;
    const OrtLogger *logger;
    tn_mutex mutex; /* guards `idle` */
    runner *idle;
} partition;

/* ---- Running ---- */

static tenon_status create_output(const runner *r, int index, const tenon_tensor *like, OrtValue **out_value,
                                  tenon_tensor *out_view, tenon_error *error)
{
    TN_CHECK(tn_from_ort_status(
        tn_ort->KernelContext_GetOutput(r->call, (size_t)index, like->shape, (size_t)like->rank, out_value),
        error));
    TN_CHECK(tn_view_ort_tensor(*out_value, out_view, error));
    if (out_view->dtype == like->dtype)
        return TENON_OK;
    return tn_error(error, TENON_INVALID_MODEL,
                    "\"%.200s\" is %s, but the model declares it as %s; correct its type", like->name,
                    tenon_dtype_name(like->dtype), tenon_dtype_name(out_view->dtype));
}

static tenon_status supply_output(void *closure, int index, const tenon_tensor *like, void **out_memory,
                                  tenon_error *error)
{
    OrtValue *value;
    tenon_tensor view;
    TN_CHECK(create_output(closure, index, like, &value, &view, error));
    *out_memory = view.data;
    return TENON_OK;
}

static tenon_status hand_over_strings(const runner *r, int index, const tenon_tensor *strings,
                                      tenon_error *error)
{
    OrtValue *value;
    tenon_tensor view;
    TN_CHECK(create_output(r, index, strings, &value, &view, error));
    for (int64_t i = 0, count = tn_element_count(strings->rank, strings->shape); i < count; i++)
        TN_CHECK(tn_from_ort_status(
            tn_ort->FillStringTensorElement(value, tn_string_at(strings, i), (size_t)i), error));
    return TENON_OK;
}

static tenon_status take_input(const runner *r, int index, tenon_tensor *input, tenon_error *error)
{
    const tenon_program *program = r->context->program;
    const OrtValue *value;
    TN_CHECK(tn_from_ort_status(tn_ort->KernelContext_GetInput(r->call, (size_t)index, &value), error));
    TN_CHECK(tn_view_ort_tensor(value, input, error));
    input->name = program->model->graph.inputs[index].info.name;
    const OrtMemoryDevice *memory = tn_ort_ep->Value_GetMemoryDevice(value);
    if (tn_ort_ep->MemoryDevice_GetDeviceType(memory) != OrtMemoryInfoDeviceType_CPU &&
        tn_ort_ep->MemoryDevice_GetMemoryType(memory) == OrtDeviceMemoryType_DEFAULT) {
        input->memory = TENON_MEMORY_CUDA;
        input->device_index = (int32_t)tn_ort_ep->MemoryDevice_GetDeviceId(memory);
    }
    return input->dtype == TENON_STRING ? tn_copy_ort_strings(value, input, error) : TENON_OK;
}

static tenon_status run(const partition *self, runner *r, tenon_error *error)
{
    const tn_onnx_graph *graph = &self->program->model->graph;
    const tn_device *device = self->program->device;
    tenon_tensor *inputs = r->tensors, *outputs = inputs + graph->input_count;
    for (int i = 0; i < graph->input_count; i++)
        TN_CHECK(take_input(r, i, &inputs[i], error));
    for (int i = 0; i < graph->output_count; i++)
        outputs[i] = (tenon_tensor){graph->outputs[i].info.name, .memory = device->memory,
                                    .device_index = device->index};
    void *stream = NULL;
    if (device->memory != TENON_MEMORY_HOST)
        TN_CHECK(tn_from_ort_status(tn_ort->KernelContext_GetGPUComputeStream(r->call, &stream), error));
    tenon_context_set_stream(r->context, stream);
    TN_CHECK(tenon_run(r->context, inputs, (size_t)graph->input_count, outputs, (size_t)graph->output_count,
                       error));
    if (tenon_context_warning(r->context))
        tn_ort_log(self->logger, ORT_LOGGING_LEVEL_WARNING, "Tenon: %s", tenon_context_warning(r->context));
    for (int i = 0; i < graph->output_count; i++) {
        if (outputs[i].dtype == TENON_STRING)
            TN_CHECK(hand_over_strings(r, i, &outputs[i], error));
    }
    return TENON_OK;
}

static tenon_status take_runner(partition *self, runner **out_runner, tenon_error *error)
{
    tn_lock(&self->mutex);
    runner *r = self->idle;
    self->idle = r ? r->next : NULL;
    tn_unlock(&self->mutex);
    if (!r) {
        const tn_onnx_graph *graph = &self->program->model->graph;
        r = tn_allocate_zeroed(sizeof *r +
                               (size_t)(graph->input_count + graph->output_count) * sizeof(tenon_tensor));
        tenon_status status =
            r ? tenon_context_create(self->program, &r->context, error) : tn_out_of_memory(error);
        if (!r || status != TENON_OK) {
            tn_free(r);
            return status;
        }
        r->context->output_supplier = (tn_output_supplier){supply_output, r};
    }
    *out_runner = r;
    return TENON_OK;
}

static void give_back_runner(partition *self, runner *r)
{
    const tn_onnx_graph *graph = &self->program->model->graph;
    for (int i = 0; i < graph->input_count + graph->output_count; i++) {
        if (i < graph->input_count && r->tensors[i].dtype == TENON_STRING)
            tn_free(r->tensors[i].data);
        tenon_tensor_free(&r->tensors[i]);
        r->tensors[i] = (tenon_tensor){0};
    }
    tn_lock(&self->mutex);
    r->next = self->idle;
    self->idle = r;
    tn_unlock(&self->mutex);
}

static OrtStatus *compute(OrtNodeComputeInfo *handle, void *state, OrtKernelContext *call)
{
    (void)state;
    partition *self = (partition *)handle;
    runner *r = NULL;
    tenon_error error;
    tenon_status status = take_runner(self, &r, &error);
    if (r) {
        r->call = call;
        status = run(self, r, &error);
        give_back_runner(self, r);
    }
    return tn_to_ort_status(status, &error);
}

/* The partition is all the state that there is. */
static OrtStatus *create_state(OrtNodeComputeInfo *handle, OrtNodeComputeContext *context, void **out_state)
{
    (void)context;
    *out_state = handle;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *handle, void *state)
{
    (void)handle;
    (void)state;
}

/* ---- Compiling ---- */

typedef struct outlining {
    const tn_ort_graph *graph;
    const OrtNode *fused_node;
    tn_ort_part part;
} outlining;

/* A run's tensors come in the order of the fused node's inputs and outputs. */
static void outline_part(void *argument)
{
    outlining *job = argument;
    tenon_model *model = job->graph->model;
    for (int n = 0; n < model->graph.node_count; n++) {
        if (job->graph->nodes[n].fault)
            tn_raise(&model->arena, TENON_INTERNAL_ERROR, "node \"%.200s\" can no longer be read: %s",
                     model->graph.nodes[n].name, job->graph->nodes[n].fault);
        TN_PUSH(&model->arena, &job->part.nodes, n);
    }
    job->part.inputs = tn_ort_input_names(&model->arena, job->fused_node);
    job->part.outputs = tn_ort_output_names(&model->arena, job->fused_node);
}

static tenon_status compile_program(const tn_provider *provider, const OrtGraph *source,
                                    const OrtNode *fused_node, tenon_program **out_program,
                                    tenon_error *error)
{
    tn_ort_graph graph;
    TN_CHECK(tn_read_ort_graph(source, true, &graph, error));
    outlining job = {&graph, fused_node};
    tenon_model *model = NULL;
    tenon_status status = tn_try(&graph.model->arena, outline_part, &job, error);
    if (status == TENON_OK)
        status = tn_cut_model(&graph, &job.part, &model, error);
    if (status == TENON_OK)
        status = tenon_compile(model, provider->device, provider->compile_options, out_program, error);
    tenon_model_free(model);
    tenon_model_free(graph.model);
    return status;
}

static tenon_status compile_partition(const tn_provider *provider, const OrtGraph *source,
                                      const OrtNode *fused_node, OrtNodeComputeInfo **out_partition,
                                      tenon_error *error)
{
    tenon_program *program = NULL;
    TN_CHECK(compile_program(provider, source, fused_node, &program, error));
    partition *self = tn_allocate(sizeof *self);
    if (!self) {
        tenon_program_free(program);
        return tn_out_of_memory(error);
    }
    *self = (partition){{TN_ORT_VERSION, create_state, compute, release_state}, program, provider->logger};
    tn_mutex_start(&self->mutex, TN_MUTEX_BRIEF);
    *out_partition = &self->callbacks;
    return TENON_OK;
}

OrtStatus *tn_compile_partitions(OrtEp *handle, const OrtGraph **graphs, const OrtNode **fused_nodes,
                                 size_t count, OrtNodeComputeInfo **out_partitions,
                                 OrtNode **out_context_nodes)
{
    (void)out_context_nodes;
    tn_provider *provider = (tn_provider *)handle;
    provider->has_compiled = true;
    tenon_error error;
    for (size_t i = 0; i < count; i++) {
        tenon_status status =
            compile_partition(provider, graphs[i], fused_nodes[i], &out_partitions[i], &error);
        if (status != TENON_OK) {
            tn_free_partitions(handle, out_partitions, i);
            return tn_to_ort_status(status, &error);
        }
    }
    return NULL;
}

void tn_free_partitions(OrtEp *provider, OrtNodeComputeInfo **partitions, size_t count)
{
    (void)provider;
    for (size_t i = 0; i < count; i++) {
        partition *self = (partition *)partitions[i];
        partitions[i] = NULL;
        if (!self)
            continue;
        for (runner *r; (r = self->idle);) {
            self->idle = r->next;
            tenon_context_free(r->context);
            tn_free(r);
        }
        tenon_program_free(self->program);
        tn_mutex_finish(&self->mutex);
        tn_free(self);
    }
}
