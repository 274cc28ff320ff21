// Hadamard's rotation. It spreads an outlier over its neighbours, so that rounding loses less.
#pragma once

#include <array>

#include "kernels/format.h"
#include "kernels/simd/math.h"

namespace kvd::KVD_ISA {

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

// Rotates 16 or 64 values, which keeps their dot product with any that are rotated alike.
template <size_t Count>
void rotate(std::array<Floats, Count>& x) {
  static_assert(Count == 1 || Count == 4);
  unroll<Count>([&](int i) {
    const Floats signed_part = x[i] * load(&kRotationSigns[i * kLanes]) * splat(Count == 1 ? 0.25F : 0.125F);
    x[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(signed_part))));
  });
  if constexpr (Count == 4) {
    x = {x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
    x = {x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]};
  }
}

}  // namespace kvd::KVD_ISA
