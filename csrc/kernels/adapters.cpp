#include "kernels/adapters.h"

#include <algorithm>
#include <numeric>

namespace kvd {
namespace {

// While the base's weights stream in, one request for a line is often lost.
constexpr Index kFetchingRows = 4;

}  // namespace

AdaptedRows::AdaptedRows(std::span<const Adapter* const> adapters, std::span<const int32_t> ends,
                         Index workers)
    : adapters(adapters),
      ends(ends),
      order_(adapters.size()),
      expansions_(ends.size() * adapters.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](Index row) { return std::pair(adapters[row], row); });
  std::vector<std::span<const Index>> groups;
  Index tiles = 0;
  for (const Index& row : order_) {
    if (adapters[row] == nullptr) {
      tasks.push_back({nullptr, {&row, 1}, {0, 0}, {0, 1}, nullptr});
      continue;
    }
    tiles += adapters[row]->down.tiles;
    if (groups.empty() || adapters[groups.back()[0]] != adapters[row] ||
        std::ssize(groups.back()) == Reduction::kMostRows) {
      groups.emplace_back(&row, 1);
    } else {
      groups.back() = {groups.back().data(), &row + 1};
    }
  }
  reduced_.resize(tiles);
  for (ReducedTile* next = reduced_.data(); const auto rows : groups) {
    // Each task rounds its rows anew, so a group is cut only for workers that would be idle.
    const Index count = adapters[rows[0]]->down.tiles;
    add_group(rows, std::min(count, ceil_div(workers, std::ssize(groups))), next);
    next += std::ssize(rows) * count;
  }
}

void AdaptedRows::add_group(std::span<const Index> rows, Index parts, ReducedTile* reduced) {
  const Adapter& adapter = *adapters[rows[0]];
  has_gains = has_gains || adapter.gains != nullptr;
  for (Index i = 0; i < parts; ++i) {
    tasks.push_back({&adapter, rows, part(adapter.down.tiles, i, parts),
                     part(std::ssize(rows), i, parts), reduced});
  }
  for (Index place = 0; const Index row : rows) {
    const bool fetches = place++ < kFetchingRows;
    for (size_t module = 0; module < ends.size(); ++module) {
      const auto [begin, end] = adapter.modules[module];
      expansions_[module * adapters.size() + row] = {
          {reduced + begin, reduced + end}, adapter.up, adapter.up_tile_bytes(), fetches};
    }
    reduced += adapter.down.tiles;
  }
}

}  // namespace kvd
