// The convolution and the scans. kernels/recurrent.h gives the layouts.
#pragma once

#include "kernels/simd/activation.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

[[gnu::flatten]] inline void convolve(const Convolution& c, const float* const* latest, float* to) {
  for (Index i = 0; i < c.channels; i += kLanes) {
    const Index count = c.channels - i;
    Floats sum = c.bias != nullptr ? load_some(c.bias + i, count) : splat(0);
    for (Index tap = 0; tap < c.taps; ++tap) {
      const Floats x = latest[tap] != nullptr ? load_some(latest[tap] + i, count) : splat(0);
      sum = fma(x, load_some(c.weights + tap * c.channels + i, count), sum);
    }
    store_some(to + i, activate(c.activation, sum), count);
  }
}

// Calls body(d, chain) for each row of a strip. Two chains of sums hide the latency of each other.
template <class Body>
KVD_INLINE inline void in_two_chains(Index size, Body body) {
  Index d = 0;
  for (; d + 2 <= size; d += 2) unroll<2>([&](int chain) KVD_INLINE { body(d + chain, chain); });
  if (d < size) body(d, 0);
}

// The delta rule needs key @ state before it can update. One pass over the state does a token's
// update and that product for the next token, so only a row's first token takes two.
template <bool IsDelta>
[[gnu::flatten]] void scan_strip(const Scan& scan, const Strip& strip) {
  const Index size = scan.key_size;
  const Index place = (strip.head * scan.strips() + strip.index) * scan.strip_floats();
  const Index column = strip.head * scan.value_size + strip.index * kLanes;
  const Index count = scan.value_size - strip.index * kLanes;
  const Range tokens{scan.slots.row_starts[strip.row], scan.slots.row_starts[strip.row + 1]};
  if (tokens.size() == 0) return;

  const float* from = scan.slots.at(scan.slots.reads[strip.row]);
  if (from == nullptr) std::fill_n(strip.spare, scan.strip_floats(), 0.0F);
  from = from == nullptr ? strip.spare : from + place;
  std::array<Floats, 2> recalled{};
  if constexpr (IsDelta) {
    const float* key = strip.key[tokens.begin];
    in_two_chains(size, [&](Index d, int chain) KVD_INLINE {
      recalled[chain] = fma(splat(key[d]), load(from + d * kLanes), recalled[chain]);
    });
  }
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    float* to = scan.slots.at(scan.slots.writes[token]);
    to = to == nullptr ? strip.spare : to + place;
    const Floats kept = splat(strip.factors[token][0]);
    const Floats value = load_some(scan.value[token] + column, count);
    const Floats update = splat(strip.factors[token][1]) *
                          (IsDelta ? value - kept * (recalled[0] + recalled[1]) : value);
    const float* query = strip.query[token];
    const float* key = strip.key[token];
    const float* next = strip.key[std::min(token + 1, tokens.end - 1)];
    std::array<Floats, 2> result{};
    recalled = {};
    in_two_chains(size, [&](Index d, int chain) KVD_INLINE {
      const Floats state = fma(splat(key[d]), update, kept * load(from + d * kLanes));
      store(to + d * kLanes, state);
      result[chain] = fma(splat(query[d]), state, result[chain]);
      if constexpr (IsDelta) recalled[chain] = fma(splat(next[d]), state, recalled[chain]);
    });
    Floats total = result[0] + result[1];
    if (scan.skip != nullptr) total = fma(value, splat(scan.skip[strip.head]), total);
    store_some(scan.output + token * scan.heads * scan.value_size + column, total, count);
    from = to;
  }
}

inline void scan(const Scan& scan, const Strip& strip) {
  scan.is_delta() ? scan_strip<true>(scan, strip) : scan_strip<false>(scan, strip);
}

}  // namespace kvd::KVD_ISA
