// The ops over a packed matrix.
#include "kernels/linear.h"

#include "ops/op.h"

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
  explicit LinearOp(const Attributes& attributes) {
    linear_.gated = attributes.integer("gated", 0, 1) != 0;
    linear_.weights = attributes.matrix(linear_.gated ? kTile / 2 : kTile);
    linear_.outputs = attributes.size("outputs");
    linear_.norm = attributes.choice<Norm>("norm", {"none", "rms", "layer"});
    linear_.epsilon = attributes.real("epsilon");
    linear_.activation =
        attributes.choice<Activation>("activation", {"none", "silu", "gelu", "gelu_tanh", "relu"});
  }

  void compute(const Call& call) const override {
    Linear linear = linear_;
    const Index width = linear.weights.inputs;
    const ort::Tensor input = call.input(0, {kAnySize, width});
    linear.rows = input.shape[0];
    linear.input = static_cast<const float*>(input.data);
    linear.weights.data = call.data<std::byte>(1, {linear.weights.bytes()});
    linear.bias = call.data<float>(2, {linear.weights.tiles * kTile});
    if (linear.norm != Norm::none) {
      linear.norm_weight = call.data<float>(3, {width});
      linear.norm_bias = call.data<float>(4, {width});
      require(linear.norm_weight != nullptr, Fault::model, "the norm has no weight");
    }
    linear.residual = call.data<float>(5, {linear.rows, linear.outputs});
    linear.output = call.result({linear.rows, linear.outputs});
    linear.run(call.workers(), call.scratch());
  }

 private:
  Linear linear_{};
};

}  // namespace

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
