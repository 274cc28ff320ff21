// One request's way from logits to a token.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cuda/arguments.h"
#include "sampling/rules.h"

namespace kvd {

// What is drawn from logits that hold a NaN, or rule every token out.
inline constexpr int32_t kNoToken = cuda::kNoToken;
// What a row gives in place of a token when the model's logits are not sound.
inline constexpr int32_t kUnsound = cuda::kUnsound;

using Rules = std::vector<std::shared_ptr<Rule>>;

struct SamplerSettings {
  double temperature;  // 0 is greedy
  int64_t top_k;       // 0 is off
  double top_p;
  double min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  std::unordered_map<int32_t, float> logit_bias;
  int64_t min_tokens;  // until this many are generated, `stop_ids` are ruled out
  std::vector<int32_t> stop_ids;
  uint64_t seed;
  Rules rules;
  Rules yielding_rules;             // these give way where they would ban all that the mask allows
  std::optional<int64_t> logprobs;  // how many of the best tokens the request wants beside its own
};

class Sampler {
 public:
  Sampler(SamplerSettings settings, std::span<const int32_t> prompt);

  // Changes nothing, and draws by the seed and the position alone: a step can be repeated.
  [[nodiscard]] int32_t draw(std::span<const float> logits) const;
  // Moves on, with this token generated.
  void accept(int32_t token);
  // From now on, draws only tokens whose bit is set, lowest bit first. An empty mask allows all.
  void allow(std::span<const uint8_t> mask) { mask_.assign(mask.begin(), mask.end()); }

  // What the current position's draw depends on, for making that draw where the logits are.
  [[nodiscard]] const SamplerSettings& settings() const { return settings_; }
  [[nodiscard]] std::vector<cuda::Edit> edits(size_t vocab_size) const;
  [[nodiscard]] std::span<const uint8_t> mask() const { return mask_; }
  [[nodiscard]] float factor() const;  // of the logits, unless the draw is greedy
  [[nodiscard]] uint64_t key() const;  // of the race

  // The request needs its logits on the host, so a GPU must not draw for it.
  bool reads_logits = false;
  // If a GPU drew at this position and the request wants them: the token, and then the best ones.
  std::vector<cuda::Ranked> logprobs;

 private:
  [[nodiscard]] std::span<const float> adjusted(std::span<const float> logits,
                                                std::vector<float>& copy) const;
  [[nodiscard]] int32_t sample(std::span<const float> logits, float most) const;
  [[nodiscard]] std::vector<Bias> ruled(size_t vocab_size) const;
  [[nodiscard]] bool has_rules() const;
  [[nodiscard]] bool penalizes() const;
  [[nodiscard]] float penalty(int32_t count) const;

  SamplerSettings settings_;
  int64_t prompt_length_;
  int64_t generated_ = 0;
  // How often each token was generated. One that is only in the prompt has 0.
  std::unordered_map<int32_t, int32_t> seen_;
  std::vector<int32_t> tokens_;  // the prompt and all since, if there are rules
  std::vector<uint8_t> mask_;
};

}  // namespace kvd
