/* The trainer's calls. Each lets go of the GIL, and tenon.Trainer's lock keeps other threads out. */
#include "extension.h"
#include "tenon/train.h"

#define TRAINER_CAPSULE "tenon.trainer"

static tenon_trainer *open_trainer(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, TRAINER_CAPSULE);
}

static void free_trainer(PyObject *capsule)
{
    tenon_trainer_free(open_trainer(capsule));
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    tenon_model *model;
    tenon_device *device;
    tenon_option *options = ext_read_compile_arguments(arguments, &model, &device);
    if (!options)
        return NULL;
    tenon_trainer *trainer;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status = tenon_trainer_create(model, device, options, &trainer, &error);
    PyEval_RestoreThread(thread);
    PyMem_Free(options);
    if (status != TENON_OK)
        return ext_raise_error(&error);
    PyObject *capsule = PyCapsule_New(trainer, TRAINER_CAPSULE, free_trainer);
    if (!capsule)
        tenon_trainer_free(trainer);
    return capsule;
}

/* ---- Facts ---- */

static PyObject *list_inputs(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_trainer *trainer = open_trainer(capsule);
    PyObject *inputs = trainer ? PyList_New(0) : NULL;
    const tenon_value_info *input;
    for (size_t i = 0; inputs && (input = tenon_trainer_input(trainer, i)); i++)
        ext_append(&inputs, ext_describe_value(input));
    return inputs;
}

static PyObject *list_weights(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_trainer *trainer = open_trainer(capsule);
    PyObject *weights = trainer ? PyList_New(0) : NULL;
    const tenon_weight_info *weight;
    for (size_t i = 0; weights && (weight = tenon_trainer_weight(trainer, i)); i++)
        ext_append(&weights, Py_BuildValue("Nz", ext_describe_value(&weight->value), weight->why_frozen));
    return weights;
}

static PyObject *read_progress(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_trainer *trainer = open_trainer(capsule);
    if (!trainer)
        return NULL;
    const tenon_progress *now = tenon_trainer_progress(trainer);
    return Py_BuildValue("LLLiiNddddN", (long long)now->batches, (long long)now->steps,
                         (long long)now->skipped_steps, now->pending_batches, now->batches_per_step,
                         PyBool_FromLong(now->skipped_last_step), now->loss, now->gradient_norm,
                         now->learning_rate, now->loss_scale, PyBool_FromLong(now->scales_loss));
}

static PyObject *read_warning(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_trainer *trainer = open_trainer(capsule);
    if (!trainer)
        return NULL;
    const char *warning = tenon_trainer_warning(trainer);
    return warning ? ext_text(warning) : Py_NewRef(Py_None);
}

static PyObject *peak_bytes(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_device *device = ext_device(capsule);
    return device ? PyLong_FromSize_t(tenon_device_peak_bytes(device)) : NULL;
}

/* ---- Batches ---- */

typedef struct batch {
    tenon_trainer *trainer;
    ext_call call;
    ext_placement place;
    ext_pause pause;
    tenon_error error;
} batch;

/* Reads the arguments that every call with a feed starts with, and lets go of the GIL unless it raises. */
static bool begin_batch(batch *job, PyObject *capsule, PyObject *feed, PyObject *placement, PyObject *names)
{
    job->trainer = open_trainer(capsule);
    if (!job->trainer || !ext_read_placement(placement, &job->place))
        return false;
    if (!ext_prepare_converted_call(&job->call, feed, names, job->place.memory)) {
        ext_free_call(&job->call);
        return false;
    }
    tenon_trainer_set_stream(job->trainer, job->place.stream);
    job->pause.puts_off_handlers = true;
    ext_pause_python(&job->pause);
    return true;
}

/* Takes the GIL back, and gives the list of outputs. */
static PyObject *end_batch(batch *job, tenon_status status)
{
    ext_resume_python(&job->pause);
    /* The caller's stream may be gone by the next call. */
    tenon_trainer_set_stream(job->trainer, NULL);
    PyObject *outputs =
        status == TENON_OK ? ext_wrap_outputs(&job->call, &job->place) : ext_raise_error(&job->error);
    ext_free_call(&job->call);
    return outputs;
}

static PyObject *step(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *feed, *placement;
    int may_update;
    batch job = {0};
    if (!PyArg_ParseTuple(arguments, "OOOp", &capsule, &feed, &placement, &may_update) ||
        !begin_batch(&job, capsule, feed, placement, NULL))
        return NULL;
    const ext_call *call = &job.call;
    return end_batch(&job, (may_update ? tenon_trainer_step : tenon_trainer_accumulate)(
                               job.trainer, call->inputs, call->input_count, &job.error));
}

/* Serves tenon_trainer_evaluate() and tenon_trainer_gradients(), which take the same arguments. */
static PyObject *measure(PyObject *arguments, bool gives_gradients)
{
    PyObject *capsule, *feed, *placement, *names;
    int wants_loss = true;
    batch job = {0};
    if (!PyArg_ParseTuple(arguments, "OOOO!|p", &capsule, &feed, &placement, &PyTuple_Type, &names,
                          &wants_loss) ||
        !begin_batch(&job, capsule, feed, placement, names))
        return NULL;
    ext_call *call = &job.call;
    double loss = 0;
    tenon_status status = (gives_gradients ? tenon_trainer_gradients : tenon_trainer_evaluate)(
        job.trainer, call->inputs, call->input_count, call->outputs, call->output_count,
        wants_loss ? &loss : NULL, &job.error);
    PyObject *outputs = end_batch(&job, status);
    return outputs ? Py_BuildValue("Nd", outputs, loss) : NULL;
}

