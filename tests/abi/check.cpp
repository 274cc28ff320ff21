// Compares csrc/ort/abi.h with ONNX Runtime's own header. It passes if it compiles:
//   c++ -std=c++20 -fsyntax-only -I csrc -isystem ORT_HEADERS tests/abi/check.cpp
#include <onnxruntime_c_api.h>

#include <cstddef>
#include <type_traits>

#include "ort/abi.h"

// ORT marks its functions with attributes, such as warn_unused_result, that are not part of a call.
#pragma GCC diagnostic ignored "-Wignored-attributes"

namespace kvd::ort {
namespace {

// A type as the calling convention sees it: an enum is an int, and the API table is opaque.
template <class T>
struct Lowered {
  using type = T;
};
template <class T>
using Lower = typename Lowered<T>::type;
template <class T>
  requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Lowered<T> {
  using type = int;
};
template <class T>
struct Lowered<T*> {
  using type = Lower<T>*;
};
template <>
struct Lowered<const OrtApi> {
  using type = const void;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Lowered<Result(Parameters...) noexcept(kNoexcept)> {
  using type = Lower<Result>(Lower<Parameters>...);
};

template <class Ours, class Theirs>
constexpr bool kAlike = std::is_same_v<Lower<Ours>, Lower<Theirs>>;

#define CHECK_FUNCTION(slot, result, name, parameters)                               \
  static_assert(offsetof(OrtApi, name) == (slot) * sizeof(void*), "slot of " #name); \
  static_assert(kAlike<decltype(Api::name), decltype(OrtApi::name)>, "type of " #name);
KVD_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_PLACE(Ours, name)                                      \
  static_assert(offsetof(Ours, name) == offsetof(Ort##Ours, name) && \
                    sizeof(Ours::name) == sizeof(Ort##Ours::name),   \
                "place of " #name)
#define CHECK_FIELD(Ours, name) \
  CHECK_PLACE(Ours, name);      \
  static_assert(kAlike<decltype(Ours::name), decltype(Ort##Ours::name)>, "type of " #name)

static_assert(sizeof(ApiBase) == sizeof(OrtApiBase));
CHECK_FIELD(ApiBase, GetApi);
CHECK_FIELD(ApiBase, GetVersionString);

static_assert(sizeof(CustomOp) == sizeof(OrtCustomOp));
CHECK_FIELD(CustomOp, version);
CHECK_FIELD(CustomOp, GetName);
CHECK_FIELD(CustomOp, GetExecutionProviderType);
CHECK_FIELD(CustomOp, GetInputType);
CHECK_FIELD(CustomOp, GetInputTypeCount);
CHECK_FIELD(CustomOp, GetOutputType);
CHECK_FIELD(CustomOp, GetOutputTypeCount);
CHECK_FIELD(CustomOp, KernelDestroy);
CHECK_FIELD(CustomOp, GetInputCharacteristic);
CHECK_FIELD(CustomOp, GetOutputCharacteristic);
CHECK_FIELD(CustomOp, GetInputMemoryType);
CHECK_FIELD(CustomOp, CreateKernelV2);
CHECK_FIELD(CustomOp, KernelComputeV2);

// The callbacks that stay null.
CHECK_PLACE(CustomOp, CreateKernel);
CHECK_PLACE(CustomOp, KernelCompute);
CHECK_PLACE(CustomOp, GetVariadicInputMinArity);
CHECK_PLACE(CustomOp, GetVariadicInputHomogeneity);
CHECK_PLACE(CustomOp, GetVariadicOutputMinArity);
CHECK_PLACE(CustomOp, GetVariadicOutputHomogeneity);
CHECK_PLACE(CustomOp, InferOutputShapeFn);
CHECK_PLACE(CustomOp, GetStartVersion);
CHECK_PLACE(CustomOp, GetEndVersion);
CHECK_PLACE(CustomOp, GetMayInplace);
CHECK_PLACE(CustomOp, ReleaseMayInplace);
CHECK_PLACE(CustomOp, GetAliasMap);
CHECK_PLACE(CustomOp, ReleaseAliasMap);

#define CHECK_VALUE(ours, theirs) \
  static_assert(static_cast<int>(ours) == (theirs), "value of " #ours)

CHECK_VALUE(kApiVersion, ORT_API_VERSION);
CHECK_VALUE(kLogFatal, ORT_LOGGING_LEVEL_FATAL);
CHECK_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT);
CHECK_VALUE(kDeviceAllocator, OrtDeviceAllocator);
CHECK_VALUE(kDefaultMemory, OrtMemTypeDefault);
CHECK_VALUE(kDefaultDeviceMemory, OrtDeviceMemoryType_DEFAULT);
CHECK_VALUE(kHostDevice, OrtMemoryInfoDeviceType_CPU);
CHECK_VALUE(Presence::variadic, INPUT_OUTPUT_VARIADIC);
CHECK_VALUE(Optimization::none, ORT_DISABLE_ALL);
CHECK_VALUE(Optimization::all, ORT_ENABLE_ALL);
CHECK_VALUE(Type::any, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
CHECK_VALUE(Type::float32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
CHECK_VALUE(Type::uint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
CHECK_VALUE(Type::int8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
CHECK_VALUE(Type::int16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16);
CHECK_VALUE(Type::int32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
CHECK_VALUE(Type::int64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
CHECK_VALUE(Type::boolean, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
CHECK_VALUE(Type::float16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
CHECK_VALUE(Type::float64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
CHECK_VALUE(Type::bfloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);

}  // namespace
}  // namespace kvd::ort
