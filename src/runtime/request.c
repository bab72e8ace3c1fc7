/* Checking a run's tensors against what the model declares. An input's type, rank and fixed sizes bind the
 * caller; every other declared shape is only a hint, since real files get them wrong. */
#include <inttypes.h>

#include "base/tensor.h"
#include "runtime/program.h"

#define MOST_NAMES_LISTED 12

tenon_status tn_unknown_name(const char *role, const char *name, const tn_onnx_value *values, int count,
                             tenon_error *error)
{
    tn_error(error, TENON_INVALID_ARGUMENT, "the model has no %s \"%.200s\"; its %ss are", role, name, role);
    for (int i = 0; i < count && i < MOST_NAMES_LISTED; i++)
        tn_error_append(error, "%s \"%.100s\"", i ? "," : "", values[i].info.name);
    if (count == 0)
        tn_error_append(error, " none");
    if (count > MOST_NAMES_LISTED)
        tn_error_append(error, " and %d more", count - MOST_NAMES_LISTED);
    return TENON_INVALID_ARGUMENT;
}

static void append_declared_shape(tenon_error *error, const tenon_value_info *declared)
{
    tn_error_append(error, "[");
    for (int axis = 0; axis < declared->rank; axis++) {
        tn_error_append(error, "%s", axis ? ", " : "");
        if (declared->shape[axis] >= 0)
            tn_error_append(error, "%" PRId64, declared->shape[axis]);
        else
            tn_error_append(error, "%.40s", *declared->dim_names[axis] ? declared->dim_names[axis] : "?");
    }
    tn_error_append(error, "]");
}

static tenon_status check_memory(const tn_device *device, const char *role, const tenon_tensor *tensor,
                                 bool has_index, tenon_error *error)
{
    if (tensor->memory == TENON_MEMORY_HOST ||
        (tensor->memory == device->memory && (!has_index || tensor->device_index == device->index)))
        return TENON_OK;
    return tn_error(error, TENON_INVALID_ARGUMENT,
                    "%s \"%.200s\" is on cuda:%d, but the model runs on %s; move it there or to the host",
                    role, tensor->name, (int)tensor->device_index, device->name);
}

static tenon_status check_layout(const char *role, const tenon_tensor *tensor, tenon_error *error)
{
    const char *fault = NULL;
    if (tensor->rank < 0 || tensor->rank > TN_MAX_RANK)
        fault = "a rank that is negative or above 16";
    else if (!tenon_dtype_size(tensor->dtype))
        fault = "a type that Tenon lacks";
    else if ((tensor->rank && !tensor->shape) || tn_element_count(tensor->rank, tensor->shape) < 0)
        fault = "a shape that is missing, negative or too large";
    else if (!tensor->data && tn_tensor_bytes(tensor))
        fault = "no data";
    else if (tensor->memory != TENON_MEMORY_HOST && tensor->dtype == TENON_STRING)
        fault = "strings that are not on the host";
    else if (tensor->memory != TENON_MEMORY_HOST && (uintptr_t)tensor->data % tenon_dtype_size(tensor->dtype))
        fault = "elements that are not aligned to their size";
    return fault ? tn_error(error, TENON_INVALID_ARGUMENT, "%s \"%.200s\" has %s", role, tensor->name, fault)
                 : TENON_OK;
}

tenon_status tn_check_tensor(const tn_device *device, const char *role, const tenon_tensor *tensor,
                             tenon_error *error)
{
    TN_CHECK(check_memory(device, role, tensor, true, error));
    return check_layout(role, tensor, error);
}

tenon_status tn_check_destination(const tn_device *device, const char *role, const tenon_tensor *tensor,
                                  tenon_error *error)
{
    if (!tensor->data)
        return check_memory(device, role, tensor, false, error);
    TN_CHECK(tn_check_tensor(device, role, tensor, error));
    if (tn_tensor_is_dense(tensor))
        return TENON_OK;
    return tn_error(error, TENON_INVALID_ARGUMENT,
                    "%s \"%.200s\" has strides; supply dense memory, or let Tenon allocate it", role,
                    tensor->name);
}

tenon_status tn_check_input(const tenon_value_info *declared, const tenon_tensor *input, tenon_error *error)
{
    if (declared->dtype != TENON_UNDEFINED && input->dtype != declared->dtype)
        return tn_error(error, TENON_INVALID_ARGUMENT,
                        "input \"%.200s\" is %s, but the model takes %s; convert it", input->name,
                        tenon_dtype_name(input->dtype), tenon_dtype_name(declared->dtype));
    TN_CHECK(check_layout("input", input, error));
    if (declared->rank < 0)
        return TENON_OK;
    int axis = 0;
    while (input->rank == declared->rank && axis < input->rank &&
           (declared->shape[axis] < 0 || declared->shape[axis] == input->shape[axis]))
        axis++;
    if (input->rank == declared->rank && axis == input->rank)
        return TENON_OK;

    tn_shape_text shape;
    tn_error(error, TENON_INVALID_ARGUMENT, "input \"%.200s\" has the shape %s, but the model takes ",
             input->name, tn_format_shape(&shape, input->rank, input->shape));
    append_declared_shape(error, declared);
    if (input->rank != declared->rank)
        tn_error_append(error, "; reshape it to rank %d", (int)declared->rank);
    else
        tn_error_append(error,
                        "; give axis %d the size %" PRId64 ", or export the model with that axis dynamic",
                        axis, declared->shape[axis]);
    return TENON_INVALID_ARGUMENT;
}

