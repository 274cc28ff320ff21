// From an op's attributes and inputs to a kernel's checked arguments, but for its own rows.
#pragma once

#include "kernels/attention.h"
#include "kernels/projection.h"
#include "ops/op.h"

namespace kvd::ops {

Projection describe_projection(const Attributes& attributes);
// Inputs from `first` on are: weights, bias?, norm_weight?, norm_bias?.
Projection with_weights(Projection linear, const Call& call, size_t first);

Attention describe_attention(const Attributes& attributes);
// Inputs 1 to 7 are: past, cumulative_lengths, past_lengths, page_table, rotary?, query_norm?,
// key_norm?. Output 1 is the present, which must be the same buffer as the past.
Attention with_cache(Attention a, const Call& call, Index tokens);

}  // namespace kvd::ops