static PyObject *evaluate(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    return measure(arguments, false);
}

static PyObject *gradients(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    return measure(arguments, true);
}

static PyObject *inspect(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *feed, *placement;
    const char *stage;
    batch job = {0};
    if (!PyArg_ParseTuple(arguments, "OOOs", &capsule, &feed, &placement, &stage) ||
        !begin_batch(&job, capsule, feed, placement, NULL))
        return NULL;
    char *text = NULL;
    PyObject *outputs =
        end_batch(&job, tenon_trainer_inspect(job.trainer, job.call.inputs, job.call.input_count, stage,
                                              &text, &job.error));
    if (!outputs) {
        tenon_text_free(text);
        return NULL;
    }
    Py_DECREF(outputs);
    return ext_stage_text(text);
}

static PyObject *describe_event(const tenon_event *event)
{
    PyObject *nodes = PyList_New(0);
    for (size_t i = 0; nodes && i < event->node_count; i++)
        ext_append(&nodes, Py_BuildValue("Ns", ext_text(event->node_names[i]), event->node_types[i]));
    return nodes ? Py_BuildValue("isNdddd", event->step, event->kind, nodes, event->start, event->duration,
                                 event->bytes, event->operations)
                 : NULL;
}

static PyObject *profile(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *feed, *placement, *names;
    batch job = {0};
    if (!PyArg_ParseTuple(arguments, "OOOO!", &capsule, &feed, &placement, &PyTuple_Type, &names) ||
        !begin_batch(&job, capsule, feed, placement, names))
        return NULL;
    ext_call *call = &job.call;
    tenon_trainer_set_profiling(job.trainer, true);
    PyObject *outputs =
        end_batch(&job, tenon_trainer_gradients(job.trainer, call->inputs, call->input_count, call->outputs,
                                                call->output_count, NULL, &job.error));
    PyObject *events = outputs ? PyList_New(0) : NULL;
    Py_XDECREF(outputs);
    const tenon_event *event;
    for (size_t i = 0; events && (event = tenon_trainer_event(job.trainer, i)); i++)
        ext_append(&events, describe_event(event));
    tenon_trainer_set_profiling(job.trainer, false);
    return events;
}

/* ---- Weights ---- */

static PyObject *update(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_trainer *trainer = open_trainer(capsule);
    if (!trainer)
        return NULL;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status = tenon_trainer_update(trainer, &error);
    PyEval_RestoreThread(thread);
    return status == TENON_OK ? Py_NewRef(Py_None) : ext_raise_error(&error);
}

static PyObject *lend_vector(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *keep_alive;
    int of_gradients;
    tenon_trainer *trainer = PyArg_ParseTuple(arguments, "OpO", &capsule, &of_gradients, &keep_alive)
                                 ? open_trainer(capsule)
                                 : NULL;
    if (!trainer)
        return NULL;
    tenon_tensor vector =
        tenon_trainer_vector(trainer, of_gradients ? TENON_ALL_GRADIENTS : TENON_ALL_WEIGHTS);
    return ext_wrap_as_dlpack(&vector, keep_alive);
}

static PyObject *read_weight(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule;
    const char *name;
    tenon_trainer *trainer =
        PyArg_ParseTuple(arguments, "Oy", &capsule, &name) ? open_trainer(capsule) : NULL;
    if (!trainer)
        return NULL;
    tenon_tensor weight;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status = tenon_trainer_read_weight(trainer, name, &weight, &error);
    PyEval_RestoreThread(thread);
    if (status != TENON_OK)
        return ext_raise_error(&error);
    return ext_wrap_as_array(&weight);
}

static PyObject *write_file(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *pairs;
    const char *path;
    int with_state;
    tenon_trainer *trainer =
        PyArg_ParseTuple(arguments, "OyO!p", &capsule, &path, &PyTuple_Type, &pairs, &with_state)
            ? open_trainer(capsule)
            : NULL;
    tenon_option *options = trainer ? ext_read_options(pairs) : NULL;
    if (!options)
        return NULL;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status =
        (with_state ? tenon_trainer_save : tenon_trainer_export)(trainer, path, options, &error);
    PyEval_RestoreThread(thread);
    PyMem_Free(options);
    return status == TENON_OK ? Py_NewRef(Py_None) : ext_raise_error(&error);
}

PyMethodDef ext_trainer_functions[] = {
    {"peak_bytes", peak_bytes, METH_O, NULL},
    {"trainer_create", create, METH_VARARGS, NULL},
    {"trainer_inputs", list_inputs, METH_O, NULL},
    {"trainer_weights", list_weights, METH_O, NULL},
    {"trainer_progress", read_progress, METH_O, NULL},
    {"trainer_warning", read_warning, METH_O, NULL},
    {"trainer_step", step, METH_VARARGS, NULL},
    {"trainer_evaluate", evaluate, METH_VARARGS, NULL},
    {"trainer_gradients", gradients, METH_VARARGS, NULL},
    {"trainer_inspect", inspect, METH_VARARGS, NULL},
    {"trainer_profile", profile, METH_VARARGS, NULL},
    {"trainer_update", update, METH_O, NULL},
    {"trainer_vector", lend_vector, METH_VARARGS, NULL},
    {"trainer_read_weight", read_weight, METH_VARARGS, NULL},
    {"trainer_write", write_file, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
