// Prepared rows times packed weights: the order of the register tiles, and what follows the sums.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/simd/activation.h"
#include "kernels/simd/adapters.h"
#include "kernels/simd/register_tile.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// Turns one tile's sums for some rows into output.
[[gnu::flatten, gnu::noinline]] inline void finish_tile(const Linear& linear, float* sums,
                                                        Range rows, Index tile) {
  const Index width = linear.tile_outputs();
  const Index count = std::min(width, linear.outputs - tile * width);
  Floats scales =
      linear.weights.format->takes_words() ? load(linear.weights.scales(tile)) : splat(1);
  if (linear.adapted != nullptr) [[unlikely]] {
    adapt_tile(linear, sums, rows, tile);
    scales = splat(1);
  }
  for (Index row = rows.begin; row < rows.end; ++row, sums += kTile) {
    const Index at = row * linear.outputs + tile * width;
    Floats x = load(sums) * scales;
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

inline constexpr Index kSlabBytes = 20 << 10;
inline constexpr Index kStripTiles = 8;

// Some blocks of a tile in one pass, and what to prefetch meanwhile.
struct Slab {
  Index pass;
  Range blocks;
  Prefetch prefetch;
  const std::byte* unpacked = nullptr;
};

template <Format F>
class Product {
 public:
  Product(const Linear& linear, const std::byte* prepared)
      : linear_(linear),
        prepared_(prepared),
        row_bytes_(linear.prepared_bytes()),
        blocks_(ceil_div(linear.weights.inputs, F.block())) {}

  static void run(const Linear& linear, const std::byte* prepared, Range rows, Tiles tiles) {
    if (tiles.count == 0) return;
    const Product product(linear, prepared);
    if (rows.size() > kFewRows || tiles.count > kStreams) return product.revisit(rows, tiles);
    if constexpr (kAccumulators >= kStreams) {
      if constexpr (kIsCommon) {
        if (rows.size() == 1 && tiles.count == 3) return product.stream<1, 3>(rows.begin, tiles);
      }
      if (rows.size() <= kRowsAtOnce && tiles.count == kStreams) {
        return with_constant<kRowsAtOnce>(rows.size(), [&](auto height) {
          product.template stream<height(), kStreams>(rows.begin, tiles);
        });
      }
    }
    product.stream_in_turns(rows, tiles);
  }

 private:
  static constexpr int kMostRows = F.takes_bytes() ? kQuantizedRows : kFloatRows;
  static constexpr bool kIsCommon =
      std::ranges::find(kFormats, F) - kFormats.begin() < Index{kCommonFormats};
  // A float sum is needed at every input, so none may spill. The others wait for a block's end.
  static constexpr int kRowsAtOnce =
      !kIsCommon ? 1
                 : std::max((F.takes_bytes() ? kQuantizedSums : kAccumulators - 1) / kStreams, 1);
  static constexpr Index kFewRows = few_rows(F);
  static constexpr Index kRunBlocks = kRun / F.block();
  // With AVX2, unpacking is a fifth of the work. So many rows repay doing it once for a slab.
  static constexpr bool kUnpacks =
      kHasShortSums && F.bits < 8 && !F.rotated && (kIsCommon || F.bits > 4);
  static constexpr Index kRowsToUnpack = 16;
  static constexpr Index kUnpackedBlocks = 32;

  // For rows that fit one register tile beside all the streams.
  template <int Rows, int Width>
  void stream(Index row, Tiles tiles) const {
    const Prefetch prefetch{weights(tiles.first, 0) + kPrefetchBytes, 0,
                            ceil_div(F.mean_block_bytes(), Fetcher<F, Width>::kRounds)};
    alignas(64) std::array<float, kTile * Rows * Width> sums;
    for (Index pass = 0; pass < linear_.weights.passes; ++pass) {
      compute<Rows, Width>(row, tiles, {pass, {0, blocks_}, prefetch}, sums.data(), kTile * Rows);
    }
  }

  // For a few more. The tiles take turns slab by slab, but all of them are fetched all the time:
  // the processor's own prefetching, which adds half again to the speed, needs steady streams.
  void stream_in_turns(Range rows, Tiles tiles) const {
    alignas(64) std::array<float, kStreams * kFewRows * kTile> sums;
    const Index calls = ceil_div(tiles.count, kAbreast) * ceil_div(rows.size(), kMostRows);
    Prefetch prefetch{nullptr, kAbreast * tiles.step * tile_bytes(),
                      ceil_div(F.mean_block_bytes(), calls * Fetcher<F, kAbreast>::kRounds)};
    for_each_slab(kRunBlocks, [&](Index pass, Range blocks) {
      prefetch.start = weights(tiles.first, blocks.begin + kRunBlocks);
      for (Index i = 0; i < tiles.count; i += kAbreast) {
        prefetch.start = pass_rows(rows, tiles.from(i), {pass, blocks, prefetch},
                                   &sums[i * rows.size() * kTile]);
      }
    });
  }

  // For many rows. A slab stays in the L1 cache while all rows pass it and fetch the next, and
  // their inputs for it stay in L2 for a strip of tiles.
  void revisit(Range rows, Tiles tiles) const {
    const Index slabs = unpacks(rows) ? ceil_div(blocks_, kUnpackedBlocks)
                                      : ceil_div(kAbreast * tile_bytes(), kSlabBytes);
    const Index depth = round_up(ceil_div(blocks_, slabs), kRunBlocks);
    const Index strip = depth >= blocks_ ? kAbreast : kStripTiles;
    const Index rounds = Fetcher<F, kAbreast>::kRounds * ceil_div(rows.size(), kMostRows);
    alignas(64) std::array<float, kStripTiles * kBandRows * kTile> sums;
    for (Index first = 0; first < tiles.count; first += strip) {
      const Index end = std::min(first + strip, tiles.count);
      for_each_slab(depth, [&](Index pass, Range blocks) {
        for (Index i = first; i < end; i += kAbreast) {
          const bool goes_on = i + kAbreast < end;
          const Index block = goes_on ? blocks.begin : blocks.end % blocks_;
          const Index tile = tiles.from(goes_on ? i + kAbreast : block > 0 ? first : end).first;
          const Index gap =
              std::min(depth, blocks_ - block) * F.mean_block_bytes() * kAbreast / kStreams;
          const Prefetch next{weights(tile, block), gap, ceil_div(gap, rounds * blocks.size())};
          pass_rows(rows, tiles.from(i), {pass, blocks, next},
                    &sums[(i - first) * rows.size() * kTile]);
        }
      });
    }
  }

  template <class Body>
  void for_each_slab(Index depth, Body body) const {
    for (Index pass = 0; pass < linear_.weights.passes; ++pass) {
      for (Index block = 0; block < blocks_; block += depth) {
        body(pass, Range{block, std::min(block + depth, blocks_)});
      }
    }
  }

  // All the rows, for the first kAbreast tiles. Returns how far prefetching has come.
  [[gnu::noinline]] const std::byte* pass_rows(Range rows, Tiles tiles, Slab slab,
                                               float* sums) const {
    Index row = rows.begin;
    const auto advance = [&] {
      row += kMostRows;
      sums += kMostRows * kTile;
      slab.prefetch.start +=
          slab.blocks.size() * Fetcher<F, kAbreast>::kRounds * slab.prefetch.pace;
    };
    if constexpr (kUnpacks) {
      if (unpacks(rows)) {
        std::array<Unpacked<F>, kUnpackedBlocks * F.parts()> parts;
        unpack<F>(weights(tiles.first, slab.blocks.begin), slab.blocks.size(), parts.data());
        slab.unpacked = reinterpret_cast<const std::byte*>(parts.data());
        for (; row + kMostRows <= rows.end; advance()) {
          compute<kMostRows, 1, true>(row, tiles, slab, sums, rows.size() * kTile);
        }
      }
    }
    for (; row < rows.end; advance()) {
      with_constant<kMostRows>(rows.end - row, [&](auto height) {
        with_constant<kAbreast>(tiles.count, [&](auto width) {
          compute<height(), width()>(row, tiles, slab, sums, rows.size() * kTile);
        });
      });
    }
    return slab.prefetch.start;
  }

  static bool unpacks(Range rows) { return kUnpacks && rows.size() >= kRowsToUnpack; }

  [[nodiscard]] Index tile_bytes() const { return F.bytes_of(blocks_) + F.trailer_bytes(); }
  [[nodiscard]] const std::byte* weights(Index tile, Index block) const {
    return linear_.weights.data + tile * tile_bytes() + F.bytes_of(block);
  }

  // The first `Width` of the tiles, for `Rows` rows. After the last slab, it writes their output.
  template <int Rows, int Width, bool IsUnpacked = false>
  void compute(Index row, Tiles tiles, const Slab& slab, float* sums, Index stride) const {
    const bool is_last = slab.pass + 1 == linear_.weights.passes && slab.blocks.end == blocks_;
    // Another core most likely touched these lines last, and they can arrive while we compute.
    for (Index i = 0; is_last && i < Width; ++i) {
      const Index at = row * linear_.outputs + tiles.from(i).first * linear_.tile_outputs();
      unroll<Rows>([&, outputs = linear_.outputs](Index r) KVD_INLINE {
        __builtin_prefetch(linear_.output + at + r * outputs, 1);
        if (linear_.residual != nullptr) __builtin_prefetch(linear_.residual + at + r * outputs);
      });
      keep_order();
    }
    const Index before = slab.pass * blocks_ + slab.blocks.begin;
    add_tile<F, Rows, Width, IsUnpacked>(
        {prepared_ + row * row_bytes_ + prepared_size(F, before), row_bytes_,
         IsUnpacked ? slab.unpacked : weights(tiles.first, slab.blocks.begin),
         tiles.step * tile_bytes(), slab.blocks.size(), slab.prefetch},
        {sums, stride, before == 0});
    for (Index i = 0; is_last && i < Width; ++i) {
      finish_tile(linear_, sums + i * stride, {row, row + Rows}, tiles.first + i * tiles.step);
    }
  }

  const Linear& linear_;
  const std::byte* prepared_;
  Index row_bytes_;
  Index blocks_;
};

inline void multiply(const Linear& linear, const std::byte* prepared, Range rows, Tiles tiles) {
  static constexpr auto by_format = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{Product<kFormats[I]>::run...};
  }(std::make_index_sequence<kFormats.size()>{});
  by_format[linear.weights.format - kFormats.data()](linear, prepared, rows, tiles);
}

}  // namespace kvd::KVD_ISA
