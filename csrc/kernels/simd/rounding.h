// Readying floats for integer products.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "kernels/prepared.h"
#include "kernels/simd/math.h"

namespace kvd::KVD_ISA {

// Values that are all smaller round to zero. Their squares would be lost.
inline constexpr float kNegligible = 1e-18F;

// Lanes that are so far apart become their sum and their difference.
template <int Distance>
Floats butterfly(Floats x) {
  static constexpr auto signs = [] {
    std::array<float, kLanes> lanes{};
    for (int i = 0; i < kLanes; ++i) lanes[i] = (i & Distance) == 0 ? 1 : -1;
    return lanes;
  }();
  return fma(x, load(signs.data()), swap_lanes<Distance>(x));
}

// Hadamard's rotation keeps the dot product with any values that are rotated alike. It spreads an
// outlier over the block, so that rounding loses less.
inline void rotate(std::span<Floats, kRotatedBlock / kLanes> x) {
  std::array<Floats, 4> y;
  unroll<4>([&](Index i) {
    const Floats part = x[i] * load(&kRotationSigns[i * kLanes]) * splat(0.125F);
    y[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(part))));
  });
  y = {y[0] + y[1], y[0] - y[1], y[2] + y[3], y[2] - y[3]};
  unroll<4>([&](int i) { x[i] = i < 2 ? y[i] + y[i + 2] : y[i - 2] - y[i]; });
}

// Writes integers of at most `most` that are at most kLongestRun long, and returns their scale.
// It is NaN if any value is not finite, which integers would hide.
inline float round_to_words(std::span<const Floats> x, int16_t* to, float most = kMostInWord) {
  Floats reach = splat(0);
  Floats squares = splat(0);
  for (const Floats& v : x) {
    reach = max(abs(v), reach);
    squares = squares + v * v;
  }
  const float largest = max_of(reach);
  const float scale = std::max(std::sqrt(sum_of(squares)) * (1 / kLongestRun), largest / most);
  const Floats factor = splat(largest > kNegligible ? 1 / scale : 0);
  for (size_t i = 0; i < x.size(); ++i) store_words(to + i * kLanes, x[i] * factor);
  return std::isfinite(scale) ? scale : NAN;
}

}  // namespace kvd::KVD_ISA
