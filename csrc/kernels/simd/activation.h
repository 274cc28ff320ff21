// Activation functions.
#pragma once

#include "kernels/linear.h"
#include "kernels/simd/math.h"

namespace kvd::KVD_ISA {

inline Floats times_sigmoid(Floats x, Floats of) { return x / (splat(1) + exp(splat(0) - of)); }

// The normal distribution function, within 1e-7, by Abramowitz and Stegun's formula 7.1.26.
inline Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * splat(0.70710678F);
  const Floats t = splat(1) / fma(z, splat(0.3275911F), splat(1));
  Floats series = splat(1.061405429F);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = fma(series, t, splat(term));
  }
  const Floats tail = splat(0.5F) * series * t * exp(splat(0) - z * z);
  return where_less(x, splat(0), tail, splat(1) - tail);
}

inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return times_sigmoid(x, x * fma(x * x, splat(0.0713548163F), splat(1.5957691216F)));
    case Activation::relu:
      return max(splat(0), x);
    case Activation::sigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::none:
      break;
  }
  return x;
}

// A tile's gates times its ups, in its first 8 lanes.
inline Floats gate(const Linear& linear, Floats x) {
  if (linear.limit == 0) return activate(linear.activation, x) * upper_half(x);
  const Floats bounded = min(splat(linear.limit), x);
  const Floats up = max(splat(-linear.limit), upper_half(bounded)) + splat(1);
  return times_sigmoid(bounded, bounded * splat(linear.alpha)) * up;
}

}  // namespace kvd::KVD_ISA
