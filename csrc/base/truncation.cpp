#include "base/truncation.h"

#include <array>

namespace kvd {
namespace {

// The handler may take no lock. A process with more models than this leaves the rest unguarded.
std::array<std::atomic<TruncationTrap*>, 4096> traps;

bool spring_all() {
  bool any_fired = false;
  for (const auto& slot : traps) {
    TruncationTrap* trap = slot;
    any_fired |= trap != nullptr && trap->spring();
  }
  return any_fired;
}

}  // namespace

TruncationTrap::TruncationTrap(const std::vector<std::filesystem::path>& files) {
  for (const std::filesystem::path& path : files) {
    if (const auto stamp = stamp_of(path)) files_.emplace_back(path, *stamp);
  }
  for (auto& slot : traps) {
    if (TruncationTrap* empty = nullptr; slot.compare_exchange_strong(empty, this)) break;
  }
  // Each time, because a crash reporter such as Python's faulthandler may have taken the signal.
  zero_lost_pages(spring_all);
}

TruncationTrap::~TruncationTrap() {
  for (auto& slot : traps) {
    if (TruncationTrap* self = this; slot.compare_exchange_strong(self, nullptr)) break;
  }
}

bool TruncationTrap::spring() {
  for (const auto& [path, before] : files_) {
    const auto now = stamp_of(path);
    if (now && now->inode == before.inode &&
        (now->size != before.size || now->modified != before.modified)) {
      return fired_ = true;
    }
  }
  return false;
}

}  // namespace kvd
