// Vectors of 16 lanes as pairs of AVX2 registers. portable.h says what each function means.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstring>

#include "base/numbers.h"

namespace kvd::avx2 {

inline constexpr const char* kName = "avx2";

inline constexpr bool kHasShortSums = true;
inline constexpr bool kHasFastWords = true;

inline constexpr int kFloatRows = 6;
inline constexpr int kQuantizedRows = 4;
inline constexpr int kAccumulators = 6;
inline constexpr int kQuantizedSums = 16;
inline constexpr int kAbreast = 1;
inline constexpr int kAbreastForFew = 2;
inline constexpr Index kPrefetchBytes = 384;

struct Floats {
  __m256 low, high;
};

inline Floats operator+(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
inline Floats operator-(Floats a, Floats b) { return {a.low - b.low, a.high - b.high}; }
inline Floats operator*(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }
inline Floats operator/(Floats a, Floats b) { return {a.low / b.low, a.high / b.high}; }

inline __m256i read(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

inline Floats splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
inline Floats load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
inline void store(float* to, Floats x) {
  _mm256_storeu_ps(to, x.low);
  _mm256_storeu_ps(to + 8, x.high);
}

inline Floats load(const Half* from) {
  const auto* halves = reinterpret_cast<const __m128i*>(from);
  return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}
inline void store(Half* to, Floats x) {
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats load(const int8_t* from) {
  const auto eight = [](const int8_t* bytes) {
    const __m128i low = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes));
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(low));
  };
  return {eight(from), eight(from + 8)};
}

inline Floats load_even(const std::byte* from) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(read(from), 16)),
          _mm256_castsi256_ps(_mm256_slli_epi32(read(from + 32), 16))};
}
inline Floats load_odd(const std::byte* from) {
  const __m256i mask = _mm256_set1_epi32(-0x10000);
  return {_mm256_castsi256_ps(read(from) & mask), _mm256_castsi256_ps(read(from + 32) & mask)};
}

inline Floats fma(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

inline Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}
inline Floats max(Floats a, Floats b) {
  return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}
inline Floats min(Floats a, Floats b) {
  return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)};
}
inline Floats abs(Floats x) {
  const __m256 sign = _mm256_set1_ps(-0.0F);
  return {_mm256_andnot_ps(sign, x.low), _mm256_andnot_ps(sign, x.high)};
}
inline Floats sqrt(Floats x) { return {_mm256_sqrt_ps(x.low), _mm256_sqrt_ps(x.high)}; }
inline Floats round(Floats x) {
  constexpr int nearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(x.low, nearest), _mm256_round_ps(x.high, nearest)};
}
inline Floats power_of_two(Floats n) {
  const Floats biased = n + splat(0x1.8p23F + 127);
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(biased.low), 23)),
          _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(biased.high), 23))};
}

inline Floats upper_half(Floats x) { return {x.high, x.high}; }

template <int Distance>
Floats swap_lanes(Floats x) {
  const auto within = [](__m256 half) {
    if constexpr (Distance == 4) return _mm256_permute2f128_ps(half, half, 1);
    return _mm256_permute_ps(half, Distance == 1 ? 0xb1 : 0x4e);
  };
  return Distance == 8 ? Floats{x.high, x.low} : Floats{within(x.low), within(x.high)};
}

template <class Combine>
float fold(__m256 x, Combine combine) {
  __m128 folded = combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  folded = combine(folded, _mm_movehl_ps(folded, folded));
  return _mm_cvtss_f32(combine(folded, _mm_movehdup_ps(folded)));
}
inline float sum_of(Floats x) {
  return fold(x.low + x.high, [](__m128 a, __m128 b) { return a + b; });
}
inline float max_of(Floats x) {
  return fold(_mm256_max_ps(x.low, x.high), [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

inline void store_bytes(int8_t* to, Floats low, Floats high) {
  const auto words = [](Floats x) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high));
  };
  // Packing works within 128-bit halves, which the permutation undoes.
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(words(low), words(high)),
                                                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes);
}

inline void store_words(int16_t* to, Floats x) {
  const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(words, 0xd8));
}

// Four bytes in every lane.
inline __m256i splat_four(const void* bytes) {
  int32_t four = 0;
  std::memcpy(&four, bytes, sizeof four);
  return _mm256_set1_epi32(four);
}

