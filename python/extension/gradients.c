/* Forward and backward calls. A *tape* is a context that holds a forward run, with the inputs that it
 * borrows. */
#include "extension.h"

#define TAPE_CAPSULE "tenon.tape"

typedef struct tape {
    PyObject *program; /* the capsule, which keeps the session alive */
    ext_worker *worker;
    ext_call forward, seeds;
    bool is_busy; /* guarded by the GIL */
} tape;

static void free_tape(PyObject *capsule)
{
    tape *self = PyCapsule_GetPointer(capsule, TAPE_CAPSULE);
    if (self->worker)
        ext_give_back_worker(ext_open_session(self->program), self->worker);
    ext_free_call(&self->forward);
    ext_free_call(&self->seeds);
    Py_DECREF(self->program);
    PyMem_Free(self);
}

static PyObject *new_tape(PyObject *program)
{
    tape *self = PyMem_Calloc(1, sizeof *self);
    PyObject *capsule = self ? PyCapsule_New(self, TAPE_CAPSULE, free_tape) : PyErr_NoMemory();
    if (capsule)
        self->program = Py_NewRef(program);
    else
        PyMem_Free(self);
    return capsule;
}

/* Two tuples of bytes, which keep the strings alive, as two lists in one array. Each ends with NULL. */
static const char **read_names(PyObject *first, PyObject *second)
{
    Py_ssize_t first_count = PyTuple_Size(first), count = first_count + 1 + PyTuple_Size(second);
    const char **names = PyMem_Calloc((size_t)count + 1, sizeof *names);
    if (!names)
        return (const char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i == first_count)
            continue;
        names[i] = PyBytes_AsString(i < first_count ? PyTuple_GetItem(first, i)
                                                    : PyTuple_GetItem(second, i - first_count - 1));
        if (!names[i]) {
            PyMem_Free(names);
            return NULL;
        }
    }
    return names;
}

static bool run_forward(tape *self, PyObject *of, PyObject *by)
{
    const char **names = read_names(of, by);
    if (!names)
        return false;
    const char **inputs = names + PyTuple_Size(of) + 1;
    ext_call *job = &self->forward;
    tenon_error error;
    ext_pause pause = {0};
    ext_pause_python(&pause);
    tenon_status status = tenon_forward(self->worker->context, job->inputs, job->input_count, job->outputs,
                                        job->output_count, names, inputs, &error);
    ext_resume_python(&pause);
    PyMem_Free(names);
    return ext_report(self->worker, status, &error);
}

PyObject *ext_forward(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *program, *names, *feed, *placement, *of, *by;
    unsigned long long seed;
    ext_placement place;
    if (!PyArg_ParseTuple(arguments, "OO!OOO!O!K", &program, &PyTuple_Type, &names, &feed, &placement,
                          &PyTuple_Type, &of, &PyTuple_Type, &by, &seed) ||
        !ext_open_session(program) || !ext_read_placement(placement, &place))
        return NULL;
    PyObject *capsule = new_tape(program);
    if (!capsule)
        return NULL;
    tape *self = PyCapsule_GetPointer(capsule, TAPE_CAPSULE);
    PyObject *outputs = NULL;
    if (ext_prepare_converted_call(&self->forward, feed, names, place.memory) &&
        (self->worker = ext_take_worker(ext_open_session(program)))) {
        tenon_context_set_stream(self->worker->context, place.stream);
        tenon_context_set_seed(self->worker->context, seed);
        outputs = run_forward(self, of, by) ? ext_wrap_outputs(&self->forward, &place) : NULL;
    }
    PyObject *pair = outputs ? PyTuple_Pack(2, outputs, capsule) : NULL;
    Py_XDECREF(outputs);
    Py_DECREF(capsule);
    return pair;
}

static bool run_backward(tape *self, ext_call *job, void *stream)
{
    tenon_error error;
    tenon_context_set_stream(self->worker->context, stream);
    self->is_busy = true;
    ext_pause pause = {0};
    ext_pause_python(&pause);
    tenon_status status = tenon_backward(self->worker->context, job->inputs, job->input_count, job->outputs,
                                         job->output_count, &error);
    ext_resume_python(&pause);
    self->is_busy = false;
    return ext_report(self->worker, status, &error);
}

PyObject *ext_backward(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *names, *seeds, *placement;
    ext_placement place;
    tape *self = PyArg_ParseTuple(arguments, "OO!OO", &capsule, &PyTuple_Type, &names, &seeds, &placement)
                     ? PyCapsule_GetPointer(capsule, TAPE_CAPSULE)
                     : NULL;
    if (!self || !ext_read_placement(placement, &place))
        return NULL;
    if (self->is_busy)
        return ext_raise(TENON_INVALID_ARGUMENT, "another thread is running this backward pass; wait for it");
    ext_call job = {0};
    bool succeeded = ext_prepare_converted_call(&job, seeds, names, place.memory) &&
                     run_backward(self, &job, place.stream);
    PyObject *gradients = succeeded ? ext_wrap_outputs(&job, &place) : NULL;
    if (job.input_count && !self->seeds.input_count)
        self->seeds = job; /* later calls may still read them */
    else
        ext_free_call(&job);
    return gradients;
}
