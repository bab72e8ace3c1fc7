/* What the files of the extension module tenon._core share. _core.pyi describes its functions.
 *
 * It uses Python's stable ABI and no NumPy C API, so one build serves every later Python and NumPy. */
#ifndef TN_PYTHON_EXTENSION_H
#define TN_PYTHON_EXTENSION_H

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tenon/tenon.h"

/* The most axes that Tenon takes. */
#define EXT_MAX_RANK 16

/* ---- module.c ---- */

/* Each sets the subclass of tenon.Error that goes with the status, and returns NULL. The format is
 * PyUnicode_FromFormat's. */
void *ext_raise(tenon_status status, const char *format, ...);
void *ext_raise_error(const tenon_error *error);

/* Text from a model. Bytes that are not UTF-8 survive the trip back through ext_name_bytes(). */
PyObject *ext_text(const char *text);

/* The bytes of a name, which live as long as the new reference `*out_holder`; or NULL, having raised. */
const char *ext_name_bytes(PyObject *name, PyObject **out_holder);

/* Appends `item` and drops the caller's reference to it. If anything failed, clears `*list`. */
void ext_append(PyObject **list, PyObject *item);

/* A tuple of the name, the type and the shape. The type is as in "float32" or
 * "optional(seq(map(string,float32)))". */
PyObject *ext_describe_value(const tenon_value_info *value);

/* `from module_name import name`, as a new reference. */
PyObject *ext_import(const char *module_name, const char *name);

/* What a capsule from load_model() or open_device() holds; or NULL, having raised. */
tenon_model *ext_model(PyObject *capsule);
tenon_device *ext_device(PyObject *capsule);

/* ---- pause.c ---- */

/* One call that is made without the GIL. The caller sets the first two fields, and zeroes the rest. */
typedef struct ext_pause {
    const char *stop; /* NULL, or a byte that any thread may set to cancel the call */

    /* A handler of the user's might use the very object that is busy, so it waits until the call is over. */
    bool puts_off_handlers;

    PyThreadState *thread;
    int64_t next_look;
    bool has_raised;
} ext_pause;

bool ext_set_up_pauses(void);

/* If a signal cancels the call between these, its exception is set, and ext_raise_error() keeps it. */
void ext_pause_python(ext_pause *pause);
void ext_resume_python(ext_pause *pause);

/* ---- program.c ---- */

typedef struct ext_worker {
    tenon_context *context;
    struct ext_worker *next;
} ext_worker;

typedef struct ext_session {
    tenon_program *program;
    ext_worker *idle; /* guarded by the GIL; the last one used comes first, since its workspace is warm */
} ext_session;

/* These give NULL, having raised, if they fail. */
ext_session *ext_open_session(PyObject *capsule);
ext_worker *ext_take_worker(ext_session *session);

void ext_give_back_worker(ext_session *session, ext_worker *worker);

/* From a tuple of pairs of bytes, which keeps the strings alive. Free the result with PyMem_Free(). */
tenon_option *ext_read_options(PyObject *pairs);

/* Reads the arguments of a call that compiles: a model, a device and such a tuple. Gives the options; or
 * NULL, having raised. */
tenon_option *ext_read_compile_arguments(PyObject *arguments, tenon_model **out_model,
                                         tenon_device **out_device);

/* Takes over the text of a compiler's stage, in which bytes that are not UTF-8 become escapes. */
PyObject *ext_stage_text(char *text);

/* Passes on a call's warning and its error. Returns false if that raised. */
bool ext_report(const ext_worker *worker, tenon_status status, const tenon_error *error);

