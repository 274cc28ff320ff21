// The ops over a packed matrix.
#include "ops/stages.h"

namespace kvd::ops {
namespace {

using ort::Type;

// Embed(ids, table, residual?): the table's rows for these ids, plus the residual.
class EmbedOp : public Op {
 public:
  explicit EmbedOp(const Attributes& attributes)
      : table_(attributes.matrix(kTile)), rows_(attributes.size("outputs")) {}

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
      if (residual == nullptr) return;
      for (Index i = 0; i < width; ++i) row[i] += residual[token * width + i];
    });
  }

 private:
  Matrix table_;
  Index rows_;
};

// Linear(input, weights, bias?, norm_weight?, norm_bias?, residual?): see kernels/linear.h.
class LinearOp : public Op {
 public:
  explicit LinearOp(const Attributes& attributes) : linear_(describe_linear(attributes)) {}

  void compute(const Call& call) const override {
    const ort::Tensor input = call.input(0, {kAnySize, linear_.weights.inputs});
    Linear linear = with_weights(linear_, call, 1);
    linear.rows = input.shape[0];
    linear.input = static_cast<const float*>(input.data);
    linear.residual = call.data<float>(5, {linear.rows, linear.outputs});
    linear.output = call.result({linear.rows, linear.outputs});
    linear.run(call.workers(), call.scratch());
  }

 private:
  Linear linear_;
};

}  // namespace

Linear describe_linear(const Attributes& attributes) {
  Linear linear{};
  linear.gated = attributes.integer("gated", 0, 1) != 0;
  linear.weights = attributes.matrix(linear.tile_outputs());
  linear.outputs = attributes.size("outputs");
  linear.norm = attributes.choice<Norm>("norm", {"none", "rms", "layer"});
  linear.epsilon = attributes.real("epsilon");
  linear.activation =
      attributes.choice<Activation>("activation", {"none", "silu", "gelu", "gelu_tanh", "relu"});
  return linear;
}

Linear with_weights(Linear linear, const Call& call, size_t first) {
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
          {Type::float32, Type::uint8, Type::float32, Type::float32, Type::float32, Type::float32},
          2,
          {Type::float32},
          make<LinearOp>};
}

}  // namespace kvd::ops
