// Vectors of 16 lanes for any CPU. This file defines what each instruction set must provide.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "base/numbers.h"

namespace kvd::portable {

inline constexpr const char* kName = "portable";

inline constexpr bool kHasShortSums = false;  // only then is ChainDot a class
inline constexpr bool kHasFastWords = false;

// Register tiles: the most rows at once, and the vectors a row when there is room for more.
inline constexpr int kFloatRows = 2;
inline constexpr int kQuantizedRows = 2;
inline constexpr int kAccumulators = 2;
inline constexpr int kQuantizedSums = 2;      // which may be more than the registers hold
inline constexpr int kAbreast = 1;            // tiles that share a pass over many rows
inline constexpr int kAbreastForFew = 1;      // and over one or two
inline constexpr Index kPrefetchBytes = 384;  // ahead of each stream of weights

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));

template <class Vector>
Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline Floats splat(float x) { return x - Floats{}; }
inline Floats load(const float* from) { return read<Floats>(from); }
inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

inline Floats load(const Half* from) {
  using Halves = uint16_t __attribute__((vector_size(32)));
  const auto bits = __builtin_convertvector(read<Halves>(from), Bits);
  const Bits magnitude = (bits & 0x7fffU) << 13;
  const Bits not_finite = -((magnitude + (0x400U << 13)) >> 28) & 0x7f800000U;
  return (Floats)((Bits)((Floats)magnitude * 0x1p112F) | not_finite | (bits & 0x8000U) << 16);
}
inline void store(Half* to, Floats x) {
  for (int i = 0; i < 16; ++i) to[i] = narrow(x[i]);
}

inline Floats load(const int8_t* from) {
  Floats x;
  for (int i = 0; i < 16; ++i) x[i] = from[i];
  return x;
}

// The first and the second of each lane's pair of bf16 values.
inline Floats load_even(const std::byte* from) { return (Floats)(read<Bits>(from) << 16); }
inline Floats load_odd(const std::byte* from) { return (Floats)(read<Bits>(from) & 0xffff0000U); }

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// `yes` where a < b, else `no`.
inline Floats where_less(Floats a, Floats b, Floats yes, Floats no) {
  for (int i = 0; i < 16; ++i) no[i] = a[i] < b[i] ? yes[i] : no[i];
  return no;
}
// Both give b where either is NaN.
inline Floats max(Floats a, Floats b) { return where_less(b, a, a, b); }
inline Floats min(Floats a, Floats b) { return where_less(a, b, a, b); }
inline Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffffU); }
inline Floats sqrt(Floats x) {
  for (int i = 0; i < 16; ++i) x[i] = std::sqrt(x[i]);
  return x;
}
// To the nearest integer, for magnitudes under 2^22.
inline Floats round(Floats x) { return (x + 0x1.8p23F) - 0x1.8p23F; }
// 2^n for an integer n in -126..127, and 0 for -127.
inline Floats power_of_two(Floats n) { return (Floats)((Bits)(n + (0x1.8p23F + 127)) << 23); }

// Lanes 8 to 15 moved to 0 to 7. The others may hold anything.
inline Floats upper_half(Floats x) {
  for (int i = 0; i < 8; ++i) x[i] = x[i + 8];
  return x;
}

// Each lane exchanged with the one that is 1, 2, 4 or 8 away.
template <int Distance>
Floats swap_lanes(Floats x) {
  Floats swapped;
  for (int i = 0; i < 16; ++i) swapped[i] = x[i ^ Distance];
  return swapped;
}

// Every set adds in this order.
inline float sum_of(Floats x) {
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) x[i] += x[i + half];
  }
  return x[0];
}
inline float max_of(Floats x) {
  float most = x[0];
  for (int i = 1; i < 16; ++i) most = x[i] > most ? x[i] : most;
  return most;
}

// Stores 32 integers in -127..127 as bytes.
inline void store_bytes(int8_t* to, Floats low, Floats high) {
  for (int i = 0; i < 16; ++i) {
    to[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(low[i] + 0x1.8p23F));
    to[i + 16] = static_cast<int8_t>(std::bit_cast<uint32_t>(high[i] + 0x1.8p23F));
  }
}

// Stores 16 values in -32767..32767 as the nearest integers.
inline void store_words(int16_t* to, Floats x) {
  for (int i = 0; i < 16; ++i)
    to[i] = static_cast<int16_t>(std::bit_cast<uint32_t>(x[i] + 0x1.8p23F));
}

// Sums each lane's products of two signed 16-bit weights with two inputs. The sum must fit 32 bits.
class WordDot {
 public:
  using Weights = Ints;

  static Weights load(const int16_t* from) { return read<Ints>(from); }
  static Weights load(const int8_t* from) {
    std::array<int16_t, 32> words;
    std::copy_n(from, words.size(), words.begin());
    return load(words.data());
  }

  void add(const Weights& weights, const int16_t* inputs) {
    const auto two = read<std::array<int16_t, 2>>(inputs);
    total_ +=
        (Bits)(((Ints)((Bits)weights << 16) >> 16) * two[0]) + (Bits)((weights >> 16) * two[1]);
  }
  [[nodiscard]] Floats total() const { return __builtin_convertvector((Ints)total_, Floats); }

 private:
  Bits total_{};
};

// Sums each lane's products of four unsigned weights with four inputs, over one block of a matrix.
// Floats hold these sums exactly: they stay under 64 x 255 x 256, which is less than 2^24.
class Dot {
 public:
  using Weights = std::array<Floats, 4>;

  explicit Dot(int32_t start = 0) : total_(splat(static_cast<float>(start))) {}

  void add(const Weights& weights, const int8_t* inputs) {
    for (int i = 0; i < 4; ++i) total_ += weights[i] * static_cast<float>(inputs[i]);
  }
  [[nodiscard]] Floats total() const { return total_; }

  // Each of a lane's four bytes, moved right by `shift`, or left if that is negative, and masked.
  static Weights field(const std::byte* from, int shift, int32_t mask) {
    Weights weights;
    for (int i = 0; i < 4; ++i) {
      weights[i] = __builtin_convertvector(
          (read<Ints>(from) >> 8 * i & 255) << 8 >> (8 + shift) & mask, Floats);
    }
    return weights;
  }

 private:
  Floats total_;
};

struct ByteDot : Dot {
  using Dot::Dot;
  static Weights load(const std::byte* from) { return field(from, 0, 255); }
  // Each nibble's byte in a table of 16.
  static Weights look_up(Weights nibbles, const uint8_t* table) {
    for (Floats& x : nibbles) {
      for (int i = 0; i < 16; ++i) x[i] = table[static_cast<int>(x[i])];
    }
    return nibbles;
  }
};

struct NibbleDot : Dot {
  using Dot::Dot;
  // Of two that have no bit in common.
  static Weights either(Weights a, const Weights& b) {
    for (int i = 0; i < 4; ++i) a[i] += b[i];
    return a;
  }
  // The value that the top two bits of three lines make.
  static Weights tops(const std::byte* from) {
    return either(either(field(from, 6, 3), field(from + 64, 4, 12)), field(from + 128, 2, 48));
  }
};

using ChainDot = void;

}  // namespace kvd::portable
