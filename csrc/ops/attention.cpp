// The ops of attention over the paged cache.
#include <limits>

#include "ops/stages.h"

namespace kvd::ops {
namespace {

using ort::Type;

constexpr Index kMaxPosition = std::numeric_limits<int32_t>::max();

// Rotary(position ids, frequencies, long_frequencies?): the angles that a step's layers share. With
// the last, an id from short_length on stands for a position that much lower in a long sequence.
class RotaryOp : public Op {
 public:
  explicit RotaryOp(const Attributes& attributes)
      : scale_(attributes.real("scale", 1)),
        short_length_(attributes.integer("short_length", 1, kMaxPosition, 0)) {}

  void compute(const Call& call) const override {
    const auto ids = call.list<int32_t>(0);
    const auto frequencies = call.list<float>(1);
    const Index pairs = std::ssize(frequencies);
    const auto* long_frequencies = call.data<float>(2, {pairs});
    float* angles = call.result({std::ssize(ids), 2, pairs});
    for (const Index id : ids) {
      if (long_frequencies != nullptr && id >= short_length_) {
        rotary_angles(id - short_length_, {long_frequencies, frequencies.size()}, scale_, angles);
      } else {
        rotary_angles(id, frequencies, scale_, angles);
      }
      angles += 2 * pairs;
    }
  }

 private:
  float scale_;
  Index short_length_;
};

// PagedAttention(qkv, the seven inputs of with_cache) gives (output, present).
class AttentionOp : public Op {
 public:
  explicit AttentionOp(const Attributes& attributes) : attention_(describe_attention(attributes)) {}

  void compute(const Call& call) const override {
    const ort::Tensor qkv = call.input(0, {kAnySize, attention_.qkv_width()});
    Attention attention = with_cache(attention_, call, qkv.shape[0]);
    attention.qkv = static_cast<const float*>(qkv.data);
    attention.output = call.result({qkv.shape[0], attention.output_width()});
    attention.run(call.workers(), call.scratch());
  }

 private:
  Attention attention_;
};

CacheType cache_type(Type type) {
  if (type == Type::int8) return CacheType::int8;
  require(type == Type::float32 || type == Type::float16, Fault::model,
          "the cache is not fp32, fp16 or int8");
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

}  // namespace

Attention describe_attention(const Attributes& attributes) {
  Attention attention{};
  attention.heads = attributes.size("heads");
  attention.kv_heads = attributes.size("kv_heads");
  attention.head.size = attributes.integer("head_size", 1, kMaxHeadSize);
  attention.scale = attributes.real("scale");
  attention.score_cap = attributes.real("score_cap", 0);
  attention.window = attributes.integer("window", 1, kMaxPosition, 0);
  attention.epsilon = attributes.real("epsilon", 0);
  require(attention.heads % attention.kv_heads == 0, Fault::model,
          "heads is not a multiple of kv_heads");
  return attention;
}

Attention with_cache(Attention a, const Call& call, Index tokens) {
  const ort::Tensor past = call.input(1, {kAnySize, a.kv_heads, 2, kAnySize});
  a.head.type = cache_type(past.type);
  require(past.shape[3] == a.head.plane_cells(), Fault::model, "the cache's shape ends in ",
          past.shape[3], ", not ", a.head.plane_cells());
  a.cache = static_cast<std::byte*>(call.output(1, past.shape));
  require(a.cache == past.data, Fault::model, "past and present are not the same buffer");

  a.past_lengths = call.list<int32_t>(3);
  a.cumulative_lengths = call.list<int32_t>(2, std::ssize(a.past_lengths) + 1);
  const ort::Tensor table = call.input(4, {std::ssize(a.past_lengths), kAnySize});
  a.page_table = static_cast<const int32_t*>(table.data);
  a.table_width = table.shape[1];
  check_rows(a, tokens, past.shape[0]);

  if (const ort::Tensor rotary = call.input(5, {tokens, 2, kAnySize}); rotary.present()) {
    a.rotary = static_cast<const float*>(rotary.data);
    a.rotary_pairs = rotary.shape[2];
    require(2 * a.rotary_pairs <= a.head.size, Fault::model, "rotary is wider than a head");
  }
  a.query_norm = call.data<float>(6, {a.head.size});
  a.key_norm = call.data<float>(7, {a.head.size});
  return a;
}

Schema rotary_schema() {
  return {
      "Rotary", {Type::int32, Type::float32, Type::float32}, 2, {Type::float32}, make<RotaryOp>};
}

Schema attention_schema() {
  return {"PagedAttention",
          {Type::float32, Type::any, Type::int32, Type::int32, Type::int32, Type::float32,
           Type::float32, Type::float32},
          5,
          {Type::float32, Type::any},
          make<AttentionOp>};
}

}  // namespace kvd::ops
