/* The module itself: errors, text, models and devices. Each handle travels in a capsule. */
#include "extension.h"

#define MODEL_CAPSULE "tenon.model"
#define DEVICE_CAPSULE "tenon.device"

/* tenon._errors.for_status */
static PyObject *error_class_for_status;

/* ---- Errors and text ---- */

void *ext_raise(tenon_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *error_class = message ? PyObject_CallFunction(error_class_for_status, "i", (int)status) : NULL;
    if (error_class)
        PyErr_SetObject(error_class, message);
    Py_XDECREF(error_class);
    Py_XDECREF(message);
    return NULL;
}

void *ext_raise_error(const tenon_error *error)
{
    return PyErr_Occurred() ? NULL : ext_raise(error->status, "%s", error->message);
}

PyObject *ext_text(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogateescape");
}

const char *ext_name_bytes(PyObject *name, PyObject **out_holder)
{
    if (!PyUnicode_Check(name))
        return ext_raise(TENON_INVALID_ARGUMENT, "inputs and outputs are named by strings, not by %R", name);
    Py_ssize_t size = 0;
    const char *bytes = PyUnicode_AsUTF8AndSize(name, &size);
    if (bytes) {
        *out_holder = Py_NewRef(name);
    } else {
        PyErr_Clear();
        *out_holder = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape");
        bytes = *out_holder ? PyBytes_AsString(*out_holder) : NULL;
        size = bytes ? PyBytes_Size(*out_holder) : 0;
    }
    if (bytes && strlen(bytes) == (size_t)size)
        return bytes;
    PyErr_Clear();
    return ext_raise(TENON_INVALID_ARGUMENT, "no model has an input or output named %R", name);
}

/* ---- Models ---- */

tenon_model *ext_model(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, MODEL_CAPSULE);
}

static void free_model(PyObject *capsule)
{
    tenon_model_free(ext_model(capsule));
}

static PyObject *wrap_model(tenon_model *model)
{
    PyObject *capsule = PyCapsule_New(model, MODEL_CAPSULE, free_model);
    if (!capsule)
        tenon_model_free(model);
    return capsule;
}

static PyObject *load_model(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *path;
    int may_lack_weights = 0;
    if (!PyArg_ParseTuple(arguments, "y|p", &path, &may_lack_weights))
        return NULL;
    tenon_model *model;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status =
        (may_lack_weights ? tenon_model_load_graph : tenon_model_load)(path, &model, &error);
    PyEval_RestoreThread(thread);
    return status == TENON_OK ? wrap_model(model) : ext_raise_error(&error);
}

static PyObject *load_model_bytes(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer bytes;
    const char *folder;
    if (!PyArg_ParseTuple(arguments, "y*y", &bytes, &folder))
        return NULL;
    tenon_model *model;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status =
        tenon_model_load_bytes(bytes.buf, (size_t)bytes.len, *folder ? folder : NULL, &model, &error);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&bytes);
    return status == TENON_OK ? wrap_model(model) : ext_raise_error(&error);
}

void ext_append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *type_text(const tenon_value_info *value)
{
    bool is_list = value->container == TENON_SEQUENCE, has_keys = value->key_dtype != TENON_UNDEFINED;
    return PyUnicode_FromFormat(
        "%s%s%s%s%s%s%s", value->may_be_absent ? "optional(" : "", is_list ? "seq(" : "",
        has_keys ? "map(" : "", has_keys ? tenon_dtype_name(value->key_dtype) : "", has_keys ? "," : "",
        tenon_dtype_name(value->dtype), &")))"[3 - (value->may_be_absent != 0) - is_list - has_keys]);
}

PyObject *ext_describe_value(const tenon_value_info *value)
{
    PyObject *shape = PyList_New(0);
    for (int axis = 0; shape && axis < value->rank; axis++) {
        ext_append(&shape, value->shape[axis] >= 0   ? PyLong_FromLongLong(value->shape[axis])
                           : *value->dim_names[axis] ? ext_text(value->dim_names[axis])
                                                     : Py_NewRef(Py_None));
    }
    return shape ? Py_BuildValue("NNN", ext_text(value->name), type_text(value), shape) : NULL;
}

