// Attention over a cache of integers, whose queries and weights are rounded to 16 bits.
#pragma once

#include "kernels/simd/query_tile.h"

namespace kvd::KVD_ISA {

// exp(x) for x up to 0, within 4e-6 of its size. It is exactly 0 below -88, and keeps NaN.
inline Floats rough_exp(Floats x) {
  const Floats power = max(splat(-127), x * splat(1.44269504F));
  const Floats whole = round(power);
  Floats series = splat(9.5701e-3F);
  for (const float term : {5.591786e-2F, 0.2402474F, 0.6931218F, 0.9999993F}) {
    series = fma(series, power - whole, splat(term));
  }
  return series * power_of_two(whole);
}

template <class Cell, int Rows, bool Prefetches>
class WordTile : QueryTile<Cell, Rows> {
  using Base = QueryTile<Cell, Rows>;
  using Base::begin_, Base::end_, Base::fetched_, Base::head_, Base::keys, Base::kKeyWidth,
      Base::kWidth, Base::partial, Base::scores_, Base::values;

 public:
  using Base::Base;

  void attend() {
    score();
    weigh();
    for (Index d = 0; d < head_.size; d += kWidth * kLanes) {
      with_constant<kWidth>((head_.padded() - d) / kLanes, [&](auto width) { mix<width()>(d); });
    }
  }

 private:
  static constexpr int kPairs = 8;  // in one turn of a loop

  template <int Width>
  using Dots = std::array<std::array<WordDot, Width>, Rows>;

  // The scales of 16 tokens, which follow a plane.
  [[nodiscard]] const float* scales(const Cell* plane, Index token) const {
    return reinterpret_cast<const float*>(plane + kPageTokens * head_.padded()) +
           token % kPageTokens;
  }

  // Adds the products of kPairs pairs, whose cells lie `stride` apart, with each row's inputs.
  template <int Width, class Inputs>
  KVD_INLINE void add_pairs(Dots<Width>& dots, const Cell* cells, Index stride, size_t& line,
                            Inputs inputs) const {
    unroll<kPairs * Width>([&](Index step) KVD_INLINE {
      const Index pair = step / Width;
      const Index i = step % Width;
      if constexpr (Prefetches) {
        if (step * sizeof(Cell) % 2 == 0) this->template prefetch<64>(line);
      }
      WordDot::Weights pairs = WordDot::load(cells + pair * stride + 2 * kLanes * i);
      unroll<Rows>([&](int row) KVD_INLINE {
        dots[row][i].add(pairs, inputs(row) + 2 * pair);
        keep_order();
      });
    });
  }

  [[gnu::flatten, gnu::noinline]] void score() {
    constexpr Index step = kKeyWidth * kLanes;
    const Index size = head_.padded();
    const float* queries = this->queries();
    size_t line = fetched_;
    for (Index token = begin_ / step * step; token < end_; token += step) {
      const Cell* cells = keys(token) + token % kPageTokens * 2;
      Dots<kKeyWidth> dots;
      Index d = 0;
      do {
        add_pairs<kKeyWidth>(
            dots, cells + d * kPageTokens, 2 * kPageTokens, line, [&](int row) KVD_INLINE {
              return reinterpret_cast<const int16_t*>(queries + row * size + 1) + d;
            });
      } while ((d += Index{2} * kPairs) < size);
      const float* of_keys = scales(keys(token), token);
      unroll<Rows * kKeyWidth>([&](int n) KVD_INLINE {
        const int row = n % Rows;
        const Index at = n / Rows * kLanes;
        store(&scores_[row][token + at],
              dots[row][n / Rows].total() * load(of_keys + at) * splat(queries[row * size]));
      });
    }
    fetched_ = line;
  }

  // Turns scores into weights that include the values' scales. They sum to less than 2^16, so that
  // their products with the values sum to less than 2^31.
  [[gnu::flatten, gnu::noinline]] void weigh() {
    const Range tokens{begin_, end_};
    alignas(64) std::array<float, kSegmentTokens> of_values;
    for (Index i = tokens.begin; i < tokens.end; i += kLanes) {
      store(&of_values[i], load(scales(keys(i) + this->plane_, i)));
    }
    std::array<float, Rows> most, factors;
    for (int row = 0; row < Rows; ++row) most[row] = this->largest_score(row);
    for (int row = 0; row < Rows; ++row) {
      Floats sum = splat(0);
      Floats scaled_sum = splat(0);
      for (Index i = tokens.begin; i < tokens.end; i += kLanes) {
        const Floats weights = rough_exp(load(&scores_[row][i]) - splat(most[row]));
        const Floats scaled =
            where_less(splat(0), weights, weights * load(&of_values[i]), splat(0));
        store(&scores_[row][i], scaled);
        sum = sum + weights;
        scaled_sum = scaled_sum + scaled;
      }
      partial(row)[head_.padded() + 1] = sum_of(sum);
      units_[row] = sum_of(scaled_sum) * (1 / kMostInWord);
      factors[row] = units_[row] > 1e-35F ? 1 / units_[row] : 0;
    }
    for (Index i = tokens.begin; i < tokens.end; i += kLanes) {
      unroll<Rows>([&](int row) {
        store_words(&weights_[row][i], load(&scores_[row][i]) * splat(factors[row]));
      });
    }
  }

  template <int Width>
  [[gnu::flatten, gnu::noinline]] void mix(Index d) {
    const Index stride = 2 * head_.padded();
    const size_t end = end_;
    Dots<Width> dots;
    size_t line = fetched_;
    std::array<const Cell*, kSegmentPages> pages;
    for (Index i = 0; i < kSegmentPages; ++i) pages[i] = values(i * kPageTokens) + 2 * d;
    size_t token = begin_;
    do {
      const Cell* cells = pages[token / kPageTokens] + token % kPageTokens / 2 * stride;
      add_pairs<Width>(dots, cells, stride, line,
                       [&](int row) KVD_INLINE { return &weights_[row][token]; });
    } while ((token += size_t{2} * kPairs) < end);
    fetched_ = line;
    unroll<Rows * Width>([&](int n) KVD_INLINE {
      const int row = n / Width;
      store(partial(row) + d + n % Width * kLanes,
            dots[row][n % Width].total() * splat(units_[row]));
    });
  }

  alignas(64) std::array<std::array<int16_t, kSegmentTokens>, Rows> weights_;
  std::array<float, Rows> units_;
};

}  // namespace kvd::KVD_ISA
