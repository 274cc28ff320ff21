// Causal attention for packed rows over a paged cache, with rotary embedding and the cache write.
//
// A layer's cache is [page][KV head][keys, values]. Keys are [dimension][32 tokens], so that
// scores vectorise over tokens, and values are [32 tokens][dimension]. Dimensions are padded to 16.
// A cache of integers is multiplied in 16 bits, so neighbours along the summed axis lie side by
// side: [dimension / 2][32 tokens][2] and [16 pairs][dimension][2]. Each plane is followed by a
// float scale for every token. In an int8 cache, each whole 64 of a key's dimensions are rotated.
//
// A query's result never depends on the rest of the step: new tokens are read back from the cache
// like old ones, and the context is cut at fixed positions into segments that are merged in order.
// With a sliding window, what lies before the window is not read.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/reservation.h"
#include "kernels/columns.h"
#include "kernels/workers.h"

namespace kvd {

inline constexpr Index kPageTokens = 32;
inline constexpr Index kSegmentPages = 4;
inline constexpr Index kSegmentTokens = kSegmentPages * kPageTokens;

enum class CacheType : uint8_t { fp32, fp16, int16, int8 };

struct HeadLayout {
  CacheType type;
  Index size;

  [[nodiscard]] Index padded() const { return round_up(size, 16); }
  [[nodiscard]] bool is_scaled() const { return type >= CacheType::int16; }
  // The size of one head's keys in one page, and of its values.
  [[nodiscard]] Index plane_cells() const {
    const Index of_scale = type == CacheType::int8 ? 4 : type == CacheType::int16 ? 2 : 0;
    return kPageTokens * (padded() + of_scale);
  }
  [[nodiscard]] Index plane_bytes() const {
    return plane_cells() * (type == CacheType::fp32 ? 4 : type == CacheType::int8 ? 1 : 2);
  }
  // A partial result is the weighted sum of values, then the largest score and the sum of weights.
  [[nodiscard]] Index partial_floats() const { return padded() + 16; }
};

// One head's keys in each page of a segment. A short segment repeats its last page.
using SegmentPages = std::array<const std::byte*, kSegmentPages>;

// Some queries of one KV head, against one segment of their context.
struct Segment {
  HeadLayout head;
  SegmentPages pages;
  SegmentPages upcoming;  // what to prefetch meanwhile
  Index count;
  float score_cap;       // 0 for none
  const float* queries;  // [count][head.padded()], rotated, scaled and perhaps rounded
  const Range* visible;  // the segment's tokens that each query sees: never none, and ascending
  float* partials;       // [count][head.partial_floats()]
};

struct Attention {
  Index heads;
  Index kv_heads;
  HeadLayout head;
  float scale;
  float score_cap;  // scores become cap x tanh(score / cap), unless it is 0
  Index window;     // how many tokens a query sees, its own included; 0 for all
  float epsilon;    // of the norms
  // Unless the period is 0, queries are multiplied by 1 + rate x log(1 + position / period).
  float growth_rate;
  Index growth_period;

  const float* query_norm;  // [head.size], the weight of an RMS norm before rotation; or null
  const float* key_norm;    // the same
  const float* value_norm;  // the same
  // [kv_heads][head.size]. An int8 cache holds keys times these, and queries are divided; or null
  const float* key_gains;
  const float* sinks;   // [heads], one more score whose value is zero; or null
  Columns qkv;          // the heads of the queries, then of the keys, then of the values
  Index projections;    // 2 if the keys are the values too, and 1 if the cache is only read
  const float* rotary;  // [tokens][cos, sin][rotary_pairs]
  Index rotary_pairs;   // 0 for none
  std::span<const int32_t> cumulative_lengths;
  std::span<const int32_t> past_lengths;
  const int32_t* page_table;
  Index table_width;
  std::byte* cache;
  float* output;  // [tokens][heads][head.size]

  [[nodiscard]] Index qkv_width() const {
    return (heads + (projections - 1) * kv_heads) * head.size;
  }
  [[nodiscard]] Index output_width() const { return heads * head.size; }

  void run(const Workers& workers, Reservation& scratch) const;
};

// Writes the cos and sin of a position's angles, times `scale`, as one token of Attention::rotary.
void rotary_angles(Index position, std::span<const float> frequencies, float scale, float* angles);

inline constexpr Index kMaxHeadSize = 512;

}  // namespace kvd
