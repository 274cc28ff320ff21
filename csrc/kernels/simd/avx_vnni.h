// AVX2's vectors, with the byte dot product of AVX-VNNI. portable.h says what each function means.
#pragma once

#include "kernels/simd/avx2.h"

namespace kvd::avx_vnni {

using namespace avx2;  // what follows hides its namesakes there

inline constexpr const char* kName = "avx_vnni";

inline constexpr bool kHasShortSums = false;

class WordDot {
 public:
  using Weights = Bytes;

  static Weights load(const auto* from) { return avx2::WordDot::load(from); }

  void add(const Weights& weights, const int16_t* inputs) {
    const __m256i two = splat_four(inputs);
    low_ = pinned(_mm256_dpwssd_avx_epi32(low_, weights.low, two));
    high_ = pinned(_mm256_dpwssd_avx_epi32(high_, weights.high, two));
  }
  [[nodiscard]] Floats total() const {
    return {_mm256_cvtepi32_ps(low_), _mm256_cvtepi32_ps(high_)};
  }

 private:
  __m256i low_{}, high_{};
};

// Each block's sums start afresh, so the CPU overlaps one block's chain with the next one's.
class ByteDot {
 public:
  using Weights = Bytes;

  static Weights load(const std::byte* from) { return avx2::ByteDot::load(from); }
  static Weights look_up(Weights nibbles, const uint8_t* table) {
    return avx2::ByteDot::look_up(nibbles, table);
  }

  explicit ByteDot(int32_t start = 0) : low_(_mm256_set1_epi32(start)), high_(low_) {}

  void add(const Weights& weights, const int8_t* inputs) {
    const __m256i four = splat_four(inputs);
    low_ = pinned(_mm256_dpbusd_avx_epi32(low_, weights.low, four));
    high_ = pinned(_mm256_dpbusd_avx_epi32(high_, weights.high, four));
  }
  [[nodiscard]] Floats total() const {
    return {_mm256_cvtepi32_ps(low_), _mm256_cvtepi32_ps(high_)};
  }

 private:
  __m256i low_, high_;
};

struct NibbleDot : ByteDot {
  using ByteDot::ByteDot;
  static Weights field(const std::byte* from, int shift, int mask) {
    return avx2::NibbleDot::field(from, shift, mask);
  }
  static Weights either(Weights a, Weights b) { return avx2::NibbleDot::either(a, b); }
  static Weights tops(const std::byte* from) { return avx2::NibbleDot::tops(from); }
};

}  // namespace kvd::avx_vnni
