// kvdecode._core: errors and the paged runner.
#include <pybind11/native_enum.h>

#include <algorithm>

#include "base/bandwidth.h"
#include "bindings/bindings.h"
#include "kernels/table.h"
#include "runner/paged.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using Logits = py::array_t<float, py::array::c_style>;
using Bytes = py::array_t<uint8_t, py::array::c_style>;
using RowTuple =
    std::tuple<std::vector<int32_t>, Index, std::vector<int32_t>, Index, Sampler*, Index>;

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

// `draw`, unless it is None, takes the address of logits that stay on a GPU and gives the tokens.
std::vector<int32_t> step(Runner& runner, std::vector<RowTuple> tuples, const py::object& draw) {
  std::vector<Row> rows;
  rows.reserve(tuples.size());
  for (auto& [tokens, position, pages, results, sampler, shift] : tuples) {
    rows.push_back({std::move(tokens), position, std::move(pages), results, sampler, shift});
  }
  if (draw.is_none()) {
    return without_gil([&] {
      runner.run(rows);
      return runner.sample(rows);
    });
  }
  if (const void* logits = without_gil([&] { return runner.run(rows); })) {
    return draw(reinterpret_cast<uintptr_t>(logits)).cast<std::vector<int32_t>>();
  }
  return without_gil([&] { return runner.sample(rows); });
}

// On the host it is a view, which keeps the runner alive.
Bytes page(const py::object& self, size_t cache, Index number) {
  std::vector<std::byte> copy;
  const auto bytes = self.cast<Runner&>().read_page(cache, number, copy);
  return Bytes(std::ssize(bytes), reinterpret_cast<uint8_t*>(bytes.data()),
               copy.empty() ? py::handle(self) : py::handle());
}

void bind_runners(py::module_& module) {
  py::class_<Runner>(module, "Runner")
      .def("step", step, "rows"_a, "draw"_a = py::none())
      .def("logits",
           [](const py::object& self) {
             const auto& runner = self.cast<const Runner&>();
             return Logits({runner.sizes().max_results, runner.sizes().width}, runner.logits(),
                           self);
           })
      .def("page", page)
      .def("write_page",
           [](Runner& runner, size_t cache, Index number, Bytes bytes) {
             runner.write_page(
                 cache, number,
                 std::as_writable_bytes(std::span(bytes.mutable_data(), bytes.size())));
           })
      .def("copy_page", &Runner::copy_page)
      .def_property_readonly("kv_allocations", &Runner::kv_allocations)
      .def_property_readonly("kv_bytes", &Runner::kv_bytes);

  py::native_enum<ort::Type>(module, "Type", "enum.Enum")
      .value("float32", ort::Type::float32)
      .value("float16", ort::Type::float16)
      .value("bfloat16", ort::Type::bfloat16)
      .value("int8", ort::Type::int8)
      .finalize();
  py::class_<CacheSpec>(module, "CacheSpec")
      .def(py::init<std::string, std::string, ort::Type, std::vector<Index>>());
  py::class_<GpuPaging>(module, "GpuPaging")
      .def(py::init<Index, Index, Index, bool>(), "page_tokens"_a, "max_length"_a, "max_batch"_a,
           "bounds"_a);
  py::class_<PagedRunner, Runner>(module, "PagedRunner")
      .def(py::init([](const std::shared_ptr<Graph>& session, const std::vector<CacheSpec>& caches,
                       Index pages, Index vocab_size, Index max_results,
                       std::optional<GpuPaging> gpu) {
             return on_device(*session->device(), [&] {
               return std::make_unique<PagedRunner>(
                   session, caches, Runner::Sizes{pages, vocab_size, max_results}, gpu);
             });
           }),
           "session"_a.none(false), "caches"_a, "pages"_a, "vocab_size"_a, "max_results"_a,
           "gpu"_a = py::none());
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
  module.def("read_bandwidth", kvd::read_bandwidth);
  kvd::bind_sampling(module);
  kvd::bind_devices(module);
  kvd::bind_sessions(module);
  kvd::bind_runners(module);
  kvd::bind_exports(module);
}
