// A linear layer's input: normalised, padded to whole blocks, and quantised if the weights are.
#pragma once

#include <cmath>

#include "kernels/simd/math.h"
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

  // 16 values from `start`, with zeros past the row's end.
  [[nodiscard]] Floats at(Index start) const {
    const Index count = width_ - start;
    if (count <= 0) return splat(0);
    Floats x = load_some(input_ + start, count);
    if (linear_.norm == Norm::none) return x;
    x = (x - splat(mean_)) * splat(factor_) * load_some(linear_.norm_weight + start, count);
    return linear_.norm_bias == nullptr ? x : x + load_some(linear_.norm_bias + start, count);
  }

 private:
  template <class Term>
  [[nodiscard]] float average(Term term) const {
    Floats sum = splat(0);
    for (Index i = 0; i < width_; i += kLanes) {
      sum = sum + term(load_some(input_ + i, width_ - i, mean_));
    }
    return sum_of(sum) / static_cast<float>(width_);
  }

  const Linear& linear_;
  Index width_;
  const float* input_;
  float mean_ = 0;
  float factor_ = 1;
};

inline void quantize(Floats low, Floats high, const Format& format, QuantizedBlock& block) {
  const auto reach = [&format](Floats x) {
    return format.multiplies_nibbles() ? abs(x) : max(abs(x), abs(x + swap_pairs(x)));
  };
  const float largest = max_of(max(reach(low), reach(high)));
  const Floats factor = splat(largest > 1e-30F ? 127 / largest : 0);
  low = round(low * factor);
  high = round(high * factor);
  store_bytes(block.values.data(), low, high);
  // Integers would hide a NaN or an infinity, so the scale carries it on.
  const float sum = sum_of(low + high);
  block.scale = std::isnan(sum) ? sum : largest * (1.0F / 127);
  block.correction = std::isnan(sum) ? 0 : -format.offset() * static_cast<int32_t>(sum);
}

// Writes a block for each part of the weights' blocks, and as many again for a second pass.
inline void quantize_row(const NormalizedRow& input, const Matrix& weights, QuantizedBlock* to) {
  const Index parts = weights.format->parts();
  const Index count = weights.blocks() * parts;
  for (Index i = 0; i < count; ++i) {
    const Floats low = input.at(i * (kBlock / parts));
    const Floats high = parts == 1 ? input.at(i * kBlock + kLanes) : splat(0);
    quantize(low, high, *weights.format, to[i]);
    if (weights.passes == 1) continue;
    const auto kept = [&](Index at) { return load(&to[i].values[at]) * splat(to[i].scale); };
    quantize(low - kept(0), high - kept(kLanes), *weights.format, to[count + i]);
  }
}

[[gnu::flatten]] inline void prepare(const Linear& linear, Range rows, std::byte* prepared) {
  const Index blocks = linear.weights.blocks();
  for (Index row = rows.begin; row < rows.end; ++row) {
    const NormalizedRow input(linear, row);
    std::byte* to = prepared + row * linear.prepared_bytes();
    if (linear.weights.format->is_integer()) {
      quantize_row(input, linear.weights, reinterpret_cast<QuantizedBlock*>(to));
    } else {
      for (Index i = 0; i < blocks * kBlock; i += kLanes) {
        store(reinterpret_cast<float*>(to) + i, input.at(i));
      }
    }
  }
}

}  // namespace kvd::KVD_ISA
