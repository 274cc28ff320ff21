// The two products of a low-rank adapter. See kernels/adapters.h.
#pragma once

#include "kernels/adapters.h"
#include "kernels/simd/prepare.h"
#include "kernels/simd/register_tile.h"

namespace kvd::KVD_ISA {

inline void reduce(const Linear& linear, const Reduction& task, std::byte* prepared) {
  constexpr Index lead = 2048;  // the bytes by which fetching runs ahead
  const AdaptedRows& adapted = *linear.adapted;
  Linear inward = linear;
  const Matrix& down = inward.weights = adapted[task.rows[0]].adapter->down;
  const Index rows = std::ssize(task.rows);
  const Index row_bytes = inward.prepared_bytes();

  for (Index i = 0; i < lead; i += 64) __builtin_prefetch(down.tile(task.tiles.begin) + i);
  for (Index i = 0; i < rows; ++i) {
    inward.input = linear.input + task.rows[i] * down.inputs;
    prepare(inward, {0, 1}, prepared + i * row_bytes);
  }
  for (Index tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
    alignas(64) std::array<float, Reduction::kMostRows * kTile> sums;
    const Prefetch prefetch{down.tile(tile) + lead, 64, Index{64} * kStreams};
    for (Index row = 0; row < rows; row += kFloatRows) {
      with_constant<kFloatRows>(rows - row, [&](auto height) {
        add_tile<kWords, height(), 1>(
            {prepared + row * row_bytes, row_bytes, down.tile(tile), 0, down.blocks(), prefetch},
            {&sums[row * kTile], 0, true});
      });
    }
    for (Index i = 0; i < rows; ++i) {
      const Floats x = load(&sums[i * kTile]) * load(down.scales(tile));
      ReducedTile& to = adapted[task.rows[i]].reduced[tile];
      to.scale = round_to_words({&x, 1}, to.values.data());
    }
  }
}

// 1 from that lane on, and 0 before it.
inline Floats lanes_from(Index lane) {
  static constexpr auto step = [] {
    std::array<float, 2 * kLanes> values{};
    std::fill(values.begin() + kLanes, values.end(), 1.0F);
    return values;
  }();
  return load(&step[kLanes - std::clamp<Index>(lane, 0, kLanes)]);
}

// A row's reduced tiles times one tile of `up`, before its scales.
inline Floats expanded(const std::byte* up, std::span<const ReducedTile> reduced) {
  Floats sum = splat(0);
  for (const ReducedTile& ranks : reduced) {
    WordDot dot;
    unroll<kTile / 2>([&](Index pair) KVD_INLINE {
      WordDot::Weights weights = WordDot::load(reinterpret_cast<const int16_t*>(up + 64 * pair));
      dot.add(weights, &ranks.values[2 * pair]);
    });
    sum = fma(dot.total(), splat(ranks.scale), sum);
    up += Adapter::kSquareBytes;
  }
  return sum;
}

// Multiplies one tile's sums by its scales, and applies each row's adapter to them.
[[gnu::flatten, gnu::noinline]] inline void adapt_tile(const Linear& linear, float* sums,
                                                       Floats scales, Range rows, Index tile) {
  const Index first = linear.gated ? 0 : tile * kTile;
  for (Index row = rows.begin; row < rows.end; ++row, sums += kTile) {
    const auto [adapter, reduced] = (*linear.adapted)[row];
    Floats x = load(sums) * scales;
    if (adapter != nullptr) {
      const Index bytes = adapter->up_tile_bytes();
      const std::byte* up = adapter->up + tile * bytes;
      for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(up + 2 * bytes + i);
      if (adapter->gains != nullptr) x = x * load(adapter->gains + tile * kTile);
      const Floats up_scales = load(reinterpret_cast<const float*>(up + bytes) - kTile);
      for (const auto& [columns, tiles] : adapter->modules) {
        if (columns.end <= first || first + kTile <= columns.begin) continue;
        const Floats own = lanes_from(columns.begin - first) - lanes_from(columns.end - first);
        x = fma(expanded(up, {reduced + tiles.begin, reduced + tiles.end}), up_scales * own, x);
      }
    }
    store(sums, x);
  }
}

}  // namespace kvd::KVD_ISA
