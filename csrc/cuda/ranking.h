// Finds where the best tokens of a row end, by radix selection and without sorting.
#pragma once

#include "cuda/block.h"

namespace kvd::cuda {

constexpr Word kLastRank = ~Word{0};

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }

// A row of logits, in which those that a mask rules out read as minus infinity.
struct Logits {
  float* values;
  int vocab;
  const unsigned char* mask = nullptr;
  int mask_bytes = 0;

  __device__ float operator[](int id) const {
    const float value = values[id];
    if (mask_bytes == 0) return value;
    return id / 8 < mask_bytes && ((mask[id / 8] >> (id % 8)) & 1) != 0 ? value : -infinity();
  }

  // One thread's tokens, by rising id. Several loads are in flight at once.
  template <class Visit>
  __device__ void each(int thread, Visit visit) const {
    constexpr int kAhead = 8;
    for (int first = thread; first < vocab; first += kAhead * kThreads) {
      float loaded[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        loaded[i] = first + i * kThreads < vocab ? (*this)[first + i * kThreads] : 0;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * kThreads < vocab) visit(first + i * kThreads, loaded[i]);
      }
    }
  }
};

// Lower for a larger logit, and for the lower id of two that are equal.
__device__ inline Word order_of(int id, float logit) {
  const unsigned bits = __float_as_uint(logit + 0.0F);  // the sum is never -0
  return Word{(bits >> 31) != 0 ? bits : ~bits & 0x7fffffff} << kIdBits | static_cast<Word>(id);
}

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

// The same order. Its first digit is the distance from the best logit, which spreads a real row
// over hundreds of bins, where a float's first bits would crowd it into a few.
__device__ inline Word rank_of(int id, float logit, float most) {
  const auto distance = static_cast<unsigned>(fminf((most - logit) * 32, kBins - 1));
  return Word{distance} << (64 - kDigitBits) | order_of(id, logit);
}

// The amounts of the tokens whose ranks start alike, by the next digit. They are integers, so the
// order of the additions changes nothing.
struct Histogram {
  unsigned low[kBins];  // shared memory has no 64-bit addition
  unsigned high[kBins];
  Word groups[kBins / kWarp];
  unsigned listed;  // the tokens themselves, if there are at most kThreads
  Word ranks[kThreads];
  Word amounts[kThreads];
  Word found;
  Word before;

  __device__ Word operator[](int bin) const { return Word{high[bin]} << 32 | low[bin]; }

  __device__ void add(int bin, Word amount) {
    const auto part = static_cast<unsigned>(amount);
    const bool carries = atomicAdd(&low[bin], part) + part < part;
    const unsigned rest = static_cast<unsigned>(amount >> 32) + (carries ? 1 : 0);
    if (rest != 0) atomicAdd(&high[bin], rest);
  }

  __device__ void list(Word rank, Word amount) {
    if (const unsigned place = atomicAdd(&listed, 1); place < kThreads) {
      ranks[place] = rank;
      amounts[place] = amount;
    }
  }

  __device__ void clear() {
    each_thread([this](int thread) {
      for (int bin = thread; bin < kBins; bin += kThreads) low[bin] = high[bin] = 0;
      if (thread == 0) listed = 0;
    });
  }

  __device__ Word add_up() {
    each_thread([this](int thread) {
      if (thread >= kBins / kWarp) return;
      Word sum = 0;
      for (int i = 0; i < kWarp; ++i) sum += (*this)[thread * kWarp + (thread + i) % kWarp];
      groups[thread] = sum;
    });
    Word total = 0;
    for (const Word sum : groups) total += sum;
    return total;
  }

  // The bin in which the running sum reaches `wanted`. It sets `before` to the sum ahead of that.
  __device__ Word find_bin(Word wanted) {
    each_thread([this, wanted](int thread) {
      if (thread != 0) return;
      Word sum = 0;
      int bin = 0;
      for (; sum + groups[bin / kWarp] < wanted; bin += kWarp) sum += groups[bin / kWarp];
      for (; sum + (*this)[bin] < wanted; ++bin) sum += (*this)[bin];
      found = bin;
      before = sum;
    });
    return found;
  }

  // The same for the listed tokens.
  __device__ Word find_rank(Word wanted) {
    each_thread([this, wanted](int thread) {
      if (static_cast<unsigned>(thread) >= listed) return;
      Word sum = 0;
      for (unsigned i = 0; i < listed; ++i) sum += ranks[i] < ranks[thread] ? amounts[i] : 0;
      if (sum < wanted && wanted <= sum + amounts[thread]) found = ranks[thread];
    });
    return found;
  }
};

__device__ inline Histogram* histogram() {
  __shared__ Histogram one;
  return &one;
}

// The rank of the last of the fewest best tokens whose amounts reach `wanted_of(their total)`.
//
// It usually reads the row twice, or once if `are_few` tokens have any amount. Thousands of tokens
// that nearly tie at the cut take up to seven readings.
template <class Amount, class Wanted>
__device__ Word find_cut(Logits logits, float most, bool are_few, Amount amount_of,
                         Wanted wanted_of) {
  Histogram* bins = histogram();
  Word prefix = 0;
  Word wanted = 0;
  for (int unknown = 64;; unknown -= kDigitBits) {
    const bool is_first = unknown == 64;
    const bool lists = are_few || !is_first;
    const int shift = unknown > kDigitBits ? unknown - kDigitBits : 0;
    bins->clear();
    each_thread([=](int thread) {
      logits.each(thread, [=](int id, float logit) {
        const Word rank = rank_of(id, logit, most);
        if (!is_first && rank >> unknown != prefix) return;
        const Word amount = amount_of(logit, rank);
        if (amount == 0) return;
        bins->add(static_cast<int>((rank >> shift) % kBins), amount);
        if (lists) bins->list(rank, amount);
      });
    });
    const Word total = bins->add_up();
    if (is_first) wanted = wanted_of(total);
    if (wanted > total) return kLastRank;
    if (lists && bins->listed <= kThreads) return bins->find_rank(wanted);
    prefix = prefix << kDigitBits | bins->find_bin(wanted);
    wanted -= bins->before;
  }
}

}  // namespace kvd::cuda
