// Reading a row of logits as it is: whether it is sound, its best tokens, its log-probabilities.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kvd {

// Orders tokens from the most likely, and equal ones by id.
struct Better {
  std::span<const float> logits;

  bool operator()(int32_t a, int32_t b) const {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  }
};

// False for what a broken model gives: a NaN, an overflow, or one value everywhere.
bool is_sound(std::span<const float> logits);

// The `count` best tokens, in any order, in linear time. The logits must hold no NaN.
std::vector<int32_t> best_tokens(std::span<const float> logits, int64_t count);

// What to take from a logit to get its log-probability.
double log_normalizer(std::span<const float> logits);

}  // namespace kvd
