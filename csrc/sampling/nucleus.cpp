#include "sampling/nucleus.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/table.h"
#include "sampling/ranking.h"

namespace kvd {
namespace {

// Ranking this many tokens costs about as much as a pass over the vocabulary.
constexpr double kFewTokens = 256;
constexpr int kMostPasses = 12;  // since no pass can part equal weights

double mass(std::span<const int32_t> ids, std::span<const float> weights) {
  return std::accumulate(ids.begin(), ids.end(), 0.0,
                         [&](double sum, int32_t id) { return sum + weights[id]; });
}

double mass_from(float least, std::span<const float> weights) {
  std::array<float, kColumns> sums;
  kernels().sum_columns(weights, least, sums.data());
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Moves the fewest best tokens that together weigh `wanted` to the front, and counts them.
size_t gather_best(std::span<int32_t> ids, Better better, std::span<const float> weights,
                   double wanted) {
  auto begin = ids.begin();
  auto end = ids.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, better);
    if (const double ahead = mass({begin, middle}, weights); ahead >= wanted) {
      end = middle;
    } else {
      wanted -= ahead;
      begin = middle;
    }
  }
  return end - ids.begin();
}

}  // namespace

void keep_best(std::span<const float> logits, std::span<float> weights, int64_t top_k,
               double top_p) {
  std::vector<int32_t> ids = best_tokens(logits, top_k);
  if (top_p < 1) ids.resize(gather_best(ids, {logits}, weights, top_p * mass(ids, weights)));
  std::vector<float> kept(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) kept[i] = weights[ids[i]];
  std::ranges::fill(weights, 0.0F);
  for (size_t i = 0; i < ids.size(); ++i) weights[ids[i]] = kept[i];
}

// Bisects the weight at which the nucleus ends, and ranks only the few tokens near that.
float keep_nucleus(std::span<const float> logits, std::span<float> weights, double total,
                   double top_p) {
  const double wanted = top_p * total;
  // Tokens that each weigh less than this cannot, even all together, reach into the nucleus.
  auto low =
      static_cast<float>(std::min(0.5, (1 - top_p) * total / static_cast<double>(weights.size())));
  float high = std::nextafter(1.0F, 2.0F);
  double from_low = total;
  double from_high = 0;
  for (int pass = 0; pass < kMostPasses && from_low - from_high > kFewTokens * low; ++pass) {
    const float middle = std::sqrt(low) * std::sqrt(high);
    if (const double from_middle = mass_from(middle, weights); from_middle >= wanted) {
      low = middle;
      from_low = from_middle;
    } else {
      high = middle;
      from_high = from_middle;
    }
  }

  thread_local std::vector<int32_t> room;
  room.resize(weights.size());
  const std::span near(room.data(), kernels().select(weights, low, high, room.data()));
  for (const int32_t id : near.subspan(gather_best(near, {logits}, weights, wanted - from_high))) {
    weights[id] = 0;
  }
  return low;
}

}  // namespace kvd