inline __m256i add_pairs(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

// Keeps a running sum in its register. Left alone, GCC reorders integer sums until they spill.
inline __m256i pinned(__m256i sum) {
  asm("" : "+x"(sum));
  return sum;
}

struct Bytes {
  __m256i low, high;
};

class WordDot {
 public:
  using Weights = Bytes;

  static Weights load(const int16_t* from) { return {read(from), read(from + 16)}; }
  static Weights load(const int8_t* from) {
    const auto* bytes = reinterpret_cast<const __m128i*>(from);
    return {_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes)),
            _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes + 1))};
  }

  void add(const Weights& weights, const int16_t* inputs) {
    const __m256i two = splat_four(inputs);
    low_ = pinned(_mm256_add_epi32(low_, _mm256_madd_epi16(weights.low, two)));
    high_ = pinned(_mm256_add_epi32(high_, _mm256_madd_epi16(weights.high, two)));
  }
  [[nodiscard]] Floats total() const {
    return {_mm256_cvtepi32_ps(low_), _mm256_cvtepi32_ps(high_)};
  }

 private:
  __m256i low_{}, high_{};
};

class ByteDot {
 public:
  using Weights = Bytes;

  static Weights load(const std::byte* from) { return {read(from), read(from + 32)}; }
  static Weights look_up(Weights nibbles, const uint8_t* table) {
    const __m256i both =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
    return {_mm256_shuffle_epi8(both, nibbles.low), _mm256_shuffle_epi8(both, nibbles.high)};
  }

  explicit ByteDot(int32_t start = 0) : low_(_mm256_set1_epi32(start)), high_(low_) {}

  void add(const Weights& weights, const int8_t* inputs) {
    const __m256i four = splat_four(inputs);
    low_ = pinned(_mm256_add_epi32(low_, add_pairs(_mm256_maddubs_epi16(weights.low, four))));
    high_ = pinned(_mm256_add_epi32(high_, add_pairs(_mm256_maddubs_epi16(weights.high, four))));
  }
  [[nodiscard]] Floats total() const {
    return {_mm256_cvtepi32_ps(low_), _mm256_cvtepi32_ps(high_)};
  }

 private:
  __m256i low_, high_;
};

// A whole block of nibbles is summed in 16 bits.
class NibbleDot {
 public:
  using Weights = Bytes;

  static Weights field(const std::byte* from, int shift, int mask) {
    const auto half = [&](__m256i x) {
      if (shift != 0) x = shift > 0 ? _mm256_srli_epi16(x, shift) : _mm256_slli_epi16(x, -shift);
      return x & _mm256_set1_epi8(static_cast<char>(mask));
    };
    return {half(read(from)), half(read(from + 32))};
  }
  static Weights either(Weights a, Weights b) { return {a.low | b.low, a.high | b.high}; }
  static Weights tops(const std::byte* from) {
    return either(either(field(from, 6, 3), field(from + 64, 4, 12)), field(from + 128, 2, 48));
  }

  explicit NibbleDot(int32_t start = 0) : start_(start) {}

  void add(const Weights& weights, const int8_t* inputs) {
    const __m256i four = splat_four(inputs);
    low_ = pinned(_mm256_add_epi16(low_, _mm256_maddubs_epi16(weights.low, four)));
    high_ = pinned(_mm256_add_epi16(high_, _mm256_maddubs_epi16(weights.high, four)));
  }
  [[nodiscard]] Floats total() const {
    const __m256i start = _mm256_set1_epi32(start_);
    return {_mm256_cvtepi32_ps(_mm256_add_epi32(add_pairs(low_), start)),
            _mm256_cvtepi32_ps(_mm256_add_epi32(add_pairs(high_), start))};
  }

 private:
  __m256i low_{}, high_{};
  int32_t start_;
};

// For a rotated block. A chain's products are summed in 16 bits, which may wrap on the way.
class ChainDot {
 public:
  using Weights = Bytes;

  explicit ChainDot(int32_t /*correction*/ = 0) {}

  void open(const uint16_t* corrections) { chain_.low = chain_.high = splat_four(corrections); }
  void add(const Weights& weights, const int8_t* inputs) {
    const __m256i four = splat_four(inputs);
    chain_.low = pinned(_mm256_add_epi16(chain_.low, _mm256_maddubs_epi16(weights.low, four)));
    chain_.high = pinned(_mm256_add_epi16(chain_.high, _mm256_maddubs_epi16(weights.high, four)));
  }
  void close() {
    total_.low = pinned(_mm256_add_epi32(total_.low, add_pairs(chain_.low)));
    total_.high = pinned(_mm256_add_epi32(total_.high, add_pairs(chain_.high)));
  }
  [[nodiscard]] Floats total() const {
    return {_mm256_cvtepi32_ps(total_.low), _mm256_cvtepi32_ps(total_.high)};
  }

 private:
  Bytes chain_{}, total_{};
};

}  // namespace kvd::avx2
