/* Reports, which Python reads as JSON, and the list of operators. */
#include "tenon/explain.h"
#include "extension.h"

#define REPORT_CAPSULE "tenon.report"

static void free_report(PyObject *capsule)
{
    tenon_report_free(PyCapsule_GetPointer(capsule, REPORT_CAPSULE));
}

static PyObject *explain_call(tenon_model *model, const char *device, const tenon_option *options,
                              const ext_call *job)
{
    tenon_report *report;
    tenon_error error;
    ext_pause pause = {0};
    ext_pause_python(&pause);
    tenon_status status =
        tenon_explain(model, device, options, job->inputs, job->input_count, &report, &error);
    ext_resume_python(&pause);
    PyObject *capsule =
        status == TENON_OK ? PyCapsule_New(report, REPORT_CAPSULE, free_report) : ext_raise_error(&error);
    if (!capsule)
        tenon_report_free(report);
    return capsule;
}

static PyObject *explain(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule, *pairs, *feed;
    const char *device;
    tenon_model *model = PyArg_ParseTuple(arguments, "OsO!O", &capsule, &device, &PyTuple_Type, &pairs, &feed)
                             ? ext_model(capsule)
                             : NULL;
    tenon_option *options = model ? ext_read_options(pairs) : NULL;
    if (!options)
        return NULL;
    ext_call job = {0};
    bool is_lent = ext_prepare_converted_call(&job, feed, NULL, TENON_MEMORY_HOST);
    PyObject *report = is_lent ? explain_call(model, device, options, &job) : NULL;
    ext_free_call(&job);
    PyMem_Free(options);
    return report;
}

static PyObject *report_text(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule;
    const char *format;
    const tenon_report *report = PyArg_ParseTuple(arguments, "Os", &capsule, &format)
                                     ? PyCapsule_GetPointer(capsule, REPORT_CAPSULE)
                                     : NULL;
    char *text;
    tenon_error error;
    if (!report)
        return NULL;
    if (tenon_report_text(report, format, &text, &error) != TENON_OK)
        return ext_raise_error(&error);
    PyObject *result = ext_text(text);
    tenon_text_free(text);
    return result;
}

static PyObject *operators(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    PyObject *list = PyList_New(0);
    const tenon_operator *entry;
    for (size_t i = 0; list && (entry = tenon_operator_at(i)); i++)
        ext_append(&list, Py_BuildValue("sssiz", entry->domain, entry->name, entry->family,
                                        (int)entry->first_opset, entry->on_host));
    return list;
}

PyMethodDef ext_explain_functions[] = {
    {"explain", explain, METH_VARARGS, NULL},
    {"report_text", report_text, METH_VARARGS, NULL},
    {"operators", operators, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
