// A whole decoder layer as one node. It gives the same bits as the five nodes that it stands for,
// but while one token is decoded, starting a node takes a tenth as long as running it.
#include <numeric>
#include <utility>

#include "ops/stages.h"

namespace kvd::ops {
namespace {

using ort::Type;

constexpr size_t kFirstWeight = 6;
constexpr size_t kWeightInputs = 4;

// Layer(x, the five inputs of with_cache, then the four of with_weights for each of qkv, output,
// up and down) gives (y, present). Each stage's attributes start with its name and a dot.
class LayerOp : public Op {
 public:
  explicit LayerOp(const Attributes& attributes)
      : attention_(describe_attention(attributes.within("attention."))),
        linears_{describe_linear(attributes.within("qkv.")),
                 describe_linear(attributes.within("output.")),
                 describe_linear(attributes.within("up.")),
                 describe_linear(attributes.within("down."))} {
    const auto& [qkv, output, up, down] = linears_;
    const Index width = qkv.weights.inputs;
    require(qkv.outputs == attention_.qkv_width() &&
                output.weights.inputs == attention_.output_width() && output.outputs == width &&
                up.weights.inputs == width && down.weights.inputs == up.outputs &&
                down.outputs == width,
            Fault::model, "the widths of the layer's stages do not fit each other");
  }

  void compute(const Call& call) const override {
    const Index width = linears_[0].weights.inputs;
    const ort::Tensor x = call.input(0, {kAnySize, width});
    const Index rows = x.shape[0];
    std::array<Linear, 4> linears = linears_;
    for (size_t i = 0; i < linears.size(); ++i) {
      linears[i] = with_weights(linears[i], call, kFirstWeight + i * kWeightInputs);
      linears[i].rows = rows;
    }
    Linear& qkv = linears[0];
    Linear& output = linears[1];
    Linear& up = linears[2];
    Linear& down = linears[3];
    Attention attention = with_cache(attention_, call, rows);

    const std::array widths{qkv.outputs, attention.output_width(), width, up.outputs};
    auto* next =
        call.activations().at_least<float>(rows * std::reduce(widths.begin(), widths.end()) + 64);
    const auto take = [&](Index size) {
      return std::exchange(next, next + round_up(rows * size, 16));
    };
    qkv.input = output.residual = static_cast<const float*>(x.data);
    attention.qkv = qkv.output = take(widths[0]);
    output.input = attention.output = take(widths[1]);
    up.input = down.residual = output.output = take(widths[2]);
    down.input = up.output = take(widths[3]);
    down.output = call.result({rows, width});

    call.workers().keep_ready([&](const Workers& workers) {
      qkv.run(workers, call.scratch());
      attention.run(workers, call.scratch());
      for (const Linear* linear : {&output, &up, &down}) linear->run(workers, call.scratch());
    });
  }

 private:
  Attention attention_;
  std::array<Linear, 4> linears_;
};

}  // namespace

Schema layer_schema() {
  std::vector inputs = attention_schema().inputs;
  for (int stage = 0; stage < 4; ++stage) {
    inputs.insert(inputs.end(), {Type::uint8, Type::float32, Type::float32, Type::float32});
  }
  return {"Layer", inputs, 5, {Type::float32, Type::any}, make<LayerOp>};
}

}  // namespace kvd::ops
