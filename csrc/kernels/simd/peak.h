// Loops that do nothing but multiply and add, to measure how fast this instruction set can.
#pragma once

#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// A value that the compiler can neither foresee nor leave uncomputed.
inline float opaque(float value) {
  const volatile float copy = value;
  return copy;
}

inline Index exercise_floats(Index rounds) {
  const Floats half = splat(opaque(0.5F));
  std::array<Floats, kAccumulators> sums;
  unroll<kAccumulators>([&](int i) KVD_INLINE { sums[i] = splat(opaque(0)); });
  for (Index round = 0; round < rounds; ++round) {
    unroll<kAccumulators>([&](int i) KVD_INLINE { sums[i] = fma(sums[i], half, half); });
  }
  unroll<kAccumulators>([&](int i) KVD_INLINE { opaque(sum_of(sums[i])); });
  return rounds * kAccumulators * kLanes;
}

// Each lane of a Dot takes four bytes of weights, and the same of inputs.
template <class Dot, class Input>
Index exercise_dot(Index rounds) {
  constexpr int depth = 4 / sizeof(Input);
  constexpr Index run = 256;  // rounds: their inputs fit the L1 cache
  std::array<int16_t, 2 * kLanes> lanes;
  std::array<Input, run * kAccumulators * depth> inputs;
  lanes.fill(static_cast<int16_t>(opaque(1)));
  for (Input& input : inputs) input = static_cast<Input>(opaque(1));
  typename Dot::Weights weights;
  if constexpr (depth == 2) {
    weights = Dot::load(lanes.data());
  } else {
    weights = ByteDot::load(reinterpret_cast<const std::byte*>(lanes.data()));
  }
  for (Index done = 0; done < rounds; done += run) {
    std::array<Dot, kAccumulators> dots;
    for (Index round = 0; round < run; ++round) {
      const Input* next = &inputs[round * kAccumulators * depth];
      unroll<kAccumulators>([&](int i) KVD_INLINE { dots[i].add(weights, next + i * depth); });
    }
    Floats total = splat(0);
    unroll<kAccumulators>([&](int i) KVD_INLINE { total = total + dots[i].total(); });
    inputs[0] = static_cast<Input>(opaque(sum_of(total)) > 0);
  }
  return round_up(rounds, run) * kAccumulators * kLanes * depth;
}

[[gnu::flatten]] inline Index exercise(Arithmetic kind, Index rounds) {
  switch (kind) {
    case Arithmetic::fp32:
      return exercise_floats(rounds);
    case Arithmetic::int16:
      return exercise_dot<WordDot, int16_t>(rounds);
    case Arithmetic::int8:  // Short sums take the instructions of nibbles.
      return exercise_dot<std::conditional_t<kHasShortSums, NibbleDot, ByteDot>, int8_t>(rounds);
  }
  return 0;
}

}  // namespace kvd::KVD_ISA
