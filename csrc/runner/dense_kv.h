// The KV memory of a foreign export.
//
// Such a graph wants whole tensors, not pages. So sequences run in banks, each a full set of the
// graph's cache tensors with a lane for each sequence of a batch, and the engine's pages lie
// behind them as behind a write-back cache. A sequence that keeps its lane is never copied, and
// its pages are never touched. KV moves only when a lane is given to another sequence, or when
// pages are shared, copied or saved.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "ort/tensor.h"
#include "runner/signature.h"

namespace kvd {

// Some consecutive tokens of one sequence, fed in one run. One without pages only pads a batch.
struct Piece {
  static constexpr Index kLastRun = -2;

  std::span<const int32_t> pages;
  Index position;
  Index count;
  Index first_result;         // the first position whose output is wanted
  float* results;             // where that output goes
  Index position_offset = 0;  // as in Row
  Index slot = -1;            // the same, or kLastRun if the run before saved to no slot
  std::span<const std::pair<Index, Index>> saves{};
  int32_t adapter = 0;

  [[nodiscard]] Index end() const { return position + count; }
  // The slot that gets the state after it, or kLastRun.
  [[nodiscard]] Index next_slot() const {
    const auto save = std::ranges::find(saves, end(), &std::pair<Index, Index>::first);
    return save == saves.end() ? kLastRun : save->second;
  }
};

struct Lane {
  Index offset = 0;  // the column of token 0
  Index length = 0;
  Index saved = 0;  // the tokens before this are in their pages too
  std::vector<int32_t> pages;
  std::vector<uint64_t> stamps;  // of those pages, when the lane last agreed with them
};

struct Bank {
  Index number = 0;
  std::vector<std::array<Buffer, 2>> regions;  // of each cache: past and present
  Index columns = 0;
  std::vector<Lane> lanes;
  uint64_t last_used = 0;
};

class DenseKv {
 public:
  struct Sizes {
    Index pages;
    Index banks;
    Index bank_tokens;  // lanes x columns
    Index slots;
    Index state_lanes;
  };
  using Allocate = std::function<Buffer(size_t)>;

  DenseKv(const signature::Signature& signature, Device& device, Sizes sizes,
          const Allocate& allocate);

  // Whether a bank can hold this many sequences, the longest of which will have `length` tokens.
  [[nodiscard]] bool fits(Index sequences, Index length) const;

  // A bank whose lanes hold what comes before each piece. It avoids evicting `spare`.
  Bank& load(std::span<const Piece> pieces, const Bank* spare);
  // Binds views of the bank for a run that feeds `fed` columns.
  void bind(const Bank& bank, Index fed, ort::Bindings* pasts, ort::Bindings& presents,
            std::vector<ort::Value>& views) const;
  // Records a run that succeeded.
  void commit(Bank& bank, std::span<const Piece> pieces, Index fed);

  // A cache's pages, each [group][token][cells], and the size of one.
  [[nodiscard]] std::pair<Buffer, Index> pages(size_t cache) const;
  // Brings the pages up to date, and forgets the lanes' copies of this one, which may change.
  void expose(Index page);

 private:
  enum class Way : uint8_t { to_lane, to_pages };

  // A cache is [outer][lane][middle][column][inner], or has its columns before its lanes.
  struct Geometry {
    Index outer = 1;
    Index middle = 1;
    Index inner_bytes = 1;
    bool lanes_first = true;
    Buffer pages;

    [[nodiscard]] Index token_bytes() const { return outer * middle * inner_bytes; }
  };

  [[nodiscard]] Index columns_for(std::span<const Piece> pieces) const;
  [[nodiscard]] Index offset_for(const Piece& piece, Index columns) const;
  [[nodiscard]] Index agreed(const Lane& lane, const Piece& piece) const;
  [[nodiscard]] Index reusable(const Bank& bank, std::span<const Piece> pieces) const;
  void arrange(Bank& bank, std::span<const Piece> pieces);
  void save(Bank& bank);
  void save_all();
  void move(Way way, const Bank& bank, size_t lane, Index begin, Index end) const;

  const signature::Signature& signature_;
  Device& device_;
  Index bank_tokens_;
  std::vector<Geometry> geometries_;
  std::vector<Bank> banks_;
  std::vector<uint64_t> stamps_;  // of each page; it changes whenever the page is written
  uint64_t clock_ = 0;
};

}  // namespace kvd
