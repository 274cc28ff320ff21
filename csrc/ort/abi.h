// The part of ONNX Runtime's C API (version 24) that kvdecode calls. ORT's wheels carry no
// headers, so it is declared here; tests/abi/check.cpp compares it with the official header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

struct OrtAllocator;
struct OrtCUDAProviderOptionsV2;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtEpAssignedNode;
struct OrtEpAssignedSubgraph;
struct OrtEpDevice;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtRunOptions;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtSyncStream;
struct OrtValue;

namespace kvd::ort {

inline constexpr uint32_t kApiVersion = 24;

// NOLINTBEGIN(performance-enum-size): these are C enums
enum class Type : int {
  any = 0,
  float32 = 1,
  uint8 = 2,
  int8 = 3,
  int16 = 5,
  int32 = 6,
  int64 = 7,
  boolean = 9,
  float16 = 10,
  float64 = 11,
  bfloat16 = 16,
};
enum class Presence : int { variadic = 2 };
enum class Optimization : int { none = 0, all = 99 };
// NOLINTEND(performance-enum-size)

inline constexpr int kLogFatal = 4;
inline constexpr int kInvalidArgument = 2;
inline constexpr int kDeviceAllocator = 0;
inline constexpr int kDefaultMemory = 0;
inline constexpr int kDefaultDeviceMemory = 0;
inline constexpr int kHostDevice = 0;

using Status = OrtStatus*;
using PathChar = std::filesystem::path::value_type;

// Each function's slot in the API table, result, name and parameters.
// clang-format off
#define KVD_ORT_FUNCTIONS(X) \
  X(0, Status, CreateStatus, (int, const char*)) \
  X(2, const char*, GetErrorMessage, (const OrtStatus*)) \
  X(3, Status, CreateEnv, (int, const char*, OrtEnv**)) \
  X(6, Status, DisableTelemetryEvents, (const OrtEnv*)) \
  X(7, Status, CreateSession, (const OrtEnv*, const PathChar*, const OrtSessionOptions*, OrtSession**)) \
  X(8, Status, CreateSessionFromArray, (const OrtEnv*, const void*, size_t, const OrtSessionOptions*, OrtSession**)) \
  X(9, Status, Run, (OrtSession*, const OrtRunOptions*, const char* const*, const OrtValue* const*, size_t, const char* const*, size_t, OrtValue**)) \
  X(10, Status, CreateSessionOptions, (OrtSessionOptions**)) \
  X(17, Status, DisableMemPattern, (OrtSessionOptions*)) \
  X(23, Status, SetSessionGraphOptimizationLevel, (OrtSessionOptions*, Optimization)) \
  X(24, Status, SetIntraOpNumThreads, (OrtSessionOptions*, int)) \
  X(26, Status, CreateCustomOpDomain, (const char*, OrtCustomOpDomain**)) \
  X(27, Status, CustomOpDomain_Add, (OrtCustomOpDomain*, const OrtCustomOp*)) \
  X(28, Status, AddCustomOpDomain, (OrtSessionOptions*, OrtCustomOpDomain*)) \
  X(30, Status, SessionGetInputCount, (const OrtSession*, size_t*)) \
  X(36, Status, SessionGetInputName, (const OrtSession*, size_t, OrtAllocator*, char**)) \
  X(39, Status, CreateRunOptions, (OrtRunOptions**)) \
  X(49, Status, CreateTensorWithDataAsOrtValue, (const OrtMemoryInfo*, void*, size_t, const int64_t*, size_t, Type, OrtValue**)) \
  X(51, Status, GetTensorMutableData, (OrtValue*, void**)) \
  X(68, Status, CreateMemoryInfo, (const char*, int, int, int, OrtMemoryInfo**)) \
  X(69, Status, CreateCpuMemoryInfo, (int, int, OrtMemoryInfo**)) \
  X(75, Status, AllocatorAlloc, (OrtAllocator*, size_t, void**)) \
  X(76, Status, AllocatorFree, (OrtAllocator*, void*)) \
  X(78, Status, GetAllocatorWithDefaultOptions, (OrtAllocator**)) \
  X(85, Status, KernelInfoGetAttribute_float, (const OrtKernelInfo*, const char*, float*)) \
  X(86, Status, KernelInfoGetAttribute_int64, (const OrtKernelInfo*, const char*, int64_t*)) \
  X(87, Status, KernelInfoGetAttribute_string, (const OrtKernelInfo*, const char*, char*, size_t*)) \
  X(90, Status, KernelContext_GetInput, (const OrtKernelContext*, size_t, const OrtValue**)) \
  X(91, Status, KernelContext_GetOutput, (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
  X(93, void, ReleaseStatus, (OrtStatus*)) \
  X(94, void, ReleaseMemoryInfo, (OrtMemoryInfo*)) \
  X(95, void, ReleaseSession, (OrtSession*)) \
  X(96, void, ReleaseValue, (OrtValue*)) \
  X(97, void, ReleaseRunOptions, (OrtRunOptions*)) \
  X(100, void, ReleaseSessionOptions, (OrtSessionOptions*)) \
  X(101, void, ReleaseCustomOpDomain, (OrtCustomOpDomain*)) \
  X(130, Status, AddSessionConfigEntry, (OrtSessionOptions*, const char*, const char*)) \
  X(131, Status, CreateAllocator, (const OrtSession*, const OrtMemoryInfo*, OrtAllocator**)) \
  X(132, void, ReleaseAllocator, (OrtAllocator*)) \
  X(165, Status, AddRunConfigEntry, (OrtRunOptions*, const char*, const char*)) \
  X(204, Status, SessionOptionsAppendExecutionProvider_CUDA_V2, (OrtSessionOptions*, const OrtCUDAProviderOptionsV2*)) \
  X(205, Status, CreateCUDAProviderOptions, (OrtCUDAProviderOptionsV2**)) \
  X(206, Status, UpdateCUDAProviderOptions, (OrtCUDAProviderOptionsV2*, const char* const*, const char* const*, size_t)) \
  X(208, void, ReleaseCUDAProviderOptions, (OrtCUDAProviderOptionsV2*)) \
  X(225, void, MemoryInfoGetDeviceType, (const OrtMemoryInfo*, int*)) \
  X(263, Status, UpdateCUDAProviderOptionsWithValue, (OrtCUDAProviderOptionsV2*, const char*, void*)) \
  X(301, Status, RegisterExecutionProviderLibrary, (OrtEnv*, const char*, const PathChar*)) \
  X(303, Status, GetEpDevices, (const OrtEnv*, const OrtEpDevice* const**, size_t*)) \
  X(304, Status, SessionOptionsAppendExecutionProvider_V2, (OrtSessionOptions*, OrtEnv*, const OrtEpDevice* const*, size_t, const char* const*, const char* const*, size_t)) \
  X(312, const char*, EpDevice_EpName, (const OrtEpDevice*)) \
  X(374, const OrtMemoryInfo*, EpDevice_MemoryInfo, (const OrtEpDevice*, int)) \
  X(378, Status, GetTensorData, (const OrtValue*, const void**)) \
  X(380, Status, SessionGetMemoryInfoForInputs, (const OrtSession*, const OrtMemoryInfo**, size_t)) \
  X(386, Status, CopyTensors, (const OrtEnv*, const OrtValue* const*, OrtValue* const*, OrtSyncStream*, size_t)) \
  X(407, Status, Session_GetEpGraphAssignmentInfo, (const OrtSession*, const OrtEpAssignedSubgraph* const**, size_t*)) \
  X(408, Status, EpAssignedSubgraph_GetEpName, (const OrtEpAssignedSubgraph*, const char**)) \
  X(409, Status, EpAssignedSubgraph_GetNodes, (const OrtEpAssignedSubgraph*, const OrtEpAssignedNode* const**, size_t*)) \
  X(412, Status, EpAssignedNode_GetOperatorType, (const OrtEpAssignedNode*, const char**)) \
  X(414, Status, GetTensorElementTypeAndShapeDataReference, (const OrtValue*, Type*, const int64_t**, size_t*))
// clang-format on

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators
#define KVD_MEMBER(slot, result, name, parameters) result(*name) parameters;
  KVD_ORT_FUNCTIONS(KVD_MEMBER)
#undef KVD_MEMBER
};

struct ApiBase {
  const void* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

// OrtCustomOp. The callbacks that we leave null are plain pointers.
struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  Type (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  Type (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const OrtCustomOp*);
  int (*GetVariadicInputHomogeneity)(const OrtCustomOp*);
  int (*GetVariadicOutputMinArity)(const OrtCustomOp*);
  int (*GetVariadicOutputHomogeneity)(const OrtCustomOp*);
  Status (*CreateKernelV2)(const OrtCustomOp*, const void* api, const OrtKernelInfo*, void**);
  Status (*KernelComputeV2)(void*, OrtKernelContext*);
  void* InferOutputShapeFn;
  void* GetStartVersion;
  void* GetEndVersion;
  void* GetMayInplace;
  void* ReleaseMayInplace;
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

}  // namespace kvd::ort
