#include "kernels/recurrent.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/table.h"

namespace kvd {
namespace {

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void Convolution::run(const Workers& workers) const {
  const Kernels& simd = kernels();
  workers.share(input.rows, [&](Index token, Index) {
    const auto after = std::ranges::upper_bound(slots.row_starts, token);
    const float* past = slots.at(slots.reads[after - slots.row_starts.begin() - 1]);
    std::array<const float*, kMaxTaps> latest{};
    for (Index i = 0; i < taps; ++i) {
      const Index before = *(after - 1) - (token - (taps - 1) + i);
      if (before <= 0) {
        latest[i] = input[token - (taps - 1) + i];
      } else if (past != nullptr) {
        latest[i] = past + (taps - 1 - before) * channels;
      }
    }
    simd.convolve(*this, latest.data(), output + token * channels);
    float* kept = slots.at(slots.writes[token]);
    for (Index i = 1; kept != nullptr && i < taps; ++i, kept += channels) {
      latest[i] != nullptr ? std::copy_n(latest[i], channels, kept)
                           : std::fill_n(kept, channels, 0.0F);
    }
  });
}

void Scan::run(const Workers& workers, Reservation& scratch) const {
  const Kernels& simd = kernels();
  const Index tokens = value.rows;
  const Index key_width = key_heads * key_size;
  const Index stride = 2 * heads + (is_delta() ? 2 * key_width : 0);
  auto* spares = scratch.at_least<float>(workers.count() * strip_floats() + tokens * stride);
  float* const ready = spares + workers.count() * strip_floats();

  // An RMS norm with these weights and this epsilon divides by the length instead.
  const auto size = static_cast<float>(key_size);
  std::array<float, kMaxHeadSize> for_keys, for_queries;
  for_keys.fill(1 / std::sqrt(size));
  for_queries.fill(1 / size);
  workers.share(tokens, [&](Index token, Index) {
    float* to = ready + token * stride;
    for (Index head = 0; head < heads; ++head) {
      const float step = softplus(decay[token][head] + decay_bias[head]);
      *to++ = std::exp(-std::exp(decay_log[head]) * step);
      *to++ = is_delta() ? 1 / (1 + std::exp(-rate[token][head])) : step;
    }
    for (Index i = 0; is_delta() && i < key_width; i += key_size) {
      const auto normalize = [&](const float* from, const float* weight, float* result) {
        simd.normalize({from + i, from + i + key_size}, weight, 1e-6F / size, result + i);
      };
      normalize(query[token], for_queries.data(), to);
      normalize(key[token], for_keys.data(), to + key_width);
    }
  });

  const Columns queries = is_delta() ? Columns{ready + 2 * heads, tokens, stride} : query;
  const Columns keys = is_delta() ? Columns{queries.data + key_width, tokens, stride} : key;
  const Index rows = std::ssize(slots.reads);
  // Rows differ in length, so each worker takes some heads of all of them.
  workers.share(heads * rows * strips(), [&](Index task, Index worker) {
    const Index head = task / (rows * strips());
    const Index first = head / (heads / key_heads) * key_size;
    simd.scan(*this, {.row = task / strips() % rows,
                      .head = head,
                      .index = task % strips(),
                      .query = {queries.data + first, tokens, queries.stride},
                      .key = {keys.data + first, tokens, keys.stride},
                      .factors = {ready + 2 * head, tokens, stride},
                      .spare = spares + worker * strip_floats()});
  });
}

}  // namespace kvd
