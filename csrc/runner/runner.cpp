#include "runner/runner.h"

#include <limits>

#include "base/error.h"
#include "sampling/ranking.h"

namespace kvd {

std::vector<int32_t> Runner::step(std::span<const Row> rows) {
  Index results = 0;
  for (const Row& row : rows) {
    const Index least = row.sampler != nullptr ? 1 : 0;
    const Index count = std::ssize(row.tokens);
    require(count > 0 && least <= row.results && row.results <= count, Fault::request,
            "A row has no tokens, or asks for results that it does not give.");
    require(0 <= row.position && row.position <= std::numeric_limits<int32_t>::max() - count,
            Fault::request, "A row cannot start at position ", row.position, ".");
    results += row.results;
  }
  require(results <= max_results_, Fault::request, "A step asks for ", results,
          " results, but there is room for ", max_results_, ".");
  if (!rows.empty()) forward(rows);

  std::vector<int32_t> tokens;
  const float* next = logits();
  for (const Row& row : rows) {
    bool sound = true;
    for (Index i = 0; i < row.results; ++i, next += width_) {
      sound = sound && is_sound({next, next + width_});
    }
    if (!sound) {
      tokens.push_back(kUnsound);
    } else {
      tokens.push_back(row.sampler != nullptr ? row.sampler->draw({next - width_, next})
                                              : kNoToken);
    }
  }
  return tokens;
}

size_t Runner::kv_bytes() const {
  size_t total = 0;
  for (const Reservation& buffer : kv_) total += buffer.size();
  return total;
}

}  // namespace kvd
