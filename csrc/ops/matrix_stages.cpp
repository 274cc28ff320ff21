// The stages over one packed matrix.
#include "kernels/projection.h"
#include "ops/adapter_table.h"
#include "ops/packed.h"

namespace kvd::ops {
namespace {

// A table's rows for some ids, times `scale`, plus a residual.
class EmbedStage : public Stage {
 public:
  explicit EmbedStage(Attributes& given)
      : table_(given, kTile),
        adapters_(given),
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
    const auto adapters = adapters_.for_lookup(step, std::ssize(ids), rows_, width);
    step.workers.share(std::ssize(ids), [&](Index token, Index) {
      float* row = output + token * width;
      table.unpack(ids[token], row);
      if (!adapters.empty()) adapters[token].apply(ids[token], {row, row + width});
      for (Index i = 0; i < width; ++i) row[i] *= scale_;
      if (residual == nullptr) return;
      for (Index i = 0; i < width; ++i) row[i] += residual[token * width + i];
    });
  }

 private:
  PackedMatrix table_;
  AdapterTable adapters_;
  Index rows_;
  float scale_;
  Operand ids_, residual_;
};

// See kernels/projection.h.
class ProjectStage : public Stage {
 public:
  explicit ProjectStage(Attributes& given)
      : weighted_(given),
        adapters_(given),
        scale_(given.real("scale", 1)),
        cap_(given.real("cap", 0)),
        input_(given.operand("input")),
        post_norm_(given.optional_operand("post_norm")),
        residual_(given.optional_operand("residual")) {}

  void run(const Step& step) const override {
    Projection linear{weighted_.in(step), nullptr, scale_, cap_};
    const ort::Tensor input =
        step.input(input_, ort::Type::float32, {kAnySize, linear.weights.inputs});
    linear.rows = input.shape[0];
    linear.input = static_cast<const float*>(input.data);
    linear.post_norm = step.floats(post_norm_, {linear.outputs});
    linear.residual = step.floats(residual_, {linear.rows, linear.outputs});
    linear.output = step.result({linear.rows, linear.outputs});
    ProductAdapters adapters;
    adapters_.for_product(step, linear, adapters);
    if (adapters.rows) linear.adapted = &*adapters.rows;
    linear.project(step.workers, step.scratch);
  }

 private:
  Weighted weighted_;
  AdapterTable adapters_;
  float scale_, cap_;
  Operand input_, post_norm_, residual_;
};

}  // namespace

std::unique_ptr<Stage> embed_stage(Attributes& given) {
  return std::make_unique<EmbedStage>(given);
}
std::unique_ptr<Stage> project_stage(Attributes& given) {
  return std::make_unique<ProjectStage>(given);
}

}  // namespace kvd::ops
