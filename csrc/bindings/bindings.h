// The parts of kvdecode._core. kvdecode/_core.pyi describes them.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/gil.h"
#include "device/device.h"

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

void bind_devices(py::module_& module);
void bind_exports(py::module_& module);
void bind_runners(py::module_& module);
void bind_sampling(py::module_& module);
void bind_sessions(py::module_& module);

}  // namespace kvd
