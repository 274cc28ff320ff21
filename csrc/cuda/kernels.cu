// kvdecode's own CUDA kernels. kvdecode/runtime/cuda_kernels.py compiles them for the GPU at hand.
#include "cuda/sample.h"

namespace kvd::cuda {

extern "C" __global__ void __launch_bounds__(kThreads) sample_rows(Sampling all) {
  sample_row(all, all.draws[blockIdx.x]);
}

extern "C" __global__ void __launch_bounds__(kThreads) copy_runs(Copying all) {
  const Run run = all.runs[blockIdx.x];
  const unsigned* from = all.from + run.from * all.row_words;
  unsigned* to = all.to + run.to * all.row_words;
  each_thread([=](int thread) {
    for (long long i = thread; i < run.count * all.row_words; i += kThreads) to[i] = from[i];
  });
}

}  // namespace kvd::cuda
