// One head in the form that attention multiplies. kernels/attention.h gives the cache's layout.
#pragma once

#include <cstring>

#include "kernels/simd/rounding.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// Calls body with a value of the cache's type of cell.
template <class Body>
void with_cell(CacheType type, Body body) {
  if (type == CacheType::fp32) return body(float{});
  if (type == CacheType::fp16) return body(Half{});
  if (type == CacheType::int16) return body(int16_t{});
  body(int8_t{});
}

template <class Cell>
constexpr bool kScaled = std::is_integral_v<Cell>;

// Writes head.padded() integers, and returns their scale.
inline float round_head(HeadLayout head, const float* from, bool rotates, float most, int16_t* to) {
  std::array<Floats, kMaxHeadSize / kLanes> room;
  const std::span x(room.data(), head.padded() / kLanes);
  for (Index d = 0; d < head.size; d += kLanes) x[d / kLanes] = load_some(from + d, head.size - d);
  for (Index d = 0; rotates && d + kRotatedBlock <= head.size; d += kRotatedBlock) {
    rotate(x.subspan(d / kLanes).first<kRotatedBlock / kLanes>());
  }
  return round_to_words(x, to, most);
}

[[gnu::flatten]] inline void round_query(HeadLayout head, float* query) {
  std::array<int16_t, kMaxHeadSize> words;
  query[0] = round_head(head, query, head.type == CacheType::int8, kMostInWord, words.data());
  std::memcpy(query + 1, words.data(), head.padded() * sizeof(int16_t));
}

template <class Cell, bool IsKey>
void write_plane(HeadLayout head, const float* from, Cell* plane, Index slot) {
  const Index size = head.padded();
  if constexpr (kScaled<Cell>) {
    constexpr bool is_byte = sizeof(Cell) == 1;
    std::array<int16_t, kMaxHeadSize> words;
    reinterpret_cast<float*>(plane + kPageTokens * size)[slot] =
        round_head(head, from, IsKey && is_byte, is_byte ? 127 : kMostInWord, words.data());
    for (Index d = 0; d < size; ++d) {
      const Index at =
          IsKey ? (d / 2 * kPageTokens + slot) * 2 + d % 2 : (slot / 2 * size + d) * 2 + slot % 2;
      plane[at] = static_cast<Cell>(words[d]);
    }
  } else {
    for (Index d = 0; d < size; d += kLanes) {
      std::array<Cell, kLanes> cells;
      store(cells.data(), load_some(from + d, head.size - d));
      for (Index i = 0; i < kLanes; ++i) {
        plane[IsKey ? (d + i) * kPageTokens + slot : slot * size + d + i] = cells[i];
      }
    }
  }
}

[[gnu::flatten]] inline void remember(HeadLayout head, const float* key, const float* value,
                                      std::byte* page, Index slot) {
  with_cell(head.type, [&]<class Cell>(Cell) {
    auto* keys = reinterpret_cast<Cell*>(page);
    // A key touches lines all over its plane, and stores alone would wait for them one by one.
    constexpr Index together = kScaled<Cell> ? 2 : 1;
    for (Index d = 0; d < head.size; d += together) {
      __builtin_prefetch(keys + d * kPageTokens + slot * together, 1);
    }
    write_plane<Cell, true>(head, key, keys, slot);
    write_plane<Cell, false>(head, value, keys + head.plane_cells(), slot);
  });
}

}  // namespace kvd::KVD_ISA
