// Some of the columns of a matrix of floats, which has a row for each token.
#pragma once

#include "base/numbers.h"

namespace kvd {

struct Columns {
  const float* data = nullptr;  // null if there are none
  Index rows = 0;
  Index stride = 0;

  [[nodiscard]] const float* operator[](Index row) const { return data + row * stride; }
};

}  // namespace kvd
