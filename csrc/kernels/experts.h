// A mixture of experts. kvdecode/models/parts/feed_forwards.py gives the arithmetic.
//
// The rows that chose an expert go through it together, and no other expert is read. A token's
// results are added up in the order of its choices, so its neighbours change none of its bits.
#pragma once

#include "base/reservation.h"
#include "kernels/columns.h"
#include "kernels/linear.h"

namespace kvd {

inline constexpr Index kMaxExperts = 4096;

enum class Weighing : uint8_t { softmax, sigmoid };

struct Router {
  Index count;
  Index chosen;
  Weighing weighing;
  bool normalises;
  float score_scale;
  float weight_scale;
  const float* choice_bias;    // or null
  const float* expert_scales;  // or null
  Columns scores;
  float* routes;  // [tokens][the experts' numbers, their weights][chosen]

  void run(const Workers& workers) const;
};

struct Experts {
  Index count;
  Index chosen;
  // Those of the first expert. The others' weights and biases follow theirs. `up` has the input,
  // and `down` the output.
  Linear up, down;
  const float* routes;

  void run(const Workers& workers, Reservation& scratch) const;
};

}  // namespace kvd
