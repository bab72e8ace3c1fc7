/* Strings and containers, which NumPy's buffers cannot carry. An input is described once, in a capsule that
 * keeps the Python objects alive. An output is copied. */
#include "extension.h"

#define VALUE_CAPSULE "tenon.value"

typedef struct value {
    tenon_tensor tensor;
    int64_t shape[EXT_MAX_RANK];
    PyObject *items; /* a tuple */
    ext_loan *loans; /* of a container's items */
} value;

/* ---- Inputs ---- */

static void free_value(PyObject *capsule)
{
    value *self = PyCapsule_GetPointer(capsule, VALUE_CAPSULE);
    for (Py_ssize_t i = 0; self->loans && i < PyTuple_Size(self->items); i++)
        PyBuffer_Release(&self->loans[i].buffer);
    Py_DECREF(self->items);
    PyMem_Free(self->loans);
    PyMem_Free(self->tensor.data);
    PyMem_Free(self);
}

/* A vector with a zeroed element for each of `items`. */
static PyObject *new_value(tenon_dtype dtype, PyObject *items, size_t element_size, value **out_self)
{
    value *self = *out_self = PyMem_Calloc(1, sizeof *self);
    PyObject *capsule = self ? PyCapsule_New(self, VALUE_CAPSULE, free_value) : PyErr_NoMemory();
    if (!capsule) {
        PyMem_Free(self);
        return NULL;
    }
    self->items = Py_NewRef(items);
    self->shape[0] = PyTuple_Size(items);
    self->tensor =
        (tenon_tensor){"", dtype, 1, self->shape, NULL, PyMem_Calloc((size_t)self->shape[0], element_size)};
    if (self->tensor.data)
        return capsule;
    Py_DECREF(capsule);
    return PyErr_NoMemory();
}

PyObject *ext_strings(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *items;
    ext_loan like = {0};
    tenon_tensor shaped = {"of strings"};
    if (!PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &items, &like.value))
        return NULL;
    ext_outcome outcome = ext_lend_array(&like, &shaped);
    bool fits = outcome == EXT_LENT && like.buffer.len == like.buffer.itemsize * PyTuple_Size(items);
    PyBuffer_Release(&like.buffer);
    if (!fits)
        return outcome == EXT_RAISED ? NULL
                                     : ext_raise(TENON_INTERNAL_ERROR, "strings do not fit their shape");
    value *self;
    PyObject *capsule = new_value(TENON_STRING, items, sizeof(char *), &self);
    for (Py_ssize_t i = 0; capsule && i < PyTuple_Size(items); i++) {
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(items, i), (char **)self->tensor.data + i, NULL) != 0)
            Py_CLEAR(capsule);
    }
    if (capsule) {
        self->tensor.rank = shaped.rank;
        memcpy(self->shape, like.shape, sizeof self->shape);
    }
    return capsule;
}

PyObject *ext_container(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *items;
    int is_map;
    value *self;
    PyObject *capsule =
        PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &items, &is_map)
            ? new_value(is_map ? TENON_MAP : TENON_SEQUENCE, items, sizeof(tenon_tensor), &self)
            : NULL;
    if (capsule && !(self->loans = PyMem_Calloc((size_t)self->shape[0], sizeof(ext_loan)))) {
        Py_DECREF(capsule);
        return PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; capsule && i < self->shape[0]; i++) {
        tenon_tensor *item = (tenon_tensor *)self->tensor.data + i;
        item->name = "in a container";
        self->loans[i].value = PyTuple_GetItem(items, i);
        ext_outcome outcome = ext_lend(&self->loans[i], item);
        if (outcome == EXT_NEEDS_CONVERSION)
            ext_raise(TENON_INVALID_ARGUMENT, "a container holds something that is not a plain array");
        if (outcome != EXT_LENT)
            Py_CLEAR(capsule);
    }
    return capsule;
}

PyObject *ext_absent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    value *self;
    PyObject *none = PyTuple_New(0), *capsule = none ? new_value(TENON_UNDEFINED, none, 1, &self) : NULL;
    Py_XDECREF(none);
    return capsule;
}

ext_outcome ext_lend(ext_loan *loan, tenon_tensor *tensor)
{
    if (!PyCapsule_CheckExact(loan->value))
        return ext_lend_array(loan, tensor);
    if (!PyCapsule_IsValid(loan->value, VALUE_CAPSULE))
        return ext_lend_dlpack(loan, tensor);
    const char *name = tensor->name;
    *tensor = ((const value *)PyCapsule_GetPointer(loan->value, VALUE_CAPSULE))->tensor;
    tensor->name = name;
    return EXT_LENT;
}

/* ---- Outputs ---- */

/* Calls a method of `object`, and drops the references to that and to `argument`, either of which may be
 * NULL. */
static PyObject *call_and_drop(PyObject *object, const char *method, PyObject *argument)
{
    PyObject *result = object && argument ? PyObject_CallMethod(object, method, "(O)", argument) : NULL;
    Py_XDECREF(object);
    Py_XDECREF(argument);
    return result;
}

static PyObject *copy_strings(const tenon_tensor *tensor)
{
    PyObject *list = PyList_New(0);
    for (Py_ssize_t i = 0, count = ext_element_count(tensor); list && i < count; i++)
        ext_append(&list, ext_text(((const char *const *)tensor->data)[i]));
    PyObject *make_array = list ? ext_import("numpy", "array") : NULL;
    PyObject *flat = make_array ? PyObject_CallFunction(make_array, "Os", list, "O") : NULL;
    Py_XDECREF(make_array);
    Py_XDECREF(list);
    return flat ? call_and_drop(flat, "reshape", ext_shape_tuple(tensor)) : NULL;
}

static PyObject *as_list(const tenon_tensor *vector)
{
    PyObject *array = ext_copy_value(vector),
             *list = array ? PyObject_CallMethod(array, "tolist", NULL) : NULL;
    Py_XDECREF(array);
    return list;
}

static PyObject *copy_map(const tenon_tensor *pair)
{
    PyObject *keys = as_list(&pair[0]), *values = keys ? as_list(&pair[1]) : NULL;
    PyObject *map = values ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; map && i < PyList_Size(keys); i++) {
        if (PyDict_SetItem(map, PyList_GetItem(keys, i), PyList_GetItem(values, i)) != 0)
            Py_CLEAR(map);
    }
    Py_XDECREF(keys);
    Py_XDECREF(values);
    return map;
}

PyObject *ext_copy_value(const tenon_tensor *tensor)
{
    if (tensor->dtype == TENON_STRING)
        return copy_strings(tensor);
    if (tensor->dtype == TENON_MAP)
        return copy_map(tensor->data);
    if (tensor->dtype != TENON_SEQUENCE) {
        Py_ssize_t bytes = ext_element_count(tensor) * (Py_ssize_t)tenon_dtype_size(tensor->dtype);
        return ext_array_over(tensor, PyByteArray_FromStringAndSize(tensor->data, bytes));
    }
    PyObject *list = PyList_New(0);
    for (int64_t i = 0; list && i < tensor->shape[0]; i++)
        ext_append(&list, ext_copy_value((const tenon_tensor *)tensor->data + i));
    return list;
}
