#include "device/device.h"

#include <cstring>

#include "base/platform.h"

namespace kvd {
namespace {

class Host : public Device {
 public:
  [[nodiscard]] bool is_host() const override { return true; }
  void attach(OrtSessionOptions* /*options*/, Purpose /*purpose*/) override {}
  void perform(const std::function<void()>& work) override { work(); }

  Buffer allocate(size_t size) override {
    auto memory = std::make_shared<Reservation>(size);
    return {memory, memory->bytes()};
  }
  void zero(const Buffer& buffer, size_t size) override {
    std::memset(buffer.bytes.data(), 0, size);
  }
  void upload(std::span<const Transfer> transfers) override {
    for (const auto& [buffer, host] : transfers) std::ranges::copy(host, buffer->bytes.begin());
  }
  void download(Transfer transfer) override {
    std::ranges::copy(transfer.buffer->bytes.first(transfer.host.size()), transfer.host.begin());
  }
  void copy_rows(const Buffer& from, const Buffer& to, Index row_bytes,
                 std::span<const RowRun> runs) override {
    for (const RowRun& run : runs) {
      std::memmove(&to.bytes[run.to * row_bytes], &from.bytes[run.from * row_bytes],
                   run.count * row_bytes);
    }
  }

 private:
  [[nodiscard]] const OrtMemoryInfo* memory_info() const override { return ort::host_memory(); }
};

}  // namespace

std::span<std::byte> Device::read_row(const Buffer& buffer, Index row_bytes, Index row,
                                      std::vector<std::byte>& copy) {
  if (is_host()) return buffer.bytes.subspan(row * row_bytes, row_bytes);
  const Buffer alone = allocate(row_bytes);
  const RowRun run{row, 0, 1};
  copy_rows(buffer, alone, row_bytes, {&run, 1});
  copy.resize(row_bytes);
  download({&alone, copy});
  return copy;
}

void Device::write_row(const Buffer& buffer, Index row, std::span<std::byte> bytes) {
  const Buffer alone = is_host() ? Buffer{nullptr, bytes} : allocate(bytes.size());
  if (const Transfer transfer{&alone, bytes}; !is_host()) upload({&transfer, 1});
  const RowRun run{0, row, 1};
  copy_rows(alone, buffer, std::ssize(bytes), {&run, 1});
}

std::shared_ptr<Device> host_device() { return std::make_shared<Host>(); }

}  // namespace kvd
