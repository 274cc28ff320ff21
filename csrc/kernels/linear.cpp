#include "kernels/linear.h"

#include <algorithm>

#include "kernels/table.h"

namespace kvd {
namespace {

// Preparing so few rows again costs a worker less than fetching them from another core.
constexpr Index kRowsToCopy = 4;
constexpr Index kRowsPerGroup = 24;  // a multiple of every register tile's height
constexpr Index kTilesPerGroup = 2;  // and of its width, for many rows
constexpr Index kTasksPerWorker = 8;

Range scaled(Range groups, Index size, Index total) {
  return {groups.begin * size, std::min(groups.end * size, total)};
}

}  // namespace

void Linear::run(const Workers& workers, Reservation& scratch) const {
  if (rows == 0) return;
  const Kernels& simd = kernels();

  const Index steps = steps_in({0, ceil_div(weights.tiles, workers.count())});
  const auto stream = [&](Index task, const std::byte* prepared) {
    const Range tiles = part(weights.tiles, task / steps, workers.count());
    simd.multiply(*this, prepared, {0, rows}, step_of(tiles, task % steps));
  };
  const bool is_copied = rows <= kRowsToCopy;
  const Index stride = round_up(rows * prepared_bytes(), 128);
  const Index size = (is_copied ? workers.count() : 1) * stride;
  const Index room = adapted != nullptr ? AdaptedRows::scratch_bytes(*this) : 0;
  auto* prepared = scratch.at_least<std::byte>(size + workers.count() * room);
  if (adapted != nullptr) {
    workers.share(std::ssize(adapted->tasks), [&](Index task, Index worker) {
      simd.reduce(*this, adapted->tasks[task], is_copied ? nullptr : prepared,
                  prepared + size + worker * room);
    });
  }
  if (is_copied) {
    return workers.share(
        workers.count() * steps,
        [&](Index worker) { simd.prepare(*this, {0, rows}, prepared + worker * stride); },
        [&](Index task, Index worker) { stream(task, prepared + worker * stride); });
  }

  if (adapted == nullptr) {
    workers.share(rows, [&](Index row, Index) { simd.prepare(*this, {row, row + 1}, prepared); });
  }
  if (rows <= few_rows(*weights.format)) {
    return workers.share(workers.count() * steps,
                         [&](Index task, Index) { stream(task, prepared); });
  }

  const Index groups = ceil_div(rows, kRowsPerGroup);
  const Index bands = ceil_div(rows, kBandRows);
  const Index columns = ceil_div(weights.tiles, kTilesPerGroup);
  const Index strips = std::min(columns, workers.count() * kTasksPerWorker);
  workers.share(bands * strips, [&](Index task, Index) {
    const Range tiles = scaled(part(columns, task % strips, strips), kTilesPerGroup, weights.tiles);
    simd.multiply(*this, prepared, scaled(part(groups, task / strips, bands), kRowsPerGroup, rows),
                  {tiles.begin, tiles.end - tiles.begin, 1});
  });
}

}  // namespace kvd
