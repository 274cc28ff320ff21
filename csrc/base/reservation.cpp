#include "base/reservation.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

#include "base/error.h"
#include "base/platform.h"

namespace kvd {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kIsOnHeap = true;  // ASan sees an overrun only there
#else
constexpr bool kIsOnHeap = false;
#endif

constexpr size_t kLeastCommit = 64 << 10;  // a multiple of every system's page
constexpr size_t kHugePage = 2 << 20;
constexpr const char* kLessMemory = "Lower kv_memory, max_length or max_batch.";

}  // namespace

Reservation::Reservation(size_t size, size_t committed) {
  size = std::max<size_t>(size, 1);
  void* address =
      kIsOnHeap ? operator new(size, std::align_val_t{4096}, std::nothrow) : reserve_pages(size);
  memory_ = {address, Release{size}};
  require(address != nullptr, Fault::device, "Could not reserve ", size >> 20, " MiB of memory. ",
          kLessMemory);
  if (kIsOnHeap) std::memset(address, 0, committed_ = size);
  commit(committed);
}

void Reservation::grow(size_t bytes) {
  // A large one grows to the end of a huge page, or the system could give it only small ones.
  const size_t step = std::clamp(std::bit_floor(size() / 16), kLeastCommit, kHugePage);
  const auto start = reinterpret_cast<uintptr_t>(data());
  const size_t end = std::min<size_t>((start + bytes + step - 1) / step * step - start, size());
  if (end <= committed_) return;
  require(commit_pages(data() + committed_, end - committed_), Fault::device,
          "The system has no more memory to give. Close other programs, or let it swap more. ",
          kLessMemory);
  committed_ = end;
}

void Reservation::Release::operator()(void* address) const {
  kIsOnHeap ? operator delete(address, std::align_val_t{4096}) : release_pages(address, size);
}

}  // namespace kvd
