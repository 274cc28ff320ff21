// What csrc/sampling does, for one row in one block, so that logits can stay on the GPU.
#pragma once

#include "cuda/ranking.h"

namespace kvd::cuda {

constexpr float kUnit = 1099511627776.0F;  // 2^40: a weight of 1 as an integer

struct Best {
  int token;
  bool has_nan;
  bool varies;
};

__device__ inline Best find_best(Logits logits) {
  __shared__ unsigned nans;
  __shared__ unsigned others;
  each_thread([](int thread) {
    if (thread == 0) nans = others = 0;
  });
  const float first = logits[0];
  const Word order = least_of([=](int thread) {
    int best = thread;
    float most = -infinity();
    bool has_nan = false;
    bool varies = false;
    logits.each(thread, [&](int id, float logit) {
      has_nan |= logit != logit;
      varies |= logit != first;
      if (logit > most) best = id, most = logit;
    });
    if (has_nan) atomicAdd(&nans, 1);
    if (varies) atomicAdd(&others, 1);
    return order_of(best, most);
  });
  return {static_cast<int>(order % (1 << kIdBits)), nans != 0, others != 0};
}

__device__ inline float weight_of(float logit, float most, float factor) {
  const float exponent = (logit - most) * factor;
  return exponent < -87 ? 0 : expf(exponent);
}

// As in csrc/sampling/race.cpp.
template <class Weight>
__device__ int winner(int entrants, Word key, int first_place, Weight weight_at) {
  constexpr Word kMost = (1 << kIdBits) / kColumns;
  const Word least = least_of([=](int thread) {
    Word best = kLastRank;
    for (int i = thread; i < entrants; i += kThreads) {
      Word x = key + static_cast<Word>(first_place + i + 1) * 0x9e3779b97f4a7c15;
      x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
      x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
      const double uniform = (static_cast<double>((x ^ (x >> 31)) >> 12) + 0.5) * 0x1p-52;
      // The entrant's number replaces the last bits of its speed.
      const auto speed = static_cast<Word>(__double_as_longlong(weight_at(i) / -log(uniform)));
      const Word order = ~speed / kMost * kMost + i;
      best = order < best ? order : best;
    }
    return best;
  });
  return static_cast<int>(least % kMost);
}

// Applies top-k, top-p and min-p in that order, and what is left races.
__device__ inline int sample(Logits logits, float most, Draw draw) {
  Word cut = kLastRank;
  if (draw.top_k > 0) {
    cut = find_cut(
        logits, most, false, [](float logit, Word) -> Word { return logit > -infinity(); },
        [=](Word) -> Word { return draw.top_k; });
  }
  if (draw.top_p < 1) {
    cut = find_cut(
        logits, most, 0 < draw.top_k && draw.top_k <= kThreads,
        [=](float logit, Word rank) -> Word {
          return rank > cut ? 0 : static_cast<Word>(weight_of(logit, most, draw.factor) * kUnit);
        },
        [=](Word total) {
          return static_cast<Word>(fmax(ceil(draw.top_p * static_cast<double>(total)), 1.0));
        });
  }
  const auto entered = [=](int id, float logit) {
    const float weight = weight_of(logit, most, draw.factor);
    return weight < draw.min_p || rank_of(id, logit, most) > cut ? 0 : weight;
  };

  __shared__ float sums[kThreads];  // a thread's tokens are all in one column
  each_thread([=](int thread) {
    float sum = 0;
    logits.each(thread, [&](int id, float logit) { sum += entered(id, logit); });
    sums[thread] = sum;
  });
  const int column = winner(kColumns, draw.key, 0, [](int i) {
    float sum = 0;
    for (; i < kThreads; i += kColumns) sum += sums[i];
    return sum;
  });
  const int rows = (logits.vocab - column + kColumns - 1) / kColumns;
  const int row = winner(rows, draw.key, kColumns, [=](int i) {
    return entered(i * kColumns + column, logits[i * kColumns + column]);
  });
  return row * kColumns + column;
}

// It edits the logits in place, and then puts them back.
__device__ inline int choose(const Sampling& all, Draw draw, Logits logits, Best best) {
  Edit* edits = all.edits + draw.edits.first;
  each_thread([=](int thread) {
    for (int i = thread; i < draw.edits.count; i += kThreads) {
      Edit& edit = edits[i];
      edit.original = logits.values[edit.token];
      float logit = edit.original + edit.bias;
      logit = logit > 0 ? logit / edit.repetition : logit * edit.repetition;
      logits.values[edit.token] = logit - edit.penalty;
    }
  });
  logits.mask = all.masks + draw.mask.first;
  logits.mask_bytes = draw.mask.count;
  if (draw.edits.count > 0 || draw.mask.count > 0) best = find_best(logits);

  const float most = logits[best.token];
  int token = best.token;
  if (best.has_nan || most == -infinity()) {
    token = kNoToken;
  } else if (draw.factor > 0 && most < infinity()) {
    token = sample(logits, most, draw);
  }
  each_thread([=](int thread) {
    for (int i = thread; i < draw.edits.count; i += kThreads) {
      logits.values[edits[i].token] = edits[i].original;
    }
  });
  return token;
}

// Writes the `count` best tokens, and returns what to take from a logit to get its log-probability.
__device__ inline double rank_best(Logits logits, float most, Ranked* best, int count) {
  const Word total = sum_of([=](int thread) {
    float sum = 0;
    logits.each(thread, [&](int, float logit) { sum += weight_of(logit, most, 1); });
    return static_cast<Word>(sum * kUnit);
  });
  const double normalizer = most + log(static_cast<double>(total) / kUnit);
  if (count == 0) return normalizer;

  const Word cut = find_cut(
      logits, most, false, [](float, Word) -> Word { return 1; },
      [=](Word) -> Word { return count; });
  histogram()->clear();
  each_thread([=](int thread) {
    logits.each(thread, [=](int id, float logit) {
      if (rank_of(id, logit, most) > cut) return;
      best[atomicAdd(&histogram()->listed, 1)] = {id, static_cast<float>(logit - normalizer)};
    });
  });
  return normalizer;
}

__device__ inline void sample_row(const Sampling& all, Draw draw) {
  const Logits logits{all.logits + static_cast<long long>(draw.row) * all.vocab, all.vocab};
  Ranked* results = all.results + draw.results.first;
  const Best best = find_best(logits);
  const float most = logits[best.token];
  Ranked drawn{kUnsound, 0};
  if (!best.has_nan && best.varies && most < infinity()) {
    drawn.token = choose(all, draw, logits, best);
  }
  if (draw.wants_logprobs && drawn.token >= 0) {
    const double normalizer = rank_best(logits, most, results + 1, draw.results.count - 1);
    drawn.logprob = static_cast<float>(logits[drawn.token] - normalizer);
  }
  each_thread([=](int thread) {
    if (thread == 0) *results = drawn;
  });
}

}  // namespace kvd::cuda
