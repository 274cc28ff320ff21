// The ops over a packed matrix.
#include "ops/stages.h"

namespace kvd::ops {
namespace {

using ort::Type;

// Embed(ids, table, residual?): the table's rows for these ids, times `scale`, plus the residual.
class EmbedOp : public Op {
 public:
  explicit EmbedOp(const Attributes& attributes)
      : table_(attributes.matrix(kTile)),
        rows_(attributes.size("outputs")),
        scale_(attributes.real("scale", 1)) {}

  void compute(const Call& call) const override {
    const auto ids = call.list<int32_t>(0);
    const Index width = table_.inputs;
    Matrix table = table_;
    table.data = call.data<std::byte>(1, {table.bytes()});
    const auto* residual = call.data<float>(2, {std::ssize(ids), width});
    float* output = call.result({std::ssize(ids), width});
    for (const int32_t id : ids) {
      require(0 <= id && id < rows_, Fault::model, "row ", id, " is outside a table of ", rows_);
    }
    call.workers().share(std::ssize(ids), [&](Index token, Index) {
      float* row = output + token * width;
      table.unpack(ids[token], row);
      for (Index i = 0; i < width; ++i) row[i] *= scale_;
      if (residual == nullptr) return;
      for (Index i = 0; i < width; ++i) row[i] += residual[token * width + i];
    });
  }

 private:
  Matrix table_;
  Index rows_;
  float scale_;
};

// Linear(input, weights, bias?, norm_weight?, norm_bias?, residual?, post_norm?): see
// kernels/projection.h.
class LinearOp : public Op {
 public:
  explicit LinearOp(const Attributes& attributes) : linear_(describe_projection(attributes)) {}

  void compute(const Call& call) const override {
    const ort::Tensor input = call.input(0, {kAnySize, linear_.weights.inputs});
    Projection linear = with_weights(linear_, call, 1);
    linear.rows = input.shape[0];
    linear.input = static_cast<const float*>(input.data);
    linear.residual = call.data<float>(5, {linear.rows, linear.outputs});
    linear.post_norm = call.data<float>(6, {linear.outputs});
    linear.output = call.result({linear.rows, linear.outputs});
    linear.project(call.workers(), call.scratch());
  }

 private:
  Projection linear_;
};

}  // namespace

Projection describe_projection(const Attributes& attributes) {
  Projection linear{};
  linear.gated = attributes.integer("gated", 0, 1) != 0;
  linear.weights = attributes.matrix(linear.tile_outputs());
  linear.outputs = attributes.size("outputs");
  linear.norm = attributes.choice<Norm>("norm", {"none", "rms", "layer"});
  linear.epsilon = attributes.real("epsilon");
  linear.activation =
      attributes.choice<Activation>("activation", {"none", "silu", "gelu", "gelu_tanh", "relu"});
  linear.scale = attributes.real("scale", 1);
  linear.cap = attributes.real("cap", 0);
  return linear;
}

Projection with_weights(Projection linear, const Call& call, size_t first) {
  linear.weights.data = call.data<std::byte>(first, {linear.weights.bytes()});
  require(linear.weights.data != nullptr, Fault::model, "input ", first, " is missing");
  linear.bias = call.data<float>(first + 1, {linear.weights.tiles * kTile});
  if (linear.norm != Norm::none) {
    linear.norm_weight = call.data<float>(first + 2, {linear.weights.inputs});
    linear.norm_bias = call.data<float>(first + 3, {linear.weights.inputs});
    require(linear.norm_weight != nullptr, Fault::model, "the norm has no weight");
  }
  return linear;
}

Schema embed_schema() {
  return {"Embed", {Type::int32, Type::uint8, Type::float32}, 2, {Type::float32}, make<EmbedOp>};
}

Schema linear_schema() {
  return {"Linear",
          {Type::float32, Type::uint8, Type::float32, Type::float32, Type::float32, Type::float32,
           Type::float32},
          2,
          {Type::float32},
          make<LinearOp>};
}

}  // namespace kvd::ops
