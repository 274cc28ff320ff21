#include "ops/packed.h"

#include <algorithm>

namespace kvd::ops {
namespace {

Linear describe(const Attributes& given) {
  Linear linear{};
  linear.gated = given.integer("gated", 0, 1) != 0;
  linear.outputs = given.size("outputs");
  linear.norm = given.choice<Norm>("norm", {"none", "rms", "layer"});
  linear.epsilon = linear.norm == Norm::none ? given.real("epsilon", 0) : given.real("epsilon");
  linear.activation = activation_of(given);
  linear.alpha = given.real("alpha", 1);
  linear.limit = given.real("limit", 0);
  return linear;
}

}  // namespace

Activation activation_of(const Attributes& given) {
  return given.choice<Activation>("activation",
                                  {"none", "silu", "gelu", "gelu_tanh", "relu", "sigmoid"});
}

PackedMatrix::PackedMatrix(Attributes& given, Index outputs_per_tile, Index copies)
    : data_(given.operand("weights")), order_(given.optional_operand("order")), copies_(copies) {
  const Format format{given.choice<Grid>("grid", {"float", "bfloat", "integer", "fp4", "nl4"}),
                      given.size("bits"),
                      given.integer("group", 0, kRotatedBlock),
                      given.integer("scale_bits", 0, 32),
                      given.integer("zero_point", 0, 1) != 0,
                      given.integer("rotated", 0, 1) != 0,
                      given.integer("minimum", 0, 1) != 0,
                      given.integer("runs", 0, 1) != 0};
  const auto* known = std::ranges::find(kFormats, format);
  require(known != kFormats.end(), Fault::model, "there is no kernel for its format");
  matrix_ = {known, given.size("inputs"), ceil_div(given.size("outputs"), outputs_per_tile),
             nullptr, given.integer("passes", 1, format.takes_bytes() ? 2 : 1)};
}

Matrix PackedMatrix::in(const Step& step) const {
  Matrix matrix = matrix_;
  matrix.data = static_cast<const std::byte*>(
      step.input(data_, ort::Type::uint8, {copies_ * matrix.bytes()}).data);
  matrix.order =
      static_cast<const int32_t*>(step.input(order_, ort::Type::int32, {matrix.inputs}).data);
  if (matrix.order != nullptr) {
    const auto [least, most] = std::ranges::minmax(std::span(matrix.order, matrix.inputs));
    require(0 <= least && most < matrix.inputs, Fault::model, "its order names no input");
  }
  return matrix;
}

Weighted::Weighted(Attributes& given, Index copies)
    : linear_(describe(given)),
      copies_(copies),
      weights_(given, linear_.tile_outputs(), copies),
      bias_(given.optional_operand("bias")),
      norm_weight_(linear_.norm == Norm::none ? given.optional_operand("norm_weight")
                                              : given.operand("norm_weight")),
      norm_bias_(given.optional_operand("norm_bias")) {}

Linear Weighted::in(const Step& step) const {
  Linear linear = linear_;
  linear.weights = weights_.in(step);
  linear.bias = step.floats(bias_, {copies_ * linear.weights.tiles * kTile});
  linear.norm_weight = step.floats(norm_weight_, {linear.weights.inputs});
  linear.norm_bias = step.floats(norm_bias_, {linear.weights.inputs});
  return linear;
}

}  // namespace kvd::ops
