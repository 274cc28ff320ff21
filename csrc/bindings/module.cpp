// kvdecode._core: errors and the paged runner.
#include <pybind11/native_enum.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "kernels/table.h"
#include "runner/paged.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using Logits = py::array_t<float, py::array::c_style>;
using RowTuple = std::tuple<std::vector<int32_t>, Index, std::vector<int32_t>, Index, Sampler*>;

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

std::vector<int32_t> step(Runner& runner, std::vector<RowTuple> tuples) {
  std::vector<Row> rows;
  rows.reserve(tuples.size());
  for (auto& [tokens, position, pages, results, sampler] : tuples) {
    rows.push_back({std::move(tokens), position, std::move(pages), results, sampler});
  }
  return without_gil([&] { return runner.step(rows); });
}

void bind_graphs(py::module_& module) {
  py::native_enum<ort::Type>(module, "Type", "enum.Enum")
      .value("float32", ort::Type::float32)
      .value("float16", ort::Type::float16)
      .finalize();
  py::class_<ort::SessionSettings>(module, "SessionSettings")
      .def(py::init([](const py::object& graph, int threads, bool optimize,
                       std::map<std::string, std::string> config) {
             using ort::Optimization;
             ort::SessionSettings settings{
                 {}, threads, optimize ? Optimization::all : Optimization::none, std::move(config)};
             if (py::isinstance<py::bytes>(graph)) {
               settings.graph = graph.cast<std::string>();
             } else {
               settings.graph = graph.cast<std::filesystem::path>();
             }
             return settings;
           }),
           "graph"_a, "threads"_a, "optimize"_a = false, "config"_a = py::dict());
  py::class_<CacheSpec>(module, "CacheSpec")
      .def(py::init<std::string, std::string, ort::Type, std::vector<Index>>());
}

// The arrays that a runner gives are views of its memory, and keep it alive.
void bind_runners(py::module_& module) {
  py::class_<Runner>(module, "Runner")
      .def("step", step)
      .def("logits",
           [](const py::object& self) {
             const auto& runner = self.cast<const Runner&>();
             return Logits({runner.max_results(), runner.width()}, runner.logits(), self);
           })
      .def("page",
           [](const py::object& self, size_t cache, Index number) {
             const auto page = self.cast<Runner&>().page(cache, number);
             return py::array_t<uint8_t>(std::ssize(page), reinterpret_cast<uint8_t*>(page.data()),
                                         self);
           })
      .def_property_readonly("kv_allocations", &Runner::kv_allocations)
      .def_property_readonly("kv_bytes", &Runner::kv_bytes);
  py::class_<PagedRunner, Runner>(module, "PagedRunner")
      .def(py::init([](const ort::SessionSettings& settings, const std::vector<CacheSpec>& caches,
                       Index pages, Index vocab_size, Index max_results) {
             return without_gil([&] {
               return std::make_unique<PagedRunner>(settings, caches, pages, vocab_size,
                                                    max_results);
             });
           }),
           "settings"_a, "caches"_a, "pages"_a, "vocab_size"_a, "max_results"_a);
}

}  // namespace
}  // namespace kvd

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception_translator(kvd::translate);
  module.attr("PAGE_TOKENS") = kvd::kPageTokens;
  module.def("load_ort", kvd::ort::load);
  module.def("instruction_sets", kvd::instruction_sets);
  module.def("instruction_set", [] { return kvd::kernels().name; });
  module.def("choose_instruction_set", kvd::choose_instruction_set);
  kvd::bind_sampling(module);
  kvd::bind_graphs(module);
  kvd::bind_runners(module);
  kvd::bind_exports(module);
}
