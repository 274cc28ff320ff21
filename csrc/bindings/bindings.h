// The parts of kvdecode._core. kvdecode/_core.pyi describes them.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/gil.h"
#include "runner/signature.h"

namespace kvd {

namespace py = pybind11;

// Calls `body` on the device's thread, without the GIL.
template <class Body>
auto on_device(Device& device, Body body) {
  return without_gil([&] {
    decltype(body()) result{};
    device.perform([&] { result = body(); });
    return result;
  });
}

using Sessions = std::vector<std::shared_ptr<Graph>>;
// The sessions are those of its call and, if it has one, of its start.
signature::Signature to_signature(py::handle given, const Sessions& sessions);

void bind_devices(py::module_& module);
void bind_runners(py::module_& module);
void bind_sampling(py::module_& module);
void bind_sessions(py::module_& module);

}  // namespace kvd
