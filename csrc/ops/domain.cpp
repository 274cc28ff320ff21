#include "ops/domain.h"

#include "ops/stages.h"

namespace kvd::ops {
namespace {

// No exception may cross into ORT.
template <class Body>
ort::Status guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return ort::api().CreateStatus(ort::kInvalidArgument, error.what());
  }
}

}  // namespace

Domain::Domain(Index threads)
    : ort::CustomOp{},
      threads_(threads),
      handle_(ort::create<OrtCustomOpDomain>(ort::api().CreateCustomOpDomain, "kvdecode")) {
  using Self = const OrtCustomOp*;
  version = ort::kApiVersion;
  GetName = [](Self) { return "Stages"; };
  GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
  GetInputTypeCount = GetOutputTypeCount = [](Self) -> size_t { return 1; };
  GetInputType = GetOutputType = [](Self, size_t) { return ort::Type::any; };
  GetInputCharacteristic =
      GetOutputCharacteristic = [](Self, size_t) { return ort::Presence::variadic; };
  GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
  GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 0; };
  GetInputMemoryType = [](Self, size_t) { return ort::kDefaultMemory; };
  CreateKernelV2 = [](Self self, const void*, const OrtKernelInfo* info, void** kernel) {
    const auto* domain = static_cast<const Domain*>(reinterpret_cast<const ort::CustomOp*>(self));
    return guarded([&] { *kernel = new Stages(info, domain->threads_); });
  };
  KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return guarded([&] { static_cast<Stages*>(kernel)->run(context); });
  };
  KernelDestroy = [](void* kernel) { delete static_cast<Stages*>(kernel); };
  const ort::CustomOp* op = this;
  ort::check(ort::api().CustomOpDomain_Add(handle(), reinterpret_cast<Self>(op)));
}

}  // namespace kvd::ops
