// What every GPU has in common. A provider adds only how to select it and how to copy to and fro.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "device/device.h"
#include "device/thread.h"

namespace kvd {

class Gpu : public Device, public std::enable_shared_from_this<Gpu> {
 public:
  // Must come before any use with ORT. `mover` is the graph that copy_rows runs where the device
  // has no better way: target[to] = source[from], over rows of int32.
  void start(const std::string& mover);

  [[nodiscard]] bool is_host() const final { return false; }
  // A captured CUDA graph belongs to its thread, and WebGPU takes one caller at a time.
  void perform(const std::function<void()>& work) override { thread_.perform(work); }
  std::future<void> post(std::function<void()> work) { return thread_.post(std::move(work)); }
  void dispose(const std::function<void()>& work) final {
    if (thread_.is_alive()) thread_.perform(work);
  }

  Buffer allocate(size_t size) override;
  void zero(const Buffer& buffer, size_t size) override;
  void upload(std::span<const Transfer> transfers) final;
  void download(Transfer transfer) final;
  void copy_rows(const Buffer& from, const Buffer& to, Index row_bytes,
                 std::span<const RowRun> runs) override;

  // Bytes that are free, if the provider can tell.
  virtual std::optional<size_t> free_memory() { return std::nullopt; }

  // The kernels of csrc/cuda, as NVRTC compiled them. An empty image unloads them.
  virtual void load_kernels(const std::string& /*image*/) {}
  [[nodiscard]] virtual bool has_kernels() const { return false; }
  // Each takes one struct.
  virtual void launch(const char* /*kernel*/, Index /*blocks*/, void* /*argument*/) {}

 protected:
  explicit Gpu(const std::string& name) : thread_(Thread::named(name)) {}
  // For a provider's destructor to call before it releases what the session uses.
  void stop();

  enum class Way : uint8_t { to_device, to_host };

  // Null if there is no room.
  virtual void* take_memory(size_t size);
  virtual void give_back(void* memory);
  // Clears a new buffer. False if there turns out to be no memory behind it.
  virtual bool prepare(const Buffer& buffer);
  // Host memory that the next copy starts from or ends in.
  virtual std::byte* staging(size_t size) = 0;
  // A copy to the host is complete on return. The sizes are multiples of four bytes.
  virtual void copy(Way way, std::span<const Transfer> staged) = 0;

 private:
  void move(const Buffer& from, const Buffer& to, Index row_bytes, std::vector<Index> from_rows,
            std::vector<Index> to_rows);

  Thread& thread_;
  std::unique_ptr<ort::Session> mover_;
  ort::Owned<OrtAllocator> allocator_;
};

// A provider that ORT loads as a plug-in, as WebGPU's is.
std::shared_ptr<Gpu> plugin_gpu(const std::string& provider, const std::filesystem::path& library,
                                const std::string& capture_option);

// The libraries are NVIDIA's: libcudart and libcuda.
std::shared_ptr<Gpu> cuda_gpu(int index, const std::filesystem::path& runtime,
                              const std::filesystem::path& driver);

}  // namespace kvd
