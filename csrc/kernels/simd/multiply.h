// Prepared rows times packed weights, a register tile at a time. matrix.h gives the layout.
#pragma once

#include <bit>

#include "kernels/simd/activation.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// Where a register tile reads: some rows, and one or more tiles that lie `stride` bytes apart.
struct Operands {
  const std::byte* rows;
  Index row_bytes;
  const std::byte* weights;
  Index stride;
  Index blocks;
  const std::byte* ahead;  // what to prefetch during the first block
  Index pace;              // how far that moves with each block
  Index passes;
};

template <Format F, int Rows, int Width>
KVD_INLINE inline void add_floats(const Operands& in, Sums<Rows, Width>& sums) {
  constexpr Index pair_bytes = 2 * F.block_bytes() / kBlock;
  const std::byte* pair = in.weights;
  const std::byte* ahead = in.ahead;
  const Index pace = in.pace / (kBlock / 2);
  for (Index k = 0; k < in.blocks * kBlock; k += 2, pair += pair_bytes, ahead += pace) {
    unroll<2>([&](int second) KVD_INLINE {
      const auto input = [&](int row) KVD_INLINE {
        return reinterpret_cast<const float*>(in.rows + row * in.row_bytes)[k + second];
      };
      accumulate<Rows, Width>(sums, input, [&](int i) KVD_INLINE {
        const std::byte* at = pair + i * in.stride;
        const Index line = Index{64} * second;
        if (line < pair_bytes) __builtin_prefetch(ahead + i * in.stride + line);
        if constexpr (F.grid == Grid::bfloat) {
          return second != 0 ? load_odd(at) : load_even(at);
        } else {
          using Weight = std::conditional_t<F.bits == 32, float, Half>;
          return load(reinterpret_cast<const Weight*>(at) + second * kTile);
        }
      });
    });
  }
}

template <Format F>
using DotOf = std::conditional_t<F.multiplies_nibbles(), NibbleDot, ByteDot>;

// Calls add(unpack, offset, group) for each group of four inputs in one part of a block. The
// group's weights are unpack(values + offset). `fetch()` is called once for each line.
template <Format F, class Fetch, class Add>
KVD_INLINE inline void for_each_group(int part, Fetch fetch, Add add) {
  using Dot = DotOf<F>;
  constexpr int lines = F.has_nibbles() ? 4 : 8 / F.parts();
  const auto weights = [](NibbleDot::Weights nibbles) KVD_INLINE {
    return F.grid == Grid::fp4 ? ByteDot::look_up(nibbles, kFp4Bytes.data()) : nibbles;
  };
  const auto low = [&](const std::byte* at) KVD_INLINE { return weights(NibbleDot::low(at)); };
  const auto high = [&](const std::byte* at) KVD_INLINE { return weights(NibbleDot::high(at)); };
  unroll<lines>([&](Index line) KVD_INLINE {
    const Index offset = 64 * (F.has_nibbles() ? line : Index{part} * lines + line);
    if (!F.has_nibbles() || part == 0) fetch();
    if constexpr (!F.has_nibbles()) {
      add([](const std::byte* at) KVD_INLINE { return Dot::load(at); }, offset, line);
    } else if constexpr (F.parts() == 2) {
      part == 0 ? add(low, offset, line) : add(high, offset, line);
    } else {
      add(low, offset, line);
      add(high, offset, line + 4);
    }
  });
}

// Scales the dot products of one part of a block, and adds them to a sum.
template <Format F>
KVD_INLINE inline Floats add_scaled(Floats sum, Floats dots, const std::byte* header,
                                    const QuantizedBlock& input) {
  using Scale = std::conditional_t<F.scale_bits == 32, float, Half>;
  if constexpr (F.grid == Grid::fp4) {
    const Floats scales = power_of_two(load(reinterpret_cast<const int8_t*>(header)));
    return fma(dots, scales * splat(input.scale), sum);
  }
  if constexpr (F.zero_point) {
    // The correction is the inputs' sum times a power of two, so this is exact.
    const Floats zeros = load(reinterpret_cast<const int8_t*>(header + F.scale_bytes()));
    dots = fma(zeros * splat(1.0F / F.offset()), splat(static_cast<float>(input.correction)), dots);
  }
  return fma(dots, load(reinterpret_cast<const Scale*>(header)) * splat(input.scale), sum);
}

