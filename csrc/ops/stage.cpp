#include "ops/stage.h"

#include <algorithm>

namespace kvd::ops {
namespace {

std::string spell(ort::Shape shape) {
  std::string text;
  for (const Index size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

bool failed(ort::Status status) { return ort::Owned<OrtStatus>(status) != nullptr; }

}  // namespace

std::string Attributes::key(const char* name) const {
  return std::to_string(stage_) + "." + prefix_ + name;
}

float Attributes::real(const char* name) const {
  float value = 0;
  ort::check(ort::api().KernelInfoGetAttribute_float(info_, key(name).c_str(), &value));
  return value;
}

Index Attributes::integer(const char* name, Index least, Index most) const {
  Index value = 0;
  ort::check(ort::api().KernelInfoGetAttribute_int64(info_, key(name).c_str(), &value));
  require(least <= value && value <= most, Fault::model, name, " is ", value, ", outside ", least,
          " to ", most);
  return value;
}

float Attributes::real(const char* name, float absent) const {
  float value = 0;
  return failed(ort::api().KernelInfoGetAttribute_float(info_, key(name).c_str(), &value)) ? absent
                                                                                           : value;
}

Index Attributes::integer(const char* name, Index least, Index most, Index absent) const {
  Index value = 0;
  if (failed(ort::api().KernelInfoGetAttribute_int64(info_, key(name).c_str(), &value))) {
    return absent;
  }
  return integer(name, least, most);
}

std::string Attributes::text(const char* name) const {
  size_t size = 0;
  if (failed(ort::api().KernelInfoGetAttribute_string(info_, key(name).c_str(), nullptr, &size))) {
    return "none";
  }
  std::vector<char> value(size);
  ort::check(
      ort::api().KernelInfoGetAttribute_string(info_, key(name).c_str(), value.data(), &size));
  return value.data();
}

Operand Attributes::operand(const char* name) {
  const Operand found = optional_operand(name);
  require(found.number != Operand::kAbsent, Fault::model, name, " is missing");
  return found;
}

Operand Attributes::optional_operand(const char* name) {
  const Index number = integer(name, -stage_, Operand::kAbsent - 1, Operand::kAbsent);
  if (number < 0) reads_.push_back(-1 - number);
  return {name, number, integer((std::string(name) + ".start").c_str(), 0, Operand::kAbsent, 0)};
}

ort::Tensor Step::input(Operand operand, ort::Type type, std::initializer_list<Index> shape) const {
  ort::Tensor tensor(nullptr);
  if (operand.number == Operand::kAbsent) return tensor;
  if (operand.number < 0) {
    const Result& given = results_[-1 - operand.number];
    tensor = {ort::Type::float32, {given.shape.data(), given.rank}, given.memory->data()};
  } else {
    const OrtValue* value = nullptr;
    ort::check(ort::api().KernelContext_GetInput(context_, operand.number, &value));
    tensor = ort::Tensor(value);
  }
  require(tensor.present() && (type == ort::Type::any || tensor.type == type), Fault::model,
          operand.name, " is missing, or has another type");
  const auto fits = [](Index size, Index wanted) { return wanted == kAnySize || size == wanted; };
  if (!std::ranges::equal(tensor.shape, shape, fits)) {
    fail(Fault::model, operand.name, " has shape ", spell(tensor.shape), ", not ", spell(shape));
  }
  return tensor;
}

Columns Step::columns(Operand operand, Index rows, Index width) const {
  const ort::Tensor tensor = input(operand, ort::Type::float32, {rows, kAnySize});
  if (!tensor.present()) return {};
  if (operand.start + width > tensor.shape[1]) {
    fail(Fault::model, operand.name, " has shape ", spell(tensor.shape), ", which is too narrow");
  }
  const Index start = tensor.shape[0] > 0 ? operand.start : 0;
  return {static_cast<const float*>(tensor.data) + start, tensor.shape[0], tensor.shape[1]};
}

float* Step::result(std::initializer_list<Index> shape) const {
  Result& own = results_.back();
  if (own.memory == nullptr) return static_cast<float*>(output(0, shape));
  std::ranges::copy(shape, own.shape.begin());
  own.rank = shape.size();
  return own.memory->at_least<float>(ort::elements(shape));
}

void* Step::output(Index index, ort::Shape shape) const {
  OrtValue* value = nullptr;
  ort::check(
      ort::api().KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  require(value != nullptr, Fault::model, "output ", index, " is missing");
  require(index != 0 || ort::Tensor(value).type == ort::Type::float32, Fault::model,
          "the result is not float32");
  void* data = nullptr;
  ort::check(ort::api().GetTensorMutableData(value, &data));
  return data;
}

}  // namespace kvd::ops
