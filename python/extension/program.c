/* Compiling and running. A run borrows its inputs, takes an idle context, and lets go of the GIL. */
#include "extension.h"

#define PROGRAM_CAPSULE "tenon.program"

/* The frame that called InferenceSession.run. */
#define CALLER_STACK_LEVEL 3

/* ---- Programs ---- */

ext_session *ext_open_session(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, PROGRAM_CAPSULE);
}

static void free_idle_workers(ext_session *self)
{
    while (self->idle) {
        ext_worker *next = self->idle->next;
        tenon_context_free(self->idle->context);
        PyMem_Free(self->idle);
        self->idle = next;
    }
}

static void free_session(PyObject *capsule)
{
    ext_session *self = ext_open_session(capsule);
    free_idle_workers(self);
    tenon_program_free(self->program);
    PyMem_Free(self);
}

tenon_option *ext_read_options(PyObject *pairs)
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

tenon_option *ext_read_compile_arguments(PyObject *arguments, tenon_model **out_model,
                                         tenon_device **out_device)
{
    PyObject *model, *device, *pairs;
    bool is_read = PyArg_ParseTuple(arguments, "OOO!", &model, &device, &PyTuple_Type, &pairs) &&
                   (*out_model = ext_model(model)) && (*out_device = ext_device(device));
    return is_read ? ext_read_options(pairs) : NULL;
}

PyObject *ext_compile(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    tenon_model *model;
    tenon_device *device;
    tenon_option *options = ext_read_compile_arguments(arguments, &model, &device);
    if (!options)
        return NULL;
    ext_session *self = PyMem_Calloc(1, sizeof *self);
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
    ext_session *self = ext_open_session(capsule);
    return self ? PyLong_FromSize_t(tenon_program_variant_count(self->program)) : NULL;
}

PyObject *ext_trim(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule;
    int keeps_contexts;
    ext_session *self =
        PyArg_ParseTuple(arguments, "Op", &capsule, &keeps_contexts) ? ext_open_session(capsule) : NULL;
    if (!self)
        return NULL;
    if (!keeps_contexts)
        free_idle_workers(self);
    PyThreadState *thread = PyEval_SaveThread();
    tenon_program_trim(self->program);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

/* ---- Running ---- */

ext_worker *ext_take_worker(ext_session *self)
{
    ext_worker *taken = self->idle ? self->idle : PyMem_Calloc(1, sizeof *taken);
    if (!taken)
        return (ext_worker *)PyErr_NoMemory();
    self->idle = taken->next;
    if (taken->context)
        return taken;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status = tenon_context_create(self->program, &taken->context, &error);
    PyEval_RestoreThread(thread);
    if (status == TENON_OK)
        return taken;
    PyMem_Free(taken);
    return ext_raise_error(&error);
}

void ext_give_back_worker(ext_session *self, ext_worker *worker)
{
    worker->next = self->idle;
    self->idle = worker;
}

bool ext_report(const ext_worker *worker, tenon_status status, const tenon_error *error)
{
    const char *warning = tenon_context_warning(worker->context);
    if (warning && PyErr_WarnFormat(PyExc_RuntimeWarning, CALLER_STACK_LEVEL, "%s", warning) != 0)
        return false;
    if (status != TENON_OK)
        ext_raise_error(error);
    return status == TENON_OK;
}

static bool run_call(ext_session *self, ext_call *job, void *stream, const char *stop)
{
    ext_worker *worker = ext_take_worker(self);
    if (!worker)
        return false;
    tenon_error error;
    tenon_context_set_stream(worker->context, stream);
    ext_pause pause = {stop};
    ext_pause_python(&pause);
    tenon_status status =
        tenon_run(worker->context, job->inputs, job->input_count, job->outputs, job->output_count, &error);
    ext_resume_python(&pause);
    bool succeeded = ext_report(worker, status, &error);
    ext_give_back_worker(self, worker);
    return succeeded;
}

PyObject *ext_run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 5 || (arguments[4] != Py_None && !PyByteArray_Check(arguments[4])))
        return ext_raise(TENON_INTERNAL_ERROR, "run takes a program, names, a feed, a placement and a flag");
    const char *stop = arguments[4] == Py_None ? NULL : PyByteArray_AsString(arguments[4]);
    ext_session *self = ext_open_session(arguments[0]);
    ext_placement place;
    if (!self || !ext_read_placement(arguments[3], &place))
        return NULL;
    ext_call job = {0};
    ext_outcome outcome = ext_prepare_call(&job, arguments[2], arguments[1], place.memory);
    PyObject *results = outcome == EXT_NEEDS_CONVERSION ? Py_NewRef(Py_None) : NULL;
    if (outcome == EXT_LENT && run_call(self, &job, place.stream, stop))
        results = ext_wrap_outputs(&job, &place);
    ext_free_call(&job);
    return results;
}

/* ---- Inspecting ---- */

PyObject *ext_stage_text(char *text)
{
    PyObject *result = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
    tenon_text_free(text);
    return result;
}

static PyObject *inspect_call(ext_session *self, const ext_call *job, const char *stage)
{
    char *text;
    tenon_error error;
    ext_pause pause = {0};
    ext_pause_python(&pause);
    tenon_status status =
        tenon_program_inspect(self->program, job->inputs, job->input_count, stage, &text, &error);
    ext_resume_python(&pause);
    return status == TENON_OK ? ext_stage_text(text) : ext_raise_error(&error);
}

PyObject *ext_inspect(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *feed;
    const char *stage;
    ext_session *self =
        PyArg_ParseTuple(arguments, "OsO", &capsule, &stage, &feed) ? ext_open_session(capsule) : NULL;
    if (!self)
        return NULL;
    ext_call job = {0};
    ext_outcome outcome = ext_prepare_call(&job, feed, NULL, TENON_MEMORY_HOST);
    PyObject *result = outcome == EXT_LENT ? inspect_call(self, &job, stage) : NULL;
    ext_free_call(&job);
    return outcome == EXT_NEEDS_CONVERSION ? Py_NewRef(Py_None) : result;
}
