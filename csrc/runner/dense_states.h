// The fixed-size state of a graph that takes whole tensors. It lives in slots, and is copied to and
// from the lanes of one past and one present, so those keep their addresses. On the host, a lone
// sequence runs straight from one slot to another.
#pragma once

#include "runner/dense_kv.h"

namespace kvd {

class DenseStates {
 public:
  DenseStates(const signature::Signature& signature, Device& device, Index slots, Index lanes,
              const DenseKv::Allocate& allocate);

  [[nodiscard]] Index lanes() const { return lanes_; }
  // One state's slots, and the size of each.
  [[nodiscard]] std::pair<Buffer, Index> slots(size_t state) const;

  // Fills the pasts, and binds views of both.
  void bind(std::span<const Piece> pieces, ort::Bindings* pasts, ort::Bindings& presents,
            std::vector<ort::Value>& views) const;
  // After a run that succeeded.
  void commit(std::span<const Piece> pieces) const;

 private:
  // A slot is [outer][inner], and a past is [outer][lane][inner]. One more slot stays zeros.
  struct Memory {
    Index outer;
    Index inner_bytes;
    Buffer slots, past, present;

    // Only on the host.
    [[nodiscard]] Buffer slot(Index number) const {
      return {slots.owner, slots.bytes.subspan(number * outer * inner_bytes, outer * inner_bytes)};
    }
  };

  [[nodiscard]] bool is_direct(std::span<const Piece> pieces) const;
  [[nodiscard]] Buffer fill_past(const Memory& memory, std::span<const Piece> pieces) const;

  const signature::Signature& signature_;
  Device& device_;
  Index zeros_;
  Index lanes_;
  std::vector<Memory> memories_;
};

}  // namespace kvd
