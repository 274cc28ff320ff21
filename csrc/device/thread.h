// A thread that does other threads' work, one piece at a time.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <queue>
#include <string>

namespace kvd {

class Thread {
 public:
  // The one thread of this name. It lasts as long as the process.
  static Thread& named(const std::string& name);

  // Returns when the work is done, or throws what it threw.
  void perform(const std::function<void()>& work);

 private:
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::queue<std::packaged_task<void()>> tasks_;
};

}  // namespace kvd
