// The stages of a mixture of experts. See kernels/experts.h.
#include "kernels/experts.h"
#include "ops/packed.h"

namespace kvd::ops {
namespace {

class RouteStage : public Stage {
 public:
  explicit RouteStage(Attributes& given)
      : scores_(given.operand("scores")),
        choice_bias_(given.optional_operand("choice_bias")),
        expert_scales_(given.optional_operand("expert_scales")) {
    router_.count = given.integer("count", 1, kMaxExperts);
    router_.chosen = given.integer("chosen", 1, router_.count);
    router_.weighing = given.choice<Weighing>("weighing", {"softmax", "sigmoid"});
    router_.normalises = given.integer("normalises", 0, 1) != 0;
    router_.score_scale = given.real("score_scale", 1);
    router_.weight_scale = given.real("weight_scale", 1);
  }

  void run(const Step& step) const override {
    Router router = router_;
    router.scores = step.columns(scores_, kAnySize, router.count);
    router.choice_bias = step.floats(choice_bias_, {router.count});
    router.expert_scales = step.floats(expert_scales_, {router.count});
    router.routes = step.result({router.scores.rows, 2, router.chosen});
    router.run(step.workers);
  }

 private:
  Router router_{};
  Operand scores_, choice_bias_, expert_scales_;
};

class ExpertsStage : public Stage {
 public:
  explicit ExpertsStage(Attributes& given)
      : count_(given.integer("count", 1, kMaxExperts)),
        up_(given, count_),
        down_(given.within("down.", [&] { return Weighted(given, count_); })),
        input_(given.operand("input")),
        routes_(given.operand("routes")) {}

  void run(const Step& step) const override {
    const ort::Tensor routes = step.input(routes_, ort::Type::float32, {kAnySize, 2, kAnySize});
    const Index tokens = routes.shape[0];
    Experts experts{count_, routes.shape[2], up_.in(step), down_.in(step),
                    static_cast<const float*>(routes.data)};
    require(experts.chosen > 0 && experts.up.outputs == experts.down.weights.inputs, Fault::model,
            "its sizes do not fit each other");
    for (Index token = 0; token < tokens; ++token) {
      for (const float n : std::span(experts.routes + token * 2 * experts.chosen, experts.chosen)) {
        require(0 <= n && n < static_cast<float>(count_), Fault::model, "there is no such expert");
      }
    }
    experts.up.rows = tokens;
    experts.up.input = step.floats(input_, {tokens, experts.up.weights.inputs});
    experts.down.output = step.result({tokens, experts.down.outputs});
    experts.run(step.workers, step.scratch);
  }

 private:
  Index count_;
  Weighted up_, down_;
  Operand input_, routes_;
};

}  // namespace

std::unique_ptr<Stage> route_stage(Attributes& given) {
  return std::make_unique<RouteStage>(given);
}
std::unique_ptr<Stage> experts_stage(Attributes& given) {
  return std::make_unique<ExpertsStage>(given);
}

}  // namespace kvd::ops
