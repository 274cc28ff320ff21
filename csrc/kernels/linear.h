// output = activation(weights x norm(input) + bias) + residual, over rows of floats.
#pragma once

#include <cstdint>

#include "base/reservation.h"
#include "kernels/matrix.h"
#include "kernels/prepared.h"
#include "kernels/workers.h"

namespace kvd {

enum class Norm : uint8_t { none, rms, layer };
enum class Activation : uint8_t { none, silu, gelu, gelu_tanh, relu, sigmoid };

class AdaptedRows;

struct Linear {
  Matrix weights;
  Index outputs;
  Norm norm;
  float epsilon;
  Activation activation;
  bool gated;   // a tile is 8 gate columns and 8 up columns, and gives activation(gate) x up
  float limit;  // unless it is 0, the gate is gpt-oss's clamped one
  float alpha;

  Index rows;
  const float* input;
  const float* norm_weight;
  const float* norm_bias;  // or null
  const float* bias;       // or null; padded and ordered like the weights' columns
  const float* residual;   // or null
  float* output;
  const AdaptedRows* adapted = nullptr;  // if some rows have an adapter

  [[nodiscard]] Index tile_outputs() const { return gated ? kTile / 2 : kTile; }

  // The size of a row once it is normalised, padded and, if the weights are, quantised.
  [[nodiscard]] Index prepared_bytes() const {
    return weights.passes * prepared_size(*weights.format, weights.blocks());
  }

  void run(const Workers& workers, Reservation& scratch) const;
};

}  // namespace kvd
