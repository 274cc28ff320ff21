// A graph's session, which runners are made from and probes run directly.
#include "bindings/bindings.h"
#include "bindings/dtypes.h"
#include "device/gpu.h"
#include "runner/graph.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

std::vector<py::array> run(Graph& graph, const std::map<std::string, py::array>& feeds,
                           const std::vector<std::string>& wanted) {
  std::vector<py::array> copies;
  std::vector<HostInput> inputs;
  for (const auto& [name, given] : feeds) {
    py::array& array = copies.emplace_back(given.attr("copy")("C"));
    inputs.push_back(
        {name.c_str(),
         type_named(array.dtype().attr("name").cast<std::string>()),
         {array.shape(), array.shape() + array.ndim()},
         {static_cast<std::byte*>(array.mutable_data()), static_cast<size_t>(array.nbytes())}});
  }
  ort::Bindings outputs;
  for (const std::string& name : wanted) outputs.add(name.c_str(), nullptr);
  const auto values =
      on_device(*graph.device(), [&] { return graph.run(Graph::kAnyShapes, inputs, {}, outputs); });

  std::vector<py::array> results;
  for (const ort::Value& value : values) {
    const ort::Tensor tensor(value.get());
    if (tensor.type == ort::Type::bfloat16) py::module_::import("ml_dtypes");
    results.emplace_back(py::dtype(name_of(tensor.type)),
                         std::vector<Index>(tensor.shape.begin(), tensor.shape.end()), tensor.data);
  }
  return results;
}

}  // namespace

void bind_sessions(py::module_& module) {
  py::class_<Graph, std::shared_ptr<Graph>>(module, "NativeSession")
      .def(py::init([](const py::object& graph, int threads, bool optimize,
                       std::map<std::string, std::string> config, const std::shared_ptr<Gpu>& gpu,
                       bool capture, int ort_threads) {
             ort::SessionSettings settings{
                 {},
                 ort_threads,
                 optimize ? ort::Optimization::all : ort::Optimization::none,
                 std::move(config),
                 {}};
             if (py::isinstance<py::bytes>(graph)) {
               settings.graph = graph.cast<std::string>();
             } else {
               settings.graph = graph.cast<std::filesystem::path>();
             }
             return without_gil([&] {
               return std::make_shared<Graph>(std::move(settings), threads,
                                              gpu ? gpu : host_device(), capture);
             });
           }),
           "graph"_a, "threads"_a, "optimize"_a = false, "config"_a = py::dict(),
           "gpu"_a = py::none(), "capture"_a = false, "ort_threads"_a = 1)
      .def("run", run, "feeds"_a, "outputs"_a)
      .def("placements", [](const Graph& graph) { return graph.session().placements(); })
      .def_property_readonly("captures", &Graph::captures)
      .def_property_readonly("capture_fault", &Graph::capture_fault)
      .def_property_readonly("captured_runs", &Graph::captured_runs);
}

}  // namespace kvd
