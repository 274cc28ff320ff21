// Sizes and 16-bit floats.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace kvd {

using Index = int64_t;

constexpr Index ceil_div(Index value, Index unit) { return (value + unit - 1) / unit; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

struct Range {
  Index begin;
  Index end;

  [[nodiscard]] Index size() const { return end - begin; }
};

enum class Half : uint16_t {};

inline float widen(Half half) {
  const auto bits = static_cast<uint32_t>(half);
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  // Multiplying rebiases the exponent and normalises subnormals in one go.
  const auto scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
  const uint32_t not_finite = magnitude >= (0x7c00U << 13) ? 0x7f800000U : 0;
  return std::bit_cast<float>(scaled | not_finite | ((bits & 0x8000U) << 16));
}

inline float widen_bfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Both round to the nearest value, ties to even.
inline uint16_t narrow_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

inline Half narrow(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
  uint32_t bits = 0;
  if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
    bits = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Beside 0.5 a float's last place is 2^-24, the unit of subnormal halves.
    bits = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
  } else {
    bits = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return static_cast<Half>(sign | bits);
}

}  // namespace kvd
