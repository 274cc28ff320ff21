/* A CUDA runtime with no GPU behind it: memory is the host's, and kernels do nothing.
 * hollow_cuda.py adds every other function that ONNX Runtime links to, as one that succeeds. */
#include <stdlib.h>
#include <string.h>

enum { kMajor = 8, kThreads = 1024, kProcessors = 132, kWarp = 32, kShared = 227 << 10 };

int cudaMalloc(void** memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaMallocHost(void** memory, size_t size) { return cudaMalloc(memory, size); }
int cudaHostAlloc(void** memory, size_t size) { return cudaMalloc(memory, size); }

int cudaMemcpy(void* to, const void* from, size_t size) {
  memmove(to, from, size);
  return 0;
}
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemcpyFromSymbol(void* to, const void* symbol, size_t size) {
  memset(to, 0, size);
  return 0;
}

static int answer(int* result, int value) {
  *result = value;
  return 0;
}
int cudaGetDeviceCount(int* count) { return answer(count, 1); }
int cudaGetDevice(int* device) { return answer(device, 0); }

int cudaStreamIsCapturing(void* stream, int* status) { return answer(status, 0); }

int cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return 0;
}

/* Each library has its own count. A call of cuBLAS counts as one launch. */
static int launches;
int hollowLaunches(void) { return launches; }
static int launch(void) { return answer(&launches, launches + 1); }
int cudaLaunchKernel(void) { return launch(); }
int __cudaLaunchKernel(void) { return launch(); }
int cudaLaunchKernelExC(void) { return launch(); }
int cublasGemmEx(void) { return launch(); }
int cublasLtMatmul(void) { return launch(); }

int cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = *total = (size_t)1 << 34;
  return 0;
}

struct Extent {
  unsigned x, y, z;
};

/* Precedes each launch. A real device would refuse these extents. */
int __cudaPushCallConfiguration(struct Extent grid, struct Extent block) {
  const unsigned threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || !threads || threads > kThreads) abort();
  return 0;
}

/* The start of cudaDeviceProp. In `rest`, CUDA 12 and 13 have their fields at other places. */
struct Properties {
  char identity[288];
  size_t memory, shared_per_block;
  int registers, warp;
  size_t pitch;
  int threads, block[3], grid[3];
  int rest[96];
};

static int describe(struct Properties* device, int processors_at, int most_shared_at) {
  *device = (struct Properties){.memory = (size_t)1 << 34,
                                .shared_per_block = kShared,
                                .warp = kWarp,
                                .threads = kThreads,
                                .block = {kThreads, kThreads, 64},
                                .grid = {1 << 30, 65535, 65535}};
  device->rest[3] = kMajor;
  device->rest[processors_at] = kProcessors;
  device->rest[most_shared_at] = kShared;
  return 0;
}
int cudaGetDeviceProperties(struct Properties* device) { return describe(device, 9, 81); }
int cudaGetDeviceProperties_v2(struct Properties* device) { return describe(device, 10, 87); }

int cudaDeviceGetAttribute(int* value, int which) {
  return answer(value, which == 75   ? kMajor
                       : which == 16 ? kProcessors
                       : which == 97 ? kShared
                                     : 0);
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return answer(blocks, 1);
}
