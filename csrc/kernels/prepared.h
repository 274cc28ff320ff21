// A row of inputs, as it is rounded for integer weights.
//
// AVX2 sums products of bytes in 16 bits. For it, inputs that meet large weights are held to two
// more limits, which cost a third of a bit:
//   - each two neighbours sum to at most 128, so that their products with unsigned weights fit;
//   - in a rotated block, the 8 inputs whose products share a sum are at most 165 long as a vector.
//     The weights are at most 198 long, and the two lengths' product bounds the sum.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/format.h"

namespace kvd {

inline constexpr float kLongestOctet = 163.5F;  // before rounding

struct QuantizedBlock {
  std::array<int8_t, kBlock> values;
  float scale;
  // Takes the offset of the stored weights back out of a block's sum. If they have a minimum
  // instead, these are the bits of a float: the sum of the inputs, as they were rounded.
  int32_t correction;
};

struct RotatedBlock {
  std::array<int8_t, kRotatedBlock> values;
  float scale;
  int32_t correction;
  std::array<uint16_t, 8> corrections;  // its parts for the two 16-bit sums of each chain
};

// A run of inputs for int16 weights. Neither is longer as a vector than the root of 2^31, so their
// product fits 32 bits. A row's last run may be short.
inline constexpr Index kRun = 256;
inline constexpr float kLongestRun = 46'300;
inline constexpr float kMostInWord = 32'766;

struct WordRun {
  float scale;
  std::array<int16_t, kRun> values;
};

// The bytes that the inputs for so many blocks take.
constexpr Index prepared_size(const Format& format, Index blocks) {
  if (format.takes_words()) return ceil_div(blocks * kBlock, kRun) * Index{sizeof(WordRun)};
  if (format.rotated) return blocks * Index{sizeof(RotatedBlock)};
  if (format.takes_bytes()) return blocks * format.parts() * Index{sizeof(QuantizedBlock)};
  return blocks * kBlock * Index{sizeof(float)};
}

}  // namespace kvd
