#include "runner/paged.h"

#include <algorithm>

namespace kvd {
namespace {

// The rows of a step, packed as the graph takes them.
struct Packed {
  std::vector<int32_t> ids, positions, cumulative_lengths{0}, past_lengths, page_table, logit_rows;
  Index table_width = 0;

  explicit Packed(std::span<const Row> rows) {
    for (const Row& row : rows) table_width = std::max(table_width, std::ssize(row.pages));
    for (const Row& row : rows) {
      const Index count = std::ssize(row.tokens);
      for (Index i = 0; i < count; ++i) {
        if (i >= count - row.results) logit_rows.push_back(static_cast<int32_t>(ids.size()));
        ids.push_back(row.tokens[i]);
        positions.push_back(static_cast<int32_t>(row.position + i));
      }
      cumulative_lengths.push_back(static_cast<int32_t>(ids.size()));
      past_lengths.push_back(static_cast<int32_t>(row.position));
      page_table.insert(page_table.end(), row.pages.begin(), row.pages.end());
      page_table.resize(past_lengths.size() * table_width, -1);
    }
  }
};

}  // namespace

PagedRunner::PagedRunner(const ort::SessionSettings& settings, std::vector<CacheSpec> caches,
                         Index pages, Index vocab_size, Index max_results)
    : Runner(vocab_size, max_results),
      domain_(settings.threads),
      session_(settings, domain_.handle()),
      caches_(std::move(caches)),
      pages_(pages) {
  for (const CacheSpec& cache : caches_) {
    std::vector<Index> shape{pages};
    shape.insert(shape.end(), cache.shape.begin(), cache.shape.end());
    buffers_.push_back(allocate_kv(ort::elements(shape) * ort::size_of(cache.type)));
    values_.push_back(ort::view(buffers_.back(), cache.type, shape));
    pasts_.add(cache.past.c_str(), values_.back().get());
    presents_.add(cache.present.c_str(), values_.back().get());
  }
}

std::span<std::byte> PagedRunner::page(size_t cache, Index number) {
  require(cache < buffers_.size() && 0 <= number && number < pages_, Fault::request,
          "There is no page ", number, " in cache ", cache, ".");
  const size_t size = buffers_[cache].size() / pages_;
  return buffers_[cache].subspan(number * size, size);
}

void PagedRunner::forward(std::span<const Row> rows) {
  Packed step(rows);
  std::vector<ort::Value> views;
  ort::Bindings inputs = pasts_;
  const auto bind = [&](const char* name, std::vector<int32_t>& list,
                        std::vector<Index> shape = {}) {
    if (shape.empty()) shape = {std::ssize(list)};
    views.push_back(ort::view(std::as_writable_bytes(std::span(list)), ort::Type::int32, shape));
    inputs.add(name, views.back().get());
  };
  bind("input_ids", step.ids);
  bind("position_ids", step.positions);
  bind("cumulative_lengths", step.cumulative_lengths);
  bind("past_lengths", step.past_lengths);
  bind("page_table", step.page_table, {std::ssize(rows), step.table_width});
  bind("logit_rows", step.logit_rows);

  const ort::Value logits =
      ort::view(logit_memory(), ort::Type::float32, {std::ssize(step.logit_rows), width()});
  ort::Bindings outputs = presents_;
  outputs.add("logits", logits.get());
  session_.run(inputs, outputs);
}

}  // namespace kvd
