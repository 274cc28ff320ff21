// The stages of attention over the paged cache.
#include <limits>

#include "kernels/attention.h"
#include "ops/stage.h"

namespace kvd::ops {
namespace {

using ort::Type;

// The angles that a step's layers share. Each table of frequencies serves the position ids from its
// first id on, which stands for position 0.
class RotaryStage : public Stage {
 public:
  explicit RotaryStage(Attributes& given)
      : scale_(given.real("scale", 1)),
        ids_(given.operand("ids")),
        first_ids_(given.operand("first_ids")),
        frequencies_(given.operand("frequencies")) {}

  void run(const Step& step) const override {
    const auto ids = step.integers(ids_);
    const auto firsts = step.integers(first_ids_);
    require(!firsts.empty(), Fault::model, "there are no frequencies");
    const ort::Tensor tables =
        step.input(frequencies_, Type::float32, {std::ssize(firsts), kAnySize});
    const Index pairs = tables.shape[1];
    float* angles = step.result({std::ssize(ids), 2, pairs});
    for (const Index id : ids) {
      Index table = std::ssize(firsts) - 1;
      while (table > 0 && id < firsts[table]) --table;
      const std::span frequencies(static_cast<const float*>(tables.data) + table * pairs, pairs);
      rotary_angles(id - firsts[table], frequencies, scale_, angles);
      angles += 2 * pairs;
    }
  }

 private:
  float scale_;
  Operand ids_, first_ids_, frequencies_;
};

CacheType cache_type(Type type) {
  if (type == Type::int8) return CacheType::int8;
  if (type == Type::int16) return CacheType::int16;
  require(type == Type::float32 || type == Type::float16, Fault::model,
          "the cache is not fp32, fp16, int16 or int8");
  return type == Type::float32 ? CacheType::fp32 : CacheType::fp16;
}

void check_rows(const Attention& a, Index tokens, Index pages) {
  require(a.cumulative_lengths.front() == 0 && a.cumulative_lengths.back() == tokens, Fault::model,
          "the rows do not add up to ", tokens, " tokens");
  for (Index row = 0; row < std::ssize(a.past_lengths); ++row) {
    const Index count = Index{a.cumulative_lengths[row + 1]} - a.cumulative_lengths[row];
    const Index used = ceil_div(a.past_lengths[row] + count, kPageTokens);
    require(count >= 0 && a.past_lengths[row] >= 0 && used <= a.table_width, Fault::model, "row ",
            row, " does not fit its page table");
    for (const int32_t page : std::span(a.page_table + row * a.table_width, used)) {
      require(0 <= page && page < pages, Fault::model, "page ", page, " is outside a cache of ",
              pages);
    }
  }
}

// See kernels/attention.h. The node's output `present` must be the same buffer as `past`.
class AttendStage : public Stage {
 public:
  explicit AttendStage(Attributes& given)
      : present_(given.size("present")),
        qkv_(given.operand("qkv")),
        past_(given.operand("past")),
        row_starts_(given.operand("row_starts")),
        past_lengths_(given.operand("past_lengths")),
        page_table_(given.operand("page_table")),
        angles_(given.optional_operand("angles")),
        query_norm_(given.optional_operand("query_norm")),
        key_norm_(given.optional_operand("key_norm")),
        value_norm_(given.optional_operand("value_norm")),
        key_gains_(given.optional_operand("key_gains")),
        sinks_(given.optional_operand("sinks")) {
    attention_.projections = given.integer("projections", 1, 3, 3);
    attention_.growth_rate = given.real("growth_rate", 0);
    attention_.growth_period = given.integer("growth_period", 1, Index{1} << 31, 0);
    attention_.heads = given.size("heads");
    attention_.kv_heads = given.size("kv_heads");
    attention_.head.size = given.integer("head_size", 1, kMaxHeadSize);
    attention_.scale = given.real("scale");
    attention_.score_cap = given.real("score_cap", 0);
    attention_.window = given.integer("window", 1, std::numeric_limits<int32_t>::max(), 0);
    attention_.epsilon = given.real("epsilon", 0);
    require(attention_.heads % attention_.kv_heads == 0, Fault::model,
            "heads is not a multiple of kv_heads");
  }

  void run(const Step& step) const override {
    Attention a = attention_;
    a.qkv = step.columns(qkv_, kAnySize, a.qkv_width());
    const Index tokens = a.qkv.rows;

    const ort::Tensor past = step.input(past_, Type::any, {kAnySize, a.kv_heads, 2, kAnySize});
    a.head.type = cache_type(past.type);
    require(past.shape[3] == a.head.plane_cells(), Fault::model, "the cache's shape ends in ",
            past.shape[3], ", not ", a.head.plane_cells());
    a.cache = static_cast<std::byte*>(step.output(present_, past.shape));
    require(a.cache == past.data, Fault::model, "past and present are not the same buffer");

    a.past_lengths = step.integers(past_lengths_);
    const Index rows = std::ssize(a.past_lengths);
    a.cumulative_lengths = step.integers(row_starts_, rows + 1);
    const ort::Tensor table = step.input(page_table_, Type::int32, {rows, kAnySize});
    a.page_table = static_cast<const int32_t*>(table.data);
    a.table_width = table.shape[1];
    check_rows(a, tokens, past.shape[0]);

    if (const auto angles = step.input(angles_, Type::float32, {tokens, 2, kAnySize});
        angles.present()) {
      a.rotary = static_cast<const float*>(angles.data);
      a.rotary_pairs = angles.shape[2];
      require(2 * a.rotary_pairs <= a.head.size, Fault::model, "rotary is wider than a head");
    }
    a.query_norm = step.floats(query_norm_, {a.head.size});
    a.key_norm = step.floats(key_norm_, {a.head.size});
    a.value_norm = step.floats(value_norm_, {a.head.size});
    a.key_gains = step.floats(key_gains_, {a.kv_heads, a.head.size});
    a.sinks = step.floats(sinks_, {a.heads});
    a.output = step.result({tokens, a.output_width()});
    a.run(step.workers, step.scratch);
  }

 private:
  Attention attention_{};
  Index present_;
  Operand qkv_, past_, row_starts_, past_lengths_, page_table_, angles_, query_norm_, key_norm_,
      value_norm_, key_gains_, sinks_;
};

}  // namespace

std::unique_ptr<Stage> rotary_stage(Attributes& given) {
  return std::make_unique<RotaryStage>(given);
}
std::unique_ptr<Stage> attend_stage(Attributes& given) {
  return std::make_unique<AttendStage>(given);
}

}  // namespace kvd::ops
