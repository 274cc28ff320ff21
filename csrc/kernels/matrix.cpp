#include "kernels/matrix.h"

#include <cmath>

namespace kvd {
namespace {

template <class T>
T element(const std::byte* data, Index index) {
  return reinterpret_cast<const T*>(data)[index];
}

float weight(const Format& format, const std::byte* block, Index lane, Index input) {
  if (format.bits == 32) return element<float>(block, input * kTile + lane);
  if (format.grid == Grid::floating) return widen(element<Half>(block, input * kTile + lane));
  if (format.grid == Grid::bfloat) {
    return widen_bfloat(element<uint16_t>(block, (input / 2 * kTile + lane) * 2 + input % 2));
  }
  const auto byte = [&](Index i) {
    return element<uint8_t>(block + format.values_start(), (i / 4 * kTile + lane) * 4 + i % 4);
  };
  int32_t value = format.has_nibbles() ? byte(input % 16) >> (input / 16 * 4) & 15 : byte(input);
  if (format.grid == Grid::fp4) {
    return std::ldexp(static_cast<float>(kFp4Bytes[value] - 128), element<int8_t>(block, lane));
  }
  value -= format.offset();
  const std::byte* header = block + input * format.parts() / kBlock * format.header_bytes();
  if (format.zero_point) value -= element<int8_t>(header + format.scale_bytes(), lane);
  const float scale =
      format.scale_bits == 32 ? element<float>(header, lane) : widen(element<Half>(header, lane));
  return scale * static_cast<float>(value);
}

}  // namespace

void Matrix::unpack(Index column, float* values) const {
  const std::byte* first = tile(column / kTile);
  for (Index i = 0; i < inputs; ++i) {
    values[i] =
        weight(*format, first + i / kBlock * format->block_bytes(), column % kTile, i % kBlock);
  }
}

}  // namespace kvd
