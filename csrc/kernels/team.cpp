#include "kernels/team.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace kvd {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// A helper that loses its core inside a task holds everybody up for a time slice. So it offers the
// core between tasks, more often than the system would take it.
constexpr microseconds kTurn{250};
// A thread that has waited this long offers its core, which the one that it waits for may need. The
// leader holds on for longer: if another process takes its core, everybody waits.
constexpr microseconds kHelpersPatience{20};
constexpr microseconds kLeadersPatience = kTurn;
// Longer than Python takes between two steps.
constexpr microseconds kSleepAfter{1000};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

template <class Condition>
void Team::Bell::wait_until(microseconds patience, Condition condition) {
  const auto spin = [&] {
    for (int i = 0; i < 64; ++i) {
      if (condition()) return true;
      relax();
    }
    return false;
  };
  if (spin()) return;
  const auto start = Clock::now();
  for (auto now = start; now - start < kSleepAfter; now = Clock::now()) {
    if (now - start > patience) std::this_thread::yield();
    if (spin()) return;
  }
  std::unique_lock lock(mutex_);
  rung_.wait(lock, [&] {
    has_sleepers_ = true;
    return condition();
  });
}

void Team::Bell::ring() {
  if (!has_sleepers_) return;
  {
    const std::scoped_lock lock(mutex_);
    has_sleepers_ = false;
  }
  rung_.notify_all();
}

Team::Team(Index size) : members_(size) {
  helpers_.reserve(size);
  try {
    for (Index worker = 1; worker < size; ++worker)
      helpers_.emplace_back(&Team::help, this, worker);
  } catch (const std::system_error&) {
    return;  // The system allows no more threads. Those that there are take the others' runs.
  }
}

Team::~Team() {
  dismissed_ = true;
  for_helpers_.ring();
  for (std::thread& helper : helpers_) helper.join();
}

void Team::run(Index tasks, void* state, Body body) {
  const Index begin = end_.load(std::memory_order_relaxed);
  const Range list{begin, begin + tasks};
  state_ = state;
  body_ = body;
  begin_.store(list.begin, std::memory_order_relaxed);
  end_ = list.end;
  for_helpers_.ring();

  work(0, list, [] { return false; });
  for_leader_.wait_until(kLeadersPatience, [&] {
    Index finished = 0;
    for (const Member& member : members_) finished += member.finished;
    return finished == list.end;
  });
}

void Team::help(Index worker) {
  auto turn_ends = Clock::now() + kTurn;
  const auto turn_is_over = [&] {
    const auto now = Clock::now();
    if (now < turn_ends) return false;
    turn_ends = now + kTurn;
    return true;
  };
  for (Index end = 0;;) {
    for_helpers_.wait_until(kHelpersPatience, [&] { return end_ != end || dismissed_; });
    if (dismissed_) return;
    end = end_;
    // If the leader has moved on since, this is a later list's beginning.
    const Index begin = begin_.load(std::memory_order_relaxed);
    if (begin < end) work(worker, {begin, end}, turn_is_over);
  }
}

// Goes through the worker's own run, which is the same part of every list, and then the others'.
template <class Condition>
void Team::work(Index worker, Range list, Condition turn_is_over) {
  const auto start_of = [&](Index run) { return list.begin + ceil_div(list.size() * run, size()); };
  bool is_first = true;
  Index finished = members_[worker].finished.load(std::memory_order_relaxed);
  for (Index i = 0; i < size() && end_.load(std::memory_order_relaxed) == list.end; ++i) {
    const Index owner = (worker + i) % size();
    const Range run{start_of(owner), start_of(owner + 1)};
    std::atomic<Index>& next = members_[owner].next;
    for (Index seen = next.load(std::memory_order_relaxed); std::max(seen, run.begin) < run.end;) {
      const Index task = std::max(seen, run.begin);
      if (!next.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
      body_(state_, task - list.begin, worker, std::exchange(is_first, false));
      ++finished;
      seen = task + 1;
      if (turn_is_over()) {
        report(worker, finished);
        std::this_thread::yield();
      }
    }
    report(worker, finished);
  }
}

void Team::report(Index worker, Index finished) {
  std::atomic<Index>& reported = members_[worker].finished;
  if (reported.load(std::memory_order_relaxed) == finished) return;
  reported = finished;
  for_leader_.ring();
}

}  // namespace kvd
