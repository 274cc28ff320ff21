// A linear layer with what some families put between it and the residual:
// output = cap(scale x post_norm(linear(input))) + residual.
#pragma once

#include "kernels/linear.h"

namespace kvd {

struct Projection : Linear {
  const float* post_norm;  // [outputs], the weight of an RMS norm; or null
  float scale;
  float cap;  // values become cap x tanh(value / cap), unless it is 0

  void project(const Workers& workers, Reservation& scratch) const;
};

}  // namespace kvd
