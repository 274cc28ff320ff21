// Draws a token by an exponential race, which is the Gumbel-max trick: each entrant finishes after
// a random time divided by its weight, and the first wins. The times depend only on the key and the
// token's id, so two models with like weights and one key mostly draw the same token.
//
// Tokens stand in rows of kColumns. The columns race by their sums, and then the winner's tokens,
// which takes a few hundred random numbers rather than one for each token.
#pragma once

#include <cstdint>
#include <span>

namespace kvd {

// The value at this place in the SplitMix64 sequence that starts from `seed`.
uint64_t random_bits(uint64_t seed, uint64_t place);

// Tokens that weigh less than `least` stay out. Some token that weighs more than 0 must be in.
int32_t race(std::span<const float> weights, float least, uint64_t key);

}  // namespace kvd
