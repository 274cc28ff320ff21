// Top-k and top-p. A token's weight is its probability over that of the best token.
#pragma once

#include <cstdint>
#include <span>

namespace kvd {

// Zeroes the weights of all but the best `top_k` tokens, and of those beyond `top_p` of these.
void keep_best(std::span<const float> logits, std::span<float> weights, int64_t top_k,
               double top_p);

// Keeps the fewest best tokens that have `top_p` of the `total` weight. Each of the others is
// zeroed, or weighs less than the result.
float keep_nucleus(std::span<const float> logits, std::span<float> weights, double total,
                   double top_p);

}  // namespace kvd
