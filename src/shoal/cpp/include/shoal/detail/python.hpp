// Starting and calling the Python interpreter. The GIL is held only inside `call_with_gil`, because shoal's
// threads need it between calls.
#pragma once

#ifndef SHOAL_PYTHON
#error "Use CMake's shoal_add_executable or shoal::shoal, or compile with the flags that `shoal config --cflags` prints."
#endif

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>
#include <mutex>
#include <shoal/errors.hpp>

namespace shoal::detail {

// Throws a C++ exception that holds no Python object, so that it may be caught and stored without the GIL.
[[noreturn]] inline void throw_translated(const py::error_already_set& error) {
  const std::string text = py::str(error.value());
  if (error.matches(PyExc_TypeError) || error.matches(PyExc_ValueError)) throw std::invalid_argument(text);
  if (!py::hasattr(error.value(), "ranks")) throw Error(error.what());  // Not a shoal.Error: add the traceback.

  const auto ranks = error.value().attr("ranks").cast<std::vector<int>>();
  const auto errors = py::module_::import("shoal.core.errors");
  if (error.matches(errors.attr("RankDied"))) throw RankDied(text, ranks);
  if (error.matches(errors.attr("RankStalled"))) throw RankStalled(text, ranks);
  if (error.matches(errors.attr("CallMismatch"))) throw CallMismatch(text, ranks);
  if (error.matches(errors.attr("Deadlock"))) throw Deadlock(text, ranks);
  throw Error(text, ranks);
}

template <typename Function>
auto call_with_gil(Function function) {
  py::gil_scoped_acquire gil;
  try {
    return function();
  } catch (const py::error_already_set& error) {
    throw_translated(error);
  }
}

// Calls a function of shoal/cpp/embedded.py. The caller holds the GIL.
template <typename... Arguments>
py::object call_embedded(const char* name, const Arguments&... arguments) {
  return py::module_::import("shoal.cpp.embedded").attr(name)(arguments...);
}

// A Python object that any thread may call or destroy without holding the GIL.
class Object {
 public:
  explicit Object(py::object object) : object_(object.release().ptr()) {}
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  ~Object() {
    if (Py_IsInitialized()) call_with_gil([&] { Py_DECREF(object_); });
  }

  py::handle handle() const { return object_; }

  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return call_with_gil([&] { return handle().attr(method)(arguments...).template cast<Result>(); });
  }

 private:
  PyObject* object_;
};

inline void check_status(const PyStatus& status) {
  if (PyStatus_Exception(status)) {
    throw Error(std::string("shoal could not start Python: ") + (status.err_msg ? status.err_msg : "it exited"));
  }
}

// Starts Python as the environment's own executable would, but does not change the locale, signals or stdio.
inline void initialize_python() {
  PyPreConfig preconfig;
  PyPreConfig_InitPythonConfig(&preconfig);
  preconfig.configure_locale = 0;
  preconfig.utf8_mode = 1;
  check_status(Py_PreInitialize(&preconfig));

  static constexpr unsigned char executable[] = {SHOAL_PYTHON, 0};
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = config.configure_c_stdio = config.buffered_stdio = 0;
  auto status = PyConfig_SetBytesString(&config, &config.program_name, reinterpret_cast<const char*>(executable));
  if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  check_status(status);
  PyEval_SaveThread();
}

// Python's exit handlers finish the pending calls and stop shoal's threads. The interpreter itself is never
// finalized: static tensors, works and groups may still hold Python objects.
inline void run_exit_handlers() {
  call_with_gil([] { py::module_::import("atexit").attr("_run_exitfuncs")(); });
}

// Embeds Python, unless the launcher of shoal_add_executable has started it. Does nothing in a program that has started
// Python itself, because that program also finalizes Python.
inline void start_python() {
  static std::once_flag once;
  std::call_once(once, [] {
    const bool is_embedded = !Py_IsInitialized();
    if (is_embedded) initialize_python();
    call_with_gil([&] {
      const auto program = py::module_::import("shoal.cpp.program");
      if (is_embedded) program.attr("configure_signals")();
      if (!is_embedded && !program.attr("is_launched").cast<bool>()) return;
      py::module_::import("torch");  // before std::atexit, so the handler runs before torch's static destructors
      std::atexit(run_exit_handlers);
    });
  });
}

}  // namespace shoal::detail