PyObject *ext_compile(PyObject *module, PyObject *arguments);
PyObject *ext_variant_count(PyObject *module, PyObject *capsule);
PyObject *ext_trim(PyObject *module, PyObject *arguments);
PyObject *ext_run(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ext_inspect(PyObject *module, PyObject *arguments);

/* ---- gradients.c ---- */

PyObject *ext_forward(PyObject *module, PyObject *arguments);
PyObject *ext_backward(PyObject *module, PyObject *arguments);

/* ---- trainer.c and explain.c ---- */

extern PyMethodDef ext_trainer_functions[], ext_explain_functions[];

/* ---- arrays.c ---- */

/* An input that is lent to Tenon for one call. */
typedef struct ext_loan {
    PyObject *name_holder;
    PyObject *value;
    Py_buffer buffer; /* `obj` is NULL unless the value is an array */
    int64_t shape[EXT_MAX_RANK], strides[EXT_MAX_RANK];
} ext_loan;

typedef enum ext_outcome { EXT_LENT, EXT_NEEDS_CONVERSION, EXT_RAISED } ext_outcome;

bool ext_set_up_arrays(void);

/* Returns false, having raised, if an input has too many axes. */
bool ext_set_rank(tenon_tensor *tensor, int rank);

/* Describes a NumPy array in `tensor`, if Tenon can read it where it lies. */
ext_outcome ext_lend_array(ext_loan *loan, tenon_tensor *tensor);

/* These take over an output, even if they fail: one gives an object that frees it when it dies, after
 * calling `before_free` unless that is None, and the other gives a NumPy array over such an object. */
PyObject *ext_own_tensor(tenon_tensor *tensor, PyObject *before_free);
PyObject *ext_wrap_as_array(tenon_tensor *tensor);

/* A NumPy array like `tensor` over a buffer, whose reference it takes over. That may be NULL, having raised.
 */
PyObject *ext_array_over(const tenon_tensor *tensor, PyObject *memory);

PyObject *ext_shape_tuple(const tenon_tensor *tensor);
Py_ssize_t ext_element_count(const tenon_tensor *tensor);

/* The tensor inside the object that ext_own_tensor() gave. */
const tenon_tensor *ext_owned_tensor(PyObject *owner);

/* ---- dlpack.c ---- */

/* Describes the tensor in a DLPack capsule, which stays unconsumed and so frees it when it dies. */
ext_outcome ext_lend_dlpack(ext_loan *loan, tenon_tensor *tensor);

/* Takes over an output, even if it fails, and gives a DLPack capsule. */
PyObject *ext_wrap_as_dlpack(tenon_tensor *tensor, PyObject *before_free);

/* ---- values.c: strings and containers ---- */

PyObject *ext_strings(PyObject *module, PyObject *arguments);
PyObject *ext_container(PyObject *module, PyObject *arguments);
PyObject *ext_absent(PyObject *module, PyObject *arguments);

/* Describes the value of a loan, whether that is an array, a DLPack capsule, or what one of those made. */
ext_outcome ext_lend(ext_loan *loan, tenon_tensor *tensor);

/* A copy of a host tensor of any type: an array, a list for a sequence, or a dict for a map. */
PyObject *ext_copy_value(const tenon_tensor *tensor);

/* ---- call.c ---- */

/* The tensors of one call, and the Python objects that keep them valid. */
typedef struct ext_call {
    size_t input_count, output_count;
    tenon_tensor *inputs, *outputs;
    ext_loan *loans;
    PyObject **output_name_holders;
} ext_call;

/* Where a run's work and outputs go, from a _tensors.Placement or None. */
typedef struct ext_placement {
    void *stream;
    tenon_memory memory;
    int as_dlpack;
    PyObject *before_free;
} ext_placement;

bool ext_read_placement(PyObject *tuple, ext_placement *place);

/* `names` is a tuple, or NULL. Call ext_free_call() whatever the outcome. */
ext_outcome ext_prepare_call(ext_call *job, PyObject *feed, PyObject *names, tenon_memory memory);
void ext_free_call(ext_call *job);

/* The same for a feed that Python has converted already. Returns false, having raised, unless it is lent. */
bool ext_prepare_converted_call(ext_call *job, PyObject *feed, PyObject *names, tenon_memory memory);

/* Takes over the outputs, and gives a list of them, with None for those that were not made. */
PyObject *ext_wrap_outputs(ext_call *job, const ext_placement *place);

#endif
