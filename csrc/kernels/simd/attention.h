// Attention over one segment of a paged cache. kernels/attention.h gives the layout.
#pragma once

#include <cmath>

#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// Calls body with a value of the cache's type of cell.
template <class Body>
void with_cell(CacheType type, Body body) {
  if (type == CacheType::fp32) return body(float{});
  if (type == CacheType::fp16) return body(Half{});
  body(int8_t{});
}

template <class Cell>
constexpr bool kScaled = std::is_same_v<Cell, int8_t>;

// Writes one token's keys or values, `stride` cells apart from `first`, into a plane.
template <class Cell>
void write_plane(HeadLayout head, const float* from, std::byte* plane, Index slot, Index first,
                 Index stride) {
  const auto source = [&](Index d) { return load_some(from + d, head.size - d); };
  float factor = 0;
  if constexpr (kScaled<Cell>) {
    Floats largest = splat(0);
    Floats not_finite = splat(0);  // which integers would hide, so the scale carries it on
    for (Index d = 0; d < head.size; d += kLanes) {
      largest = max(abs(source(d)), largest);
      not_finite = fma(source(d), splat(0), not_finite);
    }
    const float scale = max_of(largest) * (1.0F / 127) + sum_of(not_finite);
    reinterpret_cast<float*>(plane + kPageTokens * head.padded())[slot] = scale;
    if (scale > 1e-30F) factor = 1 / scale;
  }
  for (Index d = 0; d < head.size; d += kLanes) {
    std::array<Cell, 2 * kLanes> cells;
    if constexpr (kScaled<Cell>) {
      store_bytes(cells.data(), round(source(d) * splat(factor)), splat(0));
    } else {
      store(cells.data(), source(d));
    }
    Cell* to = reinterpret_cast<Cell*>(plane) + first + d * stride;
    for (Index i = 0; i < kLanes; ++i) to[i * stride] = cells[i];
  }
}

[[gnu::flatten]] inline void remember(HeadLayout head, const float* key, const float* value,
                                      std::byte* page, Index slot) {
  with_cell(head.type, [&]<class Cell>(Cell) {
    // A key touches every line of its plane, and stores alone would wait for them one by one.
    for (Index d = 0; d < head.size; ++d) {
      __builtin_prefetch(reinterpret_cast<Cell*>(page) + d * kPageTokens + slot, 1);
    }
    write_plane<Cell>(head, key, page, slot, slot, kPageTokens);
    write_plane<Cell>(head, value, page + head.plane_bytes(), slot, slot * head.padded(), 1);
  });
}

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
  // The scales of 16 tokens in a plane of an int8 cache.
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
    unroll<ceil_div(Width * kLanes * sizeof(Cell), 64)>([&](int) {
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
  void score(Index token) {
    const float* queries = segment_.queries + first_ * head_.size;
    const Cell* cells = keys(token) + token % kPageTokens;
    const Index size = head_.size;
    Sums<Rows, Width> sums{};
    size_t line = fetched_;
    for (Index d = 0; d < size; ++d, cells += kPageTokens) {
      if constexpr (Prefetches) prefetch<Width>(line);
      accumulate<Rows, Width>(
          sums, [&](int row) { return queries[row * size + d]; },
          [&](int i) { return column<Width>(cells + i * kLanes); });
    }
    fetched_ = line;
    unroll<Rows>([&](int row) {
      unroll<Width>([&](int i) {
        const Index at = token + i * kLanes;
        if constexpr (kScaled<Cell>) sums[row][i] = sums[row][i] * scales(keys(at), at);
        store(&scores_[row][at], sums[row][i]);
      });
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
    for (Index i = begin_; i < end_; i += kLanes) {
      const Floats weights = exp(load(scores + i) - splat(most));
      store(scores + i, kScaled<Cell> ? weights * scales(keys(i) + plane(), i) : weights);
      sum = sum + weights;
    }
    partial(row)[head_.padded()] = most;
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
