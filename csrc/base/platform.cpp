#include "base/platform.h"

#include "base/error.h"

#ifdef _WIN32

#include <windows.h>

namespace kvd {

void* reserve_pages(size_t size) { return VirtualAlloc(nullptr, size, MEM_RESERVE, PAGE_NOACCESS); }

bool commit_pages(void* address, size_t size) {
  return VirtualAlloc(address, size, MEM_COMMIT, PAGE_READWRITE) != nullptr;
}

void release_pages(void* address, size_t /*size*/) { VirtualFree(address, 0, MEM_RELEASE); }

void* load_symbol(const std::filesystem::path& library, const char* name) {
  // As Python does: never from the working folder or PATH, where anybody may have left a DLL.
  const DWORD beside = library.is_absolute() ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0;
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // or a damaged file opens a dialog
  HMODULE module =
      LoadLibraryExW(library.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside);
  void* symbol = module ? reinterpret_cast<void*>(GetProcAddress(module, name)) : nullptr;
  const DWORD error = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  const bool lacks_runtime = error == ERROR_MOD_NOT_FOUND || error == ERROR_DLL_INIT_FAILED;
  require(symbol != nullptr, Fault::device, "Could not load ", library, ": Windows error ", error,
          lacks_runtime ? ". Install the latest Microsoft Visual C++ Redistributable." : ".");
  return symbol;
}

int process_id() { return static_cast<int>(GetCurrentProcessId()); }

bool has_arm_dot_product() { return false; }

// Windows refuses to shorten a file that is mapped.
std::optional<FileStamp> stamp_of(const std::filesystem::path& /*file*/) { return {}; }
void zero_lost_pages(bool (* /*is_expected*/)()) {}

}  // namespace kvd

#else

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kvd {
namespace {

#ifdef __APPLE__
constexpr int kLostPage = BUS_ADRALN;  // On Arm, macOS gives every bus error this code.
constexpr auto kModified = &stat::st_mtimespec;
#else
constexpr int kLostPage = BUS_ADRERR;
constexpr auto kModified = &stat::st_mtim;
#endif

const auto system_page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
std::atomic<bool (*)()> is_loss_expected;
struct sigaction earlier_action;

void on_bus_error(int number, siginfo_t* fault, void* /*context*/) {
  const int error = errno;
  auto* address = static_cast<char*>(fault->si_addr);
  address -= reinterpret_cast<uintptr_t>(address) % system_page;
  if (fault->si_code != kLostPage || !is_loss_expected.load()() ||
      mmap(address, system_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
           -1, 0) == MAP_FAILED) {
    sigaction(number, &earlier_action, nullptr);
    earlier_action = {};  // That handler may pass the signal back, and then it is the end.
    raise(number);
  }
  errno = error;
}

}  // namespace

void* reserve_pages(size_t size) {
  void* address =
      mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}

bool commit_pages(void* address, size_t size) {
  return mprotect(address, size, PROT_READ | PROT_WRITE) == 0;
}

void release_pages(void* address, size_t size) { munmap(address, size); }

void* load_symbol(const std::filesystem::path& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (symbol == nullptr) fail(Fault::device, "Could not load ", library, ": ", dlerror());
  return symbol;
}

int process_id() { return getpid(); }

bool has_arm_dot_product() {
#ifdef __APPLE__
  int present = 0;
  size_t size = sizeof present;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0);
  return present != 0;
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

std::optional<FileStamp> stamp_of(const std::filesystem::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) return {};
  const timespec time = status.*kModified;
  return FileStamp{status.st_ino, status.st_size, time.tv_sec * 1'000'000'000 + time.tv_nsec};
}

void zero_lost_pages(bool (*is_expected)()) {
  is_loss_expected = is_expected;
  struct sigaction action{};
  struct sigaction before{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &before);
  if (before.sa_sigaction != on_bus_error) earlier_action = before;
}

}  // namespace kvd

#endif
