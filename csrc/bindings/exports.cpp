// Sessions of foreign graphs, and their runner.
#include <algorithm>
#include <array>
#include <string_view>

#include "bindings/bindings.h"
#include "device/gpu.h"
#include "runner/export.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using ort::Type;
using SessionPointer = std::shared_ptr<Graph>;

constexpr std::array<std::pair<std::string_view, Type>, 9> kTypes{{
    {"float32", Type::float32},
    {"float16", Type::float16},
    {"bfloat16", Type::bfloat16},
    {"float64", Type::float64},
    {"int64", Type::int64},
    {"int32", Type::int32},
    {"int8", Type::int8},
    {"uint8", Type::uint8},
    {"bool", Type::boolean},
}};

Type type_named(const std::string& name) {
  for (const auto& [known, type] : kTypes) {
    if (known == name) return type;
  }
  fail(Fault::model, "Tensors of type ", name, " are not supported.");
}

std::string name_of(Type type) {
  for (const auto& [name, known] : kTypes) {
    if (known == type) return std::string(name);
  }
  fail(Fault::model, "Tensors of ONNX type ", static_cast<int>(type), " are not supported.");
}

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

Index place_of(py::handle text, std::initializer_list<std::string_view> names) {
  const auto name = text.cast<std::string>();
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), Fault::model, "The contract holds the unknown word '", name, "'.");
  return found - names.begin();
}

contract::Input to_input(py::handle input) {
  std::vector<Index> axes;
  for (const py::handle axis : input.attr("axes")) {
    const bool named = py::isinstance<py::str>(axis);
    axes.push_back(named ? contract::kBatch - place_of(axis, {"batch", "new", "total"})
                         : axis.cast<uint32_t>());
  }
  const Index role = place_of(input.attr("role"),
                              {"ids", "hidden", "positions", "mask", "has_past", "past_length",
                               "new_length", "total_length", "first_result", "capacity", "zeros"});
  return {field<std::string>(input, "name"),
          static_cast<contract::Role>(role),
          type_named(field<std::string>(input, "dtype")),
          axes,
          field<Index>(input, "offset"),
          field<double>(input, "visible"),
          field<double>(input, "blocked"),
          field<Index>(input, "sliding_window")};
}

contract::Call to_call(py::handle call, SessionPointer session) {
  require(session != nullptr, Fault::model, "A graph of the contract has no session.");
  std::vector<contract::Input> inputs;
  for (const py::handle input : call.attr("inputs")) inputs.push_back(to_input(input));
  return {std::move(session),
          inputs,
          field<std::string>(call, "output"),
          field<bool>(call, "time_first"),
          field<bool>(call, "last_only"),
          field<uint32_t>(call, "fixed_tokens")};
}

contract::Contract to_contract(py::handle given, const SessionPointer& session,
                               const SessionPointer& start_session) {
  std::vector<contract::Cache> caches;
  for (const py::handle cache : given.attr("caches")) {
    caches.push_back(
        {field<std::string>(cache, "past"), field<std::string>(cache, "present"),
         type_named(field<std::string>(cache, "dtype")), field<std::vector<Index>>(cache, "shape"),
         field<std::optional<size_t>>(cache, "batch_axis"), field<size_t>(cache, "time_axis")});
  }
  const py::object start = given.attr("start");
  return {
      .layout = static_cast<contract::Layout>(
          place_of(given.attr("layout"), {"shared", "growing", "rolling", "scattered", "none"})),
      .caches = caches,
      .call = to_call(given.attr("call"), session),
      .start = start.is_none() ? std::nullopt : std::optional(to_call(start, start_session)),
      .width = field<uint32_t>(given, "width"),
      .hidden_size = field<std::optional<uint32_t>>(given, "hidden_size").value_or(0),
      .max_length = field<uint32_t>(given, "max_length"),
      .window = field<uint32_t>(given, "window"),
      .least_past = field<uint32_t>(given, "least_past"),
      .starts_with_many = field<bool>(given, "starts_with_many"),
      .continues_with_many = field<bool>(given, "continues_with_many"),
      .batches = field<bool>(given, "batches"),
  };
}

std::vector<py::array> run(Graph& graph, const std::map<std::string, py::array>& feeds,
                           const std::vector<std::string>& wanted) {
  std::vector<py::array> copies;
  std::vector<HostInput> inputs;
  for (const auto& [name, given] : feeds) {
    py::array& array = copies.emplace_back(given.attr("copy")("C"));
    inputs.push_back(
        {name.c_str(),
         type_named(field<std::string>(array.dtype(), "name")),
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
    if (tensor.type == Type::bfloat16) py::module_::import("ml_dtypes");
    results.emplace_back(py::dtype(name_of(tensor.type)),
                         std::vector<Index>(tensor.shape.begin(), tensor.shape.end()), tensor.data);
  }
  return results;
}

}  // namespace

void bind_sessions(py::module_& module) {
  py::class_<Graph, SessionPointer>(module, "Session")
      .def(py::init([](const py::object& graph, int threads, bool optimize,
                       std::map<std::string, std::string> config, const std::shared_ptr<Gpu>& gpu,
                       bool capture) {
             ort::SessionSettings settings{
                 {},
                 threads,
                 optimize ? ort::Optimization::all : ort::Optimization::none,
                 std::move(config),
                 {}};
             if (py::isinstance<py::bytes>(graph)) {
               settings.graph = graph.cast<std::string>();
             } else {
               settings.graph = graph.cast<std::filesystem::path>();
             }
             return without_gil([&] {
               return std::make_shared<Graph>(std::move(settings), gpu ? gpu : host_device(),
                                              capture);
             });
           }),
           "graph"_a, "threads"_a, "optimize"_a = false, "config"_a = py::dict(),
           "gpu"_a = py::none(), "capture"_a = false)
      .def("run", run, "feeds"_a, "outputs"_a)
      .def("placements", [](const Graph& graph) { return graph.session().placements(); })
      .def_property_readonly("captures", &Graph::captures)
      .def_property_readonly("captured_runs", &Graph::captured_runs);
}

void bind_exports(py::module_& module) {
  py::class_<ExportRunner, Runner>(module, "ExportRunner")
      .def(py::init([](py::handle contract, const SessionPointer& session,
                       const SessionPointer& start_session, Index pages, Index banks,
                       Index bank_tokens, Index max_results) {
             auto converted = to_contract(contract, session, start_session);
             return on_device(*session->device(), [&] {
               return std::make_unique<ExportRunner>(
                   std::move(converted), Banks::Sizes{pages, banks, bank_tokens}, max_results);
             });
           }),
           "contract"_a, "session"_a, "start_session"_a, "pages"_a, "banks"_a, "bank_tokens"_a,
           "max_results"_a)
      .def("set_hidden",
           [](ExportRunner& runner, const py::array_t<float, py::array::c_style>& rows) {
             runner.set_hidden({rows.data(), rows.data() + rows.size()});
           });
}

}  // namespace kvd
