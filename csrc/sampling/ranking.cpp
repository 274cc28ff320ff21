#include "sampling/ranking.h"

#include <algorithm>
#include <cmath>

#include "kernels/table.h"

namespace kvd {

bool is_sound(std::span<const float> logits) {
  const Extremes range = kernels().extremes(logits);
  return !range.has_nan && std::isfinite(range.most) && range.least < range.most;
}

std::vector<int32_t> best_tokens(std::span<const float> logits, int64_t count) {
  std::vector<int32_t> ids;
  if (count <= 0) return ids;
  // Collect whatever beats the last cut, and cut back to `count` when twice as many have gathered.
  bool has_cut = false;
  float cut = 0;
  const auto trim = [&] {
    std::nth_element(ids.begin(), ids.begin() + count - 1, ids.end(), Better{logits});
    ids.resize(count);
    has_cut = true;
    cut = logits[ids.back()];
  };
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    if (has_cut && logits[id] <= cut) continue;
    ids.push_back(id);
    if (std::ssize(ids) / 2 >= count) trim();
  }
  if (std::ssize(ids) > count) trim();
  return ids;
}

double log_normalizer(std::span<const float> logits) {
  const float most = kernels().extremes(logits).most;
  return most + std::log(kernels().exponentiate(logits, most, 1, nullptr));
}

}  // namespace kvd
