// All that is CUDA's alone: one stream that ORT shares, pinned staging, and kvdecode's own kernels.
//
// It selects the provider by index rather than through ORT's device discovery, which may find
// nothing in a container, and it copies with the CUDA runtime, since ORT cannot wait for a stream.
#include <array>
#include <cstring>
#include <utility>

#include "base/platform.h"
#include "device/gpu.h"

namespace kvd {
namespace {

using ort::api;

class Cuda final : public Gpu {
 public:
  Cuda(int index, std::filesystem::path runtime, std::filesystem::path driver)
      : Gpu("cuda:" + std::to_string(index)),
        index_(index),
        runtime_(std::move(runtime)),
        driver_(std::move(driver)) {
    memory_ = ort::create<OrtMemoryInfo>(api().CreateMemoryInfo, "Cuda", ort::kDeviceAllocator,
                                         index, ort::kDefaultMemory);
    perform([&] {
      call("cudaSetDevice", index);
      call("cudaStreamCreateWithFlags", &stream_, kNonBlocking);
    });
  }

  ~Cuda() override {
    stop();
    dispose([&] {
      function<void*>("cudaStreamSynchronize")(stream_);
      if (module_ != nullptr) function<void*>("cuModuleUnload")(module_);
      function<void*>("cudaFree")(runs_);
      function<void*>("cudaFreeHost")(pinned_);
      function<void*>("cudaStreamDestroy")(stream_);
    });
  }

  void attach(OrtSessionOptions* options, Purpose purpose) override {
    const auto cuda = ort::create<OrtCUDAProviderOptionsV2>(api().CreateCUDAProviderOptions);
    const std::string index = std::to_string(index_);
    // An arena that does not double would keep a block for each size of ever larger activations.
    const char* growth = purpose == Purpose::memory ? "kSameAsRequested" : "kNextPowerOfTwo";
    ort::check(
        api().AddSessionConfigEntry(options, "session.use_device_allocator_for_initializers", "1"));
    const std::array keys{"device_id", "enable_cuda_graph", "arena_extend_strategy"};
    const std::array values{index.c_str(), purpose == Purpose::captured_model ? "1" : "0", growth};
    ort::check(api().UpdateCUDAProviderOptions(cuda.get(), keys.data(), values.data(), keys.size()),
               Fault::device);
    // Second, because the call above resets every option that it is not given.
    ort::check(api().UpdateCUDAProviderOptionsWithValue(cuda.get(), "user_compute_stream", stream_),
               Fault::device);
    ort::check(api().SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda.get()),
               Fault::device);
  }

  void zero(const Buffer& buffer, size_t size) override {
    call("cudaMemsetAsync", static_cast<void*>(buffer.bytes.data()), 0, size, stream_);
  }

  // Nothing waits for these, unless there are very many and no kernel to make them.
  void copy_rows(const Buffer& from, const Buffer& to, Index row_bytes,
                 std::span<const RowRun> runs) override {
    if (has_kernels() && runs.size() > kFewCopies && row_bytes % 4 == 0) {
      cuda::Copying arguments{from.data<unsigned>(), to.data<unsigned>(), send_runs(runs),
                              row_bytes / 4};
      return launch("copy_runs", std::ssize(runs), &arguments);
    }
    if (runs.size() > kMostCopies) return Gpu::copy_rows(from, to, row_bytes, runs);
    for (const RowRun& run : runs) {
      call("cudaMemcpyAsync", static_cast<void*>(&to.bytes[run.to * row_bytes]),
           static_cast<const void*>(&from.bytes[run.from * row_bytes]),
           static_cast<size_t>(run.count * row_bytes), kDeviceToDevice, stream_);
    }
  }

  std::optional<size_t> free_memory() override {
    size_t free = 0;
    size_t total = 0;
    call("cudaMemGetInfo", &free, &total);
    return free;
  }

  void load_kernels(const std::string& image) override {
    if (module_ != nullptr) call("cuModuleUnload", std::exchange(module_, nullptr));
    if (image.empty()) return;
    void* loaded = nullptr;
    call("cuModuleLoadData", &loaded, static_cast<const void*>(image.c_str()));
    module_ = loaded;
  }

  [[nodiscard]] bool has_kernels() const override { return module_ != nullptr; }

  void launch(const char* kernel, Index blocks, void* argument) override {
    void* entry = nullptr;
    call("cuModuleGetFunction", &entry, module_, kernel);
    call("cuLaunchKernel", entry, static_cast<unsigned>(blocks), 1U, 1U, unsigned{cuda::kThreads},
         1U, 1U, 0U, stream_, &argument, static_cast<void**>(nullptr));
  }

