// Vectors of 16 lanes as four NEON registers. portable.h says what each function means.
#pragma once

#include <arm_neon.h>

#include <array>
#include <cstddef>
#include <cstring>

#include "base/numbers.h"

namespace kvd::neon_dot {

inline constexpr const char* kName = "neon_dot";

inline constexpr bool kHasShortSums = false;
inline constexpr bool kHasFastWords = false;  // an instruction takes four, as it does floats

// The 32 registers hold eight vectors. A quantised row takes two: its block's sum and its total.
inline constexpr int kFloatRows = 6;
inline constexpr int kQuantizedRows = 3;
inline constexpr int kAccumulators = 4;
inline constexpr int kQuantizedSums = 4;
inline constexpr int kAbreast = 1;
inline constexpr int kAbreastForFew = 1;
inline constexpr Index kPrefetchBytes = 384;

template <class Register>
struct Four {
  Register a, b, c, d;
};

using Floats = Four<float32x4_t>;
using Bytes = Four<int8x16_t>;

// Applies a function to the first register of each vector, then to the second, and so on.
template <class Function, class... Vectors>
[[gnu::always_inline]] inline auto each(Function function, const Vectors&... x) {
  return Four<decltype(function(x.a...))>{function(x.a...), function(x.b...), function(x.c...),
                                          function(x.d...)};
}

inline Floats operator+(Floats x, Floats y) { return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d}; }
inline Floats operator-(Floats x, Floats y) { return {x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d}; }
inline Floats operator*(Floats x, Floats y) { return {x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d}; }
inline Floats operator/(Floats x, Floats y) { return {x.a / y.a, x.b / y.b, x.c / y.c, x.d / y.d}; }

inline Bytes read(const std::byte* from) {
  const auto* bytes = reinterpret_cast<const int8_t*>(from);
  return {vld1q_s8(bytes), vld1q_s8(bytes + 16), vld1q_s8(bytes + 32), vld1q_s8(bytes + 48)};
}

inline Floats splat(float x) {
  const float32x4_t all = vdupq_n_f32(x);
  return {all, all, all, all};
}
inline Floats load(const float* from) {
  return {vld1q_f32(from), vld1q_f32(from + 4), vld1q_f32(from + 8), vld1q_f32(from + 12)};
}
inline void store(float* to, Floats x) {
  vst1q_f32(to, x.a);
  vst1q_f32(to + 4, x.b);
  vst1q_f32(to + 8, x.c);
  vst1q_f32(to + 12, x.d);
}

inline Floats load(const Half* from) {
  const auto* bits = reinterpret_cast<const uint16_t*>(from);
  const float16x8_t low = vreinterpretq_f16_u16(vld1q_u16(bits));
  const float16x8_t high = vreinterpretq_f16_u16(vld1q_u16(bits + 8));
  return {vcvt_f32_f16(vget_low_f16(low)), vcvt_high_f32_f16(low), vcvt_f32_f16(vget_low_f16(high)),
          vcvt_high_f32_f16(high)};
}
inline void store(Half* to, Floats x) {
  // The intrinsic would store through uint16_t, which may not alias Half.
  const float16x8_t low = vcvt_high_f16_f32(vcvt_f16_f32(x.a), x.b);
  const float16x8_t high = vcvt_high_f16_f32(vcvt_f16_f32(x.c), x.d);
  std::memcpy(to, &low, sizeof low);
  std::memcpy(to + 8, &high, sizeof high);
}

inline Floats to_floats(const Four<int32x4_t>& x) {
  return each([](int32x4_t part) { return vcvtq_f32_s32(part); }, x);
}

inline Floats load(const int8_t* from) {
  const int8x16_t bytes = vld1q_s8(from);
  const int16x8_t low = vmovl_s8(vget_low_s8(bytes));
  const int16x8_t high = vmovl_high_s8(bytes);
  return to_floats({vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low),
                    vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)});
}

inline Floats load_even(const std::byte* from) {
  return each([](int8x16_t x) { return (float32x4_t)((uint32x4_t)x << 16); }, read(from));
}
inline Floats load_odd(const std::byte* from) {
  return each([](int8x16_t x) { return (float32x4_t)((uint32x4_t)x & 0xffff0000U); }, read(from));
}

inline Floats fma(Floats a, Floats b, Floats c) {
  return each([](auto x, auto y, auto sum) { return vfmaq_f32(sum, x, y); }, a, b, c);
}

inline Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  const auto less = each([](auto x, auto y) { return vcltq_f32(x, y); }, a, b);
  return each([](auto mask, auto x, auto y) { return vbslq_f32(mask, x, y); }, less, yes, no);
}
// NEON's own maxima and minima treat their operands alike, so neither gives b for every NaN.
inline Floats max(Floats a, Floats b) { return where_less(b, a, a, b); }
inline Floats min(Floats a, Floats b) { return where_less(a, b, a, b); }
inline Floats abs(Floats x) {
  return each([](float32x4_t part) { return vabsq_f32(part); }, x);
}
inline Floats sqrt(Floats x) {
  return each([](float32x4_t part) { return vsqrtq_f32(part); }, x);
}
inline Floats round(Floats x) {
  return each([](float32x4_t part) { return vrndnq_f32(part); }, x);
}
inline Floats power_of_two(Floats n) {
  return each([](float32x4_t biased) { return (float32x4_t)((uint32x4_t)biased << 23); },
              n + splat(0x1.8p23F + 127));
}

inline Floats upper_half(Floats x) { return {x.c, x.d, x.c, x.d}; }

