#include "runner/dense_kv.h"

#include <algorithm>

#include "kernels/attention.h"

namespace kvd {

using signature::Layout;

DenseKv::DenseKv(const signature::Signature& signature, Device& device, Sizes sizes,
                 const Allocate& allocate)
    : signature_(signature),
      device_(device),
      bank_tokens_(sizes.bank_tokens),
      banks_(sizes.banks),
      stamps_(sizes.pages) {
  for (Index i = 0; i < sizes.banks; ++i) banks_[i].number = i;
  for (const signature::Cache& cache : signature.caches) {
    const size_t time = cache.time_axis;
    const size_t batch = cache.batch_axis.value_or(0);
    require(std::max(time, batch) < cache.shape.size() && cache.shape[time] == 1 &&
                cache.batch_axis != time && std::ranges::min(cache.shape) > 0 &&
                (cache.batch_axis || !signature.batches),
            Fault::model, "The axes of ", cache.past, " do not fit its shape.");
    const auto product = [&](size_t begin, size_t end) {
      return ort::elements(std::span(cache.shape).subspan(begin, end - begin));
    };
    const auto [first, second] = std::minmax(batch, time);
    Geometry geometry{product(0, first),
                      product(first, second),
                      product(second, cache.shape.size()) * ort::size_of(cache.type),
                      batch <= time,
                      {}};
    geometry.pages = allocate(sizes.pages * kPageTokens * geometry.token_bytes());
    geometries_.push_back(geometry);
    for (Bank& bank : banks_) {
      const size_t size = sizes.bank_tokens * geometry.token_bytes();
      const Buffer past = allocate(size);
      bank.regions.push_back({past, signature.layout == Layout::shared ? past : allocate(size)});
    }
  }
}

bool DenseKv::fits(Index sequences, Index length) const {
  return sequences * (length + signature_.least_past + signature_.call.fixed_tokens) <=
         bank_tokens_;
}

Index DenseKv::columns_for(std::span<const Piece> pieces) const {
  if (signature_.layout == Layout::shared) {
    return std::min(signature_.max_length, bank_tokens_ / std::ssize(pieces));
  }
  if (signature_.layout != Layout::growing) return signature_.window;
  const Index longest = std::ranges::max(pieces, {}, &Piece::position).position;
  return longest == 0 && signature_.start ? 0 : longest + signature_.least_past;
}

Index DenseKv::offset_for(const Piece& piece, Index columns) const {
  const bool left_padded =
      signature_.layout == Layout::growing || signature_.layout == Layout::rolling;
  return left_padded ? columns - piece.position : 0;
}

// How many of the tokens before a piece the lane holds.
Index DenseKv::agreed(const Lane& lane, const Piece& piece) const {
  const Index length = std::min(lane.length, piece.position);
  for (Index i = 0; i * kPageTokens < length; ++i) {
    if (lane.pages[i] != piece.pages[i] || lane.stamps[i] != stamps_[piece.pages[i]]) {
      return i * kPageTokens;
    }
  }
  return length;
}

// How many tokens the bank holds just where these pieces need them.
Index DenseKv::reusable(const Bank& bank, std::span<const Piece> pieces) const {
  if (bank.lanes.size() != pieces.size() || bank.columns != columns_for(pieces)) return 0;
  Index total = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Lane& lane = bank.lanes[i];
    if (lane.offset != offset_for(pieces[i], bank.columns)) return 0;
    total += agreed(lane, pieces[i]);
  }
  return total;
}

Bank& DenseKv::load(std::span<const Piece> pieces, const Bank* spare) {
  const auto merit = [&](const Bank& bank) {
    return std::tuple(&bank != spare, reusable(bank, pieces), ~bank.last_used);
  };
  Bank& bank = *std::ranges::max_element(banks_, {}, merit);
  bank.last_used = ++clock_;
  if (reusable(bank, pieces) == 0) arrange(bank, pieces);

  for (size_t i = 0; i < pieces.size(); ++i) {
    Lane& lane = bank.lanes[i];
    const Piece& piece = pieces[i];
    require(piece.position <= bank.columns &&
                (signature_.layout != Layout::scattered || piece.end() <= bank.columns),
            Fault::request, "A sequence is longer than the graph's window.");
    const Index kept = agreed(lane, piece);
    if (kept < piece.position) save_all();
    // What is about to be overwritten, or to roll out of the window, may be needed again.
    if (kept < lane.length || (signature_.layout == Layout::rolling && lane.offset < piece.count)) {
      save(bank);
    }
    lane.pages.assign(piece.pages.begin(), piece.pages.end());
    lane.stamps.resize(lane.pages.size());
    if (kept < piece.position) {
      for (Index page = kept / kPageTokens; page * kPageTokens < piece.position; ++page) {
        lane.stamps[page] = stamps_[lane.pages[page]];
      }
      move(Way::to_lane, bank, i, kept, piece.position);
      lane.saved = piece.position;
    }
    lane.length = piece.position;
    lane.saved = std::min(lane.saved, lane.length);
  }
  return bank;
}

