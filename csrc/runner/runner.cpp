#include "runner/runner.h"

#include <algorithm>
#include <array>
#include <exception>
#include <limits>
#include <utility>

#include "base/error.h"
#include "sampling/ranking.h"

namespace kvd {
namespace {

void check_slots(const Row& row, Index slots) {
  bool fits = -1 <= row.slot && row.slot < slots;
  for (Index before = row.position; const auto& [length, slot] : row.saves) {
    fits = fits && before < length && length <= row.position + std::ssize(row.tokens) &&
           0 <= slot && slot < slots && slot != row.slot;
    before = length;
  }
  require(fits, Fault::request, "A row does not fit its slots.");
}

void check_rows(std::span<const Row> rows, const Runner::Sizes& sizes) {
  const Index most = sizes.max_results;
  Index results = 0;
  for (const Row& row : rows) {
    const Index least = row.sampler != nullptr ? 1 : 0;
    const Index count = std::ssize(row.tokens);
    require(count > 0 && least <= row.results && row.results <= count, Fault::request,
            "A row has no tokens, or asks for results that it does not give.");
    const Index last = std::numeric_limits<int32_t>::max() - count;
    require(0 <= row.position && row.position <= last, Fault::request,
            "A row cannot start at position ", row.position, ".");
    require(0 <= row.position_offset && row.position_offset <= last - row.position, Fault::request,
            "A row's positions cannot be shifted by ", row.position_offset, ".");
    require(0 <= row.adapter && row.adapter <= sizes.adapters, Fault::request,
            "There is no adapter ", row.adapter, ".");
    check_slots(row, sizes.slots);
    results += row.results;
  }
  require(results <= most, Fault::request, "A step asks for ", results,
          " results, but there is room for ", most, ".");
}

// The later row may have gained a page for the step after it.
bool is_same_feed(const Row& ran, const Row& row) {
  return ran.tokens == row.tokens && ran.position == row.position && ran.results == row.results &&
         ran.position_offset == row.position_offset && ran.adapter == row.adapter &&
         std::ranges::mismatch(ran.pages, row.pages).in1 == ran.pages.end();
}

bool needs_only_a_token(const Row& row) {
  return row.results == 0 ||
         (row.results == 1 && row.sampler != nullptr && !row.sampler->reads_logits);
}

int32_t token_of(const Row& row, const float* results, Index width) {
  std::span<const float> logits;
  for (Index i = 0; i < row.results; ++i) {
    logits = {results + i * width, static_cast<size_t>(width)};
    if (!is_sound(logits)) return kUnsound;
  }
  return row.sampler != nullptr ? row.sampler->draw(logits) : kNoToken;
}

}  // namespace

Runner::Runner(Graph& graph, Sizes sizes)
    : device_(graph.device()),
      gpu_(std::dynamic_pointer_cast<Gpu>(device_)),
      threads_(graph.threads()),
      sizes_(sizes),
      logits_(sizes.width * sizes.max_results * sizeof(float)),
      device_logits_{nullptr, logits_.bytes()} {
  if (gpu_ == nullptr) return;
  graph.forget_captures();
  device_logits_ = gpu_->allocate(logits_.size());
  gpu_sampler_ = std::make_unique<GpuSampler>(gpu_, sizes.width);
}

std::vector<int32_t> Runner::step(std::span<const Row> rows, bool ahead) {
  check_rows(rows, sizes_);
  if (rows.empty()) return {};
  commit_kv(rows);
  if (gpu_ != nullptr) return step_on_gpu(rows, ahead);
  forward(rows);
  return sample_on_host(rows);
}

// Pools hand out their lowest numbers first, so what has been used is the start of each.
void Runner::commit_kv(std::span<const Row> rows) {
  std::array<Index, 3> last{-1, -1, -1};
  const auto reach = [&](Pool pool, Index number) {
    Index& highest = last[static_cast<size_t>(pool)];
    if (number < size_of(pool)) highest = std::max(highest, number);
  };
  for (const Row& row : rows) {
    for (const int32_t page : row.pages) reach(Pool::pages, page);
    for (const int32_t page : row.window_pages.empty() ? row.pages : row.window_pages) {
      reach(Pool::window_pages, std::max(page, 0));
    }
    reach(Pool::slots, row.slot);
    for (const Save& save : row.saves) reach(Pool::slots, save.second);
  }
  for (const Pages& cache : caches_) cache.commit(last[static_cast<size_t>(cache.pool)]);
}

std::vector<int32_t> Runner::step_on_gpu(std::span<const Row> rows, bool ahead) {
  std::vector<Index> places = places_ahead(rows);  // of each row's first result
  ahead_.clear();
  if (places.empty()) {
    running_ = gpu_->post(
        [this, rows = std::vector(rows.begin(), rows.end())] { on_device_ = forward(rows); });
    for (Index place = 0; const Row& row : rows)
      places.push_back(std::exchange(place, place + row.results));
  }

  const bool can_draw = gpu_sampler_->is_usable() && std::ranges::all_of(rows, needs_only_a_token);
  gpu_sampler_->clear();
  for (size_t i = 0; can_draw && i < rows.size(); ++i) {
    if (rows[i].sampler != nullptr) gpu_sampler_->add(*rows[i].sampler, places[i]);
  }

  std::vector<int32_t> tokens;
  gpu_->perform([&] {
    running_.get();
    if (!on_device_) return;
    if (!can_draw) return download(rows, places);
    const std::vector<int32_t> drawn = gpu_sampler_->draw(device_logits_);
    for (size_t next = 0; const Row& row : rows) {
      tokens.push_back(row.sampler != nullptr ? drawn[next++] : kNoToken);
    }
    if (ahead) run_ahead(rows, tokens);  // here, so that the GPU waits for no thread to wake
  });
  if (tokens.empty()) {
    tokens = sample_on_host(rows);
    if (ahead) run_ahead(rows, tokens);
  }
  return tokens;
}

// Where each of these rows is among those that were run ahead, or nothing if one is not.
std::vector<Index> Runner::places_ahead(std::span<const Row> rows) const {
  std::vector<Index> places;
  for (auto next = ahead_.begin(); const Row& row : rows) {
    next = std::find_if(next, ahead_.end(), [&](const Row& ran) { return is_same_feed(ran, row); });
    if (next == ahead_.end()) return {};
    places.push_back(next++ - ahead_.begin());
  }
  return places;
}

void Runner::run_ahead(std::span<const Row> rows, std::span<const int32_t> tokens) {
  std::vector<Row> next;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    if (!row.decodes() || tokens[i] < 0 || !has_room_after(row)) return;
    next.push_back({{tokens[i]}, row.position + 1, row.pages, 1, nullptr, row.position_offset});
    next.back().adapter = row.adapter;
  }
  running_ = gpu_->post([this, next] { on_device_ = forward(next); });
  ahead_ = std::move(next);
}

