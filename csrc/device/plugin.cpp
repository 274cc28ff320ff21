// A GPU behind ORT's provider-neutral calls.
#include <mutex>
#include <set>

#include "base/reservation.h"
#include "device/gpu.h"

namespace kvd {
namespace {

using ort::api;

// Drivers take memory in blocks of several MiB, and need some for themselves.
constexpr size_t kSpareBytes = 32 << 20;

// A WebGPU driver can crash if it cannot map a buffer, or the provider's staging copy of one.
// Taking as much address space for a moment makes that an error of ours.
void require_host_room(size_t size) { const Reservation trial(size + kSpareBytes); }

const OrtEpDevice* find_device(const std::string& provider, const std::filesystem::path& library) {
  static std::mutex mutex;
  static std::set<std::string> registered;
  const std::scoped_lock lock(mutex);
  if (!registered.contains(provider)) {
    ort::check(api().RegisterExecutionProviderLibrary(
                   ort::environment(), ("kvdecode." + provider).c_str(), library.c_str()),
               Fault::device);
    registered.insert(provider);
  }
  const OrtEpDevice* const* devices = nullptr;
  size_t count = 0;
  ort::check(api().GetEpDevices(ort::environment(), &devices, &count), Fault::device);
  for (const OrtEpDevice* device : std::span(devices, count)) {
    if (api().EpDevice_EpName(device) == provider) return device;
  }
  fail(Fault::device, provider, " found no adapter.");
}

class Plugin final : public Gpu {
 public:
  Plugin(const std::string& provider, const std::filesystem::path& library,
         std::string capture_option)
      : Gpu(provider),
        device_(find_device(provider, library)),
        capture_option_(std::move(capture_option)) {}
  ~Plugin() override { stop(); }

  [[nodiscard]] bool has_addresses() const override { return false; }

  void attach(OrtSessionOptions* options, Purpose purpose) override {
    const char* key = capture_option_.c_str();
    const char* value = purpose == Purpose::captured_model ? "1" : "0";
    ort::check(api().SessionOptionsAppendExecutionProvider_V2(options, ort::environment(), &device_,
                                                              1, &key, &value, 1),
               Fault::device);
  }

  Buffer allocate(size_t size) override {
    require_host_room(size);
    return Gpu::allocate(size);
  }

 private:
  [[nodiscard]] const OrtMemoryInfo* memory_info() const override {
    return api().EpDevice_MemoryInfo(device_, ort::kDefaultDeviceMemory);
  }

  // WebGPU hands out even a buffer that it could not create, and drops what is written to it.
  bool prepare(const Buffer& buffer) override {
    uint64_t word = ++last_mark_;
    const Transfer first{&buffer, std::as_writable_bytes(std::span(&word, 1))};
    copy(Way::to_device, {&first, 1});
    copy(Way::to_host, {&first, 1});
    if (word != last_mark_) return false;
    zero(buffer, buffer.bytes.size());
    copy(Way::to_host, {&first, 1});
    return word == 0;
  }

  std::byte* staging(size_t size) override { return staging_.at_least<std::byte>(size); }

  void copy(Way way, std::span<const Transfer> staged) override {
    size_t size = 0;
    std::vector<ort::Value> views;
    std::vector<OrtValue*> from;
    std::vector<OrtValue*> to;
    for (const auto& [buffer, host] : staged) {
      size += host.size();
      from.push_back(
          views.emplace_back(ort::view(host, ort::Type::uint8, {std::ssize(host)})).get());
      to.push_back(views.emplace_back(view(*buffer, ort::Type::uint8, {std::ssize(host)})).get());
    }
    require_host_room(size);
    if (way == Way::to_host) std::swap(from, to);
    ort::check(api().CopyTensors(ort::environment(), from.data(), to.data(), nullptr, to.size()),
               Fault::device);
  }

  const OrtEpDevice* device_;
  std::string capture_option_;
  Reservation staging_;
  uint64_t last_mark_ = 0;  // never repeated, since a failed read can give an earlier one
};

}  // namespace

std::shared_ptr<Gpu> plugin_gpu(const std::string& provider, const std::filesystem::path& library,
                                const std::string& capture_option) {
  return std::make_shared<Plugin>(provider, library, capture_option);
}

}  // namespace kvd
