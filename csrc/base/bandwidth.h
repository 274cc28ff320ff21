// This machine's limits: how fast its memory can be read, and how fast it can do some work.
#pragma once

#include <cstddef>
#include <functional>

namespace kvd {

// Bytes a second, at the best of several passes over a buffer of about `bytes`, which should be far
// larger than the caches. Each thread reads four streams, since one leaves the memory partly idle.
double read_bandwidth(size_t threads, size_t bytes);

// How much the threads do in a second, at the best of several passes. Each calls work(), which
// should be brief and says how much it did, again and again.
double peak_rate(size_t threads, const std::function<double()>& work);

}  // namespace kvd
