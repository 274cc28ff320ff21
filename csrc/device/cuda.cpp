// All that is CUDA's alone: one stream that ORT shares, and pinned staging.
//
// It selects the provider by index rather than through ORT's device discovery, which may find
// nothing in a container, and it copies with the CUDA runtime, since ORT cannot wait for a stream.
#include <array>
#include <utility>

#include "base/platform.h"
#include "device/gpu.h"

namespace kvd {
namespace {

using ort::api;

class Cuda final : public Gpu {
 public:
  Cuda(int index, std::filesystem::path runtime)
      : Gpu("cuda:" + std::to_string(index)), index_(index), runtime_(std::move(runtime)) {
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
      function<void*>("cudaFreeHost")(pinned_);
      function<void*>("cudaStreamDestroy")(stream_);
    });
  }

  void attach(OrtSessionOptions* options, Purpose purpose) override {
    const auto cuda = ort::create<OrtCUDAProviderOptionsV2>(api().CreateCUDAProviderOptions);
    const std::string index = std::to_string(index_);
    // An arena that doubles would waste up to half of the caches or the weights. One that does not
    // would keep a block for each size of an export's ever larger activations.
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

  // A few copies cost less than one run of the mover, and nothing waits for them.
  void copy_rows(const Buffer& from, const Buffer& to, Index row_bytes,
                 std::span<const RowRun> runs) override {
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

  [[nodiscard]] void* stream() const override { return stream_; }

 private:
  static constexpr unsigned kNonBlocking = 1;
  static constexpr int kHostToDevice = 1;
  static constexpr int kDeviceToHost = 2;
  static constexpr int kDeviceToDevice = 3;
  static constexpr size_t kMostCopies = 256;

  template <class... Arguments>
  auto function(const char* name) -> int (*)(Arguments...) {
    void*& symbol = symbols_[name];
    if (symbol == nullptr) symbol = load_symbol(runtime_, name);
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  // The arguments' types must be exactly those of the function's parameters.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) {
    if (const int error = function<Arguments...>(name)(arguments...); error != 0) {
      function<>("cudaGetLastError")();  // or ORT would blame its next kernel for it
      const auto describe =
          reinterpret_cast<const char* (*)(int)>(load_symbol(runtime_, "cudaGetErrorString"));
      fail(Fault::device, name, " failed on cuda:", index_, ": ", describe(error), ".");
    }
  }

  [[nodiscard]] const OrtMemoryInfo* memory_info() const override { return memory_.get(); }

  std::byte* staging(size_t size) override {
    if (size > pinned_size_) {
      pinned_size_ = 0;
      call("cudaFreeHost", std::exchange(pinned_, nullptr));
      call("cudaMallocHost", &pinned_, 2 * size);
      pinned_size_ = 2 * size;
    }
    return static_cast<std::byte*>(pinned_);
  }

  void copy(Way way, std::span<const Transfer> staged) override {
    for (const auto& [buffer, host] : staged) {
      void* to = buffer->bytes.data();
      void* from = host.data();
      if (way == Way::to_host) std::swap(from, to);
      call("cudaMemcpyAsync", to, static_cast<const void*>(from), host.size(),
           way == Way::to_host ? kDeviceToHost : kHostToDevice, stream_);
    }
    call("cudaStreamSynchronize", stream_);
  }

  int index_;
  std::filesystem::path runtime_;
  std::map<std::string_view, void*> symbols_;
  ort::Owned<OrtMemoryInfo> memory_;
  void* stream_ = nullptr;
  void* pinned_ = nullptr;
  size_t pinned_size_ = 0;
};

}  // namespace

std::shared_ptr<Gpu> cuda_gpu(int index, const std::filesystem::path& runtime) {
  return std::make_shared<Cuda>(index, runtime);
}

}  // namespace kvd
