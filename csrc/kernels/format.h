// How a matrix's values are stored. It mirrors kvdecode/weights/formats.py, and matrix.h gives the
// layouts that follow from it.
#pragma once

#include <array>
#include <cstdint>

#include "base/numbers.h"

namespace kvd {

inline constexpr Index kTile = 16;
inline constexpr Index kBlock = 32;

enum class Grid : uint8_t { floating, bfloat, integer, fp4 };

struct Format {
  Grid grid;
  Index bits;
  Index group = 0;
  Index scale_bits = 0;
  bool zero_point = false;

  constexpr bool operator==(const Format&) const = default;

  [[nodiscard]] constexpr bool is_integer() const { return grid >= Grid::integer; }
  [[nodiscard]] constexpr bool has_nibbles() const { return bits == 4; }
  // Whether they are multiplied as they are. Those of fp4 are first looked up in kFp4Bytes.
  [[nodiscard]] constexpr bool multiplies_nibbles() const { return bits == 4 && grid != Grid::fp4; }
  // What is added to an integer so that it can be stored without a sign.
  [[nodiscard]] constexpr int32_t offset() const { return multiplies_nibbles() ? 8 : 128; }
  // How many headers a block of integers has: one for each group.
  [[nodiscard]] constexpr int parts() const { return group == kBlock / 2 ? 2 : 1; }
  [[nodiscard]] constexpr Index scale_bytes() const { return kTile / 8 * scale_bits; }
  [[nodiscard]] constexpr Index header_bytes() const {
    return scale_bytes() + (zero_point ? kTile : 0);
  }
  [[nodiscard]] constexpr Index values_start() const { return parts() * header_bytes(); }
  [[nodiscard]] constexpr Index block_bytes() const {
    return values_start() + kTile * kBlock / 8 * bits;
  }
};

// Those that the kernels are compiled for. The ones with 32-bit scales hold weights that were
// quantised elsewhere.
inline constexpr std::array kFormats{
    Format{Grid::floating, 32},
    Format{Grid::floating, 16},
    Format{Grid::bfloat, 16},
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
