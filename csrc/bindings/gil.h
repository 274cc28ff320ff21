// Running native code without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <exception>
#include <optional>
#include <thread>

namespace kvd {

// When the interpreter exits, Python before 3.14 ends a daemon thread by unwinding it as it asks
// for the GIL. Our callers' destructors would then drop references without it, so the thread stays
// here.
inline void take_gil(PyThreadState* state) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      while (armed) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } trap;
  PyEval_RestoreThread(state);
  trap.armed = false;
}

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
  take_gil(state);
  if (!result) std::rethrow_exception(error);
  return std::move(*result);
}

}  // namespace kvd
