#include "runner/paged.h"

#include <algorithm>

namespace kvd {
namespace {

using signature::Role;

// A captured step serves a range of lengths. CUDA's attention splits a long row between
// multiprocessors only if it is told that the row is longer than the first of these ranges.
struct LengthRange {
  Index number = 0;
  Index least = 1;
  Index most = 512;

  explicit LengthRange(Index length) {
    for (; most < length; most *= 8, ++number) least = most + 1;
  }
};

// The rows of a step, packed as the graph takes them.
struct PackedRows {
  Index table_width;
  std::vector<int32_t> ids{}, positions{}, cumulative_lengths{0}, past_lengths{}, page_table{},
      window_table{}, slot_reads{}, slot_writes{}, logit_rows{}, adapters{}, result_adapters{};
  // The most tokens that a row feeds, and the most and the least that the longest row holds.
  std::vector<int32_t> bounds{0, 0, 0};

  void add(const Row& row) {
    const Index count = std::ssize(row.tokens);
    for (Index i = 0; i < count; ++i) {
      if (i >= count - row.results) logit_rows.push_back(static_cast<int32_t>(ids.size()));
      ids.push_back(row.tokens[i]);
      positions.push_back(static_cast<int32_t>(row.position_offset + row.position + i));
    }
    adapters.resize(ids.size(), row.adapter);
    result_adapters.resize(logit_rows.size(), row.adapter);
    cumulative_lengths.push_back(static_cast<int32_t>(ids.size()));
    past_lengths.push_back(static_cast<int32_t>(row.position));
    page_table.insert(page_table.end(), row.pages.begin(), row.pages.end());
    page_table.resize(past_lengths.size() * table_width, -1);
    // A page that was given back is never read, so any will do in its place.
    for (const int32_t page : row.window_pages.empty() ? row.pages : row.window_pages) {
      window_table.push_back(std::max(page, 0));
    }
    window_table.resize(page_table.size(), -1);
    slot_reads.push_back(static_cast<int32_t>(row.slot));
    slot_writes.resize(ids.size(), -1);
    for (const auto& [length, slot] : row.saves) {
      slot_writes[ids.size() - 1 - (row.position + count - length)] = static_cast<int32_t>(slot);
    }
    bounds[0] = std::max(bounds[0], static_cast<int32_t>(count));
    bounds[2] = bounds[1] = std::max(bounds[1], static_cast<int32_t>(row.position + count));
  }

  HostInput input(const signature::Input& given) {
    std::vector<int32_t>& values = of(given.role);
    std::vector<Index> shape{std::ssize(values)};
    if (given.role == Role::page_table || given.role == Role::window_table) {
      shape = {std::ssize(past_lengths), table_width};
    }
    return {given.name.c_str(), ort::Type::int32, shape, std::as_writable_bytes(std::span(values))};
  }

  std::vector<int32_t>& of(Role role) {
    switch (role) {
      case Role::ids:
        return ids;
      case Role::positions:
        return positions;
      case Role::row_starts:
        return cumulative_lengths;
      case Role::past_length:
        return past_lengths;
      case Role::page_table:
        return page_table;
      case Role::window_table:
        return window_table;
      case Role::slot_reads:
        return slot_reads;
      case Role::slot_writes:
        return slot_writes;
      case Role::result_rows:
        return logit_rows;
      case Role::bounds:
        return bounds;
      case Role::adapters:
        return adapters;
      case Role::result_adapters:
        return result_adapters;
      default:
        fail(Fault::model, "A paged graph cannot take an input with that role.");
    }
  }
};

}  // namespace

PagedRunner::PagedRunner(signature::Signature signature, Sizes sizes, Index page_tokens,
                         Index max_batch, const PagedRunner* owner)
    : Runner(*signature.call.graph, sizes),
      signature_(std::move(signature)),
      graph_(*signature_.call.graph),
      page_tokens_(page_tokens),
      max_batch_(max_batch) {
  const auto allocate = [&](const auto& state, Pool pool) {
    // The rows that pad a captured batch write to one more page, which no sequence has.
    std::vector<Index> shape{size_of(pool) + (graph_.captures() ? 1 : 0)};
    shape.insert(shape.end(), state.shape.begin(), state.shape.end());
    const Index page_bytes = ort::elements(state.shape) * ort::size_of(state.type);
    const size_t size = shape[0] * page_bytes;
    const Buffer buffer = owner != nullptr ? owner->lend_kv(caches(), size) : allocate_kv(size);
    add_cache({&device(), buffer, page_bytes, pool});
    values_.push_back(device().view(buffer, state.type, shape));
    pasts_.add(state.past.c_str(), values_.back().get());
    presents_.add(state.present.c_str(), values_.back().get());
  };
  for (const signature::Cache& cache : signature_.caches) {
    allocate(cache, cache.has_window && sizes.window_pages > 0 ? Pool::window_pages : Pool::pages);
  }
  for (const signature::FixedState& state : signature_.states) allocate(state, Pool::slots);
  for (const signature::Input& given : signature_.call.inputs) {
    if (given.role == Role::bounds) bounds_ = ort::elements(given.axes);
  }
}

bool PagedRunner::has_room_after(const Row& row) const {
  const Index next = row.position + 1;
  return next < std::ssize(row.pages) * page_tokens_ && next < signature_.max_length &&
         sizes().slots == 0 && sizes().window_pages == 0;
}

bool PagedRunner::forward(std::span<const Row> rows) {
  const bool is_gpu = !device().is_host();
  PackedRows step{0};
  Index longest = bounds_ > 2 ? 0 : signature_.max_length;
  for (const Row& row : rows) {
    // Our own attention checks these. A provider's clamps them without a word, or does worse.
    if (is_gpu) check_pages(row, page_tokens_, signature_.max_length);
    step.table_width = std::max<Index>(step.table_width, std::ssize(row.pages));
    longest = std::max(longest, row.position + 1);
  }
  const LengthRange range(longest);
  const Index most = std::min(range.most, signature_.max_length);
  const bool captured = graph_.captures() && std::ranges::all_of(rows, &Row::decodes);
  if (captured) step.table_width = ceil_div(most, page_tokens_);
  for (const Row& row : rows) step.add(row);

  int kind = Graph::kAnyShapes;
  if (captured) {
    const Index batch = graph_.bucket(std::ssize(rows), max_batch_);
    const Row padding{{0}, 0, {static_cast<int32_t>(sizes().pages)}, 1, nullptr};
    while (std::ssize(step.past_lengths) < batch) step.add(padding);
    step.bounds = {1, static_cast<int32_t>(most), static_cast<int32_t>(range.least)};
    kind = static_cast<int>(range.number * sizes().max_results + batch);
  }
  step.bounds.resize(bounds_);
  if (is_gpu && step.logit_rows.empty()) step.logit_rows = step.result_adapters = {0};

  std::vector<HostInput> inputs;
  inputs.reserve(signature_.call.inputs.size());
  for (const signature::Input& given : signature_.call.inputs) inputs.push_back(step.input(given));
  const ort::Value logits = device().view(device_logits(), ort::Type::float32,
                                          {std::ssize(step.logit_rows), sizes().width});
  ort::Bindings outputs = presents_;
  outputs.add(signature_.call.output.c_str(), logits.get());
  graph_.run(kind, inputs, pasts_, outputs);
  return true;
}

}  // namespace kvd
