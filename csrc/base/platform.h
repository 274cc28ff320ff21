// All that depends on the operating system: address space, shared libraries and processes.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace kvd {

// Zeroed, page-aligned address space that costs memory only where it is touched.
class Reservation {
 public:
  Reservation() = default;
  explicit Reservation(size_t size);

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

  struct Release {
    size_t size;
    void operator()(void* address) const;
  };
  std::unique_ptr<void, Release> memory_{nullptr, Release{0}};
};

// Loads a shared library for the life of the process, and returns one of its symbols.
void* load_symbol(const std::filesystem::path& library, const char* name);

int process_id();

}  // namespace kvd
