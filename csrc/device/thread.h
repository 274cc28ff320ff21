// A thread that does other threads' work, one piece at a time.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <queue>
#include <string>

#include "base/platform.h"

namespace kvd {

class Thread {
 public:
  // The one thread of this name. It lasts as long as the process.
  static Thread& named(const std::string& name);

  // Returns at once. Work is done in the order in which it came.
  std::future<void> post(std::function<void()> work);
  // Returns when the work is done, or throws what it threw.
  void perform(const std::function<void()>& work);
  // False in a forked process, which inherits no threads.
  [[nodiscard]] bool is_alive() const { return process_ == process_id(); }

 private:
  [[noreturn]] void serve();

  int process_ = process_id();
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::queue<std::packaged_task<void()>> tasks_;
};

}  // namespace kvd
