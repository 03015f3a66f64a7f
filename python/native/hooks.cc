// Uses of the interpreter's pending calls, which run on the main thread between two instructions.
#include <mutex>

#include "python/native/conversions.h"

namespace blockmap::python {
namespace {

int RaiseAgain(void* exception) {
  const nb::object error = nb::steal(static_cast<PyObject*>(exception));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  return -1;
}

// For a framework that cannot carry an exception out of its hooks.
//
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

std::mutex main_thread_gate;
bool is_wait_at_gate_pending = false;  // The GIL guards it.

int WaitAtGate(void* /*unused*/) {
  // The gate may have been closed again by the time that this thread has the GIL back.
  while (!main_thread_gate.try_lock()) {
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(main_thread_gate);
  }
  main_thread_gate.unlock();
  is_wait_at_gate_pending = false;
  return 0;
}

// The main thread may finish the native call that it is in, but runs no Python code meanwhile.
void CallWithMainThreadHeld(const nb::callable& call) {
  const std::lock_guard lock(main_thread_gate);
  is_wait_at_gate_pending = is_wait_at_gate_pending || Py_AddPendingCall(WaitAtGate, nullptr) == 0;
  if (is_wait_at_gate_pending) call();
}

}  // namespace

void AddHooks(nb::module_& module) {
  module.def("call_putting_off_errors", CallPuttingOffErrors);
  module.def("call_with_main_thread_held", CallWithMainThreadHeld);
}

}  // namespace blockmap::python
