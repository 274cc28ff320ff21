// The inputs and the output of one run of a foreign export, other than its caches.
#pragma once

#include <span>

#include "base/reservation.h"
#include "runner/dense_kv.h"

namespace kvd {

// What each sequence was fed, ids or hidden rows, by page. Any run can be made again from it.
struct History {
  Buffer memory;  // on the host
  Index token_bytes;

  [[nodiscard]] std::byte* at(std::span<const int32_t> pages, Index position) const;
};

struct Feed {
  const signature::Signature& signature;
  const signature::Call& call;
  const History& history;
  std::span<const Piece> pieces;  // all of one count
  const Bank* bank;               // null without a cache

  // The size of the "new" axis.
  [[nodiscard]] Index fed() const {
    return call.fixed_tokens != 0 ? call.fixed_tokens : pieces[0].count;
  }

  // One token for each sequence, over a past.
  [[nodiscard]] bool decodes() const { return fed() == 1 && pieces[0].position > 0; }

  // Makes an input in `memory`.
  HostInput input(const signature::Input& input, Reservation& memory) const;
  // Copies the wanted rows of the graph's output to each piece's results, as floats.
  void collect(const ort::Tensor& output) const;

 private:
  struct Place {
    Index lane = 0;
    Index token = 0;
    Index column = 0;
    Index feature = 0;
  };

  [[nodiscard]] Index size(Index axis) const;
  [[nodiscard]] double value(const signature::Input& input, Place place) const;
  [[nodiscard]] bool sees(const signature::Input& mask, Place place) const;
};

}  // namespace kvd
