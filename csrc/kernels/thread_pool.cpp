#include "kernels/thread_pool.h"

#include <algorithm>
#include <list>
#include <memory>

#include "base/platform.h"

namespace kvd {
namespace {

using Teams = std::list<Team>;

// The teams that nobody leads, the latest first.
class IdleTeams {
 public:
  // Never destroyed, since a thread may be in a step at exit. A forked child inherits no threads,
  // and perhaps a lock that is held, so it leaves its parent's alone.
  static IdleTeams& of_this_process() {
    static std::atomic<IdleTeams*> current{nullptr};
    IdleTeams* found = current;
    if (found != nullptr && found->process_ == process_id()) return *found;
    auto made = std::make_unique<IdleTeams>();
    return current.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
  }

  // One team of this size, or none.
  Teams take(Index size) {
    const std::scoped_lock lock(mutex_);
    Teams taken;
    const auto team = std::ranges::find(teams_, size, &Team::size);
    if (team != teams_.end()) taken.splice(taken.begin(), teams_, team);
    return taken;
  }

  void put_back(Teams& taken) {
    const std::scoped_lock lock(mutex_);
    teams_.splice(teams_.begin(), taken);
  }

 private:
  int process_ = process_id();
  std::mutex mutex_;
  Teams teams_;
};

}  // namespace

ThreadPool::~ThreadPool() {
  while (!IdleTeams::of_this_process().take(threads_).empty()) {
  }
}

void ThreadPool::lend(const std::function<void(const Workers&)>& work) const {
  if (threads_ <= 1) return work(Workers());
  IdleTeams& idle = IdleTeams::of_this_process();
  Teams taken = idle.take(threads_);
  if (taken.empty()) taken.emplace_back(threads_);
  work(Workers(taken.front()));  // If it throws, the team ends.
  idle.put_back(taken);
}

}  // namespace kvd
