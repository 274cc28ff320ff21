// An export's signature, and its runner.
#include "base/names.h"
#include "bindings/bindings.h"
#include "bindings/dtypes.h"
#include "runner/export.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using SessionPointer = std::shared_ptr<Graph>;

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

signature::Input to_input(py::handle input) {
  std::vector<Index> axes;
  for (const py::handle axis : input.attr("axes")) {
    const bool named = py::isinstance<py::str>(axis);
    axes.push_back(named ? signature::kBatch -
                               place_of("axis", axis.cast<std::string>(), {"batch", "new", "total"})
                         : axis.cast<uint32_t>());
  }
  const Index role = place_of("role", field<std::string>(input, "role"),
                              {"ids", "hidden", "positions", "mask", "has_past", "past_length",
                               "new_length", "total_length", "first_result", "capacity", "zeros"});
  return {field<std::string>(input, "name"),
          static_cast<signature::Role>(role),
          type_named(field<std::string>(input, "dtype")),
          axes,
          field<Index>(input, "offset"),
          field<double>(input, "visible"),
          field<double>(input, "blocked"),
          field<Index>(input, "sliding_window")};
}

signature::Call to_call(py::handle call, SessionPointer session) {
  require(session != nullptr, Fault::model, "A graph of the signature has no session.");
  std::vector<signature::Input> inputs;
  for (const py::handle input : call.attr("inputs")) inputs.push_back(to_input(input));
  return {std::move(session),
          inputs,
          field<std::string>(call, "output"),
          field<bool>(call, "time_first"),
          field<bool>(call, "last_only"),
          field<uint32_t>(call, "fixed_tokens")};
}

signature::Signature to_signature(py::handle given, const SessionPointer& session,
                                  const SessionPointer& start_session) {
  std::vector<signature::Cache> caches;
  for (const py::handle cache : given.attr("caches")) {
    caches.push_back(
        {field<std::string>(cache, "past"), field<std::string>(cache, "present"),
         type_named(field<std::string>(cache, "dtype")), field<std::vector<Index>>(cache, "shape"),
         field<std::optional<size_t>>(cache, "batch_axis"), field<size_t>(cache, "time_axis")});
  }
  const py::object start = given.attr("start");
  return {
      .layout = static_cast<signature::Layout>(
          place_of("layout", field<std::string>(given, "layout"),
                   {"shared", "growing", "rolling", "scattered", "none"})),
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

}  // namespace

void bind_exports(py::module_& module) {
  py::class_<ExportRunner, Runner>(module, "NativeExportRunner")
      .def(py::init([](py::handle signature, const SessionPointer& session,
                       const SessionPointer& start_session, Index pages, Index banks,
                       Index bank_tokens, Index max_results) {
             auto converted = to_signature(signature, session, start_session);
             return on_device(*session->device(), [&] {
               return std::make_unique<ExportRunner>(
                   std::move(converted), DenseKv::Sizes{pages, banks, bank_tokens}, max_results);
             });
           }),
           "signature"_a, "session"_a, "start_session"_a, "pages"_a, "banks"_a, "bank_tokens"_a,
           "max_results"_a)
      .def("set_hidden",
           [](ExportRunner& runner, const py::array_t<float, py::array::c_style>& rows) {
             runner.set_hidden({rows.data(), rows.data() + rows.size()});
           });
}

}  // namespace kvd
