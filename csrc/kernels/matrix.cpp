#include "kernels/matrix.h"

namespace kvd {
namespace {

template <class T>
T element(const std::byte* data, Index index) {
  return reinterpret_cast<const T*>(data)[index];
}

float weight(Format format, const std::byte* block, Index lane, Index input) {
  if (format == Format::fp32) return element<float>(block, input * kTile + lane);
  if (format == Format::fp16) return widen(element<Half>(block, input * kTile + lane));
  if (format == Format::bf16) {
    return widen_bfloat(element<uint16_t>(block, (input / 2 * kTile + lane) * 2 + input % 2));
  }
  const auto byte = [&](Index i) {
    return element<uint8_t>(block + values_start(format), (i / 4 * kTile + lane) * 4 + i % 4);
  };
  int32_t value = has_nibbles(format) ? byte(input % 16) >> (input / 16 * 4) & 15 : byte(input);
  value -= stored_offset(format);
  const std::byte* header = block + input * block_parts(format) / kBlock * header_bytes(format);
  if (has_zero_points(format)) value -= element<int8_t>(header + scale_bytes(format), lane);
  const float scale =
      has_wide_scales(format) ? element<float>(header, lane) : widen(element<Half>(header, lane));
  return scale * static_cast<float>(value);
}

}  // namespace

void Matrix::unpack(Index column, float* values) const {
  const std::byte* first = tile(column / kTile);
  for (Index i = 0; i < inputs; ++i) {
    values[i] =
        weight(format, first + i / kBlock * block_bytes(format), column % kTile, i % kBlock);
  }
}

}  // namespace kvd
