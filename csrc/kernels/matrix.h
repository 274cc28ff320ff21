// A weight matrix as the builder packs it, read in place.
//
// Outputs are padded to tiles of 16 columns, one per vector lane, and inputs to blocks of 32.
// Each lane sums its own output in input order, so no result depends on the tile's shape.
// A tile is a run of blocks, and a block is:
//
//   fp32, fp16   [32 inputs][16 columns]
//   bf16         [16 input pairs][16 columns][2]: a shift or a mask widens either of a pair
//   int16        as bf16. After the last block come 16 fp32 scales
//   int8         16 fp16 scales, then [8 groups][16 columns][4 inputs], each value + 128
//   int4         16 fp16 scales, then [4 groups][16 columns][4 bytes]. A byte holds value + 8 of
//                input i in its low nibble, and of input i + 16 in its high one
//
// Other integer formats differ in the header that comes before a block's values: 16 scales of their
// own width, then any zero points as 16 signed bytes, or any minimums. With groups of 16 there are
// two. With runs, each 8 blocks follow 16 fp16 factors for their scales, and 16 for any minimums.
//
// Values of 2 to 6 bits have a plane of their low 4 bits, or 2 if they have fewer, and then one of
// any others. A plane of n bits is [n groups][16 columns][4 bytes]. A byte's lowest n bits are of
// input i, the next of input i + 4n, and so on.
// fp4 is laid out as int4 is. Its scales are signed bytes: exponents for twice its values.
//
// A rotated block has 64 inputs, in four chains. Chain c has inputs 16i + 4c to 16i + 4c + 3 as its
// group i:
//
//   int8         16 fp16 scales, then [4 chains][4 groups][16 columns][4 inputs], each value + 128
//   int6         the same with value + 32, and three groups. The top two bits of their bytes hold
//                the fourth's, lowest first
#pragma once

#include <cstddef>

#include "kernels/format.h"

namespace kvd {

struct Matrix {
  const Format* format;  // one of kFormats
  Index inputs;
  Index tiles;
  const std::byte* data;
  // Up to 8 bits. A second pass multiplies what the inputs lost when they were rounded to bytes.
  Index passes = 1;
  // The input that each weight of an output meets, or null if they are in order.
  const int32_t* order = nullptr;

  [[nodiscard]] Index blocks() const { return ceil_div(inputs, format->block()); }
  [[nodiscard]] Index tile_bytes() const {
    return format->bytes_of(blocks()) + format->trailer_bytes();
  }
  [[nodiscard]] Index bytes() const { return tiles * tile_bytes(); }
  [[nodiscard]] const std::byte* tile(Index index) const { return data + index * tile_bytes(); }
  // For a format with one scale for each output.
  [[nodiscard]] const float* scales(Index index) const {
    return reinterpret_cast<const float*>(tile(index + 1) - format->trailer_bytes());
  }

  // Writes the `inputs` weights of one output as floats: an embedding lookup.
  void unpack(Index column, float* values) const;
};

}  // namespace kvd
