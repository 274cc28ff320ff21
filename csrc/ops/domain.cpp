#include "ops/domain.h"

namespace kvd::ops {
namespace {

struct Kernel {
  std::unique_ptr<Op> op;
  Workspace* workspace;
};

const Domain::Registration& registration(const OrtCustomOp* op) {
  return static_cast<const Domain::Registration&>(*reinterpret_cast<const ort::CustomOp*>(op));
}

const Schema& schema(const OrtCustomOp* op) { return registration(op).schema; }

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

ort::CustomOp callbacks() {
  using Self = const OrtCustomOp*;
  ort::CustomOp op{};
  op.version = ort::kApiVersion;
  op.GetName = [](Self self) { return schema(self).name; };
  op.GetExecutionProviderType = [](Self) -> const char* { return "CPUExecutionProvider"; };
  op.GetInputType = [](Self self, size_t i) { return schema(self).inputs[i]; };
  op.GetInputTypeCount = [](Self self) { return schema(self).inputs.size(); };
  op.GetOutputType = [](Self self, size_t i) { return schema(self).outputs[i]; };
  op.GetOutputTypeCount = [](Self self) { return schema(self).outputs.size(); };
  op.GetInputCharacteristic = [](Self self, size_t i) {
    return i < schema(self).required_inputs ? ort::Presence::required : ort::Presence::optional;
  };
  op.GetOutputCharacteristic = [](Self, size_t) { return ort::Presence::required; };
  op.GetInputMemoryType = [](Self, size_t) { return ort::kDefaultMemory; };
  op.CreateKernelV2 = [](Self self, const void*, const OrtKernelInfo* info, void** kernel) {
    return guarded([&] {
      *kernel = new Kernel{schema(self).make(Attributes(info)), registration(self).workspace};
    });
  };
  op.KernelComputeV2 = [](void* state, OrtKernelContext* context) {
    const auto* kernel = static_cast<const Kernel*>(state);
    return guarded([&] { kernel->op->compute(Call(context, *kernel->workspace)); });
  };
  op.KernelDestroy = [](void* state) { delete static_cast<Kernel*>(state); };
  return op;
}

}  // namespace

Domain::Domain(Index threads)
    : workspace_{threads, {}, {}},
      handle_(ort::create<OrtCustomOpDomain>(ort::api().CreateCustomOpDomain, "kvdecode")) {
  for (const auto describe :
       {embed_schema, linear_schema, rotary_schema, attention_schema, layer_schema}) {
    registrations_.push_back({callbacks(), describe(), &workspace_});
    const ort::CustomOp* op = &registrations_.back();
    ort::check(ort::api().CustomOpDomain_Add(handle(), reinterpret_cast<const OrtCustomOp*>(op)));
  }
}

}  // namespace kvd::ops
