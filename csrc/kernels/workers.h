// The threads that a kernel may use. They belong to the caller: the kernels have no pool.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <utility>

#include "base/numbers.h"

namespace kvd {

class Workers {
 public:
  using Body = void (*)(void* state, size_t worker);
  using Launch = void (*)(void* pool, Index count, Body body, void* state);

  Workers(Index count, void* pool, Launch launch) : count_(count), pool_(pool), launch_(launch) {}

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

  // Calls body(task, worker) for each task. A worker goes through a run of tasks of its own, so it
  // can prefetch the next, and then helps with its neighbours' runs.
  template <class Function>
  void share(Index tasks, Function body) const {
    if (tasks == 1) return body(0, 0);
    share(tasks, [](Index) {}, body);
  }

  // The same, with start(worker) called before a worker's first task.
  template <class Start, class Function>
  void share(Index tasks, Start start, Function body) const {
    const Index runs = std::min(count_, kMostRuns);
    std::array<Cursor, kMostRuns> cursors;
    for (Index run = 0; run < runs; ++run) cursors[run].next = tasks * run / runs;
    each([&](Index worker) {
      bool started = false;
      for (Index i = 0; i < std::min(runs, 1 + kNeighbours); ++i) {
        const Index run = (worker + i) % runs;
        const Index end = tasks * (run + 1) / runs;
        const std::atomic_ref next(cursors[run].next);
        while (next.load(std::memory_order_relaxed) < end) {
          const Index task = next++;
          if (task >= end) break;
          if (!std::exchange(started, true)) start(worker);
          body(task, worker);
        }
      }
    });
  }

  // Runs `work` with these same threads held ready, which makes each of its launches far cheaper.
  void keep_ready(const std::function<void(const Workers&)>& work) const;

 private:
  static constexpr Index kMostRuns = 64;
  static constexpr Index kNeighbours = 3;
  struct alignas(64) Cursor {
    Index next;
  };

  Index count_;
  void* pool_;
  Launch launch_;
};

}  // namespace kvd
