// For a framework that cannot carry an exception out of its hooks.
#include "python/native/conversions.h"

namespace blockmap::python {
namespace {

int RaiseAgain(void* exception) {
  const nb::object error = nb::steal(static_cast<PyObject*>(exception));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  return -1;
}

// Python code could not do this, since a signal's handler runs on entering it, before any `try`.
// Pending calls run on the main thread, when that next executes Python code. If that is another of
// these hooks, the exception is put off again.
void CallPuttingOffErrors(const nb::callable& hook, unsigned long main_thread,
                          const nb::args& arguments) {
  try {
    hook(*arguments);
  } catch (const nb::python_error& error) {
    if (PyThread_get_thread_ident() != main_thread) throw;
    if (Py_AddPendingCall(RaiseAgain, error.value().ptr()) != 0) throw;
    error.value().inc_ref();
  }
}

}  // namespace

void AddHooks(nb::module_& module) { module.def("call_putting_off_errors", CallPuttingOffErrors); }

}  // namespace blockmap::python
