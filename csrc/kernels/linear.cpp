#include "kernels/linear.h"

#include <algorithm>

#include "kernels/table.h"

namespace kvd {
namespace {

// Up to here the time goes into reading weights, and each worker streams one run of tiles.
constexpr Index kFewRows = 4;
// Beyond, a task's rows should stay in the L2 cache while its tiles pass by.
constexpr Index kRowBytesPerTask = Index{192} << 10;
constexpr Index kRowsPerGroup = 12;  // a multiple of every register tile's height
constexpr Index kTasksPerWorker = 8;

Range part(Index total, Index index, Index parts) {
  return {total * index / parts, total * (index + 1) / parts};
}

}  // namespace

void Linear::run(const Workers& workers, Reservation& scratch) const {
  if (rows == 0) return;
  const Kernels& simd = kernels();

  if (rows <= kFewRows) {
    // Preparing a few rows again costs a worker less than fetching them from another core.
    const Index stride = round_up(rows * prepared_bytes(), 128);
    auto* copies = scratch.at_least<std::byte>(workers.count() * stride);
    workers.each([&](Index worker) {
      std::byte* prepared = copies + worker * stride;
      simd.prepare(*this, {0, rows}, prepared);
      simd.multiply(*this, prepared, {0, rows}, part(weights.tiles, worker, workers.count()));
    });
    return;
  }

  auto* prepared = scratch.at_least<std::byte>(rows * prepared_bytes());
  const Index groups = ceil_div(rows, kRowsPerGroup);
  const auto rows_of = [&](Range range) {
    return Range{range.begin * kRowsPerGroup, std::min(range.end * kRowsPerGroup, rows)};
  };
  workers.share(groups, [&](Index group, Index) {
    simd.prepare(*this, rows_of({group, group + 1}), prepared);
  });

  const Index bands = std::min(groups, ceil_div(rows * prepared_bytes(), kRowBytesPerTask));
  const Index strips = std::min(weights.tiles, workers.count() * kTasksPerWorker);
  workers.share(bands * strips, [&](Index task, Index) {
    simd.multiply(*this, prepared, rows_of(part(groups, task / strips, bands)),
                  part(weights.tiles, task % strips, strips));
  });
}

}  // namespace kvd
