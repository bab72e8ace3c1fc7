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

static tenon_status find_value(const tenon_program *program, bool is_input, bool may_be_hidden,
                               const char *name, int *out_index, tenon_error *error)
{
    const tenon_model *model = program->model;
    const tn_onnx_value *values = is_input ? model->graph.inputs : model->graph.outputs;
    const tn_onnx_value *found =
        name ? tn_map_get_name(is_input ? &program->input_names : &program->output_names, name) : NULL;
    *out_index = found ? (int)(found - values) : 0;
    if (found && (may_be_hidden || !found->part))
        return TENON_OK;
    int visible_count = is_input ? model->graph.input_count - model->hidden_input_count
                                 : model->graph.output_count - model->hidden_output_count;
    return tn_unknown_name(is_input ? "input" : "output", name ? name : "", values, visible_count, error);
}

tenon_status tn_find_value(const tenon_program *program, bool is_input, const char *name, int *out_index,
                           tenon_error *error)
{
    return find_value(program, is_input, false, name, out_index, error);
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
        int index;
        TN_CHECK(find_value(program, true, true, inputs[i].name, &index, error));
        if (is_among(request->inputs[index], inputs, count))
            return tn_error(error, TENON_INVALID_ARGUMENT, "input \"%.200s\" is given twice; give it once",
                            inputs[i].name);
        TN_CHECK(check_memory(program->device, "input", &inputs[i], true, error));
        TN_CHECK(tn_check_input(&graph->inputs[index].info, &inputs[i], error));
        request->inputs[index] = &inputs[i];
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
    request->output_count = (int)count;
    for (size_t i = 0; i < count; i++) {
        TN_CHECK(find_value(program, false, true, outputs[i].name, &request->outputs[i], error));
        TN_CHECK(tn_check_destination(program->device, "output", &outputs[i], error));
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
