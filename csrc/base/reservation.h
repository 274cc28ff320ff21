// Zeroed, page-aligned address space that costs memory only where it is touched.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace kvd {

class Reservation {
 public:
  Reservation() = default;
  explicit Reservation(size_t size) : Reservation(size, size) {}
  // Only the first `committed` bytes may be touched. Windows counts those, touched or not, against
  // a limit that all programs share. Other systems keep the same rule, so that any test checks it.
  Reservation(size_t size, size_t committed);

  // Lets the first so many bytes be touched.
  void commit(size_t bytes) {
    if (bytes > committed_) grow(bytes);
  }

  template <class T = std::byte>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(memory_.get());
  }
  [[nodiscard]] size_t size() const { return memory_ ? memory_.get_deleter().size : 0; }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data(), size()}; }

  // For scratch memory: room for `count` values, with any contents.
  template <class T>
  T* at_least(size_t count) {
    if (count * sizeof(T) > size()) *this = Reservation(kGrowth * count * sizeof(T));
    return data<T>();
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kGrowth = 1;  // spare room would hide an overrun
#else
  static constexpr size_t kGrowth = 2;
#endif

  void grow(size_t bytes);

  struct Release {
    size_t size;
    void operator()(void* address) const;
  };
  std::unique_ptr<void, Release> memory_{nullptr, Release{0}};
  size_t committed_ = 0;
};

}  // namespace kvd
