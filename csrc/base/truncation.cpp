#include "base/truncation.h"

#ifdef _WIN32  // where a file that is mapped cannot be cut

namespace kvd {
TruncationTrap::TruncationTrap(const std::vector<std::filesystem::path>& /*files*/) {}
TruncationTrap::~TruncationTrap() = default;
}  // namespace kvd

#else

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

namespace kvd {
namespace {

// The handler may take no lock. A process with more models than this leaves the rest unguarded.
std::array<std::atomic<TruncationTrap*>, 4096> traps;
struct sigaction earlier_action;
const auto system_page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));

int64_t modified(const struct stat& status) {
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

void on_bus_error(int number, siginfo_t* fault, void* /*context*/) {
  const int error = errno;
  bool is_ours = false;
  for (const auto& slot : traps) {
    TruncationTrap* trap = slot;
    is_ours |= fault->si_code == BUS_ADRERR && trap != nullptr && trap->spring();
  }
  auto* address = static_cast<char*>(fault->si_addr);
  address -= reinterpret_cast<uintptr_t>(address) % system_page;
  if (!is_ours || mmap(address, system_page, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    sigaction(number, &earlier_action, nullptr);
    earlier_action = {};  // That handler may pass the signal back, and then it is the end.
    raise(number);
  }
  errno = error;
}

}  // namespace

TruncationTrap::TruncationTrap(const std::vector<std::filesystem::path>& files) {
  for (const std::filesystem::path& path : files) {
    if (struct stat status{}; stat(path.c_str(), &status) == 0) {
      files_.push_back({path, status.st_ino, status.st_size, modified(status)});
    }
  }
  for (auto& slot : traps) {
    if (TruncationTrap* empty = nullptr; slot.compare_exchange_strong(empty, this)) break;
  }
  // Each time, because a crash reporter such as Python's faulthandler may have taken the signal.
  struct sigaction action{};
  struct sigaction before{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &before);
  if (before.sa_sigaction != on_bus_error) earlier_action = before;
}

TruncationTrap::~TruncationTrap() {
  for (auto& slot : traps) {
    if (TruncationTrap* self = this; slot.compare_exchange_strong(self, nullptr)) break;
  }
}

bool TruncationTrap::spring() {
  for (const File& file : files_) {
    struct stat now{};
    if (stat(file.path.c_str(), &now) == 0 && now.st_ino == file.inode &&
        (now.st_size != file.size || modified(now) != file.modified)) {
      return fired_ = true;
    }
  }
  return false;
}

}  // namespace kvd

#endif
