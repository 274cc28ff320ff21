// What a custom op is given: its attributes once, and its tensors at each call. A graph may be
// damaged, so every value is checked before a kernel sees it.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/names.h"
#include "base/platform.h"
#include "kernels/matrix.h"
#include "kernels/workers.h"
#include "ort/tensor.h"

namespace kvd::ops {

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info, std::string prefix = "")
      : info_(info), prefix_(std::move(prefix)) {}

  // Those whose names start with this.
  [[nodiscard]] Attributes within(const char* prefix) const { return Attributes(info_, prefix); }

  [[nodiscard]] float real(const char* name) const;
  [[nodiscard]] Index integer(const char* name, Index least, Index most) const;
  // The same for attributes that may be absent.
  [[nodiscard]] float real(const char* name, float absent) const;
  [[nodiscard]] Index integer(const char* name, Index least, Index most, Index absent) const;
  [[nodiscard]] Index size(const char* name) const { return integer(name, 1, Index{1} << 24); }

  // The enumerator whose place in `names` holds the attribute's text.
  template <class Enum>
  [[nodiscard]] Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    return static_cast<Enum>(place_of(name, text(name), names));
  }

  // A matrix without its data, with this many outputs in a tile.
  [[nodiscard]] Matrix matrix(Index outputs_per_tile) const;

 private:
  [[nodiscard]] std::string text(const char* name) const;

  const OrtKernelInfo* info_;
  std::string prefix_;
};

// Shared by the ops of one session, which run one at a time.
struct Workspace {
  Index threads;
  Reservation scratch;      // a kernel's own
  Reservation activations;  // between the kernels of one op
};

inline constexpr Index kAnySize = -1;

class Call {
 public:
  Call(OrtKernelContext* context, Workspace& workspace)
      : context_(context), workspace_(workspace) {}

  // An input that has this shape, unless it is optional and absent.
  [[nodiscard]] ort::Tensor input(size_t index, std::initializer_list<Index> shape) const;

  template <class T>
  [[nodiscard]] const T* data(size_t index, std::initializer_list<Index> shape) const {
    return static_cast<const T*>(input(index, shape).data);
  }

  template <class T>
  [[nodiscard]] std::span<const T> list(size_t index, Index size = kAnySize) const {
    const ort::Tensor tensor = input(index, {size});
    return {static_cast<const T*>(tensor.data), static_cast<size_t>(tensor.shape[0])};
  }

  [[nodiscard]] void* output(size_t index, ort::Shape shape) const;

  [[nodiscard]] float* result(std::initializer_list<Index> shape) const {
    return static_cast<float*>(output(0, shape));
  }

  [[nodiscard]] Workers workers() const;
  [[nodiscard]] Reservation& scratch() const { return workspace_.scratch; }
  [[nodiscard]] Reservation& activations() const { return workspace_.activations; }

 private:
  OrtKernelContext* context_;
  Workspace& workspace_;
};

class Op {
 public:
  virtual ~Op() = default;
  virtual void compute(const Call& call) const = 0;
};

struct Schema {
  const char* name;
  std::vector<ort::Type> inputs;
  size_t required_inputs;
  std::vector<ort::Type> outputs;
  std::unique_ptr<Op> (*make)(const Attributes& attributes);
};

template <class Derived>
std::unique_ptr<Op> make(const Attributes& attributes) {
  return std::make_unique<Derived>(attributes);
}

Schema embed_schema();
Schema linear_schema();
Schema rotary_schema();
Schema attention_schema();
Schema layer_schema();

}  // namespace kvd::ops
