// What every runner does, and the paged one.
#include "bindings/bindings.h"
#include "bindings/dtypes.h"
#include "runner/paged.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using Logits = py::array_t<float, py::array::c_style>;
using Bytes = py::array_t<uint8_t, py::array::c_style>;
using RowTuple =
    std::tuple<std::vector<int32_t>, Index, std::vector<int32_t>, Index, Sampler*, Index>;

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

}  // namespace

void bind_runners(py::module_& module) {
  py::class_<Runner>(module, "NativeRunner")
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

  py::class_<CacheSpec>(module, "CacheSpec")
      .def(py::init([](std::string past, std::string present, const std::string& dtype,
                       std::vector<Index> shape) {
        return CacheSpec{std::move(past), std::move(present), type_named(dtype), std::move(shape)};
      }));
  py::class_<GpuPaging>(module, "GpuPaging")
      .def(py::init<Index, Index, Index, bool>(), "page_tokens"_a, "max_length"_a, "max_batch"_a,
           "bounds"_a);
  py::class_<PagedRunner, Runner>(module, "NativePagedRunner")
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

}  // namespace kvd
