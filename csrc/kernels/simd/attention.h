// Attention over one segment of a paged cache. kernels/attention.h gives the layout.
#pragma once

#include <cmath>

#include "kernels/simd/cache.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// `Rows` queries of a segment. Each one's sums are those that it would have alone.
template <class Cell, int Rows, bool Prefetches>
class QueryTile {
 public:
  QueryTile(const Segment& segment, Index first)
      : segment_(segment),
        head_(segment.head),
        first_(first),
        begin_(visible(0).begin / kLanes * kLanes),
        end_(visible(Rows - 1).end) {}

  [[gnu::flatten, gnu::noinline]] void attend() {
    constexpr int key_width = std::min(kWidth, 2);
    constexpr Index step = key_width * kLanes;
    for (Index token = begin_ / step * step; token < end_; token += step) score<key_width>(token);
    for (int row = 0; row < Rows; ++row) weigh(row);
    for (Index d = 0; d < head_.size; d += kWidth * kLanes) {
      with_constant<kWidth>((head_.padded() - d) / kLanes, [&](auto width) { mix<width()>(d); });
    }
  }

 private:
  static constexpr int kWidth = std::clamp(kAccumulators / Rows, 1, 4);

  [[nodiscard]] Range visible(int row) const { return segment_.visible[first_ + row]; }
  [[nodiscard]] const Cell* keys(Index token) const {
    return reinterpret_cast<const Cell*>(segment_.pages[token / kPageTokens]);
  }
  [[nodiscard]] Index plane() const { return head_.plane_cells(); }
  [[nodiscard]] const Cell* values(Index token) const {
    return keys(token) + plane() + token % kPageTokens * head_.padded();
  }
  // The scales of 16 tokens in a plane of integers.
  [[nodiscard]] Floats scales(const Cell* plane, Index token) const {
    return load(reinterpret_cast<const float*>(plane + kPageTokens * head_.padded()) +
                token % kPageTokens);
  }
  [[nodiscard]] float* partial(int row) const {
    return segment_.partials + (first_ + row) * head_.partial_floats();
  }

  // Fetches as much of the upcoming segment as `Width` vectors read of this one. Its pages take
  // turns, because several streams are faster than one.
  template <int Width>
  void prefetch(size_t& line) const {
    unroll<ceil_div(Width * kLanes * sizeof(Cell) * (kScaled<Cell> ? 2 : 1), 64)>([&](int) {
      __builtin_prefetch(segment_.upcoming[line % kSegmentPages] + line / kSegmentPages * 64, 0, 2);
      ++line;
      keep_order();
    });
  }

  template <int Width>
  static Floats column(const Cell* cells) {
    if constexpr (Width > 1 && Rows * Width == kAccumulators) keep_order();
    return load(cells);
  }

  template <int Width>
  using Dots = std::array<std::array<WordDot, Width>, Rows>;

  // One step of a product of integers, with each row's next two inputs.
  template <int Width, class Inputs>
  void add_pairs(Dots<Width>& dots, const Cell* cells, size_t& line, Inputs inputs) const {
    if constexpr (Prefetches) prefetch<Width>(line);
    unroll<Width>([&](Index i) {
      const WordDot::Weights pairs = WordDot::load(cells + 2 * kLanes * i);
      unroll<Rows>([&](int row) { dots[row][i].add(pairs, inputs(row)); });
      keep_order();
    });
  }

  template <int Width>
    requires kScaled<Cell>
  void score(Index token) {
    const Index size = head_.padded();
    const float* queries = segment_.queries + first_ * size;
    const Cell* cells = keys(token) + token % kPageTokens * 2;
    Dots<Width> dots;
    size_t line = fetched_;
    for (Index start = 0; start < size; start += 8) {
      unroll<4>([&](Index pair) {
        const Index d = start + 2 * pair;
        add_pairs<Width>(dots, cells + d * kPageTokens, line, [&](int row) {
          return reinterpret_cast<const int16_t*>(queries + row * size + 1) + d;
        });
      });
    }
    fetched_ = line;
    unroll<Width>([&](int i) {
      const Index at = token + i * kLanes;
      const Floats of_keys = scales(keys(at), at);
      unroll<Rows>([&](int row) {
        store(&scores_[row][at], dots[row][i].total() * of_keys * splat(queries[row * size]));
      });
    });
  }

