// The layers whose state has a fixed size: a short convolution, and the scans of the delta rule and
// of Mamba-2. kvdecode/models/parts/recurrent.py gives their arithmetic.
//
// A row reads its state from one slot and writes it to others, so a step can be repeated. Tokens
// are taken in order, each with the same arithmetic wherever a step begins.
#pragma once

#include <cstdint>
#include <span>

#include "base/reservation.h"
#include "kernels/columns.h"
#include "kernels/linear.h"

namespace kvd {

inline constexpr Index kMaxTaps = 16;

struct Slots {
  float* memory;
  Index floats;  // of one slot
  std::span<const int32_t> row_starts;
  std::span<const int32_t> reads;   // for each row; -1 stands for zeros
  std::span<const int32_t> writes;  // for each token; -1 if the state after it is not kept

  [[nodiscard]] float* at(Index slot) const { return slot < 0 ? nullptr : memory + slot * floats; }
};

// A slot is [taps - 1][channels]: the latest inputs.
struct Convolution {
  Index channels;
  Index taps;
  Activation activation;
  const float* weights;  // [taps][channels]
  const float* bias;     // or null
  Columns input;
  Slots slots;
  float* output;

  void run(const Workers& workers) const;
};

// The columns of a head's matrix never meet, so each strip of 16 is a task that stays in the L1
// cache. A slot is [head][strip][key_size][16].
struct Scan {
  Index heads;
  Index key_heads;
  Index key_size;
  Index value_size;
  Columns query, key, value, decay;
  Columns rate;  // only the delta rule has it
  const float* decay_bias;
  const float* decay_log;
  const float* skip;  // or null
  Slots slots;
  float* output;

  [[nodiscard]] bool is_delta() const { return rate.data != nullptr; }
  [[nodiscard]] Index strips() const { return ceil_div(value_size, kTile); }
  [[nodiscard]] Index strip_floats() const { return key_size * kTile; }

  void run(const Workers& workers, Reservation& scratch) const;
};

// One row's tokens in one strip.
struct Strip {
  Index row;
  Index head;
  Index index;
  Columns query, key;  // of this head, normalised if need be
  Columns factors;     // the share of the state that is kept, and the gain of the update
  float* spare;        // for the states that are not kept
};

}  // namespace kvd
