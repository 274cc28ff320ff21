#include "device/device.h"

#include <cstring>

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
  Buffer reserve(size_t size) override {
    auto memory = std::make_shared<Reservation>(size, 0);
    return {memory, memory->bytes(), memory.get()};
  }
  void zero(const Buffer& buffer, size_t size) override {
    std::memset(buffer.bytes.data(), 0, size);
  }
  void upload(std::span<const Transfer> transfers) override {
    for (const auto& [buffer, host] : transfers) {
      std::memmove(buffer->bytes.data(), host.data(), host.size());
    }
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

std::vector<Buffer> Device::send(std::span<const std::span<std::byte>> parts,
                                 std::vector<Buffer>& room) {
  constexpr Index kAlignment = 256;
  std::vector<Buffer> places;
  std::vector<Transfer> transfers;
  std::vector<std::byte> joined;
  if (has_addresses()) {
    std::vector<size_t> starts;
    for (const auto part : parts) {
      joined.resize(starts.emplace_back(round_up(std::ssize(joined), kAlignment)));
      joined.insert(joined.end(), part.begin(), part.end());
    }
    room.resize(1);
    make_room(room[0], joined.size());
    transfers.push_back({room.data(), joined});
    for (size_t i = 0; i < parts.size(); ++i) {
      places.push_back(room[0].part(starts[i], parts[i].size()));
    }
  } else {
    room.resize(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      make_room(room[i], parts[i].size());
      transfers.push_back({&room[i], parts[i]});
    }
    places = room;
  }
  upload(transfers);
  return places;
}

std::span<std::byte> Device::read_row(const Buffer& buffer, Index row_bytes, Index row,
                                      std::vector<std::byte>& copy) {
  if (is_host()) return buffer.bytes.subspan(row * row_bytes, row_bytes);
  const Buffer alone =
      has_addresses() ? buffer.part(row * row_bytes, row_bytes) : allocate(row_bytes);
  if (const RowRun run{row, 0, 1}; !has_addresses()) copy_rows(buffer, alone, row_bytes, {&run, 1});
  copy.resize(row_bytes);
  download({&alone, copy});
  return copy;
}

void Device::write_row(const Buffer& buffer, Index row, std::span<std::byte> bytes) {
  const size_t size = bytes.size();
  const Buffer alone = has_addresses() ? buffer.part(row * size, size) : allocate(size);
  const Transfer transfer{&alone, bytes};
  upload({&transfer, 1});
  if (const RowRun run{0, row, 1}; !has_addresses()) {
    copy_rows(alone, buffer, std::ssize(bytes), {&run, 1});
  }
}

std::shared_ptr<Device> host_device() { return std::make_shared<Host>(); }

}  // namespace kvd
