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
//
// The other integer formats hold weights that were quantised elsewhere. They differ from int8 and
// int4 only in the header that comes before a block's values:
//
//   wide         16 fp32 scales
//   shifted      16 fp32 scales, then 16 signed bytes: zero points, to be taken from the values
//   split        two such headers, for the block's first 16 inputs and for its last 16
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace kvd {

inline constexpr Index kTile = 16;
inline constexpr Index kBlock = 32;

enum class Format : uint8_t {
  fp32,
  fp16,
  bf16,
  int8,
  int4,
  int8_wide,
  int4_wide,
  int8_shifted,
  int4_shifted,
  int8_split,
  int4_split,
};
inline constexpr int kFormats = static_cast<int>(Format::int4_split) + 1;

constexpr bool is_quantized(Format format) { return format >= Format::int8; }
constexpr bool has_wide_scales(Format format) { return format >= Format::int8_wide; }
constexpr bool has_zero_points(Format format) { return format >= Format::int8_shifted; }
constexpr bool has_nibbles(Format format) {
  return format == Format::int4 || format == Format::int4_wide || format == Format::int4_shifted ||
         format == Format::int4_split;
}

// What is added to an integer so that it can be stored without a sign.
constexpr int32_t stored_offset(Format format) { return has_nibbles(format) ? 8 : 128; }

// How many headers a block of integers has. Each covers an equal part of its inputs.
constexpr int block_parts(Format format) { return format >= Format::int8_split ? 2 : 1; }
constexpr Index scale_bytes(Format format) { return kTile * (has_wide_scales(format) ? 4 : 2); }
constexpr Index header_bytes(Format format) {
  return scale_bytes(format) + (has_zero_points(format) ? kTile : 0);
}
constexpr Index values_start(Format format) { return block_parts(format) * header_bytes(format); }

constexpr Index block_bytes(Format format) {
  constexpr Index values = kTile * kBlock;
  if (is_quantized(format)) return values_start(format) + values / (has_nibbles(format) ? 2 : 1);
  return values * (format == Format::fp32 ? 4 : 2);
}

struct Matrix {
  Format format;
  Index inputs;
  Index tiles;
  const std::byte* data;
  // For integers. A second pass multiplies what the inputs lost when they were rounded to bytes.
  Index passes = 1;

  [[nodiscard]] Index blocks() const { return ceil_div(inputs, kBlock); }
  [[nodiscard]] Index tile_bytes() const { return blocks() * block_bytes(format); }
  [[nodiscard]] Index bytes() const { return tiles * tile_bytes(); }
  [[nodiscard]] const std::byte* tile(Index index) const { return data + index * tile_bytes(); }

  // Writes the `inputs` weights of one output as floats: an embedding lookup.
  void unpack(Index column, float* values) const;
};

}  // namespace kvd
