#include "device/thread.h"

#include <map>
#include <thread>

#include "base/error.h"

namespace kvd {
namespace {

thread_local const Thread* current = nullptr;

}  // namespace

Thread& Thread::named(const std::string& name) {
  static std::mutex mutex;
  static auto& threads = *new std::map<std::string, Thread>;
  const std::scoped_lock lock(mutex);
  const auto [place, is_new] = threads.try_emplace(name);
  if (is_new) std::thread(&Thread::serve, &place->second).detach();
  return place->second;
}

std::future<void> Thread::post(std::function<void()> work) {
  require(is_alive(), Fault::device,
          "This process was forked from one that had used the GPU, and cannot use it. Start "
          "processes with multiprocessing's \"spawn\" method.");
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push(std::move(task));
  }
  arrived_.notify_one();
  return done;
}

void Thread::perform(const std::function<void()>& work) {
  current == this ? work() : post(std::cref(work)).get();
}

void Thread::serve() {
  current = this;
  for (;;) {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return !tasks_.empty(); });
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop();
    lock.unlock();
    task();
  }
}

}  // namespace kvd
