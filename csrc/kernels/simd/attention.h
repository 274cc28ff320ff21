// Attention over one segment of a paged cache. kernels/attention.h gives the layout.
#pragma once

#include <cmath>

#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

template <class Cell>
void remember_as(HeadLayout head, const float* key, const float* value, std::byte* page,
                 Index slot) {
  auto* keys = reinterpret_cast<Cell*>(page) + slot;
  auto* values = reinterpret_cast<Cell*>(page + head.plane_bytes()) + slot * head.padded();
  for (Index d = 0; d < head.size; d += kLanes) {
    std::array<Cell, kLanes> cells;
    store(cells.data(), load_some(key + d, head.size - d));
    for (Index i = 0; i < kLanes; ++i) keys[(d + i) * kPageTokens] = cells[i];
    store(values + d, load_some(value + d, head.size - d));
  }
}

inline void remember(HeadLayout head, const float* key, const float* value, std::byte* page,
                     Index slot) {
  (head.type == CacheType::fp32 ? remember_as<float> : remember_as<Half>)(head, key, value, page,
                                                                          slot);
}

// `Rows` queries of a segment. Each one's sums are those that it would have alone.
template <class Cell, int Rows>
class QueryTile {
 public:
  QueryTile(const Segment& segment, Index first)
      : segment_(segment),
        head_(segment.head),
        first_(first),
        tokens_(segment.visible[first + Rows - 1]) {}

  [[gnu::flatten, gnu::noinline]] void attend() {
    constexpr int key_width = std::min(kWidth, 2);
    for (Index token = 0; token < tokens_; token += key_width * kLanes) score<key_width>(token);
    for (int row = 0; row < Rows; ++row) weigh(row);
    for (Index d = 0; d < head_.size; d += kWidth * kLanes) {
      with_constant<kWidth>((head_.padded() - d) / kLanes, [&](auto width) { mix<width()>(d); });
    }
  }

 private:
  static constexpr int kWidth = std::clamp(kAccumulators / Rows, 1, 4);

  [[nodiscard]] const Cell* keys(Index token) const {
    return reinterpret_cast<const Cell*>(segment_.pages[token / kPageTokens]);
  }
  [[nodiscard]] Index plane() const { return kPageTokens * head_.padded(); }
  [[nodiscard]] float* partial(int row) const {
    return segment_.partials + (first_ + row) * head_.partial_floats();
  }

  template <int Width>
  void score(Index token) {
    const float* queries = segment_.queries + first_ * head_.size;
    const Cell* cells = keys(token) + token % kPageTokens;
    const Cell* next = keys(std::min(token + kPageTokens, tokens_ - 1)) + token % kPageTokens;
    const Index values = plane();
    Sums<Rows, Width> sums{};
    for (Index d = 0; d < head_.size; ++d, cells += kPageTokens, next += kPageTokens) {
      __builtin_prefetch(cells + values);
      __builtin_prefetch(next);
      accumulate<Rows, Width>(
          sums, [&](int row) { return queries[row * head_.size + d]; },
          [&](int i) { return load(cells + i * kLanes); });
    }
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) { store(&scores_[row][token + i * kLanes], sums[row][i]); });
    });
  }

  // Turns scores into weights. Cells past a query's view may hold anything, even NaN.
  void weigh(int row) {
    float* scores = scores_[row].data();
    std::fill(scores + segment_.visible[first_ + row], scores + round_up(tokens_, kLanes),
              -kInfinity);
    Floats largest = splat(-kInfinity);
    for (Index i = 0; i < tokens_; i += kLanes) largest = max(load(scores + i), largest);
    const float most = max_of(largest);
    Floats sum = splat(0);
    for (Index i = 0; i < tokens_; i += kLanes) {
      const Floats weights = exp(load(scores + i) - splat(most));
      store(scores + i, weights);
      sum = sum + weights;
    }
    partial(row)[head_.padded()] = most;
    partial(row)[head_.padded() + 1] = sum_of(sum);
  }

  template <int Width>
  void mix(Index d) {
    const Index stride = head_.padded();
    Sums<Rows, Width> sums{};
    const Index common = segment_.visible[first_];
    for (Index start = 0; start < common; start += kPageTokens) {
      const Cell* cells = keys(start) + plane() + d;
      const Index end = std::min(common, start + kPageTokens);
      for (Index token = start; token < end; ++token, cells += stride) {
        accumulate<Rows, Width>(
            sums, [&](int row) { return scores_[row][token]; },
            [&](int i) { return load(cells + i * kLanes); });
      }
    }
    // A weight of zero would not hide a later token's value if that has overflowed.
    for (Index token = common; token < tokens_; ++token) {
      const Cell* cells = keys(token) + plane() + token % kPageTokens * stride + d;
      unroll<Rows>([&](int row) {
        if (token >= segment_.visible[first_ + row]) return;
        unroll<Width>([&](int i) {
          sums[row][i] = fma(splat(scores_[row][token]), load(cells + i * kLanes), sums[row][i]);
        });
      });
    }
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) { store(partial(row) + d + i * kLanes, sums[row][i]); });
    });
  }

  alignas(64) std::array<std::array<float, kSegmentTokens>, Rows> scores_;
  const Segment& segment_;
  HeadLayout head_;
  Index first_;
  Index tokens_;
};

inline void attend(const Segment& segment) {
  for (Index first = 0; first < segment.count; first += kFloatRows) {
    with_constant<kFloatRows>(segment.count - first, [&](auto rows) {
      if (segment.head.type == CacheType::fp32) {
        QueryTile<float, rows()>(segment, first).attend();
      } else {
        QueryTile<Half, rows()>(segment, first).attend();
      }
    });
  }
}

inline void merge(HeadLayout head, const float* partial, float* total) {
  const Index size = head.padded();
  const float rise = partial[size] - total[size];
  const float shrink = std::exp(-std::abs(rise));
  const float old_share = rise > 0 ? shrink : 1;
  const float new_share = rise > 0 ? 1 : shrink;
  for (Index d = 0; d < size; d += kLanes) {
    store(total + d, fma(load(partial + d), splat(new_share), load(total + d) * splat(old_share)));
  }
  total[size] = std::max(total[size], partial[size]);
  total[size + 1] = partial[size + 1] * new_share + total[size + 1] * old_share;
}

}  // namespace kvd::KVD_ISA
