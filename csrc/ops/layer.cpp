// A whole decoder layer as one node. It gives the same bits as the five nodes that it stands for,
// but while one token is decoded, starting a node takes a tenth as long as running it.
#include <numeric>
#include <utility>

#include "ops/stages.h"

namespace kvd::ops {
namespace {

using ort::Type;

constexpr size_t kFirstWeight = 8;
constexpr size_t kWeightInputs = 4;
constexpr size_t kFirstPostNorm = kFirstWeight + 4 * kWeightInputs;

// Layer(x, the seven inputs of with_cache, the four of with_weights for each of qkv, output, up and
// down, then post_norm? for output and down) gives (y, present). Each stage's attributes start with
// its name and a dot. If `parallel` is 1, up reads x, and not x plus attention.
class LayerOp : public Op {
 public:
  explicit LayerOp(const Attributes& attributes)
      : attention_(describe_attention(attributes.within("attention."))),
        linears_{describe_projection(attributes.within("qkv.")),
                 describe_projection(attributes.within("output.")),
                 describe_projection(attributes.within("up.")),
                 describe_projection(attributes.within("down."))},
        parallel_(attributes.integer("parallel", 0, 1, 0) != 0) {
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
    std::array<Projection, 4> linears = linears_;
    for (size_t i = 0; i < linears.size(); ++i) {
      linears[i] = with_weights(linears[i], call, kFirstWeight + i * kWeightInputs);
      linears[i].rows = rows;
    }
    Projection& qkv = linears[0];
    Projection& output = linears[1];
    Projection& up = linears[2];
    Projection& down = linears[3];
    output.post_norm = call.data<float>(kFirstPostNorm, {width});
    down.post_norm = call.data<float>(kFirstPostNorm + 1, {width});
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
    down.residual = output.output = take(widths[2]);
    up.input = parallel_ ? qkv.input : output.output;
    down.input = up.output = take(widths[3]);
    down.output = call.result({rows, width});

    call.workers().keep_ready([&](const Workers& workers) {
      qkv.project(workers, call.scratch());
      attention.run(workers, call.scratch());
      for (const Projection* linear : {&output, &up, &down})
        linear->project(workers, call.scratch());
    });
  }

 private:
  Attention attention_;
  std::array<Projection, 4> linears_;
  bool parallel_;
};

}  // namespace

Schema layer_schema() {
  std::vector inputs = attention_schema().inputs;
  for (int stage = 0; stage < 4; ++stage) {
    inputs.insert(inputs.end(), {Type::uint8, Type::float32, Type::float32, Type::float32});
  }
  inputs.insert(inputs.end(), 2, Type::float32);
  return {"Layer", inputs, 5, {Type::float32, Type::any}, make<LayerOp>};
}

}  // namespace kvd::ops
