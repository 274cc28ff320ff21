// Low-rank adapters, of which each row of a product may have one:
// product = gains x product + up x (down x input).
//
// Both factors are 16-bit integers, and a rank is padded to tiles of 16. They run inside the
// product's own two phases: `down` while the rows are prepared, and `up` as each tile is finished.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/linear.h"

namespace kvd {

inline constexpr Format kWords{Grid::integer, 16, 0, 32};

// One adapter's change to a product, which may fuse several modules.
struct Adapter {
  std::vector<Range> modules;  // the tiles of `down` that each has, which may be none
  Matrix down;
  // For each tile of the product: [depth][8 pairs of ranks][16 columns][2], then 16 fp32 scales.
  const std::byte* up;
  Index depth;         // the most tiles that a module has
  const float* gains;  // or null; padded and ordered like the product's columns

  static constexpr Index kSquareBytes = kTile * kTile * 2;
  [[nodiscard]] Index up_tile_bytes() const { return depth * kSquareBytes + kTile * 4; }
};

// A row times one tile of `down`.
struct ReducedTile {
  std::array<int16_t, kTile> values;
  float scale;
};

// A few rows of one adapter, times some tiles of its `down`.
struct Reduction {
  static constexpr Index kMostRows = 12;

  const Adapter* adapter;  // or null, if the rows are only to be prepared
  std::span<const Index> rows;
  Range tiles;
  Range prepares;        // so many of those rows, for the product itself
  ReducedTile* reduced;  // [rows][all the tiles of `down`]
};

// What one module adds to one row.
struct Expansion {
  std::span<const ReducedTile> reduced;
  const std::byte* up = nullptr;  // null without an adapter
  Index tile_bytes = 0;
  bool fetches = false;  // for the next few rows of its adapter too
};

// The adapters of a product's rows, and the tasks that must end before it multiplies.
class AdaptedRows {
 public:
  // Each row's adapter, or null, and where each module's columns end: in the product, or in each of
  // its tiles if it is gated. They all outlive this.
  AdaptedRows(std::span<const Adapter* const> adapters, std::span<const int32_t> ends,
              Index workers);
  AdaptedRows(const AdaptedRows&) = delete;
  AdaptedRows& operator=(const AdaptedRows&) = delete;

  [[nodiscard]] const Expansion* expansions(size_t module) const {
    return &expansions_[module * adapters.size()];
  }
  // What a worker needs for a task.
  [[nodiscard]] static Index scratch_bytes(const Linear& linear) {
    const Index row_bytes = prepared_size(kWords, ceil_div(linear.weights.inputs, kBlock));
    return round_up(Reduction::kMostRows * row_bytes, 128);
  }

  std::span<const Adapter* const> adapters;
  std::span<const int32_t> ends;
  std::vector<Reduction> tasks;
  bool has_gains = false;

 private:
  void add_group(std::span<const Index> rows, Index parts, ReducedTile* reduced);

  std::vector<Index> order_;  // the rows, by adapter
  std::vector<ReducedTile> reduced_;
  std::vector<Expansion> expansions_;
};

}  // namespace kvd
