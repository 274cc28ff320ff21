// Passes over a whole row of logits.
#pragma once

#include <cmath>

#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

[[gnu::flatten]] inline Extremes extremes(std::span<const float> values) {
  const Index size = std::ssize(values);
  Floats least = splat(kInfinity);
  Floats most = splat(-kInfinity);
  Floats magnitudes = splat(0);  // a sum of these is NaN only if one of them is
  for (Index i = 0; i < size; i += kLanes) {
    const Floats x = load_some(&values[i], size - i, values[0]);
    least = min(x, least);
    most = max(x, most);
    magnitudes = magnitudes + abs(x);
  }
  return {-max_of(splat(0) - least), max_of(most), std::isnan(sum_of(magnitudes))};
}

inline Index find(std::span<const float> values, float most) {
  Index start = 0;
  while (start + kLanes < std::ssize(values) && max_of(load(&values[start])) < most)
    start += kLanes;
  return std::find(values.begin() + start, values.end(), most) - values.begin();
}

[[gnu::flatten]] inline double exponentiate(std::span<const float> values, float most, float factor,
                                            float* terms) {
  constexpr Index run = 32 * kLanes;  // floats sum a run, and a double sums the runs
  const Index size = std::ssize(values);
  double total = 0;
  for (Index start = 0; start < size; start += run) {
    Floats sum = splat(0);
    for (Index i = start; i < std::min(size, start + run); i += kLanes) {
      const Floats x = load_some(&values[i], size - i, -kInfinity);
      const Floats term = exp((x - splat(most)) * splat(factor));
      if (terms != nullptr) store_some(terms + i, term, size - i);
      sum = sum + term;
    }
    total += sum_of(sum);
  }
  return total;
}

[[gnu::flatten]] inline void sum_columns(std::span<const float> values, float least, float* sums) {
  const Index size = std::ssize(values);
  const auto add = [&](Index column, Floats x) KVD_INLINE {
    store(sums + column, load(sums + column) + where_less(x, splat(least), splat(0), x));
  };
  std::fill_n(sums, kColumns, 0.0F);
  Index row = 0;
  for (; row + kColumns <= size; row += kColumns) {
    for (Index i = 0; i < kColumns; i += kLanes) add(i, load(&values[row + i]));
  }
  for (Index i = row; i < size; i += kLanes) add(i - row, load_some(&values[i], size - i));
}

[[gnu::flatten]] inline size_t select(std::span<const float> values, float low, float high,
                                      int32_t* places) {
  const Index size = std::ssize(values);
  size_t count = 0;
  for (Index start = 0; start < size; start += kLanes) {
    const Floats x = load_some(&values[start], size - start);
    if (max_of(where_less(x, splat(high), x, splat(-kInfinity))) < low) continue;
    for (Index i = start; i < std::min(size, start + kLanes); ++i) {
      places[count] = static_cast<int32_t>(i);
      count += static_cast<size_t>(low <= values[i]) & static_cast<size_t>(values[i] < high);
    }
  }
  return count;
}

}  // namespace kvd::KVD_ISA
