// The parts of kvdecode._core. kvdecode/_core.pyi describes them.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/gil.h"

namespace kvd {

namespace py = pybind11;

void bind_exports(py::module_& module);
void bind_sampling(py::module_& module);

}  // namespace kvd
