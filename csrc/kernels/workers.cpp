#include "kernels/workers.h"

#include <exception>
#include <thread>

namespace kvd {
namespace {

template <class Condition>
void spin_until(Condition condition) {
  constexpr int patience = 1024;
  for (int spins = 0; !condition(); spins = std::min(spins + 1, patience)) {
    // With more threads than cores, the one that we wait for may need ours.
    if (spins == patience) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// One thread leads and the others help. Shares are claimed rather than assigned, so the leader
// never waits for a thread that has not started.
class Team {
 public:
  explicit Team(Index count) : count_(count), next_(count) {}

  void launch(Workers::Body body, void* state) {
    body_ = body;
    state_ = state;
    finished_.store(1, std::memory_order_relaxed);
    next_.store(1, std::memory_order_release);
    body(state, 0);
    take_shares();
    spin_until([&] { return finished_ == count_; });
  }

  void help() {
    while (!dismissed_) {
      spin_until([&] { return next_ < count_ || dismissed_; });
      take_shares();
    }
  }

  void dismiss() { dismissed_ = true; }

 private:
  void take_shares() {
    while (next_ < count_) {
      if (const Index share = next_++; share < count_) {
        body_(state_, share);
        ++finished_;
      }
    }
  }

  alignas(64) Index count_;
  Workers::Body body_ = nullptr;
  void* state_ = nullptr;
  std::atomic<Index> next_;
  std::atomic<bool> dismissed_{false};
  alignas(64) std::atomic<Index> finished_{0};
};

}  // namespace

void Workers::keep_ready(const std::function<void(const Workers&)>& work) const {
  Team team(count_);
  const Workers ready(count_, &team, [](void* pool, Index /*count*/, Body body, void* state) {
    static_cast<Team*>(pool)->launch(body, state);
  });
  std::atomic<bool> has_leader{false};
  std::exception_ptr error;
  each([&](Index /*worker*/) {
    if (has_leader.exchange(true)) return team.help();
    try {
      work(ready);
    } catch (...) {
      error = std::current_exception();
    }
    team.dismiss();
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace kvd
