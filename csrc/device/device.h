// Where a model's tensors live. The runners see the host and a GPU through this one interface.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/reservation.h"
#include "cuda/arguments.h"
#include "ort/session.h"
#include "ort/tensor.h"

namespace kvd {

// Memory on a device. Never read it off the host, and never offset it unless that `has_addresses`.
struct Buffer {
  std::shared_ptr<void> owner;
  std::span<std::byte> bytes;
  Reservation* reserved = nullptr;  // the owner, if it came from `reserve` on the host

  void commit(size_t size) const {
    if (reserved != nullptr) reserved->commit(size);
  }
  template <class T>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(bytes.data());
  }
  [[nodiscard]] Buffer part(size_t offset, size_t size) const {
    return {owner, bytes.subspan(offset, size)};
  }
};

using RowRun = cuda::Run;

// A copy between the start of a buffer and all of some host memory.
struct Transfer {
  const Buffer* buffer;
  std::span<std::byte> host;
};

// What a session is for.
enum class Purpose : uint8_t {
  model,
  captured_model,  // runs that have a graph id are recorded and replayed
  memory,          // it lends its allocator
};

class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual bool is_host() const = 0;
  // False if a buffer's address is only a handle.
  [[nodiscard]] virtual bool has_addresses() const { return true; }
  // Makes a session run here.
  virtual void attach(OrtSessionOptions* options, Purpose purpose) = 0;
  // Does work on the device's own thread, if it has one. Memory may be used only from there.
  virtual void perform(const std::function<void()>& work) = 0;
  // The same for destructors. A forked process skips the work: what it would free is the parent's.
  virtual void dispose(const std::function<void()>& work) { work(); }
  // Returns once that thread has done all that it was given.
  void wait() {
    dispose([] {});
  }

  // The memory starts as zeros.
  virtual Buffer allocate(size_t size) = 0;
  // The same, but only so much of its start may be used as has been given to `Buffer::commit`.
  virtual Buffer reserve(size_t size) { return allocate(size); }
  virtual void zero(const Buffer& buffer, size_t size) = 0;
  // An upload or a copy may still be under way on return, but all work keeps its order.
  virtual void upload(std::span<const Transfer> transfers) = 0;
  virtual void download(Transfer transfer) = 0;
  // It never goes through the host. The buffers may be one, if no row is both read and written.
  virtual void copy_rows(const Buffer& from, const Buffer& to, Index row_bytes,
                         std::span<const RowRun> runs) = 0;

  // For scratch memory. A buffer that is large enough keeps its address.
  void make_room(Buffer& buffer, size_t size) {
    if (buffer.bytes.size() <= size) buffer = allocate(2 * size);
  }
  // Uploads these in as few copies as it can, and returns where each is. With the same `room` and
  // sizes, that is the same place.
  std::vector<Buffer> send(std::span<const std::span<std::byte>> parts, std::vector<Buffer>& room);

  // A tensor over the start of a buffer.
  [[nodiscard]] ort::Value view(const Buffer& buffer, ort::Type type,
                                const std::vector<Index>& shape) const {
    return ort::view(buffer.bytes, type, shape, memory_info());
  }

  // One row as host memory: the row itself on the host, else a copy in `copy`.
  std::span<std::byte> read_row(const Buffer& buffer, Index row_bytes, Index row,
                                std::vector<std::byte>& copy);
  void write_row(const Buffer& buffer, Index row, std::span<std::byte> bytes);

  // Bytes that have come to the host, for tests and profiles.
  size_t downloaded = 0;

 protected:
  [[nodiscard]] virtual const OrtMemoryInfo* memory_info() const = 0;
};

std::shared_ptr<Device> host_device();

}  // namespace kvd
