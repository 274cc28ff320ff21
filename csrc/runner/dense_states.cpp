#include "runner/dense_states.h"

#include <algorithm>

namespace kvd {

DenseStates::DenseStates(const signature::Signature& signature, Device& device, Index slots,
                         Index lanes, const DenseKv::Allocate& allocate)
    : signature_(signature), device_(device), zeros_(slots), lanes_(lanes) {
  for (const signature::FixedState& state : signature.states) {
    const size_t batch = state.batch_axis.value_or(0);
    require(batch < state.shape.size() && std::ranges::min(state.shape) > 0 &&
                (state.batch_axis || !signature.batches),
            Fault::model, "The axes of ", state.past, " do not fit its shape.");
    const Index outer = ort::elements(std::span(state.shape).first(batch));
    const Index bytes = ort::elements(state.shape) * ort::size_of(state.type);
    // Whole, since the slot of zeros comes last.
    const auto whole = [&](Index count) {
      const Buffer buffer = allocate(count * bytes);
      buffer.commit(count * bytes);
      return buffer;
    };
    memories_.push_back({outer, bytes / outer, whole(slots + 1), whole(lanes), whole(lanes)});
  }
}

std::pair<Buffer, Index> DenseStates::slots(size_t state) const {
  const Memory& memory = memories_[state];
  return {memory.slots, memory.outer * memory.inner_bytes};
}

bool DenseStates::is_direct(std::span<const Piece> pieces) const {
  return device_.is_host() && pieces.size() == 1;
}

Buffer DenseStates::fill_past(const Memory& memory, std::span<const Piece> pieces) const {
  const auto slot_of = [&](const Piece& piece) { return piece.slot < 0 ? zeros_ : piece.slot; };
  const bool carries = pieces[0].slot == Piece::kLastRun;
  if (is_direct(pieces) && !carries) return memory.slot(slot_of(pieces[0]));
  const Index lanes = std::ssize(pieces);
  std::vector<RowRun> runs;
  for (Index row = 0; row < memory.outer * lanes; ++row) {
    const Index in_slots = slot_of(pieces[row % lanes]) * memory.outer + row / lanes;
    runs.push_back({carries ? row : in_slots, row, 1});
  }
  device_.copy_rows(carries ? memory.present : memory.slots, memory.past, memory.inner_bytes, runs);
  return memory.past;
}

void DenseStates::bind(std::span<const Piece> pieces, ort::Bindings* pasts, ort::Bindings& presents,
                       std::vector<ort::Value>& views) const {
  const Index written = is_direct(pieces) ? pieces[0].next_slot() : Piece::kLastRun;
  for (size_t i = 0; i < memories_.size(); ++i) {
    const Memory& memory = memories_[i];
    const signature::FixedState& state = signature_.states[i];
    std::vector<Index> shape = state.shape;
    if (state.batch_axis) shape[*state.batch_axis] *= std::ssize(pieces);
    if (pasts != nullptr) {
      views.push_back(device_.view(fill_past(memory, pieces), state.type, shape));
      pasts->add(state.past.c_str(), views.back().get());
    }
    const Buffer present = written < 0 ? memory.present : memory.slot(written);
    views.push_back(device_.view(present, state.type, shape));
    presents.add(state.present.c_str(), views.back().get());
  }
}

void DenseStates::commit(std::span<const Piece> pieces) const {
  if (is_direct(pieces)) return;
  const Index lanes = std::ssize(pieces);
  for (const Memory& memory : memories_) {
    std::vector<RowRun> runs;
    for (Index row = 0; row < memory.outer * lanes; ++row) {
      const Index slot = pieces[row % lanes].next_slot();
      if (slot >= 0) runs.push_back({row, slot * memory.outer + row / lanes, 1});
    }
    if (!runs.empty()) device_.copy_rows(memory.present, memory.slots, memory.inner_bytes, runs);
  }
}

}  // namespace kvd
