/* NumPy arrays in and out, through the buffer protocol and with no copies. */
#include "extension.h"

#define DTYPE_LIMIT (TENON_INT2 + 1)

static PyObject *array_type;          /* numpy.ndarray */
static PyObject *dtypes[DTYPE_LIMIT]; /* NumPy's type for each of Tenon's, or NULL */
static PyObject *dtype_numbers;       /* a dict from those to Tenon's numbers */
static PyObject *dtype_attribute;     /* the string "dtype" */
static PyTypeObject *owner_type;

/* ---- Inputs ---- */

/* Buffers cannot spell bfloat16, so the type is asked of the array. One in the other byte order, like any
 * other type that Tenon lacks, gives TENON_UNDEFINED. */
static tenon_dtype dtype_of(PyObject *array)
{
    PyObject *dtype = PyObject_GetAttr(array, dtype_attribute);
    PyObject *number = dtype ? PyDict_GetItem(dtype_numbers, dtype) : NULL;
    Py_XDECREF(dtype);
    return number ? (tenon_dtype)PyLong_AsLong(number) : TENON_UNDEFINED;
}

ext_outcome ext_lend_array(ext_loan *loan, tenon_tensor *tensor)
{
    if (!PyObject_TypeCheck(loan->value, (PyTypeObject *)array_type))
        return EXT_NEEDS_CONVERSION;
    tensor->dtype = dtype_of(loan->value);
    if (tensor->dtype == TENON_UNDEFINED)
        return PyErr_Occurred() ? EXT_RAISED : EXT_NEEDS_CONVERSION;
    Py_buffer *buffer = &loan->buffer;
    if (PyObject_GetBuffer(loan->value, buffer, PyBUF_STRIDES) != 0)
        return EXT_RAISED;
    if (!ext_set_rank(tensor, buffer->ndim))
        return EXT_RAISED;

    Py_ssize_t size = (Py_ssize_t)tenon_dtype_size(tensor->dtype);
    /* A field of a structured array may have strides that are not whole elements. */
    bool whole = buffer->itemsize == size;
    for (int axis = 0; axis < buffer->ndim; axis++) {
        loan->shape[axis] = buffer->shape[axis];
        loan->strides[axis] = buffer->strides[axis] / size;
        whole &= buffer->strides[axis] % size == 0;
    }
    tensor->shape = loan->shape;
    tensor->strides = loan->strides;
    tensor->data = buffer->buf;
    return whole ? EXT_LENT : EXT_NEEDS_CONVERSION;
}

bool ext_set_rank(tenon_tensor *tensor, int rank)
{
    tensor->rank = rank;
    if (rank >= 0 && rank <= EXT_MAX_RANK)
        return true;
    ext_raise(TENON_INVALID_ARGUMENT, "input \"%s\" has %d axes, and Tenon takes at most %d", tensor->name,
              rank, EXT_MAX_RANK);
    return false;
}

/* ---- Outputs ---- */

typedef struct owner {
    PyObject base;
    tenon_tensor tensor;
    PyObject *before_free;
} owner;

static void call_before_free(PyObject *function)
{
    /* An object may die while an exception is on its way up. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result)
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

static void free_owner(PyObject *object)
{
    owner *self = (owner *)object;
    if (self->before_free != Py_None)
        call_before_free(self->before_free);
    Py_DECREF(self->before_free);
    tenon_tensor_free(&self->tensor);
    PyObject_Free(self);
    Py_DECREF(owner_type);
}

Py_ssize_t ext_element_count(const tenon_tensor *tensor)
{
    Py_ssize_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

static int get_buffer(PyObject *object, Py_buffer *buffer, int flags)
{
    static max_align_t no_elements;
    const tenon_tensor *tensor = ext_owned_tensor(object);
    Py_ssize_t bytes = ext_element_count(tensor) * (Py_ssize_t)tenon_dtype_size(tensor->dtype);
    return PyBuffer_FillInfo(buffer, object, bytes ? tensor->data : &no_elements, bytes, false, flags);
}

const tenon_tensor *ext_owned_tensor(PyObject *object)
{
    return &((owner *)object)->tensor;
}

PyObject *ext_own_tensor(tenon_tensor *tensor, PyObject *before_free)
{
    owner *self = PyObject_New(owner, owner_type);
    if (!self) {
        tenon_tensor_free(tensor);
        return NULL;
    }
    self->tensor = *tensor;
    self->before_free = Py_NewRef(before_free);
    *tensor = (tenon_tensor){0};
    return &self->base;
}

PyObject *ext_shape_tuple(const tenon_tensor *tensor)
{
    PyObject *shape = PyTuple_New(tensor->rank);
    for (int axis = 0; shape && axis < tensor->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(tensor->shape[axis]);
        if (!size || PyTuple_SetItem(shape, axis, size) != 0)
            Py_CLEAR(shape);
    }
    return shape;
}

PyObject *ext_array_over(const tenon_tensor *tensor, PyObject *memory)
{
    PyObject *shape = memory ? ext_shape_tuple(tensor) : NULL;
    PyObject *array =
        shape ? PyObject_CallFunctionObjArgs(array_type, shape, dtypes[tensor->dtype], memory, NULL) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(memory);
    return array;
}

PyObject *ext_wrap_as_array(tenon_tensor *tensor)
{
    PyObject *memory = ext_own_tensor(tensor, Py_None);
    return memory ? ext_array_over(ext_owned_tensor(memory), memory) : NULL;
}

/* ---- Setting up ---- */

static bool add_dtype(PyObject *make_dtype, tenon_dtype dtype)
{
    const char *name = tenon_dtype_name(dtype);
    PyObject *scalar_type =
        ext_import(dtype >= TENON_BFLOAT16 ? "ml_dtypes" : "numpy", dtype == TENON_BOOL ? "bool_" : name);
    dtypes[dtype] = scalar_type ? PyObject_CallFunctionObjArgs(make_dtype, scalar_type, NULL) : NULL;
    PyObject *number = dtypes[dtype] ? PyLong_FromLong(dtype) : NULL;
    bool added = number && PyDict_SetItem(dtype_numbers, dtypes[dtype], number) == 0;
    Py_XDECREF(number);
    Py_XDECREF(scalar_type);
    return added;
}

bool ext_set_up_arrays(void)
{
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, (void *)free_owner}, {Py_bf_getbuffer, (void *)get_buffer}, {0, NULL}};
    static PyType_Spec owner_spec = {"tenon._core.Memory", sizeof(owner), 0,
                                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    bool ready = (owner_type = (PyTypeObject *)PyType_FromSpec(&owner_spec)) &&
                 (array_type = ext_import("numpy", "ndarray")) && (dtype_numbers = PyDict_New()) &&
                 (dtype_attribute = PyUnicode_InternFromString("dtype"));
    PyObject *make_dtype = ready ? ext_import("numpy", "dtype") : NULL;
    ready = make_dtype != NULL;
    for (tenon_dtype dtype = 0; ready && dtype < DTYPE_LIMIT; dtype++)
        ready = tenon_dtype_size(dtype) == 0 || dtype == TENON_STRING || add_dtype(make_dtype, dtype);
    Py_XDECREF(make_dtype);
    return ready;
}
