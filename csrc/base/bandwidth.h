// How fast this machine's memory can be read: the limit on decoding one stream.
#pragma once

#include <cstddef>

namespace kvd {

// Bytes a second, at the best of several passes over a buffer of about `bytes`, which should be far
// larger than the caches. Each thread reads four streams, since one leaves the memory partly idle.
double read_bandwidth(size_t threads, size_t bytes);

}  // namespace kvd
