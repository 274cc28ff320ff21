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
  struct Module {
    Range columns;  // of the product, or of each of its tiles if it is gated
    Range tiles;    // of `down`
  };

  std::vector<Module> modules;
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

struct AdaptedRow {
  const Adapter* adapter = nullptr;
  ReducedTile* reduced = nullptr;
};

// A few rows of one adapter, times some tiles of its `down`.
struct Reduction {
  static constexpr Index kMostRows = 12;

  std::span<const Index> rows;
  Range tiles;
};

// The adapters of a product's rows, and the tasks that must end before it multiplies.
class AdaptedRows {
 public:
  // A row's adapter may be null. They all outlive this.
  AdaptedRows(std::span<const Adapter* const> adapters, Index workers);
  AdaptedRows(const AdaptedRows&) = delete;
  AdaptedRows& operator=(const AdaptedRows&) = delete;

  const AdaptedRow& operator[](Index row) const { return rows_[row]; }
  [[nodiscard]] Index tasks() const { return std::ssize(tasks_); }
  // What a worker needs for a task.
  [[nodiscard]] static Index scratch_bytes(const Linear& linear);
  void reduce(const Linear& linear, Index task, std::byte* scratch) const;

 private:
  std::vector<AdaptedRow> rows_;
  std::vector<Index> order_;  // the rows that have an adapter, by adapter
  std::vector<ReducedTile> reduced_;
  std::vector<Reduction> tasks_;
};

}  // namespace kvd
