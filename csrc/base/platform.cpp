#include "base/platform.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.h"

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace kvd {
namespace {

#ifdef _WIN32

void* map(size_t size) {
  return VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap(void* address, size_t /*size*/) { VirtualFree(address, 0, MEM_RELEASE); }

void* find(const std::filesystem::path& library, const char* name) {
  HMODULE module = LoadLibraryExW(library.c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
  return module != nullptr ? reinterpret_cast<void*>(GetProcAddress(module, name)) : nullptr;
}

std::string loader_error() { return "Windows error " + std::to_string(GetLastError()); }

#else

#ifdef __SANITIZE_ADDRESS__  // which sees an overrun only on the heap

void* map(size_t size) {
  void* address = nullptr;
  return posix_memalign(&address, 4096, size) == 0 ? std::memset(address, 0, size) : nullptr;
}

void unmap(void* address, size_t /*size*/) { std::free(address); }

#else

void* map(size_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}

void unmap(void* address, size_t size) { munmap(address, size); }

#endif

void* find(const std::filesystem::path& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

std::string loader_error() { return dlerror(); }

#endif

}  // namespace

Reservation::Reservation(size_t size) {
  size = std::max<size_t>(size, 1);
  memory_ = {map(size), Release{size}};
  require(memory_ != nullptr, Fault::device, "Could not reserve ", size >> 20,
          " MiB of memory. Lower kv_memory, max_length or max_batch.");
}

void Reservation::Release::operator()(void* address) const { unmap(address, size); }

void* load_symbol(const std::filesystem::path& library, const char* name) {
  void* symbol = find(library, name);
  if (symbol == nullptr) fail(Fault::device, "Could not load ", library, ": ", loader_error());
  return symbol;
}

int process_id() {
#ifdef _WIN32
  return static_cast<int>(GetCurrentProcessId());
#else
  return getpid();
#endif
}

}  // namespace kvd
