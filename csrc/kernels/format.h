// How a matrix's values are stored. It mirrors kvdecode/weights/formats.py, and matrix.h gives the
// layouts that follow from it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "base/numbers.h"

namespace kvd {

inline constexpr Index kTile = 16;
inline constexpr Index kBlock = 32;
inline constexpr Index kRotatedBlock = 64;

// Rotated inputs and weights are both multiplied by these signs, then by Hadamard's matrix over 8.
// The signs spread a constant evenly, where the matrix alone would gather it in one place.
inline constexpr auto kRotationSigns = [] {
  std::array<float, kRotatedBlock> signs{};
  for (unsigned i = 0; i < signs.size(); ++i) signs[i] = std::popcount(i & i >> 3) % 2 ? -1 : 1;
  return signs;
}();

enum class Grid : uint8_t { floating, bfloat, integer, fp4 };

struct Format {
  Grid grid;
  Index bits;
  Index group = 0;
  Index scale_bits = 0;
  bool zero_point = false;
  bool rotated = false;

  constexpr bool operator==(const Format&) const = default;

  // Whether it is multiplied by inputs that are rounded to 8 bits, or to 16.
  [[nodiscard]] constexpr bool takes_bytes() const { return bits <= 8; }
  [[nodiscard]] constexpr bool takes_words() const { return grid == Grid::integer && bits == 16; }
  [[nodiscard]] constexpr bool has_nibbles() const { return bits == 4; }
  // Whether they are multiplied as they are. Those of fp4 are first looked up in kFp4Bytes.
  [[nodiscard]] constexpr bool multiplies_nibbles() const { return bits == 4 && grid != Grid::fp4; }
  // What is added to an integer so that it can be stored without a sign.
  [[nodiscard]] constexpr int32_t offset() const {
    return grid == Grid::fp4 ? 128 : 1 << (bits - 1);
  }
  [[nodiscard]] constexpr Index block() const { return rotated ? kRotatedBlock : kBlock; }
  // How many headers a block has: one for each group.
  [[nodiscard]] constexpr int parts() const {
    return group == 0 ? 0 : static_cast<int>(block() / group);
  }
  [[nodiscard]] constexpr Index scale_bytes() const { return kTile / 8 * scale_bits; }
  [[nodiscard]] constexpr Index header_bytes() const {
    return scale_bytes() + (zero_point ? kTile : 0);
  }
  [[nodiscard]] constexpr Index values_start() const { return parts() * header_bytes(); }
  [[nodiscard]] constexpr Index block_bytes() const {
    return values_start() + kTile * block() / 8 * bits;
  }
  // Without groups, the one header comes after a tile's last block.
  [[nodiscard]] constexpr Index trailer_bytes() const { return group == 0 ? header_bytes() : 0; }
};

// Those that the kernels are compiled for. The groups with 32-bit scales hold weights that were
// quantised elsewhere.
inline constexpr std::array kFormats{
    Format{Grid::floating, 32},
    Format{Grid::floating, 16},
    Format{Grid::bfloat, 16},
    Format{Grid::integer, 16, 0, 32},
    Format{Grid::integer, 8, kRotatedBlock, 16, false, true},
    Format{Grid::integer, 6, kRotatedBlock, 16, false, true},
    Format{Grid::integer, 8, kBlock, 16},
    Format{Grid::integer, 4, kBlock, 16},
    Format{Grid::integer, 8, kBlock, 32},
    Format{Grid::integer, 4, kBlock, 32},
    Format{Grid::integer, 8, kBlock, 32, true},
    Format{Grid::integer, 4, kBlock, 32, true},
    Format{Grid::integer, 8, kBlock / 2, 32, true},
    Format{Grid::integer, 4, kBlock / 2, 32, true},
    Format{Grid::fp4, 4, kBlock, 8},
};

// Twice each fp4 value, plus 128.
inline constexpr std::array<uint8_t, 16> kFp4Bytes{128, 129, 130, 131, 132, 134, 136, 140,
                                                   128, 127, 126, 125, 124, 122, 120, 116};

}  // namespace kvd
