/* One call's tensors: inputs that are borrowed from Python, and outputs that are handed to it. */
#include "extension.h"

static bool allocate_call(ext_call *job, size_t input_count, size_t output_count)
{
    size_t bytes = input_count * (sizeof *job->inputs + sizeof *job->loans) +
                   output_count * (sizeof *job->outputs + sizeof *job->output_name_holders);
    job->inputs = PyMem_Calloc(1, bytes);
    if (!job->inputs) {
        PyErr_NoMemory();
        return false;
    }
    job->input_count = input_count;
    job->output_count = output_count;
    job->outputs = job->inputs + input_count;
    job->loans = (ext_loan *)(job->outputs + output_count);
    job->output_name_holders = (PyObject **)(job->loans + input_count);
    return true;
}

void ext_free_call(ext_call *job)
{
    for (size_t i = 0; i < job->input_count; i++) {
        PyBuffer_Release(&job->loans[i].buffer);
        Py_XDECREF(job->loans[i].value);
        Py_XDECREF(job->loans[i].name_holder);
    }
    for (size_t i = 0; i < job->output_count; i++) {
        tenon_tensor_free(&job->outputs[i]);
        Py_XDECREF(job->output_name_holders[i]);
    }
    PyMem_Free(job->inputs);
    *job = (ext_call){0};
}

static ext_outcome borrow_inputs(ext_call *job, PyObject *feed)
{
    Py_ssize_t position = 0;
    PyObject *name, *value;
    for (size_t i = 0; i < job->input_count; i++) {
        if (!PyDict_Next(feed, &position, &name, &value))
            return EXT_NEEDS_CONVERSION; /* it has shrunk meanwhile, and conversion makes a copy */
        ext_loan *loan = &job->loans[i];
        tenon_tensor *tensor = &job->inputs[i];
        loan->value = Py_NewRef(value);
        if (!(tensor->name = ext_name_bytes(name, &loan->name_holder)))
            return EXT_RAISED;
        ext_outcome outcome = ext_lend(loan, tensor);
        if (outcome != EXT_LENT)
            return outcome;
    }
    return EXT_LENT;
}

ext_outcome ext_prepare_call(ext_call *job, PyObject *feed, PyObject *names, tenon_memory memory)
{
    if (!PyDict_CheckExact(feed))
        return EXT_NEEDS_CONVERSION;
    Py_ssize_t output_count = names ? PyTuple_Size(names) : 0;
    if (output_count < 0 || !allocate_call(job, (size_t)PyDict_Size(feed), (size_t)output_count))
        return EXT_RAISED;
    for (Py_ssize_t i = 0; i < output_count; i++) {
        job->outputs[i].memory = memory;
        if (!(job->outputs[i].name = ext_name_bytes(PyTuple_GetItem(names, i), &job->output_name_holders[i])))
            return EXT_RAISED;
    }
    return borrow_inputs(job, feed);
}

bool ext_prepare_converted_call(ext_call *job, PyObject *feed, PyObject *names, tenon_memory memory)
{
    ext_outcome outcome = ext_prepare_call(job, feed, names, memory);
    if (outcome == EXT_NEEDS_CONVERSION)
        ext_raise(TENON_INVALID_ARGUMENT, "an input could not be converted; pass it as a plain NumPy array");
    return outcome == EXT_LENT;
}

bool ext_read_placement(PyObject *tuple, ext_placement *place)
{
    *place = (ext_placement){.before_free = Py_None};
    unsigned long long stream = 0;
    int on_gpu = 0;
    if (tuple != Py_None &&
        !PyArg_ParseTuple(tuple, "KppO", &stream, &place->as_dlpack, &on_gpu, &place->before_free))
        return false;
    place->stream = (void *)(uintptr_t)stream;
    place->memory = place->as_dlpack && on_gpu ? TENON_MEMORY_CUDA : TENON_MEMORY_HOST;
    return true;
}

PyObject *ext_wrap_outputs(ext_call *job, const ext_placement *place)
{
    PyObject *results = PyList_New((Py_ssize_t)job->output_count);
    for (size_t i = 0; results && i < job->output_count; i++) {
        tenon_tensor *output = &job->outputs[i];
        bool is_flat = output->dtype != TENON_STRING && tenon_dtype_size(output->dtype);
        PyObject *result = !output->owner     ? Py_NewRef(Py_None)
                           : !is_flat         ? ext_copy_value(output)
                           : place->as_dlpack ? ext_wrap_as_dlpack(output, place->before_free)
                                              : ext_wrap_as_array(output);
        if (!result || PyList_SetItem(results, (Py_ssize_t)i, result) != 0)
            Py_CLEAR(results);
    }
    return results;
}
