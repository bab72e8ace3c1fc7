/* DLPack tensors in and out. The structs below follow the layout that the DLPack standard fixes. */
#include "extension.h"

#define PLAIN_CAPSULE "dltensor"
#define VERSIONED_CAPSULE "dltensor_versioned"

enum { ON_CPU = 1, ON_CUDA = 2, ON_CUDA_PINNED_HOST = 3, ON_CUDA_MANAGED = 13 };
enum { SIGNED = 0, UNSIGNED = 1, FLOAT = 2, BFLOAT = 4, BOOLEAN = 6 };
enum { E4M3FN = 10, E4M3FNUZ = 11, E5M2 = 12, E5M2FNUZ = 13, E8M0FNU = 14 };

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_plain {
    dl_tensor tensor;
    void *manager;
    void (*deleter)(struct dl_plain *self);
} dl_plain;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

static uint8_t type_code(tenon_dtype dtype)
{
    switch (dtype) {
    case TENON_FLOAT16:
    case TENON_FLOAT32:
    case TENON_FLOAT64: return FLOAT;
    case TENON_BFLOAT16: return BFLOAT;
    case TENON_BOOL: return BOOLEAN;
    case TENON_INT8:
    case TENON_INT16:
    case TENON_INT32:
    case TENON_INT64: return SIGNED;
    case TENON_FLOAT8_E4M3FN: return E4M3FN;
    case TENON_FLOAT8_E4M3FNUZ: return E4M3FNUZ;
    case TENON_FLOAT8_E5M2: return E5M2;
    case TENON_FLOAT8_E5M2FNUZ: return E5M2FNUZ;
    case TENON_FLOAT8_E8M0FNU: return E8M0FNU;
    default: return UNSIGNED; /* a narrower type leaves as its bits, in a uint8 */
    }
}

/* ---- Inputs ---- */

static tenon_dtype dtype_of(const dl_tensor *lent)
{
    for (tenon_dtype dtype = 0; dtype <= TENON_FLOAT8_E8M0FNU && lent->lanes == 1; dtype++) {
        size_t bits = 8 * tenon_dtype_size(dtype);
        if (bits && dtype != TENON_STRING && bits == lent->bits && type_code(dtype) == lent->type_code)
            return dtype;
    }
    return TENON_UNDEFINED;
}

static const dl_tensor *open_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, PLAIN_CAPSULE))
        return &((dl_plain *)PyCapsule_GetPointer(capsule, PLAIN_CAPSULE))->tensor;
    if (!PyCapsule_IsValid(capsule, VERSIONED_CAPSULE))
        return NULL;
    dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED_CAPSULE);
    return managed->major == 1 ? &managed->tensor : NULL;
}

static ext_outcome refuse(const tenon_tensor *tensor, const char *cause)
{
    ext_raise(TENON_INVALID_ARGUMENT, "input \"%s\" %s", tensor->name, cause);
    return EXT_RAISED;
}

ext_outcome ext_lend_dlpack(ext_loan *loan, tenon_tensor *tensor)
{
    const dl_tensor *lent = open_capsule(loan->value);
    if (!lent)
        return refuse(tensor,
                      "is not an unused DLPack capsule of version 1 or older; pass the tensor itself");
    tensor->dtype = dtype_of(lent);
    if (tensor->dtype == TENON_UNDEFINED)
        return refuse(tensor, "has an element type that Tenon does not compute with; convert it first");
    if (lent->device_type == ON_CUDA || lent->device_type == ON_CUDA_MANAGED) {
        tensor->memory = TENON_MEMORY_CUDA;
        tensor->device_index = lent->device_index;
    } else if (lent->device_type != ON_CPU && lent->device_type != ON_CUDA_PINNED_HOST) {
        return refuse(tensor, "is neither on the host nor on a CUDA device; move it to one of those");
    }
    tensor->data = (void *)((uintptr_t)lent->data + lent->byte_offset);
    if (!ext_set_rank(tensor, lent->rank))
        return EXT_RAISED;
    /* The producer may reshape its tensor while the run has let go of the GIL. */
    for (int axis = 0; axis < lent->rank; axis++) {
        loan->shape[axis] = lent->shape[axis];
        loan->strides[axis] = lent->strides ? lent->strides[axis] : 0;
    }
    tensor->shape = loan->shape;
    tensor->strides = lent->strides ? loan->strides : NULL;
    return EXT_LENT;
}

/* ---- Outputs ---- */

typedef struct exported {
    dl_plain managed;
    int64_t strides[EXT_MAX_RANK];
} exported;

/* The consumer may call this from any thread, even after Python has shut down. */
static void delete_exported(dl_plain *managed)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->manager);
        PyGILState_Release(state);
    }
    free(managed);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void free_unless_consumed(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, PLAIN_CAPSULE))
        delete_exported(PyCapsule_GetPointer(capsule, PLAIN_CAPSULE));
}

PyObject *ext_wrap_as_dlpack(tenon_tensor *output, PyObject *before_free)
{
    PyObject *owner = ext_own_tensor(output, before_free);
    exported *result = owner ? malloc(sizeof *result) : NULL;
    if (!result) {
        Py_XDECREF(owner);
        return PyErr_NoMemory();
    }
    const tenon_tensor *tensor = ext_owned_tensor(owner);
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        result->strides[axis] = stride;
        stride *= tensor->shape[axis] ? tensor->shape[axis] : 1;
    }
    bool on_gpu = tensor->memory == TENON_MEMORY_CUDA;
    result->managed = (dl_plain){
        .tensor = {.data = tensor->data,
                   .device_type = on_gpu ? ON_CUDA : ON_CPU,
                   .device_index = on_gpu ? tensor->device_index : 0,
                   .rank = tensor->rank,
                   .type_code = type_code(tensor->dtype),
                   .bits = (uint8_t)(8 * tenon_dtype_size(tensor->dtype)),
                   .lanes = 1,
                   .shape = tensor->shape,
                   .strides = result->strides},
        .manager = owner,
        .deleter = delete_exported,
    };
    PyObject *capsule = PyCapsule_New(&result->managed, PLAIN_CAPSULE, free_unless_consumed);
    if (!capsule)
        delete_exported(&result->managed);
    return capsule;
}
