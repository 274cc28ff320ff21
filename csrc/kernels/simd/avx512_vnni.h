// Vectors of 16 lanes as single AVX-512 registers. portable.h says what each function means.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstddef>
#include <cstring>

#include "base/numbers.h"

namespace kvd::avx512_vnni {

inline constexpr const char* kName = "avx512_vnni";

inline constexpr bool kHasShortSums = false;
inline constexpr bool kHasFastWords = true;

// With one tile, every product needs a broadcast of its own, and loads set the pace. Quantised
// tiles hold a dot product beside each sum, so 6 x 2 of them fill 24 of the 32 registers.
inline constexpr int kFloatRows = 8;
inline constexpr int kQuantizedRows = 6;
inline constexpr int kAccumulators = 16;
inline constexpr int kQuantizedSums = 16;
inline constexpr int kAbreast = 2;
inline constexpr int kAbreastForFew = 1;
inline constexpr Index kPrefetchBytes = 1536;

struct Floats {
  __m512 all;
};

inline Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.all, b.all)}; }
inline Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.all, b.all)}; }
inline Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.all, b.all)}; }
inline Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.all, b.all)}; }

inline __m512i read(const std::byte* from) { return _mm512_loadu_si512(from); }

inline Floats splat(float x) { return {_mm512_set1_ps(x)}; }
inline Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
inline void store(float* to, Floats x) { _mm512_storeu_ps(to, x.all); }

inline Floats load(const Half* from) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))};
}
inline void store(Half* to, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(x.all, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats load(const int8_t* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes))};
}

inline Floats load_even(const std::byte* from) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(read(from), 16))};
}
inline Floats load_odd(const std::byte* from) {
  return {_mm512_castsi512_ps(_mm512_and_si512(read(from), _mm512_set1_epi32(-0x10000)))};
}

inline Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }

inline Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ), no.all, yes.all)};
}
inline Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.all, b.all)}; }
inline Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.all, b.all)}; }
inline Floats abs(Floats x) { return {_mm512_abs_ps(x.all)}; }
inline Floats sqrt(Floats x) { return {_mm512_sqrt_ps(x.all)}; }
inline Floats round(Floats x) {
  return {_mm512_roundscale_ps(x.all, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
}
inline Floats power_of_two(Floats n) {
  const Floats biased = n + splat(0x1.8p23F + 127);
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(biased.all), 23))};
}

inline Floats upper_half(Floats x) { return {_mm512_shuffle_f32x4(x.all, x.all, 0xee)}; }

template <int Distance>
Floats swap_lanes(Floats x) {
  constexpr int order = Distance == 1 || Distance == 4 ? 0xb1 : 0x4e;
  if constexpr (Distance < 4) return {_mm512_shuffle_ps(x.all, x.all, order)};
  return {_mm512_shuffle_f32x4(x.all, x.all, order)};
}

template <class Combine>
float fold(Floats x, Combine combine) {
  x = combine(x, upper_half(x));
  x = combine(x, {_mm512_shuffle_f32x4(x.all, x.all, 1)});
  x = combine(x, {_mm512_shuffle_ps(x.all, x.all, 0xee)});
  return _mm_cvtss_f32(_mm512_castps512_ps128(combine(x, swap_lanes<1>(x)).all));
}
inline float sum_of(Floats x) {
  return fold(x, [](Floats a, Floats b) { return a + b; });
}
inline float max_of(Floats x) {
  return fold(x, [](Floats a, Floats b) { return max(a, b); });
}

inline void store_bytes(int8_t* to, Floats low, Floats high) {
  auto* bytes = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(bytes, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(low.all)));
  _mm_storeu_si128(bytes + 1, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(high.all)));
}

inline void store_words(int16_t* to, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x.all)));
}

inline __m512i splat_four(const void* bytes) {
  int32_t four = 0;
  std::memcpy(&four, bytes, sizeof four);
  return _mm512_set1_epi32(four);
}

class WordDot {
 public:
  struct Weights {
    __m512i all;
  };

  static Weights load(const int16_t* from) { return {_mm512_loadu_si512(from)}; }
  static Weights load(const int8_t* from) {
    return {_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))};
  }

  void add(const Weights& weights, const int16_t* inputs) {
    total_ = _mm512_dpwssd_epi32(total_, weights.all, splat_four(inputs));
  }
  [[nodiscard]] Floats total() const { return {_mm512_cvtepi32_ps(total_)}; }

 private:
  __m512i total_{};
};

class ByteDot {
 public:
  struct Weights {
    __m512i all;
  };

  static Weights load(const std::byte* from) { return {read(from)}; }
  static Weights look_up(Weights nibbles, const uint8_t* table) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytes), nibbles.all)};
  }

  explicit ByteDot(int32_t start = 0) : total_(_mm512_set1_epi32(start)) {}

  void add(const Weights& weights, const int8_t* inputs) {
    total_ = _mm512_dpbusd_epi32(total_, weights.all, splat_four(inputs));
  }
  [[nodiscard]] Floats total() const { return {_mm512_cvtepi32_ps(total_)}; }

 private:
  __m512i total_;
};

class NibbleDot : public ByteDot {
 public:
  using ByteDot::ByteDot;
  static Weights field(const std::byte* from, int shift, int mask) {
    __m512i x = read(from);
    if (shift != 0) x = shift > 0 ? _mm512_srli_epi32(x, shift) : _mm512_slli_epi32(x, -shift);
    return {_mm512_and_si512(x, _mm512_set1_epi8(static_cast<char>(mask)))};
  }
  static Weights either(Weights a, Weights b) { return {_mm512_or_si512(a.all, b.all)}; }
  static Weights tops(const std::byte* from) {
    return either(either(field(from, 6, 3), field(from + 64, 4, 12)), field(from + 128, 2, 48));
  }
};

using ChainDot = void;

}  // namespace kvd::avx512_vnni
