// Prepared rows times packed weights, a register tile at a time. matrix.h gives the layout.
#pragma once

#include "kernels/simd/activation.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// One core reads memory faster from several places at once than from one.
inline constexpr int kStreams = 4;
inline constexpr Index kPrefetchBytes = 1024;

// Where a register tile reads: some rows, and one or more tiles that lie `stride` bytes apart.
struct Operands {
  const std::byte* rows;
  Index row_bytes;
  const std::byte* weights;
  Index stride;
  Index blocks;
  Index ahead;  // how far beyond each weight to prefetch
};

template <Format F, int Rows, int Width>
void add_floats(const Operands& in, Sums<Rows, Width>& sums) {
  constexpr Index pair_bytes = 2 * block_bytes(F) / kBlock;
  const std::byte* pair = in.weights;
  for (Index k = 0; k < in.blocks * kBlock; k += 2, pair += pair_bytes) {
    unroll<2>([&](int second) {
      const auto input = [&](int row) {
        return reinterpret_cast<const float*>(in.rows + row * in.row_bytes)[k + second];
      };
      accumulate<Rows, Width>(sums, input, [&](int i) {
        const std::byte* at = pair + i * in.stride;
        if (second * 64 < pair_bytes) __builtin_prefetch(at + second * 64 + in.ahead);
        if constexpr (F == Format::bf16) {
          return second != 0 ? load_odd(at) : load_even(at);
        } else {
          using Weight = std::conditional_t<F == Format::fp32, float, Half>;
          return load(reinterpret_cast<const Weight*>(at) + second * kTile);
        }
      });
    });
  }
}

template <Format F, int Rows, int Width>
void add_quantized(const Operands& in, Sums<Rows, Width>& sums) {
  using Dot = std::conditional_t<F == Format::int8, ByteDot, NibbleDot>;
  for (Index index = 0; index < in.blocks; ++index) {
    const auto input = [&](int row) -> const QuantizedBlock& {
      return reinterpret_cast<const QuantizedBlock*>(in.rows + row * in.row_bytes)[index];
    };
    unroll<Width>([&](int i) {
      const std::byte* block = in.weights + i * in.stride + index * block_bytes(F);
      std::array<Dot, Rows> dots;
      unroll<Rows>([&](int row) { dots[row] = Dot(input(row).sum); });
      const auto add = [&](const typename Dot::Weights& weights, int group) {
        unroll<Rows>([&](int row) { dots[row].add(weights, &input(row).values[4 * group]); });
      };
      __builtin_prefetch(block + in.ahead);
      unroll<(block_bytes(F) - kScaleBytes) / 64>([&](int group) {
        const std::byte* at = block + kScaleBytes + Index{64} * group;
        __builtin_prefetch(at + in.ahead);
        if constexpr (F == Format::int8) {
          add(Dot::load(at), group);
        } else {
          add(Dot::low(at), group);
          add(Dot::high(at), group + 4);
        }
      });
      const Floats scales = load(reinterpret_cast<const Half*>(block));
      unroll<Rows>([&](int row) {
        sums[row][i] = fma(dots[row].total(), scales * splat(input(row).scale), sums[row][i]);
      });
    });
  }
}

// Writes the sums of a register tile as [Width][Rows][16].
template <Format F, int Rows, int Width>
[[gnu::flatten, gnu::noinline]] void sum_tile(const Operands in, float* results) {
  Sums<Rows, Width> sums{};
  if constexpr (is_quantized(F)) {
    add_quantized<F, Rows, Width>(in, sums);
  } else {
    add_floats<F, Rows, Width>(in, sums);
  }
  unroll<Rows * Width>([&](int i) { store(results + i * kTile, sums[i % Rows][i / Rows]); });
}

// Turns one tile's sums for some rows into output.
[[gnu::flatten, gnu::noinline]] inline void finish_tile(const Linear& linear, const float* sums,
                                                        Range rows, Index tile) {
  const Index width = linear.gated ? kTile / 2 : kTile;
  const Index count = std::min(width, linear.outputs - tile * width);
  for (Index row = rows.begin; row < rows.end; ++row, sums += kTile) {
    const Index at = row * linear.outputs + tile * width;
    Floats x = load(sums);
    if (linear.bias != nullptr) x = x + load(linear.bias + tile * kTile);
    if (linear.gated && count == kTile / 2 && linear.residual == nullptr) {
      // With a constant count, the compiler drops the work on the lanes that are not stored.
      store_some(linear.output + at, activate(linear.activation, x) * upper_half(x), kTile / 2);
      continue;
    }
    Floats y = activate(linear.activation, x);
    if (linear.gated) y = y * upper_half(x);
    if (linear.residual != nullptr) y = y + load_some(linear.residual + at, count);
    store_some(linear.output + at, y, count);
  }
}

template <Format F>
void multiply_as(const Linear& linear, const std::byte* prepared, Range rows, Range tiles) {
  constexpr int most_rows = is_quantized(F) ? kQuantizedRows : kFloatRows;
  const Matrix& weights = linear.weights;
  const Index row_bytes = linear.prepared_bytes();

  // Computes `Width` tiles that lie `step` tiles apart, for `Rows` rows.
  const auto compute = [&]<int Rows, int Width>(Index row, Index tile, Index step, Index ahead) {
    alignas(64) std::array<float, kTile * Rows * Width> sums;
    sum_tile<F, Rows, Width>({prepared + row * row_bytes, row_bytes, weights.tile(tile),
                              step * weights.tile_bytes(), weights.blocks(), ahead},
                             sums.data());
    for (Index i = 0; i < Width; ++i) {
      finish_tile(linear, &sums[i * Rows * kTile], {row, row + Rows}, tile + i * step);
    }
  };

  if (rows.end - rows.begin <= most_rows) {
    with_constant<most_rows>(rows.end - rows.begin, [&](auto height) {
      constexpr int streams = std::clamp(kAccumulators / height(), 1, kStreams);
      const Index step = (tiles.end - tiles.begin) / streams;
      for (Index tile = tiles.begin; tile < tiles.begin + step; ++tile) {
        compute.template operator()<height(), streams>(rows.begin, tile, step, kPrefetchBytes);
      }
      const Index rest = tiles.begin + step * streams;
      if (rest == tiles.end) return;
      with_constant<streams>(tiles.end - rest, [&](auto width) {
        compute.template operator()<height(), width()>(rows.begin, rest, 1, kPrefetchBytes);
      });
    });
    return;
  }

  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    for (Index row = rows.begin; row < rows.end; row += most_rows) {
      with_constant<most_rows>(rows.end - row, [&](auto height) {
        compute.template operator()<height(), 1>(row, tile, 0, weights.tile_bytes());
      });
    }
  }
}

inline void multiply(const Linear& linear, const std::byte* prepared, Range rows, Range tiles) {
  constexpr std::array by_format{multiply_as<Format::fp32>, multiply_as<Format::fp16>,
                                 multiply_as<Format::bf16>, multiply_as<Format::int8>,
                                 multiply_as<Format::int4>};
  by_format[static_cast<size_t>(linear.weights.format)](linear, prepared, rows, tiles);
}

}  // namespace kvd::KVD_ISA
