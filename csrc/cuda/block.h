// A block of threads, in a form that a CPU can run too.
//
// Kernels are written from the block's point of view. Only what they pass to `each_thread` differs
// by thread or writes to memory, and barriers stand before and after it. So a loop over the threads
// gives the same result. Without CUDA, whoever includes this supplies CUDA's built-in names.
#pragma once

#include "cuda/arguments.h"

namespace kvd::cuda {

constexpr int kWarp = 32;

template <class Work>
__device__ void each_thread(const Work& work) {
#ifdef __CUDACC__
  __syncthreads();
  work(static_cast<int>(threadIdx.x));
  __syncthreads();
#else
  for (int i = 0; i < kThreads; ++i) work((i * 613 + 77) % kThreads);  // order must not matter
#endif
}

__device__ inline Word* partials() {
  __shared__ Word words[kThreads];
  return words;
}

template <class Give, class Combine>
__device__ Word reduce(const Give& give, Combine combine) {
  Word* words = partials();
  each_thread([=](int thread) { words[thread] = give(thread); });
  each_thread([=](int thread) {
    if (thread >= kWarp) return;
    Word result = words[thread];
    for (int i = thread + kWarp; i < kThreads; i += kWarp) result = combine(result, words[i]);
    words[thread] = result;
  });
  Word result = words[0];
  for (int i = 1; i < kWarp; ++i) result = combine(result, words[i]);
  return result;
}

template <class Give>
__device__ Word least_of(const Give& give) {
  return reduce(give, [](Word a, Word b) { return a < b ? a : b; });
}

template <class Give>
__device__ Word sum_of(const Give& give) {
  return reduce(give, [](Word a, Word b) { return a + b; });
}

}  // namespace kvd::cuda