// `Abreast` tiles at a time share each broadcast of the inputs.
template <Format F, int Rows, int Width, int Abreast>
KVD_INLINE inline void add_quantized(const Operands& in, Sums<Rows, Width>& sums) {
  constexpr int parts = F.parts();
  for (Index index = 0; index < in.blocks; ++index) {
    // The tiles take turns line by line, which memory serves faster than a block from each.
    Index turn = 0;
    const auto fetch = [&]() KVD_INLINE {
      unroll<Abreast>([&](int) KVD_INLINE {
        __builtin_prefetch(in.ahead + turn % Width * in.stride + index * in.pace +
                           turn / Width * 64);
        ++turn;
      });
    };
    unroll<Width / Abreast * parts>([&](int step) KVD_INLINE {
      const int first = step / parts * Abreast;
      const int part = step % parts;
      const auto input = [&](int row) KVD_INLINE -> const QuantizedBlock& {
        const auto* blocks = reinterpret_cast<const QuantizedBlock*>(in.rows + row * in.row_bytes);
        return blocks[index * parts + part];
      };
      const auto block = [&](int i) KVD_INLINE {
        return in.weights + (first + i) * in.stride + index * F.block_bytes();
      };
      std::array<std::array<DotOf<F>, Abreast>, Rows> dots;
      unroll<Rows * Abreast>([&](int i) KVD_INLINE {
        dots[i / Abreast][i % Abreast] = DotOf<F>(input(i / Abreast).correction);
      });
      for_each_group<F>(part, fetch, [&](auto unpack, Index offset, Index group) KVD_INLINE {
        std::array<typename DotOf<F>::Weights, Abreast> weights;
        unroll<Abreast>(
            [&](int i) KVD_INLINE { weights[i] = unpack(block(i) + F.values_start() + offset); });
        unroll<Rows * Abreast>([&](int i) KVD_INLINE {
          const int row = i / Abreast;
          dots[row][i % Abreast].add(weights[i % Abreast], &input(row).values[4 * group]);
        });
        if constexpr (Abreast > 1) keep_order();
      });
      unroll<(F.header_bytes() + 63) / 64>([&](int) KVD_INLINE { fetch(); });
      unroll<Rows * Abreast>([&](int n) KVD_INLINE {
        const int row = n / Abreast;
        const int i = n % Abreast;
        sums[row][first + i] = add_scaled<F>(sums[row][first + i], dots[row][i].total(),
                                             block(i) + part * F.header_bytes(), input(row));
      });
      keep_order();
    });
  }
}

// Writes the sums of a register tile as [Width][Rows][16].
template <Format F, int Rows, int Width>
[[gnu::flatten, gnu::noinline]] void sum_tile(const Operands in, float* results) {
  Sums<Rows, Width> sums{};
  if constexpr (F.is_integer()) {
    constexpr int abreast = std::min(Rows > 2 ? kAbreast : kAbreastForFew, Width);
    Operands pass = in;
    for (Index i = 0; i < in.passes; ++i) {
      add_quantized<F, Rows, Width, abreast>(pass, sums);
      pass.rows += in.blocks * F.parts() * sizeof(QuantizedBlock);
    }
  } else {
    add_floats<F, Rows, Width>(in, sums);
  }
  unroll<Rows * Width>([&](int i)
                           KVD_INLINE { store(results + i * kTile, sums[i % Rows][i / Rows]); });
}

// Turns one tile's sums for some rows into output.
[[gnu::flatten, gnu::noinline]] inline void finish_tile(const Linear& linear, const float* sums,
                                                        Range rows, Index tile) {
  const Index width = linear.tile_outputs();
  const Index count = std::min(width, linear.outputs - tile * width);
  for (Index row = rows.begin; row < rows.end; ++row, sums += kTile) {
    const Index at = row * linear.outputs + tile * width;
    Floats x = load(sums);
    if (linear.bias != nullptr) x = x + load(linear.bias + tile * kTile);
    if (linear.gated && count == kTile / 2 && linear.residual == nullptr) {
      // With a constant count, the compiler drops the work on the lanes that are not stored.
      store_some(linear.output + at, gate(linear, x), kTile / 2);
      continue;
    }
    Floats y = linear.gated ? gate(linear, x) : activate(linear.activation, x);
    if (linear.residual != nullptr) y = y + load_some(linear.residual + at, count);
    store_some(linear.output + at, y, count);
  }
}

