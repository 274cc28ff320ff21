#include "ops/adapter_table.h"

#include <algorithm>
#include <utility>

namespace kvd::ops {
namespace {

constexpr Index kMostRank = 1 << 16;
constexpr const Format* kWordsFormat = std::ranges::find(kFormats, kWords);

// One adapter's row of the table, and its tensors, which follow one another.
class Entry {
 public:
  Entry(const ort::Tensor& table, const ort::Tensor& data, Index number) : data_(data) {
    require(1 <= number && number <= table.shape[0], Fault::model, "there is no adapter ", number);
    const auto* cells = static_cast<const int32_t*>(table.data) + (number - 1) * table.shape[1];
    offset_ = Index{64} * cells[0];
    has_gains_ = cells[1] != 0;
    ranks = {cells + 2, cells + table.shape[1]};
    for (const Index rank : ranks) {
      require(0 <= rank && rank <= kMostRank, Fault::model, "an adapter has rank ", rank);
    }
  }

  const std::byte* next(Index bytes) {
    require(0 <= offset_ && bytes <= data_.shape[0] - offset_, Fault::model,
            "an adapter lies outside its data");
    return static_cast<const std::byte*>(data_.data) + std::exchange(offset_, offset_ + bytes);
  }
  const float* floats(Index count) { return reinterpret_cast<const float*>(next(4 * count)); }
  const float* gains(Index count) { return has_gains_ ? floats(count) : nullptr; }

  std::span<const int32_t> ranks;

 private:
  const ort::Tensor& data_;
  Index offset_;
  bool has_gains_;
};

Adapter adapter_of(Entry entry, const Matrix& weights) {
  Adapter adapter{{}, {kWordsFormat, weights.inputs, 0, nullptr}, nullptr, 0, nullptr};
  adapter.modules.reserve(entry.ranks.size());
  for (const Index rank : entry.ranks) {
    const Index tiles = ceil_div(rank, kTile);
    adapter.modules.push_back({adapter.down.tiles, adapter.down.tiles + tiles});
    adapter.down.tiles += tiles;
    adapter.depth = std::max(adapter.depth, tiles);
  }
  if (adapter.depth == 0) return adapter;
  adapter.down.data = entry.next(adapter.down.bytes());
  adapter.up = entry.next(weights.tiles * adapter.up_tile_bytes());
  adapter.gains = entry.gains(weights.tiles * kTile);
  return adapter;
}

}  // namespace

void LookupAdapter::apply(Index id, std::span<float> row) const {
  const Index width = std::ssize(row);
  for (Index i = 0; gains != nullptr && i < width; ++i) row[i] *= gains[i];
  for (Index r = 0; r < rank; ++r) {
    const float share = down[id * rank + r];
    for (Index i = 0; i < width; ++i) row[i] += share * up[r * width + i];
  }
}

AdapterTable::AdapterTable(Attributes& given) : numbers_(given.optional_operand("adapters")) {
  if (numbers_.number == Operand::kAbsent) return;
  table_ = given.operand("adapter_table");
  ends_ = given.operand("module_ends");
  data_ = given.operand("adapter_data");
}

void AdapterTable::for_product(const Step& step, const Linear& linear,
                               ProductAdapters& found) const {
  if (numbers_.number == Operand::kAbsent) return;
  const auto numbers = step.integers(numbers_, linear.rows);
  const auto ends = step.integers(ends_, linear.gated ? 2 : kAnySize);
  const ort::Tensor table = step.input(table_, ort::Type::int32, {kAnySize, 2 + std::ssize(ends)});
  const ort::Tensor data = step.input(data_, ort::Type::uint8, {kAnySize});
  for (Index row = 0; row < linear.rows; ++row) {
    if (numbers[row] == 0) continue;
    const auto [place, is_new] = found.used.try_emplace(numbers[row]);
    if (is_new) place->second = adapter_of({table, data, numbers[row]}, linear.weights);
    if (place->second.depth == 0) continue;
    found.of_rows.resize(linear.rows);
    found.of_rows[row] = &place->second;
  }
  if (!found.of_rows.empty()) found.rows.emplace(found.of_rows, ends, step.workers.count());
}

std::vector<LookupAdapter> AdapterTable::for_lookup(const Step& step, Index rows, Index ids,
                                                    Index width) const {
  std::vector<LookupAdapter> adapters;
  if (numbers_.number == Operand::kAbsent) return adapters;
  const ort::Tensor table = step.input(table_, ort::Type::int32, {kAnySize, 3});
  const ort::Tensor data = step.input(data_, ort::Type::uint8, {kAnySize});
  for (const Index number : step.integers(numbers_, rows)) {
    LookupAdapter& adapter = adapters.emplace_back();
    if (number == 0) continue;
    Entry entry(table, data, number);
    const Index rank = entry.ranks[0];
    adapter = {rank, entry.floats(ids * rank), entry.floats(rank * width), entry.gains(width)};
  }
  return adapters;
}

}  // namespace kvd::ops
