// A linear layer's input: normalised, padded to whole blocks, and quantised if the weights are.
#pragma once

#include <bit>
#include <cmath>
#include <vector>

#include "kernels/simd/rounding.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

class NormalizedRow {
 public:
  NormalizedRow(const Linear& linear, Index row)
      : linear_(linear), width_(linear.weights.inputs), input_(linear.input + row * width_) {
    if (linear.norm == Norm::none) return;
    if (linear.norm == Norm::layer) mean_ = average([](Floats x) { return x; });
    const float variance =
        average([&](Floats x) { return (x - splat(mean_)) * (x - splat(mean_)); });
    factor_ = 1 / std::sqrt(variance + linear.epsilon);
  }

  // From now on, it gives its values in the order of the weights. They last until the next call.
  [[gnu::noinline]] void reorder() {
    thread_local std::vector<float> room;
    room.resize(2 * width_ + kLanes);
    for (Index i = 0; i < width_; i += kLanes) store(&room[width_ + i], at(i));
    for (Index i = 0; i < width_; ++i) room[i] = room[width_ + linear_.weights.order[i]];
    input_ = room.data();
    linear_.norm = Norm::none;
  }

  // 16 values from `start`, with zeros past the row's end.
  [[nodiscard]] Floats at(Index start) const {
    if (start + kLanes <= width_) [[likely]] {
      return some(start, kLanes);
    }
    return last(start);
  }

 private:
  [[nodiscard, gnu::noinline]] Floats last(Index start) const {
    return start < width_ ? some(start, width_ - start) : splat(0);
  }

  [[nodiscard]] Floats some(Index start, Index count) const {
    Floats x = load_some(input_ + start, count);
    if (linear_.norm == Norm::none) return x;
    x = (x - splat(mean_)) * splat(factor_) * load_some(linear_.norm_weight + start, count);
    return linear_.norm_bias == nullptr ? x : x + load_some(linear_.norm_bias + start, count);
  }

  template <class Term>
  [[nodiscard]] float average(Term term) const {
    Floats sum = splat(0);
    for (Index i = 0; i < width_; i += kLanes) {
      sum = sum + term(load_some(input_ + i, width_ - i, mean_));
    }
    return sum_of(sum) / static_cast<float>(width_);
  }

  Linear linear_;  // a copy, which the compiler knows that no store changes
  Index width_;
  const float* input_;
  float mean_ = 0;
  float factor_ = 1;
};

// Whether inputs must keep to the limits of prepared.h.
inline bool is_limited(const Format& format) {
  return format.has_large_products() && kernels().has_short_sums;
}

// Lanes 2i and 2i + 1 get the sum of those two lanes in all of the vectors.
template <size_t Count, class Term>
Floats pair_sums(const std::array<Floats, Count>& x, Term term) {
  Floats sum = term(x[0]);
  unroll<Count - 1>([&](int i) { sum = sum + term(x[i + 1]); });
  return sum + swap_lanes<1>(sum);
}

template <size_t Count, class Block>
void quantize(std::array<Floats, Count> x, const Format& format, bool limited, Block& block) {
  constexpr bool is_rotated = std::is_same_v<Block, RotatedBlock>;
  Floats reach = splat(0);
  unroll<Count>([&](int i) { reach = max(abs(x[i]), reach); });
  if (limited) unroll<Count>([&](int i) { reach = max(abs(x[i] + swap_lanes<1>(x[i])), reach); });
  if (is_rotated && limited) {
    const Floats lengths = sqrt(pair_sums(x, [](Floats v) { return v * v; }));
    reach = max(lengths * splat(127 / kLongestOctet), reach);
  }
  const float largest = max_of(reach);
  const Floats factor = splat(largest > kNegligible ? 127 / largest : 0);
  unroll<Count>([&](int i) { x[i] = round(x[i] * factor); });
  unroll<Count / 2>([&](int i) { store_bytes(&block.values[i * kBlock], x[2 * i], x[2 * i + 1]); });

  // Integers would hide a NaN or an infinity, so the scale carries it on.
  const Floats sums = pair_sums(x, [](Floats v) { return v; });
  const float sum = sum_of(sums) / 2;
  block.scale = std::isnan(sum) ? sum : largest * (1.0F / 127);
  block.correction = std::isnan(sum) ? 0 : -format.offset() * static_cast<int32_t>(sum);
  if (!is_rotated && format.minimum) block.correction = std::bit_cast<int32_t>(sum * block.scale);
  if constexpr (is_rotated && kHasShortSums) {
    std::array<int16_t, kLanes> words;
    store_words(words.data(), sums);
    for (size_t i = 0; i < block.corrections.size(); ++i) {
      block.corrections[i] = static_cast<uint16_t>(-format.offset() * words[2 * i]);
    }
  }
}

// Writes a block for each of the weights' groups, and as many again for a second pass.
template <class Block>
void quantize_row(const NormalizedRow& input, const Matrix& weights, std::byte* prepared) {
  constexpr int vectors = sizeof(Block::values) / kLanes;
  const Format& format = *weights.format;
  const Index count = weights.blocks() * format.parts();
  const bool limited = is_limited(format);
  auto* to = reinterpret_cast<Block*>(prepared);
  for (Index index = 0; index < count; ++index) {
    std::array<Floats, vectors> x;
    unroll<vectors>([&](int i) {
      x[i] = i * kLanes < format.group ? input.at(index * format.group + i * kLanes) : splat(0);
    });
    if constexpr (std::is_same_v<Block, RotatedBlock>) rotate(x);
    quantize(x, format, limited, to[index]);
    if (weights.passes == 1) continue;
    const Floats scale = splat(to[index].scale);
    unroll<vectors>([&](int i) { x[i] = x[i] - load(&to[index].values[i * kLanes]) * scale; });
    quantize(x, format, limited, to[count + index]);
  }
}

[[gnu::flatten]] inline void prepare(const Linear& linear, Range rows, std::byte* prepared) {
  const Format& format = *linear.weights.format;
  const Index width = linear.weights.blocks() * format.block();
  for (Index row = rows.begin; row < rows.end; ++row) {
    NormalizedRow input(linear, row);
    if (linear.weights.order != nullptr) input.reorder();
    std::byte* to = prepared + row * linear.prepared_bytes();
    if (format.rotated) {
      quantize_row<RotatedBlock>(input, linear.weights, to);
    } else if (format.takes_bytes()) {
      quantize_row<QuantizedBlock>(input, linear.weights, to);
    } else if (format.takes_words()) {
      for (Index i = 0; i < width; i += kRun) {
        std::array<Floats, kRun / kLanes> room;
        const std::span x(room.data(), std::min(kRun, width - i) / kLanes);
        for (Index v = 0; v < std::ssize(x); ++v) x[v] = input.at(i + v * kLanes);
        WordRun& run = reinterpret_cast<WordRun*>(to)[i / kRun];
        run.scale = round_to_words(x, run.values.data());
      }
    } else {
      for (Index i = 0; i < width; i += kLanes)
        store(reinterpret_cast<float*>(to) + i, input.at(i));
    }
  }
}

}  // namespace kvd::KVD_ISA
