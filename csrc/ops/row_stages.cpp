// The stages over rows that need no matrix.
#include <algorithm>

#include "kernels/table.h"
#include "ops/packed.h"

namespace kvd::ops {
namespace {

// See kernels/mix.h.
class MixStage : public Stage {
 public:
  explicit MixStage(Attributes& given)
      : input_(given.operand("input")),
        norm_weight_(given.optional_operand("norm_weight")),
        gate_(given.optional_operand("gate")),
        residual_(given.optional_operand("residual")) {
    mix_.width = given.size("width");
    mix_.group = given.integer("group", 1, mix_.width, mix_.width);
    mix_.epsilon = given.real("epsilon", 0);
    mix_.gate_width = given.integer("gate_width", 1, mix_.width, mix_.width);
    mix_.activation = activation_of(given);
    mix_.scale = given.real("scale", 1);
    require(mix_.width % mix_.group == 0 && (mix_.gate_width == 1 || mix_.gate_width == mix_.width),
            Fault::model, "its widths do not fit each other");
  }

  void run(const Step& step) const override {
    Mix mix = mix_;
    mix.input = step.columns(input_, kAnySize, mix.width);
    const Index rows = mix.input.rows;
    if (const auto norm = step.input(norm_weight_, ort::Type::float32, {kAnySize});
        norm.present()) {
      const Index size = norm.shape[0];
      require(size == mix.group || size == mix.width, Fault::model, "norm_weight has size ", size);
      mix.norm_weight = {static_cast<const float*>(norm.data), static_cast<size_t>(size)};
    }
    mix.gate = step.columns(gate_, rows, mix.gate_width);
    mix.residual = step.columns(residual_, rows, mix.width);
    mix.output = step.result({rows, mix.width});
    const Kernels& simd = kernels();
    step.workers.share(rows, [&](Index row, Index) { simd.mix(mix, row); });
  }

 private:
  Mix mix_{};
  Operand input_, norm_weight_, gate_, residual_;
};

class PickStage : public Stage {
 public:
  explicit PickStage(Attributes& given)
      : width_(given.size("width")), input_(given.operand("input")), rows_(given.operand("rows")) {}

  void run(const Step& step) const override {
    const Columns input = step.columns(input_, kAnySize, width_);
    const auto rows = step.integers(rows_);
    float* next = step.result({std::ssize(rows), width_});
    for (const Index row : rows) {
      require(0 <= row && row < input.rows, Fault::model, "there is no row ", row);
      next = std::copy_n(input[row], width_, next);
    }
  }

 private:
  Index width_;
  Operand input_, rows_;
};

// Two results side by side.
class JoinStage : public Stage {
 public:
  explicit JoinStage(Attributes& given)
      : left_(given.operand("left")), right_(given.operand("right")) {}

  void run(const Step& step) const override {
    const ort::Tensor left = step.input(left_, ort::Type::float32, {kAnySize, kAnySize});
    const Index rows = left.shape[0];
    const ort::Tensor right = step.input(right_, ort::Type::float32, {rows, kAnySize});
    const Index width = left.shape[1] + right.shape[1];
    float* output = step.result({rows, width});
    step.workers.share(rows, [&](Index row, Index) {
      float* next = output + row * width;
      for (const ort::Tensor& part : {left, right}) {
        next = std::copy_n(static_cast<const float*>(part.data) + row * part.shape[1],
                           part.shape[1], next);
      }
    });
  }

 private:
  Operand left_, right_;
};

}  // namespace

std::unique_ptr<Stage> join_stage(Attributes& given) { return std::make_unique<JoinStage>(given); }
std::unique_ptr<Stage> mix_stage(Attributes& given) { return std::make_unique<MixStage>(given); }
std::unique_ptr<Stage> pick_stage(Attributes& given) { return std::make_unique<PickStage>(given); }

}  // namespace kvd::ops
