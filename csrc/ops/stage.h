// What a stage is given: its attributes once, and its tensors at each step. A graph may be damaged,
// so every value is checked before a kernel sees it.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/names.h"
#include "base/reservation.h"
#include "kernels/columns.h"
#include "kernels/workers.h"
#include "ort/tensor.h"

namespace kvd::ops {

// An input of the node, from 0 up, or the result of an earlier stage, from -1 down.
struct Operand {
  static constexpr Index kAbsent = Index{1} << 24;
  const char* name;
  Index number;
  Index start = 0;  // the first column, where only some are read
};

// Those of one stage, whose names start with its index and a dot.
class Attributes {
 public:
  Attributes(const OrtKernelInfo* info, Index stage) : info_(info), stage_(stage) {}

  [[nodiscard]] float real(const char* name) const;
  [[nodiscard]] Index integer(const char* name, Index least, Index most) const;
  // The same for attributes that may be absent.
  [[nodiscard]] float real(const char* name, float absent) const;
  [[nodiscard]] Index integer(const char* name, Index least, Index most, Index absent) const;

  [[nodiscard]] Index size(const char* name) const { return integer(name, 1, Index{1} << 24); }
  // The enumerator whose place in `names` holds the attribute's text. An absent one is "none".
  template <class Enum>
  [[nodiscard]] Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    return static_cast<Enum>(place_of(name, text(name), names));
  }

  [[nodiscard]] Operand operand(const char* name);
  [[nodiscard]] Operand optional_operand(const char* name);
  // What `read` gives while names have this prefix.
  template <class Read>
  auto within(const char* prefix, Read read) {
    prefix_ = prefix;
    auto result = read();
    prefix_ = "";
    return result;
  }
  // The stages whose results those operands are.
  [[nodiscard]] const std::vector<Index>& reads() const { return reads_; }

 private:
  [[nodiscard]] std::string key(const char* name) const;
  [[nodiscard]] std::string text(const char* name) const;

  const OrtKernelInfo* info_;
  Index stage_;
  const char* prefix_ = "";
  std::vector<Index> reads_;
};

// What a stage gave in this step.
struct Result {
  Reservation* memory = nullptr;  // null for the last stage, which writes the node's output
  std::array<Index, 3> shape{};
  size_t rank = 0;
};

inline constexpr Index kAnySize = -1;

// One stage's view of a step.
class Step {
 public:
  Step(OrtKernelContext* context, std::span<Result> results, const Workers& workers,
       Reservation& scratch)
      : workers(workers), scratch(scratch), context_(context), results_(results) {}

  // An operand that has this shape and, unless that is `any`, this type. It is empty if absent.
  [[nodiscard]] ort::Tensor input(Operand operand, ort::Type type,
                                  std::initializer_list<Index> shape) const;

  [[nodiscard]] const float* floats(Operand operand, std::initializer_list<Index> shape) const {
    return static_cast<const float*>(input(operand, ort::Type::float32, shape).data);
  }
  [[nodiscard]] std::span<const int32_t> integers(Operand operand, Index size = kAnySize) const {
    const ort::Tensor tensor = input(operand, ort::Type::int32, {size});
    return {static_cast<const int32_t*>(tensor.data), static_cast<size_t>(tensor.shape[0])};
  }

  // So many columns of an operand, from its `start`.
  [[nodiscard]] Columns columns(Operand operand, Index rows, Index width) const;

  [[nodiscard]] float* result(std::initializer_list<Index> shape) const;
  // One of the node's outputs.
  [[nodiscard]] void* output(Index index, ort::Shape shape) const;

  const Workers& workers;
  Reservation& scratch;

 private:
  OrtKernelContext* context_;
  std::span<Result> results_;  // up to this stage's own
};

class Stage {
 public:
  virtual ~Stage() = default;
  virtual void run(const Step& step) const = 0;
};

std::unique_ptr<Stage> embed_stage(Attributes& given);
std::unique_ptr<Stage> project_stage(Attributes& given);
std::unique_ptr<Stage> pick_stage(Attributes& given);
std::unique_ptr<Stage> join_stage(Attributes& given);
std::unique_ptr<Stage> rotary_stage(Attributes& given);
std::unique_ptr<Stage> attend_stage(Attributes& given);
std::unique_ptr<Stage> mix_stage(Attributes& given);
std::unique_ptr<Stage> convolve_stage(Attributes& given);
std::unique_ptr<Stage> scan_stage(Attributes& given);
std::unique_ptr<Stage> route_stage(Attributes& given);
std::unique_ptr<Stage> experts_stage(Attributes& given);

}  // namespace kvd::ops
