/* Compiling and running. A run borrows its inputs, takes an idle context, and lets go of the GIL. */
#include "extension.h"

#define PROGRAM_CAPSULE "tenon.program"

/* The frame that called InferenceSession.run. */
#define CALLER_STACK_LEVEL 3

typedef struct worker {
    tenon_context *context;
    struct worker *next;
} worker;

typedef struct session {
    tenon_program *program;
    worker *idle; /* guarded by the GIL; the last one used comes first, since its workspace is warm */
} session;

/* The tensors of one call, and the Python objects that keep them valid. */
typedef struct call {
    size_t input_count, output_count;
    tenon_tensor *inputs, *outputs;
    ext_loan *loans;
    PyObject **output_name_holders;
} call;

/* ---- Programs ---- */

static session *open_session(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, PROGRAM_CAPSULE);
}

static void free_session(PyObject *capsule)
{
    session *self = open_session(capsule);
    while (self->idle) {
        worker *next = self->idle->next;
        tenon_context_free(self->idle->context);
        PyMem_Free(self->idle);
        self->idle = next;
    }
    tenon_program_free(self->program);
    PyMem_Free(self);
}

/* From a tuple of pairs of bytes, which keeps the strings alive. */
static tenon_option *read_options(PyObject *pairs)
{
    Py_ssize_t count = PyTuple_Size(pairs);
    tenon_option *options = PyMem_Calloc((size_t)count + 1, sizeof *options);
    if (!options)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; options && i < count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "yy", &options[i].key, &options[i].value)) {
            PyMem_Free(options);
            return NULL;
        }
    }
    return options;
}

PyObject *ext_compile(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *model_capsule, *device_capsule, *pairs;
    if (!PyArg_ParseTuple(arguments, "OOO!", &model_capsule, &device_capsule, &PyTuple_Type, &pairs))
        return NULL;
    tenon_model *model = ext_model(model_capsule);
    tenon_device *device = model ? ext_device(device_capsule) : NULL;
    tenon_option *options = device ? read_options(pairs) : NULL;
    if (!options)
        return NULL;
    session *self = PyMem_Calloc(1, sizeof *self);
    PyObject *capsule = self ? PyCapsule_New(self, PROGRAM_CAPSULE, free_session) : PyErr_NoMemory();
    if (!capsule) {
        PyMem_Free(self);
        PyMem_Free(options);
        return NULL;
    }

    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status = tenon_compile(model, device, options, &self->program, &error);
    PyEval_RestoreThread(thread);
    PyMem_Free(options);
    if (status == TENON_OK)
        return capsule;
    Py_DECREF(capsule);
    return ext_raise_error(&error);
}

PyObject *ext_variant_count(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    session *self = open_session(capsule);
    if (!self)
        return NULL;
    /* Another thread may hold the program's lock while it compiles. */
    PyThreadState *thread = PyEval_SaveThread();
    size_t count = tenon_program_variant_count(self->program);
    PyEval_RestoreThread(thread);
    return PyLong_FromSize_t(count);
}

/* ---- One call's tensors ---- */

static bool allocate_call(call *job, size_t input_count, size_t output_count)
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

static void free_call(call *job)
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
}

static ext_outcome borrow_inputs(call *job, PyObject *feed)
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
        ext_outcome outcome =
            PyCapsule_CheckExact(value) ? ext_lend_dlpack(loan, tensor) : ext_lend_array(loan, tensor);
        if (outcome != EXT_LENT)
            return outcome;
    }
    return EXT_LENT;
}

/* `names` is a tuple. Call free_call() whatever the outcome. */
static ext_outcome prepare_call(call *job, PyObject *feed, PyObject *names, tenon_memory memory)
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

/* ---- Running ---- */

static bool run_call(session *self, call *job, void *stream)
{
    worker *taken = self->idle ? self->idle : PyMem_Calloc(1, sizeof *taken);
    if (!taken) {
        PyErr_NoMemory();
        return false;
    }
    self->idle = taken->next;

    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status =
        taken->context ? TENON_OK : tenon_context_create(self->program, &taken->context, &error);
    if (status == TENON_OK) {
        tenon_context_set_stream(taken->context, stream);
        status =
            tenon_run(taken->context, job->inputs, job->input_count, job->outputs, job->output_count, &error);
    }
    PyEval_RestoreThread(thread);

    const char *warning = taken->context ? tenon_context_warning(taken->context) : NULL;
    bool warning_raised =
        warning && PyErr_WarnFormat(PyExc_RuntimeWarning, CALLER_STACK_LEVEL, "%s", warning) != 0;
    taken->next = self->idle;
    self->idle = taken;
    if (status != TENON_OK && !warning_raised)
        ext_raise_error(&error);
    return status == TENON_OK && !warning_raised;
}

/* Where a run's work and outputs go: the fields of _tensors.Placement. */
typedef struct placement {
    unsigned long long stream;
    int as_dlpack, on_gpu;
    PyObject *before_free;
} placement;

static PyObject *wrap_outputs(call *job, const placement *place)
{
    PyObject *results = PyList_New((Py_ssize_t)job->output_count);
    for (size_t i = 0; results && i < job->output_count; i++) {
        PyObject *result = place->as_dlpack ? ext_wrap_as_dlpack(&job->outputs[i], place->before_free)
                                            : ext_wrap_as_array(&job->outputs[i]);
        if (!result || PyList_SetItem(results, (Py_ssize_t)i, result) != 0)
            Py_CLEAR(results);
    }
    return results;
}

PyObject *ext_run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 4)
        return ext_raise(TENON_INTERNAL_ERROR, "run takes a program, output names, a feed and a placement");
    session *self = open_session(arguments[0]);
    placement place = {.before_free = Py_None};
    if (!self ||
        (arguments[3] != Py_None && !PyArg_ParseTuple(arguments[3], "KppO", &place.stream, &place.as_dlpack,
                                                      &place.on_gpu, &place.before_free)))
        return NULL;
    call job = {0};
    tenon_memory memory = place.as_dlpack && place.on_gpu ? TENON_MEMORY_CUDA : TENON_MEMORY_HOST;
    ext_outcome outcome = prepare_call(&job, arguments[2], arguments[1], memory);
    PyObject *results = outcome == EXT_NEEDS_CONVERSION ? Py_NewRef(Py_None) : NULL;
    if (outcome == EXT_LENT && run_call(self, &job, (void *)(uintptr_t)place.stream))
        results = wrap_outputs(&job, &place);
    free_call(&job);
    return results;
}

static PyObject *inspect_call(session *self, const call *job, const char *stage)
{
    char *text;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status =
        tenon_program_inspect(self->program, job->inputs, job->input_count, stage, &text, &error);
    PyEval_RestoreThread(thread);
    if (status != TENON_OK)
        return ext_raise_error(&error);
    PyObject *result = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
    tenon_text_free(text);
    return result;
}

PyObject *ext_inspect(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *feed;
    const char *stage;
    session *self =
        PyArg_ParseTuple(arguments, "OsO", &capsule, &stage, &feed) ? open_session(capsule) : NULL;
    if (!self)
        return NULL;
    call job = {0};
    ext_outcome outcome = prepare_call(&job, feed, NULL, TENON_MEMORY_HOST);
    PyObject *result = outcome == EXT_LENT ? inspect_call(self, &job, stage) : NULL;
    free_call(&job);
    return outcome == EXT_NEEDS_CONVERSION ? Py_NewRef(Py_None) : result;
}
