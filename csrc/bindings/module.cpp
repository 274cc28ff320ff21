// kvdecode._core: its entry point, and its errors as Python's.
#include <array>

#include "base/bandwidth.h"
#include "base/names.h"
#include "base/truncation.h"
#include "bindings/bindings.h"
#include "kernels/attention.h"
#include "kernels/table.h"

namespace kvd {
namespace {

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    constexpr std::array names{"ModelError", "RequestError", "DeviceError"};
    const auto type =
        py::module_::import("kvdecode.errors").attr(names.at(static_cast<size_t>(error.fault())));
    // A message may quote a damaged file.
    py::set_error(type, py::bytes(error.what()).attr("decode")("utf-8", "replace"));
  }
}

double arithmetic_peak(size_t threads, const std::string& name) {
  constexpr Index rounds = 1 << 16;
  const auto kind =
      static_cast<Arithmetic>(place_of("arithmetic", name, {"fp32", "int16", "int8"}));
  return peak_rate(threads, [&] { return static_cast<double>(kernels().exercise(kind, rounds)); });
}

}  // namespace
}  // namespace kvd

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception_translator(kvd::translate);
  module.attr("PAGE_TOKENS") = kvd::kPageTokens;
  module.def("load_ort", kvd::ort::load);
  module.def("instruction_sets", kvd::instruction_sets);
  module.def("instruction_set", [] { return kvd::kernels().name; });
  module.def("has_fast_words", [] { return kvd::kernels().has_fast_words; });
  module.def("choose_instruction_set", kvd::choose_instruction_set);
  module.def("read_bandwidth", kvd::read_bandwidth);
  module.def("arithmetic_peak", kvd::arithmetic_peak);
  pybind11::class_<kvd::TruncationTrap>(module, "TruncationTrap")
      .def(pybind11::init<const std::vector<std::filesystem::path>&>())
      .def_property_readonly("fired", &kvd::TruncationTrap::fired);
  kvd::bind_sampling(module);
  kvd::bind_devices(module);
  kvd::bind_sessions(module);
  kvd::bind_runners(module);
}
