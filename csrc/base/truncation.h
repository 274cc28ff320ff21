// Reading a mapped file beyond its end kills the process, and copying over a file empties it first.
#pragma once

#include <atomic>
#include <filesystem>
#include <utility>
#include <vector>

#include "base/platform.h"

namespace kvd {

// While one lives, what has been cut off any of its files reads as zeros instead. Its owner must
// ask `fired` before it trusts a result. Every other bus error goes where it would have gone.
class TruncationTrap {
 public:
  explicit TruncationTrap(const std::vector<std::filesystem::path>& files);
  ~TruncationTrap();
  TruncationTrap(const TruncationTrap&) = delete;
  TruncationTrap& operator=(const TruncationTrap&) = delete;

  [[nodiscard]] bool fired() const { return fired_; }
  // For the signal handler: fires if one of the files has been written.
  bool spring();

 private:
  std::vector<std::pair<std::filesystem::path, FileStamp>> files_;
  std::atomic<bool> fired_{false};
};

}  // namespace kvd