 private:
  static constexpr unsigned kNonBlocking = 1;
  static constexpr int kHostToDevice = 1;
  static constexpr int kDeviceToHost = 2;
  static constexpr int kDeviceToDevice = 3;
  static constexpr int kOutOfMemory = 2;
  static constexpr size_t kFewCopies = 4;
  static constexpr size_t kMostCopies = 256;
  static constexpr size_t kLeastPinned = 1 << 20;

  static bool is_in_runtime(std::string_view name) { return name.starts_with("cuda"); }

  template <class... Arguments>
  auto function(const char* name) -> int (*)(Arguments...) {
    void*& symbol = symbols_[name];
    if (symbol == nullptr) symbol = load_symbol(is_in_runtime(name) ? runtime_ : driver_, name);
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  // The arguments' types must be exactly those of the function's parameters.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) {
    check(name, function<Arguments...>(name)(arguments...));
  }

  void check(const char* name, int error) {
    if (error == 0) return;
    function<>("cudaGetLastError")();  // or ORT would blame its next kernel for it
    // The driver's codes are the runtime's.
    const auto describe =
        reinterpret_cast<const char* (*)(int)>(load_symbol(runtime_, "cudaGetErrorString"));
    fail(Fault::device, name, " failed on cuda:", index_, ": ", describe(error), ".");
  }

  // Not from ORT's arena, which would keep what is freed.
  void* take_memory(size_t size) override {
    void* memory = nullptr;
    const int error = function<void**, size_t>("cudaMalloc")(&memory, size);
    if (error != kOutOfMemory) check("cudaMalloc", error);
    function<>("cudaGetLastError")();
    return error == 0 ? memory : nullptr;
  }

  void give_back(void* memory) override { function<void*>("cudaFree")(memory); }

  // A Buffer would keep this device alive, so the device cannot hold one.
  const RowRun* send_runs(std::span<const RowRun> runs) {
    const size_t size = runs.size_bytes();
    if (size > runs_size_) {
      runs_size_ = 0;
      give_back(std::exchange(runs_, nullptr));
      call("cudaMalloc", &runs_, 2 * size);
      runs_size_ = 2 * size;
    }
    call("cudaMemcpyAsync", runs_,
         static_cast<const void*>(std::memcpy(staging(size), runs.data(), size)), size,
         kHostToDevice, stream_);
    return static_cast<RowRun*>(runs_);
  }

  void wait() {
    call("cudaStreamSynchronize", stream_);
    pinned_used_ = 0;
  }

  [[nodiscard]] const OrtMemoryInfo* memory_info() const override { return memory_.get(); }

  // Uploads that may be under way keep their part of it until the next wait.
  std::byte* staging(size_t size) override {
    if (pinned_used_ + size > pinned_size_) {
      const size_t wanted = std::max(2 * size, kLeastPinned);
      wait();
      if (wanted > pinned_size_) {
        pinned_size_ = 0;
        call("cudaFreeHost", std::exchange(pinned_, nullptr));
        call("cudaMallocHost", &pinned_, wanted);
        pinned_size_ = wanted;
      }
    }
    return static_cast<std::byte*>(pinned_) + std::exchange(pinned_used_, pinned_used_ + size);
  }

  void copy(Way way, std::span<const Transfer> staged) override {
    for (const auto& [buffer, host] : staged) {
      void* to = buffer->bytes.data();
      void* from = host.data();
      if (way == Way::to_host) std::swap(from, to);
      call("cudaMemcpyAsync", to, static_cast<const void*>(from), host.size(),
           way == Way::to_host ? kDeviceToHost : kHostToDevice, stream_);
    }
    if (way == Way::to_host) wait();
  }

  int index_;
  std::filesystem::path runtime_;
  std::filesystem::path driver_;
  std::map<std::string_view, void*> symbols_;
  ort::Owned<OrtMemoryInfo> memory_;
  void* stream_ = nullptr;
  void* pinned_ = nullptr;
  size_t pinned_size_ = 0;
  size_t pinned_used_ = 0;
  void* module_ = nullptr;
  void* runs_ = nullptr;
  size_t runs_size_ = 0;
};

}  // namespace

std::shared_ptr<Gpu> cuda_gpu(int index, const std::filesystem::path& runtime,
                              const std::filesystem::path& driver) {
  return std::make_shared<Cuda>(index, runtime, driver);
}

}  // namespace kvd
