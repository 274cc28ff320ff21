// What is done to a row of floats apart from any matrix.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "kernels/mix.h"
#include "kernels/simd/activation.h"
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

[[gnu::flatten]] inline void mix(const Mix& m, Index row) {
  const float* from = m.input[row];
  float* to = m.output + row * m.width;
  if (!m.norm_weight.empty()) {
    for (Index i = 0; i < m.width; i += m.group) {
      normalize({from + i, from + i + m.group}, &m.norm_weight[i % m.norm_weight.size()], m.epsilon,
                to + i);
    }
    from = to;
  }
  for (Index i = 0; i < m.width; i += kLanes) {
    const Index count = m.width - i;
    Floats x = load_some(from + i, count) * splat(m.scale);
    if (m.gate.data != nullptr) {
      const float* by = m.gate[row];
      x = x * activate(m.activation, m.gate_width == 1 ? splat(*by) : load_some(by + i, count));
    }
    if (m.residual.data != nullptr) x = x + load_some(m.residual[row] + i, count);
    store_some(to + i, x, count);
  }
}

inline void cap(std::span<float> values, float limit) {
  const Index size = std::ssize(values);
  for (Index i = 0; i < size; i += kLanes) {
    store_some(&values[i], capped(load_some(&values[i], size - i), limit), size - i);
  }
}

}  // namespace kvd::KVD_ISA
