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

float weight(const Format& format, const std::byte* factors, const std::byte* block, Index lane,
             Index input) {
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
  const auto field = [&](Index first, Index bits) -> int32_t {
    if (bits == 0) return 0;
    return byte(4 * first + input % (4 * bits)) >> (input / (4 * bits) * bits) & ((1 << bits) - 1);
  };
  const int low = format.bits == 8 ? 8 : format.low_bits();
  int32_t value = field(0, low) | field(low, format.bits - low) << low;
  value = (format.has_table() ? table_of(format.grid)[value] : value) - format.offset();
  if (format.grid == Grid::fp4) {
    return std::ldexp(static_cast<float>(value), element<int8_t>(block, lane));
  }
  const std::byte* header = block + input * format.parts() / kBlock * format.header_bytes();
  if (format.zero_point) value -= element<int8_t>(header + format.scale_bytes(), lane);
  const auto number = [&](Index place) {
    if (format.scale_bits == 32) return element<float>(header, place);
    if (!format.runs) return widen(element<Half>(header, place));
    return widen(element<Half>(factors, place)) *
           static_cast<float>(element<int8_t>(header, place));
  };
  const float scaled = number(lane) * static_cast<float>(value);
  return format.minimum ? scaled + number(kTile + lane) : scaled;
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
  for (Index index = 0; index < blocks(); ++index) {
    const std::byte* factors = tile(column / kTile) + format->factors_at(index);
    const std::byte* block = tile(column / kTile) + format->block_at(index);
    const Index start = index * format->block();
    const Index count = std::min(format->block(), inputs - start);
    if (format->rotated) {
      std::copy_n(unrotated(*format, block, lane).begin(), count, values + start);
    } else {
      for (Index i = 0; i < count; ++i) {
        values[order != nullptr ? order[start + i] : start + i] =
            scale * weight(*format, factors, block, lane, i);
      }
    }
  }
}

}  // namespace kvd
