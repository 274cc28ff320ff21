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
  const float scale = widen(element<Half>(block, lane));
  const auto offset = [lane](Index i) { return kScaleBytes + (i / 4 * kTile + lane) * 4 + i % 4; };
  if (format == Format::int8) {
    return scale * static_cast<float>(element<uint8_t>(block, offset(input)) - 128);
  }
  const auto pair = element<uint8_t>(block, offset(input % 16));
  return scale * static_cast<float>((input < 16 ? pair & 15 : pair >> 4) - 8);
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
