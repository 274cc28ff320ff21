// A claim on the process's threads. All pools of one size borrow from the same teams, so models
// that take turns find the same threads awake, and models that run at once get a team each.
#pragma once

#include <functional>

#include "kernels/workers.h"

namespace kvd {

class ThreadPool {
 public:
  explicit ThreadPool(Index threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  // Ends the idle teams of this size. A pool that still needs one starts it again.
  ~ThreadPool();

  void lend(const std::function<void(const Workers&)>& work) const;

 private:
  Index threads_;
};

}  // namespace kvd
