// What is done to a row of floats apart from any matrix.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "kernels/simd/math.h"

namespace kvd::KVD_ISA {

// A key's last bit can decide how a narrow cache rounds it, so every set gives the same bits: no
// multiply is fused, and the lanes are added in order.
inline void normalize(std::span<const float> values, const float* weight, float epsilon,
                      float* to) {
  const Index size = std::ssize(values);
  Floats squares = splat(0);
  for (Index i = 0; i < size; i += kLanes) {
    const Floats x = load_some(&values[i], size - i);
    squares = squares + x * x;
  }
  std::array<float, kLanes> lanes;
  store(lanes.data(), squares);
  float sum = 0;
  for (const float lane : lanes) sum += lane;
  const Floats factor = splat(1 / std::sqrt(sum / static_cast<float>(size) + epsilon));
  for (Index i = 0; i < size; i += kLanes) {
    const Index count = size - i;
    store_some(to + i, load_some(&values[i], count) * factor * load_some(weight + i, count), count);
  }
}

inline void cap(std::span<float> values, float limit) {
  const Index size = std::ssize(values);
  for (Index i = 0; i < size; i += kLanes) {
    store_some(&values[i], capped(load_some(&values[i], size - i), limit), size - i);
  }
}

}  // namespace kvd::KVD_ISA
