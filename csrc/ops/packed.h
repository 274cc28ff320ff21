// The attributes and operands of a product with packed weights, which several stages have.
#pragma once

#include "kernels/linear.h"
#include "ops/stage.h"

namespace kvd::ops {

Activation activation_of(const Attributes& given);

// A matrix whose data comes with each step. So many `copies` of that shape follow one another.
class PackedMatrix {
 public:
  PackedMatrix(Attributes& given, Index outputs_per_tile, Index copies = 1);
  [[nodiscard]] Matrix in(const Step& step) const;

 private:
  Operand data_, order_;
  Index copies_;
  Matrix matrix_{};
};

// All of a Linear but its input, its residual and its output.
class Weighted {
 public:
  explicit Weighted(Attributes& given, Index copies = 1);
  [[nodiscard]] Linear in(const Step& step) const;

 private:
  Linear linear_;
  Index copies_;
  PackedMatrix weights_;
  Operand bias_, norm_weight_, norm_bias_;
};

}  // namespace kvd::ops
