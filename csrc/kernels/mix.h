// What is done to rows between products: norm(input) x activation(gate) x scale + residual.
#pragma once

#include <span>

#include "kernels/columns.h"
#include "kernels/linear.h"

namespace kvd {

// All but the input may be absent.
struct Mix {
  Index width;
  Columns input;
  std::span<const float> norm_weight;  // of an RMS norm; it repeats along the row
  Index group;                         // so many values are normalised together
  float epsilon;
  Columns gate;
  Index gate_width;  // `width`, or 1
  Activation activation;
  float scale;
  Columns residual;
  float* output;
};

}  // namespace kvd