  template <int Width>
  void score(Index token) {
    const Index size = head_.size;
    const Index stride = head_.padded();
    const float* queries = segment_.queries + first_ * stride;
    const Cell* cells = keys(token) + token % kPageTokens;
    Sums<Rows, Width> sums{};
    size_t line = fetched_;
    for (Index d = 0; d < size; ++d, cells += kPageTokens) {
      if constexpr (Prefetches) prefetch<Width>(line);
      accumulate<Rows, Width>(
          sums, [&](int row) { return queries[row * stride + d]; },
          [&](int i) { return column<Width>(cells + i * kLanes); });
    }
    fetched_ = line;
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) { store(&scores_[row][token + i * kLanes], sums[row][i]); });
    });
  }

  // Turns scores into weights. Cells outside a query's view may hold anything, even NaN.
  void weigh(int row) {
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
    const float most = max_of(largest);
    Floats sum = splat(0);
    Floats scaled_sum = splat(0);
    for (Index i = begin_; i < end_; i += kLanes) {
      Floats weights = exp(load(scores + i) - splat(most));
      sum = sum + weights;
      if constexpr (kScaled<Cell>) {
        weights = where_less(splat(0), weights, weights * scales(keys(i) + plane(), i), splat(0));
        scaled_sum = scaled_sum + weights;
      }
      store(scores + i, weights);
    }
    partial(row)[head_.padded()] = most;
    partial(row)[head_.padded() + 1] = sum_of(sum);
    if constexpr (kScaled<Cell>) round_weights(row, sum_of(scaled_sum));
  }

  // They sum to less than 2^16, so their products with the values sum to less than 2^31.
  void round_weights(int row, float sum) {
    units_[row] = sum / kMostInWord;
    const Floats factor = splat(sum > 1e-30F ? kMostInWord / sum : 0);
    for (Index i = begin_; i < end_; i += kLanes) {
      store_words(&weights_[row][i], round(load(&scores_[row][i]) * factor));
    }
  }

  template <int Width>
    requires kScaled<Cell>
  void mix(Index d) {
    const Index stride = head_.padded();
    Dots<Width> dots;
    size_t line = fetched_;
    for (Index start = begin_; start < end_; start += 8) {
      const Cell* cells = values(start) + 2 * d;
      unroll<4>([&](Index pair) {
        add_pairs<Width>(dots, cells + 2 * pair * stride, line,
                         [&](int row) { return &weights_[row][start + 2 * pair]; });
      });
    }
    fetched_ = line;
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) {
        store(partial(row) + d + i * kLanes, dots[row][i].total() * splat(units_[row]));
      });
    });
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
        if constexpr (Prefetches) prefetch<Width>(line);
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

  alignas(64) std::array<std::array<float, kSegmentTokens>, Rows> scores_;
  alignas(64) std::array<std::array<int16_t, kSegmentTokens>, Rows> weights_;  // for integers
  std::array<float, Rows> units_;                                              // of those
  const Segment& segment_;
  HeadLayout head_;
  Index first_;
  Index begin_;  // of the tokens that any query sees, rounded down to a vector
  Index end_;
  size_t fetched_ = 0;
};

// Only the last tile prefetches, so that whole tiles before it have nothing else to do.
inline void attend(const Segment& segment) {
  with_cell(segment.head.type, [&]<class Cell>(Cell) {
    Index first = 0;
    for (; first + kFloatRows < segment.count; first += kFloatRows) {
      QueryTile<Cell, kFloatRows, false>(segment, first).attend();
    }
    with_constant<kFloatRows>(segment.count - first, [&](auto rows) {
      QueryTile<Cell, rows(), true>(segment, first).attend();
    });
  });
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
