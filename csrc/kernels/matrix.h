// A weight matrix as the builder packs it, read in place.
//
// Outputs are padded to tiles of 16 columns, one per vector lane, and inputs to blocks of 32.
// Each lane sums its own output in input order, so no result depends on the tile's shape.
// A tile is a run of blocks, and a block is:
//
//   fp32, fp16   [32 inputs][16 columns]
//   bf16         [16 input pairs][16 columns][2]: a shift or a mask widens either of a pair
//   int8         16 fp16 scales, then [8 groups][16 columns][4 inputs], each value + 128
//   int4         16 fp16 scales, then [4 groups][16 columns][4 bytes]. A byte holds value + 8 of
//                input i in its low nibble, and of input i + 16 in its high one
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace kvd {

inline constexpr Index kTile = 16;
inline constexpr Index kBlock = 32;
inline constexpr Index kScaleBytes = kTile * sizeof(Half);

enum class Format : uint8_t { fp32, fp16, bf16, int8, int4 };

constexpr bool is_quantized(Format format) {
  return format == Format::int8 || format == Format::int4;
}

constexpr Index block_bytes(Format format) {
  constexpr Index values = kTile * kBlock;
  if (format == Format::int4) return kScaleBytes + values / 2;
  if (format == Format::int8) return kScaleBytes + values;
  return values * (format == Format::fp32 ? 4 : 2);
}

struct Matrix {
  Format format;
  Index inputs;
  Index tiles;
  const std::byte* data;

  [[nodiscard]] Index blocks() const { return ceil_div(inputs, kBlock); }
  [[nodiscard]] Index tile_bytes() const { return blocks() * block_bytes(format); }
  [[nodiscard]] Index bytes() const { return tiles * tile_bytes(); }
  [[nodiscard]] const std::byte* tile(Index index) const { return data + index * tile_bytes(); }

  // Writes the `inputs` weights of one output as floats: an embedding lookup.
  void unpack(Index column, float* values) const;
};

}  // namespace kvd
