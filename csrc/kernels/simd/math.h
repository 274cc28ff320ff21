// What the kernels share above an instruction set's vectors.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>
#include <utility>

#include KVD_VECTORS

// For all that a register tile calls. In a unit this large GCC stops inlining, even under
// `flatten`, and one call in a loop sends every sum through memory.
#ifndef KVD_INLINE
#define KVD_INLINE __attribute__((always_inline))
#endif

namespace kvd::KVD_ISA {

inline constexpr Index kLanes = 16;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Calls body(0) ... body(Count - 1) with no loop, so that arrays of vectors stay in registers.
template <int Count, class Body>
KVD_INLINE inline void unroll(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      KVD_INLINE { (body(I), ...); }(std::make_integer_sequence<int, Count>{});
}

// Calls body with a count in 1..Most as a compile-time constant.
template <int Most, class Body>
void with_constant(Index count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Stops the compiler from hoisting loads until sums spill, and from gathering prefetches into
// bursts or dropping them as dead code.
inline void keep_order() { asm volatile("" ::: "memory"); }

template <int Rows, int Width>
using Sums = std::array<std::array<Floats, Width>, Rows>;

// One step of a matrix product: sums[row][i] += scalar(row) x vector(i).
template <int Rows, int Width, class Scalar, class Vector>
KVD_INLINE inline void accumulate(Sums<Rows, Width>& sums, Scalar scalar, Vector vector) {
  unroll<Width>([&](int i) KVD_INLINE {
    const Floats column = vector(i);
    unroll<Rows>([&](int row)
                     KVD_INLINE { sums[row][i] = fma(splat(scalar(row)), column, sums[row][i]); });
  });
}

// Loads `count` values, at most 16, and fills the other lanes.
inline Floats load_some(const float* from, Index count, float fill = 0) {
  if (count >= kLanes) [[likely]] {
    return load(from);
  }
  std::array<float, kLanes> lanes;
  for (Index i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes.data());
}

inline void store_some(float* to, Floats x, Index count) {
  if (count >= kLanes) [[likely]] {
    return store(to, x);
  }
  std::array<float, kLanes> lanes;
  store(lanes.data(), x);
  std::copy_n(lanes.begin(), count, to);
}

// exp(x) to about 2 ulp. It is exactly 0 below -87, stops growing at 88, and keeps NaN.
inline Floats exp(Floats x) {
  const Floats bounded = min(splat(88), max(splat(-87), x));
  const Floats n = round(bounded * splat(1.44269504F));
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const Floats r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), bounded));
  Floats series = splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, r, splat(term));
  }
  return where_less(x, splat(-87), splat(0), series * power_of_two(n));
}

// limit x tanh(x / limit), to within about 1e-7 x limit.
inline Floats capped(Floats x, float limit) {
  return splat(limit) - splat(2 * limit) / (exp(x * splat(2 / limit)) + splat(1));
}

}  // namespace kvd::KVD_ISA