static bool is_among(const tenon_tensor *tensor, const tenon_tensor *tensors, size_t count)
{
    return (uintptr_t)tensor - (uintptr_t)tensors < count * sizeof *tensors;
}

/* A model may give an output that its paired input cannot take. */
static tenon_status check_states(const tenon_program *program, const tenon_tensor *inputs, size_t count,
                                 const tn_request *request, tenon_error *error)
{
    const tn_onnx_graph *graph = &program->model->graph;
    for (const tn_state_pair *pair = program->states; pair < program->states + program->state_count; pair++) {
        const tenon_tensor *value = request->inputs[pair->input];
        const tn_onnx_value *declared = &graph->inputs[pair->input];
        if (!value && !declared->initializer)
            return tn_error(
                error, TENON_INVALID_ARGUMENT,
                "the state \"%.200s\" has no value yet; feed it in the first run and whenever you inspect, "
                "with a length of 0 if it is an empty cache",
                declared->info.name);
        if (value && !is_among(value, inputs, count) &&
            tn_check_input(&declared->info, value, error) != TENON_OK) {
            tn_error_prepend(error, "output \"%.200s\" does not fit the input that it is paired with: ",
                             graph->outputs[pair->output].info.name);
            return TENON_INVALID_ARGUMENT;
        }
    }
    return TENON_OK;
}

tenon_status tn_match_inputs(const tenon_program *program, const tenon_tensor *inputs, size_t count,
                             tn_request *request, tenon_error *error)
{
    const tn_onnx_graph *graph = &program->model->graph;
    for (size_t i = 0; i < count; i++) {
        const char *name = inputs[i].name ? inputs[i].name : "";
        const tn_onnx_value *declared = inputs[i].name ? tn_map_get_name(&program->input_names, name) : NULL;
        if (!declared)
            return tn_unknown_name("input", name, graph->inputs,
                                   graph->input_count - program->model->hidden_input_count, error);
        if (is_among(request->inputs[declared - graph->inputs], inputs, count))
            return tn_error(error, TENON_INVALID_ARGUMENT, "input \"%.200s\" is given twice; give it once",
                            name);
        TN_CHECK(check_memory(program->device, "input", &inputs[i], true, error));
        TN_CHECK(tn_check_input(&declared->info, &inputs[i], error));
        request->inputs[declared - graph->inputs] = &inputs[i];
    }
    TN_CHECK(check_states(program, inputs, count, request, error));
    for (int i = 0; i < graph->input_count; i++) {
        const tenon_value_info *declared = &graph->inputs[i].info;
        if (request->inputs[i] || graph->inputs[i].initializer || declared->may_be_absent)
            continue;
        tn_error(error, TENON_INVALID_ARGUMENT, "input \"%.200s\" is missing; feed it a %s of %s",
                 declared->name, declared->container ? tenon_dtype_name(declared->container) : "tensor",
                 tenon_dtype_name(declared->dtype));
        if (declared->rank >= 0)
            append_declared_shape(error, declared);
        return TENON_INVALID_ARGUMENT;
    }
    return TENON_OK;
}

tenon_status tn_match_outputs(const tenon_program *program, const tenon_tensor *outputs, size_t count,
                              tn_request *request, tenon_error *error)
{
    const tn_onnx_graph *graph = &program->model->graph;
    request->output_count = (int)count;
    for (size_t i = 0; i < count; i++) {
        const tenon_tensor *output = &outputs[i];
        const tn_onnx_value *declared =
            output->name ? tn_map_get_name(&program->output_names, output->name) : NULL;
        if (!declared)
            return tn_unknown_name("output", output->name ? output->name : "", graph->outputs,
                                   graph->output_count - program->model->hidden_output_count, error);
        request->outputs[i] = (int)(declared - graph->outputs);
        TN_CHECK(tn_check_destination(program->device, "output", output, error));
    }
    return TENON_OK;
}

void tn_request_all_outputs(const tenon_program *program, tn_request *request)
{
    for (int output = 0; output < program->model->graph.output_count; output++) {
        bool is_state = false;
        for (int i = 0; i < program->state_count; i++)
            is_state |= program->states[i].output == output;
        if (!is_state)
            request->outputs[request->output_count++] = output;
    }
}