static PyObject *model_values(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule;
    int role;
    tenon_model *model = PyArg_ParseTuple(arguments, "Oi", &capsule, &role) ? ext_model(capsule) : NULL;
    PyObject *values = model ? PyList_New(0) : NULL;
    for (size_t i = 0; values && i < tenon_model_value_count(model, (tenon_role)role); i++)
        ext_append(&values, ext_describe_value(tenon_model_value(model, (tenon_role)role, i)));
    return values;
}

static PyObject *model_property(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule;
    const char *key;
    tenon_model *model = PyArg_ParseTuple(arguments, "Os", &capsule, &key) ? ext_model(capsule) : NULL;
    if (!model)
        return NULL;
    const char *value = tenon_model_property(model, key);
    return value ? ext_text(value) : ext_raise(TENON_INVALID_ARGUMENT, "models have no property \"%s\"", key);
}

static PyObject *model_metadata(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_model *model = ext_model(capsule);
    PyObject *entries = model ? PyList_New(0) : NULL;
    for (const tenon_option *entry = tenon_model_metadata(model); entries && entry->key; entry++)
        ext_append(&entries, Py_BuildValue("NN", ext_text(entry->key), ext_text(entry->value)));
    return entries;
}

/* ---- Devices ---- */

tenon_device *ext_device(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, DEVICE_CAPSULE);
}

static void free_device(PyObject *capsule)
{
    tenon_device_free(ext_device(capsule));
}

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *name;
    tenon_option options[2] = {{"threads", NULL}, {NULL, NULL}};
    if (!PyArg_ParseTuple(arguments, "sz", &name, &options[0].value))
        return NULL;
    tenon_device *device;
    tenon_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tenon_status status = tenon_device_open(name, options[0].value ? options : NULL, &device, &error);
    PyEval_RestoreThread(thread);
    if (status != TENON_OK)
        return ext_raise_error(&error);
    PyObject *capsule = PyCapsule_New(device, DEVICE_CAPSULE, free_device);
    if (!capsule)
        tenon_device_free(device);
    return capsule;
}

static PyObject *device_name(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    tenon_device *device = ext_device(capsule);
    return device ? ext_text(tenon_device_name(device)) : NULL;
}

/* ---- The module ---- */

static PyMethodDef functions[] = {
    {"load_model", load_model, METH_VARARGS, NULL},
    {"load_model_bytes", load_model_bytes, METH_VARARGS, NULL},
    {"model_values", model_values, METH_VARARGS, NULL},
    {"model_property", model_property, METH_VARARGS, NULL},
    {"model_metadata", model_metadata, METH_O, NULL},
    {"open_device", open_device, METH_VARARGS, NULL},
    {"device_name", device_name, METH_O, NULL},
    {"compile", ext_compile, METH_VARARGS, NULL},
    {"variant_count", ext_variant_count, METH_O, NULL},
    {"trim", ext_trim, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))ext_run, METH_FASTCALL, NULL},
    {"strings", ext_strings, METH_VARARGS, NULL},
    {"container", ext_container, METH_VARARGS, NULL},
    {"absent", ext_absent, METH_NOARGS, NULL},
    {"forward", ext_forward, METH_VARARGS, NULL},
    {"backward", ext_backward, METH_VARARGS, NULL},
    {"inspect", ext_inspect, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tenon._core", .m_size = -1,
                                 .m_methods = functions};

PyObject *ext_import(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    error_class_for_status = ext_import("tenon._errors", "for_status");
    PyObject *module = error_class_for_status && ext_set_up_arrays() && ext_set_up_pauses()
                           ? PyModule_Create(&definition)
                           : NULL;
    if (module && (PyModule_AddFunctions(module, ext_trainer_functions) != 0 ||
                   PyModule_AddFunctions(module, ext_explain_functions) != 0 ||
                   PyModule_AddStringConstant(module, "VERSION", tenon_version()) != 0 ||
                   PyModule_AddIntConstant(module, "INPUT", TENON_INPUT) != 0 ||
                   PyModule_AddIntConstant(module, "OPTIONAL_INPUT", TENON_OPTIONAL_INPUT) != 0 ||
                   PyModule_AddIntConstant(module, "OUTPUT", TENON_OUTPUT) != 0))
        Py_CLEAR(module);
    return module;
}
