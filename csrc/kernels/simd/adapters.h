// The two products of a low-rank adapter. See kernels/adapters.h.
#pragma once

#include <cstring>

#include "kernels/adapters.h"
#include "kernels/simd/prepare.h"
#include "kernels/simd/register_tile.h"

namespace kvd::KVD_ISA {

inline void reduce(const Linear& linear, const Reduction& task, std::byte* prepared,
                   std::byte* scratch) {
  constexpr Index lead = 2048;  // the bytes by which fetching runs ahead
  for (Index i = 0; task.adapter != nullptr && i < lead; i += 64) {
    __builtin_prefetch(task.adapter->down.tile(task.tiles.begin) + i);
  }
  for (Index i = task.prepares.begin; prepared != nullptr && i < task.prepares.end; ++i) {
    prepare(linear, {task.rows[i], task.rows[i] + 1}, prepared);
  }
  if (task.adapter == nullptr) return;

  Linear inward = linear;
  const Matrix& down = inward.weights = task.adapter->down;
  const Index rows = std::ssize(task.rows);
  const Index row_bytes = inward.prepared_bytes();
  for (Index i = 0; i < rows; ++i) {
    inward.input = linear.input + task.rows[i] * down.inputs;
    prepare(inward, {0, 1}, scratch + i * row_bytes);
  }
  for (Index tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
    alignas(64) std::array<float, Reduction::kMostRows * kTile> sums;
    const Prefetch prefetch{down.tile(tile) + lead, 64, Index{64} * kStreams};
    for (Index row = 0; row < rows; row += kFloatRows) {
      with_constant<kFloatRows>(rows - row, [&](auto height) {
        add_tile<kWords, height(), 1>(
            {scratch + row * row_bytes, row_bytes, down.tile(tile), 0, down.blocks(), prefetch},
            {&sums[row * kTile], 0, true});
      });
    }
    for (Index i = 0; i < rows; ++i) {
      const Floats x = load(&sums[i * kTile]) * load(down.scales(tile));
      ReducedTile& to = task.reduced[i * down.tiles + tile];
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

// The first 8 lanes of one, and the last of the other. The compiler drops the work on the rest.
KVD_INLINE inline Floats halves(Floats low, Floats high) {
  std::array<float, kLanes> lanes, upper;
  store(lanes.data(), low);
  store(upper.data(), high);
  std::memcpy(&lanes[kLanes / 2], &upper[kLanes / 2], sizeof lanes / 2);
  return load(lanes.data());
}

// One tile of a row's `up`.
class UpTile {
 public:
  UpTile(const Expansion& row, Index tile)
      : up_(row.up + tile * row.tile_bytes), end_(up_ + row.tile_bytes) {
    for (Index i = 0; row.fetches && i < row.tile_bytes; i += 64) {
      __builtin_prefetch(end_ + row.tile_bytes + i);
    }
  }

  [[nodiscard]] Floats scales() const { return load(reinterpret_cast<const float*>(end_) - kTile); }

  [[nodiscard]] KVD_INLINE Floats times(std::span<const ReducedTile> reduced) const {
    Floats sum = splat(0);
    for (const std::byte* up = up_; const ReducedTile& ranks : reduced) {
      WordDot dot;
      unroll<kTile / 2>([&](Index pair) KVD_INLINE {
        WordDot::Weights weights = WordDot::load(reinterpret_cast<const int16_t*>(up + 64 * pair));
        dot.add(weights, &ranks.values[2 * pair]);
        keep_order();
      });
      sum = fma(dot.total(), splat(ranks.scale), sum);
      up += Adapter::kSquareBytes;
    }
    return sum;
  }

 private:
  const std::byte* up_;
  const std::byte* end_;
};

// Multiplies one tile's sums by any scales and gains.
inline void scale_tile(const Linear& linear, float* sums, Range rows, Index tile) {
  const bool has_scales = linear.weights.format->takes_words();
  if (!has_scales && !linear.adapted->has_gains) return;
  const Floats scales = has_scales ? load(linear.weights.scales(tile)) : splat(1);
  for (Index row = rows.begin; row < rows.end; ++row, sums += kTile) {
    const Adapter* adapter = linear.adapted->adapters[row];
    const Floats x = load(sums) * scales;
    const bool has_gains = adapter != nullptr && adapter->gains != nullptr;
    store(sums, has_gains ? x * load(adapter->gains + tile * kTile) : x);
  }
}

// Scales one tile's sums, and applies each row's adapter to them.
[[gnu::flatten, gnu::noinline]] inline void adapt_tile(const Linear& linear, float* sums,
                                                       Range rows, Index tile) {
  scale_tile(linear, sums, rows, tile);
  const AdaptedRows& adapted = *linear.adapted;
  if (linear.gated) {
    const Expansion* gates = adapted.expansions(0);
    const Expansion* ups = adapted.expansions(1);
    for (Index row = rows.begin; row < rows.end; ++row, sums += kTile) {
      if (gates[row].up == nullptr) continue;
      const UpTile up(gates[row], tile);
      const Floats both = halves(up.times(gates[row].reduced), up.times(ups[row].reduced));
      store(sums, fma(both, up.scales(), load(sums)));
    }
    return;
  }
  Range lanes{0, -tile * kTile};
  for (size_t module = 0; module < adapted.ends.size() && lanes.end < kTile; ++module) {
    lanes = {lanes.end, adapted.ends[module] - tile * kTile};
    if (lanes.end <= 0) continue;
    const Floats own = lanes_from(lanes.begin) - lanes_from(lanes.end);
    const Expansion* each = adapted.expansions(module) + rows.begin;
    for (float* sum = sums; sum < sums + rows.size() * kTile; sum += kTile, ++each) {
      if (each->reduced.empty()) continue;
      const UpTile up(*each, tile);
      store(sum, fma(up.times(each->reduced), up.scales() * own, load(sum)));
    }
  }
}

}  // namespace kvd::KVD_ISA
