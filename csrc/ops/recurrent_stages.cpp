// The stages whose state is in slots. See kernels/recurrent.h.
#include <algorithm>

#include "kernels/attention.h"
#include "kernels/recurrent.h"
#include "ops/packed.h"

namespace kvd::ops {
namespace {

// The node's output `present` must be the same buffer as `past`.
class SlotOperands {
 public:
  explicit SlotOperands(Attributes& given)
      : present_(given.size("present")),
        past_(given.operand("past")),
        row_starts_(given.operand("row_starts")),
        reads_(given.operand("slot_reads")),
        writes_(given.operand("slot_writes")) {}

  // A slot has that shape.
  [[nodiscard]] Slots in(const Step& step, Index tokens, Index outer, Index inner) const {
    const ort::Tensor past = step.input(past_, ort::Type::float32, {kAnySize, outer, inner});
    Slots slots{static_cast<float*>(step.output(present_, past.shape)),
                outer * inner,
                {},
                step.integers(reads_),
                step.integers(writes_, tokens)};
    require(slots.memory == past.data, Fault::model, "past and present are not the same buffer");
    slots.row_starts = step.integers(row_starts_, std::ssize(slots.reads) + 1);
    require(slots.row_starts.front() == 0 && slots.row_starts.back() == tokens &&
                std::ranges::is_sorted(slots.row_starts),
            Fault::model, "the rows do not add up to ", tokens, " tokens");
    for (const auto numbers : {slots.reads, slots.writes}) {
      for (const int32_t slot : numbers) {
        require(-1 <= slot && slot < past.shape[0], Fault::model, "there is no slot ", slot);
      }
    }
    return slots;
  }

 private:
  Index present_;
  Operand past_, row_starts_, reads_, writes_;
};

class ConvolveStage : public Stage {
 public:
  explicit ConvolveStage(Attributes& given)
      : activation_(activation_of(given)),
        slots_(given),
        input_(given.operand("input")),
        taps_(given.operand("taps")),
        bias_(given.optional_operand("bias")) {}

  void run(const Step& step) const override {
    const ort::Tensor taps = step.input(taps_, ort::Type::float32, {kAnySize, kAnySize});
    Convolution c{};
    c.taps = taps.shape[0];
    c.channels = taps.shape[1];
    require(1 < c.taps && c.taps <= kMaxTaps, Fault::model, "it has ", c.taps, " taps");
    c.activation = activation_;
    c.weights = static_cast<const float*>(taps.data);
    c.bias = step.floats(bias_, {c.channels});
    c.input = step.columns(input_, kAnySize, c.channels);
    c.slots = slots_.in(step, c.input.rows, c.taps - 1, c.channels);
    c.output = step.result({c.input.rows, c.channels});
    c.run(step.workers);
  }

 private:
  Activation activation_;
  SlotOperands slots_;
  Operand input_, taps_, bias_;
};

class ScanStage : public Stage {
 public:
  explicit ScanStage(Attributes& given)
      : slots_(given),
        query_(given.operand("query")),
        key_(given.operand("key")),
        value_(given.operand("value")),
        decay_(given.operand("decay")),
        rate_(given.optional_operand("rate")),
        decay_bias_(given.operand("decay_bias")),
        decay_log_(given.operand("decay_log")),
        skip_(given.optional_operand("skip")) {
    scan_.heads = given.size("heads");
    scan_.key_heads = given.size("key_heads");
    scan_.key_size = given.integer("key_size", 1, kMaxHeadSize);
    scan_.value_size = given.size("value_size");
    require(scan_.heads % scan_.key_heads == 0, Fault::model,
            "heads is not a multiple of key_heads");
  }

  void run(const Step& step) const override {
    Scan s = scan_;
    s.value = step.columns(value_, kAnySize, s.heads * s.value_size);
    const Index tokens = s.value.rows;
    s.query = step.columns(query_, tokens, s.key_heads * s.key_size);
    s.key = step.columns(key_, tokens, s.key_heads * s.key_size);
    s.decay = step.columns(decay_, tokens, s.heads);
    s.rate = step.columns(rate_, tokens, s.heads);
    s.decay_bias = step.floats(decay_bias_, {s.heads});
    s.decay_log = step.floats(decay_log_, {s.heads});
    s.skip = step.floats(skip_, {s.heads});
    s.slots = slots_.in(step, tokens, s.heads * s.strips(), s.strip_floats());
    s.output = step.result({tokens, s.heads * s.value_size});
    s.run(step.workers, step.scratch);
  }

 private:
  Scan scan_{};
  SlotOperands slots_;
  Operand query_, key_, value_, decay_, rate_, decay_bias_, decay_log_, skip_;
};

}  // namespace

std::unique_ptr<Stage> convolve_stage(Attributes& given) {
  return std::make_unique<ConvolveStage>(given);
}
std::unique_ptr<Stage> scan_stage(Attributes& given) { return std::make_unique<ScanStage>(given); }

}  // namespace kvd::ops
