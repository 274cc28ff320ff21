// Attention over one segment of a paged cache. kernels/attention.h gives the layout.
#pragma once

#include <cmath>

#include "kernels/simd/float_attention.h"
#include "kernels/simd/word_attention.h"

namespace kvd::KVD_ISA {

template <class Cell, int Rows, bool Prefetches>
using TileOf = std::conditional_t<kScaled<Cell>, WordTile<Cell, Rows, Prefetches>,
                                  FloatTile<Cell, Rows, Prefetches>>;

// Only the last tile prefetches, so that whole tiles before it have nothing else to do.
inline void attend(const Segment& segment) {
  with_cell(segment.head.type, [&]<class Cell>(Cell) {
    Index first = 0;
    for (; first + kFloatRows < segment.count; first += kFloatRows) {
      TileOf<Cell, kFloatRows, false>(segment, first).attend();
    }
    with_constant<kFloatRows>(segment.count - first, [&](auto rows) {
      TileOf<Cell, rows(), true>(segment, first).attend();
    });
  });
}

inline void merge(HeadLayout head, const float* partial, float* total) {
  const Index size = head.padded();
  const float rise = partial[size] - total[size];
  const float shrink = std::exp(-std::abs(rise));
  const float old_share = rise > 0 ? shrink : 1;
  const float new_share = rise > 0 ? 1 : shrink;
  for (Index d = 0; d < size; d += kLanes) {
    store(total + d, fma(load(partial + d), splat(new_share), load(total + d) * splat(old_share)));
  }
  total[size] = std::max(total[size], partial[size]);
  total[size + 1] = partial[size + 1] * new_share + total[size + 1] * old_share;
}

}  // namespace kvd::KVD_ISA
