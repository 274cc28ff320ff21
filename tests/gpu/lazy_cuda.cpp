// A CUDA runtime whose stream does nothing until it is waited for. So a missing wait, or staging
// memory that is used again too soon, gives wrong values.
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

namespace {

std::vector<std::function<void()>> queued;

int later(std::function<void()> work) {
  queued.push_back(std::move(work));
  return 0;
}

}  // namespace

extern "C" {

void enqueue(void* /*stream*/, void (*run)(void*), void* work) {
  later([=] { run(work); });
}
int cudaMemsetAsync(void* to, int value, size_t size) {
  return later([=] { std::memset(to, value, size); });
}
int cudaMemcpyAsync(void* to, const void* from, size_t size) {
  return later([=] { std::memcpy(to, from, size); });
}
int cudaStreamSynchronize() {
  for (const auto& work : queued) work();
  queued.clear();
  return 0;
}

int cudaMalloc(void** memory, size_t size) { return (*memory = std::malloc(size)) == nullptr; }
int cudaMallocHost(void** memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFree(void* memory) {
  cudaStreamSynchronize();
  std::free(memory);
  return 0;
}
int cudaFreeHost(void* memory) { return cudaFree(memory); }

int cudaSetDevice() { return 0; }
int cudaStreamCreateWithFlags() { return 0; }
int cudaStreamDestroy() { return 0; }
int cudaGetLastError() { return 0; }
const char* cudaGetErrorString() { return "refused"; }
}
