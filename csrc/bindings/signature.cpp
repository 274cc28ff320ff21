// From a signature in Python to one here.
#include "base/names.h"
#include "bindings/bindings.h"
#include "bindings/dtypes.h"

namespace kvd {
namespace {

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

signature::Input to_input(py::handle input) {
  std::vector<Index> axes;
  for (const py::handle axis : input.attr("axes")) {
    if (axis.equal(py::str("any")))
      continue;  // Only the paged runner has these, and needs no axes.
    const bool named = py::isinstance<py::str>(axis);
    axes.push_back(named ? signature::kBatch -
                               place_of("axis", axis.cast<std::string>(), {"batch", "new", "total"})
                         : axis.cast<uint32_t>());
  }
  const Index role = place_of(
      "role", field<std::string>(input, "role"),
      {"ids",         "hidden",     "positions",      "mask",         "new_mask",    "has_past",
       "past_length", "new_length", "total_length",   "first_result", "capacity",    "zeros",
       "row_starts",  "page_table", "window_table",   "slot_reads",   "slot_writes", "result_rows",
       "bounds",      "adapters",   "result_adapters"});
  return {field<std::string>(input, "name"),
          static_cast<signature::Role>(role),
          type_named(field<std::string>(input, "dtype")),
          axes,
          field<Index>(input, "offset"),
          field<double>(input, "visible"),
          field<double>(input, "blocked"),
          field<Index>(input, "sliding_window")};
}

signature::Call to_call(py::handle call, const Sessions& sessions, size_t index) {
  require(index < sessions.size() && sessions[index] != nullptr, Fault::model,
          "A graph of the signature has no session.");
  std::vector<signature::Input> inputs;
  for (const py::handle input : call.attr("inputs")) inputs.push_back(to_input(input));
  return {sessions[index],
          inputs,
          field<std::string>(call, "output"),
          field<bool>(call, "time_first"),
          field<bool>(call, "last_only"),
          field<uint32_t>(call, "fixed_tokens")};
}

}  // namespace

signature::Signature to_signature(py::handle given, const Sessions& sessions) {
  std::vector<signature::Cache> caches;
  for (const py::handle cache : given.attr("caches")) {
    caches.push_back({field<std::string>(cache, "past"), field<std::string>(cache, "present"),
                      type_named(field<std::string>(cache, "dtype")),
                      field<std::vector<Index>>(cache, "shape"),
                      field<std::optional<size_t>>(cache, "batch_axis"),
                      field<size_t>(cache, "time_axis"), !cache.attr("window").is_none()});
  }
  std::vector<signature::FixedState> states;
  for (const py::handle state : given.attr("states")) {
    states.push_back({field<std::string>(state, "past"), field<std::string>(state, "present"),
                      type_named(field<std::string>(state, "dtype")),
                      field<std::vector<Index>>(state, "shape"),
                      field<std::optional<size_t>>(state, "batch_axis")});
  }
  const py::object start = given.attr("start");
  return {
      .layout = static_cast<signature::Layout>(
          place_of("layout", field<std::string>(given, "layout"),
                   {"paged", "shared", "growing", "rolling", "scattered", "none"})),
      .caches = caches,
      .states = states,
      .call = to_call(given.attr("call"), sessions, 0),
      .start = start.is_none() ? std::nullopt : std::optional(to_call(start, sessions, 1)),
      .width = field<uint32_t>(given, "width"),
      .hidden_size = field<std::optional<uint32_t>>(given, "hidden_size").value_or(0),
      .max_length = field<uint32_t>(given, "max_length"),
      .window = field<uint32_t>(given, "window"),
      .least_past = field<uint32_t>(given, "least_past"),
      .starts_with_many = field<bool>(given, "starts_with_many"),
      .continues_with_many = field<bool>(given, "continues_with_many"),
      .batches = field<bool>(given, "batches"),
      .adapters = std::ssize(field<std::vector<std::string>>(given, "adapters")),
  };
}

}  // namespace kvd
