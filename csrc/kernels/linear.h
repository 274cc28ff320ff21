// output = activation(weights x norm(input) + bias) + residual, over rows of floats.
#pragma once

#include <array>
#include <cstdint>

#include "base/platform.h"
#include "kernels/matrix.h"
#include "kernels/workers.h"

namespace kvd {

enum class Norm : uint8_t { none, rms, layer };
enum class Activation : uint8_t { none, silu, gelu, gelu_tanh, relu, sigmoid };

// 32 inputs of one row, for quantised weights, which are unsigned. Eight pairs of products with
// nibbles fit 16 bits (8 x 15 x 254). So that one pair with bytes does (255 x 128), the scale for
// those keeps the sum of each two neighbours within 128 too, which costs a quarter of a bit.
struct QuantizedBlock {
  std::array<int8_t, kBlock> values;
  float scale;
  int32_t correction;  // takes the offset of the stored weights back out of a block's sum
};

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

  [[nodiscard]] Index tile_outputs() const { return gated ? kTile / 2 : kTile; }

  // The size of a row once it is normalised, padded and, if the weights are, quantised.
  [[nodiscard]] Index prepared_bytes() const {
    const Format& format = *weights.format;
    const size_t block =
        format.is_integer() ? format.parts() * sizeof(QuantizedBlock) : kBlock * sizeof(float);
    return weights.passes * weights.blocks() * static_cast<Index>(block);
  }

  void run(const Workers& workers, Reservation& scratch) const;
};

}  // namespace kvd
