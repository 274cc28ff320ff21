#include "runner/export.h"

#include <algorithm>
#include <cstring>

#include "kernels/attention.h"

namespace kvd {
namespace {

using contract::Layout;

// A run for one token takes about as long as this many tokens of a prompt do.
constexpr Index kPromptTokensPerRun = 6;

}  // namespace

ExportRunner::ExportRunner(contract::Contract contract, Banks::Sizes sizes, Index max_results)
    : Runner(contract.width, max_results),
      contract_(std::move(contract)),
      pages_(sizes.pages),
      history_(sizes.pages, 4 * std::max<Index>(contract_.hidden_size, 1)),
      banks_(contract_, sizes, [this](size_t size) { return allocate_kv(size); }) {
  require(contract_.width > 0 && sizes.banks > 0, Fault::model, "The contract has no sizes.");
}

std::span<std::byte> ExportRunner::page(size_t cache, Index number) {
  require(cache <= contract_.caches.size() && 0 <= number && number < pages_, Fault::request,
          "There is no page ", number, " in cache ", cache, ".");
  return cache == contract_.caches.size() ? history_.page(number) : banks_.page(cache, number);
}

void ExportRunner::remember(const Row& row) {
  const Index end = row.position + std::ssize(row.tokens);
  const auto exists = [&](int32_t page) { return 0 <= page && page < pages_; };
  require(end <= contract_.max_length && end <= std::ssize(row.pages) * kPageTokens &&
              std::ranges::all_of(row.pages, exists),
          Fault::request, "A row does not fit its pages.");
  const Index size = contract_.hidden_size;
  for (Index position = row.position; const int32_t& token : row.tokens) {
    const void* from = &token;
    if (size != 0) {
      require(0 <= token && (token + 1) * size <= std::ssize(hidden_), Fault::request,
              "There is no hidden row ", token, ".");
      from = &hidden_[token * size];
    }
    std::memcpy(history_.at(row.pages, position++), from, history_.token_bytes());
  }
}

void ExportRunner::forward(std::span<const Row> rows) {
  std::vector<Piece> together;
  std::vector<Piece> alone;
  float* results = logits();
  for (const Row& row : rows) {
    remember(row);
    const Index count = std::ssize(row.tokens);
    const bool batches =
        contract_.batches && count == 1 && row.position > 0 && contract_.layout != Layout::none;
    (batches ? together : alone)
        .push_back({row.pages, row.position, count, row.position + count - row.results, results});
    results += row.results * width();
  }
  const Bank* batch = run_together(together);
  for (const Piece& piece : alone) {
    contract_.layout == Layout::none ? recompute(piece) : run_alone(piece, batch);
  }
}

// Runs as many at once as a bank holds. Returns the bank of the first run.
const Bank* ExportRunner::run_together(std::span<const Piece> pieces) {
  const Bank* first = nullptr;
  while (!pieces.empty()) {
    size_t count = 1;
    for (Index length = pieces[0].end(); count < pieces.size(); ++count) {
      length = std::max({length, pieces[count].end(), contract_.window});
      if (!banks_.fits(static_cast<Index>(count) + 1, length)) break;
    }
    const Bank* bank = run(pieces.first(count), first);
    if (first == nullptr) first = bank;
    pieces = pieces.subspan(count);
  }
  return first;
}

void ExportRunner::run_alone(Piece whole, const Bank* spare) {
  Piece piece = whole;
  if (!contract_.continues_with_many && contract_.starts_with_many && whole.count > 1 &&
      whole.count * kPromptTokensPerRun > whole.end()) {
    piece.position = 0;
  }
  for (; piece.position < whole.end(); piece.position += piece.count) {
    const contract::Call& call = call_at(piece.position);
    const bool many =
        piece.position == 0 ? contract_.starts_with_many : contract_.continues_with_many;
    piece.count = many ? whole.end() - piece.position : 1;
    if (call.fixed_tokens != 0) piece.count = std::min(piece.count, call.fixed_tokens);
    if (call.last_only) {
      piece.count = std::clamp<Index>(piece.first_result + 1 - piece.position, 1, piece.count);
    }
    run({&piece, 1}, spare);
  }
}

void ExportRunner::recompute(Piece whole) {
  if (whole.first_result == whole.end()) return;
  const Index first_end = contract_.call.last_only ? whole.first_result + 1 : whole.end();
  for (Piece piece{whole.pages, 0, first_end, whole.first_result, whole.results};
       piece.count <= whole.end(); ++piece.count, ++piece.first_result, piece.results += width()) {
    run({&piece, 1}, nullptr);
  }
}

const contract::Call& ExportRunner::call_at(Index position) const {
  return position == 0 && contract_.start ? *contract_.start : contract_.call;
}

const Bank* ExportRunner::run(std::span<const Piece> pieces, const Bank* spare) {
  const contract::Call& call = call_at(pieces[0].position);
  Bank* bank = contract_.layout == Layout::none ? nullptr : &banks_.load(pieces, spare);
  const Feed feed{contract_, call, history_, pieces, bank};

  std::vector<ort::Value> views;
  ort::Bindings inputs;
  ort::Bindings outputs;
  inputs_.resize(std::max(inputs_.size(), call.inputs.size()));
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    views.push_back(feed.input(call.inputs[i], inputs_[i]));
    inputs.add(call.inputs[i].name.c_str(), views.back().get());
  }
  if (bank != nullptr) {
    banks_.bind(*bank, feed.fed(), &call == &contract_.call ? &inputs : nullptr, outputs, views);
  }
  outputs.add(call.output.c_str(), nullptr);

  const std::vector<ort::Value> made = call.session->run(inputs, outputs);
  feed.collect(ort::Tensor(made.back().get()));
  if (bank != nullptr) banks_.commit(*bank, pieces, feed.fed());
  return bank;
}

}  // namespace kvd