void Runner::forget_ahead(Index page) {
  const auto reads = [&](const Row& row) { return std::ranges::count(row.pages, page) > 0; };
  if (std::ranges::any_of(ahead_, reads)) ahead_.clear();
}

void Runner::download(std::span<const Row> rows, std::span<const Index> places) {
  const Index width = sizes_.width;
  const Index count = places.back() + rows.back().results;
  gpu_->download({&device_logits_, logits_.bytes().first(count * width * sizeof(float))});
  float* to = logits();
  for (size_t i = 0; i < rows.size(); to += rows[i++].results * width) {
    const float* from = logits() + places[i] * width;
    if (from != to) std::copy_n(from, rows[i].results * width, to);
  }
}

std::vector<int32_t> Runner::sample_on_host(std::span<const Row> rows) {
  const Index width = sizes_.width;
  if (rows.size() == 1) return {token_of(rows[0], logits(), width)};

  std::vector<const float*> results{logits()};
  for (const Row& row : rows) results.push_back(results.back() + row.results * width);
  std::vector<int32_t> tokens(rows.size());
  std::vector<std::exception_ptr> errors(rows.size());
  threads_.lend([&](const Workers& workers) {
    workers.share(std::ssize(rows), [&](Index row, Index) {
      try {
        tokens[row] = token_of(rows[row], results[row], width);
      } catch (...) {
        errors[row] = std::current_exception();
      }
    });
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return tokens;
}

Buffer Runner::allocate_kv(size_t size) {
  ++kv_allocations_;
  kv_bytes_ += size;
  return device_->reserve(size);
}

Buffer Runner::lend_kv(size_t cache, size_t size) const {
  require(
      device_->is_host() && cache < caches_.size() && caches_[cache].buffer.bytes.size() == size,
      Fault::model, "Two graphs with different caches cannot share them.");
  return caches_[cache].buffer;
}

void Runner::check_pages(const Row& row, Index page_tokens, Index max_length) const {
  const Index end = row.position + std::ssize(row.tokens);
  const auto exists = [&](int32_t page) { return 0 <= page && page < sizes_.pages; };
  require(end <= max_length && end <= std::ssize(row.pages) * page_tokens &&
              std::ranges::all_of(row.pages, exists),
          Fault::request, "A row does not fit its pages.");
}

Index Runner::size_of(Pool pool) const {
  if (pool == Pool::slots) return sizes_.slots;
  return pool == Pool::pages ? sizes_.pages : sizes_.window_pages;
}

const Runner::Pages& Runner::exposed(size_t cache, Index number) {
  require(cache < caches_.size() && 0 <= number && number < size_of(caches_[cache].pool),
          Fault::request, "There is no page ", number, " in cache ", cache, ".");
  caches_[cache].commit(number);
  if (caches_[cache].pool == Pool::pages) expose(number);
  return caches_[cache];
}

std::span<std::byte> Runner::read_page(size_t cache, Index number, std::vector<std::byte>& copy) {
  std::span<std::byte> page;
  device_->perform([&] {
    const Pages& pages = exposed(cache, number);
    page = pages.device->read_row(pages.buffer, pages.page_bytes, number, copy);
  });
  return page;
}

void Runner::write_page(size_t cache, Index number, std::span<std::byte> bytes) {
  forget_ahead(number);
  device_->perform([&] {
    const Pages& pages = exposed(cache, number);
    require(std::ssize(bytes) == pages.page_bytes, Fault::request, "A page has ", pages.page_bytes,
            " bytes, not ", bytes.size(), ".");
    pages.device->write_row(pages.buffer, number, bytes);
  });
}

void Runner::copy_page(Index source, Index target, bool of_windows) {
  forget_ahead(target);
  device_->perform([&] {
    const RowRun run{source, target, 1};
    for (size_t cache = 0; cache < caches_.size(); ++cache) {
      if (caches_[cache].pool != (of_windows ? Pool::window_pages : Pool::pages)) continue;
      exposed(cache, source);
      const Pages& pages = exposed(cache, target);
      pages.device->copy_rows(pages.buffer, pages.buffer, pages.page_bytes, {&run, 1});
    }
  });
}

}  // namespace kvd
