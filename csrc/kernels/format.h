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
inline constexpr Index kBlocksInRun = 8;

// Rotated inputs and weights are both multiplied by these signs, then by Hadamard's matrix over 8.
// The signs spread a constant evenly, where the matrix alone would gather it in one place.
inline constexpr auto kRotationSigns = [] {
  std::array<float, kRotatedBlock> signs{};
  for (unsigned i = 0; i < signs.size(); ++i) signs[i] = std::popcount(i & i >> 3) % 2 ? -1 : 1;
  return signs;
}();

enum class Grid : uint8_t { floating, bfloat, integer, fp4, nl4 };

struct Format {
  Grid grid;
  Index bits;
  Index group = 0;
  Index scale_bits = 0;
  bool zero_point = false;
  bool rotated = false;
  bool minimum = false;
  bool runs = false;

  constexpr bool operator==(const Format&) const = default;

  // Whether it is multiplied by inputs that are rounded to 8 bits, or to 16.
  [[nodiscard]] constexpr bool takes_bytes() const { return bits <= 8; }
  [[nodiscard]] constexpr bool takes_words() const { return grid == Grid::integer && bits == 16; }
  // Whether its values are looked up in `table_of`, which gives bytes.
  [[nodiscard]] constexpr bool has_table() const { return grid > Grid::integer; }
  // What is added to an integer so that it can be stored without a sign.
  [[nodiscard]] constexpr int32_t offset() const {
    return has_table() ? 128 : minimum ? 0 : 1 << (bits - 1);
  }
  // Whether a group's products could overflow sums of 16 bits. See prepared.h.
  [[nodiscard]] constexpr bool has_large_products() const {
    return offset() == 128 || (bits > 4 && !rotated);
  }
  // Of a value's first plane, if it has fewer than 8 bits and is not rotated.
  [[nodiscard]] constexpr int low_bits() const { return bits < 4 ? 2 : 4; }
  [[nodiscard]] constexpr Index block() const { return rotated ? kRotatedBlock : kBlock; }
  // How many headers a block has: one for each group.
  [[nodiscard]] constexpr int parts() const {
    return group == 0 ? 0 : static_cast<int>(block() / group);
  }
  [[nodiscard]] constexpr Index scale_bytes() const { return kTile / 8 * scale_bits; }
  [[nodiscard]] constexpr Index header_bytes() const {
    return scale_bytes() * (minimum ? 2 : 1) + (zero_point ? kTile : 0);
  }
  [[nodiscard]] constexpr Index values_start() const { return parts() * header_bytes(); }
  [[nodiscard]] constexpr Index block_bytes() const {
    return values_start() + kTile * block() / 8 * bits;
  }
  // Without groups, the one header comes after a tile's last block.
  [[nodiscard]] constexpr Index trailer_bytes() const { return group == 0 ? header_bytes() : 0; }
  // The factors that come before the blocks of a run.
  [[nodiscard]] constexpr Index factor_bytes() const {
    return runs ? 2 * kTile * (minimum ? 2 : 1) : 0;
  }
  // Those that a tile's first blocks take.
  [[nodiscard]] constexpr Index bytes_of(Index blocks) const {
    return blocks * block_bytes() + ceil_div(blocks, kBlocksInRun) * factor_bytes();
  }
  [[nodiscard]] constexpr Index mean_block_bytes() const {
    return bytes_of(kBlocksInRun) / kBlocksInRun;
  }
  // Where a block's factors start in its tile, and where it does.
  [[nodiscard]] constexpr Index factors_at(Index block) const {
    return block / kBlocksInRun * bytes_of(kBlocksInRun);
  }
  [[nodiscard]] constexpr Index block_at(Index block) const {
    return block * block_bytes() + (block / kBlocksInRun + 1) * factor_bytes();
  }
};

// Those that the kernels are compiled for. The first kCommonFormats get a kernel for each small
// batch. The others have the same results, and take a quarter of the time to compile.
inline constexpr size_t kCommonFormats = 11;
inline constexpr std::array kFormats{
    Format{Grid::floating, 32},
    Format{Grid::floating, 16},
    Format{Grid::bfloat, 16},
    Format{Grid::integer, 16, 0, 32},
    Format{Grid::integer, 8, kRotatedBlock, 16, false, true},
    Format{Grid::integer, 6, kRotatedBlock, 16, false, true},
    Format{Grid::integer, 8, kBlock, 16},
    Format{Grid::integer, 4, kBlock, 16},
    // These hold weights that were quantised elsewhere.
    Format{Grid::integer, 4, kBlock, 32},
    Format{Grid::integer, 4, kBlock, 8, false, false, true, true},
    Format{Grid::fp4, 4, kBlock, 8},
    Format{Grid::integer, 8, kBlock, 32},
    Format{Grid::integer, 4, kBlock, 16, true},
    Format{Grid::integer, 8, kBlock, 32, true},
    Format{Grid::integer, 4, kBlock, 32, true},
    Format{Grid::integer, 8, kBlock / 2, 32, true},
    Format{Grid::integer, 4, kBlock / 2, 32, true},
    Format{Grid::integer, 4, kBlock, 16, false, false, true},
    Format{Grid::integer, 5, kBlock, 16},
    Format{Grid::integer, 5, kBlock, 16, false, false, true},
    Format{Grid::integer, 2, kBlock / 2, 8, false, false, true, true},
    Format{Grid::integer, 3, kBlock / 2, 8, false, false, false, true},
    Format{Grid::integer, 5, kBlock, 8, false, false, true, true},
    Format{Grid::integer, 6, kBlock / 2, 8, false, false, false, true},
    Format{Grid::nl4, 4, kBlock, 16},
    Format{Grid::nl4, 4, kBlock, 8, false, false, false, true},
};

// Each value plus 128. Those of fp4 are doubled.
inline constexpr std::array<uint8_t, 16> kFp4Bytes{128, 129, 130, 131, 132, 134, 136, 140,
                                                   128, 127, 126, 125, 124, 122, 120, 116};
inline constexpr std::array<uint8_t, 16> kNl4Bytes{1,   24,  45,  63,  79,  93,  106, 118,
                                                   129, 141, 153, 166, 181, 197, 217, 241};

constexpr const uint8_t* table_of(Grid grid) {
  return (grid == Grid::fp4 ? kFp4Bytes : kNl4Bytes).data();
}

}  // namespace kvd
