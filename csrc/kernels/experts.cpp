#include "kernels/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/table.h"

namespace kvd {
namespace {

constexpr Index kTilesPerTask = 8;

// `starts` says where each expert's rows begin in `prepared` and in `output`.
void multiply_each(const Linear& first, std::span<const Index> starts, const std::byte* prepared,
                   float* output, const Workers& workers) {
  struct Task {
    Index expert;
    Range rows;
    Tiles tiles;
  };
  std::vector<Task> tasks;
  const Index tiles = first.weights.tiles;
  for (Index expert = 0; expert + 1 < std::ssize(starts); ++expert) {
    for (Index row = starts[expert]; row < starts[expert + 1]; row += kBandRows) {
      const Range rows{row, std::min(row + kBandRows, starts[expert + 1])};
      if (rows.size() <= few_rows(*first.weights.format)) {
        for (Index step = 0; step < steps_in({0, tiles}); ++step) {
          tasks.push_back({expert, rows, step_of({0, tiles}, step)});
        }
        continue;
      }
      for (Index tile = 0; tile < tiles; tile += kTilesPerTask) {
        tasks.push_back({expert, rows, {tile, std::min(kTilesPerTask, tiles - tile), 1}});
      }
    }
  }
  const Kernels& simd = kernels();
  workers.share(std::ssize(tasks), [&](Index index, Index) {
    const Task& task = tasks[index];
    Linear linear = first;
    linear.weights.data += task.expert * first.weights.bytes();
    if (linear.bias != nullptr) linear.bias += task.expert * tiles * kTile;
    linear.output = output;
    simd.multiply(linear, prepared, task.rows, task.tiles);
  });
}

}  // namespace

void Router::run(const Workers& workers) const {
  workers.share(scores.rows, [&](Index token, Index) {
    const std::span given(scores[token], count);
    std::array<float, kMaxExperts> weights, merits;
    double total = 1;
    if (weighing == Weighing::softmax) {
      total = kernels().exponentiate(given, std::ranges::max(given), score_scale, weights.data());
    }
    bool is_sound = true;
    for (Index i = 0; i < count; ++i) {
      merits[i] = given[i];
      if (weighing == Weighing::sigmoid) weights[i] = 1 / (1 + std::exp(-given[i] * score_scale));
      weights[i] /= static_cast<float>(total);
      if (choice_bias != nullptr) merits[i] = weights[i] + choice_bias[i];
      is_sound = is_sound && std::isfinite(merits[i]);
    }
    float* numbers = routes + token * 2 * chosen;
    float* shares = numbers + chosen;
    float sum = weighing == Weighing::sigmoid ? 1e-6F : 0;
    for (Index rank = 0; rank < chosen; ++rank) {
      const Index best = std::max_element(merits.begin(), merits.begin() + count) - merits.begin();
      merits[best] = -INFINITY;
      numbers[rank] = static_cast<float>(best);
      sum += shares[rank] = is_sound ? weights[best] : NAN;
    }
    for (Index rank = 0; rank < chosen; ++rank) {
      shares[rank] *= weight_scale / (normalises ? sum : 1);
      if (expert_scales != nullptr)
        shares[rank] *= expert_scales[static_cast<Index>(numbers[rank])];
    }
  });
}

void Experts::run(const Workers& workers, Reservation& scratch) const {
  const Index tokens = up.rows;
  const Index rows = tokens * chosen;
  if (rows == 0) return;
  const auto expert_of = [&](Index row) {
    return static_cast<Index>(routes[row / chosen * 2 * chosen + row % chosen]);
  };
  std::vector<Index> starts(count + 1);
  for (Index row = 0; row < rows; ++row) ++starts[expert_of(row) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Index> places(rows), next = starts;
  for (Index row = 0; row < rows; ++row) places[row] = next[expert_of(row)]++;

  const Index bytes = up.prepared_bytes();
  const Index prepared_size = round_up(rows * std::max(bytes, down.prepared_bytes()), 64);
  auto* prepared = scratch.at_least<std::byte>(
      prepared_size + rows * std::max(up.outputs, down.outputs) * Index{sizeof(float)});
  auto* results = reinterpret_cast<float*>(prepared + prepared_size);
  const Kernels& simd = kernels();

  workers.share(tokens, [&](Index token, Index) {
    Linear one = up;
    one.input += token * up.weights.inputs;
    std::byte* first = prepared + places[token * chosen] * bytes;
    simd.prepare(one, {0, 1}, first);
    for (Index rank = 1; rank < chosen; ++rank) {
      std::copy_n(first, bytes, prepared + places[token * chosen + rank] * bytes);
    }
  });
  multiply_each(up, starts, prepared, results, workers);

  Linear outward = down;
  outward.input = results;
  workers.share(tokens, [&](Index part, Index) {
    simd.prepare(outward, {part * chosen, (part + 1) * chosen}, prepared);
  });
  multiply_each(outward, starts, prepared, results, workers);

  workers.share(tokens, [&](Index token, Index) {
    float* total = down.output + token * down.outputs;
    for (Index rank = 0; rank < chosen; ++rank) {
      Mix mix{};
      mix.width = down.outputs;
      mix.input = {results + places[token * chosen + rank] * down.outputs, 1, 0};
      mix.scale = routes[(2 * token + 1) * chosen + rank];
      mix.residual = {rank > 0 ? total : nullptr, 1, 0};
      mix.output = total;
      simd.mix(mix, 0);
    }
  });
}

}  // namespace kvd
