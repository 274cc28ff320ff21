#include "ops/op.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace kvd::ops {
namespace {

std::string spell(ort::Shape shape) {
  std::string text;
  for (const Index size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

void on_ort_threads(void* context, Index count, Workers::Body body, void* state) {
  ort::check(ort::api().KernelContext_ParallelFor(static_cast<const OrtKernelContext*>(context),
                                                  body, count, 0, state));
}

#ifdef __SANITIZE_THREAD__
// ORT is not instrumented, so the sanitizer has to be told that its pool forks and joins.
void parallel_for(void* context, Index count, Workers::Body body, void* state) {
  using Job = std::pair<Workers::Body, void*>;
  Job job{body, state};
  __tsan_release(&job.first);
  const Workers::Body watched = [](void* address, size_t worker) {
    Job& job = *static_cast<Job*>(address);
    __tsan_acquire(&job.first);
    job.first(job.second, worker);
    __tsan_release(&job.second);
  };
  on_ort_threads(context, count, watched, &job);
  __tsan_acquire(&job.second);
}
#else
constexpr Workers::Launch parallel_for = on_ort_threads;
#endif

}  // namespace

float Attributes::real(const char* name) const {
  float value = 0;
  ort::check(ort::api().KernelInfoGetAttribute_float(info_, (prefix_ + name).c_str(), &value));
  return value;
}

Index Attributes::integer(const char* name, Index least, Index most) const {
  Index value = 0;
  ort::check(ort::api().KernelInfoGetAttribute_int64(info_, (prefix_ + name).c_str(), &value));
  require(least <= value && value <= most, Fault::model, name, " is ", value, ", outside ", least,
          " to ", most);
  return value;
}

float Attributes::real(const char* name, float absent) const {
  float value = 0;
  const ort::Owned<OrtStatus> failure(
      ort::api().KernelInfoGetAttribute_float(info_, (prefix_ + name).c_str(), &value));
  return failure ? absent : value;
}

Index Attributes::integer(const char* name, Index least, Index most, Index absent) const {
  Index value = 0;
  const ort::Owned<OrtStatus> failure(
      ort::api().KernelInfoGetAttribute_int64(info_, (prefix_ + name).c_str(), &value));
  return failure ? absent : integer(name, least, most);
}

std::string Attributes::text(const char* name) const {
  std::array<char, 64> value{};
  size_t size = value.size();
  ort::check(ort::api().KernelInfoGetAttribute_string(info_, (prefix_ + name).c_str(), value.data(),
                                                      &size));
  return value.data();
}

Matrix Attributes::matrix(Index outputs_per_tile) const {
  constexpr std::string_view fine = "_fine";
  std::string name = text("format");
  const bool twice = name.starts_with("int") && name.ends_with(fine);
  if (twice) name.resize(name.size() - fine.size());
  const Index format = place_of("format", name,
                                {"fp32", "fp16", "bf16", "int8", "int4", "int8_wide", "int4_wide",
                                 "int8_shifted", "int4_shifted", "int8_split", "int4_split"});
  return {static_cast<Format>(format), size("inputs"), ceil_div(size("outputs"), outputs_per_tile),
          nullptr, twice ? 2 : 1};
}

ort::Tensor Call::input(size_t index, std::initializer_list<Index> shape) const {
  const OrtValue* value = nullptr;
  ort::check(ort::api().KernelContext_GetInput(context_, index, &value));
  const ort::Tensor tensor(value);
  const auto fits = [](Index size, Index wanted) { return wanted == kAnySize || size == wanted; };
  if (tensor.present() && !std::ranges::equal(tensor.shape, shape, fits)) {
    fail(Fault::model, "input ", index, " has shape ", spell(tensor.shape), ", not ", spell(shape));
  }
  return tensor;
}

void* Call::output(size_t index, ort::Shape shape) const {
  OrtValue* value = nullptr;
  ort::check(
      ort::api().KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  require(value != nullptr, Fault::model, "output ", index, " is missing");
  void* data = nullptr;
  ort::check(ort::api().GetTensorMutableData(value, &data));
  return data;
}

Workers Call::workers() const { return {workspace_.threads, context_, parallel_for}; }

}  // namespace kvd::ops
