// Attention over ragged rows, in every type of cache, however the rows are cut into steps.
#include <algorithm>
#include <numeric>

#include "checks.h"

namespace kvd::test {
namespace {

constexpr float kAttentionTolerance = 3e-6F;
// Weights are rounded to 15 bits, and the last bit of an exponential can tip two of them.
constexpr float kIntegerTolerance = 2 * 2 / kMostInWord;

struct Layout {
  Index heads;
  Index kv_heads;
  Index head_size;
  Index rotary_pairs;
  std::vector<Index> lengths;  // of each sequence
  Index window = 0;
  float score_cap = 0;
  bool norms = false;
};

// Sequences that are fed whole or in steps, into a cache that starts full of NaN.
class Batch {
 public:
  Batch(const Layout& layout, CacheType type, Random& random)
      : layout_(layout),
        head_{type, layout.head_size},
        width_((layout.heads + 2 * layout.kv_heads) * layout.head_size),
        pages_(ceil_div(std::ranges::max(layout.lengths), kPageTokens)),
        table_(pages_ * layout.lengths.size()),
        query_norm_(random.reals(layout.head_size, 2)),
        key_norm_(random.reals(layout.head_size, 2)) {
    for (const Index length : layout.lengths) {
      qkv_.push_back(random.reals(length * width_, 2));
      rotary_.push_back(random.reals(length * 2 * layout.rotary_pairs, 1));
    }
    std::iota(table_.rbegin(), table_.rend(), 0);
  }

  // The cell that `offset` counts to from the end of the token's keys and values.
  float& cell(Index sequence, Index token, Index offset) {
    return qkv_[sequence][(token + 1) * width_ - 1 - offset];
  }

  // Each sequence's output. A step feeds each sequence up to `chunk()` tokens.
  template <class Chunk>
  std::vector<Values> run(const Kernels& set, Index workers, Chunk chunk) {
    use(set);
    cache_.assign(table_.size() * layout_.kv_heads * 2 * head_.plane_bytes(), std::byte{0xff});
    std::vector<Values> outputs(layout_.lengths.size());
    std::vector<Index> fed(layout_.lengths.size());
    while (fed != layout_.lengths) {
      std::vector<Range> tokens;
      for (size_t i = 0; i < fed.size(); ++i) {
        tokens.push_back({fed[i], std::min(fed[i] + chunk(), layout_.lengths[i])});
        fed[i] = tokens.back().end;
      }
      step(tokens, workers, outputs);
    }
    return outputs;
  }

 private:
  void step(const std::vector<Range>& tokens, Index workers, std::vector<Values>& outputs) {
    const auto append = [](auto& to, const auto& from, Range range, Index width) {
      to.insert(to.end(), from.begin() + range.begin * width, from.begin() + range.end * width);
    };
    Values qkv, rotary;
    std::vector<int32_t> cumulative{0}, past, table;
    for (Index i = 0; i < std::ssize(tokens); ++i) {
      if (tokens[i].begin == tokens[i].end) continue;
      append(qkv, qkv_[i], tokens[i], width_);
      append(rotary, rotary_[i], tokens[i], 2 * layout_.rotary_pairs);
      append(table, table_, {i, i + 1}, pages_);
      cumulative.push_back(cumulative.back() + tokens[i].end - tokens[i].begin);
      past.push_back(tokens[i].begin);
    }
    Values output(cumulative.back() * layout_.heads * head_.size);
    Attention attention{};
    attention.heads = layout_.heads;
    attention.kv_heads = layout_.kv_heads;
    attention.head = head_;
    attention.scale = 1 / std::sqrt(static_cast<float>(head_.size));
    attention.window = layout_.window;
    attention.score_cap = layout_.score_cap;
    attention.epsilon = 1e-3F;
    attention.query_norm = layout_.norms ? query_norm_.data() : nullptr;
    attention.key_norm = layout_.norms ? key_norm_.data() : nullptr;
    attention.qkv = {qkv.data(), std::ssize(qkv) / width_, width_};
    attention.projections = 3;
    attention.rotary = rotary.data();
    attention.rotary_pairs = layout_.rotary_pairs;
    attention.cumulative_lengths = cumulative;
    attention.past_lengths = past;
    attention.page_table = table.data();
    attention.table_width = pages_;
    attention.cache = cache_.data();
    attention.output = output.data();
    attention.run(threads(workers), scratch_);

    Range packed{0, 0};
    for (size_t i = 0; i < tokens.size(); ++i) {
      packed = {packed.end, packed.end + tokens[i].end - tokens[i].begin};
      append(outputs[i], output, packed, layout_.heads * head_.size);
    }
  }

