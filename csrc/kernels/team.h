// Threads that help their caller, the leader, through one list of tasks after another.
//
// Tasks are claimed rather than assigned, and a list ends when its tasks are finished. So the
// leader waits for no thread that is asleep or has lost its core, unless that holds a task.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numbers.h"

namespace kvd {

class Team {
 public:
  using Body = void (*)(void* state, Index task, Index worker, bool is_workers_first);

  // `size` counts the leader, which is worker 0.
  explicit Team(Index size);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  [[nodiscard]] Index size() const { return std::ssize(members_); }
  // Any thread may lead, but only one at a time.
  void run(Index tasks, void* state, Body body);

 private:
  // Two cache lines, since CPUs fetch them in pairs.
  static constexpr size_t kApart = 128;

  // Where threads wait for a condition: they spin for a while, and then sleep.
  class alignas(kApart) Bell {
   public:
    template <class Condition>
    void wait_until(std::chrono::microseconds patience, Condition condition);
    // Follows the store that makes the condition true. Both must be sequentially consistent.
    void ring();

   private:
    std::atomic<bool> has_sleepers_{false};
    std::mutex mutex_;
    std::condition_variable rung_;
  };

  // Tasks are numbered on from list to list. So no counter is ever reset, and a thread that comes
  // late finds all of its list's numbers taken.
  struct Member {
    alignas(kApart) std::atomic<Index> next{0};      // in this member's run, if not before it
    alignas(kApart) std::atomic<Index> finished{0};  // by this member, from anybody's runs
  };

  void help(Index worker);
  template <class Condition>
  void work(Index worker, Range list, Condition turn_is_over);
  void report(Index worker, Index finished);

  std::vector<Member> members_;
  std::vector<std::thread> helpers_;

  // The current list. Only a thread that holds one of its tasks may read `state_` and `body_`.
  alignas(kApart) std::atomic<Index> begin_{0};
  std::atomic<Index> end_{0};
  void* state_ = nullptr;
  Body body_ = nullptr;
  std::atomic<bool> dismissed_{false};

  Bell for_helpers_;
  Bell for_leader_;
};

}  // namespace kvd
