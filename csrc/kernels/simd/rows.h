// What is done to a row of floats apart from any matrix.
#pragma once

#include <cmath>
#include <span>

#include "kernels/simd/math.h"

namespace kvd::KVD_ISA {

inline void normalize(std::span<const float> values, const float* weight, float epsilon,
                      float* to) {
  const Index size = std::ssize(values);
  Floats squares = splat(0);
  for (Index i = 0; i < size; i += kLanes) {
    const Floats x = load_some(&values[i], size - i);
    squares = fma(x, x, squares);
  }
  const Floats factor = splat(1 / std::sqrt(sum_of(squares) / static_cast<float>(size) + epsilon));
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
