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
    memories_.push_back({outer, bytes / outer, allocate((slots + 1) * bytes),
                         allocate(lanes * bytes), allocate(lanes * bytes)});
  }
}

std::pair<Buffer, Index> DenseStates::slots(size_t state) const {
  const Memory& memory = memories_[state];
  return {memory.slots, memory.outer * memory.inner_bytes};
}

void DenseStates::bind(std::span<const Piece> pieces, ort::Bindings* pasts, ort::Bindings& presents,
                       std::vector<ort::Value>& views) const {
  const Index lanes = std::ssize(pieces);
  for (size_t i = 0; i < memories_.size(); ++i) {
    const Memory& memory = memories_[i];
    const bool carries = pieces[0].slot == Piece::kLastRun;
    std::vector<RowRun> runs;
    for (Index row = 0; row < memory.outer * lanes; ++row) {
      const Index slot = pieces[row % lanes].slot < 0 ? zeros_ : pieces[row % lanes].slot;
      runs.push_back({carries ? row : slot * memory.outer + row / lanes, row, 1});
    }
    device_.copy_rows(carries ? memory.present : memory.slots, memory.past, memory.inner_bytes,
                      runs);

    const signature::FixedState& state = signature_.states[i];
    std::vector<Index> shape = state.shape;
    if (state.batch_axis) shape[*state.batch_axis] *= lanes;
    views.push_back(device_.view(memory.past, state.type, shape));
    if (pasts != nullptr) pasts->add(state.past.c_str(), views.back().get());
    views.push_back(device_.view(memory.present, state.type, shape));
    presents.add(state.present.c_str(), views.back().get());
  }
}

void DenseStates::commit(std::span<const Piece> pieces) const {
  const Index lanes = std::ssize(pieces);
  for (const Memory& memory : memories_) {
    std::vector<RowRun> runs;
    for (Index row = 0; row < memory.outer * lanes; ++row) {
      const Piece& piece = pieces[row % lanes];
      for (const auto& [length, slot] : piece.saves) {
        if (length == piece.end()) runs.push_back({row, slot * memory.outer + row / lanes, 1});
      }
    }
    if (!runs.empty()) device_.copy_rows(memory.present, memory.slots, memory.inner_bytes, runs);
  }
}

}  // namespace kvd
