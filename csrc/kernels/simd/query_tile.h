// What a few queries see of one segment, whichever way its cache is multiplied.
#pragma once

#include "kernels/simd/cache.h"

namespace kvd::KVD_ISA {

// `Rows` queries of a segment. Each one's sums are those that it would have alone.
template <class Cell, int Rows>
class QueryTile {
 public:
  QueryTile(const Segment& segment, Index first)
      : segment_(segment),
        head_(segment.head),
        first_(first),
        begin_(visible(0).begin / kLanes * kLanes),
        end_(visible(Rows - 1).end) {}

 protected:
  static constexpr int kWidth = std::clamp(kAccumulators / Rows, 1, 4);
  static constexpr int kKeyWidth = std::min(kWidth, 2);

  [[nodiscard]] Range visible(int row) const { return segment_.visible[first_ + row]; }
  [[nodiscard]] const float* queries() const { return segment_.queries + first_ * head_.padded(); }
  [[nodiscard]] const Cell* keys(Index token) const {
    return reinterpret_cast<const Cell*>(segment_.pages[token / kPageTokens]);
  }
  [[nodiscard]] const Cell* values(Index token) const {
    return keys(token) + plane_ + token % kPageTokens * head_.padded();
  }
  [[nodiscard]] float* partial(int row) const {
    return segment_.partials + (first_ + row) * head_.partial_floats();
  }

  // Fetches so many bytes of the upcoming segment. Its pages take turns, because several streams
  // are faster than one.
  template <Index Bytes>
  KVD_INLINE void prefetch(size_t& line) const {
    unroll<ceil_div(Bytes, 64)>([&](int) KVD_INLINE {
      __builtin_prefetch(segment_.upcoming[line % kSegmentPages] + line / kSegmentPages * 64, 0, 2);
      ++line;
      keep_order();
    });
  }

  // Caps and masks a query's scores, and returns the largest. Cells outside its view may hold
  // anything, even NaN.
  float largest_score(int row) {
    float* scores = scores_[row].data();
    if (const float limit = segment_.score_cap; limit > 0) {
      for (Index i = begin_; i < end_; i += kLanes) {
        store(scores + i, capped(load(scores + i), limit));
      }
    }
    std::fill(scores + begin_, scores + visible(row).begin, -kInfinity);
    std::fill(scores + visible(row).end, scores + round_up(end_, kLanes), -kInfinity);
    Floats largest = splat(-kInfinity);
    for (Index i = begin_; i < end_; i += kLanes) largest = max(load(scores + i), largest);
    return partial(row)[head_.padded()] = max_of(largest);
  }

  alignas(64) std::array<std::array<float, kSegmentTokens>, Rows> scores_;
  const Segment& segment_;
  HeadLayout head_;
  Index plane_ = head_.plane_cells();
  Index first_;
  Index begin_;  // of the tokens that any query sees, rounded down to a vector
  Index end_;
  size_t fetched_ = 0;
};

}  // namespace kvd::KVD_ISA
