#include "sampling/race.h"

#include <array>
#include <cmath>

#include "kernels/table.h"

namespace kvd {
namespace {

// Entrant i takes the random number at `first_place + i`.
template <class Weight>
Index winner(Index entrants, uint64_t key, Index first_place, Weight weight_of) {
  Index best = 0;
  double best_speed = 0;
  for (Index i = 0; i < entrants; ++i) {
    const double weight = weight_of(i);
    const double uniform =
        (static_cast<double>(random_bits(key, first_place + i) >> 12) + 0.5) * 0x1p-52;
    if (weight <= best_speed * (1 - uniform)) continue;  // -log(u) is at least 1 - u
    if (const double speed = weight / -std::log(uniform); speed > best_speed) {
      best = i;
      best_speed = speed;
    }
  }
  return best;
}

}  // namespace

uint64_t random_bits(uint64_t seed, uint64_t place) {
  uint64_t x = seed + (place + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

int32_t race(std::span<const float> weights, float least, uint64_t key) {
  std::array<float, kColumns> sums;
  kernels().sum_columns(weights, least, sums.data());
  const Index column = winner(kColumns, key, 0, [&](Index i) { return sums[i]; });
  const Index rows = ceil_div(std::ssize(weights) - column, kColumns);
  const Index row = winner(rows, key, kColumns, [&](Index i) {
    const float weight = weights[i * kColumns + column];
    return weight < least ? 0 : weight;
  });
  return static_cast<int32_t>(row * kColumns + column);
}

}  // namespace kvd
