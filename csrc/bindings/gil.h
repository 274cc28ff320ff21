// Running native code without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <optional>

namespace kvd {

// When the interpreter exits, Python ends a daemon thread by unwinding it as it asks for the GIL.
// From a destructor, as in pybind11's own guard, that would abort the process.
template <class Body>
auto without_gil(Body body) {
  std::optional<decltype(body())> result;
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    result.emplace(body());
  } catch (...) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (!result) std::rethrow_exception(error);
  return std::move(*result);
}

}  // namespace kvd