  const Layout& layout_;
  HeadLayout head_;
  Index width_;
  Index pages_;
  std::vector<int32_t> table_;
  Values query_norm_, key_norm_;
  std::vector<Values> qkv_, rotary_;
  std::vector<std::byte> cache_;
  Reservation scratch_;
};

void check_batch(const Kernels& tested, const Layout& layout, CacheType type, Random& random) {
  const std::string name = "attention: cache type " + std::to_string(int(type)) + ", head size " +
                           std::to_string(layout.head_size);
  Batch batch(layout, type, random);
  // In the last two sequences, the final token has a NaN: in a value, and in a key.
  const Index last = std::ssize(layout.lengths) - 1;
  batch.cell(last, layout.lengths[last] - 1, 0) = NAN;
  batch.cell(last - 1, layout.lengths[last - 1] - 1, layout.kv_heads * layout.head_size) = NAN;

  const auto everything = [] { return Index{1} << 20; };
  const auto expected = batch.run(reference(), 1, everything);
  const auto whole = batch.run(tested, 1, everything);
  Index turn = 0;
  const auto stepped = batch.run(tested, 3, [&] { return turn++ % 13 + 1; });
  for (Index i = 0; i <= last; ++i) {
    expect_close(whole[i], expected[i],
                 type >= CacheType::int16 ? kIntegerTolerance : kAttentionTolerance, name);
    expect_same(stepped[i], whole[i], name + ", in steps on 3 workers");
    expect(std::isnan(whole[i].back()) == (i >= last - 1), name + ": a NaN was lost or made");
    expect(std::none_of(whole[i].begin(), whole[i].end() - layout.heads * layout.head_size,
                        [](float value) { return std::isnan(value); }),
           name + ": a NaN reached an earlier token");
  }
}

// The kernels that attention shares with projections, against their definitions.
void check_row(const Kernels& tested, Index size, Random& random) {
  const Values values = random.reals(size, 40);
  const Values weight = random.reals(size, 2);
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  Values normalized(size), capped(size);
  for (Index i = 0; i < size; ++i) {
    normalized[i] = values[i] * weight[i] / std::sqrt(squares / size + 9);
    capped[i] = 5 * std::tanh(values[i] / 5);
  }
  Values actual = values;
  tested.normalize(actual, weight.data(), 9, actual.data());
  expect_close(actual, normalized, 1e-6F, "normalize");
  reference().normalize(values, weight.data(), 9, normalized.data());
  expect_same(actual, normalized, "normalize");
  actual = values;
  tested.cap(actual, 5);
  expect_close(actual, capped, 2e-6F, "cap");
}

}  // namespace

void check_attention(const Kernels& tested) {
  const std::vector<Layout> layouts{
      {1, 1, 6, 0, {270, 1, 129, 33}},
      {6, 2, 64, 32, {34, 3, 17}},
      {2, 1, 24, 4, {140, 32, 2}},
      {2, 2, 40, 20, {47, 16, 5}},
      {1, 1, 112, 8, {70, 31, 1}},
      {7, 1, 16, 8, {20, 9, 4}},
      {1, 1, 8, 4, {290, 9, 4}, 3},
      {3, 1, 20, 0, {270, 40, 2}, 131, 2},
      {2, 2, 80, 8, {150, 38, 4}, 37, 0, true},
  };
  Random random;
  for (const CacheType type :
       {CacheType::fp32, CacheType::fp16, CacheType::int16, CacheType::int8}) {
    for (const Layout& layout : layouts) check_batch(tested, layout, type, random);
  }
  for (const Index size : {1, 16, 45}) check_row(tested, size, random);
}

}  // namespace kvd::test
