#include "runner/paged.h"

#include <algorithm>

namespace kvd {
namespace {

// The rows of a step, packed as the graph takes them.
struct Packed {
  Index table_width;
  std::vector<int32_t> ids{}, positions{}, cumulative_lengths{0}, past_lengths{}, page_table{},
      logit_rows{};
  std::vector<int32_t> bounds{0, 0};  // the most tokens that a row feeds, and that it holds

  void add(const Row& row) {
    const Index count = std::ssize(row.tokens);
    for (Index i = 0; i < count; ++i) {
      if (i >= count - row.results) logit_rows.push_back(static_cast<int32_t>(ids.size()));
      ids.push_back(row.tokens[i]);
      positions.push_back(static_cast<int32_t>(row.position_shift + row.position + i));
    }
    cumulative_lengths.push_back(static_cast<int32_t>(ids.size()));
    past_lengths.push_back(static_cast<int32_t>(row.position));
    page_table.insert(page_table.end(), row.pages.begin(), row.pages.end());
    page_table.resize(past_lengths.size() * table_width, -1);
    bounds[0] = std::max(bounds[0], static_cast<int32_t>(count));
    bounds[1] = std::max(bounds[1], static_cast<int32_t>(row.position + count));
  }
};

HostInput input(const char* name, std::vector<int32_t>& list, std::vector<Index> shape = {}) {
  if (shape.empty()) shape = {std::ssize(list)};
  return {name, ort::Type::int32, std::move(shape), std::as_writable_bytes(std::span(list))};
}

}  // namespace

PagedRunner::PagedRunner(std::shared_ptr<Graph> graph, std::vector<CacheSpec> caches, Sizes sizes,
                         std::optional<GpuPaging> gpu)
    : Runner(graph->device(), sizes),
      graph_(std::move(graph)),
      specs_(std::move(caches)),
      gpu_(gpu) {
  // The rows that pad a captured batch write to one more page, which no sequence has.
  const Index pages = sizes.pages + (graph_->captures() ? 1 : 0);
  for (const CacheSpec& cache : specs_) {
    std::vector<Index> shape{pages};
    shape.insert(shape.end(), cache.shape.begin(), cache.shape.end());
    const Index page_bytes = ort::elements(cache.shape) * ort::size_of(cache.type);
    const Buffer buffer = allocate_kv(pages * page_bytes);
    add_cache({&device(), buffer, page_bytes});
    values_.push_back(device().view(buffer, cache.type, shape));
    pasts_.add(cache.past.c_str(), values_.back().get());
    presents_.add(cache.present.c_str(), values_.back().get());
  }
}

bool PagedRunner::forward(std::span<const Row> rows) {
  Packed step{0};
  for (const Row& row : rows) {
    // Our own attention op checks these. A provider's clamps them without a word, or does worse.
    if (gpu_) check_pages(row, gpu_->page_tokens, gpu_->max_length);
    step.table_width = std::max(step.table_width, std::ssize(row.pages));
  }
  const bool captured = gpu_ && graph_->captures() && std::ranges::all_of(rows, &Row::decodes);
  if (captured) step.table_width = ceil_div(gpu_->max_length, gpu_->page_tokens);
  for (const Row& row : rows) step.add(row);

  int kind = Graph::kAnyShapes;
  if (captured) {
    kind = static_cast<int>(graph_->bucket(std::ssize(rows), gpu_->max_batch));
    const Row padding{{0}, 0, {static_cast<int32_t>(sizes().pages)}, 1, nullptr};
    while (std::ssize(step.past_lengths) < kind) step.add(padding);
    step.bounds[1] = static_cast<int32_t>(gpu_->max_length);
  }
  if (gpu_ && step.logit_rows.empty()) step.logit_rows = {0};

  std::vector inputs{
      input("input_ids", step.ids),
      input("position_ids", step.positions),
      input("cumulative_lengths", step.cumulative_lengths),
      input("past_lengths", step.past_lengths),
      input("page_table", step.page_table, {std::ssize(step.past_lengths), step.table_width}),
      input("logit_rows", step.logit_rows),
  };
  if (gpu_ && gpu_->bounds) inputs.push_back(input("attention_metadata", step.bounds));

  const ort::Value logits = device().view(device_logits(), ort::Type::float32,
                                          {std::ssize(step.logit_rows), sizes().width});
  ort::Bindings outputs = presents_;
  outputs.add("logits", logits.get());
  graph_->run(kind, inputs, pasts_, outputs);
  return true;
}

}  // namespace kvd