template <int Distance>
Floats swap_lanes(Floats x) {
  if constexpr (Distance == 8) return {x.c, x.d, x.a, x.b};
  if constexpr (Distance == 4) return {x.b, x.a, x.d, x.c};
  return each([](float32x4_t v) { return Distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }, x);
}

inline float sum_of(Floats x) {
  const float32x4_t four = (x.a + x.c) + (x.b + x.d);
  return vaddv_f32(vget_low_f32(four) + vget_high_f32(four));
}
inline float max_of(Floats x) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.a, x.b), vmaxq_f32(x.c, x.d)));
}

inline int16x8_t to_words(float32x4_t x, float32x4_t y) {
  return vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(x)), vcvtnq_s32_f32(y));
}
inline void store_bytes(int8_t* to, Floats low, Floats high) {
  vst1q_s8(to, vmovn_high_s16(vmovn_s16(to_words(low.a, low.b)), to_words(low.c, low.d)));
  vst1q_s8(to + 16, vmovn_high_s16(vmovn_s16(to_words(high.a, high.b)), to_words(high.c, high.d)));
}
inline void store_words(int16_t* to, Floats x) {
  vst1q_s16(to, to_words(x.a, x.b));
  vst1q_s16(to + 8, to_words(x.c, x.d));
}

class WordDot {
 public:
  using Weights = Four<int16x4x2_t>;

  static Weights load(const int16_t* from) {
    return {vld2_s16(from), vld2_s16(from + 8), vld2_s16(from + 16), vld2_s16(from + 24)};
  }
  static Weights load(const int8_t* from) {
    const int8x16x2_t bytes = vld2q_s8(from);
    const int16x8x2_t low{
        {vmovl_s8(vget_low_s8(bytes.val[0])), vmovl_s8(vget_low_s8(bytes.val[1]))}};
    const int16x8x2_t high{{vmovl_high_s8(bytes.val[0]), vmovl_high_s8(bytes.val[1])}};
    const auto first = [](int16x8x2_t x) {
      return int16x4x2_t{{vget_low_s16(x.val[0]), vget_low_s16(x.val[1])}};
    };
    const auto second = [](int16x8x2_t x) {
      return int16x4x2_t{{vget_high_s16(x.val[0]), vget_high_s16(x.val[1])}};
    };
    return {first(low), second(low), first(high), second(high)};
  }

  void add(const Weights& weights, const int16_t* inputs) {
    std::array<int16_t, 2> two;
    std::memcpy(two.data(), inputs, sizeof two);
    const auto both = [two](int32x4_t sum, int16x4x2_t pairs) {
      return vmlal_n_s16(vmlal_n_s16(sum, pairs.val[0], two[0]), pairs.val[1], two[1]);
    };
    total_ = each(both, total_, weights);
  }
  [[nodiscard]] Floats total() const { return to_floats(total_); }

 private:
  Four<int32x4_t> total_{};
};

// The instruction takes signed weights.
class Dot {
 public:
  using Weights = Bytes;

  explicit Dot(int32_t start = 0) {
    const int32x4_t all = vdupq_n_s32(start);
    total_ = {all, all, all, all};
  }

  void add(const Weights& weights, const int8_t* inputs) {
    int32_t four = 0;
    std::memcpy(&four, inputs, sizeof four);
    const int8x16_t all = vreinterpretq_s8_s32(vdupq_n_s32(four));
    total_ =
        each([all](auto sum, auto part) { return vdotq_s32(sum, part, all); }, total_, weights);
  }
  [[nodiscard]] Floats total() const { return to_floats(total_); }

 private:
  Four<int32x4_t> total_;
};

// Flipping the top bit takes the offset out of a weight, which leaves nothing to correct.
struct ByteDot : Dot {
  explicit ByteDot(int32_t /*correction*/ = 0) {}
  static Weights load(const std::byte* from) {
    return each([](int8x16_t x) { return veorq_s8(x, vdupq_n_s8(-128)); }, read(from));
  }
  static Weights look_up(Weights nibbles, const uint8_t* table) {
    const int8x16_t bytes = vreinterpretq_s8_u8(veorq_u8(vld1q_u8(table), vdupq_n_u8(128)));
    return each([bytes](int8x16_t x) { return vqtbl1q_s8(bytes, vreinterpretq_u8_s8(x)); },
                nibbles);
  }
};

// A nibble is a signed byte as it stands, so it keeps its offset and needs the correction.
struct NibbleDot : Dot {
  using Dot::Dot;
  static Weights field(const std::byte* from, int shift, int mask) {
    const auto part = [=](int8x16_t x) {
      const auto bytes = (uint8x16_t)x;
      const uint8x16_t moved = shift >= 0 ? bytes >> shift : bytes << -shift;
      return (int8x16_t)(shift > 0 && mask == 255 >> shift ? moved : moved & (uint8_t)mask);
    };
    return each(part, read(from));
  }
  static Weights either(Weights a, Weights b) {
    return each([](int8x16_t x, int8x16_t y) { return x | y; }, a, b);
  }
  static Weights tops(const std::byte* from) {
    const auto gather = [](int8x16_t first, int8x16_t second, int8x16_t third) {
      return (int8x16_t)((uint8x16_t)vsriq_n_s8(vsriq_n_s8(third, second, 2), first, 4) >> 2);
    };
    return each(gather, read(from), read(from + 64), read(from + 128));
  }
};

using ChainDot = void;

}  // namespace kvd::neon_dot
