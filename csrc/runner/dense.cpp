#include "runner/dense.h"

#include <algorithm>
#include <cstring>

#include "kernels/attention.h"

namespace kvd {
namespace {

using signature::Layout;

// A run for one token takes about as long as this many tokens of a prompt do.
constexpr Index kPromptTokensPerRun = 6;

}  // namespace

DenseRunner::DenseRunner(signature::Signature signature, DenseKv::Sizes sizes, Index max_results)
    : Runner(*signature.call.graph,
             {sizes.pages, signature.width, max_results, 0, sizes.slots, signature.adapters}),
      signature_(std::move(signature)),
      history_{{}, 4 * std::max<Index>(signature_.hidden_size, 1)},
      banks_(signature_, device(), sizes, [this](size_t size) { return allocate_kv(size); }),
      states_(signature_, device(), sizes.slots, sizes.state_lanes,
              [this](size_t size) { return allocate_kv(size); }) {
  require(signature_.width > 0 && sizes.banks > 0, Fault::model, "The signature has no sizes.");
  for (size_t i = 0; i < signature_.caches.size(); ++i) {
    const auto [buffer, page_bytes] = banks_.pages(i);
    add_cache({&device(), buffer, page_bytes});
  }
  history_.memory = host_->reserve(sizes.pages * kPageTokens * history_.token_bytes);
  add_cache({host_.get(), history_.memory, kPageTokens * history_.token_bytes});
  for (size_t i = 0; i < signature_.states.size(); ++i) {
    const auto [buffer, slot_bytes] = states_.slots(i);
    add_cache({&device(), buffer, slot_bytes, Pool::slots});
  }
}

void DenseRunner::remember(const Row& row) {
  check_pages(row, kPageTokens, signature_.max_length);
  const Index size = signature_.hidden_size;
  for (Index position = row.position; const int32_t& token : row.tokens) {
    const void* from = &token;
    if (size != 0) {
      require(0 <= token && (token + 1) * size <= std::ssize(hidden_), Fault::request,
              "There is no hidden row ", token, ".");
      from = &hidden_[token * size];
    }
    std::memcpy(history_.at(row.pages, position++), from, history_.token_bytes);
  }
}

bool DenseRunner::forward(std::span<const Row> rows) {
  decoding_rows_ = std::ranges::all_of(rows, &Row::decodes) ? std::ssize(rows) : 0;
  kept_logits_ = false;
  std::vector<Piece> together;
  std::vector<Piece> alone;
  float* results = logits();
  for (const Row& row : rows) {
    remember(row);
    const Index count = std::ssize(row.tokens);
    const bool batches =
        signature_.batches && count == 1 && row.position > 0 && signature_.layout != Layout::none;
    (batches ? together : alone)
        .push_back({row.pages, row.position, count, row.position + count - row.results, results,
                    row.position_offset, row.slot, row.saves, row.adapter});
    results += row.results * signature_.width;
  }
  const Bank* batch = run_together(together);
  for (const Piece& piece : alone) {
    signature_.layout == Layout::none ? recompute(piece) : run_alone(piece, batch);
  }
  return kept_logits_;
}

// Runs as many at once as a bank holds. Returns the bank of the first run.
const Bank* DenseRunner::run_together(std::span<const Piece> pieces) {
  const Bank* first = nullptr;
  while (!pieces.empty()) {
    size_t count = 1;
    for (Index length = pieces[0].end(); count < pieces.size(); ++count) {
      length = std::max({length, pieces[count].end(), signature_.window});
      const Index lanes = lanes_for(static_cast<Index>(count) + 1);
      if (!banks_.fits(lanes, length) || lanes > states_.lanes()) break;
    }
    const Bank* bank = run(pieces.first(count), first);
    if (first == nullptr) first = bank;
    pieces = pieces.subspan(count);
  }
  return first;
}

void DenseRunner::run_alone(Piece whole, const Bank* spare) {
  Piece piece = whole;
  if (!signature_.continues_with_many && signature_.starts_with_many && whole.count > 1 &&
      whole.count * kPromptTokensPerRun > whole.end()) {
    piece.position = 0;
    piece.slot = -1;
  }
  for (; piece.position < whole.end(); piece.position += piece.count) {
    const signature::Call& call = call_at(piece.position);
    const bool many =
        piece.position == 0 ? signature_.starts_with_many : signature_.continues_with_many;
    piece.count = many ? whole.end() - piece.position : 1;
    if (call.fixed_tokens != 0) piece.count = std::min(piece.count, call.fixed_tokens);
    if (call.last_only) {
      piece.count = std::clamp<Index>(piece.first_result + 1 - piece.position, 1, piece.count);
    }
    for (const auto& [length, slot] : piece.saves) {
      if (length > piece.position) piece.count = std::min(piece.count, length - piece.position);
    }
    run({&piece, 1}, spare);
    piece.slot = piece.next_slot();
  }
}

void DenseRunner::recompute(Piece whole) {
  if (whole.first_result == whole.end()) return;
  const Index first_end = signature_.call.last_only ? whole.first_result + 1 : whole.end();
  for (Piece piece{whole.pages, 0, first_end, whole.first_result, whole.results,
                   whole.position_offset};
       piece.count <= whole.end();
       ++piece.count, ++piece.first_result, piece.results += signature_.width) {
    run({&piece, 1}, nullptr);
  }
}

const signature::Call& DenseRunner::call_at(Index position) const {
  return position == 0 && signature_.start ? *signature_.start : signature_.call;
}

Index DenseRunner::lanes_for(Index pieces) const {
  return signature_.call.graph->bucket(pieces, sizes().max_results);
}

const Bank* DenseRunner::run(std::span<const Piece> pieces, const Bank* spare) {
  std::vector<Piece> lanes(pieces.begin(), pieces.end());
  lanes.resize(lanes_for(std::ssize(pieces)), {{}, 0, 1, 1, nullptr});
  const signature::Call& call = call_at(lanes[0].position);
  Bank* bank = signature_.layout == Layout::none ? nullptr : &banks_.load(lanes, spare);
  const Feed feed{signature_, call, history_, lanes, bank};

  std::vector<HostInput> inputs;
  inputs.reserve(call.inputs.size());
  inputs_.resize(std::max(inputs_.size(), call.inputs.size()));
  for (const signature::Input& input : call.inputs) {
    inputs.push_back(feed.input(input, inputs_[inputs.size()]));
  }
  std::vector<ort::Value> views;
  ort::Bindings pasts;
  ort::Bindings presents;
  ort::Bindings* taken = &call == &signature_.call ? &pasts : nullptr;
  if (bank != nullptr) banks_.bind(*bank, feed.fed(), taken, presents, views);
  states_.bind(lanes, taken, presents, views);

  const auto known = outputs_.find(std::ssize(lanes));
  if (feed.decodes() && known != outputs_.end()) {
    run_on_device(feed, inputs, pasts, std::move(presents), known->second);
  } else {
    run_to_host(feed, inputs, pasts, std::move(presents));
  }
  if (bank != nullptr) banks_.commit(*bank, lanes, feed.fed());
  states_.commit(lanes);
  return bank;
}

void DenseRunner::run_to_host(const Feed& feed, std::span<const HostInput> inputs,
                              const ort::Bindings& pasts, ort::Bindings outputs) {
  outputs.add(feed.call.output.c_str(), nullptr);
  const auto made = feed.call.graph->run(Graph::kAnyShapes, inputs, pasts, outputs);
  const ort::Tensor output(made.back().get());
  feed.collect(output);
  if (device().is_host()) return;
  const auto size = static_cast<size_t>(ort::elements(output.shape) * ort::size_of(output.type));
  device().downloaded += size;
  if (feed.decodes() && size <= device_logits().bytes.size()) {
    outputs_[std::ssize(feed.pieces)] = {output.type, {output.shape.begin(), output.shape.end()}};
  }
}

void DenseRunner::run_on_device(const Feed& feed, std::span<const HostInput> inputs,
                                const ort::Bindings& pasts, ort::Bindings outputs,
                                const Output& output) {
  const auto& [type, shape] = output;
  const ort::Value view = device().view(device_logits(), type, shape);
  outputs.add(feed.call.output.c_str(), view.get());
  // Shared buffers have one address and one shape for each bank and batch size.
  const Index kind = feed.bank->number * sizes().max_results + std::ssize(feed.pieces);
  feed.call.graph->run(static_cast<int>(kind), inputs, pasts, outputs);

  const auto rows =
      std::ranges::count_if(feed.pieces, [](const Piece& piece) { return !piece.pages.empty(); });
  kept_logits_ = rows == decoding_rows_ && type == ort::Type::float32;
  if (kept_logits_) return;
  const auto size = static_cast<size_t>(ort::elements(shape) * ort::size_of(type));
  auto* copy = downloaded_.at_least<std::byte>(size);
  device().download({&device_logits(), {copy, size}});
  feed.collect({type, shape, copy});
}

}  // namespace kvd
