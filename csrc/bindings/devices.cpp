// GPUs.
#include "bindings/bindings.h"
#include "device/gpu.h"

namespace kvd {
namespace {

template <class Make>
std::shared_ptr<Gpu> started(const std::string& mover, Make make) {
  return without_gil([&] {
    std::shared_ptr<Gpu> gpu = make();
    gpu->start(mover);
    return gpu;
  });
}

}  // namespace

void bind_devices(py::module_& module) {
  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
      .def("free_memory",
           [](Gpu& gpu) { return on_device(gpu, [&] { return gpu.free_memory(); }); })
      .def_property_readonly(
          "stream", [](const Gpu& gpu) { return reinterpret_cast<uintptr_t>(gpu.stream()); })
      .def_property_readonly("downloaded", [](const Gpu& gpu) { return gpu.downloaded; });
  module.def("plugin_gpu",
             [](const std::string& mover, const std::string& provider,
                const std::filesystem::path& library, const std::string& capture_option) {
               return started(mover, [&] { return plugin_gpu(provider, library, capture_option); });
             });
  module.def("cuda_gpu",
             [](const std::string& mover, int index, const std::filesystem::path& runtime) {
               return started(mover, [&] { return cuda_gpu(index, runtime); });
             });
}

}  // namespace kvd
