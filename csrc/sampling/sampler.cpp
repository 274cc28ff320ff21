#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "kernels/table.h"
#include "sampling/nucleus.h"
#include "sampling/race.h"

namespace kvd {
namespace {

// Tokens beyond the mask are ruled out too. Most of a mask's bytes are all ones or all zeros.
void rule_out(std::span<float> logits, std::span<const uint8_t> mask) {
  for (size_t first = 0; first < logits.size(); first += 8) {
    const unsigned bits = first / 8 < mask.size() ? mask[first / 8] : 0;
    if (bits == 0xff) continue;
    if (bits == 0 && first + 8 <= logits.size()) {
      std::fill_n(&logits[first], 8, kRuledOut);
      continue;
    }
    for (size_t id = first; id < std::min(first + 8, logits.size()); ++id) {
      if (((bits >> (id - first)) & 1U) == 0) logits[id] = kRuledOut;
    }
  }
}

bool bans_all(std::span<const Bias> biases, std::vector<uint8_t> mask) {
  for (const auto& [token, amount] : biases) {
    const auto id = static_cast<size_t>(token);
    if (amount == kRuledOut && id / 8 < mask.size()) mask[id / 8] &= ~(1U << (id % 8));
  }
  return std::ranges::all_of(mask, [](uint8_t bits) { return bits == 0; });
}

}  // namespace

Sampler::Sampler(SamplerSettings settings, std::span<const int32_t> prompt)
    : settings_(std::move(settings)), prompt_length_(std::ssize(prompt)) {
  if (has_rules()) tokens_.assign(prompt.begin(), prompt.end());
  if (settings_.repetition_penalty == 1) return;
  for (const int32_t token : prompt) seen_.emplace(token, 0);
}

bool Sampler::has_rules() const {
  return !settings_.rules.empty() || !settings_.yielding_rules.empty();
}

bool Sampler::penalizes() const {
  return settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
         settings_.frequency_penalty != 0;
}

float Sampler::penalty(int32_t count) const {
  if (count == 0) return 0;
  return settings_.presence_penalty + settings_.frequency_penalty * static_cast<float>(count);
}

float Sampler::factor() const {
  return static_cast<float>(std::clamp(1 / settings_.temperature, 1e-30, 1e30));
}

uint64_t Sampler::key() const {
  return random_bits(random_bits(settings_.seed, 0), prompt_length_ + generated_);
}

void Sampler::accept(int32_t token) {
  ++generated_;
  logprobs.clear();
  if (penalizes()) ++seen_[token];
  if (has_rules()) tokens_.push_back(token);
}

// A rule may name tokens that a draft model's smaller vocabulary lacks.
std::vector<Bias> Sampler::ruled(size_t vocab_size) const {
  std::vector<Bias> biases;
  for (const auto& rule : settings_.rules) rule->apply(tokens_, biases);
  const size_t firm = biases.size();
  for (const auto& rule : settings_.yielding_rules) rule->apply(tokens_, biases);
  if (biases.size() > firm && !mask_.empty() && bans_all(biases, mask_)) biases.resize(firm);
  std::erase_if(biases, [&](Bias bias) { return static_cast<size_t>(bias.token) >= vocab_size; });
  return biases;
}

std::span<const float> Sampler::adjusted(std::span<const float> logits,
                                         std::vector<float>& copy) const {
  const bool too_short = generated_ < settings_.min_tokens;
  const std::vector<Bias> biases = ruled(logits.size());
  const bool is_biased = !settings_.logit_bias.empty() || !biases.empty();
  if (seen_.empty() && !is_biased && !too_short && mask_.empty()) return logits;
  copy.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : settings_.logit_bias) copy.at(token) += bias;
  // A ban holds even against a logits processor's infinity.
  for (const auto& [token, bias] : biases)
    copy[token] = bias == kRuledOut ? bias : copy[token] + bias;
  for (const auto& [token, count] : seen_) {
    float& logit = copy.at(token);
    logit = logit > 0 ? logit / settings_.repetition_penalty : logit * settings_.repetition_penalty;
    logit -= penalty(count);
  }
  if (too_short) {
    for (const int32_t id : settings_.stop_ids) copy.at(id) = kRuledOut;
  }
  if (!mask_.empty()) rule_out(copy, mask_);
  return copy;
}

std::vector<cuda::Edit> Sampler::edits(size_t vocab_size) const {
  std::unordered_map<int32_t, cuda::Edit> edits;
  edits.reserve(seen_.size() + settings_.logit_bias.size());
  for (const auto& [token, count] : seen_) {
    edits[token] = {.repetition = settings_.repetition_penalty, .penalty = penalty(count)};
  }
  for (const auto& [token, bias] : settings_.logit_bias) edits[token].bias = bias;
  for (const auto& [token, bias] : ruled(vocab_size)) edits[token].bias += bias;
  if (generated_ < settings_.min_tokens) {
    for (const int32_t id : settings_.stop_ids) edits[id] = {.bias = kRuledOut};
  }
  std::vector<cuda::Edit> listed;
  listed.reserve(edits.size());
  for (const auto& [token, edit] : edits) {
    require(static_cast<size_t>(token) < vocab_size, Fault::request, "There is no token ", token);
    listed.emplace_back(edit).token = token;
  }
  return listed;
}

int32_t Sampler::draw(std::span<const float> logits) const {
  thread_local std::vector<float> copy;
  logits = adjusted(logits, copy);
  const Extremes range = kernels().extremes(logits);
  if (range.has_nan || (std::isinf(range.most) && range.most < 0)) return kNoToken;
  if (settings_.temperature == 0 || std::isinf(range.most)) {
    return static_cast<int32_t>(kernels().find(logits, range.most));
  }
  return sample(logits, range.most);
}

// Applies top-k, top-p and min-p in that order, and what is left races.
int32_t Sampler::sample(std::span<const float> logits, float most) const {
  thread_local std::vector<float> weights;
  weights.resize(logits.size());
  const double total = kernels().exponentiate(logits, most, factor(), weights.data());

  auto least = static_cast<float>(settings_.min_p);
  if (0 < settings_.top_k && settings_.top_k < std::ssize(logits)) {
    keep_best(logits, weights, settings_.top_k, settings_.top_p);
  } else if (settings_.top_p < 1) {
    least = std::max(least, keep_nucleus(logits, weights, total, settings_.top_p));
  }
  return race(weights, least, key());  // The best token weighs exactly 1, so it is always in.
}

}  // namespace kvd
