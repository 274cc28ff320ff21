// Tensors over memory that someone else owns.
#pragma once

#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "ort/library.h"

namespace kvd::ort {

using Shape = std::span<const Index>;
using Value = Owned<OrtValue>;

inline Index elements(Shape shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies{});
}

constexpr Index size_of(Type type) {
  switch (type) {
    case Type::int64:
    case Type::float64:
      return 8;
    case Type::int32:
    case Type::float32:
      return 4;
    case Type::int16:
    case Type::float16:
    case Type::bfloat16:
      return 2;
    default:
      return 1;
  }
}

// A tensor over the start of `memory`.
inline Value view(std::span<std::byte> memory, Type type, const std::vector<Index>& shape,
                  const OrtMemoryInfo* place = host_memory()) {
  const auto size = static_cast<size_t>(elements(shape) * size_of(type));
  require(size <= memory.size(), Fault::model, "A tensor of ", size,
          " bytes does not fit its buffer of ", memory.size(), ".");
  return create<OrtValue>(api().CreateTensorWithDataAsOrtValue, place,
                          static_cast<void*>(memory.data()), size, shape.data(), shape.size(),
                          type);
}

// What a value holds. It is empty for a value that is absent.
struct Tensor {
  Type type = Type::any;
  Shape shape;
  const void* data = nullptr;

  Tensor(Type type, Shape shape, const void* data) : type(type), shape(shape), data(data) {}

  explicit Tensor(const OrtValue* value) {
    if (value == nullptr) return;
    const Index* sizes = nullptr;
    size_t rank = 0;
    check(api().GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
    check(api().GetTensorData(value, &data));
    shape = {sizes, rank};
  }

  [[nodiscard]] bool present() const { return type != Type::any; }
};

}  // namespace kvd::ort
