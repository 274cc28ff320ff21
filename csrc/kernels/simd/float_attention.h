// Attention over a cache of floats.
#pragma once

#include "kernels/simd/query_tile.h"

namespace kvd::KVD_ISA {

template <class Cell, int Rows, bool Prefetches>
class FloatTile : QueryTile<Cell, Rows> {
  using Base = QueryTile<Cell, Rows>;
  using Base::begin_, Base::end_, Base::fetched_, Base::head_, Base::keys, Base::kKeyWidth,
      Base::kWidth, Base::partial, Base::scores_, Base::values, Base::visible;

 public:
  using Base::Base;

  [[gnu::flatten, gnu::noinline]] void attend() {
    constexpr Index step = kKeyWidth * kLanes;
    for (Index token = begin_ / step * step; token < end_; token += step) score<kKeyWidth>(token);
    for (int row = 0; row < Rows; ++row) weigh(row);
    for (Index d = 0; d < head_.size; d += kWidth * kLanes) {
      with_constant<kWidth>((head_.padded() - d) / kLanes, [&](auto width) { mix<width()>(d); });
    }
  }

 private:
  template <int Width>
  static Floats column(const Cell* cells) {
    if constexpr (Width > 1 && Rows * Width == kAccumulators) keep_order();
    return load(cells);
  }

  template <int Width>
  void score(Index token) {
    const float* queries = this->queries();
    const Cell* cells = keys(token) + token % kPageTokens;
    const Index size = head_.size;
    const Index stride = head_.padded();
    Sums<Rows, Width> sums{};
    size_t line = fetched_;
    for (Index d = 0; d < size; ++d, cells += kPageTokens) {
      if constexpr (Prefetches) this->template prefetch<Width * kLanes * sizeof(Cell)>(line);
      accumulate<Rows, Width>(
          sums, [&](int row) { return queries[row * stride + d]; },
          [&](int i) { return column<Width>(cells + i * kLanes); });
    }
    fetched_ = line;
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) { store(&scores_[row][token + i * kLanes], sums[row][i]); });
    });
  }

  // Turns scores into weights.
  void weigh(int row) {
    const Floats most = splat(this->largest_score(row));
    Floats sum = splat(0);
    for (Index i = begin_; i < end_; i += kLanes) {
      const Floats weights = exp(load(&scores_[row][i]) - most);
      store(&scores_[row][i], weights);
      sum = sum + weights;
    }
    partial(row)[head_.padded() + 1] = sum_of(sum);
  }

  template <int Width>
  void mix(Index d) {
    const Index stride = head_.padded();
    Sums<Rows, Width> sums{};
    const Range common{std::min(visible(Rows - 1).begin, visible(0).end), visible(0).end};
    mix_seen<Width>({visible(0).begin, common.begin}, d, sums);
    size_t line = fetched_;
    for (Index token = common.begin; token < common.end;) {
      const Cell* cells = values(token) + d;
      const Index end = std::min(common.end, round_up(token + 1, kPageTokens));
      for (; token < end; ++token, cells += stride) {
        if constexpr (Prefetches) this->template prefetch<Width * kLanes * sizeof(Cell)>(line);
        accumulate<Rows, Width>(
            sums, [&](int row) { return scores_[row][token]; },
            [&](int i) { return column<Width>(cells + i * kLanes); });
      }
    }
    fetched_ = line;
    mix_seen<Width>({common.end, end_}, d, sums);
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) { store(partial(row) + d + i * kLanes, sums[row][i]); });
    });
  }

  // For tokens that only some of the queries see. A weight of zero would not hide a value that has
  // overflowed.
  template <int Width>
  void mix_seen(Range tokens, Index d, Sums<Rows, Width>& sums) const {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Cell* cells = values(token) + d;
      unroll<Rows>([&](int row) {
        if (token < visible(row).begin || token >= visible(row).end) return;
        unroll<Width>([&](int i) {
          sums[row][i] = fma(splat(scores_[row][token]), load(cells + i * kLanes), sums[row][i]);
        });
      });
    }
  }
};

}  // namespace kvd::KVD_ISA
