#include "kernels/matrix.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvd {
namespace {

template <class T>
T element(const std::byte* data, Index index) {
  return reinterpret_cast<const T*>(data)[index];
}

float weight(const Format& format, const std::byte* block, Index lane, Index input) {
  if (format.bits == 32) return element<float>(block, input * kTile + lane);
  if (format.grid == Grid::floating) return widen(element<Half>(block, input * kTile + lane));
  if (format.bits == 16) {
    const auto word = element<uint16_t>(block, (input / 2 * kTile + lane) * 2 + input % 2);
    return format.takes_words() ? static_cast<float>(static_cast<int16_t>(word))
                                : widen_bfloat(word);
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

std::array<float, kRotatedBlock> unrotated(const Format& format, const std::byte* block,
                                           Index lane) {
  const float scale = widen(element<Half>(block, lane)) / 8;
  std::array<float, kRotatedBlock> values;
  for (Index i = 0; i < kRotatedBlock; ++i) {
    const auto byte = [&](Index group) -> int32_t {
      const Index line = i / 4 % 4 * format.bits / 2 + group;
      return element<uint8_t>(block + format.values_start(), (line * kTile + lane) * 4 + i % 4);
    };
    const int32_t value = format.bits == 6 && i >= 48
                              ? byte(0) >> 6 | byte(1) >> 6 << 2 | byte(2) >> 6 << 4
                              : byte(i / 16) & (2 * format.offset() - 1);
    values[i] = static_cast<float>(value - format.offset());
  }
  for (Index half = 1; half < kRotatedBlock; half *= 2) {
    for (Index i = 0; i < kRotatedBlock; i = (i + half + 1) & ~half) {
      const float difference = values[i] - values[i + half];
      values[i] += std::exchange(values[i + half], difference);
    }
  }
  for (Index i = 0; i < kRotatedBlock; ++i) values[i] *= scale * kRotationSigns[i];
  return values;
}

}  // namespace

void Matrix::unpack(Index column, float* values) const {
  const Index lane = column % kTile;
  const float scale = format->takes_words() ? scales(column / kTile)[lane] : 1;
  const std::byte* block = tile(column / kTile);
  for (Index start = 0; start < inputs; start += format->block(), block += format->block_bytes()) {
    const Index count = std::min(format->block(), inputs - start);
    if (format->rotated) {
      std::copy_n(unrotated(*format, block, lane).begin(), count, values + start);
    } else {
      for (Index i = 0; i < count; ++i) values[start + i] = scale * weight(*format, block, lane, i);
    }
  }
}

}  // namespace kvd
