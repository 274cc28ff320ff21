// The threads that a kernel may use, for as long as one call lasts.
#pragma once

#include "base/numbers.h"
#include "kernels/team.h"

namespace kvd {

// One of so many nearly equal parts of a count.
inline Range part(Index total, Index index, Index parts) {
  return {total * index / parts, total * (index + 1) / parts};
}

class Workers {
 public:
  // The calling thread alone.
  Workers() = default;
  explicit Workers(Team& team) : team_(&team) {}

  [[nodiscard]] Index count() const { return team_ != nullptr ? team_->size() : 1; }

  // Calls body(task, worker) for each task. It may not throw. A worker goes through a run of tasks
  // of its own, so it can prefetch the next, and then helps with the others' runs.
  template <class Function>
  void share(Index tasks, Function body) const {
    share(tasks, [](Index) {}, body);
  }

  // The same, with start(worker) called before a worker's first task.
  template <class Start, class Function>
  void share(Index tasks, Start start, Function body) const {
    auto perform = [start, body](Index task, Index worker, bool is_first) mutable {
      if (is_first) start(worker);
      body(task, worker);
    };
    if (tasks <= 1 || count() == 1) {
      for (Index task = 0; task < tasks; ++task) perform(task, 0, task == 0);
      return;
    }
    team_->run(tasks, &perform, [](void* state, Index task, Index worker, bool is_first) {
      (*static_cast<decltype(perform)*>(state))(task, worker, is_first);
    });
  }

 private:
  Team* team_ = nullptr;
};

}  // namespace kvd
