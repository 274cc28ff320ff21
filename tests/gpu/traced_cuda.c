/* Adds to ../hollow_cuda.c a driver with one GPU of 1 GiB, and prints the calls that matter
 * as "name stream amount thread". */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kOutOfMemory = 2 };
static const size_t kMemory = (size_t)1 << 30;
static size_t used, streams, capturing;

static int trace(const char* name, size_t stream, size_t amount) {
  printf("%s %zu %zu %zu\n", name, stream, amount, (size_t)pthread_self());
  return fflush(stdout);
}

static int answer(int* result, int value) {
  *result = value;
  return 0;
}
int cuInit(void) { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuDeviceGetCount(int* count) { return answer(count, 1); }
int cuDeviceGet(int* device) { return answer(device, 0); }
int cuDeviceGetName(void) { return 0; }
int cuDeviceGetAttribute(int* value, int which) { return answer(value, which == 75 ? 9 : 0); }

const char* cudaGetErrorString(void) { return "out of memory"; }

int cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = kMemory - used;
  *total = kMemory;
  return trace("measure", 0, used);
}

/* A block starts with its size. */
int cudaMalloc(void** memory, size_t size) {
  if (used + size > kMemory) return kOutOfMemory;
  size_t* block = aligned_alloc(256, (size + 511) / 256 * 256);
  used += * block = size;
  *memory = (char*)block + 256;
  return trace(capturing ? "illegal" : "malloc", 0, size);
}
int cudaFree(char* memory) {
  if (!memory) return 0;
  size_t* block = (size_t*)(memory - 256);
  used -= *block;
  trace("free", 0, *block);
  free(block);
  return 0;
}
int cudaMallocHost(void** memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaHostAlloc(void** memory, size_t size) { return cudaMallocHost(memory, size); }

int cudaStreamCreateWithFlags(size_t* stream) { return trace("create", *stream = ++streams, 0); }
int cudaStreamDestroy(size_t stream) { return trace("destroy", stream, 0); }
int cudaStreamSynchronize(size_t stream) {
  return trace(capturing ? "illegal" : "wait", stream, 0);
}

/* ONNX Runtime's kernels write nothing here, so new memory starts as something like logits. */
int cudaMemsetAsync(float* to, int value, size_t size, size_t stream) {
  memset(to, value, size);
  for (size_t i = 0; i < size / 4 && i < 1 << 16; ++i) to[i] = (float)(i * 37 % 101) / 16;
  return trace("memset", stream, size);
}
int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, size_t stream) {
  memmove(to, from, size);
  const char* name = kind == 1 ? "upload" : kind == 2 ? "download" : "copy";
  /* A replay would read or write the same host address again. */
  return trace(capturing && kind < 3 ? "illegal" : name, stream, size);
}

struct Extent {
  unsigned x, y, z;
};
int __cudaPushCallConfiguration(struct Extent grid, struct Extent block, size_t shared,
                                size_t stream) {
  return trace("kernel", stream, 0);
}

/* For kernels_on_cpu.cpp. */
void enqueue(size_t stream, void (*run)(void*), void* work) {
  run(work);
  trace(capturing ? "illegal" : "ours", stream, 0);
}

int cudaStreamBeginCapture(size_t stream, int mode) {
  if (getenv("REFUSE_CAPTURE")) return kOutOfMemory;
  return trace("capture", capturing = stream, mode);
}
int cudaStreamIsCapturing(size_t stream, int* status) {
  return answer(status, capturing && capturing == stream);
}
int cudaStreamEndCapture(size_t stream, size_t* graph) {
  *graph = 1;
  capturing = 0;
  return 0;
}
int cudaGraphLaunch(size_t graph, size_t stream) { return trace("replay", stream, 0); }
