// The runners.
#include "bindings/bindings.h"
#include "runner/dense.h"
#include "runner/paged.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using Logits = py::array_t<float, py::array::c_style>;
using Bytes = py::array_t<uint8_t, py::array::c_style>;
// kvdecode.runtime.Row, which is a named tuple.
using RowTuple = std::tuple<std::vector<int32_t>, Index, std::vector<int32_t>, Index, Sampler*,
                            Index, std::vector<int32_t>, Index, std::vector<Save>, int32_t>;

std::vector<int32_t> step(Runner& runner, std::vector<RowTuple> tuples, bool ahead) {
  std::vector<Row> rows;
  rows.reserve(tuples.size());
  for (auto& [tokens, position, pages, results, sampler, shift, windows, slot, saves, adapter] :
       tuples) {
    rows.push_back({std::move(tokens), position, std::move(pages), results, sampler, shift,
                    std::move(windows), slot, std::move(saves), adapter});
  }
  return without_gil([&] { return runner.step(rows, ahead); });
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
      .def("step", step, "rows"_a, "ahead"_a = false)
      .def_property_readonly("is_ahead", &Runner::is_ahead)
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
      .def_property_readonly("caches", &Runner::caches)
      .def_property_readonly("kv_allocations", &Runner::kv_allocations)
      .def_property_readonly("kv_bytes", &Runner::kv_bytes);

  py::class_<PagedRunner, Runner>(module, "NativePagedRunner")
      .def(py::init([](py::handle given, const std::shared_ptr<Graph>& session, Index pages,
                       Index page_tokens, Index max_batch, Index max_results, Index window_pages,
                       Index slots, const PagedRunner* owner) {
             const auto signature = to_signature(given, {session});
             const Runner::Sizes sizes{pages,        signature.width, max_results,
                                       window_pages, slots,           signature.adapters};
             return on_device(*session->device(), [&] {
               return std::make_unique<PagedRunner>(signature, sizes, page_tokens, max_batch,
                                                    owner);
             });
           }),
           "signature"_a, "session"_a, "pages"_a, "page_tokens"_a, "max_batch"_a, "max_results"_a,
           "window_pages"_a = 0, "slots"_a = 0, "owner"_a = py::none());

  py::class_<DenseRunner, Runner>(module, "NativeDenseRunner")
      .def(py::init([](py::handle given, const Sessions& sessions, Index pages, Index banks,
                       Index bank_tokens, Index max_results, Index slots, Index state_lanes) {
             const auto signature = to_signature(given, sessions);
             const DenseKv::Sizes sizes{pages, banks, bank_tokens, slots, state_lanes};
             return on_device(*sessions.front()->device(), [&] {
               return std::make_unique<DenseRunner>(signature, sizes, max_results);
             });
           }),
           "signature"_a, "sessions"_a, "pages"_a, "banks"_a, "bank_tokens"_a, "max_results"_a,
           "slots"_a, "state_lanes"_a)
      .def("set_hidden", [](DenseRunner& runner, const Logits& rows) {
        runner.set_hidden({rows.data(), rows.data() + rows.size()});
      });
}

}  // namespace kvd
