// The stages over a packed matrix, and the one that picks rows.
#include <algorithm>

#include "kernels/projection.h"
#include "ops/stage.h"

namespace kvd::ops {
namespace {

using ort::Type;

// A matrix whose data comes with each step.
class Packed {
 public:
  Packed(Attributes& given, Index outputs_per_tile) : data_(given.operand("weights")) {
    const Format format{given.choice<Grid>("grid", {"float", "bfloat", "integer"}),
                        given.size("bits"), given.integer("group", 0, kBlock),
                        given.integer("scale_bits", 0, 32), given.integer("zero_point", 0, 1) != 0};
    const auto* known = std::ranges::find(kFormats, format);
    require(known != kFormats.end(), Fault::model, "there is no kernel for its format");
    matrix_ = {known, given.size("inputs"), ceil_div(given.size("outputs"), outputs_per_tile),
               nullptr, given.integer("passes", 1, format.is_integer() ? 2 : 1)};
  }

  [[nodiscard]] Matrix in(const Step& step) const {
    Matrix matrix = matrix_;
    matrix.data =
        static_cast<const std::byte*>(step.input(data_, Type::uint8, {matrix.bytes()}).data);
    return matrix;
  }

 private:
  Operand data_;
  Matrix matrix_{};
};

// A table's rows for some ids, times `scale`, plus a residual.
class EmbedStage : public Stage {
 public:
  explicit EmbedStage(Attributes& given)
      : table_(given, kTile),
        rows_(given.size("outputs")),
        scale_(given.real("scale", 1)),
        ids_(given.operand("ids")),
        residual_(given.optional_operand("residual")) {}

  void run(const Step& step) const override {
    const auto ids = step.integers(ids_);
    const Matrix table = table_.in(step);
    const Index width = table.inputs;
    const float* residual = step.floats(residual_, {std::ssize(ids), width});
    float* output = step.result({std::ssize(ids), width});
    for (const int32_t id : ids) {
      require(0 <= id && id < rows_, Fault::model, "row ", id, " is outside a table of ", rows_);
    }
    step.workers.share(std::ssize(ids), [&](Index token, Index) {
      float* row = output + token * width;
      table.unpack(ids[token], row);
      for (Index i = 0; i < width; ++i) row[i] *= scale_;
      if (residual == nullptr) return;
      for (Index i = 0; i < width; ++i) row[i] += residual[token * width + i];
    });
  }

 private:
  Packed table_;
  Index rows_;
  float scale_;
  Operand ids_, residual_;
};

// See kernels/projection.h.
class ProjectStage : public Stage {
 public:
  explicit ProjectStage(Attributes& given)
      : linear_(describe(given)),
        weights_(given, linear_.tile_outputs()),
        input_(given.operand("input")),
        bias_(given.optional_operand("bias")),
        norm_weight_(linear_.norm == Norm::none ? given.optional_operand("norm_weight")
                                                : given.operand("norm_weight")),
        norm_bias_(given.optional_operand("norm_bias")),
        post_norm_(given.optional_operand("post_norm")),
        residual_(given.optional_operand("residual")) {}

  void run(const Step& step) const override {
    Projection linear = linear_;
    linear.weights = weights_.in(step);
    const ort::Tensor input = step.input(input_, Type::float32, {kAnySize, linear.weights.inputs});
    linear.rows = input.shape[0];
    linear.input = static_cast<const float*>(input.data);
    linear.bias = step.floats(bias_, {linear.weights.tiles * kTile});
    linear.norm_weight = step.floats(norm_weight_, {linear.weights.inputs});
    linear.norm_bias = step.floats(norm_bias_, {linear.weights.inputs});
    linear.post_norm = step.floats(post_norm_, {linear.outputs});
    linear.residual = step.floats(residual_, {linear.rows, linear.outputs});
    linear.output = step.result({linear.rows, linear.outputs});
    linear.project(step.workers, step.scratch);
  }

 private:
  static Projection describe(const Attributes& given) {
    Projection linear{};
    linear.gated = given.integer("gated", 0, 1) != 0;
    linear.outputs = given.size("outputs");
    linear.norm = given.choice<Norm>("norm", {"none", "rms", "layer"});
    linear.epsilon = linear.norm == Norm::none ? given.real("epsilon", 0) : given.real("epsilon");
    linear.activation =
        given.choice<Activation>("activation", {"none", "silu", "gelu", "gelu_tanh", "relu"});
    linear.scale = given.real("scale", 1);
    linear.cap = given.real("cap", 0);
    return linear;
  }

  Projection linear_;
  Packed weights_;
  Operand input_, bias_, norm_weight_, norm_bias_, post_norm_, residual_;
};

class PickStage : public Stage {
 public:
  explicit PickStage(Attributes& given)
      : input_(given.operand("input")), rows_(given.operand("rows")) {}

  void run(const Step& step) const override {
    const ort::Tensor input = step.input(input_, Type::float32, {kAnySize, kAnySize});
    const auto rows = step.integers(rows_);
    const Index width = input.shape[1];
    float* next = step.result({std::ssize(rows), width});
    for (const Index row : rows) {
      require(0 <= row && row < input.shape[0], Fault::model, "there is no row ", row);
      next = std::copy_n(static_cast<const float*>(input.data) + row * width, width, next);
    }
  }

 private:
  Operand input_, rows_;
};

}  // namespace

std::unique_ptr<Stage> embed_stage(Attributes& given) {
  return std::make_unique<EmbedStage>(given);
}
std::unique_ptr<Stage> project_stage(Attributes& given) {
  return std::make_unique<ProjectStage>(given);
}
std::unique_ptr<Stage> pick_stage(Attributes& given) { return std::make_unique<PickStage>(given); }

}  // namespace kvd::ops
