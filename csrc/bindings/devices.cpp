// GPUs.
#include "bindings/bindings.h"
#include "device/gpu.h"
#include "sampling/gpu_sampler.h"

namespace kvd {
namespace {

using Logits = py::array_t<float, py::array::c_style>;

// Logits that no model made, for checking and timing the sampling kernel.
class GpuLogits {
 public:
  GpuLogits(const std::shared_ptr<Gpu>& gpu, Logits rows)
      : gpu_(gpu), rows_(rows.shape(0)), sampler_(gpu, rows.shape(1)) {
    require(rows.ndim() == 2 && rows.size() > 0, Fault::request, "Expected rows of logits.");
    const auto bytes = std::as_writable_bytes(std::span(rows.mutable_data(), rows.size()));
    const std::array parts{bytes};
    logits_ = on_device(*gpu, [&] {
      std::vector<Buffer> room;
      return gpu->send(parts, room)[0];
    });
  }

  std::vector<int32_t> draw(const std::vector<Sampler*>& samplers) {
    require(sampler_.is_usable(), Fault::device, "This device cannot sample these logits.");
    require(std::ssize(samplers) == rows_ && std::ranges::count(samplers, nullptr) == 0,
            Fault::request, "Expected a sampler for each row.");
    sampler_.clear();
    for (Index row = 0; row < rows_; ++row) sampler_.add(*samplers[row], row);
    return on_device(*gpu_, [&] { return sampler_.draw(logits_); });
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  Index rows_;
  GpuSampler sampler_;
  Buffer logits_;
};

template <void (Gpu::*kMethod)(const std::string&)>
void give(Gpu& gpu, const std::string& bytes) {
  on_device(gpu, [&] { return (gpu.*kMethod)(bytes), true; });
}

}  // namespace

void bind_devices(py::module_& module) {
  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
      .def("start", give<&Gpu::start>)
      .def("load_kernels", give<&Gpu::load_kernels>)
      .def("wait", [](Gpu& gpu) { without_gil([&] { return gpu.wait(), true; }); })
      .def("free_memory",
           [](Gpu& gpu) { return on_device(gpu, [&] { return gpu.free_memory(); }); })
      .def_property_readonly("has_kernels", &Gpu::has_kernels)
      .def_property_readonly("downloaded", [](const Gpu& gpu) { return gpu.downloaded; });
  py::class_<GpuLogits>(module, "GpuLogits")
      .def(py::init<const std::shared_ptr<Gpu>&, Logits>())
      .def("draw", &GpuLogits::draw);
  module.def("plugin_gpu", [](const std::string& provider, const std::filesystem::path& library,
                              const std::string& capture_option) {
    return without_gil([&] { return plugin_gpu(provider, library, capture_option); });
  });
  module.def("cuda_gpu", [](int index, const std::filesystem::path& runtime,
                            const std::filesystem::path& driver) {
    return without_gil([&] { return cuda_gpu(index, runtime, driver); });
  });
}

}  // namespace kvd
