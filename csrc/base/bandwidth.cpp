#include "base/bandwidth.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "base/reservation.h"

namespace kvd {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kReadStreams = 4;
constexpr int kPasses = 5;
constexpr std::chrono::milliseconds kPassTime{30};
constexpr int kSweeps = 2;  // in a pass, so that starting its threads takes no part worth counting

// Memory moves whole cache lines, so one byte of each is enough, whatever the instruction set.
void sweep(const volatile char* part, size_t stream_bytes) {
  for (size_t at = 0; at < stream_bytes; at += kLine) {
    for (size_t stream = 0; stream < kReadStreams; ++stream) {
      [[maybe_unused]] const char byte = part[stream * stream_bytes + at];
    }
  }
}

template <class Body>
double seconds_on(size_t threads, const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::future<void>> others;
  for (size_t thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(std::launch::async, body, thread));
  }
  body(0);
  for (auto& other : others) other.get();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double read_bandwidth(size_t threads, size_t bytes) {
  require(threads > 0, Fault::request, "Measuring the bandwidth needs at least one thread.");
  // An odd number of lines keeps the streams out of each other's cache sets.
  const size_t stream_bytes = ((bytes / threads / kReadStreams / kLine) | 1U) * kLine;
  const size_t part_bytes = kReadStreams * stream_bytes;
  const Reservation buffer(threads * part_bytes);
  const auto part = [&](size_t thread) { return buffer.data<char>() + thread * part_bytes; };

  // Pages that were never written are all the same page of zeros, which would stay in the cache.
  seconds_on(threads, [&](size_t thread) { std::memset(part(thread), 1, part_bytes); });
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const double seconds = seconds_on(threads, [&](size_t thread) {
      for (int i = 0; i < kSweeps; ++i) sweep(part(thread), stream_bytes);
    });
    best = std::max(best, static_cast<double>(kSweeps * buffer.size()) / seconds);
  }
  return best;
}

double peak_rate(size_t threads, const std::function<double()>& work) {
  require(threads > 0, Fault::request, "Measuring the peak needs at least one thread.");
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    std::vector<double> done(threads);
    const auto end = std::chrono::steady_clock::now() + kPassTime;
    const double seconds = seconds_on(threads, [&](size_t thread) {
      double sum = work();
      while (std::chrono::steady_clock::now() < end) sum += work();
      done[thread] = sum;
    });
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / seconds);
  }
  return best;
}

}  // namespace kvd