template <Format F>
class Product {
 public:
  Product(const Linear& linear, const std::byte* prepared) : linear_(linear), prepared_(prepared) {}

  static void run(const Linear& linear, const std::byte* prepared, Range rows, Tiles tiles) {
    const Product product(linear, prepared);
    if (rows.end - rows.begin > kMostRows) return product.revisit(rows, tiles);
    with_constant<kMostRows>(rows.end - rows.begin, [&](auto height) {
      product.template stream<height()>(rows.begin, tiles);
    });
  }

 private:
  static constexpr int kMostRows = F.is_integer() ? kQuantizedRows : kFloatRows;

  // For rows that fit one register tile: each weight is used once, straight from memory.
  template <int Rows>
  void stream(Index row, Tiles tiles) const {
    // A float sum is needed at every input, so none may spill. The others wait for a block's end.
    constexpr int room = (F.is_integer() ? kQuantizedSums : kAccumulators - 1) / Rows;
    constexpr int streams = std::bit_floor<unsigned>(std::clamp(room, 1, kStreams));
    stream_by<Rows, streams>(row, tiles);
  }

  template <int Rows, int Width>
  void stream_by(Index row, Tiles tiles) const {
    for (; tiles.count >= Width; tiles.count -= Width, tiles.first += Width * tiles.step) {
      const std::byte* ahead = linear_.weights.tile(tiles.first) + kPrefetchBytes;
      compute<Rows, Width>(row, tiles.first, tiles.step, ahead, F.block_bytes());
    }
    if constexpr (Width > 1) stream_by<Rows, Width / 2>(row, tiles);
  }

  // For more rows: several passes use a tile from the cache, and each fetches a part of the next.
  void revisit(Range rows, Tiles tiles) const {
    const Index pace = ceil_div(F.block_bytes(), ceil_div(rows.end - rows.begin, kMostRows));
    for (Index i = 0; i < tiles.count; i += kAbreast) {
      const Index tile = tiles.first + i * tiles.step;
      const std::byte* ahead = linear_.weights.tile(tile + kAbreast * tiles.step);
      for (Index row = rows.begin; row < rows.end; row += kMostRows) {
        with_constant<kMostRows>(rows.end - row, [&](auto height) {
          with_constant<kAbreast>(tiles.count - i, [&](auto width) {
            compute<height(), width()>(row, tile, tiles.step, ahead, pace);
          });
        });
        ahead += pace * linear_.weights.blocks();
      }
    }
  }

  // `Width` tiles that lie `step` tiles apart, for `Rows` rows.
  template <int Rows, int Width>
  void compute(Index row, Index tile, Index step, const std::byte* ahead, Index pace) const {
    const Matrix& weights = linear_.weights;
    const Index row_bytes = linear_.prepared_bytes();
    // Another core most likely touched these lines last, and they can arrive while we compute.
    unroll<Rows * Width>([&](Index i) KVD_INLINE {
      const Index at =
          (row + i % Rows) * linear_.outputs + (tile + i / Rows * step) * linear_.tile_outputs();
      __builtin_prefetch(linear_.output + at, 1);
      if (linear_.residual != nullptr) __builtin_prefetch(linear_.residual + at);
      keep_order();
    });
    alignas(64) std::array<float, kTile * Rows * Width> sums;
    sum_tile<F, Rows, Width>(
        {prepared_ + row * row_bytes, row_bytes, weights.tile(tile), step * weights.tile_bytes(),
         weights.blocks(), ahead, pace, weights.passes},
        sums.data());
    for (Index i = 0; i < Width; ++i) {
      finish_tile(linear_, &sums[i * Rows * kTile], {row, row + Rows}, tile + i * step);
    }
  }

  const Linear& linear_;
  const std::byte* prepared_;
};

inline void multiply(const Linear& linear, const std::byte* prepared, Range rows, Tiles tiles) {
  static constexpr auto by_format = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{Product<kFormats[I]>::run...};
  }(std::make_index_sequence<kFormats.size()>{});
  by_format[linear.weights.format - kFormats.data()](linear, prepared, rows, tiles);
}

}  // namespace kvd::KVD_ISA
