// The threads that a kernel may use. They belong to the caller: the kernels have no pool.
#pragma once

#include <atomic>
#include <cstddef>

#include "base/numbers.h"

namespace kvd {

class Workers {
 public:
  using Body = void (*)(void* state, size_t worker);
  using Launch = void (*)(const void* pool, Index count, Body body, void* state);

  Workers(Index count, const void* pool, Launch launch)
      : count_(count), pool_(pool), launch_(launch) {}

  [[nodiscard]] Index count() const { return count_; }

  // Calls body(worker) once for each worker, perhaps one after another. It may not throw.
  template <class Function>
  void each(Function body) const {
    if (count_ == 1) return body(0);
    const Body call = [](void* state, size_t worker) {
      (*static_cast<Function*>(state))(static_cast<Index>(worker));
    };
    launch_(pool_, count_, call, &body);
  }

  // Calls body(task, worker) for each task, handing tasks to whichever worker is free.
  template <class Function>
  void share(Index tasks, Function body) const {
    if (tasks == 1) return body(0, 0);
    alignas(64) std::atomic<Index> next{0};
    each([&](Index worker) {
      for (Index task = next++; task < tasks; task = next++) body(task, worker);
    });
  }

 private:
  Index count_;
  const void* pool_;
  Launch launch_;
};

}  // namespace kvd
