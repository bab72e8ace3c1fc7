/* Letting go of the GIL for a long call, which Ctrl-C or RunOptions.terminate may still end.
 *
 * Python runs signal handlers only on its main thread, and only with the GIL. So the cancel check of that
 * thread takes the GIL back now and then. */
#include "extension.h"

#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Getting the GIL from a busy thread takes 5 ms, which is then a small part of the call's time. */
#define MILLISECONDS_BETWEEN_LOOKS 100

/* Those of `_signal`. The wrappers in `signal` are Python code, which would itself run the handlers. */
static PyObject *get_handler, *default_handler;

bool ext_set_up_pauses(void)
{
    return (get_handler = ext_import("_signal", "getsignal")) &&
           (default_handler = ext_import("_signal", "default_int_handler"));
}

static int64_t milliseconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Raises KeyboardInterrupt, and runs no code of the user's. */
static void look_for_plain_interrupt(void)
{
    PyObject *handler = PyObject_CallFunction(get_handler, "i", SIGINT);
    if (handler == default_handler && PyOS_InterruptOccurred())
        PyErr_SetNone(PyExc_KeyboardInterrupt);
    Py_XDECREF(handler);
}

static void look_for_signals(ext_pause *pause)
{
    PyEval_RestoreThread(pause->thread);
    if (pause->puts_off_handlers)
        look_for_plain_interrupt();
    else
        PyErr_CheckSignals();
    pause->has_raised = PyErr_Occurred() != NULL;
    pause->thread = PyEval_SaveThread();
}

static int is_cancelled(void *closure)
{
    ext_pause *pause = closure;
    if (pause->has_raised || (pause->stop && __atomic_load_n(pause->stop, __ATOMIC_RELAXED)))
        return true;
    int64_t now = milliseconds_now();
    if (now < pause->next_look)
        return false;
    if (pause->next_look && syscall(SYS_gettid) == getpid())
        look_for_signals(pause);
    pause->next_look = now + MILLISECONDS_BETWEEN_LOOKS;
    return pause->has_raised;
}

void ext_pause_python(ext_pause *pause)
{
    pause->thread = PyEval_SaveThread();
    tenon_set_cancel_check(is_cancelled, pause);
}

void ext_resume_python(ext_pause *pause)
{
    tenon_set_cancel_check(NULL, NULL);
    PyEval_RestoreThread(pause->thread);
}
