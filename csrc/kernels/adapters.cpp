#include "kernels/adapters.h"

#include <algorithm>

#include "kernels/table.h"

namespace kvd {

AdaptedRows::AdaptedRows(std::span<const Adapter* const> adapters, Index workers)
    : rows_(adapters.size()) {
  order_.reserve(adapters.size());
  Index tiles = 0;
  for (Index row = 0; row < std::ssize(adapters); ++row) {
    if (adapters[row] == nullptr) continue;
    order_.push_back(row);
    tiles += adapters[row]->down.tiles;
  }
  std::ranges::sort(order_, {}, [&](Index row) { return std::pair(adapters[row], row); });
  reduced_.resize(tiles);

  std::vector<std::span<const Index>> groups;
  ReducedTile* next = reduced_.data();
  for (const Index& row : order_) {
    rows_[row] = {adapters[row], next};
    next += adapters[row]->down.tiles;
    if (groups.empty() || adapters[groups.back()[0]] != adapters[row] ||
        std::ssize(groups.back()) == Reduction::kMostRows) {
      groups.emplace_back(&row, 1);
    } else {
      groups.back() = {groups.back().data(), &row + 1};
    }
  }
  // Each task rounds its rows anew, so a group is cut only for workers that would be idle.
  for (const auto group : groups) {
    const Index count = adapters[group[0]]->down.tiles;
    const Index step = ceil_div(count, ceil_div(workers, std::ssize(groups)));
    for (Index tile = 0; tile < count; tile += step) {
      tasks_.push_back({group, {tile, std::min(tile + step, count)}});
    }
  }
}

Index AdaptedRows::scratch_bytes(const Linear& linear) {
  const Index row_bytes = prepared_size(kWords, ceil_div(linear.weights.inputs, kBlock));
  return round_up(Reduction::kMostRows * row_bytes, 128);
}

void AdaptedRows::reduce(const Linear& linear, Index task, std::byte* scratch) const {
  kernels().reduce(linear, tasks_[task], scratch);
}

}  // namespace kvd
