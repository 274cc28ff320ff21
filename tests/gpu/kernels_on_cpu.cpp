// csrc/cuda compiled for the CPU, behind the driver's calls that load and launch it.
#include <bit>
#include <cmath>
#include <functional>
#include <string_view>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

namespace {
struct {
  unsigned x;
} blockIdx;
unsigned atomicAdd(unsigned* sum, unsigned amount) { return (*sum += amount) - amount; }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
}  // namespace

#include "cuda/kernels.cu"

namespace {

using Launch = std::function<void()>;

// A launch copies its argument.
template <class Argument, void (*kKernel)(Argument)>
Launch launch_of(unsigned blocks, const void* argument) {
  return [blocks, copy = *static_cast<const Argument*>(argument)] {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) kKernel(copy);
  };
}

using Kernel = Launch (*)(unsigned, const void*);

}  // namespace

extern "C" {

// The stand-in for the runtime runs it, now or later.
void enqueue(void* stream, void (*run)(void*), void* work);

int cuModuleLoadData(const void** module, const void* image) {
  return (*module = image) == nullptr;
}
int cuModuleUnload(void* /*module*/) { return 0; }

int cuModuleGetFunction(Kernel* kernel, void* /*module*/, const char* name) {
  using namespace kvd::cuda;
  *kernel = name == std::string_view("sample_rows") ? launch_of<Sampling, sample_rows>
            : name == std::string_view("copy_runs") ? launch_of<Copying, copy_runs>
                                                    : nullptr;
  return *kernel == nullptr;
}

int cuLaunchKernel(Kernel kernel, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                   unsigned thread_y, unsigned thread_z, unsigned shared, void* stream,
                   void** arguments, void** extra) {
  if (blocks == 0 || y * z * thread_y * thread_z != 1 || threads != kvd::cuda::kThreads ||
      shared != 0 || extra != nullptr) {
    return 1;
  }
  const auto run = [](void* work) {
    (*static_cast<Launch*>(work))();
    delete static_cast<Launch*>(work);
  };
  enqueue(stream, run, new Launch(kernel(blocks, arguments[0])));
  return 0;
}
}