// Empties the bank and gives it the shape that these pieces need.
void DenseKv::arrange(Bank& bank, std::span<const Piece> pieces) {
  const Index columns = columns_for(pieces);
  require(columns * std::ssize(pieces) <= bank_tokens_, Fault::request,
          "A run does not fit its bank.");
  save(bank);
  for (size_t cache = 0; cache < geometries_.size(); ++cache) {
    bank.regions[cache][0].commit(pieces.size() * columns * geometries_[cache].token_bytes());
  }
  bank.columns = columns;
  bank.lanes.assign(pieces.size(), {});
  bool padded = false;
  for (size_t i = 0; i < pieces.size(); ++i) {
    bank.lanes[i].offset = offset_for(pieces[i], columns);
    padded = padded || pieces[i].position < columns;
  }
  // A mask hides a number, but not a NaN. Shared buffers are never read beyond their lengths.
  if (!padded || signature_.layout == Layout::shared) return;
  for (size_t cache = 0; cache < geometries_.size(); ++cache) {
    device_.zero(bank.regions[cache][0],
                 pieces.size() * columns * geometries_[cache].token_bytes());
  }
}

void DenseKv::bind(const Bank& bank, Index fed, ort::Bindings* pasts, ort::Bindings& presents,
                   std::vector<ort::Value>& views) const {
  for (size_t i = 0; i < signature_.caches.size(); ++i) {
    const signature::Cache& cache = signature_.caches[i];
    std::vector<Index> shape = cache.shape;
    if (cache.batch_axis) shape[*cache.batch_axis] *= std::ssize(bank.lanes);
    shape[cache.time_axis] = bank.columns;
    views.push_back(device_.view(bank.regions[i][0], cache.type, shape));
    if (pasts != nullptr) pasts->add(cache.past.c_str(), views.back().get());
    if (signature_.layout == Layout::growing) shape[cache.time_axis] += fed;
    if (signature_.layout != Layout::shared) {
      bank.regions[i][1].commit(ort::elements(shape) * ort::size_of(cache.type));
      views.push_back(device_.view(bank.regions[i][1], cache.type, shape));
    }
    presents.add(cache.present.c_str(), views.back().get());
  }
}

void DenseKv::commit(Bank& bank, std::span<const Piece> pieces, Index fed) {
  for (auto& [past, present] : bank.regions) std::swap(past, present);
  if (signature_.layout == Layout::growing) bank.columns += fed;
  for (size_t i = 0; i < pieces.size(); ++i) {
    Lane& lane = bank.lanes[i];
    const Piece& piece = pieces[i];
    if (piece.pages.empty()) continue;
    if (signature_.layout == Layout::rolling) lane.offset -= piece.count;
    lane.length = piece.end();
    for (Index page = piece.position / kPageTokens; page * kPageTokens < piece.end(); ++page) {
      lane.stamps[page] = stamps_[lane.pages[page]] = ++clock_;
    }
  }
}

void DenseKv::save(Bank& bank) {
  for (size_t i = 0; i < bank.lanes.size(); ++i) {
    Lane& lane = bank.lanes[i];
    // A page that has been written since belongs to another sequence now.
    const auto is_ours = [&](Index page) { return lane.stamps[page] == stamps_[lane.pages[page]]; };
    while (lane.saved < lane.length) {
      Index page = lane.saved / kPageTokens;
      const bool ours = is_ours(page);
      while (page * kPageTokens < lane.length && is_ours(page) == ours) ++page;
      const Index end = std::min(lane.length, page * kPageTokens);
      if (ours) move(Way::to_pages, bank, i, lane.saved, end);
      lane.saved = end;
    }
  }
}

void DenseKv::save_all() {
  for (Bank& bank : banks_) save(bank);
}

std::pair<Buffer, Index> DenseKv::pages(size_t cache) const {
  return {geometries_[cache].pages, kPageTokens * geometries_[cache].token_bytes()};
}

void DenseKv::expose(Index page) {
  save_all();
  stamps_[page] = ++clock_;
}

void DenseKv::move(Way way, const Bank& bank, size_t lane_index, Index begin, Index end) const {
  const Lane& lane = bank.lanes[lane_index];
  const Index lanes = std::ssize(bank.lanes);
  const auto number = static_cast<Index>(lane_index);
  for (size_t cache = 0; cache < geometries_.size(); ++cache) {
    const Geometry& g = geometries_[cache];
    std::vector<RowRun> runs;
    for (Index token = begin, run = 0; token < end; token += run) {
      run = g.lanes_first ? std::min(end - token, kPageTokens - token % kPageTokens) : 1;
      const Index column = lane.offset + token;
      const Index page = lane.pages[token / kPageTokens];
      for (Index group = 0; group < g.outer * g.middle; ++group) {
        const Index outer = group / g.middle;
        const Index middle = group % g.middle;
        const Index in_bank =
            g.lanes_first ? ((outer * lanes + number) * g.middle + middle) * bank.columns + column
                          : ((outer * bank.columns + column) * g.middle + middle) * lanes + number;
        const Index in_pages =
            (page * g.outer * g.middle + group) * kPageTokens + token % kPageTokens;
        runs.push_back(way == Way::to_lane ? RowRun{in_pages, in_bank, run}
                                           : RowRun{in_bank, in_pages, run});
      }
    }
    const Buffer& past = bank.regions[cache][0];
    const bool to_lane = way == Way::to_lane;
    device_.copy_rows(to_lane ? g.pages : past, to_lane ? past : g.pages, g.inner_bytes, runs);
  }
}

}  // namespace kvd
